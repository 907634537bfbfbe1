"""Device code that reads vectors of a dense array, and turns them into packed codes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import INT8, UINT8, DType
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i64,
    instruction,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor1
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import maximum, minimum
from numbakern.ptx.bits import load_word
from numbakern.quantization.formats import E2M1
from numbakern.quantization.params import CodeTraits
from numbakern.quantization.small_floats import Float8, pack_e2m1
from numbakern.quantization.storage import Constant, PackedCodes
from numbakern.tiles.elements import Elements, fill

_MAGIC_BITS = 0x4B400000
_MAGIC = 1.5 * 2.0**23
"""An integer code is carried as this float plus the code. Adding it rounds a small number of either sign."""
_INT8_BIAS = 128
_LEAST_SCALE, _BOOST = 2.0**-60, 2.0**90
"""A smaller scale, with its values, is multiplied by the boost, so that no part of the division underflows."""
_TINIEST = 2.0**-149
"""The bits of a small multiple of it are that integer, with the sign apart."""
_NEARLY_HALF, _OVER_HALF = 0.499, 0.5 + 2.0**-20
_ones_if_positive = instruction("set.gt.u32.f32 $0, $1, 0f00000000;", "f", "r", pure=True)


@dataclass(frozen=True)
class DenseLoader(Static):
    """Loads vectors of a matrix's rows. Unless they are `vectorized`, each element is loaded alone."""

    dtype: DType
    vec_size: int
    vectorized: bool

    @property
    def elements(self) -> Elements:
        return Elements(self.dtype, self.vec_size)

    @property
    def words(self) -> int:
        return self.elements.words

    @device
    def fetch(self, words: Registers, x: Tensor1, row: int, column: int, valid: int) -> None:
        """All but the first `valid` elements are zeros."""
        address = at(x, row) + i64(column) * self.elements.size
        fill(words, self.words, 0)
        if self.vectorized:
            if valid > 0:
                self.elements.fetch(words, address)
        else:
            for i in unrolled(self.vec_size):
                first = i * self.elements.size
                if i < valid:
                    words[first >> 2] |= u32(self._load(address + first) << 8 * (first & 3))

    @property
    def _load(self) -> Callable[[int], int]:
        return load_word(self.dtype.itemsize)


@device
def _masked(value: float, mask: int) -> float:
    """With a choice in place of the mask, the assembler keeps two copies of the values, and spills."""
    return reinterpret(u32(reinterpret(value, u32) & mask), f32)


@device
def _divide(values: Registers, count: int, scale: float) -> None:
    """Divide in place, correctly rounded. A scale of 0 or NaN gives zeros."""
    small = not scale >= f32(_LEAST_SCALE)
    boosted = exact.multiply(scale, f32(_BOOST)) if scale > f32(0) else f32(1)
    divisor = boosted if small else scale
    reciprocal = exact.inverse(divisor)
    if small:
        kept = _ones_if_positive(scale)
        for i in unrolled(count):
            values[i] = _masked(exact.multiply(values[i], f32(_BOOST)), kept)
    for i in unrolled(count):
        values[i] = exact.divide_by_known(values[i], divisor, reciprocal)


@device
def _times_inverse(values: Registers, count: int, scale: float) -> None:
    """Multiply by the inverse in place, as GGUF does. A scale whose inverse is not finite gives zeros."""
    reciprocal = exact.inverse(scale)
    for i in unrolled(count):
        values[i] = exact.multiply(values[i], reciprocal)
    if not exact.magnitude(reciprocal) < f32(math.inf):
        kept = _ones_if_positive(f32(math.inf) - exact.magnitude(reciprocal))
        for i in unrolled(count):
            values[i] = _masked(values[i], kept)


