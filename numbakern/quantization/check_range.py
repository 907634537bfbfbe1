"""The range check of `quantize`. With `absmax` the largest finite magnitude of the whole array:

    0 < absmax < least              is too small for the format's scales
    float32(absmax) is infinite     is too large, which only float64 can be

It is a grid-stride search with an early exit. A block reads its chunks until it meets a value that is large enough, so
an ordinary array costs each block one chunk. Only a block whose chunks are tiny, and not all zeros, goes on to search
the whole array. The one-pass kernel's first blocks do this after their own work. Otherwise it is a launch of its own.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT64, DType, computed_as
from numbakern.compiler.language import at, device, f32, i64, registers, unrolled
from numbakern.compiler.parameters import Address, Tensor1
from numbakern.ptx.arithmetic import divide_wide
from numbakern.quantization.plans import CHECK_LOADS, REDUCTION_SMEM, THREADS, RangeCheck, RowCounts
from numbakern.quantization.row_counts import RowMask
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, larger
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.status import report

_smem = SharedMemory(REDUCTION_SMEM)


def range_checker(dtype: DType, threads: int, mask: RowMask) -> Callable[[Tensor1, RangeCheck, int, RowCounts], None]:
    """`check_range(x, check, too_large, counts)`, which all `threads` of the first `check.blocks` blocks call."""
    elements, maximum = Elements(dtype), Reduction(larger, computed_as(dtype), threads)
    real, chunk, may_overflow = elements.value, CHECK_LOADS * threads, dtype == FLOAT64

    @device
    def search(x: Tensor1, check: RangeCheck, counts: RowCounts, first: int, stride: int, enough: float) -> Any:
        """The largest finite magnitude in every `stride`-th chunk from `first` on, or the first that is `enough`."""
        absmax, start, values = real(0), i64(first) * chunk, registers(CHECK_LOADS, real)
        while start < check.size and absmax < enough:
            for i in unrolled(CHECK_LOADS):
                row, column = divide_wide(min(start + i * threads + cuda.threadIdx.x, check.size - 1), check.columns)
                values[i] = (
                    elements.read(at(x, row) + column * elements.size) if mask.valid(counts, row, 1) else real(0)
                )
            for i in unrolled(CHECK_LOADS):
                absmax = larger(absmax, abs(values[i]) if math.isfinite(values[i]) else real(0))
            cuda.syncthreads()  # whatever was last reduced in shared memory has been read
            absmax = maximum.in_block(absmax, _smem.partials(0))
            start += i64(stride) * chunk
        return absmax

    @device
    def check_range(x: Tensor1, check: RangeCheck, too_large: int, counts: RowCounts) -> None:
        absmax = search(x, check, counts, cuda.blockIdx.x, check.blocks, f32(math.inf) if may_overflow else check.least)
        if may_overflow and math.isinf(f32(absmax)):
            report(too_large, 0, 0)
        if real(0) < absmax < check.least and search(x, check, counts, 0, 1, check.least) < check.least:
            report(check.too_small, 0, 0)

    return check_range


def build(traits: tuple[DType, bool]) -> Any:
    check_range = range_checker(traits[0], THREADS, RowMask(traits[1]))

    @cuda.jit(launch_bounds=THREADS)
    def quantize_check_range(x: Tensor1, check: RangeCheck, too_large: Address, counts: RowCounts) -> None:
        check_range(x, check, too_large, counts)

    return quantize_check_range
