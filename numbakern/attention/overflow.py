"""The plain path for rows whose q · k overflows. It is compiled into the end of every forward kernel.

`mask.py` turns a row's `row_sum` into NaN if any score that it sees is not finite. A warp then computes that row again
from global memory, one key at a time, with scores that cannot overflow:

    q · k = sum(small products) + sum(large products / UNIT²) * UNIT²

A row that meets a real NaN or infinity comes this way too, and gets what the plain definition gives. With split-KV, the
split that finds a row redoes all its keys and writes the result, and the combine kernel leaves that row alone.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.attention.fp8 import Fp8, scale_of
from numbakern.attention.mask import Mask
from numbakern.attention.params import LARGE_PRODUCT, Inputs, Output, ScoreParams, SeqlenInfo
from numbakern.attention.scheduler import Query, Row, WorkTile, query_of
from numbakern.attention.sinks import Sinks
from numbakern.attention.tiles import KVCache
from numbakern.base.dtypes import FLOAT32
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, at, device, f64, i32, registers, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, shfl, syncwarp, vote_any
from numbakern.tiles.accumulator import quad_lane
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.reductions import Reduction, add

_shfl_idx = shfl("idx", 3)


class Score(NamedTuple):
    value: Any
    """It is infinite if the score overflows."""
    shrunk: Any
    """The score divided by UNIT², which is finite if q and k are."""


@dataclass(frozen=True)
class PlainPath(Mask):
    """A whole warp works on one query and one key, whose entries lie at the given addresses."""

    @device
    def dot(self, a: int, b: int, count: int) -> Score:
        """Large products that cancel leave the sum of the small ones as it is."""
        small, large, column = self.value(0), self.value(0), lane()
        while vote_any(column < count):
            x, y = self.value(0), self.value(0)
            if column < count:
                x, y = self._entries.read(a + column * self._entries.size), self._cached(b, column)
            product, (larger, smaller) = self._multiply(x, y), (x, y) if abs(x) > abs(y) else (y, x)
            if abs(product) < self._large:
                small += product
            else:
                large += self._multiply(self._shrink(larger), smaller)
            column = i32(column + LANES)
        small, large = self._sum.in_warp(small), self._sum.in_warp(large)
        return Score(small + self._grow(large), large + self._shrink(small))

    @device
    def score_of(self, qk: Score, params: ScoreParams, batch: int, query: Query, key: int) -> tuple[Score, Any, bool]:
        """The finished score, the derivative of the softcap there, and whether the key is admitted."""
        score, unit = self._times(qk, scalar(params.scale, self.value)), self._unit
        capped, d_softcap = self.cap(score.value, params)
        if self.capped:
            score = Score(capped, self._shrink(capped))
        admitted = True
        if self._has_score_mod:  # in float64, which holds every score of the narrower types
            before = f64(score.value) if math.isfinite(score.value) else f64(score.shrunk) * unit * unit
            after = f64(self._score_mod(before, i32(batch), i32(query.head), i32(query.position), i32(key)))
            score = Score(self.value(after), self.value(after / unit / unit))
            admitted = (score.value != self.value(-math.inf)) | (self.value(before) == self.value(-math.inf))
        if self.masked:
            bias = self._apply_mask(self.value(0), self.mask_entry(params, batch, query.head, query.token, key))
            score = self._reconciled(score.value + bias, score.shrunk + self._shrink(bias))
            admitted &= bias != self.value(-math.inf)
        return score, d_softcap, admitted

    @device
    def gap(self, score: Score, row_max: Score) -> Any:
        """`score - row_max`. A true -inf weighs nothing, and a true +inf gives NaN."""
        if not math.isfinite(score.shrunk):
            return score.shrunk if score.shrunk < self.value(0) else self.value(math.nan)
        gap = score.value - row_max.value
        return gap if gap == gap else self._grow(score.shrunk - row_max.shrunk)

    @device
    def weigh(self, score: Score, row_max: Score) -> tuple[Score, Any, Any]:
        """A step of the online softmax: the new `row_max`, the factor for what was summed before, and p."""
        gap = self.gap(score, row_max)
        weight = math.exp(-abs(gap))
        return (score, weight, self.value(1)) if gap > self.value(0) else (row_max, self.value(1), weight)

    @device
    def no_score(self) -> Score:
        return Score(self.value(-math.inf), self.value(-math.inf))

    @device
    def accumulate(self, acc: Registers, rescale: Any, factor: Any, source: int, count: int) -> None:
        """`acc = acc * rescale + factor * source`. A lane has every 32nd column."""
        for i in unrolled(self.lane_columns):
            if i * LANES + lane() < count:
                acc[i] = acc[i] * rescale + factor * self._cached(source, i * LANES + lane())

    @device
    def store(self, target: int, acc: Registers, factor: Any, count: int) -> None:
        for i in unrolled(self.lane_columns):
            if i * LANES + lane() < count:
                self._entries.write(target + (i * LANES + lane()) * self._entries.size, acc[i] * factor)

    @device
    def _cached(self, row: int, column: int) -> Any:
        """An entry of a key or of a value. For fp8, it is the code's own value."""
        if self._fp8:
            return self.value(self._codes.read(row + column))
        return self._entries.read(row + column * self._entries.size)

    @device
    def _times(self, score: Score, factor: Any) -> Score:
        if math.isfinite(score.value):
            shrunk = self._multiply(score.value, self._inverse_unit) * self._multiply(factor, self._inverse_unit)
            return self._reconciled(score.value * factor, shrunk)
        return self._reconciled(score.shrunk * self._unit * factor * self._unit, score.shrunk * factor)

    @device
    def _reconciled(self, value: Any, shrunk: Any) -> Score:
        """Each form from the other, where it has over- or underflowed on the way."""
        return Score(value, self._shrink(value)) if math.isfinite(value) else Score(self._grow(shrunk), shrunk)

    @device
    def _shrink(self, x: Any) -> Any:
        return self._multiply(self._multiply(x, self._inverse_unit), self._inverse_unit)

    @device
    def _grow(self, x: Any) -> Any:
        return self._multiply(self._multiply(x, self._unit), self._unit)

    @property
    def lane_columns(self) -> int:
        return ceil_div(self.traits.head_dim_v, LANES)

    @property
    def sinks(self) -> Sinks:
        return Sinks(self.traits.accumulator, self.traits.sinks)

    @property
    def _unit(self) -> Any:
        """UNIT. Divided by its square, the larger factor of a large product stays a normal number."""
        return self.value(2.0**90 if self.traits.accumulator == FLOAT32 else 2.0**760)

    @property
    def _inverse_unit(self) -> Any:
        return 1 / self._unit

    @property
    def _large(self) -> Any:
        return self.value(LARGE_PRODUCT[self.traits.accumulator])

    @property
    def _entries(self) -> Elements:
        return Elements(self.traits.dtype)

    @property
    def _fp8(self) -> bool:
        return self.traits.fp8 is not None

    @property
    def _codes(self) -> Fp8:
        return Fp8(self.traits.kv_dtype, self.traits.dtype)

    @property
    def _sum(self) -> Reduction:
        return Reduction(add, self.traits.accumulator)


