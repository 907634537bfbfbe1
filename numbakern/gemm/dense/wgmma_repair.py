"""The Hopper GEMM's repair of sums in which TMA rounded a float32 to infinity."""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, i64, registers, u32, unrolled
from numbakern.gemm.dense.wgmma_epilogues import Origin
from numbakern.gemm.dense.wgmma_plans import TmaOperand
from numbakern.ptx.arithmetic import divide, selp
from numbakern.tiles.accumulator import fragment_column, fragment_row
from numbakern.tiles.elements import Elements

_ONE_FLOAT, _FOUR_FLOATS = Elements(FLOAT32), Elements(FLOAT32, 4)


@dataclass(frozen=True)
class OverflowRepair(Static):
    """Fixes those of a thread's `count` accumulators in which TMA rounded a finite float32 to infinity.

    TMA rounds to the nearest tf32 as it loads, and cannot saturate, so the top 2⁻¹² of float32's last binade overflows.
    Truncating instead would more than double the error of every product, and clamping first would take a pass over both
    operands. So each thread adds up its accumulators, and only if that is not finite looks for those that are not. It
    computes these again from global memory, in float32.
    """

    count: int
    block_n: int
    glu: bool

    @device
    def apply(
        self, acc: Registers, a: TmaOperand, b: TmaOperand, batch: int, origin: Origin, k_begin: int, k_end: int
    ) -> None:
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
                    row, column = self._coordinates(origin, index, b.rows)
                    if wrong & 1 and row < a.rows and column < b.rows:
                        a_row = a.address + batch * a.batch_stride + row * a.row_stride
                        value = _dot(a_row, b.address + batch * b.batch_stride + column * b.row_stride, k_begin, k_end)
                        for i in unrolled(32):  # an index that is not constant would move `acc` to memory
                            if 32 * word + i < self.count:
                                acc[32 * word + i] = selp(index == 32 * word + i, value, acc[32 * word + i])
                    wrong, index = u32(wrong >> 1), i32(index + 1)

    @device
    def _coordinates(self, origin: Origin, index: int, b_rows: int) -> tuple[int, int]:
        """The rows of A and of B for an accumulator register whose `index` is known only at run time."""
        wgmma_m, within = divide(index, self.block_n // 2)
        row = origin[1] + 64 * wgmma_m + fragment_row() + 4 * (within & 2)
        column = i32(origin[2] + 2 * (within & -4) + fragment_column() + (within & 1))
        if self.glu:
            return i32(row), i32(column + (b_rows - self.block_n >> 1 if within >= self.block_n // 4 else 0))
        return i32(row), column


@device
def _dot(a_row: int, b_row: int, k_begin: int, k_end: int) -> float:
    """The dot product of two aligned rows of float32. A NaN ends it early."""
    acc, k = f32(0), k_begin
    a, b = registers(4, f32), registers(4, f32)
    while k < k_end and acc == acc:
        if k + 4 <= k_end:
            _FOUR_FLOATS.load(a, a_row + 4 * i64(k))
            _FOUR_FLOATS.load(b, b_row + 4 * i64(k))
            for i in unrolled(4):
                acc += a[i] * b[i]
            k = i32(k + 4)
        else:
            acc += _ONE_FLOAT.read(a_row + 4 * i64(k)) * _ONE_FLOAT.read(b_row + 4 * i64(k))
            k = i32(k + 1)
    return acc
