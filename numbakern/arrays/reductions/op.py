"""`sum`, `mean`, `max`, `min`, `argmax` and `argmin`, and `reduce` for the rest of NumPy's reductions."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from numbakern.arrays.reductions.lowering import Task, lower_reduction, masked
from numbakern.arrays.reductions.reference import reduce_on_host
from numbakern.arrays.reductions.streaming import split_reduction
from numbakern.base import dtypes
from numbakern.base.axes import as_axes, as_integer
from numbakern.base.dtypes import DType
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Split
from numbakern.call.view import Spec, View

Axes = tuple[int, ...] | None

NORMS = ("norm", "p_norm", "sum_norm", "max_norm", "min_norm", "sum_of_squares")
"""√Σ|x|², (Σ|x|ᵖ)^(1/p), Σ|x|, max |x|, min |x| and Σ|x|²."""
_PUBLIC = frozenset(("sum", "mean", "max", "min", "argmax", "argmin"))


def _shape(x: Lengths, *, axis: Any, keepdims: bool) -> Lengths:
    reduced = _resolved(as_axes(axis), len(x))
    return tuple(1 if index in reduced else n for index, n in enumerate(x) if keepdims or index not in reduced)


@declare(_shape)
def sum(
    x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """The sum over `axis`: an integer, a tuple, or None for all. Integers widen to 64 bits unless `dtype` is given.

    >>> print(nk.sum(np.array([[1, 2], [3, 4]]), axis=0))
    [4 6]
    """
    return reduce("sum", x, axis, dtype, keepdims, out, stream)


@declare(_shape)
def mean(
    x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """The mean over `axis`. That of integers is float64, and that of no elements is NaN.

    >>> print(nk.mean(np.array([[1, 2], [3, 4]]), axis=1))
    [1.5 3.5]
    """
    return reduce("mean", x, axis, dtype, keepdims, out, stream)


@declare(_shape)
def max(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The largest element over `axis`, or NaN if there is one.

    >>> print(nk.max(np.array([[1, 5], [3, 4]]), axis=0))
    [3 5]
    """
    return reduce("max", x, axis, None, keepdims, out, stream)


@declare(_shape)
def min(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The smallest element over `axis`, or NaN if there is one.

    >>> print(nk.min(np.array([[1, 5], [3, 4]])))
    1
    """
    return reduce("min", x, axis, None, keepdims, out, stream)


@declare(_shape, discrete=True)
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The int64 position of the first largest element, or of the first NaN. With no `axis`, `x` is flattened.

    >>> print(nk.argmax(np.array([1, 7, 7])))
    1
    """
    return reduce("argmax", x, axis if axis is None else as_integer("axis", axis), None, keepdims, out, stream)


@declare(_shape, discrete=True)
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> Any:
    """As `argmax`, for the first smallest element.

    >>> print(nk.argmin(np.array([[1, 5], [4, 3]]), axis=1))
    [0 1]
    """
    return reduce("argmin", x, axis if axis is None else as_integer("axis", axis), None, keepdims, out, stream)


def reduce(
    name: str,
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    stream: Any = None,
    where: Any = None,
    parameter: float = 0,
) -> Any:
    """The reduction that NumPy calls `name`, or one of `NORMS`. `parameter` is a variance's `ddof`, or a norm's p.

    `where` is for those that have a neutral element: sums, also of squares, products, extremes, `any` and `all`.
    """
    # A dtype compares equal to None if it is float64, so the plan's key holds it in a tuple.
    wanted = () if dtype is None else (dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS),)
    axes = (axis,) if type(axis) is int else as_axes(axis)
    settings = ("name", name), ("axes", axes), ("wanted", wanted), ("keepdims", bool(keepdims))
    if where is None and name in _PUBLIC:
        return _REDUCE.apply_to_one(x, settings, out, stream)
    return _REDUCE_WHERE.apply((x, where), (*settings, ("parameter", parameter)), out, stream)


def require(condition: Any, error: type[Exception], message: str) -> None:
    """Raise unless all of an array of bool is true. On a GPU the error comes at the next wait."""
    _REQUIRE(condition, error=error, message=message)


