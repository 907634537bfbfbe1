"""The prefix scans in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature
from numbakern.call.copies import cast_on_host
from numbakern.compiler import host

Values = NDArray[Any]

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}
_STEPS_IN_RANGE = 512
"""The product of this many mantissas is a normal float64."""


def result_dtype(combine: str, source: DType, asked: DType | None) -> DType:
    """Sums and products of integers widen, as in NumPy, and a `logcumsumexp` of them is a float."""
    if asked is not None:
        return asked
    if source.kind not in "biu" or combine in ("max", "min"):
        return source
    if combine == "logsumexp":
        return dtypes.promote(source, dtypes.FLOAT32)
    return np.dtype(np.uint64 if source.kind == "u" else np.int64)


def identity(combine: str, dtype: DType) -> Values:
    """What an exclusive scan starts with."""
    if combine in ("sum", "product"):
        return np.asarray(combine == "product", dtype)
    if dtype.kind in "iu":
        return np.asarray(np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min, dtype)
    if dtype == dtypes.BOOL:
        return np.asarray(combine == "min")
    return np.asarray(np.inf if combine == "min" else -np.inf, dtype)


def recurrence_dtypes(a: DType, b: DType, weak: bool) -> tuple[DType, DType]:
    """The dtypes of `linear_recurrence`'s result and state. A `weak` gain leaves a half type as it is."""
    result = b if weak else dtypes.promote(a, b)
    result = dtypes.FLOAT64 if result.kind in "biu" else result
    return result, dtypes.computed_as(result)


def _steps_first(x: Values, axis: int, reverse: bool) -> Values:
    return np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]


def _ldexp(x: Values, exponents: Values) -> Values:
    scaled = np.empty_like(x)
    scaled.real = np.ldexp(x.real, exponents)
    if x.dtype.kind == "c":
        scaled.imag = np.ldexp(x.imag, exponents)
    return scaled


def _frexp(x: Values) -> tuple[Values, Values]:
    exponents = np.frexp(np.maximum(abs(x.real), abs(x.imag)))[1].astype(np.int64)
    return _ldexp(x, -exponents), exponents


def _running_product(steps: Values) -> Values:
    """Along the first axis, with the exponents apart as in the kernel, so that only a result can be out of range."""
    mantissas, exponents = _frexp(steps)
    for start in range(0, len(steps), _STEPS_IN_RANGE):
        stretch = mantissas[max(start - 1, 0) : start + _STEPS_IN_RANGE]
        np.multiply.accumulate(stretch, axis=0, out=stretch)
        stretch[-1:], more = _frexp(stretch[-1:])
        exponents[start : start + _STEPS_IN_RANGE][-1:] += more
    return _ldexp(mantissas, np.cumsum(exponents, axis=0))


def cumulative(
    x: Values, combine: str, axis: int | None, dtype: DType | None, reverse: bool, exclusive: bool
) -> Values:
    if axis is None or x.ndim == 0:
        x, axis = x.reshape(-1), 0
    result = result_dtype(combine, x.dtype, dtype)
    y = cast_on_host(cast_on_host(x, result), dtypes.computed_as(result))
    steps = _steps_first(y, axis, reverse)
    # float32 is summed in float64, since a plain running sum loses far more than the kernel's tree does.
    wide = np.promote_types(y.dtype, np.float64) if y.dtype.kind in "fc" else y.dtype
    if combine == "product" and wide.kind in "fc":
        totals = _running_product(steps.astype(wide))
    else:
        totals = _UFUNCS[combine].accumulate(steps, axis=0, dtype=wide)
    if exclusive:
        steps[1:], steps[:1] = totals[:-1], identity(combine, y.dtype)
    else:
        steps[...] = totals
    return y.astype(result)


def associative_scan(arrays: Sequence[Values], combine: Signature, axis: int, reverse: bool) -> tuple[Values, ...]:
    results = host.scan(combine, [np.flip(x, axis) if reverse else x for x in arrays], axis % arrays[0].ndim)
    return tuple(np.flip(y, axis) if reverse else y for y in results)


def linear_recurrence(
    a: Values, b: Values, initial_state: Values | None, axis: int, reverse: bool, return_state: bool, weak: bool
) -> Any:
    result, working = recurrence_dtypes(a.dtype, b.dtype, weak)
    a, b = np.broadcast_arrays(a.astype(working), b.astype(working))
    y = np.empty(b.shape, result)
    gains, inputs, outputs = (_steps_first(array, axis, reverse) for array in (a, b, y))
    state = np.zeros(inputs.shape[1:], working)
    if initial_state is not None:
        state[...] = initial_state
    for step in range(len(inputs)):
        state = inputs[step] if step == 0 and initial_state is None else gains[step] * state + inputs[step]
        outputs[step] = state
    return (y, state) if return_state else y
