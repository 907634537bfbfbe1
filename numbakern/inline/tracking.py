"""A user's function as it is now, without digesting it again at every call."""

import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numbakern.base.functions import UserFunction, _captured, _from_library, _names, _unwrap
from numbakern.base.recent import Recent


class _Watch:
    """Every place that a function and its helpers read a value from, with the value that it held."""

    def __init__(self, name: str, function: FunctionType) -> None:
        self.names: list[tuple[dict[str, Any], str, Any]] = []
        self.cells: list[tuple[CellType, Any]] = []
        self.mutable = False
        """Whether it reads an array or a list, which can change while staying the same object."""
        self._name, self._alive = name, (function, function.__code__, _captured(function))
        self._visit(function, ())
        self.function = UserFunction(name, function)

    def _visit(self, value: Any, callers: tuple[Any, ...]) -> None:
        value = _unwrap(value)
        self.mutable |= isinstance(value, np.ndarray | list)
        if hasattr(type(value), "__cuda_array_interface__"):  # Numba would compile its address in, for good
            raise TypeError(f"{self._name} reads a {type(value).__name__} from outside; expected it as an argument")
        if isinstance(value, tuple):
            for item in value:
                self._visit(item, callers)
        elif isinstance(value, FunctionType | ModuleType) and not _from_library(value) and value not in callers:
            if isinstance(value, ModuleType):
                reader = next(caller for caller in reversed(callers) if isinstance(caller, FunctionType))
                scope, names, cells = vars(value), tuple(_names(reader.__code__)[1]), []
            else:
                scope, names = value.__globals__, _names(value.__code__)[0]
                cells = list(zip(value.__closure__ or (), _captured(value), strict=True))
            named = [(name, scope.get(name)) for name in names]  # one that is missing may be defined later
            self.names += [(scope, name, item) for name, item in named]
            self.cells += cells
            for _, item in (*named, *cells):
                self._visit(item, (*callers, value))

    def holds(self) -> bool:
        for scope, name, value in self.names:
            if scope.get(name) is not value:
                return False
        for cell, value in self.cells:
            if cell.cell_contents is not value:
                return False
        return not self.mutable


_watches: Recent[tuple[int, ...], _Watch] = Recent(256)


def python_function(name: str, function: Any) -> FunctionType:
    """The plain function that an argument is, or that it wraps."""
    plain = getattr(function, "py_func", function)
    if not isinstance(plain, FunctionType) or _from_library(plain):
        raise TypeError(f"{name} is {function!r}; expected a function of your own, made by `def` or `lambda`")
    return plain


def current(name: str, function: FunctionType) -> UserFunction:
    """`UserFunction(name, function)`. A `lambda` that is made afresh for each call is still known."""
    key: tuple[int, ...] = id(function.__code__), id(function.__globals__), id(function.__defaults__)
    if function.__closure__:
        key += tuple(map(id, _captured(function)))
    watch = _watches.get(key)
    if watch is None or not watch.holds():
        watch = _watches.remember(key, _Watch(name, function))
    return watch.function


def for_pickling(wrapper: Any) -> Any:
    """The wrapper's `py_func`. Pickle finds a function by its name, which a decorator has given to the wrapper."""
    function = wrapper.py_func
    if getattr(sys.modules.get(function.__module__), function.__qualname__, None) is wrapper:
        function.__qualname__ += ".py_func"
    return function
