"""Hopper's mixed-input GEMM: a warp-specialized kernel with swap-AB, whose A operand is dequantized in registers.

    acc[n, m] += scale[n, k_tile] * (levels[n, :] @ x[m, :])      for each K tile, with `scale_acc`
    acc[n, m] += half(dequantize(w)[n, :]) @ x[m, :]              otherwise

An output tile is 128 or 256 of N by `block_m` (8 to 64), and a stage is 2 or 4 K tiles. The grid is that of
stream_k.py, with the splits of split-K along y.

    producer warpgroup     one thread loads the codes and `x` by TMA. permute.py has put `x` in the codes' order
    consumer warpgroups    each takes one or two tiles of 64 rows. A thread reads 32 neighbouring codes of each of its
                           rows, dequantizes them, and hands them to wgmma. Scales come straight from global memory

A consumer's *unit* of work is one K tile of 64 rows. It dequantizes one unit while the last is multiplied.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor2, TensorMap
from numbakern.gemm.epilogue import Epilogue, scale_at
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.dequant import PAIRS, Dequantizer, Float32Redo
from numbakern.gemm.quantized.params import (
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    TILE_N,
    StreamKParams,
    WgmmaTraits,
    swizzle_bytes,
)
from numbakern.gemm.quantized.stream_k import Fixup, WorkRange, first_n, work_range
from numbakern.ptx import memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, shfl, vote_any, warpgroup
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import fragment_column, fragment_row, quad_lane, quad_leader
from numbakern.tiles.elements import fill
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one

_A_WORDS = 2 * PAIRS
"""A thread's A fragments for one unit, in which it has two rows."""
_PRODUCER_REGISTERS = 24
_shfl_scale_and_zero = shfl("idx", 2)


