"""Reductions and scans within groups of threads: cooperative groups' tiled partitions, with a run-time size.

A group works on one row of an array, and `group_shape.py` plans it. It is part of a warp, or spans the whole block.
Up to 32 groups may be interleaved: consecutive lanes then belong to consecutive groups, so that loads are coalesced
where the rows are really neighbouring columns.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Registers, device, i32, registers, shared_memory, unrolled
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.tiles.elements import Elements, assign
from numbakern.tiles.group_shape import PARTIAL_BYTES, ThreadGroups
from numbakern.tiles.reductions import Butterfly

LANE_BITS = 5


@device
def group_and_rank(groups: ThreadGroups) -> tuple[int, int]:
    """The index of this thread's group in the block, and the thread's rank in that group."""
    tid = i32(cuda.threadIdx.x)
    group = i32(tid >> groups.log2_tile << groups.log2_interleave) + _low_bits(tid, groups.log2_interleave)
    return i32(group), i32(_low_bits(tid, groups.log2_tile) >> groups.log2_interleave)


@device
def block_group(threads: int) -> ThreadGroups:
    """The whole block as one group."""
    return ThreadGroups(i32(threads), i32(1), i32(0), i32(2 * LANE_BITS))


@device
def warp_partition(groups: ThreadGroups) -> ThreadGroups:
    """The part of each block-wide group that is in this warp, as a group of its own."""
    return ThreadGroups(i32(LANES >> groups.log2_interleave), groups.per_block, groups.log2_interleave, i32(LANE_BITS))


@device
def _low_bits(value: int, bits: int) -> int:
    return i32(value & (1 << bits) - 1)


@dataclass(frozen=True)
class GroupReduce(Butterfly):
    """A deterministic all-reduce: a butterfly of shuffles in each warp, and another over the warps' partial results.

    The whole block must take part. The partial results lie at the start of shared memory.
    """

    @device
    def all_reduce(self, groups: ThreadGroups, value: Any, identity: Any, phase: int) -> Any:
        """The parity of `phase` picks one of two buffers, so it must differ between two calls in a row."""
        acc = registers(1, self._shared.value)
        acc[0] = value
        self.reduce_in_place(groups, acc, (identity,), phase)
        return acc[0]

    @device
    def reduce_in_place(self, groups: ThreadGroups, acc: Registers, identity: tuple[Any, ...], phase: int) -> None:
        lane_masks = i32(_low_bits(LANES - 1, groups.log2_tile) >> groups.log2_interleave << groups.log2_interleave)
        self._butterfly(acc, lane_masks)
        if groups.log2_tile > LANE_BITS:
            slots = i32(cuda.blockDim.x >> LANE_BITS << groups.log2_interleave)
            partials = i32(shared_memory() + (phase & 1) * slots * self._slot_bytes)
            if lane() >> groups.log2_interleave == 0:
                warp_slot = (cuda.threadIdx.x >> LANE_BITS << groups.log2_interleave) + lane()
                self._shared.store(partials + warp_slot * self._shared.nbytes, acc)
            cuda.syncthreads()
            assign(acc, identity)
            if lane() < slots:
                self._shared.load(acc, partials + lane() * self._shared.nbytes)
            if groups.log2_interleave > 0 and slots > LANES:
                slot, partial = i32(lane() + LANES), registers(self._shared.count, self._shared.value)
                while slot < slots:
                    self._shared.load(partial, partials + slot * self._shared.nbytes)
                    self._combine_into(acc, partial)
                    slot = i32(slot + LANES)
            self._butterfly(acc, lane_masks)

    @device
    def _butterfly(self, acc: Registers, lane_masks: int) -> None:
        """Each set bit of `lane_masks` is the mask of one `shfl.bfly`."""
        if self._shared.count == 1 and lane_masks == LANES - 1:
            for i in unrolled(LANE_BITS):
                self._exchange(acc, 1 << i)
        else:
            remaining = i32(lane_masks)
            while remaining:
                self._exchange(acc, remaining & -remaining)
                remaining = i32(remaining & remaining - 1)

    @property
    def _slot_bytes(self) -> int:
        return max(self._shared.nbytes, PARTIAL_BYTES)


@dataclass(frozen=True)
class GroupMerge(GroupReduce):
    """`reduce_in_place` for states of several `fields`. `combine` takes two in registers, and returns a tuple.

    If it is commutative only up to rounding, each thread gets bits of its own.
    """

    fields: int

    @device
    def _combine_into(self, acc: Registers, other: Registers) -> None:
        assign(acc, self.combine(acc, other))

    @property
    def _shared(self) -> Elements:
        return Elements(self.dtype, self.fields, "shared")


@functools.cache
def exclusive_sum_of(dtype: DType) -> Callable[[ThreadGroups, int, int], tuple[int, int]]:
    """`exclusive_sum` for counts of int32 or int64."""
    counts, integer = Elements(dtype, 1, "shared"), dtype.type
    shfl_xor, shfl_idx = shfl("bfly", counts.words), shfl("idx", counts.words)

    @device
    def scan_lanes(count: int, bits: int) -> tuple[int, int]:
        """An exclusive sum within each 2^bits lanes, and their total, by a butterfly."""
        aggregate, received = registers(1, integer), registers(1, integer)
        aggregate[0], prefix = count, integer(0)
        for i in unrolled(LANE_BITS):
            if i < bits:
                shfl_xor(received, aggregate, 1 << i)
                prefix = integer(prefix + (received[0] if lane() >> i & 1 else 0))
                aggregate[0] += received[0]
        return prefix, aggregate[0]

    @device
    def exclusive_sum(groups: ThreadGroups, count: int, phase: int) -> tuple[int, int]:
        prefix, aggregate = scan_lanes(count, groups.log2_tile)
        if groups.log2_tile > LANE_BITS:
            warp, warps = i32(cuda.threadIdx.x >> LANE_BITS), i32(groups.size >> LANE_BITS)
            partials = i32(shared_memory() + (phase & 1) * warps * PARTIAL_BYTES)
            if lane() == 0:
                counts.write(partials + warp * counts.size, aggregate)
            cuda.syncthreads()
            before, own = registers(1, integer), registers(1, integer)
            partial = counts.read(partials + lane() * counts.size) if lane() < warps else integer(0)
            before[0], aggregate = scan_lanes(partial, LANE_BITS)
            shfl_idx(own, before, warp)
            prefix = integer(prefix + own[0])
        return prefix, aggregate

    return exclusive_sum


exclusive_sum = exclusive_sum_of(INT32)
"""`exclusive_sum(groups, count, phase)` over the lower ranks, and over the whole group, which is not interleaved."""
