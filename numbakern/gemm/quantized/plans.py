"""The four ways to multiply by a quantized weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense import problem as dense
from numbakern.gemm.dense.lowering import multiply
from numbakern.gemm.outputs import Finish, Scales, as_matrices
from numbakern.gemm.quantized.problem import MOST_DECODED_ROWS, STEP, Operands, Problem, scales_sums
from numbakern.quantization.plans import record_dequantize
from numbakern.quantization.scheme import Scheme
from numbakern.quantization.source import Decoding, as_source

RUN = 32
"""The elements of one weight row that a thread decodes in a step of the `mma` kernel."""
WARP_ROWS = 32
GEMV_RUN, GEMV_COLUMNS, GEMV_WARPS = 8, 4, 4
ARRANGE_THREADS = 128

_KERNELS = "numbakern.gemm.quantized."
_AS_INT8 = ("ternary", "binary")


@dataclass(frozen=True)
class NoChoice:
    """The config of a plan that only hands on to the dense kernels."""


def multiply_dense(program: Program, dtype: DType, operands: Operands) -> None:
    a, b = (operand.rows(program, dtype)[None] for operand in operands[:2])
    multiply(program, dense.Operands(a, b, operands.output), dtype, operands.precision)


class Scaled(Kernel[Problem, NoChoice]):
    """Both sides have 8-bit codes, which the dense kernels multiply as they are and then scale."""

    name = "scaled"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.x is None:
            return "x is not quantized"
        format, weight = problem.x.format.name, problem.weight.format.name
        if format not in ("int8", "fp8_e4m3", "fp8_e5m2") or format != ("int8" if weight in _AS_INT8 else weight):
            return "it takes int8 by int8, ternary or binary, or the same fp8 on both sides"
        if format != "int8" and hardware.capability < (8, 9):
            return "tensor cores take fp8 only from compute capability 8.9"
        if not all(scales_sums(scheme) and _in_simple_bands(scheme) for scheme in (problem.x, problem.weight)):
            return f"a group must be a power of two high, and a whole row or a multiple of {STEP} wide"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.weight.format.name in _AS_INT8 and problem.m <= MOST_DECODED_ROWS:
            return "few rows do not repay widening the weight to int8"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> NoChoice:
        return NoChoice()

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        x, weight, output, _ = operands
        if problem.weight.format.name in _AS_INT8:
            ones, b = program.scratch(*problem.weight.specs.scales), program.scratch(weight.shape, dtypes.INT8)
            copies.fill(program, ones, 1)
            record_dequantize(program, b, weight.parts._replace(scales=ones), problem.weight)
        else:
            b = weight.codes(program)
        output = output._replace(scales=(x.scales(program), weight.scales(program)))
        multiply(program, dense.Operands(x.codes(program)[None], b[None], output), b.dtype, "highest")


def _in_simple_bands(scheme: Scheme) -> bool:
    """Whether a shift of a row's number, counted through all the matrices, gives its group's."""
    (matrices, rows, _), height = scheme.stack, scheme.group[0]
    whole = matrices == 1 or rows % height == 0
    return (matrices == 1 and height >= rows) or (whole and height == next_power_of_two(height))


@dataclass(frozen=True)
class MmaConfig:
    rows: int
    """Of `x`, for each block: 8, 16 or 32."""
    row_warps: int = 1
    """Warps that take different rows of the weight, and share their reads of `x` in L1."""
    k_warps: int = 1
    """Warps that share the K of the same rows."""

    @property
    def most_warps(self) -> int:
        """That a multiprocessor has the registers for."""
        return {8: 16, 16: 12, 32: 8}[self.rows]


@dataclass(frozen=True)
class MmaVariant:
    config: MmaConfig
    dtype: DType
    decoding: Decoding
    scales_sums: bool
    finish: Finish

    @property
    def pair_distance(self) -> int:
        """How far apart the two elements that share a register are. Small unsigned codes are masked out in pairs."""
        format = self.decoding.format
        return 16 // format.bits if self.scales_sums and format.code == dtypes.UINT8 and format.bits in (2, 4) else 1


class DecodingMma(Kernel[Problem, MmaConfig]):
    name = "decoding_mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (8, 0):
            return "it needs compute capability 8.0"
        if problem.x is None:
            return None if problem.dtype in dtypes.HALVES else f"tensor cores would round {problem.dtype}"
        by_row = problem.x.format.name == "int8" and problem.x.groups[2] == 1 and _in_simple_bands(problem.x)
        return None if by_row and scales_sums(problem.weight) else "tensor cores would round these scaled values"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _too_many_rows(problem)

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        def cycles(config: MmaConfig) -> float:
            blocks = ceil_div(problem.n, WARP_ROWS * config.row_warps) * ceil_div(problem.m, config.rows)
            warps = config.row_warps * config.k_warps
            steps = 4 * ceil_div(ceil_div(problem.k, 4 * STEP), config.k_warps)
            # A step takes its share of the multiprocessor, with `x` coming through L2, or else its own latency.
            share = 60 + 3 * config.rows + 6 * min(config.rows, problem.m) / config.row_warps
            each = ceil_div(blocks, hardware.multiprocessors)
            return (steps + 2) * max(each * warps * share, ceil_div(each, config.most_warps // warps) * 900)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        base = MmaConfig(min(max(next_power_of_two(problem.m), 8), 32))
        for row_warps in range(1, 9):
            most = min(base.most_warps // row_warps, ceil_div(problem.k, 4 * STEP))
            for k_warps in sorted({most, 1 << most.bit_length() - 1, max(most // 2, 1)}):
                yield replace(base, row_warps=row_warps, k_warps=k_warps)

    def launch(self, program: Program, problem: Problem, config: MmaConfig, operands: Operands) -> None:
        x, weight, output, _ = operands
        if x.scheme is None:
            rows, dtype = x.rows(program, problem.dtype), problem.dtype
        else:  # bfloat16 holds each code exactly
            rows, dtype, output = (
                x.codes(program),
                dtypes.BFLOAT16,
                output._replace(scales=(x.scales(program), Scales())),
            )
        decoding, source = as_source(program, weight.parts, problem.weight, RUN)
        finish = output.finish.in_runs_of(1)
        variant = MmaVariant(MmaConfig(config.rows), dtype, decoding, scales_sums(problem.weight), finish)

        steps, row_blocks = ceil_div(problem.k, STEP), ceil_div(problem.m, config.rows)
        tiles = row_blocks * config.rows // 8
        fragments = program.scratch((tiles, steps, 8 * STEP), dtype)
        arrangement = rows.dtype, dtype, variant.pair_distance
        arguments = fragments, as_matrices(rows[None]), problem.m, problem.k, steps
        program.launch(_KERNELS + "arrange", arrangement, arguments, grid=tiles * steps, block=ARRANGE_THREADS)

        warps, steps_each = config.row_warps * config.k_warps, 4 * ceil_div(steps, 4 * config.k_warps)
        program.launch(
            _KERNELS + "decoding_mma",
            variant,
            (fragments, source, output.argument, steps, steps_each, config.row_warps, config.k_warps, row_blocks),
            grid=ceil_div(problem.n, WARP_ROWS * config.row_warps) * row_blocks,
            block=32 * warps,
            shared=warps * config.rows * (WARP_ROWS + 4) * 4,
        )


def _too_many_rows(problem: Problem) -> str | None:
    return (
        f"past {MOST_DECODED_ROWS} rows it would decode the weight too often" if problem.m > MOST_DECODED_ROWS else None
    )


@dataclass(frozen=True)
class GemvConfig:
    rows: int


@dataclass(frozen=True)
class GemvVariant:
    config: GemvConfig
    dtype: DType
    decoding: Decoding
    finish: Finish


class DecodingGemv(Kernel[Problem, GemvConfig]):
    name = "decoding_gemv"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _too_many_rows(problem)

    def choose(self, problem: Problem, hardware: Hardware) -> GemvConfig:
        return GemvConfig(1 if problem.m == 1 else 4 if problem.m <= 4 or problem.dtype == dtypes.FLOAT64 else 8)

    def launch(self, program: Program, problem: Problem, config: GemvConfig, operands: Operands) -> None:
        x, weight, output, _ = operands
        rows = x.rows(program, problem.dtype)
        if not rows.vectorizable(GEMV_RUN):
            padded = program.scratch((problem.m, ceil_div(problem.k, GEMV_RUN) * GEMV_RUN), rows.dtype)
            copies.copy(program, padded[:, : problem.k], rows)
            copies.fill(program, padded[:, problem.k :])
            rows = padded
        decoding, source = as_source(program, weight.parts, problem.weight, GEMV_RUN)
        row_blocks = ceil_div(problem.m, config.rows)
        program.launch(
            _KERNELS + "decoding_gemv",
            GemvVariant(config, rows.dtype, decoding, output.finish.in_runs_of(1)),
            (as_matrices(rows[None]), source, output.argument, row_blocks),
            grid=ceil_div(problem.n, GEMV_COLUMNS * GEMV_WARPS) * row_blocks,
            block=32 * GEMV_WARPS,
        )


class Dequantized(Kernel[Problem, NoChoice]):
    name = "dequantized"

    def choose(self, problem: Problem, hardware: Hardware) -> NoChoice:
        return NoChoice()

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        multiply_dense(program, problem.dtype, operands)


KERNELS = (Scaled(), DecodingMma(), DecodingGemv(), Dequantized())
"""In order of preference."""
