"""Finding the names that a function binds to other arrays, which a replay could not do again."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 100_000
_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, ModuleType)


def _named_by(function: FunctionType) -> dict[str, Any]:
    """The values of a function's free variables, and of the globals that it mentions."""
    known = function.__globals__
    found = {name: known[name] for name in _names_in(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        found[name] = _entries(cell)[None]
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _entries(holder: Any) -> dict[Any, Any]:
    """A copy of what a dictionary, a list, a deque or a closure's cell holds."""
    if isinstance(holder, CellType):
        with contextlib.suppress(ValueError):
            return {None: holder.cell_contents}
        return {None: None}
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


def _holds_array(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return any(_is_array(each) and not isinstance(each, np.ndarray) for each in (value, *members))


class Bindings:
    """What the variables, attributes and containers that a function and its arguments lead to hold now."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self._holders: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        """Each with the name that it was reached by, and its entries."""
        self._mentioned: set[Any] = set()
        """The names and strings in the code of the functions that were reached."""
        seen: dict[int, Any] = {}
        queue = collections.deque([("self", function), ("self", type(function).__call__), ("an argument", arguments)])
        while queue and len(seen) < _MOST_OBJECTS:
            name, value = queue.popleft()
            if id(value) not in seen and not _is_array(value):
                seen[id(value)] = value
                queue += [pair for pair in self._visit(name, value) if not isinstance(pair[1], _ATOMS)]

    def _visit(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Watch what can be rebound in `value`, and return what it leads to."""
        members: Iterable[Any] = ()
        if str((value if isinstance(value, FunctionType) else type(value)).__module__).startswith("numbakern"):
            return ()
        if isinstance(value, FunctionType):
            self._mentioned.update(_names_in(value.__code__))
            self._watch("a global", value.__globals__)
            for free, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._watch(free, cell)
            return [*_named_by(value).items(), (name, value.__defaults__)]
        if isinstance(value, MethodType):
            return (name, value.__func__), ("self", value.__self__)
        if isinstance(value, functools.partial):
            members = value.func, value.args, value.keywords
        elif isinstance(value, dict | list | collections.deque):
            members = self._watch(name, value).values()
        elif isinstance(value, tuple):
            members = value
        elif type(value).__dictoffset__:
            members = (vars(value),)
        return ((name, member) for member in members)

    def _watch(self, name: str, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = name, holder, _entries(holder)
        return self._holders[id(holder)][2]

    def numpy_scalars(self) -> Iterator[str]:
        """The names of the 0-d NumPy arrays that the code may read. As a setting, one is read only once."""
        for name, holder, entries in self._holders.values():
            for key, value in entries.items():
                read = not isinstance(holder, dict) or key in self._mentioned
                if type(value) is np.ndarray and not value.ndim and read:
                    yield key if isinstance(key, str) else name

    def undo(self) -> list[str]:
        """Put back every entry that has been given another array since, and return the entries' names.

        Letting go of an array is fine, and so a list that has shrunk is left alone.
        """
        names = []
        for name, holder, old in self._holders.values():
            new = _entries(holder)
            if len(new) < len(old) and not isinstance(holder, dict):
                continue
            for key in [key for key, value in new.items() if value is not old.get(key) and _holds_array(value)]:
                names.append(name if key is None else f"{key!r} of {name}")
                if isinstance(holder, CellType):
                    holder.cell_contents = old[None]
                elif not isinstance(holder, dict):
                    holder.clear()
                    holder.extend(old.values())
                elif key in old:
                    holder[key] = old[key]
                else:
                    del holder[key]
        return names
