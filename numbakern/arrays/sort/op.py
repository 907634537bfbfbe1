"""`sort` and `argsort`, and the ops behind `np.lexsort` and `np.partition`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from numbakern.arrays.gathers import record_take_along
from numbakern.arrays.sort import reference
from numbakern.arrays.sort.params import Order
from numbakern.arrays.sort.plans import record_lexsort, record_sort
from numbakern.base import dtypes
from numbakern.base.axes import as_axis_or_none
from numbakern.call import copies
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Split, broadcasting
from numbakern.call.view import Spec, View


def _shape(x: Lengths, *, axis: int | None) -> Lengths:
    return (math.prod(x),) if axis is None else x


@declare(_shape)
def sort(x: Any, axis: int | None = -1, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """`x` sorted along `axis`, or flattened first if that is None. The sort is stable.

    NaN comes last in either direction, and -0.0 equals 0.0. Complex numbers go by their real parts first.

    >>> nk.sort(np.array([3.0, np.nan, 1.0, 2.0]), descending=True)
    array([ 3.,  2.,  1., nan])
    """
    return _SORT.apply_to_one(x, (("axis", as_axis_or_none(axis)), ("descending", bool(descending))), out, stream)


@declare(_shape, discrete=True)
def argsort(x: Any, axis: int | None = -1, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The int64 positions that `sort` takes its values from. Those of equal values rise, in either direction.

    >>> nk.argsort(np.array([7, 9, 7, 1]), descending=True)
    array([1, 0, 2, 3])
    """
    return _ARGSORT.apply_to_one(x, (("axis", as_axis_or_none(axis)), ("descending", bool(descending))), out, stream)


def _check_sort(x: View, *, axis: int | None, **_: Any) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.NUMBERS)
    if axis is not None:
        normalize_axis_index(axis, x.ndim)
    return Spec(_shape(x.shape, axis=axis), x.dtype)


def _check_argsort(*keys: View, axis: int | None, **_: Any) -> Spec:
    specs = [_check_sort(key, axis=axis) for key in keys]
    if len({key.shape for key in keys}) > 1:
        raise ValueError(f"keys have shapes {[key.shape for key in keys]}; expected one shape")
    return Spec(specs[0].shape, dtypes.INT64)


def _on_host(function: Callable[[NDArray[Any], bool], NDArray[Any]]) -> Callable[..., NDArray[Any]]:
    def along_axis(x: NDArray[Any], *, axis: int | None, descending: bool) -> NDArray[Any]:
        if axis is None:
            return function(x.reshape(-1), descending)
        return np.moveaxis(function(np.moveaxis(x, axis, -1), descending), -1, axis)

    return along_axis


def _lower(
    program: Program, result: View, *keys: View, axis: int | None, descending: bool = False, values: bool = False
) -> None:
    rows = [copies.reshape(program, key, -1) if axis is None else key.moveaxis(axis, -1) for key in keys]
    wanted = result.moveaxis(axis or 0, -1)
    packed = wanted if wanted.contiguous else program.scratch(wanted.shape, wanted.dtype)
    if not values:
        record_lexsort(program, packed, rows, descending)
    elif result.dtype.kind != "c":
        record_sort(program, rows[0], Order.of(result.dtype, descending=descending), values=packed)
    else:
        indices = program.scratch(packed.shape, dtypes.INT64)
        record_lexsort(program, indices, rows, descending)
        record_take_along(program, packed, rows[0], indices, -1)
    if packed is not wanted:
        copies.copy(program, wanted, packed)


record_sorted = partial(_lower, values=True)
"""`record_sorted(program, result, x, axis=)`."""


def _split(x: View, *, axis: int | None, **_: Any) -> Split:
    return broadcasting(x, whole=range(x.ndim) if axis is None else [axis])


def _lexsort_on_host(*keys: NDArray[Any], axis: int) -> NDArray[Any]:
    return np.lexsort([key.astype(dtypes.computed_as(key.dtype), copy=False) for key in keys], axis)


def _partition_on_host(x: NDArray[Any], *, axis: int, scalars: Sequence[int] = ()) -> Any:
    if not x.size:
        return np.empty(x.shape)
    return np.partition(x.astype(dtypes.computed_as(x.dtype), copy=False), np.array(scalars, np.intp), axis)


def _lower_group(program: Program, result: View, groups: View, x: View | None) -> None:
    order = result if x is None else program.scratch(result.shape, dtypes.INT64)
    _lower(program, order, groups, axis=-1, descending=True)
    if x is not None:
        record_take_along(program, result, x, order, -1)


_SORT = Op("sort", ("x",), _check_sort, _on_host(reference.sort), record_sorted, split=_split)
_ARGSORT = Op("argsort", ("x",), _check_argsort, _on_host(reference.argsort), _lower, split=_split)
LEXSORT = Op("lexsort", ("keys[]",), _check_argsort, _lexsort_on_host, _lower)
"""`LEXSORT(*keys, axis=)`, as `np.lexsort`."""
PARTITION = Op("partition", ("a",), _check_sort, _partition_on_host, record_sorted)
"""`PARTITION(a, axis=, scalars=kth)`. Back ends agree only at `kth`: the device sorts, and the host need not."""
GROUP = Op(
    "partition",
    ("groups", "a?"),
    lambda groups, a: Spec(groups.shape, dtypes.INT64 if a is None else a.dtype),
    reference.group,
    _lower_group,
)
"""`GROUP(groups, a)` is `a`, or with None its positions, in the stable order of falling uint8 `groups` in each row."""
