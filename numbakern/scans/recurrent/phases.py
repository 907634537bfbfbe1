"""Mamba-3's angles, to the full precision of their dtype."""

import math
from dataclasses import dataclass
from typing import Any

from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device


@dataclass(frozen=True)
class Phases(Static):
    dtype: DType

    @device
    def wrap(self, phase: float) -> float:
        """Modulo 2π."""
        return phase - self._real(math.tau) * self._floor(phase * self._real(1 / math.tau))

    @device
    def rotate(self, first: float, second: float, phase: float) -> tuple[float, float]:
        # In half turns, since `sin` and `cos` keep a table on the stack for huge arguments.
        half_turns = phase * self._real(1 / math.pi)
        if self._double:
            sine, cosine = libdevice.sinpi(half_turns), libdevice.cospi(half_turns)
        else:
            sine, cosine = libdevice.sinpif(half_turns), libdevice.cospif(half_turns)
        return first * cosine - second * sine, first * sine + second * cosine

    @device
    def _floor(self, x: float) -> float:
        return libdevice.floor(x) if self._double else libdevice.floorf(x)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _double(self) -> bool:
        return self.dtype == dtypes.FLOAT64
