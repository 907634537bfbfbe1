"""The metrics in float64 NumPy, a block of pairs at a time.

    sqeuclidean = ‖x - y‖²     euclidean = ‖x - y‖     dot = x·y     cosine = 1 - x·y / (‖x‖ ‖y‖) = ‖x̂ - ŷ‖² / 2

The last form of the cosine, with unit vectors, does not cancel, and gives exactly 0 for equal points.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import FLOAT64, DType

Floats = NDArray[np.float64]

_BLOCK = 1 << 17
"""Elements of a temporary, which then stays in the CPU's cache."""
_BLOCK_COLUMNS = 1024
_FEW_DIMENSIONS = 2
"""Up to here, differences cost less than a product."""
_UNDERFLOW = 2.0**-960


def widened(points: NDArray[Any], metric: str) -> Floats:
    """The points in float64. For the cosine they are unit vectors, or NaN where a point has no direction."""
    wide = points.astype(np.float64, copy=False)
    if metric != "cosine":
        return wide
    if not wide.shape[-1]:
        return np.full((*wide.shape[:-1], 1), np.nan)
    wide = wide / np.abs(wide).max(-1, keepdims=True)
    return wide / np.sqrt(_squared_norms(wide))[..., None]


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
    for j in range(0, len(y), width):
        columns = slice(j, j + width)
        b = widened(y[columns], metric)
        between = _Squares(b, 2.0**-4 if dtype == FLOAT64 else 2.0**-20) if metric != "dot" else None
        for i in range(0, len(x), height):
            rows = slice(i, i + height)
            a = widened(x[rows], metric)
            yield rows, columns, a @ b.T if between is None else _from_squares(between(a), metric)


class _Squares:
    """Squared distances to the points y: by a product about their centre, and term by term wherever that cancels."""

    def __init__(self, y: Floats, doubt: float) -> None:
        self.y, self.doubt = y, doubt
        self.centre = np.nan_to_num(np.median(y[:: max(len(y) // 8, 1)], 0), nan=0, posinf=0, neginf=0)
        centred = y - self.centre
        self.extended = np.column_stack([-2 * centred, np.ones(len(y)), _squared_norms(centred)])

    def __call__(self, x: Floats) -> Floats:
        if x.shape[1] > _FEW_DIMENSIONS:
            centred = x - self.centre
            norms = _squared_norms(centred)
            squares = np.column_stack([centred, norms, np.ones(len(x))]) @ self.extended.T
            # A pair cancels only if its norms are alike, so one norm bounds the error. NaN fails the test too.
            limits = np.where(norms < 2.0**1020, 2 * self.doubt * norms + _UNDERFLOW, np.inf)
            doubtful = np.flatnonzero(~(squares > limits[:, None]))
            if len(doubtful) <= squares.size // 4 or x.shape[1] > 16:
                step = max(_BLOCK // x.shape[1], 1)
                for start in range(0, len(doubtful), step):
                    i, j = np.divmod(doubtful[start : start + step], len(self.y))
                    squares[i, j] = _squared_norms(x[i] - self.y[j])
                return squares
        squares, term = np.zeros((len(x), len(self.y))), np.empty((len(x), len(self.y)))
        for a, b in zip(x.T, np.ascontiguousarray(self.y.T), strict=True):
            squares += np.square(np.subtract(a[:, None], b, out=term), out=term)
        return squares


def _squared_norms(points: Floats) -> Floats:
    return np.einsum("...d,...d->...", points, points)


def _from_squares(squares: Floats, metric: str) -> Floats:
    return np.sqrt(squares) if metric == "euclidean" else np.minimum(squares / 2, 2) if metric == "cosine" else squares
