"""Ozaki scheme II's split of an operand, in two launches. The first finds each row's scale, a power of two.

    e = the least integer with ‖x‖₂ < 2^(e + 62),    weight = max(‖x‖₁ / 8, 4 ‖x‖₂) / 2^e
    inexact = some element has a bit below 2^e

A block takes 8 rows, with 64 threads to each. The norms are upper bounds, added up in float32 from the elements' high
words. As in an online softmax, each thread's sums are relative to the largest exponent that it has met.

The second rounds the elements to integers, and stores those as planes of int8.

    X = round(x / 2^e),    residues[i] = X mod p[i], from -128 to 127
    magnitudes = min(floor(|x| / 2^(e + step)), 127)

A block takes 16 rows by 128 of K. A thread loads 8 elements that lie 16 apart, and stores their bytes side by side.
That permutes K, but alike in both operands, and so any layout is read and written in whole sectors.
Rows and K past the operand's edges become zeros.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, INT64, UINT32
from numbakern.compiler.language import Registers, at, device, f32, i32, i64, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor2, Tensor3
from numbakern.gemm.dense.ozaki_plans import (
    MODULI,
    NORM_BITS,
    NORMS_LAYOUT,
    NORMS_ROW_THREADS,
    NORMS_ROWS,
    RESIDUES_K,
    RESIDUES_ROW_THREADS,
    RESIDUES_ROWS,
    RowScales,
)
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import divide, dp4a, power_of_two
from numbakern.ptx.bits import clz64, prmt, shr64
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


def build_norms(config: None) -> Any:
    smem = SharedMemory(NORMS_LAYOUT)

    @cuda.jit(launch_bounds=NORMS_ROWS * NORMS_ROW_THREADS)
    def ozaki_norms(scales: RowScales, x: Tensor3, rows: I32, k: I32, interleave: I32) -> None:
        batch, row0 = cuda.blockIdx.y, cuda.blockIdx.x * NORMS_ROWS
        row, first_k = _thread_coordinates(NORMS_ROW_THREADS, interleave)

        # Each thread adds up every 64th element of its row
        top, lowest, norm1, squares = i32(0), i32(_NOT_FINITE), f32(0), f32(0)
        k0, k_end = first_k, k if row0 + row < rows else i32(0)
        while k0 < k_end:
            bits, keys, new_top = registers(_LOADS, i64), registers(_LOADS, i32), top
            _load_strided(bits, _LOADS, at(x, batch, row0 + row, k0), x.strides[2], NORMS_ROW_THREADS, i32(k_end - k0))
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
def _thread_coordinates(row_threads: int, interleave: int) -> tuple[int, int]:
    """A thread's row in its block, and its first k. Neighbouring threads take 2^`interleave` rows, and then K."""
    group, row = cuda.threadIdx.x >> interleave, cuda.threadIdx.x & (1 << interleave) - 1
    return i32((group // row_threads << interleave) + row), i32(group & row_threads - 1)


@device
def _load_strided(bits: Registers, count: int, address: int, k_stride: int, step: int, k_left: int) -> None:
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


_COUNT = RESIDUES_K // RESIDUES_ROW_THREADS
_BYTES = Elements(UINT32, _COUNT // 4)

_PLANES = len(MODULI)
_LOW_PLACES, _HIGH_PLACES = (
    tuple(int.from_bytes(bytes(256**i % p for i in places), "little") for p in MODULI)
    for places in (range(4), range(4, 8))
)
_OFFSETS = tuple(-(2**63) % p for p in MODULI)
_INVERSES, _COMPLEMENTS = tuple(f32(1 / p) for p in MODULI), tuple(f32(256 - p) for p in MODULI)


def build_residues(config: None) -> Any:
    @cuda.jit(launch_bounds=RESIDUES_ROWS * RESIDUES_ROW_THREADS)
    def ozaki_residues(
        residues: Tensor3,
        magnitudes: Tensor2,
        scales: RowScales,
        x: Tensor3,
        rows: I32,
        k: I32,
        interleave: I32,
        step: I32,
    ) -> None:
        # Load
        batch, (tile_m, tile_k) = cuda.blockIdx.y, divide(cuda.blockIdx.x, (k + RESIDUES_K - 1) // RESIDUES_K)
        row, first_k = _thread_coordinates(RESIDUES_ROW_THREADS, interleave)
        row, k0 = tile_m * RESIDUES_ROWS + row, tile_k * RESIDUES_K
        bits, k_left = registers(_COUNT, i64), i32(k - k0 - first_k if row < rows else 0)
        _load_strided(bits, _COUNT, at(x, batch, row, k0 + first_k), x.strides[2], RESIDUES_ROW_THREADS, k_left)
        exponent = _INT.read(at(scales.exponent, batch, row))

        # Round to integers, by shifting each significand. They are kept as X + 2⁶³, which is unsigned
        low, high, sizes = registers(_COUNT, u32), registers(_COUNT, u32), registers(_COUNT, u32)
        for i in unrolled(_COUNT):
            biased = i32(bits[i] >> 52 & 0x7FF)
            significand = bits[i] << 11 & 0x7FFFFFFFFFFFFFFF | i64(biased != 0) << 63
            shift = i32(exponent + 1086 - max(biased, i32(1)))
            doubled = shr64(significand, shift - 1)
            size = shr64(doubled + 1, 1)
            whole = -size if bits[i] < 0 else size
            low[i], high[i] = u32(whole), u32(whole >> 32) ^ u32(0x80000000)
            sizes[i] = min(i32(doubled >> 32) >> step - 31, 127)

        # Store the planes
        column = k0 + _COUNT * first_k
        _store_low_bytes(at(magnitudes, batch, row) + column, sizes)
        _store_low_bytes(at(residues, batch, 0, row) + column, low)  # the first modulus is 256
        for plane in unrolled(_PLANES - 1):
            words = registers(_COUNT, u32)
            for i in unrolled(_COUNT):
                words[i] = _residue(low[i], high[i], plane + 1)
            _store_low_bytes(at(residues, batch, plane + 1, row) + column, words)

    return ozaki_residues


@device
def _residue(low: int, high: int, plane: int) -> int:
    """A word whose low byte is the residue of X that is nearest to 0, given the words of X + 2⁶³."""
    # The bytes, each times the residue of its place value, add up to a t under 2²⁰ that is congruent to X
    t = reinterpret(dp4a(high, _HIGH_PLACES[plane], dp4a(low, _LOW_PLACES[plane], _OFFSETS[plane])), f32)
    # As a subnormal float32, t counts in units of 2⁻¹⁴⁹, so a multiplication rounds t / p to an integer
    quotient = exact.multiply(t, _INVERSES[plane])
    return reinterpret(exact.fma(quotient, _COMPLEMENTS[plane], t), u32)


@device
def _store_low_bytes(address: int, words: Registers) -> None:
    packed = registers(_COUNT // 4, u32)
    for i in unrolled(_COUNT // 4):
        packed[i] = prmt(
            prmt(words[4 * i], words[4 * i + 1], 0x40), prmt(words[4 * i + 2], words[4 * i + 3], 0x40), 0x5410
        )
    _BYTES.store(address, packed)
