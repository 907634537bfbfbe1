"""The kernel that runs ahead of attention with a mask. It builds what FlexAttention calls a block mask.

1. A warp takes one tile of the mask, and finds it *empty* (all False or -inf), *full* (all True or 0) or *partial*. It
   stops reading as soon as it knows, so a dense bias is hardly read at all. A broadcast mask is classified once.
2. A thread block takes the strips of one head of one sequence. A warp lists a strip's blocks that are not empty, nor
   hidden by `causal`, `window` or the lengths. The strips are then ranked, so that the longest is scheduled first.

A small mask takes both steps in one launch, and a large one has a launch for each. `classify_plans.py` has the table.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numbakern.attention.checks import Faults
from numbakern.attention.classify_plans import (
    COUNT,
    ENTRIES,
    ENTRY_BYTES,
    MOST_WARPS,
    PARTIAL,
    SCHEDULED,
    Job,
    Kinds,
    MaskLayout,
    Tiling,
)
from numbakern.attention.paged_kv import find_page, report_page
from numbakern.attention.params import LONGEST, PagedKV, SeqlenInfo
from numbakern.attention.scheduler import WorkTile, clamp, dense_tile, keys_between, transposed
from numbakern.base.dtypes import BOOL, INT32, UINT8, DType
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import at, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, ballot, lane, lanemask_lt, syncwarp, vote_any
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import warp_index

_EMPTY, _FULL = 0, 2
"""A tile's kind. A partial one's is `_FULL + PARTIAL`."""
_IN_FLIGHT = 4
_KIND, _WORD, _PAIR = Elements(UINT8), Elements(INT32), Elements(INT32, 2)


def build(dtype: DType) -> Any:
    single, vector = Elements(dtype), Elements(dtype, VECTOR_BYTES // dtype.itemsize)
    hides, admits = (False, True) if dtype == BOOL else (-math.inf, 0.0)
    hidden_words, plain_words, sign_words = (
        tuple(np.full(vector.count, entry, dtype).view(np.uint32)) for entry in (hides, admits, -0.0)
    )
    hidden_value, plain_value = single.value(hides), single.value(admits)

    @cuda.jit(launch_bounds=LANES * MOST_WARPS)
    def attention_classify_mask(
        job: Job,
        mask: MaskLayout,
        kinds: Kinds,
        tiling: Tiling,
        seqlens: SeqlenInfo,
        paged_kv: PagedKV,
        faults: Faults,
        counter: Address,
    ) -> None:
        batch_head, classifier = divide(cuda.blockIdx.x, max(job.classifiers, 1))
        (batch, head), warps = divide(batch_head, job.heads), i32(cuda.blockDim.x // LANES)

        # Classify the tiles
        index = classifier * warps + warp_index()
        while (index < kinds.strips * kinds.blocks) & (job.classifiers > 0):
            strip, block = divide_wide(index, kinds.blocks)
            kind = classify(mask, tiling, batch, head, i32(strip), i32(block))
            if lane() == 0:
                _KIND.write(at(kinds.array, batch, head, strip, block), kind)
            index += job.classifiers * warps
        if job.strips == 0:
            return
        cuda.syncthreads()

        # List each strip's blocks
        oriented = transposed(seqlens) if tiling.keys_are_rows else seqlens
        tile = dense_tile(oriented, batch, head, i32(0), tiling.pack_gqa)
        if tiling.in_order:
            count_earlier_visits(job, kinds, tiling, oriented, tile, warps)
            cuda.syncthreads()
        list_blocks(job, kinds, tiling, oriented, tile, warps)
        cuda.syncthreads()
        schedule_strips(job, tiling, oriented, tile, warps)

        # The attention kernel checks only the pages that it loads, but a hidden key's page must exist too
        key = i32(cuda.threadIdx.x * paged_kv.page_size)
        while (key < tile.kv_length) & (faults.page != 0) & (head == 0):
            if not find_page(paged_kv, batch, key)[2]:
                report_page(seqlens, paged_kv, faults, batch, key)
            key = i32(min(key + cuda.blockDim.x * paged_kv.page_size, LONGEST))
        if (counter != 0) & (cuda.blockIdx.x == 0) & (cuda.threadIdx.x == 0):
            _WORD.write(counter, 0)

    @device
    def classify(mask: MaskLayout, tiling: Tiling, batch: int, head: int, strip: int, block: int) -> int:
        """Each lane takes one aligned vector of one query's entries at a time. It may reach into the next tile."""
        columns = i32(block * tiling.block_n), i32(block * tiling.block_n + tiling.block_n - 1)
        rows = _tokens(tiling, strip)
        (query, last_query), (key, last_key) = (columns, rows) if tiling.keys_are_rows else (rows, columns)
        queries, last_key = i32(min(last_query + 1, mask.queries) - query), min(last_key, i32(mask.keys - 1))
        count = i32(min(tiling.heads, mask.heads) * queries * mask.vectors)
        place = at(mask.array, batch, head * tiling.heads, query), queries, key, count

        words, whole = registers(4 * _IN_FLIGHT, u32), registers(_IN_FLIGHT, i32)
        first, admitted, altered = i32(0), u32(0), u32(0)
        while (first < count) & (not (vote_any(admitted != 0) & vote_any(altered != 0))):
            scattered = False
            for i in unrolled(_IN_FLIGHT):
                row, column, whole[i] = find_vector(mask, place, first + i * LANES + lane())
                scattered |= whole[i] == 0
                if whole[i]:
                    vector.fetch(part(words, 4 * i), row + column * single.size)
            for i in unrolled(_IN_FLIGHT):
                if whole[i]:
                    for j in unrolled(4):
                        admitted |= u32(words[4 * i + j] ^ hidden_words[j])
                        altered |= u32((words[4 * i + j] ^ plain_words[j]) & ~sign_words[j])

            # A vector that leaves its row, or whose entries are strided, is read an entry at a time
            for i in range(_IN_FLIGHT if scattered else 0):
                row, column, done = find_vector(mask, place, first + i * LANES + lane())
                if not done:
                    for j in unrolled(vector.count):
                        entry = single.read(row + clamp(column + j, key, last_key) * mask.array.strides[3])
                        admitted, altered = (
                            u32(admitted | (entry != hidden_value)),
                            u32(altered | (entry != plain_value)),
                        )
            first = i32(first + _IN_FLIGHT * LANES)
        any_admitted, any_altered = vote_any(admitted != 0), vote_any(altered != 0)
        return _FULL + PARTIAL * any_altered if any_admitted else _EMPTY

    @device
    def find_vector(mask: MaskLayout, place: tuple[int, ...], index: int) -> tuple[int, int, bool]:
        """The address of a vector's row, its first key, and whether one load can read it."""
        start, queries, key, count = place
        row_index, column = divide(min(index, count - 1), mask.vectors)
        head, query = divide(row_index, queries)
        row, contiguous = (
            start + head * mask.array.strides[1] + query * mask.array.strides[2],
            mask.array.strides[3] == single.size,
        )
        before = divide((row + key * single.size) & VECTOR_BYTES - 1, single.size)[0] if contiguous else i32(0)
        first = i32(key - before + column * vector.count)
        return row, first, contiguous & (first >= 0) & (first + vector.count <= mask.keys)

    return attention_classify_mask


