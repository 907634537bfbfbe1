"""The host's side of routing: the launches that sort the pairs, list the row tiles, and combine the experts' rows.

A kernel's plan asks a `Routing` for its `groups`, with its own `block_m`. That records whatever launch is still needed.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from numbakern.base.dtypes import INT32
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
from numbakern.gemm.grouped import params
from numbakern.gemm.grouped.params import CombineConfig, Grouping, Groups, OffsetFaults

if TYPE_CHECKING:
    import numbakern.gemm.grouped.combine
    import numbakern.gemm.grouped.sort
    import numbakern.gemm.grouped.table

_GROUPED_TABLE = KernelRef("grouped_table", lambda: numbakern.gemm.grouped.table.build)
_MOE_SORT = KernelRef("moe_sort", lambda: numbakern.gemm.grouped.sort.build)
_MOE_COMBINE = KernelRef("moe_combine", lambda: numbakern.gemm.grouped.combine.build)

BAD_EXPERT = "experts holds {value}; expected values from 0 to {limit}, or -1 to skip"
BAD_OFFSETS: Any = OffsetFaults._make(
    (
        "offsets starts with {value}; expected 0",
        "offsets holds {value} after {limit}; expected it never to fall",
        "offsets holds {value}; expected at most the {limit} rows of x",
    )
)
WHOLE = 0
"""The `block_m` that gives each expert exactly one tile, with all its rows or with none."""

_ZEROED_BYTES = 1 << 16
"""What one block zeroes at least, if no row has an expert."""


class Routing(ABC):
    """Which expert each of a product's `rows` uses. Only the device knows."""

    offsets: View

    def __init__(self, rows: int, experts: int) -> None:
        self.rows, self.experts = rows, experts
        self._groups: dict[int, Groups] = {}

    def grouping(self, *, gathered: bool) -> Grouping:
        return Grouping(gathered=gathered)

    def groups(self, program: Program, block_m: int) -> Groups:
        if block_m not in self._groups:
            self._groups[block_m] = self._record(program, block_m)
        return self._groups[block_m]

    def _table(self, program: Program, block_m: int) -> Groups:
        """An empty table. Each expert that has rows may leave all but one row of a tile unused."""
        unused = min(self.experts, self.rows) * (block_m - 1)
        most = self.experts if block_m == WHOLE else (self.rows + unused) // block_m
        return Groups(program.scratch((most + 1, params.ENTRY_BYTES // 4), INT32).address, most, self.experts)

    @abstractmethod
    def _record(self, program: Program, block_m: int) -> Groups: ...


class ByOffsets(Routing):
    """Rows that the caller has sorted. Those of the contiguous `result` that have no expert are zeroed.

    `offsets` that are only a `part` of the caller's, for a range of experts, need not start at 0.
    """

    def __init__(self, rows: int, offsets: View, result: View | None = None, *, part: bool = False) -> None:
        super().__init__(rows, offsets.size - 1)
        self.offsets, self._result, self._part = offsets, result, part

    def _record(self, program: Program, block_m: int) -> Groups:
        groups, result = self._table(program, block_m), self._result
        nbytes = 0 if result is None else result.nbytes
        arguments = Arguments(
            offsets=self.offsets.tensor(),
            groups=groups,
            rows=self.rows,
            block_m=block_m,
            latest_start=self.rows if self._part else 0,
            result=0 if result is None else result.address,
            row_bytes=nbytes // max(self.rows, 1),
            faults=OffsetFaults._make(program.fault(ValueError, message) for message in BAD_OFFSETS),
        )
        grid = 1 + min(ceil_div(nbytes, _ZEROED_BYTES), 4 * program.hardware.multiprocessors)
        program.launch(_GROUPED_TABLE, self.offsets.dtype, arguments, grid=grid, block=params.TABLE_THREADS)
        return groups


class ByChoices(Routing):
    """The pairs of `choices`, which is (tokens, top_k). Few are left as they are, and more are sorted by expert."""

    def __init__(self, program: Program, choices: View, experts: int, *, sort: bool) -> None:
        super().__init__(choices.size, experts)
        self.choices, self.top_k, self.sorted = copies.contiguous(program, choices), choices.shape[1], sort
        shapes = (experts + 1,), (self.rows,), choices.shape
        self.offsets, self.pairs, self.positions = (program.scratch(shape, INT32) for shape in shapes)
        """The first row of each expert, the pair of each row, and the row of each pair. Skipped pairs come last."""

    def grouping(self, *, gathered: bool) -> Grouping:
        return Grouping(gathered=gathered, unsorted=None if self.sorted else self.choices.dtype)

    def _record(self, program: Program, block_m: int) -> Groups:
        if not self.sorted:
            return Groups(self.choices.address, self.rows, self.experts, top_k=self.top_k)
        if self._groups:
            groups = ByOffsets(self.rows, self.offsets).groups(program, block_m)
            return groups._replace(pairs=self.pairs.address, top_k=self.top_k)
        groups = self._table(program, block_m)._replace(pairs=self.pairs.address, top_k=self.top_k)
        chunks = max(ceil_div(self.rows, params.SORT_THREADS), 1)
        chunks_per_block = ceil_div(chunks, program.hardware.multiprocessors)
        arguments = Arguments(
            choices=self.choices.address,
            groups=groups,
            offsets=self.offsets.address,
            positions=self.positions.address,
            rows=self.rows,
            rows_per_block=chunks_per_block * params.SORT_THREADS,
            block_m=block_m,
        )
        grid, shared = ceil_div(chunks, chunks_per_block), params.sort_layout(self.experts).nbytes
        program.launch(_MOE_SORT, self.choices.dtype, arguments, grid=grid, block=params.SORT_THREADS, shared=shared)
        return groups


class ExpertRange(ByOffsets):
    """The experts from `first` to `last` of a sorted routing, numbered from 0."""

    def __init__(self, whole: Routing, first: int, last: int) -> None:
        super().__init__(whole.rows, whole.offsets[first : last + 1], part=True)
        self._whole = whole

    def _record(self, program: Program, block_m: int) -> Groups:
        whole = self._whole.groups(program, WHOLE)
        return super()._record(program, block_m)._replace(pairs=whole.pairs, top_k=whole.top_k)


def combine(
    program: Program,
    y: View,
    rows: View,
    weights: View,
    choices: View,
    positions: View | None,
    experts: int,
    scales: View | None = None,
) -> None:
    """Record `y[t] = sum over j of weights[t, j] * rows[positions[t, j]]`, and the check of `choices`.

    `y` and `rows` are contiguous. With no `positions`, each pair's row has its own number. `scales` has a float32
    factor for each row.
    """
    (tokens, columns), width = y.shape, VECTOR_BYTES // max(y.itemsize, rows.itemsize)
    config = CombineConfig(
        y.dtype,
        rows.dtype,
        weights.dtype,
        choices.dtype,
        1 if columns % width else width,
        positions is not None,
        scales is not None,
    )
    blocks = max(ceil_div(columns, config.vector_width * params.COMBINE_THREADS), 1)
    arguments = Arguments(
        y=y.tensor(1),
        rows=rows.tensor(1),
        weights=weights.tensor(),
        choices=choices.tensor(),
        positions=0 if positions is None else positions.address,
        scales=0 if scales is None else scales.address,
        columns=columns,
        blocks_per_token=blocks,
        top_k=choices.shape[1],
        experts=experts,
        fault=program.fault(ValueError, BAD_EXPERT),
    )
    program.launch(_MOE_COMBINE, config, arguments, grid=tokens * blocks, block=params.COMBINE_THREADS)
