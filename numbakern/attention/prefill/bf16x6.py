"""What the two bf16x6 kernels share: planes in shared memory, a softmax of full float32 accuracy, and the guards.

An operand that planes cannot hold, or that could make a sum overflow, is turned into NaN as it is split. So every row
of the result that it reaches is NaN, as are those that an infinity or a NaN reaches. The epilogue flags such rows, and
`simt.build_redo` then computes their tiles again on ordinary cores.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numbakern.attention.params import Inputs, Output, Redo, SeqlenInfo
from numbakern.attention.scheduler import Row, WorkTile, unpack_gqa
from numbakern.attention.softmax import ROW_MAX, ROW_SUM, Epilogue
from numbakern.attention.tiles import COPY_THREADS, KVCache, interleaved_row
from numbakern.base.dtypes import BFLOAT16, FLOAT32, UINT8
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
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum, opaque
from numbakern.tiles.accumulator import Accumulator, fragment_column, quad_lane, quad_sum
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.split import TINY, Split

_LIFT = 40
"""p is multiplied by 2 to this power, so that its planes hold even a weight that is subnormal."""
_LARGE = 2.0**48
"""With operands below it, no score overflows, nor any sum of lifted weights times values."""
_UNLIFT = f32(2.0**-_LIFT)
_TINY_KEY = 2 * int(np.float32(TINY).view(np.uint32)) - 1
_COLUMNS = 4 * COPY_THREADS
_FLAG, _PAIR = Elements(UINT8), Elements(FLOAT32, 2)
_FOUR_FLOATS, _FOUR_HALVES = Elements(FLOAT32, 4), Elements(BFLOAT16, 4, "shared")


@dataclass(frozen=True)
class PlaneTile(Static):
    """Rows of Q, K or V as planes in shared memory, one after another, each of which is a `plane`.

    `threads` threads fetch the float32 rows into registers, `COPY_THREADS` to a row, and later split and store them.
    """

    plane: Any
    """A `SwizzledTile` or a `PaddedTile`."""
    split: Split
    threads: int
    paged: bool = False

    @property
    def count(self) -> int:
        """A thread's values."""
        return self._passes * self._row_values

    @device
    def fetch_q(self, values: Registers, inputs: Inputs, seqlens: SeqlenInfo, tile: WorkTile, first_row: int) -> None:
        for i in unrolled(self._passes):
            head, index = unpack_gqa(seqlens, tile, first_row + self._row(i))
            source = at(inputs.q, tile.batch, head, tile.q_start + index)
            self._fetch_row(part(values, i * self._row_values), source, inputs.head_dim if index < tile.q_length else 0)

    @device
    def fetch_kv(
        self, values: Registers, inputs: Inputs, tile: WorkTile, first_key: int, missing: Registers, is_v: bool
    ) -> None:
        for i in unrolled(self._passes):
            k_row, v_row, valid = self._cache.find(inputs, tile, i32(first_key + self._row(i)), missing)
            source, columns = (v_row, inputs.head_dim_v) if is_v else (k_row, inputs.head_dim)
            self._fetch_row(part(values, i * self._row_values), source, columns if valid else 0)

    @device
    def store(self, target: int, values: Registers) -> None:
        words = registers(2 * self.split.planes, u32)
        for i in unrolled(self._passes):
            self._poison(part(values, i * self._row_values))
            for j in unrolled(self._row_values // 4):
                # Steps of whole passes and of 64 columns leave the swizzle alone, so they are constant offsets.
                first = self.plane.address(target, self._row(0), self._column() + (j & 1) * _COLUMNS)
                address = first + self.plane.address(0, i * self._pass_rows, (j & -2) * _COLUMNS)
                self.split.to_planes(words, part(values, i * self._row_values + 4 * j), 4)
                for plane in unrolled(self.split.planes):
                    _FOUR_HALVES.put(address + plane * self.plane.nbytes, part(words, 2 * plane))

    @device
    def _fetch_row(self, values: Registers, source: int, columns: int) -> None:
        """Past `columns` it gets zeros."""
        fill(values, self._row_values, 0)
        for j in unrolled(self._row_values // 4):
            if i32(j * _COLUMNS) < i32(columns - self._column()):
                _FOUR_FLOATS.load(part(values, 4 * j), source + 4 * self._column() + 4 * j * _COLUMNS)

    @device
    def _poison(self, values: Registers) -> None:
        """Put a NaN in a row that has a value out of range."""
        total, least = f32(0), u32(_TINY_KEY)
        for j in unrolled(self._row_values):
            # Doubling drops the sign, and zero then wraps round to the largest key.
            total, least = total + abs(values[j]), min(least, u32(2 * reinterpret(values[j], u32) - 1))
        values[0] = values[0] if (total < f32(_LARGE)) & (least == u32(_TINY_KEY)) else f32(math.nan)

    @device
    def _row(self, i: int) -> int:
        group = (cuda.threadIdx.x & self.threads - 1) // COPY_THREADS
        return i32(i * self._pass_rows + interleaved_row(group))

    @device
    def _column(self) -> int:
        return i32(4 * (cuda.threadIdx.x & COPY_THREADS - 1))

    @property
    def _pass_rows(self) -> int:
        return self.threads // COPY_THREADS

    @property
    def _passes(self) -> int:
        return self.plane.rows // self._pass_rows

    @property
    def _row_values(self) -> int:
        return self.plane.columns // COPY_THREADS

    @property
    def _cache(self) -> KVCache:
        return KVCache(self.paged)


@device
def _lifted_exp(x: float) -> float:
    """`2**_LIFT * exp(x)`. Adding to the exponent first would round it, unless it is far below zero."""
    exponent = x * LOG2_E
    low = exponent < f32(-_LIFT)
    power = exp2(exponent + f32(_LIFT) if low else exponent)
    return power if low else power * f32(2.0**_LIFT)


@dataclass(frozen=True)
class ExactSoftmax(Static):
    """The online softmax of scaled scores. `row_max` never lags, and is subtracted first, so the largest p are exact.

    `row_stats` is as in softmax.py, but until `finalize` a `row_sum` is only this lane's part, and all sums are lifted.
    """

    S: Accumulator
    O: Accumulator  # noqa: E741

    @device
    def reset(self, row_stats: Registers) -> None:
        for row in unrolled(2):
            row_stats[ROW_MAX + row], row_stats[ROW_SUM + row] = -math.inf, 0

    @device
    def update(self, row_stats: Registers, rescale: Registers, s: Registers) -> None:
        """Replace s by p, in place. The row vector `rescale` gets the factors for what was summed before."""
        for row in unrolled(2):
            row_max = maximum(row_stats[ROW_MAX + row], self.S.row_max(s, row))
            base, row_sum = row_max if row_max > f32(-math.inf) else f32(0), f32(0)
            for slot in unrolled(self.S.thread_columns):
                i = self.S.index(row, slot)
                s[i] = _lifted_exp(s[i] - base)
                row_sum += s[i]
            rescale[row] = math.exp(row_stats[ROW_MAX + row] - base)
            row_sum = row_stats[ROW_SUM + row] * rescale[row] + row_sum
            row_stats[ROW_MAX + row], row_stats[ROW_SUM + row] = row_max, row_sum

    @device
    def finalize(self, row_stats: Registers, acc_o: Registers) -> None:
        self.O.scale(acc_o, _UNLIFT)
        for row in unrolled(2):
            row_stats[ROW_SUM + row] = quad_sum(row_stats[ROW_SUM + row]) * _UNLIFT


@dataclass(frozen=True)
class GuardedEpilogue(Epilogue):
    """The epilogue in float32, with an exact division and logarithm."""

    split_kv: bool = False

    @device
    def finish(
        self, acc_o: Registers, row_stats: Registers, out: Output, redo: Redo, rows: tuple[Row, Row], split: int
    ) -> None:
        """Store a warp's rows, or its split's part of them, and flag those that must be redone."""
        self._clear_dead_rows(acc_o, row_stats, rows)
        for slot in unrolled(2):
            row, row_max, poison = rows[slot], row_stats[ROW_MAX + slot], f32(0)
            for column in unrolled(self._o.thread_columns):
                poison += acc_o[self._o.index(slot, column)] * f32(0)
            doubted = (quad_sum(poison) != f32(0)) | (redo.largest_score < abs(row_max) < f32(math.inf))
            if row.exists & (quad_lane() == 0):
                _FLAG.write(at(redo.flags, row.batch, row.head, row.token) + split, doubted)
        if self.split_kv:
            self.store_partial(acc_o, row_stats, out, rows, split)
        else:
            for slot in unrolled(2):
                if rows[slot].exists:
                    self._store_row(acc_o, slot, row_stats[ROW_MAX + slot], row_stats[ROW_SUM + slot], out, rows[slot])

    @device
    def _store_row(self, acc_o: Registers, slot: int, row_max: float, row_sum: float, out: Output, row: Row) -> None:
        address = opaque(at(out.o, row.batch, row.head, row.token) + 4 * fragment_column())
        inverse, columns = exact.inverse(row_sum), i32(out.head_dim_v - fragment_column())
        share = self.sinks.share_of_keys(out, row, row_max, f32(1), row_sum)
        for i in unrolled(self.head_dim_v // 8):
            pair = part(acc_o, 4 * i + 2 * slot)
            for j in unrolled(2):
                pair[j] = exact.divide_by_known(pair[j], row_sum, inverse) * share
            if i32(8 * i) < columns:
                _PAIR.store(address + 32 * i, pair)
        if (out.lse.address | out.statistics.address != 0) & (quad_lane() == 0):
            self.sinks.store_lse(out, row, row_max, f32(1), math.log(row_sum))