@dataclass(frozen=True)
class Encoder(Static):
    """The inverse of `decoder.Decoder`, for vectors of 8, 16 or 32: `round` and `clamp` values, then `store` them."""

    traits: CodeTraits

    @property
    def round(self) -> Callable[..., None]:
        """`round(encoder, values, count, scale, zero, threshold)`, in place, for values of one group."""
        rule = self.traits.format.rule or ""
        if rule == "mean":
            return _to_sign if self.traits.format.bits == 1 else _to_ternary
        return _SPECIAL.get(rule, _to_integer if self._integers else _to_quotient)

    @device
    def in_range(self, above: float, below: float, scale: float, zero: float) -> bool:
        """Whether values from `-below` to `above` are sure to need no `clamp`."""
        origin = f32(self.bias) + zero if self.format.has_zero_points else f32(self.bias)
        room_above = f32(self.largest_code + _NEARLY_HALF) - origin
        return (above < room_above * scale) & (below < (origin + f32(_NEARLY_HALF - self.least_code)) * scale)

    @device
    def clamp(self, values: Registers, count: int) -> None:
        if self._overshoots:
            for i in unrolled(count):
                code = maximum(values[i], f32(_MAGIC + self.least_code))
                values[i] = minimum(code, f32(_MAGIC + self.largest_code))

    @device
    def store(self, values: Registers, codes: int, columns: int, row: int, column: int) -> None:
        words = registers(self._codes.words, u32)
        for i in unrolled(self._codes.words):
            some = part(values, i * self._per_word)
            words[i] = self._pack_integers(some) if self._integers else self._pack_floats(some)
        self._codes.put(words, codes, columns, row, column)

    @device
    def _pack_integers(self, values: Registers) -> int:
        word, excess = u32(0), u32(0)
        for i in unrolled(self._per_word):
            word = u32(word + u32(reinterpret(values[i], u32) << i * self.format.bits))
            excess = u32(excess + (_MAGIC_BITS << i * self.format.bits))
        return u32(u32(word - excess) ^ self._sign_bits)

    @property
    def format(self) -> Any:
        return Constant(self.traits.format)

    @property
    def bias(self) -> int:
        """int8 codes are packed as unsigned ones, and then have their top bits flipped."""
        return _INT8_BIAS if self.format.code == INT8 else self.format.bias

    @property
    def least_code(self) -> int:
        return int(self.format.code == INT8)

    @property
    def largest_code(self) -> int:
        return (1 << self.format.bits) - 1

    @property
    def _sign_bits(self) -> int:
        return 0x80808080 if self.format.code == INT8 else 0

    @property
    def _integers(self) -> bool:
        return self.format.code in (INT8, UINT8)

    @property
    def _overshoots(self) -> bool:
        return self.round is _to_integer

    @property
    def _pack_floats(self) -> Callable[[Registers], int]:
        return pack_e2m1 if self.format.code == E2M1 else _packer(Float8(self.format.code))

    @property
    def _per_word(self) -> int:
        return min(32 // self.format.bits, self.traits.vec_size)

    @property
    def _codes(self) -> PackedCodes:
        return PackedCodes(self.format.bits, self.traits.vec_size, self.traits.ragged)


@functools.cache
def _packer(kind: Float8) -> Callable[[Registers], int]:
    return device(lambda values: kind.pack(values))


@device
def _to_quotient(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    """Small floats are rounded as they are packed."""
    _divide(values, count, scale)


@device
def _to_shifted(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    """A power of two has an exact inverse."""
    _times_inverse(values, count, scale)


@device
def _to_saturated(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    """A fixed scale says nothing of the values, so they are cut to a size whose division cannot overflow."""
    least = exact.multiply(scale, f32(-2 * encoder.format.largest))
    for i in unrolled(count):
        values[i] = exact.negate(exact.maximum_or_nan(exact.negate(exact.maximum_or_nan(values[i], least)), least))
    _divide(values, count, scale)


@device
def _to_integer(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    _divide(values, count, scale)
    for i in unrolled(count):
        code = exact.add(values[i], f32(_MAGIC + encoder.bias))  # the bias is even, so ties still go to even levels
        values[i] = exact.add(code, zero) if encoder.format.has_zero_points else code


@device
def _to_ternary(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    limit = exact.maximum_or_nan(exact.multiply(threshold, scale), f32(_TINIEST))
    for i in unrolled(count):
        sign = exact.copy_sign(f32(1), values[i])
        values[i] = exact.fma(f32(exact.magnitude(values[i]) >= limit), sign, f32(_MAGIC + 1))


@device
def _to_sign(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    limit = exact.multiply(scale, f32(0))  # NaN if the scale is
    for i in unrolled(count):
        values[i] = f32(_MAGIC) if values[i] < limit else f32(_MAGIC + 1)


@device
def _to_gguf_8(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    """Halves round away from zero: the whole halves in a value are counted, and each is taken for a little more."""
    _times_inverse(values, count, scale)
    for i in unrolled(count):
        halves = exact.multiply_towards_zero(values[i], f32(2 * _TINIEST))
        code = exact.fma(halves, f32(_OVER_HALF), f32(_INT8_BIAS * _TINIEST))
        values[i] = reinterpret(u32(reinterpret(code, u32) + _MAGIC_BITS), f32)


@device
def _to_gguf_4(encoder: Encoder, values: Registers, count: int, scale: float, zero: float, threshold: float) -> None:
    """Halves round up."""
    if encoder.format.has_zeros:
        for i in unrolled(count):
            values[i] = exact.add(values[i], exact.negate(zero))
    _times_inverse(values, count, scale)
    for i in unrolled(count):
        code = exact.add_towards_zero(exact.add(values[i], f32(encoder.bias + 0.5)), f32(_MAGIC))
        values[i] = minimum(code, f32(_MAGIC + encoder.largest_code))


_SPECIAL = {
    "fixed": _to_saturated,
    "gguf absmax": _to_gguf_8,
    "gguf extreme": _to_gguf_4,
    "gguf range": _to_gguf_4,
    "power of two": _to_shifted,
}
