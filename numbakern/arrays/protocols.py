"""NumPy's functions on an `Array`: each runs the op that a family registered for it, or is lent.

Arrays that wrap others, as those of Dask, xarray and pandas do, take a call over from us (NEP 13 and NEP 18).
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.lending import lend, needs_host
from numbakern.call.creation import asarray
from numbakern.runtime.array import Array, register

_OPS: dict[Any, Callable[..., Any]] = {}
_OWN = frozenset((Array, np.ndarray, float, int, bool, complex, np.float32, np.float64, np.int64))


def implements(function: Any, op: Callable[..., Any]) -> None:
    """Make NumPy's function or ufunc call `op` whenever an argument is an `Array`.

    NumPy's required arguments are passed by position, and the optional ones that were given by NumPy's names.
    The call is lent if `op` lacks one of those names, or returns `NotImplemented`. `function` may be a ufunc's method,
    such as `np.add.at`.
    """
    _OPS[function] = op


@functools.cache
def _load_definitions() -> None:
    """They lie above this layer, and `import numbakern` does not pay for them."""
    importlib.import_module("numbakern.numpy_api")


class _Placeholder:
    """Stands for an attribute of `ndarray` until the definitions are loaded. A `__getattr__` would slow every call."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _definition(self) -> Any:
        _load_definitions()
        if (found := vars(Array).get(self.name, self)) is self:
            raise AttributeError(f"'Array' object has no attribute {self.name!r}")
        return found

    def __get__(self, array: Array | None, kind: type) -> Any:
        return self._definition().__get__(array, kind)

    def __set__(self, array: Array, value: Any) -> None:
        self._definition().__set__(array, value)


def drop_placeholders() -> None:
    """Remove those that no definition has replaced."""
    for name, value in list(vars(Array).items()):
        if isinstance(value, _Placeholder):
            delattr(Array, name)


