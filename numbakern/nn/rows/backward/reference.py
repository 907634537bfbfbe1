"""The gradients of the norms and softmax in NumPy, computed in float64."""

import math
from typing import Any

import numpy as np

from numbakern.nn.rows.reference import Values, rescaled


def norm(
    x: Values,
    residual: Values | None,
    weight: Values | None,
    dy: Values,
    dsum: Values | None,
    *,
    formula: str,
    eps: float,
    **_: Any,
) -> tuple[Values, Values, Values]:
    def mean(values: Values) -> Values:
        return values.sum(-1, keepdims=True) / x.shape[-1]

    total = x.astype(np.float64) if residual is None else x.astype(np.float64) + residual.astype(np.float64)
    values, floor, exponent = rescaled(total, -1, math.sqrt(eps))
    dy = dy.astype(np.float64)
    weighted = dy if weight is None else dy * weight.astype(np.float64)
    if formula == "layer_norm":
        weighted = weighted - mean(weighted)
        for _turn in range(2):  # the second removes the first mean's rounding error
            values = values - mean(values)
    spread = np.hypot(np.sqrt(mean(values * values)), floor)
    normed = values / spread
    dx = (weighted - normed * mean(weighted * normed)) / np.ldexp(spread, exponent)
    rows = tuple(range(x.ndim - 1))
    return dx if dsum is None else dx + dsum.astype(np.float64), (dy * normed).sum(rows), dy.sum(rows)


def along_axis(x: Values, dy: Values, *, formula: str, axis: int, eps: float) -> Values:
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    if formula == "softmax":
        return x * (dy - (dy * x).sum(axis, keepdims=True))
    if formula == "log_softmax":
        return dy - np.exp(x) * dy.sum(axis, keepdims=True)
    values, floor, exponent = rescaled(x, axis, eps)
    length = np.sqrt((values * values).sum(axis, keepdims=True))
    divisor = np.maximum(length, floor)
    normed = values / divisor
    along = np.where(length < floor, 0, (dy * normed).sum(axis, keepdims=True))
    return (dy - normed * along) / np.ldexp(divisor, exponent)
