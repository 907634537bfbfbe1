"""An enumeration sort of tiny rows: an element's rank is the number of keys in its row that precede it.

A block takes as many whole rows as it has threads for, with one element to a thread.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.sort.keys import Keys
from numbakern.arrays.sort.params import THREADS, Order, SortConfig, Sorted
from numbakern.compiler.language import i32
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.shared import SharedMemory


def build(config: SortConfig) -> Any:
    keys, smem = Keys(config.dtype), SharedMemory(config.enumeration_layout)

    @cuda.jit(launch_bounds=THREADS)
    def enumeration_sort(x: Address, out: Sorted, order: Order, size: I64, width: I32, rows_per_block: I32) -> None:
        row, column = divide(cuda.threadIdx.x, width)
        row_start = (cuda.blockIdx.x * rows_per_block + row) * width
        raw = keys.raw.read(x + min(row_start + column, size - 1) * keys.raw.size)
        key, row_keys = keys.of(raw, order), smem.keys(row * width)
        keys.shared.write(row_keys + column * keys.shared.size, key)
        cuda.syncthreads()

        if row < rows_per_block and row_start < size:
            rank, other = i32(0), i32(0)
            while other < width:
                rival = keys.shared.read(row_keys + other * keys.shared.size)
                rank, other = i32(rank + ((rival < key) | ((rival == key) & (other < column)))), i32(other + 1)
            keys.emit(out, row_start + rank, raw, row_start, column)

    return enumeration_sort
