"""The reductions of `kernel.py`, along either axis of a matrix with a few columns.

A block stages a `NarrowTile`. All warps have the same role.

    Along the rows      A thread reduces whole rows, from left to right.
    Along the columns   A thread reduces a segment of a column, and the segments are combined as a tree. Another
                        launch reduces the tiles' results.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.reductions.monoids import State, map_reduce
from numbakern.arrays.reductions.params import Constants, Reduction
from numbakern.arrays.reductions.plans import NarrowRows
from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, registers, unrolled
from numbakern.compiler.parameters import Address, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, assign
from numbakern.tiles.narrow import NarrowTile, rows_in_tile
from numbakern.tiles.narrow_shape import THREADS, NarrowShape
from numbakern.tiles.shared import SharedMemory

_INDICES, _SHARED_INDICES = Elements(dtypes.INT64), Elements(dtypes.INT32, 1, "shared")


def _accumulator(merge: Any) -> Any:
    @device
    def accumulate(acc: State, acc_index: int, state: State, index: int) -> tuple[State, int]:
        """The first tie or NaN keeps its index. The compiler drops the indices where nothing stores them."""
        merged = merge(acc, state)
        return merged, i32(acc_index if (merged[0] == acc[0]) | (acc[0] != acc[0]) else index)

    return accumulate


def build_rows(traits: NarrowRows) -> Any:
    reduction, columns = traits.reduction, traits.columns
    _, state_of, merge, store = map_reduce(reduction)
    is_arg, accumulate = reduction.is_arg, _accumulator(merge)
    X, value_type, result_bytes = (
        NarrowTile(reduction.source, columns),
        reduction.source.type,
        reduction.result.itemsize,
    )

    @cuda.jit(launch_bounds=THREADS)
    def reduce_narrow_rows(x: Tensor2, out: Address, shape: NarrowShape, constants: Constants) -> None:
        tile, row, values = cuda.blockIdx.x, i32(cuda.threadIdx.x), registers(columns, value_type)
        X.load_rows(x, shape, tile)
        while row < rows_in_tile(shape, tile):
            X.read_row(values, x, shape, tile, row)
            acc, index = state_of(values[0], constants), i32(0)
            for i in unrolled(columns - 1):
                acc, index = accumulate(acc, index, state_of(values[i + 1], constants), i + 1)
            address = out + (tile * shape.tile_rows + row) * result_bytes
            if is_arg:
                _INDICES.write(address, index)
            else:
                store(address, acc, constants)
            row = i32(row + THREADS)

    return reduce_narrow_rows


def build_columns(reduction: Reduction) -> Any:
    identity, state_of, merge, store = map_reduce(reduction)
    is_arg, accumulate = reduction.is_arg, _accumulator(merge)
    X, smem = (
        NarrowTile(reduction.source, partial_bytes=reduction.partial_bytes),
        SharedMemory(reduction.partials_layout),
    )
    length, partials = X.segment_length, Elements(reduction.accumulator, len(identity), "shared")

    @cuda.jit(launch_bounds=THREADS)
    def reduce_narrow_columns(
        x: Tensor2, out_values: Address, out_indices: Address, shape: NarrowShape, constants: Constants
    ) -> None:
        """The results are [columns, tiles]."""
        tile, tid, (segment, column) = cuda.blockIdx.x, cuda.threadIdx.x, divide(cuda.threadIdx.x, shape.columns)
        states, indices = smem.states(), smem.indices()
        X.load(x, shape, tile)

        # Reduce the thread's segment
        first, rows, acc, index = i32(segment * length), rows_in_tile(shape, tile), identity, i32(0)
        if first < rows:
            acc, index = state_of(X.read(shape, first, column), constants), first
            for i in unrolled(length - 1):
                if i32(first + i + 1) < rows:
                    state = state_of(X.read(shape, first + i + 1, column), constants)
                    acc, index = accumulate(acc, index, state, first + i + 1)

        # Combine the column's segments in pairs. Each passes its result to an earlier one, once
        distance, passed = i32(1), registers(partials.count, partials.value)
        while distance * length < rows:
            if segment & 2 * distance - 1 == distance:
                assign(passed, acc)
                partials.store(states + tid * partials.nbytes, passed)
                if is_arg:
                    _SHARED_INDICES.write(indices + tid * _SHARED_INDICES.size, index)
            cuda.syncthreads()
            if segment & 2 * distance - 1 == 0 and first + distance * length < rows:
                other = i32(tid + distance * shape.columns)
                its_index = _SHARED_INDICES.read(indices + other * _SHARED_INDICES.size) if is_arg else i32(0)
                partials.load(passed, states + other * partials.nbytes)
                acc, index = accumulate(acc, index, passed, its_index)
            distance = i32(2 * distance)

        # Store
        if segment == 0:
            slot = column * cuda.gridDim.x + tile
            store(out_values + slot * partials.nbytes, acc, constants)
            if is_arg:
                _INDICES.write(out_indices + slot * _INDICES.size, tile * shape.tile_rows + index)

    return reduce_narrow_columns
