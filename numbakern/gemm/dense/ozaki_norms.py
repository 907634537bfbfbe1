"""The first step of Ozaki scheme II: the power of two that scales each row of an operand to integers.

    e = the least integer with ‖x‖₂ < 2^(e + 62),    weight = max(‖x‖₁ / 8, 4 ‖x‖₂) / 2^e
    inexact = some element has a bit below 2^e

A block takes 8 rows, with 64 threads to each. The norms are upper bounds, added up in float32 from the elements' high
words. As in an online softmax, each thread's sums are relative to the largest exponent that it has met.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, INT64
from numbakern.compiler.language import Registers, at, device, f32, i32, i64, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.ozaki_params import NORM_BITS, NORMS_LAYOUT, NORMS_ROW_THREADS, NORMS_ROWS, RowScales
from numbakern.ptx.arithmetic import power_of_two
from numbakern.ptx.bits import clz64
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add, larger
from numbakern.tiles.shared import SharedMemory

_LOADS = 8
_MARGIN = f32(1 + 2**-10)
"""It covers the low words that are left out, and float32's roundings."""
_NOT_FINITE = 1 << 20

_BITS, _INT, _FLOAT, _SUMS = Elements(INT64), Elements(INT32), Elements(FLOAT32), Elements(FLOAT32, 4, "shared")
_LARGEST, _SUM = Reduction(larger, INT32), Reduction(add, FLOAT32)


def build(config: None) -> Any:
    smem = SharedMemory(NORMS_LAYOUT)

    @cuda.jit(launch_bounds=NORMS_ROWS * NORMS_ROW_THREADS)
    def ozaki_norms(scales: RowScales, x: Tensor3, rows: I32, k: I32, interleave: I32) -> None:
        batch, row0 = cuda.blockIdx.y, cuda.blockIdx.x * NORMS_ROWS
        row, first_k = thread_coordinates(NORMS_ROW_THREADS, interleave)

        # Each thread adds up every 64th element of its row
        top, lowest, norm1, squares = i32(0), i32(_NOT_FINITE), f32(0), f32(0)
        k0, k_end = first_k, k if row0 + row < rows else i32(0)
        while k0 < k_end:
            bits, keys, new_top = registers(_LOADS, i64), registers(_LOADS, i32), top
            load_strided(bits, _LOADS, at(x, batch, row0 + row, k0), x.strides[2], NORMS_ROW_THREADS, i32(k_end - k0))
            for i in unrolled(_LOADS):
                keys[i] = bits[i] >> 32 & 0x7FFFFFFF | (i32(bits[i]) != 0)  # only that of a zero is 0
                new_top = max(new_top, keys[i])
                lowest = min(lowest, _lowest_bit(bits[i]) if keys[i] != 0 else lowest)
            factor = _rescaling(top, new_top)
            top, norm1, squares = new_top, norm1 * factor, squares * factor * factor
            for i in unrolled(_LOADS):
                size = reinterpret(i32(max(i32(keys[i] - (top & 0x7FF00000) + (127 << 20)), i32(0)) << 3), f32)
                norm1, squares = norm1 + size, squares + size * size
            k0 = i32(k0 + _LOADS * NORMS_ROW_THREADS)
        sums = registers(4, f32)
        sums[0], sums[1], sums[2], sums[3] = reinterpret(top, f32), norm1, squares, reinterpret(lowest, f32)
        _SUMS.store(smem.sums() + _SUMS.nbytes * (row * NORMS_ROW_THREADS + first_k), sums)
        cuda.syncthreads()

        # One warp combines the sums of each row
        if warp() < NORMS_ROWS:
            address, others = smem.sums() + _SUMS.nbytes * (warp() * NORMS_ROW_THREADS + lane()), registers(4, f32)
            _SUMS.load(sums, address)
            _SUMS.load(others, address + _SUMS.nbytes * LANES)
            top = _LARGEST.in_warp(max(reinterpret(sums[0], i32), reinterpret(others[0], i32)))
            lowest = -_LARGEST.in_warp(i32(-min(reinterpret(sums[3], i32), reinterpret(others[3], i32))))
            u, v = _rescaling(reinterpret(sums[0], i32), top), _rescaling(reinterpret(others[0], i32), top)
            norm1 = _MARGIN * _SUM.in_warp(u * sums[1] + v * others[1])
            norm2 = _MARGIN * f32(math.sqrt(_SUM.in_warp(u * u * sums[2] + v * v * others[2])))

            # Choose the exponent
            shift = NORM_BITS - 1 - ((reinterpret(norm2, i32) >> 23) - 127)
            exponent = i32((top >> 20) - 1023 - shift if top < 0x7FF00000 else _NOT_FINITE)
            weight = max(f32(0.125) * norm1, f32(4) * norm2) * power_of_two(127 + shift)
            if lane() == 0:
                _INT.write(at(scales.exponent, batch, row0 + warp()), exponent if top != 0 else i32(0))
                _FLOAT.write(at(scales.weight, batch, row0 + warp()), weight if top != 0 else f32(0))
                _INT.write(at(scales.inexact, batch, row0 + warp()), lowest < exponent)

    return ozaki_norms


@device
def thread_coordinates(row_threads: int, interleave: int) -> tuple[int, int]:
    """A thread's row in its block, and its first k. Neighbouring threads take 2^`interleave` rows, and then K."""
    group, row = cuda.threadIdx.x >> interleave, cuda.threadIdx.x & (1 << interleave) - 1
    return i32((group // row_threads << interleave) + row), i32(group & row_threads - 1)


@device
def load_strided(bits: Registers, count: int, address: int, k_stride: int, step: int, k_left: int) -> None:
    """Load the bits of `count` float64 that lie `step` apart along K. From `k_left` on they are zeros."""
    for i in unrolled(count):
        bits[i] = 0
        if i * step < k_left:
            bits[i] = _BITS.read(address + i * step * k_stride)


@device
def _lowest_bit(bits: int) -> int:
    """The exponent of the last bit that is set in a float64 other than zero."""
    significand = bits | 1 << 52
    return i32(max(i32(bits >> 52 & 0x7FF), i32(1)) - 1075 + 63 - clz64(significand & -significand))


@device
def _rescaling(old_top: int, new_top: int) -> float:
    """The factor that takes a sum from one high word's exponent to that of a larger one."""
    return power_of_two(max(i32(127 + (old_top >> 20) - (new_top >> 20)), i32(0)))
