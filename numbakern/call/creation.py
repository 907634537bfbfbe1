"""Making arrays, moving them to and from the host, and the methods of `Array` that copy."""

import contextlib
import functools
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import options
from numbakern.base.dtypes import DType, as_dtype, can_cast, is_host_only
from numbakern.base.integers import as_shape
from numbakern.call import copies, undispatched
from numbakern.call.op import ASSIGN, CAST, Op
from numbakern.call.runtime_scalars import SCALARS, pack_scalar, unpack_scalar
from numbakern.runtime import backends, staging, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array, allocate, register
from numbakern.runtime.device import Device
from numbakern.runtime.importing import adopt

EACH_ARRAY = -1
"""The key, in the memo of `copy.deepcopy`, of a function that takes the place of an `Array`'s copy."""

_FILL = Op(
    "fill",
    ("destination",),
    lambda destination: None,
    lambda destination, scalars: destination.fill(unpack_scalar(scalars, destination.dtype.newbyteorder("="))),
    lambda program, _, destination: copies.fill_with(program, destination, (program.scalar(0), program.scalar(1))),
    updates=("destination",),
)


@functools.singledispatch
def _move(x: Any, dtype: Any, device: int | None, stream: Any) -> Any:
    array, handle = adopt("x", x), streams.for_call(stream)
    dtype = as_dtype("dtype", array.dtype if dtype is None else dtype)
    if isinstance(array, Array):
        holder = array._storage.device
        if holder.backend != backends.backend():
            raise ValueError(f"x is an array of the {holder.backend} back end; expected {backends.backend()}")
        if device is not None and _device(device) is not holder:
            return _move(asnumpy(array, stream=stream), dtype, device, stream)
        if array is not x:  # the view may be used after its owner has moved on to another stream
            holder.run((), (), handle, [array._storage], ())
    else:
        if not isinstance(x, np.ndarray) and array.flags.owndata:  # Python's numbers have no dtype to keep
            array = np.asarray(x, dtype)
        elif 0 in array.strides:  # the result can be written, so a broadcast is spelled out
            array = np.array(array, order="C")
        array = staging.upload(_device(device), array, handle)
    return array if array.dtype == dtype else _same_kind(CAST(array, dtype=dtype, stream=stream), array)


register_container = _move.register
"""Lets a class that holds arrays say how `asarray` moves it: `move(x, dtype, device, stream)`."""


def asarray(x: Any, dtype: Any = None, *, device: int | None = None, stream: Any = None) -> Any:
    """`x` as an `Array` on GPU number `device`: by default the one that holds it, or else the current one.

    An array that is there already, of any library, is not copied unless `dtype` differs.

    >>> nk.asarray([1, 2], np.float32)
    Array([1., 2.], dtype=float32)
    """
    return _move(x, dtype, device, stream)


def asnumpy(x: Any, *, stream: Any = None) -> NDArray[Any]:
    """`x` as a NumPy array. This waits for the work that writes it.

    >>> nk.asnumpy(nk.arange(3) * 2)
    array([0, 2, 4])
    """
    array = adopt("x", x)
    if not isinstance(array, Array):
        return array
    order = staging.memory_order(array)
    packed = array._permuted(order)
    if not packed._dense:
        order = list(range(array.ndim))
        with options.override(backend=array._storage.device.backend):
            packed = CAST(array, dtype=as_dtype("x", array.dtype), stream=stream)
    return staging.download(packed, streams.for_call(stream)).transpose(np.argsort(order))


def empty(shape: Any, dtype: Any = np.float64, *, device: int | None = None, stream: Any = None) -> Array:
    """An uninitialised array.

    >>> nk.empty((2, 3), np.float32).nbytes
    24
    """
    extents, holder, handle = as_shape(shape), _device(device), streams.for_call(stream)
    array = allocate(holder, extents, as_dtype("dtype", dtype), handle)
    if handle:  # other streams must wait for the allocation itself
        holder.run((), (), handle, (), [array._storage])
    return array


def zeros(shape: Any, dtype: Any = np.float64, *, device: int | None = None, stream: Any = None) -> Array:
    """An array of zeros.

    >>> nk.zeros(2, int)
    Array([0, 0])
    """
    return full(shape, 0, as_dtype("dtype", dtype), device=device, stream=stream)


def ones(shape: Any, dtype: Any = np.float64, *, device: int | None = None, stream: Any = None) -> Array:
    """An array of ones.

    >>> nk.ones(3, int).tolist()
    [1, 1, 1]
    """
    return full(shape, 1, as_dtype("dtype", dtype), device=device, stream=stream)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: int | None = None, stream: Any = None) -> Array:
    """An array that holds `fill_value` everywhere, by default in that value's dtype.

    >>> nk.full(3, 7)
    Array([7, 7, 7])
    """
    dtype = adopt("fill_value", fill_value).dtype if dtype is None else dtype
    array = empty(shape, dtype, device=device, stream=stream)
    assign(array, fill_value, stream=stream)
    return array


