"""Selection: a team holds a piece of a row as keys, finds the k-th largest bit by bit, and writes the winners."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.arrays.topk.plans import HELD, MOST_THREADS, SelectConfig, key_dtype
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import add
from numbakern.tiles.teams import LANE_BITS, TeamReduction, Teams, place, running_count

_POSITIONS = Elements(dtypes.INT64)
_COUNT_BITS = 16
"""Two counts of a piece's keys share an int32."""
_total = TeamReduction(add, dtypes.INT32)


class Extent(NamedTuple):
    rows: I64
    width: I64
    kept: I64
    """Candidates that each row is left with."""
    pieces: I32
    quota: I32


@dataclass(frozen=True)
class Keys(Static):
    """Signed integers that order as the values of `dtype` do, with the significant bits at the top."""

    dtype: DType

    @property
    def key(self) -> Any:
        return key_dtype(self.dtype).type

    @property
    def raw(self) -> DType:
        return np.dtype(f"i{self.dtype.itemsize}")

    @property
    def width(self) -> int:
        return 8 * key_dtype(self.dtype).itemsize

    @property
    def lowest(self) -> Any:
        return self.key(np.iinfo(self.key).min)

    @device
    def of(self, raw: int, flip: int) -> int:
        """Both zeros have one key, and so have all NaN. `flip` is all ones to reverse the order."""
        key = self.key(raw << self._shift)
        if self._floating:
            magnitude = self.key(key & self._highest)
            key = self._highest if magnitude > self._infinity else self.key(-magnitude) if key < 0 else magnitude
        elif self._unsigned:
            key = self.key(key ^ self.lowest)
        return self.key(key ^ flip & self._significant)

    @property
    def _shift(self) -> int:
        return self.width - 8 * self.dtype.itemsize

    @property
    def _significant(self) -> Any:
        return self.key(-1 << self._shift)

    @property
    def _highest(self) -> Any:
        return ~self.lowest & self._significant

    @property
    def _infinity(self) -> Any:
        return self.key(int(np.array(np.inf, self.dtype).view(self.raw)) << self._shift)

    @property
    def _floating(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def _unsigned(self) -> bool:
        return self.dtype.kind in "bu"


def build(config: SelectConfig) -> Any:
    run, ordering = config.run, Keys(config.dtype)
    xs, stored, key = Elements(ordering.raw, run), Elements(key_dtype(config.dtype)), ordering.key

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def select_candidates(
        x: Address,
        row_stride: I64,
        step: I64,
        sources: Address,
        keys_to: Address,
        positions_to: Address,
        extent: Extent,
        teams: Teams,
        bits: I32,
        reverse: I32,
    ) -> None:
        team, member = place(teams)
        group, piece = divide(cuda.blockIdx.x, extent.pieces)
        row = group * teams.per_block + team
        first, flip = piece * teams.size * HELD, key(-reverse)
        start = x + min(row, extent.rows - 1) * row_stride + first * step
        length = i32(min(extent.width - first, teams.size * HELD))
        quota, own = min(extent.quota, length), i32(member * HELD)

        # Padding has the lowest key. It comes last, so it loses every tie.
        raw, keys = registers(HELD, xs.value), registers(HELD, key)
        for i in unrolled(HELD // run):
            xs.load(part(raw, i * run), start + min(i32(own + i * run), i32(length - run)) * step)
        for i in unrolled(HELD):
            keys[i] = ordering.of(raw[i], flip) if i32(own + i // run * run) < length else ordering.lowest

        # Raise the threshold by each bit that still leaves `quota` keys at or above it.
        threshold, turn = ordering.lowest, i32(0)
        while turn < bits:
            trial, count = key(threshold ^ 1 << ordering.width - 1 - turn), i32(0)
            for i in unrolled(HELD):
                count = i32(count + (keys[i] >= trial))
            count = _total.over(teams, count, 0, turn)
            threshold, turn = trial if count >= quota else threshold, i32(turn + 1)
            if count == quota and teams.span_bits > LANE_BITS:  # teams that share a warp must stay in step
                break

        # Every key above the threshold wins, and the earliest ties fill the places that are left.
        above, tied = u32(0), u32(0)
        for i in unrolled(HELD):
            above = u32(above | (1 << i if keys[i] > threshold else 0))
            tied = u32(tied | (1 << i if keys[i] == threshold else 0))
        before, totals = running_count(teams, i32(cuda.popc(above)) << _COUNT_BITS | i32(cuda.popc(tied)), turn)
        open_places, ties_before = quota - (totals >> _COUNT_BITS), before & (1 << _COUNT_BITS) - 1
        slot = row * extent.kept + piece * extent.quota + (before >> _COUNT_BITS) + min(ties_before, open_places)
        left = u32(above | tied if ties_before < open_places else above) if row < extent.rows else u32(0)
        while left:
            bit = i32(cuda.ffs(left)) - 1
            left = u32(left ^ 1 << bit)
            if tied >> bit & 1:
                ties_before += 1
                if ties_before > open_places:
                    continue
            position = first + own + bit
            if sources:
                position = _POSITIONS.read(sources + (row * extent.width + position) * _POSITIONS.size)
            stored.write(keys_to + slot * stored.size, ordering.of(xs.read(start + (own + bit) * step), flip))
            _POSITIONS.write(positions_to + slot * _POSITIONS.size, position)
            slot += 1

    return select_candidates
