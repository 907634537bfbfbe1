"""The prefix scans on the CPU, a block at a time: by NumPy's ufuncs where it has them, and else by compiled loops."""

import cmath
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature, UserFunction
from numbakern.call.copies import cast_on_host
from numbakern.compiler import host
from numbakern.compiler.kinds import ArrayKind, ScalarKind
from numbakern.scans.sequence_op import Values, blocks

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}
_ITEMS_AT_ONCE = 4096
_WIDE_STEP = 256
"""From this many lines side by side, a ufunc for each step is faster than `accumulate`."""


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
    extreme = np.inf if combine == "min" else -np.inf
    return np.asarray(complex(extreme, extreme) if dtype.kind == "c" else extreme, dtype)


def recurrence_dtypes(a: DType, b: DType, weak: bool) -> tuple[DType, DType]:
    """The dtypes of `linear_recurrence`'s result and state. A `weak` gain leaves a half type as it is."""
    result = b if weak else dtypes.promote(a, b)
    result = dtypes.FLOAT64 if result.kind in "biu" else result
    return result, dtypes.computed_as(result)


def _in_order(axis: int, reverse: bool, *arrays: Values) -> list[Values]:
    return [np.flip(x, axis) if reverse else x for x in arrays]


# What a compiled loop does at each step. It maps a state of two numbers, a and b, to the result and the next state.


def _affine(state: Any, a: Any, b: Any) -> Any:
    h = a * state[0] + b
    return h, (h, state[1])


def _power_of_two(exponent: int) -> Any:
    return np.int64(exponent + 1023 << 52).view(np.float64)


