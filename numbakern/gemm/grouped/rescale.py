"""Rounds float32 rows to float16, each with a scale of its own, so that a hidden layer can neither overflow nor vanish.

    scales[r] = 2 ** (floor(log2(max |rows[r]|)) - 14),  rounded[r] = rows[r] / scales[r]

A warp takes a row, and reads it twice.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16, FLOAT32
from numbakern.compiler.language import at, f32, i32, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, Tensor1
from numbakern.gemm.grouped.params import WARP_PER_ROW_THREADS
from numbakern.ptx.arithmetic import maximum, power_of_two
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.reductions import Reduction, larger

_TOP_EXPONENT, _BIAS = 14, 127
_WARP_MAX = Reduction(larger, FLOAT32)


def build(width: int) -> Any:
    wide, half = Elements(FLOAT32, width), Elements(FLOAT16, width)

    @cuda.jit(launch_bounds=WARP_PER_ROW_THREADS)
    def moe_rescale(rounded: Tensor1, scales: Tensor1, rows: Tensor1, count: I32, columns: I32) -> None:
        row = cuda.blockIdx.x * (WARP_PER_ROW_THREADS // LANES) + warp_index()
        if row >= count:
            return

        # Find the largest magnitude, which passes over NaN
        values, top = registers(width, f32), registers(1, f32)
        top[0] = 0
        for column in range(lane() * width, columns, LANES * width):
            wide.load(values, at(rows, row) + column * wide.size)
            for i in unrolled(width):
                top[0] = maximum(top[0], abs(values[i]))
        top[0] = _WARP_MAX.in_warp(top[0])
        exponent = max(i32((reinterpret(top, i32)[0] >> 23) - _TOP_EXPONENT), i32(1))

        # Scale and round
        for column in range(lane() * width, columns, LANES * width):
            wide.load(values, at(rows, row) + column * wide.size)
            for i in unrolled(width):
                values[i] *= power_of_two(2 * _BIAS - exponent)
            half.store(at(rounded, row) + column * half.size, values)
        if lane() == 0:
            wide.write(at(scales, row), power_of_two(exponent))

    return moe_rescale
