"""Moving a thread's share of a tile between the arrays and its items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32, unrolled
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.scans.prefix.items import Field
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import offset_of


class Cursor(NamedTuple):
    """Where a thread's share of a tile starts."""

    shape: tuple[int, ...]
    outer: int
    column: int
    step: int
    columns_left: int
    steps_left: int


Move = Callable[[Registers, Any, Cursor], None]


@dataclass(frozen=True)
class Transfer(Static):
    """For one array. A thread makes `accesses` of `vector` elements, `gap` steps apart.

    A vector runs along a line if `rows`, and else across lines. Arrays that allow no vectors, and the ends of those
    that do, go element by element.
    """

    dtype: DType
    field: Field
    index: int
    item_words: int
    accesses: int
    vector: int
    gap: int
    rows: bool
    flipped: bool

    @device
    def load(self, items: Registers, places: Any, cursor: Cursor) -> None:
        place = places[self.index]
        address, values = self._start(place, cursor), registers(self.vector, self._run.value)
        if self._whole(place, cursor):
            words = registers(self.accesses * self._run.words, u32)
            for access in unrolled(self.accesses):
                self._run.fetch(part(words, access * self._run.words), self._vector_at(address, place, access))
            for access in unrolled(self.accesses):
                self._run.unpack(values, part(words, access * self._run.words))
                for i in unrolled(self.vector):
                    self.field.set(self._item(items, access, i), values[self._slot(i)])
        else:
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    values[0] = 0
                    if self._inside(cursor, access, i):
                        values[0] = self._run.read(address + i * (place.along if self.rows else place.across))
                    self.field.set(self._item(items, access, i), values[0])
                address += self.gap * place.along

    @device
    def store(self, items: Registers, places: Any, cursor: Cursor) -> None:
        place = places[self.index]
        address, values = self._start(place, cursor), registers(self.vector, self._run.value)
        if self._whole(place, cursor):
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    values[self._slot(i)] = self.field.get(self._item(items, access, i))
                self._run.store(self._vector_at(address, place, access), values)
        else:
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    if self._inside(cursor, access, i):  # a result is contiguous, so the spacing is known
                        value = self.field.get(self._item(items, access, i))
                        self._run.write(address + i * self._direction * self._run.size, value)
                address += self.gap * place.along

    @device
    def prefetch(self, items: Registers, places: Any, cursor: Cursor) -> None:
        """Ask the L2 cache for a share that is to be loaded later."""
        place = places[self.index]
        if self._whole(place, cursor):
            address = self._start(place, cursor)
            for access in unrolled(self.accesses):
                prefetch_to_l2(self._vector_at(address, place, access))

    @device
    def _start(self, place: Any, cursor: Cursor) -> int:
        line = place.address + offset_of(cursor.outer, cursor.shape, place.strides) + cursor.column * place.across
        return line + cursor.step * place.along

    @device
    def _whole(self, place: Any, cursor: Cursor) -> bool:
        return place.whole != 0 and self._inside(cursor, self.accesses - 1, self.vector - 1)

    @device
    def _inside(self, cursor: Cursor, access: int, i: int) -> bool:
        if self.rows:
            return i32(access * self.gap + i) < cursor.steps_left
        return (i32(access * self.gap) < cursor.steps_left) & (i32(i) < cursor.columns_left)

    @device
    def _vector_at(self, start: int, place: Any, access: int) -> int:
        if self.rows:
            return start + (access * self.gap + self._slot(0)) * self._direction * self._run.size
        return start + access * place.along

    @device
    def _slot(self, i: int) -> int:
        return self.vector - 1 - i if self.flipped else i

    @device
    def _item(self, items: Registers, access: int, i: int) -> Registers:
        return part(items, (access * self.vector + i) * self.item_words)

    @property
    def _direction(self) -> int:
        return -1 if self.flipped else 1

    @property
    def _run(self) -> Elements:
        return Elements(self.dtype, self.vector)


def all_of(transfers: list[Transfer], method: Callable[..., None]) -> Move:
    """`move(items, places, cursor)`, which calls a method of each transfer in turn."""
    last = transfers[-1]
    earlier = all_of(transfers[:-1], method) if transfers[1:] else device(lambda items, places, cursor: None)

    @device
    def move(items: Registers, places: Any, cursor: Cursor) -> None:
        earlier(items, places, cursor)
        method(last, items, places, cursor)

    return move
