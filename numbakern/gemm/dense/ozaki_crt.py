"""The last step of Ozaki scheme II: each integer from its 16 residues by the Chinese remainder theorem, in 128 bits.

The moduli are taken in pairs p and q, with residues r and s. Then, with inverses modulo p and modulo q,

    t = r * (P / p)⁻¹ * q + s * (P / q)⁻¹ * p                  under 2²⁵, by one `dp2a`
    X = sum of t * P / (p q), less the nearest multiple of P   modulo 2¹²⁸, which holds any |X| < P / 2
    result[m, n] = epilogue(X * 2^(e[m] + e[n]))               X is exact, and is rounded once

Each thread takes 4 neighbours in a row. It skips flagged strips, and what is above a symmetric panel's diagonal.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, UINT32
from numbakern.compiler.language import Registers, at, device, f64, i32, i64, registers, reinterpret, u32, u64, unrolled
from numbakern.compiler.parameters import Tensor3
from numbakern.gemm.dense.bf16x6_guards import is_flagged
from numbakern.gemm.dense.bf16x6_plans import Flags
from numbakern.gemm.dense.ozaki_plans import CRT_COLUMNS, CRT_THREADS, MODULI, RowScales
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx.arithmetic import divide, dp2a_high, dp2a_low, mad_wide_unsigned, mul_hi
from numbakern.ptx.bits import clz64, prmt, shr64
from numbakern.tiles.elements import Elements

_P, _PAIRS = math.prod(MODULI), tuple(zip(MODULI[::2], MODULI[1::2], strict=True))
_PLANES, _PAIR_COUNT, _LIMBS = len(MODULI), len(_PAIRS), 4


def _limbs(value: int) -> tuple[int, ...]:
    return tuple(value >> 32 * limb & 0xFFFFFFFF for limb in range(_LIMBS))


_COEFFICIENTS = tuple(pow(_P // p, -1, p) * q | pow(_P // q, -1, q) * p << 16 for p, q in _PAIRS)
_COFACTORS, _MINUS_P = tuple(limb for p, q in _PAIRS for limb in _limbs(_P // (p * q))), _limbs(-_P)
_RECIPROCAL = (1 << 156) // _P

_WORD, _EXPONENTS = Elements(UINT32), Elements(INT32, CRT_COLUMNS)


def build(config: EpilogueConfig) -> Any:
    epilogue = Epilogue(config, CRT_COLUMNS)

    @cuda.jit(launch_bounds=CRT_THREADS)
    def ozaki_crt(out: EpilogueParams, residues: Tensor3, a: RowScales, b: RowScales, flags: Flags) -> None:
        batch, index = cuda.blockIdx.y, cuda.blockIdx.x * CRT_THREADS + cuda.threadIdx.x
        row, vector = divide(index, (out.n + CRT_COLUMNS - 1) // CRT_COLUMNS)
        column = vector * CRT_COLUMNS
        if row >= out.m or (flags.lower and column > row) or epilogue.is_cancelled(out):
            return

        # Load a word of each plane
        words, exponents = registers(_PLANES, u32), registers(CRT_COLUMNS, i32)
        for plane in unrolled(_PLANES):
            words[plane] = _WORD.read(at(residues, batch, plane, row) + column)
        _EXPONENTS.load(exponents, at(b.exponent, batch, column))
        row_exponent = _EXPONENTS.read(at(a.exponent, batch, row))
        if is_flagged(flags, out, batch, row, column, False):
            return

        # Reconstruct, apply the epilogue and store
        values = registers(CRT_COLUMNS, f64)
        for i in unrolled(CRT_COLUMNS):
            high, low = _integer(words, i)
            values[i] = _to_float64(high, low, row_exponent + exponents[i])
        epilogue.finish(values, out, batch, row, column)

    return ozaki_crt


@device
def _integer(words: Registers, byte: int) -> tuple[int, int]:
    """The high and the low 64 bits of the X whose residues are that byte of each word."""
    sums = registers(_LIMBS, i64)
    for limb in unrolled(_LIMBS):
        sums[limb] = 0
    for pair in unrolled(_PAIR_COUNT):
        interleaved = prmt(words[2 * pair], words[2 * pair + 1], 0x7362 if byte & 2 else 0x5140)
        t = (
            dp2a_high(_COEFFICIENTS[pair], interleaved, 0)
            if byte & 1
            else dp2a_low(_COEFFICIENTS[pair], interleaved, 0)
        )
        for limb in unrolled(_LIMBS):
            sums[limb] = mad_wide_unsigned(sums[limb], t, _COFACTORS[_LIMBS * pair + limb])

    # Subtract the nearest multiple of P, and carry. The sum is under 2¹³⁸, and its bits from 108 up choose the multiple
    multiple, carry = mul_hi(sums[3] + (sums[2] >> 32) >> 12, _RECIPROCAL) + (1 << 15) >> 16, i64(0)
    for limb in unrolled(_LIMBS):
        sums[limb] = mad_wide_unsigned(sums[limb], multiple, _MINUS_P[limb]) + carry
        carry = sums[limb] >> 32
    return sums[3] << 32 | sums[2] & 0xFFFFFFFF, sums[1] << 32 | sums[0] & 0xFFFFFFFF


@device
def _to_float64(high: int, low: int, exponent: int) -> float:
    """A signed integer of 128 bits times 2^`exponent`, rounded to nearest. The result must be normal or zero."""
    sign = high & -(1 << 63)
    if sign:
        high, low = ~high + (low == 0), -low
    if high == 0:
        high, low, exponent = low, i64(0), exponent - 64

    # The leading 64 bits, with a sticky bit for the rest, round as the whole does
    zeros = clz64(high | 1)
    leading = high << zeros | shr64(low, 64 - zeros) | (low << zeros != 0)
    bits = reinterpret(f64(u64(leading)), i64) + (i64(exponent + 64 - zeros) << 52) | sign
    return reinterpret(bits if high else i64(0), f64)
