"""Which queries a block works on, and which keys each of them may see.

Lengths are read here, on the device. `checks` reports a bad one, which is clamped so that it leads out of no array.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.addressing import Indices, clamp, index_at
from numbakern.compiler.language import Static, device, i32
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.tiles.order import grouped_order


class Sequences(NamedTuple):
    batch: I32
    queries: I32
    keys: I32
    """The room for each sequence, or for all of them if they are packed."""
    q_lengths: Indices
    kv_lengths: Indices
    """If the sequences are packed, these hold where each starts."""
    group: I32
    """Query heads for each head of keys."""
    left: I32
    right: I32
    """Keys that a query sees on each side of its own position."""


class Schedule(NamedTuple):
    """All the tiles of a launch. A lane is one head of one sequence, or of all the packed ones."""

    tiles: I32
    lanes: I32
    tiles_in_lane: I32
    band: I32
    """Lanes that are worked on together, longest tiles first."""
    heads: I32
    fold: I32
    """Rows for each query: the group, if its heads share a tile, and else 1."""


class Tile(NamedTuple):
    batch: int
    head: int
    first_row: int
    rows: int
    """That the sequence has room for. The tile is empty unless `first_row` is less."""
    q_start: int
    q_length: int
    k_start: int
    kv_length: int


class Query(NamedTuple):
    head: int
    token: int
    """In its sequence."""
    position: int
    """Among the sequence's keys: its last query stands at its last key."""
    first_key: int
    end_key: int


@dataclass(frozen=True)
class Tiling(Static):
    rows: int
    packed: bool

    @device
    def locate(self, sequences: Sequences, schedule: Schedule, index: int) -> Tile:
        lane, rank = grouped_order(index, schedule.lanes, schedule.tiles_in_lane, schedule.band)
        slot = i32(schedule.tiles_in_lane - 1 - rank)
        if self.packed:
            return self._locate_packed(sequences, schedule.fold, lane, slot)
        batch, head = divide(lane, schedule.heads)
        q_length = length_of(sequences.q_lengths, batch, sequences.queries)
        kv_length = length_of(sequences.kv_lengths, batch, sequences.keys)
        rows = i32(sequences.queries * schedule.fold)
        return Tile(batch, head, i32(slot * self.rows), rows, i32(0), q_length, i32(0), kv_length)

    @device
    def _locate_packed(self, sequences: Sequences, fold: int, head: int, slot: int) -> Tile:
        batch, beyond = i32(0), sequences.batch
        while beyond - batch > 1:
            middle = i32(batch + beyond >> 1)
            if self._first_slot(sequences, fold, middle) <= slot:
                batch = middle
            else:
                beyond = middle
        q_start, q_length = _span(sequences.q_lengths, batch, sequences.queries)
        k_start, kv_length = _span(sequences.kv_lengths, batch, sequences.keys)
        room = i32(sequences.queries - q_start) if batch == sequences.batch - 1 else q_length
        first_row = i32((slot - self._first_slot(sequences, fold, batch)) * self.rows)
        return Tile(batch, head, first_row, i32(room * fold), q_start, q_length, k_start, kv_length)

    @device
    def _first_slot(self, sequences: Sequences, fold: int, batch: int) -> int:
        """One spare slot for each sequence leaves it enough tiles wherever it starts, with no prefix sum."""
        start = _span(sequences.q_lengths, batch, sequences.queries)[0]
        return i32(divide_wide(start * fold, self.rows)[0] + batch)

    @device
    def keys_of(self, sequences: Sequences, tile: Tile, fold: int) -> tuple[int, int]:
        """The first key that any of a tile's queries sees, and the end of those keys."""
        first, last = divide(tile.first_row, fold)[0], divide(tile.first_row + self.rows - 1, fold)[0]
        begin = query_of(sequences, tile, 0, first).first_key
        return begin, query_of(sequences, tile, 0, last).end_key if first < tile.q_length else begin


@device
def whole_sequence(sequences: Sequences, batch: int, head: int) -> Tile:
    """The tile of all the queries that a group's heads have in a sequence that is not packed."""
    q_length = length_of(sequences.q_lengths, batch, sequences.queries)
    kv_length = length_of(sequences.kv_lengths, batch, sequences.keys)
    return Tile(batch, head, i32(0), i32(sequences.queries * sequences.group), i32(0), q_length, i32(0), kv_length)


@device
def query_of(sequences: Sequences, tile: Tile, head: int, index: int) -> Query:
    """A row past the sequence's queries stands in for its last query. What it computes is never stored."""
    inside = clamp(index, 0, tile.q_length - 1)
    position = i32(inside + tile.kv_length - tile.q_length)
    first = max(i32(position - sequences.left), i32(0))
    return Query(i32(head), inside, position, first, clamp(position + sequences.right + 1, 0, tile.kv_length))


@device
def unfold(sequences: Sequences, tile: Tile, row: int) -> tuple[int, int]:
    """The head and the query of a row of a tile that a group's heads share."""
    index, member = divide(tile.first_row + row, sequences.group)
    return i32(tile.head * sequences.group + member), index


@device
def share_of(begin: int, end: int, step: int, split: int, splits: int) -> tuple[int, int]:
    """The first key of one split's even share of the steps from `begin` to `end`, and its count of steps."""
    aligned = begin & -step
    steps = divide(max(end - aligned, 0) + step - 1, step)[0]
    first, last = divide_wide(steps * split, splits)[0], divide_wide(steps * (split + 1), splits)[0]
    return i32(aligned + first * step), i32(last - first)


@device
def length_of(lengths: Indices, batch: int, room: int) -> int:
    return clamp(index_at(lengths, batch, 0), 0, room) if lengths.address else room


@device
def _span(starts: Indices, batch: int, room: int) -> tuple[int, int]:
    start = clamp(index_at(starts, batch, 0), 0, room) if batch else i32(0)
    return start, i32(clamp(index_at(starts, batch + 1, 0), start, room) - start)
