"""Mamba-3's backward kernels around the core, for calls whose rotation is not fused as in `chunk_bwd_tiles`.

Before the core, `build_angle_sums` and `build_phases` scan the angles over the intervals, `build_rotate` rotates q and
k, and `build_carry` adds to the initial state the token that it holds apart. After the core, `build_unrotate` rotates
dq and dk back and finds the angles' gradients, and `build_end_states` finds those of the states' other parts.

For a rotated pair x, the gradient of its angle is `x[0] dx[1] - x[1] dx[0]`. An angle moves the phase of every later
token, so its gradient dphase is a sum over them. Rotating all their keys together with the state changes only the final
state, so at an interval's end that sum is the final state's gradient of a rotation, less that of the state there.
Rounding thus piles up over one interval at most.

In the rotating kernels a block is one warp, with 8 lanes for each of 4 heads, and a lane takes 4 pairs through one
interval. In the other two, a block takes one head of one sequence.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from numba import cuda
from numba.cuda import libdevice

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
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.linear_attention.access import (
    Block,
    Run,
    at_token,
    find_interval,
    find_sequence,
    first_checkpoint,
    flag_head,
    not_finite,
)
from numbakern.scans.linear_attention.layouts import AUX_THREADS, HEAD_LANES, LANE_PAIRS, AuxConfig
from numbakern.scans.linear_attention.problem import EndStates, RotationParams, Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Phases, Recurrence
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import lane_in_group
from numbakern.tiles.reductions import Reduction, add

_KEYS = 2 * LANE_PAIRS
_BATCH = 8
"""The intervals whose loads are in flight at once."""


@device
def _warp_sizes(sizes: Sizes) -> Sizes:
    """The sizes by which a warp is located: its heads count as one."""
    heads = divide(sizes.heads + LANES // HEAD_LANES - 1, LANES // HEAD_LANES)[0]
    return Sizes(heads, i32(1), sizes.dim_k, sizes.dim_v, sizes.pairs, sizes.rows, sizes.tiles, i32(1), i32(1), i32(0))


@device
def _lane_coord(warp: Block, sizes: Sizes) -> Block:
    """A lane's coordinates, whose `tile` is its first pair. A lane with no head is put beyond the last pair."""
    index, member = divide(lane(), HEAD_LANES)
    head = i32(warp.head * (LANES // HEAD_LANES) + index)
    pair = i32(LANE_PAIRS * (HEAD_LANES * warp.tile + member) if head < sizes.heads else sizes.dim_k)
    group = divide(head, sizes.heads_in_group)[0]
    return Block(
        warp.sequence, warp.segment, head, group, pair, warp.batch, warp.start, warp.length, warp.remaining, warp.seqlen
    )


@dataclass(frozen=True)
class _TokenRuns(Static):
    """A lane's run of one array for `together` tokens, whose loads are in flight at once. Past the end it is 0."""

    run: Run
    together: int

    @property
    def words(self) -> int:
        return self.together * self.run.words

    @property
    def per_pair(self) -> int:
        """The entries for each pair: 2 of keys, 1 of angles, and 0 of a token's scalar."""
        return self.run.count // LANE_PAIRS

    @device
    def fetch(self, words: Registers, tensor: Tensor4, block: Block, first: int, head: int, size: int) -> None:
        """`size` is that of the last axis, or for a scalar the count of pairs that need it."""
        address, valid = self._find(tensor, block, first, head, size)
        for i in unrolled(self.together):
            exists = i32(valid if first + i < block.length else 0)
            self.run.fetch(part(words, i * self.run.words), address + i * tensor.strides[1], tensor.strides[3], exists)

    @device
    def unpack(self, values: Registers, words: Registers, index: int) -> None:
        for i in unrolled(self.run.accesses):
            self.run.access.unpack(part(values, i), part(words, index * self.run.words + i * self.run.access.words))

    @device
    def store(self, values: Registers, tensor: Tensor4, block: Block, token: int, size: int) -> None:
        address, valid = self._find(tensor, block, token, block.head, size)
        self.run.store(address, tensor.strides[3], i32(valid if token < block.length else 0), values)

    @device
    def _find(self, tensor: Tensor4, block: Block, token: int, head: int, size: int) -> tuple[int, int]:
        column = i32(self.per_pair * block.tile)
        return at_token(tensor, block, token, head, column), i32(size - (column if self.per_pair else block.tile))


@dataclass(frozen=True)
class _Pairs(Static):
    """A lane's pairs of keys, and the arrays that it reads them from."""

    phases: Phases
    together: int
    dt: _TokenRuns
    angles: _TokenRuns
    q: _TokenRuns
    k: _TokenRuns
    rotated: _TokenRuns

    @classmethod
    def of(cls, config: AuxConfig) -> Self:
        traits, vectors = config.traits, config.vectors
        together = 8 // traits.dtype.itemsize if vectors else 1
        runs = (
            Run(traits.type_of("dt")),
            Run(traits.type_of("angles"), LANE_PAIRS, vectors),
            *(
                Run(dtype, 2 * LANE_PAIRS, vectors)
                for dtype in (traits.type_of("q"), traits.type_of("k"), traits.dtype)
            ),
        )
        return cls(Phases(traits.accumulator), together, *(_TokenRuns(run, together) for run in runs))

    @property
    def real(self) -> Any:
        return self.phases.dtype.type

    @property
    def stored_keys(self) -> Run:
        return Run(self.phases.dtype, 2 * LANE_PAIRS)

    @device
    def load_phases(self, values: Registers, tensor: Tensor4, index: int, sizes: Sizes, block: Block) -> None:
        """Load the lane's entries of an array like the phases. One that is absent is zeros."""
        valid = i32(sizes.pairs - block.tile if tensor.address else 0)
        self._stored.load(values, at(tensor, index, block.head, 0, block.tile), tensor.strides[3], valid)

    @device
    def store_phases(self, values: Registers, tensor: Tensor4, index: int, sizes: Sizes, block: Block) -> None:
        valid = i32(sizes.pairs - block.tile if tensor.address else 0)
        self._stored.store(at(tensor, index, block.head, 0, block.tile), tensor.strides[3], valid, values)

    @device
    def add_angles(self, phase: Registers, angles: Registers, dt: float) -> None:
        for i in unrolled(LANE_PAIRS):
            phase[i] = self.phases.wrap(phase[i] + angles[i] * dt)

    @device
    def rotate(self, q: Registers, k: Registers, phase: Registers, sign: float, pairs: int) -> None:
        """Rotate the lane's first `pairs` pairs."""
        for i in unrolled(LANE_PAIRS):
            if self._coarse:
                cosine, sine = libdevice.fast_cosf(phase[i]), libdevice.fast_sinf(phase[i])
            else:
                cosine, sine = self.phases.rotate(self.real(1), self.real(0), phase[i])
            sine, even, odd = sign * sine, 2 * i, 2 * i + 1
            if i < pairs:
                q[even], q[odd] = q[even] * cosine - q[odd] * sine, q[even] * sine + q[odd] * cosine
                k[even], k[odd] = k[even] * cosine - k[odd] * sine, k[even] * sine + k[odd] * cosine

    @property
    def _stored(self) -> Run:
        return Run(self.phases.dtype, LANE_PAIRS)

    @property
    def _coarse(self) -> bool:
        """Whether the rotated keys are rounded to a half type, for which the quick sine is enough."""
        return self.rotated.run.dtype.itemsize == 2


@device
def _add_dphase(dphase: Registers, keys: Registers, gradient: Registers) -> None:
    for i in unrolled(LANE_PAIRS):
        dphase[i] += keys[2 * i] * gradient[2 * i + 1] - keys[2 * i + 1] * gradient[2 * i]


def _for_each_interval(body: Any) -> Any:
    """A kernel that runs `body` on each interval that has tokens. `index` is the interval's checkpoint."""

    @cuda.jit(launch_bounds=LANES)
    def rotation(params: RotationParams) -> None:
        varlen, sizes, interval = params.varlen, params.sizes, params.interval
        warp, index = find_interval(varlen, _warp_sizes(sizes), interval)
        if warp.length:
            body(params, _lane_coord(warp, sizes), index)

    return rotation


def build_angle_sums(config: AuxConfig) -> Any:
    on = _Pairs.of(config)

    @device
    def body(params: RotationParams, block: Block, index: int) -> None:
        tokens, rotated, sizes = params.tokens, params.rotated, params.sizes
        angle_sum, angles = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real)
        angle_words, dt_words, dt = registers(on.angles.words, u32), registers(on.dt.words, u32), registers(1, on.real)
        fill(angle_sum, LANE_PAIRS, on.real(0))
        for first in range(0, block.length, on.together):
            on.angles.fetch(angle_words, tokens.angles, block, i32(first), block.head, sizes.pairs)
            on.dt.fetch(dt_words, tokens.dt, block, i32(first), block.head, sizes.pairs)
            for i in unrolled(on.together):
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(dt, dt_words, i)
                on.add_angles(angle_sum, angles, dt[0])
        on.store_phases(angle_sum, rotated.phases, index, sizes, block)

    return _for_each_interval(body)


def build_phases(config: AuxConfig) -> Any:
    on = _Pairs.of(config)

    @cuda.jit(launch_bounds=LANES)
    def scan_phases(params: RotationParams) -> None:
        _, _, ends, rotated, varlen, sizes, interval = params
        block = _lane_coord(find_sequence(varlen, _warp_sizes(sizes)), sizes)
        phase, angle_sums = registers(LANE_PAIRS, on.real), registers(_BATCH * LANE_PAIRS, on.real)
        on.load_phases(phase, ends.initial.phase, block.sequence, sizes, block)
        start = first_checkpoint(varlen, block.sequence, interval)
        end = i32(start + divide(block.length + interval - 1, interval)[0])
        for first in range(start, end, _BATCH):
            for i in unrolled(_BATCH):
                on.load_phases(
                    part(angle_sums, LANE_PAIRS * i), rotated.phases, i32(min(first + i, end - 1)), sizes, block
                )
            for i in unrolled(_BATCH):
                on.add_angles(phase, part(angle_sums, LANE_PAIRS * i), on.real(1))
                if first + i < end:
                    on.store_phases(phase, rotated.phases, i32(first + i), sizes, block)

    return scan_phases


def build_rotate(config: AuxConfig) -> Any:
    on = _Pairs.of(config)

    @device
    def body(params: RotationParams, block: Block, index: int) -> None:
        tokens, rotated, sizes = params.tokens, params.rotated, params.sizes
        phase, angles, dt = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real), registers(1, on.real)
        angle_words, dt_words = registers(on.angles.words, u32), registers(on.dt.words, u32)
        q_words, k_words = registers(on.q.words, u32), registers(on.k.words, u32)
        q, k = registers(_KEYS, on.real), registers(_KEYS, on.real)
        on.load_phases(phase, rotated.phases, index, sizes, block)
        for first in range(block.length - 1 & -on.together, -1, -on.together):
            on.angles.fetch(angle_words, tokens.angles, block, i32(first), block.head, sizes.pairs)
            on.dt.fetch(dt_words, tokens.dt, block, i32(first), block.head, sizes.pairs)
            on.q.fetch(q_words, tokens.q, block, i32(first), block.group, sizes.dim_k)
            on.k.fetch(k_words, tokens.k, block, i32(first), block.group, sizes.dim_k)
            for back in unrolled(on.together):
                i = on.together - 1 - back
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(dt, dt_words, i)
                on.q.unpack(q, q_words, i)
                on.k.unpack(k, k_words, i)
                on.rotate(q, k, phase, on.real(1), i32(sizes.pairs - block.tile))
                on.add_angles(phase, angles, -dt[0])
                on.rotated.store(q, rotated.q, block, i32(first + i), sizes.dim_k)
                on.rotated.store(k, rotated.k, block, i32(first + i), sizes.dim_k)

    return _for_each_interval(body)


