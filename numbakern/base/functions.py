"""Users' Python functions as values: equal when they would compile to the same code."""

import dis
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "ml_dtypes")
"""Packages whose functions the compiler knows by name, and whose versions are in every cache key."""


class UserFunction:
    """A function that a user hands to an op, with the constants and helpers that it reads at this moment."""

    def __init__(self, name: str, function: Any) -> None:
        if not callable(function):
            raise TypeError(f"{name} is {function!r}; expected a Python function")
        self.name = name
        self.function = _unwrap(function)
        if not isinstance(self.function, FunctionType) and not _from_library(self.function):
            raise TypeError(f"{name} is {function!r}; expected a function made by `def` or `lambda`")
        self.digest = hashlib.sha256(_describe(self.function, ()).encode()).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{self.function.__name__} {self.digest}>"

    def require_arguments(self, count: int) -> None:
        """Raise a `TypeError` unless the function can be called with `count` values."""
        if isinstance(self.function, FunctionType):
            most = self.function.__code__.co_argcount
            if not most - len(self.function.__defaults__ or ()) <= count <= most:
                raise TypeError(f"{self.name} takes {most} arguments; expected a function of {count}")

    def rebuilt(self, wrap: Callable[[FunctionType], Any], replace: Callable[[Any], Any] = lambda value: value) -> Any:
        """A copy in which `wrap` is applied to it and each helper, and `replace` to the other values they read."""

        def convert(value: Any, callers: tuple[Any, ...]) -> Any:
            value = _unwrap(value)
            if not isinstance(value, FunctionType | ModuleType) or _from_library(value) or value in callers:
                return replace(value)
            inner = (*callers, value)
            if isinstance(value, ModuleType):
                module = ModuleType(value.__name__)
                vars(module).update({name: convert(item, inner) for name, item in _members(value, callers)})
                return module
            scope = {"__name__": value.__module__} | {name: convert(item, inner) for name, item in _globals(value)}
            cells = tuple(CellType(convert(item, inner)) for item in _captured(value))
            return wrap(FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells))

        return convert(self.function, ())

    def on_host(self, *arrays: Any, results: int = 1) -> Any:
        """Apply the function to each element, as the `numpy` back end does. Results are arrays of objects."""
        scalars = [
            np.fromiter(array.flat, object, array.size).reshape(array.shape) for array in map(np.asarray, arrays)
        ]
        function = self.rebuilt(lambda function: function, _without_exceptions)
        with np.errstate(all="ignore"):
            return np.frompyfunc(function, len(arrays), results)(*scalars)


def _without_exceptions(value: Any) -> Any:
    """`math` raises where the GPU gives inf or NaN, so NumPy's functions of the same name stand in for it."""
    if value is math:
        return SimpleNamespace(**{name: _without_exceptions(item) for name, item in vars(math).items()})
    if isinstance(value, BuiltinFunctionType) and value.__module__ == "math" and value is not math.remainder:
        twin = getattr(np, value.__name__, None)
        return twin if isinstance(twin, np.ufunc) else value
    return value


def _unwrap(value: Any) -> Any:
    """The Python function behind a `@cuda.jit` or `@nk.elementwise` one."""
    return getattr(value, "py_func", value) if callable(value) else value


def _from_library(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return True
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals, and the attributes, that the code or a function nested in it reads."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    attributes = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names(constant)
            loaded.update(inner[0])
            attributes.update(inner[1])
    return tuple(sorted(loaded)), frozenset(attributes)


def _globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    scope = function.__globals__
    return ((name, scope[name]) for name in _names(function.__code__)[0] if name in scope)


def _captured(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _members(module: ModuleType, callers: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """What the nearest calling function may read from a user's module."""
    reader = next(caller for caller in reversed(callers) if isinstance(caller, FunctionType))
    scope = vars(module)
    return ((name, scope[name]) for name in sorted(_names(reader.__code__)[1]) if name in scope)


def _describe(value: Any, callers: tuple[Any, ...]) -> str:
    """Text that differs whenever the compiled code could, and is the same in every process."""
    value = _unwrap(value)
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}{getattr(value, '_fields', '')}{[_describe(item, callers) for item in value]}"
    if isinstance(value, frozenset):
        return str(sorted(_describe(item, callers) for item in value))
    if isinstance(value, CodeType):
        parts = value.co_code.hex(), value.co_names, value.co_argcount, value.co_freevars, sys.version_info[:2]
        return f"{parts}{_describe(value.co_consts, callers)}"
    if isinstance(value, FunctionType | ModuleType) and not _from_library(value):
        if value in callers:
            return f"caller {callers.index(value)}"
        inner = (*callers, value)
        if isinstance(value, ModuleType):
            return _describe(list(_members(value, callers)), inner)
        return _describe((value.__code__, value.__defaults__, _captured(value), list(_globals(value))), inner)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}{getattr(value, '_fields', '')}"
    if isinstance(value, ModuleType | FunctionType):
        return f"{getattr(value, '__module__', '')}.{value.__name__}"
    if hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__"):
        raise TypeError(
            f"a compiled function reads an array of type {type(value).__name__} from outside itself; expected a NumPy "
            "array, which is compiled in as a constant"
        )
    return repr(value)
