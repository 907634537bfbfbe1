"""The grouped tile scheduler: the expert and the rows of each work tile, read from the table that routing has made.

To a GEMM kernel, a grouped product is a batch with one matrix of B for each expert. A and the result are one matrix
each, with a batch stride of 0, and a work tile ends where its expert's rows do. In a weight's gradient it is K that
the experts divide: A and B are then one matrix each, and the result has one for each expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, registers, unrolled
from numbakern.compiler.parameters import Tensor, Tensor3
from numbakern.gemm.grouped.params import ENTRY_BYTES, GroupedSchedule, Grouping, Groups
from numbakern.gemm.params import EpilogueParams, SchedulerParams, Triangle
from numbakern.gemm.scheduler import WorkTile, tile_scheduler
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import cp_async
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import grouped_order

INDEX, ENTRY = Elements(INT32), Elements(INT32, ENTRY_BYTES // 4)


@dataclass(frozen=True)
class Choices(Static):
    """Reads the experts that tokens have chosen, in any integer dtype."""

    dtype: DType
    hints: str = ""

    @device
    def read(self, address: int) -> int:
        return i64(self._element.read(address))

    @device
    def expert(self, choices: int, pair: int, experts: int) -> int:
        """The expert of a pair in the flat `choices`. It is `experts` for a pair that is skipped, or out of range."""
        choice = self.read(choices + pair * self._element.size)
        return i32(choice if (choice >= 0) & (choice < experts) else experts)

    @property
    def _element(self) -> Elements:
        return Elements(self.dtype, hints=self.hints)


@dataclass(frozen=True)
class RowTiles(Static):
    """The row tiles of a `Groups` parameter."""

    grouping: Grouping
    hints: str = ""
    """The cache hints of the loads of `count` and `tile`."""

    @device
    def count(self, groups: Groups) -> int:
        return groups.most_tiles if self._unsorted else self._count.read(groups.table)

    @device
    def tile(self, groups: Groups, index: int) -> tuple[int, int, int]:
        """A tile's expert, first row and end. Only an unsorted pair that is skipped has no rows; its expert is 0."""
        if self._unsorted:
            expert = self._choices.expert(groups.table, index, groups.experts)
            used = expert < groups.experts
            return i32(expert if used else 0), i32(index), i32(index + used)
        entry = registers(ENTRY.count, i32)
        self._entry.load(entry, groups.table + (index + 1) * ENTRY_BYTES)
        return entry[0], entry[1], entry[2]

    @device
    def source(self, groups: Groups, row: int) -> int:
        """The row of A that a row of the product reads."""
        if not self._gathered:
            return i32(row)
        return divide(row if self._unsorted else INDEX.read(groups.pairs + 4 * row), groups.top_k)[0]

    @property
    def _gathered(self) -> bool:
        return self.grouping.gathered

    @property
    def _unsorted(self) -> bool:
        return self.grouping.unsorted is not None

    @property
    def _choices(self) -> Choices:
        assert self.grouping.unsorted is not None
        return Choices(self.grouping.unsorted, self.hints)

    @property
    def _count(self) -> Elements:
        return Elements(INT32, hints=self.hints)

    @property
    def _entry(self) -> Elements:
        return Elements(INT32, ENTRY.count, hints=self.hints)


@device
def cut_off(out: EpilogueParams, m: int) -> EpilogueParams:
    """`out` with only its first `m` rows."""
    return EpilogueParams(out.result, out.bias, out.residual, out.alpha, out.beta, m, out.n, out.a_scales, out.b_scales)


