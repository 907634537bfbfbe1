"""What the scatters' plans and kernels share."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.parameters import I32, I64, Address, Tensor

THREADS = 256
CHUNK = 32
"""The entries that one thread of a segmented reduction takes."""


@dataclass(frozen=True)
class ScatterConfig:
    target: DType
    source: DType
    slot: DType
    rank: int
    """The number of axes of a row."""
    vec_size: int = 1
    combine: str = ""
    """The ufunc that reduces the rows of one slot."""
    apply: str = ""
    """The ufunc of the target's row and that result."""


@functools.cache
def scatter_params(rank: int) -> Any:
    """Entry e takes row `order[e]` of the source, or with no `order` row e, to row `slots[e]` of the target."""
    axes = ("q",) * rank

    class ScatterParams(NamedTuple):
        target: Annotated[Tensor, rank]
        source: Annotated[Tensor, rank]
        """The first row of each."""
        target_pitch: I64
        source_pitch: I64
        shape: Annotated[tuple[int, ...], axes]
        """Of a row, in vectors."""
        columns: I64
        slots: Address
        """-1 skips an entry. With an `order`, equal slots lie together."""
        order: Address
        entries: I64
        across: I32
        """Whether neighbouring threads take neighbouring entries, and not columns."""

    return ScatterParams


@dataclass(frozen=True)
class ReduceatConfig:
    dtype: DType
    combine: str

    @property
    def accumulator(self) -> DType:
        """Shuffles move whole words."""
        wide = dtypes.computed_as(self.dtype)
        return wide if wide.itemsize >= 4 else dtypes.INT32
