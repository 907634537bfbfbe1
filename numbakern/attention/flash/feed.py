"""The loading side of the Hopper kernel: one warp picks the tiles, and keeps three rings of shared memory full.

Turn t of the keys' ring holds tile t of the keys, and turn t of the values' ring tile t - 1 of the values, as the
consumers multiply them together. The first turn of the values, and the last of the queries and the keys, are blank.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Pages, find_page
from numbakern.attention.flash.checks import Faults, report_page
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile, Tiling
from numbakern.attention.flash.variants import BOX_COLUMNS, CONTROL_BYTES, Variant, WgmmaConfig
from numbakern.base import dtypes
from numbakern.base.integers import round_up
from numbakern.compiler.language import Static, device, i32, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32, TensorMap
from numbakern.ptx import mbarrier, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, warp_atomic_inc
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile

_NOTE, _VECTOR = Elements(dtypes.INT32, 12, "shared"), Elements(dtypes.INT32, 4, "shared")
_NOTES = 4
"""Consumers read a tile's note until they start the next tile, and the loads run up to two tiles ahead of that."""
_RING_BYTES = 96
_load_box = tma.load(4)


class Source(NamedTuple):
    map: TensorMap
    batched: I32
    headed: I32
    """Each is 1, or 0 if one matrix serves the whole axis."""


class Cached(NamedTuple):
    """What it takes to find a key, and to report a page that does not exist."""

    pages: Pages
    sequences: Sequences
    faults: Faults


class Stretch(NamedTuple):
    """One tile of keys or of values."""

    batch: int
    head: int
    key: int
    start: int
    length: int
    """The last two are the sequence's."""


@dataclass(frozen=True)
class OpenRing(Ring):
    """A ring whose producer may write to a stage itself, and so tells the full barrier in its own time."""

    @device
    def reserve(self, turn: int) -> tuple[int, int]:
        lap, stage = divide(turn, self.stages)
        mbarrier.wait(self._empty(stage), lap & 1 ^ 1)
        return self._address(stage), self.full(stage)


