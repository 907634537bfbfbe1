"""One attention call as the kernels see it, and the arguments that all of them take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.attention.flash import values
from numbakern.attention.flash.variants import BOX_COLUMNS, MERGE_THREADS, STATISTICS, Features, MergeConfig
from numbakern.attention.indices import as_heads, as_indices
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import as_scalar

if TYPE_CHECKING:
    import numbakern.attention.flash.merge

LONGEST = 2**29
"""Tokens, so that sums of positions and windows fit in 32 bits."""
_FEW_SPLITS = 4

_ATTENTION_COMBINE = KernelRef("attention_combine", lambda: numbakern.attention.flash.merge.build)


@stable_ids("attention")
@dataclass(frozen=True)
class Problem:
    features: Features
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    """The room for each sequence, or for all of them if they are packed."""
    left: int = LONGEST
    right: int = LONGEST
    ragged: bool = False
    """Whether lengths are read on the device."""
    page_size: int = 0

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def typical_queries(self) -> int:
        return ceil_div(self.queries, self.batch) if self.features.packed else self.queries

    @property
    def typical_keys(self) -> int:
        """That one sequence's queries see between them."""
        keys = ceil_div(self.keys, self.batch) if self.features.packed else self.keys
        return min(keys, self.left + self.typical_queries)

    @property
    def uneven(self) -> bool:
        """Whether some tiles of queries see more keys than others."""
        return self.ragged or self.right < self.queries

    def schedule(self, hardware: Hardware, rows: int, fold: int) -> tuple[int, ...]:
        """The argument `sequences.Schedule`, for tiles of `rows` that `fold` heads share."""
        heads, packed = self.heads // fold, self.features.packed
        lanes = heads if packed else self.batch * heads
        tiles = self.queries * fold // rows + self.batch if packed else ceil_div(self.queries * fold, rows)
        band = self.group // fold
        if self.uneven:  # as many lanes as have their keys and values in half of L2, in bands of equal size
            lane_bytes = self.keys * (self.features.depth + self.features.width) * self.features.dtype.itemsize
            bands = ceil_div(lanes // band, max(hardware.l2_bytes // 2 // lane_bytes, 1))
            band *= ceil_div(lanes // band, bands)
        return lanes * tiles, lanes, tiles, band, heads, fold


class Operands(NamedTuple):
    """Views as (batch, heads, tokens, size). Packed sequences are one batch, and pages stand for the batch."""

    result: View
    lse: View | None
    statistics: View | None
    q: View
    k: View
    v: View
    mask: View | None
    q_lengths: View | None
    kv_lengths: View | None
    page_table: View | None
    scale: float
    softcap: float | None


def readable(program: Program, view: View, dtype: DType) -> View:
    """`view`, or a copy of it, whose rows are whole vectors of `dtype`."""
    if view.dtype == dtype and view.vectorizable(VECTOR_BYTES // view.itemsize):
        return view
    return copies.repack(program, view, dtype, zero_padding=True)


def source(program: Program, view: View, dtype: DType, rows: int, heads: int = 1) -> tuple[Any, ...]:
    """The argument `feed.Source`, for boxes of `heads` by `rows`."""
    if not view.mappable or view.dtype != dtype or view.distinct().shape[2:] != view.shape[2:]:
        view = copies.repack(program, view, dtype)
    return view.tensor_map((1, heads, rows, BOX_COLUMNS)), *(extent > 1 for extent in view.distinct().shape[:2])


def scoring(problem: Problem, operands: Operands) -> tuple[Any, ...]:
    """The argument `scores.Scoring`."""
    cap, mask = operands.softcap or 1.0, operands.mask
    scalars = _scalar(problem, operands.scale / cap), _scalar(problem, cap)
    return *scalars, as_heads(mask), mask.strides[-1] if mask else 0


def _scalar(problem: Problem, value: float) -> Any:
    with np.errstate(over="ignore"):
        return as_scalar(np.array(value, problem.features.accumulator).tobytes())


def sequences(program: Program, problem: Problem, operands: Operands) -> tuple[Any, ...]:
    """The argument `sequences.Sequences`."""
    count = problem.batch + problem.features.packed
    lengths = [as_indices(program, view, count) for view in (operands.q_lengths, operands.kv_lengths)]
    return problem.batch, problem.queries, problem.keys, *lengths, problem.group, problem.left, problem.right


def pages(program: Program, problem: Problem, operands: Operands) -> tuple[Any, ...]:
    """The argument `addressing.Pages`."""
    table = operands.page_table
    return as_indices(program, table, *(table.shape if table else ())), problem.page_size, operands.k.shape[0]


def faults(program: Program, problem: Problem) -> tuple[Any, ...]:
    """The argument `checks.Faults`."""
    return values.faults(program, ragged=problem.ragged, packed=problem.features.packed, paged=problem.features.paged)


def with_output(
    program: Program, problem: Problem, operands: Operands, launch: Callable[[View, Any], None], splits: int = 1
) -> None:
    """Call `launch` with a view to write and the argument `results.Output`, and record what must follow it."""
    result, features = operands.result, problem.features
    extras = as_heads(operands.lse), as_heads(operands.statistics)
    batch, heads, tokens, width = result.shape
    if splits > 1:
        parts = program.scratch((splits, batch, heads, tokens, features.width + STATISTICS), features.accumulator)
        rest = width, splits, parts.strides[0]
        launch(parts[0], (as_heads(parts[0]), as_heads(None), as_heads(None), *rest))
        merge(program, problem, operands, parts[0], (as_heads(result), *extras, *rest), splits, parts.strides[0])
        return
    whole = result.vectorizable(VECTOR_BYTES // result.itemsize)
    stored = result if whole else program.scratch(result.shape, result.dtype, aligned_rows=True)
    launch(stored, (as_heads(stored), *extras, width, 1, 0))
    if not whole:
        copies.copy(program, result, stored)


def merge(
    program: Program,
    problem: Problem,
    operands: Operands,
    parts: View,
    output: Any,
    splits: int,
    stride: int,
    spans: View | None = None,
) -> None:
    """Record the merge of `splits` that lie `stride` bytes apart. With `spans`, that is only their usual count."""
    features = problem.features
    batch = 1 if features.packed else problem.batch
    config = MergeConfig(features.dtype, 128 if splits <= _FEW_SPLITS else 16)
    warps = batch * problem.heads * problem.queries * ceil_div(features.width, config.columns)
    layout = as_heads(parts), splits, stride, spans, parts.shape[1]
    unit = _scalar(problem, 1.0 if features.prescaled else operands.scale)
    arguments = layout, output, unit, batch, problem.heads, problem.queries, features.width, warps
    grid = ceil_div(32 * warps, MERGE_THREADS)
    program.launch(_ATTENTION_COMBINE, config, arguments, grid=grid, block=MERGE_THREADS)
