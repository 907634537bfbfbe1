"""The first step of a compaction, which packs a mask into bits and counts them in one pass.

    ranks[s] = count_nonzero(mask[: s * SPAN])

A warp takes 8 spans in a row. The counts are scanned over the block, and across blocks by decoupled look-back.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.compaction.params import SPAN, SPANS_PER_WARP, THREADS, PackedMask
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.warp import lane
from numbakern.tiles.chained_scan import look_back, publish
from numbakern.tiles.elements import Elements
from numbakern.tiles.group_shape import GroupShape
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.thread_groups import block_group, exclusive_sum

_BYTES, _WORD, _RANK = Elements(dtypes.UINT8, 32), Elements(dtypes.UINT32), Elements(dtypes.INT64)
_PREFIX, _PREFIX_OFFSET = Elements(dtypes.INT64, 1, "shared"), GroupShape(THREADS).shared_bytes
_sum = Reduction(add, dtypes.INT32)


@device
def _bits(flags: Registers) -> int:
    """A bit for each of 32 bytes that is not zero. The product gathers the top bits of a word's four bytes."""
    word = u32(0)
    for i in unrolled(_BYTES.words):
        tops = u32((u32(flags[i] & 0x7F7F7F7F) + 0x7F7F7F7F | flags[i]) & 0x80808080)
        word = u32(word | u32(tops * 0x00204081) >> 28 << 4 * i)
    return word


def build(config: None) -> Any:
    @cuda.jit(launch_bounds=THREADS)
    def pack_mask(mask: Address, packed: PackedMask, records: Address, size: I64) -> None:
        first_span = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x >> 5) * SPANS_PER_WARP
        first = first_span * SPAN + lane() * 32

        # Load and pack
        words, flags = registers(SPANS_PER_WARP, u32), registers(SPANS_PER_WARP * _BYTES.words, u32)
        for i in unrolled(SPANS_PER_WARP):
            if first + i * SPAN + 32 <= size:
                _BYTES.fetch(part(flags, i * _BYTES.words), mask + first + i * SPAN)
        for i in unrolled(SPANS_PER_WARP):
            start = first + i * SPAN
            words[i] = _bits(part(flags, i * _BYTES.words)) if start + 32 <= size else u32(0)
            if start < size < start + 32:
                for bit in range(size - start):
                    words[i] |= u32(_BYTES.read(mask + start + bit) != 0) << bit
            if (first_span + i) * SPAN < size:
                _WORD.write(packed.words + (start >> 3), words[i])

        # Count. Lane i keeps the count of the warp's span i
        own = i32(0)
        for i in unrolled(SPANS_PER_WARP):
            count = _sum.in_warp(i32(cuda.popc(words[i])))
            own = count if lane() == i else own
        before, total = exclusive_sum(block_group(THREADS), own, 0)
        if cuda.threadIdx.x == 0:
            record = records + 8 * cuda.blockIdx.x
            publish(record, cuda.blockIdx.x, 1, total)
            _PREFIX.write(shared_memory() + _PREFIX_OFFSET, look_back(record, 8, cuda.blockIdx.x, 1, total))
        cuda.syncthreads()
        span = first_span + lane()
        if lane() < SPANS_PER_WARP and span * SPAN < size:
            rank = _PREFIX.read(shared_memory() + _PREFIX_OFFSET) + before
            _RANK.write(packed.ranks + span * _RANK.size, rank)
            if (span + 1) * SPAN >= size:
                _RANK.write(packed.ranks + (span + 1) * _RANK.size, rank + own)

    return pack_mask
