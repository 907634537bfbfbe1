"""From a warp's sums, on a tensor core's accumulators, to the rows of the result."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.flash.sequences import Sequences, Tile, unfold
from numbakern.attention.flash.softmax import PEAK, TOTAL
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.ptx.arithmetic import log2, reciprocal
from numbakern.ptx.warp import lane, shfl, vote_any
from numbakern.tiles.elements import Elements

_SINGLE, _PAIR = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, 2)
_LN_2 = f32(math.log(2))
_exchange = shfl("bfly", 1)


class Output(NamedTuple):
    values: Heads
    """The result, or for splits their sums, each row followed by its peak and its total."""
    lse: Heads
    statistics: Heads
    """Each row's peak and the log of its total. The address of either of these is 0 if it is not wanted."""
    width: I32
    splits: I32
    split_stride: I64


class Row(NamedTuple):
    batch: int
    head: int
    token: int
    exists: bool
    live: bool
    """Whether it lies within `q_lengths`."""


@device
def folded_row(sequences: Sequences, tile: Tile, row: int) -> Row:
    """A row of a tile that a group's heads share."""
    head, index = unfold(sequences, tile, row)
    return Row(tile.batch, head, i32(tile.q_start + index), tile.first_row + row < tile.rows, index < tile.q_length)


@device
def store_statistics(single: Elements, to: Output, row: Row, peak: float, unit: float, log_total: float) -> None:
    """A row's lse, and its two terms apart. `single` is the accumulator's type."""
    if to.lse.address:
        single.write(row_of(to.lse, row.batch, row.head, row.token), peak * unit + log_total)
    if to.statistics.address:
        address = row_of(to.statistics, row.batch, row.head, row.token)
        single.write(address, peak)
        single.write(address + single.size, log_total)


@dataclass(frozen=True)
class Results(Static):
    """`finished` has the peaks and totals, as `Softmax.gather` leaves them."""

    dtype: DType
    width: int

    @device
    def clear_dead_rows(self, sums: Registers, finished: Registers, rows: tuple[Row, Row]) -> None:
        """A row that saw no key, or is no query, gives zeros whatever NaNs it has met."""
        dead = (finished[TOTAL] == f32(0)) | (not rows[0].live), (finished[TOTAL + 1] == f32(0)) | (not rows[1].live)
        if vote_any(dead[0] | dead[1]):
            for i in unrolled(self.width // 2):
                sums[i] = f32(0) if dead[i >> 1 & 1] else sums[i]
            for half in unrolled(2):
                if dead[half]:
                    finished[PEAK + half], finished[TOTAL + half] = -math.inf, 1

    @device
    def normalise(self, sums: Registers, finished: Registers, unit: float, to: Output, rows: tuple[Row, Row]) -> None:
        """Divide the sums by their totals, and store the statistics."""
        self.clear_dead_rows(sums, finished, rows)
        factors = reciprocal(finished[TOTAL]), reciprocal(finished[TOTAL + 1])
        for i in unrolled(self.width // 2):
            sums[i] *= factors[i >> 1 & 1]
        if to.lse.address | to.statistics.address:
            for half in unrolled(2):
                log_total = log2(finished[TOTAL + half]) * _LN_2
                if rows[half].exists & (lane() & 3 == 0):
                    store_statistics(_SINGLE, to, rows[half], finished[PEAK + half], unit, log_total)

    @device
    def store(self, values: Registers, to: Output, rows: tuple[Row, Row]) -> None:
        """Neighbouring lanes swap a pair, so that each store fills whole sectors."""
        odd = lane() & 1
        column = 8 * odd + 2 * (lane() & 2)
        pairs, words, sent = registers(2, u32), registers(2, u32), registers(1, u32)
        for half in unrolled(2):
            row = rows[half]
            address = row_of(to.values, row.batch, row.head, row.token) + 2 * column
            for i in unrolled(self.width // 16):
                for j in unrolled(2):
                    self._two.pack(part(pairs, j), part(values, 8 * i + 4 * j + 2 * half))
                sent[0] = pairs[0] if odd else pairs[1]
                _exchange(sent, sent, 1)
                words[0], words[1] = sent[0] if odd else pairs[0], pairs[1] if odd else sent[0]
                if row.exists & (column + 16 * i < to.width):
                    self._four.put(address + 32 * i, words)

    @device
    def store_split(self, sums: Registers, finished: Registers, to: Output, rows: tuple[Row, Row], split: int) -> None:
        self.clear_dead_rows(sums, finished, rows)
        for half in unrolled(2):
            row = rows[half]
            if row.exists:
                address = row_of(to.values, row.batch, row.head, row.token) + split * to.split_stride
                for i in unrolled(self.width // 8):
                    _PAIR.store(address + 32 * i + 8 * (lane() & 3), part(sums, 4 * i + 2 * half))
                if lane() & 3 == 0:
                    _SINGLE.write(address + 4 * self.width, finished[PEAK + half])
                    _SINGLE.write(address + 4 * self.width + 4, finished[TOTAL + half])

    @property
    def _two(self) -> Elements:
        return Elements(self.dtype, 2)

    @property
    def _four(self) -> Elements:
        return Elements(self.dtype, 4)
