"""From a reduction over any axes to passes that each reduce the last axis of a view, in the order of its memory."""

import math

import numpy as np

from numbakern.arrays.reductions.plans import KERNELS, Operands, Problem, accumulator_for
from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.rowwise import coalesce_outer_axes
from numbakern.call.view import View
from numbakern.runtime import strides as arithmetic


def lower_reduction(program: Program, name: str, y: View, x: View, axes: tuple[int, ...]) -> None:
    """Record `y = name(x, axes)`, for a contiguous `y` with or without the reduced axes."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    y, count = y.reshape(*(x.shape[axis] for axis in kept)), math.prod(x.shape[axis] for axis in axes)
    if not count:
        copies.fill(program, y, math.nan if name == "mean" else 0)
        return
    if name.startswith("arg"):
        _reduce_last_axis(program, name, y, copies.reshape(program, x.transpose((*kept, *axes)), *y.shape, count))
        return
    if not np.can_cast(x.dtype, y.dtype):  # NumPy casts each element to `dtype` before it adds
        x = copies.contiguous(program, x, y.dtype)
    if y.dtype == dtypes.BOOL and name == "sum":
        name = "max"

    # Reduced axes that are contiguous with each other become one axis. The others take a pass each, from the innermost.
    x = x.transpose((*kept, *_outermost_first(x, axes)))
    shape, (strides,) = arithmetic.merged(x.shape[y.ndim :], x.strides[y.ndim :])
    x = x.restride(y.shape + (shape or (1,)), x.strides[: y.ndim] + (strides or (0,)))
    early = "sum" if name == "mean" else name
    while x.ndim > y.ndim + 1:
        order = _outermost_first(x, tuple(range(x.ndim - 1)))
        partial = program.scratch(tuple(x.shape[axis] for axis in order), accumulator_for(name, y.dtype))
        partial = partial.transpose(tuple(map(order.index, range(partial.ndim))))
        _reduce_last_axis(program, early, partial, x)
        x = partial
    _reduce_last_axis(program, name, y, x, count)


def _outermost_first(x: View, axes: tuple[int, ...]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(x.strides[axis]) or -math.inf)


def _reduce_last_axis(program: Program, name: str, y: View, x: View, count: int = 1) -> None:
    """Reduce the last axis of `x`. A mean divides by `count`."""
    order = _outermost_first(x, tuple(range(y.ndim)))
    x, y = x.transpose((*order, y.ndim)), y.transpose(order)
    target = y if y.contiguous else program.scratch(y.shape, y.dtype)
    (x,) = coalesce_outer_axes(program, x)
    accumulator = accumulator_for(name, x.dtype if name.startswith("arg") else y.dtype)
    program.dispatch(KERNELS, Problem.of(name, x, accumulator, y.dtype), Operands(x, target, count))
    if target is not y:
        copies.copy(program, y, target)
