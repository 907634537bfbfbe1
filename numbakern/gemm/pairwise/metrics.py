"""The metrics in float64 on the CPU, a block of pairs at a time.

    sqeuclidean = ‖x - y‖²     euclidean = ‖x - y‖     dot = x·y     cosine = 1 - x·y / (‖x‖ ‖y‖) = ‖x̂ - ŷ‖² / 2

The last form of the cosine, with unit vectors, does not cancel, and gives exactly 0 for equal points.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import FLOAT32, FLOAT64, DType
from numbakern.compiler import host

Floats = NDArray[np.float64]

_BLOCK = 1 << 17
"""Elements of a temporary, which then stays in the CPU's cache."""
_BLOCK_COLUMNS = 1024
_FEW_DIMENSIONS, _FEW_POINTS = 2, 6
"""With no more, differences cost less than a product."""
_FEW_DIRECTIONS = 32
"""With no more points on one side, unit vectors cost more than the product."""
_SHORT_POINTS = 8
"""With up to so many coordinates, one compiled pass is quicker than NumPy's several."""
_UNDERFLOW = 2.0**-960


def widened(points: NDArray[Any], metric: str) -> Floats:
    """The points in float64. For the cosine they are unit vectors, or NaN where a point has no direction."""
    wide = points.astype(np.float64, copy=False)
    if metric != "cosine":
        return wide
    if not wide.shape[-1]:
        return np.full((*wide.shape[:-1], 1), np.nan)
    units = np.empty(wide.shape)
    rows = np.ascontiguousarray(wide).reshape(-1, wide.shape[-1])
    host.for_each(_normalise, len(rows), units.reshape(rows.shape), rows, rows.view(np.int64))
    return units


def paired(x: NDArray[Any], y: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any], metric: str) -> Floats:
    """The metric of each of the `rows` of x and its entry among the `columns` of y, term by term."""
    if metric == "cosine" or not all(
        each.dtype in (FLOAT32, FLOAT64) and each.flags.c_contiguous and each.flags.aligned for each in (x, y)
    ):
        x, y = widened(x[rows], metric), widened(y[columns], metric)
        rows = columns = np.arange(len(rows))
    sums = np.empty(len(rows))
    host.for_each(_score, len(sums), sums, x, y, rows, columns, np.array([metric == "dot"]))
    return sums if metric == "dot" else _from_squares(sums, metric)