def build_unrotate(config: AuxConfig) -> Any:
    on, entry = _Pairs.of(config), Elements(config.traits.accumulator)
    across_head = Reduction(add, config.traits.accumulator, HEAD_LANES)
    dq_runs, dk_runs, dangle_runs = (
        _TokenRuns(replace(getattr(on, name).run, dtype=config.traits.gradient_type(name)), on.together)
        for name in ("q", "k", "angles")
    )

    @device
    def later_dphase(params: RotationParams, dphase: Registers, dlast: Registers, block: Block, index: int) -> None:
        """The gradient of the phase after the interval. `dlast` gets the lane's part of that of the last k."""
        _, _, ends, rotated, _, sizes, interval = params
        last, final, here = registers(_KEYS, on.real), registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real)
        key, given = i32(2 * block.tile), ends.dfinal.last_k
        valid = i32(sizes.dim_k - key if given.address else 0)
        on.stored_keys.load(dlast, at(given, block.sequence, block.head, 0, key), given.strides[3], valid)
        on.rotated.run.load(
            last, at_token(rotated.k, block, i32(block.remaining - 1), block.head, key), rotated.k.strides[3], valid
        )
        on.load_phases(final, rotated.dphase, i32(index + divide(block.remaining - 1, interval)[0]), sizes, block)
        on.load_phases(here, rotated.dphase, index, sizes, block)
        on.load_phases(dphase, ends.dfinal.phase, block.sequence, sizes, block)
        _add_dphase(dphase, last, dlast)
        for i in unrolled(LANE_PAIRS):
            dphase[i] += final[i] - here[i]

    @device
    def store_gradients(
        params: RotationParams, dphase: Registers, angles: Registers, dt: float, block: Block, token: int
    ) -> None:
        """Store the gradients of one token's angles and its Δ."""
        grads, rotated, sizes = params.grads, params.rotated, params.sizes
        dangles, ddt = registers(LANE_PAIRS, on.real), on.real(0)
        for i in unrolled(LANE_PAIRS):
            dangles[i] = dphase[i] * dt
            ddt += dphase[i] * angles[i] if block.tile + i < sizes.pairs else on.real(0)
        dangle_runs.store(dangles, grads.angles, block, token, sizes.pairs)
        ddt, group = across_head.in_warp(ddt), divide(block.tile, HEAD_LANES * LANE_PAIRS)[0]
        if (lane_in_group(HEAD_LANES) == 0) & (block.tile < sizes.pairs) & (token < block.length):
            entry.write(at_token(rotated.ddt, block, token, block.head, group), ddt)

    @device
    def body(params: RotationParams, block: Block, index: int) -> None:
        tokens, grads, ends, rotated, _, sizes, _ = params
        phase, angles, dt = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real), registers(1, on.real)
        angle_words, dt_words = registers(on.angles.words, u32), registers(on.dt.words, u32)
        q_words, k_words = registers(on.rotated.words, u32), registers(on.rotated.words, u32)
        dq_words, dk_words = registers(dq_runs.words, u32), registers(dk_runs.words, u32)
        keys, dq, dk = registers(_KEYS, on.real), registers(_KEYS, on.real), registers(_KEYS, on.real)
        dphase, dlast = registers(LANE_PAIRS, on.real), registers(_KEYS, on.real)
        on.load_phases(phase, rotated.phases, index, sizes, block)
        later_dphase(params, dphase, dlast, block, index)
        for first in range(block.length - 1 & -on.together, -1, -on.together):
            on.angles.fetch(angle_words, tokens.angles, block, i32(first), block.head, sizes.pairs)
            on.dt.fetch(dt_words, tokens.dt, block, i32(first), block.head, sizes.pairs)
            on.rotated.fetch(q_words, rotated.q, block, i32(first), block.head, sizes.dim_k)
            on.rotated.fetch(k_words, rotated.k, block, i32(first), block.head, sizes.dim_k)
            dq_runs.fetch(dq_words, grads.q, block, i32(first), block.head, sizes.dim_k)
            dk_runs.fetch(dk_words, grads.k, block, i32(first), block.head, sizes.dim_k)
            for back in unrolled(on.together):
                i = on.together - 1 - back
                token = i32(first + i)
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(dt, dt_words, i)
                dq_runs.unpack(dq, dq_words, i)
                dk_runs.unpack(dk, dk_words, i)
                on.rotated.unpack(keys, q_words, i)
                _add_dphase(dphase, keys, dq)
                on.rotated.unpack(keys, k_words, i)
                _add_dphase(dphase, keys, dk)
                if token == block.remaining - 1:
                    for j in unrolled(_KEYS):
                        dk[j] += dlast[j]
                on.rotate(dq, dk, phase, on.real(-1), i32(sizes.pairs - block.tile))
                on.add_angles(phase, angles, -dt[0])
                dq_runs.store(dq, grads.q, block, token, sizes.dim_k)
                dk_runs.store(dk, grads.k, block, token, sizes.dim_k)
                store_gradients(params, dphase, angles, dt[0], block, token)
        if block.head < sizes.heads and not_finite(dphase, LANE_PAIRS):  # a rotated dq or dk may have overflowed
            flag_head(rotated.failed, sizes.heads, block.sequence, block.head)
        if block.segment == 0:
            on.store_phases(dphase, ends.dinitial.phase, block.sequence, sizes, block)

    return _for_each_interval(body)


