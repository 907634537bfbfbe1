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
from numbakern.call.view import VECTOR_BYTES, View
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
from numbakern.gemm.quantized.plans import Operands, Problem, declines_tma, mixed_input, scales_accumulator, tile_scales
from numbakern.gemm.quantized.wgmma_plans import has_raw_codes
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
    def x_arguments(
        self, program: Program, problem: Problem, x: View, dequant: DequantTraits
    ) -> tuple[Any, Any, DequantTraits]:
        """The kernel's first argument, its last ones, and what it is compiled for."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.m > self.max_m:
            return f"it takes up to {self.max_m} rows"
        if problem.k * problem.weight.format.high_bits % (8 * VECTOR_BYTES):
            return f"a row of the codes' high bits must be a multiple of {VECTOR_BYTES} bytes"
        if problem.k % params.X_BOX_COLUMNS:
            return f"K must be a multiple of {params.X_BOX_COLUMNS}"
        return declines_tma(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> SmallMConfig:
        """The narrowest blocks that need the fewest waves."""
        return min(self.candidates(problem, hardware), key=lambda each: (_waves(problem, hardware, each), each.block_n))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SmallMConfig]:
        """Each shape with the longest stages of which a slice of K can have two."""
        format, many_scales = problem.weight.format, not scales_accumulator(problem.weight) or problem.blockwise
        for shape in self.shapes:
            for k_tiles in (QUAD_K_TILES, 2, 1):
                config = SmallMConfig(*shape, k_tiles, 1, round_up(problem.m, 8))
                smem = config.smem(format, self.x_stage_bytes(config.block_m, k_tiles))
                room = hardware.shared_per_block - (smem.nbytes - smem["reused"].nbytes) - self.limb_bytes(problem)
                stages = min(min(room, self.max_pipeline_bytes) // smem["stage"].nbytes, params.SMALL_M_MAX_STAGES)
                spills = config.threads > 384 and k_tiles > 1 and many_scales and problem.m > 8
                low, high = config.row_bytes(format.low_bits), config.row_bytes(format.high_bits or format.low_bits)
                if stages >= 2 * config.k_slices and high >= 32 and low <= self.max_row_bytes and not spills:
                    yield replace(config, stages=stages - stages % config.k_slices)
                    break

    def launch(self, program: Program, problem: Problem, config: SmallMConfig, operands: Operands) -> None:
        matrix, w, codes, dequant, output, high_codes = mixed_input(program, problem, operands)
        x, last, dequant = self.x_arguments(program, problem, matrix, dequant)
        format, halves, norm = problem.weight.format, 1 + output.glu, operands.norm
        if norm:
            last["norm"] = params.NormParams(weight=norm.weight.address, eps=norm.eps)
        rows = ceil_div(problem.n, _waves(problem, program.hardware, config) * program.hardware.multiprocessors)
        rows, x_bytes = round_up(rows, halves), self.x_stage_bytes(config.block_m, config.stage_k_tiles)

        def tensor_map(plane: View, bits: int) -> Any:
            swizzle = params.swizzle_bytes(config.row_bytes(bits))
            if not output.glu:
                return plane.tensor_map((rows, swizzle), swizzle)
            return plane.reshape(2, problem.n // 2, -1).swapaxes(0, 1).tensor_map((rows // 2, 2, swizzle), swizzle)

        high_map: Any = high_codes and tensor_map(high_codes, format.high_bits)
        work = params.SmallMParams(
            codes=tensor_map(codes, format.low_bits),
            high_codes=high_map,
            rows_per_block=rows,
            k_tiles_per_slice=round_up(ceil_div(problem.k_tiles, config.k_slices), config.stage_k_tiles),
            transaction_bytes=rows * config.row_bytes(format.bits)
            + self.x_stage_bytes(problem.m, config.stage_k_tiles),
        )
        epilogue, scales = output.epilogue.narrowed(1), tile_scales(problem, dequant)
        traits = params.SmallMTraits(config, dequant, problem.blockwise, x_bytes, epilogue, scales)
        program.launch(
            self.builder,
            replace(traits, norm=norm.weight.dtype) if norm else traits,
            Arguments(x=x, work=work, w=w, out=output.params, **last),
            grid=ceil_div(problem.n, rows),
            block=config.threads,
            shared=config.smem(format, x_bytes, self.limb_bytes(problem)).nbytes,
        )


class SmallMInt8(_SmallM):
    builder = KernelRef("dequant_small_m_int8", lambda: numbakern.gemm.quantized.small_m.build_int8)
    name, max_m, max_row_bytes = "streaming_digits", 2, 256
    max_pipeline_bytes = 128 * KIB  # with more in flight, the loads of `x` and of the scales wait longer behind it
    shapes = ((2, 8, 1), (2, 4, 2), (2, 2, 4), (1, 3, 4), (1, 2, 4))

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        if not (format := problem.weight.format).codebook and (format.code != dtypes.UINT8 or problem.bits == 8):
            return "it takes unsigned codes of under 8 bits"
        by_thread = problem.m <= 1 and code_traits(problem.weight, THREAD_K).scale_vec_size >= THREAD_K // 2
        if not scales_accumulator(problem.weight) and not by_thread:
            return f"a scale must hold for {TILE_K} columns, with no minimum, or for {THREAD_K // 2} if x has one row"
        return None if any(self.candidates(problem, hardware)) else "x must fit in shared memory"

    def limb_bytes(self, problem: Problem) -> int:
        return problem.m * round_up(problem.k, params.LIMB_WARP_K) // TILE_K * params.LIMB_TILE_BYTES

    def x_arguments(
        self, program: Program, problem: Problem, x: View, dequant: DequantTraits
    ) -> tuple[Any, Any, DequantTraits]:
        if not x.vectorizable(THREAD_K):
            x = copies.repack(program, x, x.dtype)
        return x.tensor(1), {"norm": params.NormParams()}, replace(dequant, dtype=x.dtype, redo=problem.redo)


class SmallMHalf(_SmallM):
    builder = KernelRef("dequant_small_m_half", lambda: numbakern.gemm.quantized.small_m.build_half)
    name, max_m, max_row_bytes, max_pipeline_bytes = "streaming_halves", 16, 128, 226 * KIB
    shapes = ((2, 8, 1), (2, 4, 2), (2, 2, 4), (1, 3, 4), (2, 1, 8), (2, 1, 4))

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        """It saves a launch or two, but the wgmma kernels take raw codes, or 16 rows, with fewer instructions."""
        large = problem.n > 64 * hardware.multiprocessors or problem.n * problem.k > 2**26
        quicker = large and (problem.m > 8 or has_raw_codes(problem))
        return "a weight this large is quicker on wgmma" if quicker else None

    def x_stage_bytes(self, rows: int, k_tiles: int) -> int:
        return rows * k_tiles * TILE_K * 2

    def x_arguments(
        self, program: Program, problem: Problem, x: View, dequant: DequantTraits
    ) -> tuple[Any, Any, DequantTraits]:
        if not x.mappable or x.dtype != dequant.dtype or x.distinct().shape != x.shape:
            x = copies.repack(program, x, dequant.dtype)
        (m, k), columns = x.shape, params.X_BOX_COLUMNS
        folded = x.reshape(m, k // columns, columns).tensor_map((m, TILE_K // columns, columns))
        return folded, {"plain_x": x.tensor()}, dequant


def _waves(problem: Problem, hardware: Hardware, config: SmallMConfig) -> int:
    return ceil_div(problem.n, config.block_n * hardware.multiprocessors)
