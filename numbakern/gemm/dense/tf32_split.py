"""Splitting float32 into two tf32 parts, for `precision="tf32x3"` (3xTF32).

With `x = high + low`, a product is `low·high + high·low + high·high` to within 2⁻²¹. Each operand's parts are laid
side by side along K, so that one ordinary tf32 product with three times the K gives that sum. Each thread
splits one vector of 4.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import at, device, f32, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import I64, Tensor3
from numbakern.gemm.dense.params import TF32_SPLIT_THREADS
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.convert import round_to_tf32
from numbakern.tiles.elements import Elements

_TF32_BITS, _LARGEST_TF32 = 0xFFFFE000, f32((2 - 2**-10) * 2**127)
_vector = Elements(dtypes.FLOAT32, 4)


@device
def _truncated(bits: int) -> float:
    return reinterpret(u32(bits & _TF32_BITS), f32)


def build(low_first: bool) -> Any:
    @cuda.jit(launch_bounds=TF32_SPLIT_THREADS)
    def gemm_split_tf32(parts: Tensor3, source: Tensor3, batches: I64, rows: I64, vectors: I64) -> None:
        rest, index = divide_wide(cuda.blockIdx.x * TF32_SPLIT_THREADS + cuda.threadIdx.x, vectors)
        batch, row = divide_wide(rest, rows)
        if batch >= batches:
            return
        whole, high, low = registers(4, f32), registers(4, f32), registers(4, f32)
        _vector.load(whole, at(source, batch, row) + index * _vector.nbytes)
        for i in unrolled(4):
            # An infinity stays out of the cross terms, where it would meet a zero or the opposite sign.
            finite = math.isfinite(whole[i])
            high[i] = _truncated(round_to_tf32(whole[i])) if finite else f32(0)
            remainder = whole[i] - high[i] if finite else f32(0)
            # Beside the largest `high`, a `low` that is rounded up could make their sum overflow.
            at_the_top = abs(high[i]) == _LARGEST_TF32
            low[i] = _truncated(reinterpret(remainder, u32) if at_the_top else round_to_tf32(remainder))
            whole[i] = high[i] if finite else whole[i] + f32(0)
        address = at(parts, batch, row) + index * _vector.nbytes
        _vector.store(address + (0 if low_first else vectors) * _vector.nbytes, low)
        _vector.store(address + (vectors if low_first else 0) * _vector.nbytes, high)
        _vector.store(address + 2 * vectors * _vector.nbytes, whole)

    return gemm_split_tf32
