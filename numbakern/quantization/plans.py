"""Recording a quantization or a dequantization in a `Program`, which may be another op's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, UINT8, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.launch import Fault
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel
from numbakern.quantization.formats import DEFAULT_THRESHOLD, FORMATS, LARGEST_E4M3, TOO_LARGE, TOO_SMALL, Format
from numbakern.quantization.scheme import Parts, Scheme
from numbakern.quantization.source import Decoding, as_source, decoding_for, divisor, source_of

if TYPE_CHECKING:
    import numbakern.quantization.kernels.decode
    import numbakern.quantization.kernels.encode
    import numbakern.quantization.kernels.local
    import numbakern.quantization.kernels.measure
    import numbakern.quantization.kernels.screen
    import numbakern.quantization.kernels.settle

THREADS = 256
MEASURED_RUNS = 4
"""The loads that a thread of the measuring kernel has in flight."""
SUMMARY_BYTES = 8
SHARED_BYTES = 256
"""A summary for each warp."""
SCREENED_CHUNK = 8 * THREADS
"""The elements that a block of the screening kernel reads at once."""

_WARP, _MOST_THREADS = 32, 1024
_SHORTEST_RUN = 8
"""It fills whole bytes in every format."""
_HELD = 32
"""The values that a thread holds at once."""
_SMALL_GROUP = 128
_TASKS_WANTED = 32
"""Of the measuring kernel's blocks, for each multiprocessor."""
_MOST_INDEXED = 2**31 - 2**26
"""Kernels count rows, columns and groups in 32 bits, and a block counts on past the last."""

_QUANTIZE_LOCAL = KernelRef("quantize_local", lambda: numbakern.quantization.kernels.local.build)
_QUANTIZE_ENCODE = KernelRef("quantize_encode", lambda: numbakern.quantization.kernels.encode.build)
_DEQUANTIZE = KernelRef("dequantize", lambda: numbakern.quantization.kernels.decode.build)
_QUANTIZE_STATISTICS = KernelRef("quantize_statistics", lambda: numbakern.quantization.kernels.measure.build)
_QUANTIZE_SCALES = KernelRef("quantize_scales", lambda: numbakern.quantization.kernels.settle.build)
_QUANTIZE_CHECK_RANGE = KernelRef("quantize_check_range", lambda: numbakern.quantization.kernels.screen.build)


@stable_ids("quantize")
@dataclass(frozen=True)
class Problem:
    scheme: Scheme
    dtype: DType
    aligned: bool
    """Whether each row of the dense array starts on 16 bytes."""

    def longest_run(self, most: int) -> int:
        """Up to `most`, the longest that divides every row and group, or else the shortest that there is."""
        return max(math.gcd(most, self.scheme.shape[-1], self.scheme.group[1]), _SHORTEST_RUN)

    def whole(self, count: int) -> bool:
        """Whether each run of `count` elements of a row is aligned and full."""
        return self.aligned and self.scheme.shape[-1] % count == 0

    def slots(self, count: int) -> int:
        """The runs in a group."""
        return self.scheme.group[0] * ceil_div(self.scheme.group[1], count)


@stable_ids("dequantize")
class DequantizeProblem(Problem):
    """It has other kernels than quantizing the same array has, and so its own tuned entries."""


class Operands(NamedTuple):
    dense: View
    """A matrix with contiguous rows."""
    parts: Parts
    threshold: float = DEFAULT_THRESHOLD


