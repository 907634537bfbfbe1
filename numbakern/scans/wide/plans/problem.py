"""The one recurrence behind the wide-key ops: `y = wᵀρ`, and then `ρ_l = d_l ρ_l + g q_l v`.

BDH reads with w = q, and has d = g = γ. `rwkv8` has g = 1, and *readers* w that hold both of its normalisations.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View
from numbakern.scans.varlen import Varlen, is_packed


class Operands(NamedTuple):
    y: View
    q: View
    readers: View | None
    """Of `rwkv8`. They, the decay and the states are contiguous, in the working dtype."""
    v: View
    """With a row for each head."""
    decay: View | None
    initial: View | None
    final: View | None
    varlen: Varlen


@stable_ids("wide_keys")
@dataclass(frozen=True)
class Problem:
    dtype: DType
    sequences: int
    length: int
    heads: int
    keys: int
    values: int
    normalised: bool
    """Whether it is `rwkv8`."""
    fresh: bool
    """Whether each row of the batch is one sequence, which starts from a zero state."""
    dense: bool
    """Whether the quadratic form was asked for."""

    @classmethod
    def of(cls, operands: Operands, dense: bool) -> Self:
        fresh = operands.initial is None and not is_packed(operands.varlen)
        _, length, heads, keys = operands.q.shape
        shape = (operands.varlen.sequences, length, heads, keys, operands.y.shape[3])
        return cls(operands.y.dtype, *shape, operands.readers is not None, fresh, dense)

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.dtype)
