"""The kernel of every elementwise op. A thread takes chunks: a few neighbouring elements of the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i64, part, registers, reinterpret, u32, u64, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.inline.plans import THREADS, Access, ElementwiseConfig, Source
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements

Place = tuple[int, tuple[int, ...]]
"""An operand's address and strides. A constant's two words are its address and its last stride."""


class Axis(NamedTuple):
    extent: I64
    multiplier: Annotated[int, "I"]
    shift: I32


@device
def _locate_narrow(place: Place, axes: tuple[Axis, ...], position: int) -> int:
    """The address of an element. Operands share the divisions, which are multiplications here."""
    address, strides = place
    rest = u32(position)
    for i in unrolled(len(axes) - 1):
        axis = axes[len(axes) - 1 - i]
        quotient = u32(u64(rest) * u64(axis.multiplier) >> u64(axis.shift))
        address += i64(u32(rest - quotient * u32(axis.extent))) * strides[len(axes) - 1 - i]
        rest = quotient
    return address + i64(rest) * strides[0]


@device
def _locate_wide(place: Place, axes: tuple[Axis, ...], position: int) -> int:
    address, strides = place
    for i in unrolled(len(axes) - 1):
        position, index = divide_wide(position, axes[len(axes) - 1 - i].extent)
        address += index * strides[len(axes) - 1 - i]
    return address + position * strides[0]


@dataclass(frozen=True)
class Operands(Static):
    """The operands from number `index` on: the first of them, and then the `rest`.

    A chunk of each lies in `words`, raw as in memory, so that every load is in flight before any is waited for.
    """

    sources: tuple[Source, ...]
    count: int
    narrow: bool
    index: int = 0

    @property
    def words(self) -> int:
        return self._own_words + (self._rest.words if self._more else 0)

    @device
    def fetch(self, words: Registers, places: Any, axes: Any, first: int, last: int, whole: bool) -> None:
        """Read the chunk from position `first`. Unless it is `whole`, positions past `last` repeat that one."""
        place = places[self.index]
        if self._constant:
            reinterpret(words, i64)[0], reinterpret(words, i64)[1] = place[0], place[1][-1]
        elif self._repeated:
            self._one.fetch(words, self._locate(place, axes, min(first, last)))
        elif self._vector and whole:
            self._chunk.fetch(
                words, place[0] + first * self._one.size if self._dense else self._locate(place, axes, first)
            )
        else:
            for i in unrolled(self.count):
                address = self._locate(place, axes, first + i if whole else min(first + i, last))
                if self._address:
                    reinterpret(words, i64)[i] = address
                else:
                    self._one.fetch(part(reinterpret(words, np.uint8), i * self._one.size), address)
        if self._more:
            self._rest.fetch(part(words, self._own_words), places, axes, first, last, whole)

    @device
    def values(self, words: Registers, i: int) -> Any:
        """The function's arguments for element `i` of the chunk."""
        values = registers(self._chunk.count, self._chunk.value)
        self._chunk.unpack(values, words)
        value = self._given(values[i if self._chunk.count > 1 else 0])
        if self._more:
            return (value,) + self._rest.values(part(words, self._own_words), i)  # noqa: RUF005
        return (value,)

    @property
    def _more(self) -> bool:
        return self.index + 1 < len(self.sources)

    @property
    def _rest(self) -> "Operands":
        return Operands(self.sources, self.count, self.narrow, self.index + 1)

    @property
    def _own_words(self) -> int:
        return max(self._chunk.words, 4)

    @property
    def _one(self) -> Elements:
        return Elements(self.sources[self.index].stored)

    @property
    def _chunk(self) -> Elements:
        return Elements(self._one.dtype, 1 if self._constant or self._repeated else self.count)

    @property
    def _given(self) -> Any:
        return dtypes.computed_as(self.sources[self.index].given).type

    @property
    def _locate(self) -> Callable[[Place, Any, int], int]:
        return _locate_narrow if self.narrow else _locate_wide

    @property
    def _constant(self) -> bool:
        return self.sources[self.index].access is Access.CONSTANT

    @property
    def _repeated(self) -> bool:
        return self.sources[self.index].access is Access.REPEATED

    @property
    def _address(self) -> bool:
        return self.sources[self.index].access is Access.ADDRESS

    @property
    def _dense(self) -> bool:
        return self.sources[self.index].access is Access.DENSE

    @property
    def _vector(self) -> bool:
        return self._dense or self.sources[self.index].access is Access.ROW


