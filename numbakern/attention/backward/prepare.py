"""The kernel that runs first: each query's statistics, and zeros for whatever the next kernel adds to."""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.backward.blocks import Blocks, Scratch
from numbakern.attention.backward.variants import (
    LOG_TOTAL,
    MEAN,
    PART_BYTES,
    PARTS,
    PEAK,
    ROW_THREADS,
    SHIFT,
    RowsConfig,
)
from numbakern.attention.backward.weights import FAR
from numbakern.attention.flash.cache import ROW_LANES
from numbakern.attention.flash.checks import Faults, check_lengths
from numbakern.attention.flash.scores import Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile
from numbakern.attention.flash.softmax import LARGEST_SHIFT
from numbakern.attention.flash.variants import Variant
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.reductions import Reduction, add

_COUNTER, _ZEROS = Elements(dtypes.INT32), Elements(dtypes.INT32, 4)


class Forward(NamedTuple):
    """What the forward pass gave, and the cotangents. That of the lse may have the address 0."""

    result: Heads
    statistics: Heads
    d_result: Heads
    d_lse: Heads
    width: I32


def build(variant: Variant[RowsConfig]) -> Any:
    features, rows, planes = variant.features, variant.config.rows, variant.config.planes
    blocks, value = Blocks(rows, features.packed), features.accumulator.type
    vector, single = Elements(features.dtype, 16 // features.dtype.itemsize), Elements(features.accumulator)
    row_sum, vectors = Reduction(add, features.accumulator, ROW_LANES), ceil_div(features.width, vector.count)
    rounds, together = ceil_div(vectors, ROW_LANES), min(ceil_div(vectors, ROW_LANES), 2)
    pair, log_base = Elements(features.accumulator, 2), value(LOG2_E if features.dtype in dtypes.HALVES else 1)

    @device
    def own_products(forward: Forward, tile: Tile, query: int, member: int) -> Any:
        """This thread's part of dO · O."""
        outputs, cotangents = registers(together * vector.count, value), registers(together * vector.count, value)
        words, total = registers(8 * together, u32), value(0)
        for first in range(0, rounds, together):
            fill(words, 8 * together, 0)
            for i in unrolled(together):
                column = ((first + i) * ROW_LANES + member) * vector.count
                if (query < tile.q_length) & (column < forward.width):
                    for j in unrolled(2):
                        row = row_of(
                            forward.d_result if j else forward.result, tile.batch, tile.head, tile.q_start + query
                        )
                        vector.fetch(part(words, 8 * i + 4 * j), row + column * vector.size)
            for i in unrolled(together):
                vector.unpack(part(outputs, i * vector.count), part(words, 8 * i))
                vector.unpack(part(cotangents, i * vector.count), part(words, 8 * i + 4))
            for i in unrolled(together * vector.count):
                total += outputs[i] * cotangents[i]
        return total

    @device
    def is_far(forward: Forward, tile: Tile, scale: float) -> bool:
        """Whether the block has a peak that is too large for a `SHIFT`. Each warp finds that out for itself."""
        far = False
        for i in unrolled(rows // LANES):
            query = tile.first_row + i * LANES + lane()
            if query < tile.q_length:
                peak = single.read(row_of(forward.statistics, tile.batch, tile.head, tile.q_start + query))
                far |= (abs(peak * scale) > f32(LARGEST_SHIFT)) & (peak > f32(-math.inf))
        return vote_any(far)

    @device
    def clear(scratch: Scratch, number: int) -> None:
        if scratch.turns:
            if cuda.threadIdx.x < PARTS:
                _COUNTER.write(scratch.turns + (number * PARTS + cuda.threadIdx.x) * _COUNTER.size, 0)
        elif scratch.sums:
            zeros, start = registers(_ZEROS.count, i32), scratch.sums + number * (PARTS * PART_BYTES)
            fill(zeros, _ZEROS.count, 0)
            for i in unrolled(PARTS * PART_BYTES // (ROW_THREADS * _ZEROS.nbytes)):
                _ZEROS.store(start + (i * ROW_THREADS + cuda.threadIdx.x) * _ZEROS.nbytes, zeros)

    @cuda.jit(launch_bounds=ROW_THREADS)
    def attention_prepare(
        forward: Forward, scratch: Scratch, scoring: Scoring, sequences: Sequences, schedule: Schedule, faults: Faults
    ) -> None:
        check_lengths(sequences, faults, cuda.threadIdx.x, ROW_THREADS)
        if (cuda.blockIdx.x == 0) & (cuda.threadIdx.x == 0) & (scratch.tickets != 0):
            _COUNTER.write(scratch.tickets, 0)
        tile = blocks.locate(sequences, schedule, cuda.blockIdx.x)
        if tile.first_row >= tile.rows:
            return
        number = blocks.number(scratch, tile.batch, tile.head, tile.q_start, tile.first_row)
        clear(scratch, number)
        row, member = i32(cuda.threadIdx.x // ROW_LANES), i32(cuda.threadIdx.x & ROW_LANES - 1)
        if planes > SHIFT:
            scale = scalar(scoring.scale, f32) * LOG2_E
            far = is_far(forward, tile, scale)
        saved = registers(2, value)
        while row < rows:
            query, d_lse = i32(tile.first_row + row), value(0)
            fill(saved, 2, -math.inf)
            if query < tile.q_length:
                pair.load(saved, row_of(forward.statistics, tile.batch, tile.head, tile.q_start + query))
                if forward.d_lse.address:
                    d_lse = single.read(row_of(forward.d_lse, tile.batch, tile.head, tile.q_start + query))
            mean = row_sum.in_warp(own_products(forward, tile, query, member)) - d_lse
            dead = saved[0] == value(-math.inf)
            peak, log_total = value(math.inf) if dead else saved[0], value(0) if dead else saved[1] * log_base
            target = scratch.statistics + (number * planes * rows + row) * single.size
            if member == 0:
                single.write(target + PEAK * rows * single.size, peak)
                single.write(target + LOG_TOTAL * rows * single.size, log_total)
                single.write(target + MEAN * rows * single.size, value(0) if dead else mean)
                if planes > SHIFT:
                    shift = exact.add(peak * scale + log_total, f32(0))  # which is never -0
                    single.write(target + SHIFT * rows * single.size, f32(FAR) if far else shift)
            row = i32(row + ROW_THREADS // ROW_LANES)

    return attention_prepare
