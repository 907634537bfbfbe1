"""The types of the arguments of a user's kernel, as plain data. A scalar's is its dtype, and None's is None."""

from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType


@dataclass(frozen=True)
class ArrayKind:
    dtype: DType
    ndim: int
    contiguous: bool
    writable: bool


@dataclass(frozen=True)
class TupleKind:
    kind: type
    """`tuple`, or a named tuple's class."""
    items: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.kind.__name__}{getattr(self.kind, '_fields', '')}{self.items}"


def parameter_codes(kind: Any) -> tuple[str, ...]:
    """The `struct` code of each parameter that Numba flattens an argument into."""
    if isinstance(kind, TupleKind):
        return tuple(code for item in kind.items for code in parameter_codes(item))
    if isinstance(kind, ArrayKind):  # two unused pointers, the size, the item size, the address, the shape, the strides
        return ("q",) * (5 + 2 * kind.ndim)
    if kind is None:
        return ("q",)
    parts = 2 if kind.kind == "c" else 1
    return ({1: "b", 2: "h", 4: "i", 8: "q"}[kind.itemsize // parts],) * parts
