"""Blocks of queries, the scratch that is kept for each, and the tiles of keys that meet them.

Keys see queries by the very rule by which queries see keys, once the two have changed places. So a tile of keys is a
`Tile` of the `turned` sequences: its rows and its `q_` fields are the keys', and its "keys" are queries.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.flash.sequences import Schedule, Sequences, Tile, Tiling, query_of
from numbakern.compiler.language import device, i32
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide


class Scratch(NamedTuple):
    """Arrays with an entry for each block of queries. An address is 0 if the kernel has no use for the array."""

    statistics: Address
    """(blocks, planes, rows), as `weights` describes."""
    sums: Address
    """dQ in float32, in the order of the accumulators that made it."""
    turns: Address
    """For each part of the sums, the count of tiles of keys up to the last that has added to it."""
    tickets: Address
    """One counter, of the tiles of keys that have been taken."""
    heads: I32
    blocks_in_lane: I32


@device
def turned(sequences: Sequences) -> Sequences:
    batch, queries, keys, q_lengths, kv_lengths, group, left, right = sequences
    return Sequences(batch, keys, queries, kv_lengths, q_lengths, group, right, left)


@dataclass(frozen=True)
class Blocks(Tiling):
    @device
    def in_order(self, sequences: Sequences, schedule: Schedule, index: int) -> Tile:
        """As `locate`, but a sequence's first tile comes first. Of causal keys, that is the longest."""
        return self.locate(sequences, schedule, i32(schedule.tiles - 1 - index))

    @device
    def number(self, scratch: Scratch, batch: int, head: int, start: int, query: int) -> int:
        """Of the block that holds a query of the sequence that starts at token `start`."""
        if self.packed:
            first = head * scratch.blocks_in_lane + divide(start, self.rows)[0] + batch
        else:
            first = (batch * scratch.heads + head) * scratch.blocks_in_lane
        return i32(first + divide(query, self.rows)[0])

    @device
    def seen_before(self, sequences: Sequences, tile: Tile) -> int:
        """The end of what the tile before this one sees, or 0 if there is none."""
        exists = tile.first_row > 0
        if self.packed:  # starts that fall can leave a sequence without its first tiles
            slot = self._first_slot(sequences, 1, tile.batch) + divide(tile.first_row, self.rows)[0]
            exists &= self._locate_packed(sequences, 1, tile.head, i32(slot - 1)).batch == tile.batch
        return query_of(sequences, tile, 0, tile.first_row - 1).end_key if exists else i32(0)


@device
def visible(sequences: Sequences, tile: Tile, row: int) -> tuple[int, int]:
    """The first column that a row of a tile sees, and the end of those columns."""
    own = query_of(sequences, tile, 0, tile.first_row + row)
    return own.first_key, own.end_key if tile.first_row + row < tile.q_length else i32(0)
