"""The stable rank of each key of a tile by one digit: a warp-level multi-split, as in CUB's `BlockRadixRankMatch`.

The tile is warp-striped: a warp has `32 * items` consecutive keys, and its lanes take them in turn.
"""

from dataclasses import dataclass

from numba import cuda

from numbakern.arrays.sort.params import RADIX, THREADS
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, i32, registers, u32, unrolled
from numbakern.ptx.warp import LANES, lane, lanemask_lt, match_byte, syncwarp
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.thread_groups import block_group, exclusive_sum

_COUNTER = Elements(dtypes.INT32, 1, "shared")
_WARPS = THREADS // LANES


@dataclass(frozen=True)
class Ranking(Static):
    smem: SharedMemory
    items: int

    @device
    def position(self, item: int) -> int:
        """In the tile, of one of this thread's keys."""
        return i32(warp_index() * (LANES * self.items) + lane() + item * LANES)

    @device
    def rank(self, ranks: Registers) -> tuple[int, int]:
        """Replace each digit by its key's rank. Thread d also gets the first rank of digit d, and its count."""
        own = i32(self.smem.counters(warp_index()))
        syncwarp()
        for i in unrolled(RADIX // LANES):
            _COUNTER.write(own + 4 * (i * LANES + lane()), 0)

        # Rank within the warp. The lowest lane of those that share a digit advances its counter
        for i in unrolled(self.items):
            peers, counter = match_byte(ranks[i]), i32(own + 4 * ranks[i])
            syncwarp()
            before, lower = _COUNTER.read(counter), i32(cuda.popc(u32(peers & lanemask_lt())))
            syncwarp()
            if lower == 0:
                _COUNTER.write(counter, before + cuda.popc(peers))
            ranks[i] = i32(counter << 16 | before + lower)
        cuda.syncthreads()

        # Scan the counters, by digit and then by warp
        counts, count = registers(_WARPS, i32), i32(0)
        for w in unrolled(_WARPS):
            counts[w] = count
            count = i32(count + _COUNTER.read(self.smem.counters(w) + 4 * cuda.threadIdx.x))
        first = exclusive_sum(block_group(THREADS), count, 0)[0]
        for w in unrolled(_WARPS):
            _COUNTER.write(self.smem.counters(w) + 4 * cuda.threadIdx.x, first + counts[w])
        cuda.syncthreads()
        for i in unrolled(self.items):
            ranks[i] = _COUNTER.read(ranks[i] >> 16) + (ranks[i] & 0xFFFF)
        return first, count
