"""Onesweep (Adinets and Merrill): a least-significant-digit radix sort that moves each key once in each pass.

    rank = (keys in the row with a lower digit) + (keys with this digit in earlier tiles) + (those earlier in this tile)

`build_histogram` counts the first term for every pass in one read. In `build_pass`, a block ranks a tile, which gives
the third. Thread d finds the second for digit d by decoupled look-back. The tile leaves through shared memory in
sorted order, so that keys with one digit are stored side by side.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.sort.keys import Keys
from numbakern.arrays.sort.params import RADIX, RADIX_BITS, THREADS, Digits, Order, SortConfig, Sorted
from numbakern.arrays.sort.ranking import Ranking
from numbakern.base import dtypes
from numbakern.compiler.language import at, device, i32, i64, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Tensor1, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import red_add_wide, red_inc_shared
from numbakern.tiles.chained_scan import look_back, publish
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_COUNTER, _OFFSET = Elements(dtypes.INT32, 1, "shared"), Elements(dtypes.INT64, 1, "shared")
_INT64 = Elements(dtypes.INT64)


def build_histogram(config: SortConfig) -> Any:
    keys, most_digits = Keys(config.dtype), config.dtype.itemsize
    items, tile_size = config.items, config.tile

    @cuda.jit(launch_bounds=THREADS)
    def digit_histogram(
        x: Address, histogram: Tensor2, order: Order, digits: Digits, width: I64, blocks_per_row: I32
    ) -> None:
        """`histogram` is (rows, passes, RADIX), and zero at first."""
        row, split = divide(cuda.blockIdx.x, blocks_per_row)
        for step in range(digits.count):
            _COUNTER.write(shared_memory() + 4 * (step * RADIX + cuda.threadIdx.x), 0)
        cuda.syncthreads()

        raw, first = registers(items, keys.key), i64(split) * tile_size
        while first < width:
            tile, count = x + (row * width + first) * keys.raw.size, i32(min(width - first, tile_size))
            for i in unrolled(items):
                raw[i] = keys.raw.read(tile + min(i32(i * THREADS + cuda.threadIdx.x), i32(count - 1)) * keys.raw.size)
            for i in unrolled(items):
                key = keys.of(raw[i], order)
                for step in unrolled(most_digits):
                    if step < digits.count and i32(i * THREADS + cuda.threadIdx.x) < count:
                        digit = keys.digit(key, digits.shift + step * RADIX_BITS)
                        red_inc_shared(shared_memory() + 4 * (step * RADIX + digit))
            first += blocks_per_row * tile_size
        cuda.syncthreads()

        for step in range(digits.count):
            found = _COUNTER.read(shared_memory() + 4 * (step * RADIX + cuda.threadIdx.x))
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

    @cuda.jit(launch_bounds=(THREADS, config.blocks))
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
        publish(record, tile, epoch, base + found)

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
        base += look_back(record, 8 * RADIX, tile, epoch, base + found)
        _OFFSET.write(smem.offsets() + 8 * cuda.threadIdx.x, row_start + base - first_rank)
        cuda.syncthreads()

        # Scatter
        for i in unrolled(items):
            rank = i32(i * THREADS + cuda.threadIdx.x)
            if rank < count:
                raw = keys.shared.read(smem.keys() + rank * keys.shared.size)
                slot = _OFFSET.read(smem.offsets() + 8 * keys.digit(keys.of(raw, order), shift)) + rank
                position = shared_index.read(smem.indices() + rank * index.size) if indexed else index.value(0)
                keys.emit(out, slot, raw, row_start, position)
                if indices_out:
                    index.write(indices_out + slot * index.size, position)

    return onesweep_pass
