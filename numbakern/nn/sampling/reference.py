"""`sample` in NumPy, for a few rows at a time. `params.py` defines the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.nn.sampling import params

Rows = NDArray[Any]

_LOGITS_AT_ONCE = 1 << 15


def sample(logits: Rows, *values: Any) -> Rows:
    """`values` are those of `params.RULES`, each a number or an array."""
    (batch, vocabulary), tokens = logits.shape, np.empty(len(logits), np.int64)
    values = tuple(np.broadcast_to(np.asarray(each, np.float64), batch) for each in values)
    step = max(_LOGITS_AT_ONCE // vocabulary, 1)
    for first in range(0, batch, step):
        rows = slice(first, first + step)
        x = logits[rows].astype(dtypes.computed_as(logits.dtype), copy=False)
        tokens[rows] = x.argmax(axis=1)
        top, drawn = x[np.arange(len(x)), tokens[rows]], np.flatnonzero(values[params.TEMPERATURE][rows])
        if (bad := drawn[~(top[drawn] > -np.inf)]).size:
            raise ValueError(params.NO_DISTRIBUTION.format(value=first + bad[0]))
        if drawn.size:
            own = (each[drawn, None] for each in (top, *(each[rows] for each in values)))
            with np.errstate(over="ignore", invalid="ignore"):
                tokens[first + drawn] = _draw(x if drawn.size == len(x) else x[drawn], *own)
    return tokens


def _draw(x: Rows, top: Rows, uniform: Rows, temperature: Rows, top_k: Rows, top_p: Rows, min_p: Rows) -> Rows:
    vocabulary, columns = x.shape[1], None
    factor = np.minimum(params.LOG2_E / temperature, params.LARGEST_FACTOR).astype(x.dtype)
    top_weight = params.top_weight(vocabulary)

    # Top-k, after which only the columns that some row keeps are looked at
    if (kth := np.where((top_k > 0) & (top_k < vocabulary), vocabulary - top_k, 0).astype(np.int64)).any():
        ordered = np.partition(x, kth[0, 0]) if (kth == kth[0]).all() else np.sort(x)
        kept = x >= np.take_along_axis(ordered, kth, 1)
        columns = np.flatnonzero(kept.any(axis=0))
        x = np.where(kept[:, columns], x[:, columns], -np.inf)
    weights = _weights(x, top, factor, top_weight)

    # Top-p. Of the tokens that tie with the last one to be kept, the first ones go
    if (top_p < 1).any():
        ordered = np.sort(x)[:, ::-1]
        running = _weights(ordered, top, factor, top_weight).cumsum(axis=1)
        wanted = np.clip(np.ceil(top_p * running[:, -1:]).astype(np.int64), 1, running[:, -1:])
        last = (running < np.where(top_p < 1, wanted, running[:, -1:])).sum(axis=1, keepdims=True)
        threshold = np.where(top_p < 1, np.take_along_axis(ordered, last, 1), -np.inf)
        kept = x >= threshold
        rows, tied = np.divmod(np.flatnonzero(x == threshold), x.shape[1])
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        kept[rows, tied] = ranks >= (kept.sum(axis=1) - last[:, 0] - 1)[rows]
        weights *= kept

    # Min-p, and the draw
    if min_p.any():
        weights *= weights >= np.ceil(min_p * top_weight).astype(np.int64)
    running = weights.cumsum(axis=1, out=weights)
    target = np.minimum((uniform * running[:, -1:]).astype(np.int64), running[:, -1:] - 1)
    tokens = (running > target).argmax(axis=1)
    return tokens if columns is None else columns[tokens]


def _weights(x: Rows, top: Rows, factor: Rows, top_weight: float) -> Rows:
    t = x - top
    if np.isinf(top).any():
        t[x == top] = 0
    t *= factor
    t = np.fmax(t, params.LEAST_EXPONENT, out=t).astype(np.float32, copy=False)
    whole = np.rint(t)
    t -= whole
    power = t * params.EXP2_POLYNOMIAL[0]
    for coefficient in params.EXP2_POLYNOMIAL[1:-1]:
        power += coefficient
        power *= t
    power += params.EXP2_POLYNOMIAL[-1]
    exponents = whole.astype(np.int32)
    exponents <<= 23
    exponents += np.float32(top_weight).view(np.int32)
    power *= exponents.view(np.float32)
    return power.astype(np.int64)