def resident(*values: Any, dtype: Any = None) -> list[Any]:
    """The values as `Array`s, on the GPU of the first that is on one. A scalar needs no transfer, and gets `dtype`."""
    found = [x if isinstance(x, SCALARS) else adopt("an argument", x) for x in values]
    device = next((x.device for x in found if isinstance(x, Array)), None)
    return [
        x
        if isinstance(x, Array)
        else full((), x, dtype, device=device)
        if isinstance(x, SCALARS)
        else asarray(x, device=device)
        for x in found
    ]


def assign(destination: Array, value: Any, *, stream: Any = None) -> None:
    """`destination[...] = value`. A scalar travels as the kernel's argument, with no transfer."""
    if isinstance(value, SCALARS):
        _FILL.apply_to_one(destination, (), None, stream, pack_scalar("value", value, as_dtype("x", destination.dtype)))
        return
    source = adopt("value", value)
    while len(source.shape) > len(destination.shape) and source.shape[0] == 1:
        source = source[0, ...]
    if type(source) is Array:
        ASSIGN.apply_to_two(destination, source, None, stream)
    else:
        ASSIGN(destination, source, stream=stream)


def _device(index: Any) -> Device:
    if index is None:
        return backends.device()
    if isinstance(index, bool) or not isinstance(index, int | np.integer):
        raise TypeError(f"device is {index!r}; expected a GPU's number")
    return backends.device(operator.index(index))


def require_order(order: Any) -> str:
    """Read NumPy's `order` argument."""
    if order is not None and str(order).upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"order is {order!r}; expected 'C', 'F', 'A' or 'K'")
    return "C" if order is None else order.upper()


def require_cast(name: str, source: DType, target: DType, casting: Any) -> None:
    """Raise unless NumPy's rule `casting` allows the cast. bfloat16 counts among the floats."""
    if not (can_cast(source, target) if casting == "same_kind" else np.can_cast(source, target, casting)):
        raise TypeError(f"{name} has dtype {source}; expected one that casts to {target} as {casting!r}")


def _astype(
    self: Array, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    """A copy in another dtype, which is C-contiguous unless `order` is "F".

    With `copy=False` it is the array itself, if that has the dtype and the order already. Strings, dates and objects
    are a NumPy array.

    >>> nk.asarray([1.9, -1.9]).astype(int)
    Array([ 1, -1])
    """
    try:
        dtype = as_dtype("dtype", dtype)
    except TypeError:
        with contextlib.suppress(TypeError):
            if is_host_only(np.dtype(dtype)):
                return asnumpy(self).astype(dtype, order, casting)
        raise
    if casting != "unsafe":
        require_cast("the array", self.dtype, dtype, casting)
    if order != "K" and require_order(order) == "F":
        return self if not copy and dtype == self.dtype and self.T._dense else _astype(self.T, dtype).T
    if not copy and dtype == self.dtype and (order != "C" or self._dense):
        return self
    result = CAST.apply_to_one(self, (("dtype", dtype),), None, None)
    return result if self.shape else _same_kind(result, self)


def _same_kind(copy: Array, original: Array) -> Array:
    """A copy is a scalar only if the original is."""
    copy._variable = not original._is_scalar
    return copy


def _copy(self: Array, order: Any = "C") -> Array:
    """A copy, which is C-contiguous unless `order` is "F".

    >>> x = nk.zeros(2)
    >>> x.copy()[0] = 1; x
    Array([0., 0.])
    """
    return _astype(self, self.dtype, "K" if order == "C" else order)


def _set(self: Array, key: Any, value: Any) -> None:
    target = self
    if key is not Ellipsis:
        items = key if isinstance(key, tuple) else (key,)
        if not arithmetic.is_basic(items):
            self._scatter(items, value)
            return
        target = self._indexed(items)
    if isinstance(value, Array) and value._storage is target._storage:
        if value._address == target._address and value._signature == target._signature:
            return  # `x[i] += y` assigns a view to itself
        if type(key) is int and target.shape:
            value = undispatched.row_to_assign(sys._getframe(1), target, value)
    assign(target, value)


def _to_numpy(self: Array, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if copy is False:
        raise ValueError("copy is False, but an Array reaches NumPy only as a copy")
    undispatched.refuse_as_strided(sys._getframe().f_back)
    return np.asarray(asnumpy(self), dtype)


register(
    astype=_astype,
    copy=_copy,
    __copy__=_copy,
    __deepcopy__=lambda self, memo: memo.get(EACH_ARRAY, _copy)(self),
    __setitem__=_set,
    __array__=_to_numpy,
    # It is pickled as a NumPy array, and unpickled onto the reader's current device.
    __reduce__=lambda self: (asarray, (asnumpy(self),)),
)
