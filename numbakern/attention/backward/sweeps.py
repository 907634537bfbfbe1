"""What the kernels share that find the gradients in sweeps, with no sum that two blocks add to.

In a sweep a block *owns* a tile of rows of one side, queries or keys, and the *other* side streams past as columns.
The two kinds mirror each other: owning keys is owning queries of the turned sequences.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.backward.blocks import Blocks, Scratch, turned
from numbakern.attention.backward.variants import PLANES, SWEEP_BLOCK
from numbakern.attention.flash.cache import ROW_LANES, copy_row
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile, share_of
from numbakern.attention.flash.variants import Features
from numbakern.compiler.language import Static, device, i32
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.padded import PaddedTile


class Side(NamedTuple):
    scored: Heads
    """q or k, whose products are the scores."""
    pulled: Heads
    """dO or v, whose products are the pulls."""
    group: I32
    """Query heads for each of its heads."""


class Sides(NamedTuple):
    own: Side
    other: Side
    depth: I32
    width: I32
    members: I32
    """The query heads that one block goes through."""


class Course(NamedTuple):
    """A block's work: for each member in turn, the same run of steps."""

    tile: Tile
    first: int
    run: int
    steps: int


@dataclass(frozen=True)
class Sweep(Static):
    features: Features
    of_keys: bool
    """Whether it owns keys."""
    rows: int
    columns: int
    threads: int

    @device
    def facing(self, sequences: Sequences) -> Sequences:
        return turned(sequences) if self.of_keys else sequences

    @device
    def course(self, sides: Sides, sequences: Sequences, schedule: Schedule, index: int) -> Course:
        if self.of_keys:
            tile = self._tiles.in_order(sequences, schedule, index)
        else:
            tile = self._tiles.locate(sequences, schedule, index)
        begin, end = self._tiles.keys_of(sequences, tile, 1)
        first, run = share_of(begin, end, self.columns, 0, 1)
        return Course(tile, first, max(run, i32(1)), i32(run * sides.members) if end > begin else i32(0))

    @device
    def place(self, sides: Sides, course: Course, step: int) -> tuple[int, int]:
        """The query head and the first column of a step."""
        member, within = divide(step, course.run)
        return i32(course.tile.head * sides.members + member), i32(course.first + within * self.columns)

    @device
    def load_own(self, shape: PaddedTile, target: int, sides: Sides, tile: Tile, pulled: bool, entry: int) -> None:
        """Start copying a tile of one of the two arrays, from `entry` of each row on."""
        rows = tile.batch, i32(tile.head * sides.members), i32(tile.q_start + tile.first_row)
        self._load(shape, target, sides, sides.own, pulled, rows, tile.q_length - tile.first_row, entry)

    @device
    def load_other(
        self, shape: PaddedTile, target: int, sides: Sides, tile: Tile, pulled: bool, entry: int, place: tuple[int, int]
    ) -> None:
        rows = tile.batch, place[0], i32(tile.k_start + place[1])
        self._load(shape, target, sides, sides.other, pulled, rows, tile.kv_length - place[1], entry)

    @device
    def statistic(self, scratch: Scratch, tile: Tile, head: int, query: int, plane: int) -> int:
        """Its address."""
        block = self._blocks.number(scratch, tile.batch, head, tile.k_start if self.of_keys else tile.q_start, query)
        index = (block * PLANES + plane) * SWEEP_BLOCK + (query & SWEEP_BLOCK - 1)
        return scratch.statistics + index * self._statistic_bytes

    @device
    def _load(
        self,
        shape: PaddedTile,
        target: int,
        sides: Sides,
        side: Side,
        pulled: bool,
        first: tuple[int, int, int],
        valid: int,
        entry: int,
    ) -> None:
        array, size = (side.pulled, sides.width) if pulled else (side.scored, sides.depth)
        source = row_of(array, first[0], divide(first[1], side.group)[0], first[2]) + entry * shape.size
        row = i32(cuda.threadIdx.x // ROW_LANES)
        while row < shape.rows:
            copy_row(shape, target, row, source + row * array.token_stride, i32(size - entry), row < valid)
            row = i32(row + self.threads // ROW_LANES)

    @property
    def _tiles(self) -> Blocks:
        return Blocks(self.rows, self.features.packed)

    @property
    def _blocks(self) -> Blocks:
        return Blocks(SWEEP_BLOCK, self.features.packed)

    @property
    def _statistic_bytes(self) -> int:
        return self.features.accumulator.itemsize
