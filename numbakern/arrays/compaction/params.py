"""What compaction's plans and kernels share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.compiler.parameters import Address

THREADS, PACK_THREADS, SCAN_THREADS = 256, 128, 1024
TILE = 32 * THREADS
"""The elements whose bits a block holds at once, with a word to each thread."""


class PackedMask(NamedTuple):
    words: Address
    """A bit for each element, and zeros up to the end of the last tile."""
    ranks: Address
    """int64: how many elements are selected up to the end of each tile."""


@dataclass(frozen=True)
class SelectConfig:
    mode: Literal["compress", "expand", "positions"]
    unit: DType
    pf: int = 0
    blocks: int = 0
    most: int = 16

    @property
    def in_flight(self) -> int:
        """The words of the mask that a warp takes at once."""
        return 1 if self.mode == "positions" else min(self.most, self.most * 4 // self.unit.itemsize)
