"""A stable sort in NumPy. Its default sort is several times as quick as its stable one, so these mend its ties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes

_CHUNK = 1 << 15
_POSITION_BITS = 32
_SHORTEST = 17
"""For shorter rows the stable sort is as quick."""


def sort(x: NDArray[Any], descending: bool) -> NDArray[Any]:
    """Along the last axis. Only zeros and NaN can be equal and yet differ in their bits."""
    if x.dtype == dtypes.BFLOAT16 or x.dtype == dtypes.FLOAT16 or (x.dtype.kind == "c" and descending):
        return np.take_along_axis(x, argsort(x, descending), -1)
    if x.dtype.kind == "c":
        return np.sort(x, kind="stable")
    y = _reversed(x) if descending else np.array(x, order="C")
    y.sort(kind="stable" if y.itemsize == 1 else None)
    if descending:
        _reversed(y, y)
    if y.dtype.kind == "f" and y.size:
        if not x.all():
            y[y == 0] = x[x == 0]
        if np.isnan(y[..., -1]).any():
            y[np.isnan(y)] = x[np.isnan(x)]
    return y


def argsort(x: NDArray[Any], descending: bool) -> NDArray[Any]:
    """Along the last axis."""
    x = x.astype(dtypes.computed_as(x.dtype), copy=False)
    width = x.shape[-1]
    x = _reversed(x) if descending else x
    if x.dtype.kind == "c" or x.itemsize <= 2 or not x.size or not _SHORTEST <= width < 1 << _POSITION_BITS - 1:
        return np.argsort(x, kind="stable")
    if x.dtype.kind in "iu" and int(x.max()) - int(least := x.min()) < 1 << _POSITION_BITS - 1:
        order = np.subtract(x, least, out=np.empty(x.shape, np.int64), casting="unsafe")
        order <<= _POSITION_BITS
        order |= np.arange(width, dtype=np.int32)
        return _positions(order)
    order = np.ascontiguousarray(np.argsort(x))
    rows, lanes = x.reshape(-1, width), order.reshape(-1, width)
    step = max(_CHUNK // width, 1)
    for first in range(0, len(rows), step):
        _order_ties(rows[first : first + step], lanes[first : first + step])
    return order


def _order_ties(x: NDArray[Any], order: NDArray[Any]) -> None:
    """Number each run of equal values, and sort the positions with those numbers in their high bits."""
    width = x.shape[1]
    starts = np.ones(x.shape, bool)
    for first in range(0, width - 1, _CHUNK):
        chosen = order[:, first : first + _CHUNK + 1]
        values = x[0][chosen] if len(x) == 1 else x.reshape(-1)[chosen + np.arange(0, x.size, width)[:, None]]
        starts[:, first + 1 : first + _CHUNK + 1] = (values[:, 1:] != values[:, :-1]) & (values == values)[:, :-1]
    if starts.all():
        return
    runs = np.zeros((len(x), 1), np.int64)
    for first in range(0, width, _CHUNK):
        runs = runs[:, -1:] + np.cumsum(starts[:, first : first + _CHUNK], axis=1)
        order[:, first : first + _CHUNK] |= runs << _POSITION_BITS
    _positions(order)


def _positions(packed: NDArray[Any]) -> NDArray[Any]:
    """Sort in place what has a key in its high bits and a position in its low ones, and keep the positions."""
    packed.sort()
    packed &= (1 << _POSITION_BITS) - 1
    return packed


def _reversed(x: NDArray[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Values in the opposite order, but for NaN, which stays last."""
    return (np.invert if x.dtype.kind in "biu" else np.negative)(x, out=out, order="C")
