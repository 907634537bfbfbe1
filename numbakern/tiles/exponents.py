"""Products of floats that keep their exponent apart, for scans and reductions that multiply out of order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device, f32, i32, i64, reinterpret

_SATURATED = 2**29
"""Exponents stop here, so that the sum of two fits in an int32."""


@dataclass(frozen=True)
class Exponents(Static):
    """Floats with an exponent of their own, `mantissa * 2**exponent`, whose products neither overflow nor vanish.

    Scaling by a power of two is exact, so these products round just as plain ones do. Zeros, infinities and NaNs stay
    in the mantissa. `dtype` is float32, float64 or complex. A complex number has one exponent, that of its larger part.
    """

    dtype: DType

    @device
    def frexp(self, value: Any) -> tuple[Any, int]:
        """The mantissa is from 1 to 4 in size. That of a subnormal number is less, until it is split again."""
        field = self._field(value.real)
        if self._complex:
            field = max(field, self._field(value.imag))
        exponent = i32(min(field, i32(2 * self._bias - 1)) - self._bias)
        return self.times(value, self._power(-exponent)), exponent

    @device
    def normalize(self, mantissa: Any, exponent: int) -> tuple[Any, int]:
        mantissa, more = self.frexp(mantissa)
        return mantissa, max(min(i32(exponent + more), i32(_SATURATED)), i32(-_SATURATED))

    @device
    def ldexp(self, mantissa: Any, exponent: int) -> Any:
        third, rest = self._factors(exponent)
        return self.times(self.times(self.times(mantissa, third), third), rest)

    @device
    def multiply(self, value: Any, mantissa: Any, exponent: int) -> Any:
        """A plain `value` times a normalized number, which may be real where the value is complex."""
        third, rest = self._factors(exponent)
        return (value * third * third) * self.times(mantissa, rest)

    @device
    def _factors(self, exponent: int) -> tuple[float, float]:
        """Finite powers of two with `third * third * rest = 2**exponent`, as far as any float could tell."""
        exponent = max(min(i32(exponent), i32(self._reach)), i32(-self._reach))
        third = i32(i32(exponent * 85) >> 8)
        return self._power(third), self._power(exponent - 2 * third)

    @device
    def _field(self, value: float) -> int:
        if self._double:
            return i32(reinterpret(value, i64) >> 52 & 0x7FF)
        return i32(reinterpret(value, i32) >> 23 & 0xFF)

    @device
    def _power(self, exponent: int) -> float:
        if self._double:
            return reinterpret(i64(exponent + 1023) << 52, np.float64)
        return reinterpret(i32(exponent + 127 << 23), f32)

    @device
    def times(self, value: Any, power: float) -> Any:
        if self._complex:
            return complex(value.real * power, value.imag * power)
        return value * power

    @property
    def _complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def _double(self) -> bool:
        return np.finfo(self.dtype).bits == 64

    @property
    def _bias(self) -> int:
        return 1023 if self._double else 127

    @property
    def _reach(self) -> int:
        """An exponent that takes the least float past the greatest."""
        return 2400 if self._double else 300
