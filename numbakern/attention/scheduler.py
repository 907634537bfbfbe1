"""The tile scheduler: which queries a block works on, and which keys each of them may see.

Lengths are read here, on the device. `check_lengths` reports a bad one, which is clamped so that it leaves no array.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.classify_plans import COUNT, ENTRIES, ENTRY_BYTES, PARTIAL, SCHEDULED
from numbakern.attention.paged_kv import index_at
from numbakern.attention.params import Indices, Schedule, SeqlenInfo, SplitKVArguments
from numbakern.attention.problem import KernelTraits
from numbakern.base.dtypes import INT32
from numbakern.compiler.language import Static, at, device, i32, registers, unrolled
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane, redux_add, shfl
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import grouped_order
from numbakern.tiles.work_queue import WorkQueue

_WORD, _PAIR = Elements(INT32), Elements(INT32, 2)
_shfl_up = shfl("up", 1)


class WorkTile(NamedTuple):
    batch: int
    head: int
    first_row: int
    rows: int
    """The rows that the sequence has room for. The tile is empty unless `first_row` is less."""
    q_start: int
    q_length: int
    k_start: int
    kv_length: int


class Query(NamedTuple):
    head: int
    token: int
    """The query's index in its sequence."""
    position: int
    """The query's position among the sequence's keys: the last query stands at the last key."""
    first_key: int
    end_key: int


class Row(NamedTuple):
    """A row of the output."""

    batch: int
    head: int
    token: int
    exists: bool
    live: bool
    """Whether it lies within `q_lengths`."""


@dataclass(frozen=True)
class TileScheduler(Static):
    """Within a group of batch-heads that fits L2, the last rows go first: under a causal mask they take longest."""

    block_m: int
    packed: bool
    paged: bool = field(default=False, kw_only=True)
    """In pages, the keys of packed queries have lengths and no `cu_seqlens`."""

    @device
    def tiles(self, seqlens: SeqlenInfo, schedule: Schedule) -> int:
        return schedule.tiles

    @device
    def work_tile(self, seqlens: SeqlenInfo, schedule: Schedule, index: int) -> WorkTile:
        batch_head, rank = grouped_order(index, schedule.batch_heads, schedule.m_blocks, schedule.l2_group)
        m_block = i32(schedule.m_blocks - 1 - rank)
        if self.packed:
            return self._packed_tile(seqlens, schedule.pack_gqa, batch_head, m_block)
        batch, head = divide(batch_head, schedule.heads)
        return dense_tile(seqlens, batch, head, i32(m_block * self.block_m), schedule.pack_gqa)

    @device
    def listed_tile(self, seqlens: SeqlenInfo, schedule: Schedule, index: int) -> tuple[WorkTile, int]:
        """With a mask, tiles come in the order of its lists. It also gives the length of this tile's list."""
        batch_head, rank = grouped_order(index, schedule.batch_heads, schedule.m_blocks, schedule.l2_group)
        outer, inner = divide(batch_head, seqlens.batch if seqlens.lists.heads_first else schedule.heads)
        batch, head = (inner, outer) if seqlens.lists.heads_first else (outer, inner)
        scheduled = registers(2, i32)
        _PAIR.load(scheduled, at(seqlens.lists.table, batch, head, rank) + SCHEDULED)
        return dense_tile(seqlens, batch, head, i32(scheduled[0] * self.block_m), schedule.pack_gqa), scheduled[1]

    @device
    def list_of(self, seqlens: SeqlenInfo, tile: WorkTile) -> int:
        return list_at(seqlens, tile.batch, tile.head, divide(tile.first_row, self.block_m)[0])

    @device
    def _packed_tile(self, seqlens: SeqlenInfo, pack_gqa: int, head: int, m_block: int) -> WorkTile:
        """A binary search of `cu_seqlens` finds the tile's sequence."""
        batch, beyond = i32(0), seqlens.batch
        while beyond - batch > 1:
            middle = i32(batch + beyond >> 1)
            if self._first_m_block(seqlens, pack_gqa, middle) <= m_block:
                batch = middle
            else:
                beyond = middle
        q_start, q_length = start_and_length(seqlens.q_lengths, batch, seqlens.seqlen_q)
        if self.paged:
            k_start, kv_length = i32(0), length_of(seqlens.kv_lengths, batch, seqlens.seqlen_k)
        else:
            k_start, kv_length = start_and_length(seqlens.kv_lengths, batch, seqlens.seqlen_k)
        room = i32(seqlens.seqlen_q - q_start) if batch == seqlens.batch - 1 else q_length
        first_row = i32((m_block - self._first_m_block(seqlens, pack_gqa, batch)) * self.block_m)
        return WorkTile(batch, head, first_row, i32(room * pack_gqa), q_start, q_length, k_start, kv_length)

    @device
    def _first_m_block(self, seqlens: SeqlenInfo, pack_gqa: int, batch: int) -> int:
        """One spare tile for each sequence leaves it enough wherever it starts, with no prefix sum."""
        start = start_and_length(seqlens.q_lengths, batch, seqlens.seqlen_q)[0]
        return i32(divide_wide(start * pack_gqa, self.block_m)[0] + batch)

    @device
    def key_range(self, seqlens: SeqlenInfo, tile: WorkTile, pack_gqa: int) -> tuple[int, int]:
        """The first key that any of a tile's queries sees, and the end of those keys."""
        first, last = divide(tile.first_row, pack_gqa)[0], divide(tile.first_row + self.block_m - 1, pack_gqa)[0]
        return keys_between(seqlens, tile, first, last)


