"""Planning the reduction of each row of a view. Long rows are split, and another launch reduces the partial results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.rowwise import interleaved
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import I32, I64, Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.tiles.group_shape import LANES, GroupShape
from numbakern.tiles.narrow_shape import (
    MAX_COLUMNS,
    NarrowConfig,
    narrow_declines,
    narrow_defers,
    narrow_layout,
)

if TYPE_CHECKING:
    import numbakern.arrays.reductions.kernel
    import numbakern.arrays.reductions.narrow

THREADS = 256
NARROW_PARTIAL_BYTES = 12
"""A thread's widest accumulator, and its index."""
_MAX_ROWS_PER_VECTOR = 8
_MIN_GROUP_SIZE = 4
"""The loads of a group of this size cover whole sectors."""
_MIN_ITERATIONS, _ITERATIONS_WORTH_SPLITTING = 8, 32
_MAX_ITERATIONS = 256
"""The most consecutive additions into one accumulator. Its rounding error grows with them."""
_WAVES = (4, 2, 8)

_REDUCTION = KernelRef("reduction", lambda: numbakern.arrays.reductions.kernel.build)
_NARROW_ROWS = KernelRef("reduction_narrow_rows", lambda: numbakern.arrays.reductions.narrow.build_rows)
_NARROW_COLUMNS = KernelRef("reduction_narrow_columns", lambda: numbakern.arrays.reductions.narrow.build_columns)


def accumulator_for(name: str, dtype: DType) -> DType:
    """What `name` combines values of `dtype` in. It has at least the 4 bytes that lanes exchange."""
    if dtype.kind in "biu" and name == "sum":
        return dtypes.INT64  # it wraps as every narrower or unsigned type does
    return dtypes.INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtypes.computed_as(dtype)


class Operands(NamedTuple):
    x: View
    y: View
    """The result is contiguous, with an element for each row."""
    divisor: int
    indices: View | None = None
    """In an `argmax` of partial results, the index that each of them came from."""


@stable_ids(vec_size="run", along_row="along")
@dataclass(frozen=True)
class Variant:
    name: str
    source: DType
    accumulator: DType
    result: DType
    vec_size: int
    """The elements in one load."""
    along_row: bool
    """Whether they are neighbours in one row, rather than from `vec_size` neighbouring rows."""
    rank: int


@stable_ids("reduction", rows="lines", interleave="abreast")
@dataclass(frozen=True)
class Problem:
    variant: Variant
    rows: int
    """Where a vector lies across several rows, those count as one."""
    length: int
    interleave: int

    @classmethod
    def of(cls, name: str, x: View, accumulator: DType, result: DType) -> "Problem":
        along_row, vec_size = x.unit_stride() and x.shape[-1] > 1, VECTOR_BYTES // x.itemsize
        if not along_row:
            vec_size = min(vec_size, _MAX_ROWS_PER_VECTOR)
            vec_size = vec_size if x.vectorizable(vec_size, -2) else 1
        rows_per_vector = 1 if along_row else vec_size
        rows, neighbours = math.prod(x.shape[:-1]) // rows_per_vector, x.shape[-2] // rows_per_vector
        interleave = min(next_power_of_two(neighbours), LANES) if interleaved(x) and not along_row else 1
        variant = Variant(name, x.dtype, accumulator, result, vec_size, along_row, x.ndim - 1)
        return cls(variant, rows, x.shape[-1], interleave)

    @property
    def loads(self) -> int:
        """The loads that each row takes."""
        return ceil_div(self.length, self.variant.vec_size) if self.variant.along_row else self.length


class RowSplits(NamedTuple):
    """The kernel's parameter for how the rows are split."""

    rows: I64
    length: I64
    row_blocks: I32
    """The blocks for each split."""
    splits: I32
    split_length: I32


@stable_ids(group_size="team", splits="pieces")
@dataclass(frozen=True)
class ReductionConfig:
    group_size: int
    splits: int


