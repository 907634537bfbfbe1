"""The kernels that lay out points for `cdist` and `kernel_sum`. Eight lanes share a point.

    pack:    p = the point in float32 or float64, or p / ‖p‖ for the cosine      [chunks, parts, points, CHUNK]
    centre:  c = the median of 32 evenly spaced points of y, in each coordinate  [D]
    split:   p - c as the bfloat16 planes of tiles/split.py, and ‖p - c‖²        [planes, points, D]
    lift:    (p - c, ‖p - c‖²) in float64, for D ≤ 3, with a thread to a point   [points, 4]

A median ignores outliers, infinities and NaN. It is also one of the coordinates, so whole numbers stay whole.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import BFLOAT16, FLOAT32, FLOAT64
from numbakern.compiler.language import Registers, at, device, f32, f64, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.gemm.pairwise.nearest_params import VECTOR, PointsParams
from numbakern.gemm.pairwise.params import CHUNK, LIFTED_BYTES, PACK_LANES, PACK_THREADS, PLANES, Metric, PackConfig
from numbakern.gemm.pairwise.points import Points, sum_over_lanes, warp_median
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.split import Split

_LARGEST_NORM = 2.0**124
"""Below it, no step of ‖x‖² - 2 x·y + ‖y‖² overflows."""
_floats = Elements(FLOAT32, CHUNK)


@device
def _point_and_member() -> tuple[int, int]:
    """A thread's point, and its place among the lanes that share it."""
    thread = cuda.blockIdx.x * PACK_THREADS + cuda.threadIdx.x
    return i32(thread // PACK_LANES), i32(thread & PACK_LANES - 1)


def build_pack(config: PackConfig) -> Any:
    source, vector = Points(config.source, FLOAT64), Elements(config.metric.dtype, CHUNK)
    cosine, parts = config.metric.name == "cosine", config.metric.parts

    @cuda.jit(launch_bounds=PACK_THREADS)
    def pairs_pack(points: PointsParams, packed: Tensor2, chunks: I32) -> None:
        point, member = _point_and_member()
        row, wide, values = min(point, i32(points.rows - 1)), registers(VECTOR, f64), registers(CHUNK, vector.value)
        direction = source.direction(points, row, member, PACK_LANES) if cosine else (1.0, 1.0)
        for column in range(member * VECTOR, chunks * CHUNK, PACK_LANES * VECTOR):
            if cosine:
                source.load_unit(wide, points, row, column, direction)
            else:
                source.load(wide, points, row, column)
            for half in unrolled(VECTOR // CHUNK):
                chunk, rest = column // CHUNK + half, part(wide, half * CHUNK)
                for which in unrolled(parts):
                    for i in unrolled(CHUNK):
                        values[i] = rest[i]
                        rest[i] -= values[i]
                    if chunk < chunks:
                        vector.store(at(packed, chunk, which) + point * vector.nbytes, values)

    return pairs_pack


def build_centre(config: None) -> Any:
    median = warp_median(FLOAT32)

    @cuda.jit(launch_bounds=LANES)
    def pairs_centre(packed: Tensor2, centre: Address, count: I32) -> None:
        """A warp takes one chunk, and each lane one point."""
        chunk, values = cuda.blockIdx.x, registers(CHUNK, f32)
        _floats.load(values, at(packed, chunk) + lane() * count // LANES * _floats.nbytes)
        for i in unrolled(CHUNK):
            values[i] = median(values[i])
        if lane() == 0:
            _floats.store(centre + chunk * _floats.nbytes, values)

    return pairs_centre


def build_lift(config: None) -> Any:
    doubles = Elements(FLOAT64, CHUNK)

    @cuda.jit(launch_bounds=PACK_THREADS)
    def pairs_lift(packed: Address, centre: Address, lifted: Address, count: I32) -> None:
        point, norm = cuda.blockIdx.x * PACK_THREADS + cuda.threadIdx.x, 0.0
        values, origin, wide = registers(CHUNK, f32), registers(CHUNK, f32), registers(CHUNK, f64)
        if point < count:
            _floats.load(values, packed + point * _floats.nbytes)
            _floats.load(origin, centre)
            for i in unrolled(CHUNK - 1):
                wide[i] = f64(values[i]) - f64(origin[i])
                norm += wide[i] * wide[i]
            wide[CHUNK - 1] = norm if norm < _LARGEST_NORM else math.nan
            doubles.store(lifted + point * LIFTED_BYTES, wide)

    return pairs_lift


def build_split(metric: Metric) -> Any:
    split, halves = Split(PLANES), Elements(BFLOAT16, CHUNK)
    has_low_part = metric.parts == 2

    @cuda.jit(launch_bounds=PACK_THREADS)
    def pairs_split(packed: Tensor2, centre: Address, planes: Tensor2, norms: Address, chunks: I32) -> None:
        point, first = _point_and_member()
        norm, values, words = 0.0, registers(CHUNK, f32), registers(PLANES * halves.words, u32)
        for chunk in range(first, chunks, PACK_LANES):
            _floats.load(values, at(packed, chunk) + point * _floats.nbytes)
            add_chunk(values, centre + chunk * _floats.nbytes, f32(-1))
            if has_low_part:
                add_chunk(values, at(packed, chunk, 1) + point * _floats.nbytes, f32(1))
            for i in unrolled(CHUNK):
                norm += f64(values[i]) * f64(values[i])
            split.to_planes(words, values, CHUNK)
            for plane in unrolled(PLANES):
                halves.put(at(planes, plane, point) + chunk * halves.nbytes, part(words, plane * halves.words))
        norm = sum_over_lanes(norm, PACK_LANES)
        if first == 0:
            _floats.write(norms + point * _floats.size, norm if norm < _LARGEST_NORM else math.nan)

    @device
    def add_chunk(values: Registers, address: int, sign: float) -> None:
        other = registers(CHUNK, f32)
        _floats.load(other, address)
        for i in unrolled(CHUNK):
            values[i] += sign * other[i]

    return pairs_split
