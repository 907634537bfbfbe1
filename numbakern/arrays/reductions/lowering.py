"""From a reduction over any axes to passes that each reduce the last axis of a view, in the order of its memory."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numbakern.arrays.operators import OPERATOR_KERNEL
from numbakern.arrays.reductions.params import Constants, Reduction, neutral_element
from numbakern.arrays.reductions.plans import KERNELS, MAX_ROWS_PER_VECTOR, Operands, Problem
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.rowwise import coalesce_outer_axes
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import as_scalar
from numbakern.inline.plans import Constant, record_elementwise
from numbakern.runtime import strides as arithmetic
from numbakern.tiles.group_shape import LANES

_WITH_TERMS = {
    **{f"nan{name}": (name, "skip_nan") for name in ("sum", "prod", "argmax", "argmin")},
    **{name: (name, "skip_nan") for name in ("nanmean", "nanvar", "nanstd")},
    **{name: (name, "nonzero") for name in ("any", "all", "require")},
    "count_nonzero": ("sum", "nonzero"),
    "sum_of_squares": ("sum", "square"),
    "norm": ("norm", "square"),
    "p_norm": ("p_norm", "power"),
    **{f"{name}_norm": (name, "magnitude") for name in ("sum", "max", "min")},
}
"""The name and the term that the kernels know a reduction by. Any other keeps its name, and has no term."""
_OF_BOOLS = {"sum": "any", "max": "any", "prod": "all", "min": "all"}
_LEAST_FOLDED, _LEAST_FOLDED_ROWS = 1 << 22, 64
"""With fewer elements or folded rows, the launches and partial results that folding adds cost more than it saves."""
_LEAST_RUNS = 8
"""In a row of so many loads of a whole warp, it matters little that the last is not full."""


class Task(NamedTuple):
    name: str
    axes: tuple[int, ...]
    parameter: float = 0
    """The `ddof` of a variance, or the p of a norm."""

    def count(self, shape: tuple[int, ...]) -> int:
        """The elements that each result is made of."""
        return math.prod(shape[axis] for axis in self.axes)


def masked(program: Program, name: str, x: View, where: View) -> View:
    """A copy of `x` in which only the elements `where` the mask holds can change the reduction."""
    copy, neutral = program.scratch(x.shape, x.dtype), Constant(x.dtype, *_scalar(neutral_element(name, x.dtype)))
    record_elementwise(program, OPERATOR_KERNEL, "where", (copy,), (where, x, neutral), (where.dtype, x.dtype, x.dtype))
    return copy


def lower_reduction(
    program: Program, name: str, y: View, x: View, axes: tuple[int, ...], parameter: float = 0, fault: Any = 0
) -> None:
    """Record `y = name(x, axes)`, for a contiguous `y` with or without the reduced axes. `fault` is for "require"."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    y, count = y.reshape(*(x.shape[axis] for axis in kept)), math.prod(x.shape[axis] for axis in axes)
    if not count:
        copies.fill(program, y, _of_nothing(name, parameter))
        return
    if name in _OF_BOOLS and y.dtype == dtypes.BOOL:
        name = _OF_BOOLS[name]
    elif name.removeprefix("nan") in ("sum", "mean", "prod") and not np.can_cast(x.dtype, y.dtype):
        x = copies.contiguous(program, x, y.dtype)  # NumPy casts each element to `dtype` before it adds
    reduction = _reduction(name, x.dtype, y.dtype)
    constants = Constants(elements=count, parameter=_scalar(reduction.accumulator.type(parameter)), fault=fault)
    if reduction.is_arg:
        x = copies.reshape(program, x.transpose((*kept, *axes)), *y.shape, count)
        _reduce_last_axis(program, reduction, y, x, constants)
        return

    # Reduced axes that are contiguous with each other become one axis. The others take a pass each, from the innermost.
    x = x.transpose((*kept, *_outermost_first(x, axes)))
    shape, (strides,) = arithmetic.merged(x.shape[y.ndim :], x.strides[y.ndim :])
    x = x.restride(y.shape + (shape or (1,)), x.strides[: y.ndim] + (strides or (0,)))
    while x.ndim > y.ndim + 1:
        order = _outermost_first(x, tuple(range(x.ndim - 1)))
        partial = program.scratch(tuple(x.shape[axis] for axis in order), reduction.partial().result)
        partial = partial.transpose(tuple(map(order.index, range(partial.ndim))))
        _reduce_last_axis(program, reduction.partial(), partial, x, constants)
        x, reduction = partial, reduction.of_partials()
    _reduce_last_axis(program, reduction, y, x, constants)


