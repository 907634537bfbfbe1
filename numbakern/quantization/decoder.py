"""Device code that gives a thread the values of a run of one row, in any format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import FP8_E4M3, FP8_E5M2
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.ptx import exact
from numbakern.ptx.bits import load_word, lop3_and_or, prmt
from numbakern.ptx.convert import unpack_float16
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.quantization.formats import E2M1, SUPER_BLOCK
from numbakern.quantization.small_floats import UNITS, UNITS_BITS, unpack_e2m1, unpack_e4m3, unpack_e5m2
from numbakern.quantization.source import Decoding, Source
from numbakern.quantization.storage import Constant, Groups, Number, Packed, Plane, divided

_UNPACK_FOUR = {FP8_E4M3: unpack_e4m3, FP8_E5M2: unpack_e5m2, E2M1: unpack_e2m1}


@device
def _byte_as_units(word: int, byte: int) -> float:
    """`UNITS` plus the byte."""
    return reinterpret(prmt(word, UNITS_BITS, 0x7440 + byte), f32)


@dataclass(frozen=True)
class Decoder(Static):
    """Reads runs of `count` elements from a `Source`. `source.as_source` gives the `decoding`.

    A run starts at a column that is a multiple of `count`. Its row, and its first column, must be in the array.
    `load` goes the whole way. A kernel that wants its loads in flight early calls `fetch`, into `words` uint32
    registers, and `decode`s later. One that scales sums instead of elements uses `levels` and `affine`.
    """

    decoding: Decoding
    hints: str = ""
    """For the loads of `fetch_packed_scales`."""

    @property
    def count(self) -> int:
        return self.decoding.count

    @property
    def piece(self) -> int:
        """So many neighbours share a scale."""
        return self.decoding.piece

    @property
    def pieces(self) -> int:
        return self.count // self.piece

    @property
    def has_minimum(self) -> bool:
        return self.format.has_zeros and not self.format.has_zero_points

    @property
    def words(self) -> int:
        """They hold the codes, their high bits, each piece's scale, each piece's zero, and the outer scales."""
        return self._outer_at + (self.format.global_scale or self.format.block_scales > 0)

    @device
    def load(self, values: Registers, source: Source, row: int, column: int) -> None:
        words = registers(self.words, u32)
        self.fetch(words, source, row, column)
        self.decode(values, words, source, row, column)

    @device
    def fetch(self, words: Registers, source: Source, row: int, column: int) -> None:
        self.fetch_codes(words, source, row, column)
        self.fetch_scales(words, source, row, column)

    @device
    def fetch_codes(self, words: Registers, source: Source, row: int, column: int) -> None:
        self._low.fetch(words, source.codes, source.columns, row, column)
        if self.format.high_bits:
            self._high.fetch(part(words, self._low.words), source.high_codes, source.columns, row, column)

    @device
    def fetch_scales(self, words: Registers, source: Source, row: int, column: int) -> None:
        """With the zeros. They need not be fetched again for another run of the same group."""
        first = self._groups.first_of_row(source, row)
        for i in unrolled(self.pieces):
            place = i32(column + i * self.piece)
            if self._ragged:
                place = min(place, i32(source.columns - 1))
            group = i32(first + divided(place, source.width)[0])
            words[self._scales_at + i] = self._scale.fetch(source.scales, group)
            if self.format.has_zeros:
                words[self._zeros_at + i] = self._zero.fetch(source.zeros, group)
        self._fetch_outer(words, source, row, column)

    @device
    def fetch_packed_scales(self, words: Registers, source: Source, row: int, column: int) -> None:
        """The same in fewer loads and registers, until `spread_scales`. Of several pieces, each must be a group."""
        group = i32(self._groups.first_of_row(source, row) + divided(column, source.width)[0])
        self._packed_scales.fetch(part(words, self._scales_at), source.scales, group)
        if self.format.has_zeros:
            self._packed_zeros.fetch(part(words, self._zeros_at), source.zeros, group)
        self._fetch_outer(words, source, row, column)

    @device
    def spread_scales(self, words: Registers) -> None:
        self._packed_scales.spread(part(words, self._scales_at))
        if self.format.has_zeros:
            self._packed_zeros.spread(part(words, self._zeros_at))

    @device
    def _fetch_outer(self, words: Registers, source: Source, row: int, column: int) -> None:
        if self.format.global_scale:
            words[self._outer_at] = self._load_outer(source.global_scale + divided(row, source.rows)[0] * 4)
        if self.format.block_scales:
            block = i64(row) * i32(u32(source.columns) // SUPER_BLOCK) + i32(u32(column) // SUPER_BLOCK)
            words[self._outer_at] = self._load_outer(source.block_scales + block * 2 * self.format.block_scales)

    @device
    def prefetch_scales(self, source: Source, row: int, column: int) -> None:
        """Ask L2 for what `fetch_scales` starts with."""
        group = i64(self._groups.first_of_row(source, row) + divided(column, source.width)[0])
        prefetch_to_l2(source.scales + group * self._scale.size)
        if self.format.has_zeros:
            prefetch_to_l2(source.zeros + group * self._zero.size)

    @device
    def decode(self, values: Registers, words: Registers, source: Source, row: int, column: int) -> None:
        """The float32 values, which are zeros past the end of the row."""
        self.levels(values, words)
        for piece in unrolled(self.pieces):
            scale, least = self.affine(words, piece)
            for j in unrolled(self.piece):
                i = piece * self.piece + j
                # Where there is a minimum the product is exact, so fusing changes no bit.
                values[i] = exact.fma(values[i], scale, least) if self.has_minimum else values[i] * scale
                if self._ragged:
                    values[i] = values[i] if column + i < source.columns else f32(0)

    @device
    def affine(self, words: Registers, piece: int) -> tuple[float, float]:
        """The scale and the minimum of a piece: its values are `level * scale + minimum`."""
        scale, least = self._scale.value(words[self._scales_at + piece]), f32(0)
        if self.has_minimum:
            least = self._zero.value(words[self._zeros_at + piece])
        if self.format.global_scale:
            scale = exact.multiply(scale, reinterpret(words[self._outer_at], f32))
        if self.format.block_scales:
            for_scales, for_zeros = unpack_float16(words[self._outer_at])
            scale = exact.multiply(scale, for_scales)
            if self.has_minimum:
                least = exact.multiply(least, exact.negate(for_zeros))
        return scale, least

    @device
    def zero_point(self, words: Registers, piece: int) -> float:
        """What is taken from an unsigned code to give its level."""
        if self.format.has_zero_points:
            return self._zero.value(words[self._zeros_at + piece])
        return f32(self.format.bias)

    @device
    def levels(self, values: Registers, words: Registers) -> None:
        """What the codes stand for before they are scaled. bfloat16 holds each exactly. Padding has a level too."""
        if self._floating:
            for i in unrolled(self.count // 4):
                first = 4 * i * self.format.bits
                self._unpack_four(part(values, 4 * i), u32(words[first >> 5] >> (first & 31)))
        elif self.format.bits == 8:
            for i in unrolled(self.count):
                values[i] = _byte_as_units(words[i >> 2] ^ 0x80808080, i & 3) - f32(UNITS + 0x80)
        elif self.format.high_bits:
            for i in unrolled(self.count):
                values[i] = _byte_as_units(self._joined(words, i >> 3, i & 1), i >> 1 & 3) - f32(
                    UNITS + self.format.bias
                )
        elif self.format.bits == 1:
            for i in unrolled(self.count):
                sign = u32(u32(words[0] ^ 0xFFFFFFFF) << 31 - i)
                values[i] = reinterpret(lop3_and_or(sign, 0x80000000, reinterpret(f32(1), u32)), f32)
        else:
            # A code is masked where it lies, as part of a float's mantissa, and one fma undoes its place.
            for i in unrolled(self.count):
                first = i * self.format.bits
                half, place = u32(words[first >> 5] >> (first & 16)), first & 15
                shifted = reinterpret(lop3_and_or(half, (1 << self.format.bits) - 1 << place, UNITS_BITS), f32)
                weight = reinterpret(u32(127 - place << 23), f32)
                values[i] = exact.fma(shifted, weight, f32(-UNITS) * weight - self.zero_point(words, i // self.piece))

    @device
    def _joined(self, words: Registers, eight: int, odd: int) -> int:
        """Of eight neighbouring 5-bit or 6-bit codes, the even or the odd ones, a byte each."""
        first = (8 * eight + odd) * self.format.high_bits
        high = u32(words[self._low.words + (first >> 5)] >> (first & 31))
        if self.format.high_bits == 1:
            spread = u32(u32(u32(high & 0x55) * 0x410410) & 0x10101010)
        else:
            spread = prmt(0x30201000, 0, high & 0x3333)
        return lop3_and_or(words[eight] >> 4 * odd, 0x0F0F0F0F, spread)

    @property
    def format(self) -> Any:
        return Constant(self.decoding.format)

    @property
    def _ragged(self) -> bool:
        return self.decoding.ragged

    @property
    def _low(self) -> Plane:
        return Plane(self.format.low_bits, self.count, self._ragged, self.decoding.row_alignment)

    @property
    def _high(self) -> Plane:
        return Plane(self.format.high_bits, self.count, self._ragged)

    @property
    def _groups(self) -> Groups:
        return Groups(self.decoding.tall)

    @property
    def _scales_at(self) -> int:
        return self._low.words + self._high.words

    @property
    def _zeros_at(self) -> int:
        return self._scales_at + self.pieces

    @property
    def _outer_at(self) -> int:
        return self._zeros_at + self.pieces * self.format.has_zeros

    @property
    def _load_outer(self) -> Callable[[int], int]:
        return load_word(2 * self.format.block_scales or 4, self.hints)

    @property
    def _scale(self) -> Number:
        return Number(self.format.scale)

    @property
    def _zero(self) -> Number:
        return Number(self.format.zeros_dtype)

    @property
    def _packed_scales(self) -> Packed:
        return Packed(self._scale.size, self.pieces, self.hints)

    @property
    def _packed_zeros(self) -> Packed:
        return Packed(self._zero.size, self.pieces, self.hints)

    @property
    def _floating(self) -> bool:
        return self.format.code in _UNPACK_FOUR

    @property
    def _unpack_four(self) -> Callable[[Registers, int], None]:
        return _UNPACK_FOUR[self.format.code]
