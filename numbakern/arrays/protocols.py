"""NumPy's functions on an `Array`: each runs the op that a family registered for it, or raises.

Arrays that wrap others, as those of Dask, xarray and pandas do, take a call over from us (NEP 13 and NEP 18).
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.array import Array, register

_OPS: dict[Any, Callable[..., Any]] = {}
_OWN = frozenset((Array, np.ndarray, float, int))
_REMEDY = "Use nk.asnumpy to compute on the host, or write the step with nk.elementwise or nk.parallel_for."


def implements(function: Any, op: Callable[..., Any]) -> None:
    """Make NumPy's function or ufunc call `op` whenever an argument is an `Array`.

    NumPy's required arguments are passed by position, and the optional ones that were given by NumPy's names.
    A name that `op` lacks is an error.
    """
    _OPS[function] = op


def binary_methods(name: str, ufunc: np.ufunc, op: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The methods of the operator `name`, such as "add": plain, reflected and in place. They defer as NumPy's do."""

    def plain(self: Array, other: Any) -> Any:
        if type(other) in _OWN or not _overrides(type(other), "__array_ufunc__"):
            return op(self, other)
        return NotImplemented if other.__array_ufunc__ is None else ufunc(self, other)

    def reflected(self: Array, other: Any) -> Any:
        if type(other) in _OWN or not _overrides(type(other), "__array_ufunc__"):
            return op(other, self)
        return NotImplemented if other.__array_ufunc__ is None else ufunc(other, self)

    def in_place(self: Array, other: Any) -> Any:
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


def _call(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = _OPS.get(function)
    if op is None:
        raise TypeError(f"numbakern has no {name}, and never copies an Array to the host unasked. {_REMEDY}")
    for keyword in list(kwargs):
        if keyword not in _parameters(op):
            theirs = _parameters(function).get(keyword)
            value = kwargs.pop(keyword)
            if theirs is None or value is not theirs.default:
                raise TypeError(f"{name} of an Array takes no `{keyword}`. {_REMEDY}")
    return op(*args, **kwargs)


def _array_function(self: Array, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(types) > 1 and any(_overrides(kind, "__array_function__") for kind in types):
        return _defer(lambda: function(*args, **kwargs))
    positional, named = list(args), dict(kwargs)
    for index, parameter in reversed(list(enumerate(_parameters(function).values()))):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            if parameter.default is not parameter.empty and index == len(positional) - 1:
                named[parameter.name] = positional.pop()
            elif parameter.default is parameter.empty and parameter.name in named:
                positional.insert(len(args), named.pop(parameter.name))
    return _call(function, f"{function.__module__}.{function.__name__}", tuple(positional), named)


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    outs = kwargs.get("out", ())
    for value in inputs + outs:
        if type(value) not in _OWN and _overrides(type(value), "__array_ufunc__"):
            if not hasattr(value, "__pandas_priority__"):
                return _defer(lambda: getattr(ufunc, method)(*inputs, **kwargs))
            if not outs:  # pandas holds only host arrays, and refuses any others
                return getattr(ufunc, method)(*(np.asarray(x) if type(x) is Array else x for x in inputs), **kwargs)
    if method != "__call__":
        return _call(None, f"numpy.{ufunc.__name__}.{method}", inputs, kwargs)
    if not kwargs and (op := _OPS.get(ufunc)):
        return op(*inputs)
    if len(outs) == 1:
        kwargs["out"] = outs[0]
    return _call(ufunc, f"numpy.{ufunc.__name__}", inputs, kwargs)


register(__array_function__=_array_function, __array_ufunc__=_array_ufunc)
# A DataFrame would read a matrix as a list of arrays, and raise. A priority above its own sends it to us.
register(__pandas_priority__=property(lambda self: 5000 if self.ndim == 2 else None))  # type: ignore[arg-type]
