"""The norms and softmax of `forward.py`, along either axis of a matrix with a few columns.

A block stages a `NarrowTile`, replaces its values with their results, and stores it. All warps have the same role.

    Along the rows      A thread holds a whole row, so it needs nothing from any other.
    Along the columns   A thread holds a segment of a column. A first launch writes each tile's statistics,
                        `build_combine`'s kernel combines them, and a second launch reads the tiles again. It starts
                        with the last ones, which are still in L2.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, registers, shared_memory, unrolled
from numbakern.compiler.parameters import F32, F64, Address, Tensor2
from numbakern.nn.norm_softmax.plans import STATS_FIELDS, NarrowVariant, RowSplits
from numbakern.nn.norm_softmax.statistics import Stats, formula_for
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.narrow import NarrowTile, rows_in_tile
from numbakern.tiles.narrow_shape import MAX_COLUMNS, THREADS, NarrowShape

_COMBINERS = THREADS // MAX_COLUMNS
"""The threads that combine the statistics of one column's segments."""
_LOG2_COMBINERS = _COMBINERS.bit_length() - 1


@device
def _reduce_alone(formula: Any, values: Registers, floor: float) -> Stats:
    """The statistics of the thread's own values. In a group of one, the reductions compile to nothing."""
    valid = registers(1, np.uint8)
    fill(valid, 1, 1)
    return formula.reduce(values, valid, formula.count, ThreadGroups(i32(1), i32(THREADS), i32(0), i32(0)), floor)


def build_rows(variant: NarrowVariant) -> Any:
    columns, has_weight, has_bias = variant.columns, variant.weight is not None, variant.bias is not None
    X, formula = NarrowTile(variant.dtype, columns), formula_for(variant.formula, variant.dtype, columns, columns)
    weights, biases = (Elements(variant.dtype if each is None else each) for each in (variant.weight, variant.bias))
    real = formula.real
    Real: Any = F64 if variant.dtype == dtypes.FLOAT64 else F32

    @cuda.jit(launch_bounds=THREADS)
    def norm_narrow_rows(
        x: Tensor2, y: Tensor2, weight: Address, bias: Address, shape: NarrowShape, floor: Real
    ) -> None:
        tile, row, values = cuda.blockIdx.x, i32(cuda.threadIdx.x), registers(columns, real)
        X.load(x, shape, tile)
        while row < rows_in_tile(shape, tile):
            X.read_row(values, shape, row)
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


def build_columns(variant: NarrowVariant) -> Any:
    first_pass, dtype = variant.first_pass, variant.dtype
    X = NarrowTile(dtype, partial_bytes=STATS_FIELDS * dtype.itemsize * first_pass)
    length = X.segment_length
    formula = formula_for(variant.formula, dtype, length, length)
    in_block = formula_for(variant.formula, dtype, space="shared", partial=True)
    Real: Any = F64 if dtype == dtypes.FLOAT64 else F32

    @cuda.jit(launch_bounds=(THREADS, 4))
    def norm_narrow_columns(x: Tensor2, y: Tensor2, stats: Address, shape: NarrowShape, floor: Real) -> None:
        """`stats` is [columns, tiles] in the first pass, and [columns] in the second."""
        tiles = cuda.gridDim.x
        tile = i32(cuda.blockIdx.x if first_pass else tiles - 1 - cuda.blockIdx.x)
        (segment, column), segments = divide(cuda.threadIdx.x, shape.columns), divide(shape.tile_rows, length)[0]
        X.load(x, shape, tile)
        X.pad(shape, tile, formula.padding)

        # Reduce the thread's segment. In the second pass, normalize it
        if segment < segments:
            values = registers(length, formula.real)
            for i in unrolled(length):
                values[i] = X.read(shape, segment * length + i, column)
            partial = _reduce_alone(formula, values, floor)
            if first_pass:
                in_block.write(shared_memory(), column * segments + segment, partial)
            else:
                formula.normalize(values, partial, formula.read(stats, column), shape.rows, floor)
                for i in unrolled(length):
                    X.write(shape, segment * length + i, column, values[i])

        if first_pass:
            # Combine each column's segments. Warps that have no column are done
            cuda.syncthreads()
            column, rank = divide(cuda.threadIdx.x, _COMBINERS)
            if (cuda.threadIdx.x & -32) // _COMBINERS < shape.columns:
                first = shared_memory() + min(column, shape.columns - 1) * segments * in_block.stats_io.nbytes
                groups = ThreadGroups(i32(_COMBINERS), i32(MAX_COLUMNS), i32(0), i32(_LOG2_COMBINERS))
                combined = in_block.combine(first, RowSplits(shape.columns, shape.tile_rows, segments, length), groups)
                if rank == 0 and column < shape.columns:
                    formula.write(stats, column * tiles + tile, combined)
        else:
            X.store(y, shape, tile)

    return norm_narrow_columns
