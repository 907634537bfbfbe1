"""The recurrence one token at a time, with the state in registers. It takes any dtype, size and layout."""

import math
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import F32, F64
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.scans.recurrent.access import Place, Run, at_token, locate
from numbakern.scans.recurrent.parameters import Retry, Sizes, States, Tensor, Tokens
from numbakern.scans.recurrent.plans import REDUCTION_BYTES, RUN, THREADS, Steps
from numbakern.scans.recurrent.recurrence import GATE_WORDS, Recurrence
from numbakern.scans.recurrent.retry import clear_flag, is_flagged, not_finite, set_flag
from numbakern.scans.recurrent.states import Share
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import fill
from numbakern.tiles.reductions import Reduction, add

_LOOKAHEAD = 8
"""Tokens from the one that is being read to the one that is being brought into L2."""


def build(steps: Steps) -> Any:
    form, lanes, runs, rows = Recurrence.of(steps.form), steps.lanes, steps.runs, steps.rows
    real, width, run_step = form.real, RUN * runs, RUN * lanes
    share = Share(form, rows, 1, RUN, runs, run_step, steps.state_axis)
    across_lanes, silu = Reduction(add, form.accumulator, lanes), activation_function("silu", form.accumulator)
    q_run, k_run, a_run, b_run, decay_run = (
        Run(form.type_of(name), RUN, steps.vectors) for name in ("q", "k", "a", "b", "log_decay")
    )
    v_run, z_run, y_run = (
        Run(dtype, rows, steps.vectors) for dtype in (form.type_of("v"), form.type_of("z"), form.dtype)
    )
    angle_run = Run(form.type_of("angles"), RUN // 2)
    Scale: Any = F64 if form.accumulator.itemsize == 8 else F32

    @device
    def load(run: Run, values: Registers, tensor: Tensor, address: int, valid: int, more: bool) -> None:
        run.load(values, address, tensor.last, valid)
        if more and valid > 0:
            prefetch_to_l2(address + _LOOKAHEAD * tensor.second)

    @device
    def load_keys(
        run: Run, values: Registers, tensor: Tensor, place: Place, token: int, head: int, key: int, keys: int
    ) -> None:
        start, more = at_token(tensor, place, token, head, key), token + _LOOKAHEAD < place.length
        for j in unrolled(runs):
            skipped = j * run_step
            load(run, part(values, RUN * j), tensor, start + skipped * tensor.last, i32(keys - key - skipped), more)

    @device
    def read(result: Registers, state: Registers, query: Registers, slot: int) -> None:
        """S times a vector of keys. Sums that no barrier separates need different slots."""
        for r in unrolled(rows):
            total = real(0)
            for i in unrolled(width):
                total += state[(i // RUN * rows + r) * RUN + i % RUN] * query[i]
            result[r] = across_lanes.in_block(total, shared_memory() + slot * REDUCTION_BYTES)

    @device
    def write(state: Registers, values: Registers, key: Registers, weight: float) -> None:
        for r in unrolled(rows):
            for i in unrolled(width):
                state[(i // RUN * rows + r) * RUN + i % RUN] += weight * values[r] * key[i]

    @device
    def decay(state: Registers, log_decays: Registers, log_decay: float) -> None:
        for i in unrolled(width):
            factor = math.exp(log_decays[i] if form.keyed_decay else log_decay)
            for r in unrolled(rows):
                state[(i // RUN * rows + r) * RUN + i % RUN] *= factor

    @device
    def pair_of(key: int, i: int) -> int:
        """The number of a thread's pair `i` of keys."""
        return i32((key + i // (RUN // 2) * run_step >> 1) + i % (RUN // 2))

    @cuda.jit(launch_bounds=(max(lanes, THREADS), steps.blocks))
    def recurrent_steps(
        tokens: Tokens, states: States, varlen: Varlen, sizes: Sizes, scale: Scale, retry: Retry
    ) -> None:
        check_and_pad(varlen)
        clear_flag(retry)
        place = locate(varlen, sizes, form.summary)
        if retry.second and not is_flagged(retry, sizes, place):
            return
        team, member = divide(cuda.threadIdx.x, lanes)
        row, key = i32((place.slice * divide(cuda.blockDim.x, lanes)[0] + team) * rows), i32(member * RUN)
        own_values = i32(sizes.values - row)
        state, phases = registers(share.count, real), registers(width // 2, real)
        share.load(state, tokens, states, sizes, place, row, key)
        if form.rotates:
            for i in unrolled(width // 2):
                phases[i] = share.load_phase(states, sizes, place, pair_of(key, i))
        bias, skip = form.head_constants(tokens, place)

        q, k, a, b = registers(width, real), registers(width, real), registers(width, real), registers(width, real)
        log_decays, angles = registers(width, real), registers(width // 2, real)
        v, z, y, seen = registers(rows, real), registers(rows, real), registers(rows, real), registers(rows, real)
        words = registers(GATE_WORDS, u32)
        fill(q, width, real(0))
        form.fetch_gates(words, tokens, place, i32(0))
        for token in range(place.length):
            # Start every load before any is used.
            more = token + _LOOKAHEAD < place.length
            load_keys(k_run, k, tokens.k, place, token, place.group, key, sizes.keys)
            load(v_run, v, tokens.v, at_token(tokens.v, place, token, place.head, row), own_values, more)
            if form.outputs:
                load_keys(q_run, q, tokens.q, place, token, place.group, key, sizes.keys)
            if form.gated:
                load(z_run, z, tokens.z, at_token(tokens.z, place, token, place.head, row), own_values, more)
            if form.keyed_decay:
                load_keys(decay_run, log_decays, tokens.log_decay, place, token, place.head, key, sizes.keys)
            if form.rwkv:
                load_keys(a_run, a, tokens.a, place, token, place.group, key, sizes.keys)
                load_keys(b_run, b, tokens.b, place, token, place.group, key, sizes.keys)
            if form.rotates:
                for j in unrolled(runs):
                    pair = pair_of(key, 2 * j)
                    source = at_token(tokens.angles, place, token, place.head, pair)
                    load(angle_run, part(angles, 2 * j), tokens.angles, source, i32(sizes.pairs - pair), more)
            gates = form.gates(words, bias, True)
            form.fetch_gates(words, tokens, place, i32(token + 1))

            if form.rotates:
                for i in unrolled(width // 2):
                    if pair_of(key, i) < sizes.pairs:
                        phases[i] = form.phases.wrap(phases[i] + angles[i] * gates.step)
                        q[2 * i], q[2 * i + 1] = form.phases.rotate(q[2 * i], q[2 * i + 1], phases[i])
                        k[2 * i], k[2 * i + 1] = form.phases.rotate(k[2 * i], k[2 * i + 1], phases[i])

            slot = i32(token & 1)
            if form.rwkv:
                read(seen, state, a, i32(slot + 2))
            decay(state, log_decays, gates.log_decay)
            if form.rwkv:
                write(state, seen, b, real(1))
            if form.delta:
                read(seen, state, k, i32(slot + 2))
                for r in unrolled(rows):
                    v[r] -= seen[r]
            write(state, v, k, gates.weight)

            if form.outputs:
                read(y, state, q, slot)
                for r in unrolled(rows):
                    y[r] *= scale
                    if form.skips:
                        y[r] += skip * v[r]
                    if form.gated:
                        y[r] *= silu(z[r])
                if member == 0:
                    y_run.store(at_token(tokens.y, place, token, place.head, row), tokens.y.last, own_values, y)
            if form.rotates:
                write(state, v, k, gates.carry)

        if retry.flags and not_finite(state, share.count):
            set_flag(retry)
        share.store(state, tokens, states, sizes, place, row, key)
        if form.rotates:  # noqa: SIM102 (the outer test is folded away)
            if row == 0:
                for i in unrolled(width // 2):
                    share.store_pair(phases[i], tokens, states, sizes, place, pair_of(key, i))

    return recurrent_steps
