"""Loading one channel's tokens a chunk ahead of their use, whatever the array's strides."""

from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32, unrolled
from numbakern.ptx.addresses import advanced
from numbakern.ptx.predicated import store_if
from numbakern.tiles.elements import Elements


@dataclass(frozen=True)
class Column(Static):
    """A thread's `count` elements of one array for one chunk, `spacing` tokens apart."""

    dtype: DType
    count: int
    spacing: int

    @property
    def words(self) -> int:
        return self.count * self._one.words

    @device
    def fetch(self, words: Registers, address: int, stride: int, token: int, last: int) -> None:
        """Start the loads. Past the `last` token they read that again."""
        for i in unrolled(self.count):
            clamped = min(i32(token + i * self.spacing), last)
            self._one.fetch(part(words, i * self._one.words), advanced(address, clamped, stride))

    @device
    def value(self, words: Registers, index: int) -> float:
        values = registers(1, self._one.value)
        self._one.unpack(values, part(words, index * self._one.words))
        return values[0]

    @device
    def store(self, address: int, value: float, wanted: bool) -> None:
        values, words = registers(1, self._one.value), registers(self._one.words, u32)
        values[0] = value
        self._one.pack(words, values)
        self._store_if(address, words, wanted)

    @property
    def _one(self) -> Elements:
        return Elements(self.dtype)

    @property
    def _store_if(self) -> Any:
        return store_if(self.dtype.itemsize)
