"""The lists of `nearest` on the device: their keys, where they lie, and the heaps that they are collected in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Static, device, i32, i64, registers, reinterpret
from numbakern.gemm.pairwise.nearest_params import NONE, Lists, Queries
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements

_int32 = Elements(INT32)


@device
def count_of(queries: Queries, m: int) -> int:
    return _int32.read(queries.size) if queries.size else i32(m)


@device
def row_of(queries: Queries, position: int) -> int:
    return _int32.read(queries.rows + 4 * i64(position)) if queries.rows else i32(position)


@device
def splits_of(lists: Lists, count: int) -> int:
    return max(min(divide(lists.room, max(count, i32(1)))[0], lists.most_splits), i32(1))


@device
def split_range(tiles: int, split: int, splits: int) -> tuple[int, int]:
    """The first tile of a split of the corpus, and the one after its last."""
    each, extra = divide(tiles, splits)
    first = i32(split * each + min(split, extra))
    return first, i32(first + each + (split < extra))


@device
def precedes(key: int, index: int, other_key: int, other_index: int) -> bool:
    """The order of entries: ties go to the lower index."""
    return (key < other_key) | (key == other_key) & (index < other_index)


@dataclass(frozen=True)
class Entries(Static):
    """Entries whose costs are float32 or float64. The key and the index each have the cost's size."""

    cost: DType
    space: str = "global"

    @property
    def word(self) -> Any:
        return self._pair.value

    @property
    def nbytes(self) -> int:
        return self._pair.nbytes

    @property
    def empty(self) -> int:
        """The key of a place that holds no point. It follows all others, and its cost is NaN."""
        return self.word(np.iinfo(self.word).max)

    @device
    def key_of(self, cost: float) -> int:
        """NaN follows every number, and the two zeros are equal."""
        bits = reinterpret(self._float(cost + self._float(0)), self.word)
        return self._flipped(bits) if cost == cost else self.word(self.empty - 1)

    @device
    def cost_of(self, key: int) -> float:
        return reinterpret(self._flipped(key), self._float)

    @device
    def list_of(self, lists: Lists, position: int, split: int, splits: int) -> int:
        return lists.entries + (i64(position) * splits + split) * lists.capacity * self.nbytes

    @device
    def read(self, address: int) -> tuple[int, int]:
        pair = registers(2, self.word)
        self._pair.load(pair, address)
        return pair[0], i32(pair[1])

    @device
    def write(self, address: int, key: int, index: int) -> None:
        pair = registers(2, self.word)
        pair[0], pair[1] = key, index
        self._pair.store(address, pair)

    @device
    def _flipped(self, bits: int) -> int:
        return self.word(bits ^ self.empty) if bits < 0 else self.word(bits)

    @property
    def _float(self) -> Any:
        return self.cost.type

    @property
    def _pair(self) -> Elements:
        return Elements(np.dtype(f"i{self.cost.itemsize}"), 2, self.space)


@dataclass(frozen=True)
class Heap(Static):
    """A binary max-heap that one thread keeps, so that its root is the worst of the best `size` entries so far.

    Neighbouring places lie `stride` bytes apart. In shared memory, the heaps of a warp's threads are interleaved.
    """

    entries: Entries
    stride: int

    @device
    def clear(self, heap: int, size: int) -> None:
        for place in range(size):
            self.entries.write(heap + place * self.stride, self.entries.empty, NONE)

    @device
    def replace_root(self, heap: int, size: int, key: int, index: int) -> int:
        """Put an entry in place of the worst, and sift it down. Returns the root's new key."""
        place, child, root = i32(0), i32(1), self.entries.word(key)
        while child < size:
            child_key, child_index = self.entries.read(heap + child * self.stride)
            right = min(i32(child + 1), i32(size - 1))
            right_key, right_index = self.entries.read(heap + right * self.stride)
            if precedes(child_key, child_index, right_key, right_index):
                child, child_key, child_index = right, right_key, right_index
            if not precedes(key, index, child_key, child_index):
                break
            self.entries.write(heap + place * self.stride, child_key, child_index)
            root = child_key if place == 0 else root
            place, child = child, i32(2 * child + 1)
        self.entries.write(heap + place * self.stride, key, index)
        return root

    @device
    def sort_into(self, heap: int, size: int, target: int) -> None:
        """Heapsort, into a list in global memory, which may be the heap itself. The worst entry is its end."""
        place = i32(size - 1)
        while place >= 0:
            worst_key, worst_index = self.entries.read(heap)
            key, index = self.entries.read(heap + place * self.stride)
            self.replace_root(heap, place, key, index)
            self._list.write(target + place * self._list.nbytes, worst_key, NONE if place == size - 1 else worst_index)
            place = i32(place - 1)

    @property
    def _list(self) -> Entries:
        return Entries(self.entries.cost)