# The ends of a sequence, where the state holds a token apart from its matrix


def _accessors(traits: Recurrence) -> tuple[Any, Any]:
    """Functions that read and write an entry of a part of a state. One that is absent reads as 0."""
    entry = Run(traits.accumulator)

    @device
    def read(tensor: Tensor4, block: Block, row: int, key: int) -> float:
        return entry.read(at(tensor, block.sequence, block.head, row, key), tensor.address != 0)

    @device
    def write(tensor: Tensor4, block: Block, row: int, key: int, value: float) -> None:
        entry.access.write(at(tensor, block.sequence, block.head, row, key), value)

    return read, write


def build_carry(config: AuxConfig) -> Any:
    traits = Recurrence.of(config.traits)
    read, write = _accessors(traits)

    @cuda.jit(launch_bounds=AUX_THREADS)
    def add_carry(tokens: Tokens, grads: Tokens, ends: EndStates, varlen: Varlen, h0: Tensor4, sizes: Sizes) -> None:
        block, initial = find_sequence(varlen, sizes), ends.initial
        carry = traits.first_carry(tokens, block)
        for index in range(cuda.threadIdx.x, sizes.dim_v * sizes.dim_k, AUX_THREADS):
            row, key = divide_wide(index, sizes.dim_k)
            carried = carry * read(initial.last_v, block, row, 0) * read(initial.last_k, block, 0, key)
            write(h0, block, row, key, read(initial.matrix, block, row, key) + carried)

    return add_carry


