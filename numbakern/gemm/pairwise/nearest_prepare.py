"""Points as float16 operands of the tensor cores, and the term that each adds to its costs.

    v = float16(clamp((p - centre) * scale))        or, normalised,  v = float16(UNIT * p / ‖p‖)
    term = quadratic ‖v‖² + linear ‖v‖ + constant

`build_frame` finds the centre and the scale, in one block, from 32 points of the corpus: a lane holds each. They are
medians, so outliers do not move them. In `build`, a group of `lanes` takes a point. It stores v only if there is a
place for it: a float16 array is its own operand, and a quantized one is rounded again as it is loaded.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64
from numbakern.compiler.language import (
    at,
    device,
    f32,
    f64,
    i32,
    i64,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, Address, Tensor1
from numbakern.gemm.pairwise.nearest_params import (
    CENTRE_THREADS,
    THREADS,
    UNIT,
    VECTOR,
    Frame,
    PointsParams,
    PrepareTraits,
    TermRule,
    frame_layout,
)
from numbakern.gemm.pairwise.points import Points, max_over_lanes, scale_of, sum_over_lanes, warp_median
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_TYPICAL_EXPONENT = 5
"""A typical point's largest coordinate is scaled to this binade, which leaves 11 above it and 19 below."""
_halves, _float32, _float64 = Elements(FLOAT16, VECTOR), Elements(FLOAT32), Elements(FLOAT64)


def build_frame(traits: PrepareTraits) -> Any:
    points, work = Points(traits.points, traits.work), traits.work.type
    vector, shared = Elements(traits.work, VECTOR), Elements(traits.work, 1, "shared")
    median, warps = warp_median(traits.work), CENTRE_THREADS // LANES
    smem = SharedMemory(frame_layout(traits.work))
    most_exponent = 100 if traits.work == FLOAT32 else 500

    @cuda.jit(launch_bounds=CENTRE_THREADS)
    def nearest_frame(y: PointsParams, frame: Frame) -> None:
        values, centre = registers(VECTOR, work), registers(VECTOR, work)
        row, column, extent = i32(i64(y.rows) * lane() // LANES), i32(warp() * VECTOR), work(0)

        # The centre, if one is wanted, and how far each point lies from it in any coordinate
        while column < y.dimensions:
            points.load(values, y, row, column)
            for i in unrolled(VECTOR):
                centre[i] = median(values[i]) if frame.centre else work(0)
                offset = abs(values[i] - centre[i])
                extent = offset if (offset > extent) & math.isfinite(offset) else extent
            if frame.centre and lane() == 0:
                vector.store(frame.centre + column * vector.size, centre)
            column = i32(column + warps * VECTOR)
        shared.write(smem.extents(cuda.threadIdx.x), extent)
        cuda.syncthreads()

        # The scale, a power of two
        if warp() == 0:
            for other in range(warps):
                extent = max(extent, shared.read(smem.extents(other * LANES + lane())))
            middle, largest = f64(median(extent)), max_over_lanes(f64(extent), LANES)
            typical = middle if middle > 0 else largest if largest > 0 else 1.0
            exponent = _TYPICAL_EXPONENT + 1023 - (reinterpret(typical, i64) >> 52)
            if lane() == 0:
                biased = 1023 + max(min(exponent, most_exponent), -most_exponent)
                _float64.write(frame.scale, reinterpret(i64(biased << 52), f64))

    return nearest_frame


def build(traits: PrepareTraits) -> Any:
    points, work = Points(traits.points, traits.work), traits.work.type
    most_squares = 2.0 ** (100 if traits.work == FLOAT32 else 900)

    @device
    def unit_factor(source: PointsParams, row: int, member: int, lanes: int) -> tuple[float, bool]:
        """`UNIT / ‖p‖`, and whether the point has a direction but that is out of range."""
        values, squares, magnitudes = registers(VECTOR, work), work(0), work(0)
        column = i32(member * VECTOR)
        while column < source.dimensions:
            points.load(values, source, row, column)
            for i in unrolled(VECTOR):
                squares, magnitudes = squares + values[i] * values[i], magnitudes + abs(values[i])
            column = i32(column + lanes * VECTOR)
        total, nonzero = sum_over_lanes(f64(squares), lanes), sum_over_lanes(f64(magnitudes), lanes) > 0
        return work(UNIT) / math.sqrt(work(total)), nonzero & ((total > most_squares) | (total < 1 / most_squares))

    @cuda.jit(launch_bounds=THREADS)
    def nearest_prepare(
        source: PointsParams,
        frame: Frame,
        normalise: I32,
        rule: TermRule,
        halves: Tensor1,
        terms: Address,
        padded_count: I32,
        factors: Address,
        void: Address,
        lanes: I32,
    ) -> None:
        group, member = divide(cuda.threadIdx.x, lanes)
        place = i64(cuda.blockIdx.x) * divide(THREADS, lanes)[0] + group
        row, factor, out_of_range = i32(min(place, source.rows - 1)), work(scale_of(frame.scale)), False
        if normalise:
            factor, out_of_range = unit_factor(source, row, member, lanes)

        # Round, and add up the squares of before and after
        values, words, rounded = registers(VECTOR, work), registers(_halves.words, u32), registers(VECTOR, f32)
        column, before, after = i32(member * VECTOR), f32(0), f32(0)
        while column < source.dimensions:
            points.load(values, source, row, column)
            points.transform(values, frame.centre, column, factor)
            points.to_halves(words, values)
            _halves.unpack(rounded, words)
            for i in unrolled(VECTOR):
                before, after = before + f32(values[i]) * f32(values[i]), after + rounded[i] * rounded[i]
            if halves.address and place < source.rows:
                _halves.put(at(halves, row) + 2 * column, words)
            column = i32(column + lanes * VECTOR)
        before, after = f32(sum_over_lanes(f64(before), lanes)), f32(sum_over_lanes(f64(after), lanes))

        # A term of NaN keeps a point out of every list: padding, and a point whose distances are all NaN
        out_of_range |= before > rule.limit
        term = rule.quadratic * after + rule.linear * math.sqrt(after) + rule.constant
        if member == 0 and place < padded_count:
            usable = (place < source.rows) & (before == before) & (not out_of_range)
            _float32.write(terms + 4 * place, term if usable else f32(math.nan))
            if factors:
                _float64.write(factors + 8 * place, factor)
            if void and out_of_range:
                memory.red_add(void, 1)

    return nearest_prepare
