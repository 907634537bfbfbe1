"""Where a block works, and how it reads and writes tensors with ragged edges."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.scans.recurrent.parameters import Sizes, Tensor
from numbakern.scans.recurrent.problem import ABSENT
from numbakern.scans.recurrent.segments import SEGMENT_MULTIPLE
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.tiles.elements import Elements, fill


class Place(NamedTuple):
    """One slice of the state's rows, of one head, over one segment of one sequence."""

    sequence: int
    segment: int
    head: int
    group: int
    slice: int
    batch: int
    start: int
    length: int
    left: int
    """Tokens from the start of the segment to the end of the sequence."""
    total: int
    """Tokens of the whole sequence."""


@device
def locate(varlen: Varlen, sizes: Sizes, summary: bool) -> Place:
    rest, own_slice = divide(cuda.blockIdx.x, sizes.slices)
    rest, head = divide(rest, sizes.heads)
    sequence, segment = divide(rest, sizes.segments - 1 if summary else sizes.segments)
    batch, first, total = sequence_bounds(varlen, sequence)
    most = divide(total, sizes.segments)[0] + SEGMENT_MULTIPLE & -SEGMENT_MULTIPLE
    skipped = min(segment * most, total)
    left, group = i32(total - skipped), divide(head, sizes.heads_in_group)[0]
    start, length = i32(first + skipped), i32(min(most, left))
    return Place(sequence, segment, head, group, own_slice, batch, start, length, left, total)


@device
def at(tensor: Tensor, first: int, second: int, third: int, last: int) -> int:
    """The address of an element."""
    return tensor.address + first * tensor.first + second * tensor.second + third * tensor.third + last * tensor.last


@device
def at_token(tensor: Tensor, place: Place, token: int, head: int, column: int) -> int:
    """The same, with `token` counted from the start of the segment."""
    return at(tensor, place.batch, place.start, head, column) + token * tensor.second


@dataclass(frozen=True)
class Run(Static):
    """`count` elements, `stride` bytes apart, of which the first `valid` exist. The rest read as 0.

    A `vector` is contiguous and aligned, and exists wholly or not at all. Of the dtype `ABSENT` nothing exists.
    """

    dtype: DType
    count: int = 1
    vector: bool = False

    @property
    def present(self) -> bool:
        return self.dtype != ABSENT

    @property
    def piece(self) -> Elements:
        """What one access moves."""
        return Elements(self.dtype if self.present else dtypes.FLOAT32, self.count if self.vector else 1)

    @property
    def pieces(self) -> int:
        return 1 if self.vector else self.count

    @property
    def words(self) -> int:
        return self.pieces * self.piece.words

    @device
    def fetch(self, words: Registers, address: int, stride: int, valid: int) -> None:
        fill(words, self.words, 0)
        if self.present:
            for i in unrolled(self.pieces):
                if i < valid:
                    self.piece.fetch(part(words, i * self.piece.words), address + i * stride)

    @device
    def load(self, values: Registers, address: int, stride: int, valid: int) -> None:
        words = registers(self.words, u32)
        self.fetch(words, address, stride, valid)
        for i in unrolled(self.pieces):
            self.piece.unpack(part(values, i), part(words, i * self.piece.words))

    @device
    def store(self, address: int, stride: int, valid: int, values: Registers) -> None:
        for i in unrolled(self.pieces):
            if i < valid:
                self.piece.store(address + i * stride, part(values, i))

    @device
    def value_of(self, words: Registers) -> Any:
        """The single element that `fetch` gave."""
        values = registers(1, self.piece.value)
        self.piece.unpack(values, words)
        return values[0]

    @device
    def read(self, address: int, valid: bool) -> Any:
        """A single element."""
        words = registers(self.words, u32)
        self.fetch(words, address, 0, i32(valid))
        return self.value_of(words)
