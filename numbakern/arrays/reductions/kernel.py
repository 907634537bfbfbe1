"""The reduction kernel: `out[row, split] = finish(⊕ term(x[row, split's columns]))`, for the monoids of `monoids.py`.

A group of up to 256 threads streams one split of a row, with several loads in flight for each thread, and then
all-reduces its accumulators. All warps have the same role. A vector of 16 bytes lies along the row if that is
contiguous. Otherwise it lies across neighbouring rows, and a thread has an accumulator for each of them.

Bytes that are only counted, as in `any` of a mask, would take longer to unpack than to load. So they are tested four
to a word, and the vectors in flight are added bytewise before any is unpacked.
"""

from typing import Annotated, Any

import numpy as np
from numba import cuda

from numbakern.arrays.reductions.monoids import at_most, map_reduce, smaller
from numbakern.arrays.reductions.params import THREADS, Constants, RowSplits
from numbakern.arrays.reductions.plans import Traits
from numbakern.base import dtypes
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address, Tensor
from numbakern.ptx.arithmetic import divide, dp4a, opaque
from numbakern.tiles.elements import Elements, assign, fill
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.order import offset_of
from numbakern.tiles.thread_groups import GroupMerge, GroupReduce, group_and_rank

_VECTORS_IN_FLIGHT, _ELEMENTS_IN_FLIGHT, _MOST_WORDS_IN_FLIGHT = 4, 8, 32
_NO_INDEX = np.iinfo(np.int32).max
_INDICES = Elements(dtypes.INT64)
_EACH_BYTE = 0x01010101

_lowest_index = GroupReduce(smaller, dtypes.INT32)


@device
def _nonzero_bytes(word: int) -> int:
    """1 in each byte that is not 0."""
    low_bits = u32(0x7F * _EACH_BYTE)
    return u32(u32(u32(word & low_bits) + low_bits | word) >> u32(7) & u32(_EACH_BYTE))


