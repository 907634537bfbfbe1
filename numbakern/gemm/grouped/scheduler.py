"""The grouped tile scheduler: the expert and the rows of each work tile, read from the table that routing has made.

To a GEMM kernel, a grouped product is a batch with one matrix of B for each expert. A and the result are one matrix
each, with a batch stride of 0, and a work tile ends where its expert's rows do. In a weight's gradient it is K that
the experts divide: A and B are then one matrix each, and the result has one for each expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Static, device, i32, i64, registers
from numbakern.gemm.grouped.params import ENTRY_BYTES, GroupedSchedule, Grouping, Groups
from numbakern.gemm.params import EpilogueParams, SchedulerParams, Triangle
from numbakern.gemm.scheduler import WorkTile, tile_scheduler
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import grouped_order

INDEX, ENTRY = Elements(INT32), Elements(INT32, ENTRY_BYTES // 4)


@dataclass(frozen=True)
class Choices(Static):
    """Reads the experts that tokens have chosen, in any integer dtype."""

    dtype: DType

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
        return Elements(self.dtype)


@dataclass(frozen=True)
class RowTiles(Static):
    """The row tiles of a `Groups` parameter."""

    grouping: Grouping

    @device
    def count(self, groups: Groups) -> int:
        return groups.most_tiles if self._unsorted else INDEX.read(groups.table)

    @device
    def tile(self, groups: Groups, index: int) -> tuple[int, int, int]:
        """A tile's expert, first row and end. Only an unsorted pair that is skipped has no rows; its expert is 0."""
        if self._unsorted:
            expert = self._choices.expert(groups.table, index, groups.experts)
            used = expert < groups.experts
            return i32(expert if used else 0), i32(index), i32(index + used)
        entry = registers(ENTRY.count, i32)
        ENTRY.load(entry, groups.table + (index + 1) * ENTRY_BYTES)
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
        return Choices(self.grouping.unsorted)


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
    def work_tile(self, schedule: Any, index: int) -> WorkTile:
        """Work tile number `index`, which is below `count`. An empty expert's gradient has one K tile, of zeros."""
        if self.by_rows:
            bound, tiles_m = schedule.bound, self._rows.count(schedule.groups)
            tile_m, tile_n = grouped_order(index, tiles_m, bound.tiles_n, bound.group_m)
            expert = self._rows.tile(schedule.groups, tile_m)[0]
            return WorkTile(expert, expert, tile_m, tile_n, i32(0), bound.k_tiles)
        if self.by_k:
            tile = self._dense_tile(schedule.bound, index)
            begin, end = self.k_range(schedule, tile, 0)
            k_tiles = max(divide(end - begin + self.block_k - 1, self.block_k)[0], i32(1))
            return WorkTile(tile.batch, tile.batch, tile.tile_m, tile.tile_n, i32(0), k_tiles)
        return self._dense_tile(schedule, index)

    @device
    def rows(self, schedule: Any, tile: WorkTile, out: EpilogueParams) -> tuple[int, EpilogueParams]:
        """The tile's first row, and `out` cut off after the last row that the tile may store."""
        if self.by_rows:
            _, begin, end = self._rows.tile(schedule.groups, tile.tile_m)
            terms = out.result, out.bias, out.residual, out.alpha, out.beta
            return begin, EpilogueParams(*terms, end, out.n, out.a_scales, out.b_scales)
        return i32(tile.tile_m * self.block_m), out

    @device
    def k_range(self, schedule: Any, tile: WorkTile, k: int) -> tuple[int, int]:
        """Where K tile 0 starts, and where K ends."""
        if self.by_k:
            _, begin, end = self._rows.tile(schedule.groups, tile.batch)
            return begin, end
        return i32(0), i32(k)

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
