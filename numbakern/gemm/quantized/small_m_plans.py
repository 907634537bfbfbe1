"""The plans of Hopper's kernels for a small M, which take one launch."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numbakern.base import dtypes
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.quantized import params
from numbakern.gemm.quantized.params import (
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    DequantTraits,
    SmallMConfig,
)
from numbakern.gemm.quantized.plans import Operands, Problem, declines_tma, mixed_input, scales_accumulator, ungated
from numbakern.quantization.params import code_traits

if TYPE_CHECKING:
    import numbakern.gemm.quantized.small_m


class _SmallM(Kernel[Problem, SmallMConfig]):
    builder: KernelRef[params.SmallMTraits]
    max_m: int
    max_row_bytes: int
    max_pipeline_bytes: int
    shapes: tuple[tuple[int, int, int], ...]
    """Each is `warp_tiles`, `warps_n` and `k_slices`."""

    def x_stage_bytes(self, rows: int, k_tiles: int) -> int:
        return 0

    def limb_bytes(self, problem: Problem) -> int:
        return 0

    @abstractmethod
    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        """The kernel's first argument, its last ones, and what it is compiled for."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.m > self.max_m:
            return f"it takes up to {self.max_m} rows"
        if problem.weight.format.high_bits:
            return "it takes codes of 1, 2, 4 or 8 bits"
        if problem.k % params.X_BOX_COLUMNS:
            return f"K must be a multiple of {params.X_BOX_COLUMNS}"
        return declines_tma(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> SmallMConfig:
        """The narrowest blocks that need the fewest waves."""
        return min(self.candidates(problem, hardware), key=lambda each: (_waves(problem, hardware, each), each.block_n))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SmallMConfig]:
        """Each shape with the longest stages of which a slice of K can have two."""
        many_scales = not scales_accumulator(problem.weight) or (problem.m > 8 and problem.blockwise)
        for shape in self.shapes:
            for k_tiles in (QUAD_K_TILES, 2, 1):
                config = SmallMConfig(*shape, k_tiles, 1, round_up(problem.m, 8))
                smem = config.smem(problem.bits, self.x_stage_bytes(config.block_m, k_tiles))
                room = hardware.shared_per_block - smem["barriers"].nbytes - self.limb_bytes(problem)
                stages = min(min(room, self.max_pipeline_bytes) // smem["stage"].nbytes, params.SMALL_M_MAX_STAGES)
                spills = config.threads > 384 and k_tiles > 1 and many_scales
                rows_fit = 32 <= config.row_bytes(problem.bits) <= self.max_row_bytes
                if stages >= 2 * config.k_slices and rows_fit and not spills:
                    yield replace(config, stages=stages - stages % config.k_slices)
                    break

    def launch(self, program: Program, problem: Problem, config: SmallMConfig, operands: Operands) -> None:
        with ungated(program, operands) as sums:
            self._launch(program, problem, config, sums)

    def _launch(self, program: Program, problem: Problem, config: SmallMConfig, operands: Operands) -> None:
        matrix, w, codes, dequant, output = mixed_input(program, problem, operands)
        x, last, dequant = self.x_arguments(program, matrix, dequant)
        rows = ceil_div(problem.n, _waves(problem, program.hardware, config) * program.hardware.multiprocessors)
        row_bytes, x_bytes = config.row_bytes(problem.bits), self.x_stage_bytes(config.block_m, config.stage_k_tiles)
        work = params.SmallMParams(
            codes=codes.tensor_map((rows, params.swizzle_bytes(row_bytes)), params.swizzle_bytes(row_bytes)),
            rows_per_block=rows,
            k_tiles_per_slice=round_up(ceil_div(problem.k_tiles, config.k_slices), config.stage_k_tiles),
            transaction_bytes=rows * row_bytes + self.x_stage_bytes(problem.m, config.stage_k_tiles),
        )
        program.launch(
            self.builder,
            params.SmallMTraits(config, dequant, problem.blockwise, x_bytes, output.epilogue.narrowed(1)),
            Arguments(x=x, work=work, w=w, out=output.params, **last),
            grid=ceil_div(problem.n, rows),
            block=config.threads,
            shared=config.smem(problem.bits, x_bytes, self.limb_bytes(problem)).nbytes,
        )


class SmallMInt8(_SmallM):
    builder = KernelRef("dequant_small_m_int8", lambda: numbakern.gemm.quantized.small_m.build_int8)
    name, max_m, max_row_bytes = "streaming_digits", 2, 256
    max_pipeline_bytes = 128 * KIB  # with more in flight, the loads of `x` and of the scales wait longer behind it
    shapes = ((2, 8, 1), (2, 4, 2), (2, 2, 4), (1, 2, 4))

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        if problem.weight.format.code != dtypes.UINT8:
            return "it takes unsigned codes"
        by_thread = problem.m <= 1 and code_traits(problem.weight, THREAD_K).scale_vec_size == THREAD_K
        if not scales_accumulator(problem.weight) and not by_thread:
            return f"a scale must hold for {TILE_K} columns, with no minimum, or for {THREAD_K} if x has one row"
        return None if any(self.candidates(problem, hardware)) else "x must fit in shared memory"

    def limb_bytes(self, problem: Problem) -> int:
        return problem.m * round_up(problem.k, params.LIMB_WARP_K) // TILE_K * params.LIMB_TILE_BYTES

    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        if not x.vectorizable(THREAD_K):
            x = copies.repack(program, x, x.dtype)
        return x.tensor(1), {}, replace(dequant, dtype=x.dtype, redo=None)


class SmallMHalf(_SmallM):
    builder = KernelRef("dequant_small_m_half", lambda: numbakern.gemm.quantized.small_m.build_half)
    name, max_m, max_row_bytes, max_pipeline_bytes = "streaming_halves", 16, 128, 226 * KIB
    shapes = ((2, 2, 4), (2, 1, 8), (2, 1, 4))

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        """It saves a launch or two, but the wgmma kernels dequantize with fewer instructions."""
        large = problem.n > 64 * hardware.multiprocessors or problem.n * problem.k > 2**26
        return "a weight this large is quicker on wgmma" if large else None

    def x_stage_bytes(self, rows: int, k_tiles: int) -> int:
        return rows * k_tiles * TILE_K * 2

    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        if not x.mappable or x.dtype != dequant.dtype or x.distinct().shape != x.shape:
            x = copies.repack(program, x, dequant.dtype)
        (m, k), columns = x.shape, params.X_BOX_COLUMNS
        folded = x.reshape(m, k // columns, columns).tensor_map((m, TILE_K // columns, columns))
        return folded, {"plain_x": x.tensor()}, dequant


def _waves(problem: Problem, hardware: Hardware, config: SmallMConfig) -> int:
    return ceil_div(problem.n, config.block_n * hardware.multiprocessors)
