"""What a scan combines. An *item* holds one value of each component, as raw words in registers.

Raw words can be shuffled, shared and published without regard to their dtypes, so one kernel serves every scan.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.user.gpu import device_function
from numbakern.ptx import memory
from numbakern.ptx.warp import shfl
from numbakern.scans.prefix.plans import Scan
from numbakern.tiles.reductions import add, larger

Combine = Callable[[Registers, Registers, Registers], None]


@device
def _log_add_exp(first: float, second: float) -> float:
    top = larger(first, second)
    return top if math.isinf(top) else top + math.log1p(math.exp(-abs(first - second)))


_FUNCTIONS = {
    "sum": add,
    "product": device(lambda first, second: first * second),
    "max": larger,
    "min": device(lambda first, second: first if first < second or first != first else second),
    "logsumexp": _log_add_exp,
}


@dataclass(frozen=True)
class Field(Static):
    """One component of an item. A value of under 4 bytes takes a whole word."""

    dtype: DType
    offset: int

    @device
    def get(self, item: Registers) -> Any:
        return self._value(reinterpret(part(item, self.offset), self.held)[0])

    @device
    def set(self, item: Registers, value: Any) -> None:
        reinterpret(part(item, self.offset), self.held)[0] = self._value(value)

    @property
    def held(self) -> Any:
        return self.dtype.type if self.dtype.itemsize >= 4 else np.int32

    @property
    def _value(self) -> Any:
        return np.bool_ if self.dtype == dtypes.BOOL else self.dtype.type


def fields_of(scan: Scan) -> list[Field]:
    return [Field(component.value, offset) for component, offset in zip(scan.components, scan.offsets, strict=False)]


def _reader(fields: list[Field]) -> Callable[[Registers], tuple[Any, ...]]:
    first = fields[0]
    if len(fields) == 1:
        return device(lambda item: (first.get(item),))
    rest = _reader(fields[1:])
    return device(lambda item: (first.get(item),) + rest(item))  # noqa: RUF005 (Numba has no starred tuples)


def _writer(fields: list[Field]) -> Callable[[Registers, tuple[Any, ...]], None]:
    last, index = fields[-1], len(fields) - 1
    earlier = _writer(fields[:-1]) if index else device(lambda item, values: None)

    @device
    def write(item: Registers, values: tuple[Any, ...]) -> None:
        earlier(item, values)
        last.set(item, values[index])

    return write


def combination(scan: Scan) -> Combine:
    """`combine(result, first, second)` for items. `result` may be either of the others."""
    fields = fields_of(scan)
    if isinstance(scan.combine, str):
        return _applying(_FUNCTIONS[scan.combine], fields, scan.tupled)
    count = len(scan.combine.results)
    combine, inside = _applying(device_function(scan.combine), fields[:count], scan.tupled), fields[-1]

    @device
    def unless_padding(result: Registers, first: Registers, second: Registers) -> None:
        both = inside.get(first) & inside.get(second)
        if both:
            combine(result, first, second)
        inside.set(result, both)

    return combine if count == len(fields) else unless_padding


def _applying(function: Callable[..., Any], fields: list[Field], tupled: bool) -> Combine:
    if not tupled:
        only = fields[0]
        return device(lambda result, first, second: only.set(result, function(only.get(first), only.get(second))))
    read, write = _reader(fields), _writer(fields)
    return device(lambda result, first, second: write(result, function(read(first), read(second))))


@dataclass(frozen=True)
class Items(Static):
    """A thread's items at one step: one for each of its `columns` lines.

    `along` lanes of a warp share those lines, and they are `spacing` lanes apart. A scan need have no identity, so a
    running total comes with a flag that says whether it holds anything yet.
    """

    combine_one: Combine
    item_words: int
    columns: int
    along: int
    spacing: int

    @property
    def words(self) -> int:
        return self.item_words * self.columns

    @property
    def rounds(self) -> int:
        return self.along.bit_length() - 1

    @property
    def shift_up(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("up", self.words)

    @property
    def take_from(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("idx", self.words)

    @property
    def load_shared(self) -> memory.Load:
        return memory.load("shared", 4 * self.words) if self._power_of_two else self._word_by_word("ld")

    @property
    def store_shared(self) -> memory.Store:
        return memory.store("shared", 4 * self.words) if self._power_of_two else self._word_by_word("st")

    @device
    def copy(self, target: Registers, source: Registers) -> None:
        for i in unrolled(self.words):
            target[i] = source[i]

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        for column in unrolled(self.columns):
            start = column * self.item_words
            self.combine_one(part(result, start), part(first, start), part(second, start))

    @device
    def extend(self, total: Registers, begun: bool, more: Registers) -> None:
        """Add `more` at the end of a running total."""
        if begun:
            self.combine(total, total, more)
        else:
            self.copy(total, more)

    @device
    def scan_lanes(self, own: Registers, position: int) -> None:
        """Make each lane's items the total of its own and those of the lanes before it."""
        earlier = registers(self.words, u32)
        for i in unrolled(self.rounds):
            self.shift_up(earlier, own, self.spacing << i)
            if position >= 1 << i:
                self.combine(own, earlier, own)

    @property
    def _power_of_two(self) -> bool:
        return self.words & (self.words - 1) == 0

    def _word_by_word(self, access: str) -> Any:
        words, load, store = self.words, memory.load("shared", 4), memory.store("shared", 4)

        @device
        def load_all(target: Registers, address: int) -> None:
            for i in unrolled(words):
                load(part(target, i), address + 4 * i)

        @device
        def store_all(address: int, source: Registers) -> None:
            for i in unrolled(words):
                store(address + 4 * i, part(source, i))

        return load_all if access == "ld" else store_all
