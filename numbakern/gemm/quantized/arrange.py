"""Lays `x` out for the kernels that decode a weight, with K in the order that their threads unpack it.

In each step of K, lane `4 g + t` has run t, and unpacks it into 16 pairs. There are zeros past every edge.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import device, f32, registers, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.epilogue import Matrices
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS, RUN
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements

Arrangement = tuple[DType, DType, int]
"""The dtypes of `x` and of its copy, and the distance within a pair."""


def build_fragments(arrangement: Arrangement) -> Any:
    """For `mma.sync`: (tile of 8 rows, step, quarter of a run, lane, 4 pairs), so that a warp loads 512 bytes."""

    @device
    def locate(steps: int, i: int) -> tuple[int, int, int]:
        tile, step = divide(cuda.blockIdx.x, steps)
        return 8 * tile + (lane() >> 2), 4 * step + (lane() & 3), 4 * (cuda.threadIdx.x >> 5) + i

    return _build(arrangement, locate)


def build_rows(arrangement: Arrangement) -> Any:
    """For wgmma: (row, step, pair, run), which is a plain matrix."""

    @device
    def locate(steps: int, i: int) -> tuple[int, int, int]:
        row, step = divide(cuda.blockIdx.x * (ARRANGE_THREADS // 16) + (cuda.threadIdx.x >> 4), steps)
        return row, 4 * step + i, cuda.threadIdx.x & 15

    return _build(arrangement, locate)


def _build(arrangement: Arrangement, locate: Any) -> Any:
    """`locate(steps, i)` gives the row, the run and the number in it of each of the 4 pairs that a thread writes."""
    source, target, distance = Elements(arrangement[0]), Elements(arrangement[1], 8), arrangement[2]

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange(arranged: Address, x: Matrices, rows: I32, k: I32, steps: I32) -> None:
        values = registers(8, f32)
        for i in unrolled(8):
            row, run, pair = locate(steps, i >> 1)
            column = run * RUN + pair // distance * 2 * distance + pair % distance + (i & 1) * distance
            value = source.read(x.address + min(row, rows - 1) * x.row_stride + min(column, k - 1) * x.column_stride)
            values[i] = f32(value) if (row < rows) & (column < k) else f32(0)
        target.store(arranged + (cuda.blockIdx.x * ARRANGE_THREADS + cuda.threadIdx.x) * target.nbytes, values)

    return arrange
