"""The types of the arguments and results of a user's function, as plain data. None's is None."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType

_UNBOUNDED = (2**32 - 1, 2**63 - 1, 2**64 - 1)
"""The upper bounds that stand for any count, as a loop or an argument gives."""


@dataclass(frozen=True)
class ScalarKind:
    dtype: DType
    numpy: bool
    """Whether it is NumPy's scalar, and not Python's."""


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
    """The `struct` code of each parameter that an argument is flattened into."""
    if isinstance(kind, TupleKind):
        return tuple(code for item in kind.items for code in parameter_codes(item))
    if isinstance(kind, ArrayKind):  # the address, the shape, the strides
        return ("q",) * (1 + 2 * kind.ndim)
    if kind is None:
        return ()
    parts = 2 if kind.dtype.kind == "c" else 1
    return ({1: "b", 2: "h", 4: "i", 8: "q"}[kind.dtype.itemsize // parts],) * parts


class Returned(NamedTuple):
    """A number that a function of scalars returns. The fields are those of `user.values.Number`."""

    kind: str
    dtype: str | None
    strict: bool
    low: int
    high: int
    flawed: bool

    def fits(self, dtype: DType) -> bool:
        return dtype.kind in "iu" and np.iinfo(dtype).min <= self.low and self.high <= np.iinfo(dtype).max

    def stored_as(self, common: DType) -> DType:
        """Its dtype as a result. The function decides the kind, and arguments of that kind the precision."""
        if self.strict or self.kind == "b":
            return np.dtype(self.dtype if self.strict else bool)
        if self.kind == "i":
            unbounded = self.dtype is None and self.high in _UNBOUNDED
            if self.fits(common) or (common.kind in "iu" and (unbounded or np.can_cast(self.dtype or "f8", common))):
                return common
            return np.dtype(np.uint64 if self.dtype == "uint64" or self.low >= 2**63 else np.int64)
        precision = common if dtypes.computed_as(common).kind in "fc" else dtypes.FLOAT64
        if self.kind == "c":
            return dtypes.promote(precision, dtypes.COMPLEX64)
        return np.finfo(precision).dtype if precision.kind == "c" else precision
