"""Device code for the 8-bit and 4-bit floats. Before sm_89 no instruction converts the former."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes

from numbakern.base.dtypes import FP8_E4M3, DType
from numbakern.compiler.language import (
    Registers,
    Static,
    architecture,
    device,
    f32,
    instruction,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import maximum, minimum
from numbakern.ptx.bits import funnel_shift_left, prmt
from numbakern.ptx.convert import unpack_float16
from numbakern.quantization.formats import FP8_NAN

MAGIC_BITS = 0x4B000000
MAGIC = 2.0**23
"""The magic number of fast integer conversion. Its ulp is 1, so adding it leaves a small integer in the low bits."""

_E4M3_TO_HALVES = instruction(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }",
    "r",
    "r r",
    pure=True,
)
_E2M1_AS_E5M2_LOW, _E2M1_AS_E5M2_HIGH = 0x3E3C3800, 0x46444240
"""A byte for each magnitude: 0, 0.5, 1 and 1.5, then 2, 3, 4 and 6."""


@device
def _as_halves(word: int) -> tuple[int, int]:
    """Each byte as the high byte of a float16, which an e5m2 is."""
    return prmt(word, 0, 0x1404), prmt(word, 0, 0x3424)


@device
def _unpack_halves(values: Registers, halves: tuple[int, int]) -> None:
    values[0], values[1] = unpack_float16(halves[0])
    values[2], values[3] = unpack_float16(halves[1])


@device
def _widen_exponents(pair: int) -> int:
    """Convert e4m3 in the high bytes to float16 that are 256 times too small."""
    magnitudes = u32(pair & 0x7F007F00)
    nans = u32(u32(magnitudes + 0x01000100) & 0x80008000)
    return u32(u32(pair & 0x80008000) | u32(u32(magnitudes | nans) >> 1))


@device
def unpack_e5m2(values: Registers, word: int) -> None:
    """The four values of a word."""
    _unpack_halves(values, _as_halves(word))


@device
def unpack_e4m3(values: Registers, word: int) -> None:
    """The four values of a word."""
    if architecture() >= 89:
        _unpack_halves(values, _E4M3_TO_HALVES(word))
    else:
        low, high = _as_halves(word)
        _unpack_halves(values, (_widen_exponents(low), _widen_exponents(high)))
        for i in unrolled(4):
            values[i] *= f32(256)


@device
def unpack_e2m1(values: Registers, word: int) -> None:
    """The four values of a word's low 16 bits."""
    magnitudes = prmt(_E2M1_AS_E5M2_LOW, _E2M1_AS_E5M2_HIGH, word & 0x7777)
    unpack_e5m2(values, u32(magnitudes | prmt(0x8000, 0, u32(word >> 3) & 0x1111)))


@device
def pack_e2m1(values: Registers) -> int:
    """The nearest codes of eight finite values.

    Magnitudes from 0 to 2 take four codes, those to 4 two more, and those to 6 the last. The part of each segment
    is exact, and only one is a fraction, so the sum is rounded once. Comparisons would vector at half the rate.
    """
    word, excess = u32(0), u32(0)
    for i in unrolled(8):
        value, code = values[7 - i], f32(MAGIC)
        for segment in unrolled(3):
            fraction = exact.fma_saturated(exact.magnitude(value), f32(0.5), f32(-segment))
            code = exact.fma(fraction, f32(4 >> segment), code)
        word = u32(funnel_shift_left(word, reinterpret(value, u32), 1) * 8 + reinterpret(code, u32))
        excess = u32(excess * 16 + MAGIC_BITS)
    return u32(word - excess)


@dataclass(frozen=True)
class Float8(Static):
    """Rounds float32 to the nearest e4m3 or e5m2, saturating."""

    dtype: DType

    @device
    def pack(self, values: Registers) -> int:
        """The word of four values."""
        if architecture() >= 89:
            return self._convert(values[0], values[1], values[2], values[3])
        word = u32(0)
        for i in unrolled(4):
            word = u32(word | u32(self._code(values[i]) << 8 * i))
        return word

    @device
    def _code(self, value: float) -> int:
        size = minimum(exact.magnitude(value), f32(self._largest))
        exponent = u32(reinterpret(maximum(size, f32(self._least_normal)), u32) >> 23)
        # A number whose ulp is the format's, at this size.
        magic = reinterpret(u32((exponent + 23 - self._mantissa) << 23), f32)
        ulps = u32(reinterpret(exact.add(size, magic), u32) & 0xFF)
        sign = u32(u32(reinterpret(value, u32) >> 24) & 0x80)
        code = u32(sign | u32(((exponent - self._least_exponent) << self._mantissa) + ulps))
        return code if value == value else u32(FP8_NAN)

    @property
    def _convert(self) -> Callable[..., int]:
        convert = f"cvt.rn.satfinite.{'e4m3' if self.dtype == FP8_E4M3 else 'e5m2'}x2.f32"
        text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return instruction(text, "f f f f", "r", pure=True)

    @property
    def _largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def _least_normal(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).smallest_normal)

    @property
    def _least_exponent(self) -> int:
        """The least normal exponent, with float32's bias."""
        return int(ml_dtypes.finfo(self.dtype).minexp) + 127

    @property
    def _mantissa(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).nmant)