def build_end_states(config: AuxConfig) -> Any:
    """It adds to gradients that are otherwise complete."""
    traits = Recurrence.of(config.traits)
    (read, write), real = _accessors(traits), traits.real
    entry, value, beta = Elements(traits.accumulator), Elements(traits.type_of("v")), Run(traits.type_of("beta"))
    across_block = Reduction(add, traits.accumulator, AUX_THREADS)

    @device
    def undo_carry(tokens: Tokens, grads: Tokens, ends: EndStates, sizes: Sizes, block: Block) -> None:
        """An empty sequence hands the cotangents on as they are."""
        initial, dfinal, dinitial = ends
        carry, dcarry, empty = traits.first_carry(tokens, block), real(0), block.length == 0
        for row in range(warp(), sizes.dim_v, AUX_THREADS // LANES):
            acc = real(0)
            for key in range(lane(), sizes.dim_k, LANES):
                acc += read(dinitial.matrix, block, row, key) * read(initial.last_k, block, 0, key)
            acc = across_block.in_warp(acc)
            if lane() == 0:
                dcarry += acc * read(initial.last_v, block, row, 0)
                write(dinitial.last_v, block, row, 0, read(dfinal.last_v, block, row, 0) if empty else carry * acc)
        for key in range(cuda.threadIdx.x, sizes.dim_k, AUX_THREADS):
            acc = real(0)
            for row in range(sizes.dim_v):
                acc += read(dinitial.matrix, block, row, key) * read(initial.last_v, block, row, 0)
            write(dinitial.last_k, block, 0, key, read(dfinal.last_k, block, 0, key) if empty else carry * acc)
            if empty and key < sizes.pairs:
                write(dinitial.phase, block, 0, key, read(dfinal.phase, block, 0, key))

        dcarry = across_block.in_block(dcarry, shared_memory())
        if cuda.threadIdx.x == 0 and not empty:
            words = registers(GATE_WORDS, u32)
            traits.fetch_gates(words, tokens, block, i32(0))
            first_beta = real(beta.read(at_token(tokens.beta, block, 0, block.head, 0), True))
            ddt, dbeta = at_token(grads.dt, block, 0, block.head, 0), at_token(grads.beta, block, 0, block.head, 0)
            entry.write(ddt, entry.read(ddt) + dcarry * (real(1) - first_beta))
            entry.write(dbeta, entry.read(dbeta) - dcarry * traits.gates(words, real(0), True).dt)

    @cuda.jit(launch_bounds=AUX_THREADS)
    def end_states_bwd(
        tokens: Tokens, grads: Tokens, ends: EndStates, varlen: Varlen, h0: Tensor4, sizes: Sizes
    ) -> None:
        block = find_sequence(varlen, sizes)
        if ends.initial.last_k.address or ends.initial.last_v.address:  # one that is empty has no address
            undo_carry(tokens, grads, ends, sizes, block)
        for row in range(cuda.threadIdx.x, sizes.dim_v if block.length else 0, AUX_THREADS):
            dv = at_token(grads.v, block, i32(block.length - 1), block.head, row)
            value.write(dv, value.read(dv) + read(ends.dfinal.last_v, block, row, 0))

    return end_states_bwd
