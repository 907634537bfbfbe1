"""Planning the kernels that decode a weight in registers on any card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.params import EpilogueConfig
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS, Unpacking, declines_tensor_cores, prepare
from numbakern.gemm.quantized.problem import MOST_DECODED_ROWS, STEP, Operands, Problem
from numbakern.quantization.source import Decoding, as_source

if TYPE_CHECKING:
    import numbakern.gemm.quantized.arrange
    import numbakern.gemm.quantized.decoding_gemv
    import numbakern.gemm.quantized.decoding_mma

WARP_ROWS = 32
GEMV_RUN, GEMV_COLUMNS, GEMV_WARPS = 8, 4, 4


_DEQUANT_PERMUTE_FRAGMENTS = KernelRef(
    "dequant_permute_fragments", lambda: numbakern.gemm.quantized.arrange.build_fragments
)
_DEQUANT_MMA = KernelRef("dequant_mma", lambda: numbakern.gemm.quantized.decoding_mma.build)
_DEQUANT_GEMV = KernelRef("dequant_gemv", lambda: numbakern.gemm.quantized.decoding_gemv.build)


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
    unpacking: Unpacking
    finish: EpilogueConfig


class DecodingMma(Kernel[Problem, MmaConfig]):
    name = "decoding_mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (8, 0):
            return "it needs compute capability 8.0"
        return declines_tensor_cores(problem)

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
        rows, unpacking, source, output = prepare(program, problem, operands)
        variant = MmaVariant(MmaConfig(config.rows), unpacking, output.epilogue.narrowed(1))
        steps, row_blocks = ceil_div(problem.k, STEP), ceil_div(problem.m, config.rows)
        tiles = row_blocks * config.rows // 8
        fragments = program.scratch((tiles, steps, 8 * STEP), unpacking.dtype)
        arrangement = rows.dtype, unpacking.dtype, unpacking.pair_distance
        arguments = fragments, rows[None].tensor(), problem.m, problem.k, steps
        program.launch(_DEQUANT_PERMUTE_FRAGMENTS, arrangement, arguments, grid=tiles * steps, block=ARRANGE_THREADS)

        warps, steps_each = config.row_warps * config.k_warps, 4 * ceil_div(steps, 4 * config.k_warps)
        program.launch(
            _DEQUANT_MMA,
            variant,
            (fragments, source, output.params, steps, steps_each, config.row_warps, config.k_warps, row_blocks),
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
    finish: EpilogueConfig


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
            _DEQUANT_GEMV,
            GemvVariant(config, rows.dtype, decoding, output.epilogue.narrowed(1)),
            (rows[None].tensor(), source, output.params, row_blocks),
            grid=ceil_div(problem.n, GEMV_COLUMNS * GEMV_WARPS) * row_blocks,
            block=32 * GEMV_WARPS,
        )
