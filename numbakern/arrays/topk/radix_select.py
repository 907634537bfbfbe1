"""Radix select: the k values of each split of a row that have the largest keys, in their original order.

A group of up to 512 threads holds the split in registers, 32 keys to a thread in a blocked arrangement. It finds the
k-th largest key one bit at a time, from the top, by counting. An exclusive scan then compacts the winners.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.sort.keys import Keys
from numbakern.arrays.sort.params import Order
from numbakern.arrays.topk.plans import ITEMS_PER_THREAD, MAX_THREADS, Candidates, SelectConfig, SelectProblem
from numbakern.base import dtypes
from numbakern.compiler.language import at, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.reductions import add
from numbakern.tiles.thread_groups import LANE_BITS, GroupReduce, exclusive_sum, group_and_rank

_INDICES = Elements(dtypes.INT64)
_COUNT_BITS = 16
"""Two counts of a split's keys share an int32."""
_reduce_sum = GroupReduce(add, dtypes.INT32)


def build(config: SelectConfig) -> Any:
    vec_size, ordering = config.vec_size, Keys(config.dtype)
    x_vec, key, bits = Elements(ordering.raw.dtype, vec_size), ordering.key, 8 * config.dtype.itemsize

    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def radix_select(
        x: Tensor2,
        source_indices: Address,
        out: Candidates,
        problem: SelectProblem,
        groups: ThreadGroups,
        order: Order,
    ) -> None:
        # Find this thread's row and split
        group, rank = group_and_rank(groups)
        row_block, split = divide(cuda.blockIdx.x, problem.splits)
        row = row_block * groups.per_block + group
        first = split * groups.size * ITEMS_PER_THREAD
        start = at(x, min(row, problem.rows - 1), first)
        length = i32(min(problem.width - first, groups.size * ITEMS_PER_THREAD))
        k, thread_first = min(problem.k, length), i32(rank * ITEMS_PER_THREAD)

        # Load. Padding has the lowest key, and comes last, so it loses every tie
        raw, keys = registers(ITEMS_PER_THREAD, x_vec.value), registers(ITEMS_PER_THREAD, key)
        for i in unrolled(ITEMS_PER_THREAD // vec_size):
            column = min(i32(thread_first + i * vec_size), i32(length - vec_size))
            x_vec.load(part(raw, i * vec_size), start + column * x.strides[1])
        for i in unrolled(ITEMS_PER_THREAD):
            keys[i] = ordering.of(raw[i], order)
        if i32(thread_first + ITEMS_PER_THREAD) > length:  # apart, or else each key is made in a branch of its own
            for i in unrolled(ITEMS_PER_THREAD):
                keys[i] = keys[i] if i32(thread_first + i // vec_size * vec_size) < length else ordering.lowest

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
            x_vec.write(out.values + slot * x_vec.size, x_vec.read(start + (thread_first + bit) * x.strides[1]))
            _INDICES.write(out.indices + slot * _INDICES.size, index)
            slot += 1

    return radix_select
