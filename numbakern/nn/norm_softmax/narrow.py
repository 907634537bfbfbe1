"""The norms and softmax of `forward.py`, along either axis of a matrix with a few columns.

A block stages a `NarrowTile`, replaces its values with their results, and stores it. All warps have the same role.

    Along the rows      A thread holds a whole row, so it needs nothing from any other.
    Along the columns   A thread holds a segment of a column. A first launch writes each tile's statistics,
                        `build_combine`'s kernel combines them, and a second launch reads the tiles again. It starts
                        with the last ones, which are still in L2. Eviction hints and prefetches gain
                        under 2% on an H200.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, registers, shared_memory, unrolled
from numbakern.compiler.parameters import F32, F64, Address, Tensor2
from numbakern.nn.norm_softmax.plans import STATS_FIELDS, NarrowTraits, RowSplits
from numbakern.nn.norm_softmax.statistics import Stats, formula_for
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.group_shape import LANES, ThreadGroups
from numbakern.tiles.narrow import NarrowTile, rows_in_tile
from numbakern.tiles.narrow_shape import THREADS, NarrowShape
from numbakern.tiles.thread_groups import group_and_rank


@device
def _reduce_alone(formula: Any, values: Registers, floor: float) -> Stats:
    """The statistics of the thread's own values. In a group of one, the reductions compile to nothing."""
    valid = registers(1, np.uint8)
    valid[0] = 1
    return formula.reduce(values, valid, formula.count, ThreadGroups(i32(1), i32(THREADS), i32(0), i32(0)), floor)


def build_rows(traits: NarrowTraits) -> Any:
    columns, has_weight, has_bias = traits.columns, traits.weight is not None, traits.bias is not None
    X, formula = NarrowTile(traits.dtype, columns), formula_for(traits.formula, traits.dtype, columns, columns)
    weights, biases = (Elements(traits.dtype if each is None else each) for each in (traits.weight, traits.bias))
    real = formula.real
    Real: Any = F64 if traits.dtype == dtypes.FLOAT64 else F32

    @cuda.jit(launch_bounds=THREADS)
    def norm_narrow_rows(
        x: Tensor2, y: Tensor2, weight: Address, bias: Address, shape: NarrowShape, floor: Real
    ) -> None:
        tile, row, values = cuda.blockIdx.x, i32(cuda.threadIdx.x), registers(columns, real)
        X.load_rows(x, shape, tile)
        while row < rows_in_tile(shape, tile):
            X.read_row(values, x, shape, tile, row)
            formula.normalize_whole(values, _reduce_alone(formula, values, floor), floor)
            for i in unrolled(columns):
                if has_weight:
                    values[i] *= real(weights.read(weight + i * weights.size))
                if has_bias:
                    values[i] += real(biases.read(bias + i * biases.size))
            X.write_row(shape, row, values)
            row = i32(row + THREADS)
        X.store(y, shape, tile)

    return norm_narrow_rows


def build_columns(traits: NarrowTraits) -> Any:
    first_pass, dtype = traits.first_pass, traits.dtype
    X = NarrowTile(dtype, partial_bytes=STATS_FIELDS * dtype.itemsize * first_pass)
    formula = formula_for(traits.formula, dtype)
    in_block = formula_for(traits.formula, dtype, space="shared", partial=True)
    length, real = X.segment_length, formula.real
    Real: Any = F64 if dtype == dtypes.FLOAT64 else F32

    @cuda.jit(launch_bounds=THREADS)
    def norm_narrow_columns(x: Tensor2, y: Tensor2, stats: Address, shape: NarrowShape, floor: Real) -> None:
        """`stats` is [columns, tiles] in the first pass, and [columns] in the second."""
        tiles = cuda.gridDim.x
        tile = i32(cuda.blockIdx.x if first_pass else tiles - 1 - cuda.blockIdx.x)
        (segment, column), segments = divide(cuda.threadIdx.x, shape.columns), divide(shape.tile_rows, length)[0]
        first = i32(segment * length)
        if not first_pass:
            row_stats = formula.read(stats, column)
        X.load(x, shape, tile)
        X.pad(shape, tile, formula.padding)

        if first_pass:
            # Reduce the thread's segment
            if segment < segments:
                largest, row_sum = registers(1, real), real(0)
                largest[0] = formula.padding
                for i in unrolled(length):
                    largest[0] = formula.extend_max(largest[0], X.read(shape, first + i, column))
                row_max = _reduce_alone(formula, largest, floor).row_max
                for i in unrolled(length):
                    row_sum += formula.term(X.read(shape, first + i, column), row_max)
                in_block.write(shared_memory(), column * segments + segment, Stats(row_max, row_sum, real(0), real(0)))
            cuda.syncthreads()

            # Combine each column's segments, in the warps that have a column
            log2_size = i32(5 if shape.columns <= THREADS >> 5 else 4 if shape.columns <= THREADS >> 4 else 3)
            groups = ThreadGroups(i32(1 << log2_size), i32(THREADS >> log2_size), i32(0), log2_size)
            column, rank = group_and_rank(groups)
            if (cuda.threadIdx.x & -LANES) >> log2_size < shape.columns:
                address = shared_memory() + min(column, shape.columns - 1) * segments * in_block.stats_io.nbytes
                splits = RowSplits(shape.columns, shape.tile_rows, segments, length)
                combined = in_block.combine(address, splits, groups)
                if rank == 0 and column < shape.columns:
                    formula.write(stats, column * tiles + tile, combined)
        else:
            # Normalize the segment, and store
            if segment < segments:
                gain = formula.gain(row_stats, shape.rows, floor)
                for i in unrolled(length):
                    X.write(shape, first + i, column, formula.result(X.read(shape, first + i, column), row_stats, gain))
            X.store(y, shape, tile)

    return norm_narrow_columns
