"""The recurrence of `problem` one token at a time, as in flash-linear-attention's `fused_recurrent`.

    h = h * exp(g) + weight * outer(v, k)       delta rule: v_new = v - h @ k, of the decayed h, in place of v
    o = (scale * h @ q + D * v) * silu(z)       RWKV-7: also h += outer(h @ a, b), of h before its decay

It takes any dtype, size and layout. h [V, K] stays in registers: a group of `lanes` threads holds 4 rows, and each
thread runs of 4 keys of them. With over 512 keys, the whole block holds one row. All warps have the same role.
A step's time goes on moving h. So where h is stored as keys by values, a step *interleaves* the groups: neighbouring
lanes then hold neighbouring rows, and move whole cache lines, while the sums over keys pass through shared memory.
Each thread stores just the entries of h that it loaded, so it can work in place in a pool of slots.
"""

import math
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import F32, F64, Tensor, Tensor4
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.scans.linear_attention.access import (
    Block,
    Run,
    at_token,
    clear_flag,
    find_segment,
    is_skipped,
    not_finite,
    set_flag,
)
from numbakern.scans.linear_attention.layouts import PREFETCH_TOKENS, REDUCTION_BYTES, RUN, THREADS, RecurrentLayout
from numbakern.scans.linear_attention.problem import Retry, Sizes, States, StateTensors, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Recurrence, ThreadState
from numbakern.scans.slots import Pool
from numbakern.scans.slots_device import slot_of
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import fill
from numbakern.tiles.group_shape import GroupShape, ThreadGroups
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.thread_groups import GroupMerge, group_and_rank


@device
def _moved(states: States, offset: int) -> States:
    """The states with their matrix `offset` bytes on, so that a sequence's own row is its slot."""
    initial, final = states.initial, states.final
    matrix = Tensor(initial.matrix.address + offset, initial.matrix.strides)
    return States(
        StateTensors(matrix, initial.phase, initial.last_k, initial.last_v),
        states.starts,
        StateTensors(matrix, final.phase, final.last_k, final.last_v),
    )


_add_rows = device(lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]))


