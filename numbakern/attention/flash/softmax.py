"""The online softmax of a warp's 16 rows, on a tensor core's accumulators. A thread holds parts of two rows.

Weights are taken relative to a row's *peak*, which may lag behind its true maximum by a factor of 2⁸. Most tiles
then leave every peak alone, and need neither the maximum across lanes nor a rescaling of the sums.
"""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, f32, i32, registers, reinterpret, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum, reciprocal
from numbakern.ptx.warp import shfl_xor, vote_any
from numbakern.tiles.elements import Elements

PEAK, TOTAL, _LIMIT, _RESCALE = 0, 2, 4, 6
STATE = 8
"""Registers: each of the four above, for both rows. A total is this lane's part only."""

_LAG = 8
_ALWAYS = -(2**31)
LARGEST_SHIFT = 1024
"""Beyond it, rounding `peak * scale` would show in the weights, so the peak is subtracted before scaling."""


@dataclass(frozen=True)
class Softmax(Static):
    dtype: DType
    keys: int
    width: int

    @device
    def reset(self, state: Registers) -> None:
        for half in unrolled(2):
            state[PEAK + half], state[TOTAL + half], state[_RESCALE + half] = -math.inf, 0, 0
            state[_LIMIT + half] = reinterpret(i32(_ALWAYS), f32)

    @device
    def weigh(self, state: Registers, scores: Registers, unit: float) -> bool:
        """Turn scores into weights, in place. Returns whether the sums so far need `rescale`.

        Floats compare with a limit that is not negative as their bits do, and Hopper takes three integers a maximum.
        """
        scale, shifts, passed = unit * LOG2_E, registers(2, f32), False
        for half in unrolled(2):
            top = reinterpret(scores[2 * half], i32)
            for i in unrolled(self.keys // 4):
                top = max(top, reinterpret(scores[_place(half, i)], i32))
            passed |= top >= reinterpret(state[_LIMIT + half], i32)
            shifts[half] = state[PEAK + half] * scale
        moved = vote_any(passed)
        if moved:
            self._move_peaks(state, scores, shifts, scale)
        for i in unrolled(self.keys // 2):
            half = i >> 1 & 1
            scores[i] = exp2(scores[i] * scale - shifts[half])
            state[TOTAL + half] += scores[i]
        return moved

    @device
    def _move_peaks(self, state: Registers, scores: Registers, shifts: Registers, scale: float) -> None:
        bases, far = registers(2, f32), False
        for half in unrolled(2):
            old, top = state[PEAK + half], scores[2 * half]
            for i in unrolled(self.keys // 4 - 1):
                top = maximum(top, scores[_place(half, i + 1)])
            top = maximum(top, shfl_xor(top, 1))
            top = maximum(top, shfl_xor(top, 2))
            peak = top if (top - old) * scale > f32(_LAG) else old
            base = peak if peak > f32(-math.inf) else f32(0)
            state[PEAK + half], state[_RESCALE + half] = peak, exp2((old - base) * scale)
            state[TOTAL + half] *= state[_RESCALE + half]
            large, limit = abs(base * scale) > f32(LARGEST_SHIFT), peak + f32(_LAG) * reciprocal(scale)
            state[_LIMIT + half] = limit if (limit >= f32(0)) & (not large) else reinterpret(i32(_ALWAYS), f32)
            shifts[half], bases[half] = f32(0) if large else base * scale, base if large else f32(0)
            far |= large
        if vote_any(far):
            for i in unrolled(self.keys // 2):
                scores[i] -= bases[i >> 1 & 1]

    @device
    def rescale(self, state: Registers, sums: Registers) -> None:
        for i in unrolled(self.width // 2):
            sums[i] *= state[_RESCALE + (i >> 1 & 1)]

    @device
    def round(self, words: Registers, weights: Registers) -> None:
        """The weights as the left operand of the product with the values."""
        self._weights.pack(words, weights)

    @device
    def gather(self, finished: Registers, state: Registers) -> None:
        """Each row's peak and whole total, in 4 registers laid out as the start of the state."""
        for half in unrolled(2):
            total = state[TOTAL + half] + shfl_xor(state[TOTAL + half], 1)
            finished[PEAK + half], finished[TOTAL + half] = state[PEAK + half], total + shfl_xor(total, 2)

    @property
    def _weights(self) -> Elements:
        return Elements(self.dtype, self.keys // 2)


@device
def _place(half: int, i: int) -> int:
    """The register of a row's value number `i`."""
    return 4 * (i >> 1) + 2 * half + (i & 1)
