"""A GEMV with fused dequantization, for any `x` and any format. It uses no tensor cores, and rounds no weight.

    y[m, n] = epilogue(sum over k of x[m, k] * dequantize(w)[n, k])

A warp computes `block_m` (1, 4 or 8) by 4 results. Its lanes stride along K, 8 elements each, and reduce by shuffles.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import at, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.params import GEMV_WARP_N, GEMV_WARPS, VEC_SIZE, GemvTraits
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import QTensor
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(traits: GemvTraits) -> Any:
    block_m, warp_n, vec_size = traits.config.block_m, GEMV_WARP_N, VEC_SIZE
    decoder, x_vector = Decoder(traits.codes), Elements(traits.dtype, vec_size)
    epilogue, warp_sum = Epilogue(traits.epilogue, 1), Reduction(add, traits.epilogue.accumulator)

    @cuda.jit(launch_bounds=(LANES * GEMV_WARPS, 1))
    def dequant_gemv(x: Tensor3, w: QTensor, out: EpilogueParams, tiles_m: I32) -> None:
        tile_n, tile_m = divide(cuda.blockIdx.x, tiles_m)
        n0, m0 = i32((tile_n * GEMV_WARPS + warp()) * warp_n), i32(tile_m * block_m)
        acc, words = registers(block_m * warp_n, epilogue.value), registers(warp_n * decoder.words, u32)
        w_values, x_values = registers(warp_n * vec_size, f32), registers(vec_size, x_vector.value)
        fill(acc, block_m * warp_n, 0)

        # Main loop: load and dequantize a vector of each row of the weight, and multiply it by each row of x
        k = i32(lane() * vec_size)
        while k < w.columns:
            for n in unrolled(warp_n):
                decoder.fetch(part(words, n * decoder.words), w, min(i32(n0 + n), i32(out.n - 1)), k)
            for n in unrolled(warp_n):
                decoder.decode(part(w_values, n * vec_size), part(words, n * decoder.words), w, k)
            for m in unrolled(block_m):
                x_vector.load(x_values, at(x, 0, min(m0 + m, out.m - 1)) + k * x_vector.size)
                for n in unrolled(warp_n):
                    for i in unrolled(vec_size):
                        acc[m * warp_n + n] += x_values[i] * w_values[n * vec_size + i]
            k = i32(k + LANES * vec_size)

        # Reduce across the warp. Each lane keeps one result, and applies the epilogue to it
        value = registers(1, epilogue.value)
        value[0] = 0
        for i in unrolled(block_m * warp_n):
            reduced = warp_sum.in_warp(acc[i])
            value[0] = reduced if lane() == i else value[0]
        if lane() < block_m * warp_n:
            row, column = divide(lane(), warp_n)
            epilogue.finish(value, out, 0, m0 + row, n0 + column)

    return dequant_gemv
