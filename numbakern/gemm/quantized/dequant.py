"""Dequantizing a thread's codes in registers, into the half-precision A fragments of a tensor core."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, registers, unrolled
from numbakern.gemm.quantized.params import THREAD_K, DequantTraits
from numbakern.ptx import convert, pairs
from numbakern.ptx.bits import lop3_and_or
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import QTensor
from numbakern.quantization.storage import Constant

PAIRS = THREAD_K // 2
"""The registers that a thread's elements of one row fill, in a K tile."""


@dataclass(frozen=True)
class Dequantizer(Static):
    """Converts a decoder's words to `PAIRS` pairs of halves: the levels with `scale_acc`, and else the values."""

    traits: DequantTraits

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.traits.codes)

    @device
    def dequantize(self, halves: Registers, words: Registers, zero_point: float, w: QTensor, k: int) -> None:
        if self._traits.pair_distance > 1:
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
    def _exact_scales(self) -> bool:
        return self.traits.codes.format.scale == self.traits.dtype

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
