"""The softmax's backward pass: p, recomputed from s, and ds from dp = dO @ v.T.

    p = exp(min((s - row_max) * softmax_scale - log(row_sum), 0)),    ds = p * (dp - delta)

`preprocess.py` leaves these statistics for each query:

| Plane | Holds |
|---|---|
| `ROW_MAX` | `row_max`, as the forward pass left it. It is +inf if the query sees nothing |
| `LOG_SUM` | `log(row_sum)`. It is to base 2 for half types |
| `DELTA` | `dO · O`, which is the sum of `p * dp`, less the cotangent of the lse |
| `LSE_LOG2` | The lse to base 2, or `HUGE` throughout a block in which some `row_max` is too large for an exact lse |

With `LSE_LOG2`, the exponent takes one instruction.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from numbakern.attention.backward.params import DELTA, LOG_SUM, LSE_LOG2, PLANES, ROW_MAX
from numbakern.attention.mask import Mask
from numbakern.attention.params import ScoreParams
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2, opaque, reciprocal
from numbakern.ptx.warp import lane
from numbakern.tiles.accumulator import fragment_column, quad_lane
from numbakern.tiles.elements import Elements

HUGE = -0.0
"""An lse whose subtraction changes nothing, and that its sign tells from every other."""
_HUGE_BITS = -(2**31)
_PAIR, _GLOBAL_PAIR = Elements(dtypes.FLOAT32, 2, "shared"), Elements(dtypes.FLOAT32, 2)


@dataclass(frozen=True)
class SoftmaxBackward(Mask):
    """`element` suits any layout. The rest take a warp's accumulators `S`, and work in place."""

    preloaded: int = 0
    """The fragments, of 8 columns, whose lse `preload_lse` loads."""

    @property
    def unmasked(self) -> "SoftmaxBackward":
        """For a tile that the mask admits wholly."""
        return replace(self, traits=replace(self.traits, mask=None))

    @property
    def plain_entry(self) -> Any:
        """The entry of a mask that changes nothing."""
        return self._mask.value(self._boolean) if self.traits.masked else 0

    @device
    def _masked_score(self, score: Any, entry: Any) -> Any:
        """-inf hides even a score that has overflowed. The forward pass may have skipped it, and so marked nothing."""
        return self.value(-math.inf) if self._additive and entry == -self._infinity else self._apply_mask(score, entry)

    @device
    def element(self, qk: Any, dp: Any, entry: Any, statistics: Registers, params: ScoreParams) -> tuple[Any, Any]:
        """One p, and the gradient of its scaled q · k."""
        score, d_softcap = self.cap(self.scaled(qk, params), params)
        if self.masked:
            score = self._masked_score(score, entry)
            d_softcap = self.value(0) if score == self.value(-math.inf) else d_softcap
        scale = self.softmax_scale(params) * LOG2_E if self._half else self.softmax_scale(params)
        exponent = (score - statistics[ROW_MAX]) * scale - statistics[LOG_SUM]
        exponent = self.value(0) if exponent > self.value(0) else exponent  # unlike `min`, this keeps a NaN
        p, centred = exp2(exponent) if self._half else math.exp(exponent), dp - statistics[DELTA]
        return p, p * (centred * d_softcap if self.capped else centred)

    @device
    def of_query_columns(
        self, s: Registers, dp: Registers, params: ScoreParams, statistics: int, coords: tuple[int, ...]
    ) -> None:
        """Replace s by p and dp by ds, where the columns are queries, whose statistics are in shared memory.

        `coords` is the batch, the head, the first and the last column, and the tokens of the thread's two rows.
        """
        batch, head, first, last, upper, lower = coords
        pairs, of_query = registers(2 * PLANES, f32), registers(PLANES, f32)
        for slot in unrolled(self.S.thread_columns):
            query = min(i32(first + 8 * (slot >> 1) + fragment_column() + (slot & 1)), i32(last))
            for plane in unrolled(PLANES):
                if slot & 1 == 0:
                    _PAIR.load(part(pairs, 2 * plane), self._pair_address(statistics, plane, slot >> 1))
                of_query[plane] = pairs[2 * plane + (slot & 1)]
            for row in unrolled(2):
                i, entry = self.S.index(row, slot), self.mask_entry(params, batch, head, query, lower if row else upper)
                s[i], dp[i] = self.element(s[i], dp[i], entry, of_query, params)

    @device
    def of_query_rows(
        self, s: Registers, dp: Registers, params: ScoreParams, statistics: Registers, coords: tuple[int, ...]
    ) -> None:
        """The same where the rows are queries. `statistics` has those of one row and then of the other."""
        batch, head, first, last, upper, lower = coords
        for i in unrolled(self.S.count):
            key, row = min(i32(first + 8 * (i >> 2) + fragment_column() + (i & 1)), i32(last)), self.S.row_slot(i)
            entry = self.mask_entry(params, batch, head, lower if row else upper, key)
            s[i], dp[i] = self.element(s[i], dp[i], entry, part(statistics, row * PLANES), params)

    @device
    def zero_hidden(self, acc: Registers, column: int, upper: tuple[int, int], lower: tuple[int, int]) -> None:
        """Zero all but the columns that each of the thread's rows sees. The tile starts at `column`.

        This is `Accumulator.mask`, in a form whose arithmetic stays in 32 bits.
        """
        for row in unrolled(2):
            first, end = lower if row else upper
            start, count = i32(first - column - 2 * (lane() & 3)), max(i32(end - first), i32(0))
            for slot in unrolled(self.S.thread_columns):
                i = self.S.index(row, slot)
                acc[i] = acc[i] if u32(self.S.column_offset(slot) - start) < u32(count) else f32(0)

    # The fast path, for scores that are not capped. The columns are queries, and shared memory has their `DELTA`
    # and `LSE_LOG2`

    @device
    def preload_lse(self, lse: Registers, statistics: int) -> None:
        for i in unrolled(self.preloaded):
            _PAIR.load(part(lse, 2 * i), self._pair_address(statistics, LSE_LOG2 - DELTA, i))

    @device
    def is_huge(self, lse: Registers, statistics: int) -> bool:
        first = lse[0] if self.preloaded else _PAIR.read(statistics + 4 * (LSE_LOG2 - DELTA) * self.block_n)
        return reinterpret(first, i32) == _HUGE_BITS

    @device
    def scale_scores(self, s: Registers, params: ScoreParams) -> None:
        for i in unrolled(self.S.count):
            s[i] = self.scaled(s[i], params)

    @device
    def mask_scores(self, s: Registers, params: ScoreParams, coords: tuple[int, ...]) -> None:
        """`coords` is as in `of_query_columns`."""
        batch, head, first, last, upper, lower = coords
        keys = opaque(at(params.mask, batch, head, 0, upper)), opaque(at(params.mask, batch, head, 0, lower))
        for slot in unrolled(self.S.thread_columns):
            offset = min(i32(first + self.S.slot_column(slot)), i32(last)) * params.mask.strides[2]
            for row in unrolled(2):
                i = self.S.index(row, slot)
                s[i] = self._masked_score(s[i], self._mask.read(keys[row] + offset))

    @device
    def subtract_row_max(self, s: Registers, params: ScoreParams, planes: int) -> None:
        """Do what a `HUGE` lse leaves undone. That is rare, so the block's other `planes` stay in global memory."""
        row_max, log_sum = registers(2, f32), registers(2, f32)
        unscale = reciprocal(self.softmax_scale(params) * LOG2_E)
        for i in unrolled(self.block_n // 8):
            address = planes + 32 * i + _PAIR.nbytes * quad_lane()
            _GLOBAL_PAIR.load(row_max, address + 4 * ROW_MAX * self.block_n)
            _GLOBAL_PAIR.load(log_sum, address + 4 * LOG_SUM * self.block_n)
            for j in unrolled(4):
                score = (s[4 * i + j] - row_max[j & 1]) - log_sum[j & 1] * unscale
                s[4 * i + j] = f32(0) if score > f32(0) else score

    @device
    def s_to_p(self, s: Registers, params: ScoreParams, lse: Registers, statistics: int) -> None:
        """It loads the rest of the lse."""
        scale = self.softmax_scale(params) * LOG2_E
        for i in unrolled(self.block_n // 8):
            if i >= self.preloaded:
                _PAIR.load(part(lse, 2 * i), self._pair_address(statistics, LSE_LOG2 - DELTA, i))
            for j in unrolled(4):
                s[4 * i + j] = exp2(s[4 * i + j] * scale - lse[2 * i + (j & 1)])

    @device
    def dp_to_ds(self, dp: Registers, p: Registers, statistics: int) -> None:
        delta = registers(2, f32)
        for i in unrolled(self.block_n // 8):
            _PAIR.load(delta, self._pair_address(statistics, 0, i))
            for j in unrolled(4):
                dp[4 * i + j] = p[4 * i + j] * (dp[4 * i + j] - delta[j & 1])

    @device
    def _pair_address(self, statistics: int, plane: int, fragment: int) -> int:
        """The address of the statistics of this thread's two columns of a fragment."""
        return i32(statistics + 4 * (plane * self.block_n + 8 * fragment) + _PAIR.nbytes * quad_lane())

    @property
    def _infinity(self) -> Any:
        return self._mask.value(math.inf)

    @property
    def _half(self) -> bool:
        return self.traits.dtype in dtypes.HALVES
