"""Onesweep (Adinets and Merrill): a least-significant-digit radix sort that moves each key once in each pass.

    rank = (keys in the row with a lower digit) + (keys with this digit in earlier tiles) + (those earlier in this tile)

`build_histogram` counts the first term for every pass in one read. In `build_pass`, a block ranks a tile, which gives
the third. Thread d finds the second for digit d by decoupled look-back. The tile leaves through shared memory in
sorted order, so that keys with one digit are stored side by side.

In the look-back, each tile has an int64 record for each digit: `count << 8 | epoch << 1 | inclusive`. It publishes its
own count there, adds up the records before it as far as one that is inclusive, and then publishes its inclusive count.
The epoch is the pass's number, so the records are cleared only once. Integers add exactly, so timing cannot change the
sum. Blocks start in the order of their indices, so what a block waits for is running or done.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.sort.keys import Keys, emit_index
from numbakern.arrays.sort.params import RADIX, RADIX_BITS, THREADS, Digits, Order, SortConfig, Sorted
from numbakern.arrays.sort.ranking import Ranking
from numbakern.base import dtypes
from numbakern.compiler.language import at, device, i32, i64, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Tensor1, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import red_add_wide, red_inc_shared
from numbakern.ptx.polling import load_relaxed, store_relaxed
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_COUNTER, _OFFSET = Elements(dtypes.INT32, 1, "shared"), Elements(dtypes.INT64, 1, "shared")
_INT64 = Elements(dtypes.INT64)
_WINDOW = 3
"""The records that the look-back loads at once. More would take registers from the keys."""


@device
def _publish(record: int, tile: int, epoch: int, count: int) -> None:
    """Publish the tile's own count. That of tile 0 is inclusive already."""
    store_relaxed(record, i64(count) << 8 | epoch << 1 | (tile == 0))


@device
def _look_back(record: int, tile: int, epoch: int, count: int) -> int:
    """The sum of the earlier tiles' counts, after `_publish`."""
    words = registers(_WINDOW, i64)
    prefix, seen, done = i64(0), i32(0), tile == 0
    while not done:
        for i in unrolled(_WINDOW):
            words[i] = load_relaxed(record - min(i32(seen + i + 1), tile) * (8 * RADIX))
        stop = False
        for i in unrolled(_WINDOW):
            if not stop and i32(words[i] & 0xFE) == epoch << 1:
                prefix, seen = prefix + (words[i] >> 8), i32(seen + 1)
                done = stop = words[i] & 1 != 0
            else:
                stop = True
    store_relaxed(record, prefix + count << 8 | epoch << 1 | 1)
    return prefix


def build_histogram(config: SortConfig) -> Any:
    keys, most_digits = Keys(config.dtype), config.dtype.itemsize
    items, tile_size, smem = config.items, config.tile, SharedMemory(config.histogram_layout)

    @cuda.jit(launch_bounds=THREADS)
    def digit_histogram(
        x: Address, histogram: Tensor2, order: Order, digits: Digits, width: I64, blocks_per_row: I32
    ) -> None:
        """`histogram` is (rows, passes, RADIX), and zero at first."""
        row, split = divide(cuda.blockIdx.x, blocks_per_row)
        for step in range(digits.passes):
            _COUNTER.write(smem.counters(step * RADIX + cuda.threadIdx.x), 0)
        cuda.syncthreads()

        raw, first = registers(items, keys.key), i64(split) * tile_size
        while first < width:
            tile, count = x + (row * width + first) * keys.raw.size, i32(min(width - first, tile_size))
            for i in unrolled(items):
                raw[i] = keys.raw.read(tile + min(i32(i * THREADS + cuda.threadIdx.x), i32(count - 1)) * keys.raw.size)
            for i in unrolled(items):
                key = keys.of(raw[i], order)
                for step in unrolled(most_digits):
                    if step < digits.passes and i32(i * THREADS + cuda.threadIdx.x) < count:
                        digit = keys.digit(key, digits.shift + step * RADIX_BITS)
                        red_inc_shared(smem.counters(step * RADIX + digit))
            first += blocks_per_row * tile_size
        cuda.syncthreads()

        for step in range(digits.passes):
            found = _COUNTER.read(smem.counters(step * RADIX + cuda.threadIdx.x))
            red_add_wide(at(histogram, row, step) + 8 * cuda.threadIdx.x, found)

    return digit_histogram


