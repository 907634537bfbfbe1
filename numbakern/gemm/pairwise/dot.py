"""A warp's tile of `x·y`, from the packed points, as a float64 sum gives it.

Terms of both signs cancel, and most products of ordinary embeddings are far below `‖x‖ ‖y‖`, where no bound on a
float32 sum could vouch for them. So `MmaDot` adds on the float64 tensor cores, where products of float32 are exact.

`CompensatedDot` is for cards whose float64 is slow. It is Rump, Ogita and Oishi's extraction, with Wilkinson's running
error bound. The sum s starts from σ = 1.5 · 2ᵏ ≥ 3 ‖x‖ ‖y‖, so it keeps its exponent, and `s - q` is exact:

    q = fma(x_k, y_k, s)        c += fma(x_k, y_k, s - q)        s = q        e += |c|
    x·y = (s - σ) + c

Only c's updates are rounded, twice each, which adds up to at most 3 u e with u = 2⁻²⁴. An entry is doubtful, and is
computed again in float64, unless e ≤ |x·y|. Of random points with D = 384, that is one entry in a thousand.
"""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT64
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    f64,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.gemm.pairwise.direct import UNDERFLOW, Direct
from numbakern.gemm.pairwise.params import CHUNK, Packed
from numbakern.ptx.bits import lop3_and_or
from numbakern.ptx.exact import fma
from numbakern.ptx.mma import mma_sync_f64
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane
from numbakern.tiles.elements import fill

_QUAD = 4
_EXPONENT_BITS, _ONE_HALF_BIT = 0x7F800000, 0x00400000
_dmma = mma_sync_f64(_QUAD * CHUNK)


@dataclass(frozen=True)
class MmaDot(Static):
    """The K of one MMA is four chunks, one for each lane of a quad, so the operands need no exchange."""

    direct: Direct

    @device
    def distances(self, s: Registers, points: Packed, m0: int, n0: int) -> None:
        acc, a, b = self._wide.registers(), registers(self.direct.x_count, f64), registers(CHUNK, f64)
        x, y = registers(self.direct.x_count, self.direct.tile.value), registers(self._y_count, self.direct.tile.value)
        self._wide.zero(acc)
        first = i32(0)
        while first < points.chunks:
            # Load. Past the last chunk there are zeros
            chunk, first = i32(first + quad_lane()), i32(first + _QUAD)
            fill(x, self.direct.x_count, 0)
            fill(y, self._y_count, 0)
            if chunk < points.chunks:
                self.direct.load_x(x, points, m0, chunk)
                for n in unrolled(self._wide.columns // 8):
                    self.direct.load(part(y, n * CHUNK), points.y, chunk, n0 + fragment_row(), 8 * n)

            # Widen, and multiply
            for row in unrolled(self._wide.thread_rows):
                for k in unrolled(CHUNK):
                    a[2 * (CHUNK * (row >> 1) + k) + (row & 1)] = x[row * CHUNK + k]
            for n in unrolled(self._wide.columns // 8):
                for k in unrolled(CHUNK):
                    b[k] = y[n * CHUNK + k]
                for m in unrolled(self._wide.rows // 16):
                    _dmma(part(acc, self._wide.index(2 * m, 2 * n)), part(a, 2 * CHUNK * m), b)
        self._wide.copy(s, acc)

    @property
    def _wide(self) -> Accumulator:
        return Accumulator(self.direct.tile.rows, self.direct.tile.columns, FLOAT64)

    @property
    def _y_count(self) -> int:
        return self._wide.columns // 8 * CHUNK


@dataclass(frozen=True)
class CompensatedDot(Static):
    direct: Direct

    @device
    def distances(self, s: Registers, points: Packed, m0: int, n0: int) -> None:
        x_norms, y_norms = self._tile.row_vector(), self._tile.column_vector()
        self._norms(x_norms, self._tile.thread_rows, points.x, points.chunks, m0 + fragment_row(), True)
        self._norms(y_norms, self._tile.thread_columns, points.y, points.chunks, n0 + fragment_column(), False)
        c, e = self._tile.registers(), self._tile.registers()
        for i in unrolled(self._tile.count):
            s[i], c[i], e[i] = self._sigma(x_norms, y_norms, i), 0, 0

        # Add the terms. After each chunk, s takes what it can of c, exactly
        x, y, chunk = registers(self.direct.x_count, f32), registers(CHUNK, f32), i32(0)
        while chunk < points.chunks:
            self.direct.load_x(x, points, m0, chunk)
            for column in unrolled(self._tile.thread_columns):
                self.direct.load(y, points.y, chunk, n0 + fragment_column(), self._tile.column_offset(column))
                for row in unrolled(self._tile.thread_rows):
                    i = self._tile.index(row, column)
                    for k in unrolled(CHUNK):
                        q = fma(x[row * CHUNK + k], y[k], s[i])
                        c[i] += fma(x[row * CHUNK + k], y[k], s[i] - q)
                        s[i], e[i] = q, e[i] + abs(c[i])
                    q = s[i] + c[i]
                    s[i], c[i] = q, c[i] + (s[i] - q)
            chunk = i32(chunk + 1)

        doubtful = i64(0)
        for i in unrolled(self._tile.count):
            s[i] = (s[i] - self._sigma(x_norms, y_norms, i)) + c[i]
            doubtful |= i64(not ((e[i] <= abs(s[i])) & (abs(s[i]) < f32(math.inf)))) << i
        self.direct.recompute(s, doubtful, points, m0, n0)

    @device
    def _norms(self, norms: Registers, count: int, packed: object, chunks: int, first: int, of_rows: bool) -> None:
        """Upper bounds on the norms of the thread's rows or columns."""
        values, chunk = registers(CHUNK, f32), i32(0)
        fill(norms, count, UNDERFLOW)
        while chunk < chunks:
            for slot in unrolled(count):
                self.direct.load(values, packed, chunk, first, 8 * slot if of_rows else self._tile.column_offset(slot))
                for k in unrolled(CHUNK):
                    norms[slot] += values[k] * values[k]
            chunk = i32(chunk + 1)
        for slot in unrolled(count):
            norms[slot] = math.sqrt(norms[slot] * fma(f32(chunks), f32(CHUNK * 2.0**-22), f32(1)))

    @device
    def _sigma(self, x_norms: Registers, y_norms: Registers, i: int) -> float:
        """It is NaN if a norm is not finite, or if their product is too large."""
        bound = f32(4) * x_norms[self._tile.row_slot(i)] * y_norms[self._tile.column_slot(i)]
        return reinterpret(lop3_and_or(reinterpret(bound, u32), _EXPONENT_BITS, _ONE_HALF_BIT), f32)

    @property
    def _tile(self) -> Accumulator:
        return self.direct.tile
