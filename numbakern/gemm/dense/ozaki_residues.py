"""The second step of Ozaki scheme II: an operand's elements as integers, and those as planes of int8.

    X = round(x / 2^e),    residues[i] = X mod p[i], from -128 to 127
    magnitudes = min(floor(|x| / 2^(e + step)), 127)

A block takes 16 rows by 128 of K. A thread loads 8 elements that lie 16 apart, and stores their bytes side by side.
That permutes K, but alike in both operands, and so any layout is read and written in whole sectors.
Rows and K past the operand's edges become zeros.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, UINT32
from numbakern.compiler.language import Registers, at, device, f32, i32, i64, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor2, Tensor3
from numbakern.gemm.dense.ozaki_norms import load_strided, thread_coordinates
from numbakern.gemm.dense.ozaki_params import MODULI, RESIDUES_K, RESIDUES_ROW_THREADS, RESIDUES_ROWS, RowScales
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import divide, dp4a
from numbakern.ptx.bits import prmt, shr64
from numbakern.tiles.elements import Elements

_COUNT = RESIDUES_K // RESIDUES_ROW_THREADS
_INT, _BYTES = Elements(INT32), Elements(UINT32, _COUNT // 4)

_PLANES = len(MODULI)
_LOW_PLACES, _HIGH_PLACES = (
    tuple(int.from_bytes(bytes(256**i % p for i in places), "little") for p in MODULI)
    for places in (range(4), range(4, 8))
)
_OFFSETS = tuple(-(2**63) % p for p in MODULI)
_INVERSES, _COMPLEMENTS = tuple(f32(1 / p) for p in MODULI), tuple(f32(256 - p) for p in MODULI)


def build(config: None) -> Any:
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
        row, first_k = thread_coordinates(RESIDUES_ROW_THREADS, interleave)
        row, k0 = tile_m * RESIDUES_ROWS + row, tile_k * RESIDUES_K
        bits, k_left = registers(_COUNT, i64), i32(k - k0 - first_k if row < rows else 0)
        load_strided(bits, _COUNT, at(x, batch, row, k0 + first_k), x.strides[2], RESIDUES_ROW_THREADS, k_left)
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
