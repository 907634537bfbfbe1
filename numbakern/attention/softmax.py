"""The online softmax of a warp's 16 rows on tensor-core accumulators, and the epilogue that normalises and stores them.

    p = exp((s - row_max) * softmax_scale),    row_sum += sum(p),    acc_o += p @ v,    o = acc_o / row_sum

Rescaling is conditional: `row_max` may lag behind a row's true maximum by a factor of 2⁸ in p. Most tiles then leave
every `row_max` alone, and need neither the maximum across lanes nor a rescaling of `acc_o`.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from numbakern.attention.mask import WithTraits
from numbakern.attention.params import Output, SeqlenInfo
from numbakern.attention.scheduler import Row, WorkTile, unpack_gqa
from numbakern.attention.sinks import Sinks
from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i32,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.ptx.arithmetic import LOG2_E, exp2, log2, maximum, reciprocal, selp
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane, shfl, vote_any
from numbakern.tiles.accumulator import Accumulator, quad_lane, quad_sum
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

ROW_MAX, ROW_SUM, _THRESHOLD, RESCALE = 0, 2, 4, 6
STATE, ROW_STATS = 8, 4
"""The registers of `state`, which has those four for a thread's two rows, and of `row_stats`, with the first two.

In `state`, a `row_sum` is only this lane's part.
"""
LARGEST_SHIFT = 1024
"""Beyond it, rounding `row_max * scale` would show in p, so `row_max` is subtracted before scaling."""

_LAG = 8
_ALWAYS = -(2**31)
_LN_2 = f32(math.log(2))
_EXCHANGE_BARRIER = 1
_VECTOR = Elements(dtypes.FLOAT32, 4, "shared")
_shfl_bfly = shfl("bfly", 1)


@dataclass(frozen=True)
class OnlineSoftmax(Static):
    S: Accumulator
    O: Accumulator  # noqa: E741
    guards: bool
    """It is `Mask.guards_late`."""

    @device
    def reset(self, state: Registers) -> None:
        for row in unrolled(2):
            state[ROW_MAX + row], state[ROW_SUM + row], state[RESCALE + row] = -math.inf, 0, 0
            state[_THRESHOLD + row] = reinterpret(i32(_ALWAYS), f32)

    @device
    def update(self, state: Registers, s: Registers, softmax_scale: float, unguarded: bool) -> bool:
        """Replace s by p, in place. Returns whether `acc_o` needs `rescale`.

        If s is `unguarded`, a -inf in it hides no key, and makes its row's sum NaN. The products of the exponents in
        pairs show one, and cost no time beside the exponentials.

        Floats compare with a threshold that is not negative as their bits do, and Hopper has a three-integer maximum.
        """
        scale, shifts, passed = softmax_scale * LOG2_E, registers(2, f32), False
        for row in unrolled(2):
            top = reinterpret(s[2 * row], i32)
            for slot in unrolled(self.S.thread_columns):
                top = max(top, reinterpret(s[self.S.index(row, slot)], i32))
            passed |= top >= reinterpret(state[_THRESHOLD + row], i32)
            shifts[row] = state[ROW_MAX + row] * scale
        moved = vote_any(passed)
        if moved:
            self._raise_row_max(state, s, shifts, scale)
        products = registers(2, f32)
        products[0], products[1] = 0, 0
        for pair in unrolled(self.S.count // 2):
            row = self.S.row_slot(2 * pair)
            first, second = s[2 * pair] * scale - shifts[row], s[2 * pair + 1] * scale - shifts[row]
            s[2 * pair], s[2 * pair + 1], products[row] = exp2(first), exp2(second), first * second + products[row]
            state[ROW_SUM + row] = state[ROW_SUM + row] + s[2 * pair] + s[2 * pair + 1]
        for row in unrolled(2 * self.guards):
            state[ROW_SUM + row] += selp(unguarded, products[row], f32(0)) * f32(0)
        return moved

    @device
    def _raise_row_max(self, state: Registers, s: Registers, shifts: Registers, scale: float) -> None:
        bases, any_large = registers(2, f32), False
        for row in unrolled(2):
            old, top = state[ROW_MAX + row], self.S.row_max(s, row)
            row_max = top if (top - old) * scale > f32(_LAG) else old
            base = row_max if row_max > f32(-math.inf) else f32(0)
            state[ROW_MAX + row], state[RESCALE + row] = row_max, exp2((old - base) * scale)
            state[ROW_SUM + row] *= state[RESCALE + row]
            large, threshold = abs(base * scale) > f32(LARGEST_SHIFT), row_max + f32(_LAG) * reciprocal(scale)
            state[_THRESHOLD + row] = (
                threshold if (threshold >= f32(0)) & (not large) else reinterpret(i32(_ALWAYS), f32)
            )
            shifts[row], bases[row] = f32(0) if large else base * scale, base if large else f32(0)
            any_large |= large
        if vote_any(any_large):
            self.S.sub_rows(s, bases)

    @device
    def rescale(self, state: Registers, acc_o: Registers) -> None:
        self.O.mul_rows(acc_o, part(state, RESCALE))

    @device
    def finalize(self, row_stats: Registers, state: Registers) -> None:
        """Each row's `row_max`, and its `row_sum` over the quad."""
        for row in unrolled(2):
            row_stats[ROW_MAX + row], row_stats[ROW_SUM + row] = state[ROW_MAX + row], quad_sum(state[ROW_SUM + row])


