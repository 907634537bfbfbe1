"""Stream-K over the KV cache: how persistent blocks divide the keys of all sequences among them.

A *tile* is all the queries of one sequence under one set of neighbouring KV heads, and it has an iteration for each
block of its keys. The iterations of all tiles are laid end to end, a set of heads at a time, and each block takes an
equal range of them, whatever the lengths. Where that range meets a tile, it is a *segment*. A block writes the result
of a tile that it has to itself, and otherwise leaves a partial result for `combine.py`.

Every warp works the segments out for itself from the lengths, so the same lengths always give the same splits.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from numba import cuda

from numbakern.attention.classify_plans import ENTRY_BYTES
from numbakern.attention.params import SeqlenInfo
from numbakern.attention.scheduler import Row, SequenceSearch, WorkTile, dense_tile, length_of, list_at, list_length
from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, registers
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements

_SPLIT_RANGE = Elements(dtypes.INT32, 2)


class Cursor(NamedTuple):
    """The tile that a block has come to."""

    head_set: int
    batch: int
    first_iter: int
    """The tile's first iteration, among those of all tiles."""
    iters_per_block: int


class Segment(NamedTuple):
    batch: int
    head: int
    """The first KV head of the set."""
    kv_length: int
    start: int
    """That of its `KeyBlocks`."""
    iters: int
    """This is 0 or less once the block's range is done."""
    tile_iters: int


@dataclass(frozen=True)
class StreamKScheduler(SequenceSearch):
    block_n: int
    heads: int
    windowed: bool
    listed: bool = field(default=False, kw_only=True)

    @device
    def first(self, seqlens: SeqlenInfo, head_sets: int) -> Cursor:
        """All of a warp's threads must call it. No load of keys can start until it returns, so it is kept short."""
        set_iters = self.total(seqlens)
        iters_per_block = divide(set_iters * head_sets + cuda.gridDim.x - 1, cuda.gridDim.x)[0]
        return self.locate(seqlens, set_iters, cuda.blockIdx.x * iters_per_block, iters_per_block)

    @device
    def locate(self, seqlens: SeqlenInfo, set_iters: int, iteration: int, iters_per_block: int) -> Cursor:
        head_set, offset = divide(iteration, set_iters)
        batch, passed = self.find(seqlens, offset)
        return Cursor(head_set, batch, i32(head_set * set_iters + passed), iters_per_block)

    @device
    def segment(self, seqlens: SeqlenInfo, head_sets: int, cursor: Cursor) -> Segment:
        kv_length, key, tile_iters = self.keys(seqlens, cursor.batch)
        begin = i32(cuda.blockIdx.x * cursor.iters_per_block - cursor.first_iter)
        skipped, end = max(begin, i32(0)), min(i32(begin + cursor.iters_per_block), tile_iters)
        iters, head = i32(end - skipped if cursor.head_set < head_sets else 0), i32(cursor.head_set * self.heads)
        start = key + skipped * ENTRY_BYTES if self.listed else i32(key + skipped * self.block_n)
        return Segment(cursor.batch, head, kv_length, start, iters, tile_iters)

    @device
    def advance(self, seqlens: SeqlenInfo, cursor: Cursor, segment: Segment) -> Cursor:
        return self.next_tile(seqlens, cursor, segment)

    @device
    def next_tile(self, seqlens: SeqlenInfo, cursor: Cursor, segment: Segment) -> Cursor:
        wraps = cursor.batch + 1 == seqlens.batch
        batch = i32(0 if wraps else cursor.batch + 1)
        return Cursor(
            i32(cursor.head_set + wraps), batch, i32(cursor.first_iter + segment.tile_iters), cursor.iters_per_block
        )

    @device
    def write_split_range(self, split_ranges: int, tile_id: int, cursor: Cursor, segment: Segment) -> None:
        """The first block of a tile tells the combine kernel which slots are the tile's."""
        words = registers(2, i32)
        first, count = self._blocks_of(cursor, segment)
        words[0], words[1] = tile_id + first, count
        if (split_ranges != 0) & (first == cuda.blockIdx.x) & (cuda.threadIdx.x == 0):
            _SPLIT_RANGE.store(split_ranges + tile_id * _SPLIT_RANGE.nbytes, words)

    @device
    def _blocks_of(self, cursor: Cursor, segment: Segment) -> tuple[int, int]:
        """The first block that has a segment of this tile, and how many do."""
        first = divide(cursor.first_iter, cursor.iters_per_block)[0]
        return first, i32(divide(cursor.first_iter + segment.tile_iters - 1, cursor.iters_per_block)[0] - first + 1)

    @device
    def count(self, seqlens: SeqlenInfo, batch: int) -> int:
        return self.keys(seqlens, batch)[2]

    @device
    def keys(self, seqlens: SeqlenInfo, batch: int) -> tuple[int, int, int]:
        """A tile's length, start and iterations. One with no keys has an iteration too, to write its zeros."""
        kv_length = length_of(seqlens.kv_lengths, batch, seqlens.seqlen_k)
        if self.listed:  # all of a sequence's heads have one list
            start = list_at(seqlens, batch, 0, 0)
            return kv_length, start, max(list_length(start), i32(1))
        return self.keys_of(seqlens, kv_length, seqlens.seqlen_q)

    @device
    def keys_of(self, seqlens: SeqlenInfo, kv_length: int, queries: int) -> tuple[int, int, int]:
        key = i32(0)
        if self.windowed:
            key = i32(max(i32(kv_length - queries - seqlens.window_left), key) & -self.block_n)
        return kv_length, key, max(divide(kv_length - key + self.block_n - 1, self.block_n)[0], i32(1))


@device
def whole_sequence(seqlens: SeqlenInfo, batch: int, head: int) -> WorkTile:
    return dense_tile(seqlens, batch, head, i32(0), seqlens.group)


@device
def in_slot(row: Row, slot: int, first_head: int) -> Row:
    return Row(slot, i32(row.head - first_head), row.token, row.exists, row.live)
