"""A stable counting sort of the pairs by expert, and the table of row tiles, in one launch.

    positions[p] = offsets[e] + the number of pairs before p that chose e,  for e = choices[p];  pairs[positions[p]] = p

Each block places one slice of the pairs. It first counts all of them for itself, which L2 serves in less time than a
second launch would take. Skipped pairs count as one more expert, which gets no tiles.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import device, i32, registers, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.grouped.params import SORT_THREADS, Groups, sort_layout
from numbakern.gemm.grouped.scheduler import INDEX, Choices
from numbakern.gemm.grouped.table import append_tiles, warp_scan
from numbakern.ptx.memory import red_inc_shared
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.shared_array import SharedArray

_LOADS_IN_FLIGHT = 16


def build(dtype: DType) -> Any:
    reader, layout = Choices(dtype), sort_layout()
    chunk, counters = SharedArray(layout["chunk"], INT32, 4), SharedArray(layout["counters"], INT32)

    @cuda.jit(launch_bounds=SORT_THREADS)
    def moe_sort(
        choices: Address, groups: Groups, offsets: Address, positions: Address, rows: I32, rows_per_block: I32,
        block_m: I32,
    ) -> None:  # fmt: skip
        thread, experts, begin = i32(cuda.threadIdx.x), groups.experts, i32(cuda.blockIdx.x * rows_per_block)

        # Count each expert's pairs: those before the block's slice, and the rest
        index = thread
        while index < 2 * (experts + 1):
            counters.write(index, 0)
            index = i32(index + SORT_THREADS)
        cuda.syncthreads()
        chosen, first = registers(_LOADS_IN_FLIGHT, i32), thread
        while first < rows:
            for i in unrolled(_LOADS_IN_FLIGHT):
                chosen[i] = reader.expert(choices, min(i32(first + i * SORT_THREADS), i32(rows - 1)), experts)
            for i in unrolled(_LOADS_IN_FLIGHT):
                pair = i32(first + i * SORT_THREADS)
                if pair < rows:
                    red_inc_shared(counters.address(chosen[i] if pair < begin else rest(chosen[i], experts)))
            first = i32(first + _LOADS_IN_FLIGHT * SORT_THREADS)
        cuda.syncthreads()

        # One warp scans the counts, so that each expert's first counter holds its next row
        if thread < LANES:
            scan(groups, offsets, block_m)

        # Place the slice, a chunk at a time: a pair comes after the equal ones that precede it in its chunk
        first, four = begin, registers(4, i32)
        while first < min(begin + rows_per_block, rows):
            pair = i32(first + thread)
            expert = reader.expert(choices, min(pair, i32(rows - 1)), experts)
            chunk.write(thread, expert)
            cuda.syncthreads()
            if pair < rows:
                row = counters.read(expert)
                for other in range(0, thread, 4):
                    chunk.load(four, other)
                    for i in unrolled(4):
                        row = i32(row + ((four[i] == expert) & (i32(other + i) < thread)))
                INDEX.write(positions + 4 * pair, row)
                INDEX.write(groups.pairs + 4 * row, pair)
            cuda.syncthreads()
            red_inc_shared(counters.address(expert))
            first = i32(first + SORT_THREADS)

    @device
    def rest(expert: int, experts: int) -> int:
        """The index of an expert's second counter."""
        return i32(experts + 1 + expert)

    @device
    def scan(groups: Groups, offsets: int, block_m: int) -> None:
        """The first block also writes the offsets and the table."""
        first, placed, listed, experts = i32(0), i32(0), i32(0), groups.experts
        while first <= experts:
            expert, before, count = i32(first + lane()), i32(0), i32(0)
            if expert <= experts:
                before = counters.read(expert)
                count = i32(before + counters.read(rest(expert, experts)))
            earlier, total = warp_scan(count)
            begin = i32(placed + earlier)
            if expert <= experts:
                counters.write(expert, begin + before)
            if cuda.blockIdx.x == 0:
                if expert <= experts:
                    INDEX.write(offsets + 4 * expert, begin)
                listed = append_tiles(groups, listed, expert, begin, i32(begin + count * (expert < experts)), block_m)
            first, placed = i32(first + LANES), i32(placed + total)
        if cuda.blockIdx.x == 0 and lane() == 0:
            INDEX.write(groups.table, listed)

    return moe_sort