@dataclass(frozen=True)
class KeyBlocks(Static):
    """A work tile's blocks of keys, from a `start` on: the first key, or if they are `listed`, an entry's address."""

    block_n: int
    listed: bool

    @device
    def block(self, start: int, index: int, count: int) -> int:
        """A block's first key. If it is listed, `PARTIAL` may be added. Loads that run ahead may pass `count`."""
        if self.listed:
            return _WORD.read(start + ENTRY_BYTES * min(i32(index), i32(count)))
        return i32(start + index * self.block_n)

    @device
    def key(self, block: int) -> int:
        return i32(block & ~PARTIAL) if self.listed else block

    @device
    def key_at(self, start: int, index: int, count: int) -> int:
        return self.key(self.block(start, index, count))

    @device
    def is_partial(self, block: int) -> bool:
        """Whether a mask, if there is one, must be read."""
        return block & PARTIAL != 0 if self.listed else True


@dataclass(frozen=True)
class SplitScheduler(TileScheduler):
    """Each block takes one pack-GQA tile, and one split of its keys."""

    block_n: int
    split_kv: bool
    listed: bool
    cluster: int = 1
    """The splits, if they are the blocks of a cluster."""

    @classmethod
    def of(cls, kernel: KernelTraits[Any]) -> "SplitScheduler":
        traits, config = kernel.traits, kernel.config
        return cls(config.block_m, traits.packed, config.block_n, kernel.split_kv, traits.masked, paged=traits.paged)

    @property
    def blocks(self) -> KeyBlocks:
        return KeyBlocks(self.block_n, self.listed)

    @device
    def work(self, args: SplitKVArguments) -> tuple[WorkTile, int, int, int]:
        """The block's work tile and its split, with the start and the count of that split's `blocks`."""
        split, index = divide(cuda.blockIdx.x, args.schedule.tiles) if self.split_kv else (i32(0), i32(cuda.blockIdx.x))
        splits = args.out.splits if self.split_kv else self.cluster
        if self.cluster > 1:
            index, split = divide(cuda.blockIdx.x, self.cluster)
        if self.listed:
            tile, count = self.listed_tile(args.seqlens, args.schedule, index)
            first, n_blocks = split_range(0, count, 1, split, splits)
            return tile, split, self.list_of(args.seqlens, tile) + first * ENTRY_BYTES, n_blocks
        tile = self.work_tile(args.seqlens, args.schedule, index)
        begin, end = self.key_range(args.seqlens, tile, args.seqlens.group)
        first_key, n_blocks = split_range(begin, end, self.block_n, split, splits)
        return tile, split, first_key, n_blocks


class SequenceSearch(Static):
    """Each sequence has a `count` of pieces of work, and all are laid end to end. A whole warp must take part."""

    def count(self, seqlens: SeqlenInfo, batch: int) -> int:
        raise NotImplementedError

    @device
    def total(self, seqlens: SeqlenInfo) -> int:
        first, pieces = i32(0), i32(0)
        while first < seqlens.batch:
            first, pieces = i32(first + LANES), i32(pieces + self._count_or_zero(seqlens, i32(first + lane())))
        return redux_add(pieces)

    @device
    def find(self, seqlens: SeqlenInfo, piece: int) -> tuple[int, int]:
        """The sequence that has this piece, which must exist, and the pieces of the sequences before it."""
        batch, passed, sequences = i32(0), i32(0), i32(LANES)
        while sequences == LANES:
            pieces = self._count_or_zero(seqlens, i32(batch + lane()))
            behind = i32(passed + _inclusive_sum(pieces)) <= piece
            sequences = redux_add(i32(behind))
            batch, passed = i32(batch + sequences), i32(passed + redux_add(pieces if behind else i32(0)))
        return batch, passed

    @device
    def _count_or_zero(self, seqlens: SeqlenInfo, batch: int) -> int:
        return self.count(seqlens, batch) if batch < seqlens.batch else i32(0)


@device
def _inclusive_sum(value: int) -> int:
    """The sum over a warp's lanes up to this one."""
    mine, theirs = registers(1, i32), registers(1, i32)
    mine[0] = value
    for i in unrolled(5):
        _shfl_up(theirs, mine, 1 << i)
        mine[0] += theirs[0] if lane() >= 1 << i else 0
    return mine[0]


