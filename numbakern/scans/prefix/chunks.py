"""A reduce-then-scan of items that are small arrays, such as an HMM's matrices or the elements of a Kalman filter.

    total[c] = x[cK] ∘ ... ∘ x[cK + K - 1]          y[t] = prefix[c - 1] ∘ x[cK] ∘ ... ∘ x[t],    for t in chunk c

A thread takes one chunk of K steps of a line, in order. A first launch finds the totals, the same kernel scans those
into the prefixes, and a last launch scans each chunk. Warps have no roles and share nothing. So a step costs two calls
of ∘, and a thread holds two items. `one_pass` would hold seven, and make five more calls in its scan over the lanes.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numba import cuda

from numbakern.base.functions import Signature
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, Static, device, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.prefix.one_pass import all_of
from numbakern.scans.prefix.operators import Field, combination, fields_of
from numbakern.scans.prefix.plans import CHUNK_THREADS, Component, Scan
from numbakern.tiles.elements import Elements, fill


@dataclass(frozen=True)
class ItemIO(Static):
    """Loads or stores an item's `size` elements of one contiguous array. `field` is the first one's."""

    field: Field
    index: int
    size: int

    @device
    def load(self, item: Registers, addresses: Any, position: int) -> None:
        values = registers(self._vector.count, self._vector.value)
        for access in unrolled(self.size // self._vector.count):
            self._vector.load(values, self._at(addresses, position, access))
            for i in unrolled(self._vector.count):
                self.field.set(part(item, (access * self._vector.count + i) * self._words), values[i])

    @device
    def store(self, item: Registers, addresses: Any, position: int) -> None:
        values = registers(self._vector.count, self._vector.value)
        for access in unrolled(self.size // self._vector.count):
            for i in unrolled(self._vector.count):
                values[i] = self.field.get(part(item, (access * self._vector.count + i) * self._words))
            self._vector.store(self._at(addresses, position, access), values)

    @device
    def _at(self, addresses: Any, position: int, access: int) -> int:
        return addresses[self.index] + position * self.size * self._vector.size + access * self._vector.nbytes

    @property
    def _vector(self) -> Elements:
        return Elements(self.field.dtype, math.gcd(self.size, VECTOR_BYTES // self.field.dtype.itemsize))

    @property
    def _words(self) -> int:
        return Elements(self.field.dtype).words


def build(traits: tuple[Signature, tuple[int, ...]]) -> Any:
    signature, sizes = traits
    scan = Scan(signature, tuple(Component(*[np.dtype(name)] * 3) for name in signature.results), tupled=True)
    fields, combine, words = fields_of(scan), combination(scan), scan.offsets[-1]
    arrays = [ItemIO(fields[sum(sizes[:i])], i, size) for i, size in enumerate(sizes)]
    load, store, addresses = all_of(arrays, ItemIO.load), all_of(arrays, ItemIO.store), ("q",) * len(sizes)

    @cuda.jit(launch_bounds=(CHUNK_THREADS, 1))
    def scan_chunks(
        results: Annotated[tuple[int, ...], addresses],
        sources: Annotated[tuple[int, ...], addresses],
        prefixes: Annotated[tuple[int, ...], addresses],
        length: I64,
        chunk: I64,
        chunks: I64,
        threads: I64,
        reverse: I32,
        reduces: I32,
    ) -> None:
        # Find the thread's chunk, and its prefix
        index = cuda.blockIdx.x * CHUNK_THREADS + cuda.threadIdx.x
        if index >= threads:
            return
        (line, own), running, item = divide_wide(index, chunks), registers(words, u32), registers(words, u32)
        step, end, has_prefix = own * chunk, min((own + 1) * chunk, length), own > 0 and not reduces
        fill(running, words, 0)
        fill(item, words, 0)
        if has_prefix:
            load(running, prefixes, index - 1)

        # Take its steps in order. Store every result, or if it `reduces` only the last
        while step < end:
            position = line * length + (length - 1 - step if reverse else step)
            load(item, sources, position)
            if has_prefix:
                combine(item, running, item)
            for i in unrolled(words):
                running[i] = item[i]
            step, has_prefix = step + 1, True
            if not reduces or step == end:
                store(running, results, index if reduces else position)

    return scan_chunks
