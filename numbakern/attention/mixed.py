"""The schedulers of the kernel `mixed`, in which `stream` and `wgmma` share a step of packed queries, and the card.

A sequence whose queries fit `decode_rows` pack-GQA rows *decodes*, and is `stream`'s. The others *prefill*, and are
`wgmma`'s, as are the rows after the last sequence. Only the device knows which is which.

Decoding is bound by memory and prefill by the tensor cores, so they run side by side, as in POD-Attention. `stream` is
launched first, and weighs the two kinds of work. The blocks that it can spare exit at once. `wgmma` does not wait for
it to end, so it starts on those multiprocessors, and draws its tiles from a counter.
"""

from dataclasses import dataclass

from numba import cuda

from numbakern.attention.decode.scheduler import Cursor, Segment, StreamKScheduler
from numbakern.attention.params import Schedule, SeqlenInfo
from numbakern.attention.scheduler import SequenceSearch, WorkTile, length_of, start_and_length
from numbakern.base import dtypes
from numbakern.compiler.language import device, f32, i32
from numbakern.ptx.arithmetic import divide, reciprocal
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.order import grouped_order
from numbakern.tiles.reductions import Reduction, add

_BLOCK_M = 128
"""The queries in a tile of `wgmma`."""
_SUM = Reduction(add, dtypes.FLOAT32)


@device
def packed_sequence(seqlens: SeqlenInfo, batch: int, head: int) -> WorkTile:
    """All of a sequence's queries, as one pack-GQA tile."""
    q_start, q_length = start_and_length(seqlens.q_lengths, batch, seqlens.seqlen_q)
    kv_length = length_of(seqlens.kv_lengths, batch, seqlens.seqlen_k)
    return WorkTile(batch, head, i32(0), i32(q_length * seqlens.group), q_start, q_length, i32(0), kv_length)


@dataclass(frozen=True)
class DecodeScheduler(StreamKScheduler):
    """Stream-K over the sequences that decode. The others have no iterations."""

    decode_rows: int
    prefill_cost: float
    """The time of a key for one tile of `wgmma`, over its time for one KV head here."""

    @device
    def first(self, seqlens: SeqlenInfo, head_sets: int) -> Cursor:
        set_iters = self.total(seqlens)
        if set_iters == 0:
            return Cursor(i32(head_sets), i32(0), i32(0), i32(1))
        decoding = f32(set_iters) * f32(self.block_n)
        prefill = self._prefill_keys(seqlens) * f32(seqlens.group) * f32(self.prefill_cost)
        spared = i32(f32(cuda.gridDim.x) * prefill * reciprocal(prefill + decoding) + f32(0.5))
        blocks = max(i32(cuda.gridDim.x - spared), i32(1))
        iters_per_block = divide(set_iters * head_sets + blocks - 1, blocks)[0]
        first_iter = i32(min(cuda.blockIdx.x * iters_per_block, set_iters * head_sets))
        return self.locate(seqlens, set_iters, first_iter, iters_per_block)

    @device
    def advance(self, seqlens: SeqlenInfo, cursor: Cursor, segment: Segment) -> Cursor:
        following = self.next_tile(seqlens, cursor, segment)
        if self.count(seqlens, following.batch) == 0:
            return self.locate(seqlens, self.total(seqlens), following.first_iter, cursor.iters_per_block)
        return following

    @device
    def keys(self, seqlens: SeqlenInfo, batch: int) -> tuple[int, int, int]:
        tile = packed_sequence(seqlens, batch, i32(0))
        kv_length, key, iters = self.keys_of(seqlens, tile.kv_length, tile.q_length)
        return kv_length, key, iters if (tile.rows > 0) & (tile.rows <= self.decode_rows) else i32(0)

    @device
    def _prefill_keys(self, seqlens: SeqlenInfo) -> float:
        """About the keys that `wgmma` goes through for one head. A tile's start and end count as `_BLOCK_M` more."""
        batch, keys = lane(), f32(0)
        while batch < seqlens.batch:
            tile = packed_sequence(seqlens, batch, i32(0))
            hidden = max(i32((tile.q_length >> 1) - seqlens.window_right), i32(0))
            seen = min(max(i32(tile.kv_length - hidden), i32(0)), i32(seqlens.window_left + _BLOCK_M))
            if tile.rows > self.decode_rows:
                keys += f32(divide(tile.q_length + _BLOCK_M - 1, _BLOCK_M)[0]) * f32(seen + _BLOCK_M)
            batch = i32(batch + LANES)
        return _SUM.in_warp(keys)


@dataclass(frozen=True)
class PrefillScheduler(SequenceSearch):
    """The tiles of the sequences that prefill, in turn, with no empty one. All of a warp's threads must take part."""

    block_m: int
    decode_rows: int

    @device
    def tiles(self, seqlens: SeqlenInfo, schedule: Schedule) -> int:
        """The rows after the last sequence come last."""
        return i32((self.total(seqlens) + self._m_blocks(seqlens.seqlen_q - self._end(seqlens))) * schedule.heads)

    @device
    def work_tile(self, seqlens: SeqlenInfo, schedule: Schedule, index: int) -> WorkTile:
        (m_block, head), m_blocks, zero = divide(index, schedule.heads), self.total(seqlens), i32(0)
        if m_block >= m_blocks:
            start, first_row = self._end(seqlens), i32((m_block - m_blocks) * self.block_m)
            return WorkTile(zero, head, first_row, i32(seqlens.seqlen_q - start), start, zero, zero, zero)
        batch, passed = self.find(seqlens, m_block)
        _, _, _, _, q_start, q_length, _, kv_length = packed_sequence(seqlens, batch, zero)
        m_blocks = self._m_blocks(q_length)
        head, rank = grouped_order(i32(index - passed * schedule.heads), schedule.heads, m_blocks, schedule.l2_group)
        first_row = i32((m_blocks - 1 - rank) * self.block_m)
        return WorkTile(batch, head, first_row, q_length, q_start, q_length, zero, kv_length)

    @device
    def count(self, seqlens: SeqlenInfo, batch: int) -> int:
        q_length = start_and_length(seqlens.q_lengths, batch, seqlens.seqlen_q)[1]
        return self._m_blocks(q_length) if q_length * seqlens.group > self.decode_rows else i32(0)

    @device
    def _m_blocks(self, rows: int) -> int:
        return divide(rows + self.block_m - 1, self.block_m)[0]

    @device
    def _end(self, seqlens: SeqlenInfo) -> int:
        return length_of(seqlens.q_lengths, seqlens.batch, seqlens.seqlen_q)