@dataclass(frozen=True)
class TileScheduler(Static):
    """The work tiles of a dense kernel, grouped or not. With no `grouping`, nothing of the groups is compiled."""

    grouping: Grouping | None
    block_m: int
    block_k: int
    triangle: Triangle | None = None

    @property
    def params(self) -> Any:
        """The type of the kernel's `schedule`."""
        return SchedulerParams if self.grouping is None else GroupedSchedule

    @property
    def by_rows(self) -> bool:
        return self.grouping is not None and self.grouping.axis == "m"

    @property
    def by_k(self) -> bool:
        return self.grouping is not None and self.grouping.axis == "k"

    @property
    def gathered(self) -> bool:
        return self.grouping is not None and self.grouping.gathered

    @device
    def count(self, schedule: Any) -> int:
        if self.by_rows:
            return i32(self._rows.count(schedule.groups) * schedule.bound.tiles_n)
        return schedule.bound.tiles if self.by_k else schedule.tiles

    @device
    def is_spare(self, schedule: Any, index: int) -> bool:
        """Whether a launch with a block for each work tile that there could be has none for this one."""
        return index >= self.count(schedule) if self.by_rows else False

    @device
    def work_tile(self, schedule: Any, index: int) -> WorkTile:
        """Work tile number `index`, which is below `count`. An empty expert's gradient has one K tile, of zeros."""
        if self.by_rows:
            bound, tiles_m = schedule.bound, self._rows.count(schedule.groups)
            tile_m, tile_n = grouped_order(index, tiles_m, bound.tiles_n, bound.group_m)
            expert = self._rows.tile(schedule.groups, tile_m)[0]
            return WorkTile(expert, expert, tile_m, tile_n, i32(0), bound.k_tiles)
        if self.by_k:
            tile = self._dense_tile(schedule.bound, index)
            begin, end = self.k_range(schedule, tile)
            k_tiles = max(divide(end - begin + self.block_k - 1, self.block_k)[0], i32(1))
            return WorkTile(tile.batch, tile.batch, tile.tile_m, tile.tile_n, i32(0), k_tiles)
        return self._dense_tile(schedule, index)

    @device
    def rows(self, schedule: Any, tile: WorkTile, out: EpilogueParams) -> tuple[int, EpilogueParams]:
        """The tile's first row, and `out` cut off after the last row that the tile may store."""
        if self.by_rows:
            _, begin, end = self._rows.tile(schedule.groups, tile.tile_m)
            return begin, cut_off(out, end)
        return i32(tile.tile_m * self.block_m), out

    @device
    def k_range(self, schedule: Any, tile: WorkTile) -> tuple[int, int]:
        """Where the tile's expert starts and ends along K, in a weight's gradient."""
        _, begin, end = self._rows.tile(schedule.groups, tile.batch)
        return begin, end

    @device
    def operands(self, schedule: Any, tile: WorkTile, a: Tensor3, b: Tensor3, k: int) -> tuple[Tensor3, Tensor3, int]:
        """A, B and K, cut to the tile's expert if the experts divide K."""
        if self.by_k:
            begin, end = self.k_range(schedule, tile)
            return Tensor(at(a, 0, 0, begin), a.strides), Tensor(at(b, 0, 0, begin), b.strides), i32(end - begin)
        return a, b, k

    @device
    def source(self, schedule: Any, row: int) -> int:
        """The row of A that a row of the product reads."""
        return self._rows.source(schedule.groups, row) if self.gathered else row

    @property
    def _rows(self) -> RowTiles:
        assert self.grouping is not None
        return RowTiles(self.grouping)

    @property
    def _dense_tile(self) -> Callable[[SchedulerParams, int], WorkTile]:
        return tile_scheduler(self.triangle)


@dataclass(frozen=True)
class Gather(Static):
    """A group of `threads` loads A's `tile`, padded or swizzled, by `cp.async`, each row from its own token.

    The rows past an expert's end are left as they are. They reach only rows of the product that are not stored.
    """

    scheduler: TileScheduler
    tile: Any
    threads: int

    @property
    def rows_per_thread(self) -> int:
        return max(self.tile.rows // self._row_step, 1)

    @device
    def find_sources(self, sources: Registers, schedule: Any, m0: int, end: int) -> None:
        """The token of each of the thread's rows, or -1."""
        for i in unrolled(self.rows_per_thread):
            row = i32(m0 + self._first()[0] + i * self._row_step)
            source = self.scheduler.source(schedule, min(row, i32(end - 1)))
            sources[i] = source if row < end else i32(-1)

    @device
    def load(self, tile: int, sources: Registers, a: int, row_stride: int, k_tile: int, k: int) -> None:
        """Start loading a K tile. Past `k` it gets zeros."""
        row, column = self._first()
        target, k0 = self.tile.address(tile, row, column), i32(k_tile * self.tile.columns + column)
        for i in unrolled(self.rows_per_thread):
            if sources[i] >= 0:
                cp_async(target + i * self._step_bytes, a + sources[i] * row_stride + k0 * self.tile.size, k0 < k)

    @device
    def _first(self) -> tuple[int, int]:
        """The row and column of the thread's first vector."""
        row, vector = divide(cuda.threadIdx.x & self.threads - 1, self._vectors)
        return row, i32(vector * (16 // self.tile.size))

    @property
    def _vectors(self) -> int:
        return self.tile.columns * self.tile.size // 16

    @property
    def _row_step(self) -> int:
        """It is a multiple of 8, after which a swizzle repeats."""
        return self.threads // self._vectors

    @property
    def _step_bytes(self) -> int:
        return self.tile.nbytes // self.tile.rows * self._row_step
