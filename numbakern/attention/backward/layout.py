"""The Hopper kernel's shared memory, and the notes by which its loading warp tells the others what to do."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.backward.blocks import Scratch
from numbakern.attention.backward.variants import CONTROL_BYTES, KEYS, PART_BYTES, PARTS, WgmmaConfig, staged_planes
from numbakern.attention.flash.feed import OpenRing
from numbakern.attention.flash.sequences import Tile
from numbakern.attention.flash.variants import Variant
from numbakern.base import dtypes
from numbakern.compiler.language import Static, device, i32, registers, shared_memory, unrolled
from numbakern.ptx import mbarrier
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.swizzled import SwizzledTile

_TILE_NOTE, _STEP_NOTE = Elements(dtypes.INT32, 12, "shared"), Elements(dtypes.INT32, 8, "shared")
_TILE_NOTES, _STEP_NOTES = 4, 8
"""The loads run ahead of a note's last reader by at most the stages of their ring, and two steps more."""
_RING_BYTES, _BARRIERS, _TILES_AT, _STEPS_AT = 64, 128, 256, 512
"""Places among the control bytes."""
_WARPS = 4 * PARTS

SLOPES_WRITTEN, TRIMMING, PART_FULL, PART_EMPTY = 0, 1, 2, 2 + PARTS
"""The barriers that belong to no ring. Each warpgroup has its own of the last two."""


class Step(NamedTuple):
    """One block of queries, met by one tile of keys."""

    edge: int
    """Whether some of its keys are hidden from some of its queries."""
    head: int
    query: int
    block: int
    """Its number in the scratch, or -1 after the last step."""
    rank: int
    """Of the tile of keys, in its sequence."""
    follows: int
    """Whether the tile before also meets the block."""


@dataclass(frozen=True)
class Layout(Static):
    """A stage of `keys` holds K and then V, and one of `queries` holds Q and then dO."""

    variant: Variant[WgmmaConfig]

    @property
    def config(self) -> WgmmaConfig:
        return self.variant.config

    @property
    def key_tile(self) -> SwizzledTile:
        return SwizzledTile(self.variant.features.dtype, KEYS, self.config.size, rank=4)

    @property
    def query_tile(self) -> SwizzledTile:
        return SwizzledTile(self.variant.features.dtype, self.config.rows, self.config.size, rank=4)

    @property
    def slope_tile(self) -> SwizzledTile:
        return SwizzledTile(self.variant.features.dtype, KEYS, self.config.rows)

    @property
    def keys(self) -> OpenRing:
        return OpenRing(self.config.key_stages, 2 * self.key_tile.nbytes, self._keys_at, self._control, _WARPS)

    @property
    def queries(self) -> OpenRing:
        start = self._keys_at + self.keys.stages * self.keys.stage_bytes
        return OpenRing(self.config.stages, 2 * self.query_tile.nbytes, start, self._control + _RING_BYTES, _WARPS)

    @property
    def statistics_bytes(self) -> int:
        """Of a block's planes in shared memory."""
        return len(staged_planes(self.variant.features)) * self._plane_bytes

    @device
    def plane(self, scratch: Scratch, block: int, plane: int) -> int:
        """The address of one plane of a block's statistics, in global memory."""
        return scratch.statistics + (block * self._planes + plane) * self._plane_bytes

    @device
    def slopes(self, turn: int) -> int:
        return i32(shared_memory() + (turn & 1) * self.slope_tile.nbytes)

    @device
    def part(self, group: int) -> int:
        """Where a warpgroup stages its sums for dQ."""
        return i32(shared_memory() + 2 * self.slope_tile.nbytes + group * PART_BYTES)

    @device
    def statistics(self, turn: int) -> int:
        stage = divide(turn, self.queries.stages)[1]
        return i32(shared_memory() + self._control - (stage + 1) * self.statistics_bytes)

    @device
    def barrier(self, number: int) -> int:
        return i32(shared_memory() + self._control + _BARRIERS + number * mbarrier.BYTES)

    @device
    def init(self) -> None:
        mbarrier.init(self.barrier(SLOPES_WRITTEN), _WARPS)
        mbarrier.init(self.barrier(TRIMMING), 1)
        for group in unrolled(PARTS):
            mbarrier.init(self.barrier(PART_FULL + group), 4)
            mbarrier.init(self.barrier(PART_EMPTY + group), 1)
        self.keys.init()
        self.queries.init()

    @device
    def read_tile(self, number: int) -> tuple[Tile, int]:
        """A block's tile of that number, and its count of steps, which is -1 after the last tile."""
        note = registers(_TILE_NOTE.count, i32)
        _TILE_NOTE.load(note, self._tile_note(number))
        return Tile(note[0], note[1], note[2], note[3], note[4], note[5], note[6], note[7]), note[8]

    @device
    def write_tile(self, number: int, tile: tuple[int, ...], steps: int) -> None:
        note = registers(_TILE_NOTE.count, i32)
        note[0], note[1], note[2], note[3], note[4], note[5], note[6], note[7] = tile
        note[8], note[9], note[10], note[11] = steps, 0, 0, 0
        _TILE_NOTE.store(self._tile_note(number), note)

    @device
    def read_step(self, turn: int) -> Step:
        note = registers(_STEP_NOTE.count, i32)
        _STEP_NOTE.load(note, self._step_note(turn))
        return Step(note[0], note[1], note[2], note[3], note[4], note[5])

    @device
    def write_step(self, turn: int, step: Step) -> None:
        note = registers(_STEP_NOTE.count, i32)
        note[0], note[1], note[2], note[3], note[4], note[5] = step
        note[6], note[7] = 0, 0
        _STEP_NOTE.store(self._step_note(turn), note)

    @device
    def _tile_note(self, number: int) -> int:
        return i32(shared_memory() + self._control + _TILES_AT + (number & _TILE_NOTES - 1) * _TILE_NOTE.nbytes)

    @device
    def _step_note(self, turn: int) -> int:
        return i32(shared_memory() + self._control + _STEPS_AT + (turn & _STEP_NOTES - 1) * _STEP_NOTE.nbytes)

    @property
    def _plane_bytes(self) -> int:
        return 4 * self.config.rows

    @property
    def _planes(self) -> int:
        return staged_planes(self.variant.features).stop

    @property
    def _keys_at(self) -> int:
        return 2 * self.slope_tile.nbytes + self.config.staged * PARTS * PART_BYTES

    @property
    def _control(self) -> int:
        return self.config.shared_bytes(self.variant.features) - CONTROL_BYTES
