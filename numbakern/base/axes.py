"""Reading `axis` arguments, and others that must be integers, as hashable settings."""

import operator
from typing import Any


def as_integer(name: str, value: Any) -> int:
    """A bool is refused, as NumPy refuses it for an axis."""
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; expected an integer")


def as_axes(axis: Any) -> tuple[int, ...] | None:
    """An integer, a tuple of them, or None for every axis."""
    if axis is None:
        return None
    if type(axis) is int:
        return (axis,)
    return tuple(as_integer("axis", each) for each in (axis if isinstance(axis, tuple | list) else (axis,)))
