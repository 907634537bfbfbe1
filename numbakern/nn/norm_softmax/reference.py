"""The norms and softmax and their gradients in NumPy, computed in float64.

The forward ops widen a block at a time, so that they need no more memory than NumPy's own formulas.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES, activate
from numbakern.base.functions import Signature, UserFunction
from numbakern.base.host_blocks import blocks_of, results_of
from numbakern.call import host_sums
from numbakern.compiler import host

Values = NDArray[Any]

_BLOCK, _LEAST_DOT = 1 << 15, 64
_EXP_ENTRIES, _EXP_STEPS = 1 << 15, 256
_EXP_ROUNDER = 1.5 * 2**52 / _EXP_STEPS
"""Adding it rounds to a whole number of steps, and leaves that number in the low bits."""
_MODERATE = 1e100
"""Numbers within this factor of 1 can be squared and summed as they are."""


def rescaled(x: Values, axis: int, floor: float) -> tuple[Values, Values, Values]:
    """`x` and `floor` over a power of two near each row's absmax, so that squares stay in range; then its exponent."""
    absmax = np.max(np.abs(x), axis, keepdims=True, initial=floor, where=np.isfinite(x))
    exponent = np.frexp(absmax)[1]
    return np.ldexp(x, -exponent), np.ldexp(floor, -exponent), exponent


def _in_range(y: Values, axis: int, floor: float, from_float64: bool) -> tuple[Values, Any]:
    """`y` and `floor`, which are `rescaled` only if their squares could overflow or vanish in float64."""
    if not from_float64 and (not floor or 1 / _MODERATE < floor < _MODERATE):
        return y, floor
    y = y.astype(np.float64, copy=False)
    sizes = np.append(np.maximum(y.max(axis, initial=0), -y.min(axis, initial=0)), floor)
    if ((sizes == 0) | (sizes > 1 / _MODERATE) & (sizes < _MODERATE)).all():
        return y, floor
    return rescaled(y, axis, floor)[:2]


def _sum_of_squares(y: Values, axis: int, from_float64: bool) -> Values:
    """Narrower values leave digits to spare, and need not be added in pairs."""
    if from_float64:
        return (y * y).sum(axis, keepdims=True)
    if y.dtype == np.float64 and y.strides[axis] == y.itemsize and y.shape[axis] >= _LEAST_DOT:
        return np.vecdot(y, y, axis=axis, keepdims=True)  # type: ignore[call-overload]
    rows = np.moveaxis(y, axis, -1)
    return np.expand_dims(np.einsum("...i,...i->...", rows, rows, dtype=np.float64), axis)


def _divide(y: Values, divisor: Values, out: Values) -> Values:
    """For a narrower result a product by the reciprocal does as well, and is quicker."""
    if out.dtype == np.float64:
        return np.divide(y, divisor, out=out)
    return np.multiply(y, 1 / divisor, out=out, casting="unsafe")


