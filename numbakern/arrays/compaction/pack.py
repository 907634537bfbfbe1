"""The first step of a compaction, which packs a mask into bits and counts them. Later steps read only the bits.

    ranks[t] = count_nonzero(mask[: (t + 1) * TILE])

In `build_pack` a block packs and counts a tile. In `build_scan` one block adds up the counts, of which there are few.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.arrays.compaction.params import PACK_LAYOUT, PACK_THREADS, SCAN_THREADS, TILE, PackedMask
from numbakern.base import dtypes
from numbakern.compiler.language import i32, i64, registers, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.tiles.elements import Elements
from numbakern.tiles.nonzero import NonzeroBits
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.thread_groups import block_group, exclusive_sum

_BITS, _RANK = Elements(np.dtype(np.uint16)), Elements(dtypes.INT64)
_COUNTS_PER_THREAD = 8
MASK, smem = NonzeroBits(PACK_THREADS, TILE), SharedMemory(PACK_LAYOUT)
_sum = Reduction(add, dtypes.INT32, PACK_THREADS)


def build_pack(config: None) -> Any:
    @cuda.jit(launch_bounds=PACK_THREADS)
    def pack_mask(mask: Address, packed: PackedMask, size: I64) -> None:
        bits, first, count = registers(MASK.vectors, u32), cuda.blockIdx.x * TILE, i32(0)
        MASK.load(bits, mask + first, i32(min(size - first, TILE)))
        for i in unrolled(MASK.vectors):
            _BITS.write(packed.words + (first >> 3) + MASK.offset(i), bits[i])
            count = i32(count + cuda.popc(bits[i]))
        count = _sum.in_block(count, smem.partials())
        if cuda.threadIdx.x == 0:
            _RANK.write(packed.ranks + cuda.blockIdx.x * _RANK.size, count)

    return pack_mask


def build_scan(config: None) -> Any:
    @cuda.jit(launch_bounds=SCAN_THREADS)
    def scan_counts(ranks: Address, tiles: I64, notice: Address) -> None:
        """`notice`, unless it is null, is host memory that gets the whole count."""
        counts, carry, first = registers(_COUNTS_PER_THREAD, i32), i64(0), i64(cuda.threadIdx.x)
        while first - cuda.threadIdx.x < tiles:
            for i in unrolled(_COUNTS_PER_THREAD):
                tile = first + i * SCAN_THREADS
                counts[i] = _RANK.read(ranks + tile * _RANK.size) if tile < tiles else 0
            for i in unrolled(_COUNTS_PER_THREAD):
                tile = first + i * SCAN_THREADS
                if tile - cuda.threadIdx.x < tiles:
                    before, total = exclusive_sum(block_group(SCAN_THREADS), counts[i], i)
                    if tile < tiles:
                        _RANK.write(ranks + tile * _RANK.size, carry + before + counts[i])
                    carry += total
            first += _COUNTS_PER_THREAD * SCAN_THREADS
        if notice and cuda.threadIdx.x == 0:
            _RANK.write(notice, carry)

    return scan_counts
