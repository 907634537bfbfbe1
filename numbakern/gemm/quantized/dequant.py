"""Dequantizing a thread's codes in registers, into the half-precision A fragments of a tensor core.

A weight that is rounded to float16 may lie outside its range. One that is too large becomes infinite, and one that is
too small is made infinite or NaN, so its sums are not finite. `Float32Redo` then computes those again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import Tensor2
from numbakern.gemm.quantized.params import LEAST_NORMAL, THREAD_K, VEC_SIZE, DequantTraits, may_underflow
from numbakern.ptx import convert, pairs
from numbakern.ptx.bits import lop3_and_or, prmt
from numbakern.ptx.warp import LANES, lane, shfl, vote_any
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.formats import E2M1, E8M0
from numbakern.quantization.params import CodeTraits, QTensor
from numbakern.quantization.storage import Constant
from numbakern.tiles.accumulator import quad_lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add

PAIRS = THREAD_K // 2
"""The registers that a thread's elements of one row fill, in a K tile."""

_EXPONENT_BITS, _NAN, _MAGNITUDE_BITS = 0x7C007C00, 0x7FFF7FFF, 0x7F7F7F7F
_half, _warp_sum, _shfl_task = Elements(dtypes.FLOAT16), Reduction(add, dtypes.FLOAT32), shfl("idx", 3)