class Call(NamedTuple):
    inputs: Inputs
    out: Output
    """The call's own result, and not the partial ones of split-KV."""
    params: ScoreParams
    seqlens: SeqlenInfo


@dataclass(frozen=True)
class Overflow(PlainPath):
    """A whole warp calls these once its rows are stored."""

    @device
    def marked(self, row: Row, row_sum: Any, mine: bool) -> Row:
        """The row, which `exists` only if it must be redone. It must be `mine` for one lane alone."""
        return Row(row.batch, row.head, row.token, (row_sum != row_sum) & row.exists & row.live & mine, True)

    @device
    def quads_row(self, rows: tuple[Row, Row], row_sums: Registers) -> Row:
        """The first two lanes of each quad take one of an accumulator's rows each."""
        row, row_sum = (rows[1], row_sums[1]) if quad_lane() == 1 else (rows[0], row_sums[0])
        return self.marked(row, row_sum, quad_lane() < 2)

    @device
    def redo(self, call: Call, tile: WorkTile, row: Row) -> None:
        """Each lane gives a `marked` row of the tile."""
        self.redo_columns(call, tile, row, 0)

    @device
    def redo_columns(self, call: Call, tile: WorkTile, row: Row, column: int) -> None:
        """Where warps share a row, each has the `head_dim_v` of its traits, from `column` on."""
        if vote_any(row.exists):
            mine, theirs = registers(3, i32), registers(3, i32)
            mine[0], mine[1], mine[2] = row.exists, row.head, row.token
            syncwarp()
            for source in range(LANES):
                _shfl_idx(theirs, mine, source)
                if theirs[0]:
                    self._attend(call, tile, Row(tile.batch, theirs[1], theirs[2], True, True), column)
            syncwarp()

    @device
    def _attend(self, call: Call, tile: WorkTile, row: Row, column: int) -> None:
        """Its loops end on votes. One that ptxas took for divergent would cost the caller its uniform registers."""
        inputs, out, params, seqlens = call
        query = query_of(seqlens, tile, row.head, row.token - tile.q_start)
        keys = WorkTile(
            tile[0], divide(row.head, seqlens.group)[0], tile[2], tile[3], tile[4], tile[5], tile[6], tile[7]
        )
        columns = min(i32(out.head_dim_v - column), i32(self.head_dim_v))
        acc_o, missing = registers(self.lane_columns, self.value), registers(1, i32)
        fill(acc_o, self.lane_columns, 0)
        row_max, row_sum, empty, key, missing[0] = self.no_score(), self.value(0), True, query.first_key, -1
        while vote_any((key < query.end_key) & (row_sum == row_sum)):
            k, v, exists = self._cache.find(inputs, keys, key, missing)
            qk = self.dot(at(inputs.q, row.batch, row.head, row.token), k, inputs.head_dim if exists else 0)
            if self._fp8:
                qk = self._times(qk, self.value(scale_of(inputs.k_scale, keys.head)))
            score, _, admitted = self.score_of(qk, params, tile.batch, query, key)
            if admitted & exists:
                row_max, rescale, p = self.weigh(score, row_max)
                self.accumulate(acc_o, rescale, p, v + column * self._kv_size, columns)
                row_sum, empty = row_sum * rescale + p, False
            key = i32(key + 1)

        row_sum = self.value(1) if empty else row_sum
        share = self.sinks.share_of_keys(out, row, row_max.value, self.value(1), row_sum)
        if self._fp8:
            share *= self.value(scale_of(inputs.v_scale, keys.head))
        target = at(out.o, row.batch, row.head, row.token) + column * self._entries.size
        self.store(target, acc_o, share / row_sum, columns)
        if lane() == 0:
            self.sinks.store_lse(out, row, row_max.value, self.value(1), math.log(row_sum))
            if not empty:  # no statistics would serve, so the backward pass is told to take its plain path too
                log_sum = self.value(0 if row_sum > self.value(0) else math.nan)
                self.sinks.store_statistics(out, row, self.value(math.nan), log_sum)

    @property
    def _kv_size(self) -> int:
        return self.traits.kv_dtype.itemsize

    @property
    def _cache(self) -> KVCache:
        return KVCache(self.traits.paged)
