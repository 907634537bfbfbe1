"""What the reductions' plans and kernels both read. Nothing here imports Numba.

Every reduction is a map-reduce, `finish(term(x₁) ⊕ term(x₂) ⊕ ...)`. Its *name* gives the monoid ⊕ and the finish,
and its *term* is named apart. An element of the monoid is a *state* of one or more fields. `monoids.py` has the device
code for all three.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import I32, I64, Address, Scalar

THREADS = 256
LARGEST_EXPONENT = 4096
"""No float has one as large, and it fits an int32."""
SHORT_ROWS_TILE = 1 << 14
"""The most bytes that a block of short_rows.py takes."""
SHORT_ROWS_LAYOUT = SharedLayout(bits=SHORT_ROWS_TILE // 8, overrun=4)

_MONOIDS = {
    **dict.fromkeys(("mean", "any", "all", "require", "norm", "p_norm"), "sum"),
    **dict.fromkeys(("var", "std", "nanvar", "nanstd"), "moments"),
    "nanmean": "sum_and_count",
    "prod": "scaled_prod",
}
"""For each name that has a finish. Any other name is that of its monoid."""
_FIELDS = {"moments": 4, "sum_and_count": 2, "scaled_prod": 2}


def monoid_of(name: str) -> str:
    return _MONOIDS.get(name, name)


def neutral_element(name: str, dtype: DType) -> Any:
    """What takes the place of an element that does not count."""
    if name in ("nanmax", "nanmin"):
        return dtype.type(np.nan)
    if name not in ("max", "min") or dtype.kind == "b":
        return dtype.type(name in ("prod", "nanprod", "all", "min"))
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max)
    worst = -np.inf if name == "max" else np.inf
    return dtype.type(complex(worst, worst) if dtype.kind == "c" else worst)


@dataclass(frozen=True)
class Reduction:
    """One pass of a reduction, as a kernel is compiled for it."""

    name: str
    source: DType
    accumulator: DType
    result: DType
    term: str = ""

    def partial(self) -> Self:
        """The same pass, where it leaves its states for a later one to finish. Several fields make a struct."""
        name = monoid_of(self.name)
        state = np.dtype([("fields", self.accumulator, _FIELDS[name])]) if name in _FIELDS else self.accumulator
        return replace(self, name=name, result=state)

    def of_partials(self) -> "Reduction":
        """That later pass."""
        return Reduction(self.name, self.partial().result, self.accumulator, self.result)

    @property
    def is_arg(self) -> bool:
        return self.name.startswith("arg")

    @property
    def counts_bytes(self) -> bool:
        """Whether a vector's elements can be tested four to a word."""
        return self.term == "nonzero" and self.source.itemsize == 1

    @property
    def partial_bytes(self) -> int:
        """The shared memory in which a thread of the narrow kernel passes on its state, or its value and index."""
        return max(self.partial().result.itemsize, 12)

    @property
    def partials_layout(self) -> SharedLayout:
        """Those of a whole block."""
        return SharedLayout(states=THREADS * self.partial().result.itemsize, indices=THREADS * 4 * self.is_arg)


class Constants(NamedTuple):
    """A kernel's parameter with what the term and the finish need."""

    elements: I64
    """How many each result is made of, over all passes."""
    parameter: Scalar
    """The `ddof` of a variance or the p of a norm, in the accumulator's dtype."""
    fault: Address
    """What "require" reports, where "all" would be false."""


class RowSplits(NamedTuple):
    """A kernel's parameter for how the rows are split."""

    rows: I64
    length: I64
    row_blocks: I32
    """The blocks for each split."""
    splits: I32
    split_length: I32
