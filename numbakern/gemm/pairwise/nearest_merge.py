"""Merging the sorted lists of a query's splits into one, by a tournament.

A warp takes a query, and a lane every 32nd split. Each round, the lane with the least head moves that on. The merged
list ends with the first end that comes up, since nothing is known of the points that its split left out.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import device, i32, i64, registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.gemm.pairwise.nearest_lists import Entries, count_of, precedes, splits_of
from numbakern.gemm.pairwise.nearest_params import NONE, THREADS, Lists, Queries, merge_layout
from numbakern.ptx.warp import LANES, lane, shfl, warp
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_WARPS = THREADS // LANES
_cursor = Elements(INT32, 1, "shared")
smem = SharedMemory(merge_layout(splits=0))  # no address depends on their number


def build(cost: DType) -> Any:
    entries = Entries(cost)
    shfl_xor = shfl("bfly", entries.nbytes // 4)

    @cuda.jit(launch_bounds=THREADS)
    def nearest_merge(queries: Queries, m: I32, lists: Lists) -> None:
        count = count_of(queries, m)
        splits, position = splits_of(lists, count), i32(cuda.blockIdx.x + cuda.gridDim.x * warp())
        cursors = smem.cursors(warp() * lists.most_splits)
        while position < count and splits > 1:
            for split in range(lane(), splits, LANES):
                _cursor.write(cursors + 4 * split, 0)
            key, index, source = least_head(lists, position, splits, cursors)
            target = lists.merged + i64(position) * lists.merged_capacity * entries.nbytes
            for place in range(lists.merged_capacity):
                best_key, best_index = warp_least(key, index)
                ends = (best_index == NONE) | (place == lists.merged_capacity - 1)
                if lane() == 0:
                    entries.write(target + place * entries.nbytes, best_key, NONE if ends else best_index)
                if ends:
                    break
                if index == best_index:
                    _cursor.write(cursors + 4 * source, _cursor.read(cursors + 4 * source) + 1)
                    key, index, source = least_head(lists, position, splits, cursors)
            position = i32(position + cuda.gridDim.x * _WARPS)

    @device
    def least_head(lists: Lists, position: int, splits: int, cursors: int) -> tuple[int, int, int]:
        """The key, index and split of the least entry that this lane's lists have left."""
        key, index, source = entries.empty, i32(NONE), i32(0)
        for split in range(lane(), splits, LANES):
            place = _cursor.read(cursors + 4 * split)
            head_key, head_index = entries.read(
                entries.list_of(lists, position, split, splits) + place * entries.nbytes
            )
            if precedes(head_key, head_index, key, index):
                key, index, source = head_key, head_index, i32(split)
        return key, index, source

    @device
    def warp_least(key: int, index: int) -> tuple[int, int]:
        mine, other = registers(2, entries.word), registers(2, entries.word)
        mine[0], mine[1] = key, index
        for step in unrolled(5):
            shfl_xor(other, mine, 1 << step)
            if precedes(other[0], other[1], mine[0], mine[1]):
                mine[0], mine[1] = other[0], other[1]
        return mine[0], i32(mine[1])

    return nearest_merge
