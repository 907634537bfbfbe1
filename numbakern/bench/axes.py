"""The parameters that a benchmark is run over, and their overrides from the command line."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Value = int | float | str

_MOST_VALUES = 10_000
_LARGEST_EXPONENT = 62
_OVERRIDE = re.compile(r"\s*(\w+)\s*(\[pow2\])?\s*=(.+)", re.DOTALL)


def powers_of_two(first: int, last: int, step: int = 1) -> tuple[int, ...]:
    """An axis from `2**first` to `2**last`, both included."""
    if not 0 <= first <= last <= _LARGEST_EXPONENT or step < 1:
        raise ValueError(
            f"first, last and step are {first}, {last} and {step}; "
            f"expected 0 <= first <= last <= {_LARGEST_EXPONENT} and a positive step"
        )
    return tuple(1 << exponent for exponent in range(first, last + 1, step))


def as_axis(name: str, given: Iterable[Any]) -> tuple[Value, ...]:
    """Distinct values of one type: integers, floats, strings or booleans."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"an axis is called {name!r}; expected an identifier")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"axis {name} is {given!r}; expected a list of values")
    values = [value.item() if isinstance(value, np.generic) else value for value in given]
    kinds = {type(value) for value in values}
    if kinds == {int, float}:
        values = [float(value) for value in values]
    elif kinds not in ({int}, {float}, {str}, {bool}):
        raise TypeError(f"axis {name} is {values!r}; expected one or more integers, floats, strings or booleans")
    if float in kinds and not all(map(math.isfinite, values)):
        raise ValueError(f"axis {name} is {values!r}; expected finite numbers")
    return tuple(dict.fromkeys(values))


def split_list(text: str) -> list[str]:
    """The items of `a,b`, also as people type it: `a, b,` or `["a", "b"]`."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = text[1:-1]
    return [item for piece in text.split(",") if (item := piece.strip().strip("'\""))]


class Override(NamedTuple):
    """`name=1,2`, `name=first:last[:step]`, or either with `[pow2]` after the name, to give exponents."""

    name: str
    exponents: bool
    text: str

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = _OVERRIDE.fullmatch(text)
        if match is None:
            raise ValueError(f"--axis is {text!r}; expected name=1,2, name=first:last[:step] or name[pow2]=10:20")
        return cls(match[1], bool(match[2]), match[3])

    def values(self, kind: type) -> tuple[Value, ...]:
        """The values, read as the type that the axis has."""
        if self.exponents and kind is not int:
            raise ValueError(f"axis {self.name} holds {kind.__name__} values; [pow2] expects an axis of integers")
        try:
            values = [value for piece in split_list(self.text) for value in _expand(piece, kind)]
            if not values:
                raise ValueError(self.text)
        except (ValueError, OverflowError):
            raise ValueError(
                f"axis {self.name} is {self.text!r}; expected {kind.__name__} values, "
                f"or a rising range first:last[:step] of at most {_MOST_VALUES}"
            ) from None
        return as_axis(self.name, [powers_of_two(value, value)[0] for value in values] if self.exponents else values)


def _expand(piece: str, kind: type) -> list[Any]:
    if kind is bool:
        return [bool(("false", "true").index(piece.lower()))]
    if kind is str or ":" not in piece:
        return [kind(piece)]
    first, last, step = map(kind, piece.split(":") + ["1"] * (piece.count(":") == 1))
    count = math.floor(round((last - first) / step, 9)) + 1 if step > 0 else 0
    if not 0 < count <= _MOST_VALUES:
        raise ValueError(piece)
    return [round(first + index * step, 12) for index in range(count)]
