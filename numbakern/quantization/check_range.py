"""The range check of `quantize`. With `absmax` the largest finite magnitude of the whole array:

    0 < absmax < least              is too small for the format's scales
    float32(absmax) is infinite     is too large, which only float64 can be

It is a grid-stride search with an early exit. A block reads its chunks until it meets a value that is large enough, so
an ordinary array costs each block one chunk. Only a block whose chunks are tiny, and not all zeros, goes on to search
the whole array.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT64, DType, computed_as
from numbakern.compiler.language import at, device, f32, i64, registers, shared_memory, unrolled
from numbakern.compiler.parameters import F32, I64, Address, Tensor1
from numbakern.ptx.arithmetic import divide_wide
from numbakern.quantization.plans import CHECK_CHUNK, THREADS
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, larger
from numbakern.tiles.status import report


def build(dtype: DType) -> Any:
    elements, maximum = Elements(dtype), Reduction(larger, computed_as(dtype), THREADS)
    real, loads = elements.value, CHECK_CHUNK // THREADS
    may_overflow = dtype == FLOAT64

    @device
    def search(x: Tensor1, size: int, columns: int, first: int, stride: int, enough: float) -> Any:
        """The largest finite magnitude in every `stride`-th chunk from `first` on, or the first that is `enough`."""
        absmax, start, values = real(0), i64(first) * CHECK_CHUNK, registers(loads, real)
        while start < size and absmax < enough:
            for i in unrolled(loads):
                row, column = divide_wide(min(start + i * THREADS + cuda.threadIdx.x, size - 1), columns)
                values[i] = elements.read(at(x, row) + column * elements.size)
            for i in unrolled(loads):
                absmax = larger(absmax, abs(values[i]) if math.isfinite(values[i]) else real(0))
            absmax = maximum.in_block(absmax, shared_memory())
            cuda.syncthreads()
            start += i64(stride) * CHECK_CHUNK
        return absmax

    @cuda.jit(launch_bounds=THREADS)
    def check_range(x: Tensor1, size: I64, columns: I64, least: F32, too_small: Address, too_large: Address) -> None:
        absmax = search(x, size, columns, cuda.blockIdx.x, cuda.gridDim.x, f32(math.inf) if may_overflow else least)
        if may_overflow and math.isinf(f32(absmax)):
            report(too_large, 0, 0)
        if real(0) < absmax < least and search(x, size, columns, 0, 1, least) < least:
            report(too_small, 0, 0)

    return check_range
