"""How a plan divides a block into the groups of `thread_groups.py`. Nothing here imports Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.integers import next_power_of_two, round_up
from numbakern.compiler.parameters import I32

LANES, MAX_THREADS = 32, 1024
PARTIAL_BYTES = 16
"""The shared memory for one warp's partial result in a reduction."""
_SUBWARP_BLOCK_THREADS = 128


class ThreadGroups(NamedTuple):
    """A kernel's parameter, which `GroupShape.params` builds."""

    size: I32
    """The threads in each group."""
    per_block: I32
    log2_interleave: I32
    log2_tile: I32
    """A tile of consecutive threads holds one set of interleaved groups. It is 1024 if they span the block."""


@dataclass(frozen=True)
class GroupShape:
    """Groups of `size` threads, of which `interleave` alternate across consecutive lanes."""

    size: int
    interleave: int = 1

    @classmethod
    def of_at_least(cls, size: int, interleave: int = 1) -> "GroupShape":
        """Interleaved groups together fill either a power of two of a warp's lanes, or whole warps."""
        in_warp = LANES // interleave
        return cls(next_power_of_two(size) if size <= in_warp else round_up(size, in_warp), interleave)

    @property
    def block_wide(self) -> bool:
        return self.size * self.interleave > LANES

    @property
    def threads(self) -> int:
        return self.size * self.interleave if self.block_wide else _SUBWARP_BLOCK_THREADS

    @property
    def per_block(self) -> int:
        return self.threads // self.size

    @property
    def shared_bytes(self) -> int:
        """The warps' partial results are double-buffered, so that a reduction needs one barrier."""
        return 2 * PARTIAL_BYTES * self.interleave * self.threads // LANES if self.block_wide else 0

    @property
    def params(self) -> ThreadGroups:
        tile = MAX_THREADS if self.block_wide else self.size * self.interleave
        return ThreadGroups(
            size=self.size,
            per_block=self.per_block,
            log2_interleave=self.interleave.bit_length() - 1,
            log2_tile=tile.bit_length() - 1,
        )