@dataclass(frozen=True)
class Feed(Static):
    variant: Variant[WgmmaConfig]

    def _tile(self, rows: int, columns: int, sharers: int = 1) -> SwizzledTile:
        return SwizzledTile(
            self.variant.features.dtype, rows, round_up(columns, BOX_COLUMNS), rank=4, multicast=sharers
        )

    def _ring(self, stages: int, tile: SwizzledTile, start: int, number: int) -> OpenRing:
        warps = 4 * self.variant.config.consumers
        return OpenRing(stages, tile.nbytes, start, self._control + number * _RING_BYTES, warps, tile.multicast)

    @property
    def q_tile(self) -> SwizzledTile:
        return self._tile(self.variant.config.rows, self.variant.features.depth)

    @property
    def k_tile(self) -> SwizzledTile:
        return self._tile(self._keys, self.variant.features.depth, self._cluster)

    @property
    def v_tile(self) -> SwizzledTile:
        return self._tile(self._keys, self.variant.features.width, self._cluster)

    @property
    def queries(self) -> OpenRing:
        return self._ring(self.variant.config.query_stages, self.q_tile, 0, 0)

    @property
    def keys(self) -> OpenRing:
        return self._ring(self.variant.config.stages, self.k_tile, _end_of(self.queries), 1)

    @property
    def values(self) -> OpenRing:
        return self._ring(self.variant.config.stages, self.v_tile, _end_of(self.keys), 2)

    @property
    def staging(self) -> int:
        return _end_of(self.values)

    @device
    def init(self) -> None:
        mbarrier.init(self._own_barrier(), 1)
        self.queries.init()
        self.keys.init()
        self.values.init()

    @device
    def read_note(self, number: int) -> tuple[Tile, int, int]:
        """A block's tile of that number, its first key, and its count of steps, which is 0 after the last tile."""
        note = registers(_NOTE.count, i32)
        _NOTE.load(note, self._note(number))
        return Tile(note[0], note[1], note[2], note[3], note[4], note[5], note[6], note[7]), note[8], note[9]

    @device
    def _write_note(self, number: int, tile: Any, key: int, steps: int) -> None:
        note = registers(_NOTE.count, i32)
        note[0], note[1], note[2], note[3], note[4], note[5], note[6], note[7] = tile
        note[8], note[9], note[10], note[11] = key, steps, 0, 0
        _NOTE.store(self._note(number), note)

    @device
    def run(self, q: Source, k: Source, v: Source, cached: Cached, schedule: Schedule, counter: int) -> None:
        sequences = cached.sequences
        index, rounds, number, turn = i32(cuda.blockIdx.x // self._cluster), i32(0), i32(0), i32(0)
        zero, trimmed = i32(0), i32(0)
        behind = Stretch(zero, zero, zero, zero, zero)
        while index < schedule.tiles:
            tile = self._tiling.locate(sequences, schedule, index)
            if tile.first_row < tile.rows:
                begin, end = self._tiling.keys_of(sequences, tile, 1)
                first = i32(begin & -self._alignment)
                steps = max(divide(max(end - first, 0) + self._keys - 1, self._keys)[0], i32(1))
                head = divide(tile.head, sequences.group)[0]
                if self._queries_early:
                    self._load_queries(q, number, tile, first, steps)
                for step in range(steps):
                    stretch = Stretch(tile.batch, head, i32(first + step * self._keys), tile.k_start, tile.kv_length)
                    stage, landed = self.keys.reserve(turn)
                    self._load(self.k_tile, stage, landed, k, cached, stretch, True)
                    trimmed = self._load_values(v, cached, behind, turn, trimmed)
                    behind, turn = stretch, i32(turn + 1)
                    if not self._queries_early and step == 0:
                        self._load_queries(q, number, tile, first, steps)
                number = i32(number + 1)
            rounds = i32(rounds + 1)
            index = self._next_index(rounds, counter)

        self._load_values(v, cached, behind, turn, trimmed)
        self._hand_over(self.keys.reserve(turn)[1])
        landed = self.queries.reserve(number)[1]
        if lane() == 0:
            self._write_note(number, (0, 0, 0, 0, 0, 0, 0, 0), 0, 0)
        self._hand_over(landed)

    @device
    def _load_values(self, v: Source, cached: Cached, stretch: Stretch, turn: int, trimmed: int) -> int:
        """`trimmed` counts the tiles that went through `_trim`. Returns its new value."""
        stage, landed = self.values.reserve(turn)
        valid = i32(stretch.length - stretch.key)
        ragged = (valid < self._keys) & (stretch.start + stretch.length < cached.sequences.keys or self._paged)
        if turn == 0:
            self._hand_over(landed)
            return trimmed
        self._load(self.v_tile, stage, self._own_barrier() if ragged else landed, v, cached, stretch, False)
        if ragged:
            mbarrier.wait(self._own_barrier(), trimmed & 1)
            self._trim(stage, valid)
            self._hand_over(landed)
        return i32(trimmed + ragged)

    @device
    def _next_index(self, rounds: int, counter: int) -> int:
        """A fixed share runs back and forth across the blocks, which evens out tiles that shrink steadily."""
        place, places = cuda.blockIdx.x // self._cluster, cuda.gridDim.x // self._cluster
        if counter:
            return i32(places + warp_atomic_inc(counter))
        return i32(rounds * places + (places - 1 - place if rounds & 1 else place))

    @device
    def _load_queries(self, q: Source, number: int, tile: Tile, key: int, steps: int) -> None:
        stage, landed = self.queries.reserve(number)
        first_row = i32(tile.first_row + (sync.cluster_rank() * self.q_tile.rows if self._cluster > 1 else 0))
        if lane() == 0:
            own = tile.batch, tile.head, first_row, tile.rows, tile.q_start, tile.q_length, tile.k_start, tile.kv_length
            self._write_note(number, own, key, steps)
            mbarrier.arrive_expect_tx(landed, self.q_tile.nbytes)
            outer = tile.head * q.headed, tile.batch * q.batched
            self.q_tile.load(stage, q.map, landed, tile.q_start + first_row, 0, outer)
        syncwarp()

    @device
    def _load(
        self,
        shape: SwizzledTile,
        stage: int,
        landed: int,
        source: Source,
        cached: Cached,
        stretch: Stretch,
        reports: bool,
    ) -> None:
        batch, head, key, start, length = stretch
        if lane() == 0:
            mbarrier.arrive_expect_tx(landed, shape.nbytes)
        if self._paged:
            syncwarp()
            row = i32(lane() * self._alignment)
            if row < self._keys:  # a page that does not exist lies outside the tensor map, and loads as zeros
                page, slot, exists = i32(0), i32(0), False
                if key + row < length:
                    page, slot, exists = find_page(cached.pages, batch, key + row)
                for box in unrolled(shape.columns // BOX_COLUMNS):
                    target, outer = stage + box * shape.box_bytes + row * shape.swizzle, page * source.batched
                    _load_box(
                        target,
                        source.map,
                        landed,
                        box * BOX_COLUMNS,
                        slot,
                        head * source.headed,
                        outer if exists else -1,
                    )
                if reports & (key + row < length) & (not exists):
                    report_page(cached.sequences, cached.pages, cached.faults, batch, key + row)
        elif lane() == 0:
            outer_axes = head * source.headed, batch * source.batched
            shape.load(stage, source.map, landed, start + key, 0, outer_axes)
        syncwarp()

    @device
    def _trim(self, stage: int, valid: int) -> None:
        """Clear the values past a sequence's end, since a weight of zero would not hide a NaN there."""
        zeros = registers(_VECTOR.count, i32)
        fill(zeros, _VECTOR.count, 0)
        offset = i32(max(valid, 0) * self.v_tile.swizzle + _VECTOR.nbytes * lane())
        while offset < self.v_tile.box_bytes:
            for box in unrolled(self.v_tile.columns // BOX_COLUMNS):
                _VECTOR.store(stage + box * self.v_tile.box_bytes + offset, zeros)
            offset = i32(offset + _VECTOR.nbytes * LANES)
        tma.fence_proxy_async()

    @device
    def _hand_over(self, landed: int) -> None:
        """Give the consumers a stage that no load is filling."""
        syncwarp()
        if lane() == 0:
            mbarrier.arrive(landed)

    @device
    def _own_barrier(self) -> int:
        return i32(shared_memory() + self._control + 3 * _RING_BYTES)

    @device
    def _note(self, number: int) -> int:
        return i32(shared_memory() + self._control + CONTROL_BYTES - _NOTE.nbytes * (1 + (number & _NOTES - 1)))

    @property
    def _control(self) -> int:
        return self.variant.config.shared_bytes(self.variant.features) - CONTROL_BYTES

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.variant.config.rows * self._cluster, self.variant.features.packed)

    @property
    def _cluster(self) -> int:
        return self.variant.config.cluster

    @property
    def _keys(self) -> int:
        return self.variant.config.keys

    @property
    def _paged(self) -> bool:
        return self.variant.features.paged

    @property
    def _queries_early(self) -> bool:
        """Whether a stage for the next queries is free before the last step with these."""
        return self.variant.config.queries_in_registers or self.variant.config.query_stages > 1

    @property
    def _alignment(self) -> int:
        """Of a tile's first key: a box must not straddle pages, nor a pair of a mask's entries."""
        return self.variant.page_rows or 2


def _end_of(ring: Ring) -> int:
    return ring.start + ring.stages * ring.stage_bytes
