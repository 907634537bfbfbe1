"""A stable sort in NumPy. Its default sort is several times as quick as its stable one, so these fix its ties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.host_blocks import blocks_of
from numbakern.compiler import host

_CHUNK = 1 << 15
_POSITION_BITS = 32
_SHORTEST = 17
"""For shorter rows the stable sort is as quick."""
_MOST_COUNTED, _SAMPLE = 16, 1024
"""Up to so many distinct values get a counting sort, and a sample of this size shows whether to try."""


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
    if x.size >= host.WORTH_COMPILING and (groups := _groups_of_few(x)) is not None:
        return group(groups, None)
    if x.dtype.kind in "iu" and (order := _argsort_packed(x, x.min(), x.max())) is not None:
        return order
    order = np.ascontiguousarray(np.argsort(x))
    rows, lanes = x.reshape(-1, width), order.reshape(-1, width)
    step = max(_CHUNK // width, 1)
    for first in range(0, len(rows), step):
        _order_ties(rows[first : first + step], lanes[first : first + step])
    return order


def _groups_of_few(x: NDArray[Any]) -> NDArray[Any] | None:
    """A byte for each element that falls as its value rises, if there are few distinct values and none is NaN."""
    values = np.unique(x.flat[:: x.size // _SAMPLE | 1])
    if x.dtype.kind in "iu" and int(values[-1]) - int(values[0]) < _MOST_COUNTED:
        most = x.max()
        if int(most) - int(x.min()) < _MOST_COUNTED:  # one subtraction then does for all the comparisons
            return most.astype(np.uint8) - x.astype(np.uint8)
    groups = np.empty(x.shape, np.uint8)
    while len(values) <= _MOST_COUNTED and (values == values).all():
        for block in blocks_of(x, 2 * _CHUNK):
            part, ranks = x[block], groups[block]
            ranks[...] = 0
            for value in values[1:]:
                ranks += (part < value).view(np.uint8)
            if sum(np.count_nonzero(part == value) for value in values) < part.size:
                values = np.union1d(values, part)
                break
        else:
            return groups
    return None


def group(groups: NDArray[Any], x: NDArray[Any] | None) -> NDArray[Any]:
    """A counting sort along the last axis, by falling `groups`, of `x` or else of the positions."""
    if groups.size < host.WORTH_COMPILING:
        order = argsort(groups, True)
        return order if x is None else np.take_along_axis(x, order, -1)
    rows, result = groups.reshape(-1, groups.shape[-1]), np.empty(groups.shape, np.int64 if x is None else x.dtype)
    bits = result.view(dtypes.bits_of(result.dtype)).reshape(rows.shape)
    source = bits[:0] if x is None else x.view(bits.dtype).reshape(rows.shape)
    host.for_each(_distribute, len(rows), bits, rows, source, np.empty(int(rows.max()) + 1, np.int64))
    return result


def _distribute(i: int, result: Any, groups: Any, source: Any, cursors: Any) -> None:
    row, target, start = groups[i], result[i], 0
    for group in range(len(cursors) - 1, 0, -1):
        cursors[group], byte = start, np.uint8(group)
        for each in row:
            start += each == byte
    cursors[0] = start
    for k in range(len(row)):
        place = cursors[row[k]]
        target[place], cursors[row[k]] = source[i, k] if len(source) else k, place + 1


def _argsort_packed(x: NDArray[Any], least: Any, most: Any) -> NDArray[Any] | None:
    """Sort words that have an integer's offset from the least in their high bits, and its position in their low ones.

    In one row, an offset that does not fit loses its low bits. The result is None if that leaves many out of order.
    """
    width = x.shape[-1]
    position_bits = (width - 1).bit_length()
    bits = (int(most) - int(least)).bit_length() + position_bits
    lost = max(bits - 64, 0)
    if lost and x.ndim > 1:
        return None
    packed = np.subtract(
        x,
        least,
        out=np.empty(x.shape, np.uint32 if bits <= 32 else np.uint64),
        casting="unsafe",
        dtype=f"u{x.itemsize}",
    )
    for first in range(0, width, _CHUNK):
        part = packed[..., first : first + _CHUNK]
        if lost:
            part >>= lost
        part <<= position_bits
        part |= np.arange(first, first + part.shape[-1], dtype=packed.dtype)
    packed.sort()
    tied = np.zeros(width if lost else 0, bool)
    for first in range(0, len(tied), _CHUNK):
        part, marks = packed[first : first + _CHUNK + 1], tied[first : first + _CHUNK + 1]
        marks[1:] = (part[1:] ^ part[:-1]) >> position_bits == 0
        marks[:-1] |= marks[1:]
    packed &= (1 << position_bits) - 1
    order = packed.astype(np.int64) if bits <= 32 else packed.view(np.int64)
    if np.count_nonzero(tied) > width // 4:  # too many to sort again, but those of equal values are in order already
        chunks = (x[order[first : first + _CHUNK + 1]] for first in range(0, width, _CHUNK))
        return order if all((values[:-1] <= values[1:]).all() for values in chunks) else None
    if lost:
        positions = order[tied]
        order[tied] = positions[np.argsort(x[positions], kind="stable")]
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
    order.sort()
    order &= (1 << _POSITION_BITS) - 1


def _reversed(x: NDArray[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Values in the opposite order, but for NaN, which stays last."""
    return (np.invert if x.dtype.kind in "biu" else np.negative)(x, out=out, order="C")
