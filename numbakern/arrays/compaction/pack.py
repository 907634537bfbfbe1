"""The first step of a compaction, which packs a mask into bits and counts them. Later steps read only the bits.

    ranks[t] = count_nonzero(mask[: (t + 1) * TILE])

In `build_pack` a block packs and counts a tile. In `build_scan` one block adds up the counts, of which there are few.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.arrays.compaction.params import PACK_THREADS, SCAN_THREADS, TILE, PackedMask
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.thread_groups import block_group, exclusive_sum

_BYTES, _BITS, _RANK = Elements(dtypes.UINT8, 16), Elements(np.dtype(np.uint16)), Elements(dtypes.INT64)
_STEP = PACK_THREADS * _BYTES.count
_VECTORS, _COUNTS_PER_THREAD = TILE // _STEP, 8
_sum = Reduction(add, dtypes.INT32, PACK_THREADS)


@device
def _bits(flags: Registers) -> int:
    """A bit for each of 16 bytes that is not zero. The product gathers the top bits of a word's four bytes."""
    word = u32(0)
    for i in unrolled(_BYTES.words):
        tops = u32((u32(flags[i] & 0x7F7F7F7F) + 0x7F7F7F7F | flags[i]) & 0x80808080)
        word = u32(word | u32(tops * 0x00204081) >> 28 << 4 * i)
    return word


def build_pack(config: None) -> Any:
    @cuda.jit(launch_bounds=PACK_THREADS)
    def pack_mask(mask: Address, packed: PackedMask, size: I64) -> None:
        flags, first = registers(_VECTORS * _BYTES.words, u32), cuda.blockIdx.x * TILE + cuda.threadIdx.x * _BYTES.count
        for i in unrolled(_VECTORS):
            if first + i * _STEP + _BYTES.count <= size:
                _BYTES.fetch(part(flags, i * _BYTES.words), mask + first + i * _STEP)
        count = i32(0)
        for i in unrolled(_VECTORS):
            start = first + i * _STEP
            bits = _bits(part(flags, i * _BYTES.words)) if start + _BYTES.count <= size else u32(0)
            byte = start
            while byte < size < start + _BYTES.count:  # the vector in which the mask ends
                bits, byte = u32(bits | u32(_BYTES.read(mask + byte) != 0) << byte - start), byte + 1
            _BITS.write(packed.words + (start >> 3), bits)
            count = i32(count + cuda.popc(bits))
        count = _sum.in_block(count, shared_memory())
        if cuda.threadIdx.x == 0:
            _RANK.write(packed.ranks + cuda.blockIdx.x * _RANK.size, count)

    return pack_mask


def build_scan(config: None) -> Any:
    @cuda.jit(launch_bounds=SCAN_THREADS)
    def scan_counts(ranks: Address, tiles: I64) -> None:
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

    return scan_counts
