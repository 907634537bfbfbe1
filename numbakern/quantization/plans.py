"""Recording a quantization or a dequantization in a `Program`, which may be another op's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, UINT8, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.launch import Fault
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import F32, I32, I64, Address, Arguments, FastDivmod, divmod_by
from numbakern.dispatch.kernel import Kernel
from numbakern.quantization.formats import (
    BAD_ROW_COUNT,
    DEFAULT_THRESHOLD,
    FORMATS,
    LARGEST_E4M3,
    TOO_LARGE,
    TOO_SMALL,
    Format,
)
from numbakern.quantization.params import CodeTraits, code_traits, contiguous_parts, qtensor
from numbakern.quantization.scheme import Parts, Scheme

if TYPE_CHECKING:
    import numbakern.quantization.check_range
    import numbakern.quantization.dequantize
    import numbakern.quantization.quantize_one_pass
    import numbakern.quantization.quantize_two_pass
    import numbakern.quantization.row_counts

THREADS = 256
STATS_VECTORS = 4
"""The loads that a thread of the statistics kernel has in flight."""
STATS_BYTES = 8
CHECK_LOADS = 8
"""The loads that a thread of the range check has in flight."""
REDUCTION_SMEM = SharedLayout(partials=Repeated(2, 128))
"""Each of a group's two statistics has a float32 for every warp. A float64 sum, which is alone, takes both."""

_WARP, _MAX_THREADS = 32, 1024
_MIN_VEC_SIZE = 8
"""Such a vector fills whole bytes in every format."""
_THREAD_VALUES = 32
"""The values that a thread holds at once."""
_SMALL_GROUP = 128
_STATS_BLOCKS_PER_SM = 32
"""Groups are split until the statistics kernel has so many blocks for each multiprocessor."""
_CHECK_THREADS_PER_SM = 512
MAX_INDEX = 2**31 - 2**26
"""Kernels count rows, columns and groups in 32 bits, and a block counts on past the last."""

_ONE_PASS = KernelRef("quantize_local", lambda: numbakern.quantization.quantize_one_pass.build)
_STATISTICS = KernelRef("quantize_statistics", lambda: numbakern.quantization.quantize_two_pass.build_statistics)
_SCALES = KernelRef("quantize_scales", lambda: numbakern.quantization.quantize_two_pass.build_scales)
_ENCODE = KernelRef("quantize_encode", lambda: numbakern.quantization.quantize_two_pass.build_encode)
_CHECK_RANGE = KernelRef("quantize_check_range", lambda: numbakern.quantization.check_range.build)
_ROW_COUNTS = KernelRef("quantize_row_counts", lambda: numbakern.quantization.row_counts.build)
_DEQUANTIZE = KernelRef("dequantize", lambda: numbakern.quantization.dequantize.build)


@stable_ids("quantize")
@dataclass(frozen=True)
class Problem:
    scheme: Scheme
    dtype: DType
    aligned: bool
    """Whether each row of the dense array starts on 16 bytes."""

    def vec_size(self, most: int) -> int:
        """Up to `most`, the longest vector that divides every row and group, or else the shortest that there is."""
        return max(math.gcd(most, self.scheme.shape[-1], self.scheme.group[1]), _MIN_VEC_SIZE)

    def vectorized(self, vec_size: int) -> bool:
        """Whether each vector of a row is aligned and full."""
        return self.aligned and self.scheme.shape[-1] % vec_size == 0

    def group_vectors(self, vec_size: int) -> int:
        return self.scheme.group[0] * ceil_div(self.scheme.group[1], vec_size)

    def unrollable(self, vec_size: int) -> bool:
        """Whether a vector is one load with one scale, so that a thread has the registers for several."""
        return self.vectorized(vec_size) and code_traits(self.scheme, vec_size).scale_vec_size == vec_size


@stable_ids("dequantize")
class DequantizeProblem(Problem):
    """It has other kernels than quantizing the same array has, and so its own tuned entries."""


