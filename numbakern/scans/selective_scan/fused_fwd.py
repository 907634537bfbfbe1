"""Mamba-1's fused selective scan, with the state in registers. For each channel, with h, A, B and C of [N]:

    Δ = softplus(dt + dt_bias),    h = exp(Δ A) h + Δ x B,    y = (h · C + D x) silu(z)

It takes one exponential for each entry and token, which is what bounds it.

A block has `block_e` channels and `block_n` entries of their states, and walks along time in chunks of tokens. All
warps are alike: `lanes` lanes share a channel, each with `entries` of its state and every `lanes`-th token's Δ, gate
and y. While a chunk is computed, the next is prefetched into registers. B and C, which all the block's channels
share, are double-buffered in shared memory. Δ, the gate and the lanes' partial y pass through it too. Otherwise ptxas
puts all the work of a token in one chain, and the few warps that there are cannot hide its latency.

Where there are too few channels to fill the card, a sequence is split into segments, as a reduce-then-scan: a first
launch summarizes each one from a zero state, and the second starts each from the summaries before it.
"""

from typing import Any

from numba import cuda

from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, device, i32, i64, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide, mad_wide, opaque
from numbakern.ptx.warp import syncwarp
from numbakern.scans.selective_scan.gates import Gates
from numbakern.scans.selective_scan.plans import FusedTraits, Parameters, Tokens
from numbakern.scans.varlen import TokenTensor, Varlen
from numbakern.scans.varlen_device import Column, check_and_pad, sequence_bounds, token_at
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(traits: FusedTraits) -> Any:
    op, config, working = traits.op, traits.config, traits.op.working
    lanes, entries, chunk, threads = config.lanes, config.entries, config.chunk, config.threads
    block_e, block_n, lane_tokens = config.block_e, config.block_n, chunk // lanes
    summarizes, continues, finishes = traits.summarizes, traits.continues, traits.finishes
    gates, real, over_lanes = Gates(op), working.type, Reduction(add, working, lanes)
    gated, scalars = gates.gated and finishes, gates.scalars

    # In global memory: a thread's tokens of its channel, and its rows of a chunk of B or C
    xs, dts, zs, partial_ys = (Column(dtype, lane_tokens, lanes) for dtype in (op.x, op.dt, op.z or op.x, working))
    rows_at_once = threads // block_n
    projections = Column(op.projections, ceil_div(chunk, rows_at_once), rows_at_once)
    reach = max(chunk, projections.count * rows_at_once)

    # In shared memory. Offsets are added in line: through `SharedMemory`, their sums stay 64-bit and cost 15 registers
    layout, row_bytes = config.layout(working), block_n * working.itemsize
    deltas_start, gate_start, partials_start = (layout[name].start for name in ("deltas", "gate", "partials"))
    stage_bytes, B_to_C = layout["stage"].stride, layout["C"].offset
    deltas_pitch, partials_pitch = layout["deltas"].stride, layout["partials"].stride
    entry_vector, token_vector, delta_pair, delta_pairs = (
        Elements(working, count, "shared") for count in (entries, lane_tokens, 2, 2 * lanes)
    )

    @device
    def prefetch(words: Any, bases: Any, tokens: Tokens, token: int, row: int, channel_lane: int, last: int) -> None:
        """Start loading a chunk of B, C, dt, x and z."""
        row_token, lane_token = i32(token + row), i32(token + channel_lane)
        if i32(last - token) >= i32(reach - 1):
            projections.fetch_inside(words[0], bases[0], tokens.B.token_stride, row_token)
            if not summarizes:
                projections.fetch_inside(words[1], bases[1], tokens.C.token_stride, row_token)
            dts.fetch_inside(words[2], bases[2], tokens.dt.token_stride, lane_token)
            xs.fetch_inside(words[3], bases[3], tokens.x.token_stride, lane_token)
            if gated:
                zs.fetch_inside(words[4], bases[4], tokens.z.token_stride, lane_token)
        else:
            projections.fetch(words[0], bases[0], tokens.B.token_stride, row_token, last)
            if not summarizes:
                projections.fetch(words[1], bases[1], tokens.C.token_stride, row_token, last)
            dts.fetch(words[2], bases[2], tokens.dt.token_stride, lane_token, last)
            xs.fetch(words[3], bases[3], tokens.x.token_stride, lane_token, last)
            if gated:
                zs.fetch(words[4], bases[4], tokens.z.token_stride, lane_token, last)

    @device
    def stage(tile: int, words: Registers, first_row: int, entry: int, rows: int, valid: bool) -> None:
        """Put this thread's part of B or C in shared memory, with zeros past its ends."""
        for i in unrolled(projections.count):
            row = i32(first_row + i * rows_at_once)
            value = real(projections.value(words, i))
            if rows_at_once <= chunk or row < chunk:
                address = tile + row * row_bytes + entry * entry_vector.size
                entry_vector.write(address, value if valid & (row < rows) else real(0))

    @device
    def token_step(h: Registers, A: Registers, delta: float, delta_x: float, B_at: int) -> float:
        """`h = exp(Δ A) h + Δx B`. Returns this thread's part of h · C."""
        B, C = registers(entries, real), registers(entries, real)
        entry_vector.load(B, B_at)
        for n in unrolled(entries):
            h[n] = gates.decay(delta * A[n]) * h[n] + delta_x * B[n]
        if summarizes:
            return real(0)
        entry_vector.load(C, B_at + B_to_C)
        acc = h[0] * C[0]
        for n in unrolled(entries - 1):
            acc += h[n + 1] * C[n + 1]
        return acc

    @device
    def reduce_scatter(sums: Registers, partials: Registers, channel_lane: int) -> None:
        """Each lane has `partials` of h · C for all the chunk's tokens, and is left with the `sums` of its own."""
        first = i32(shared_memory() + partials_start + (cuda.threadIdx.x - channel_lane) * token_vector.nbytes)
        theirs = registers(lane_tokens, real)
        for i in unrolled(lanes):
            address = first + i * partials_pitch + channel_lane * token_vector.nbytes
            token_vector.store(address, part(partials, i * lane_tokens))
        syncwarp()
        for i in unrolled(lanes):
            token_vector.load(theirs, first + channel_lane * partials_pitch + i * token_vector.nbytes)
            for t in unrolled(lane_tokens):
                sums[t] = sums[t] + theirs[t] if i else theirs[t]

    @cuda.jit(launch_bounds=(threads, 1))
    def fused_fwd(
        tokens: Tokens,
        parameters: Parameters,
        partial_y: TokenTensor,
        segment_states: Address,
        segment_deltas: Address,
        varlen: Varlen,
        channels: I32,
        groups: I32,
        blocks_per_group: I32,
        d_state: I32,
        first_entry: I32,
        segments: I32,
        segment_length: I32,
    ) -> None:
        check_and_pad(varlen)

        # The block's tokens, and the thread's channel and entries
        rest, block = divide(cuda.blockIdx.x, blocks_per_group)
        rest, group = divide(rest, groups)
        sequence, segment = divide(rest, segments)
        batch, start, length = sequence_bounds(varlen, sequence)
        token = i32(segment * segment_length)
        end = i32(min(length, token + segment_length))
        if (end == length) if summarizes else (segment > 0 and token >= length):
            return
        in_group, channel_lane = divide(cuda.threadIdx.x, lanes)
        in_group, group_channels = i32(in_group + block * block_e), divide(channels, groups)[0]
        active = in_group < group_channels
        channel = group * group_channels + min(in_group, i32(group_channels - 1))
        entry = i32(first_entry + channel_lane * entries)
        tile_row, tile_column = divide(cuda.threadIdx.x, block_n)
        column_valid = first_entry + tile_column < d_state
        tile_entry = min(first_entry + tile_column, d_state - 1)

        # The state at the segment's start: the initial one, carried over the earlier segments
        h, A = registers(entries, real), registers(entries, real)
        state = (i64(sequence) * channels + channel) * d_state + entry
        for n in unrolled(entries):
            h[n], A[n] = 0, 0
            if entry + n < d_state:
                A[n] = gates.scale_A(gates.read_optional(parameters.A, channel * d_state + entry + n))
                if not summarizes:
                    h[n] = gates.read_optional(parameters.initial, state + n)
        summary = i64(sequence) * segments * channels + channel
        for _ in range(segment):
            if not summarizes:
                elapsed = scalars.read(segment_deltas + summary * scalars.size)
                for n in unrolled(entries):
                    if entry + n < d_state:
                        added = scalars.read(segment_states + (summary * d_state + entry + n) * scalars.size)
                        h[n] = gates.decay_over(h[n], elapsed * A[n]) + added
            summary += channels
        D, bias = gates.read_optional(parameters.D, channel), gates.read_optional(parameters.dt_bias, channel)

        # Prologue: addresses, and the first chunk's loads
        x_at, dt_at = token_at(tokens.x, batch, start, 0, channel), token_at(tokens.dt, batch, start, 0, channel)
        y_at, z_at = token_at(tokens.y, batch, start, 0, channel), token_at(tokens.z, batch, start, 0, channel)
        B_at = token_at(tokens.B, batch, start, group, tile_entry)
        C_at = token_at(tokens.C, batch, start, group, tile_entry)
        partial_y_at = token_at(partial_y, batch, start, 0, channel)
        x_words, dt_words, z_words = registers(xs.words, u32), registers(dts.words, u32), registers(zs.words, u32)
        B_words, C_words = registers(projections.words, u32), registers(projections.words, u32)
        x, gate, sums = registers(lane_tokens, real), registers(lane_tokens, real), registers(lane_tokens, real)
        partials, pair, deltas = registers(chunk, real), registers(2, real), registers(2 * lanes, real)
        deltas_at = i32(shared_memory() + deltas_start + (cuda.threadIdx.x - channel_lane) * delta_pair.nbytes)
        gate_at = i32(shared_memory() + gate_start + cuda.threadIdx.x * token_vector.nbytes)
        fill(x_words, xs.words, 0)
        fill(dt_words, dts.words, 0)
        fill(z_words, zs.words, 0)
        fill(B_words, projections.words, 0)
        fill(C_words, projections.words, 0)
        last, B_tile, delta_sum = i32(end - 1), shared_memory(), real(0)
        words, bases = (B_words, C_words, dt_words, x_words, z_words), (B_at, C_at, dt_at, x_at, z_at)
        if token < end:
            prefetch(words, bases, tokens, token, tile_row, channel_lane, last)

        while token < end:
            # Move this chunk from registers to shared memory, as B, C, Δ, Δx and the gate, and prefetch the next
            remaining = i32(end - token)
            stage(B_tile, B_words, tile_row, tile_column, remaining, column_valid)
            if not summarizes:
                stage(B_tile + B_to_C, C_words, tile_row, tile_column, remaining, column_valid)
            syncwarp()
            for t in unrolled(lane_tokens):
                delta = gates.delta(real(dts.value(dt_words, t)) + bias)
                x[t] = xs.value(x_words, t)
                pair[0] = delta * real(i32(t * lanes + channel_lane) < remaining)
                pair[1] = pair[0] * x[t]
                delta_pair.store(deltas_at + t * deltas_pitch + channel_lane * delta_pair.nbytes, pair)
                delta_sum += pair[0]
                if gated:
                    gate[t] = gates.silu(real(zs.value(z_words, t)))
            if gated:
                token_vector.store(gate_at, gate)
            prefetch(words, bases, tokens, i32(token + chunk), tile_row, channel_lane, last)
            cuda.syncthreads()

            # The recurrence
            for t in unrolled(lane_tokens):
                delta_pairs.load(deltas, deltas_at + t * deltas_pitch)
                for i in unrolled(lanes):
                    B_row = B_tile + (t * lanes + i) * row_bytes + channel_lane * entry_vector.nbytes
                    partials[i * lane_tokens + t] = token_step(h, A, deltas[2 * i], deltas[2 * i + 1], B_row)

            # Epilogue: sum over the lanes, add the skip, gate, and store
            if not summarizes:
                stride = tokens.y.token_stride if finishes else partial_y.token_stride
                target = mad_wide(y_at if finishes else partial_y_at, token + channel_lane, stride)
                reduce_scatter(sums, partials, channel_lane)
                if gated:
                    token_vector.load(gate, gate_at)
                for t in unrolled(lane_tokens):
                    y, valid = sums[t], i32(t * lanes + channel_lane) < (remaining if active else i32(0))
                    if continues and valid:
                        y += scalars.read(
                            mad_wide(partial_y_at, token + t * lanes + channel_lane, partial_y.token_stride)
                        )
                    if finishes:
                        y += D * x[t]
                        if gated:
                            y *= gate[t]
                        xs.store(target, y, valid)
                    else:
                        partial_ys.store(target, y, valid)
                    target = opaque(target + i64(stride) * lanes)
            token = i32(token + chunk)
            B_tile = i32(2 * shared_memory() + stage_bytes - B_tile)  # the other stage

        # The state at the segment's end
        if summarizes:
            delta_sum = over_lanes.in_warp(delta_sum)
            if active and channel_lane == 0:
                scalars.write(segment_deltas + summary * scalars.size, delta_sum)
            target = segment_states + (summary * d_state + entry) * scalars.size
        else:
            target = parameters.final + state * scalars.size
        if active and (summarizes or (parameters.final != 0 and end == length)):
            for n in unrolled(entries):
                if entry + n < d_state:
                    scalars.write(target + n * scalars.size, h[n])

    return fused_fwd
