"""Any `x` times a quantized weight that is decoded in registers, with no tensor cores. It is exact in float32.

A warp streams a few rows of the weight, once for every few rows of `x`.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.decoding import GEMV_COLUMNS, GEMV_RUN, GEMV_WARPS, GemvVariant
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(variant: GemvVariant) -> Any:
    rows, decoder, inputs = variant.config.rows, Decoder(variant.decoding), Elements(variant.dtype, GEMV_RUN)
    epilogue, across_lanes = Epilogue(variant.finish, 1), Reduction(add, variant.finish.accumulator)

    @cuda.jit(launch_bounds=(LANES * GEMV_WARPS, 1))
    def linear_decoding_gemv(x: Tensor3, source: Source, to: EpilogueParams, row_blocks: I32) -> None:
        across, down = divide(cuda.blockIdx.x, row_blocks)
        first, top = i32((across * GEMV_WARPS + warp()) * GEMV_COLUMNS), i32(down * rows)
        total, words = registers(rows * GEMV_COLUMNS, epilogue.value), registers(GEMV_COLUMNS * decoder.words, u32)
        weights, values = registers(GEMV_COLUMNS * GEMV_RUN, f32), registers(GEMV_RUN, inputs.value)
        fill(total, rows * GEMV_COLUMNS, 0)

        deep = i32(lane() * GEMV_RUN)
        while deep < source.columns:
            for j in unrolled(GEMV_COLUMNS):
                decoder.fetch(part(words, j * decoder.words), source, min(i32(first + j), i32(to.n - 1)), deep)
            for j in unrolled(GEMV_COLUMNS):
                decoder.decode(part(weights, j * GEMV_RUN), part(words, j * decoder.words), source, first + j, deep)
            for row in unrolled(rows):
                inputs.load(values, x.address + min(top + row, to.m - 1) * x.strides[1] + deep * inputs.size)
                for j in unrolled(GEMV_COLUMNS):
                    for i in unrolled(GEMV_RUN):
                        total[row * GEMV_COLUMNS + j] += values[i] * weights[j * GEMV_RUN + i]
            deep = i32(deep + LANES * GEMV_RUN)

        # Each lane keeps one of the sums.
        value = registers(1, epilogue.value)
        value[0] = 0
        for i in unrolled(rows * GEMV_COLUMNS):
            whole = across_lanes.in_warp(total[i])
            value[0] = whole if lane() == i else value[0]
        if lane() < rows * GEMV_COLUMNS:
            row, column = divide(lane(), GEMV_COLUMNS)
            epilogue.apply(value, to, 0, top + row, first + column)
            epilogue.store(value, to, 0, top + row, first + column)

    return linear_decoding_gemv
