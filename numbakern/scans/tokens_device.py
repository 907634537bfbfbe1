"""A `TokenTensor` in a kernel: an element's address, and the prefetch of one channel's tokens into registers."""

from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, registers, u32, unrolled
from numbakern.ptx.arithmetic import mad_wide, opaque
from numbakern.ptx.bits import load_word
from numbakern.ptx.memory import store_if
from numbakern.scans.tokens import TokenTensor
from numbakern.tiles.elements import Elements

_load_half = load_word(2)


@device
def token_at(tensor: TokenTensor, batch: int, token: int, head: int, channel: int) -> int:
    """The address of one element."""
    row = mad_wide(tensor.address + batch * tensor.batch_stride, token, tensor.token_stride)
    return row + head * tensor.head_stride + channel * tensor.channel_stride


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
            self._fetch_one(words, i, mad_wide(address, clamped, stride))

    @device
    def fetch_inside(self, words: Registers, address: int, stride: int, token: int) -> None:
        """`fetch` where no token is past the last, in half the instructions."""
        at = mad_wide(address, token, stride)
        for i in unrolled(self.count):
            self._fetch_one(words, i, at)
            at = opaque(at + i64(stride) * self.spacing)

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

    @device
    def _fetch_one(self, words: Registers, index: int, address: int) -> None:
        if self._one.size == 2:
            words[index] = _load_half(address)
        else:
            self._one.fetch(part(words, index * self._one.words), address)

    @property
    def _one(self) -> Elements:
        return Elements(self.dtype)

    @property
    def _store_if(self) -> Any:
        return store_if(self.dtype.itemsize)