def binary_methods(name: str, ufunc: np.ufunc, op: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The methods of the operator `name`, such as "add": plain, reflected and in place. They defer as NumPy's do."""

    def plain(self: Array, other: Any) -> Any:
        try:
            return op(self, other) if type(other) in _OWN else with_any(self, other, 1)
        except TypeError:
            if not needs_host((other,), {}):
                raise
        return ufunc(self, other)

    def reflected(self: Array, other: Any) -> Any:
        return op(other, self) if type(other) in _OWN else with_any(self, other, -1)

    def with_any(self: Array, other: Any, order: int) -> Any:
        if name == "mul" and isinstance(other, list | tuple | str) and self._is_scalar and self.dtype.kind in "iu":
            return NotImplemented  # `[0] * count` repeats the list, as with NumPy's scalars
        if not _overrides(type(other), "__array_ufunc__"):
            return op(*(self, other)[::order])
        return NotImplemented if other.__array_ufunc__ is None else ufunc(*(self, other)[::order])

    def in_place(self: Array, other: Any) -> Any:
        if not self.shape and self._is_scalar:
            return plain(self, other)
        if type(other) in _OWN or not _overrides(type(other), "__array_ufunc__"):
            return op(self, other, out=self)
        return ufunc(self, other, out=(self,))

    return {f"__{name}__": plain, f"__r{name}__": reflected, f"__i{name}__": in_place}


def _overrides(kind: type, protocol: str) -> bool:
    """Whether a type has a claim to the call. A plain GPU array, ours or CuPy's, has none: it is an operand."""
    numpys = getattr(np.ndarray, protocol)
    overrides = getattr(kind, protocol, numpys) is not numpys
    return overrides and not (hasattr(kind, "__cuda_array_interface__") and hasattr(kind, "__dlpack__"))


def _defer(call_again: Callable[[], Any]) -> Any:
    """Leave a call to another argument. Dask refuses types that it was not told of, and may have refused this call."""
    if "dask.array" in sys.modules and not _told_dask.cache_info().currsize:
        _told_dask()
        return call_again()
    return NotImplemented


@functools.cache
def _told_dask() -> None:
    sys.modules["dask.array"].register_chunk_type(Array)


@functools.cache
def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # a function written in C, in an older NumPy
        return {}


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of our op, or `NotImplemented` if there is none that takes these arguments."""
    op = _OPS.get(function)
    if op is None:
        return NotImplemented
    ours, taken = _parameters(op), {}
    for keyword, value in kwargs.items():
        if keyword in ours or any(each.kind is each.VAR_KEYWORD for each in ours.values()):
            taken[keyword] = value
        elif (theirs := _parameters(function).get(keyword)) is None or not _is_default(value, theirs.default):
            return NotImplemented
    try:
        return op(*args, **taken)
    except TypeError:
        if not needs_host(args, kwargs):
            raise
    return NotImplemented


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is str and value == default)


@functools.cache
def _required(function: Any) -> int:
    """How many arguments come before the first optional one that has a name."""
    listed = list(_parameters(function).values())
    optional = (
        i for i, each in enumerate(listed) if each.kind is not each.POSITIONAL_ONLY and each.default is not each.empty
    )
    return next(optional, len(listed))


def _by_role(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with the required arguments by position and the optional ones by name."""
    positional, named = list(args), dict(kwargs)
    for index, parameter in reversed(list(enumerate(_parameters(function).values()))):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            if parameter.default is not parameter.empty and index == len(positional) - 1:
                named[parameter.name] = positional.pop()
            elif parameter.default is parameter.empty and parameter.name in named:
                positional.insert(len(args), named.pop(parameter.name))
    return tuple(positional), named


def _array_function(self: Array, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(types) > 1 and any(_overrides(kind, "__array_function__") for kind in types):
        return _defer(lambda: function(*args, **kwargs))
    _load_definitions()
    if kwargs or len(args) > _required(function):
        args, kwargs = _by_role(function, args, kwargs)
    result = _call(function, args, kwargs)
    if result is NotImplemented:
        return lend(function, f"{function.__module__}.{function.__name__}", args, kwargs, self)
    if type(result) is Array and result._storage.device is not self._storage.device and kwargs.get("device") is None:
        return asarray(result, device=self.device)  # it was made by `like=self`
    return result


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    outs = kwargs.get("out", ())
    for value in inputs + outs:
        if type(value) not in _OWN and _overrides(type(value), "__array_ufunc__"):
            if not hasattr(value, "__pandas_priority__"):
                return _defer(lambda: getattr(ufunc, method)(*inputs, **kwargs))
            if not outs:  # pandas holds only host arrays, and refuses any others
                return getattr(ufunc, method)(*(np.asarray(x) if type(x) is Array else x for x in inputs), **kwargs)
    if method == "__call__" and (op := _OPS.get(ufunc)):
        try:
            if not kwargs:
                return op(*inputs)
            only_out = len(kwargs) == len(outs) == 1 and not ufunc.signature
            if only_out and inputs[0] is self and getattr(outs[0], "shape", None) == self.shape:
                return op(*inputs, out=outs[0])
        except TypeError:
            if not needs_host(inputs, kwargs):
                raise
    _load_definitions()
    function, named = getattr(ufunc, method), kwargs | {"out": outs[0]} if len(outs) == 1 else kwargs
    result = _call(ufunc if method == "__call__" and function not in _OPS else function, inputs, named)
    if result is NotImplemented:
        return lend(function, f"{_name_of(ufunc)}.{method}".removesuffix(".__call__"), inputs, kwargs, self)
    return result


def _name_of(ufunc: np.ufunc) -> str:
    """With its module, which a ufunc need not know."""
    name = ufunc.__name__
    homes = {home: getattr(sys.modules.get(home), name, object) for home in ("numpy", "scipy.special")}
    # With SCIPY_ARRAY_API set, SciPy wraps its ufuncs.
    return next((f"{home}.{name}" for home, found in homes.items() if inspect.unwrap(found) is ufunc), name)


register(__array_function__=_array_function, __array_ufunc__=_array_ufunc)
# A DataFrame would read a matrix as a list of arrays, and raise. A priority above its own sends it to us.
register(__pandas_priority__=property(lambda self: 5000 if self.ndim == 2 else None))  # type: ignore[arg-type]
for _name in (*(name for name in dir(np.ndarray) if name[0] != "_"), "__array_namespace__"):
    if not hasattr(Array, _name):
        setattr(Array, _name, _Placeholder(_name))
