"""Device code that gives a thread the values of a vector of one row, in any format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FP8_E4M3, FP8_E5M2
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    i64,
    part,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import fast_divmod
from numbakern.ptx.bits import load_word, lop3_and_or, lop3_select, prmt
from numbakern.ptx.convert import unpack_float16
from numbakern.ptx.memory import prefetch_bulk, prefetch_to_l2
from numbakern.quantization.formats import E2M1, IQ4_LEVELS, SUPER_BLOCK
from numbakern.quantization.params import CodeTraits, QTensor
from numbakern.quantization.small_floats import MAGIC, MAGIC_BITS, unpack_e2m1, unpack_e4m3, unpack_e5m2
from numbakern.quantization.storage import Constant, GroupMap, PackedCodes, ScaleType, ScaleVector

_UNPACK_FOUR = {FP8_E4M3: unpack_e4m3, FP8_E5M2: unpack_e5m2, E2M1: unpack_e2m1}
_CODEBOOK = tuple(
    int.from_bytes(bytes(level + 0x80 for level in IQ4_LEVELS[i : i + 4]), "little") for i in (0, 4, 8, 12)
)


@device
def _byte_plus_magic(word: int, byte: int) -> float:
    """`MAGIC` plus the byte."""
    return reinterpret(prmt(word, MAGIC_BITS, 0x7440 + byte), f32)


@device
def _prefetch_range(array: int, begin: int, end: int, size: int) -> None:
    """The whole 16-byte vectors up to the end of the elements from `begin` to `end`."""
    first, last = i64(begin) * i64(size) & -16, i64(end) * i64(size) & -16
    if last > first:
        prefetch_bulk(array + first, i32(last - first))


@device
def _table(entries: int) -> int:
    """A constant for `prmt`, made to look as if it varied. ptxas would move a constant into a register at every use."""
    return u32(entries ^ cuda.threadIdx.z)


@device
def look_up_four(word: int) -> int:
    """The codebook's levels plus 128, a byte each, for the four codes of a word's low 16 bits."""
    index = word & 0x7777
    low, high = prmt(_table(_CODEBOOK[0]), _CODEBOOK[1], index), prmt(_table(_CODEBOOK[2]), _CODEBOOK[3], index)
    return prmt(low, high, lop3_and_or(word >> 1, 0x4444, 0x3210))


@dataclass(frozen=True)
class Decoder(Static):
    """Reads vectors of `vec_size` elements from a `QTensor`. `params.code_traits` gives the `traits`.

    A vector starts at a column that is a multiple of `vec_size`. Its row, and its first column, must be in the array.
    A kernel calls `fetch`, into `words` uint32 registers, and `decode`s later, so that its loads are in flight early.
    One that scales accumulators instead of elements uses `levels` and `affine`.
    """

    traits: CodeTraits
    hints: str = ""
    """The cache hints for the loads of `fetch_packed_scales`."""

    @property
    def vec_size(self) -> int:
        return self.traits.vec_size

    @property
    def scale_vec_size(self) -> int:
        """So many neighbours share a scale."""
        return self.traits.scale_vec_size

    @property
    def num_scales(self) -> int:
        return self.vec_size // self.scale_vec_size

    @property
    def has_minimum(self) -> bool:
        return self.format.has_zeros and not self.format.has_zero_points

    @property
    def words(self) -> int:
        """The registers for the codes, their high bits, the scales, the zeros, and a global or super-block scale."""
        return self.super_at + (self.format.global_scale or self.format.block_scales > 0)

    @device
    def fetch(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        self.fetch_codes(words, q, row, column)
        self.fetch_scales(words, q, row, column)

    @device
    def fetch_codes(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        self._low.fetch(words, q.codes, q.columns, row, column)
        self.fetch_high_codes(words, q, row, column)

    @device
    def fetch_high_codes(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        if self.format.high_bits:
            self._high.fetch(part(words, self._low.words), q.high_codes, q.columns, row, column)

    @device
    def fetch_scales(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        """Fetch the scales and the zeros. They need not be fetched again for another vector of the same group."""
        first = self._groups.first_of_row(q, row)
        for i in unrolled(self.num_scales):
            start = i32(column + i * self.scale_vec_size)
            if self._ragged:
                start = min(start, i32(q.columns - 1))
            group = i32(first + fast_divmod(start, q.group_columns)[0])
            words[self.scales_at + i] = self._scale.fetch(q.scales, group)
            if self.format.has_zeros:
                words[self.zeros_at + i] = self._zero.fetch(q.zeros, group)
        self._fetch_super_scales(words, q, row, column)

    @device
    def fetch_packed_scales(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        """The same in fewer loads and registers, until `unpack_scales`. Several scales must be neighbours."""
        group = i32(self._groups.first_of_row(q, row) + fast_divmod(column, q.group_columns)[0])
        self._packed_scales.fetch(part(words, self.scales_at), q.scales, group)
        if self.format.has_zeros:
            self._packed_zeros.fetch(part(words, self.zeros_at), q.zeros, group)
        self._fetch_super_scales(words, q, row, column)

    @device
    def unpack_scales(self, words: Registers) -> None:
        self._packed_scales.unpack(part(words, self.scales_at))
        if self.format.has_zeros:
            self._packed_zeros.unpack(part(words, self.zeros_at))

    @device
    def _fetch_super_scales(self, words: Registers, q: QTensor, row: int, column: int) -> None:
        if self.format.global_scale:
            words[self.super_at] = self._load_super(q.global_scale + fast_divmod(row, q.matrix_rows)[0] * 4)
        if self.format.block_scales:
            block = i64(row) * i32(u32(q.columns) // SUPER_BLOCK) + i32(u32(column) // SUPER_BLOCK)
            words[self.super_at] = self._load_super(q.block_scales + block * 2 * self.format.block_scales)

    @device
    def prefetch_codes(self, q: QTensor, row: int, column: int) -> None:
        prefetch_to_l2(self._low.address(q.codes, q.columns, row, column))

    @device
    def prefetch_scales(self, q: QTensor, row: int, column: int) -> None:
        """Ask L2 for what `fetch_scales` starts with."""
        group = i64(self._groups.first_of_row(q, row) + fast_divmod(column, q.group_columns)[0])
        prefetch_to_l2(q.scales + group * self._scale.size)
        if self.format.has_zeros:
            prefetch_to_l2(q.zeros + group * self._zero.size)

    @device
    def prefetch_rows(self, q: QTensor, first: int, last: int) -> None:
        """One thread asks L2 for all that `fetch_scales` reads of the rows from `first` to `last`. It needs sm_90."""
        begin, end = self._groups.first_of_row(q, first), self._groups.first_of_row(q, last) + q.scale_columns.divisor
        _prefetch_range(q.scales, begin, end, self._scale.size)
        if self.format.has_zeros:
            _prefetch_range(q.zeros, begin, end, self._zero.size)
        if self.format.block_scales:
            _prefetch_range(
                q.block_scales, first, last + 1, u32(q.columns) // SUPER_BLOCK * 2 * self.format.block_scales
            )

    @device
    def decode(self, values: Registers, words: Registers, q: QTensor, column: int) -> None:
        """The float32 values, which are zeros past the end of the row."""
        self.levels(values, words)
        for index in unrolled(self.num_scales):
            scale, minimum = self.affine(words, index)
            for j in unrolled(self.scale_vec_size):
                i = index * self.scale_vec_size + j
                # Where there is a minimum the product is exact, so fusing changes no bit.
                values[i] = exact.fma(values[i], scale, minimum) if self.has_minimum else values[i] * scale
                if self._ragged:
                    values[i] = values[i] if column + i < q.columns else f32(0)

    @device
    def affine(self, words: Registers, index: int) -> tuple[float, float]:
        """One of a vector's scales, and its minimum: the values are `level * scale + minimum`."""
        scale, minimum = self._scale.value(words[self.scales_at + index]), f32(0)
        if self.has_minimum:
            minimum = self._zero.value(words[self.zeros_at + index])
        if self.format.global_scale:
            scale = exact.multiply(scale, reinterpret(words[self.super_at], f32))
        if self.format.block_scales:
            for_scales, for_zeros = unpack_float16(words[self.super_at])
            scale = exact.multiply(scale, for_scales)
            if self.has_minimum:
                minimum = exact.multiply(minimum, exact.negate(for_zeros))
        return scale, minimum

    @device
    def zero_point(self, words: Registers, index: int) -> float:
        """What is taken from an unsigned code to give its level."""
        if self.format.has_zero_points:
            return self._zero.value(words[self.zeros_at + index])
        return f32(self.format.bias)

    @device
    def levels(self, values: Registers, words: Registers) -> None:
        """What the codes stand for before they are scaled. bfloat16 holds each exactly. Padding has a level too."""
        if self._floating:
            for i in unrolled(self.vec_size // 4):
                first = 4 * i * self.format.bits
                self._unpack_four(part(values, 4 * i), u32(words[first >> 5] >> (first & 31)))
        elif self.format.codebook:
            for i in unrolled(self.vec_size):
                values[i] = _byte_plus_magic(look_up_four(words[i >> 3] >> 4 * (i & 4)), i & 3) - f32(MAGIC + 0x80)
        elif self.format.bits == 8 and self.format.has_zero_points:
            for i in unrolled(self.vec_size):
                offset = f32(MAGIC) + self.zero_point(words, i // self.scale_vec_size)
                values[i] = _byte_plus_magic(words[i >> 2], i & 3) - offset
        elif self.format.bits == 8:
            for i in unrolled(self.vec_size):
                values[i] = _byte_plus_magic(words[i >> 2] ^ 0x80808080, i & 3) - f32(MAGIC + 0x80)
        elif self.format.high_bits:
            for i in unrolled(self.vec_size):
                codes = self.join_planes(words, i >> 4, i & 3)
                values[i] = _byte_plus_magic(codes, i >> 2 & 3) - f32(MAGIC + self.format.bias)
        elif self.format.bits == 1:
            for i in unrolled(self.vec_size):
                sign = u32(u32(words[0] ^ 0xFFFFFFFF) << 31 - i)
                values[i] = reinterpret(lop3_and_or(sign, 0x80000000, reinterpret(f32(1), u32)), f32)
        else:
            # A code is masked where it lies, as part of a float's mantissa, and one fma undoes its shift.
            for i in unrolled(self.vec_size):
                first = i * self.format.bits
                half, shift = u32(words[first >> 5] >> (first & 16)), first & 15
                shifted = reinterpret(lop3_and_or(half, (1 << self.format.bits) - 1 << shift, MAGIC_BITS), f32)
                weight = reinterpret(u32(127 - shift << 23), f32)
                values[i] = exact.fma(
                    shifted, weight, f32(-MAGIC) * weight - self.zero_point(words, i // self.scale_vec_size)
                )

    @device
    def join_planes(self, words: Registers, sixteen: int, j: int) -> int:
        """Codes j, j + 4, j + 8 and j + 12 of sixteen neighbours that have high bits, a byte each.

        A vector of eight has only the first two. Most of the steps are the same for several j, and are compiled once.
        """
        low_bits, high = self.format.low_bits, words[self._low.words + (sixteen * self.format.high_bits >> 1)]
        if self.format.high_bits == 1:  # each nibble selects from a table
            table = _table((0x01010000 if j & 1 else 0x01000100) << low_bits)
            high = prmt(table, 0, high >> 16 * (sixteen & 1) + (j & 2) & 0x3333)
        else:
            high = u32(high & 0x33333333 << 2 * (j & 1))
            high = u32(high >> 2 if j == 3 else high << 4 - 2 * j)
        low = words[sixteen]
        if low_bits == 4:
            low = prmt(words[2 * sixteen], words[2 * sixteen + 1], 0x7531 if j & 2 else 0x6420)
        return lop3_select(0x01010101 * ((1 << low_bits) - 1), low >> j * low_bits % 8, high)

    @property
    def format(self) -> Any:
        return Constant(self.traits.format)

    @property
    def _ragged(self) -> bool:
        return self.traits.ragged

    @property
    def _low(self) -> PackedCodes:
        return PackedCodes(self.format.low_bits, self.vec_size, self._ragged, self.traits.row_alignment)

    @property
    def _high(self) -> PackedCodes:
        return PackedCodes(self.format.high_bits, self.vec_size, self._ragged)

    @property
    def _groups(self) -> GroupMap:
        return GroupMap(self.traits.multirow)

    @property
    def scales_at(self) -> int:
        return self._low.words + self._high.words

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.num_scales

    @property
    def super_at(self) -> int:
        return self.zeros_at + self.num_scales * self.format.has_zeros

    @property
    def _load_super(self) -> Callable[[int], int]:
        return load_word(2 * self.format.block_scales or 4, self.hints)

    @property
    def _scale(self) -> ScaleType:
        return ScaleType(self.format.scale)

    @property
    def _zero(self) -> ScaleType:
        return ScaleType(self.format.zeros_dtype)

    @property
    def _packed_scales(self) -> ScaleVector:
        return ScaleVector(self._scale.size, self.num_scales, self.hints)

    @property
    def _packed_zeros(self) -> ScaleVector:
        return ScaleVector(self._zero.size, self.num_scales, self.hints)

    @property
    def _floating(self) -> bool:
        return self.format.code in _UNPACK_FOUR

    @property
    def _unpack_four(self) -> Callable[[Registers, int], None]:
        return _UNPACK_FOUR[self.format.code]
