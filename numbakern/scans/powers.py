"""Carrying a state over many tokens at once, by a power of its decay.

The power may overflow or vanish though the state that it multiplies does not: a zero stays zero however much it
grows. Such a power is applied as four equal factors, each of them finite.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device


class Power(NamedTuple):
    """`factor * root**4`. As a rule the root is 1."""

    factor: float
    root: float


@dataclass(frozen=True)
class Powers(Static):
    dtype: DType

    @device
    def of(self, decay: float, tokens: int) -> Power:
        whole = math.pow(decay, self._real(tokens))
        return self.split(whole, math.pow(abs(decay), self._real(tokens) * self._real(0.25)))

    @device
    def split(self, whole: float, root: float) -> Power:
        """From a power as plain arithmetic gives it, and its fourth root."""
        if self._least <= abs(whole) <= self._greatest:
            return Power(whole, self._real(1))
        return Power(math.copysign(self._real(1), whole), self._greatest if root > self._greatest else root)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _least(self) -> Any:
        return np.finfo(self.dtype).tiny

    @property
    def _greatest(self) -> Any:
        return np.finfo(self.dtype).max


@device
def times(value: float, power: Power) -> float:
    return value * power.root * power.root * power.root * power.root * power.factor
