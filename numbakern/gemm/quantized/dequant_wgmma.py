"""Hopper's mixed-input GEMM: a warp-specialized kernel with swap-AB, whose A operand is dequantized in registers.

    acc[n, m] += scale[n, k_tile] * (levels[n, :] @ x[m, :])      for each K tile, with `scale_acc`
    acc[n, m] += half(dequantize(w)[n, :]) @ x[m, :]              otherwise

An output tile is 128 to 256 of N by `block_m` (8 to 256), and a stage is 1, 2 or 4 K tiles. The kernel is persistent,
and its pipeline runs on from one output tile to the next. The last wave is that of stream_k.py, and the splits of
split-K lie along y. In a grouped launch each block lists its output tiles in shared memory instead.

    producer warpgroup     one thread loads the codes and `x` by TMA. permute.py has put `x` in the codes' order
    consumer warpgroups    each takes one or two tiles of 64 rows. A thread reads 32 neighbouring codes of each of its
                           rows, dequantizes them, and hands them to wgmma. Scales, and the high bits of 5-bit and 6-bit
                           codes, come straight from global memory

Where 4-bit codes have one scale in a K tile, `x` may stay as it is: a thread then reads the whole K tile of each row,
and picks out the codes that wgmma assigns to it.

A consumer's *unit* of work is one K tile of 64 rows. It dequantizes one unit while its last one is multiplied or, with
one register buffer, while the other consumer's is. Then it issues the first half of a unit before it starts the second.
Codes with high bits take longest to dequantize, so there a stage's last wgmmas stay in flight as the next one starts.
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
from numbakern.gemm.quantized.scale_loader import ScaleLoader
from numbakern.gemm.quantized.stream_k import Fixup, WorkRange, first_n, work_range
from numbakern.ptx import memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, shfl, warpgroup
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import fragment_column, fragment_row, quad_lane, quad_leader
from numbakern.tiles.elements import Elements, assign, fill
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.order import grouped_order
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one

_A_WORDS = 2 * PAIRS
"""A thread's A fragments for one unit, in which it has two rows."""
_GROUP_ROWS = 1024
"""The blocks of a wave share about so many rows of `x`, which then stay in L2."""
_STORE_BATCH = 16
"""The epilogue loads the terms of up to so many pairs of results before it stores them."""
_shfl_scale_and_zero, _entry = shfl("idx", 2), Elements(dtypes.INT32, ENTRY_BYTES // 4, "shared")


class _Tile(NamedTuple):
    """An output tile: its first row of the weight, the rows of `x` that it may use, and this block's K tiles of it."""

    first: Row
    m0: int
    m_end: int
    k_begin: int
    k_end: int


def build(traits: WgmmaTraits) -> Any:
    config, dtype, scale_acc = traits.config, traits.dequant.dtype, traits.dequant.scale_acc
    bits, permutes = traits.dequant.codes.format.low_bits, config.permutes
    block_m, block_n, consumers, tiles = config.block_m, config.block_n, config.consumers, config.consumer_tiles
    buffers, stage_k_tiles, units = config.register_buffers, config.stage_k_tiles, config.stage_k_tiles * tiles
    rows = Rows(traits.grouping, block_m, traits.epilogue, memory.PAST_L1)
    grouped, glu, dequantizer = rows.grouped, rows.glu, Dequantizer(traits.dequant)
    decoder, epilogue = dequantizer.decoder, Epilogue(traits.epilogue, 1 if glu else 2)
    promotes, has_zero_points = traits.blockwise and scale_acc, decoder.format.has_zero_points
    row_words, slots, load_bytes = decoder.words, 2 * tiles, min(4 * bits, 16)

    layout, row_bytes = config.smem(bits, grouped), config.row_bytes(bits)
    smem, stage_bytes = SharedMemory(layout), layout["stage"].nbytes
    pipeline = TmaPipeline(config.stages(bits, grouped), layout["barriers"], 4 * consumers)
    rank, swizzle = 4 if grouped or glu else 2, swizzle_bytes(row_bytes)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, row_bytes, rank, swizzle, evict_first=traits.evict_first)
    x_stage, x_tile = (SwizzledTile(dtype, block_m, k_tiles * TILE_K) for k_tiles in (stage_k_tiles, 1))
    parts = 2 if buffers == 1 and permutes and traits.dequant.in_pairs else 1
    overlaps = decoder.format.high_bits > 0 and buffers * parts == 2 and units * parts % 2 == 0
    mma, part_words = Wgmma(None, SwizzledTile(dtype, block_m, TILE_K // parts)), _A_WORDS // parts
    fence_part, fence_codes = (wgmma.fence_operand(words, dtype) for words in (part_words, traits.dequant.bits))
    acc_tile, count = mma.accumulator, mma.count
    load_codes, fence_a = memory.load("shared", load_bytes), wgmma.fence_operand(_A_WORDS, dtype)
    fixup = Fixup(pipeline, smem.stage, consumers * WARPGROUP, tiles * count, config.fixup_stages(bits))
    store_batch, level_gain = (
        math.gcd(tiles * count // 2, _STORE_BATCH),
        f32(1) if permutes else dequantizer.in_order_gain,
    )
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
    def weight_row(place: tuple[EpilogueParams, Row], slot: int) -> int:
        out, first = place
        return rows.weight_row(out, first.expert, first.n + slot_n(slot))

    loader = ScaleLoader(traits.dequant, traits.tile_scales, slots, stage_k_tiles, weight_row, high_codes=True)
    packed, lookahead = loader.packed, loader.lookahead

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
    def first_index(work: StreamKParams, mine: WorkRange) -> int:
        """A block counts its tiles of the full waves just before `mine`, which has those of the last."""
        return mine.tile_begin if grouped else i32(mine.tile_begin - work.full_waves)

    @device
    def locate(work: StreamKParams, out: EpilogueParams, mine: WorkRange, index: int) -> _Tile:
        if grouped:
            entry = registers(_entry.count, i32)
            _entry.load(entry, smem.tiles() + ENTRY_BYTES * index)
            return _Tile(Row(entry[0], entry[1]), entry[2], entry[3], i32(0), work.k_tiles)
        waves_left = i32(mine.tile_begin - index)
        number = i32(work.tiles + (waves_left - 1) * cuda.gridDim.x + cuda.blockIdx.x) if waves_left > 0 else index
        k_begin, k_end = (i32(0), work.k_tiles) if waves_left > 0 else (mine.k_begin, i32(mine.k_begin + mine.k_tiles))
        tile_m, tile_n = grouped_order(number, work.tiles_m, work.tiles_n, i32(_GROUP_ROWS // block_m))
        return _Tile(Row(i32(0), first_n(rows.n(out), tile_n, block_n)), i32(tile_m * block_m), out.m, k_begin, k_end)

    @device
    def load_codes_tile(stage: int, codes: int, full_barrier: int, first: Row, k_tile: int) -> None:
        """A grouped or gated weight's map is (expert, row, gate or up, byte), which interleaves a gated one's rows."""
        column = k_tile * (TILE_K * bits // 8)
        if rank == 4:
            codes_tile.load(smem.codes(stage), codes, full_barrier, 0, column, (first.n >> glu, first.expert))
        else:
            codes_tile.load(smem.codes(stage), codes, full_barrier, first.n, column, ())

    @device
    def producer(x: int, codes: int, w: QTensor, work: StreamKParams, out: EpilogueParams, mine: WorkRange) -> None:
        index, k_iter = first_index(work, mine), i32(0)
        if not permutes:
            sync.griddepcontrol_wait()
        while index < mine.tile_end:
            first, m0, _, k_tile, k_end = locate(work, out, mine, index)
            for half in unrolled(grouped * (1 + glu)):
                last = min(i32(first.n + block_n), rows.n(out)) - 1 - glu + half
                first_row = rows.weight_row(out, first.expert, first.n + half)
                decoder.prefetch_rows(w, first_row, rows.weight_row(out, first.expert, last))
            while k_tile < k_end:
                stage, full_barrier = pipeline.producer_acquire(k_iter, stage_bytes)
                load_codes_tile(stage, codes, full_barrier, first, k_tile)
                if permutes and k_iter == 0:  # the weight and the row tiles are older than the launch that permutes `x`
                    sync.griddepcontrol_wait()
                x_stage.load(smem.x(stage), x, full_barrier, m0, k_tile * TILE_K, ())
                k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)
            index = i32(index + 1)
        if not grouped:
            fixup.load_partials(work, mine.tile_begin, k_iter)

    @device
    def read_row(codes: Registers, first_vector: int, unit: int, slot: int) -> None:
        """`first_vector` is the address of this thread's first codes in the first unit's first row."""
        for i in unrolled((4 if permutes else 16) * bits // load_bytes):
            address = codes_tile.offset_address(first_vector, slot, unit // tiles * 16 * bits + i * load_bytes)
            load_codes(part(codes, 4 * i), address + unit % tiles * TILE_N * codes_tile.swizzle)

    @device
    def read_codes(words: Registers, first_vector: int, unit: int) -> None:
        """Whole K tiles of codes would take too many registers to be read ahead."""
        for slot in unrolled(2 * permutes):
            read_row(part(words, (2 * unit + slot) * row_words), first_vector, unit, slot)

    @device
    def dequantize(
        a: Registers, words: Registers, affine: Registers, w: QTensor, k: int, first_vector: int, unit: int, index: int
    ) -> None:
        """One of a unit's `parts`. `affine` has the scale and the zero point of each of the two rows."""
        halves = registers(PAIRS, u32)
        for slot in unrolled(2):
            row = part(words, (2 * unit + slot) * row_words)
            zero_point = affine[2 * slot + 1] if scale_acc else decoder.zero_point(row, 0)
            if index:  # or else the compiler would do this part's work with the first's
                fence_codes(row)
            if permutes:
                dequantizer.dequantize(halves, row, zero_point, w, k)
            else:
                codes = registers(PAIRS, u32)
                read_row(codes, first_vector, unit, slot)
                dequantizer.dequantize_in_order(halves, codes, row, zero_point)
            for i in unrolled(PAIRS // parts):
                a[2 * i + slot] = halves[index * PAIRS // parts + i]
        fence_part(a)

    @device
    def promote(acc: Registers, partial: Registers, a: Registers, affine: Registers, unit: int) -> None:
        """After the wait for a unit's wgmma, free its fragments, and add its scaled partial to the accumulator."""
        buffer = unit % buffers
        fence_a(part(a, buffer * _A_WORDS))
        if promotes:
            mma.fence_operand(part(partial, buffer * count))
            for i in unrolled(count):
                term, scale = partial[buffer * count + i], part(affine, 4 * buffer + 2 * acc_tile.row_slot(i))
                acc[unit % tiles * count + i] += term * scale[0]

    @device
    def mma_stage(
        acc: Registers,
        words: Registers,
        quad_affine: Registers,
        k_iter: int,
        k_tile: int,
        k_begin: int,
        w: QTensor,
        codes_offset: int,
    ) -> None:
        """Multiply one stage. `words` has its elements' scales, or `quad_affine` its accumulators'."""
        stage = pipeline.consumer_wait(k_iter)
        a, partial = registers(buffers * _A_WORDS, u32), registers(buffers * count, f32)
        affine, first_vector = registers(4 * buffers, f32), i32(smem.codes(stage) + codes_offset)
        read_codes(words, first_vector, 0)
        for unit in unrolled(units):
            k_inner, n_tile, buffer = unit // tiles, unit % tiles, unit % buffers
            unit_affine = part(affine, 4 * buffer)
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
            target = part(partial, buffer * count) if promotes else part(acc, n_tile * count)
            for index in unrolled(parts):
                fragments = part(a, buffer * _A_WORDS + index * part_words)
                dequantize(fragments, words, unit_affine, w, k, first_vector, unit, index)
                if unit < units - 1 and index == parts - 1:
                    read_codes(words, first_vector, unit + 1)
                b = smem.x(stage) + k_inner * x_tile.nbytes + index * (x_tile.nbytes // parts)
                mma.mma_async(target, fragments, 0, b, not promotes or index > 0)
                if overlaps:  # the wgmmas before these are done, and with the first of a stage so is the stage before
                    wait_all_but_one()
                    if unit == 0 and index == 0 and k_tile > k_begin:
                        pipeline.consumer_release(k_iter - 1)

            # Wait for the unit before, and at the end for this one
            if not overlaps and buffers > 1 and unit > 0:
                wait_all_but_one()
                promote(acc, partial, a, affine, unit - 1)
            if not overlaps and (buffers == 1 or unit == units - 1):
                wait_all()
                promote(acc, partial, a, affine, unit)
        if not overlaps:
            release(acc, k_iter)

    @device
    def release(acc: Registers, k_iter: int) -> None:
        """Free a stage, after the wait for its last wgmma."""
        for n_tile in unrolled(0 if promotes else tiles):
            mma.fence_operand(part(acc, n_tile * count))
        pipeline.consumer_release(k_iter)

    @device
    def mainloop(
        acc: Registers, scales: Registers, k_iter: int, w: QTensor, out: EpilogueParams, tile: _Tile, next_tile: _Tile
    ) -> int:
        """Multiply one output tile, and return the next `k_iter`. At its end, the next tile's scales are fetched."""
        words, quad_affine = registers(2 * units * row_words, u32), registers(2 * slots, f32)
        fetched = registers(loader.words, u32) if packed else words
        codes_offset, k_tile = codes_tile.address(0, slot_n(0), quad_lane() * 4 * bits * permutes), tile.k_begin
        fill(acc, tiles * count, 0)
        while True:  # a loop that might not run would copy `acc`, for which ptxas waits for each group of wgmmas
            wraps = i32(k_tile + lookahead) >= tile.k_end
            ahead = next_tile.first if wraps else tile.first, next_tile.k_begin if wraps else i32(k_tile + lookahead)
            if scale_acc and (not promotes or k_tile & QUAD_K_TILES - stage_k_tiles == 0):
                for slot in unrolled(slots):
                    quad_affine[2 * slot] = decoder.affine(part(scales, slot * row_words), 0)[0] * level_gain
                    quad_affine[2 * slot + 1] = decoder.zero_point(part(scales, slot * row_words), 0)
                if promotes:
                    loader.load(scales, w, (out, ahead[0]), ahead[1])
            k_in_fetch = i32(k_tile - tile.k_begin & lookahead - stage_k_tiles)
            if not scale_acc and k_in_fetch == 0:  # within the stage, ptxas would put these loads off until its end
                for i in unrolled(loader.words):
                    fetched[i] = scales[i]
                loader.load(scales, w, (out, ahead[0]), ahead[1])
            for i in unrolled(2 * units * packed):
                holder = quad_leader() | k_in_fetch | i // slots
                loader.unpack(part(words, i * row_words), fetched, i % slots, holder)
            mma_stage(acc, words, quad_affine, k_iter, k_tile, tile.k_begin, w, codes_offset)
            k_iter, k_tile = i32(k_iter + 1), i32(k_tile + stage_k_tiles)
            if k_tile >= tile.k_end:
                break
        if overlaps:
            wait_all()
            release(acc, k_iter - 1)

        # A scale that is the same all along K is applied once
        if scale_acc and not promotes:
            for i in unrolled(tiles * count):
                row = part(scales, (i // count * 2 + acc_tile.row_slot(i)) * row_words)
                acc[i] *= decoder.affine(row, 0)[0] * level_gain
            loader.load(scales, w, (out, next_tile.first), next_tile.k_begin)
        return k_iter

    @device
    def locate_sum(place: tuple[EpilogueParams, Groups, _Tile], index: int) -> tuple[int, int, bool]:
        (out, groups, tile), (n_tile, i) = place, divide(index, count)
        m, n = tile.m0 + acc_tile.column(i), tile.first.n + slot_n(2 * n_tile + acc_tile.row_slot(i))
        exists = (m < out.m) & (n < rows.n(out))
        return rows.x_row(groups, m, out.m), rows.weight_row(out, tile.first.expert, n), exists

    redo = Float32Redo(traits.dequant.redo, dtype, count=tiles * count, locate=locate_sum)

    @device
    def store_tile(acc: Registers, out: EpilogueParams, tile: _Tile) -> None:
        """A thread's two rows of each 64 are neighbours in a row of the result, or else one result's gate and up.

        The last tile along N leaves out what it shares with the one before, which may have summed in another order.
        """
        values, batch = registers(2 * store_batch, f32), tile.first.expert if grouped else cuda.blockIdx.y
        own_n = i32(divide(tile.first.n + block_n - 1, block_n)[0] * block_n)
        for step in unrolled(tiles * count // store_batch):
            for i in unrolled(store_batch):
                index, pair = (step >> 1) * store_batch + i, part(values, 2 * i)
                n_tile, slot = index // acc_tile.thread_columns, index % acc_tile.thread_columns
                m, n = tile.m0 + acc_tile.column_offset(slot) + fragment_column(), tile.first.n + slot_n(2 * n_tile)
                if step & 1:
                    epilogue.store(pair, out, batch, m, i32(n >> glu) if n >= own_n else out.n)
                else:
                    scale = rows.scale(out, batch, m)
                    for j in unrolled(2):
                        pair[j] = acc[n_tile * count + acc_tile.index(j, slot)] * scale
                    if glu:
                        epilogue.apply_glu(pair, part(pair, 1), out, batch, m, n >> 1)
                    else:
                        epilogue.apply(pair, out, batch, m, n)

    @device
    def consumer(
        w: QTensor, out: EpilogueParams, work: StreamKParams, mine: WorkRange, plain_x: Tensor2, groups: Groups
    ) -> None:
        scales = registers(loader.words, u32)
        acc, index, k_iter = registers(tiles * count, f32), first_index(work, mine), i32(0)
        tile = locate(work, out, mine, index)
        fill(scales, loader.words, 0)
        loader.load(scales, w, (out, tile.first), tile.k_begin)
        while index < mine.tile_end:
            next_tile = locate(work, out, mine, min(i32(index + 1), i32(mine.tile_end - 1)))
            k_iter = mainloop(acc, scales, k_iter, w, out, tile, next_tile)

            # Stream-K's fixup
            (_, _, m_end, k_begin, k_end), complete = tile, True
            if not grouped and index >= mine.tile_begin:
                fixup.store_partials(work, index, acc)
                complete = index + 1 == mine.tile_end and fixup.finish(work, acc, k_iter)
                k_begin = i32(k_begin - work.sk_k_tiles)

            # Epilogue
            if complete:
                tile_out = rows.until(out, m_end)
                if redo.needed:
                    k_stop = min(k_end * TILE_K, w.columns)
                    redo.recompute_all(acc, plain_x, w, (tile_out, groups, tile), k_begin * TILE_K, k_stop)
                store_tile(acc, tile_out, tile)
            index, tile = i32(index + 1), next_tile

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
            tile = locate(work, out, mine, first_index(work, mine))
            n = rows.weight_row(out, 0, tile.first.n + cuda.threadIdx.x)
            decoder.prefetch_scales(w, n, min(i32(tile.k_begin * TILE_K), i32(w.columns - 1)))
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