class GroupPerRow(Kernel[Problem, ReductionConfig]):
    name = "teams"

    def choose(self, problem: Problem, hardware: Hardware) -> ReductionConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ReductionConfig]:
        least = min(problem.loads, _MIN_GROUP_SIZE) if problem.interleave == 1 else 1
        size = min(max(problem.loads // _MIN_ITERATIONS, least), THREADS // problem.interleave)
        groups = GroupShape.of_at_least(size, problem.interleave)
        iterations, blocks = ceil_div(problem.loads, groups.size), ceil_div(problem.rows, groups.per_block)
        wave = hardware.multiprocessors * hardware.threads_per_multiprocessor // groups.threads
        most = iterations // _MIN_ITERATIONS if iterations > _ITERATIONS_WORTH_SPLITTING else 1
        counts = (max(min(waves * wave // blocks, most), ceil_div(iterations, _MAX_ITERATIONS)) for waves in _WAVES)
        for splits in dict.fromkeys(counts):
            yield ReductionConfig(groups.size, splits)

    def launch(self, program: Program, problem: Problem, config: ReductionConfig, operands: Operands) -> None:
        variant, groups = problem.variant, GroupShape(config.group_size, problem.interleave)
        x, y, divisor, source_indices = operands
        is_arg = variant.name.startswith("arg")
        per_iteration = groups.size * (variant.vec_size if variant.along_row else 1)
        length = round_up(ceil_div(problem.length, config.splits), per_iteration)
        splits = ceil_div(problem.length, length)
        values, indices = (None, y) if is_arg else (y, None)
        if splits > 1:
            values = program.scratch((y.size, splits), variant.accumulator)
            indices = program.scratch((y.size, splits), dtypes.INT64) if is_arg else None
        name = "sum" if variant.name == "mean" and splits > 1 else variant.name
        result = variant.accumulator if values is not y else variant.result
        vectors = x if variant.along_row else x[..., :: variant.vec_size, :]
        row_blocks = ceil_div(problem.rows, groups.per_block)
        arguments = Arguments(
            x=vectors.tensor(),
            shape=vectors.shape[:-1],
            problem=RowSplits(
                rows=problem.rows, length=problem.length, row_blocks=row_blocks, splits=splits, split_length=length
            ),
            groups=groups.params,
            out_values=tensor_of(values, 0).address,
            out_indices=tensor_of(indices, 0).address,
            source_indices=tensor_of(source_indices, 0).address,
            divisor=divisor,
        )
        program.launch(
            _REDUCTION,
            replace(variant, name=name, result=result),
            arguments,
            grid=row_blocks * splits,
            block=groups.threads,
            shared=groups.shared_bytes,
        )
        if values is not None and splits > 1:
            _reduce_partials(program, variant, Operands(values, y, divisor, indices))


def _reduce_partials(program: Program, variant: Variant, partials: Operands) -> None:
    kernel, rest = GroupPerRow(), Problem.of(variant.name, partials.x, variant.accumulator, variant.result)
    kernel.launch(program, rest, kernel.choose(rest, program.hardware), partials)


@dataclass(frozen=True)
class NarrowVariant:
    name: str
    source: DType
    accumulator: DType
    result: DType
    columns: int = 0
    """It is compiled in only for the kernel that reduces the rows."""


class Narrow(Kernel[Problem, NarrowConfig]):
    """For a matrix with a few columns. Those are the problem's rows, unless its rows are short."""

    name = "narrow"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.variant.rank > 1 or problem.variant.accumulator.kind == "c":
            return "it takes one matrix, and a real result"
        return narrow_declines(self._matrix(problem)[1], problem.variant.source)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        rows, columns = self._matrix(problem)
        if columns == 1 or (problem.variant.along_row and not self._along_rows(problem)):
            return "it has one column, or contiguous ones"
        return narrow_defers(rows, columns, problem.variant.source, whole_rows=problem.variant.along_row)

    def choose(self, problem: Problem, hardware: Hardware) -> NarrowConfig:
        for_kernel = NarrowConfig.for_rows if self._along_rows(problem) else NarrowConfig.for_columns
        return for_kernel(self._matrix(problem)[1], problem.variant.source)

    def launch(self, program: Program, problem: Problem, config: NarrowConfig, operands: Operands) -> None:
        variant, (x, y, divisor, _), (rows, columns) = problem.variant, operands, self._matrix(problem)
        shape = config.shape(rows, columns)
        if self._along_rows(problem):
            program.launch(
                _NARROW_ROWS,
                NarrowVariant(variant.name, x.dtype, variant.accumulator, variant.result, columns),
                Arguments(x=x.tensor(), out=y.address, shape=shape, divisor=divisor),
                grid=shape.tiles,
                block=THREADS,
                shared=narrow_layout(shape, x.dtype).nbytes,
            )
            return
        values = program.scratch((columns, shape.tiles), variant.accumulator)
        indices = program.scratch(values.shape, dtypes.INT64) if variant.name.startswith("arg") else None
        program.launch(
            _NARROW_COLUMNS,
            NarrowVariant("sum" if variant.name == "mean" else variant.name, x.dtype, values.dtype, values.dtype),
            Arguments(
                x=x.moveaxis(0, 1).tensor(),
                out_values=values.address,
                out_indices=tensor_of(indices, 0).address,
                shape=shape,
            ),
            grid=shape.tiles,
            block=THREADS,
            shared=narrow_layout(shape, x.dtype, NARROW_PARTIAL_BYTES).nbytes,
        )
        _reduce_partials(program, variant, Operands(values, y, divisor, indices))

    def _along_rows(self, problem: Problem) -> bool:
        return problem.length <= MAX_COLUMNS

    def _matrix(self, problem: Problem) -> tuple[int, int]:
        rows = problem.rows * (1 if problem.variant.along_row else problem.variant.vec_size)
        return (rows, problem.length) if self._along_rows(problem) else (problem.length, rows)


KERNELS = (Narrow(), GroupPerRow())