def _scalar(value: Any) -> Any:
    return as_scalar(np.asarray(value).tobytes())


def _of_nothing(name: str, parameter: float) -> float:
    if name.endswith(("mean", "var", "std")):
        return 0 if parameter < 0 else math.nan
    return math.inf if name == "p_norm" and parameter < 0 else name.endswith(("prod", "all"))


def _reduction(name: str, source: DType, result: DType) -> Reduction:
    """Chooses the accumulator, which has at least the 4 bytes that lanes exchange."""
    if name == "sum" and source == dtypes.BOOL and result.kind in "iu":
        name = "count_nonzero"
    name, term = _WITH_TERMS.get(name, (name, ""))
    held = source if name.startswith("arg") else result
    if name.endswith(("var", "std")):
        held = dtypes.promote(dtypes.FLOAT64 if source.kind in "biu" else source, result)
    reduction = Reduction(name, source, dtypes.computed_as(held), result, term)
    if held.kind not in "biu":
        return reduction
    if name in ("sum", "prod") or term == "nonzero":  # int64 wraps as every narrower or unsigned type does
        return replace(reduction, name="wrapping_prod" if name == "prod" else name, accumulator=dtypes.INT64)
    return replace(reduction, accumulator=dtypes.INT32) if held.itemsize < 4 else reduction


def _outermost_first(x: View, axes: tuple[int, ...]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(x.strides[axis]) or -math.inf)


def _reduce_last_axis(program: Program, reduction: Reduction, y: View, x: View, constants: Constants) -> None:
    order = _outermost_first(x, tuple(range(y.ndim)))
    x, y = x.transpose((*order, y.ndim)), y.transpose(order)
    target = y if y.contiguous else program.scratch(y.shape, y.dtype)
    (x,) = coalesce_outer_axes(program, x)
    if (fold := _rows_to_fold(reduction, x)) > 1:
        x, reduction = _reduce_folded(program, reduction.partial(), x, fold, constants), reduction.of_partials()
    program.dispatch(KERNELS, Problem.of(reduction, x), Operands(x, target, constants))
    if target is not y:
        copies.copy(program, y, target)


def _rows_to_fold(reduction: Reduction, x: View) -> int:
    """How many rows of a dense matrix `x.T` to take as one, so that they are whole vectors that fill a warp's loads.

    Elements of 4 bytes or more are loaded quickly enough one by one.
    """
    if x.ndim != 2 or x.itemsize >= 4 or reduction.is_arg or x.offset % VECTOR_BYTES or x.size < _LEAST_FOLDED:
        return 1
    (columns, rows), run = x.shape, MAX_ROWS_PER_VECTOR * LANES
    if columns == 1 or not x.moveaxis(0, 1).contiguous:
        return 1
    fold = MAX_ROWS_PER_VECTOR // math.gcd(columns, MAX_ROWS_PER_VECTOR)
    while fold * columns % run and fold * columns < _LEAST_RUNS * run:
        fold *= 2
    return fold if rows >= _LEAST_FOLDED_ROWS * fold else 1


def _reduce_folded(program: Program, reduction: Reduction, x: View, fold: int, constants: Constants) -> View:
    """Partial results, for each column of `x.T`: of each of the `fold` rows in a folded one, and of those left over."""
    columns, (rows, left_over) = x.shape[0], divmod(x.shape[1], fold)
    partials = program.scratch((fold + bool(left_over), columns), reduction.result)
    folded = x.restride((fold * columns, rows), (x.itemsize, fold * columns * x.itemsize))
    for source, target in [(folded, partials[:fold]), (x[:, rows * fold :], partials[fold:])][: 1 + bool(left_over)]:
        program.dispatch(KERNELS, Problem.of(reduction, source), Operands(source, target, constants))
    return partials.moveaxis(0, 1)
