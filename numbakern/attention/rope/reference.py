"""Rotary position embedding in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def rope(x: NDArray[Any], cos: NDArray[Any], sin: NDArray[Any], positions: Any, *, interleaved: bool) -> NDArray[Any]:
    batch, _, tokens, _ = x.shape
    rows = np.broadcast_to(np.arange(tokens) if positions is None else positions, (batch, tokens))
    cosine, sine = (table[rows][:, None].astype(np.float64) for table in (cos, sin))
    first, second = _halves(cos.shape[1], interleaved)
    result = x.astype(np.float64)
    result[first], result[second] = (
        result[first] * cosine - result[second] * sine,
        result[second] * cosine + result[first] * sine,
    )
    return result


def table_gradients(dy: Any, x: Any, positions: Any, *, shape: tuple[int, int], interleaved: bool) -> tuple[Any, ...]:
    (batch, _, tokens, _), (first, second) = x.shape, _halves(shape[1], interleaved)
    dy, x, found = dy.astype(np.float64), x.astype(np.float64), np.zeros((2, *shape))
    rows = np.broadcast_to(np.arange(tokens) if positions is None else positions, (batch, tokens))
    np.add.at(found[0], rows, (dy[first] * x[first] + dy[second] * x[second]).sum(axis=1))
    np.add.at(found[1], rows, (dy[second] * x[first] - dy[first] * x[second]).sum(axis=1))
    return tuple(found)


def _halves(pairs: int, interleaved: bool) -> tuple[Any, Any]:
    """Indices of the first entry of each pair, and of the second."""
    if interleaved:
        return np.s_[..., 0 : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]
    return np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs]