def build(layout: RecurrentLayout) -> Any:
    traits, lanes, runs, rows = Recurrence.of(layout.traits), layout.lanes, layout.runs, layout.rows
    real, width, run_step = traits.real, RUN * runs, RUN * lanes
    thread_state = ThreadState(traits, rows, 1, RUN, runs, run_step, layout.state_axis, layout.pool_dtype)
    pooled, interleaved = layout.pool_dtype is not None, layout.interleave > 1
    size, per_block, log2_interleave, log2_tile = GroupShape(lanes, layout.interleave).params
    across_groups = GroupMerge(_add_rows, traits.accumulator, rows)
    across_lanes, silu = Reduction(add, traits.accumulator, lanes), activation_function("silu", traits.accumulator)
    q_run, k_run, a_run, b_run, decay_run = (
        Run(traits.type_of(name), RUN, layout.vectors) for name in ("q", "k", "a", "b", "log_decay")
    )
    v_run, z_run, o_run = (
        Run(dtype, rows, layout.vectors) for dtype in (traits.type_of("v"), traits.type_of("z"), traits.dtype)
    )
    angle_run = Run(traits.type_of("angles"), RUN // 2)
    Scale: Any = F64 if traits.accumulator.itemsize == 8 else F32

    @device
    def load(run: Run, values: Registers, tensor: Tensor4, address: int, valid: int, more: bool) -> None:
        run.load(values, address, tensor.strides[3], valid)
        if more and valid > 0:
            prefetch_to_l2(address + PREFETCH_TOKENS * tensor.strides[1])

    @device
    def load_keys(
        run: Run, values: Registers, tensor: Tensor4, block: Block, token: int, head: int, key: int, keys: int
    ) -> None:
        start, more = at_token(tensor, block, token, head, key), token + PREFETCH_TOKENS < block.length
        for j in unrolled(runs):
            skipped = j * run_step
            load(
                run, part(values, RUN * j), tensor, start + skipped * tensor.strides[3], i32(keys - key - skipped), more
            )

    @device
    def interleaved_groups() -> ThreadGroups:
        return ThreadGroups(i32(size), i32(per_block), i32(log2_interleave), i32(log2_tile))

    @device
    def sum_interleaved(sums: Registers) -> None:
        """Sum a value for each row over the threads that hold it, which lie in all the block's warps."""
        across_groups.reduce_in_place(interleaved_groups(), sums, (real(0), real(0), real(0), real(0)), 0)
        cuda.syncthreads()

    @device
    def matvec(result: Registers, h: Registers, vector: Registers, buffer: int) -> None:
        """h @ vector. Sums that no barrier separates need different buffers."""
        for r in unrolled(rows):
            acc = real(0)
            for i in unrolled(width):
                acc += h[(i // RUN * rows + r) * RUN + i % RUN] * vector[i]
            result[r] = acc if interleaved else across_lanes.in_block(acc, shared_memory() + buffer * REDUCTION_BYTES)
        if interleaved:
            sum_interleaved(result)

    @device
    def sum_of_squares(x: Registers, factor: float, buffer: int) -> float:
        acc = real(0)
        for i in unrolled(width):
            acc += (x[i] * factor) * (x[i] * factor)
        if interleaved:
            sums = registers(rows, real)
            fill(sums, rows, acc)
            sum_interleaved(sums)
            return sums[0]
        return across_lanes.in_block(acc, shared_memory() + buffer * REDUCTION_BYTES)

    @device
    def normalize(x: Registers, buffer: int) -> None:
        """Every group of lanes has the same q and k, so the whole block takes the same branch."""
        squares = sum_of_squares(x, real(1), buffer)
        overflowed = math.isinf(squares)
        if overflowed:
            squares = sum_of_squares(x, traits.shrink, buffer + 1)
        factor = traits.inverse_norm(squares, overflowed)
        for i in unrolled(width):
            x[i] *= factor

    @device
    def add_outer(h: Registers, values: Registers, key: Registers, weight: float) -> None:
        for r in unrolled(rows):
            for i in unrolled(width):
                h[(i // RUN * rows + r) * RUN + i % RUN] += weight * values[r] * key[i]

    @device
    def decay(h: Registers, g_keys: Registers, log_decay: float) -> None:
        for i in unrolled(width):
            factor = math.exp(g_keys[i] if traits.per_key_decay else log_decay)
            for r in unrolled(rows):
                h[(i // RUN * rows + r) * RUN + i % RUN] *= factor

    @device
    def pair_of(key: int, i: int) -> int:
        """The number of a thread's pair `i` of keys."""
        return i32((key + i // (RUN // 2) * run_step >> 1) + i % (RUN // 2))

    @cuda.jit(launch_bounds=(max(lanes * layout.interleave, THREADS), layout.blocks_per_sm))
    def recurrent_fwd(
        tokens: Tokens, states: States, varlen: Varlen, sizes: Sizes, scale: Scale, retry: Retry, pool: Pool
    ) -> None:
        check_and_pad(varlen)
        block = find_segment(varlen, sizes, traits.summary)
        if block.length < 0:
            return
        clear_flag(retry.failed, sizes, block)
        if is_skipped(retry.only, sizes.heads, block.sequence, block.head):
            return
        if pooled:
            slot = slot_of(pool.slots, block.sequence)
            if slot < 0:
                return
            states = _moved(states, (slot - block.sequence) * pool.stride)
        lane_group, member = group_and_rank(interleaved_groups()) if interleaved else divide(cuda.threadIdx.x, lanes)
        row, key = i32((block.tile * divide(cuda.blockDim.x, lanes)[0] + lane_group) * rows), i32(member * RUN)
        rows_left = i32(sizes.dim_v - row)
        # Load the state
        h, phases = registers(thread_state.count, real), registers(width // 2, real)
        thread_state.load(h, tokens, states, sizes, block, row, key)
        if traits.rotates:
            for i in unrolled(width // 2):
                phases[i] = thread_state.load_phase(states, sizes, block, pair_of(key, i))
        bias, skip = traits.head_constants(tokens, block)

        q, k, a, b = registers(width, real), registers(width, real), registers(width, real), registers(width, real)
        g_keys, angles = registers(width, real), registers(width // 2, real)
        v, z, o, u = registers(rows, real), registers(rows, real), registers(rows, real), registers(rows, real)
        words = registers(GATE_WORDS, u32)
        fill(q, width, real(0))
        traits.fetch_gates(words, tokens, block, i32(0))
        for token in range(block.length):
            # Start every load before any is used.
            more = token + PREFETCH_TOKENS < block.length
            load_keys(k_run, k, tokens.k, block, token, block.group, key, sizes.dim_k)
            load(v_run, v, tokens.v, at_token(tokens.v, block, token, block.head, row), rows_left, more)
            if traits.outputs:
                load_keys(q_run, q, tokens.q, block, token, block.group, key, sizes.dim_k)
            if traits.gated:
                load(z_run, z, tokens.z, at_token(tokens.z, block, token, block.head, row), rows_left, more)
            if traits.per_key_decay:
                load_keys(decay_run, g_keys, tokens.log_decay, block, token, block.head, key, sizes.dim_k)
            if traits.rwkv:
                load_keys(a_run, a, tokens.a, block, token, block.group, key, sizes.dim_k)
                load_keys(b_run, b, tokens.b, block, token, block.group, key, sizes.dim_k)
            if traits.rotates:
                for j in unrolled(runs):
                    pair = pair_of(key, 2 * j)
                    source = at_token(tokens.angles, block, token, block.head, pair)
                    load(angle_run, part(angles, 2 * j), tokens.angles, source, i32(sizes.pairs - pair), more)
            gates = traits.gates(words, bias, True)
            traits.fetch_gates(words, tokens, block, i32(token + 1))

            # Normalize q and k, or for Mamba-3 rotate them
            if traits.normalize_qk:
                normalize(k, 4)
                if traits.outputs:
                    normalize(q, 6)
            if traits.rotates:
                for i in unrolled(width // 2):
                    if pair_of(key, i) < sizes.pairs:
                        phases[i] = traits.phases.wrap(phases[i] + angles[i] * gates.dt)
                        q[2 * i], q[2 * i + 1] = traits.phases.rotate(q[2 * i], q[2 * i + 1], phases[i])
                        k[2 * i], k[2 * i + 1] = traits.phases.rotate(k[2 * i], k[2 * i + 1], phases[i])

            # Update the state
            buffer = i32(token & 1)
            if traits.rwkv:
                matvec(u, h, a, i32(buffer + 2))
            decay(h, g_keys, gates.g)
            if traits.rwkv:
                add_outer(h, u, b, real(1))
            if traits.delta:
                matvec(u, h, k, i32(buffer + 2))
                for r in unrolled(rows):
                    v[r] -= u[r]
            add_outer(h, v, k, gates.weight)

            # Read the output
            if traits.outputs:
                matvec(o, h, q, buffer)
                for r in unrolled(rows):
                    o[r] *= scale
                    if traits.skips:
                        o[r] += skip * v[r]
                    if traits.gated:
                        o[r] *= silu(z[r])
                if member == 0:
                    o_run.store(at_token(tokens.o, block, token, block.head, row), tokens.o.strides[3], rows_left, o)
            if traits.rotates:
                add_outer(h, v, k, gates.carry)

        # Store the state
        if retry.failed.address and not_finite(h, thread_state.count):
            set_flag(retry.failed, sizes, block)
        thread_state.store(h, tokens, states, sizes, block, row, key)
        if traits.rotates:  # noqa: SIM102 (the outer test is folded away)
            if row == 0:
                for i in unrolled(width // 2):
                    thread_state.store_pair(phases[i], tokens, states, sizes, block, pair_of(key, i))

    return recurrent_fwd
