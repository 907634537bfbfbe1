"""Scattering new tokens into a KV cache. A thread copies one vector of a key, and the same vector of its value.

cache[b, h, positions[b] + t] = new[b, h, t]    for t < lengths[b], through the page table if there is one
"""

from typing import Any

from numba import cuda

from numbakern.attention.append_kv.op import THREADS, AppendConfig, Copy, Extents, Faults
from numbakern.attention.paged_kv import exact_index_at, find_page
from numbakern.attention.problem import Indices, PagedKV
from numbakern.compiler.language import at, device, registers, u32
from numbakern.compiler.parameters import I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.tiles.status import report


def _copier(nbytes: int) -> Any:
    load, store = memory.load("global", nbytes), memory.store("global", nbytes)

    @device
    def copy(arrays: Copy, matrix: int, slot: int, batch: int, head: int, token: int, vector: int) -> None:
        if vector < arrays.vectors:
            words = registers(4, u32)
            load(words, at(arrays.new, batch, head, token) + vector * arrays.new_stride)
            store(at(arrays.cache, matrix, head, slot) + vector * arrays.cache_stride, words)

    return copy


def build(config: AppendConfig) -> Any:
    copy_k, copy_v, paged = _copier(config.k_bytes), _copier(config.v_bytes), config.paged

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
        if index >= extents.threads:
            return
        row, vector = divide_wide(index, extents.vectors)
        batch_head, token = divide_wide(row, max(extents.tokens, 1))
        batch, head = divide_wide(batch_head, extents.heads)

        # Check the length and the position. An unsigned position that looks negative is out of range
        first, longest = exact_index_at(positions, batch, 0), min(extents.tokens, extents.room)
        length = exact_index_at(lengths, batch, 0) if lengths.array.address else extents.tokens
        if (length < 0) | (length > longest):
            report(faults.length, length, longest)
            return
        if (token >= length) | ((first < 0) & (signed != 0)):
            return
        if (first < 0) | (first > extents.room - length):
            report(faults.position, first, extents.room - length)
            return

        # Find the token's slot, and copy
        matrix, slot = batch, first + token
        if paged:
            matrix, slot, exists = find_page(paged_kv, batch, first + token)
            if not exists:
                entry = divide(first + token, paged_kv.page_size)[0]
                report(faults.page, exact_index_at(paged_kv.table, batch, entry), paged_kv.pages - 1)
                return
        copy_k(k, matrix, slot, batch, head, token, vector)
        copy_v(v, matrix, slot, batch, head, token, vector)

    return append_kv