def _in_groups(y: Values, group_size: int | None) -> Values:
    return y if group_size is None else y.reshape(*y.shape[:-1], y.shape[-1] // group_size, group_size)


def _is_large_float32(x: Values, axis: int, eps: float) -> bool:
    """Whether compiled loops take it, which widen in registers."""
    return (not eps or 1 / _MODERATE < eps < _MODERATE) and host_sums.takes(x, (axis,))


def _compiled(function: Callable[..., Any], x: Values, *others: Values) -> Values:
    names = tuple(dtypes.computed_as(each.dtype).name for each in (x, *others))
    return host.apply(Signature(UserFunction("function", function), names, (x.dtype.name,)), [x, *others])[0]


def _compiled_product(x: Values, factor: Values, weight: Values | None = None) -> Values:
    weight = np.ones((), np.float32) if weight is None else weight
    return _compiled(lambda x, factor, weight: np.float64(x) * factor * weight, x, factor, weight)


def _shifted_exp(x: Any, row_max: Any) -> Any:
    return np.exp(np.float64(x) - row_max)


def _compiled_softmax(x: Values, row_max: Values, axis: int, formula: str) -> Values:
    row_sum = host_sums.sum_of(_shifted_exp, x, (axis,), row_max)
    if formula == "softmax":
        return _compiled(lambda x, row_max, factor: _shifted_exp(x, row_max) * factor, x, row_max, 1 / row_sum)
    return _compiled(lambda x, row_max, log_sum: np.float64(x) - row_max - log_sum, x, row_max, np.log(row_sum))


def norm(
    x: Values,
    weight: Values | None,
    bias: Values | None,
    residual: Values | None,
    gate: Values | None = None,
    *,
    formula: str,
    eps: float,
    return_sum: bool,
    gate_first: bool = False,
    group_size: int | None = None,
) -> Values | tuple[Values, Values]:
    extras = bias, residual, gate, group_size
    plain = formula != "layer_norm" and not return_sum and all(each is None for each in extras)
    if plain and _is_large_float32(x, x.ndim - 1, eps):
        squares = host_sums.sum_of(host_sums.square, x, (x.ndim - 1,))
        return _compiled_product(x, (squares / x.shape[-1] + eps) ** -0.5, weight)
    result, s = np.empty(x.shape, x.dtype), np.empty(x.shape if return_sum else 0, x.dtype)
    from_float64 = any(each is not None and each.dtype == np.float64 for each in (x, residual, gate))
    if x.size > x.shape[-1]:  # they are cast once for all the rows
        weight, bias = (None if each is None else each.astype(np.float64) for each in (weight, bias))
    for block in blocks_of(x, _BLOCK, (x.ndim - 1,)):
        y = x[block].astype(np.float64)
        if residual is not None:
            y += np.broadcast_to(residual, x.shape)[block].astype(np.float64, copy=False)
        if return_sum:
            s[block] = y
        silu = None if gate is None else activate("silu", np.broadcast_to(gate, x.shape)[block].astype(np.float64))
        if gate_first:
            y *= silu
        shape = y.shape
        y, floor = _in_range(_in_groups(y, group_size), -1, math.sqrt(eps), from_float64 or gate_first)
        if formula == "layer_norm":
            for _ in range(2):  # the second pass removes the first mean's rounding error
                y -= y.sum(-1, keepdims=True) / x.shape[-1]
        variance = _sum_of_squares(y, -1, from_float64) / y.shape[-1] + floor**2
        y /= np.sqrt(np.maximum(variance, np.finfo(np.float64).tiny if eps else 0))
        y = y.reshape(shape)
        if silu is not None and not gate_first:
            y *= silu
        if weight is not None:
            y *= weight
        if bias is not None:
            y += bias
        result[block] = y
    return (result, s) if return_sum else result


def _exp_for_narrow_result(y: Values) -> Values:
    """`exp(y)` within 2e-9 for y ≤ 0, in place: by a table and a quadratic. NumPy's has no AVX2 code for float64."""
    np.maximum(y, 1 - _EXP_ENTRIES / _EXP_STEPS, out=y)  # which is far below float32's range
    rounded = y + _EXP_ROUNDER
    nearest = _exp_table().take(rounded.view(np.int64) & _EXP_ENTRIES - 1)
    rounded -= _EXP_ROUNDER
    y -= rounded
    y += 1
    y *= y
    y += 1
    y *= nearest
    return y


@functools.cache
def _exp_table() -> Values:
    """Half of exp(i / 256), for i ≤ 0 in two's complement. 1 + r + r² / 2 is half of (1 + r)² + 1."""
    return np.exp(-(-np.arange(_EXP_ENTRIES) % _EXP_ENTRIES) / _EXP_STEPS) / 2


def _normalize(x: Values, axis: int, eps: float) -> Values:
    if _is_large_float32(x, axis, eps):
        return _compiled_product(x, 1 / np.maximum(np.sqrt(host_sums.sum_of(host_sums.square, x, (axis,))), eps))
    result, from_float64 = np.empty(x.shape, x.dtype), x.dtype == np.float64
    if from_float64 and x.size > _BLOCK:  # it is rescaled only if the plain sums turn out to need it
        length = np.zeros([1 if each == axis else extent for each, extent in enumerate(x.shape)])
        for block in blocks_of(x, _BLOCK):
            length[results_of(block, (axis,))] += _sum_of_squares(x[block], axis, from_float64)
        np.maximum(np.sqrt(length, out=length), eps, out=length)
        if length.min() > 1 / _MODERATE and length.max() < _MODERATE:
            return _divide(x, length, result)
    for block in blocks_of(x, _BLOCK, (axis,) if x.strides[axis] == x.itemsize else range(x.ndim)):
        y = x[block]
        y, floor = _in_range(y.astype(np.float64, copy=False) if y.size <= _BLOCK else y, axis, eps, from_float64)
        _divide(y, np.maximum(np.sqrt(_sum_of_squares(y, axis, from_float64)), floor), result[block])
    return result


def along_axis(x: Values, *, formula: str, axis: int, eps: float) -> Values:
    """`softmax`, `log_softmax` or `normalize`."""
    axis %= x.ndim
    if formula == "normalize":
        return _normalize(x, axis, eps)
    row_max = x.max(axis, keepdims=True, initial=-np.inf)
    if host_sums.takes(x, (axis,)):
        return _compiled_softmax(x, row_max, axis, formula)
    row_sum, blocks = np.zeros(row_max.shape), [(block, results_of(block, (axis,))) for block in blocks_of(x, _BLOCK)]
    # Where the blocks cut the rows, a softmax keeps its numerators in the result until their sums are known
    keeps = formula == "softmax" and blocks[0][0] != blocks[0][1]
    result = np.empty(x.shape, dtypes.computed_as(x.dtype) if keeps else x.dtype)

    def shifted(block: Any, rows: Any) -> Values:
        y = x[block].astype(np.float64)
        y -= row_max[rows].astype(np.float64)
        return y

    for block, rows in blocks:
        powers = (np.exp if x.dtype == np.float64 else _exp_for_narrow_result)(shifted(block, rows))
        row_sum[rows] += powers.sum(axis, keepdims=True)
        if keeps:
            result[block] = powers
        elif formula == "softmax":
            _divide(powers, row_sum[rows], result[block])
    if formula == "log_softmax":
        for block, rows in blocks:
            result[block] = shifted(block, rows) - np.log(row_sum[rows])
    return _divide(result, row_sum, result) if keeps else result


def norm_backward(
    x: Values,
    residual: Values | None,
    weight: Values | None,
    dy: Values,
    dsum: Values | None,
    gate: Values | None = None,
    *,
    formula: str,
    eps: float,
    gate_first: bool = False,
    group_size: int | None = None,
    **_: Any,
) -> tuple[Values, Values, Values, Values | None]:
    def mean(values: Values) -> Values:
        return values.sum(-1, keepdims=True) / values.shape[-1]

    s = x.astype(np.float64) if residual is None else x.astype(np.float64) + residual.astype(np.float64)
    silu = 1 if gate is None else activate("silu", gate := gate.astype(np.float64))
    before, after = (silu, 1) if gate_first else (1, silu)
    values, floor, exponent = rescaled(_in_groups(s * before, group_size), -1, math.sqrt(eps))
    dy = dy.astype(np.float64)
    ungated = dy if weight is None else dy * weight.astype(np.float64)
    wdy = _in_groups(ungated * after, group_size)
    if formula == "layer_norm":
        wdy = wdy - mean(wdy)
        for _pass in range(2):  # the second pass removes the first mean's rounding error
            values = values - mean(values)
    std = np.hypot(np.sqrt(mean(values * values)), floor)
    x_hat = values / std
    ds = ((wdy - x_hat * mean(wdy * x_hat)) / np.ldexp(std, exponent)).reshape(x.shape)
    x_hat, rows = x_hat.reshape(x.shape), tuple(range(x.ndim - 1))
    dgate = None if gate is None else (ds * s if gate_first else ungated * x_hat) * DERIVATIVES["silu"](gate)
    dx = ds * before if dsum is None else ds * before + dsum.astype(np.float64)
    return dx, (dy * after * x_hat).sum(rows), dy.sum(rows), dgate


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
