"""The reduction kernel: `out[row, split] = op(x[row, split's columns])`, for sum, mean, max, min, argmax and argmin.

A group of up to 256 threads streams one split of a row, with several loads in flight for each thread, and then
all-reduces its accumulators. All warps have the same role. A vector of 16 bytes lies along the row if that is
contiguous. Otherwise it lies across neighbouring rows, and a thread has an accumulator for each of them.
"""

from typing import Annotated, Any

import numpy as np
from numba import cuda

from numbakern.arrays.reductions.plans import THREADS, RowSplits, Variant
from numbakern.base import dtypes
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I64, Address, Tensor
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.order import offset_of
from numbakern.tiles.reductions import add, larger
from numbakern.tiles.thread_groups import GroupReduce, group_and_rank

_VECTORS_IN_FLIGHT, _ELEMENTS_IN_FLIGHT = 4, 8
_NO_INDEX = np.iinfo(np.int32).max
_INDICES = Elements(dtypes.INT64)

_smaller = device(lambda first, second: first if first < second or first != first else second)
_lowest_index = GroupReduce(_smaller, dtypes.INT32)


def _identity(name: str, dtype: dtypes.DType) -> Any:
    if name in ("sum", "mean"):
        return dtype.type(0)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(low if name.endswith("max") else high)


def combiner(name: str) -> Any:
    return add if name in ("sum", "mean") else larger if name.endswith("max") else _smaller


def build(variant: Variant) -> Any:
    vec_size, along_row, acc_type = variant.vec_size, variant.along_row, variant.accumulator.type
    is_mean, is_arg, is_max = variant.name == "mean", "arg" in variant.name, variant.name.endswith("max")
    x_vec, out_io = Elements(variant.source, vec_size), Elements(variant.result)
    num_acc, in_flight = 1 if along_row else vec_size, _VECTORS_IN_FLIGHT if vec_size > 1 else _ELEMENTS_IN_FLIGHT
    combine = combiner(variant.name)
    identity, reduction = _identity(variant.name, variant.accumulator), GroupReduce(combine, variant.accumulator)
    real = np.finfo(variant.accumulator).dtype.type if is_mean else None
    axes, last_axis, ndim = ("q",) * variant.rank, variant.rank, variant.rank + 1

    @device
    def accumulate(acc: Registers, acc_index: Registers, a: int, value: Any, index: int) -> None:
        """A thread meets its elements in order, so only a strictly better one, or the first NaN, replaces the index."""
        if is_arg:
            no_better = value <= acc[a] if is_max else value >= acc[a]
            better = (not no_better) & (acc[a] == acc[a])
            acc_index[a] = i32(index) if better else acc_index[a]
            acc[a] = value if better else acc[a]
        else:
            acc[a] = combine(acc[a], value)

    @device
    def accumulate_peeled(acc: Registers, acc_index: Registers, start: int, first: int, end: int, stride: int) -> None:
        index = i32(first)
        while index < end:
            accumulate(acc, acc_index, 0, acc_type(x_vec.read(start + index * x_vec.size)), index)
            index = i32(index + stride)

    @device
    def accumulate_vector(acc: Registers, acc_index: Registers, words: Registers, index: int) -> None:
        values = registers(vec_size, x_vec.value)
        x_vec.unpack(values, words)
        if along_row and not is_arg:
            partial = acc_type(values[0])
            for j in unrolled(vec_size - 1):
                partial = acc_type(combine(partial, acc_type(values[j + 1])))
            accumulate(acc, acc_index, 0, partial, index)
        else:
            for j in unrolled(vec_size):
                value = acc_type(values[j])
                accumulate(acc, acc_index, 0 if along_row else j, value, index + j if along_row else index)

    @cuda.jit(launch_bounds=THREADS)
    def reduce_rows(
        x: Annotated[Tensor, ndim],
        shape: Annotated[tuple[int, ...], axes],
        problem: RowSplits,
        groups: ThreadGroups,
        out_values: Address,
        out_indices: Address,
        source_indices: Address,
        divisor: I64,
    ) -> None:
        # Find this thread's row and split
        group, rank = group_and_rank(groups)
        split, row_block = divide(cuda.blockIdx.x, problem.row_blocks)
        row, first = row_block * groups.per_block + group, split * problem.split_length
        start = x.address + offset_of(min(row, problem.rows - 1), shape, x.strides) + first * x.strides[last_axis]
        length = i32(min(problem.length - first, problem.split_length))
        acc, acc_index = registers(num_acc, acc_type), registers(num_acc, i32)
        fill(acc, num_acc, identity)
        fill(acc_index, num_acc, 0)  # the answer if every element equals the identity

        # Accumulate. Along a row, the elements before the first aligned vector and after the last are peeled off
        head, num_vectors, vec_stride = i32(0), length, VECTOR_BYTES if along_row else x.strides[last_axis]
        if along_row:
            head = i32(min(divide(-start & VECTOR_BYTES - 1, x_vec.size)[0], length))
            num_vectors = divide(length - head, vec_size)[0]
            accumulate_peeled(acc, acc_index, start, rank, head, groups.size)
        words, vector = registers(in_flight * x_vec.words, u32), rank
        while vector < num_vectors:
            for i in unrolled(in_flight):
                if x_vec.nbytes < 4:
                    words[i] = 0
                clamped = min(i32(vector + i * groups.size), i32(num_vectors - 1))
                x_vec.fetch(part(words, i * x_vec.words), start + head * x_vec.size + clamped * vec_stride)
            for i in unrolled(in_flight):
                if i32(vector) < num_vectors:
                    column = head + vector * vec_size if along_row else vector
                    accumulate_vector(acc, acc_index, part(words, i * x_vec.words), column)
                vector = i32(vector + groups.size)
        if along_row:
            accumulate_peeled(acc, acc_index, start, head + num_vectors * vec_size + rank, length, groups.size)

        # Reduce across the group. Of equal values, the lowest index wins
        for a in unrolled(num_acc):
            reduced = reduction.all_reduce(groups, acc[a], identity, 0 if is_arg else a)
            if is_arg:
                tied = acc[a] == reduced or acc[a] != acc[a]
                acc_index[a] = _lowest_index.all_reduce(groups, acc_index[a] if tied else _NO_INDEX, _NO_INDEX, 1)
            acc[a] = reduced / real(divisor) if is_mean else reduced  # type: ignore[misc]

        # Store
        if rank == 0 and row < problem.rows:
            for a in unrolled(num_acc):
                out_row = row * num_acc + a
                if out_values:
                    out_io.write(out_values + (out_row * problem.splits + split) * out_io.size, acc[a])
                if is_arg:
                    index = first + acc_index[a]
                    if source_indices:
                        index = _INDICES.read(source_indices + (out_row * problem.length + index) * _INDICES.size)
                    _INDICES.write(out_indices + (out_row * problem.splits + split) * _INDICES.size, index)

    return reduce_rows
