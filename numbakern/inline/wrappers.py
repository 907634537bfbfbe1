"""The function inside a decorator's wrapper."""

import sys
from types import FunctionType
from typing import Any

from numbakern.base.functions import from_library, unwrap


def python_function(name: str, function: Any) -> FunctionType:
    """The plain function that an argument is, or that it wraps."""
    plain = function if type(function) is FunctionType else unwrap(function)
    if not isinstance(plain, FunctionType) or from_library(plain):
        raise TypeError(f"{name} is {function!r}; expected a function of your own, made by `def` or `lambda`")
    return plain


def for_pickling(wrapper: Any) -> Any:
    """The wrapper's `py_func`. Pickle finds a function by its name, which a decorator has given to the wrapper."""
    function = wrapper.py_func
    module = sys.modules.get(function.__module__) if isinstance(function, FunctionType) else None
    if module and getattr(module, function.__qualname__, None) is wrapper:
        function.__qualname__ += ".py_func"
    return function
