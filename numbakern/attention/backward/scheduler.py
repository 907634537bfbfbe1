"""The backward pass's work tiles: blocks of queries, the tiles of keys that meet them, and sweeps.

A tile of keys is a `WorkTile` of the `transposed` problem: its rows and its `q_` fields are the keys', and its "keys"
are queries.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.backward.params import PLANES, SWEEP_BLOCK_M, Side, Sides, Workspace
from numbakern.attention.backward.softmax import SoftmaxBackward
from numbakern.attention.mask import WithTraits
from numbakern.attention.params import Schedule, ScoreParams, SeqlenInfo
from numbakern.attention.scheduler import (
    KeyBlocks,
    TileScheduler,
    WorkTile,
    clamp,
    dense_tile,
    query_of,
    split_range,
    start_and_length,
    transposed,
)
from numbakern.attention.tiles import COPY_THREADS, copy_row
from numbakern.compiler.language import Registers, at, device, i32, unrolled
from numbakern.compiler.parameters import Tensor
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import vote_any
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile


@device
def visible(seqlens: SeqlenInfo, tile: WorkTile, row: int) -> tuple[int, int]:
    """The first column that a row of a tile sees, and the end of those columns."""
    query = query_of(seqlens, tile, 0, tile.first_row + row)
    return query.first_key, query.end_key if tile.first_row + row < tile.q_length else i32(0)


@dataclass(frozen=True)
class BackwardScheduler(TileScheduler):
    @device
    def ascending_tile(self, seqlens: SeqlenInfo, schedule: Schedule, index: int) -> WorkTile:
        """As `work_tile`, but a sequence's first tile comes first. Of causal keys, that is the longest."""
        return self.work_tile(seqlens, schedule, i32(schedule.tiles - 1 - index))

    @device
    def sequence(self, seqlens: SeqlenInfo, batch: int, head: int) -> WorkTile:
        """A tile that starts at a sequence's first row."""
        if not self.packed:
            return dense_tile(seqlens, batch, head, i32(0), 1)
        q_start, q_length = start_and_length(seqlens.q_lengths, batch, seqlens.seqlen_q)
        k_start, kv_length = start_and_length(seqlens.kv_lengths, batch, seqlens.seqlen_k)
        return WorkTile(batch, head, i32(0), q_length, q_start, q_length, k_start, kv_length)

    @device
    def workspace_block(self, workspace: Workspace, batch: int, head: int, start: int, query: int) -> int:
        """The index of the block that holds a query of the sequence that starts at token `start`."""
        if self.packed:
            first = head * workspace.m_blocks + divide(start, self.block_m)[0] + batch
        else:
            first = (batch * workspace.heads + head) * workspace.m_blocks
        return i32(first + divide(query, self.block_m)[0])

    @device
    def previous_end(self, seqlens: SeqlenInfo, tile: WorkTile) -> int:
        """The end of the columns that the tile before this one sees, or 0 if there is none."""
        exists = tile.first_row > 0
        if self.packed:  # `cu_seqlens` that fall can leave a sequence without its first tiles
            block = self._first_m_block(seqlens, 1, tile.batch) + divide(tile.first_row, self.block_m)[0]
            exists &= self._packed_tile(seqlens, 1, tile.head, i32(block - 1)).batch == tile.batch
        return query_of(seqlens, tile, 0, tile.first_row - 1).end_key if exists else i32(0)


@device
def redo_flags(redo: Tensor, sides: Sides, seqlens: SeqlenInfo, tile: WorkTile) -> int:
    """The address of two int32, by which the bf16x6 sweeps hand a tile's sequence and KV head to the plain kernel."""
    return at(redo, tile.batch, divide(tile.head * sides.heads_per_tile, seqlens.group)[0])


class SweepWork(NamedTuple):
    """A block's work: for each of its query heads, the same iterations."""

    tile: WorkTile
    start: int
    """That of its `KeyBlocks`."""
    iters_per_head: int
    iters: int


