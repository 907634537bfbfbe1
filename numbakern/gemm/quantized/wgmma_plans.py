"""The plans of the wgmma kernels, on dequantized or raw codes: their tiles, their cost model, and Stream-K."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.grouped.params import Groups
from numbakern.gemm.params import Output, partial_output, reduce_partials
from numbakern.gemm.quantized import params
from numbakern.gemm.quantized.params import (
    PERMUTE_THREADS,
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    TILE_N,
    DequantTraits,
    WgmmaConfig,
)
from numbakern.gemm.quantized.plans import (
    NO_GROUPS,
    Operands,
    Problem,
    declines_tma,
    mixed_input,
    scales_accumulator,
    too_many_rows,
)
from numbakern.quantization.params import code_traits

if TYPE_CHECKING:
    import numbakern.gemm.quantized.dequant_wgmma
    import numbakern.gemm.quantized.permute
    import numbakern.gemm.quantized.raw_wgmma

WGMMA = KernelRef("dequant_wgmma", lambda: numbakern.gemm.quantized.dequant_wgmma.build)
_RAW_WGMMA = KernelRef("dequant_raw_wgmma", lambda: numbakern.gemm.quantized.raw_wgmma.build)
_PERMUTE_ROWS = KernelRef("dequant_permute_rows", lambda: numbakern.gemm.quantized.permute.build_rows)
_PERMUTE_RAW = KernelRef("dequant_permute_raw", lambda: numbakern.gemm.quantized.permute.build_raw)

_WGMMA_MAX_M = 512
_NO_SEMAPHORES = params.Semaphores()

WGMMA_SHAPES, _RAW_SHAPES = ((2, 2, 2), (2, 1, 2)), ((4, 1, 1), (2, 1, 2))
"""Each is `consumers`, `consumer_tiles` and `register_buffers`. Four consumers have too few registers to dequantize."""
_FIXUP_K_TILES = 6
"""A Stream-K block ends so much earlier than the others, for its partials to reach them."""


class _StreamK(NamedTuple):
    blocks: int = 0
    tiles_per_block: int = 1
    k_tiles: int = 0


class DequantWgmma(Kernel[Problem, WgmmaConfig]):
    name = "decoding_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return too_many_rows(problem, _WGMMA_MAX_M)

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        block_m = min(max(next_power_of_two(problem.m), 8), 64)
        raw = _is_raw(problem, WgmmaConfig(block_m, *_RAW_SHAPES[0], stage_k_tiles=QUAD_K_TILES))
        for shape in _RAW_SHAPES if raw else WGMMA_SHAPES:
            config = WgmmaConfig(block_m, *shape, stage_k_tiles=QUAD_K_TILES)  # long reads of each row suit the memory
            if not raw and (not scales_accumulator(problem.weight) or config.stages(problem.bits) < 2):
                config = replace(config, stage_k_tiles=2)
            yield config
            spare = hardware.multiprocessors // _tiles(problem, config)
            if (splits := min(spare, problem.k // (QUAD_K_TILES * TILE_K))) > 1:
                yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        x, w, codes, dequant, output = mixed_input(program, problem, operands)
        (m, k), k_tiles, raw = x.shape, problem.k_tiles, _is_raw(problem, config)
        swizzle = params.swizzle_bytes(config.row_bytes(problem.bits))
        codes_map = codes.tensor_map((TILE_N if raw else config.block_n, swizzle), swizzle)

        # Stream-K or split-K
        tiles, sk = _tiles(problem, config), _stream_k(problem, program.hardware, config)
        k_tiles_per_split = round_up(ceil_div(k_tiles, config.splits), QUAD_K_TILES)
        splits, partials = ceil_div(k_tiles, k_tiles_per_split), (tiles, config.block_n, config.block_m)
        work = params.StreamKParams(
            tiles=tiles,
            tiles_m=ceil_div(m, config.block_m),
            k_tiles=k_tiles,
            k_tiles_per_split=k_tiles_per_split,
            sk_blocks=sk.blocks,
            tiles_per_sk_block=sk.tiles_per_block,
            sk_k_tiles=sk.k_tiles,
            partials=program.scratch(partials, dtypes.FLOAT32).address if sk.blocks else 0,
            semaphores=program.scratch((sk.blocks,), dtypes.INT32).address if sk.blocks else 0,
        )
        semaphores = params.Semaphores(address=work.semaphores, blocks=sk.blocks)
        target, config = partial_output(program, output, splits) if splits > 1 else output, replace(config, splits=1)

        def launch_gemm(kernel: KernelRef[Any], traits: Any, permuted_x: int, shared: int, **last: Any) -> None:
            """The GEMM relies on `x` being permuted by the launch just before it."""
            arguments = Arguments(x=permuted_x, codes=codes_map, w=w, out=target.params, work=work, **last)
            grid = sk.blocks + tiles, splits
            program.launch(kernel, traits, arguments, grid=grid, block=config.threads, shared=shared)

        if raw:
            raw_traits = _raw_traits(problem, config, dequant.dtype, target)
            permuted = program.scratch((ceil_div(k, params.RAW_BLOCK_K), raw_traits.x.nbytes), dtypes.UINT8)
            program.launch(
                _PERMUTE_RAW,
                (x.dtype, raw_traits.x),
                Arguments(permuted=permuted.address, x=x[None].tensor(), m=m, k=k, semaphores=semaphores),
                grid=permuted.shape[0] * config.block_m * 32 // PERMUTE_THREADS,
                block=PERMUTE_THREADS,
            )
            launch_gemm(_RAW_WGMMA, raw_traits, permuted.address, raw_traits.smem.nbytes)
        else:
            first_byte = sk.k_tiles * TILE_K * problem.bits // 8
            prefetch = params.WeightPrefetch(codes_map, ceil_div(problem.n, config.block_n), config.block_n, first_byte)
            x_map = permute_rows(program, problem, config, dequant, x, prefetch, semaphores)
            epilogue = target.epilogue.narrowed(2)
            traits = params.WgmmaTraits(config, dequant, problem.blockwise, m <= config.block_m, epilogue)
            launch_gemm(WGMMA, traits, x_map, config.smem(problem.bits).nbytes, plain_x=x.tensor(), groups=NO_GROUPS)
        if splits > 1:
            reduce_partials(program, target.result, output)


def permute_rows(
    program: Program,
    problem: Problem,
    config: WgmmaConfig,
    dequant: DequantTraits,
    x: View,
    prefetch: params.WeightPrefetch,
    semaphores: params.Semaphores = _NO_SEMAPHORES,
    groups: Groups = NO_GROUPS,
) -> Any:
    """Record the launch that must come just before `WGMMA`, and return the tensor map of the permuted `x`."""
    permuted = program.scratch((round_up(problem.m, config.block_m), problem.k_tiles * TILE_K), dequant.dtype)
    arguments = {"permuted": permuted.address, "x": x[None].tensor(), "m": problem.m, "k": problem.k}
    program.launch(
        _PERMUTE_ROWS,
        params.PermuteTraits(x.dtype, dequant.dtype, dequant.pair_distance, problem.grouping),
        Arguments(**arguments, k_tiles=problem.k_tiles, prefetch=prefetch, semaphores=semaphores, groups=groups),
        grid=permuted.size // (8 * PERMUTE_THREADS),
        block=PERMUTE_THREADS,
    )
    return permuted.tensor_map((config.block_m, 64))


def _is_raw(problem: Problem, config: WgmmaConfig) -> bool:
    """Raw codes cost less for each element but more for each accumulator, so they suit one tile of a small M."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    small = scheme.format.code == dtypes.UINT8 and problem.bits <= 4
    short_groups = problem.bits == 4 and scheme.group[1] == group_k >= THREAD_K and problem.k % TILE_K == 0
    shaped = problem.m <= config.block_m <= 16 and (config.consumer_tiles, config.stage_k_tiles) == (1, QUAD_K_TILES)
    return small and shaped and (group_k == TILE_K or short_groups)


