"""Scattering new tokens into a KV cache, fused with rotary position embedding (RoPE).

    k_cache[b, h, p] = rope(k[b, h, t], p)      for t < lengths[b], where p = positions[b] + t
    v_cache[b, h, p] = v[b, h, t]               both through the page table, if there is one
    y[b, h, t] = rope(q[b, h, t], p)

A thread writes one vector of a key and the same vector of its value, or else one of a query. A token's heads are
neighbours, so they share its angles in L1. A cache of fp8 gets `saturate(new / scale[h])`. Packed tokens find their
sequence by a binary search of `cu_seqlens`.

A step of decoding takes as long as its chain of dependent loads, so those of the elements start before any lookup.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.append_kv.op import THREADS, AppendConfig, Copy, Extents, Faults, Sequences, Tables, Vector
from numbakern.attention.fp8 import scale_of
from numbakern.attention.kv_scales import FP8
from numbakern.attention.paged_kv import check_entry, exact_index_at, fetch_page, fetched_page
from numbakern.attention.params import Indices, PagedKV
from numbakern.compiler.language import (
    Registers,
    Static,
    architecture,
    at,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    u32,
    unrolled,
)
from numbakern.ptx import exact, sync
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.quantization.small_floats import Float8
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report

_PARTNER, _WORDS = 4, 8
"""A thread's words are those of its vector, and from `_PARTNER` on those of the vector that it pairs with."""


class Token(NamedTuple):
    """A token of one head, in the new tokens or in a cache. `matrix` is a sequence or a page, or 0 if packed."""

    matrix: int
    head: int
    row: int


