"""The overlap of each pair of tokens, as a symmetric matrix in strips of `TILE` columns with zeros past its ends."""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import f32, i32, i64, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import token_at
from numbakern.scans.wide.backward.plans.quadratic import OVERLAP_DEPTH, OVERLAP_PITCH, TILE
from numbakern.tiles.elements import Elements, fill

_RUN, _LOADS, _ROW_BYTES = 4, OVERLAP_DEPTH // TILE, OVERLAP_PITCH * 4
_NUMBERS, _SHARED = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, _RUN, "shared")


def build(dtype: DType) -> Any:
    sources = Elements(dtype)

    @cuda.jit(launch_bounds=TILE * TILE)
    def token_overlaps(
        overlaps: Address, dy: TokenTensor, v: TokenTensor, length: I32, heads: I32, values: I32
    ) -> None:
        tiles = divide(length + TILE - 1, TILE)[0]
        rest, earlier = divide(cuda.blockIdx.x, tiles)
        matrix, later = divide(rest, tiles)
        if earlier > later:
            return
        batch, head = divide(matrix, heads)
        row, column = divide(cuda.threadIdx.x, TILE)
        dy_at = token_at(dy, batch, min(later * TILE + row, length - 1), head, 0)
        v_at = token_at(v, batch, min(earlier * TILE + row, length - 1), head, 0)
        rows, columns = shared_memory(), shared_memory() + TILE * _ROW_BYTES

        loaded, sums = registers(2 * _LOADS, f32), registers(_RUN, f32)
        left, right = registers(_RUN, f32), registers(_RUN, f32)
        fill(sums, _RUN, 0)
        first = i32(0)
        while first < values:
            for i in unrolled(_LOADS):
                value = min(first + i * TILE + column, values - 1)
                loaded[2 * i] = sources.read(dy_at + value * dy.channel_stride)
                loaded[2 * i + 1] = sources.read(v_at + value * v.channel_stride)
            for i in unrolled(_LOADS):
                inside, place = first + i * TILE + column < values, row * _ROW_BYTES + (i * TILE + column) * 4
                _SHARED.write(rows + place, loaded[2 * i] if inside else f32(0))
                _SHARED.write(columns + place, loaded[2 * i + 1] if inside else f32(0))
            cuda.syncthreads()
            for i in unrolled(OVERLAP_DEPTH // _RUN):
                _SHARED.load(left, rows + row * _ROW_BYTES + i * _SHARED.nbytes)
                _SHARED.load(right, columns + column * _ROW_BYTES + i * _SHARED.nbytes)
                for k in unrolled(_RUN):
                    sums[k] += left[k] * right[k]
            cuda.syncthreads()
            first = i32(first + OVERLAP_DEPTH)

        t, s, strips = later * TILE + row, earlier * TILE + column, i64(matrix) * tiles
        total = (sums[0] + sums[1]) + (sums[2] + sums[3]) if s < t and t < length else f32(0)
        if s <= t:
            _NUMBERS.write(overlaps + (((strips + earlier) * tiles * TILE + t) * TILE + column) * 4, total)
        if s < t:
            _NUMBERS.write(overlaps + (((strips + later) * tiles * TILE + s) * TILE + row) * 4, total)

    return token_overlaps
