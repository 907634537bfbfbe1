"""Dequantizing a thread's codes in registers, into the half-precision A fragments of a tensor core.

A weight that is rounded to float16 may lie outside its range. One that is too large becomes infinite, and one that is
too small is made infinite or NaN, so its sums are not finite. `Float32Redo` then computes those again.
It also serves the kernels that take zero points off whole sums, where an infinity in `x` would give inf - inf.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i32,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.gemm.quantized.params import LEAST_NORMAL, THREAD_K, VEC_SIZE, DequantTraits, may_underflow
from numbakern.ptx import convert, exact, pairs
from numbakern.ptx.arithmetic import maximum, minimum, reciprocal
from numbakern.ptx.bits import lop3_and_or, prmt
from numbakern.ptx.warp import LANES, lane, shfl, vote_any
from numbakern.quantization.decoder import Decoder, look_up_four
from numbakern.quantization.formats import E2M1, E8M0
from numbakern.quantization.params import CodeTraits, QTensor
from numbakern.quantization.small_floats import MAGIC
from numbakern.quantization.storage import Constant
from numbakern.tiles.accumulator import quad_lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add

PAIRS = THREAD_K // 2
"""The registers that a thread's elements of one row fill, in a K tile."""

_EXPONENT_BITS, _NAN, _MAGNITUDE_BITS = 0x7C007C00, 0x7FFF7FFF, 0x7F7F7F7F
_warp_sum, _shfl_task = Reduction(add, dtypes.FLOAT32), shfl("idx", 3)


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
        if self._traits.in_pairs:
            for group in unrolled(self.decoder.num_scales):
                scale, zero, rest = (
                    (f32(1), zero_point, f32(0)) if self._traits.scale_acc else self._centred(words, group)
                )
                for j in unrolled(self._group_pairs):
                    i = group * self._group_pairs + j
                    halves[i] = self._levels(words, i, zero)
                    if self._levels_gain > self._scale_gain:
                        halves[i] = self._fma(halves[i], self._splat(self._levels_gain), 0)
                    if not self._traits.scale_acc:
                        halves[i] = self._scaled(halves[i], scale * self._scale_gain, rest)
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
                halves[i] = self._scaled(halves[i], self.decoder.affine(words, 0)[0] * self.in_order_gain, f32(0))

    @property
    def in_order_gain(self) -> float:
        return f32(1 if self._float16 else 2.0 ** (133 - 127))

    @device
    def _inflate_tiny_scales(self, words: Registers) -> None:
        """A scale under which levels would lose bits to underflow is made so large that every level but 0 overflows.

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
    def _centred(self, words: Registers, group: int) -> tuple[float, float, float]:
        """A group's values as `(code - zero) * scale + rest`.

        Rounding a minimum to a half would shift the whole group. So most of it becomes a zero point, which is exact.
        """
        scale, rest = self.decoder.affine(words, group)
        if not self.decoder.has_minimum:
            return scale, self.decoder.zero_point(words, group), f32(0)
        nearest = minimum(maximum(-rest * reciprocal(scale), f32(0)), f32((1 << self._bits) - 1))
        zero = exact.add(exact.add(nearest, f32(MAGIC)), f32(-MAGIC))
        return scale, zero, exact.fma(zero, scale, rest)

    @device
    def _levels(self, words: Registers, i: int, zero_point: float) -> int:
        """Pair `i` of the levels, divided by `_levels_gain`."""
        if self._e2m1:
            return self._convert_e2m1(words[i >> 2] >> 4 * (i & 2), 4 * (i & 1))
        if self.decoder.format.codebook:
            return self._convert_bytes(look_up_four(words[i >> 2] >> 8 * (i & 2)), 0x4140 + 0x202 * (i & 1), f32(0x80))
        if self._bits == 8:
            flip, zero = (0, zero_point) if self.decoder.format.has_zero_points else (0x80808080, f32(0x80))
            return self._convert_bytes(words[i >> 1] ^ flip, 0x4140 + 0x202 * (i & 1), zero)
        if self.decoder.format.high_bits:
            codes = self.decoder.join_planes(words, i >> 3, i & 3)
            return self._convert_bytes(codes, 0x4140 + 0x202 * (i >> 2 & 1), zero_point)
        return self._convert_masked(words[i // self._traits.pair_distance], i % self._traits.pair_distance, zero_point)

    @device
    def _convert_masked(self, word: int, first: int, zero_point: float) -> int:
        """The `lop3` conversion of FasterTransformer and Marlin.

        Two codes, 16 bits apart, are masked into the mantissas of a magic number. One fma undoes their shift.
        """
        magic, step, room = self._bias_for_bytes()
        shift = first % (room // self._bits) * self._bits
        mask, factor = 0x10001 * ((1 << self._bits) - 1) << shift, f32(1) / f32(1 << shift)
        biased = lop3_and_or(word >> first * self._bits - shift, mask, self._splat(magic))
        offset = -magic * factor - zero_point / self._levels_gain
        return self._fma(biased, self._splat(step * factor), self._splat(offset))

    @device
    def _bias_for_bytes(self) -> tuple[float, float, int]:
        """The magic number, the factor that makes its last place a level, and the bits that it has room for."""
        return (f32(0), f32(2.0**127), 8) if self._levels_gain > 1 else (self._magic, f32(1), self._mantissa)

    @device
    def _convert_bytes(self, word: int, selector: int, zero_point: float) -> int:
        """Two of a word's bytes become the low bytes of the magic number."""
        magic, step, _ = self._bias_for_bytes()
        biased = prmt(word, self._splat(magic) >> 8, selector)
        return self._fma(biased, self._splat(step), self._splat(-magic - zero_point / self._levels_gain))

    @device
    def _convert_e2m1(self, word: int, shift: int) -> int:
        """A code's sign goes to a half's, and its other bits to the end of the exponent and the start of the mantissa.

        That half is the level times the least normal number, as 0.5 is subnormal in both. In bfloat16 the two
        places are far enough apart for one multiplication to make both copies.
        """
        if self._float16:
            bits = lop3_and_or(word << 9 - shift, 0x0E000E00, word << 12 - shift & 0x80008000)
        else:
            bits = u32(word & 0x000F000F << shift) * u32(0x1040 >> shift) & 0x81C081C0
        return self._fma(bits, self._splat(self._e2m1_gain), 0)

    @device
    def _scaled(self, levels: int, scale: float, rest: float) -> int:
        """What a half drops of the scale is applied apart, so that a value is in effect rounded once."""
        high, addend = self._splat(scale), self._splat(rest)
        if not self._exact_scales:
            addend = self._fma(levels, self._splat(scale - self._unpack(high)[0]), addend)
        return self._fma(levels, high, addend)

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
        return f32(LEAST_NORMAL / (1 if self.traits.in_pairs else max(self.traits.codes.format.largest, 1)))

    @property
    def _group_pairs(self) -> int:
        return self.decoder.scale_vec_size // 2

    @property
    def _scale_gain(self) -> float:
        """The part of `_levels_gain` that the scale makes up for. That of float32 may not have the range."""
        format = self.traits.codes.format
        small = format.bits in (4, 8) and format.scale in (dtypes.FLOAT16, dtypes.UINT8, dtypes.INT8)
        return self.in_order_gain if small and not self.traits.scale_acc else f32(1)

    @property
    def _levels_gain(self) -> float:
        """bfloat16 takes codes as subnormal numbers where they need 8 bits, or where that costs nothing."""
        return self.in_order_gain if self._bits == 8 or self.traits.codes.format.codebook else self._scale_gain

    @property
    def _exact_scales(self) -> bool:
        format = self.traits.codes.format
        return format.scale in (self.traits.dtype, E8M0, dtypes.FP8_E4M3) and not format.global_scale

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
    """Computes sums again from global memory, and rounds no weight."""

    codes: CodeTraits | None
    dtype: DType
    read_x: Callable[[Any, int, int], float] | None = None
    """`read_x(x, m, k)` gives one element. Without it, `x` is a matrix of `dtype`."""
    count: int = 1
    locate: Callable[[Any, int], tuple[int, int, bool]] | None = None
    """`locate(place, i)` gives the rows of `x` and `w` of one of a thread's `count` sums, and whether those exist."""

    @property
    def needed(self) -> bool:
        return self.codes is not None

    @device
    def recompute_all(self, acc: Registers, x: Any, w: QTensor, place: Any, k_begin: int, k_end: int) -> None:
        """`recompute` for all a thread's sums. Each moves through `acc[0]` in turn, since an index must be constant."""
        checksum = f32(0)
        for i in unrolled(self.count):
            checksum += acc[i]
        if vote_any(not math.isfinite(checksum)):
            for index in range(self.count):
                m, n, exists = self.locate(place, index)  # type: ignore[misc]
                value = self.recompute(acc[0] if exists else f32(0), x, w, m, n, k_begin, k_end)
                for j in unrolled(self.count - 1):
                    acc[j] = acc[j + 1]
                acc[self.count - 1] = value

    @device
    def recompute(self, value: float, x: Any, w: QTensor, m: int, n: int, k_begin: int, k_end: int) -> float:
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
    def _dot(self, x: Any, w: QTensor, m: int, n: int, k0: int, k_end: int) -> float:
        """A NaN ends it early."""
        acc, words, values = f32(0), registers(self._decoder.words, u32), registers(VEC_SIZE, f32)
        while k0 < k_end and not vote_any(acc != acc):
            k, k0 = i32(k0 + lane() * VEC_SIZE), i32(k0 + LANES * VEC_SIZE)
            if k < k_end:
                self._decoder.fetch(words, w, n, k)
                self._decoder.decode(values, words, w, k)
                for i in unrolled(VEC_SIZE):
                    acc += values[i] * (self._read(x, m, k + i) if k + i < k_end else f32(0))
        return _warp_sum.in_warp(acc)

    @property
    def _decoder(self) -> Decoder:
        assert self.codes is not None
        return Decoder(self.codes)

    @cached_property
    def _read(self) -> Callable[[Any, int, int], float]:
        element = Elements(self.dtype)
        return self.read_x or device(lambda x, m, k: element.read(at(x, m, k)))
