"""Vectorized loads and stores of any dtype, with conversion to and from the type that it is computed in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, f32, registers, reinterpret, u32, unrolled
from numbakern.ptx import convert, memory


@dataclass(frozen=True)
class Elements(Static):
    """`count` neighbouring elements, aligned to their total size or to 16 bytes.

    In registers they are *words*, raw as in memory, or *values* of the type `value`: float32 for the half types,
    uint8 for bool, and otherwise their own. `load` and `store` go the whole way. A kernel that wants its loads in
    flight early uses `fetch`, and `unpack`s later.
    """

    dtype: DType
    count: int = 1
    space: str = "global"
    hints: str = ""
    """The cache hints of its loads, such as `memory.READ_ONCE`."""

    @property
    def size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.count * self.size

    @property
    def words(self) -> int:
        return max(self.nbytes // 4, 1)

    @property
    def value(self) -> Any:
        """The scalar type of a value: `registers(n, elements.value)`, or `elements.value(x)` to cast."""
        return np.uint8 if self.dtype == dtypes.BOOL else dtypes.computed_as(self.dtype).type

    @property
    def fetch(self) -> memory.Load:
        """`fetch(words, address)` loads raw words."""
        return memory.load(self.space, self.nbytes, unit=self._unit, hints=self.hints)

    @property
    def put(self) -> memory.Store:
        """`put(address, words)` stores raw words."""
        return memory.store(self.space, self.nbytes, unit=self._unit)

    @device
    def unpack(self, values: Registers, words: Registers) -> None:
        if self._half:
            for i in unrolled(self.words):
                low, high = self._unpack_pair(words[i])
                values[2 * i] = low
                if self.count > 1:
                    values[2 * i + 1] = high
        else:
            for i in unrolled(self.count):
                values[i] = reinterpret(words, self.value)[i]

    @device
    def pack(self, words: Registers, values: Registers) -> None:
        """Values may be of any numeric type. They are cast as by NumPy's `astype`."""
        if self._half:
            for i in unrolled(self.words):
                words[i] = self._pack_pair(f32(values[2 * i].real), f32(values[2 * i + (self.count > 1)].real))
        else:
            for i in unrolled(self.count):
                if self._boolean:
                    reinterpret(words, self.value)[i] = values[i] != 0
                elif self._complex:
                    reinterpret(words, self.value)[i] = values[i]
                else:
                    reinterpret(words, self.value)[i] = values[i].real

    @device
    def load(self, values: Registers, address: int) -> None:
        words = registers(self.words, u32)
        if self.nbytes < 4:
            words[0] = 0
        self.fetch(words, address)
        self.unpack(values, words)

    @device
    def store(self, address: int, values: Registers) -> None:
        words = registers(self.words, u32)
        self.pack(words, values)
        self.put(address, words)

    @device
    def read(self, address: int) -> Any:
        """The value of a single element."""
        values = registers(1, self.value)
        self._single.load(values, address)
        return values[0]

    @device
    def write(self, address: int, value: Any) -> None:
        """Store a single element."""
        values = registers(1, self.value)
        values[0] = value
        self._single.store(address, values)

    @property
    def _single(self) -> "Elements":
        return Elements(self.dtype, 1, self.space, self.hints)

    @property
    def _unit(self) -> int:
        return 8 if self.dtype in (dtypes.FLOAT64, dtypes.COMPLEX128) else 4

    @property
    def _half(self) -> bool:
        return self.dtype in dtypes.HALVES

    @property
    def _boolean(self) -> bool:
        return self.dtype == dtypes.BOOL

    @property
    def _complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def _pack_pair(self) -> Callable[[float, float], int]:
        return convert.pack_float16 if self.dtype == dtypes.FLOAT16 else convert.pack_bfloat16

    @property
    def _unpack_pair(self) -> Callable[[int], tuple[float, float]]:
        return convert.unpack_float16 if self.dtype == dtypes.FLOAT16 else convert.unpack_bfloat16


@device
def fill(values: Registers, count: int, value: Any) -> None:
    for i in unrolled(count):
        values[i] = value


@device
def assign(values: Registers, items: tuple[Any, ...]) -> None:
    """Copy a tuple, whose items have one type, to registers."""
    for i in unrolled(len(items)):
        values[i] = items[i]


@device
def scalar(bits: tuple[int, int], kind: Any) -> Any:
    """The value that a `Scalar` parameter holds, given its type."""
    words = registers(2, np.int64)
    words[0], words[1] = bits
    return reinterpret(words, kind)[0]
