"""Device code that addresses a `QTensor`: its packed codes, its scales and zeros, and its groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16, FLOAT32, FP8_E4M3, INT8, UINT8, DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    i64,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import FastDivmod
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide_wide, fast_divmod
from numbakern.ptx.bits import load_word, store_word
from numbakern.ptx.convert import unpack_float16
from numbakern.quantization.formats import E8M0
from numbakern.quantization.params import QTensor
from numbakern.quantization.small_floats import MAGIC, MAGIC_BITS, unpack_e4m3

_store_byte = store_word(1)


@dataclass(frozen=True)
class Constant(Static):
    """A plain frozen record, whose attributes kernels can then read as constants."""

    record: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "record"), name)


@dataclass(frozen=True)
class PackedCodes(Static):
    """Vectors of codes of `bits` each, in packed rows. A vector starts at a multiple of `vec_size`, within its row."""

    bits: int
    vec_size: int
    ragged: bool
    row_alignment: int = 1

    @property
    def nbytes(self) -> int:
        return max(self.bits * self.vec_size // 8, 1)

    @property
    def words(self) -> int:
        return -(-self.bits * self.vec_size // 32)

    @device
    def fetch(self, words: Registers, start: int, columns: int, row: int, column: int) -> None:
        length, offset = self._locate(columns, column)
        address = start + i64(row) * length + offset
        if self.ragged:
            for i in unrolled(self.words):
                words[i] = 0
            for i in unrolled(self.nbytes // self._unit):
                first = i * self._unit
                if offset + first < length:
                    words[first >> 2] |= u32(self._load_unit(address + first) << 8 * (first & 3))
        elif self.nbytes < 4:
            words[0] = self._load_narrow(address)
        else:
            self._load_wide(words, address)
        if self.bits * self.vec_size < 8:
            words[0] = u32(words[0] >> (column * self.bits & 7))

    @device
    def put(self, words: Registers, start: int, columns: int, row: int, column: int) -> None:
        """Vectors must be whole bytes. The bits that pad a row are written as zeros."""
        length, offset = self._locate(columns, column)
        address = start + i64(row) * length + offset
        if self.ragged:
            valid_bits = i32(min(columns - column, self.vec_size) * self.bits)
            for i in unrolled(self.nbytes):
                if 8 * i < valid_bits:
                    _store_byte(address + i, u32(words[i >> 2] >> 8 * (i & 3)) & (1 << min(valid_bits - 8 * i, 8)) - 1)
        elif self.nbytes < 4:
            self._store_narrow(address, words[0])
        else:
            self._store_wide(address, words)

    @device
    def address(self, start: int, columns: int, row: int, column: int) -> int:
        length, offset = self._locate(columns, column)
        return start + i64(row) * length + offset

    @device
    def _locate(self, columns: int, column: int) -> tuple[int, int]:
        """A row's length, and a column's offset in it, in bytes."""
        per_byte = u32(8 // self.bits)
        return i32(u32(columns + per_byte - 1) // per_byte), i32(u32(column) // per_byte)

    @property
    def _unit(self) -> int:
        return min(self.row_alignment, self.nbytes)

    @property
    def _load_unit(self) -> Callable[[int], int]:
        return load_word(self._unit)

    @property
    def _load_narrow(self) -> Callable[[int], int]:
        return load_word(self.nbytes)

    @property
    def _store_narrow(self) -> Callable[[int, int], None]:
        return store_word(self.nbytes)

    @property
    def _load_wide(self) -> memory.Load:
        return memory.load("global", self.nbytes)

    @property
    def _store_wide(self) -> memory.Store:
        return memory.store("global", self.nbytes)


@dataclass(frozen=True)
class GroupMap(Static):
    """Groups are numbered as their scales lie in memory. `multirow` ones have several rows."""

    multirow: bool

    @device
    def first_of_row(self, q: QTensor, row: int) -> int:
        if self.multirow:
            matrix, matrix_row = fast_divmod(row, q.matrix_rows)
            return i32(
                (matrix * q.scale_rows.divisor + fast_divmod(matrix_row, q.group_rows)[0]) * q.scale_columns.divisor
            )
        return i32(row * q.scale_columns.divisor)

    @device
    def bounds(self, q: QTensor, group: int) -> tuple[int, int, int, int]:
        """A group's first row and column, and its height and width, which are less at an edge."""
        scale_row, index = fast_divmod(group, q.scale_columns)
        column = i32(index * q.group_columns.divisor)
        width = min(q.group_columns.divisor, i32(q.columns - column))
        if self.multirow:
            matrix, scale_row_in_matrix = fast_divmod(scale_row, q.scale_rows)
            matrix_row = i32(scale_row_in_matrix * q.group_rows.divisor)
            height = min(q.group_rows.divisor, i32(q.matrix_rows.divisor - matrix_row))
            return i32(matrix * q.matrix_rows.divisor + matrix_row), column, height, width
        return scale_row, column, i32(1), width