def result_dtype(name: str, dtype: DType, wanted: Any = None) -> DType:
    """Of a reduction of `dtype`, for the argument `dtype=wanted`."""
    return _result_dtype(name, dtype, () if wanted is None else (dtypes.as_dtype("dtype", wanted, dtypes.NUMBERS),))


def _resolved(axes: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim, "axis")


def _result_dtype(name: str, dtype: DType, wanted: tuple[DType, ...]) -> DType:
    whole, name = dtype.kind in "biu", name.removeprefix("nan")
    if name in ("sum", "prod"):
        return wanted[0] if wanted else np.dtype("u8" if dtype.kind == "u" else "i8") if whole else dtype
    if name in ("mean", "var", "std", *NORMS):
        if wanted and wanted[0].kind in "biu":
            raise TypeError(f"dtype is {wanted[0]}; expected a float or complex dtype for a {name}")
        is_real = name != "mean" and dtype.kind == "c"
        return wanted[0] if wanted else dtypes.FLOAT64 if whole else np.finfo(dtype).dtype if is_real else dtype
    return dtype if name in ("max", "min") else dtypes.BOOL if name in ("any", "all") else dtypes.INT64


def _check(
    x: View, where: View | None = None, *, name: str, axes: Axes, wanted: tuple[DType, ...], keepdims: bool, **_: Any
) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.NUMBERS)
    reduced = _resolved(axes, x.ndim)
    if name.endswith(("max", "min", "min_norm")) and any(x.shape[axis] == 0 for axis in reduced):
        raise ValueError(f"x has shape {x.shape}; expected at least one element along axes {reduced} for its {name}")
    if where is not None:
        dtypes.require_dtype("where", where.dtype, (dtypes.BOOL,))
        where.broadcast_to(x.shape, "where")
    return Spec(_shape(x.shape, axis=axes, keepdims=keepdims), _result_dtype(name, x.dtype, wanted))


def _task(x: Any, *, name: str, axes: Axes, parameter: float = 0, **_: Any) -> Task:
    """Whole numbers have no NaN to skip."""
    return Task(name.removeprefix("nan") if x.dtype.kind in "biu" else name, _resolved(axes, x.ndim), parameter)


def _reference(x: NDArray[Any], where: NDArray[Any] | None = None, **settings: Any) -> Any:
    task = _task(x, **settings)
    result = reduce_on_host(task, x, where, _result_dtype(task.name, x.dtype, settings["wanted"]))
    return np.reshape(result, _shape(x.shape, axis=task.axes, keepdims=settings["keepdims"]))


def _lower(program: Program, y: View, x: View, where: View | None = None, **settings: Any) -> None:
    name, axes, parameter = _task(x, **settings)
    lower_reduction(program, name, y, x if where is None else masked(program, name, x, where), axes, parameter)


def _split(x: View, *, name: str, axes: Axes, wanted: tuple[DType, ...], keepdims: bool) -> Split:
    def of_block(name: str, part: Any, dtype: DType | None) -> Any:
        return reduce(name, part, axes, dtype, keepdims)

    return split_reduction(of_block, x, name, _resolved(axes, x.ndim), _result_dtype(name, x.dtype, wanted), keepdims)


def _require_on_host(condition: NDArray[Any], *, error: type[Exception], message: str) -> bool:
    if not condition.all():
        raise error(message)
    return True


def _lower_require(program: Program, y: View, condition: View, *, error: type[Exception], message: str) -> None:
    lower_reduction(program, "require", y, condition, _resolved(None, condition.ndim), 0, program.fault(error, message))


_REDUCE = Op("reduction", ("x",), _check, _reference, _lower, split=_split)
_REDUCE_WHERE = Op("reduction", ("x", "where?"), _check, _reference, _lower)
"""It is reached only through NumPy's functions on an `Array`, so it has no host array to stream."""
_REQUIRE = Op("", ("condition",), lambda condition, **_: Spec((), dtypes.BOOL), _require_on_host, _lower_require)
