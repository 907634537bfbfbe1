"""NumPy's functions that write through masks and indices, and the methods `at` and `reduceat` of its ufuncs."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays.compaction.op import PLACE, PUTMASK
from numbakern.arrays.gathers import as_indices
from numbakern.arrays.indexing import select
from numbakern.arrays.protocols import implements
from numbakern.arrays.ranges import arange
from numbakern.arrays.scatter.op import REDUCEAT, scatter
from numbakern.base import dtypes
from numbakern.call.creation import require_cast, resident
from numbakern.call.runtime_scalars import SCALARS
from numbakern.inline import scalars
from numbakern.numpy_api.searching import in_mode, unravelled
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt

_REDUCING = (
    "add multiply maximum minimum fmax fmin bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
)
"""The ufuncs whose terms may be grouped in any way."""


def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> Any:
    if not isinstance(a, Array):
        return NotImplemented
    places = in_mode(ind, a.size, mode).reshape(-1)
    if places.size and not a.size:
        raise IndexError("a is empty; expected an array that has the elements of ind")
    if not isinstance(v, SCALARS):
        if not (v := adopt("v", v).reshape(-1)).size:
            return None
        v = v if v.size in (1, places.size) else np.resize(v, places.size)
    flat = a._reshaped((a.size,))
    if flat is None:
        a[unravelled(a.shape, places)] = v
    else:
        flat[places] = v
    return None


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> Any:
    if not isinstance(arr, Array):
        return NotImplemented
    indices = as_indices(indices)
    if indices.ndim != (expected := 1 if axis is None else arr.ndim):
        raise ValueError(f"indices has shape {indices.shape}; expected {expected} axes")
    if axis is None:
        (arr if arr.ndim else arr[None])[unravelled(arr.shape, indices)] = values
        return None
    key: list[Any] = [
        arange(extent, device=arr.device).reshape(extent, *(1,) * (arr.ndim - 1 - each))
        if each != normalize_axis_index(axis, arr.ndim)
        else indices
        for each, extent in enumerate(arr.shape)
    ]
    arr[tuple(key)] = values
    return None


def _cycling(op: Any, a: Any, mask: Any, values: Any) -> Any:
    if not isinstance(a, Array):
        return NotImplemented
    if isinstance(values, np.ndarray | Array) and values.ndim:
        require_cast("values", values.dtype, a.dtype, "safe")
    mask, values = resident(a, mask)[1], resident(a, values, dtype=a.dtype)[1]
    if mask.size != a.size:
        raise ValueError(f"mask has {mask.size} elements; expected {a.size}, as the array has")
    if values.size:
        op(a, mask.reshape(a.shape).astype(bool, copy=False), values.reshape(-1).astype(a.dtype, copy=False))
    elif op is PLACE and mask.any():
        raise ValueError("vals is empty; expected values for the elements that the mask selects")
    return None


def _loop(ufunc: np.ufunc, *kinds: Any) -> Any:
    """The dtype that a ufunc computes in. NumPy raises if it has no loop for it."""
    dtype = scalars.promote(*kinds)
    result = ufunc(*np.zeros((2, 0), dtypes.computed_as(dtype))).dtype
    return result if ufunc is np.divide and dtype.kind in "biu" else dtype


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> Any:
    if not isinstance(a, Array):
        return NotImplemented
    b = b if isinstance(b, SCALARS) else adopt("b", b)
    weak = isinstance(b, SCALARS) and (a.dtype.kind not in "iu" or a.dtype == np.uint64)
    dtype = _loop(ufunc, a.dtype, scalars.kind_of("b", b) if weak else dtypes.as_dtype("b", adopt("b", b).dtype))
    if ufunc is np.divide and dtype.kind == "c":
        return NotImplemented
    view, axis, arrays = selection = select(a, indices if isinstance(indices, tuple) else (indices,))
    if arrays:
        scatter(view, axis, selection.integers(), b, ufunc.__name__, dtype)
    else:
        view[...] = ufunc(view, b)
    return None


def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    array, indices = adopt("array", array), as_indices(indices)
    if indices.ndim != 1:
        raise ValueError(f"indices has shape {indices.shape}; expected one axis")
    if not array.ndim:
        raise TypeError("array has no axes; expected at least one")
    if ufunc.__name__.startswith("logical"):
        dtype = np.bool_
    elif dtype is None and ufunc in (np.add, np.multiply) and array.dtype.kind in "biu":
        dtype = np.uint64 if array.dtype.kind == "u" else np.int64
    dtype = _loop(ufunc, dtypes.as_dtype("dtype", array.dtype if dtype is None else dtype, dtypes.NUMBERS))
    axis = normalize_axis_index(axis, array.ndim)
    return REDUCEAT(array, indices, axis=axis, length=array.shape[axis], ufunc=ufunc.__name__, dtype=dtype, out=out)


implements(np.put, _put)
implements(np.put_along_axis, _put_along_axis)
implements(np.putmask, lambda a, mask, values: _cycling(PUTMASK, a, mask, values))
implements(np.place, functools.partial(_cycling, PLACE))
for _ufunc in (getattr(np, name) for name in _REDUCING.split()):
    implements(_ufunc.reduceat, functools.partial(_reduceat, _ufunc))
for _ufunc in (getattr(np, name) for name in (*_REDUCING.split(), "subtract", "divide")):
    implements(_ufunc.at, functools.partial(_at, _ufunc))
