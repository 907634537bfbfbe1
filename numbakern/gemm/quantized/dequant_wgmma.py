"""Hopper's mixed-input GEMM: a warp-specialized kernel with swap-AB, whose A operand is dequantized in registers.

    acc[n, m] += scale[n, k_tile] * (levels[n, :] @ x[m, :])      for each K tile, with `scale_acc`
    acc[n, m] += half(dequantize(w)[n, :]) @ x[m, :]              otherwise

An output tile is 128 or 256 of N by `block_m` (8 to 64), and a stage is 1, 2 or 4 K tiles. The grid is that of
stream_k.py, with the splits of split-K along y. A grouped launch is persistent instead, and `block_m` may be 128: each
block lists its output tiles in shared memory, and its pipeline runs on from one to the next.

    producer warpgroup     one thread loads the codes and `x` by TMA. permute.py has put `x` in the codes' order
    consumer warpgroups    each takes one or two tiles of 64 rows. A thread reads 32 neighbouring codes of each of its
                           rows, dequantizes them, and hands them to wgmma. Scales come straight from global memory

A consumer's *unit* of work is one K tile of 64 rows. It dequantizes one unit while the last is multiplied.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor2, TensorMap
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.grouped.params import ENTRY_BYTES, Groups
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
from numbakern.gemm.quantized.rows import Row, Rows
from numbakern.gemm.quantized.stream_k import Fixup, WorkRange, first_n, work_range
from numbakern.ptx import memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, shfl, vote_any, warpgroup
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import fragment_column, fragment_row, quad_lane, quad_leader
from numbakern.tiles.elements import Elements, assign, fill
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one

_A_WORDS = 2 * PAIRS
"""A thread's A fragments for one unit, in which it has two rows."""
_shfl_scale_and_zero, _entry = shfl("idx", 2), Elements(dtypes.INT32, ENTRY_BYTES // 4, "shared")


class _Tile(NamedTuple):
    """An output tile: its first row of the weight, its first row of `x`, and the end of the rows that it may store."""

    first: Row
    m0: int
    m_end: int


def build(traits: WgmmaTraits) -> Any:
    config, dtype, bits, scale_acc = traits.config, traits.dequant.dtype, traits.dequant.bits, traits.dequant.scale_acc
    block_m, block_n, consumers, tiles = config.block_m, config.block_n, config.consumers, config.consumer_tiles
    buffers, stage_k_tiles, units = config.register_buffers, config.stage_k_tiles, config.stage_k_tiles * tiles
    rows = Rows(traits.grouping, block_m, traits.epilogue, memory.PAST_L1)
    grouped, glu, dequantizer = rows.grouped, rows.glu, Dequantizer(traits.dequant)
    decoder, epilogue = dequantizer.decoder, Epilogue(traits.epilogue, 1 if glu else 2)
    redo, redoes = Float32Redo(traits.dequant.redo), traits.dequant.redo is not None
    promotes, has_zero_points = traits.blockwise and scale_acc, decoder.format.has_zero_points
    row_words, slots, load_bytes = decoder.words, 2 * tiles, min(4 * bits, 16)
    lookahead, fetches = (QUAD_K_TILES, slots) if scale_acc else (stage_k_tiles, 2 * units)

    layout, row_bytes = config.smem(bits, grouped), config.row_bytes(bits)
    smem, stage_bytes = SharedMemory(layout), layout["stage"].nbytes
    pipeline = TmaPipeline(config.stages(bits, grouped), layout["barriers"], 4 * consumers)
    rank, swizzle = 4 if grouped else 2, swizzle_bytes(row_bytes)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, row_bytes, rank, swizzle, evict_first=traits.evict_first)
    x_stage, x_tile = (SwizzledTile(dtype, block_m, k_tiles * TILE_K) for k_tiles in (stage_k_tiles, 1))
    mma = Wgmma(None, x_tile)
    acc_tile, count = mma.accumulator, mma.count
    load_codes, fence_a = memory.load("shared", load_bytes), wgmma.fence_operand(_A_WORDS, dtype)
    fixup = Fixup(pipeline, smem.stage, consumers * WARPGROUP, tiles * count)
    producer_registers = 32 if grouped else 24
    setmaxnreg_dec = sync.setmaxnreg_dec(producer_registers)
    setmaxnreg_inc = sync.setmaxnreg_inc(config.consumer_registers(producer_registers))

    @device
    def slot_n(slot: int) -> int:
        """A thread's rows in the tile: two neighbours in each 64, permuted so that lanes read different banks."""
        g, warp = fragment_row(), warp_index()
        first = (warp >> 2) * tiles * TILE_N + (warp & 3) * 16 + 2 * (g & 4 | (g & 1) << 1 | g >> 1 & 1)
        return i32(first + (slot >> 1) * TILE_N + (slot & 1))

    @device
    def clamp(w: QTensor, out: EpilogueParams, first: Row, n: int, k: int) -> tuple[int, int]:
        """Past an edge, the last vector's scales stand in, and `x` is zero."""
        return rows.weight_row(out, first.expert, first.n + n), min(i32(k), i32(w.columns - 1 & -THREAD_K))

    @device
    def list_tiles(work: StreamKParams, out: EpilogueParams, groups: Groups) -> WorkRange:
        """A grouped block takes every `gridDim.x`-th output tile, and each of its first threads looks one up."""
        tiles_n = divide(rows.n(out) + block_n - 1, block_n)[0]
        mine = divide(rows.count(groups) * tiles_n + cuda.gridDim.x - 1 - cuda.blockIdx.x, cuda.gridDim.x)[0]
        if cuda.threadIdx.x < mine:
            tile_m, tile_n = divide(cuda.blockIdx.x + cuda.threadIdx.x * cuda.gridDim.x, tiles_n)
            (expert, m0, m_end), entry = rows.tile(groups, tile_m, out.m), registers(_entry.count, i32)
            assign(entry, (expert, first_n(rows.n(out), tile_n, block_n), m0, m_end))
            _entry.store(smem.tiles() + ENTRY_BYTES * cuda.threadIdx.x, entry)
        return WorkRange(i32(0), mine, i32(0), work.k_tiles)

    @device
    def locate(work: StreamKParams, out: EpilogueParams, tile: int) -> _Tile:
        if grouped:
            entry = registers(_entry.count, i32)
            _entry.load(entry, smem.tiles() + ENTRY_BYTES * tile)
            return _Tile(Row(entry[0], entry[1]), entry[2], entry[3])
        tile_n, tile_m = divide(tile, work.tiles_m)
        return _Tile(Row(i32(0), first_n(out.n, tile_n, block_n)), i32(tile_m * block_m), out.m)

    @device
    def load_codes_tile(stage: int, codes: int, full_barrier: int, first: Row, k_tile: int) -> None:
        """A grouped weight's map is (expert, row, gate or up, byte), which interleaves a gated one's rows."""
        column = k_tile * (TILE_K * bits // 8)
        if grouped:
            codes_tile.load(smem.codes(stage), codes, full_barrier, 0, column, (first.n >> glu, first.expert))
        else:
            codes_tile.load(smem.codes(stage), codes, full_barrier, first.n, column, ())

    @device
    def producer(x: int, codes: int, w: QTensor, work: StreamKParams, out: EpilogueParams, mine: WorkRange) -> None:
        tile, k_iter = mine.tile_begin, i32(0)
        while tile < mine.tile_end:
            (first, m0, _), k_tile = locate(work, out, tile), mine.k_begin
            for half in unrolled(grouped * (1 + glu)):
                last = min(i32(first.n + block_n), rows.n(out)) - 1 - glu + half
                decoder.prefetch_rows(w, clamp(w, out, first, half, 0)[0], rows.weight_row(out, first.expert, last))
            while k_tile < i32(mine.k_begin + mine.k_tiles):
                stage, full_barrier = pipeline.producer_acquire(k_iter, stage_bytes)
                load_codes_tile(stage, codes, full_barrier, first, k_tile)
                if k_iter == 0:  # the weight and the row tiles are older than the launch that permutes `x`
                    sync.griddepcontrol_wait()
                x_stage.load(smem.x(stage), x, full_barrier, m0, k_tile * TILE_K, ())
                k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)
            tile = i32(tile + 1)
        if not grouped:
            fixup.load_partials(work, mine.tile_begin, k_iter)

    @device
    def fetch_scales(words: Registers, w: QTensor, out: EpilogueParams, first: Row, k_tile: int) -> None:
        """With `scale_acc`, each lane of a quad takes one of four K tiles. Otherwise it takes its own in a stage."""
        for i in unrolled(fetches):
            k = (k_tile + i // slots) * TILE_K + quad_lane() * (TILE_K if scale_acc else THREAD_K)
            row, column = clamp(w, out, first, slot_n(i % slots), k)
            decoder.fetch_scales(part(words, i * row_words), w, row, column)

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
        codes_offset: int,
    ) -> None:
        """Multiply one stage. `words` has its elements' scales, or `quad_affine` its accumulators'."""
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
        scales: Registers,
        k_iter: int,
        mine: WorkRange,
        w: QTensor,
        out: EpilogueParams,
        first: Row,
        next_first: Row,
    ) -> int:
        """Multiply one output tile, and return the next `k_iter`. At its end, the next tile's scales are fetched."""
        words, quad_affine = registers(2 * units * row_words, u32), registers(2 * slots, f32)
        codes_offset, k_tile = codes_tile.address(0, slot_n(0), quad_lane() * 4 * bits), mine.k_begin
        fill(acc, tiles * count, 0)
        while k_tile < i32(mine.k_begin + mine.k_tiles):
            wraps = i32(k_tile + lookahead) >= i32(mine.k_begin + mine.k_tiles)
            ahead = next_first if wraps else first, mine.k_begin if wraps else i32(k_tile + lookahead)
            if scale_acc and (not promotes or k_tile & QUAD_K_TILES - stage_k_tiles == 0):
                for slot in unrolled(slots):
                    quad_affine[2 * slot] = decoder.affine(part(scales, slot * row_words), 0)[0]
                    quad_affine[2 * slot + 1] = decoder.zero_point(part(scales, slot * row_words), 0)
                if promotes:
                    fetch_scales(scales, w, out, ahead[0], ahead[1])
            if not scale_acc:  # within the stage, ptxas would put these loads off until its end
                for i in unrolled(fetches * row_words):
                    words[i] = scales[i]
                fetch_scales(scales, w, out, ahead[0], ahead[1])
            mma_stage(acc, words, quad_affine, pipeline.consumer_wait(k_iter), k_tile, w, codes_offset)
            pipeline.consumer_release(k_iter)
            k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)

        # A scale that is the same all along K is applied once
        if scale_acc and not promotes:
            for i in unrolled(tiles * count):
                acc[i] *= decoder.affine(part(scales, (i // count * 2 + acc_tile.row_slot(i)) * row_words), 0)[0]
            fetch_scales(scales, w, out, next_first, mine.k_begin)
        return k_iter

    @device
    def mend_tile(
        acc: Registers,
        x: Tensor2,
        w: QTensor,
        out: EpilogueParams,
        groups: Groups,
        tile: _Tile,
        k_begin: int,
        k_end: int,
    ) -> None:
        """Redo the sums that are not finite. Each moves through `acc[0]` in turn, since an index must be constant."""
        checksum = f32(0)
        for i in unrolled(tiles * count):
            checksum += acc[i]
        if vote_any(not math.isfinite(checksum)):
            for index in range(tiles * count):
                n_tile, i = divide(index, count)
                m, n = tile.m0 + acc_tile.column(i), tile.first.n + slot_n(2 * n_tile + acc_tile.row_slot(i))
                x_row, w_row = rows.x_row(groups, m, out.m), rows.weight_row(out, tile.first.expert, n)
                value = acc[0] if m < out.m and n < rows.n(out) else f32(0)
                value = redo.mended(value, x, w, x_row, w_row, k_begin, k_end)
                for j in unrolled(tiles * count - 1):
                    acc[j] = acc[j + 1]
                acc[tiles * count - 1] = value

    @device
    def store_tile(acc: Registers, out: EpilogueParams, tile: _Tile) -> None:
        """A thread's two rows of each 64 are neighbours in a row of the result, or else one result's gate and up."""
        values, batch = registers(tiles * count, f32), tile.first.expert if grouped else cuda.blockIdx.y
        for storing in unrolled(2):
            for i in unrolled(tiles * count // 2):
                n_tile, slot, pair = i // acc_tile.thread_columns, i % acc_tile.thread_columns, part(values, 2 * i)
                m, n = tile.m0 + acc_tile.column_offset(slot) + fragment_column(), tile.first.n + slot_n(2 * n_tile)
                if storing:
                    epilogue.store(pair, out, batch, m, n >> glu)
                else:
                    scale = rows.scale(out, batch, m)
                    for j in unrolled(2):
                        pair[j] = acc[n_tile * count + acc_tile.index(j, slot)] * scale
                    if glu:
                        epilogue.apply_glu(pair, part(pair, 1), out, batch, m, n >> 1)
                    else:
                        epilogue.apply(pair, out, batch, m, n)

    @device
    def finish_tile(
        acc: Registers,
        x: Tensor2,
        w: QTensor,
        out: EpilogueParams,
        groups: Groups,
        tile: _Tile,
        k_begin: int,
        k_end: int,
    ) -> None:
        """`acc` has the sums over the K tiles from `k_begin` to `k_end`."""
        out = rows.until(out, tile.m_end)
        if redoes:
            mend_tile(acc, x, w, out, groups, tile, k_begin * TILE_K, min(i32(k_end * TILE_K), w.columns))
        store_tile(acc, out, tile)

    @device
    def consumer(
        w: QTensor, out: EpilogueParams, work: StreamKParams, mine: WorkRange, plain_x: Tensor2, groups: Groups
    ) -> None:
        scales = registers(fetches * row_words, u32)
        acc, tile, k_iter = registers(tiles * count, f32), mine.tile_begin, i32(0)
        first, m0, m_end = locate(work, out, tile)
        fill(scales, fetches * row_words, 0)
        fetch_scales(scales, w, out, first, mine.k_begin)
        while True:
            next_first = locate(work, out, min(i32(tile + 1), i32(mine.tile_end - 1))).first
            k_iter = mainloop(acc, scales, k_iter, mine, w, out, first, next_first)
            if grouped:
                finish_tile(acc, plain_x, w, out, groups, locate(work, out, tile), 0, mine.k_tiles)
            else:
                fixup.store_partials(work, tile, acc)
            tile, first = i32(tile + 1), next_first
            if tile == mine.tile_end:
                break

        # Stream-K's fixup, and the epilogue
        if not grouped and fixup.finish(work, acc, k_iter):
            k_begin, k_end = mine.k_begin - work.sk_k_tiles, mine.k_begin + mine.k_tiles
            finish_tile(acc, plain_x, w, out, groups, _Tile(first, m0, m_end), k_begin, k_end)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def dequant_wgmma(
        x: TensorMap,
        codes: TensorMap,
        w: QTensor,
        out: EpilogueParams,
        work: StreamKParams,
        plain_x: Tensor2,
        groups: Groups,
    ) -> None:
        # Initialise the barriers, find the work, and prefetch the descriptors and the first scales
        elected = cuda.threadIdx.x == consumers * WARPGROUP
        if elected:
            tma.prefetch_tensormap(codes)
            tma.prefetch_tensormap(x)
            pipeline.init()
        mine = list_tiles(work, out, groups) if grouped else work_range(work)
        if not grouped and cuda.threadIdx.x < block_n:
            n, k = clamp(w, out, locate(work, out, mine.tile_begin).first, cuda.threadIdx.x, mine.k_begin * TILE_K)
            decoder.prefetch_scales(w, n, k)
        cuda.syncthreads()
        if grouped and mine.tile_end == 0:
            sync.griddepcontrol_wait()  # the next launch relies on this one outlasting the one before
            return

        # Specialize the warpgroups
        if warpgroup() == consumers:
            setmaxnreg_dec()
            if elected:
                producer(x, codes, w, work, out, mine)
        else:
            setmaxnreg_inc()
            sync.griddepcontrol_wait()
            consumer(w, out, work, mine, plain_x, groups)

    return dequant_wgmma
