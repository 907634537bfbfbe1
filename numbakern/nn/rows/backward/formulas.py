"""The arithmetic of each gradient: what is summed along a row, and how an element's gradient follows from the sums.

`value` is an element of the row, and `weighted` is its cotangent times the weight.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device
from numbakern.ptx import arithmetic

SUMS = 4
SQUARES, PRODUCTS, VALUES, WEIGHTED = range(SUMS)
"""Places among the sums. Only `layer_norm` needs the last two."""
_SAFE = 1e18
"""A variance from its reciprocal up to it leaves room for the products with cotangents."""

_exp_single = device(lambda x: arithmetic.exp2(x * arithmetic.LOG2_E))
_exp_double, _rsqrt_double = device(lambda x: math.exp(x)), device(lambda x: 1.0 / math.sqrt(x))


class Factors(NamedTuple):
    """An element's norm is `(value - drift) * inverse`, and its gradient `(weighted - mean - norm * along) * gain`."""

    drift: float
    inverse: float
    mean: float
    along: float
    gain: float


@dataclass(frozen=True)
class Formula(Static):
    name: str
    dtype: DType

    @property
    def real(self) -> Any:
        return self.dtype.type

    @property
    def moments(self) -> bool:
        """Whether the values are the op's input, whose size must be measured. Otherwise they are its result."""
        return self.name not in ("softmax", "log_softmax")

    @property
    def centred(self) -> bool:
        return self.name == "layer_norm"

    @device
    def add(self, sums: Registers, value: float, weighted: float) -> None:
        sums[PRODUCTS] += weighted if self._logarithm else weighted * value
        if self.moments:
            sums[SQUARES] += value * value
        if self.centred:
            sums[VALUES] += value
            sums[WEIGHTED] += weighted

    @device
    def doubtful(self, sums: Registers, share: float, floor: float) -> bool:
        """Whether the squares left the safe range, or the mean swamps the spread. `share` is 1 over the width."""
        drift = sums[VALUES] * share
        variance = sums[SQUARES] * share - drift * drift + floor * floor
        return not (self.real(1 / _SAFE) < variance < self.real(_SAFE) and drift * drift <= variance)

    @device
    def factors(self, sums: Registers, share: float, scale: float, floor: float) -> Factors:
        """The values were multiplied by `scale`, a power of two."""
        zero, one, least = self.real(0), self.real(1), floor * scale
        if not self.moments:
            return Factors(zero, one, zero, sums[PRODUCTS], one)
        if self._euclidean:
            length = math.sqrt(sums[SQUARES])
            inverse = one / (least if length < least else length)
            return Factors(zero, inverse, zero, zero if length < least else sums[PRODUCTS] * inverse, inverse * scale)
        drift, mean = sums[VALUES] * share, sums[WEIGHTED] * share
        variance = sums[SQUARES] * share - drift * drift
        if variance <= zero and least * least < self._tiny and floor > zero:  # constant, and so large that eps is lost
            return Factors(zero, zero, mean, zero, one / floor)
        inverse = self._rsqrt((zero if variance < zero else variance) + least * least)
        return Factors(drift, inverse, mean, (sums[PRODUCTS] * share - drift * mean) * inverse, inverse * scale)

    @device
    def norm(self, factors: Factors, value: float) -> float:
        return (value - factors.drift if self.centred else value) * factors.inverse

    @device
    def gradient(self, factors: Factors, norm: float, weighted: float) -> float:
        if self._logarithm:
            return weighted - self._exp(norm) * factors.along
        if not self.moments:
            return norm * (weighted - factors.along)
        return ((weighted - factors.mean if self.centred else weighted) - norm * factors.along) * factors.gain

    @property
    def _logarithm(self) -> bool:
        return self.name == "log_softmax"

    @property
    def _euclidean(self) -> bool:
        return self.name == "normalize"

    @property
    def _tiny(self) -> Any:
        return np.finfo(self.dtype).tiny

    @property
    def _exp(self) -> Callable[[float], float]:
        return _exp_single if self.dtype == dtypes.FLOAT32 else _exp_double

    @property
    def _rsqrt(self) -> Callable[[float], float]:
        return arithmetic.rsqrt if self.dtype == dtypes.FLOAT32 else _rsqrt_double