@dataclass(frozen=True)
class Results(Static):
    """The results from number `index` on. A chunk of each lies in `words`, as values."""

    dtypes: tuple[DType, ...]
    count: int
    index: int = 0

    @property
    def words(self) -> int:
        return self._own_words * (len(self.dtypes) - self.index)

    @device
    def keep(self, words: Registers, i: int, returned: Any) -> None:
        """Keep what the function returned for element `i` of the chunk."""
        if self._several:
            reinterpret(words, self._chunk.value)[i] = self._cast(returned[self.index])
        else:
            reinterpret(words, self._chunk.value)[i] = self._cast(returned)
        if self._more:
            self._rest.keep(part(words, self._own_words), i, returned)

    @device
    def store(self, words: Registers, addresses: Any, first: int, last: int) -> None:
        values, address = reinterpret(words, self._chunk.value), addresses[self.index] + first * self._one.size
        if first + self.count - 1 <= last:
            self._chunk.store(address, values)
        else:
            for i in unrolled(self.count - 1):
                if first + i <= last:
                    self._one.store(address + i * self._one.size, part(values, i))
        if self._more:
            self._rest.store(part(words, self._own_words), addresses, first, last)

    @property
    def _several(self) -> bool:
        return len(self.dtypes) > 1

    @property
    def _more(self) -> bool:
        return self.index + 1 < len(self.dtypes)

    @property
    def _rest(self) -> "Results":
        return Results(self.dtypes, self.count, self.index + 1)

    @property
    def _own_words(self) -> int:
        return 8  # 16 bytes of a half type, as float32

    @property
    def _one(self) -> Elements:
        return Elements(self.dtypes[self.index])

    @property
    def _chunk(self) -> Elements:
        return Elements(self.dtypes[self.index], self.count)

    @property
    def _cast(self) -> Any:
        return dtypes.computed_as(self.dtypes[self.index]).type


def elementwise_kernel(config: ElementwiseConfig, function: Callable[..., Any]) -> Any:
    """The kernel that applies a device function, which returns a value, or a tuple with one for each result."""
    count, rounds = config.count, config.rounds
    operands = Operands(config.sources, count, config.rank > 1 and not config.wide)
    results = Results(config.results, count)
    address_codes = ("q",) * len(config.results)
    place_codes = (("q", ("q",) * config.rank),) * len(config.sources)
    axis_codes = (Axis,) * config.rank

    @cuda.jit(launch_bounds=THREADS)
    def elementwise(
        addresses: Annotated[tuple[int, ...], address_codes],
        places: Annotated[tuple[Place, ...], place_codes],
        axes: Annotated[tuple[Axis, ...], axis_codes],
        total: I64,
    ) -> None:
        start, last = (cuda.blockIdx.x * (THREADS * rounds) + cuda.threadIdx.x) * count, total - 1
        if start > last:
            return
        inputs, outputs = registers(rounds * operands.words, u32), registers(results.words, u32)
        for i in unrolled(rounds * operands.words):
            inputs[i] = 0
        # Two calls, so that the usual one is straight code once `whole` is a constant.
        if start + ((rounds - 1) * THREADS + 1) * count <= total:
            for turn in unrolled(rounds):
                operands.fetch(
                    part(inputs, turn * operands.words), places, axes, start + turn * THREADS * count, last, True
                )
        else:
            for turn in unrolled(rounds):
                operands.fetch(
                    part(inputs, turn * operands.words), places, axes, start + turn * THREADS * count, last, False
                )
        for turn in unrolled(rounds):
            for i in unrolled(count):
                results.keep(outputs, i, function(*operands.values(part(inputs, turn * operands.words), i)))
            results.store(outputs, addresses, start + turn * THREADS * count, last)

    return elementwise