@device
def _e4m3_value(word: int) -> float:
    values = registers(4, f32)
    unpack_e4m3(values, word)
    return values[0]


@device
def _e8m0_value(word: int) -> float:
    """It is float32's exponent, except that 0 means 2⁻¹²⁷ and 255 means NaN."""
    return reinterpret(u32(u32(word << 23) | u32(1 << 22 if (word + 1) & 0xFE == 0 else 0)), f32)


_VALUE_OF: dict[DType, Callable[[int], float]] = {
    FLOAT32: device(lambda word: reinterpret(u32(word), f32)),
    FLOAT16: device(lambda word: unpack_float16(word)[0]),
    FP8_E4M3: _e4m3_value,
    E8M0: _e8m0_value,
    UINT8: device(lambda word: reinterpret(u32(word | MAGIC_BITS), f32) - f32(MAGIC)),
    INT8: device(lambda word: reinterpret(u32(word ^ (MAGIC_BITS | 0x80)), f32) - f32(MAGIC + 0x80)),
}
"""For each dtype of a scale or a zero: its value, from its bits."""


@dataclass(frozen=True)
class ScaleType(Static):
    """A scale or a zero. In a register it is its bits."""

    dtype: DType

    @device
    def fetch(self, start: int, group: int) -> int:
        return self._load(start + i64(group) * self.size)

    @device
    def put(self, start: int, group: int, word: int) -> None:
        self._store(start + i64(group) * self.size, word)

    @property
    def value(self) -> Callable[[int], float]:
        """`value(word)` converts the bits to float32."""
        return _VALUE_OF[self.dtype]

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def _load(self) -> Callable[[int], int]:
        return load_word(self.size)

    @property
    def _store(self) -> Callable[[int, int], None]:
        return store_word(self.size)


@dataclass(frozen=True)
class ScaleVector(Static):
    """`count` neighbouring scales or zeros of `size` bytes each, from a multiple of `count`, in one load."""

    size: int
    count: int
    hints: str

    @device
    def fetch(self, words: Registers, start: int, group: int) -> None:
        if self.size * self.count < 4:
            words[0] = self._load_narrow(start + i64(group) * self.size)
        else:
            self._load_wide(words, start + i64(group) * self.size)

    @device
    def unpack(self, words: Registers) -> None:
        """Give each scale a word of its own."""
        for i in unrolled(self.count * (self.count > 1)):
            first = 8 * self.size * (self.count - 1 - i)
            words[self.count - 1 - i] = words[first >> 5] >> (first & 31) & (1 << 8 * self.size) - 1

    @property
    def _load_narrow(self) -> Callable[[int], int]:
        return load_word(self.size * self.count, self.hints)

    @property
    def _load_wide(self) -> memory.Load:
        return memory.load("global", self.size * self.count, hints=self.hints)


@dataclass(frozen=True)
class ThreadMap(Static):
    """An elementwise kernel's map from threads to a matrix. Each thread has a few `vectors`, `threads` apart."""

    vec_size: int
    vectors: int
    threads: int

    @device
    def start(self, row_vectors: FastDivmod) -> tuple[int, int]:
        row, index = divide_wide(i64(cuda.blockIdx.x) * (self.vectors * self.threads), row_vectors.divisor)
        return i32(row), i32(index + cuda.threadIdx.x)

    @device
    def locate(self, start: tuple[int, int], vector: int, row_vectors: FastDivmod) -> tuple[int, int]:
        """The row, which may be past the last, and the column of one of this thread's vectors."""
        rows_ahead, index = fast_divmod(i32(start[1] + vector * self.threads), row_vectors)
        return i32(start[0] + rows_ahead), i32(index * self.vec_size)
