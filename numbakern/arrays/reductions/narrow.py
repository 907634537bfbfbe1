"""The reductions of `kernel.py`, along either axis of a matrix with a few columns.

A block stages a `NarrowTile`. All warps have the same role.

    Along the rows      A thread reduces whole rows, from left to right.
    Along the columns   A thread reduces a segment of a column, and the segments are combined as a tree. Another
                        launch reduces the tiles' results.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.arrays.reductions.kernel import combiner
from numbakern.arrays.reductions.plans import NARROW_PARTIAL_BYTES, NarrowVariant
from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I64, Address, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.narrow import NarrowTile, rows_in_tile
from numbakern.tiles.narrow_shape import THREADS, NarrowShape

_INDICES, _SHARED_INDICES = Elements(dtypes.INT64), Elements(dtypes.INT32, 1, "shared")


def _accumulator(variant: NarrowVariant) -> Any:
    acc_type, combine = variant.accumulator.type, combiner(variant.name)

    @device
    def accumulate(acc: Any, acc_index: int, value: Any, index: int) -> tuple[Any, int]:
        """The first tie or NaN keeps its index. The compiler drops the indices where nothing stores them."""
        combined = acc_type(combine(acc, acc_type(value)))
        return combined, i32(acc_index if (combined == acc) | (acc != acc) else index)

    return accumulate


def build_rows(variant: NarrowVariant) -> Any:
    columns, acc_type, value_type = variant.columns, variant.accumulator.type, variant.source.type
    is_mean, is_arg, accumulate = variant.name == "mean", "arg" in variant.name, _accumulator(variant)
    X, out_io = NarrowTile(variant.source, columns), Elements(variant.result)
    real = np.finfo(variant.accumulator).dtype.type if is_mean else None

    @cuda.jit(launch_bounds=THREADS)
    def reduce_narrow_rows(x: Tensor2, out: Address, shape: NarrowShape, divisor: I64) -> None:
        tile, row, values = cuda.blockIdx.x, i32(cuda.threadIdx.x), registers(columns, value_type)
        X.load_rows(x, shape, tile)
        while row < rows_in_tile(shape, tile):
            X.read_row(values, x, shape, tile, row)
            acc, index = acc_type(values[0]), i32(0)
            for i in unrolled(columns - 1):
                acc, index = accumulate(acc, index, values[i + 1], i + 1)
            address = out + (tile * shape.tile_rows + row) * out_io.size
            if is_arg:
                out_io.write(address, index)
            else:
                out_io.write(address, acc / real(divisor) if is_mean else acc)  # type: ignore[misc]
            row = i32(row + THREADS)

    return reduce_narrow_rows


def build_columns(variant: NarrowVariant) -> Any:
    acc_type, is_arg, accumulate = variant.accumulator.type, "arg" in variant.name, _accumulator(variant)
    X = NarrowTile(variant.source, partial_bytes=NARROW_PARTIAL_BYTES)
    length, out_io, partials = (
        X.segment_length,
        Elements(variant.accumulator),
        Elements(variant.accumulator, 1, "shared"),
    )

    @cuda.jit(launch_bounds=THREADS)
    def reduce_narrow_columns(x: Tensor2, out_values: Address, out_indices: Address, shape: NarrowShape) -> None:
        """The results are [columns, tiles]."""
        tile, tid, (segment, column) = cuda.blockIdx.x, cuda.threadIdx.x, divide(cuda.threadIdx.x, shape.columns)
        values, indices = shared_memory(), shared_memory() + THREADS * partials.size
        X.load(x, shape, tile)

        # Reduce the thread's segment
        first, rows, acc, index = i32(segment * length), rows_in_tile(shape, tile), acc_type(0), i32(0)
        if first < rows:
            acc, index = acc_type(X.read(shape, first, column)), first
            for i in unrolled(length - 1):
                if i32(first + i + 1) < rows:
                    acc, index = accumulate(acc, index, X.read(shape, first + i + 1, column), first + i + 1)

        # Combine the column's segments in pairs. Each passes its result to an earlier one, once
        distance = i32(1)
        while distance * length < rows:
            if segment & 2 * distance - 1 == distance:
                partials.write(values + tid * partials.size, acc)
                if is_arg:
                    _SHARED_INDICES.write(indices + tid * _SHARED_INDICES.size, index)
            cuda.syncthreads()
            if segment & 2 * distance - 1 == 0 and first + distance * length < rows:
                other = i32(tid + distance * shape.columns)
                its_index = _SHARED_INDICES.read(indices + other * _SHARED_INDICES.size) if is_arg else i32(0)
                acc, index = accumulate(acc, index, partials.read(values + other * partials.size), its_index)
            distance = i32(2 * distance)

        # Store
        if segment == 0:
            slot = column * cuda.gridDim.x + tile
            out_io.write(out_values + slot * out_io.size, acc)
            if is_arg:
                _INDICES.write(out_indices + slot * _INDICES.size, tile * shape.tile_rows + index)

    return reduce_narrow_columns