@dataclass(frozen=True)
class WarpCombine(Static):
    """Split-KV within a block: it combines the warps that took different keys for the same rows, in `smem.exchange`."""

    O: Accumulator  # noqa: E741
    warps_m: int
    warps_n: int
    smem: SharedMemory

    @device
    def combine(self, acc_o: Registers, row_stats: Registers, softmax_scale: float, warp_n: int, warp_m: int) -> None:
        """The first warp along the keys adds in the others' results, in order. All the warps must call it."""
        vectors = self.O.count // 4
        bar_sync(_EXCHANGE_BARRIER, LANES * self.warps_m * self.warps_n)
        if warp_n > 0:
            _VECTOR.store(self._address(warp_n, warp_m, vectors), row_stats)
            for i in unrolled(vectors):
                _VECTOR.store(self._address(warp_n, warp_m, i), part(acc_o, 4 * i))
        bar_sync(_EXCHANGE_BARRIER, LANES * self.warps_m * self.warps_n)
        if warp_n == 0:
            theirs, factors = registers(4, f32), registers(4, f32)
            for other in range(1, self.warps_n):
                _VECTOR.load(theirs, self._address(other, warp_m, vectors))
                for row in unrolled(2):
                    row_max = maximum(row_stats[ROW_MAX + row], theirs[ROW_MAX + row])
                    base = row_max if row_max > f32(-math.inf) else f32(0)
                    factors[row] = exp2((row_stats[ROW_MAX + row] - base) * softmax_scale * LOG2_E)
                    factors[2 + row] = exp2((theirs[ROW_MAX + row] - base) * softmax_scale * LOG2_E)
                    row_sum = row_stats[ROW_SUM + row] * factors[row] + theirs[ROW_SUM + row] * factors[2 + row]
                    row_stats[ROW_MAX + row], row_stats[ROW_SUM + row] = row_max, row_sum
                for i in unrolled(vectors):
                    _VECTOR.load(theirs, self._address(other, warp_m, i))
                    for j in unrolled(4):
                        acc_o[4 * i + j] = acc_o[4 * i + j] * factors[j >> 1] + theirs[j] * factors[2 + (j >> 1)]

    @device
    def _address(self, warp_n: int, warp_m: int, vector: int) -> int:
        first = ((warp_n - 1) * self.warps_m + warp_m) * (self.O.count // 4 + 1)
        return i32(self.smem.exchange() + ((first + vector) * LANES + lane()) * _VECTOR.nbytes)


@device
def row_of(tile: WorkTile, head: int, index: int, exists: bool) -> Row:
    return Row(tile.batch, i32(head), i32(tile.q_start + index), exists, index < tile.q_length)


@device
def gqa_row(seqlens: SeqlenInfo, tile: WorkTile, row: int) -> Row:
    """A row of a pack-GQA tile."""
    head, index = unpack_gqa(seqlens, tile, row)
    return row_of(tile, head, index, tile.first_row + row < tile.rows)


@dataclass(frozen=True)
class Epilogue(WithTraits):
    """Stores a warp's `acc_o` and `row_stats` to global memory. `rows` are the thread's two."""

    partials_in: str = field(default="global", kw_only=True)
    """The memory that a split's partial result goes to."""

    @device
    def normalize(
        self, acc_o: Registers, row_stats: Registers, softmax_scale: float, out: Output, rows: tuple[Row, Row]
    ) -> None:
        """Divide `acc_o` by `row_sum`, and store the lse."""
        self._clear_dead_rows(acc_o, row_stats, rows)
        factors = registers(2, f32)
        for row in unrolled(2):
            row_max, row_sum = row_stats[ROW_MAX + row], row_stats[ROW_SUM + row]
            factors[row] = reciprocal(row_sum) * self.sinks.share_of_keys(
                out, rows[row], row_max, softmax_scale, row_sum
            )
        self._o.mul_rows(acc_o, factors)
        if out.lse.address | out.statistics.address:
            for row in unrolled(2):
                log_sum = log2(row_stats[ROW_SUM + row]) * _LN_2
                if rows[row].exists & (quad_lane() == 0):
                    self.sinks.store_lse(out, rows[row], row_stats[ROW_MAX + row], softmax_scale, log_sum)

    @device
    def store(self, acc_o: Registers, out: Output, rows: tuple[Row, Row]) -> None:
        """Store from registers. Neighbouring lanes swap a pair, so that each store fills whole sectors."""
        odd = lane() & 1
        column = 8 * odd + 2 * (lane() & 2)
        pairs, words, sent = registers(2, u32), registers(2, u32), registers(1, u32)
        for slot in unrolled(2):
            row = rows[slot]
            address = at(out.o, row.batch, row.head, row.token) + 2 * column
            for i in unrolled(self.head_dim_v // 16):
                for j in unrolled(2):
                    self._two.pack(part(pairs, j), part(acc_o, 8 * i + 4 * j + 2 * slot))
                sent[0] = pairs[0] if odd else pairs[1]
                _shfl_bfly(sent, sent, 1)
                words[0], words[1] = sent[0] if odd else pairs[0], pairs[1] if odd else sent[0]
                if row.exists & (column + 16 * i < out.head_dim_v):
                    self._four.put(address + 32 * i, words)

    @device
    def store_partial(
        self, acc_o: Registers, row_stats: Registers, out: Output, rows: tuple[Row, Row], split: int
    ) -> None:
        """Store one split's unnormalised result in float32, for the combine kernel."""
        (upper, lower), offset = rows, split * out.split_stride
        addresses = at(out.o, upper.batch, upper.head, upper.token), at(out.o, lower.batch, lower.head, lower.token)
        self.store_partial_at(acc_o, row_stats, rows, (addresses[0] + offset, addresses[1] + offset))

    @device
    def store_partial_at(
        self, acc_o: Registers, row_stats: Registers, rows: tuple[Row, Row], addresses: tuple[int, int]
    ) -> None:
        self._clear_dead_rows(acc_o, row_stats, rows)
        for slot in unrolled(2):
            if rows[slot].exists:
                address = addresses[slot]
                for i in unrolled(self.head_dim_v // 8):
                    self._pair.store(address + 32 * i + 8 * quad_lane(), part(acc_o, 4 * i + 2 * slot))
                if quad_lane() == 0:
                    self.store_stats(address, row_stats[ROW_MAX + slot], row_stats[ROW_SUM + slot])

    @device
    def store_stats(self, address: int, row_max: Any, row_sum: Any) -> None:
        """They follow the values in the row of a split's partial result that starts at `address`."""
        self._single.write(address + self.head_dim_v * self._single.size, row_max)
        self._single.write(address + (self.head_dim_v + 1) * self._single.size, row_sum)

    @device
    def _clear_dead_rows(self, acc_o: Registers, row_stats: Registers, rows: tuple[Row, Row]) -> None:
        """A row that has no weight, or is no query, gets zeros in `acc_o` whatever NaNs it has met."""
        dead = (
            (row_stats[ROW_SUM] == f32(0)) | (not rows[0].live),
            (row_stats[ROW_SUM + 1] == f32(0)) | (not rows[1].live),
        )
        if vote_any(dead[0] | dead[1]):
            for i in unrolled(self._o.count):
                acc_o[i] = f32(0) if dead[self._o.row_slot(i)] else acc_o[i]
            for row in unrolled(2):
                if dead[row]:
                    row_stats[ROW_MAX + row], row_stats[ROW_SUM + row] = -math.inf, 1

    @property
    def sinks(self) -> Sinks:
        return Sinks(self.accumulator, self.traits.sinks)

    @property
    def _o(self) -> Accumulator:
        return Accumulator(16, self.head_dim_v)

    @property
    def _single(self) -> Elements:
        return Elements(self.accumulator, 1, self.partials_in)

    @property
    def _pair(self) -> Elements:
        return Elements(dtypes.FLOAT32, 2, self.partials_in)

    @property
    def _two(self) -> Elements:
        return Elements(self.dtype, 2)

    @property
    def _four(self) -> Elements:
        return Elements(self.dtype, 4)
