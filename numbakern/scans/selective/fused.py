"""Mamba-1's scan with the state in registers: one exponential for each entry and token, which is what bounds it.

A few lanes share a channel's state, and take turns at its tokens' Δ and gate. While a chunk of tokens is computed,
the next is on its way into registers. B and C, which all the block's channels share, pass through shared memory.
So do Δ, the gate and the lanes' parts of the results. Otherwise the assembler puts all the work of a token in one
chain, and the few warps that there are cannot hide its latency.

Where there are too few channels to fill the card, time is cut into segments. A first launch summarizes each one from
a zero state, and the second starts each from the summaries before it.
"""

from typing import Any

from numba import cuda

from numbakern.base.integers import ceil_div
from numbakern.compiler.language import (
    Registers,
    device,
    i32,
    i64,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide, mad_wide, opaque
from numbakern.ptx.warp import syncwarp
from numbakern.scans.selective.gates import Gates, Parameters, Tokens
from numbakern.scans.selective.plans import FusedVariant
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad, sequence_bounds
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(variant: FusedVariant) -> Any:
    features, config, working = variant.features, variant.config, variant.features.working
    lanes, entries, chunk, threads, size = config.lanes, config.entries, config.chunk, config.threads, config.size
    summarizes, continues, finishes = variant.summarizes, variant.continues, variant.finishes
    gates, real, turns = Gates(features), working.type, chunk // lanes
    gated, state = gates.gated and finishes, gates.state
    xs, dts, zs, sums = (
        Column(dtype, turns, lanes) for dtype in (features.x, features.dt, features.z or features.x, working)
    )
    rows_at_once = threads // size
    projections = Column(features.projections, ceil_div(chunk, rows_at_once), rows_at_once)
    staged, row_bytes = Elements(working, entries, "shared"), size * working.itemsize
    tile_bytes = chunk * row_bytes
    own_step, shared_steps = Elements(working, 2, "shared"), Elements(working, 2 * lanes, "shared")
    shares, over_lanes = Elements(working, turns, "shared"), Reduction(add, working, lanes)
    turn_bytes = threads * own_step.nbytes
    steps_offset, gates_offset, shares_offset, shares_pitch, _ = config.layout(working)
    reach = max(chunk, projections.count * rows_at_once)

    @device
    def fetch(words: Any, origins: Any, tokens: Tokens, token: int, row: int, position: int, last: int) -> None:
        """Start loading a chunk of B, C, dt, x and z."""
        staged_token, own_token = i32(token + row), i32(token + position)
        if i32(last - token) >= i32(reach - 1):
            projections.fetch_inside(words[0], origins[0], tokens.B.token_stride, staged_token)
            if not summarizes:
                projections.fetch_inside(words[1], origins[1], tokens.C.token_stride, staged_token)
            dts.fetch_inside(words[2], origins[2], tokens.dt.token_stride, own_token)
            xs.fetch_inside(words[3], origins[3], tokens.x.token_stride, own_token)
            if gated:
                zs.fetch_inside(words[4], origins[4], tokens.z.token_stride, own_token)
        else:
            projections.fetch(words[0], origins[0], tokens.B.token_stride, staged_token, last)
            if not summarizes:
                projections.fetch(words[1], origins[1], tokens.C.token_stride, staged_token, last)
            dts.fetch(words[2], origins[2], tokens.dt.token_stride, own_token, last)
            xs.fetch(words[3], origins[3], tokens.x.token_stride, own_token, last)
            if gated:
                zs.fetch(words[4], origins[4], tokens.z.token_stride, own_token, last)

    @device
    def stage(tile: int, words: Registers, row: int, entry: int, rows: int, valid: bool) -> None:
        """Put this thread's share of B or C in shared memory, with zeros past its ends."""
        for i in unrolled(projections.count):
            own = i32(row + i * rows_at_once)
            value = real(projections.value(words, i))
            if rows_at_once <= chunk or own < chunk:
                staged.write(tile + own * row_bytes + entry * staged.size, value if valid & (own < rows) else real(0))

    @device
    def advance(h: Registers, rates: Registers, delta: float, weight: float, row: int) -> float:
        """One token. The result is this thread's part of h · C."""
        B, C = registers(entries, real), registers(entries, real)
        staged.load(B, row)
        for n in unrolled(entries):
            h[n] = gates.decay(delta * rates[n]) * h[n] + weight * B[n]
        if summarizes:
            return real(0)
        staged.load(C, row + tile_bytes)
        total = h[0] * C[0]
        for n in unrolled(entries - 1):
            total += h[n + 1] * C[n + 1]
        return total

    @device
    def add_up(totals: Registers, parts: Registers, position: int) -> None:
        """Each lane has `parts` of h · C for all the tokens, `turns` for each lane. It is left its own `totals`."""
        first = i32(shared_memory() + shares_offset + (cuda.threadIdx.x - position) * shares.nbytes)
        theirs = registers(turns, real)
        for i in unrolled(lanes):
            shares.store(first + i * shares_pitch + position * shares.nbytes, part(parts, i * turns))
        syncwarp()
        for i in unrolled(lanes):
            shares.load(theirs, first + position * shares_pitch + i * shares.nbytes)
            for turn in unrolled(turns):
                totals[turn] = totals[turn] + theirs[turn] if i else theirs[turn]

    @cuda.jit(launch_bounds=(threads, 1))
    def selective_scan(
        tokens: Tokens,
        parameters: Parameters,
        earlier_sums: TokenTensor,
        added: Address,
        elapsed: Address,
        varlen: Varlen,
        channels: I32,
        groups: I32,
        blocks_per_group: I32,
        state_size: I32,
        first_entry: I32,
        segments: I32,
        segment_length: I32,
    ) -> None:
        check_and_pad(varlen)

        # Which channel, entries and tokens
        rest, block = divide(cuda.blockIdx.x, blocks_per_group)
        rest, group = divide(rest, groups)
        sequence, segment = divide(rest, segments)
        batch, start, length = sequence_bounds(varlen, sequence)
        token = i32(segment * segment_length)
        end = i32(min(length, token + segment_length))
        if (end == length) if summarizes else (segment > 0 and token >= length):
            return
        member, position = divide(cuda.threadIdx.x, lanes)
        member, members = i32(member + block * (threads // lanes)), divide(channels, groups)[0]
        active = member < members
        channel = group * members + min(member, i32(members - 1))
        entry = i32(first_entry + position * entries)
        staged_row, staged_entry = divide(cuda.threadIdx.x, size)
        staging = first_entry + staged_entry < state_size
        shared_entry = min(first_entry + staged_entry, state_size - 1)

        # The state at the segment's start
        h, rates = registers(entries, real), registers(entries, real)
        row = (i64(sequence) * channels + channel) * state_size + entry
        for n in unrolled(entries):
            h[n], rates[n] = 0, 0
            if entry + n < state_size:
                rates[n] = gates.rate(gates.optional(parameters.A, channel * state_size + entry + n))
                if not summarizes:
                    h[n] = gates.optional(parameters.initial, row + n)
        summary = i64(sequence) * segments * channels + channel
        for _ in range(segment):
            if not summarizes:
                passed = state.read(elapsed + summary * state.size)
                for n in unrolled(entries):
                    if entry + n < state_size:
                        more = state.read(added + (summary * state_size + entry + n) * state.size)
                        h[n] = gates.decay_over(h[n], passed * rates[n]) + more
            summary += channels
        skip, bias = gates.optional(parameters.D, channel), gates.optional(parameters.dt_bias, channel)

        x_at, dt_at = token_at(tokens.x, batch, start, 0, channel), token_at(tokens.dt, batch, start, 0, channel)
        y_at, z_at = token_at(tokens.y, batch, start, 0, channel), token_at(tokens.z, batch, start, 0, channel)
        B_at = token_at(tokens.B, batch, start, group, shared_entry)
        C_at = token_at(tokens.C, batch, start, group, shared_entry)
        sums_at = token_at(earlier_sums, batch, start, 0, channel)
        x_words, dt_words, z_words = registers(xs.words, u32), registers(dts.words, u32), registers(zs.words, u32)
        B_words, C_words = registers(projections.words, u32), registers(projections.words, u32)
        x, gate, totals = registers(turns, real), registers(turns, real), registers(turns, real)
        parts, own, steps = registers(chunk, real), registers(2, real), registers(2 * lanes, real)
        steps_at = i32(shared_memory() + steps_offset + (cuda.threadIdx.x - position) * own_step.nbytes)
        gates_at = i32(shared_memory() + gates_offset + cuda.threadIdx.x * shares.nbytes)
        fill(x_words, xs.words, 0)
        fill(dt_words, dts.words, 0)
        fill(z_words, zs.words, 0)
        fill(B_words, projections.words, 0)
        fill(C_words, projections.words, 0)
        last, tile, total_delta = i32(end - 1), shared_memory(), real(0)

        words, origins = (B_words, C_words, dt_words, x_words, z_words), (B_at, C_at, dt_at, x_at, z_at)
        if token < end:
            fetch(words, origins, tokens, token, staged_row, position, last)
        while token < end:
            # Take this chunk from the registers that it was loaded into, and start loading the next.
            left = i32(end - token)
            stage(tile, B_words, staged_row, staged_entry, left, staging)
            if not summarizes:
                stage(tile + tile_bytes, C_words, staged_row, staged_entry, left, staging)
            syncwarp()
            for turn in unrolled(turns):
                step = gates.step_size(real(dts.value(dt_words, turn)) + bias)
                x[turn] = xs.value(x_words, turn)
                own[0] = step * real(i32(turn * lanes + position) < left)
                own[1] = own[0] * x[turn]
                own_step.store(steps_at + turn * turn_bytes + position * own_step.nbytes, own)
                total_delta += own[0]
                if gated:
                    gate[turn] = gates.silu(real(zs.value(z_words, turn)))
            if gated:
                shares.store(gates_at, gate)
            fetch(words, origins, tokens, i32(token + chunk), staged_row, position, last)
            cuda.syncthreads()

            for turn in unrolled(turns):
                shared_steps.load(steps, steps_at + turn * turn_bytes)
                for i in unrolled(lanes):
                    place = tile + (turn * lanes + i) * row_bytes + position * staged.nbytes
                    parts[i * turns + turn] = advance(h, rates, steps[2 * i], steps[2 * i + 1], place)

            if not summarizes:
                result = tokens.y.token_stride if finishes else earlier_sums.token_stride
                target = mad_wide(y_at if finishes else sums_at, token + position, result)
                add_up(totals, parts, position)
                if gated:
                    shares.load(gate, gates_at)
                for turn in unrolled(turns):
                    y, wanted = totals[turn], i32(turn * lanes + position) < (left if active else i32(0))
                    if continues and wanted:
                        y += state.read(mad_wide(sums_at, token + turn * lanes + position, earlier_sums.token_stride))
                    if finishes:
                        y += skip * x[turn]
                        if gated:
                            y *= gate[turn]
                        xs.store(target, y, wanted)
                    else:
                        sums.store(target, y, wanted)
                    target = opaque(target + i64(result) * lanes)
            token = i32(token + chunk)
            tile = i32(2 * shared_memory() + 2 * tile_bytes - tile)

        # The state at its end
        if summarizes:
            total_delta = over_lanes.in_warp(total_delta)
            if active and position == 0:
                state.write(elapsed + summary * state.size, total_delta)
        target = (
            added + (summary * state_size + entry) * state.size if summarizes else parameters.final + row * state.size
        )
        if active and (summarizes or (parameters.final != 0 and end == length)):
            for n in unrolled(entries):
                if entry + n < state_size:
                    state.write(target + n * state.size, h[n])

    return selective_scan
