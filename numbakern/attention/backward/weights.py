"""The softmax's weights, recomputed, and the slopes of the loss along the scores.

With `pull = dO · v`, a score's slope is `weight * (pull - mean)`. Each query has these statistics:

| Plane | Holds |
|---|---|
| `PEAK` | The peak of its scores, as the forward pass left it. It is +inf if the query sees nothing |
| `LOG_TOTAL` | The log of the sum of `exp((score - peak) * unit)`. It is to base 2 for half types |
| `MEAN` | `dO · O`, which is the weighted mean of its pulls, less the cotangent of the lse |
| `SHIFT` | The lse to base 2, or `FAR` throughout a block in which some peak is too large for that sum to be exact |

A weight is `exp(min((score - peak) * unit - log_total, 0))`. With `SHIFT`, that exponent takes one instruction.
"""

import math
from dataclasses import dataclass
from typing import Any

from numbakern.attention.addressing import row_of
from numbakern.attention.backward.variants import LOG_TOTAL, MEAN, PEAK, PLANES, SHIFT
from numbakern.attention.flash.scores import Scores, Scoring
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2, reciprocal
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements

FAR = -0.0
"""A shift that changes nothing, and that its sign tells from every other."""
_FAR_BITS = -(2**31)
_PAIR = Elements(dtypes.FLOAT32, 2, "shared")
_GLOBAL_PAIR = Elements(dtypes.FLOAT32, 2)