@dataclass(frozen=True)
class Writer(Static):
    """Takes a thread's vector of q, k or v from the new tokens to its place."""

    vector: Vector

    @device
    def fetch(self, words: Registers, arrays: Copy, tables: Tables, source: Token, vector: int) -> None:
        fill(words, _WORDS, 0)
        if vector < arrays.vectors:
            row, half = at(arrays.new, source.matrix, source.head, source.row), tables.pairs // self._new.count
            self._new.fetch(words, row + vector * arrays.new_stride)
            if self._has_partner and vector < 2 * half:
                partner = vector ^ 1 if self._interleaved else vector + half if vector < half else vector - half
                self._new.fetch(part(words, _PARTNER), row + partner * arrays.new_stride)

    @device
    def rotate(self, words: Registers, tables: Tables, position: int, vector: int) -> None:
        """`x1 * cos - x2 * sin` for the first entry of a pair, and `x2 * cos + x1 * sin` for the second."""
        count, value, column = self._new.count, self._new.value, vector * self._new.count
        if column < 2 * tables.pairs:
            second = (column & 1) == 1 if self._interleaved else column >= tables.pairs
            pair = column >> 1 if self._interleaved else column - tables.pairs if second else column
            cosines, sines = registers(8, self._angles.value), registers(8, self._angles.value)
            self._angles.load(cosines, at(tables.cos, position, pair))
            self._angles.load(sines, at(tables.sin, position, pair))
            own, partners, rotated = registers(8, self._new.value), registers(8, self._new.value), registers(8, value)
            self._new.unpack(own, words)
            self._new.unpack(partners, part(words, _PARTNER))
            for i in unrolled(count):
                partner, angle = partners[i] if self._has_partner else own[i ^ 1], i >> self._interleaved
                sine = value(sines[angle]) if (second if self._has_partner else i & 1 == 1) else -value(sines[angle])
                rotated[i] = own[i] * value(cosines[angle]) + partner * sine
            self._new.pack(words, rotated)

    @device
    def store(self, words: Registers, arrays: Copy, target: Token, vector: int) -> None:
        if vector < arrays.vectors:
            address = at(arrays.cache, target.matrix, target.head, target.row) + vector * arrays.cache_stride
            if self._moves:
                self._cache.put(address, words)
                return
            values = registers(8, self._new.value)
            self._new.unpack(values, words)
            if self._quantizes:
                self._quantize(words, values, scale_of(arrays.scale, target.head))
                self._cache.put(address, words)
            else:
                self._cache.store(address, values)

    @device
    def _quantize(self, words: Registers, values: Registers, scale: float) -> None:
        """A zero stays one, even under a scale of 0."""
        quotients = registers(8, f32)
        fill(quotients, 8, 0)
        for i in unrolled(self._new.count):
            value = f32(values[i])
            quotients[i] = value if value == f32(0) else exact.divide(value, scale)
        for i in unrolled((self._new.count + 3) // 4):
            words[i] = self._codes.pack(part(quotients, 4 * i))

    @property
    def _interleaved(self) -> bool:
        return self.vector.interleaved

    @property
    def _has_partner(self) -> bool:
        """Whether the other entries of its pairs lie in another vector."""
        return self.vector.table is not None and (self.vector.count == 1 or not self.vector.interleaved)

    @property
    def _moves(self) -> bool:
        return self.vector.new == self.vector.cache

    @property
    def _quantizes(self) -> bool:
        return self.vector.cache in FP8

    @property
    def _new(self) -> Elements:
        return Elements(self.vector.new, self.vector.count)

    @property
    def _cache(self) -> Elements:
        return Elements(self.vector.cache, self.vector.count)

    @property
    def _angles(self) -> Elements:
        assert self.vector.table is not None
        return Elements(self.vector.table, self.vector.count // (1 if self._has_partner else 2))

    @property
    def _codes(self) -> Float8:
        return Float8(self.vector.cache)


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
    q_writer, k_writer, v_writer = Writer(config.q or config.k), Writer(config.k), Writer(config.v)
    paged, packed, rotates, has_q = config.paged, config.packed, config.k.table is not None, config.q is not None

    @cuda.jit(launch_bounds=THREADS)
    def append_kv(
        q: Copy,
        k: Copy,
        v: Copy,
        tables: Tables,
        sequences: Sequences,
        paged_kv: PagedKV,
        extents: Extents,
        faults: Faults,
    ) -> None:
        # Find this thread's vector, while the previous kernel is still running
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        rows, vector = divide_wide(index, extents.vectors)
        token, head = divide_wide(rows, extents.heads)
        matrix, row = divide_wide(token, max(extents.tokens, 1))
        is_q = has_q and head >= extents.kv_heads
        source = Token(matrix, head - extents.kv_heads if is_q else head, row)
        if architecture() >= 90:
            sync.griddepcontrol_wait()
        if packed and index <= extents.batch:
            check_entry(sequences.lengths, index, extents.tokens, faults.length)
        if index >= extents.threads:
            return

        # Start the loads, and find the token's place in its sequence and its row of the tables
        words, v_words = registers(_WORDS, u32), registers(_WORDS, u32)
        if is_q:
            q_writer.fetch(words, q, tables, source, vector)
        else:
            k_writer.fetch(words, k, tables, source, vector)
            v_writer.fetch(v_words, v, tables, source, vector)
        batch, place = find_place(sequences, extents, faults, source)
        position = place
        if rotates and (place >= 0) & (tables.positions.array.address != 0):
            position = exact_index_at(tables.positions, matrix, row)
            if (position < 0) | (position >= tables.rows):
                report(faults.rope_position, position, tables.rows - 1)
                place = -1

        # A query goes to the result
        if is_q:
            if place >= 0:
                q_writer.rotate(words, tables, position, vector)
            else:
                fill(words, _WORDS, 0)
            q_writer.store(words, q, source, vector)
            return

        # A key and its value go to the token's slot. The page's entry and the angles are in flight together
        if place < 0:
            return
        entry, target = registers(2, i32), Token(batch, head, place)
        if paged:
            fetch_page(entry, paged_kv, batch, place)
        if rotates:
            k_writer.rotate(words, tables, position, vector)
        if paged:
            page, slot, exists = fetched_page(entry, paged_kv, place)
            if not exists:
                found = exact_index_at(paged_kv.table, batch, divide(place, paged_kv.page_size)[0])
                report(faults.page, found, paged_kv.pages - 1)
                return
            target = Token(i64(page), head, i64(slot))
        k_writer.store(words, k, target, vector)
        v_writer.store(v_words, v, target, vector)

    @device
    def find_place(sequences: Sequences, extents: Extents, faults: Faults, source: Token) -> tuple[int, int]:
        """A new token's sequence, and its place in that sequence's cache. That is -1 if it is not to be written."""
        lengths = sequences.lengths
        if packed:
            batch, token, length = _find_sequence(lengths, extents, source.row)
        else:
            batch, token, longest = source.matrix, source.row, min(extents.tokens, extents.room)
            length = exact_index_at(lengths, batch, 0) if lengths.array.address else extents.tokens
            if (length < 0) | (length > longest):
                report(faults.length.out_of_range, length, longest)
                return batch, -1
        if token >= length:
            return batch, -1

        first = exact_index_at(sequences.positions, batch, 0)
        if (first < 0) & (sequences.signed != 0):  # an unsigned one that looks negative is out of range
            return batch, -1
        if (first < 0) | (first > extents.reach - length):
            report(faults.position, first, extents.reach - length)
            return batch, -1
        return batch, first + token

    return append_kv