class RowCounts(NamedTuple):
    """An int32 for each matrix: how many of its first rows are data. The address is 0 if all rows are."""

    address: Address = 0
    matrix_rows: FastDivmod = divmod_by(1)

    @property
    def given(self) -> bool:
        return self.address != 0


_ALL_ROWS = RowCounts()


class Operands(NamedTuple):
    dense: View
    """A matrix with contiguous rows."""
    parts: Parts
    threshold: float = DEFAULT_THRESHOLD
    check_range: bool = False
    counts: RowCounts = _ALL_ROWS


class RangeCheck(NamedTuple):
    """The parameters of check_range.py."""

    size: I64 = 0
    columns: I64 = 0
    too_small: Address = 0
    least: F32 = 0
    blocks: I32 = 0


# Quantizing in one pass


@stable_ids(vec_size="count", vectors="runs", threads_per_group="team", groups_per_thread="repeats")
@dataclass(frozen=True)
class OnePassConfig:
    vec_size: int
    vectors: int
    """A thread holds so many of one group."""
    threads_per_group: int
    groups_per_thread: int

    @property
    def group_capacity(self) -> int:
        return self.vec_size * self.vectors * self.threads_per_group

    @property
    def threads(self) -> int:
        return max(self.threads_per_group, THREADS // 2)

    @property
    def blocks_per_sm(self) -> int:
        """The blocks that a multiprocessor must have the registers for."""
        return _MAX_THREADS // self.threads


@dataclass(frozen=True)
class OnePassTraits:
    config: OnePassConfig
    codes: CodeTraits
    dtype: DType
    vectorized: bool
    flat: bool
    """Whether each group fills its threads and follows the last in memory. The kernel then takes a group for a row."""
    check_range: bool
    counted: bool


def _one_pass_config(problem: Problem, vec_size: int, thread_values: int) -> OnePassConfig:
    """The config in which a thread holds at most `thread_values`."""
    group_vectors = problem.group_vectors(vec_size)
    vectors = min(thread_values // vec_size, next_power_of_two(group_vectors))
    threads = next_power_of_two(ceil_div(group_vectors, vectors))
    return OnePassConfig(vec_size, vectors, threads, thread_values // max(vec_size * vectors, 2 * _MIN_VEC_SIZE))


class OnePass(Kernel[Problem, OnePassConfig]):
    name = "local"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        scheme = problem.scheme
        if scheme.format.rule == "fixed":
            return "the scale is fixed"
        if scheme.group[1] % _MIN_VEC_SIZE and scheme.groups[2] > 1:
            return f"a group's width is no multiple of {_MIN_VEC_SIZE}"
        if problem.group_vectors(_MIN_VEC_SIZE) * _MIN_VEC_SIZE > _MAX_THREADS * _THREAD_VALUES:
            return f"a group has more than {_MAX_THREADS * _THREAD_VALUES} elements"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> OnePassConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[OnePassConfig]:
        rule, size = problem.scheme.format.rule, math.prod(problem.scheme.group)
        # The stores of a group's few threads fill whole sectors only if their vectors are long.
        lengths = (32,) if rule == "gguf extreme" else (32, 16) if size <= _SMALL_GROUP else (16, 32)
        vec_sizes = list(dict.fromkeys(map(problem.vec_size, lengths)))
        configs = [_one_pass_config(problem, vec_size, _THREAD_VALUES) for vec_size in vec_sizes]
        # Half types that are compared in pairs stay packed, so a thread has room for twice as many.
        paired = problem.dtype in HALVES and hardware.capability >= (8, 6) and rule != "mean"
        if paired and problem.vectorized(vec_sizes[0]):
            doubled = _one_pass_config(problem, vec_sizes[0], 2 * _THREAD_VALUES)
            configs.insert(0 if configs[0].threads_per_group > THREADS else len(configs), doubled)
        return iter(configs)

    def launch(self, program: Program, problem: Problem, config: OnePassConfig, operands: Operands) -> None:
        scheme, (x, parts, threshold, check_range, counts) = problem.scheme, operands
        groups, q = math.prod(scheme.groups), qtensor(parts, scheme)
        codes = replace(code_traits(scheme, config.vec_size), row_alignment=1)
        vectorized, size, columns = problem.vectorized(config.vec_size), config.group_capacity, x.shape[1]
        flat = vectorized and scheme.group == (1, size) and columns % size == 0 and x.strides[0] == columns * x.itemsize
        flat = flat and not counts.given
        grid = ceil_div(groups, config.threads // config.threads_per_group * config.groups_per_thread)
        check = _range_check(program, x, scheme.format, config.threads, grid) if check_range else RangeCheck()
        program.launch(
            _ONE_PASS,
            OnePassTraits(config, codes, x.dtype, vectorized, flat, check.blocks > 0, counts.given),
            Arguments(
                x=x.tensor(1),
                q=q._replace(matrix_rows=divmod_by(math.prod(scheme.groups[1:]))) if flat else q,
                groups=groups,
                row_vectors=divmod_by(ceil_div(scheme.group[1], config.vec_size)),
                threshold=threshold,
                too_large=_too_large(program, scheme.format),
                check=check,
                counts=counts,
            ),
            grid=grid,
            block=config.threads,
            shared=REDUCTION_SMEM.nbytes,
        )


# Quantizing in two passes, and dequantizing


@dataclass(frozen=True)
class StatisticsTraits:
    format: Format
    dtype: DType
    vec_size: int
    vectorized: bool
    threads_per_split: int
    counted: bool


@dataclass(frozen=True)
class ScalesTraits:
    format: Format
    threads_per_group: int
    counted: bool

    @property
    def threads(self) -> int:
        return max(self.threads_per_group, THREADS)


@stable_ids(vec_size="count", vectors="runs")
@dataclass(frozen=True)
class ElementwiseConfig:
    vec_size: int
    vectors: int
    """Each thread takes so many."""


@dataclass(frozen=True)
class ElementwiseTraits:
    codes: CodeTraits
    dtype: DType
    vectorized: bool
    vectors: int
    counted: bool


class TwoPass(Kernel[Problem, ElementwiseConfig]):
    """It reads the array twice: once for the scales, unless they are fixed, and once for the codes."""

    name = "staged"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "GGUF's codes depend on a scale that is not stored" if problem.scheme.format.gguf else None

    def choose(self, problem: Problem, hardware: Hardware) -> ElementwiseConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ElementwiseConfig]:
        for vec_size in dict.fromkeys(map(problem.vec_size, (16, 32, 8))):
            yield ElementwiseConfig(vec_size, _THREAD_VALUES // vec_size if problem.unrollable(vec_size) else 1)

    def launch(self, program: Program, problem: Problem, config: ElementwiseConfig, operands: Operands) -> None:
        if problem.scheme.format.rule != "fixed":
            _launch_scales(program, problem, operands)
        more = {"threshold": operands.threshold, "counts": operands.counts}
        _launch_elementwise(program, _ENCODE, problem, config, operands, **more)
        if operands.check_range:
            _launch_range_check(program, operands.dense, problem.scheme.format, operands.counts)


class Dequantize(Kernel[Problem, ElementwiseConfig]):
    name = "decode"

    def choose(self, problem: Problem, hardware: Hardware) -> ElementwiseConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ElementwiseConfig]:
        vec_size = 8 if problem.dtype in HALVES else 4
        for vectors in (4, 8, 2) if problem.unrollable(vec_size) else (1,):
            yield ElementwiseConfig(vec_size, vectors)

    def launch(self, program: Program, problem: Problem, config: ElementwiseConfig, operands: Operands) -> None:
        _launch_elementwise(program, _DEQUANTIZE, problem, config, operands)


QUANTIZERS, DEQUANTIZERS = (OnePass(), TwoPass()), (Dequantize(),)


def _launch_elementwise(
    program: Program,
    kernel: KernelRef[ElementwiseTraits],
    problem: Problem,
    config: ElementwiseConfig,
    operands: Operands,
    **more: Any,
) -> None:
    dense, (rows, columns), vec_size = operands.dense, operands.dense.shape, config.vec_size
    q, row_vectors = qtensor(contiguous_parts(program, operands.parts), problem.scheme), ceil_div(columns, vec_size)
    codes = code_traits(problem.scheme, vec_size)
    program.launch(
        kernel,
        ElementwiseTraits(codes, dense.dtype, problem.vectorized(vec_size), config.vectors, operands.counts.given),
        Arguments(dense=dense.tensor(1), q=q, rows=rows, row_vectors=divmod_by(row_vectors), **more),
        grid=ceil_div(rows * row_vectors, config.vectors * THREADS),
        block=THREADS,
    )


def _launch_scales(program: Program, problem: Problem, operands: Operands) -> None:
    scheme, x, vec_size = problem.scheme, operands.dense, VECTOR_BYTES // problem.dtype.itemsize
    vectorized = problem.vectorized(vec_size) and scheme.group[1] % vec_size == 0
    vec_size = vec_size if vectorized else 1
    groups, vectors, q = math.prod(scheme.groups), problem.group_vectors(vec_size), qtensor(operands.parts, scheme)
    threads = next((threads for threads in (THREADS, _WARP) if vectors >= threads * STATS_VECTORS // 2), 1)
    group_iters = ceil_div(vectors, threads * STATS_VECTORS)
    wanted = ceil_div(_STATS_BLOCKS_PER_SM * program.hardware.multiprocessors, groups) if threads == THREADS else 1
    iters = ceil_div(group_iters, wanted)
    splits = ceil_div(group_iters, iters)
    partials = program.scratch((groups, splits, STATS_BYTES), UINT8).address
    # Formats whose groups have the same statistics share a kernel.
    alike = FORMATS["binary" if scheme.format.rule == "mean" else "int4" if scheme.format.has_zeros else "int8"]
    program.launch(
        _STATISTICS,
        StatisticsTraits(alike, x.dtype, vec_size, vectorized, threads, operands.counts.given),
        Arguments(
            x=x.tensor(1),
            q=q,
            partials=partials,
            tasks=groups * splits,
            splits=divmod_by(splits),
            iters=iters,
            row_vectors=divmod_by(ceil_div(scheme.group[1], vec_size)),
            counts=operands.counts,
        ),
        grid=ceil_div(groups * splits, THREADS // threads),
        block=THREADS,
        shared=REDUCTION_SMEM.nbytes,
    )
    traits = ScalesTraits(scheme.format, 1 if splits == 1 else _MAX_THREADS, operands.counts.given)
    too_large = _too_large(program, scheme.format)
    program.launch(
        _SCALES,
        traits,
        Arguments(q=q, partials=partials, groups=groups, splits=splits, too_large=too_large, counts=operands.counts),
        grid=ceil_div(groups, traits.threads // traits.threads_per_group),
        block=traits.threads,
        shared=REDUCTION_SMEM.nbytes,
    )


def _too_large(program: Program, format: Format) -> Fault | None:
    """Only a float16 scale can overflow."""
    return program.fault(ValueError, TOO_LARGE) if format.scale == FLOAT16 else None


def _range_check(program: Program, x: View, format: Format, threads: int, max_blocks: int = MAX_INDEX) -> RangeCheck:
    """The check of a matrix by blocks of `threads`. It has no blocks if the format takes every value of the dtype."""
    least = format.least_absmax(x.dtype)
    if least <= float(ml_dtypes.finfo(x.dtype).smallest_subnormal):
        return RangeCheck()
    wanted = ceil_div(_CHECK_THREADS_PER_SM, threads) * program.hardware.multiprocessors
    blocks = min(wanted, ceil_div(x.size, CHECK_LOADS * threads), max_blocks)
    too_small = program.fault(ValueError, TOO_SMALL)
    return RangeCheck(size=x.size, columns=x.shape[1], too_small=too_small, least=least, blocks=blocks)


def _launch_range_check(
    program: Program, x: View, format: Format, counts: RowCounts, may_be_tiny: bool = False
) -> None:
    check = _range_check(program, x, format, THREADS)
    if check.blocks:
        check = check._replace(least=0) if may_be_tiny else check
        arguments = Arguments(x=x.tensor(1), check=check, too_large=program.fault(ValueError, TOO_LARGE), counts=counts)
        traits = x.dtype, counts.given
        program.launch(_CHECK_RANGE, traits, arguments, grid=check.blocks, block=THREADS, shared=REDUCTION_SMEM.nbytes)


def _checked_counts(program: Program, row_counts: View, rows: int) -> RowCounts:
    given, checked = copies.reshape(program, row_counts, row_counts.size), program.scratch((row_counts.size,), INT32)
    fault = program.fault(ValueError, BAD_ROW_COUNT)
    arguments = Arguments(
        checked=checked.address, row_counts=given.tensor(), matrices=given.size, rows=rows, fault=fault
    )
    program.launch(_ROW_COUNTS, given.dtype, arguments, grid=ceil_div(given.size, THREADS), block=THREADS)
    return RowCounts(address=checked.address, matrix_rows=divmod_by(rows))


# What ops call


def _problem(kind: type[Problem], scheme: Scheme, dense: View) -> Problem:
    if max(*dense.shape, math.prod(scheme.groups)) > MAX_INDEX:
        raise ValueError(f"the array is {scheme}; expected at most {MAX_INDEX} rows, columns and groups")
    return kind(scheme, dense.dtype, dense.row_alignment() == VECTOR_BYTES)


def _as_rows(view: View) -> View | None:
    """The view as a matrix with contiguous rows, if its strides allow that."""
    return view.try_reshape(math.prod(view.shape[:-1]), view.shape[-1]) if view.unit_stride() else None


def record_quantize(
    program: Program,
    x: View,
    scheme: Scheme,
    parts: Parts | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    scale: float | None = None,
    may_be_tiny: bool = False,
    row_counts: View | None = None,
) -> Parts:
    """Quantize `x`, of any layout and float dtype, into `parts`, which are contiguous and aligned, or into scratch.

    `may_be_tiny` is for one block of a larger array, whose other blocks may hold the values that are large enough.
    """
    if parts is None:
        parts = Parts(*(spec and program.scratch(*spec) for spec in scheme.specs))
    counts = _ALL_ROWS if row_counts is None else _checked_counts(program, row_counts, x.shape[-2])
    if not x.size:
        if parts.global_scale is not None:
            copies.fill(program, parts.global_scale)
        return parts
    given = _as_rows(x) or copies.contiguous(program, x).reshape(-1, x.shape[-1])
    rows = copies.contiguous(program, given, FLOAT32) if x.dtype == FLOAT64 else given
    problem = _problem(Problem, scheme, rows)
    if scale is not None:
        copies.fill(program, parts.scales, scale)
        problem = replace(problem, scheme=replace(scheme, format=replace(scheme.format, rule="fixed")))
    elif scheme.format.global_scale:
        # It is the absmax scale of a group that is the whole matrix.
        per_matrix = replace(FORMATS["int8"], largest=scheme.format.largest * LARGEST_E4M3)
        matrices = replace(problem, scheme=Scheme(per_matrix, scheme.stack, scheme.stack[1:]))
        _launch_scales(program, matrices, Operands(rows, Parts(None, parts.global_scale), counts=counts))
    check_range = x.dtype != FLOAT64 and not may_be_tiny
    program.dispatch(QUANTIZERS, problem, Operands(rows, parts, threshold, check_range, counts))
    if scale is None and x.dtype == FLOAT64:  # its float32 copy has already lost what is out of range
        _launch_range_check(program, given, scheme.format, counts, may_be_tiny)
    return parts


def record_dequantize(program: Program, target: View, parts: Parts, scheme: Scheme) -> None:
    """Write the values to `target`, of any float dtype. Views may have any layout."""
    if not target.size:
        return
    rows = _as_rows(target)
    if rows is None:
        dense = program.scratch(target.shape, target.dtype)
        record_dequantize(program, dense, parts, scheme)
        copies.copy(program, target, dense)
    else:
        program.dispatch(DEQUANTIZERS, _problem(DequantizeProblem, scheme, rows), Operands(rows, parts))
