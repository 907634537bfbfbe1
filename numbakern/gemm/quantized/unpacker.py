"""Decoding a run of a weight's row into the operand of a tensor core."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, f32, registers, unrolled
from numbakern.gemm.quantized.plans.unpacking import RUN, Unpacking
from numbakern.ptx import convert, pairs
from numbakern.ptx.bits import lop3_and_or
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.source import Source
from numbakern.quantization.storage import Constant


@dataclass(frozen=True)
class Unpacker(Static):
    """From a run's words to pairs of halves: its levels if sums are scaled, and else its values."""

    unpacking: Unpacking

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.unpacking.decoding)

    @device
    def unpack(self, halves: Registers, words: Registers, zero: float, source: Source, column: int) -> None:
        """`zero` is the run's zero point."""
        if self._is.pair_distance > 1:
            self._mask_out_pairs(halves, words, zero)
            if not self._is.scales_sums:
                self._scale_pairs(halves, self.decoder.affine(words, 0)[0])
        else:
            values = registers(RUN, f32)
            if self._is.scales_sums:
                self.decoder.levels(values, words)
            else:
                self.decoder.decode(values, words, source, 0, column)
            for i in unrolled(RUN // 2):
                halves[i] = self._pack(values[2 * i], values[2 * i + 1])

    @device
    def _mask_out_pairs(self, halves: Registers, words: Registers, zero: float) -> None:
        """Two codes, 16 bits apart, are masked into the mantissas of a power of two. One fma undoes their place."""
        for i in unrolled(RUN // 2):
            first = i % self._is.pair_distance
            place = first % (self._mantissa // self._bits) * self._bits
            word = words[i // self._is.pair_distance] >> first * self._bits - place
            raised = lop3_and_or(word, 0x10001 * ((1 << self._bits) - 1) << place, self._twice(self._base))
            weight = f32(1) / f32(1 << place)
            offset = -self._base * weight - zero
            halves[i] = self._fma(raised, self._twice(weight), self._twice(offset))

    @device
    def _scale_pairs(self, halves: Registers, scale: float) -> None:
        """What a half drops of the scale is applied apart, so that a value is in effect rounded once."""
        high = self._twice(scale)
        low = self._twice(scale - self._unpack(high)[0])
        for i in unrolled(RUN // 2):
            halves[i] = self._fma(halves[i], high, 0 if self._holds_scales else self._fma(halves[i], low, 0))

    @device
    def _twice(self, value: float) -> int:
        return self._pack(value, value)

    @property
    def _is(self) -> Any:
        return Constant(self.unpacking)

    @property
    def _float16(self) -> bool:
        return self.unpacking.dtype == dtypes.FLOAT16

    @property
    def _holds_scales(self) -> bool:
        return self.unpacking.decoding.format.scale == self.unpacking.dtype

    @property
    def _bits(self) -> int:
        return self.unpacking.decoding.format.bits

    @property
    def _mantissa(self) -> int:
        return 10 if self._float16 else 7

    @property
    def _base(self) -> float:
        return f32(1 << self._mantissa)

    @property
    def _pack(self) -> Callable[[float, float], int]:
        return convert.pack_float16 if self._float16 else convert.pack_bfloat16

    @property
    def _unpack(self) -> Callable[[int], tuple[float, float]]:
        return convert.unpack_float16 if self._float16 else convert.unpack_bfloat16

    @property
    def _fma(self) -> Callable[[int, int, int], int]:
        return pairs.fma(self.unpacking.dtype)
