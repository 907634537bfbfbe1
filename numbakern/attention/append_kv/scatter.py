"""Scattering new tokens into a KV cache. A thread writes one vector of a key, and the same vector of its value.

    cache[b, h, positions[b] + t] = new[b, h, t]    for t < lengths[b], through the page table if there is one

A cache of fp8 gets `saturate(new / scale[h])`. Packed tokens find their sequence by a binary search of `cu_seqlens`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.append_kv.op import THREADS, AppendConfig, Copy, Extents, Faults, Vector
from numbakern.attention.fp8 import scale_of
from numbakern.attention.paged_kv import check_entry, exact_index_at, find_page
from numbakern.attention.problem import Indices, PagedKV
from numbakern.compiler.language import Registers, Static, at, device, f32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx import exact, memory
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.quantization.small_floats import Float8
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report


class Token(NamedTuple):
    """A token of one head, in the new tokens or in a cache. `matrix` is a sequence or a page, or 0 if packed."""

    matrix: int
    head: int
    row: int


@dataclass(frozen=True)
class Writer(Static):
    vector: Vector

    @device
    def write(self, arrays: Copy, target: Token, source: Token, vector: int) -> None:
        if vector < arrays.vectors:
            words = registers(4, u32)
            words[0] = 0
            self._load(words, at(arrays.new, source.matrix, source.head, source.row) + vector * arrays.new_stride)
            if self._quantizes:
                self._quantize(words, scale_of(arrays.scale, source.head))
            self._store(at(arrays.cache, target.matrix, target.head, target.row) + vector * arrays.cache_stride, words)

    @device
    def _quantize(self, words: Registers, scale: float) -> None:
        """Replace the elements by their codes. A zero stays one, even under a scale of 0."""
        values, quotients = registers(8, self._new.value), registers(8, f32)
        self._new.unpack(values, words)
        fill(quotients, 8, 0)
        for i in unrolled(self._new.count):
            value = f32(values[i])
            quotients[i] = value if value == f32(0) else exact.divide(value, scale)
        for i in unrolled((self._new.count + 3) // 4):
            words[i] = self._codes.pack(part(quotients, 4 * i))

    @property
    def _quantizes(self) -> bool:
        return self.vector.new != self.vector.cache

    @property
    def _new(self) -> Elements:
        return Elements(self.vector.new, self.vector.count)

    @property
    def _codes(self) -> Float8:
        return Float8(self.vector.cache)

    @property
    def _load(self) -> memory.Load:
        return memory.load("global", self._new.nbytes)

    @property
    def _store(self) -> memory.Store:
        return memory.store("global", self.vector.count * self.vector.cache.itemsize)


@device
def _find_sequence(cu_seqlens: Indices, extents: Extents, row: int) -> tuple[int, int, int]:
    """A packed token's sequence, its index there, and the sequence's length. That is 0 if `cu_seqlens` is bad there."""
    batch, beyond = i64(0), extents.batch
    while beyond - batch > 1:
        middle = batch + beyond >> 1
        if exact_index_at(cu_seqlens, middle, 0) <= row:
            batch = middle
        else:
            beyond = middle
    start, end = exact_index_at(cu_seqlens, batch, 0), exact_index_at(cu_seqlens, beyond, 0)
    sound = (start >= 0) & (start <= row) & (start <= end) & (end <= extents.tokens) & ((batch > 0) | (start == 0))
    return (batch, row - start, end - start) if sound else (batch, i64(0), i64(0))


def build(config: AppendConfig) -> Any:
    k_writer, v_writer, paged, packed = Writer(config.k), Writer(config.v), config.paged, config.packed

    @cuda.jit(launch_bounds=THREADS)
    def append_kv(
        k: Copy,
        v: Copy,
        positions: Indices,
        lengths: Indices,
        signed: I32,
        paged_kv: PagedKV,
        extents: Extents,
        faults: Faults,
    ) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if packed and index <= extents.batch:
            check_entry(lengths, index, extents.tokens, faults.length)
        if index >= extents.threads:
            return
        rows, vector = divide_wide(index, extents.vectors)
        batch_head, row = divide_wide(rows, max(extents.tokens, 1))
        matrix, head = divide_wide(batch_head, extents.heads)
        source = Token(matrix, head, row)

        # Find the token's sequence, and check its length
        if packed:
            batch, token, length = _find_sequence(lengths, extents, row)
        else:
            batch, token, longest = matrix, row, min(extents.tokens, extents.room)
            length = exact_index_at(lengths, batch, 0) if lengths.array.address else extents.tokens
            if (length < 0) | (length > longest):
                report(faults.length.out_of_range, length, longest)
                return
        if token >= length:
            return

        # Check its position. An unsigned one that looks negative is out of range
        first = exact_index_at(positions, batch, 0)
        if (first < 0) & (signed != 0):
            return
        if (first < 0) | (first > extents.room - length):
            report(faults.position, first, extents.room - length)
            return

        # Find the token's slot, and write it
        target = Token(batch, head, first + token)
        if paged:
            page, slot, exists = find_page(paged_kv, batch, first + token)
            if not exists:
                entry = divide(first + token, paged_kv.page_size)[0]
                report(faults.page, exact_index_at(paged_kv.table, batch, entry), paged_kv.pages - 1)
                return
            target = Token(i64(page), head, i64(slot))
        k_writer.write(k, target, source, vector)
        v_writer.write(v, target, source, vector)

    return append_kv