@dataclass(frozen=True)
class TileQueue(WorkQueue):
    """An entry, of 48 bytes, is a work tile, its count of mainloop iterations, and the first key of those."""

    @device
    def put_tile(self, index: int, tile: tuple[int, ...], iterations: int, first_key: int) -> None:
        entry = self.entry()
        entry[0], entry[1], entry[2], entry[3], entry[4], entry[5], entry[6], entry[7] = tile
        entry[8], entry[9], entry[10], entry[11] = iterations, first_key, 0, 0
        self.put(index, entry)

    @device
    def get_tile(self, index: int) -> tuple[WorkTile, int, int]:
        entry = self.entry()
        self.get(entry, index)
        tile = WorkTile(entry[0], entry[1], entry[2], entry[3], entry[4], entry[5], entry[6], entry[7])
        return tile, entry[8], entry[9]


@device
def query_of(seqlens: SeqlenInfo, tile: WorkTile, head: int, index: int) -> Query:
    """A row past the sequence's queries stands in for its last query. What it computes is never stored."""
    token = clamp(index, 0, tile.q_length - 1)
    position = i32(token + tile.kv_length - tile.q_length)
    first = max(i32(position - seqlens.window_left), i32(0))
    return Query(i32(head), token, position, first, clamp(position + seqlens.window_right + 1, 0, tile.kv_length))


@device
def keys_between(seqlens: SeqlenInfo, tile: WorkTile, first: int, last: int) -> tuple[int, int]:
    """The first key that any query from `first` to `last` sees, and the end of those keys."""
    begin = query_of(seqlens, tile, 0, first).first_key
    return begin, query_of(seqlens, tile, 0, last).end_key if first < tile.q_length else begin


@device
def dense_tile(seqlens: SeqlenInfo, batch: int, head: int, first_row: int, pack_gqa: int) -> WorkTile:
    """A tile of a sequence that is not packed."""
    q_length = length_of(seqlens.q_lengths, batch, seqlens.seqlen_q)
    kv_length = length_of(seqlens.kv_lengths, batch, seqlens.seqlen_k)
    return WorkTile(batch, head, first_row, i32(seqlens.seqlen_q * pack_gqa), i32(0), q_length, i32(0), kv_length)


@device
def list_at(seqlens: SeqlenInfo, batch: int, head: int, m_block: int) -> int:
    """The address of the first entry on a work tile's list."""
    return at(seqlens.lists.table, batch, head, m_block) + ENTRIES


@device
def list_length(start: int) -> int:
    return _WORD.read(start - ENTRIES + COUNT)


@device
def transposed(seqlens: SeqlenInfo) -> SeqlenInfo:
    """Keys see queries by the very rule by which queries see keys, once the two are swapped."""
    batch, seqlen_q, seqlen_k, q_lengths, kv_lengths, group, left, right, lists = seqlens
    return SeqlenInfo(batch, seqlen_k, seqlen_q, kv_lengths, q_lengths, group, right, left, lists)


@device
def unpack_gqa(seqlens: SeqlenInfo, tile: WorkTile, row: int) -> tuple[int, int]:
    """The head and the query of a row of a pack-GQA tile, whose rows run over a group's heads and then the queries."""
    index, head_in_group = divide(tile.first_row + row, seqlens.group)
    return i32(tile.head * seqlens.group + head_in_group), index


@device
def gqa_queries(seqlens: SeqlenInfo, tile: WorkTile, row: int) -> tuple[Query, Query]:
    """The queries of a thread's two accumulator rows, `row` and `row + 8`, in a pack-GQA tile."""
    upper, lower = unpack_gqa(seqlens, tile, row), unpack_gqa(seqlens, tile, row + 8)
    return query_of(seqlens, tile, upper[0], upper[1]), query_of(seqlens, tile, lower[0], lower[1])


@device
def split_range(begin: int, end: int, block_n: int, split: int, splits: int) -> tuple[int, int]:
    """The first key of one split's even part of the blocks of keys from `begin` to `end`, and its count of blocks."""
    aligned = begin & -block_n
    n_blocks = divide(max(end - aligned, 0) + block_n - 1, block_n)[0]
    first, last = divide_wide(n_blocks * split, splits)[0], divide_wide(n_blocks * (split + 1), splits)[0]
    return i32(aligned + first * block_n), i32(last - first)


@device
def clamp(value: int, least: int, most: int) -> int:
    return max(min(i32(value), i32(most)), i32(least))


@device
def length_of(lengths: Indices, batch: int, room: int) -> int:
    return clamp(index_at(lengths, batch, 0), 0, room) if lengths.array.address else room


@device
def start_and_length(cu_seqlens: Indices, batch: int, room: int) -> tuple[int, int]:
    start = clamp(index_at(cu_seqlens, batch, 0), 0, room) if batch else i32(0)
    return start, i32(clamp(index_at(cu_seqlens, batch + 1, 0), start, room) - start)
