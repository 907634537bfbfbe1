"""A least-significant-digit radix sort of rows that fit in a tile, which stays in a block's registers throughout.

Each pass ranks the keys by one digit, and exchanges them and their positions through shared memory. Where a tile holds
several rows they are sorted together, and one more pass parts them again, with the row's number for its digit.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.sort.keys import Keys
from numbakern.arrays.sort.params import RADIX_BITS, THREADS, Digits, Order, SortConfig, Sorted
from numbakern.arrays.sort.ranking import Ranking
from numbakern.base import dtypes
from numbakern.compiler.language import i32, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import mul_hi
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_POSITION = Elements(dtypes.INT32, 1, "shared")


def build(config: SortConfig) -> Any:
    keys, smem, items = Keys(config.dtype), SharedMemory(config.layout), config.items
    ranking = Ranking(smem, config.items)

    @cuda.jit(launch_bounds=(THREADS, config.blocks_per_sm))
    def block_sort(
        x: Address, out: Sorted, order: Order, digits: Digits, size: I64, width: I32, rows_per_block: I32, inverse: I32
    ) -> None:
        """`inverse` is 2³² / `width`, rounded up."""
        start = cuda.blockIdx.x * rows_per_block * width
        count, tile = i32(min(size - start, rows_per_block * width)), x + start * keys.raw.size

        # Load. Padding has the highest key, and comes last, so it stays there
        own, positions, ranks = registers(items, keys.key), registers(items, i32), registers(items, i32)
        for i in unrolled(items):
            own[i] = keys.raw.read(tile + min(ranking.position(i), i32(count - 1)) * keys.raw.size)
        for i in unrolled(items):
            own[i], positions[i] = (
                keys.of(own[i], order) if ranking.position(i) < count else keys.highest,
                ranking.position(i),
            )

        # Sort
        for step in range(digits.passes + (count > width)):
            for i in unrolled(items):
                digit = keys.digit(own[i], digits.shift + step * RADIX_BITS)
                ranks[i] = digit if step < digits.passes else i32(mul_hi(positions[i], inverse))
            ranking.rank(ranks)
            for i in unrolled(items):
                keys.shared.write(smem.keys() + ranks[i] * keys.shared.size, own[i])
                _POSITION.write(smem.indices() + ranks[i] * _POSITION.size, positions[i])
            cuda.syncthreads()
            for i in unrolled(items):
                own[i] = keys.shared.read(smem.keys() + ranking.position(i) * keys.shared.size)
                positions[i] = _POSITION.read(smem.indices() + ranking.position(i) * _POSITION.size)

        # Store. A key does not tell its value's bits, so those are gathered from the cache
        if out.values:
            for i in unrolled(items):
                own[i] = keys.raw.read(tile + min(positions[i], i32(count - 1)) * keys.raw.size)
        for i in unrolled(items):
            if ranking.position(i) < count:
                row_start = i32(i32(mul_hi(ranking.position(i), inverse)) * width)
                keys.emit(out, start + ranking.position(i), own[i], start + row_start, i32(positions[i] - row_start))

    return block_sort
