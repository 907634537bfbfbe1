"""Planning the reduction of each row of a view. Long rows are split, and another launch reduces the partial results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.arrays.reductions.params import (
    SHORT_ROWS_LAYOUT,
    SHORT_ROWS_TILE,
    THREADS,
    Constants,
    Reduction,
    RowSplits,
)
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.rowwise import interleaved
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.tiles.group_shape import LANES, PARTIAL_BYTES, GroupShape
from numbakern.tiles.narrow_shape import (
    MAX_COLUMNS,
    MIN_ROWS,
    NarrowConfig,
    narrow_declines,
    narrow_defers,
    narrow_layout,
)

if TYPE_CHECKING:
    import numbakern.arrays.reductions.kernel
    import numbakern.arrays.reductions.narrow
    import numbakern.arrays.reductions.short_rows

MAX_ROWS_PER_VECTOR, _BYTES_PER_WORD = 8, 4
_MIN_GROUP_SIZE = 4
"""The loads of a group of this size cover whole sectors."""
_MIN_ITERATIONS, _ITERATIONS_WORTH_SPLITTING = 8, 32
_MAX_ITERATIONS = 256
"""The most consecutive additions into one accumulator. Its rounding error grows with them."""
_LONGEST_SHORT_ROW = 512
_WAVES, _FEWER_WAVES = (4, 2, 8), (1, 2, 4)

_REDUCTION = KernelRef("reduction", lambda: numbakern.arrays.reductions.kernel.build)
_NARROW_ROWS = KernelRef("reduction_narrow_rows", lambda: numbakern.arrays.reductions.narrow.build_rows)
_NARROW_COLUMNS = KernelRef("reduction_narrow_columns", lambda: numbakern.arrays.reductions.narrow.build_columns)
_SHORT_ROWS = KernelRef("reduction_short_rows", lambda: numbakern.arrays.reductions.short_rows.build)


class Operands(NamedTuple):
    x: View
    y: View
    """The result is contiguous, with an element for each row."""
    constants: Constants
    indices: View | None = None
    """In an `argmax` of partial results, the index that each of them came from."""


@stable_ids(reduction="/variant", vec_size="run", along_row="along")
@dataclass(frozen=True)
class Traits:
    reduction: Reduction
    vec_size: int
    """The elements in one load."""
    along_row: bool
    """Whether they are neighbours in one row, rather than from `vec_size` neighbouring rows."""
    rank: int


@stable_ids("reduction", traits="variant", rows="lines", interleave="abreast")
@dataclass(frozen=True)
class Problem:
    traits: Traits
    rows: int
    """Where a vector lies across several rows, those count as one."""
    length: int
    interleave: int
    dense: bool = False
    """Whether they are rows of counted bytes that follow one another, from an aligned start."""

    @classmethod
    def of(cls, reduction: Reduction, x: View) -> "Problem":
        along_row, vec_size = x.unit_stride() and x.shape[-1] > 1, VECTOR_BYTES // x.itemsize
        if x.dtype.names:  # a state of several fields is a vector by itself
            along_row, vec_size = False, 1
        if not along_row:
            vec_size = min(vec_size, MAX_ROWS_PER_VECTOR)
            sizes = (vec_size, _BYTES_PER_WORD, 1) if reduction.counts_bytes else (vec_size, 1)
            vec_size = next(size for size in sizes if x.vectorizable(size, -2))
        rows_per_vector = 1 if along_row else vec_size
        rows, neighbours = math.prod(x.shape[:-1]) // rows_per_vector, x.shape[-2] // rows_per_vector
        interleave = min(next_power_of_two(neighbours), LANES) if interleaved(x) and not along_row else 1
        traits = Traits(reduction, vec_size, along_row, x.ndim - 1)
        dense = reduction.counts_bytes and along_row and x.contiguous and x.offset % VECTOR_BYTES == 0
        return cls(traits, rows, x.shape[-1], interleave, dense)

    @property
    def loads(self) -> int:
        """The loads that each row takes."""
        return ceil_div(self.length, self.traits.vec_size) if self.traits.along_row else self.length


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
        # Where a thread's results take long to combine, beside its loads, fewer threads each do more
        reduction = problem.traits.reduction
        is_dear = reduction.counts_bytes or bool(reduction.partial().result.names)
        min_iterations, wave_counts = (2 * _MIN_ITERATIONS, _FEWER_WAVES) if is_dear else (_MIN_ITERATIONS, _WAVES)
        least = min(problem.loads, _MIN_GROUP_SIZE >> reduction.counts_bytes) if problem.interleave == 1 else 1
        size = min(max(problem.loads // min_iterations, least), THREADS // problem.interleave)
        groups = GroupShape.of_at_least(size, problem.interleave)
        iterations, blocks = ceil_div(problem.loads, groups.size), ceil_div(problem.rows, groups.per_block)
        wave = hardware.multiprocessors * hardware.threads_per_multiprocessor // groups.threads
        most = iterations // min_iterations if iterations > _ITERATIONS_WORTH_SPLITTING else 1
        counts = (
            max(min(waves * wave // blocks, most), ceil_div(iterations, _MAX_ITERATIONS)) for waves in wave_counts
        )
        for splits in dict.fromkeys(counts):
            yield ReductionConfig(groups.size, splits)

    def launch(self, program: Program, problem: Problem, config: ReductionConfig, operands: Operands) -> None:
        traits, groups = problem.traits, GroupShape(config.group_size, problem.interleave)
        reduction, (x, y, constants, source_indices) = traits.reduction, operands
        per_iteration = groups.size * (traits.vec_size if traits.along_row else 1)
        length = round_up(ceil_div(problem.length, config.splits), per_iteration)
        splits = ceil_div(problem.length, length)
        values, indices = (None, y) if reduction.is_arg else (y, None)
        if splits > 1:
            values, indices = _partials(program, reduction, y.size, splits)
        compiled = reduction if values is y else reduction.partial()
        vectors = x if traits.along_row else x[..., :: traits.vec_size, :]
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
            constants=constants,
        )
        program.launch(
            _REDUCTION,
            replace(traits, reduction=compiled),
            arguments,
            grid=row_blocks * splits,
            block=groups.threads,
            shared=groups.shared_bytes * ceil_div(reduction.partial().result.itemsize, PARTIAL_BYTES),
        )
        if values is not None and splits > 1:
            _reduce_partials(program, reduction, Operands(values, y, constants, indices))


def _partials(program: Program, reduction: Reduction, rows: int, splits: int) -> tuple[View, View | None]:
    """Scratch memory for the splits' states, and for the indices that they came from."""
    states = program.scratch((rows, splits), reduction.partial().result)
    return states, program.scratch((rows, splits), dtypes.INT64) if reduction.is_arg else None


