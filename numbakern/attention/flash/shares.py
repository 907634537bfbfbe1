"""An even share of the keys for each block, whatever the sequences' lengths.

A lane is one sequence under one set of neighbouring heads. The steps of all lanes are laid end to end, a set of heads
at a time, and each block takes an equal stretch of that line. Where it meets a lane, that is a *piece*. Every warp
works the pieces out for itself from the lengths, so the same lengths always give the same cuts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.attention.flash.sequences import Sequences, Tile, Tiling, whole_sequence
from numbakern.base import dtypes
from numbakern.compiler.language import Static, device, i32, registers, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, shuffle
from numbakern.tiles.reductions import Reduction, add

_SUM = Reduction(add, dtypes.INT32)
_from_below, _from_lane = shuffle("up", 1), shuffle("idx", 1)


class Place(NamedTuple):
    """How far a block has come."""

    heads: int
    """The number of the set."""
    batch: int
    start: int
    """The lane's first step on the line."""
    share: int
    """Steps for each block."""


class Piece(NamedTuple):
    tile: Tile
    """Its head is the first of the set."""
    key: int
    steps: int
    """None or fewer once the block's share is done."""
    lane_steps: int


@dataclass(frozen=True)
class Shares(Static):
    rows: int
    keys: int
    """In one step."""
    heads: int
    """In one set."""

    @device
    def first_place(self, sequences: Sequences, sets: int) -> Place:
        """All of a warp's threads must call it."""
        own = i32(0)
        for turn in range(divide(sequences.batch + LANES - 1, LANES)[0]):
            own = i32(own + self._steps_of(sequences, i32(turn * LANES + lane())))
        set_steps = _SUM.in_warp(own)
        share = divide(set_steps * sets + cuda.gridDim.x - 1, cuda.gridDim.x)[0]
        heads, offset = divide(cuda.blockIdx.x * share, set_steps)

        first, seen, passed, passed_steps = i32(0), i32(0), i32(0), i32(0)
        while seen < offset:
            steps = self._steps_of(sequences, i32(first + lane()))
            end, total = _running_sum(steps)
            if seen + end <= offset:
                passed, passed_steps = i32(passed + 1), i32(passed_steps + steps)
            first, seen = i32(first + LANES), i32(seen + total)
        return Place(heads, _SUM.in_warp(passed), i32(heads * set_steps + _SUM.in_warp(passed_steps)), share)

    @device
    def piece_at(self, sequences: Sequences, sets: int, place: Place) -> Piece:
        tile = whole_sequence(sequences, place.batch, i32(place.heads * self.heads))
        key, lane_steps = self._span(sequences, tile)
        begin = i32(cuda.blockIdx.x * place.share - place.start)
        skipped, end = max(begin, i32(0)), min(i32(begin + place.share), lane_steps)
        return Piece(tile, i32(key + skipped * self.keys), i32(end - skipped if place.heads < sets else 0), lane_steps)

    @device
    def next_place(self, sequences: Sequences, place: Place, piece: Piece) -> Place:
        wraps = place.batch + 1 == sequences.batch
        batch = i32(0 if wraps else place.batch + 1)
        return Place(i32(place.heads + wraps), batch, i32(place.start + piece.lane_steps), place.share)

    @device
    def blocks_of(self, place: Place, piece: Piece) -> tuple[int, int]:
        """The first block that has a piece of this lane, and how many do."""
        first = divide(place.start, place.share)[0]
        return first, i32(divide(place.start + piece.lane_steps - 1, place.share)[0] - first + 1)

    @device
    def _steps_of(self, sequences: Sequences, batch: int) -> int:
        tile = whole_sequence(sequences, min(batch, i32(sequences.batch - 1)), i32(0))
        return self._span(sequences, tile)[1] if batch < sequences.batch else i32(0)

    @device
    def _span(self, sequences: Sequences, tile: Tile) -> tuple[int, int]:
        """A lane's first key and its steps. One with no keys takes a step too, so that some block writes its zeros."""
        begin, end = self._tiling.keys_of(sequences, tile, sequences.group)
        key = i32(begin & -self.keys)
        return key, divide(max(end - key, 1) + self.keys - 1, self.keys)[0]

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.rows, packed=False)


@device
def _running_sum(value: int) -> tuple[int, int]:
    """Over a warp's threads up to this one, and over all of them."""
    mine, theirs = registers(1, i32), registers(1, i32)
    mine[0] = value
    for i in unrolled(5):
        _from_below(theirs, mine, 1 << i)
        mine[0] += theirs[0] if lane() >= 1 << i else 0
    _from_lane(theirs, mine, LANES - 1)
    return mine[0], theirs[0]