@dataclass(frozen=True)
class Weights(Scores):
    """`weigh` suits any layout. The rest are for a warp's 16 rows by `keys` columns, in a tensor core's accumulator."""

    early: int = 0

    @property
    def plain(self) -> bool:
        """Whether `exponentiate` and `slope` can stand for `weigh`."""
        return not self.features.prescaled

    @device
    def mask_entry(self, scoring: Scoring, batch: int, head: int, query: int, key: int) -> Any:
        if self._masked:
            return self._mask.read(row_of(scoring.mask, batch, head, query) + key * scoring.mask_key_stride)
        return 0

    @device
    def weigh(self, product: Any, pull: Any, entry: Any, statistics: Registers, scoring: Scoring) -> tuple[Any, Any]:
        """A weight, and the slope along its scaled product."""
        score, bend = self.bend(product, scoring)
        score = self._apply_mask(score, entry) if self._masked else score
        unit = self.unit(scoring) * LOG2_E if self._half else self.unit(scoring)
        exponent = (score - statistics[PEAK]) * unit - statistics[LOG_TOTAL]
        exponent = self.value(0) if exponent > self.value(0) else exponent  # unlike `min`, this keeps a NaN
        weight, slope = exp2(exponent) if self._half else math.exp(exponent), pull - statistics[MEAN]
        return weight, weight * (slope * bend if self._capped else slope)

    @device
    def load_shifts(self, shifts: Registers, statistics: int) -> None:
        """Of the first `early` runs of 8 columns. They are queries, whose `MEAN` and `SHIFT` are in shared memory."""
        for i in unrolled(self.early):
            _PAIR.load(part(shifts, 2 * i), self._statistic(statistics, SHIFT - MEAN, i))

    @device
    def is_far(self, shifts: Registers, statistics: int) -> bool:
        first = shifts[0] if self.early else _PAIR.read(statistics + 4 * (SHIFT - MEAN) * self.keys)
        return reinterpret(first, i32) == _FAR_BITS

    @device
    def subtract_peaks(self, scores: Registers, scoring: Scoring, planes: int) -> None:
        """What `FAR` shifts leave undone. That is rare, so the block's other `planes` stay in global memory."""
        peaks, log_totals, unscale = registers(2, f32), registers(2, f32), reciprocal(self.unit(scoring) * LOG2_E)
        for i in unrolled(self.keys // 8):
            address = planes + 32 * i + 8 * (lane() & 3)
            _GLOBAL_PAIR.load(peaks, address + 4 * PEAK * self.keys)
            _GLOBAL_PAIR.load(log_totals, address + 4 * LOG_TOTAL * self.keys)
            for j in unrolled(4):
                score = (scores[4 * i + j] - peaks[j & 1]) - log_totals[j & 1] * unscale
                scores[4 * i + j] = f32(0) if score > f32(0) else score

    @device
    def exponentiate(self, scores: Registers, scoring: Scoring, shifts: Registers, statistics: int) -> None:
        """Products to weights. It loads the rest of the shifts."""
        scale = self.unit(scoring) * LOG2_E
        for i in unrolled(self.keys // 8):
            if i >= self.early:
                _PAIR.load(part(shifts, 2 * i), self._statistic(statistics, SHIFT - MEAN, i))
            for j in unrolled(4):
                scores[4 * i + j] = exp2(scores[4 * i + j] * scale - shifts[2 * i + (j & 1)])

    @device
    def slope(self, pulls: Registers, weights: Registers, statistics: int) -> None:
        """Pulls to slopes."""
        means = registers(2, f32)
        for i in unrolled(self.keys // 8):
            _PAIR.load(means, self._statistic(statistics, 0, i))
            for j in unrolled(4):
                pulls[4 * i + j] = weights[4 * i + j] * (pulls[4 * i + j] - means[j & 1])

    @device
    def weigh_columns(
        self, scores: Registers, pulls: Registers, scoring: Scoring, statistics: int, place: tuple[int, ...]
    ) -> None:
        """Both of those, for any features. `place` is the batch, head, first and last query, and the rows' keys."""
        batch, head, first, last, upper, lower = place
        pairs, own = registers(2 * PLANES, f32), registers(PLANES, f32)
        for i in unrolled(self.keys // 4):
            query = min(i32(first + 8 * (i >> 1) + 2 * (lane() & 3) + (i & 1)), i32(last))
            for plane in unrolled(PLANES):
                if i & 1 == 0:
                    _PAIR.load(part(pairs, 2 * plane), self._statistic(statistics, plane, i >> 1))
                own[plane] = pairs[2 * plane + (i & 1)]
            for half in unrolled(2):
                at = 4 * (i >> 1) + 2 * half + (i & 1)
                entry = self.mask_entry(scoring, batch, head, query, lower if half else upper)
                scores[at], pulls[at] = self.weigh(scores[at], pulls[at], entry, own, scoring)

    @device
    def weigh_rows(
        self, scores: Registers, pulls: Registers, scoring: Scoring, statistics: Registers, place: tuple[int, ...]
    ) -> None:
        """As `weigh_columns`, but the rows are the queries, and `statistics` has those of one and then of the other."""
        batch, head, first, last, upper, lower = place
        for i in unrolled(self.keys // 2):
            key, half = min(i32(first + 8 * (i >> 2) + 2 * (lane() & 3) + (i & 1)), i32(last)), i >> 1 & 1
            entry = self.mask_entry(scoring, batch, head, lower if half else upper, key)
            scores[i], pulls[i] = self.weigh(scores[i], pulls[i], entry, part(statistics, half * PLANES), scoring)

    @device
    def hide(self, values: Registers, column: int, upper: tuple[int, int], lower: tuple[int, int]) -> None:
        """Zero all but the columns that each of the thread's rows sees. The tile starts at `column`."""
        for half in unrolled(2):
            first, end = lower if half else upper
            start, count = i32(first - column - 2 * (lane() & 3)), max(i32(end - first), i32(0))
            for i in unrolled(self.keys // 4):
                own, offset = part(values, 4 * (i >> 1) + 2 * half + (i & 1)), 8 * (i >> 1) + (i & 1)
                own[0] = own[0] if u32(offset - start) < u32(count) else f32(0)

    @device
    def _statistic(self, statistics: int, plane: int, eighth: int) -> int:
        return i32(statistics + 4 * (plane * self.keys + 8 * eighth) + 8 * (lane() & 3))

    @property
    def _half(self) -> bool:
        return self.features.dtype in dtypes.HALVES
