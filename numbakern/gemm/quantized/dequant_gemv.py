"""A GEMV with fused dequantization, for any `x` and any format. It uses no tensor cores, and rounds no weight.

    y[m, n] = epilogue(sum over k of x[m, k] * dequantize(w)[n, k])

A warp computes `block_m` (1, 4 or 8) by 4 results. Its lanes stride along K, 8 elements each, and reduce by shuffles.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import at, f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor3
from numbakern.gemm.grouped.params import Groups
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.params import GEMV_WARP_N, GEMV_WARPS, VEC_SIZE, GemvTraits
from numbakern.gemm.quantized.rows import Rows
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import QTensor
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(traits: GemvTraits) -> Any:
    block_m, warp_n, vec_size = traits.config.block_m, GEMV_WARP_N, VEC_SIZE
    decoder, x_vector = Decoder(traits.codes), Elements(traits.dtype, vec_size)
    rows, warp_sum = Rows(traits.grouping, block_m, traits.epilogue), Reduction(add, traits.epilogue.accumulator)
    value, lane_sums = traits.epilogue.accumulator.type, 1 + traits.epilogue.glu

    @cuda.jit(launch_bounds=(LANES * GEMV_WARPS, 1))
    def dequant_gemv(x: Tensor3, w: QTensor, whole: EpilogueParams, groups: Groups) -> None:
        tile_m, tile_n = rows.block_tile(groups)
        if rows.is_unused(groups, tile_m):
            return
        expert, m0, m_end = rows.tile(groups, tile_m, whole.m)
        n0, out = i32((tile_n * GEMV_WARPS + warp()) * warp_n), rows.until(whole, m_end)
        acc, words = registers(block_m * warp_n, value), registers(warp_n * decoder.words, u32)
        w_values, x_values = registers(warp_n * vec_size, f32), registers(vec_size, x_vector.value)
        fill(acc, block_m * warp_n, 0)
        x_rows = registers(block_m, i64)
        for m in unrolled(block_m):
            x_rows[m] = rows.x_row(groups, min(m0 + m, out.m - 1), m_end)

        # Main loop: load and dequantize a vector of each row of the weight, and multiply it by each row of x
        k = i32(lane() * vec_size)
        while k < w.columns:
            for n in unrolled(warp_n):
                decoder.fetch(part(words, n * decoder.words), w, rows.weight_row(out, expert, n0 + n), k)
            for n in unrolled(warp_n):
                decoder.decode(part(w_values, n * vec_size), part(words, n * decoder.words), w, k)
            for m in unrolled(block_m):
                x_vector.load(x_values, at(x, 0, x_rows[m]) + k * x_vector.size)
                for n in unrolled(warp_n):
                    for i in unrolled(vec_size):
                        acc[m * warp_n + n] += x_values[i] * w_values[n * vec_size + i]
            k = i32(k + LANES * vec_size)

        # Reduce across the warp. Each lane keeps the one or two sums of one result, and applies the epilogue to them
        sums = registers(lane_sums, value)
        fill(sums, lane_sums, 0)
        for i in unrolled(block_m * warp_n):
            reduced = warp_sum.in_warp(acc[i])
            sums[i % lane_sums] = reduced if lane() == i // lane_sums else sums[i % lane_sums]
        if lane() < block_m * warp_n // lane_sums:
            row, column = divide(lane() * lane_sums, warp_n)
            rows.finish(sums, out, expert, m0 + row, n0 + column)

    return dequant_gemv
