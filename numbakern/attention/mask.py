"""From q · k to a score: scaled, capped, passed through `score_mod`, and masked, in that order.

An overflow must not pass for a hidden key, nor for a score that the cap saturates. So a score that a row sees, and that
is not finite before it is modified, puts a NaN in that row, which `overflow.py` then computes again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbakern.attention.params import ScoreParams
from numbakern.attention.problem import Traits
from numbakern.attention.scheduler import KeyBlocks, Query, clamp
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, unrolled
from numbakern.compiler.user.gpu import on_device
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E, exp2, reciprocal
from numbakern.ptx.warp import vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.swizzled import SwizzledTile

_LOWEST = float(np.finfo(np.float32).min)
_SERIES_BOUND = 0.125


@device
def _tanh(x: float) -> float:
    """tanh in float32. `tanh.approx` has 11 bits, which a cap of 50 would turn into an error of 2% in p."""
    square = x * x
    series = x + x * square * (f32(-1 / 3) + f32(2 / 15) * square)
    quotient = f32(1) - f32(2) * reciprocal(f32(1) + exp2(x * (f32(2) * LOG2_E)))
    return series if abs(x) < f32(_SERIES_BOUND) else quotient


@dataclass(frozen=True)
class WithTraits(Static):
    """A part of a kernel that has each attribute of the call's `traits` as a constant of its own."""

    traits: Traits

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "traits"), name)

    @property
    def value(self) -> Any:
        """The scalar type of scores and sums."""
        return self.traits.accumulator.type


