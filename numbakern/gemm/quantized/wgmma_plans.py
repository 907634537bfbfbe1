"""The plans of the wgmma kernels, on dequantized or raw codes: their tiles, their cost model, and Stream-K."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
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
    WgmmaConfig,
)
from numbakern.gemm.quantized.plans import (
    NO_GROUPS,
    MixedInput,
    Operands,
    Problem,
    declines_tma,
    mixed_input,
    scales_accumulator,
    tile_scales,
    too_many_rows,
)
from numbakern.quantization.params import code_traits

if TYPE_CHECKING:
    import numbakern.gemm.quantized.dequant_wgmma
    import numbakern.gemm.quantized.permute
    import numbakern.gemm.quantized.raw_wgmma

_WGMMA = KernelRef("dequant_wgmma", lambda: numbakern.gemm.quantized.dequant_wgmma.build)
_RAW_WGMMA = KernelRef("dequant_raw_wgmma", lambda: numbakern.gemm.quantized.raw_wgmma.build)
_PERMUTE_ROWS = KernelRef("dequant_permute_rows", lambda: numbakern.gemm.quantized.permute.build_rows)
_PERMUTE_RAW = KernelRef("dequant_permute_raw", lambda: numbakern.gemm.quantized.permute.build_raw)

_WGMMA_MAX_M, _IN_ORDER_MAX_M = 1536, 4096
"""With more rows, a dense copy and a dense GEMM are quicker."""
_RAW_SHAPES = (4, 1, 1), (2, 1, 2)
"""Each is `consumers`, `consumer_tiles` and `register_buffers`. Four consumers have too few registers to dequantize."""
_SCALE_ACC_MAX_M = 64
"""A wider tile has no registers for a K tile's sums beside the accumulator, and more sums to scale than weights."""


class _StreamK(NamedTuple):
    blocks: int = 0
    tiles_per_block: int = 1
    k_tiles: int = 0


