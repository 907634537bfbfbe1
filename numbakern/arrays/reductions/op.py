"""`sum`, `mean`, `max`, `min`, `argmax` and `argmin`, with NumPy's meanings. They are also methods of `Array`."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from numbakern.arrays.protocols import implements
from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.arrays.reductions.streaming import split_reduction
from numbakern.base import dtypes
from numbakern.base.axes import as_axes, as_integer
from numbakern.base.dtypes import DType
from numbakern.call.copies import cast_on_host
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Split
from numbakern.call.view import Spec, View
from numbakern.runtime.array import register

Axes = tuple[int, ...] | None


def _shape(x: Lengths, *, axis: Any, keepdims: bool) -> Lengths:
    reduced = _resolved(as_axes(axis), len(x))
    return tuple(1 if index in reduced else n for index, n in enumerate(x) if keepdims or index not in reduced)


@declare(_shape)
def sum(
    x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """The sum over `axis`: an integer, a tuple, or None for all. Integers widen to 64 bits unless `dtype` is given."""
    return _reduce("sum", x, axis, dtype, keepdims, out, stream)


@declare(_shape)
def mean(
    x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """The mean over `axis`. That of integers is float64, and that of no elements is NaN."""
    return _reduce("mean", x, axis, dtype, keepdims, out, stream)


@declare(_shape)
def max(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The largest element over `axis`, or NaN if there is one."""
    return _reduce("max", x, axis, None, keepdims, out, stream)


@declare(_shape)
def min(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The smallest element over `axis`, or NaN if there is one."""
    return _reduce("min", x, axis, None, keepdims, out, stream)


@declare(_shape, discrete=True)
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The int64 position of the first largest element, or of the first NaN. With no `axis`, `x` is flattened."""
    return _reduce("argmax", x, axis if axis is None else as_integer("axis", axis), None, keepdims, out, stream)


@declare(_shape, discrete=True)
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """As `argmax`, for the first smallest element."""
    return _reduce("argmin", x, axis if axis is None else as_integer("axis", axis), None, keepdims, out, stream)


def _reduce(name: str, x: Any, axis: Any, dtype: Any, keepdims: bool, out: Any, stream: Any) -> Any:
    dtype = None if dtype is None else dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS)
    # A dtype compares equal to None if it is float64, so the plan's key holds it in a tuple.
    wanted = () if dtype is None else (dtype,)
    settings = ("name", name), ("axes", as_axes(axis)), ("wanted", wanted), ("keepdims", bool(keepdims))
    return _REDUCE.apply_to_one(x, settings, out, stream)


def _resolved(axes: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim, "axis")


def _result_dtype(name: str, dtype: DType, wanted: tuple[DType, ...]) -> DType:
    whole = dtype.kind in "biu"
    if name == "sum":
        return wanted[0] if wanted else np.dtype("u8" if dtype.kind == "u" else "i8") if whole else dtype
    if name == "mean":
        if wanted and wanted[0].kind in "biu":
            raise TypeError(f"dtype is {wanted[0]}; expected a float or complex dtype for a mean")
        return wanted[0] if wanted else dtypes.FLOAT64 if whole else dtype
    if dtype.kind == "c":
        raise TypeError(f"x has dtype {dtype}; expected a real dtype, since complex numbers have no {name}")
    return dtypes.INT64 if name.startswith("arg") else dtype


def _check(x: View, *, name: str, axes: Axes, wanted: tuple[DType, ...], keepdims: bool) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.NUMBERS)
    reduced = _resolved(axes, x.ndim)
    if name not in ("sum", "mean") and any(x.shape[axis] == 0 for axis in reduced):
        raise ValueError(f"x has shape {x.shape}; expected at least one element along axes {reduced} for its {name}")
    return Spec(_shape(x.shape, axis=axes, keepdims=keepdims), _result_dtype(name, x.dtype, wanted))


def _reference(x: NDArray[Any], *, name: str, axes: Axes, wanted: tuple[DType, ...], keepdims: bool) -> Any:
    if name not in ("sum", "mean"):
        axis = axes[0] if axes and name.startswith("arg") else axes
        return getattr(np, name)(x.astype(dtypes.computed_as(x.dtype), copy=False), axis, keepdims=keepdims)
    result = _result_dtype(name, x.dtype, wanted)
    widest = result if result.kind in "biu" else dtypes.promote(result, dtypes.FLOAT64)
    terms: Any = (cast_on_host(x, result) if wanted else x).astype(widest)
    total = terms.sum(axes, widest, keepdims=keepdims)
    return total if name == "sum" else total / np.prod([x.shape[axis] for axis in _resolved(axes, x.ndim)])


def _lower(program: Program, y: View, x: View, *, name: str, axes: Axes, **_: Any) -> None:
    lower_reduction(program, name, y, x, _resolved(axes, x.ndim))


def _split(x: View, *, name: str, axes: Axes, wanted: tuple[DType, ...], keepdims: bool) -> Split:
    def reduce(name: str, part: Any, dtype: DType | None) -> Any:
        return _reduce(name, part, axes, dtype, keepdims, None, None)

    return split_reduction(reduce, x, name, _resolved(axes, x.ndim), _result_dtype(name, x.dtype, wanted), keepdims)


_REDUCE = Op("reduction", ("x",), _check, _reference, _lower, split=_split)
_FUNCTIONS = (sum, mean, max, min, argmax, argmin)

register(**{function.__name__: function for function in _FUNCTIONS})
for _function in _FUNCTIONS:
    implements(getattr(np, _function.__name__), _function)
implements(np.amax, max)
implements(np.amin, min)
