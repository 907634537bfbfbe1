"""The methods and attributes of `ndarray` on an `Array`. Most call the NumPy function of the same name."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.gathers import take
from numbakern.base import options
from numbakern.call.creation import asarray, asnumpy, resident
from numbakern.numpy_api.layout import in_order
from numbakern.runtime import streams
from numbakern.runtime.array import Array, register

_AS_FUNCTIONS = {
    "argpartition": ("x[0].argpartition(0)", "Array([1, 0])"),
    "argsort": ("x[0].argsort()", "Array([1, 0])"),
    "choose": ("x[1].choose([5, 6, 7])", "Array([5, 7])"),
    "cumprod": ("x.cumprod()", "Array([3, 3, 0, 0])"),
    "cumsum": ("x.cumsum()", "Array([3, 4, 4, 6])"),
    "diagonal": ("x.diagonal()", "Array([3, 2])"),
    "dot": ("x.dot([1, 1])", "Array([4, 2])"),
    "nonzero": ("x.nonzero()", "(Array([0, 0, 1]), Array([0, 1, 1]))"),
    "put": ("x.put([1], 9); x[0]", "Array([3, 9])"),
    "ravel": ("x.ravel()", "Array([3, 1, 0, 2])"),
    "repeat": ("x[0].repeat(2)", "Array([3, 3, 1, 1])"),
    "round": ("(x[0] / 7).round(1)", "Array([0.4, 0.1])"),
    "searchsorted": ("x[1].searchsorted([1, 5])", "Array([1, 2])"),
    "squeeze": ("x[:1].squeeze()", "Array([3, 1])"),
    "trace": ("x.trace().item()", "5"),
}
"""Those whose arguments are the function's, after the array. Each has an example and its result."""
_IN_PLACE = {"partition": ("x.partition(0); x[0]", "Array([1, 3])"), "sort": ("x.sort(0); x[0]", "Array([0, 1])")}
_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _described(method: Callable[..., Any], name: str, summary: str, example: tuple[str, str]) -> Callable[..., Any]:
    method.__name__, method.__qualname__ = name, f"Array.{name}"
    method.__doc__ = "{}\n\n>>> x = nk.asarray([[3, 1], [0, 2]])\n>>> {}\n{}\n".format(summary, *example)
    return method


