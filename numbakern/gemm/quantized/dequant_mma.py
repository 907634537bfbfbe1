"""A mixed-input GEMM on `mma.sync`, with swap-AB, for any format and any tensor cores.

    acc[n, m] += scale[n, k_tile] * (levels[n, :] @ x[m, :])      for each K tile, with `scale_acc`
    acc[n, m] += half(dequantize(w)[n, :]) @ x[m, :]              otherwise

A warp computes 32 of N by `block_m` (8 to 64), over a slice of K (sliced-K). A block is `warps_n` by `warps_k` such
warps. A thread loads 32 neighbouring codes of each of its 4 rows straight into registers. permute.py has stored `x` as
B fragments in the matching order, and the warps of a slice bring those to shared memory through a `cp.async` pipeline.
At the end the slices add up their partials there.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, architecture, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.gemm.grouped.params import Groups
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.dequant import PAIRS, Dequantizer, Float32Redo
from numbakern.gemm.quantized.params import (
    MMA_PARTIALS_PITCH,
    MMA_STAGES,
    MMA_WARP_N,
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    MmaTraits,
)
from numbakern.gemm.quantized.rows import Row, Rows
from numbakern.ptx import memory, sync
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, shfl, warp
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import Accumulator, fragment_column, quad_lane, quad_leader
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_X_TILE_BYTES, _QUARTER_BYTES = 8 * TILE_K * 2, 16 * LANES
_partial, _load_b = Elements(dtypes.FLOAT32, 1, "shared"), memory.load("shared", 16)


def build(traits: MmaTraits) -> Any:
    block_m, scale_acc = traits.config.block_m, traits.dequant.scale_acc
    dequantizer, rows = Dequantizer(traits.dequant), Rows(traits.grouping, block_m, traits.epilogue)
    decoder, smem, pipeline = dequantizer.decoder, SharedMemory(traits.config.smem), CpAsyncPipeline(MMA_STAGES)
    redo = Float32Redo(traits.dequant.redo, traits.dequant.dtype)
    # The accumulator is one such tile for every 8 rows of x.
    tile, m_tiles = Accumulator(MMA_WARP_N, 8, traits.dequant.dtype), block_m // 8
    count, slots, row_words, code_words = m_tiles * tile.count, tile.thread_rows, decoder.words, traits.dequant.bits
    shfl_scales = shfl("idx", row_words - code_words)

    @device
    def coords(w: QTensor, out: EpilogueParams, first: Row, slot: int, k_tile: int, vector: int) -> tuple[int, int]:
        """The row and column of a vector in one of a thread's rows. Past an edge it is the last one, and `x` is 0."""
        n = rows.weight_row(out, first.expert, first.n + tile.slot_row(slot))
        return n, min(i32(k_tile * TILE_K + vector * THREAD_K), i32(w.columns - 1 & -THREAD_K))

    @device
    def fetch(words: Registers, w: QTensor, out: EpilogueParams, first: Row, k_tile: int) -> None:
        for slot in unrolled(slots):
            n, k = coords(w, out, first, slot, k_tile, quad_lane())
            decoder.fetch_codes(part(words, slot * row_words), w, n, k)
            if not scale_acc:
                decoder.fetch_scales(part(words, slot * row_words), w, n, k)

    @device
    def fetch_quad_scales(words: Registers, w: QTensor, out: EpilogueParams, first: Row, k_tile: int) -> None:
        """Each lane of a quad takes the scales of one of four K tiles."""
        for slot in unrolled(slots):
            n, k = coords(w, out, first, slot, k_tile + quad_lane(), 0)
            decoder.fetch_scales(part(words, slot * row_words), w, n, k)

    @device
    def prefetch(w: QTensor, row: int, k_tile: int, k_end: int) -> None:
        if k_tile < k_end:
            decoder.prefetch_codes(w, row, i32(k_tile * TILE_K))

    @device
    def x_stage(warp_k: int, k_tile: int) -> int:
        return i32(smem.x(warp_k * MMA_STAGES + pipeline.stage(k_tile)) + 16 * lane())

    @device
    def load_x(fragments: int, x_stride: int, warps: tuple[int, int, int], k_tile: int, k_end: int) -> None:
        """`warps` is the slice, this warp's place in it, and its count of warps. They take 512 bytes in turn."""
        stage, piece = x_stage(warps[0], k_tile), warps[1] if k_tile < k_end else i32(4 * m_tiles)
        while piece < 4 * m_tiles:
            source = fragments + i32((piece >> 2) * x_stride + k_tile * _X_TILE_BYTES + (piece & 3) * _QUARTER_BYTES)
            memory.cp_async(stage + piece * _QUARTER_BYTES, source, True)
            piece = i32(piece + warps[2])
        pipeline.producer_commit()

    @device
    def mma_k_tile(acc: Registers, words: Registers, x: int, w: QTensor, k: int) -> None:
        partial, a, b = registers(count, f32) if scale_acc else acc, registers(16, u32), registers(4, u32)
        if scale_acc:
            fill(partial, count, 0)

        # Dequantize
        halves = registers(slots * PAIRS, u32)
        for slot in unrolled(slots):
            row = part(words, slot * row_words)
            dequantizer.dequantize(part(halves, slot * PAIRS), row, decoder.zero_point(row, 0), w, k)

        # Multiply. One 16-byte load has the B fragments of two MMA steps
        for quarter in unrolled(4):
            for i in unrolled(16):  # 2 MMA steps by 2 tiles of 16 rows, of 4 words each
                a[i] = halves[((i >> 1 & 2) + (i & 1)) * PAIRS + 4 * quarter + 2 * (i >> 3) + (i >> 1 & 1)]
            for m in unrolled(m_tiles):
                _load_b(b, x + m * _X_TILE_BYTES + quarter * _QUARTER_BYTES)
                for k_step in unrolled(2):
                    tile.mma_fragments(part(partial, m * tile.count), part(a, 8 * k_step), part(b, 2 * k_step))

        # Scale
        if scale_acc:
            for i in unrolled(count):
                acc[i] += partial[i] * decoder.affine(part(words, tile.row_slot(i % tile.count) * row_words), 0)[0]

    @cuda.jit(launch_bounds=(LANES * traits.config.max_warps, 1))
    def dequant_mma(
        x: Address,
        w: QTensor,
        whole: EpilogueParams,
        k_tiles: I32,
        k_tiles_per_warp: I32,
        warps_n: I32,
        warps_k: I32,
        plain_x: Tensor2,
        groups: Groups,
    ) -> None:
        (tile_m, tile_n), (warp_k, warp_n) = rows.block_tile(groups), divide(warp(), warps_n)
        if rows.is_unused(groups, tile_m):
            return
        expert, m0, m_end = rows.tile(groups, tile_m, whole.m)
        n0, k_tile = i32((tile_n * warps_n + warp_n) * MMA_WARP_N), i32(warp_k * k_tiles_per_warp)
        first, out = Row(expert, n0), rows.until(whole, m_end)
        k_end, x_stride = min(k_tiles, i32(k_tile + k_tiles_per_warp)), k_tiles * _X_TILE_BYTES
        fragments = x + tile_m * m_tiles * x_stride + 16 * lane()
        acc, lane_row = registers(count, f32), rows.weight_row(out, expert, n0 + lane())
        words, next_words = registers(slots * row_words, u32), registers(slots * row_words, u32)
        scales, next_scales = registers(slots * row_words, u32), registers(slots * row_words, u32)
        fill(acc, count, 0)
        fill(next_words, slots * row_words, 0)
        fill(next_scales, slots * row_words, 0)

        # Prologue. The weight is older than the launch that permutes `x`
        fetch(next_words, w, out, first, k_tile)
        if scale_acc:
            fetch_quad_scales(next_scales, w, out, first, k_tile)
        prefetch(w, lane_row, i32(k_tile + 1), k_end)
        if architecture() >= 90:
            sync.griddepcontrol_wait()
        for i in range(MMA_STAGES - 1):
            load_x(fragments, x_stride, (warp_k, warp_n, warps_n), i32(k_tile + i), k_end)

        # Main loop. Every slice passes as many barriers
        for _ in range(k_tiles_per_warp):
            # Take the codes and scales that were fetched ahead, and fetch the next. L2 is asked for the one after
            for i in unrolled(slots * row_words):
                words[i] = next_words[i]
            if scale_acc:
                if k_tile & QUAD_K_TILES - 1 == 0:
                    for i in unrolled(slots * row_words):
                        scales[i] = next_scales[i]
                    fetch_quad_scales(next_scales, w, out, first, k_tile + QUAD_K_TILES)
                for slot in unrolled(slots):
                    word = slot * row_words + code_words
                    shfl_scales(part(words, word), part(scales, word), quad_leader() | k_tile & QUAD_K_TILES - 1)
            fetch(next_words, w, out, first, min(i32(k_tile + 1), i32(k_end - 1)))
            prefetch(w, lane_row, i32(k_tile + 2), k_end)

            # Multiply
            pipeline.consumer_wait()
            load_x(fragments, x_stride, (warp_k, warp_n, warps_n), i32(k_tile + MMA_STAGES - 1), k_end)
            if k_tile < k_end:
                mma_k_tile(acc, words, x_stage(warp_k, k_tile), w, k_tile * TILE_K + quad_lane() * THREAD_K)
            k_tile = i32(k_tile + 1)

        # Reduce the slices of K in shared memory, transposed so that a warp stores along a row of the result
        pipeline.producer_tail()
        for i in unrolled(count):
            m = 8 * (i // tile.count) + fragment_column() + tile.column_slot(i % tile.count)
            n = tile.slot_row(tile.row_slot(i % tile.count))
            _partial.write(smem.partials() + 4 * ((warp() * block_m + m) * MMA_PARTIALS_PITCH + n), acc[i])
        cuda.syncthreads()

        # Epilogue
        value, row = registers(2, f32), warp_k
        while row < block_m and m0 + row < out.m:
            value[0] = 0
            for k_slice in range(warps_k):
                index = ((k_slice * warps_n + warp_n) * block_m + row) * MMA_PARTIALS_PITCH + lane()
                value[0] += _partial.read(smem.partials() + 4 * index)
            if redo.needed:
                value[0] = redo.recompute(
                    value[0], plain_x, w, rows.x_row(groups, m0 + row, m_end), lane_row, 0, w.columns
                )
            value[0] *= rows.scale(out, expert, m0 + row)
            rows.finish_lanes(value, out, expert, m0 + row, n0 + lane(), True)
            row += warps_k

    return dequant_mma
