"""A dense run of bytes as bits: one for each byte, which is set unless that is zero."""

from dataclasses import dataclass

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, part, registers, u32, unrolled
from numbakern.tiles.elements import Elements

_BYTES = Elements(dtypes.UINT8, 16)


@device
def _bits(flags: Registers) -> int:
    """Those of one vector. The product gathers the top bits of a word's four bytes."""
    word = u32(0)
    for i in unrolled(_BYTES.words):
        tops = u32((u32(flags[i] & 0x7F7F7F7F) + 0x7F7F7F7F | flags[i]) & 0x80808080)
        word = u32(word | u32(tops * 0x00204081) >> 28 << 4 * i)
    return word


@dataclass(frozen=True)
class NonzeroBits(Static):
    """A block of `threads` takes a tile of `nbytes`, as vectors of 16 bytes that the threads take in turn."""

    threads: int
    nbytes: int

    @property
    def vectors(self) -> int:
        """Of each thread."""
        return self.nbytes // (self.threads * _BYTES.count)

    @device
    def load(self, bits: Registers, source: int, size: int) -> None:
        """16 bits for each of the thread's vectors. `source` is aligned, and the bits from byte `size` on are 0."""
        flags = registers(self.vectors * _BYTES.words, u32)
        for i in unrolled(self.vectors):
            if self._first_byte(i) + _BYTES.count <= size:
                _BYTES.fetch(part(flags, i * _BYTES.words), source + self._first_byte(i))
        for i in unrolled(self.vectors):
            byte = start = self._first_byte(i)
            bits[i] = _bits(part(flags, i * _BYTES.words)) if start + _BYTES.count <= size else u32(0)
            while byte < size < start + _BYTES.count:  # the vector in which the run ends
                bits[i], byte = bits[i] | u32(_BYTES.read(source + byte) != 0) << byte - start, byte + 1

    @device
    def offset(self, vector: int) -> int:
        """Where the bits of one of the thread's vectors lie among the tile's, in bytes."""
        return self._first_byte(vector) >> 3

    @device
    def _first_byte(self, vector: int) -> int:
        return (vector * self.threads + cuda.threadIdx.x) * _BYTES.count
