"""The queue by which a persistent kernel's producer warp tells its consumers what to work on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numbakern.base import dtypes
from numbakern.base.shared_layout import Buffer
from numbakern.compiler.language import Registers, Static, device, i32, registers_of, shared_memory
from numbakern.tiles.elements import Elements


@dataclass(frozen=True)
class WorkQueue(Static):
    """A circular buffer in shared memory, whose entries are a few int32 each and are numbered from 0.

    It has no barriers of its own. One thread `put`s an entry before it arrives at a pipeline's full barrier, and a
    consumer `get`s it after waiting there. So it needs a slot for each entry by which the producer can be ahead.
    """

    slots: Buffer
    """`Repeated(count, nbytes)`, where `count` is a power of two and `nbytes` a multiple of 16."""

    @property
    def entry(self) -> Callable[[], Registers]:
        """`entry = queue.entry()`, uninitialised."""
        return registers_of(self._words.count, np.int32)

    @device
    def put(self, index: int, entry: Registers) -> None:
        self._words.store(self._address(index), entry)

    @device
    def get(self, entry: Registers, index: int) -> None:
        self._words.load(entry, self._address(index))

    @device
    def _address(self, index: int) -> int:
        return i32(shared_memory() + self._start + (index & self._count - 1) * self._words.nbytes)

    @property
    def _words(self) -> Elements:
        return Elements(dtypes.INT32, self.slots.nbytes // 4, "shared")

    @property
    def _start(self) -> int:
        return self.slots.start

    @property
    def _count(self) -> int:
        assert self.slots.copies and self.slots.copies.bit_count() == 1
        return self.slots.copies
