"""Radix select: the k largest keys of each split of a row, with their indices, in their original order.

A group of up to 512 threads holds the split in registers, 32 keys to a thread in a blocked arrangement. It finds the
k-th largest key one bit at a time, from the top, by counting. An exclusive scan then compacts the winners.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numbakern.arrays.topk.plans import (
    ITEMS_PER_THREAD,
    MAX_THREADS,
    Candidates,
    SelectConfig,
    SelectProblem,
    key_dtype,
)
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, at, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.reductions import add
from numbakern.tiles.thread_groups import LANE_BITS, GroupReduce, exclusive_sum, group_and_rank

_INDICES = Elements(dtypes.INT64)
_COUNT_BITS = 16
"""Two counts of a split's keys share an int32."""
_reduce_sum = GroupReduce(add, dtypes.INT32)


@dataclass(frozen=True)
class Keys(Static):
    """Radix keys: signed integers that order as the values of `dtype` do, with the significant bits at the top."""

    dtype: DType

    @property
    def key(self) -> Any:
        return key_dtype(self.dtype).type

    @property
    def raw(self) -> DType:
        return np.dtype(f"i{self.dtype.itemsize}")

    @property
    def width(self) -> int:
        return 8 * key_dtype(self.dtype).itemsize

    @property
    def lowest(self) -> Any:
        return self.key(np.iinfo(self.key).min)

    @device
    def of(self, raw: int, flip: int) -> int:
        """Both zeros have one key, and so have all NaN. `flip` is all ones to reverse the order."""
        key = self.key(raw << self._shift)
        if self._floating:
            magnitude = self.key(key & self._highest)
            key = self._highest if magnitude > self._infinity else self.key(-magnitude) if key < 0 else magnitude
        elif self._unsigned:
            key = self.key(key ^ self.lowest)
        return self.key(key ^ flip & self._significant)

    @property
    def _shift(self) -> int:
        return self.width - 8 * self.dtype.itemsize

    @property
    def _significant(self) -> Any:
        return self.key(-1 << self._shift)

    @property
    def _highest(self) -> Any:
        return ~self.lowest & self._significant

    @property
    def _infinity(self) -> Any:
        return self.key(int(np.array(np.inf, self.dtype).view(self.raw)) << self._shift)

    @property
    def _floating(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def _unsigned(self) -> bool:
        return self.dtype.kind in "bu"


def build(config: SelectConfig) -> Any:
    vec_size, ordering = config.vec_size, Keys(config.dtype)
    x_vec, key_io, key = Elements(ordering.raw, vec_size), Elements(key_dtype(config.dtype)), ordering.key

    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def radix_select(
        x: Tensor2,
        source_indices: Address,
        out: Candidates,
        problem: SelectProblem,
        groups: ThreadGroups,
        bits: I32,
        reverse: I32,
    ) -> None:
        # Find this thread's row and split
        group, rank = group_and_rank(groups)
        row_block, split = divide(cuda.blockIdx.x, problem.splits)
        row = row_block * groups.per_block + group
        first, flip = split * groups.size * ITEMS_PER_THREAD, key(-reverse)
        start = at(x, min(row, problem.rows - 1), first)
        length = i32(min(problem.width - first, groups.size * ITEMS_PER_THREAD))
        k, thread_first = min(problem.k, length), i32(rank * ITEMS_PER_THREAD)

        # Load. Padding has the lowest key, and comes last, so it loses every tie
        raw, keys = registers(ITEMS_PER_THREAD, x_vec.value), registers(ITEMS_PER_THREAD, key)
        for i in unrolled(ITEMS_PER_THREAD // vec_size):
            column = min(i32(thread_first + i * vec_size), i32(length - vec_size))
            x_vec.load(part(raw, i * vec_size), start + column * x.strides[1])
        for i in unrolled(ITEMS_PER_THREAD):
            valid = i32(thread_first + i // vec_size * vec_size) < length
            keys[i] = ordering.of(raw[i], flip) if valid else ordering.lowest

        # Select: raise the threshold by each bit that still leaves k keys at or above it
        threshold, iteration = ordering.lowest, i32(0)
        while iteration < bits:
            trial, count = key(threshold ^ 1 << ordering.width - 1 - iteration), i32(0)
            for i in unrolled(ITEMS_PER_THREAD):
                count = i32(count + (keys[i] >= trial))
            count = _reduce_sum.all_reduce(groups, count, 0, iteration)
            threshold, iteration = trial if count >= k else threshold, i32(iteration + 1)
            if count == k and groups.log2_tile > LANE_BITS:  # groups that share a warp must stay converged
                break

        # Compact: every key above the threshold wins, and the earliest ties fill the slots that remain
        above, tied = u32(0), u32(0)
        for i in unrolled(ITEMS_PER_THREAD):
            above = u32(above | (1 << i if keys[i] > threshold else 0))
            tied = u32(tied | (1 << i if keys[i] == threshold else 0))
        counts = i32(cuda.popc(above)) << _COUNT_BITS | i32(cuda.popc(tied))
        prefix, aggregate = exclusive_sum(groups, counts, iteration)
        tie_slots, ties_before = k - (aggregate >> _COUNT_BITS), prefix & (1 << _COUNT_BITS) - 1
        slot = row * problem.out_width + split * problem.k + (prefix >> _COUNT_BITS) + min(ties_before, tie_slots)
        winners = u32(above | tied if ties_before < tie_slots else above) if row < problem.rows else u32(0)
        while winners:
            bit = i32(cuda.ffs(winners)) - 1
            winners = u32(winners ^ 1 << bit)
            if tied >> bit & 1:
                ties_before += 1
                if ties_before > tie_slots:
                    continue
            index = first + thread_first + bit
            if source_indices:
                index = _INDICES.read(source_indices + (row * problem.width + index) * _INDICES.size)
            winner = ordering.of(x_vec.read(start + (thread_first + bit) * x.strides[1]), flip)
            key_io.write(out.keys + slot * key_io.size, winner)
            _INDICES.write(out.indices + slot * _INDICES.size, index)
            slot += 1

    return radix_select