@dataclass(frozen=True)
class Mask(WithTraits):
    """`apply` takes a warp's accumulator `s`, of 16 rows by `block_n`. The other methods suit any layout."""

    block_n: int = 0

    @property
    def blocks(self) -> KeyBlocks:
        return KeyBlocks(self.block_n, self.traits.masked)

    @property
    def S(self) -> Accumulator:
        return Accumulator(16, self.block_n)

    @device
    def softmax_scale(self, params: ScoreParams) -> float:
        """What a finished score must still be multiplied by."""
        return self.value(1) if self.prescaled else scalar(params.scale, self.value)

    @device
    def apply(self, s: Registers, params: ScoreParams, batch: int, queries: tuple[Query, Query], block: int) -> bool:
        """Finish the scores of one of `KeyBlocks`. Only a partial one pays for the mask.

        Returns whether the scores are `unguarded`, as `OnlineSoftmax.update` takes it.
        """
        edge = self.prepare(s, params, batch, queries, block)
        if self.masked and self.blocks.is_partial(block):
            self._apply_global(s, params, batch, queries, i32(self.blocks.key(block) + fragment_column()))
        if edge:
            self.hide_edges(s, queries, block)
        return not edge

    @device
    def prepare(self, s: Registers, params: ScoreParams, batch: int, queries: tuple[Query, Query], block: int) -> bool:
        """All that comes before the mask. Returns whether causal, window or the lengths hide part of the tile."""
        key = self.blocks.key(block)
        edge = key + self.block_n > min(queries[0].end_key, queries[1].end_key)
        if self.windowed:
            edge |= key < max(queries[0].first_key, queries[1].first_key)
        edge = vote_any(edge)
        if self._transforms or (edge | self.blocks.is_partial(block) if self._boolean else edge):
            for row in unrolled(2):
                for slot in unrolled(self.S.thread_columns):
                    i = self.S.index(row, slot)
                    s[i] = self.modified(s[i], params, batch, queries[row], i32(key + self.S.slot_column(slot)))
        elif not self.guards_late:
            self._scale_and_guard_rows(s, params)
        return edge

    @device
    def _scale_and_guard_rows(self, s: Registers, params: ScoreParams) -> None:
        """Where a row sees all its scores, one sum of their products in pairs shows any that is not finite.

        A bias could push a finite score over the edge of the range, so with one, each score is paired with itself.
        """
        sums = registers(4, self.value)
        fill(sums, 4, 0)
        for pair in unrolled(self.S.count // 2):
            first, second = self.scaled(s[2 * pair], params), self.scaled(s[2 * pair + 1], params)
            s[2 * pair], s[2 * pair + 1] = first, second
            if self._additive:
                sums[pair & 3] = second * second + (first * first + sums[pair & 3])
            else:
                sums[pair & 3] += first * second
        for row in unrolled(2):
            s[2 * row] += (sums[row] + sums[2 + row]) * self.value(0)

    @device
    def _apply_global(self, s: Registers, params: ScoreParams, batch: int, queries: Any, column: int) -> None:
        """Entries past a query's last key stand in for the last."""
        entries = registers(self.S.count, self._mask.value)
        stride = self._mask.size if self.mask_vector > 1 else params.mask.strides[3]
        for row in unrolled(2):
            query = queries[row]
            for slot in unrolled(self.S.thread_columns // self.mask_vector):
                key = clamp(
                    column + self.S.column_offset(slot * self.mask_vector), 0, query.end_key - 1 & -self.mask_vector
                )
                i = self.S.index(row, slot * self.mask_vector)
                self._mask.load(part(entries, i), at(params.mask, batch, query.head, query.token) + key * stride)
                for j in unrolled(self.mask_vector):
                    s[i + j] = self._apply_mask(s[i + j], entries[i + j])

    @device
    def apply_shared(self, s: Registers, shape: SwizzledTile, tile: int, upper: int, lower: int) -> None:
        """Apply a tile of the mask in shared memory, of which the thread's rows are `upper` and `lower`."""
        entries = registers(2, self._mask.value)
        for row in unrolled(2):
            first = shape.address(tile, lower if row else upper, fragment_column())
            for i in unrolled(self.block_n // 8):
                self._shared_pair.load(entries, shape.offset_address(first, 0, 8 * i))
                for j in unrolled(2):
                    s[4 * i + 2 * row + j] = self._apply_mask(s[4 * i + 2 * row + j], entries[j])

    @device
    def hide_edges(self, s: Registers, queries: tuple[Query, Query], block: int) -> None:
        column = i32(self.blocks.key(block) + fragment_column())
        for row in unrolled(2):
            first, end = i32(queries[row].first_key - column), i32(queries[row].end_key - column)
            for slot in unrolled(self.S.thread_columns):
                offset, i = i32(self.S.column_offset(slot)), self.S.index(row, slot)
                hidden = (offset >= end) | (offset < first) if self.windowed else offset >= end
                s[i] = f32(-math.inf) if hidden else s[i]

    @device
    def finished(self, qk: Any, params: ScoreParams, batch: int, query: Query, key: int, partial: bool) -> Any:
        """All the steps, for one score."""
        score, seen = self.modified(qk, params, batch, query, key), (key >= query.first_key) & (key < query.end_key)
        if self.masked and partial:
            entry = self.mask_entry(params, batch, query.head, query.token, clamp(key, 0, query.end_key - 1))
            score = self._apply_mask(score, entry)
        return score if seen else self.value(-math.inf)

    @device
    def modified(self, qk: Any, params: ScoreParams, batch: int, query: Query, key: int) -> Any:
        """One score as the mask finds it, or NaN. To `score_mod`, a key past the end stands in for the last."""
        scaled = self.scaled(qk, params)
        score = self.cap(scaled, params)[0]
        if self._has_score_mod:
            indices = i32(batch), i32(query.head), i32(query.position), clamp(key, 0, query.end_key - 1)
            score = self.value(self._score_mod(score, indices[0], indices[1], indices[2], indices[3]))
        return score + (scaled * scaled if self._additive else scaled) * self.value(0)

    @device
    def mask_entry(self, params: ScoreParams, batch: int, head: int, query: int, key: int) -> Any:
        if self.masked:
            return self._mask.read(at(params.mask, batch, head, query, key))
        return 0

    @device
    def scaled(self, qk: Any, params: ScoreParams) -> Any:
        """q · k scaled, if that comes first.

        No multiplication here or in `cap` may fuse with an addition that follows. The backward pass must find the very
        same bits, since one unit in the last place of a huge score is a large factor in its p.
        """
        return self._multiply(qk, scalar(params.scale, self.value)) if self.prescaled else qk

    @device
    def cap(self, score: Any, params: ScoreParams) -> tuple[Any, Any]:
        """The capped score, and the derivative of the softcap there."""
        if self.capped:
            tanh = self._tanh(score)
            return self._multiply(scalar(params.softcap, self.value), tanh), self.value(1) - tanh * tanh
        return score, self.value(1)

    @device
    def _apply_mask(self, score: float, entry: Any) -> float:
        if self._boolean:
            return score if entry else self.value(-math.inf)
        if self._narrows:  # a finite entry must stay finite
            return score + self.value(_LOWEST if -math.inf < entry < _LOWEST else entry)
        return score + self.value(entry)

    @property
    def guards_late(self) -> bool:
        """Whether the softmax guards the blocks that have no edge. Here, that would delay its exponentials."""
        return self.traits.dtype in dtypes.HALVES and not (self.traits.masked or self.traits.prescaled)

    @property
    def _transforms(self) -> bool:
        return self.traits.capped or self._has_score_mod

    @property
    def _additive(self) -> bool:
        return self.traits.masked and not self._boolean

    @property
    def _boolean(self) -> bool:
        return self.traits.masked and self._mask.dtype == dtypes.BOOL

    @property
    def _narrows(self) -> bool:
        return self._mask.size > self.traits.accumulator.itemsize

    @property
    def _has_score_mod(self) -> bool:
        return self.traits.score_mod is not None

    @property
    def _mask(self) -> Elements:
        assert self.traits.mask is not None
        return Elements(self.traits.mask, self.mask_vector)

    @property
    def _shared_pair(self) -> Elements:
        return Elements(self._mask.dtype, 2, "shared")

    @property
    def _multiply(self) -> Callable[[float, float], float]:
        return exact.multiply_float64 if self.traits.accumulator == dtypes.FLOAT64 else exact.multiply

    @property
    def _tanh(self) -> Callable[[float], float]:
        return math.tanh if self.traits.dtype not in dtypes.HALVES else _tanh

    @cached_property
    def _score_mod(self) -> Callable[..., Any]:
        assert self.traits.score_mod is not None
        return on_device(self.traits.score_mod)
