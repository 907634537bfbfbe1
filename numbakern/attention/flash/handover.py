"""Adding up the sums of warps that took different keys for the same rows, through shared memory."""

import math
from dataclasses import dataclass

from numbakern.attention.flash.softmax import PEAK, TOTAL
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, shared_memory, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements

_VECTOR = Elements(dtypes.FLOAT32, 4, "shared")
_BARRIER = 1


@dataclass(frozen=True)
class Handover(Static):
    row_warps: int
    key_warps: int
    width: int
    start: int = 0
    """Of its room in shared memory."""

    @device
    def merge(self, sums: Registers, finished: Registers, unit: float, key_warp: int, row_warp: int) -> None:
        """The first warp along the keys adds in the others' sums, in order. All the warps must call it."""
        bar_sync(_BARRIER, LANES * self.row_warps * self.key_warps)
        if key_warp > 0:
            _VECTOR.store(self._slot(key_warp, row_warp, self.width // 8), finished)
            for i in unrolled(self.width // 8):
                _VECTOR.store(self._slot(key_warp, row_warp, i), part(sums, 4 * i))
        bar_sync(_BARRIER, LANES * self.row_warps * self.key_warps)
        if key_warp == 0:
            theirs, factors = registers(4, f32), registers(4, f32)
            for other in range(1, self.key_warps):
                _VECTOR.load(theirs, self._slot(other, row_warp, self.width // 8))
                for half in unrolled(2):
                    peak = maximum(finished[PEAK + half], theirs[PEAK + half])
                    base = peak if peak > f32(-math.inf) else f32(0)
                    factors[half] = exp2((finished[PEAK + half] - base) * unit * LOG2_E)
                    factors[2 + half] = exp2((theirs[PEAK + half] - base) * unit * LOG2_E)
                    total = finished[TOTAL + half] * factors[half] + theirs[TOTAL + half] * factors[2 + half]
                    finished[PEAK + half], finished[TOTAL + half] = peak, total
                for i in unrolled(self.width // 8):
                    _VECTOR.load(theirs, self._slot(other, row_warp, i))
                    for j in unrolled(4):
                        sums[4 * i + j] = sums[4 * i + j] * factors[j >> 1] + theirs[j] * factors[2 + (j >> 1)]

    @device
    def _slot(self, key_warp: int, row_warp: int, vector: int) -> int:
        first = ((key_warp - 1) * self.row_warps + row_warp) * (self.width // 8 + 1)
        return i32(shared_memory() + self.start + ((first + vector) * LANES + lane()) * _VECTOR.nbytes)
