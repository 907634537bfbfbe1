"""One round of a stable merge sort. Each thread finds where its candidate stands among a few sorted runs."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.arrays.topk.plans import MERGE_THREADS, MergeConfig, key_dtype
from numbakern.base import dtypes
from numbakern.compiler.language import device
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements

_POSITIONS = Elements(dtypes.INT64)


class Candidates(NamedTuple):
    keys: Address
    positions: Address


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
        source: Candidates,
        target: Candidates,
        x: Address,
        row_stride: I64,
        step: I64,
        rows: I64,
        count: I64,
        run: I64,
        fan: I64,
        k: I64,
    ) -> None:
        """Only the first `k` of a run are kept. The last round is given `x`, and writes its values for keys."""
        index = cuda.blockIdx.x * MERGE_THREADS + cuda.threadIdx.x
        row, own = divide_wide(index, count)
        rank = divide_wide(own, run)[1]
        if row >= rows or rank >= k:
            return
        key, start = keys.read(source.keys + index * keys.size), source.keys + row * count * keys.size
        first, own_run = own - divide_wide(own, run * fan)[1], own - rank
        end = min(first + run * fan, count)
        if run == 1:
            for other in range(first, end):
                rank += precedes(start + other * keys.size, key, other < own)
        else:
            other = first
            while other < end and rank < k:
                if other != own_run:
                    rank += count_preceding(start + other * keys.size, min(run, end - other, k), key, other < own)
                other += run
        if rank < k:
            position = _POSITIONS.read(source.positions + index * _POSITIONS.size)
            slot = row * k + rank if x else row * count + first + rank
            _POSITIONS.write(target.positions + slot * _POSITIONS.size, position)
            if x:
                values.write(target.keys + slot * values.size, values.read(x + row * row_stride + position * step))
            else:
                keys.write(target.keys + slot * keys.size, key)

    return merge_runs
