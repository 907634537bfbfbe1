"""Reading `axis` arguments, and others that must be numbers, as hashable settings."""

import operator
from typing import Any


def as_number(value: Any) -> Any:
    """The Python number in a NumPy scalar or an array with no axes, or else the value itself."""
    return value.item() if getattr(value, "shape", None) == () else value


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


def as_axis_or_none(axis: Any) -> int | None:
    if axis is None or type(axis) is int:
        return axis
    if type(number := as_number(axis)) is bool or not isinstance(number, int):
        raise TypeError(f"axis is {axis!r}; expected an integer or None")
    return int(number)


def as_axes(axis: Any) -> tuple[int, ...] | None:
    """An integer, a tuple of them, or None for every axis."""
    if axis is None:
        return None
    if type(axis) is int:
        return (axis,)
    return tuple(as_integer("axis", each) for each in (axis if isinstance(axis, tuple | list) else (axis,)))
