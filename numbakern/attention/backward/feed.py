"""The loading side of the Hopper kernel: one warp draws tiles of keys, and streams the queries that see each.

Queries go from last to first. All the causal tiles of a head then start at the same block, which they share in L2.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.backward.blocks import Blocks, Scratch, visible
from numbakern.attention.backward.layout import TRIMMING, Layout, Step
from numbakern.attention.backward.variants import KEYS, staged_planes
from numbakern.attention.flash.feed import Source
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile
from numbakern.attention.flash.variants import BOX_COLUMNS
from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx import bulk, mbarrier, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, warp_atomic_inc
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.swizzled import SwizzledTile

_VECTOR = Elements(dtypes.INT32, 4, "shared")
_prefetch_box = tma.prefetch(4)


class Sources(NamedTuple):
    q: Source
    k: Source
    v: Source
    d_result: Source
    members: I32
    """The query heads that one tile of keys serves: its whole group, or an even share of it."""


@dataclass(frozen=True)
class Feed(Layout):
    """Its sequences and tiles are turned. `trims` counts the stages that were trimmed, and is passed along."""

    @device
    def run(self, sources: Sources, scratch: Scratch, sequences: Sequences, schedule: Schedule) -> None:
        number, turn, trims = i32(0), i32(0), i32(0)
        # Every tile is drawn, even a block's first, so that none waits for a tile whose block has yet to start.
        index = warp_atomic_inc(scratch.tickets)
        while index < schedule.tiles:
            tile = self._tiles.in_order(sequences, schedule, index)
            if tile.first_row < tile.rows:
                turn, trims = self._feed(sources, scratch, sequences, tile, number, turn, trims)
                number = i32(number + 1)
            index = warp_atomic_inc(scratch.tickets)
        landed = self.keys.reserve(number)[1]
        if lane() == 0:
            self.write_step(turn, Step(0, 0, 0, -1, 0, 0))
            self.write_tile(number, (0, 0, 0, 0, 0, 0, 0, 0), -1)
            mbarrier.arrive(landed)

    @device
    def _feed(
        self, sources: Sources, scratch: Scratch, sequences: Sequences, tile: Tile, number: int, turn: int, trims: int
    ) -> tuple[int, int]:
        """All of one tile. Returns the new `turn` and `trims`."""
        begin, end = self._tiles.keys_of(sequences, tile, 1)
        lowest, highest = i32(begin & -self._rows), i32(end - 1 & -self._rows)
        steps = i32(divide(highest - lowest + self._rows, self._rows)[0] * sources.members) if end > begin else i32(0)
        head, query = i32(tile.head * sources.members), highest
        if lane() == 0:
            self.write_tile(number, tile, steps)
        if steps == 0:
            landed = self.keys.reserve(number)[1]
            if lane() == 0:
                mbarrier.arrive(landed)
        elif lane() == 0:
            self._prefetch(sources.k, tile, divide(head, sequences.group)[0])
            self._prefetch(sources.v, tile, divide(head, sequences.group)[0])
        syncwarp()

        last_begin, last_end = visible(sequences, tile, KEYS - 1)
        inner_end = min(visible(sequences, tile, 0)[1], last_end)
        seen_before = self._tiles.seen_before(sequences, tile) if self._ordered else 0
        for index in range(steps):
            edge, rank = (query < last_begin) | (query + self._rows > inner_end), divide(tile.first_row, KEYS)[0]
            block = self._blocks.number(scratch, tile.batch, head, tile.k_start, query)
            step = Step(i32(edge), head, query, block, rank, i32(query < seen_before))
            trims = self._load_queries(sources, scratch, tile, step, sequences.keys, turn, trims)
            if index == 0:  # the keys' stage is the last to come free
                trims = self._load_keys(sources, sequences, number, trims)
            turn, query = i32(turn + 1), i32(query - self._rows)
            if query < lowest:
                head, query = i32(head + 1), highest
        return turn, trims

    @device
    def _load_queries(
        self, sources: Sources, scratch: Scratch, tile: Tile, step: Step, room: int, turn: int, trims: int
    ) -> int:
        stage, full = self.queries.reserve(turn)
        valid = i32(tile.kv_length - step.query)
        ragged = (valid < self._rows) & (tile.k_start + tile.kv_length < room)
        if lane() == 0:
            landed, token = self.barrier(TRIMMING) if ragged else full, i32(tile.k_start + step.query)
            self.write_step(turn, step)
            mbarrier.arrive_expect_tx(landed, self.queries.stage_bytes + self.statistics_bytes)
            self._load(self.query_tile, stage, landed, (sources.q, sources.d_result), tile.batch, step.head, token)
            statistics = self.plane(scratch, step.block, self._first_plane)
            bulk.load(self.statistics(turn), statistics, self.statistics_bytes, landed)
        return self._trim(self.query_tile, stage, full, valid, ragged, trims)

    @device
    def _load_keys(self, sources: Sources, sequences: Sequences, number: int, trims: int) -> int:
        """The tile is read back from its note, as this warp is short of registers."""
        stage, full = self.keys.reserve(number)
        tile = self.read_tile(number)[0]
        valid, head = i32(tile.q_length - tile.first_row), divide(tile.head * sources.members, sequences.group)[0]
        ragged = (valid < KEYS) & (tile.q_start + tile.q_length < sequences.queries)
        if lane() == 0:
            landed, token = self.barrier(TRIMMING) if ragged else full, i32(tile.q_start + tile.first_row)
            mbarrier.arrive_expect_tx(landed, self.keys.stage_bytes)
            self._load(self.key_tile, stage, landed, (sources.k, sources.v), tile.batch, head, token)
        return self._trim(self.key_tile, stage, full, valid, ragged, trims)

    @device
    def _load(
        self,
        shape: SwizzledTile,
        stage: int,
        landed: int,
        pair: tuple[Source, Source],
        batch: int,
        head: int,
        token: int,
    ) -> None:
        for i in unrolled(2):
            source = pair[1] if i else pair[0]
            outer = head * source.headed, batch * source.batched
            shape.load(stage + i * shape.nbytes, source.map, landed, token, 0, outer)

    @device
    def _prefetch(self, source: Source, tile: Tile, head: int) -> None:
        for box in unrolled(self.key_tile.columns // BOX_COLUMNS):
            token = tile.q_start + tile.first_row
            _prefetch_box(source.map, box * BOX_COLUMNS, token, head * source.headed, tile.batch * source.batched)

    @device
    def _trim(self, shape: SwizzledTile, stage: int, full: int, valid: int, ragged: bool, trims: int) -> int:
        """Clear both tiles past a sequence's end, since a weight of zero would not hide a NaN there."""
        syncwarp()
        if ragged:
            mbarrier.wait(self.barrier(TRIMMING), trims & 1)
            zeros, offset = registers(_VECTOR.count, i32), i32(valid * shape.swizzle + _VECTOR.nbytes * lane())
            fill(zeros, _VECTOR.count, 0)
            while offset < shape.box_bytes:
                for box in unrolled(2 * shape.columns // BOX_COLUMNS):
                    _VECTOR.store(stage + box * shape.box_bytes + offset, zeros)
                offset = i32(offset + _VECTOR.nbytes * LANES)
            tma.fence_proxy_async()
            syncwarp()
            if lane() == 0:
                mbarrier.arrive(full)
        return i32(trims + ragged)

    @property
    def _rows(self) -> int:
        return self.config.rows

    @property
    def _first_plane(self) -> int:
        return staged_planes(self.variant.features).start

    @property
    def _ordered(self) -> bool:
        return self.config.ordered

    @property
    def _tiles(self) -> Blocks:
        return Blocks(KEYS, self.variant.features.packed)

    @property
    def _blocks(self) -> Blocks:
        return Blocks(self.config.rows, self.variant.features.packed)
