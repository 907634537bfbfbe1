"""The kernels that lay out points for `cdist` and `kernel_sum`. Eight lanes share a point, and take its chunks in turn.

    pack:    p = the point in float32 or float64, or p / ‖p‖ for the cosine      [chunks, parts, points, CHUNK]
    centre:  c = the median of 32 evenly spaced points of y, in each coordinate  [D]
    split:   p - c as the bfloat16 planes of tiles/split.py, and ‖p - c‖²        [planes, points, D]

A median ignores outliers, infinities and NaN. It is also one of the coordinates, so whole numbers stay whole.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import BFLOAT16, FLOAT32, FLOAT64
from numbakern.compiler.language import Registers, at, device, f32, f64, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.gemm.pairwise.params import CHUNK, PACK_LANES, PACK_THREADS, PLANES, Metric, PackConfig
from numbakern.ptx.warp import LANES, lane, shfl_idx
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add, larger
from numbakern.tiles.split import TINY, Split

_LARGEST_NORM = 2.0**124
"""Below it, no step of ‖x‖² - 2 x·y + ‖y‖² overflows."""
_sum, _max = (Reduction(combine, FLOAT64, PACK_LANES) for combine in (add, larger))
_floats = Elements(FLOAT32, CHUNK)


@device
def _point_and_chunk() -> tuple[int, int]:
    """A thread's point, and the first of its chunks."""
    thread = cuda.blockIdx.x * PACK_THREADS + cuda.threadIdx.x
    return i32(thread // PACK_LANES), i32(thread & PACK_LANES - 1)


def build_pack(config: PackConfig) -> Any:
    source, vector = Elements(config.source), Elements(config.metric.dtype, CHUNK)
    cosine, parts = config.metric.name == "cosine", config.metric.parts

    @cuda.jit(launch_bounds=PACK_THREADS)
    def pairs_pack(points: Tensor2, packed: Tensor2, count: I32, padded: I32, d: I32, chunks: I32) -> None:
        point, chunk = _point_and_chunk()
        row, values = min(point, count - 1), registers(CHUNK, vector.value)
        largest, norm = 1.0, 1.0
        if cosine:
            largest, norm = length(points, row, chunk, d)
        while chunk < chunks and point < padded:
            wide = registers(CHUNK, f64)
            for i in unrolled(CHUNK):
                wide[i] = f64(source.read(at(points, row, CHUNK * chunk + i))) if CHUNK * chunk + i < d else 0.0
                if cosine:
                    wide[i] = wide[i] / largest / norm
            for which in unrolled(parts):
                for i in unrolled(CHUNK):
                    values[i] = wide[i]
                    wide[i] -= values[i]
                vector.store(at(packed, chunk, which) + point * vector.nbytes, values)
            chunk = i32(chunk + PACK_LANES)

    @device
    def length(points: Tensor2, row: int, first: int, d: int) -> tuple[float, float]:
        """A point's norm as two factors, so that no square overflows."""
        largest, squares = 0.0, 0.0
        for k in range(first, d, PACK_LANES):
            largest = larger(largest, abs(f64(source.read(at(points, row, k)))))
        largest = _max.in_warp(largest)
        for k in range(first, d, PACK_LANES):
            scaled = f64(source.read(at(points, row, k))) / largest
            squares += scaled * scaled
        return largest, math.sqrt(_sum.in_warp(squares))

    return pairs_pack


def build_centre(config: None) -> Any:
    @cuda.jit(launch_bounds=LANES)
    def pairs_centre(packed: Tensor2, centre: Address, count: I32) -> None:
        """A warp takes one chunk, and each lane one point, whose rank it counts."""
        chunk, values = cuda.blockIdx.x, registers(CHUNK, f32)
        _floats.load(values, at(packed, chunk) + lane() * count // LANES * _floats.nbytes)
        for i in unrolled(CHUNK):
            value, rank = values[i] if math.isfinite(values[i]) else f32(0), 0
            for other in range(LANES):
                theirs = shfl_idx(value, other)
                rank += (theirs < value) | ((theirs == value) & (other < lane()))
            if rank == LANES // 2:
                _floats.write(centre + (CHUNK * chunk + i) * _floats.size, value)

    return pairs_centre


def build_split(metric: Metric) -> Any:
    split, halves = Split(PLANES), Elements(BFLOAT16, CHUNK)
    dot, has_low_part = metric.name == "dot", metric.parts == 2

    @cuda.jit(launch_bounds=PACK_THREADS)
    def pairs_split(packed: Tensor2, centre: Address, planes: Tensor2, norms: Address, chunks: I32) -> None:
        """A product is not centred, and its "norm" is 0 unless a coordinate is too small to split."""
        point, first = _point_and_chunk()
        norm, values, words = 0.0, registers(CHUNK, f32), registers(PLANES * halves.words, u32)
        for chunk in range(first, chunks, PACK_LANES):
            _floats.load(values, at(packed, chunk) + point * _floats.nbytes)
            if not dot:
                add_chunk(values, centre + chunk * _floats.nbytes, f32(-1))
            if has_low_part:
                add_chunk(values, at(packed, chunk, 1) + point * _floats.nbytes, f32(1))
            for i in unrolled(CHUNK):
                if dot:
                    norm = math.nan if f32(0) < abs(values[i]) < f32(TINY) else norm
                else:
                    norm += f64(values[i]) * f64(values[i])
            split.to_planes(words, values, CHUNK)
            for plane in unrolled(PLANES):
                halves.put(at(planes, plane, point) + chunk * halves.nbytes, part(words, plane * halves.words))
        norm = _sum.in_warp(norm)
        if first == 0:
            _floats.write(norms + point * _floats.size, norm if norm < _LARGEST_NORM else math.nan)

    @device
    def add_chunk(values: Registers, address: int, sign: float) -> None:
        other = registers(CHUNK, f32)
        _floats.load(other, address)
        for i in unrolled(CHUNK):
            values[i] += sign * other[i]

    return pairs_split
