"""From products to scores: scaled, capped, passed through `score_mod`, and masked, in that order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from numbakern.attention.addressing import Heads, clamp, row_of
from numbakern.attention.flash.sequences import Query
from numbakern.attention.flash.variants import Features
from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    instruction,
    part,
    registers,
    unrolled,
)
from numbakern.compiler.parameters import I64, Scalar
from numbakern.compiler.user.gpu import on_device
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E, exp2, reciprocal
from numbakern.ptx.warp import lane, vote_any
from numbakern.tiles.elements import Elements, scalar

_LOWEST = float(np.finfo(np.float32).min)
_SERIES_BOUND = 0.125
_multiply_float64 = instruction("mul.rn.f64 $0, $1, $2;", "d d", "d", pure=True)


class Scoring(NamedTuple):
    scale: Scalar
    """Divided by the cap, if there is one."""
    cap: Scalar
    mask: Heads
    mask_key_stride: I64


@device
def _tanh(x: float) -> float:
    """In float32. `tanh.approx` has 11 bits, which a cap of 50 would turn into an error of 2% in a weight."""
    square = x * x
    series = x + x * square * (f32(-1 / 3) + f32(2 / 15) * square)
    quotient = f32(1) - f32(2) * reciprocal(f32(1) + exp2(x * (f32(2) * LOG2_E)))
    return series if abs(x) < f32(_SERIES_BOUND) else quotient


@dataclass(frozen=True)
class Scores(Static):
    """For a warp's 16 rows by `keys`, laid out as a tensor core's accumulator. `modify` suits any layout."""

    features: Features
    keys: int = 0

    @property
    def value(self) -> Any:
        return self.features.accumulator.type

    @device
    def unit(self, scoring: Scoring) -> float:
        """What a finished score must still be multiplied by."""
        return self.value(1) if self._prescaled else scalar(scoring.scale, self.value)

    @device
    def finish(self, scores: Registers, scoring: Scoring, batch: int, queries: tuple[Query, Query], key: int) -> None:
        """Turn a tile of products into scores. Only a tile on an edge of the visible keys pays for the limits."""
        column = i32(key + 2 * (lane() & 3))
        if self._prescaled:
            for half in unrolled(2):
                for i in unrolled(self.keys // 8):
                    for j in unrolled(2 // self.run):
                        self.modify(
                            part(scores, 4 * i + 2 * half + j), scoring, batch, queries[half], column + 8 * i + j
                        )
        edge = key + self.keys > min(queries[0].end_key, queries[1].end_key)
        if self._windowed:
            edge |= key < max(queries[0].first_key, queries[1].first_key)
        if vote_any(edge):
            for half in unrolled(2):
                first, end = i32(queries[half].first_key - column), i32(queries[half].end_key - column)
                for i in unrolled(self.keys // 4):
                    offset, at = i32(8 * (i >> 1) + (i & 1)), 4 * (i >> 1) + 2 * half + (i & 1)
                    hidden = (offset >= end) | (offset < first) if self._windowed else offset >= end
                    scores[at] = f32(-math.inf) if hidden else scores[at]

    @property
    def run(self) -> int:
        return self.features.mask_run

    @device
    def modify(self, scores: Registers, scoring: Scoring, batch: int, query: Query, key: int) -> None:
        """All but the limits, for `run` neighbouring keys. Keys past the limit stand in for the last before it."""
        inside = clamp(key, 0, query.end_key - 1 & -self.run)
        if self._masked:
            entries = registers(self.run, self._mask.value)
            step = self._mask.size if self.run > 1 else scoring.mask_key_stride
            self._mask.load(entries, row_of(scoring.mask, batch, query.head, query.token) + inside * step)
        for i in unrolled(self.run):
            score = self.bend(scores[i], scoring)[0]
            if self._has_score_mod:
                score = self.value(
                    self._score_mod(score, i32(batch), i32(query.head), i32(query.position), i32(inside + i))
                )
            scores[i] = self._apply_mask(score, entries[i]) if self._masked else score

    @device
    def bend(self, product: Any, scoring: Scoring) -> tuple[Any, Any]:
        """A product scaled, if that comes first, and capped; and the slope of the cap there.

        No multiplication may fuse with an addition that follows. The backward pass must find the very same bits,
        since one unit in the last place of a huge score is a large factor in its weight.
        """
        score = self._multiply(product, scalar(scoring.scale, self.value)) if self._prescaled else product
        if self._capped:
            bent = self._tanh(score)
            return self._multiply(scalar(scoring.cap, self.value), bent), self.value(1) - bent * bent
        return score, self.value(1)

    @device
    def _apply_mask(self, score: float, entry: Any) -> float:
        if self._boolean:
            return score if entry else self.value(-math.inf)
        if self._narrows:  # a finite entry must stay finite
            return score + self.value(_LOWEST if -math.inf < entry < _LOWEST else entry)
        return score + self.value(entry)

    @property
    def _prescaled(self) -> bool:
        return self.features.prescaled

    @property
    def _windowed(self) -> bool:
        return self.features.windowed

    @property
    def _capped(self) -> bool:
        return self.features.capped

    @property
    def _masked(self) -> bool:
        return self.features.mask is not None

    @property
    def _boolean(self) -> bool:
        return self._mask.dtype == dtypes.BOOL

    @property
    def _narrows(self) -> bool:
        return self._mask.size > self.features.accumulator.itemsize

    @property
    def _has_score_mod(self) -> bool:
        return self.features.score_mod is not None

    @property
    def _mask(self) -> Elements:
        assert self.features.mask is not None
        return Elements(self.features.mask, self.run)

    @property
    def _multiply(self) -> Callable[[float, float], float]:
        return _multiply_float64 if self.features.accumulator == dtypes.FLOAT64 else exact.multiply

    @property
    def _tanh(self) -> Callable[[float], float]:
        return math.tanh if self.features.dtype not in dtypes.HALVES else _tanh

    @cached_property
    def _score_mod(self) -> Callable[..., Any]:
        assert self.features.score_mod is not None
        return on_device(self.features.score_mod)