@dataclass(frozen=True)
class Dequantizer(Static):
    """Converts a decoder's words to `PAIRS` pairs of halves: the levels with `scale_acc`, and else the values."""

    traits: DequantTraits

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.traits.codes)

    @device
    def dequantize(self, halves: Registers, words: Registers, zero_point: float, w: QTensor, k: int) -> None:
        if self._checks_scales:
            self._inflate_tiny_scales(words)
        if self._traits.pair_distance > 1:
            if self._e2m1:
                self._convert_e2m1_pairs(halves, words)
            else:
                self._convert_pairs(halves, words, zero_point)
            if not self._traits.scale_acc:
                self._scale_pairs(halves, self.decoder.affine(words, 0)[0])
        else:
            values = registers(THREAD_K, f32)
            if self._traits.scale_acc:
                self.decoder.levels(values, words)
            else:
                self.decoder.decode(values, words, w, k)
            for i in unrolled(PAIRS):
                halves[i] = self._pack(values[2 * i], values[2 * i + 1])
        if self._checks_values:
            halves[0] = _NAN if self._underflows(halves, words) & (k < w.columns) else halves[0]

    @device
    def dequantize_in_order(self, halves: Registers, codes: Registers, words: Registers, zero_point: float) -> None:
        """The pairs that wgmma assigns to this thread, from a K tile's `codes`, which have 4 bits and one scale.

        Lane `t` of a quad takes byte `t` of each word. That goes to both halves, and each keeps one code where it lies.
        bfloat16's mantissa is a bit too short for the upper code, so there they are subnormal numbers, whose spacing
        the first normal binade shares. The levels come out divided by `in_order_gain`.
        """
        magic, step = (self._magic, f32(1)) if self._float16 else (f32(0), f32(2.0**127))
        factors, offset = self._pack(step, step / f32(16)), zero_point / self.in_order_gain
        offsets = self._pack(-magic - offset, -magic / f32(16) - offset)
        for i in unrolled(PAIRS):
            biased = lop3_and_or(prmt(codes[i], 0, quad_lane() * 0x1111), 0x00F0000F, self._splat(magic))
            halves[i] = self._fma(biased, factors, offsets)
        if not self._traits.scale_acc:
            self._scale_pairs(halves, self.decoder.affine(words, 0)[0] * self.in_order_gain)

    @property
    def in_order_gain(self) -> float:
        return f32(1 if self._float16 else 2.0 ** (133 - 127))

    @device
    def _inflate_tiny_scales(self, words: Registers) -> None:
        """A scale under which even the largest level would underflow is made so large that every level but 0 overflows.

        Under a power of two, every level is exact from 2⁻²³ on.
        """
        for i in unrolled(self.decoder.num_scales):
            word = words[self._bits + i]
            if self._e8m0:
                words[self._bits + i] = 254 if word < 127 - 23 else word
            else:
                scale = abs(reinterpret(word, f32))
                words[self._bits + i] = 254 << 23 if (scale < self._least_scale) & (scale > f32(0)) else word

    @device
    def _underflows(self, halves: Registers, words: Registers) -> bool:
        """Whether no value is a normal float16, though the levels are not all 0. Those of fp8 may all be small."""
        codes, exponents = u32(0), u32(0)
        for i in unrolled(self._bits):
            codes = u32(codes | words[i])
        for i in unrolled(PAIRS):
            exponents = u32(exponents | halves[i])
        return (exponents & _EXPONENT_BITS == 0) & (codes & _MAGNITUDE_BITS != 0)

    @device
    def _convert_pairs(self, halves: Registers, words: Registers, zero_point: float) -> None:
        """The `lop3` conversion of FasterTransformer and Marlin.

        Two codes, 16 bits apart, are masked into the mantissas of a magic number. One fma undoes their shift.
        """
        for i in unrolled(PAIRS):
            first = i % self._traits.pair_distance
            shift = first % (self._mantissa // self._bits) * self._bits
            word = words[i // self._traits.pair_distance] >> first * self._bits - shift
            biased = lop3_and_or(word, 0x10001 * ((1 << self._bits) - 1) << shift, self._splat(self._magic))
            factor = f32(1) / f32(1 << shift)
            offset = -self._magic * factor - zero_point
            halves[i] = self._fma(biased, self._splat(factor), self._splat(offset))

    @device
    def _convert_e2m1_pairs(self, halves: Registers, words: Registers) -> None:
        """A code's sign goes to a half's, and its other bits to the end of the exponent and the start of the mantissa.

        That half is the level times the least normal number, as 0.5 is subnormal in both. In bfloat16 the two
        places are far enough apart for one multiplication to make both copies.
        """
        for i in unrolled(PAIRS):
            word, shift = words[i >> 2] >> 4 * (i & 2), 4 * (i & 1)
            if self._float16:
                bits = lop3_and_or(word << 9 - shift, 0x0E000E00, word << 12 - shift & 0x80008000)
            else:
                bits = u32(word & 0x000F000F << shift) * u32(0x1040 >> shift) & 0x81C081C0
            halves[i] = self._fma(bits, self._splat(self._e2m1_gain), 0)

    @device
    def _scale_pairs(self, halves: Registers, scale: float) -> None:
        """What a half drops of the scale is applied apart, so that a value is in effect rounded once."""
        high = self._splat(scale)
        low = self._splat(scale - self._unpack(high)[0])
        for i in unrolled(PAIRS):
            halves[i] = self._fma(halves[i], high, 0 if self._exact_scales else self._fma(halves[i], low, 0))

    @device
    def _splat(self, value: float) -> int:
        return self._pack(value, value)

    @property
    def _traits(self) -> Any:
        return Constant(self.traits)

    @property
    def _float16(self) -> bool:
        return self.traits.dtype == dtypes.FLOAT16

    @property
    def _checks_values(self) -> bool:
        return self.traits.redo is not None and self.traits.codes.format.code in (dtypes.FP8_E4M3, dtypes.FP8_E5M2)

    @property
    def _checks_scales(self) -> bool:
        return self.traits.redo is not None and may_underflow(self.traits.codes.format) and not self._checks_values

    @property
    def _e8m0(self) -> bool:
        return self.traits.codes.format.scale == E8M0

    @property
    def _e2m1(self) -> bool:
        return self.traits.codes.format.code == E2M1

    @property
    def _e2m1_gain(self) -> float:
        return f32(2.0 ** (14 if self._float16 else 126))

    @property
    def _least_scale(self) -> float:
        return f32(LEAST_NORMAL / max(self.traits.codes.format.largest, 1))

    @property
    def _exact_scales(self) -> bool:
        return self.traits.codes.format.scale in (self.traits.dtype, E8M0)

    @property
    def _bits(self) -> int:
        return self.traits.bits

    @property
    def _mantissa(self) -> int:
        return 10 if self._float16 else 7

    @property
    def _magic(self) -> float:
        return f32(1 << self._mantissa)

    @property
    def _pack(self) -> Callable[[float, float], int]:
        return convert.pack_float16 if self._float16 else convert.pack_bfloat16

    @property
    def _unpack(self) -> Callable[[int], tuple[float, float]]:
        return convert.unpack_float16 if self._float16 else convert.unpack_bfloat16

    @property
    def _fma(self) -> Callable[[int, int, int], int]:
        return pairs.fma(self.traits.dtype)


@dataclass(frozen=True)
class Float32Redo(Static):
    """Computes sums again from global memory, where `x` is float16, and rounds no weight."""

    codes: CodeTraits | None

    @device
    def mended(self, value: float, x: Tensor2, w: QTensor, m: int, n: int, k_begin: int, k_end: int) -> float:
        """`value` if it is finite, and else `x[m] @ w[n]` over that part of K. The whole warp takes each in turn."""
        mine, task = registers(3, i32), registers(3, i32)
        mine[0], mine[1], mine[2] = not math.isfinite(value), m, n
        if vote_any(mine[0] != 0):
            for owner in range(LANES):
                _shfl_task(task, mine, owner)
                if task[0]:
                    dot = self._dot(x, w, task[1], task[2], i32(k_begin), i32(k_end))
                    value = dot if lane() == owner else value
        return value

    @device
    def _dot(self, x: Tensor2, w: QTensor, m: int, n: int, k0: int, k_end: int) -> float:
        """A NaN ends it early."""
        acc, words, values = f32(0), registers(self._decoder.words, u32), registers(VEC_SIZE, f32)
        while k0 < k_end and not vote_any(acc != acc):
            k, k0 = i32(k0 + lane() * VEC_SIZE), i32(k0 + LANES * VEC_SIZE)
            if k < k_end:
                self._decoder.fetch(words, w, n, k)
                self._decoder.decode(values, words, w, k)
                for i in unrolled(VEC_SIZE):
                    acc += values[i] * (_half.read(at(x, m, k + i)) if k + i < k_end else f32(0))
        return _warp_sum.in_warp(acc)

    @property
    def _decoder(self) -> Decoder:
        assert self.codes is not None
        return Decoder(self.codes)
