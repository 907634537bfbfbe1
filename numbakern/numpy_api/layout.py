"""NumPy's functions that only ask about an `Array`'s layout, or view it.

Most are NumPy's own, run on a stand-in that has the array's layout and no data. So their rules and errors are NumPy's.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.protocols import implements
from numbakern.base import dtypes
from numbakern.base.integers import as_shape
from numbakern.call.creation import asnumpy, require_order
from numbakern.inline import scalars
from numbakern.runtime.array import Array
from numbakern.runtime.strides import complete

_ORIGIN = 1 << 60
"""A stand-in's address. It is far from 0, which NumPy refuses, whatever the strides."""


def _stand_in(x: Array, address: int = _ORIGIN, typestr: str = "|V0") -> NDArray[Any]:
    """A NumPy array with the layout of `x`. By default its elements have no bytes, so nothing can read any."""
    layout = {"shape": x.shape, "strides": x.strides, "typestr": typestr, "data": (address, not x._writable)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def _view_as(x: Array, found: Any) -> Any:
    """The view of `x` that `found` is of its stand-in, or a list of such views."""
    if isinstance(found, list):
        return [_view_as(x, each) for each in found]
    if not isinstance(found, np.ndarray):  # a scalar, which NumPy gives for an array with no axes
        return x.copy()
    address, read_only = found.__array_interface__["data"]
    offset = address - _ORIGIN if found.size else 0
    assert abs(offset) < _ORIGIN // 2, "NumPy copied the stand-in"
    return Array(x._storage, x._address + offset, found.shape, found.strides, x.dtype, not read_only)


def viewing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The definition of a NumPy function that gives views of its first argument."""

    def view(x: Any, *args: Any, **kwargs: Any) -> Any:
        args = tuple(asnumpy(value) if isinstance(value, Array) else value for value in args)  # such as `split`'s
        if not isinstance(x, Array):
            return function(x, *args, **kwargs)
        return _view_as(x, function(_stand_in(x), *args, **kwargs))

    return view


def _viewing_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, for one that gives a view of each argument."""

    def views(*arrays: Any, **kwargs: Any) -> Any:
        given = [_stand_in(x) if isinstance(x, Array) else x for x in arrays]
        found = function(*given, **kwargs)
        ours = tuple(
            view if not isinstance(x, Array) else x if view is stand_in else _view_as(x, view)
            for x, stand_in, view in zip(arrays, given, found if isinstance(found, tuple) else (found,), strict=True)
        )
        return ours if isinstance(found, tuple) else ours[0]

    return views


def _asking(function: Callable[..., Any], substitute: Callable[[Array], Any]) -> Callable[..., Any]:
    """The definition of a NumPy function whose answer is the same for each array's `substitute`."""
    return lambda *args, **kwargs: function(*(substitute(x) if isinstance(x, Array) else x for x in args), **kwargs)


def _sharing(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy compares only the addresses of these stand-ins, whose elements have their true size."""

    def share(a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
        if not (isinstance(a, Array) and isinstance(b, Array) and a._storage.device is b._storage.device):
            return False
        return bool(
            function(*(_stand_in(x, x._address or _ORIGIN, f"|V{x.itemsize}") for x in (a, b)), *args, **kwargs)
        )

    return share


def _result_type(*items: Any) -> Any:
    """NumPy's promotion, which knows nothing of bfloat16."""
    given = [x.dtype if isinstance(x, Array) else x for x in items]
    kinds = [type(x) if type(x) in (int, float, complex) else np.result_type(x) for x in given]
    return scalars.promote(*kinds) if dtypes.BFLOAT16 in kinds else np.result_type(*given)


def _in_fortran_order(x: Array, order: Any) -> bool:
    return require_order(order) == "F" or (order == "A" and x.T._dense and not x._dense)


def reshape(x: Array, shape: Any = None, order: Any = "C", *, copy: bool | None = None) -> Array:
    """`np.reshape`."""
    if require_order(order) == "K":
        raise ValueError("order is 'K'; expected 'C', 'F' or 'A'")
    shape = complete(as_shape(shape), x.size)
    if _in_fortran_order(x, order):
        return reshape(x.T, shape[::-1], copy=copy).T
    view = None if copy else x._reshaped(shape)
    if view is None and copy is False:
        raise ValueError(f"copy is False, but strides of {x.strides} allow no view of shape {shape}")
    return x.copy().reshape(shape) if view is None else view


def in_order(x: Array, order: Any) -> Array:
    """The view of `x` whose C order is the given order of `x`."""
    if require_order(order) == "K":
        return x.transpose(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))
    return x.T if _in_fortran_order(x, order) else x


def _ravel(x: Array, order: Any = "C") -> Array:
    x = in_order(x, order)
    return (x if x._dense else x.copy()).reshape(-1)


def _trim_zeros(x: Array, trim: Any = "fb", axis: Any = None) -> Array:
    """The view's shape depends on the data, so this waits. Only a row of flags for each axis reaches the host."""
    key = [slice(None)] * x.ndim
    for each in range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim):
        used = asnumpy(np.any(x, tuple(other for other in range(x.ndim) if other != each)))
        kept = np.trim_zeros(used * np.arange(1, used.size + 1), trim)
        start = used.argmax() if kept.size and "f" in trim.lower() else 0
        key[each] = slice(start, start + kept.size)
    return x[*key, ...]


def _ix(*indices: Any) -> tuple[Any, ...]:
    """`np.ix_` itself would turn each `Array` into a NumPy array."""
    if any(np.ndim(x) != 1 for x in indices):
        raise ValueError("an index has no axis, or several; expected one")
    grids = []
    for axis, index in enumerate(indices):
        index = index if isinstance(index, Array) else np.ix_(index)[0]
        index = np.nonzero(index)[0] if index.dtype == bool else index
        grids.append(index[(None,) * axis + (slice(None),) + (None,) * (len(indices) - axis - 1)])
    return tuple(grids)


_VIEWS = (
    *(np.expand_dims, np.squeeze, np.moveaxis, np.rollaxis, np.matrix_transpose, np.linalg.matrix_transpose),
    *(np.flip, np.fliplr, np.flipud, np.rot90, np.diagonal, np.linalg.diagonal),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit),
    *(np.broadcast_to, np.lib.stride_tricks.sliding_window_view),
)
_function: Any
for _function in _VIEWS:
    implements(_function, viewing(_function))
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays):
    implements(_function, _viewing_each(_function))
for _function in (np.size, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from, np.einsum_path):
    implements(_function, _asking(_function, _stand_in))
for _function in (np.can_cast, np.common_type):
    implements(_function, _asking(_function, lambda x: np.empty(0, x.dtype)))
for _function in (np.may_share_memory, np.shares_memory):
    implements(_function, _sharing(_function))
implements(np.shape, lambda x: x.shape)
implements(np.ndim, lambda x: x.ndim)
implements(np.result_type, _result_type)
implements(np.reshape, reshape)
implements(np.ravel, _ravel)
implements(np.transpose, lambda x, axes=None: x.transpose(axes))
implements(np.swapaxes, Array.swapaxes)
implements(np.unstack, lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))
implements(np.trim_zeros, _trim_zeros)
implements(np.ix_, _ix)
