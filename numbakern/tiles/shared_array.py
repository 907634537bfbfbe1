"""A buffer of a `SharedLayout` as an array of one dtype, indexed by element."""

from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Buffer
from numbakern.compiler.language import Registers, Static, device, i32, shared_memory
from numbakern.tiles.elements import Elements


@dataclass(frozen=True)
class SharedArray(Static):
    """`load` reads a vector of `count` elements, from an index that is a multiple of `count`."""

    buffer: Buffer
    dtype: DType
    count: int = 1

    @device
    def address(self, index: int) -> int:
        return i32(shared_memory() + self._start) + index * self._elements.size

    @device
    def read(self, index: int) -> Any:
        return self._elements.read(self.address(index))

    @device
    def write(self, index: int, value: Any) -> None:
        self._elements.write(self.address(index), value)

    @device
    def load(self, values: Registers, index: int) -> None:
        self._elements.load(values, self.address(index))

    @property
    def _start(self) -> int:
        return self.buffer.start

    @property
    def _elements(self) -> Elements:
        return Elements(self.dtype, self.count, "shared")