def build(traits: WgmmaTraits) -> Any:
    config, dtype, bits, scale_acc = traits.config, traits.dequant.dtype, traits.dequant.bits, traits.dequant.scale_acc
    block_m, block_n, consumers, tiles = config.block_m, config.block_n, config.consumers, config.consumer_tiles
    buffers, stage_k_tiles, units = config.register_buffers, config.stage_k_tiles, config.stage_k_tiles * tiles
    dequantizer, epilogue = Dequantizer(traits.dequant), Epilogue(traits.epilogue, 2)
    decoder, x_is_scaled = dequantizer.decoder, bool(traits.epilogue.scaling)
    redo, redoes = Float32Redo(traits.dequant.redo), traits.dequant.redo is not None
    promotes, has_zero_points = traits.blockwise and scale_acc, decoder.format.has_zero_points
    row_words, slots, load_bytes = decoder.words, 2 * tiles, min(4 * bits, 16)
    lookahead = QUAD_K_TILES if scale_acc else stage_k_tiles

    layout, row_bytes = config.smem(bits), config.row_bytes(bits)
    smem, stage_bytes = SharedMemory(layout), layout["stage"].nbytes
    pipeline = TmaPipeline(config.stages(bits), layout["barriers"], 4 * consumers)
    swizzle = swizzle_bytes(row_bytes)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, row_bytes, swizzle=swizzle, evict_first=traits.evict_first)
    x_stage, x_tile = (SwizzledTile(dtype, block_m, k_tiles * TILE_K) for k_tiles in (stage_k_tiles, 1))
    mma = Wgmma(None, x_tile)
    acc_tile, count = mma.accumulator, mma.count
    load_codes, fence_a = memory.load("shared", load_bytes), wgmma.fence_operand(_A_WORDS, dtype)
    fixup = Fixup(pipeline, smem.stage, consumers * WARPGROUP, tiles * count)
    setmaxnreg_dec = sync.setmaxnreg_dec(_PRODUCER_REGISTERS)
    setmaxnreg_inc = sync.setmaxnreg_inc(config.consumer_registers(_PRODUCER_REGISTERS))

    @device
    def slot_n(slot: int) -> int:
        """A thread's rows in the tile: two neighbours in each 64, permuted so that lanes read different banks."""
        g, warp = fragment_row(), cuda.threadIdx.x >> 5
        first = (warp >> 2) * tiles * TILE_N + (warp & 3) * 16 + 2 * (g & 4 | (g & 1) << 1 | g >> 1 & 1)
        return i32(first + (slot >> 1) * TILE_N + (slot & 1))

    @device
    def clamp(w: QTensor, out: EpilogueParams, n: int, k: int) -> tuple[int, int]:
        """Past an edge, the last vector's scales stand in, and `x` is zero."""
        return min(i32(n), i32(out.n - 1)), min(i32(k), i32(w.columns - 1 & -THREAD_K))

    @device
    def tile_origin(work: StreamKParams, out: EpilogueParams, tile: int) -> tuple[int, int]:
        tile_n, tile_m = divide(tile, work.tiles_m)
        return i32(tile_m * block_m), first_n(out, tile_n, block_n)

    @device
    def producer(x: int, codes: int, work: StreamKParams, out: EpilogueParams, mine: WorkRange) -> None:
        tile, k_iter = mine.tile_begin, i32(0)
        while tile < mine.tile_end:
            (m0, n0), k_tile = tile_origin(work, out, tile), mine.k_begin
            while k_tile < i32(mine.k_begin + mine.k_tiles):
                stage, full_barrier = pipeline.producer_acquire(k_iter, stage_bytes)
                codes_tile.load(smem.codes(stage), codes, full_barrier, n0, k_tile * (TILE_K * bits // 8), ())
                if k_iter == 0:  # the weight is older than the launch that permutes `x`
                    sync.griddepcontrol_wait()
                x_stage.load(smem.x(stage), x, full_barrier, m0, k_tile * TILE_K, ())
                k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)
            tile = i32(tile + 1)
        fixup.load_partials(work, mine.tile_begin, k_iter)

    @device
    def fetch_scales(words: Registers, w: QTensor, out: EpilogueParams, n0: int, n_tile: int, k: int) -> None:
        for slot in unrolled(2):
            row, column = clamp(w, out, n0 + slot_n(2 * n_tile + slot), k)
            decoder.fetch_scales(part(words, slot * row_words), w, row, column)

    @device
    def fetch_scales_ahead(words: Registers, w: QTensor, out: EpilogueParams, n0: int, k_tile: int) -> None:
        """With `scale_acc`, each lane of a quad takes one of four K tiles. Otherwise it takes its own in a stage."""
        for unit in unrolled(tiles if scale_acc else units):
            k = (k_tile + unit // tiles) * TILE_K + quad_lane() * (TILE_K if scale_acc else THREAD_K)
            fetch_scales(part(words, 2 * unit * row_words), w, out, n0, unit % tiles, k)

    @device
    def read_codes(words: Registers, first_vector: int, unit: int) -> None:
        """`first_vector` is the address of this thread's codes in the first unit's first row."""
        for slot in unrolled(2):
            for i in unrolled(4 * bits // load_bytes):
                address = codes_tile.offset_address(first_vector, slot, unit // tiles * 16 * bits + i * load_bytes)
                tile_offset = unit % tiles * TILE_N * codes_tile.swizzle
                load_codes(part(words, (2 * unit + slot) * row_words + 4 * i), address + tile_offset)

    @device
    def dequantize(a: Registers, words: Registers, affine: Registers, w: QTensor, k: int) -> None:
        """`affine` has the scale and the zero point of each of the two rows."""
        halves = registers(PAIRS, u32)
        for slot in unrolled(2):
            row = part(words, slot * row_words)
            zero_point = affine[2 * slot + 1] if scale_acc else decoder.zero_point(row, 0)
            dequantizer.dequantize(halves, row, zero_point, w, k)
            for i in unrolled(PAIRS):
                a[2 * i + slot] = halves[i]
        fence_a(a)

    @device
    def promote(acc: Registers, partial: Registers, a: Registers, affine: Registers, unit: int) -> None:
        """After the wait for a unit's wgmma, free its fragments, and add its scaled partial to the accumulator."""
        buffer = unit % buffers
        fence_a(part(a, buffer * _A_WORDS))
        if scale_acc:
            mma.fence_operand(part(partial, buffer * count))
            for i in unrolled(count):
                term, scale = partial[buffer * count + i], part(affine, 4 * buffer + 2 * acc_tile.row_slot(i))
                acc[unit % tiles * count + i] += term * scale[0] if promotes else term

    @device
    def mma_stage(
        acc: Registers,
        words: Registers,
        quad_affine: Registers,
        stage: int,
        k_tile: int,
        w: QTensor,
        out: EpilogueParams,
        ahead: tuple[int, int],
        codes_offset: int,
    ) -> None:
        """Multiply one stage. `ahead` is the `n0` and the K tile whose scales are fetched meanwhile."""
        a, partial = registers(buffers * _A_WORDS, u32), registers(buffers * count, f32)
        affine, first_vector = registers(4 * buffers, f32), i32(smem.codes(stage) + codes_offset)
        read_codes(words, first_vector, 0)
        for unit in unrolled(units):
            k_inner, n_tile, buffer = unit // tiles, unit % tiles, unit % buffers
            unit_words, unit_affine = part(words, 2 * unit * row_words), part(affine, 4 * buffer)
            k = (k_tile + k_inner) * TILE_K + quad_lane() * THREAD_K

            # Get the scales from the lane that fetched them
            for slot in unrolled(2 * scale_acc):
                held = part(quad_affine, 4 * n_tile + 2 * slot)
                holder = quad_leader() | k_tile & QUAD_K_TILES - stage_k_tiles | k_inner
                if promotes:
                    _shfl_scale_and_zero(part(unit_affine, 2 * slot), held, holder)
                if not promotes or not has_zero_points:
                    unit_affine[2 * slot + 1] = held[1]

            # Dequantize, and issue the wgmma. The next unit's loads run while the tensor cores work
            dequantize(part(a, buffer * _A_WORDS), unit_words, unit_affine, w, k)
            if unit < units - 1:
                read_codes(words, first_vector, unit + 1)
            target = part(partial, buffer * count) if scale_acc else part(acc, n_tile * count)
            b = smem.x(stage) + k_inner * x_tile.nbytes
            mma.mma_async(target, part(a, buffer * _A_WORDS), 0, b, not scale_acc)
            if not scale_acc:
                next_k = (ahead[1] + k_inner) * TILE_K + quad_lane() * THREAD_K
                fetch_scales(unit_words, w, out, ahead[0], n_tile, next_k)

            # Wait for the unit before, and at the end for this one
            if buffers > 1 and unit > 0:
                wait_all_but_one()
                promote(acc, partial, a, affine, unit - 1)
            if buffers == 1 or unit == units - 1:
                wait_all()
                promote(acc, partial, a, affine, unit)
        for n_tile in unrolled(0 if scale_acc else tiles):
            mma.fence_operand(part(acc, n_tile * count))

    @device
    def mainloop(
        acc: Registers,
        words: Registers,
        scales: Registers,
        k_iter: int,
        mine: WorkRange,
        w: QTensor,
        out: EpilogueParams,
        n0: int,
        next_n0: int,
    ) -> int:
        """Multiply one output tile, and return the next `k_iter`. At its end, the next tile's scales are fetched."""
        quad_affine = registers(2 * slots, f32)
        codes_offset, k_tile = codes_tile.address(0, slot_n(0), quad_lane() * 4 * bits), mine.k_begin
        fill(acc, tiles * count, 0)
        while k_tile < i32(mine.k_begin + mine.k_tiles):
            wraps = i32(k_tile + lookahead) >= i32(mine.k_begin + mine.k_tiles)
            ahead = next_n0 if wraps else n0, mine.k_begin if wraps else i32(k_tile + lookahead)
            if scale_acc and (not promotes or k_tile & QUAD_K_TILES - stage_k_tiles == 0):
                for slot in unrolled(slots):
                    quad_affine[2 * slot] = decoder.affine(part(scales, slot * row_words), 0)[0]
                    quad_affine[2 * slot + 1] = decoder.zero_point(part(scales, slot * row_words), 0)
                if promotes:
                    fetch_scales_ahead(scales, w, out, ahead[0], ahead[1])
            mma_stage(acc, words, quad_affine, pipeline.consumer_wait(k_iter), k_tile, w, out, ahead, codes_offset)
            pipeline.consumer_release(k_iter)
            k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)

        # A scale that is the same all along K is applied once
        if scale_acc and not promotes:
            for i in unrolled(tiles * count):
                acc[i] *= decoder.affine(part(scales, (i // count * 2 + acc_tile.row_slot(i)) * row_words), 0)[0]
            fetch_scales_ahead(scales, w, out, next_n0, mine.k_begin)
        return k_iter

    @device
    def mend_tile(
        acc: Registers, x: Tensor2, w: QTensor, out: EpilogueParams, m0: int, n0: int, k_begin: int, k_end: int
    ) -> None:
        """Redo the sums that are not finite. Each moves through `acc[0]` in turn, since an index must be constant."""
        checksum = f32(0)
        for i in unrolled(tiles * count):
            checksum += acc[i]
        if vote_any(not math.isfinite(checksum)):
            for index in range(tiles * count):
                n_tile, i = divide(index, count)
                m, n = m0 + acc_tile.column(i), n0 + slot_n(2 * n_tile + acc_tile.row_slot(i))
                value = redo.mended(acc[0] if m < out.m and n < out.n else f32(0), x, w, m, n, k_begin, k_end)
                for j in unrolled(tiles * count - 1):
                    acc[j] = acc[j + 1]
                acc[tiles * count - 1] = value

    @device
    def store_tile(acc: Registers, out: EpilogueParams, m0: int, n0: int) -> None:
        """A thread's two rows of each 64 are neighbours in a row of the result, and are stored together."""
        values = registers(tiles * count, f32)
        for storing in unrolled(2):
            for i in unrolled(tiles * count // 2):
                n_tile, slot = i // acc_tile.thread_columns, i % acc_tile.thread_columns
                m, n = m0 + acc_tile.column_offset(slot) + fragment_column(), n0 + slot_n(2 * n_tile)
                if storing:
                    epilogue.store(part(values, 2 * i), out, cuda.blockIdx.y, m, n)
                else:
                    x_scale = scale_at(out.a_scales, m, out.m, 0) if x_is_scaled else f32(1)
                    for j in unrolled(2):
                        values[2 * i + j] = acc[n_tile * count + acc_tile.index(j, slot)] * x_scale
                    epilogue.apply(part(values, 2 * i), out, cuda.blockIdx.y, m, n)

    @device
    def consumer(w: QTensor, out: EpilogueParams, work: StreamKParams, mine: WorkRange, plain_x: Tensor2) -> None:
        """An accumulator's scales are fetched into `scales`, and an element's into `words`, beside its codes."""
        words, scales = registers(2 * units * row_words, u32), registers(slots * row_words, u32)
        acc, tile, k_iter = registers(tiles * count, f32), mine.tile_begin, i32(0)
        m0, n0 = tile_origin(work, out, tile)
        fetch_scales_ahead(scales if scale_acc else words, w, out, n0, mine.k_begin)
        while True:
            next_n0 = tile_origin(work, out, min(i32(tile + 1), i32(mine.tile_end - 1)))[1]
            k_iter = mainloop(acc, words, scales, k_iter, mine, w, out, n0, next_n0)
            fixup.store_partials(work, tile, acc)
            tile, n0 = i32(tile + 1), next_n0
            if tile == mine.tile_end:
                break

        # Stream-K's fixup, and the epilogue
        if fixup.finish(work, acc, k_iter):
            if redoes:
                k_end = min(i32((mine.k_begin + mine.k_tiles) * TILE_K), w.columns)
                mend_tile(acc, plain_x, w, out, m0, n0, (mine.k_begin - work.sk_k_tiles) * TILE_K, k_end)
            store_tile(acc, out, m0, n0)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def dequant_wgmma(
        x: TensorMap, codes: TensorMap, w: QTensor, out: EpilogueParams, work: StreamKParams, plain_x: Tensor2
    ) -> None:
        # Initialise the barriers, and prefetch the descriptors and the first scales
        elected = cuda.threadIdx.x == consumers * WARPGROUP
        if elected:
            tma.prefetch_tensormap(codes)
            tma.prefetch_tensormap(x)
            pipeline.init()
        mine = work_range(work)
        if cuda.threadIdx.x < block_n:
            n, k = clamp(w, out, tile_origin(work, out, mine.tile_begin)[1] + cuda.threadIdx.x, mine.k_begin * TILE_K)
            decoder.prefetch_scales(w, n, k)
        cuda.syncthreads()

        # Specialize the warpgroups
        if warpgroup() == consumers:
            setmaxnreg_dec()
            if elected:
                producer(x, codes, work, out, mine)
        else:
            setmaxnreg_inc()
            sync.griddepcontrol_wait()
            consumer(w, out, work, mine, plain_x)

    return dequant_wgmma
