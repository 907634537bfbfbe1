"""The methods and attributes of `ndarray` on an `Array`. Most call the NumPy function of the same name."""

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.call.creation import asarray, asnumpy, resident
from numbakern.numpy_api.layout import in_order
from numbakern.runtime.array import Array, register

_AS_FUNCTIONS = (
    *("argpartition", "argsort", "choose", "cumprod", "cumsum", "diagonal", "dot", "nonzero", "put"),
    *("ravel", "repeat", "round", "searchsorted", "squeeze", "trace"),
)
"""Those whose arguments are the function's, after the array."""
_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _method(name: str, method: Callable[..., Any], meaning: str = "") -> Callable[..., Any]:
    method.__name__, method.__qualname__ = name, f"Array.{name}"
    method.__doc__ = f"`np.{name}` of the array{meaning}."
    return method


def _calling(name: str) -> Callable[..., Any]:
    function = getattr(np, name)
    return _method(name, lambda self, *args, **kwargs: function(self, *args, **kwargs))


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> None:
        if None in (*args[name == "partition" :][:1], kwargs.get("axis", -1)):
            raise TypeError("axis is None; expected an integer, as the array keeps its shape")
        self[...] = getattr(np, name)(self, *args, **kwargs)

    return _method(name, method, ", in place")


def _clip(self: Array, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`np.clip` of the array."""
    return np.clip(self, min, max, *args, **kwargs)


def _compress(self: Array, condition: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.compress` of the array."""
    return np.compress(condition, self, *args, **kwargs)


def _conjugate(self: Array) -> Any:
    """The complex conjugate. As in NumPy, that of a real array is the array itself."""
    return np.conjugate(self) if self.dtype.kind == "c" else self


def _fill(self: Array, value: Any) -> None:
    """Set every element to one number."""
    if np.ndim(value):
        raise ValueError(f"value has shape {np.shape(value)}; expected a scalar")
    self[...] = value


def _flatten(self: Array, order: Any = "C") -> Array:
    """A copy with one axis."""
    return in_order(self, order).copy().reshape(-1)


def _to_device(self: Array, device: int, /, *, stream: Any = None) -> Array:
    """The array on GPU number `device`. It is the array itself if it is there."""
    return asarray(self, device=device, stream=stream)


def _namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *_VERSIONS):
        raise ValueError(f"api_version is {api_version!r}; expected one of {', '.join(_VERSIONS)}")
    return importlib.import_module("numbakern.array_api")  # which lies above this layer


def _on_host(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(asnumpy(self), name)(*args, **kwargs)

    method.__doc__ = f"`ndarray.{name}` of a copy on the host. This waits for the GPU."
    return method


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
    """With `write=False`, make this view read-only."""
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
    **{name: _in_place(name) for name in ("sort", "partition")},
    **{name: _on_host(name) for name in ("tobytes", "tofile")},
    clip=_clip,
    compress=_compress,
    conj=_conjugate,
    conjugate=_conjugate,
    fill=_fill,
    flatten=_flatten,
    setflags=_setflags,
    to_device=_to_device,
    __array_namespace__=_namespace,
    flags=property(Flags),  # type: ignore[arg-type]
    flat=property(Flat, lambda self, value: Flat(self).__setitem__(slice(None), value)),  # type: ignore[arg-type]
)
