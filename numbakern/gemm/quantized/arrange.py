"""Lays `x` out for decoding_mma.py, so that each of a warp's loads there is 512 contiguous bytes of fragments.

The order is (tile of 8 rows, step, quarter of a run, lane, 8 elements), and there are zeros past every edge.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import f32, registers, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.epilogue import Matrices
from numbakern.gemm.quantized.plans import ARRANGE_THREADS, RUN
from numbakern.gemm.quantized.problem import STEP
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements


def build(arrangement: tuple[DType, DType, int]) -> Any:
    source, target, distance = Elements(arrangement[0]), Elements(arrangement[1], 8), arrangement[2]

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange_fragments(fragments: Address, x: Matrices, rows: I32, k: I32, steps: I32) -> None:
        tile, step = divide(cuda.blockIdx.x, steps)
        row, run = 8 * tile + (lane() >> 2), step * STEP + (lane() & 3) * RUN
        values = registers(8, f32)
        for i in unrolled(8):
            pair = 4 * (cuda.threadIdx.x >> 5) + (i >> 1)
            column = run + pair // distance * 2 * distance + pair % distance + (i & 1) * distance
            value = source.read(x.address + min(row, rows - 1) * x.row_stride + min(column, k - 1) * x.column_stride)
            values[i] = f32(value) if (row < rows) & (column < k) else f32(0)
        target.store(fragments + (cuda.blockIdx.x * ARRANGE_THREADS + cuda.threadIdx.x) * target.nbytes, values)

    return arrange_fragments