def blocks(x: NDArray[Any], y: NDArray[Any], metric: str, dtype: DType) -> Iterator[tuple[slice, slice, Floats]]:
    """`(rows, columns, distances)` for each block of the M×N matrix. A row's columns come in rising order.

    They are accurate beyond the rounding to `dtype`, or to a few units in the last place if that is float64.
    """
    if not len(x):
        return
    width = max(min(len(y), max(_BLOCK_COLUMNS, _BLOCK // max(len(x), x.shape[1]))), 1)
    height = max(min(_BLOCK // width, 8 * _BLOCK // max(x.shape[1], 1)), 1)
    by_product = x.shape[1] > _FEW_DIMENSIONS and min(len(x), len(y)) > _FEW_POINTS
    for j in range(0, len(y), width):
        columns = slice(j, j + width)
        if metric == "cosine" and min(len(x), len(y)) <= _FEW_DIRECTIONS:
            for rows in (slice(i, i + height) for i in range(0, len(x), height)):
                yield rows, columns, _cosines(*(each.astype(FLOAT64, copy=False) for each in (x[rows], y[columns])))
            continue
        b = widened(y[columns], metric)
        expanded = _Expanded(b, 2.0**-3 if dtype == FLOAT64 else 2.0**-19) if by_product and metric != "dot" else None
        for i in range(0, len(x), height):
            rows = slice(i, i + height)
            a = widened(x[rows], metric)
            if metric == "dot":
                yield rows, columns, a @ b.T
                continue
            squares, limits = expanded(a) if expanded else (np.empty((len(a), len(b))), np.full((len(a), 1), np.inf))
            host.for_each(_recompute, len(a), squares, limits, a, b)
            yield rows, columns, _from_squares(squares, metric)


def _cosines(x: Floats, y: Floats) -> Floats:
    """By the definition, and from unit vectors only for the points of a pair that cancels or leaves the range."""
    if len(x) > len(y):  # NumPy's loops are slow along a short last axis
        return _cosines(y, x).T
    if 0 < x.shape[1] <= _SHORT_POINTS:
        distances = np.empty((len(y), len(x)))
        host.for_each(_short_cosines, len(y), distances, y, widened(x, "cosine"))
        if distances.min() > 2.0**-60:  # no pair is parallel, and no point leaves the range
            return distances.T
    x_norms, y_norms = (_squared_norms(each) for each in (x, y))
    distances = x @ y.T
    for norms in (x_norms[:, None], y_norms):
        norms[(norms < _UNDERFLOW) | (norms > 1 / _UNDERFLOW)] = np.nan
        distances /= np.sqrt(norms)
    doubtful = ~(np.minimum(np.subtract(1, distances, out=distances), 2, out=distances) > 2.0**-4)
    rows, columns = (np.flatnonzero(doubtful.any(axis)) for axis in (1, 0))
    if len(rows):
        squares, a, b = np.empty((len(rows), len(columns))), widened(x[rows], "cosine"), widened(y[columns], "cosine")
        host.for_each(_recompute, len(a), squares, np.full((len(a), 1), np.inf), a, b)
        distances[np.ix_(rows, columns)] = _from_squares(squares, "cosine")
    return distances


class _Expanded:
    """Squared distances to the points y, by a product about their centre."""

    def __init__(self, y: Floats, doubt: float) -> None:
        self.doubt = doubt
        self.centre = np.nan_to_num(np.median(y[:: max(len(y) // 8, 1)], 0), nan=0, posinf=0, neginf=0)
        self.extended = self._extended(y, -2, 1)

    def _extended(self, points: Floats, factor: float, place: int) -> Floats:
        """The centred points times `factor`, and two more columns: their squared norms at `place`, and ones."""
        extended, order = np.empty((len(points), points.shape[1] + 2)), np.array([factor, place], float)
        host.for_each(_extend, len(points), extended, points, self.centre, order)
        return extended

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        """The squares, and for each row the limit above which they have not cancelled.

        A pair cancels only if its norms are alike, so one norm bounds the error.
        """
        extended = self._extended(x, 1, 0)
        norms, squares = extended[:, -2:-1], extended @ self.extended.T
        return squares, np.where(norms < 2.0**1020, self.doubt * norms + _UNDERFLOW, np.inf)


def _extend(i: int, extended: Any, points: Any, centre: Any, order: Any) -> None:
    row, point, factor, norm = extended[i], points[i], order[0], 0.0
    for k in range(min(len(row), len(point), len(centre))):
        value = point[k] - centre[k]
        row[k], norm = factor * value, norm + value * value
    row[-2], row[-1] = (1.0, norm) if order[1] else (norm, 1.0)


def _score(i: int, keys: Any, x: Any, y: Any, rows: Any, columns: Any, dot: Any) -> None:
    point, other, total = x[rows[i]], y[columns[i]], 0.0
    if dot[0]:
        for k in range(min(len(point), len(other))):
            total += np.float64(point[k]) * other[k]
    else:
        for k in range(min(len(point), len(other))):
            total += (np.float64(point[k]) - other[k]) ** 2
    keys[i] = total


def _short_cosines(i: int, distances: Any, points: Any, units: Any) -> None:
    point, norm = points[i], 0.0
    for value in point:
        norm += value * value
    inverse = 1 / math.sqrt(norm) if _UNDERFLOW < norm < 1 / _UNDERFLOW else math.nan
    for j in range(len(units)):
        total, other = 0.0, units[j]
        for k in range(min(len(point), len(other))):
            total += (point[k] * inverse - other[k]) ** 2
        distances[i, j] = 2.0 if total > 4 else total / 2


def _recompute(i: int, squares: Any, limits: Any, x: Any, y: Any) -> None:
    """Term by term, the squares of row i that are not above its limit."""
    limit, point = limits[i, 0], x[i]
    for j in range(len(y)):
        if not squares[i, j] > limit:
            total, other = 0.0, y[j]
            for k in range(min(len(point), len(other))):
                total += (point[k] - other[k]) * (point[k] - other[k])
            squares[i, j] = total


def _normalise(i: int, units: Any, points: Any, bits: Any) -> None:
    """Dividing by the largest coordinate first keeps the squares in range. It is sought among the bits, as SIMD can."""
    unit, point, most, total = units[i], points[i], 0, 0.0
    for word in bits[i]:
        most = max(most, word & 2**63 - 1)
    largest = np.int64(most).view(np.float64)
    for k in range(min(len(unit), len(point))):
        unit[k] = point[k] / largest
    for value in unit:
        total += value * value
    inverse = 1 / math.sqrt(total)
    for k in range(len(unit)):
        unit[k] *= inverse


def _squared_norms(points: Floats) -> Floats:
    return np.einsum("...d,...d->...", points, points)


def _from_squares(squares: Floats, metric: str) -> Floats:
    """In place."""
    if metric == "cosine":
        return np.minimum(np.multiply(squares, 0.5, out=squares), 2, out=squares)
    return np.sqrt(squares, out=squares) if metric == "euclidean" else squares
