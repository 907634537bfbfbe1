"""The second step of a compaction. For each element i that the mask selects, with r selected before it:

    compress: compact[r] = x[i]        expand: x[i] = compact[r]        positions: compact[r] = i // inner % extent

A block takes a tile, and scans the counts of its words for their ranks. A warp then goes through its own 32 words, with
a lane for each bit. So its accesses are coalesced on both sides.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.compaction.params import THREADS, TILE, Expected, PackedMask, SelectConfig
from numbakern.base import dtypes
from numbakern.compiler.language import i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide_wide, opaque
from numbakern.ptx.warp import LANES, lane, lanemask_lt, shfl
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.status import report
from numbakern.tiles.thread_groups import block_group, exclusive_sum

_WORD, _RANK = Elements(dtypes.UINT32), Elements(dtypes.INT64)
_shfl_pair = shfl("idx", 2)


def build(config: SelectConfig) -> Any:
    unit = Elements(config.unit)
    compresses, expands, in_flight = config.mode == "compress", config.mode == "expand", config.in_flight

    @cuda.jit(launch_bounds=THREADS)
    def select_masked(
        packed: PackedMask, x: Address, compact: Address, expected: Expected, inner: I64, extent: I64
    ) -> None:
        """A fault's message counts the elements in groups of `inner`."""
        # Each thread holds a word of the mask, and the rank in the tile at which it starts
        tile, own, sent = cuda.blockIdx.x, registers(2, u32), registers(2, u32)
        own[0] = _WORD.read(packed.words + (tile * THREADS + cuda.threadIdx.x) * _WORD.size)
        selected = _RANK.read(packed.ranks + (cuda.gridDim.x - 1) * _RANK.size)
        start = compact + (_RANK.read(packed.ranks + (tile - 1) * _RANK.size) if tile else i64(0)) * unit.size
        own[1], total = exclusive_sum(block_group(THREADS), i32(cuda.popc(own[0])), 0)
        if not expected.least <= selected <= expected.most:
            if expands and tile == 0:
                report(expected.fault, divide_wide(expected.most, inner)[0], divide_wide(selected, inner)[0])
            return

        # Move, with several loads in flight
        values, ranks, word = registers(in_flight * unit.words, u32), registers(in_flight, i32), i32(0)
        while word < LANES and total:
            position = tile * TILE + (warp_index() * LANES + word) * 32 + lane()
            dense = opaque(x + position * unit.size)
            for i in unrolled(in_flight):
                _shfl_pair(sent, own, word + i)
                rank = i32(sent[1] + cuda.popc(u32(sent[0] & lanemask_lt())))
                ranks[i] = rank if sent[0] & u32(lanemask_lt() + 1) else -1
                if ranks[i] >= 0 and (compresses or expands):
                    source = dense + i * 32 * unit.size if compresses else start + rank * unit.size
                    unit.fetch(part(values, i * unit.words), source)
            for i in unrolled(in_flight):
                if ranks[i] >= 0:
                    target = dense + i * 32 * unit.size if expands else start + ranks[i] * unit.size
                    if compresses or expands:
                        unit.put(target, part(values, i * unit.words))
                    else:
                        _RANK.write(
                            target, divide_wide(divide_wide(position, inner)[0], extent)[1] if extent else position
                        )
            word = i32(word + in_flight)

    return select_masked