def build_pass(config: SortConfig) -> Any:
    keys, smem, items, tile_size = Keys(config.dtype), SharedMemory(config.layout), config.items, config.tile
    ranking, index, shared_index = (
        Ranking(smem, config.items),
        Elements(config.index),
        Elements(config.index, 1, "shared"),
    )

    @device
    def lower_digits(counts: int) -> int:
        """The keys in the row whose digit is below this thread's, by the whole block."""
        _OFFSET.write(smem.offsets() + 8 * cuda.threadIdx.x, _INT64.read(counts + 8 * cuda.threadIdx.x))
        cuda.syncthreads()
        total = i64(0)
        for digit in range(cuda.threadIdx.x):
            total += _OFFSET.read(smem.offsets() + 8 * digit)
        return total

    @cuda.jit(launch_bounds=(THREADS, config.blocks_per_sm))
    def onesweep_pass(
        x: Address,
        indices_in: Address,
        indices_out: Address,
        out: Sorted,
        histogram: Tensor1,
        records: Address,
        order: Order,
        shift: I32,
        epoch: I32,
        width: I64,
        tiles_per_row: I32,
    ) -> None:
        """Positions go from `indices_in`, which the first pass lacks, to `indices_out`, or in the last to `out`."""
        row, tile = divide(cuda.blockIdx.x, tiles_per_row)
        row_start, first = row * width, i64(tile) * tile_size
        count, indexed = i32(min(width - first, tile_size)), indices_out | out.indices != 0
        base = lower_digits(at(histogram, row)) if tile == 0 else i64(0)

        # Load and rank. Padding has the highest digit, and is in a tile whose counts nobody reads
        own, ranks = registers(items, keys.key), registers(items, i32)
        source = x + (row_start + first) * keys.raw.size
        for i in unrolled(items):
            own[i] = keys.raw.read(source + min(ranking.position(i), i32(count - 1)) * keys.raw.size)
        for i in unrolled(items):
            ranks[i] = keys.digit(keys.of(own[i], order), shift) if ranking.position(i) < count else i32(RADIX - 1)
        first_rank, found = ranking.rank(ranks)
        record = records + 8 * (cuda.blockIdx.x * RADIX + cuda.threadIdx.x)
        _publish(record, tile, epoch, base + found)

        # Sort the tile in shared memory
        for i in unrolled(items):
            keys.shared.write(smem.keys() + ranks[i] * keys.shared.size, own[i])
        if indexed:
            positions, source = registers(items, index.value), indices_in + (row_start + first) * index.size
            for i in unrolled(items):
                positions[i] = first + ranking.position(i)
                if indices_in:
                    positions[i] = index.read(source + min(ranking.position(i), i32(count - 1)) * index.size)
            for i in unrolled(items):
                shared_index.write(smem.indices() + ranks[i] * index.size, positions[i])

        # Look back, for where each digit's keys go
        base += _look_back(record, tile, epoch, base + found)
        _OFFSET.write(smem.offsets() + 8 * cuda.threadIdx.x, row_start + base - first_rank)
        cuda.syncthreads()

        # Scatter. A loop for each array keeps branches out of the loops
        for i in unrolled(items):
            own[i] = keys.shared.read(smem.keys() + (i * THREADS + cuda.threadIdx.x) * keys.shared.size)
            ranks[i] = smem.offsets() + 8 * keys.digit(keys.of(own[i], order), shift)
        if out.values:
            for i in unrolled(items):
                rank = i32(i * THREADS + cuda.threadIdx.x)
                target = out.values + (_OFFSET.read(ranks[i]) + rank) * keys.raw.size
                if rank < count:
                    keys.raw.write(target, own[i])
        if indices_out:
            for i in unrolled(items):
                rank = i32(i * THREADS + cuda.threadIdx.x)
                target = indices_out + (_OFFSET.read(ranks[i]) + rank) * index.size
                position = shared_index.read(smem.indices() + rank * index.size)
                if rank < count:
                    index.write(target, position)
        if out.indices:
            for i in unrolled(items):
                rank = i32(i * THREADS + cuda.threadIdx.x)
                slot, position = _OFFSET.read(ranks[i]) + rank, shared_index.read(smem.indices() + rank * index.size)
                if rank < count:
                    emit_index(out, slot, row_start, position)

    return onesweep_pass
