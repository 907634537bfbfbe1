"""From q · k to a score: scaled, capped, passed through `score_mod`, and masked, in that order.

An overflow must not pass for a hidden key, nor for a score that the cap saturates. So an infinite score becomes NaN
before it is modified. Where none is modified, the epilogue gives NaN to a row whose visible scores are all -inf.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbakern.attention.problem import ScoreParams, Traits
from numbakern.attention.scheduler import Query, clamp
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, unrolled
from numbakern.compiler.user.gpu import on_device
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E, exp2, reciprocal
from numbakern.ptx.warp import vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column
from numbakern.tiles.elements import Elements, scalar

_LOWEST = float(np.finfo(np.float32).min)
_SERIES_BOUND = 0.125


@device
def _tanh(x: float) -> float:
    """tanh in float32. `tanh.approx` has 11 bits, which a cap of 50 would turn into an error of 2% in p."""
    square = x * x
    series = x + x * square * (f32(-1 / 3) + f32(2 / 15) * square)
    quotient = f32(1) - f32(2) * reciprocal(f32(1) + exp2(x * (f32(2) * LOG2_E)))
    return series if abs(x) < f32(_SERIES_BOUND) else quotient


@dataclass(frozen=True)
class WithTraits(Static):
    """A part of a kernel that has each attribute of the call's `traits` as a constant of its own."""

    traits: Traits

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "traits"), name)

    @property
    def value(self) -> Any:
        """The scalar type of scores and sums."""
        return self.traits.accumulator.type


@dataclass(frozen=True)
class Mask(WithTraits):
    """`apply` takes a warp's accumulator `s`, of 16 rows by `block_n`. The other methods suit any layout."""

    block_n: int = 0

    @property
    def S(self) -> Accumulator:
        return Accumulator(16, self.block_n)

    @device
    def softmax_scale(self, params: ScoreParams) -> float:
        """What a finished score must still be multiplied by."""
        return self.value(1) if self.prescaled else scalar(params.scale, self.value)

    @device
    def apply(self, s: Registers, params: ScoreParams, batch: int, queries: tuple[Query, Query], key: int) -> None:
        """Finish the scores of the keys from `key` on. Only a tile on an edge pays for causal, window and lengths."""
        column = i32(key + fragment_column())
        if self.prescaled:
            for row in unrolled(2):
                for i in unrolled(self.block_n // 8):
                    for j in unrolled(2 // self.mask_vector):
                        self.modify(part(s, 4 * i + 2 * row + j), params, batch, queries[row], column + 8 * i + j)
        edge = key + self.block_n > min(queries[0].end_key, queries[1].end_key)
        if self.windowed:
            edge |= key < max(queries[0].first_key, queries[1].first_key)
        if vote_any(edge):
            for row in unrolled(2):
                first, end = i32(queries[row].first_key - column), i32(queries[row].end_key - column)
                for slot in unrolled(self.S.thread_columns):
                    offset, i = i32(self.S.column_offset(slot)), self.S.index(row, slot)
                    hidden = (offset >= end) | (offset < first) if self.windowed else offset >= end
                    s[i] = f32(-math.inf) if hidden else s[i]

    @device
    def modify(self, s: Registers, params: ScoreParams, batch: int, query: Query, key: int) -> None:
        """All but those limits, for `mask_vector` neighbouring keys. Those past the end stand in for the last."""
        inside = clamp(key, 0, query.end_key - 1 & -self.mask_vector)
        if self._masked:
            entries = registers(self.mask_vector, self._mask.value)
            stride = self._mask.size if self.mask_vector > 1 else params.mask.strides[3]
            self._mask.load(entries, at(params.mask, batch, query.head, query.token) + inside * stride)
        for i in unrolled(self.mask_vector):
            score = self.scaled(s[i], params)
            score = self.cap(score + score * self.value(0) if self.modified else score, params)[0]
            if self._has_score_mod:
                score = self.value(
                    self._score_mod(score, i32(batch), i32(query.head), i32(query.position), i32(inside + i))
                )
            s[i] = self._apply_mask(score, entries[i]) if self._masked else score

    @device
    def scaled(self, qk: Any, params: ScoreParams) -> Any:
        """q · k scaled, if that comes first.

        No multiplication here or in `cap` may fuse with an addition that follows. The backward pass must find the very
        same bits, since one unit in the last place of a huge score is a large factor in its p.
        """
        return self._multiply(qk, scalar(params.scale, self.value)) if self.prescaled else qk

    @device
    def cap(self, score: Any, params: ScoreParams) -> tuple[Any, Any]:
        """The capped score, and the derivative of the softcap there."""
        if self.capped:
            tanh = self._tanh(score)
            return self._multiply(scalar(params.softcap, self.value), tanh), self.value(1) - tanh * tanh
        return score, self.value(1)

    @device
    def _apply_mask(self, score: float, entry: Any) -> float:
        if self._boolean:
            return score if entry else self.value(-math.inf)
        if self._narrows:  # a finite entry must stay finite
            return score + self.value(_LOWEST if -math.inf < entry < _LOWEST else entry)
        return score + self.value(entry)

    @property
    def _masked(self) -> bool:
        return self.traits.mask is not None

    @property
    def _boolean(self) -> bool:
        return self._mask.dtype == dtypes.BOOL

    @property
    def _narrows(self) -> bool:
        return self._mask.size > self.traits.accumulator.itemsize

    @property
    def _has_score_mod(self) -> bool:
        return self.traits.score_mod is not None

    @property
    def _mask(self) -> Elements:
        assert self.traits.mask is not None
        return Elements(self.traits.mask, self.mask_vector)

    @property
    def _multiply(self) -> Callable[[float, float], float]:
        return exact.multiply_float64 if self.traits.accumulator == dtypes.FLOAT64 else exact.multiply

    @property
    def _tanh(self) -> Callable[[float], float]:
        return math.tanh if self.traits.dtype not in dtypes.HALVES else _tanh

    @cached_property
    def _score_mod(self) -> Callable[..., Any]:
        assert self.traits.score_mod is not None
        return on_device(self.traits.score_mod)
