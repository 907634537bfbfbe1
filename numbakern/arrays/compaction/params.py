"""What compaction's plans and kernels share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import I64, Address
from numbakern.tiles.group_shape import GroupShape

THREADS, PACK_THREADS, SCAN_THREADS = 256, 128, 1024
TILE = 32 * THREADS
"""The elements whose bits a block holds at once, with a word to each thread."""
PACK_LAYOUT = SharedLayout(partials=GroupShape(PACK_THREADS).shared_bytes)


class PackedMask(NamedTuple):
    words: Address
    """A bit for each element, and zeros up to the end of the last tile."""
    ranks: Address
    """int64: how many elements are selected up to the end of each tile."""


class Expected(NamedTuple):
    """Unless the mask selects `least` to `most` elements, nothing is moved, and an expansion reports its `fault`."""

    least: I64
    most: I64
    fault: Address = 0


@dataclass(frozen=True)
class SelectConfig:
    mode: Literal["compress", "expand", "positions"]
    unit: DType

    @property
    def in_flight(self) -> int:
        """The words of the mask that a warp takes at once."""
        return 1 if self.mode == "positions" else min(16, 64 // self.unit.itemsize)
