"""One round of a stable multiway merge sort, which merges `fan_in` sorted runs of candidates by ranking.

Each thread takes one candidate. Its rank is its index in its run, plus the keys that precede it in each other run,
which a binary search counts. Only the first k of a run are kept.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.topk.plans import MERGE_THREADS, Candidates, MergeConfig, key_dtype
from numbakern.base import dtypes
from numbakern.compiler.language import at, device
from numbakern.compiler.parameters import I64, Tensor2
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements

_INDICES = Elements(dtypes.INT64)


def build(config: MergeConfig) -> Any:
    keys, values = Elements(key_dtype(config.bits)), Elements(config.bits)

    @device
    def precedes(address: int, key: int, earlier: bool) -> bool:
        other = keys.read(address)
        return (other > key) | ((other == key) & earlier)

    @device
    def count_preceding(address: int, length: int, key: int, earlier: bool) -> int:
        low, high = 0, length
        while low < high:
            middle = (low + high) >> 1
            if precedes(address + middle * keys.size, key, earlier):
                low = middle + 1
            else:
                high = middle
        return low

    @cuda.jit(launch_bounds=MERGE_THREADS)
    def merge_runs(
        source: Candidates, target: Candidates, x: Tensor2, rows: I64, count: I64, run_length: I64, fan_in: I64, k: I64
    ) -> None:
        """Only the last round is given `x`, and it writes the values of `x` in place of keys."""
        index = cuda.blockIdx.x * MERGE_THREADS + cuda.threadIdx.x
        row, column = divide_wide(index, count)
        rank = divide_wide(column, run_length)[1]
        if row >= rows or rank >= k:
            return

        # Rank the key among the runs that merge with its own
        key, start = keys.read(source.keys + index * keys.size), source.keys + row * count * keys.size
        first, run_start = column - divide_wide(column, run_length * fan_in)[1], column - rank
        end = min(first + run_length * fan_in, count)
        if run_length == 1:
            for other in range(first, end):
                rank += precedes(start + other * keys.size, key, other < column)
        else:
            other = first
            while other < end and rank < k:
                if other != run_start:
                    length = min(run_length, end - other, k)
                    rank += count_preceding(start + other * keys.size, length, key, other < column)
                other += run_length

        # Scatter
        if rank < k:
            source_index = _INDICES.read(source.indices + index * _INDICES.size)
            slot = row * k + rank if x.address else row * count + first + rank
            _INDICES.write(target.indices + slot * _INDICES.size, source_index)
            if x.address:
                values.write(target.keys + slot * values.size, values.read(at(x, row, source_index)))
            else:
                keys.write(target.keys + slot * keys.size, key)

    return merge_runs