def _raw_traits(problem: Problem, config: WgmmaConfig, dtype: DType, output: Output) -> params.RawTraits:
    """A lane fetches two or four groups' scales at once if each row has a multiple of so many, which aligns them."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    x = params.RawX(dtype, config.block_m, problem.bits, TILE_K // group_k)
    vec_size = math.gcd(scheme.groups[2], 4) * group_k if problem.bits == 4 and scheme.group[1] == group_k else TILE_K
    return params.RawTraits(config, x, code_traits(scheme, vec_size), problem.blockwise, output.epilogue.narrowed(1))


def _tiles(problem: Problem, config: WgmmaConfig) -> int:
    return ceil_div(problem.n, config.block_n) * ceil_div(problem.m, config.block_m)


def _stream_k(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> _StreamK:
    """The most that the idle multiprocessors can take off the tiles, if K is not split and the partials fit a stage."""
    tiles, bits = _tiles(problem, config), problem.bits
    idle = min(hardware.multiprocessors - tiles, PERMUTE_THREADS)
    fits = _is_raw(problem, config) or 4 * config.block_n * config.block_m <= config.smem(bits)["stage"].nbytes
    if idle < 1 or config.splits > 1 or not fits:
        return _StreamK()
    if config.block_m <= 2 * bits and scales_accumulator(problem.weight) and 4 * tiles > 3 * hardware.multiprocessors:
        return _StreamK()  # so many blocks with so little to compute already saturate the memory
    each = ceil_div(tiles, idle)
    k_tiles = (problem.k_tiles - _FIXUP_K_TILES) // (each + 1) & -QUAD_K_TILES
    return _StreamK(ceil_div(tiles, each), each, k_tiles) if k_tiles > QUAD_K_TILES else _StreamK()


def _cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """An estimate for the busiest multiprocessor, from the time of `TILE_N` rows by one K tile on an H200."""
    waves = ceil_div(_tiles(problem, config) * config.splits, hardware.multiprocessors)
    k_tiles = ceil_div(problem.k_tiles, config.splits) + 4 - _stream_k(problem, hardware, config).k_tiles
    unit: float = max(50 * problem.bits, 140) + 3 * config.block_m
    if config.consumers == 2:
        unit *= 1.2 if config.consumer_tiles == 1 else 1.05
    reducing = 3000 + config.splits * problem.m * problem.n / 200
    return waves * k_tiles * config.block_n // TILE_N * unit + reducing * (config.splits > 1)
