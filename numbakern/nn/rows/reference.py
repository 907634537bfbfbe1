"""The norms and softmax in NumPy, computed in float64."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


def rescaled(x: Values, axis: int, floor: float) -> tuple[Values, Values, Values]:
    """`x` and `floor` over a power of two near each row's peak, so that squares stay in range; then its exponent."""
    peak = np.max(np.abs(x), axis, keepdims=True, initial=floor, where=np.isfinite(x))
    exponent = np.frexp(peak)[1]
    return np.ldexp(x, -exponent), np.ldexp(floor, -exponent), exponent


def norm(
    x: Values,
    weight: Values | None,
    bias: Values | None,
    residual: Values | None,
    *,
    formula: str,
    eps: float,
    return_sum: bool,
) -> Values | tuple[Values, Values]:
    total = x.astype(np.float64) if residual is None else x.astype(np.float64) + residual.astype(np.float64)
    y, floor, _ = rescaled(total, -1, math.sqrt(eps))
    if formula == "layer_norm":
        for _ in range(2):  # the second turn removes the first mean's rounding error
            y = y - y.sum(-1, keepdims=True) / x.shape[-1]
    variance = (y * y).sum(-1, keepdims=True) / x.shape[-1] + floor**2
    y = y / np.sqrt(np.maximum(variance, np.finfo(np.float64).tiny if eps else 0))
    if weight is not None:
        y = y * weight.astype(np.float64)
    if bias is not None:
        y = y + bias.astype(np.float64)
    return (y, total) if return_sum else y


def along_axis(x: Values, *, formula: str, axis: int, eps: float) -> Values:
    """`softmax`, `log_softmax` or `normalize`."""
    x = x.astype(np.float64)
    if formula == "normalize":
        y, floor, _ = rescaled(x, axis, eps)
        return y / np.maximum(np.sqrt((y * y).sum(axis, keepdims=True)), floor)
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    total = powers.sum(axis, keepdims=True)
    return powers / total if formula == "softmax" else shifted - np.log(total)
