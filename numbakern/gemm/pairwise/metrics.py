"""The metrics in float64 on the CPU, a block of pairs at a time.

    sqeuclidean = ‖x - y‖²     euclidean = ‖x - y‖     dot = x·y     cosine = 1 - x·y / (‖x‖ ‖y‖) = ‖x̂ - ŷ‖² / 2

The last form of the cosine, with unit vectors, does not cancel, and gives exactly 0 for equal points.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import FLOAT64, INT64, DType
from numbakern.base.functions import UserFunction
from numbakern.compiler import host
from numbakern.compiler.kinds import ArrayKind, ScalarKind

Floats = NDArray[np.float64]

_BLOCK = 1 << 17
"""Elements of a temporary, which then stays in the CPU's cache."""
_BLOCK_COLUMNS = 1024
_FEW_DIMENSIONS, _FEW_POINTS = 2, 6
"""With no more, differences cost less than a product."""
_UNDERFLOW = 2.0**-960


def widened(points: NDArray[Any], metric: str) -> Floats:
    """The points in float64. For the cosine they are unit vectors, or NaN where a point has no direction."""
    wide = points.astype(np.float64, copy=False)
    if metric != "cosine":
        return wide
    if not wide.shape[-1]:
        return np.full((*wide.shape[:-1], 1), np.nan)
    units = np.empty(wide.shape)
    _for_each_row(_normalise, units.reshape(-1, wide.shape[-1]), wide.reshape(-1, wide.shape[-1]))
    return units


def paired(x: Floats, y: Floats, metric: str) -> Floats:
    """The metric of each row of x and the same row of y, term by term. Both are `widened`, and they broadcast."""
    return np.einsum("...d,...d->...", x, y) if metric == "dot" else _from_squares(_squared_norms(x - y), metric)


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
        b = widened(y[columns], metric)
        expanded = _Expanded(b, 2.0**-3 if dtype == FLOAT64 else 2.0**-19) if by_product and metric != "dot" else None
        for i in range(0, len(x), height):
            rows = slice(i, i + height)
            a = widened(x[rows], metric)
            if metric == "dot":
                yield rows, columns, a @ b.T
                continue
            squares, limits = expanded(a) if expanded else (np.empty((len(a), len(b))), np.full((len(a), 1), np.inf))
            _for_each_row(_recompute, squares, limits, a, b)
            yield rows, columns, _from_squares(squares, metric)


class _Expanded:
    """Squared distances to the points y, by a product about their centre."""

    def __init__(self, y: Floats, doubt: float) -> None:
        self.doubt = doubt
        self.centre = np.nan_to_num(np.median(y[:: max(len(y) // 8, 1)], 0), nan=0, posinf=0, neginf=0)
        centred = y - self.centre
        self.extended = np.column_stack([-2 * centred, np.ones(len(y)), _squared_norms(centred)])

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        """The squares, and for each row the limit above which they have not cancelled.

        A pair cancels only if its norms are alike, so one norm bounds the error.
        """
        centred = x - self.centre
        norms = _squared_norms(centred)[:, None]
        squares = np.column_stack([centred, norms, np.ones(len(x))]) @ self.extended.T
        return squares, np.where(norms < 2.0**1020, self.doubt * norms + _UNDERFLOW, np.inf)


def _recompute(i: int, squares: Any, limits: Any, x: Any, y: Any) -> None:
    """Term by term, the squares of row i that are not above its limit."""
    limit, point = limits[i, 0], x[i]
    for j in range(len(y)):
        if not squares[i, j] > limit:
            total, other = 0.0, y[j]
            for k in range(min(len(point), len(other))):
                total += (point[k] - other[k]) * (point[k] - other[k])
            squares[i, j] = total


def _normalise(i: int, units: Any, points: Any) -> None:
    """Dividing by the largest coordinate first keeps the squares in range."""
    unit, point, largest, total = units[i], points[i], 0.0, 0.0
    for value in point:
        largest = max(largest, abs(value))
    for k in range(len(unit)):
        unit[k] = point[k] / largest
    for value in unit:
        total += value * value
    inverse = 1 / math.sqrt(total)
    for k in range(len(unit)):
        unit[k] *= inverse


def _for_each_row(body: Callable[..., None], result: Floats, *operands: Floats) -> None:
    """Run `body(i, result, *operands)`, compiled for the CPU, for each row of a contiguous `result`."""
    arrays = [result, *(np.require(each, FLOAT64, ["C", "A"]) for each in operands)]
    kinds = (ScalarKind(INT64, False), *(ArrayKind(FLOAT64, 2, True, each is result) for each in arrays))
    words = (word for each in arrays for word in (each.ctypes.data, *each.shape, *each.strides))
    host.load("parallel_for", UserFunction("body", body), kinds).run([len(result), *words])


def _squared_norms(points: Floats) -> Floats:
    return np.einsum("...d,...d->...", points, points)


def _from_squares(squares: Floats, metric: str) -> Floats:
    """In place."""
    if metric == "cosine":
        return np.minimum(np.multiply(squares, 0.5, out=squares), 2, out=squares)
    return np.sqrt(squares, out=squares) if metric == "euclidean" else squares
