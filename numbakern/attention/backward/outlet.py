"""How the Hopper kernel adds to dQ. Each warpgroup stages its part, and a thread of another warp sends it by TMA.

To repeat its bits, that thread waits until the previous tile of keys has added to the same part. The first tile to
reach a part stores it, so the sums need no zeros.
"""

from dataclasses import dataclass

from numba import cuda

from numbakern.attention.backward.blocks import Scratch
from numbakern.attention.backward.layout import PART_EMPTY, PART_FULL, Layout
from numbakern.attention.backward.variants import PART_BYTES, PARTS
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, part, unrolled
from numbakern.ptx import bulk, mbarrier, tma
from numbakern.ptx.warp import WARPGROUP, lane
from numbakern.tiles.elements import Elements

_VECTOR = Elements(dtypes.FLOAT32, 4, "shared")
_ROUND_BYTES = WARPGROUP * _VECTOR.nbytes
_stores_read = tma.store_wait(0)


@dataclass(frozen=True)
class Outlet(Layout):
    @device
    def stage(self, sums: Registers, group: int, turn: int) -> None:
        """By a warpgroup. Each warp must then publish its shared memory, and `hand_over`."""
        if self._staged:
            mbarrier.wait(self.barrier(PART_EMPTY + group), turn & 1 ^ 1)
            for i in unrolled(PART_BYTES // _ROUND_BYTES):
                _VECTOR.store(self.part(group) + _own_offset() + i * _ROUND_BYTES, part(sums, 4 * i))

    @device
    def hand_over(self, sums: Registers, scratch: Scratch, group: int, turn: int) -> None:
        if not self._staged:
            target = scratch.sums + (self.read_step(turn).block * PARTS + group) * PART_BYTES + _own_offset()
            for i in unrolled(PART_BYTES // _ROUND_BYTES):
                bulk.red_add_v4(target + i * _ROUND_BYTES, part(sums, 4 * i))
        elif lane() == 0:
            mbarrier.arrive(self.barrier(PART_FULL + group))

    @device
    def close(self, group: int, turn: int) -> None:
        """Lead the sender to the note that follows the last step."""
        if self._staged and lane() == 0:
            mbarrier.wait(self.barrier(PART_EMPTY + group), turn & 1 ^ 1)
            mbarrier.arrive(self.barrier(PART_FULL + group))

    @device
    def send(self, scratch: Scratch, group: int) -> None:
        """By one thread, for the length of the kernel."""
        turn = i32(0)
        while True:
            mbarrier.wait(self.barrier(PART_FULL + group), turn & 1)
            step = self.read_step(turn)
            if step.block < 0:
                break
            number = step.block * PARTS + group
            target, counter = scratch.sums + number * PART_BYTES, scratch.turns + 4 * number
            if not self._ordered:
                bulk.reduce_add(target, self.part(group), PART_BYTES)
            elif step.follows:
                bulk.semaphore_wait(counter, step.rank)
                bulk.reduce_add(target, self.part(group), PART_BYTES)
            else:
                bulk.store(target, self.part(group), PART_BYTES)
            tma.store_commit()
            _stores_read()
            mbarrier.arrive(self.barrier(PART_EMPTY + group))
            if self._ordered:
                bulk.semaphore_release(counter, step.rank + 1)
            turn = i32(turn + 1)

    @property
    def _staged(self) -> bool:
        return self.config.staged

    @property
    def _ordered(self) -> bool:
        return self.config.ordered


@device
def _own_offset() -> int:
    return (cuda.threadIdx.x & WARPGROUP - 1) * _VECTOR.nbytes
