"""`Array`: a strided view of a device's memory."""

import functools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from numbakern.base import options
from numbakern.base.dtypes import DType
from numbakern.base.integers import as_shape
from numbakern.runtime import dlpack, exporting, printing
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.device import Device, Storage
from numbakern.runtime.strided import Strided
from numbakern.runtime.strides import Shape

Signature = tuple[Shape, Shape, DType, int]
"""All of an array that a plan may depend on: its shape, strides and dtype, and its address modulo 16."""


class Array(Strided):
    """An array on the GPU, or in the memory of another back end. Make one with `nk.asarray` or `nk.empty`.

    Views share memory, as NumPy's do, and `strides` are in bytes.

    A result with no axes, such as `x.sum()` or `x[0]`, stands for NumPy's scalar: `total += 1` makes a new one, and it
    hashes by its value. An array with no axes that was created or is a view is written in place, as any other.

    >>> x = nk.asarray([1.5, 2.5])
    >>> x
    Array([1.5, 2.5])
    >>> f"{x.sum():.2f}", round(x[1]), 2.5 in x
    ('4.00', 2, True)
    """

    __slots__ = ("__weakref__", "_address", "_signature", "_storage", "_variable", "_writable")
    __module__ = "numbakern"
    __array_priority__ = 100

    def __init__(
        self, storage: Storage, address: int, shape: Shape, strides: Shape, dtype: DType, writable: bool = True
    ) -> None:
        self._storage, self._address, self._writable = storage, address, writable
        self._shape, self._strides, self._dtype = shape, strides, dtype
        self._variable = True
        self._signature: Signature = shape, strides, dtype, address & 15

    def _derive(self, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Self:
        view, address = object.__new__(type(self)), self._address + offset  # quicker than a call of `__init__`
        view._storage, view._address, view._writable = self._storage, address, self._writable
        view._shape, view._strides, view._dtype, _ = view._signature = shape, strides, dtype, address & 15
        view._variable = True
        return view

    @property
    def _is_scalar(self) -> bool:
        """An op's result leaves `_variable` unset, which costs it no time."""
        return not self.shape and not getattr(self, "_variable", False)

    def _become(self, view: Self) -> None:
        self._shape, self._strides, self._dtype, _ = self._signature = view._signature
        self._variable = True

    def _set_shape(self, shape: Any) -> None:
        if (view := self._reshaped(as_shape(shape))) is None:
            raise AttributeError(f"shape is {shape}, which these strides cannot show; expected `x = x.reshape(...)`")
        self._become(view)

    # Plans are found by `_signature`, so the slots that it repeats are hidden behind properties.
    _shape: Any = vars(Strided)["shape"]
    _strides: Any = vars(Strided)["strides"]
    _dtype: Any = vars(Strided)["dtype"]
    if not TYPE_CHECKING:
        shape = property(attrgetter("_shape"), _set_shape, doc="Setting it reshapes the array in place.")
        strides = property(attrgetter("_strides"), doc="They are in bytes, and cannot be set.")
        dtype = property(
            attrgetter("_dtype"),
            lambda self, dtype: self._become(self.view(dtype)),
            doc="Setting it reads the same bytes as another dtype.",
        )

    @property
    def device(self) -> int:
        """The number of the GPU that holds the array."""
        return self._storage.device.index

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> "Array":
        """The same elements in another shape: a view where the strides allow it, or else a copy.

        >>> nk.arange(6).reshape(-1, 3)
        Array([[0, 1, 2],
               [3, 4, 5]])
        """
        target = as_shape(shape[0] if len(shape) == 1 else shape)
        if order != "C" or copy is not None:
            return np.reshape(self, target, order, copy=copy)  # type: ignore[return-value]
        view = self._reshaped(target)
        return self.copy().reshape(target) if view is None else view

    def __getitem__(self, key: Any) -> "Array":
        key = key if isinstance(key, tuple) else (key,)
        if not arithmetic.is_basic(key):
            return self._gather(key)
        view = self._indexed(key)
        # As in NumPy, an element is a copy, or else `x[0], x[1] = x[1], x[0]` would lose one.
        return view if view.shape or Ellipsis in key else mark_scalar(view)._own_copy()

    def _own_copy(self) -> "Array":
        """A copy, whichever back end is in force."""
        with options.override(backend=self._storage.device.backend):
            return self.copy()

    def _gather(self, key: tuple[Any, ...]) -> "Array":
        raise TypeError(f"the index is {key!r}; expected integers, slices, None or ...")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __sizeof__(self) -> int:
        """With the bytes of its distinct elements, so that Dask counts a chunk's true size."""
        distinct = (n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True))
        return object.__sizeof__(self) + math.prod(distinct) * self.itemsize

    def __iter__(self) -> Iterator["Array"]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def item(self, *index: Any) -> Any:
        """The only element, or that at an index or a flat position, as a Python scalar. This waits for the GPU.

        >>> nk.asarray([[1, 2], [3, 4]]).item(1, 0)
        3
        """
        if len(index) == 1 and not isinstance(index[0], tuple):
            return self.reshape(-1)[index[0], ...].item()
        if index:
            return self[(*(index[0] if len(index) == 1 else index), ...)].item()
        if self.size != 1:
            raise ValueError(f"the array has shape {self.shape}; expected one element")
        return np.asarray(self).item()

    def is_integer(self) -> bool:
        """Whether the only element is a whole number, as NumPy's scalars tell. This waits for the GPU.

        >>> nk.asarray([1.5, 2.5]).sum().is_integer()
        True
        """
        return float(self).is_integer()

    def __bool__(self) -> bool:
        return bool(self.item())

    def _number(self) -> Any:
        if self.size != 1:  # a `TypeError`, which is what code that tries `float(x)` catches
            raise TypeError(f"the array has shape {self.shape}; expected one element")
        return self.item()

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"the array is {self._description()}; expected an integer with no axes")
        return self.item()

    __trunc__ = __int__

    def __floor__(self) -> int:
        return math.floor(self.item())

    def __ceil__(self) -> int:
        return math.ceil(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None and not self.shape else np.round(self, ndigits or 0)

    def __hash__(self) -> int:
        if self.shape:
            return object.__hash__(self)
        if not self._is_scalar:
            raise TypeError("an Array with no axes that `+=` writes in place cannot be hashed; expected its `item()`")
        value, self._writable = self.item(), False  # a key must keep its value
        return hash(value) if value == value else object.__hash__(self)

    def _description(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, on {self._storage.device})"

    def _text(self, text: Callable[[NDArray[Any]], str]) -> str:
        """Inside `capture` there are no values to show."""
        return text(printing.shown(self)) if options.current.get().capture is None else self._description()

    def __repr__(self) -> str:
        return self._text(np.array_repr)

    def __str__(self) -> str:
        return self._text(np.array_str)

    def __format__(self, spec: str) -> str:
        if self.shape:
            return object.__format__(self, spec)
        return self._text(lambda host: format(host.item() if spec else host[()], spec))

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.dlpack_device(self._storage.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0):
                raise BufferError(f"dl_device is {dl_device}; expected {self.__dlpack_device__()}, or the CPU")
            if copy is False:
                raise BufferError("copy is False, but an Array reaches the CPU only as a copy")
            host = np.asarray(self)
            return exporting.capsule_of(host, host.ctypes.data, host, (dlpack.CPU, 0), True, max_version, True)
        # PyTorch ends the process on a negative stride, so such a view is copied unless that was ruled out.
        copied = bool(copy) or (copy is None and min(self.strides, default=0) < 0)
        source = self._own_copy() if copied else self
        storage, address = source._storage, source._address
        return exporting.to_dlpack(source, storage, address, source._writable, stream, max_version, copied)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exporting.to_interface(self, self._storage, self._address, self._writable)

    if TYPE_CHECKING:

        def copy(self, order: Any = "C") -> "Array": ...
        def astype(self, dtype: Any, order: Any = "K", *, copy: bool = True) -> "Array": ...
        def _scatter(self, key: tuple[Any, ...], value: Any) -> None: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
        def __matmul__(self, other: Any) -> "Array": ...
        def __rmatmul__(self, other: Any) -> "Array": ...
        def take(
            self, indices: Any, axis: int | None = None, *, fill_value: Any = None, out: Any = None, stream: Any = None
        ) -> "Array": ...
        def squeeze(self, axis: Any = None) -> "Array": ...
        def any(self, axis: Any = None, *, keepdims: bool = False) -> "Array": ...
        def sum(
            self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
        ) -> "Array": ...
        def max(self, axis: Any = None, *, keepdims: bool = False, out: Any = None, stream: Any = None) -> "Array": ...
        def argmax(
            self, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
        ) -> "Array": ...
        def round(self, decimals: int = 0, out: Any = None) -> "Array": ...
        def _binary(self, other: Any) -> "Array": ...
        def _unary(self) -> "Array": ...

        real: "Array"
        imag: "Array"
        all = any
        mean = sum
        min = max
        argmin = argmax
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __neg__ = __pos__ = __abs__ = __invert__ = _unary


def register(**methods: Callable[..., Any]) -> None:
    """Give `Array` methods that are built on the layers above this one."""
    for name, method in methods.items():
        setattr(Array, name, method)


def mark_scalar(array: Array) -> Array:
    """Mark a new array, or a new view of one, as standing for NumPy's scalar if it has no axes."""
    array._variable = False
    return array


def filling(storage: Storage, signature: Signature) -> Array:
    """The array that fills fresh storage. Each result is made here, which is quicker than `Array(...)`."""
    array = object.__new__(Array)
    array._storage, array._address, array._writable = storage, storage.address, True
    array._shape, array._strides, array._dtype, _ = array._signature = signature
    return array


@functools.lru_cache(arithmetic.REMEMBERED)
def dense_layout(shape: Shape, dtype: DType) -> tuple[Signature, int]:
    """Of a fresh, C-contiguous array, with its size in bytes."""
    if min(shape, default=0) < 0:
        raise ValueError(f"shape is {shape}; expected no negative length")
    return (shape, arithmetic.dense(shape, dtype.itemsize), dtype, 0), math.prod(shape) * dtype.itemsize


def allocate(device: Device, shape: Shape, dtype: DType, stream: int) -> Array:
    """An uninitialised, C-contiguous array."""
    signature, nbytes = dense_layout(shape, dtype)
    array = filling(device.allocate(nbytes, stream), signature)
    array._variable = True
    return array


def host_view(array: Array) -> NDArray[Any]:
    """An array of the `numpy` back end as a NumPy array on the same memory."""
    return exporting.on_host(array, array._storage, array._address)


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays may share a byte. Like `np.may_share_memory`, it compares only their bounds."""
    if first._storage is not second._storage and first._storage.owner is None and second._storage.owner is None:
        return False
    (low, high), (start, end) = bounds(first), bounds(second)
    return max(low, start) < min(high, end)


def bounds(array: Array) -> tuple[int, int]:
    """The addresses of an array's lowest byte, and of the one past its highest."""
    low, high = arithmetic.span(array.shape, array.strides, array.itemsize)
    return array._address + low, array._address + high