class DequantWgmma(Kernel[Problem, WgmmaConfig]):
    name = "decoding_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.x is not None and problem.weight.format.high_bits:
            return "tensor cores would round these scaled values"
        return declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return too_many_rows(problem, _IN_ORDER_MAX_M if _takes_x_in_order(problem) else _WGMMA_MAX_M)

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        m = problem.m
        even = (round_up(ceil_div(m, ceil_div(m, most)), 32) for most in (64, 128, 192, 256))
        for block_m in (round_up(m, 8),) if m <= 16 else dict.fromkeys(even):
            raw = [WgmmaConfig(block_m, *shape, stage_k_tiles=QUAD_K_TILES) for shape in _RAW_SHAPES]
            for tile in raw if _is_raw(problem, raw[0]) else dequantizing_tiles(problem, block_m):
                spare = hardware.multiprocessors // _tiles(problem, tile)
                for splits in dict.fromkeys((1, max(min(spare, problem.k // (QUAD_K_TILES * TILE_K)), 1))):
                    yield replace(tile, splits=splits)
                    if m > 16 and _takes_x_in_order(problem):
                        yield replace(tile, splits=splits, permutes=False)

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        mixed = mixed_input(program, problem, operands, scales_acc(problem, config.block_m))
        k_tiles, raw, multiprocessors = problem.k_tiles, _is_raw(problem, config), program.hardware.multiprocessors

        # Stream-K or split-K
        (full_waves, tiles), sk = (
            _waves(problem, program.hardware, config),
            _stream_k(problem, program.hardware, config),
        )
        k_tiles_per_split = round_up(ceil_div(k_tiles, config.splits), QUAD_K_TILES)
        splits, partials = ceil_div(k_tiles, k_tiles_per_split), (tiles, config.block_n, config.block_m)
        semaphores = program.scratch((sk.blocks,), dtypes.INT32) if sk.blocks else None
        work = params.StreamKParams(
            tiles=tiles,
            full_waves=full_waves,
            tiles_m=ceil_div(problem.m, config.block_m),
            tiles_n=ceil_div(problem.n, config.block_n),
            k_tiles=k_tiles,
            k_tiles_per_split=k_tiles_per_split,
            sk_blocks=sk.blocks,
            tiles_per_sk_block=sk.tiles_per_block,
            sk_k_tiles=sk.k_tiles,
            partials=program.scratch(partials, dtypes.FLOAT32).address if sk.blocks else 0,
            semaphores=semaphores.address if semaphores else 0,
        )
        grid, output = (multiprocessors if full_waves else sk.blocks + tiles, splits), mixed.output
        if staged := splits > 1 or (raw and output.glu):
            mixed = mixed._replace(output=partial_output(program, output, splits))
        if semaphores and not config.permutes:
            copies.fill(program, semaphores)
        launch = _launch_raw if raw else launch_dequantizing
        launch(program, problem, replace(config, splits=1), mixed, work, grid)
        if staged:
            reduce_partials(program, mixed.output.result, output)


def dequantizing_tiles(problem: Problem, block_m: int) -> Iterator[WgmmaConfig]:
    """The configs of `dequant_wgmma.py` for so many rows. A consumer has the registers for 128 sums."""
    bits, grouped, scale_acc = (
        problem.weight.format.low_bits,
        problem.grouping is not None,
        scales_acc(problem, block_m),
    )
    for tiles in (2, 1):
        if block_m <= _SCALE_ACC_MAX_M:  # long reads of each row suit the memory
            config = WgmmaConfig(block_m, 2, tiles, 2, QUAD_K_TILES)
            fits = config.stages(bits, grouped) >= 2 + grouped and not (grouped and -problem.k_tiles % QUAD_K_TILES > 1)
            yield config if scale_acc and fits else replace(config, stage_k_tiles=2)
        elif tiles * block_m <= 256 and (problem.x is None or scale_acc):
            config = WgmmaConfig(block_m, 2, tiles, 1, stage_k_tiles=2 if bits == 1 else 1)
            if config.stages(bits, grouped) >= (2 if block_m == 256 else 3):  # so long a stage covers the next's load
                yield config


def scales_acc(problem: Problem, block_m: int) -> bool:
    narrow = block_m <= _SCALE_ACC_MAX_M or not problem.blockwise
    return narrow and scales_accumulator(problem.weight) and not problem.weight.format.high_bits


def _takes_x_in_order(problem: Problem) -> bool:
    """Whether `Dequantizer.dequantize_in_order` reads the format."""
    format = problem.weight.format
    plain = (format.bits, format.code, format.scale) == (4, dtypes.UINT8, dtypes.FLOAT16)
    return plain and problem.x is None and problem.k >= TILE_K and scales_accumulator(problem.weight)


def launch_dequantizing(
    program: Program,
    problem: Problem,
    config: WgmmaConfig,
    mixed: MixedInput,
    work: params.StreamKParams,
    grid: tuple[int, int],
    groups: Groups = NO_GROUPS,
) -> None:
    """Record `dequant_wgmma.py`, and just before it the launch that permutes `x`."""
    x, w, codes, dequant, output, _ = mixed
    bits, grouped, halves = problem.weight.format.low_bits, problem.grouping is not None, 1 + output.glu
    swizzle = params.swizzle_bytes(config.row_bytes(bits))
    if grouped or output.glu:
        interleaved = codes.reshape(problem.experts, halves, problem.n // halves, -1).transpose((0, 2, 1, 3))
        codes_map = interleaved.tensor_map((1, config.block_n // halves, halves, swizzle), swizzle)
        prefetch = params.WeightPrefetch(codes_map)
    else:
        codes_map, first_byte = (
            codes.tensor_map((config.block_n, swizzle), swizzle),
            work.sk_k_tiles * TILE_K * bits // 8,
        )
        prefetch = params.WeightPrefetch(codes_map, 0 if work.full_waves else work.tiles_n, config.block_n, first_byte)

    if config.permutes:
        ordered = program.scratch((round_up(problem.m, config.block_m), problem.k_tiles * TILE_K), dequant.dtype)
        semaphores = params.Semaphores(address=work.semaphores, blocks=work.sk_blocks)
        arguments = {"permuted": ordered.address, "x": x[None].tensor(), "m": problem.m, "k": problem.k}
        program.launch(
            _PERMUTE_ROWS,
            params.PermuteTraits(x.dtype, dequant.dtype, dequant.pair_distance, problem.grouping),
            Arguments(**arguments, k_tiles=problem.k_tiles, prefetch=prefetch, semaphores=semaphores, groups=groups),
            grid=ordered.size // (8 * PERMUTE_THREADS),
            block=PERMUTE_THREADS,
        )
    else:
        ordered = x if x.mappable and x.distinct().shape == x.shape else copies.repack(program, x)

    evict_first = (1 + grouped) * problem.rows_per_expert <= config.block_m
    epilogue = output.epilogue.narrowed(2 // halves)
    scales = None if problem.weight.format.high_bits else tile_scales(problem, dequant)  # these come with the high bits
    program.launch(
        _WGMMA,
        params.WgmmaTraits(config, dequant, problem.blockwise, evict_first, epilogue, problem.grouping, scales),
        Arguments(
            x=ordered.tensor_map((config.block_m, 64)),
            codes=codes_map,
            w=w,
            out=output.params,
            work=work,
            plain_x=x.tensor(),
            groups=groups,
        ),
        grid=grid,
        block=config.threads,
        shared=config.smem(bits, grouped).nbytes,
    )


def _launch_raw(
    program: Program,
    problem: Problem,
    config: WgmmaConfig,
    mixed: MixedInput,
    work: params.StreamKParams,
    grid: tuple[int, int],
) -> None:
    """Record `raw_wgmma.py`, and just before it the launch that permutes `x`."""
    x, w, codes, dequant, output, _ = mixed
    traits, swizzle = (
        _raw_traits(problem, config, dequant.dtype, output),
        params.swizzle_bytes(config.row_bytes(problem.bits)),
    )
    permuted = program.scratch((ceil_div(problem.k, params.RAW_BLOCK_K), traits.x.nbytes), dtypes.UINT8)
    semaphores = params.Semaphores(address=work.semaphores, blocks=work.sk_blocks)
    program.launch(
        _PERMUTE_RAW,
        (x.dtype, traits.x),
        Arguments(permuted=permuted.address, x=x[None].tensor(), m=problem.m, k=problem.k, semaphores=semaphores),
        grid=permuted.shape[0] * config.block_m * 32 // PERMUTE_THREADS,
        block=PERMUTE_THREADS,
    )
    codes_map = codes.tensor_map((TILE_N, swizzle), swizzle)
    arguments = Arguments(x=permuted.address, codes=codes_map, w=w, out=output.params, work=work, plain_x=x.tensor())
    program.launch(_RAW_WGMMA, traits, arguments, grid=grid, block=config.threads, shared=traits.smem.nbytes)


def has_raw_codes(problem: Problem) -> bool:
    """Whether `raw_wgmma.py` reads the format."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    small = scheme.format.code == dtypes.UINT8 and problem.bits in (1, 2, 4)
    short_groups = problem.bits == 4 and scheme.group[1] == group_k >= THREAD_K and problem.k % TILE_K == 0
    return small and (group_k == TILE_K or short_groups)


def _is_raw(problem: Problem, config: WgmmaConfig) -> bool:
    """Raw codes cost less for each element but more for each accumulator, so they suit one tile of a small M."""
    shaped = problem.m <= config.block_m <= 16 and (config.consumer_tiles, config.stage_k_tiles) == (1, QUAD_K_TILES)
    return shaped and has_raw_codes(problem)


def _raw_traits(problem: Problem, config: WgmmaConfig, dtype: DType, output: Output) -> params.RawTraits:
    """A lane fetches two or four groups' scales at once if each row has a multiple of so many, which aligns them."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    x = params.RawX(dtype, config.block_m, problem.bits, TILE_K // group_k)
    vec_size = math.gcd(scheme.groups[2], 4) * group_k if problem.bits == 4 and scheme.group[1] == group_k else TILE_K
    return params.RawTraits(
        config, x, code_traits(scheme, vec_size), problem.blockwise, output.epilogue.narrowed(1), problem.redo
    )


def _tiles(problem: Problem, config: WgmmaConfig) -> int:
    return ceil_div(problem.n, config.block_n) * ceil_div(problem.m, config.block_m)


def _waves(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> tuple[int, int]:
    """The full waves that persistent blocks take, and the output tiles that are left for the last one."""
    tiles = _tiles(problem, config)
    full = 0 if config.splits > 1 or _is_raw(problem, config) else (tiles - 1) // hardware.multiprocessors
    return full, tiles - full * hardware.multiprocessors


def _stream_k(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> _StreamK:
    """The most that the idle multiprocessors can take off the last wave, if K is not split and the partials fit."""
    tiles, bits = _waves(problem, hardware, config)[1], problem.weight.format.low_bits
    idle = min(hardware.multiprocessors - tiles, PERMUTE_THREADS)
    fits = _is_raw(problem, config) or config.fixup_stages(bits) <= config.stages(bits)
    if idle < 1 or config.splits > 1 or not fits:
        return _StreamK()
    if config.block_m <= 2 * bits and scales_accumulator(problem.weight) and 4 * tiles > 3 * hardware.multiprocessors:
        return _StreamK()  # so many blocks with so little to compute already saturate the memory
    each = ceil_div(tiles, idle)
    if config.block_m <= _SCALE_ACC_MAX_M:  # a Stream-K block ends 6 K tiles early, for its partials to arrive
        k_tiles, least = (problem.k_tiles - 6) // (each + 1) & -QUAD_K_TILES, 2 * QUAD_K_TILES
    else:  # storing a tile's partials takes about as long as one and a half K tiles
        k_tiles, least = (problem.k_tiles - 1 - 3 * each // 2) // (each + 1) & -config.stage_k_tiles, 4
    return _StreamK(ceil_div(tiles, each), each, k_tiles) if k_tiles >= least else _StreamK()


def _cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """An estimate for the busiest multiprocessor, from the time of `TILE_N` rows by one K tile on an H200."""
    waves, sk = (
        ceil_div(_tiles(problem, config) * config.splits, hardware.multiprocessors),
        _stream_k(problem, hardware, config),
    )
    k_tiles = waves * (ceil_div(problem.k_tiles, config.splits) + 2) + 2 - sk.k_tiles
    unit: float = max(50 * problem.bits, 140) + 3 * config.block_m
    if config.block_m > _SCALE_ACC_MAX_M:
        unit = 3.8 * config.block_m + 170
    if config.consumers == 2:
        unit *= 1.2 if config.consumer_tiles == 1 and config.block_m <= _SCALE_ACC_MAX_M else 1.05
    reducing = 3000 + config.splits * problem.m * problem.n / 200
    permuting = 2500 + problem.m * problem.k / 600 if config.permutes else 2500 * bool(sk.blocks)
    return k_tiles * config.block_n // TILE_N * unit + reducing * (config.splits > 1) + permuting