def _calling(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(np, name)(self, *args, **kwargs)

    return _described(method, name, f"`np.{name}` of the array.", _AS_FUNCTIONS[name])


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> None:
        if inspect.signature(getattr(np, name)).bind(self, *args, **kwargs).arguments.get("axis", -1) is None:
            raise TypeError("axis is None; expected an integer, as the array keeps its shape")
        self[...] = getattr(np, name)(self, *args, **kwargs)

    return _described(method, name, f"`np.{name}` of the array, in place.", _IN_PLACE[name])


def _clip(self: Array, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`np.clip` of the array.

    >>> nk.arange(4).clip(max=2)
    Array([0, 1, 2, 2])
    """
    return np.clip(self, min, max, *args, **kwargs)


def _compress(self: Array, condition: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.compress` of the array.

    >>> nk.arange(3).compress([True, False, True])
    Array([0, 2])
    """
    return np.compress(condition, self, *args, **kwargs)


def _conjugate(self: Array) -> Any:
    """The complex conjugate. As in NumPy, that of a real array is the array itself.

    >>> nk.asarray([1 + 2j]).conj()
    Array([1.-2.j])
    """
    return np.conjugate(self) if self.dtype.kind == "c" else self


def _fill(self: Array, value: Any) -> None:
    """Set every element to one number.

    >>> x = nk.empty(2)
    >>> x.fill(7); x
    Array([7., 7.])
    """
    if np.ndim(value):
        raise ValueError(f"value has shape {np.shape(value)}; expected a scalar")
    self[...] = value


def _flatten(self: Array, order: Any = "C") -> Array:
    """A copy with one axis.

    >>> nk.arange(4).reshape(2, 2).flatten("F")
    Array([0, 2, 1, 3])
    """
    return in_order(self, order).copy().reshape(-1)


def _take(
    self: Array,
    indices: Any,
    axis: int | None = None,
    out: Any = None,
    mode: Any = "raise",
    *,
    fill_value: Any = None,
    stream: Any = None,
) -> Any:
    """`np.take` of the array, with the `fill_value` and `stream` of `nk.take`.

    >>> nk.arange(3).take([4], mode="wrap")
    Array([1])
    """
    if mode == "raise":
        return take(self, indices, axis, fill_value=fill_value, out=out, stream=stream)
    with options.override(stream=streams.for_call(stream)):
        return np.take(self, indices, axis, out, mode)


def _to_device(self: Array, device: int, /, *, stream: Any = None) -> Array:
    """The array on GPU number `device`. It is the array itself if it is there.

    >>> nk.ones(2).to_device(0).device
    0
    """
    return asarray(self, device=device, stream=stream)


def _tobytes(self: Array, order: Any = "C") -> bytes:
    """The elements' bytes. This waits for the GPU.

    >>> nk.arange(65, 68, dtype="u1").tobytes()
    b'ABC'
    """
    return asnumpy(in_order(self, order)).tobytes()


def _namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *_VERSIONS):
        raise ValueError(f"api_version is {api_version!r}; expected one of {', '.join(_VERSIONS)}")
    return importlib.import_module("numbakern.array_api")  # which lies above this layer


class Flags:
    """`x.flags`, by attribute or by NumPy's keys. `writeable` may be set to False."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return self._array._dense

    @property
    def f_contiguous(self) -> bool:
        return self._array.T._dense

    @property
    def writeable(self) -> bool:
        return self._array._writable

    @writeable.setter
    def writeable(self, value: bool) -> None:
        if value and not self.writeable:
            raise ValueError("writeable is True, but the array is read-only; expected a copy of it")
        self._array._writable = bool(value)

    contiguous, fortran = c_contiguous, f_contiguous

    @staticmethod
    def _name(key: str) -> str:
        return {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(key, key.lower())

    def __getitem__(self, key: str) -> bool:
        return getattr(self, self._name(key))

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, self._name(key), value)


def _setflags(self: Array, write: bool | None = None) -> None:
    """With `write=False`, make this view read-only.

    >>> x = nk.ones(2)
    >>> x.setflags(write=False); x.flags.writeable
    False
    """
    if write is not None:
        Flags(self).writeable = write


class Flat:
    """`x.flat`: the elements in C order, to read and write by one index."""

    def __init__(self, array: Array) -> None:
        self.base = array

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return iter(self.base.reshape(-1))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.base.reshape(-1).__array__(dtype, copy)

    def __getitem__(self, key: Any) -> Array:
        found = self.base.reshape(-1)[key]
        return found.copy() if found._storage is self.base._storage else found

    def __setitem__(self, key: Any, value: Any) -> None:
        """As in NumPy, the values are repeated or cut short to fit."""
        view = self.base._reshaped((-1,))
        flat, value = self.base.reshape(-1), resident(self.base, value, dtype=self.base.dtype)[1]
        if value.size:
            flat[key] = value.reshape(()) if value.size == 1 else np.resize(value, flat[key].shape)
        if view is None:
            self.base[...] = flat.reshape(self.base.shape)


register(
    **{name: _calling(name) for name in _AS_FUNCTIONS},
    **{name: _in_place(name) for name in _IN_PLACE},
    clip=_clip,
    compress=_compress,
    conj=_conjugate,
    conjugate=_conjugate,
    fill=_fill,
    flatten=_flatten,
    setflags=_setflags,
    take=_take,
    tobytes=_tobytes,
    to_device=_to_device,
    __array_namespace__=_namespace,
    flags=property(Flags),  # type: ignore[arg-type]
    flat=property(Flat, lambda self, value: Flat(self).__setitem__(slice(None), value)),  # type: ignore[arg-type]
)
