"""What compaction's plans and kernels share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.compiler.parameters import Address

THREADS = 256
SPAN = 32 * 32
"""The elements whose bits a warp holds at once, with a word to each lane."""
SPANS_PER_WARP = 8
PACKED_TILE = THREADS // 32 * SPANS_PER_WARP * SPAN


class PackedMask(NamedTuple):
    words: Address
    """A bit for each element, and zeros up to the end of the last span."""
    ranks: Address
    """int64: how many elements are selected before each span, and then in all."""


@dataclass(frozen=True)
class SelectConfig:
    mode: Literal["compress", "expand", "positions"]
    unit: DType