def _ldexp(x: Any, exponent: int) -> Any:
    """By three finite factors, which is several times as fast as the C library's."""
    part = 0 if -1000 < exponent < 1000 else max(min(exponent // 3, 800), -800)
    third, rest = _power_of_two(part), _power_of_two(max(min(exponent - 2 * part, 1000), -1000))
    real, imag = x.real * third * third * rest, x.imag * third * third * rest
    return complex(real, imag) if isinstance(x, complex) else real


def _frexp(x: Any) -> tuple[Any, int]:
    exponent = math.frexp(max(abs(x.real), abs(x.imag)))[1]
    return _ldexp(x, -exponent), exponent


def _scaled_sum(state: Any, _: Any, x: Any) -> Any:
    """As in the kernel, a scaled copy of the sum stands in where it has overflowed."""
    plain, scaled = state[0] + x, state[1] + _ldexp(x, -32)
    if not cmath.isfinite(plain):
        plain = _ldexp(scaled, 32)
    return plain, (plain, scaled)


def _scaled_product(state: Any, _: Any, x: Any) -> Any:
    """As in the kernel, the product has an exponent of its own."""
    before, exponent = state[0], state[1].real
    product = before * x
    if before == before and before != 0 and not 1e-20 < abs(product.real) + abs(product.imag) < 1e20:
        mantissa, own = _frexp(x)
        product, more = _frexp(before * mantissa)
        exponent += own + more
    if exponent < -1150 and cmath.isfinite(product):  # a CPU is slow to underflow
        return product * 0.0, (product, exponent)
    return _ldexp(product, int(exponent)) if exponent else product, (product, exponent)


@functools.cache
def _loop_of(step: Callable[..., Any]) -> UserFunction:
    def loop(i: int, y: Any, a: Any, b: Any, states: Any) -> None:
        for line in range(y.shape[2]):
            state = states[i, 0, line], states[i, 1, line]
            for t in range(y.shape[1]):
                y[i, t, line], state = step(state, a[i, t, line], b[i, t, line])
            states[i, 0, line], states[i, 1, line] = state

    return UserFunction("step", loop)


def _run(step: Callable[..., Any], a: Values, b: Values, states: Values, axis: int) -> Values:
    """The results of a block. `states` is (the lines before `axis`, 2, those after), and is updated."""
    y = np.empty(b.shape, states.dtype)
    arrays = [np.require(x, y.dtype, "A").reshape(len(states), b.shape[axis], -1) for x in (y, a, b)] + [states]
    kinds = (ScalarKind(dtypes.INT64, False), *[ArrayKind(y.dtype, 3, False, True)] * len(arrays))
    words = (word for x in arrays for word in (x.ctypes.data, *x.shape, *x.strides))
    host.load("parallel_for", _loop_of(step), kinds).run([len(states), *words])
    return y


def _states(first: Any, shape: tuple[int, ...], axis: int, dtype: DType) -> Values:
    """For the lines of a block of `shape`: `first`, and zero."""
    states = np.zeros((*shape[:axis], 2, *shape[axis + 1 :]), dtype)
    np.moveaxis(states, axis, 0)[0] = first
    return states.reshape(math.prod(shape[:axis]), 2, -1)


def _accumulate(ufunc: np.ufunc, steps: Values, carry: Values | None) -> Values:
    """Along the first axis of `steps`, which it may change, and from `carry` if there is one."""
    if carry is not None:
        ufunc(carry, steps[:1], out=steps[:1])
    if abs(steps.strides[0]) < _WIDE_STEP * steps.itemsize:
        return np.asarray(ufunc.accumulate(steps, dtype=steps.dtype))
    for t in range(1, len(steps)):
        ufunc(steps[t - 1 : t], steps[t : t + 1], out=steps[t : t + 1])
    return steps


def _in_float16_range(x: Values) -> Values:
    """Zeros and infinities for what would round to them, since NumPy takes ten times as long to cast such a value."""
    return np.copysign(np.where(abs(x) >= 65520, np.inf, np.where(abs(x) <= 2.0**-25, 0, x)), x)


def cumulative(
    x: Values, combine: str, axis: int | None, dtype: DType | None, reverse: bool, exclusive: bool
) -> Values:
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis % x.ndim)
    result = np.empty(x.shape, result_dtype(combine, x.dtype, dtype))
    (x, y), outer = _in_order(axis, reverse, x, result), (slice(None),) * axis
    wide = dtypes.computed_as(y.dtype)
    if exclusive:
        y[(*outer, slice(1))] = identity(combine, wide)
        x, y = x[(*outer, slice(-1))], y[(*outer, slice(1, None))]
    # float32 is summed in float64, since a plain running sum loses far more than the kernel's tree does.
    wide = np.promote_types(wide, np.float64) if wide.kind in "fc" and combine not in ("max", "min") else wide
    step = {"sum": _scaled_sum, "product": _scaled_product}.get(combine) if wide.kind in "fc" else None

    def scan(compiled: Callable[..., Any] | None) -> None:
        carry: Any = None
        for block in blocks(x.shape, axis):
            values, first = x[block], not block[axis].start
            values = (values if x.dtype == y.dtype else cast_on_host(values, y.dtype)).astype(wide)
            if compiled:
                carry = _states(identity(combine, wide), values.shape, axis, wide) if first else carry
                totals = _run(compiled, values, values, carry, axis)
            else:
                with np.errstate(**dict.fromkeys(("over", "under") if step else (), "raise")):  # type: ignore[arg-type]
                    steps = _accumulate(_UFUNCS[combine], values.swapaxes(0, axis), None if first else carry)
                totals, carry = steps.swapaxes(0, axis), steps[-1:]
            y[block] = _in_float16_range(totals) if y.dtype == dtypes.FLOAT16 else totals

    try:
        scan(None)
    except FloatingPointError:  # a running value has left the range of float64, and may yet come back
        scan(step)
    return result


def associative_scan(arrays: Sequence[Values], combine: Signature, axis: int, reverse: bool) -> tuple[Values, ...]:
    results = host.scan(combine, _in_order(axis, reverse, *arrays), axis % arrays[0].ndim)
    return tuple(_in_order(axis, reverse, *results))


def item_scan(arrays: Sequence[Values], combine: Signature, axis: int, reverse: bool) -> tuple[Values, ...]:
    """The axes after `axis` hold the items, each of whose elements is a component of `combine`."""
    sizes = [math.prod(x.shape[axis + 1 :]) for x in arrays]
    results = [np.empty(x.shape, combine.results[sum(sizes[:i])]) for i, x in enumerate(arrays)]
    sources, targets = _in_order(axis, reverse, *arrays), _in_order(axis, reverse, *results)
    for *lines, steps in blocks(arrays[0].shape[: axis + 1], axis, _ITEMS_AT_ONCE):
        # A block starts with the result before it.
        block = (*lines, slice(max(steps.start - 1, 0), steps.stop))
        parts = [x[block].astype(y.dtype, order="C") for x, y in zip(sources, targets, strict=True)]
        for part, y in zip(parts, targets, strict=True) if steps.start else ():
            part.swapaxes(0, axis)[0] = y[block].swapaxes(0, axis)[0]
        planes = [plane for part in parts for plane in np.moveaxis(part.reshape(*part.shape[: axis + 1], -1), -1, 0)]
        scanned = iter(host.scan(combine, planes, axis))
        for y, size in zip(targets, sizes, strict=True):
            y[block] = np.stack(list(itertools.islice(scanned, size)), -1).reshape(y[block].shape)
    return tuple(results)


def linear_recurrence(
    a: Values, b: Values, initial_state: Values | None, axis: int, reverse: bool, return_state: bool, weak: bool
) -> Any:
    result, working = recurrence_dtypes(a.dtype, b.dtype, weak)
    y = np.empty(np.broadcast_shapes(a.shape, b.shape), result)
    axis, (a, b, h) = axis % y.ndim, _in_order(axis, reverse, *np.broadcast_arrays(a, b), y)
    lines = y.shape[:axis] + y.shape[axis + 1 :]
    start = np.broadcast_to(np.asarray(0 if initial_state is None else initial_state, working), lines)
    final = np.array(start) if return_state else None
    for block in blocks(y.shape, axis):
        gains, own = a[block], block[:axis] + block[axis + 1 :]
        if not block[axis].start:
            states = _states(start[own], gains.shape, axis, working)
            if initial_state is None:  # the first gain multiplies nothing, so it may be anything
                gains = gains.copy()
                np.moveaxis(gains, axis, 0)[0] = 0
        h[block] = _run(_affine, gains, b[block], states, axis)
        if final is not None:
            final[own] = states[:, 0].reshape(np.shape(final[own]))
    return (y, final) if return_state else y