def _reduce_partials(program: Program, reduction: Reduction, partials: Operands) -> None:
    kernel, rest = GroupPerRow(), Problem.of(reduction.of_partials(), partials.x)
    kernel.launch(program, rest, kernel.choose(rest, program.hardware), partials)


@dataclass(frozen=True)
class NarrowRows:
    """What the kernel that reduces the short rows is compiled for."""

    reduction: Reduction
    columns: int


class Narrow(Kernel[Problem, NarrowConfig]):
    """For a matrix with a few columns. Those are the problem's rows, unless its rows are short."""

    name = "narrow"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        reduction = problem.traits.reduction
        if problem.traits.rank > 1 or reduction.accumulator.kind == "c" or reduction.source.names:
            return "it takes one matrix, and a real result"
        return narrow_declines(self._matrix(problem)[1], reduction.source)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        rows, columns = self._matrix(problem)
        if columns == 1 or (problem.traits.along_row and not self._along_rows(problem)):
            return "it has one column, or contiguous ones"
        return narrow_defers(rows, columns, problem.traits.reduction.source, whole_rows=problem.traits.along_row)

    def choose(self, problem: Problem, hardware: Hardware) -> NarrowConfig:
        for_kernel = NarrowConfig.for_rows if self._along_rows(problem) else NarrowConfig.for_columns
        return for_kernel(self._matrix(problem)[1], problem.traits.reduction.source)

    def launch(self, program: Program, problem: Problem, config: NarrowConfig, operands: Operands) -> None:
        reduction, (x, y, constants, _), (rows, columns) = problem.traits.reduction, operands, self._matrix(problem)
        shape = config.shape(rows, columns)
        if self._along_rows(problem):
            program.launch(
                _NARROW_ROWS,
                NarrowRows(reduction, columns),
                Arguments(x=x.tensor(), out=y.address, shape=shape, constants=constants),
                grid=shape.tiles,
                block=THREADS,
                shared=narrow_layout(shape, x.dtype).nbytes,
            )
            return
        values, indices = _partials(program, reduction, columns, shape.tiles)
        program.launch(
            _NARROW_COLUMNS,
            reduction.partial(),
            Arguments(
                x=x.moveaxis(0, 1).tensor(),
                out_values=values.address,
                out_indices=tensor_of(indices, 0).address,
                shape=shape,
                constants=constants,
            ),
            grid=shape.tiles,
            block=THREADS,
            shared=narrow_layout(shape, x.dtype, reduction.partial_bytes).nbytes,
        )
        _reduce_partials(program, reduction, Operands(values, y, constants, indices))

    def _along_rows(self, problem: Problem) -> bool:
        return problem.length <= MAX_COLUMNS

    def _matrix(self, problem: Problem) -> tuple[int, int]:
        rows = problem.rows * (1 if problem.traits.along_row else problem.traits.vec_size)
        return (rows, problem.length) if self._along_rows(problem) else (problem.length, rows)


class ShortRows(Kernel[Problem, NarrowConfig]):
    name = "short_rows"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not (problem.traits.reduction.counts_bytes and problem.dense):
            return "it counts the bytes of a dense, aligned matrix"
        return f"it takes rows of at most {_LONGEST_SHORT_ROW}" if problem.length > _LONGEST_SHORT_ROW else None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return f"it is for at least {MIN_ROWS} rows" if problem.rows < MIN_ROWS else None

    def choose(self, problem: Problem, hardware: Hardware) -> NarrowConfig:
        """Every tile must start on 16 bytes."""
        together = VECTOR_BYTES // math.gcd(VECTOR_BYTES, problem.length)
        return NarrowConfig(SHORT_ROWS_TILE // problem.length // together * together)

    def launch(self, program: Program, problem: Problem, config: NarrowConfig, operands: Operands) -> None:
        shape, reduction = config.shape(problem.rows, problem.length), problem.traits.reduction
        arguments = Arguments(x=operands.x.address, out=operands.y.address, shape=shape, constants=operands.constants)
        program.launch(
            _SHORT_ROWS, reduction, arguments, grid=shape.tiles, block=THREADS, shared=SHORT_ROWS_LAYOUT.nbytes
        )


KERNELS = (Narrow(), ShortRows(), GroupPerRow())
