"""Splitting float32 into two tf32 parts, for `precision="tf32x3"`.

With `x = high + low`, a product is `low·high + high·low + high·high` to within 2⁻²¹. Each operand's parts are laid
side by side along K, so that one ordinary tf32 product of three times the depth gives that sum.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import device, f32, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import I64, Tensor3
from numbakern.gemm.dense.lowering import SPLIT_THREADS
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.convert import round_to_tf32
from numbakern.tiles.elements import Elements

_TF32_BITS, _LARGEST_TF32 = 0xFFFFE000, f32((2 - 2**-10) * 2**127)
_run = Elements(dtypes.FLOAT32, 4)


@device
def _truncated(bits: int) -> float:
    return reinterpret(u32(bits & _TF32_BITS), f32)


def build(low_first: bool) -> Any:
    @cuda.jit(launch_bounds=SPLIT_THREADS)
    def split_tf32(parts: Tensor3, source: Tensor3, batches: I64, rows: I64, runs: I64) -> None:
        rest, run = divide_wide(cuda.blockIdx.x * SPLIT_THREADS + cuda.threadIdx.x, runs)
        batch, row = divide_wide(rest, rows)
        if batch >= batches:
            return
        whole, high, low = registers(4, f32), registers(4, f32), registers(4, f32)
        _run.load(whole, source.address + batch * source.strides[0] + row * source.strides[1] + run * _run.nbytes)
        for i in unrolled(4):
            # An infinity stays out of the cross terms, where it would meet a zero or the opposite sign.
            finite = math.isfinite(whole[i])
            high[i] = _truncated(round_to_tf32(whole[i])) if finite else f32(0)
            remainder = whole[i] - high[i] if finite else f32(0)
            # Beside the largest `high`, a `low` that is rounded up could make their sum overflow.
            at_the_top = abs(high[i]) == _LARGEST_TF32
            low[i] = _truncated(reinterpret(remainder, u32) if at_the_top else round_to_tf32(remainder))
            whole[i] = high[i] if finite else whole[i] + f32(0)
        address = parts.address + batch * parts.strides[0] + row * parts.strides[1] + run * _run.nbytes
        _run.store(address + (0 if low_first else runs) * _run.nbytes, low)
        _run.store(address + (runs if low_first else 0) * _run.nbytes, high)
        _run.store(address + 2 * runs * _run.nbytes, whole)

    return split_tf32
