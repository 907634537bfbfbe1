"""Mamba-1's gradients. A block walks forward, leaving a checkpoint at each chunk, and then takes the chunks last first.

It finds a chunk's states again into registers, and walks back over them with the state's cotangent G. Every sum is
taken in a fixed order: across lanes by shuffles, across warps in shared memory, and across blocks by a later launch.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide, mad_wide, opaque
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.scans.selective.backward.chunks import Chunks, Place, Plane, Shape, find_place
from numbakern.scans.selective.backward.plans import ENTRIES, SHARING, SLICE, GradientVariant
from numbakern.scans.selective.gates import Parameters, Tokens
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill


class Results(NamedTuple):
    """Those of the parameters, and of B and C, are shares that are yet to be summed."""

    x: TokenTensor
    dt: TokenTensor
    z: TokenTensor
    A: Address
    D: Address
    dt_bias: Address
    initial: Address
    projections: Address


def _sharing_out(count: int, lanes: int, spacing: int, working: DType) -> Any:
    """`add_up(parts)`, over `lanes` lanes `spacing` apart. The p-th of them gets sum number `p * count // lanes`."""
    real, exchange, rounds = working.type, shfl("bfly", working.itemsize // 4), lanes.bit_length() - 1

    @device
    def add_up(parts: Registers) -> float:
        sent, received = registers(1, real), registers(1, real)
        for turn in unrolled(rounds):
            half, mask = count >> turn + 1, spacing * lanes >> turn + 1
            for i in unrolled((count + 1) // 2):
                if i < half or i == 0:
                    low, high = parts[i], parts[i + half]
                    sent[0] = low if lane() & mask else high
                    exchange(received, sent, mask)
                    parts[i] = (high if lane() & mask else low) + received[0]
        return parts[0]

    return add_up


def build(variant: GradientVariant) -> Any:
    chunks, working, accumulates = Chunks.of(variant), variant.features.working, variant.accumulates
    gates, real, entries, channels, width = chunks.gates, chunks.real, chunks.entries, chunks.channels, chunks.width
    chunk, threads, warps, numbers = chunks.tokens, chunks.threads, chunks.threads // LANES, gates.state
    dxs, ddts, dzs = (
        Column(working if accumulates else column.dtype, 1, 1) for column in (chunks.dy, chunks.dt, chunks.z)
    )
    shares, rate_unit = Column(working, 1, 1), real(1 if working == dtypes.FLOAT64 else math.log(2))
    # The sums over entries: h · C, and the gradients of Δx and of Δ. Then each warp's sums over channels.
    plane_bytes, one = chunk * width * working.itemsize, Elements(working, 1, "shared")
    outputs = Plane(one, width, chunks.shared_bytes)
    dsteps = Plane(chunks.steps.numbers, width, chunks.shared_bytes + plane_bytes)
    dprojections = Plane(one, warps * 2 * SLICE, chunks.shared_bytes + 3 * plane_bytes)
    # dA waits there too while the states fill the registers. The assembler would otherwise put off adding to it.
    parked = Plane(Elements(working, entries, "shared"), threads, dprojections.offset + chunk * threads * one.size)
    sum_outputs, sum_steps = (_sharing_out(count, SHARING, 1, working) for count in (channels, 2 * channels))
    sum_projections = _sharing_out(2 * ENTRIES, LANES // SHARING, SHARING, working)

    @device
    def carry(state: Registers, summaries: int, shape: Shape, place: Place, segment: int, which: int) -> None:
        """Over one whole segment."""
        exponents, added, row = (
            registers(entries, real),
            registers(entries, real),
            place.sequence * shape.segments + segment,
        )
        chunks.load_state(exponents, summaries, shape, place, 3 * row)
        chunks.load_state(added, summaries, shape, place, 3 * row + which)
        for i in unrolled(entries):
            state[i] = chunks.gates.decay_over(state[i], exponents[i]) + added[i]

    @device
    def retreat(G: Registers, dA: Registers, history: Registers, rates: Registers, operands: Any, t: int) -> None:
        """One token. The next one's operands are loaded before its sums are stored, so that the two can overlap."""
        steps, B, gated, C = operands
        y, dstep, shared = registers(channels, real), registers(2 * channels, real), registers(2 * ENTRIES, real)
        for i in unrolled(entries):
            c, n, h = i // ENTRIES, i % ENTRIES, history[(t + 1) * entries + i]
            G[i] += gated[c] * C[n]
            y[c] = y[c] + h * C[n] if n else h * C[n]
            dstep[2 * c + 1] = dstep[2 * c + 1] + G[i] * B[n] if n else G[i] * B[n]
            shared[n] = shared[n] + G[i] * steps[2 * c + 1] if c else G[i] * steps[2 * c + 1]
            shared[ENTRIES + n] = shared[ENTRIES + n] + h * gated[c] if c else h * gated[c]
            G[i] *= gates.decay(steps[2 * c] * rates[i])
            dexponent = G[i] * history[t * entries + i]
            dstep[2 * c] = dstep[2 * c] + dexponent * rates[i] if n else dexponent * rates[i]
            dA[i] += dexponent * steps[2 * c]
        if t:
            chunks.load_steps(steps, B, t - 1)
            chunks.load_readings(gated, C, t - 1)

        member, position = divide(cuda.threadIdx.x, SHARING)
        total, which = sum_projections(shared), lane() // SHARING
        slot = (cuda.threadIdx.x & -LANES) + which // ENTRIES * SLICE + position * ENTRIES + which % ENTRIES
        one.write(dprojections.at(t, slot), total)
        total, slot = sum_steps(dstep), position * 2 * channels // SHARING
        if channels == 2 or position % 2 == 0:
            one.write(dsteps.at(t, member * channels) + slot * one.size, total)
        if gates.gated:
            total = sum_outputs(y)
            if position * channels % SHARING == 0:
                one.write(outputs.at(t, member * channels + position * channels // SHARING), total)

    @device
    def put(column: Column, line: int, stride: int, token: int, value: float, wanted: bool) -> None:
        address = mad_wide(line, token, stride)
        if accumulates and wanted:
            value += numbers.read(address)
        column.store(address, value, wanted)

    @device
    def finish_columns(results: Results, place: Place, token: int, skip: float, constants: Registers) -> None:
        (row, column), kept, dstep = chunks.column(), registers(4, real), registers(2, real)
        batch, start, channel = opaque(place.batch), place.start, chunks.column_channel(place)
        x_at, dt_at = token_at(results.x, batch, start, 0, channel), token_at(results.dt, batch, start, 0, channel)
        z_at = token_at(results.z, batch, start, 0, channel)
        rows_left = i32(place.end - token) if column < place.channels_left else i32(0)
        for i in unrolled(chunks.dy.count):
            own = i32(row + i * chunks.dy.spacing)
            chunks.kept.numbers.load(kept, chunks.kept.at(own, column))
            dsteps.numbers.load(dstep, dsteps.at(own, column))
            x, gated, inside = kept[0], one.read(chunks.gated.at(own, column)), own < rows_left
            ddt = (dstep[0] * rate_unit + dstep[1] * x) * kept[2]
            put(dxs, x_at, results.x.token_stride, token + own, dstep[1] * kept[1] + skip * gated, inside)
            put(ddts, dt_at, results.dt.token_stride, token + own, ddt, inside)
            if gates.gated:
                put(
                    dzs,
                    z_at,
                    results.z.token_stride,
                    token + own,
                    (one.read(outputs.at(own, column)) + skip * x) * kept[3],
                    inside,
                )
            constants[0] += gated * x if inside else real(0)
            constants[1] += ddt if inside else real(0)

    @device
    def finish_projections(line: int, pitch: int, place: Place, token: int) -> None:
        for i in unrolled(chunk // warps):
            own = i32((cuda.threadIdx.x >> 5) + i * warps)
            total = one.read(dprojections.at(own, lane()))
            for other in unrolled(warps - 1):
                total += one.read(dprojections.at(own, (other + 1) * LANES + lane()))
            shares.store(line + (token + own) * pitch, total, token + own < place.end)

    @cuda.jit(launch_bounds=(threads, 2 if channels == 2 or working == dtypes.FLOAT64 else 1))
    def selective_gradients(
        tokens: Tokens,
        parameters: Parameters,
        varlen: Varlen,
        shape: Shape,
        summaries: Address,
        checkpoints: Address,
        results: Results,
        batches: I32,
    ) -> None:
        place, words = find_place(varlen, shape, width), registers(6 * chunks.words, u32)
        rates, h, history = registers(entries, real), registers(entries, real), registers((chunk + 1) * entries, real)
        fill(words, 6 * chunks.words, 0)
        chunks.load_rates(rates, parameters, shape, place)
        chunks.load_entries(h, parameters.initial, shape, place, place.sequence)
        for segment in range(place.segment):
            carry(h, summaries, shape, place, segment, 1)
        channel = chunks.column_channel(place)
        skip, bias = gates.optional(parameters.D, channel), gates.optional(parameters.dt_bias, channel)

        # Forward. A packed sequence may end within a chunk, so each moves the later ones' checkpoints along by one.
        earlier = place.sequence if varlen.cu_seqlens else place.batch * divide(varlen.length + chunk - 1, chunk)[0]
        token, slot = place.first, i32(earlier + divide(place.start + place.first, chunk)[0])
        if token < place.end:
            chunks.fetch(words, tokens, shape, place, token, False)
        while token + chunk < place.end:
            chunks.store_state(h, checkpoints, shape, place, slot)
            chunks.stage(words, shape, place, token, bias, False)
            token, slot = i32(token + chunk), i32(slot + 1)
            chunks.fetch(words, tokens, shape, place, token, False)
            cuda.syncthreads()
            for t in unrolled(chunk):
                chunks.advance(h, h, rates, t)
            cuda.syncthreads()

        # Back
        G, dA, constants = registers(entries, real), registers(entries, real), registers(2, real)
        operands = (
            registers(2 * channels, real),
            registers(ENTRIES, real),
            registers(channels, real),
            registers(ENTRIES, real),
        )
        fill(dA, entries, 0)
        parked.numbers.store(parked.at(0, cuda.threadIdx.x), dA)
        fill(constants, 2, 0)
        chunks.load_entries(G, parameters.final, shape, place, place.sequence)
        for segment in range(shape.segments - 1, place.segment, -1):
            carry(G, summaries, shape, place, segment, 2)
        pitch, rows = (
            i64(shape.groups) * LANES * numbers.size,
            (i64(place.block) * batches + place.batch) * varlen.length,
        )
        line = results.projections + (rows + place.start) * pitch + (place.group * LANES + lane()) * numbers.size
        if token < place.end:
            chunks.store_state(h, checkpoints, shape, place, slot)
            chunks.fetch(words, tokens, shape, place, token, True)
        while place.first <= token < place.end:
            chunks.stage(words, shape, place, token, bias, True)
            cuda.syncthreads()
            for i in unrolled(entries):
                history[i] = h[i]
            for t in unrolled(chunk):
                chunks.advance(part(history, (t + 1) * entries), part(history, t * entries), rates, t)
            chunks.load_steps(operands[0], operands[1], chunk - 1)
            chunks.load_readings(operands[2], operands[3], chunk - 1)
            parked.numbers.load(dA, parked.at(0, cuda.threadIdx.x))
            for step in unrolled(chunk):
                retreat(G, dA, history, rates, operands, chunk - 1 - step)
                if step == chunk - 3:  # by now the states have freed enough registers for the next chunk
                    slot = i32(slot - (token > place.first))
                    chunks.load_state(h, checkpoints, shape, place, slot)
                    chunks.fetch(words, tokens, shape, place, max(i32(token - chunk), place.first), True)
            parked.numbers.store(parked.at(0, cuda.threadIdx.x), dA)
            cuda.syncthreads()
            finish_columns(results, place, token, skip, constants)
            finish_projections(line, pitch, place, token)
            token = i32(token - chunk)

        piece, (row, column) = place.sequence * shape.segments + place.segment, chunks.column()
        parked.numbers.load(dA, parked.at(0, cuda.threadIdx.x))
        for i in unrolled(entries):
            index = chunks.entry_at(shape, place, piece, i)
            if index >= 0:
                numbers.write(results.A + index * numbers.size, dA[i])
                if results.initial and place.segment == 0:
                    numbers.write(
                        results.initial + chunks.entry_at(shape, place, place.sequence, i) * numbers.size, G[i]
                    )
        if column < place.channels_left:
            index = (piece * chunks.dy.spacing + row) * shape.channels + chunks.column_channel(place)
            numbers.write(results.D + index * numbers.size, constants[0])
            numbers.write(results.dt_bias + index * numbers.size, constants[1])

    return selective_gradients
