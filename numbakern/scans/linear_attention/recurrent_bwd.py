"""The four passes of `plans_bwd` one token at a time, with the state in registers. They take any dtype and size.

    by values, forward   (`build_u`)     u = v - h @ k, or in RWKV-7 h @ a
    by values, backward  (`build_dv`)    dh += scale * outer(do, q);  dv = weight * dh @ k;  dh *= exp(g)
    by keys, forward     (`build_dq`)    dq = scale * do @ h, and a checkpoint of h at the end of each interval
    by keys, backward    (`build_dk`)    dk = weight * v @ dh;  dg += q * dq - k * dk

A group of `lanes` threads holds up to 4 lines of the matrix: rows in a pass by values, and columns in a pass by keys.
Each thread has runs of 4 entries along them. All warps have the same role.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    i32,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, F64, I32, Tensor4
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.scans.linear_attention.access import Block, Run, at_token, find_sequence, first_checkpoint, flag_head
from numbakern.scans.linear_attention.layouts import PREFETCH_TOKENS, RUN, THREADS, RecurrentBackwardLayout
from numbakern.scans.linear_attention.problem import SUMS, BackwardParams, Scratch, Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Gates, Recurrence
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


@dataclass(frozen=True)
class Lines(Static):
    """A thread's part of h or dh: `count` rows or columns, and `runs` runs along each. Its group has the rest."""

    dtype: DType
    lanes: int
    runs: int
    count: int
    by_keys: bool
    """Whether the lines are columns."""

    @property
    def width(self) -> int:
        return RUN * self.runs

    @property
    def size(self) -> int:
        return self.count * self.width

    @property
    def run_step(self) -> int:
        return RUN * self.lanes

    @device
    def first_line(self, block: Block) -> int:
        """The thread's first row or column."""
        groups, group = divide(cuda.blockDim.x, self.lanes)[0], divide(cuda.threadIdx.x, self.lanes)[0]
        return i32((block.tile * groups + group) * self.count)

    @device
    def start(self) -> int:
        """The start of the thread's first run, along a line."""
        return i32(RUN * divide(cuda.threadIdx.x, self.lanes)[1])

    @device
    def lines_left(self, sizes: Sizes, block: Block) -> int:
        return i32((sizes.dim_k if self.by_keys else sizes.dim_v) - self.first_line(block))

    @device
    def length_left(self, sizes: Sizes) -> int:
        return i32((sizes.dim_v if self.by_keys else sizes.dim_k) - self.start())

    @device
    def load(self, h: Registers, matrix: Tensor4, index: int, sizes: Sizes, block: Block) -> None:
        """The last two axes of `matrix` are across the lines and along them. An absent one is zeros."""
        for i in unrolled(self.count * self.runs):
            address, valid = self._find(matrix, index, sizes, block, i)
            self._run.load(part(h, RUN * i), address, matrix.strides[3], valid)

    @device
    def store(self, h: Registers, matrix: Tensor4, index: int, sizes: Sizes, block: Block) -> None:
        for i in unrolled(self.count * self.runs):
            address, valid = self._find(matrix, index, sizes, block, i)
            self._run.store(address, matrix.strides[3], valid, part(h, RUN * i))

    @device
    def dot(self, first: Registers, second: Registers) -> Any:
        """The dot product of two vectors along the lines. The whole block takes part."""
        acc = self._real(0)
        for i in unrolled(self.width):
            acc += first[i] * second[i]
        return self.sum(acc)

    @device
    def sum(self, term: Any) -> Any:
        """The sum over the group's threads."""
        acc = self._across_lanes.in_block(term, shared_memory())
        if self.lanes > 32:
            cuda.syncthreads()
        return acc

    @device
    def matvec(self, result: Registers, h: Registers, along: Registers) -> None:
        for r in unrolled(self.count):
            result[r] = self.dot(part(h, r * self.width), along)

    @device
    def add_outer(self, h: Registers, across: Registers, along: Registers, weight: float) -> None:
        for r in unrolled(self.count):
            for i in unrolled(self.width):
                h[r * self.width + i] += weight * across[r] * along[i]

    @device
    def decay(self, h: Registers, g: Registers) -> None:
        """Multiply by `exp(g)`, where `g` has an entry for each of the thread's keys."""
        for i in unrolled(self.size):
            h[i] *= math.exp(g[i // self.width if self.by_keys else i % self.width])

    @device
    def _find(self, matrix: Tensor4, index: int, sizes: Sizes, block: Block, i: int) -> tuple[int, int]:
        r, skipped = i // self.runs, i % self.runs * self.run_step
        exists = (matrix.address != 0) & (r < self.lines_left(sizes, block))
        address = at(matrix, index, block.head, i32(self.first_line(block) + r), i32(self.start() + skipped))
        return address, i32(self.length_left(sizes) - skipped if exists else 0)

    @property
    def _run(self) -> Run:
        return Run(self.dtype, RUN)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _across_lanes(self) -> Reduction:
        return Reduction(add, self.dtype, self.lanes)


@dataclass(frozen=True)
class Vector(Static):
    """The entries of a token's vector that go with `lines`: those `across` them, or those along them."""

    lines: Lines
    dtype: DType
    across: bool
    aligned: bool
    direction: int
    """The direction in which the tokens are taken: 1 or -1."""
    grouped: bool = False
    """Whether a group of heads has one."""

    @device
    def load(self, values: Registers, tensor: Tensor4, sizes: Sizes, block: Block, token: int) -> None:
        address, valid = self._find(tensor, sizes, block, token)
        ahead = self.direction * PREFETCH_TOKENS
        for j in unrolled(self._runs):
            skipped = j * self.lines.run_step
            self._run.load(
                part(values, RUN * j), address + skipped * tensor.strides[3], tensor.strides[3], i32(valid - skipped)
            )
            if valid > skipped and 0 <= token + ahead < block.length:
                prefetch_to_l2(address + skipped * tensor.strides[3] + ahead * tensor.strides[1])

    @device
    def store(self, values: Registers, tensor: Tensor4, sizes: Sizes, block: Block, token: int) -> None:
        """Store a vector across the lines. The group's first thread does it."""
        address, valid = self._find(tensor, sizes, block, token)
        self._run.store(address, tensor.strides[3], i32(0 if self.lines.start() else valid), values)

    @device
    def store_along(self, values: Registers, tensor: Tensor4, sizes: Sizes, block: Block, token: int) -> None:
        """Store a gradient along the lines, which each head has for itself. The block's first group does it."""
        for j in unrolled(self._runs):
            first = self.lines.start() + j * self.lines.run_step
            valid = i32(self.lines.length_left(sizes) - j * self.lines.run_step)
            if cuda.threadIdx.x < self.lines.lanes:
                address = at_token(tensor, block, token, block.head, first)
                self._run.store(address, tensor.strides[3], valid, part(values, RUN * j))

    @device
    def reload(self, values: Registers, tensor: Tensor4, sizes: Sizes, block: Block, token: int) -> None:
        """Load, for that thread alone, what `store` wrote."""
        address, valid = self._find(tensor, sizes, block, token)
        self._run.load(values, address, tensor.strides[3], i32(0 if self.lines.start() else valid))

    @device
    def _find(self, tensor: Tensor4, sizes: Sizes, block: Block, token: int) -> tuple[int, int]:
        first = self.lines.first_line(block) if self.across else self.lines.start()
        valid = self.lines.lines_left(sizes, block) if self.across else self.lines.length_left(sizes)
        return at_token(tensor, block, token, block.group if self.grouped else block.head, first), valid

    @property
    def _run(self) -> Run:
        return Run(self.dtype, self.lines.count if self.across else RUN, self.aligned)

    @property
    def _runs(self) -> int:
        return 1 if self.across else self.lines.runs


@dataclass(frozen=True)
class Pass(Static):
    """The state and the vectors of one pass."""

    traits: Recurrence
    lines: Lines
    q: Vector
    k: Vector
    a: Vector
    b: Vector
    log_decay: Vector
    v: Vector
    do: Vector
    keys: Vector
    """A vector of keys that the passes themselves write, as `values` is of values."""
    values: Vector

    @classmethod
    def of(cls, layout: RecurrentBackwardLayout, by_keys: bool, direction: int) -> Self:
        traits = Recurrence.of(layout.traits)
        lines = Lines(traits.accumulator, layout.lanes, layout.runs, layout.lines, by_keys)

        def vector(dtype: Any, of_keys: bool, grouped: bool = False) -> Vector:
            return Vector(lines, dtype, of_keys == by_keys, layout.vectors, direction, grouped)

        q, k, a, b = (vector(traits.type_of(name), True, True) for name in "qkab")
        v, do, values = (vector(dtype, False) for dtype in (traits.type_of("v"), layout.do, traits.accumulator))
        log_decay, keys = vector(traits.type_of("log_decay"), True), vector(traits.accumulator, True)
        return cls(traits, lines, q, k, a, b, log_decay, v, do, keys, values)

    @property
    def size(self) -> int:
        """Room for a vector of either kind."""
        return max(self.lines.width, self.lines.count)

    @property
    def sums(self) -> Elements:
        return Elements(self.traits.accumulator, SUMS)

    @property
    def dphase(self) -> Elements:
        return Elements(self.traits.accumulator)

    @device
    def gates(self, g: Registers, tokens: Tokens, sizes: Sizes, block: Block, token: int, dt_bias: float) -> Gates:
        """The token's gates. It also gives each of the thread's keys its log decay, in `g`."""
        words = registers(GATE_WORDS, u32)
        self.traits.fetch_gates(words, tokens, block, token)
        gates = self.traits.gates(words, dt_bias, True)
        if self.traits.per_key_decay:
            self.log_decay.load(g, tokens.log_decay, sizes, block, token)
        else:
            fill(g, self.size, gates.g)
        return gates

    @device
    def load_v(self, v: Registers, tokens: Tokens, work: Scratch, sizes: Sizes, block: Block, token: int) -> None:
        """Load what the token writes with its k: v, or under the delta rule v_new."""
        if self.traits.delta:
            self.values.load(v, work.u, sizes, block, token)
        else:
            self.v.load(v, tokens.v, sizes, block, token)


def _kernel(on: Pass, body: Any) -> Any:
    Scale: Any = F64 if on.traits.accumulator.itemsize == 8 else F32

    @cuda.jit(launch_bounds=(max(on.lines.lanes, THREADS), 1))
    def recurrent_bwd(params: BackwardParams, interval: I32, scale: Scale) -> None:
        varlen, sizes = params.varlen, params.sizes
        block = find_sequence(varlen, sizes)
        body(params, block, first_checkpoint(varlen, block.sequence, interval), interval, scale)

    return recurrent_bwd


def build_u(layout: RecurrentBackwardLayout) -> Any:
    on = Pass.of(layout, False, 1)
    traits, lines, real, n = on.traits, on.lines, on.traits.real, on.size

    @device
    def body(params: BackwardParams, block: Block, base: int, interval: int, scale: Any) -> None:
        tokens, work, sizes = params.tokens, params.work, params.sizes
        h, g, u = registers(lines.size, real), registers(n, real), registers(n, real)
        k, a, b, v = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        lines.load(h, work.h0, block.sequence, sizes, block)
        for token in range(block.length):
            on.k.load(k, tokens.k, sizes, block, token)
            on.v.load(v, tokens.v, sizes, block, token)
            gates = on.gates(g, tokens, sizes, block, token, real(0))
            if traits.rwkv:
                on.a.load(a, tokens.a, sizes, block, token)
                on.b.load(b, tokens.b, sizes, block, token)
                lines.matvec(u, h, a)
                lines.decay(h, g)
                lines.add_outer(h, u, b, real(1))
                lines.add_outer(h, v, k, real(1))
            else:
                lines.decay(h, g)
                lines.matvec(u, h, k)
                for r in unrolled(lines.count):
                    u[r] = v[r] - u[r]
                lines.add_outer(h, u, k, gates.weight)
            on.values.store(u, work.u, sizes, block, token)

    return _kernel(on, body)


def build_dv(layout: RecurrentBackwardLayout) -> Any:
    on = Pass.of(layout, False, -1)
    traits, lines, real, n = on.traits, on.lines, on.traits.real, on.size

    @device
    def body(params: BackwardParams, block: Block, base: int, interval: int, scale: Any) -> None:
        tokens, grads, work, _, sizes = params
        dh, g, do = registers(lines.size, real), registers(n, real), registers(n, real)
        q, k, a, b = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        dv, product = registers(n, real), registers(n, real)
        lines.load(dh, work.dht, block.sequence, sizes, block)
        dt_bias, D = traits.head_constants(tokens, block)
        for done in range(block.length):
            token = i32(block.length - 1 - done)
            on.q.load(q, tokens.q, sizes, block, token)
            on.k.load(k, tokens.k, sizes, block, token)
            on.do.load(do, tokens.o, sizes, block, token)
            if traits.rwkv:
                on.a.load(a, tokens.a, sizes, block, token)
                on.b.load(b, tokens.b, sizes, block, token)
            gates = on.gates(g, tokens, sizes, block, token, dt_bias)

            if traits.rotates:
                lines.matvec(product, dh, k)
            lines.add_outer(dh, do, q, scale)
            lines.matvec(dv, dh, k)
            for r in unrolled(lines.count):
                dv[r] *= gates.weight
                if traits.rotates:
                    dv[r] += gates.carry * product[r]
                if traits.skips:
                    dv[r] += D * do[r]
            on.values.store(dv, grads.v, sizes, block, token)
            if traits.delta:
                lines.add_outer(dh, dv, k, real(-1))
            if traits.rwkv:
                lines.matvec(product, dh, b)
                on.values.store(product, work.du, sizes, block, token)
            lines.decay(dh, g)
            if traits.rwkv:
                lines.add_outer(dh, product, a, real(1))
        lines.store(dh, work.dh0, block.sequence, sizes, block)

    return _kernel(on, body)


def build_dq(layout: RecurrentBackwardLayout) -> Any:
    """Under the delta rule, it leaves in dk the part that comes of reading the state."""
    on = Pass.of(layout, True, 1)
    traits, lines, real, n = on.traits, on.lines, on.traits.real, on.size

    @device
    def body(params: BackwardParams, block: Block, base: int, interval: int, scale: Any) -> None:
        tokens, grads, work, _, sizes = params
        h, g, product = registers(lines.size, real), registers(n, real), registers(n, real)
        k, b, v, do = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        u, du, dt_bias = registers(n, real), registers(n, real), traits.head_constants(tokens, block)[0]
        lines.load(h, work.h0, block.sequence, sizes, block)
        for token in range(block.length):
            on.k.load(k, tokens.k, sizes, block, token)
            on.do.load(do, tokens.o, sizes, block, token)
            on.load_v(v, tokens, work, sizes, block, token)
            if traits.dplr:
                on.values.load(du, work.du, sizes, block, token)
            if traits.rwkv:
                on.b.load(b, tokens.b, sizes, block, token)
                on.values.load(u, work.u, sizes, block, token)
            gates = on.gates(g, tokens, sizes, block, token, dt_bias)

            if traits.rwkv:
                lines.matvec(product, h, du)
                on.keys.store(product, grads.a, sizes, block, token)
            lines.decay(h, g)
            if traits.delta:
                lines.matvec(product, h, du)
                on.keys.store(product, grads.k, sizes, block, token)
            if traits.rwkv:
                lines.add_outer(h, b, u, real(1))
            lines.add_outer(h, k, v, gates.weight)
            lines.matvec(product, h, do)
            for r in unrolled(lines.count):
                product[r] *= scale
            on.keys.store(product, grads.q, sizes, block, token)
            if traits.rotates:
                lines.add_outer(h, k, v, gates.carry)
            if (token + 1) & (interval - 1) == 0 or token + 1 == block.length:
                lines.store(h, work.h, i32(base + divide(token, interval)[0]), sizes, block)

    return _kernel(on, body)


def build_dk(layout: RecurrentBackwardLayout) -> Any:
    on = Pass.of(layout, True, -1)
    traits, lines, real, n = on.traits, on.lines, on.traits.real, on.size
    count, width = lines.count, lines.width

    @device
    def find_dg_last(dg: Registers, dh: Registers, work: Scratch, sizes: Sizes, block: Block, index: int) -> None:
        """`Σ dh ⊙ h` for each key at the end of an interval, and the gradient of a rotation of each pair there."""
        h = registers(lines.size, real)
        lines.load(h, work.h, index, sizes, block)
        for r in unrolled(count):
            dg[r] = lines.dot(part(h, r * width), part(dh, r * width))
        if traits.rotates:
            for i in unrolled(count // 2):
                even, odd, pair = 2 * i * width, (2 * i + 1) * width, i32((lines.first_line(block) >> 1) + i)
                dphase = lines.dot(part(h, even), part(dh, odd)) - lines.dot(part(h, odd), part(dh, even))
                if pair < sizes.pairs and lines.start() == 0:
                    on.dphase.write(at(work.dphase, index, block.head, 0, pair), dphase)

    @device
    def body(params: BackwardParams, block: Block, base: int, interval: int, scale: Any) -> None:
        tokens, grads, work, _, sizes = params
        dh, g, dg = registers(lines.size, real), registers(n, real), registers(n, real)
        q, k, a, b = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        dq, dk, da, db = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        v, do, u, du = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        dk_carry, sums, dt_bias = registers(n, real), registers(SUMS, real), traits.head_constants(tokens, block)[0]
        lines.load(dh, work.dht, block.sequence, sizes, block)
        fill(dg, count, real(0))
        checksum = real(0)
        for done in range(block.length):
            token = i32(block.length - 1 - done)
            if (token + 1) & (interval - 1) == 0 or done == 0:
                find_dg_last(dg, dh, work, sizes, block, i32(base + divide(token, interval)[0]))
            on.q.load(q, tokens.q, sizes, block, token)
            on.k.load(k, tokens.k, sizes, block, token)
            on.do.load(do, tokens.o, sizes, block, token)
            on.keys.load(dq, grads.q, sizes, block, token)
            on.load_v(v, tokens, work, sizes, block, token)
            if traits.dplr:
                on.values.load(du, work.du, sizes, block, token)
                on.keys.reload(da, grads.a if traits.rwkv else grads.k, sizes, block, token)
            if traits.rwkv:
                on.a.load(a, tokens.a, sizes, block, token)
                on.b.load(b, tokens.b, sizes, block, token)
                on.values.load(u, work.u, sizes, block, token)
            gates = on.gates(g, tokens, sizes, block, token, dt_bias)

            # Take dh back through the token
            if traits.rotates:
                lines.matvec(dk_carry, dh, v)
            lines.add_outer(dh, q, do, scale)
            lines.matvec(dk, dh, v)
            if traits.rwkv:
                lines.matvec(db, dh, u)
                on.keys.store(db, grads.b, sizes, block, token)
            if traits.delta:
                lines.add_outer(dh, k, du, real(-1))
            lines.decay(dh, g)
            if traits.rwkv:
                lines.add_outer(dh, a, du, real(1))

            # Apply the weights, and sum the scalars' gradients
            fill(sums, SUMS, real(0))
            for r in unrolled(count):
                sums[1] += k[r] * dk[r]
                dk[r] *= gates.weight
                if traits.rotates:
                    sums[2] += k[r] * dk_carry[r] if done else real(0)
                    dk[r] += gates.carry * dk_carry[r]
                dg[r] += q[r] * dq[r] - k[r] * dk[r]
                if traits.delta:
                    dg[r], dk[r] = dg[r] - k[r] * da[r], dk[r] - da[r]
                if traits.rwkv:
                    dg[r] -= b[r] * db[r]
                checksum += dg[r]
                dg[r] = dg[r] if math.exp(g[r]) != 0 else real(0)
                sums[0] += dg[r]
            on.keys.store(dk, grads.k, sizes, block, token)
            if traits.per_key_decay:
                on.keys.store(dg, grads.log_decay, sizes, block, token)
            if traits.rwkv:
                for r in unrolled(count):
                    dg[r] += a[r] * da[r]
            if traits.skips:
                dD = lines.dot(do, v)
                sums[3], checksum = real(0) if lines.first_line(block) else dD, checksum + dD
            if lines.start() == 0 and (lines.first_line(block) == 0 or lines.lines_left(sizes, block) > 0):
                column = i32(SUMS * divide(lines.first_line(block), count)[0])
                on.sums.store(at_token(work.sums, block, token, block.head, column), sums)
        if not math.isfinite(checksum):  # the running sum takes it to tokens that the definition spares
            flag_head(work.failed, sizes.heads, block.sequence, block.head)

    return _kernel(on, body)
