"""The backward pass's retry: the definition's steps, for each head in which a faster kernel left an infinity or a NaN.

    dq = scale * do @ h                     dh += scale * outer(do, q)
    dv = weight * dh @ k                    dk = weight * v @ dh
    dg = Σ dh ⊙ (exp(g) * h_before)         dh *= exp(g)

Unlike the other kernels it takes dg outright at each token, so it needs the states last first. It recomputes them from
a stack of checkpoints, one for each bit of the token's number (binary checkpointing). T tokens thus take log2(T)
states of scratch, and log2(T) / 2 forward passes. The output's gate and Mamba-3's rotation are part of each step.

The blocks are persistent, and take one flagged head at a time, tile by tile. A thread's part of a tile is as in
`recurrent_bwd`'s passes by values. All warps have the same role.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, at, device, i32, i64, part, registers, unrolled
from numbakern.compiler.parameters import F32, F64, Tensor4
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.bits import clz64
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.scans.linear_attention.access import FLAG, Block, Run, at_token
from numbakern.scans.linear_attention.layouts import MOST_THREADS, RUN, RecurrentBackwardLayout
from numbakern.scans.linear_attention.problem import SUMS, BackwardParams, EndStates, Sizes, Stack, Tokens
from numbakern.scans.linear_attention.recurrence import Gates
from numbakern.scans.linear_attention.recurrent_bwd import Pass, Vector
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.tiles.activations import activation_function, activation_vjp
from numbakern.tiles.elements import fill

_DH, _H0 = 0, 1
"""The stack's slots for dh, and for the first checkpoint."""


class _Vectors(NamedTuple):
    """The thread's entries of one token's vectors, or of their gradients. v and u go across its rows."""

    q: Registers
    k: Registers
    g: Registers
    a: Registers
    b: Registers
    angles: Registers
    v: Registers
    u: Registers


