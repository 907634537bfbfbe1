"""The state on its way into registers at the start of a segment, and out at the end.

A fast pass that leaves an infinity or a NaN sets a flag, which asks for that head to be run again. `plans` says why.
"""

import math
from dataclasses import dataclass

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, part, registers, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, vote_any
from numbakern.scans.linear_attention.access import Block, Run, at_token
from numbakern.scans.linear_attention.gates import Recurrence
from numbakern.scans.linear_attention.params import Retry, Sizes, States, Tokens
from numbakern.tiles.elements import Elements

_FLAGS = Elements(dtypes.INT32)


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
        return i32(block.sequence * (sizes.segments - 1) + block.segment - 1 if block.segment else block.sequence)

    @device
    def _target(self, sizes: Sizes, block: Block) -> int:
        """The row of the final state that this segment writes, or -1."""
        if self.traits.summary:
            return i32(block.sequence * (sizes.segments - 1) + block.segment)
        return i32(block.sequence if block.segment == i32(sizes.segments - 1) else -1)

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
        return Run(self.traits.accumulator, self.rows if self._vertical else self.run, self.vector_axis is not None)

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


@device
def not_finite(values: Registers, count: int) -> bool:
    """Whether their sum is infinite or NaN, which is quicker to test than each."""
    checksum = values[0]
    for i in unrolled(count - 1):
        checksum += values[i + 1]
    return not math.isfinite(checksum)


@device
def _write_flag(retry: Retry, value: int) -> None:
    if retry.flags and not retry.rerun:
        index = i64(cuda.blockIdx.x) * (cuda.blockDim.x >> 5) + (cuda.threadIdx.x >> 5)
        _FLAGS.write(retry.flags + index * _FLAGS.size, value)


@device
def clear_flag(retry: Retry) -> None:
    """Every warp of a fast pass starts with this."""
    if lane() == 0:
        _write_flag(retry, 0)
    syncwarp()


@device
def set_flag(retry: Retry) -> None:
    _write_flag(retry, 1)


@device
def is_flagged(retry: Retry, sizes: Sizes, block: Block) -> bool:
    index, flags = lane(), i32(0)
    while index < retry.segments * retry.warps:
        segment, warp = divide(index, retry.warps)
        row = (i64(block.sequence) * retry.segments + segment) * sizes.heads + block.head
        flags = i32(flags | _FLAGS.read(retry.flags + (row * retry.warps + warp) * _FLAGS.size))
        index = i32(index + LANES)
    return vote_any(flags != 0)
