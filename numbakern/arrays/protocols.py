"""NumPy's functions on an `Array`: each runs the op that a family registered for it, or raises."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.array import Array, register

_OPS: dict[Any, Callable[..., Any]] = {}
_REMEDY = "Use nk.asnumpy to compute on the host, or write the step with nk.elementwise or nk.parallel_for."


def implements(function: Any, op: Callable[..., Any]) -> None:
    """Make NumPy's function or ufunc call `op` whenever an argument is an `Array`.

    NumPy's required arguments are passed by position, and the optional ones that were given by NumPy's names.
    A name that `op` lacks is an error.
    """
    _OPS[function] = op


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
    positional, named = list(args), dict(kwargs)
    for index, parameter in reversed(list(enumerate(_parameters(function).values()))):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            if parameter.default is not parameter.empty and index == len(positional) - 1:
                named[parameter.name] = positional.pop()
            elif parameter.default is parameter.empty and parameter.name in named:
                positional.insert(len(args), named.pop(parameter.name))
    return _call(function, f"{function.__module__}.{function.__name__}", tuple(positional), named)


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        return _call(None, f"numpy.{ufunc.__name__}.{method}", inputs, kwargs)
    if not kwargs and (op := _OPS.get(ufunc)):
        return op(*inputs)
    if len(kwargs.get("out", ())) == 1:
        kwargs["out"] = kwargs["out"][0]
    return _call(ufunc, f"numpy.{ufunc.__name__}", inputs, kwargs)


register(__array_function__=_array_function, __array_ufunc__=_array_ufunc)
