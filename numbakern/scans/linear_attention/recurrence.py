"""The recurrence inside a kernel: its `Traits`, each token's decay, weights and phases, and the state at both ends."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx import arithmetic
from numbakern.scans.linear_attention.access import Block, Run, at_token, next_cut
from numbakern.scans.linear_attention.problem import ABSENT, QK_EPS, Sizes, States, Tokens, Traits

GATE_WORDS = 10
"""Room for five scalars of any dtype."""


class Gates(NamedTuple):
    """One token's scalars, as `problem` defines them. Past the end of the segment all are 0."""

    g: float
    dt: float
    weight: float
    carry: float


@dataclass(frozen=True)
class Phases(Static):
    """Mamba-3's angles, to the full precision of their dtype."""

    dtype: DType

    @device
    def wrap(self, phase: float) -> float:
        """The phase modulo 2π."""
        return phase - self._real(math.tau) * self._floor(phase * self._real(1 / math.tau))

    @device
    def rotate(self, first: float, second: float, phase: float) -> tuple[float, float]:
        # In half turns, since `sin` and `cos` keep a table on the stack for huge arguments.
        half_turns = phase * self._real(1 / math.pi)
        if self._double:
            sine, cosine = libdevice.sinpi(half_turns), libdevice.cospi(half_turns)
        else:
            sine, cosine = libdevice.sinpif(half_turns), libdevice.cospif(half_turns)
        return first * cosine - second * sine, first * sine + second * cosine

    @device
    def _floor(self, x: float) -> float:
        return libdevice.floor(x) if self._double else libdevice.floorf(x)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _double(self) -> bool:
        return self.dtype == dtypes.FLOAT64


