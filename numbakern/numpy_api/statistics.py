"""NumPy's reductions with all their keywords, running sums, averages and covariances."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakern.arrays.protocols import implements
from numbakern.arrays.reductions.op import reduce, require, result_dtype
from numbakern.base import dtypes, options
from numbakern.base.axes import as_axis_or_none
from numbakern.base.dtypes import DType
from numbakern.call.creation import empty, resident
from numbakern.runtime import streams
from numbakern.runtime.array import Array, register
from numbakern.scans.prefix.op import cumprod, cumsum

Function = Callable[..., Any]

_COMBINED_BY = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_COMBINED_BY |= {"nansum": np.add, "nanprod": np.multiply, "nanmax": np.fmax, "nanmin": np.fmin}


def _resident_or_none(*values: Any) -> list[Any]:
    arrays = iter(resident(*(value for value in values if value is not None)))
    return [None if value is None else next(arrays) for value in values]


def _on(stream: Any) -> AbstractContextManager[None]:
    """The methods that are also ops of `numbakern` take their `stream`."""
    return options.override(stream=streams.for_call(stream))


def _is_whole(dtype: Any) -> bool:
    return dtype is not None and np.dtype(dtype).kind in "biu"


def _without_nan(a: Any, neutral: int) -> Any:
    return a if _is_whole(a.dtype) else np.where(np.isnan(a), neutral, a)


def _dtype_for(out: Any, name: str, a: Any, dtype: Any) -> Any:
    """With no `dtype`, floats accumulate in that of a wider `out`, where they neither overflow nor round as soon."""
    given: Any
    wanted: Any
    given, wanted = getattr(a, "dtype", None), getattr(out, "dtype", None)
    if dtype is not None or name.endswith(("max", "min")) or not all(isinstance(x, np.dtype) for x in (given, wanted)):
        return dtype
    own = result_dtype(name, given) if given in dtypes.NUMBERS else dtypes.BOOL
    return (
        wanted
        if wanted.kind == ("c" if own.kind == "c" else "f") and wanted in dtypes.NUMBERS and np.can_cast(own, wanted)
        else None
    )


def _finished(result: Any, dtype: DType, out: Any) -> Any:
    result = result.astype(dtype, copy=False)
    # A sum over no axis is a copy, and checks `out` as every other reduction does.
    return result if out is None else reduce("sum", result, (), dtype, out=out)


# Reductions that have a neutral element


def _folded(name: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, initial: Any, where: Any) -> Any:
    (a,), is_extreme = resident(a), name.endswith(("max", "min"))
    if name.startswith("nan") and _is_whole(dtype):  # the cast comes first, and would hide a NaN
        a, name = _without_nan(a, name == "nanprod"), name.removeprefix("nan")
    mask = None if where is True else where
    if initial is None:
        if is_extreme and mask is not None:
            raise ValueError(f"where is given with no initial; expected one, since {name} does not have an identity")
        return reduce(name, a, axis, dtype, keepdims, out, where=mask)
    if is_extreme and not a.size:
        result = reduce("sum", a, axis, a.dtype, keepdims)
        result[...] = initial
        return _finished(result, a.dtype, out)
    result = reduce(name, a, axis, dtype, keepdims, where=mask)
    start = initial.astype(result.dtype) if isinstance(initial, Array) else result.dtype.type(initial)
    return _COMBINED_BY[name](result, start, out=out)


def _accumulation(name: str) -> Function:
    def accumulation(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
        *,
        stream: Any = None,
    ) -> Any:
        dtype = dtype if out is None else _dtype_for(out, name, a, dtype)
        if initial is None and where is True and (dtype is None or not name.startswith("nan")):
            return reduce(name, a, axis, dtype, keepdims, out, stream)
        with _on(stream):
            return _folded(name, a, axis, dtype, out, keepdims, initial, where)

    return accumulation


def _extreme(name: str) -> Function:
    """The same with no `dtype`."""
    accumulation = _accumulation(name)
    return lambda a, axis=None, out=None, keepdims=False, initial=None, where=True, *, stream=None: accumulation(
        a, axis, None, out, keepdims, initial, where, stream=stream
    )


def _truth(name: str) -> Function:
    def truth(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return reduce(name, a, axis, None, keepdims, out, where=None if where is True else where)

    return truth


def _position(name: str) -> Function:
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False, stream: Any = None) -> Any:
        axis = as_axis_or_none(axis)
        if name.startswith("nan") and not _is_whole(a.dtype):
            message = "All-NaN slice encountered: a holds only NaN along axis; expected a number"
            require(~np.isnan(reduce("nanmax", a, axis)), ValueError, message)
        return reduce(name, a, axis, None, keepdims, out, stream)

    return position


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce("count_nonzero", a, axis, None, keepdims)


def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.subtract(reduce("max", a, axis, None, keepdims), reduce("min", a, axis, None, keepdims), out=out)


# Means and variances


def _selection(name: str, a: Any, where: Any, axis: Any, keepdims: bool) -> tuple[Any, Any]:
    """The mask of the elements that count, or None for all, and how many do for each result."""
    mask: Any = None if where is True else resident(a, where)[1]
    if mask is not None:
        dtypes.require_dtype("where", mask.dtype, (dtypes.BOOL,))
        mask = np.broadcast_to(mask, a.shape)
    if name.startswith("nan"):
        mask = a == a if mask is None else (a == a) & mask
    if mask is None:
        return None, math.prod(a.shape if axis is None else (a.shape[i] for i in normalize_axis_tuple(axis, a.ndim)))
    return mask, _count_nonzero(mask, axis, keepdims=keepdims)


def _mean_where(a: Any, axis: Any, dtype: DType, keepdims: bool, mask: Any, count: Any) -> Any:
    return reduce("sum", a, axis, dtypes.computed_as(dtype), keepdims, where=mask) / count


def _mean(name: str) -> Function:
    def mean(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
        stream: Any = None,
    ) -> Any:
        dtype = dtype if out is None else _dtype_for(out, name, a, dtype)
        if where is True and (dtype is None or not _is_whole(dtype)):
            return reduce(name, a, axis, dtype, keepdims, out, stream)
        a = resident(a, where)[0] if type(a) is not Array else a
        truncates = _is_whole(dtype) and (name == "mean" or _is_whole(a.dtype))
        dtype = np.dtype(dtype) if truncates else result_dtype(name, a.dtype, dtype)
        with _on(stream):
            mask, count = _selection(name, a, where, axis, keepdims)
            return _finished(_mean_where(a, axis, dtype, keepdims, mask, count), dtype, out)

    return mean


def _spread(name: str) -> Function:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError(f"ddof is {ddof} and correction is {correction}; expected only one of them")
        ddof = float(ddof if correction is None else correction)
        dtype = dtype if out is None else _dtype_for(out, name, a, dtype)
        if where is True and mean is None:
            return reduce(name, a, axis, dtype, keepdims, out, parameter=ddof)
        a, mean = _resident_or_none(a, mean, None if where is True else where)[:2]
        dtype = result_dtype(name, a.dtype, dtype)
        mask, count = _selection(name, a, where, axis, True)
        computed = dtypes.computed_as(dtypes.promote(result_dtype("mean", a.dtype), dtype))
        if mean is not None:
            deviations = a - mean.astype(dtypes.promote(computed, mean.dtype), copy=False)
        else:  # the second mean is the rounding error of the first
            deviations = a - _mean_where(a, axis, computed, True, mask, count).astype(computed)
            deviations -= _mean_where(deviations, axis, computed, True, mask, count).astype(computed)
        freedom = count - ddof
        variance = reduce("sum_of_squares", deviations, axis, None, True, where=mask) / np.maximum(freedom, 0)
        if name.startswith("nan") and not _is_whole(a.dtype):
            variance = np.where(freedom > 0, variance, np.nan)
        result = np.sqrt(variance) if name.endswith("std") else variance
        return _finished(result if keepdims else np.squeeze(result, axis), dtype, out)

    return spread


def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a, weights = _resident_or_none(a, weights)
    axes = None if axis is None else normalize_axis_tuple(axis, a.ndim, "axis")
    if weights is None:
        mean = reduce("mean", a, axes, None, keepdims)
        total = mean.dtype.type(_selection("mean", a, True, axes, keepdims)[1])
    else:
        if weights.shape != a.shape:
            if axes is None:
                raise TypeError(f"weights has shape {weights.shape} and a {a.shape}; expected an axis, as they differ")
            if weights.shape != (along := tuple(a.shape[i] for i in axes)):
                raise ValueError(f"weights has shape {weights.shape}; expected {along}, that of a along axis")
            shape = [n if i in axes else 1 for i, n in enumerate(a.shape)]
            weights = weights.transpose(sorted(range(len(axes)), key=axes.__getitem__)).reshape(shape)
        dtype = dtypes.promote(result_dtype("mean", a.dtype), weights.dtype)
        computed = dtypes.computed_as(dtype)
        total = reduce("sum", weights, axes, computed, keepdims)
        require(total != 0, ZeroDivisionError, "weights sum to zero; expected ones that can be normalized")
        weights = weights if dtypes.promote(a.dtype, weights.dtype) == computed else weights.astype(computed)
        mean = (reduce("sum", a * weights, axes, None, keepdims) / total).astype(dtype, copy=False)
    if not returned:
        return mean
    totals = np.empty_like(mean)
    totals[...] = total
    return mean, totals


def _observation_weights(fweights: Any, aweights: Any, count: int) -> Any:
    """The product of those that are given, in float64."""
    product = None
    for name, given in (("fweights", fweights), ("aweights", aweights)):
        if given is not None:
            if given.shape != (count,):
                raise RuntimeError(f"{name} has shape {given.shape}; expected ({count},), one for each observation")
            weights = given.astype(np.float64)
            if name == "fweights" and not _is_whole(given.dtype):
                require(weights % 1 == 0, TypeError, "fweights holds a fraction; expected whole numbers")
            require(~(weights < 0), ValueError, f"{name} holds a negative number; expected none")
            product = weights if product is None else product * weights
    return product


def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof is {ddof}; expected an integer")
    m, y, fweights, aweights = _resident_or_none(m, y, fweights, aweights)
    given = {name: array for name, array in (("m", m), ("y", y)) if array is not None}
    dtype = dtypes.promote(dtypes.FLOAT64, *(x.dtype for x in given.values())) if dtype is None else np.dtype(dtype)
    matrices = []
    for name, array in given.items():
        if array.ndim > 2:
            raise ValueError(f"{name} has shape {array.shape}; expected at most 2 dimensions")
        one_variable = array.ndim < 2 or (name == "y" and array.shape[0] == 1)
        matrix = array.reshape(1, array.size) if one_variable else array
        matrices.append(matrix.T if one_variable and not rowvar else matrix)

    # The data keep their orientation, so that nothing is transposed in memory
    axis = 1 if rowvar else 0
    if not matrices[0].shape[1 - axis]:
        return empty((0, 0), device=m.device)
    data = matrices[0] if y is None else np.concatenate(matrices, 1 - axis)
    data = data if np.can_cast(data.dtype, dtype) else data.astype(dtype)
    weights = _observation_weights(fweights, aweights, data.shape[axis])
    ddof = (0 if bias else 1) if ddof is None else ddof
    if weights is None:
        mean, freedom = reduce("mean", data, axis, dtype, True), max(data.shape[axis] - ddof, 0)
    else:
        mean, total = _average(data, axis, weights, keepdims=True).astype(dtype), weights.sum()
        freedom = np.maximum(total - (ddof if aweights is None else ddof * (weights * aweights).sum() / total), 0)
    centred = data - mean if rowvar else (data - mean).T
    other = centred if weights is None else centred * weights
    covariance = centred @ (np.conjugate(other) if dtype.kind == "c" else other).T
    covariance /= freedom
    return np.squeeze(covariance)


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = _cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c /= deviations[:, None]
    c /= deviations
    for part in (c.real, c.imag) if c.dtype.kind == "c" else (c,):
        np.clip(part, -1, 1, out=part)  # rounding can leave it just outside
    return c


# Running sums and products


def _skipping_nan(scan: Function, neutral: int) -> Function:
    return lambda a, axis=None, dtype=None, out=None: scan(_without_nan(a, neutral), axis, dtype=dtype, out=out)


def _cumulative(name: str, scan: Function) -> Function:
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        (x,) = resident(x)
        if axis is None and x.ndim > 1:
            raise ValueError(f"x has shape {x.shape}; expected an axis, since it has more than one dimension")
        if not include_initial:
            return scan(x, axis, dtype=dtype, out=out)
        shape = list(x.shape or (1,))
        axis = normalize_axis_index(axis or 0, len(shape))
        shape[axis] += 1
        result, before = empty(shape, result_dtype(name, x.dtype, dtype), device=x.device), (slice(None),) * axis
        result[*before, 0] = int(name == "prod")
        scan(x, axis, dtype=dtype, out=result[*before, 1:])
        return _finished(result, result.dtype, out)

    return cumulative


_FAMILIES: dict[Function, tuple[str, ...]] = {
    _accumulation: ("sum", "prod", "nansum", "nanprod"),
    _extreme: ("max", "min", "nanmax", "nanmin"),
    _truth: ("any", "all"),
    _position: ("argmax", "argmin", "nanargmax", "nanargmin"),
    _mean: ("mean", "nanmean"),
    _spread: ("var", "std", "nanvar", "nanstd"),
}
_DEFINITIONS = {name: family(name) for family, names in _FAMILIES.items() for name in names}
_DEFINITIONS |= {
    "amax": _DEFINITIONS["max"],
    "amin": _DEFINITIONS["min"],
    "count_nonzero": _count_nonzero,
    "ptp": _ptp,
    "average": _average,
    "cov": _cov,
    "corrcoef": _corrcoef,
    "nancumsum": _skipping_nan(cumsum, 0),
    "nancumprod": _skipping_nan(cumprod, 1),
    "cumulative_sum": _cumulative("sum", cumsum),
    "cumulative_prod": _cumulative("prod", cumprod),
}
for _name, _definition in _DEFINITIONS.items():
    implements(getattr(np, _name), _definition)
for _name in ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "mean", "var", "std"):
    _method, _example = _DEFINITIONS[_name], getattr(np.array([1, 3]), _name)()
    _method.__name__, _method.__qualname__ = _name, f"Array.{_name}"
    _method.__doc__ = f"`np.{_name}` of the array.\n\n>>> print(nk.asarray([1, 3]).{_name}())\n{_example}\n"
    register(**{_name: _method})