@dataclass(frozen=True)
class LocalConfig:
    count: int
    """The elements of a run."""
    runs: int
    """Of one group, for each thread."""
    team: int
    """The threads that share a group."""
    repeats: int
    """The groups for each team."""

    @property
    def threads(self) -> int:
        return max(self.team, THREADS // 2)

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor must have the registers for."""
        return _MOST_THREADS // self.threads


@dataclass(frozen=True)
class LocalVariant:
    config: LocalConfig
    decoding: Decoding
    dtype: DType
    whole: bool
    flat: bool
    """Whether each group fills its team and follows the last in memory. The kernel then takes a group for a row."""


@dataclass(frozen=True)
class SweepConfig:
    count: int
    runs: int
    """For each thread."""


@dataclass(frozen=True)
class SweepVariant:
    decoding: Decoding
    dtype: DType
    whole: bool
    runs: int


@dataclass(frozen=True)
class MeasureVariant:
    format: Format
    dtype: DType
    count: int
    whole: bool
    team: int


@dataclass(frozen=True)
class SettleVariant:
    format: Format
    team: int

    @property
    def threads(self) -> int:
        return max(self.team, THREADS)


def _holding(problem: Problem, count: int, held: int) -> LocalConfig:
    """With runs of `count` elements, and at most `held` in a thread."""
    slots = problem.slots(count)
    runs = min(held // count, next_power_of_two(slots))
    team = next_power_of_two(ceil_div(slots, runs))
    return LocalConfig(count, runs, team, held // max(count * runs, 2 * _SHORTEST_RUN))


class Local(Kernel[Problem, LocalConfig]):
    name = "local"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        scheme = problem.scheme
        if scheme.format.rule == "fixed":
            return "the scale is fixed"
        if scheme.group[1] % _SHORTEST_RUN and scheme.groups[2] > 1:
            return f"a group's width is no multiple of {_SHORTEST_RUN}"
        if problem.slots(_SHORTEST_RUN) * _SHORTEST_RUN > _MOST_THREADS * _HELD:
            return f"a group has more than {_MOST_THREADS * _HELD} elements"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> LocalConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[LocalConfig]:
        rule, size = problem.scheme.format.rule, math.prod(problem.scheme.group)
        # A small team's stores fill whole sectors only if its runs are long.
        lengths = (32,) if rule == "gguf extreme" else (32, 16) if size <= _SMALL_GROUP else (16, 32)
        counts = list(dict.fromkeys(map(problem.longest_run, lengths)))
        configs = [_holding(problem, count, _HELD) for count in counts]
        # Half types that are compared in pairs stay packed, so a thread has room for twice as many.
        paired = problem.dtype in HALVES and hardware.capability >= (8, 6) and rule != "mean"
        if paired and problem.whole(counts[0]):
            doubled = _holding(problem, counts[0], 2 * _HELD)
            configs.insert(0 if configs[0].team > THREADS else len(configs), doubled)
        return iter(configs)

    def launch(self, program: Program, problem: Problem, config: LocalConfig, operands: Operands) -> None:
        scheme, (x, parts, threshold) = problem.scheme, operands
        total, runs_across = math.prod(scheme.groups), divisor(ceil_div(scheme.group[1], config.count))
        decoding = replace(decoding_for(scheme, config.count), row_alignment=1)
        whole, source = problem.whole(config.count), source_of(parts, scheme)
        size, columns = config.count * config.runs * config.team, x.shape[1]
        flat = whole and scheme.group == (1, size) and columns % size == 0 and x.strides[0] == columns * x.itemsize
        if flat:
            source = source._replace(rows=divisor(math.prod(scheme.groups[1:])))
        program.launch(
            _QUANTIZE_LOCAL,
            LocalVariant(config, decoding, x.dtype, whole, flat),
            ((x, x.strides[0]), source, total, runs_across, threshold, _too_large(program, scheme.format)),
            grid=ceil_div(total, config.threads // config.team * config.repeats),
            block=config.threads,
            shared=SHARED_BYTES,
        )


class Staged(Kernel[Problem, SweepConfig]):
    """It reads the array twice: once for the scales, unless they are fixed, and once for the codes."""

    name = "staged"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "GGUF's codes depend on a scale that is not stored" if problem.scheme.format.gguf else None

    def choose(self, problem: Problem, hardware: Hardware) -> SweepConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SweepConfig]:
        for count in dict.fromkeys(map(problem.longest_run, (16, 32, 8))):
            plain = problem.whole(count) and decoding_for(problem.scheme, count).piece == count
            yield SweepConfig(count, _HELD // count if plain else 1)

    def launch(self, program: Program, problem: Problem, config: SweepConfig, operands: Operands) -> None:
        if problem.scheme.format.rule != "fixed":
            _find_scales(program, problem, operands)
        _sweep(program, _QUANTIZE_ENCODE, problem, config, operands, operands.threshold)


class Decode(Kernel[Problem, SweepConfig]):
    name = "decode"

    def choose(self, problem: Problem, hardware: Hardware) -> SweepConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SweepConfig]:
        count = 8 if problem.dtype in HALVES else 4
        plain = problem.whole(count) and decoding_for(problem.scheme, count).piece == count
        for runs in (4, 8, 2) if plain else (1,):
            yield SweepConfig(count, runs)

    def launch(self, program: Program, problem: Problem, config: SweepConfig, operands: Operands) -> None:
        _sweep(program, _DEQUANTIZE, problem, config, operands)


QUANTIZERS, DEQUANTIZERS = (Local(), Staged()), (Decode(),)


def _sweep(
    program: Program,
    kernel: KernelRef[SweepVariant],
    problem: Problem,
    config: SweepConfig,
    operands: Operands,
    *more: float,
) -> None:
    dense, (rows, columns) = operands.dense, operands.dense.shape
    decoding, source = as_source(program, operands.parts, problem.scheme, config.count)
    runs_across = ceil_div(columns, config.count)
    program.launch(
        kernel,
        SweepVariant(decoding, dense.dtype, problem.whole(config.count), config.runs),
        ((dense, dense.strides[0]), source, rows, divisor(runs_across), *more),
        grid=ceil_div(rows * runs_across, config.runs * THREADS),
        block=THREADS,
    )


def _find_scales(program: Program, problem: Problem, operands: Operands) -> None:
    scheme, x, vector = problem.scheme, operands.dense, VECTOR_BYTES // problem.dtype.itemsize
    whole = problem.whole(vector) and scheme.group[1] % vector == 0
    count = vector if whole else 1
    groups, slots, source = math.prod(scheme.groups), problem.slots(count), source_of(operands.parts, scheme)
    team = next((team for team in (THREADS, _WARP) if slots >= team * MEASURED_RUNS // 2), 1)
    all_steps = ceil_div(slots, team * MEASURED_RUNS)
    wanted = ceil_div(_TASKS_WANTED * program.hardware.multiprocessors, groups) if team == THREADS else 1
    steps = ceil_div(all_steps, wanted)
    splits = ceil_div(all_steps, steps)
    summaries = program.scratch((groups, splits, SUMMARY_BYTES), UINT8)
    runs_across = divisor(ceil_div(scheme.group[1], count))
    program.launch(
        _QUANTIZE_STATISTICS,
        MeasureVariant(_summarised_as(scheme.format), x.dtype, count, whole, team),
        ((x, x.strides[0]), source, summaries, groups * splits, divisor(splits), steps, runs_across),
        grid=ceil_div(groups * splits, THREADS // team),
        block=THREADS,
        shared=SHARED_BYTES,
    )
    settle = SettleVariant(scheme.format, 1 if splits == 1 else _MOST_THREADS)
    grid = ceil_div(groups, settle.threads // settle.team)
    arguments = (source, summaries, groups, splits, _too_large(program, scheme.format))
    program.launch(_QUANTIZE_SCALES, settle, arguments, grid=grid, block=settle.threads, shared=SHARED_BYTES)


def _too_large(program: Program, format: Format) -> Fault | None:
    """Only a float16 scale can overflow."""
    return program.fault(ValueError, TOO_LARGE) if format.scale == FLOAT16 else None


def _screen(program: Program, x: View, format: Format) -> None:
    """Check the largest magnitude of a matrix, if its dtype has values that the format cannot take."""
    least = format.least_absmax(x.dtype)
    if least > float(ml_dtypes.finfo(x.dtype).smallest_subnormal):
        faults = (program.fault(ValueError, message) for message in (TOO_SMALL, TOO_LARGE))
        program.launch(
            _QUANTIZE_CHECK_RANGE,
            x.dtype,
            ((x, x.strides[0]), x.size, x.shape[1], least, *faults),
            grid=min(ceil_div(x.size, SCREENED_CHUNK), 2 * program.hardware.multiprocessors),
            block=THREADS,
            shared=SHARED_BYTES,
        )


def _summarised_as(format: Format) -> Format:
    """Formats whose groups have the same summary share a measuring kernel."""
    return FORMATS["binary" if format.rule == "mean" else "int4" if format.has_zeros else "int8"]


def _problem(kind: type[Problem], scheme: Scheme, dense: View) -> Problem:
    if max(*dense.shape, math.prod(scheme.groups)) > _MOST_INDEXED:
        raise ValueError(f"the array is {scheme}; expected at most {_MOST_INDEXED} rows, columns and groups")
    return kind(scheme, dense.dtype, dense.row_alignment() == VECTOR_BYTES)


def _as_rows(view: View) -> View | None:
    """As a matrix with contiguous rows, if its strides allow that."""
    return view.try_reshape(math.prod(view.shape[:-1]), view.shape[-1]) if view.unit_stride() else None


def record_quantize(
    program: Program,
    x: View,
    scheme: Scheme,
    parts: Parts | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    scale: float | None = None,
) -> Parts:
    """Quantize `x`, of any layout and float dtype, into `parts`, which are contiguous and aligned, or into scratch."""
    if parts is None:
        parts = Parts(*(spec and program.scratch(*spec) for spec in scheme.specs))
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
        overall = replace(FORMATS["int8"], largest=scheme.format.largest * LARGEST_E4M3)
        matrices = replace(problem, scheme=Scheme(overall, scheme.stack, scheme.stack[1:]))
        _find_scales(program, matrices, Operands(rows, Parts(None, parts.global_scale)))
    program.dispatch(QUANTIZERS, problem, Operands(rows, parts, threshold))
    if scale is None:
        _screen(program, given, scheme.format)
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