class ThreadRows(NamedTuple):
    """A thread's two resident rows of an accumulator."""

    upper: tuple[int, int]
    lower: tuple[int, int]
    """These two are the columns that each one sees."""
    tokens: tuple[int, int]
    statistics: Registers
    """Those of one row and then of the other, if the rows are queries."""


@dataclass(frozen=True)
class Sweep(WithTraits):
    """A block keeps `rows` of one side, queries or keys, *resident*, and the other side is *streamed* past as columns.

    So no two blocks add to the same gradient. The sweep over keys is that over the transposed problem's queries.
    """

    keys_resident: bool
    rows: int
    columns: int
    threads: int
    listed: bool
    """Whether it takes the blocks on a mask's lists."""
    unrolled: bool = False
    """Whether a thread's copies are unrolled, which takes fewer instructions."""

    @device
    def oriented(self, seqlens: SeqlenInfo) -> SeqlenInfo:
        return transposed(seqlens) if self.keys_resident else seqlens

    @device
    def work(self, sides: Sides, seqlens: SeqlenInfo, schedule: Schedule, index: int) -> SweepWork:
        if self.listed:
            tile, count = self._tiles.listed_tile(seqlens, schedule, index)
            start = self._tiles.list_of(seqlens, tile)
            return SweepWork(tile, start, max(count, i32(1)), i32(count * sides.heads_per_tile))
        if self.keys_resident:
            tile = self._tiles.ascending_tile(seqlens, schedule, index)
        else:
            tile = self._tiles.work_tile(seqlens, schedule, index)
        begin, end = self._tiles.key_range(seqlens, tile, 1)
        first, iters = split_range(begin, end, self.columns, 0, 1)
        return SweepWork(tile, first, max(iters, i32(1)), i32(iters * sides.heads_per_tile) if end > begin else i32(0))

    @device
    def coordinates(self, sides: Sides, work: SweepWork, k_iter: int) -> tuple[int, int, bool]:
        """The query head and the first column of an iteration, and whether a mask must be read."""
        head, index = divide(k_iter, work.iters_per_head) if self.keys_resident else (i32(0), i32(k_iter))
        block = self._streamed.block(work.start, index, index)
        return (
            i32(work.tile.head * sides.heads_per_tile + head),
            self._streamed.key(block),
            self._streamed.is_partial(block),
        )

    @device
    def load_resident(self, shape: PaddedTile, target: int, sides: Sides, tile: WorkTile, dov: bool, dim: int) -> None:
        """Start copying a tile of the side's `qk` or `dov`, from entry `dim` of each row on."""
        head = divide(tile.head * sides.heads_per_tile, sides.resident.group)[0]
        origin = tile.batch, head, i32(tile.q_start + tile.first_row), dim
        self._load(shape, target, sides, sides.resident, dov, origin, tile.q_length - tile.first_row)

    @device
    def load_streamed(
        self, shape: PaddedTile, target: int, sides: Sides, tile: WorkTile, dov: bool, dim: int, coords: tuple[int, ...]
    ) -> None:
        head = coords[0] if self.keys_resident else divide(coords[0], sides.streamed.group)[0]
        origin = tile.batch, head, i32(tile.k_start + coords[1]), dim
        self._load(shape, target, sides, sides.streamed, dov, origin, tile.kv_length - coords[1])

    @device
    def load_statistics(self, target: int, workspace: Workspace, tile: WorkTile, coords: tuple[int, ...]) -> None:
        """Start copying the statistics of a streamed block, if it is one of queries."""
        if self.keys_resident and cuda.threadIdx.x < PLANES * self.columns // 4:
            plane, column = divide(4 * cuda.threadIdx.x, self.columns)
            source = self.statistic_address(workspace, tile, coords[0], coords[1] + column, plane)
            memory.cp_async(target + 16 * cuda.threadIdx.x, source, True)

    @device
    def thread_rows(
        self, statistics: Registers, workspace: Workspace, seqlens: SeqlenInfo, tile: WorkTile, row: int
    ) -> ThreadRows:
        upper, lower, last = visible(seqlens, tile, row), visible(seqlens, tile, row + 8), tile.q_length - 1
        tokens = clamp(tile.first_row + row, 0, last), clamp(tile.first_row + row + 8, 0, last)
        if not self.keys_resident:
            for i in unrolled(2 * PLANES):
                query = tokens[0] if i < PLANES else tokens[1]
                statistics[i] = self._statistic.read(
                    self.statistic_address(workspace, tile, tile.head, query, i % PLANES)
                )
        return ThreadRows(upper, lower, tokens, statistics)

    @device
    def p_and_ds(
        self,
        s: Registers,
        dp: Registers,
        params: ScoreParams,
        tile: WorkTile,
        rows: ThreadRows,
        block: Any,
        statistics: int,
    ) -> None:
        """Replace s by p and dp by ds. The streamed `block` has those `coordinates` and loaded `statistics`."""
        (head, column, partial), (upper, lower) = block, (rows.upper, rows.lower)
        coords = tile.batch, head, column, i32(tile.kv_length - 1), rows.tokens[0], rows.tokens[1]
        if self.masked and not partial:
            self._orient(self._softmax.unmasked, s, dp, params, (statistics, rows.statistics), coords)
        else:
            self._orient(self._softmax, s, dp, params, (statistics, rows.statistics), coords)
        if vote_any((column < max(upper[0], lower[0])) | (i32(column + self.columns) > min(upper[1], lower[1]))):
            self._softmax.zero_hidden(s, column, upper, lower)
            self._softmax.zero_hidden(dp, column, upper, lower)

    @device
    def _orient(
        self, softmax: SoftmaxBackward, s: Registers, dp: Registers, params: ScoreParams, statistics: Any, coords: Any
    ) -> None:
        if self.keys_resident:
            softmax.of_query_columns(s, dp, params, statistics[0], coords)
        else:
            softmax.of_query_rows(s, dp, params, statistics[1], coords)

    @device
    def statistic_address(self, workspace: Workspace, tile: WorkTile, head: int, query: int, plane: int) -> int:
        start = tile.k_start if self.keys_resident else tile.q_start
        block = self._blocks.workspace_block(workspace, tile.batch, head, start, query)
        index = (block * PLANES + plane) * SWEEP_BLOCK_M + (query & SWEEP_BLOCK_M - 1)
        return workspace.statistics + index * self._statistic.size

    @device
    def _load(
        self, shape: PaddedTile, target: int, sides: Sides, side: Side, dov: bool, origin: tuple[int, ...], valid: int
    ) -> None:
        batch, head, token, dim = origin
        array, head_dim = (side.dov, sides.head_dim_v) if dov else (side.qk, sides.head_dim)
        source = at(array, batch, head, token) + dim * shape.size
        if self.unrolled:
            shape.load(target, source, array.strides[2], i32(valid), i32(head_dim - dim), self.threads)
            return
        row = i32(cuda.threadIdx.x // COPY_THREADS)
        while row < shape.rows:
            copy_row(shape, target, row, source + row * array.strides[2], i32(head_dim - dim), row < valid)
            row = i32(row + self.threads // COPY_THREADS)

    @property
    def _softmax(self) -> SoftmaxBackward:
        return SoftmaxBackward(self.traits, self.columns)

    @property
    def _streamed(self) -> KeyBlocks:
        return KeyBlocks(self.columns, self.listed)

    @property
    def _tiles(self) -> BackwardScheduler:
        return BackwardScheduler(self.rows, self.packed)

    @property
    def _blocks(self) -> BackwardScheduler:
        return BackwardScheduler(SWEEP_BLOCK_M, self.packed)

    @property
    def _statistic(self) -> Elements:
        return Elements(self.accumulator)
