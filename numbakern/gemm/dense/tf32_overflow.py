"""Mending the sums of the Hopper kernel in which TMA rounded a finite float32 to infinity.

TMA rounds to the nearest tf32 as it loads, and cannot saturate, so the top 2⁻¹² of float32's last binade overflows.
Truncating instead would more than double the error of every product, and clamping first would take a pass over both
operands. So each thread adds up its accumulators, and only if that is not finite looks for those that are not. It
computes these again from global memory, in float32.
"""

import math
from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, i32, i64, registers, u32, unrolled
from numbakern.ptx.arithmetic import divide, selp
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements

_ONE, _FOUR = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, 4)


@device
def _dot(a: int, b: int, first: int, end: int) -> float:
    """Of two aligned rows, from element `first` to `end`. A NaN ends it early."""
    total, k = f32(0), first
    left, right = registers(4, f32), registers(4, f32)
    while k < end and total == total:
        if k + 4 <= end:
            _FOUR.load(left, a + 4 * i64(k))
            _FOUR.load(right, b + 4 * i64(k))
            for i in unrolled(4):
                total += left[i] * right[i]
            k = i32(k + 4)
        else:
            total += _ONE.read(a + 4 * i64(k)) * _ONE.read(b + 4 * i64(k))
            k = i32(k + 1)
    return total


@dataclass(frozen=True)
class OverflowRepair(Static):
    """For a thread's `count` accumulators of a tile that is `block_n` wide."""

    count: int
    block_n: int

    @device
    def apply(self, acc: Registers, a: Any, b: Any, batch: int, origin: Any, first: int, end: int) -> None:
        """`a` and `b` are `wgmma.Source`s, `origin` is the warp's (row, column), and K runs from `first` to `end`."""
        sums = registers(4, f32)
        for i in unrolled(self.count):
            sums[i & 3] = acc[i] if i < 4 else sums[i & 3] + acc[i]
        if not math.isfinite(sums[0] + sums[1] + (sums[2] + sums[3])):
            for word in unrolled((self.count + 31) // 32):
                wrong, index = u32(0), i32(32 * word)  # a bit for each of 32 accumulators, from `index` on
                for i in unrolled(32):
                    if 32 * word + i < self.count:
                        wrong = u32(wrong | u32(not math.isfinite(acc[32 * word + i])) << i)
                while wrong:
                    row, column = self._place(origin, index)
                    if wrong & 1 and row < a.rows and column < b.rows:
                        a_row = a.address + batch * a.batch_stride + row * a.row_stride
                        value = _dot(a_row, b.address + batch * b.batch_stride + column * b.row_stride, first, end)
                        for i in unrolled(32):  # an index that is not constant would move `acc` to memory
                            if 32 * word + i < self.count:
                                acc[32 * word + i] = selp(index == 32 * word + i, value, acc[32 * word + i])
                    wrong, index = u32(wrong >> 1), i32(index + 1)

    @device
    def _place(self, origin: Any, index: int) -> tuple[int, int]:
        """The row and the column of an accumulator, in wgmma's layout."""
        block, within = divide(index, self.block_n // 2)
        row = origin[0] + 64 * block + (lane() >> 2) + 4 * (within & 2)
        return i32(row), i32(origin[1] + 2 * (within & -4) + 2 * (lane() & 3) + (within & 1))