def build(traits: Traits) -> Any:
    reduction, vec_size, along_row = traits.reduction, traits.vec_size, traits.along_row
    acc_type, is_arg, is_max = reduction.accumulator.type, reduction.is_arg, reduction.name.endswith("max")
    identity, state_of, merge, store = map_reduce(reduction)
    fields, reads_states, result_bytes = len(identity), reduction.source.names is not None, reduction.result.itemsize
    x_vec = Elements(reduction.accumulator, fields) if reads_states else Elements(reduction.source, vec_size)
    counts_bytes = reduction.counts_bytes and vec_size > 1
    merges_in_flight = fields > 1 and not along_row and vec_size > 1 and x_vec.size < 4
    num_acc = 1 if along_row else vec_size
    in_flight = _VECTORS_IN_FLIGHT if vec_size > 1 and x_vec.words > 1 else _ELEMENTS_IN_FLIGHT
    in_flight = min(in_flight, _MOST_WORDS_IN_FLIGHT // x_vec.words)
    group_merge, is_at_most = GroupMerge(merge, reduction.accumulator, fields), at_most(reduction.accumulator)
    axes, last_axis, ndim = ("q",) * traits.rank, traits.rank, traits.rank + 1

    @device
    def accumulate(acc: Registers, acc_index: Registers, a: int, state: Any, index: int) -> None:
        """A thread meets its elements in order, so only a strictly better one, or the first NaN, replaces the index."""
        if is_arg:
            no_better = is_at_most(state[0], acc[a]) if is_max else is_at_most(acc[a], state[0])
            better = (not no_better) & (acc[a] == acc[a])
            acc_index[a] = i32(index) if better else acc_index[a]
            acc[a] = state[0] if better else acc[a]
        else:
            assign(part(acc, a * fields), merge(part(acc, a * fields), state))

    @device
    def accumulate_peeled(
        acc: Registers, acc_index: Registers, start: int, first: int, end: int, stride: int, constants: Constants
    ) -> None:
        index = i32(first)
        while index < end:
            accumulate(acc, acc_index, 0, state_of(x_vec.read(start + index * x_vec.size), constants), index)
            index = i32(index + stride)

    @device
    def merged(values: Registers, count: int, step: int, constants: Constants) -> Any:
        """The state of several values. Unlike an accumulator's, its counts are constants, which makes merges cheap."""
        partial = state_of(values[0], constants)
        for j in unrolled(count - 1):
            partial = merge(partial, state_of(values[(j + 1) * step], constants))
        return partial

    @device
    def accumulate_vector(
        acc: Registers, acc_index: Registers, words: Registers, index: int, constants: Constants
    ) -> None:
        values = registers(x_vec.count, x_vec.value)
        x_vec.unpack(values, words)
        if reads_states:
            accumulate(acc, acc_index, 0, values, index)
        elif along_row and not is_arg:
            accumulate(acc, acc_index, 0, merged(values, vec_size, 1, constants), index)
        else:
            for j in unrolled(vec_size):
                state = state_of(values[j], constants)
                accumulate(acc, acc_index, 0 if along_row else j, state, index + j if along_row else index)

    @device
    def accumulate_in_flight(acc: Registers, acc_index: Registers, words: Registers, constants: Constants) -> None:
        values = registers(in_flight * vec_size, x_vec.value)
        for i in unrolled(in_flight):
            x_vec.unpack(part(values, i * vec_size), part(words, i * x_vec.words))
        for j in unrolled(vec_size):
            accumulate(acc, acc_index, j, merged(part(values, j), in_flight, vec_size, constants), 0)

    @device
    def count_bytes(acc: Registers, words: Registers, remaining: int, stride: int) -> None:
        """All the vectors in flight, which are `stride` apart. Those from `remaining` on do not count."""
        total = u32(0)
        for w in unrolled(x_vec.words):
            counts = u32(0)
            for i in unrolled(in_flight):
                counts = u32(
                    counts + (_nonzero_bytes(words[i * x_vec.words + w]) if i * stride < remaining else u32(0))
                )
            if along_row:
                total = dp4a(counts, _EACH_BYTE, total)
            else:
                for j in unrolled(4):
                    acc[4 * w + j] += i32(counts) >> 8 * j & 0xFF
        acc[0] += total

    @cuda.jit(launch_bounds=THREADS)
    def reduce_rows(
        x: Annotated[Tensor, ndim],
        shape: Annotated[tuple[int, ...], axes],
        problem: RowSplits,
        groups: ThreadGroups,
        out_values: Address,
        out_indices: Address,
        source_indices: Address,
        constants: Constants,
    ) -> None:
        # Find this thread's row and split
        group, rank = group_and_rank(groups)
        split, row_block = divide(cuda.blockIdx.x, problem.row_blocks)
        row, first = row_block * groups.per_block + group, split * problem.split_length
        start = x.address + offset_of(min(row, problem.rows - 1), shape, x.strides) + first * x.strides[last_axis]
        length = i32(min(problem.length - first, problem.split_length))
        acc, acc_index = registers(num_acc * fields, acc_type), registers(num_acc, i32)
        for a in unrolled(num_acc):
            assign(part(acc, a * fields), identity)
        fill(acc_index, num_acc, 0)  # the answer if every element equals the identity

        # Accumulate. Along a row, the elements before the first aligned vector and after the last are peeled off
        head, num_vectors, vec_stride = i32(0), length, VECTOR_BYTES if along_row else x.strides[last_axis]
        if along_row:
            head = i32(opaque(min(divide(-start & VECTOR_BYTES - 1, x_vec.size)[0], length)))
            num_vectors = divide(length - head, vec_size)[0]
            accumulate_peeled(acc, acc_index, start, rank, head, groups.size, constants)
        words, vector = registers(in_flight * x_vec.words, u32), rank
        while vector < num_vectors:
            for i in unrolled(in_flight):
                if x_vec.nbytes < 4:
                    words[i] = 0
                clamped = min(i32(vector + i * groups.size), i32(num_vectors - 1))
                x_vec.fetch(part(words, i * x_vec.words), start + head * x_vec.size + clamped * vec_stride)
            if counts_bytes:
                count_bytes(acc, words, i32(num_vectors - vector), groups.size)
                vector = i32(vector + in_flight * groups.size)
            else:
                if merges_in_flight:  # noqa: SIM102 (only an `if` on a constant alone compiles one branch)
                    if vector + (in_flight - 1) * groups.size < num_vectors:
                        accumulate_in_flight(acc, acc_index, words, constants)
                        vector = i32(vector + in_flight * groups.size)
                        continue
                for i in unrolled(in_flight):
                    if i32(vector) < num_vectors:
                        column = head + vector * vec_size if along_row else vector
                        accumulate_vector(acc, acc_index, part(words, i * x_vec.words), column, constants)
                    vector = i32(vector + groups.size)
        if along_row:
            tail = head + num_vectors * vec_size + rank
            accumulate_peeled(acc, acc_index, start, tail, length, groups.size, constants)

        # Reduce across the group. Of equal values, the lowest index wins
        for a in unrolled(num_acc):
            own = acc[a]
            group_merge.reduce_in_place(groups, part(acc, a * fields), identity, 0 if is_arg else a)
            if is_arg:
                tied = own == acc[a] or own != own
                acc_index[a] = _lowest_index.all_reduce(groups, acc_index[a] if tied else _NO_INDEX, _NO_INDEX, 1)

        # Store
        if rank == 0 and row < problem.rows:
            for a in unrolled(num_acc):
                out_row = row * num_acc + a
                slot = out_row * problem.splits + split
                if out_values:
                    store(out_values + slot * result_bytes, part(acc, a * fields), constants)
                if is_arg:
                    index = first + acc_index[a]
                    if source_indices:
                        index = _INDICES.read(source_indices + (out_row * problem.length + index) * _INDICES.size)
                    _INDICES.write(out_indices + slot * _INDICES.size, index)

    return reduce_rows
