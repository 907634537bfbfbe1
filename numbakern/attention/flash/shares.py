"""An even share of the keys for each block, whatever the sequences' lengths.

A lane is one sequence under one set of neighbouring heads. The steps of all lanes are laid end to end, a set of heads
at a time, and each block takes an equal stretch of that line. Where it meets a lane, that is a *piece*. Every warp
works the pieces out for itself from the lengths, so the same lengths always give the same cuts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.attention.flash.sequences import Sequences, length_of
from numbakern.compiler.language import Static, device, i32, registers, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, redux_add, shfl

_from_below = shfl("up", 1)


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
    batch: int
    head: int
    """The first of the set."""
    length: int
    """Of the sequence."""
    key: int
    steps: int
    """None or fewer once the block's share is done."""
    lane_steps: int


@dataclass(frozen=True)
class Shares(Static):
    keys: int
    """In one step."""
    heads: int
    """In one set."""
    windowed: bool

    @device
    def first_place(self, sequences: Sequences, sets: int) -> Place:
        """All of a warp's threads must call it. No load of keys can start until it returns, so it is kept short."""
        first, own = i32(0), i32(0)
        while first < sequences.batch:
            first, own = i32(first + LANES), i32(own + self._steps_of(sequences, i32(first + lane())))
        set_steps = redux_add(own)
        share = divide(set_steps * sets + cuda.gridDim.x - 1, cuda.gridDim.x)[0]
        heads, offset = divide(cuda.blockIdx.x * share, set_steps)

        batch, passed, count = i32(0), i32(0), i32(LANES)
        while count == LANES:
            steps = self._steps_of(sequences, i32(batch + lane()))
            behind = i32(passed + _running_sum(steps)) <= offset
            count = redux_add(i32(behind))
            batch, passed = i32(batch + count), i32(passed + redux_add(steps if behind else i32(0)))
        return Place(heads, batch, i32(heads * set_steps + passed), share)

    @device
    def piece_at(self, sequences: Sequences, sets: int, place: Place) -> Piece:
        length, key, lane_steps = self._span(sequences, place.batch)
        begin = i32(cuda.blockIdx.x * place.share - place.start)
        skipped, end = max(begin, i32(0)), min(i32(begin + place.share), lane_steps)
        steps = i32(end - skipped if place.heads < sets else 0)
        return Piece(
            place.batch, i32(place.heads * self.heads), length, i32(key + skipped * self.keys), steps, lane_steps
        )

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
        return self._span(sequences, batch)[2] if batch < sequences.batch else i32(0)

    @device
    def _span(self, sequences: Sequences, batch: int) -> tuple[int, int, int]:
        """A lane's length, first key and steps. One with no keys takes a step too, so that a block writes its zeros."""
        length, key = length_of(sequences.kv_lengths, batch, sequences.keys), i32(0)
        if self.windowed:
            key = i32(max(i32(length - sequences.queries - sequences.left), key) & -self.keys)
        return length, key, max(divide(length - key + self.keys - 1, self.keys)[0], i32(1))


@device
def _running_sum(value: int) -> int:
    """Over a warp's threads up to this one."""
    mine, theirs = registers(1, i32), registers(1, i32)
    mine[0] = value
    for i in unrolled(5):
        _from_below(theirs, mine, 1 << i)
        mine[0] += theirs[0] if lane() >= 1 << i else 0
    return mine[0]