def build(layout: RecurrentBackwardLayout) -> Any:
    on = Pass.of(layout, by_keys=False, direction=1)
    traits, lines, real, accumulator = on.traits, on.lines, on.traits.real, on.traits.accumulator
    rows, width, size, pairs = lines.count, lines.width, lines.size, lines.width // 2
    slot_size, summed, entry = layout.carried, layout.summed, Run(accumulator)
    carried, pitch = Run(accumulator, slot_size), MOST_THREADS * accumulator.itemsize
    angle_run, phase_run = Run(traits.type_of("angles"), 2), Run(accumulator, 2)
    dq_vector, dk_vector = (replace(getattr(on, name), dtype=traits.gradient_type(name)) for name in "qk")
    dangle_run = Run(traits.gradient_type("angles"), 2)
    z_vector = Vector(lines, traits.type_of("z"), across=True, aligned=False, direction=1)
    silu, silu_vjp = activation_function("silu", accumulator), activation_vjp("silu", accumulator)
    Scale: Any = F64 if accumulator.itemsize == 8 else F32

    @device
    def zeroed(x: Registers) -> _Vectors:
        fill(x, 8 * width, real(0))
        q, k, g, a = x, part(x, width), part(x, 2 * width), part(x, 3 * width)
        return _Vectors(q, k, g, a, part(x, 4 * width), part(x, 5 * width), part(x, 6 * width), part(x, 7 * width))

    @device
    def tile_of(block: Block, tile: int) -> Block:
        sequence, segment, head, group, _, batch, start, length, remaining, seqlen = block
        return Block(sequence, segment, head, group, i32(tile), batch, start, length, remaining, seqlen)

    @device
    def move_slot(h: Registers, stack: Stack, slot: int, tile: int, stores: bool) -> None:
        """A slot has the thread's part of each tile of a matrix, followed by its phases."""
        address = at(stack.states, cuda.blockIdx.x, slot, tile * slot_size, cuda.threadIdx.x)
        if stores:
            carried.store(address, pitch, slot_size, h)
        else:
            carried.load(h, address, pitch, slot_size)

    @device
    def move_pairs(run: Run, values: Registers, tensor: Tensor4, start: int, count: int, stores: bool) -> None:
        """The thread's pairs of keys, in a row of `tensor` that begins at `start` and has `count`."""
        for j in unrolled(lines.runs):
            pair = lines.start() + j * lines.run_step >> 1
            address, valid = start + pair * tensor.strides[3], i32(count - pair if tensor.address else 0)
            if not stores:
                run.load(part(values, 2 * j), address, tensor.strides[3], valid)
            elif cuda.threadIdx.x < lines.lanes:
                run.store(address, tensor.strides[3], valid, part(values, 2 * j))

    @device
    def move_phases(values: Registers, tensor: Tensor4, sizes: Sizes, block: Block, stores: bool) -> None:
        if traits.rotates:
            move_pairs(phase_run, values, tensor, at(tensor, block.sequence, block.head, 0, 0), sizes.pairs, stores)

    @device
    def is_rotated(i: int, sizes: Sizes) -> bool:
        return lines.start() + 2 * i // RUN * lines.run_step + 2 * i % RUN < 2 * sizes.pairs

    @device
    def rotate(x: _Vectors, phases: Registers, sign: float, sizes: Sizes) -> None:
        for i in unrolled(pairs):
            if is_rotated(i, sizes):
                cos, sin = traits.phases.rotate(real(1), real(0), sign * phases[i])
                q, k = part(x.q, 2 * i), part(x.k, 2 * i)
                q[0], q[1] = q[0] * cos - q[1] * sin, q[0] * sin + q[1] * cos
                k[0], k[1] = k[0] * cos - k[1] * sin, k[0] * sin + k[1] * cos

    @device
    def forward(h: Registers, x: _Vectors, tokens: Tokens, sizes: Sizes, block: Block, token: int) -> Gates:
        """Take h and its phases through a token, short of the carry. `x` gets the token, with v_new for v."""
        on.q.load(x.q, tokens.q, sizes, block, token)
        on.k.load(x.k, tokens.k, sizes, block, token)
        on.v.load(x.v, tokens.v, sizes, block, token)
        gates = on.gates(x.g, tokens, sizes, block, token, traits.head_constants(tokens, block)[0])
        if traits.rotates:
            source = at_token(tokens.angles, block, token, block.head, 0)
            move_pairs(angle_run, x.angles, tokens.angles, source, sizes.pairs, False)
            for i in unrolled(pairs):
                h[size + i] = traits.phases.wrap(h[size + i] + x.angles[i] * gates.dt)
            rotate(x, part(h, size), real(1), sizes)
        if traits.rwkv:
            on.a.load(x.a, tokens.a, sizes, block, token)
            on.b.load(x.b, tokens.b, sizes, block, token)
            lines.matvec(x.u, h, x.a)
        lines.decay(h, x.g)
        if traits.delta:
            lines.matvec(x.u, h, x.k)
            for r in unrolled(rows):
                x.v[r] -= x.u[r]
        lines.add_outer(h, x.v, x.k, gates.weight)
        if traits.rwkv:
            lines.add_outer(h, x.u, x.b, real(1))
        return gates

    @device
    def add_vecmat(result: Registers, across: Registers, h: Registers, weight: float) -> None:
        """`result += weight * across @ h`, over the thread's own rows."""
        for i in unrolled(size):
            result[i % width] += weight * across[i // width] * h[i]

    @device
    def sum_over_groups(values: Registers, count: int, stack: Stack) -> None:
        """The first group of threads gets the sums over all of the block's rows."""
        address = at(stack.partials, cuda.blockIdx.x, 0, 0, cuda.threadIdx.x)
        for i in unrolled(count):
            entry.access.write(address + i * pitch, values[i])
        cuda.syncthreads()
        other = i32(lines.lanes if cuda.threadIdx.x < lines.lanes else cuda.blockDim.x)
        while other < cuda.blockDim.x:
            for i in unrolled(count):
                values[i] += entry.access.read(address + i * pitch + other * stack.partials.strides[3])
            other = i32(other + lines.lanes)
        cuda.syncthreads()

    @device
    def backward(
        params: BackwardParams,
        dphase: Registers,
        ends: EndStates,
        stack: Stack,
        head: Block,
        token: int,
        top: int,
        scale: float,
    ) -> None:
        """Take dh and `dphase` back through a token, given the state before it in the slot `top`."""
        tokens, grads, work, _, sizes = params
        x, d = zeroed(registers(8 * width, real)), zeroed(registers(8 * width, real))
        sums, D = registers(SUMS, real), traits.head_constants(tokens, head)[1]
        h, dh = registers(slot_size, real), registers(slot_size, real)
        do, z, product, phases = (
            registers(RUN, real),
            registers(RUN, real),
            registers(RUN, real),
            registers(pairs, real),
        )
        dt, last = real(0), token + 1 == head.length
        fill(sums, SUMS, real(0))
        for tile in range(sizes.tiles):
            block = tile_of(head, tile)
            move_slot(h, stack, top, tile, False)
            move_slot(dh, stack, _DH, tile, False)
            on.do.load(do, tokens.o, sizes, block, token)
            gates = forward(h, x, tokens, sizes, block, token)
            fill(d.v, rows, real(0))

            # The output and its gate
            if traits.gated:
                z_vector.load(z, tokens.z, sizes, block, token)
                lines.matvec(product, h, x.q)
                for r in unrolled(rows):
                    product[r] = (scale * product[r] + D * x.v[r]) * silu_vjp(z[r], do[r])
                    do[r] *= silu(z[r])
                z_vector.store(product, grads.z, sizes, block, token)
            add_vecmat(d.q, do, h, scale)

            # What the token wrote: for Mamba-3's next token, and then with its own weight
            if traits.rotates:
                dt = gates.dt
                for i in unrolled(pairs):
                    phases[i] = h[size + i]
                lines.matvec(product, dh, x.k)
                add_vecmat(d.k, x.v, dh, gates.carry)
                for r in unrolled(rows):
                    d.v[r] = gates.carry * product[r]
                    sums[2] += real(0) if last else product[r] * x.v[r]
            lines.add_outer(dh, do, x.q, scale)
            lines.matvec(product, dh, x.k)
            add_vecmat(d.k, x.v, dh, gates.weight)
            for r in unrolled(rows):
                d.v[r] += gates.weight * product[r] + D * do[r]
                sums[1] += product[r] * x.v[r]
                sums[3] += do[r] * x.v[r]
            on.v.store(d.v, grads.v, sizes, block, token)

            # What it read of the state before it, and the decay
            move_slot(h, stack, top, tile, False)
            if traits.rwkv:
                lines.matvec(d.u, dh, x.b)
                add_vecmat(d.a, d.u, h, real(1))
                add_vecmat(d.b, x.u, dh, real(1))
            lines.decay(h, x.g)
            if traits.delta:
                add_vecmat(d.k, d.v, h, real(-1))
                lines.add_outer(dh, d.v, x.k, real(-1))
            for i in unrolled(size):
                d.g[i % width] += dh[i] * h[i]
            lines.decay(dh, x.g)
            if traits.rwkv:
                lines.add_outer(dh, d.u, x.a, real(1))
            move_slot(dh, stack, _DH, tile, True)
        sum_over_groups(d.q, summed, stack)
        sum_over_groups(sums, SUMS, stack)

        # Mamba-3: find the angles' gradients, and rotate dq and dk back
        if traits.rotates:
            given, ddt = ends.dfinal.last_k, real(0)
            for i in unrolled(width):
                key = lines.start() + i // RUN * lines.run_step + i % RUN
                exists = last & (given.address != 0) & (key < sizes.dim_k)
                d.k[i] += entry.read(at(given, head.sequence, head.head, 0, key), exists)
            for i in unrolled(pairs):
                if is_rotated(i, sizes):
                    dphase[i] += x.q[2 * i] * d.q[2 * i + 1] - x.q[2 * i + 1] * d.q[2 * i]
                    dphase[i] += x.k[2 * i] * d.k[2 * i + 1] - x.k[2 * i + 1] * d.k[2 * i]
                d.angles[i], ddt = dphase[i] * dt, ddt + dphase[i] * x.angles[i]
            rotate(d, phases, real(-1), sizes)
            target = at_token(grads.angles, head, token, head.head, 0)
            move_pairs(dangle_run, d.angles, grads.angles, target, sizes.pairs, True)
            ddt = lines.sum(ddt)
            for index in range(i32(0 if cuda.threadIdx.x else stack.ddt_partials)):
                entry.access.write(at_token(work.ddt, head, token, head.head, index), real(0) if index else ddt)

        # Store the keys' gradients, and the scalars' as the first of their partial sums
        dq_vector.store_along(d.q, grads.q, sizes, head, token)
        dk_vector.store_along(d.k, grads.k, sizes, head, token)
        if traits.rwkv:
            on.a.store_along(d.a, grads.a, sizes, head, token)
            on.b.store_along(d.b, grads.b, sizes, head, token)
        if traits.per_key_decay:
            on.log_decay.store_along(d.g, grads.log_decay, sizes, head, token)
        for i in unrolled(width):
            sums[0] += d.g[i]
        sums[0] = lines.sum(sums[0])
        for index in range(i32(0 if cuda.threadIdx.x else stack.sum_partials)):
            on.sums.store(at_token(work.sums, head, token, head.head, SUMS * index), sums)
            fill(sums, SUMS, real(0))

    @device
    def advance(tokens: Tokens, stack: Stack, sizes: Sizes, head: Block, top: int, first: int, count: int) -> None:
        """Push the state that is `count` tokens on from the slot `top`, which has the one before token `first`."""
        h, x = registers(slot_size, real), zeroed(registers(8 * width, real))
        for tile in range(sizes.tiles):
            move_slot(h, stack, top, tile, False)
            for token in range(first, i32(first + count)):
                gates = forward(h, x, tokens, sizes, tile_of(head, tile), i32(token))
                if traits.rotates:
                    lines.add_outer(h, x.v, x.k, gates.carry)
            move_slot(h, stack, top + 1, tile, True)

    @device
    def run_head(params: BackwardParams, ends: EndStates, stack: Stack, head: Block, scale: float) -> None:
        tokens, work, sizes = params.tokens, params.work, params.sizes
        h, dphase = registers(slot_size, real), registers(pairs, real)
        move_phases(part(h, size), ends.initial.phase, sizes, head, False)
        move_phases(dphase, ends.dfinal.phase, sizes, head, False)
        for tile in range(sizes.tiles):
            lines.load(h, work.h0, head.sequence, sizes, tile_of(head, tile))
            move_slot(h, stack, _H0, tile, True)
            lines.load(h, work.dht, head.sequence, sizes, tile_of(head, tile))
            move_slot(h, stack, _DH, tile, True)

        # The slot `top` has the state before token `position`, and each one below it lacks one more low bit of that
        position, top = i32(0), i32(_H0)
        for done in range(head.length):
            token = i32(head.length - 1 - done)
            if position > token:
                position, top = i32(position & position - 1), i32(top - 1)
            while position < token:
                count = i32(1 << 63 - clz64(token - position))
                advance(tokens, stack, sizes, head, top, position, count)
                position, top = i32(position + count), i32(top + 1)
            backward(params, dphase, ends, stack, head, token, top, scale)

        for tile in range(sizes.tiles):
            move_slot(h, stack, _DH, tile, False)
            lines.store(h, work.dh0, head.sequence, sizes, tile_of(head, tile))
        move_phases(dphase, ends.dinitial.phase, sizes, head, True)

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def retry_bwd(params: BackwardParams, ends: EndStates, stack: Stack, scale: Scale) -> None:
        work, varlen, sizes = params.work, params.varlen, params.sizes
        item, items, blocks = i64(cuda.blockIdx.x), i64(varlen.sequences) * sizes.heads, i64(cuda.gridDim.x)
        while item < items:
            # Look at the block's next 32 flags at once, since as a rule none is set
            ahead = min(item + lane() * blocks, items - 1)
            if not vote_any(FLAG.read(work.failed.address + ahead * FLAG.size) != 0):
                item += LANES * blocks
                continue
            if FLAG.read(work.failed.address + item * FLAG.size):
                sequence, head = divide_wide(item, sizes.heads)
                (batch, start, length), zero = sequence_bounds(varlen, i32(sequence)), i32(0)
                group = divide(i32(head), sizes.heads_in_group)[0]
                block = Block(i32(sequence), zero, i32(head), group, zero, batch, start, length, length, length)
                run_head(params, ends, stack, block, scale)
            item += blocks

    return retry_bwd