@device
def _tokens(tiling: Tiling, strip: int) -> tuple[int, int]:
    """A strip's first and last token."""
    first_row = i32(strip * tiling.block_m)
    return divide(first_row, tiling.pack_gqa)[0], divide(first_row + tiling.block_m - 1, tiling.pack_gqa)[0]


@device
def _kind(kinds: Kinds, tiling: Tiling, seqlens: SeqlenInfo, tile: WorkTile, strip: int, block: int) -> int:
    """A tile is also empty if `causal`, `window` and the lengths hide it, as they do all that lie past the last."""
    begin, end = keys_between(seqlens, tile, *_tokens(tiling, strip))
    column = block * tiling.block_n
    if (begin < end) & (column < end) & (column + tiling.block_n > begin):
        return i32(_KIND.read(at(kinds.array, tile.batch, tile.head, strip, block)))
    return i32(_EMPTY)


@device
def _row(seqlens: SeqlenInfo, tile: WorkTile, strip: int) -> int:
    return at(seqlens.lists.table, tile.batch, tile.head, strip)


@device
def _count_before(chosen: bool, count: int) -> tuple[int, int]:
    """`count` plus the lower lanes that are chosen, and plus all that are."""
    lanes = ballot(chosen)
    return i32(count + cuda.popc(u32(lanes & lanemask_lt()))), i32(count + cuda.popc(lanes))


@device
def count_earlier_visits(
    job: Job, kinds: Kinds, tiling: Tiling, seqlens: SeqlenInfo, tile: WorkTile, warps: int
) -> None:
    """Each count waits in the entry that its block would have if none were left out."""
    for block in range(warp_index(), job.blocks, warps):
        count = i32(0)
        for first in range(0, job.strips, LANES):
            visited = _kind(kinds, tiling, seqlens, tile, first + lane(), block) != _EMPTY
            earlier, count = _count_before(visited, count)
            if visited:
                _WORD.write(_row(seqlens, tile, first + lane()) + ENTRIES + block * ENTRY_BYTES + _WORD.size, earlier)


@device
def list_blocks(job: Job, kinds: Kinds, tiling: Tiling, seqlens: SeqlenInfo, tile: WorkTile, warps: int) -> None:
    entry = registers(2, i32)
    for strip in range(warp_index(), job.strips, warps):
        row, count = _row(seqlens, tile, strip), i32(0)
        for first in range(0, job.blocks, LANES):
            block = first + lane()
            kind = _kind(kinds, tiling, seqlens, tile, strip, block)
            entry[0], entry[1] = block * tiling.block_n + (kind & PARTIAL), 0
            if (kind != _EMPTY) & (tiling.in_order != 0):
                entry[1] = _WORD.read(row + ENTRIES + block * ENTRY_BYTES + _WORD.size)
            syncwarp()
            index, count = _count_before(kind != _EMPTY, count)
            if kind != _EMPTY:
                _PAIR.store(row + ENTRIES + index * ENTRY_BYTES, entry)
        if lane() == 0:
            entry[0], entry[1] = LONGEST, 0
            _PAIR.store(row + ENTRIES + count * ENTRY_BYTES, entry)
            _WORD.write(row + COUNT, count)


@device
def schedule_strips(job: Job, tiling: Tiling, seqlens: SeqlenInfo, tile: WorkTile, warps: int) -> None:
    """A strip's place is the count of those that are longer, or as long and earlier."""
    scheduled = registers(2, i32)
    for strip in range(warp_index(), job.strips, warps):
        count, place = _WORD.read(_row(seqlens, tile, strip) + COUNT), i32(0)
        for first in range(0, 0 if tiling.in_order else job.strips, LANES):
            other = first + lane()
            others = _WORD.read(_row(seqlens, tile, min(other, job.strips - 1)) + COUNT)
            place = _count_before((other < job.strips) & (others + (other < strip) > count), place)[1]
        if lane() == 0:
            scheduled[0], scheduled[1] = strip, count
            _PAIR.store(_row(seqlens, tile, strip if tiling.in_order else place) + SCHEDULED, scheduled)
