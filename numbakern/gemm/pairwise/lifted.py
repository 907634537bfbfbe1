"""A warp's tile of squared distances in up to three dimensions, by one float64 MMA for each 16 by 8 of them.

    s = ‖x‖² + (-2 x, 1) · (y, ‖y‖²)        with both sets centred and lifted by prepare.py

Differences take six instructions for each pair, and this takes two. A conversion to float32 would compete with `exp`
for its unit. So s is scaled by 2⁻⁸⁹⁶, which gives it float32's exponent bias, and a funnel shift takes its bits. That
truncates. A further factor of 1 + 0.75 · 2⁻²⁴ cancels the bias, and leaves exact whatever float32 can hold.

The error of s is under 2⁻⁵⁰ (‖x‖ + ‖y‖)², which is under 2⁻²⁶ s where s > 2⁻²¹ ‖x‖². A tile with any other entry is
computed term by term. A NaN fails that test too, as the shift makes it a negative integer.
"""

from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT64
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    f64,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.gemm.pairwise.direct import UNDERFLOW
from numbakern.gemm.pairwise.params import CHUNK, LIFTED_BYTES
from numbakern.ptx.bits import funnel_shift_left
from numbakern.ptx.mma import mma_sync_f64_into
from numbakern.ptx.warp import lane, shfl, vote_any
from numbakern.tiles.accumulator import Accumulator, quad_lane, quad_leader
from numbakern.tiles.elements import Elements

_SCALE, _DOUBT = 2.0**-896 * (1 + 0.75 * 2.0**-24), 2.0**-21
_NORM = CHUNK - 1
"""Its place in a lifted point."""
_EXTRA_EXPONENT_BITS = 3
_doubles, _shfl_idx = Elements(FLOAT64), shfl("idx", 2)


@dataclass(frozen=True)
class Lifted(Static):
    """`a` holds the A operand of each of the thread's rows, and then the C operand of each 16 rows."""

    tile: Accumulator

    @property
    def a_count(self) -> int:
        return 3 * self.tile.thread_rows

    @device
    def load_x(self, a: Registers, x: int, m0: int) -> int:
        """Returns the bits of the float32 above which the thread's entries are sure."""
        scaled, largest = registers(1, f64), 0.0
        for row in unrolled(self.tile.thread_rows):
            value = _doubles.read(x + i64(m0 + self.tile.slot_row(row)) * LIFTED_BYTES + quad_lane() * _doubles.size)
            scaled[0], c = _SCALE * value, part(a, self.tile.thread_rows + 2 * row)
            a[row] = _SCALE if quad_lane() == _NORM else -2 * scaled[0]
            _shfl_idx(c, scaled, quad_leader() + _NORM)
            _shfl_idx(part(c, 1), c, quad_leader())  # ptxas would repeat a plain copy before each MMA
            largest = c[0] if c[0] > largest else largest
        return reinterpret(f32(largest * (_DOUBT / _SCALE)) + UNDERFLOW, i32)

    @device
    def squares(self, s: Registers, a: Registers, limit: int, y: int, n0: int) -> bool:
        """Returns whether all of the warp's entries are sure."""
        acc, b, least = registers(4, f64), registers(1, f64), registers(2, i32)
        address = y + i64(n0) * LIFTED_BYTES + lane() * _doubles.size
        for n in unrolled(self.tile.columns // 8):
            b[0] = _doubles.read(address + 8 * n * LIFTED_BYTES)
            for m in unrolled(self.tile.rows // 16):
                mma_sync_f64_into(acc, part(a, 2 * m), b, part(a, self.tile.thread_rows + 4 * m))
                for i in unrolled(4):
                    bits = reinterpret(acc[i], i64)
                    word = i32(funnel_shift_left(u32(bits >> 32), u32(bits), _EXTRA_EXPONENT_BITS))
                    s[self.tile.index(2 * m, 2 * n) + i] = reinterpret(word, f32)
                    least[i & 1] = word if n + m + (i >> 1) == 0 else min(least[i & 1], word)
        return not vote_any(min(least[0], least[1]) <= limit)
