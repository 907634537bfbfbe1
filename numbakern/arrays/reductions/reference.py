"""The reductions in NumPy. Floats add up in float64, a block at a time, so that nothing makes a copy of `x`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.reductions.lowering import Task
from numbakern.arrays.reductions.params import LARGEST_EXPONENT, neutral_element
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.host_blocks import blocks_of, results_of
from numbakern.call import host_sums
from numbakern.call.copies import cast_on_host

Values = NDArray[Any]

_TERMS_PER_BLOCK, _RESULTS_PER_BLOCK = 1 << 17, 1 << 14
_RUN, _SLAB_BYTES = 16, 256
_DOT_LENGTH = 1024
"""BLAS adds this many squares in their own precision, with an error near that of one rounding."""
_UFUNCS = {"max": np.maximum, "min": np.minimum, "nanmax": np.fmax, "nanmin": np.fmin}


def reduce_on_host(task: Task, x: Values, where: Values | None, dtype: DType) -> Any:
    """The result, with or without the reduced axes. It is to be cast to `dtype`."""
    name, axes = task.name, task.axes
    mask: Any = True if where is None else np.broadcast_to(where, x.shape)
    if name in ("any", "all"):
        return getattr(np, name)(x, axes, keepdims=True, where=mask)
    if name == "count_nonzero":
        return np.count_nonzero(x) if len(axes) == x.ndim else np.count_nonzero(x, axes)
    if name in _UFUNCS:
        masking = {} if where is None else {"where": mask, "initial": neutral_element(name, dtype)}
        return _UFUNCS[name].reduce(x, axes, **masking)
    if name in ("max_norm", "min_norm"):
        return _UFUNCS[name[:3]].reduce(_magnitude(x), axes, initial=0 if name == "max_norm" else np.inf)
    if name.startswith("nanarg"):
        x = np.where(np.isnan(x), neutral_element(name[-3:], x.dtype), x)
    if "arg" in name:
        return getattr(np, name[-6:])(x, axes[0] if len(axes) == 1 else None)
    is_plain = where is None and dtype.char in "fd" and task.count(x.shape) >= _RUN
    if is_plain and name in ("sum", "mean", "var", "std") and host_sums.takes(x, axes):
        return _moment(task, x)

    result = np.empty(_reduced_shape(x, axes), dtype)
    for block in blocks_of(x, _RESULTS_PER_BLOCK * max(task.count(x.shape), 1), axes):
        result[block] = _accumulate(task, x[block], None if where is None else mask[block], dtype)
    return result


def _moment(task: Task, x: Values) -> Values:
    """Of a large float32 array. Its float64 mean has digits to spare, so the variance needs no correction."""
    count, result = task.count(x.shape), host_sums.sum_of(host_sums.element, x, task.axes)
    if task.name != "sum":
        result /= count
    if task.name in ("var", "std"):
        result = host_sums.sum_of(host_sums.square, x, task.axes, result)
        result /= max(count - task.parameter, 0)
    return np.sqrt(result, out=result) if task.name == "std" else result


def _accumulate(task: Task, x: Values, mask: Values | None, dtype: DType) -> Any:
    name, axes, p = task.name.removeprefix("nan"), task.axes, task.parameter
    skips_nan, wide = name != task.name, dtype if dtype.kind in "biu" else dtypes.promote(dtype, dtypes.FLOAT64)
    casts = name in ("sum", "prod", "mean") and not np.can_cast(x.dtype, dtype)
    if name == "prod":
        counted = (x == x if skips_nan else True) & (True if mask is None else mask)
        factors = cast_on_host(x, dtype) if casts else x
        if dtype.kind in "biu":
            return np.multiply.reduce(factors, axes, dtype, keepdims=True, where=counted)
        factors = factors if counted is True else np.where(counted, factors, factors.dtype.type(1))
        return _product(factors, axes, dtypes.computed_as(dtype))
    quickest = _sum_of_slabs if dtype.char in "fF" else _sum

    def total(term: Callable[[Values, Any], Values] | None = None, wide: DType = wide, add: Any = quickest) -> Values:
        """Σ `term(part of x, index of its results)`, over the elements that count."""
        is_plain = term is None and not (skips_nan or casts) and mask is None
        if is_plain and x.dtype.char not in "fF":
            return _sum(x, axes, wide)
        sums = np.zeros(_reduced_shape(x, axes), wide)
        for block in blocks_of(x, _TERMS_PER_BLOCK * (_RUN if is_plain else 1)):
            part, kept = x[block], results_of(block, axes)
            terms = term(part, kept) if term else cast_on_host(part, dtype) if casts else part
            if skips_nan and (missing := np.isnan(part)).any():
                terms = np.where(missing, terms.dtype.type(0), terms)
            if mask is not None:
                terms = np.where(mask[block], terms, terms.dtype.type(0))
            sums[kept] += add(terms, axes, wide)
        return sums

    if name == "sum":
        return total()
    if name == "norm" and len(axes) == x.ndim:
        return np.sqrt(sum(_sum_of_squares(_inexact(x[block])) for block in blocks_of(x, 2 * _TERMS_PER_BLOCK)))
    if name in ("norm", "sum_of_squares"):
        squares = total(lambda part, kept: _squared(_inexact(part)))
        return np.sqrt(squares) if name == "norm" else squares
    if name in ("sum_norm", "p_norm"):
        powers = total(lambda part, kept: _magnitude(part) if name == "sum_norm" else _magnitude(part) ** p)
        return powers if name == "sum_norm" else powers ** (1 / p)
    count: Any = task.count(x.shape) - (_sum(np.isnan(x), axes, dtypes.FLOAT64) if skips_nan else 0.0)
    if name == "mean":
        return total() / count

    # The corrected two-pass variance: what the deviations from a rounded mean add up to is taken out again
    precise = dtypes.promote(x.dtype, dtypes.FLOAT64)
    mean = total(None, precise, _sum) / count
    centre = mean.astype(dtypes.computed_as(precise if x.dtype.kind in "biu" else dtypes.promote(x.dtype, dtype)))
    squares = total(lambda part, kept: _squared(part - centre[kept]), dtypes.FLOAT64)
    is_known = centre.dtype != precise
    excess = mean - centre if is_known else total(lambda part, kept: part - centre[kept], precise, _sum) / count
    squares = np.maximum(squares - np.where(count > 0, count * _squared(excess), 0), 0)
    variance = np.where(skips_nan & (count <= p), np.nan, squares / np.maximum(count - p, 0))
    return variance if name == "var" else np.sqrt(variance)


def _product(x: Values, axes: tuple[int, ...], dtype: DType) -> Values:
    """As a tree of short runs. Where one would leave the dtype's range, the factors' exponents are first set apart."""
    shape, count = _reduced_shape(x, axes), math.prod(x.shape[axis] for axis in axes)
    factors = np.moveaxis(x, axes, range(len(axes)))
    factors, exponent = factors.reshape(count, *factors.shape[len(axes) :]), np.zeros((), np.int64)

    def of_runs(factors: Values) -> Values:
        if len(factors) <= _RUN:
            return factors.prod(0, dtype, keepdims=True)
        runs, rest = np.split(factors, [len(factors) // _RUN * _RUN])
        products = runs.reshape(_RUN, len(runs) // _RUN, *runs.shape[1:]).prod(0, dtype)
        return np.concatenate([products, rest], dtype=dtype, casting="unsafe") if len(rest) else products

    while len(factors) != 1:
        try:
            with np.errstate(over="raise", under="raise"):
                factors = of_runs(factors)
        except FloatingPointError:
            mantissas, exponents = _frexp(factors.astype(dtype, copy=False))
            factors, exponent = of_runs(mantissas), exponent + exponents.sum(0)
    return _ldexp(factors.astype(dtype), exponent.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT).astype(np.int32)).reshape(
        shape
    )


def _frexp(x: Values) -> tuple[Values, Values]:
    if x.dtype.kind != "c":
        return np.frexp(x)
    exponent = np.frexp(np.maximum(abs(x.real), abs(x.imag)))[1]
    return _ldexp(x, -exponent), exponent


def _ldexp(x: Values, exponent: Values) -> Values:
    if x.dtype.kind != "c":
        return np.ldexp(x, exponent)
    result = np.empty_like(x)
    result.real, result.imag = np.ldexp(x.real, exponent), np.ldexp(x.imag, exponent)
    return result


def _sum(x: Values, axes: tuple[int, ...], dtype: DType) -> Values:
    """`einsum` is the quicker to widen, and `sum` adds in pairs, which matters only if there is nothing wider."""
    if x.dtype.char not in "fF":
        return x.sum(axes, dtype, keepdims=True)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sums = np.einsum(x, range(x.ndim), kept, dtype=dtype, casting="unsafe")
    return sums.reshape(_reduced_shape(x, axes))


def _sum_of_slabs(x: Values, axes: tuple[int, ...], dtype: DType) -> Values:
    """`_sum`, for a float32 result. Down long columns, widening each element would take thrice as long as adding it.

    So short runs are added first, whose rounding errors are independent, and together about that of the result.
    """
    axis = max(axes, key=x.shape.__getitem__, default=None)
    if axis is None or x.dtype.char not in "fF" or abs(x.strides[axis]) < _SLAB_BYTES:
        return _sum(x, axes, dtype)
    if x.shape[axis] < 4 * _RUN:
        is_one_run = x.shape[axis] <= _RUN and len(axes) == 1 and x.size >= _TERMS_PER_BLOCK // 2
        return x.sum(axes, keepdims=True) if is_one_run else _sum(x, axes, dtype)
    runs, rest = np.split(x, [x.shape[axis] // _RUN * _RUN], axis)
    runs = runs.reshape(*x.shape[:axis], x.shape[axis] // _RUN, _RUN, *x.shape[axis + 1 :])
    return _sum(runs.sum(axis + 1), axes, dtype) + _sum(rest, axes, dtype)


def _sum_of_squares(x: Values) -> float:
    flat = x.ravel("K")
    cut = flat.size - flat.size % _DOT_LENGTH
    rows, rest = flat[:cut].reshape(-1, _DOT_LENGTH), flat[cut:]
    return np.vecdot(rows, rows).real.sum(dtype=np.float64) + np.vdot(rest, rest).real


def _reduced_shape(x: Values, axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else n for axis, n in enumerate(x.shape)]


def _inexact(x: Values) -> Values:
    return x.astype(dtypes.FLOAT64 if x.dtype.kind in "biu" else dtypes.computed_as(x.dtype), copy=False)


def _magnitude(x: Values) -> Values:
    return np.abs(_inexact(x))


def _squared(x: Values) -> Values:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
