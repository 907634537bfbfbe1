"""`concatenate`."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.axes import as_axis_or_none
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import Lengths, declare, with_axis
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View

CONTAINERS: dict[type, Callable[..., Any]] = {}
"""The `concatenate` of each class that holds arrays."""


def _shape(arrays: Any, *, axis: int | None) -> Lengths:
    shapes = arrays if isinstance(arrays, list) else [arrays[1:]] * arrays[0]  # one array is a sequence of its rows
    if axis is None:
        return (sum(map(math.prod, shapes)),)
    return with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))


@declare(_shape)
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`np.concatenate`: join arrays along an axis that they have, or flattened if `axis` is None.

    Quantized arrays of one format are joined as they are stored, along any axis but the last.

    >>> nk.concatenate([np.ones(2), np.zeros(1)])
    array([1., 1., 0.])
    """
    if not hasattr(arrays, "__len__"):
        raise TypeError(f"arrays is {type(arrays).__name__}; expected a sequence of arrays")
    if not len(arrays):
        raise ValueError("arrays is empty; expected at least one array")
    arrays = tuple(arrays)
    if type(arrays[0]) in CONTAINERS:
        return CONTAINERS[type(arrays[0])](arrays, as_axis_or_none(axis), dtype, out, stream)
    dtype = None if dtype is None else dtypes.as_dtype("dtype", dtype)
    return _CONCATENATE.apply(arrays, (("axis", as_axis_or_none(axis)), ("dtype", dtype)), out, stream)


def _result_dtype(found: list[DType], dtype: DType | None) -> DType:
    if dtype is None and len(set(found)) == 1:
        return found[0]
    for number, each in enumerate(found):
        if dtype is None:
            dtypes.require_dtype(f"arrays[{number}]", each, dtypes.NUMBERS)
        elif not dtypes.can_cast(each, dtype):
            raise TypeError(f"arrays[{number}] has dtype {each}; expected one that casts to {dtype} as 'same_kind'")
    return dtypes.promote(*found) if dtype is None else dtype


def _check(*views: View, axis: int | None, dtype: DType | None) -> Spec:
    dtype = _result_dtype([view.dtype for view in views], dtype)
    if axis is None:
        return Spec((sum(view.size for view in views),), dtype)
    first = views[0].shape
    if not first:
        raise ValueError("arrays[0] is a scalar; expected an array with at least one axis")
    axis = normalize_axis_index(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for number, view in enumerate(views):
        if (view.ndim, view.shape[:axis], view.shape[axis + 1 :]) != (len(first), before, after):
            raise ValueError(f"arrays[{number}] has shape {view.shape}; expected {first}, but for axis {axis}")
    return Spec((*before, sum(view.shape[axis] for view in views), *after), dtype)


def _reference(*arrays: NDArray[Any], axis: int | None, dtype: DType | None) -> NDArray[Any]:
    dtype = _result_dtype([array.dtype for array in arrays], dtype)
    y = np.empty(_shape([array.shape for array in arrays], axis=axis), dtype)
    return np.concatenate(arrays, axis, y, casting="unsafe")


def _lower(program: Program, result: View, *views: View, axis: int | None, dtype: DType | None) -> None:
    lengths = [view.size if axis is None else view.shape[axis] for view in views]
    before = (slice(None),) * ((axis or 0) % result.ndim)
    targets = (result[*before, start:end] for start, end in pairwise(accumulate(lengths, initial=0)))
    copies.copy_all(program, ((target.reshape(*view.shape), view) for target, view in zip(targets, views, strict=True)))


_CONCATENATE = Op("concatenate", ("arrays[]",), _check, _reference, _lower)
