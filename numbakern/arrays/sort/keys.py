"""Radix keys: signed integers that order as the values do, with the significant bits at the top."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.arrays.sort.params import RADIX, Order, Sorted, key_dtype
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device, i32
from numbakern.ptx.bits import prmt
from numbakern.tiles.elements import Elements

_INT64 = Elements(dtypes.INT64)


@device
def emit_index(out: Sorted, slot: int, row_start: int, index: int) -> None:
    label = _INT64.read(out.labels + (row_start + index) * _INT64.size) if out.labels else index
    _INT64.write(out.indices + slot * _INT64.size, label)


@dataclass(frozen=True)
class Keys(Static):
    """The keys of `dtype`. Its values move as `raw` integers, so that -0.0 and each NaN keep their bits."""

    dtype: DType

    @property
    def key(self) -> Any:
        return key_dtype(self.dtype).type

    @property
    def raw(self) -> Elements:
        return Elements(np.dtype(f"i{self.dtype.itemsize}"))

    @property
    def shared(self) -> Elements:
        return Elements(key_dtype(self.dtype), 1, "shared")

    @property
    def width(self) -> int:
        return 8 * key_dtype(self.dtype).itemsize

    @property
    def lowest(self) -> Any:
        return self.key(np.iinfo(self.key).min)

    @property
    def highest(self) -> Any:
        return ~self.lowest

    @device
    def of(self, raw: int, order: Order) -> int:
        """Both zeros have one key, and so have all NaN."""
        key = self.key(raw << self._shift)
        if self._floating:
            magnitude = self.key(key & self.highest)
            key = self.key(((self.key(-magnitude) if key < 0 else magnitude) ^ order.flip) & order.keep)
            return self.key(order.nan) if magnitude > self._infinity else key
        return self.key(key ^ order.flip ^ self._bias)

    @device
    def digit(self, key: int, shift: int) -> int:
        """The byte at `shift`, of the key as an unsigned number."""
        if self.width == 32:
            return i32(prmt(key ^ self.lowest, 0, 0x4440 + (shift >> 3)))
        return i32(prmt(key, (key ^ self.lowest) >> 32, shift >> 3) & RADIX - 1)

    @device
    def emit(self, out: Sorted, slot: int, raw: int, row_start: int, index: int) -> None:
        """Write element number `slot` of the results, which was at `index` in the row that starts at `row_start`."""
        if out.values:
            self.raw.write(out.values + slot * self.raw.size, raw)
        if out.indices:
            emit_index(out, slot, row_start, index)

    @property
    def _shift(self) -> int:
        return self.width - 8 * self.dtype.itemsize

    @property
    def _infinity(self) -> Any:
        return self.key(int(np.array(np.inf, self.dtype).view(self.raw.dtype)) << self._shift)

    @property
    def _floating(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def _bias(self) -> Any:
        return self.lowest if self.dtype.kind in "bu" else self.key(0)


@device
def _real_before(a: Any, b: Any) -> bool:
    return (a < b) | ((b != b) & (a == a))


@device
def _complex_before(a: Any, b: Any) -> bool:
    """NumPy's order, which is R + Rj, R + NaNj, NaN + Rj, NaN + NaNj."""
    first, second = 2 * (a.real != a.real) + (a.imag != a.imag), 2 * (b.real != b.real) + (b.imag != b.imag)
    if first != second:
        return first < second
    return a.real < b.real or (not b.real < a.real and a.imag < b.imag)


def precedes(dtype: DType) -> Callable[[Any, Any], bool]:
    """The same ascending order, as a comparison of two values."""
    return _complex_before if dtype.kind == "c" else _real_before
