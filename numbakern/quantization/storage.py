"""Device code that finds its way in a `Source`: runs of codes, scales, and groups."""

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
    u64,
    unrolled,
)
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.bits import load_word, store_word
from numbakern.ptx.convert import unpack_float16
from numbakern.quantization.formats import E8M0
from numbakern.quantization.small_floats import UNITS, UNITS_BITS, unpack_e4m3
from numbakern.quantization.source import Divisor, Source

_store_byte = store_word(1)


@dataclass(frozen=True)
class Constant(Static):
    """A plain frozen record, whose attributes kernels can then read as constants."""

    record: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "record"), name)


@device
def divided(count: int, by: Divisor) -> tuple[int, int]:
    """`divmod`, for a count from 0 to 2³¹ - 1."""
    quotient = i32(u64(u32(count)) * u64(u32(by.multiplier)) >> u64(by.shift & 63))
    return quotient, i32(count - quotient * by.value)


@dataclass(frozen=True)
class Plane(Static):
    """Runs of `count` codes of `bits` each, in packed rows. A run starts at a multiple of `count`, within its row."""

    bits: int
    count: int
    ragged: bool
    row_alignment: int = 1

    @property
    def nbytes(self) -> int:
        return max(self.bits * self.count // 8, 1)

    @property
    def words(self) -> int:
        return -(-self.bits * self.count // 32)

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
        if self.bits * self.count < 8:
            words[0] = u32(words[0] >> (column * self.bits & 7))

    @device
    def put(self, words: Registers, start: int, columns: int, row: int, column: int) -> None:
        """Runs must be whole bytes. The bits that pad a row are written as zeros."""
        length, offset = self._locate(columns, column)
        address = start + i64(row) * length + offset
        if self.ragged:
            left = i32(min(columns - column, self.count) * self.bits)
            for i in unrolled(self.nbytes):
                if 8 * i < left:
                    _store_byte(address + i, u32(words[i >> 2] >> 8 * (i & 3)) & (1 << min(left - 8 * i, 8)) - 1)
        elif self.nbytes < 4:
            self._store_narrow(address, words[0])
        else:
            self._store_wide(address, words)

    @device
    def _locate(self, columns: int, column: int) -> tuple[int, int]:
        """In bytes: a row's length, and a column's place in it."""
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
class Groups(Static):
    """Groups are numbered as the scales lie in memory. `tall` ones have several rows."""

    tall: bool

    @device
    def first_of_row(self, source: Source, row: int) -> int:
        if self.tall:
            matrix, within = divided(row, source.rows)
            return i32((matrix * source.down.value + divided(within, source.height)[0]) * source.across.value)
        return i32(row * source.across.value)

    @device
    def bounds(self, source: Source, group: int) -> tuple[int, int, int, int]:
        """Its first row and column, and its own height and width, which are less at an edge."""
        band, along = divided(group, source.across)
        column = i32(along * source.width.value)
        width = min(source.width.value, i32(source.columns - column))
        if self.tall:
            matrix, down = divided(band, source.down)
            within = i32(down * source.height.value)
            height = min(source.height.value, i32(source.rows.value - within))
            return i32(matrix * source.rows.value + within), column, height, width
        return band, column, i32(1), width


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
    UINT8: device(lambda word: reinterpret(u32(word | UNITS_BITS), f32) - f32(UNITS)),
    INT8: device(lambda word: reinterpret(u32(word ^ (UNITS_BITS | 0x80)), f32) - f32(UNITS + 0x80)),
}
"""For each dtype of a scale or a zero: its value, from its bits."""


@dataclass(frozen=True)
class Number(Static):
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
        """`value(word)`."""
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
class Packed(Static):
    """`count` neighbouring `Number`s of `size` bytes each, from a multiple of `count`, in one load."""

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
    def spread(self, words: Registers) -> None:
        """Give each a word of its own."""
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
class Sweep(Static):
    """Deals out a matrix's runs of `count` elements in order: `runs` of them to each of a block's `threads`."""

    count: int
    runs: int
    threads: int

    @device
    def start(self, runs_across: Divisor) -> tuple[int, int]:
        row, along = divide_wide(i64(cuda.blockIdx.x) * (self.runs * self.threads), runs_across.value)
        return i32(row), i32(along + cuda.threadIdx.x)

    @device
    def locate(self, start: tuple[int, int], run: int, runs_across: Divisor) -> tuple[int, int]:
        """The row, which may be past the last, and the column of one of this thread's runs."""
        further, along = divided(i32(start[1] + run * self.threads), runs_across)
        return i32(start[0] + further), i32(along * self.count)