@dataclass(frozen=True)
class Recurrence(Traits, Static):
    """`Traits` as a kernel's constant."""

    @classmethod
    def of(cls, traits: Traits) -> Self:
        return cls(**vars(traits))

    @property
    def real(self) -> Any:
        """The scalar type that it computes in."""
        return self.accumulator.type

    @property
    def phases(self) -> Phases:
        return Phases(self.accumulator)

    @device
    def fetch_gates(self, words: Registers, tokens: Tokens, block: Block, token: int) -> None:
        """Start the loads for `gates`."""
        valid = i32(token < block.length)
        self._log_decay.fetch(words, at_token(tokens.log_decay, block, token, block.head, 0), 0, valid)
        dt = at_token(tokens.dt, block, token, block.head, 0)
        beta = at_token(tokens.beta, block, token, block.head, 0)
        self._dt.fetch(part(words, 2), dt, 0, valid)
        self._beta.fetch(part(words, 4), beta, 0, valid)
        if self.rotates:
            valid = i32(valid & (token + 1 < block.remaining))
            self._dt.fetch(part(words, 6), dt + tokens.dt.strides[1], 0, valid)
            self._beta.fetch(part(words, 8), beta + tokens.beta.strides[1], 0, valid)

    @device
    def gates(self, words: Registers, bias: float, valid: bool) -> Gates:
        zero, one = self.real(0), self.real(1)
        delta, carry = one, zero
        if self._dt.present:
            delta = self.real(self._dt.value_of(part(words, 2))) + bias
        delta = self.clipped(self.activated(delta))
        delta = delta if valid else zero
        weight = delta * self.real(self._beta.value_of(part(words, 4))) if self._beta.present else delta
        if self.rotates:
            carry = self.real(self._dt.value_of(part(words, 6)))
            carry *= one - self.real(self._beta.value_of(part(words, 8)))
        return Gates(self.real(self._log_decay.value_of(words)) * delta, delta, weight, carry)

    @device
    def activated(self, dt: float) -> float:
        """`dt + dt_bias` through any softplus."""
        if self.softplus:
            return (dt if dt > self.real(0) else self.real(0)) + math.log1p(math.exp(-abs(dt)))
        return dt

    @device
    def clipped(self, delta: float) -> float:
        """Δ within any `dt_limit`. A NaN stays."""
        if self._clips:
            least, most = self.real(self._limits[0]), self.real(self._limits[1])
            return least if delta < least else most if delta > most else delta
        return delta

    @device
    def inverse_norm(self, squares: float, shrunk: bool) -> float:
        """`normalize_qk`'s factor. Squares that overflow are summed again, `shrunk`: of the values times `shrink`."""
        return self._rsqrt(squares) * self.shrink if shrunk else self._rsqrt(squares + self.real(QK_EPS))

    @device
    def first_carry(self, tokens: Tokens, block: Block) -> float:
        """The weight with which the sequence's first token writes the one before it."""
        words = registers(GATE_WORDS, u32)
        self.fetch_gates(words, tokens, block, i32(0))
        gates = self.gates(words, self.real(0), block.length > 0)
        return gates.dt - gates.weight

    @device
    def head_constants(self, tokens: Tokens, block: Block) -> tuple[float, float]:
        """The head's `dt_bias` and `D`."""
        bias = self._dt_bias.read(tokens.dt_bias.address + block.head * tokens.dt_bias.strides[2], True)
        return self.real(bias), self.real(self._skip.read(tokens.D.address + block.head * tokens.D.strides[2], True))

    @property
    def shrink(self) -> Any:
        return self.real(2.0 ** (-np.finfo(self.accumulator).maxexp // 2 - 16))

    @property
    def _rsqrt(self) -> Any:
        return libdevice.rsqrt if self.accumulator == dtypes.FLOAT64 else arithmetic.rsqrt

    @property
    def _clips(self) -> bool:
        return self.dt_limit is not None

    @property
    def _limits(self) -> tuple[float, float]:
        return self.dt_limit or (-math.inf, math.inf)

    @property
    def _log_decay(self) -> Run:
        return Run(ABSENT if self.per_key_decay else self.type_of("log_decay"))

    @property
    def _dt(self) -> Run:
        return Run(self.type_of("dt"))

    @property
    def _beta(self) -> Run:
        return Run(self.type_of("beta"))

    @property
    def _dt_bias(self) -> Run:
        return Run(self.type_of("dt_bias"))

    @property
    def _skip(self) -> Run:
        return Run(self.type_of("D"))


# The state on its way into registers at the start of a segment, and out at the end.


@device
def _corner(matrix: Tensor4, index: int, head: int, row: int, key: int) -> int:
    """`at`, written out. With `at` itself the compiler regroups the sums, and allots each kernel's registers anew."""
    strides = matrix.strides
    return matrix.address + index * strides[0] + head * strides[1] + row * strides[2] + key * strides[3]


@dataclass(frozen=True)
class ThreadState(Static):
    """A thread's part of h: `rows` rows, `row_step` apart, by `runs` runs of `run` keys, `run_step` apart.

    The registers go run by run, and within a run row by row. Entries outside the state are 0.
    """

    traits: Recurrence
    rows: int
    row_step: int
    run: int
    runs: int
    run_step: int
    vector_axis: int | None = None
    """The axis of the stored matrices along which a thread's neighbours are an aligned vector."""
    pool_dtype: DType | None = None
    """The dtype of the stored matrices, if they are a pool of slots. Any others are in the accumulator's."""

    @property
    def count(self) -> int:
        return self.runs * self.rows * self.run

    @device
    def load(
        self, h: Registers, tokens: Tokens, states: States, sizes: Sizes, block: Block, row: int, key: int
    ) -> None:
        """`row` and `key` are the thread's first."""
        matrix = states.starts.matrix if block.segment else states.initial.matrix
        corner = _corner(matrix, self._source(sizes, block), block.head, row, key)
        rows, keys = i32(sizes.dim_v - row if matrix.address else 0), i32(sizes.dim_k - key)
        line = registers(self._line.count, self.traits.real)
        for j in unrolled(self.runs):
            for n in unrolled(self._lines):
                offset, valid = self._line_at(matrix.strides[2], matrix.strides[3], rows, keys, j, n)
                self._line.load(line, corner + offset, matrix.strides[3], valid)
                for i in unrolled(self._line.count):
                    h[self._index(j, n, i)] = line[i]
        if self.traits.summary:
            self._set_probes(h, i32(row - sizes.dim_v), key)
        if self.traits.rotates:  # noqa: SIM102 (the outer test is folded away)
            if block.segment == 0 and rows > 0 and block.length > 0:
                self._add_carry(h, self.traits.first_carry(tokens, block), states, block, row, key, rows, keys)

    @device
    def store(
        self, h: Registers, tokens: Tokens, states: States, sizes: Sizes, block: Block, row: int, key: int
    ) -> None:
        matrix, target = states.final.matrix, self._target(sizes, block)
        if matrix.address and target >= 0:
            corner, line = _corner(matrix, target, block.head, row, key), registers(self._line.count, self.traits.real)
            for j in unrolled(self.runs):
                for n in unrolled(self._lines):
                    offset, valid = self._line_at(
                        matrix.strides[2], matrix.strides[3], i32(sizes.rows - row), i32(sizes.dim_k - key), j, n
                    )
                    for i in unrolled(self._line.count):
                        line[i] = h[self._index(j, n, i)]
                    self._line.store(corner + offset, matrix.strides[3], valid, line)
        if self._keeps_last_token:  # noqa: SIM102
            if states.final.last_v.address and target >= 0 and key == 0:
                for r in range(self.rows):
                    self._store_last_v(tokens, states, sizes, block, i32(row + r * self.row_step))

    @device
    def load_phase(self, states: States, sizes: Sizes, block: Block, pair: int) -> float:
        phase = states.starts.phase if block.segment else states.initial.phase
        address = at(phase, self._source(sizes, block), block.head, 0, pair)
        return self._entry.read(address, (phase.address != 0) & (pair < sizes.pairs))

    @device
    def store_pair(self, phase: float, tokens: Tokens, states: States, sizes: Sizes, block: Block, pair: int) -> None:
        """Store a pair's phase, and that pair of the last k. One thread of each head does so for every pair."""
        target, final = self._target(sizes, block), states.final
        if target >= 0 and final.phase.address and pair < sizes.pairs:
            self._entry.access.write(at(final.phase, target, block.head, 0, pair), phase)
        if self._keeps_last_token:  # noqa: SIM102
            if target >= 0 and final.last_k.address:
                k, valid, before = registers(2, self.traits.real), i32(sizes.dim_k - 2 * pair), states.initial.last_k
                if block.seqlen:
                    source = at_token(tokens.k, block, i32(block.remaining - 1), block.group, i32(2 * pair))
                    self._key_pair.load(k, source, tokens.k.strides[3], valid)
                    if pair < sizes.pairs:
                        k[0], k[1] = self.traits.phases.rotate(k[0], k[1], phase)
                else:
                    source = at(before, target, block.head, 0, i32(2 * pair))
                    self._pair.load(k, source, before.strides[3], i32(valid if before.address else 0))
                self._pair.store(
                    at(final.last_k, target, block.head, 0, i32(2 * pair)), final.last_k.strides[3], valid, k
                )

    @device
    def _store_last_v(self, tokens: Tokens, states: States, sizes: Sizes, block: Block, row: int) -> None:
        if row < sizes.dim_v:
            before = states.initial.last_v
            if block.seqlen:
                source = at_token(tokens.v, block, i32(block.remaining - 1), block.head, row)
                value = self.traits.real(self._value.read(source, True))
            else:
                value = self._entry.read(at(before, block.sequence, block.head, row, 0), before.address != 0)
            self._entry.access.write(at(states.final.last_v, block.sequence, block.head, row, 0), value)

    @device
    def _set_probes(self, h: Registers, probe: int, key: int) -> None:
        for i in unrolled(self.count):
            offset = probe + i // self.run % self.rows * self.row_step
            if offset == (key + i // (self.run * self.rows) * self.run_step + i % self.run if self.traits.dplr else 0):
                h[i] = 1

    @device
    def _add_carry(
        self, h: Registers, carry: float, states: States, block: Block, row: int, key: int, rows: int, keys: int
    ) -> None:
        last_k, last_v = states.initial.last_k, states.initial.last_v
        k_start = at(last_k, block.sequence, block.head, 0, key)
        v_start = at(last_v, block.sequence, block.head, row, 0)
        v = registers(self.rows, self.traits.real)
        for r in unrolled(self.rows):
            v[r] = carry * self._entry.read(v_start + r * self.row_step * last_v.strides[2], r * self.row_step < rows)
        for j in unrolled(self.runs):
            for i in unrolled(self.run):
                offset = j * self.run_step + i
                k = self._entry.read(k_start + offset * last_k.strides[3], offset < keys)
                for r in unrolled(self.rows):
                    part(h, j * self.rows * self.run)[r * self.run + i] += v[r] * k

    @device
    def _source(self, sizes: Sizes, block: Block) -> int:
        """The row of the initial or starting states that this segment reads."""
        return i32(next_cut(sizes, block.batch, block.start) - 1 if block.segment else block.sequence)

    @device
    def _target(self, sizes: Sizes, block: Block) -> int:
        """The row of the final state that this segment writes, or -1."""
        if self.traits.summary:
            return next_cut(sizes, block.batch, block.start)
        return i32(block.sequence if block.length == block.remaining else -1)

    @device
    def _line_at(self, row_stride: int, key_stride: int, rows: int, keys: int, j: int, n: int) -> tuple[int, int]:
        """The offset of line `n` of run `j`, and how many of its entries exist."""
        if self._vertical:
            key = j * self.run_step + n
            return key * key_stride, i32(rows if key < keys else 0)
        row, key = n * self.row_step, j * self.run_step
        return row * row_stride + key * key_stride, i32(keys - key if row < rows else 0)

    @device
    def _index(self, j: int, n: int, i: int) -> int:
        return j * self.rows * self.run + (i * self.run + n if self._vertical else n * self.run + i)

    @property
    def _vertical(self) -> bool:
        """Whether a line, which is moved together, runs down the rows and not along the keys."""
        return self.vector_axis == 2

    @property
    def _line(self) -> Run:
        dtype = self.pool_dtype or self.traits.accumulator
        return Run(dtype, self.rows if self._vertical else self.run, self.vector_axis is not None)

    @property
    def _lines(self) -> int:
        return self.run if self._vertical else self.rows

    @property
    def _keeps_last_token(self) -> bool:
        return self.traits.rotates and self.traits.outputs

    @property
    def _entry(self) -> Run:
        return Run(self.traits.accumulator)

    @property
    def _pair(self) -> Run:
        return Run(self.traits.accumulator, 2)

    @property
    def _key_pair(self) -> Run:
        return Run(self.traits.type_of("k"), 2)

    @property
    def _value(self) -> Run:
        return Run(self.traits.type_of("v"))
