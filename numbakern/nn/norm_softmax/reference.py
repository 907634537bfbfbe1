"""The norms and softmax and their gradients in NumPy, computed in float64."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


def rescaled(x: Values, axis: int, floor: float) -> tuple[Values, Values, Values]:
    """`x` and `floor` over a power of two near each row's absmax, so that squares stay in range; then its exponent."""
    absmax = np.max(np.abs(x), axis, keepdims=True, initial=floor, where=np.isfinite(x))
    exponent = np.frexp(absmax)[1]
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
    s = x.astype(np.float64) if residual is None else x.astype(np.float64) + residual.astype(np.float64)
    y, floor, _ = rescaled(s, -1, math.sqrt(eps))
    if formula == "layer_norm":
        for _ in range(2):  # the second pass removes the first mean's rounding error
            y = y - y.sum(-1, keepdims=True) / x.shape[-1]
    variance = (y * y).sum(-1, keepdims=True) / x.shape[-1] + floor**2
    y = y / np.sqrt(np.maximum(variance, np.finfo(np.float64).tiny if eps else 0))
    if weight is not None:
        y = y * weight.astype(np.float64)
    if bias is not None:
        y = y + bias.astype(np.float64)
    return (y, s) if return_sum else y


def along_axis(x: Values, *, formula: str, axis: int, eps: float) -> Values:
    """`softmax`, `log_softmax` or `normalize`."""
    x = x.astype(np.float64)
    if formula == "normalize":
        y, floor, _ = rescaled(x, axis, eps)
        return y / np.maximum(np.sqrt((y * y).sum(axis, keepdims=True)), floor)
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    row_sum = powers.sum(axis, keepdims=True)
    return powers / row_sum if formula == "softmax" else shifted - np.log(row_sum)


def norm_backward(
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

    s = x.astype(np.float64) if residual is None else x.astype(np.float64) + residual.astype(np.float64)
    values, floor, exponent = rescaled(s, -1, math.sqrt(eps))
    dy = dy.astype(np.float64)
    wdy = dy if weight is None else dy * weight.astype(np.float64)
    if formula == "layer_norm":
        wdy = wdy - mean(wdy)
        for _pass in range(2):  # the second pass removes the first mean's rounding error
            values = values - mean(values)
    std = np.hypot(np.sqrt(mean(values * values)), floor)
    x_hat = values / std
    dx = (wdy - x_hat * mean(wdy * x_hat)) / np.ldexp(std, exponent)
    rows = tuple(range(x.ndim - 1))
    return dx if dsum is None else dx + dsum.astype(np.float64), (dy * x_hat).sum(rows), dy.sum(rows)


def along_axis_backward(x: Values, dy: Values, *, formula: str, axis: int, eps: float) -> Values:
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    if formula == "softmax":
        return x * (dy - (dy * x).sum(axis, keepdims=True))
    if formula == "log_softmax":
        return dy - np.exp(x) * dy.sum(axis, keepdims=True)
    values, floor, exponent = rescaled(x, axis, eps)
    length = np.sqrt((values * values).sum(axis, keepdims=True))
    divisor = np.maximum(length, floor)
    x_hat = values / divisor
    c1 = np.where(length < floor, 0, (dy * x_hat).sum(axis, keepdims=True))
    return (dy - x_hat * c1) / np.ldexp(divisor, exponent)
