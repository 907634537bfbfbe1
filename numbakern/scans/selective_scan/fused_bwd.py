"""Mamba-1's backward pass, by checkpointing and recomputation. With a = exp(Δ A) and g = dy silu(z), last token first:

    dh += g C
    dC = Σ_channels g h,    dB = Σ_channels Δx dh,    d(Δx) = dh · B
    dh *= a
    dΔ = (dh h_before) · A,    dA += Δ dh h_before

A block has `block_e` channels and `BWD_BLOCK_N` entries of their states. It walks forward, leaving a checkpoint of h
at each chunk, and then takes the chunks last first: it recomputes a chunk's states into registers, and walks back.

All warps are alike, but a thread has two mappings, with shared memory between them. For what is elementwise it takes
a few tokens of one channel, its *column*. For the state it takes `BWD_ENTRIES` entries of `channels` channels, at
every token. Every sum is taken in a fixed order: across lanes by shuffles, across warps in shared memory, and across
blocks by a later launch.

Where a sequence is split into segments, `build_summary`'s kernel runs first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.activations import FLAT
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide, mad_wide, opaque
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.scans.selective_scan.gates import Gates
from numbakern.scans.selective_scan.plans import (
    BWD_BLOCK_N,
    BWD_ENTRIES,
    BWD_LANES,
    BackwardOutputs,
    BackwardShape,
    BackwardTraits,
    Parameters,
    Tokens,
)
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import Column, sequence_bounds, token_at
from numbakern.tiles.activations import sigmoid
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared import SharedMemory

_EXPONENT, _STATE, _GRADIENT = range(3)
"""The rows of a segment's summary."""
_sigmoid_float64 = device(lambda x: 1.0 / (1.0 + math.exp(-x)))


class Block(NamedTuple):
    """A block's coordinates. `first` and `end` count tokens from the sequence's `start`."""

    sequence: int
    segment: int
    batch: int
    start: int
    first: int
    end: int
    group: int
    tile_e: int
    """The block's tile of the group's channels."""
    first_channel: int
    channels_left: int
    """The group's channels from that one on."""


@device
def _block_coordinates(varlen: Varlen, shape: BackwardShape, block_e: int) -> Block:
    rest, tile_e = divide(cuda.blockIdx.x, shape.blocks_per_group)
    rest, group = divide(rest, shape.groups)
    sequence, segment = divide(rest, shape.segments)
    batch, start, length = sequence_bounds(varlen, sequence)
    first, channels = i32(min(segment * shape.segment_length, length)), divide(shape.channels, shape.groups)[0]
    end, channel = i32(min(first + shape.segment_length, length)), i32(group * channels + tile_e * block_e)
    return Block(sequence, segment, batch, start, first, end, group, tile_e, channel, i32(channels - tile_e * block_e))


@dataclass(frozen=True)
class SharedTile(Static):
    """A buffer that has a row of `columns` vectors for each token of a chunk."""

    base: Callable[[], int]
    columns: int
    vector: Elements

    @classmethod
    def of(cls, traits: BackwardTraits, name: str, columns: int, count: int = 1) -> "SharedTile":
        smem = SharedMemory(traits.config.layout(traits.op.working))
        return cls(getattr(smem, name), columns, Elements(traits.op.working, count, "shared"))

    @device
    def at(self, token: int, column: int) -> int:
        return self.base() + (token * self.columns + column) * self.vector.nbytes


@dataclass(frozen=True)
class Chunks(Static):
    """What both kernels do with a chunk of tokens: load it, and move the state in and out of registers."""

    gates: Gates
    channels: int
    block_e: int
    threads: int
    xs: Column
    """A thread's column of x or dy. `dts`, `zs` and `projections` are the same for dt, z, and B or C."""
    dts: Column
    zs: Column
    projections: Column
    deltas: SharedTile
    g: SharedTile
    saved: SharedTile
    B: SharedTile
    C: SharedTile

    @classmethod
    def of(cls, traits: BackwardTraits) -> "Chunks":
        op, threads, chunk, block_e = traits.op, traits.config.threads, traits.config.chunk, traits.config.block_e
        rows = threads // block_e
        xs, dts, zs = (Column(dtype, chunk // rows, rows) for dtype in (op.x, op.dt, op.z or op.x))
        projections = Column(op.projections, chunk * BWD_BLOCK_N // threads, threads // BWD_BLOCK_N)
        tiles = {name: SharedTile.of(traits, name, block_e, n) for name, n in (("deltas", 2), ("g", 1), ("saved", 4))}
        tiles |= {name: SharedTile.of(traits, name, BWD_BLOCK_N) for name in "BC"}
        return cls(Gates(op), traits.config.channels, block_e, threads, xs, dts, zs, projections, **tiles)

    @property
    def real(self) -> Any:
        return self.gates.scalars.value

    @property
    def entries(self) -> int:
        """The registers of a thread's part of the state."""
        return self.channels * BWD_ENTRIES

    @property
    def words(self) -> int:
        """The registers that are enough to prefetch any one of the six arrays."""
        return max(column.words for column in (self.xs, self.dts, self.zs, self.projections))

    # The elementwise mapping

    @device
    def column(self) -> tuple[int, int]:
        """The thread's first token of a chunk, and its channel of the block."""
        return divide(cuda.threadIdx.x, self.block_e)

    @device
    def column_channel(self, block: Block) -> int:
        """Addresses are found from it anew for each chunk, as the states leave no registers to keep them in."""
        return opaque(block.first_channel + min(self.column()[1], i32(block.channels_left - 1)))

    @device
    def prefetch(
        self, words: Registers, tokens: Tokens, shape: BackwardShape, block: Block, token: int, backward: bool
    ) -> None:
        """Start loading x, dt and B, and for the `backward` walk C, dy and z. `stage` takes them."""
        row, last, channel = token + self.column()[0], i32(block.end - 1), self.column_channel(block)
        batch, start = opaque(block.batch), block.start
        fill(words, 6 * self.words, 0)  # or a half would be merged into its word's old value, which would stay live
        tile_row, entry = divide(cuda.threadIdx.x, BWD_BLOCK_N)
        tile_row, entry = tile_row + token, max(min(shape.first_entry + entry, shape.d_state - 1), 0)
        self.xs.fetch(words, token_at(tokens.x, batch, start, 0, channel), tokens.x.token_stride, row, last)
        base = token_at(tokens.dt, batch, start, 0, channel)
        self.dts.fetch(part(words, self.words), base, tokens.dt.token_stride, row, last)
        base = token_at(tokens.B, batch, start, block.group, entry)
        self.projections.fetch(part(words, 2 * self.words), base, tokens.B.token_stride, tile_row, last)
        if backward:
            base = token_at(tokens.C, batch, start, block.group, entry)
            self.projections.fetch(part(words, 3 * self.words), base, tokens.C.token_stride, tile_row, last)
            base = token_at(tokens.y, batch, start, 0, channel)
            self.xs.fetch(part(words, 4 * self.words), base, tokens.y.token_stride, row, last)
            if self.gates.gated:
                base = token_at(tokens.z, batch, start, 0, channel)
                self.zs.fetch(part(words, 5 * self.words), base, tokens.z.token_stride, row, last)

    @device
    def stage(
        self, words: Registers, shape: BackwardShape, block: Block, token: int, bias: float, backward: bool
    ) -> None:
        """Fill the shared tiles. Past the last token, channel or entry, what they hold changes nothing."""
        (row, column), remaining, zero = self.column(), i32(block.end - token), self.real(0)
        rows = remaining if column < block.channels_left else i32(0)
        pair, saved = registers(2, self.real), registers(4, self.real)
        for i in unrolled(self.xs.count):
            t = i32(row + i * self.xs.spacing)
            valid, x = t < rows, self.real(self.xs.value(words, i))
            biased = self.real(self.dts.value(part(words, self.words), i)) + bias
            delta = self.gates.delta(biased)
            pair[0], pair[1] = delta if valid else zero, delta * x if valid else zero
            self.deltas.vector.store(self.deltas.at(t, column), pair)
            if backward:
                dy = self.real(self.xs.value(part(words, 4 * self.words), i))
                saved[0], saved[1], saved[3] = x, delta, zero
                saved[2] = self._sigmoid(biased) if self._softplus else self.real(1)
                if self.gates.gated:
                    z = self.real(self.zs.value(part(words, 5 * self.words), i))
                    sigmoid_z, flat = self._sigmoid(z), self.real(FLAT)  # silu's limits at ±inf are not 0 · inf
                    z = max(z, -flat)
                    dsilu = sigmoid_z * (self.real(1) + min(z, flat) * (self.real(1) - sigmoid_z))
                    saved[3], dy = dy * dsilu, dy * sigmoid_z * z
                self.g.vector.write(self.g.at(t, column), dy if valid else zero)
                self.saved.vector.store(self.saved.at(t, column), saved)
        tile_row, entry = divide(cuda.threadIdx.x, BWD_BLOCK_N)
        for i in unrolled(self.projections.count):
            t, valid = tile_row + i * self.projections.spacing, shape.first_entry + entry < shape.d_state
            B = self.real(self.projections.value(part(words, 2 * self.words), i))
            self.B.vector.write(self.B.at(t, entry), B if valid else zero)
            if backward:
                C = self.real(self.projections.value(part(words, 3 * self.words), i))
                self.C.vector.write(self.C.at(t, entry), C if valid else zero)

    # The state's mapping

    @device
    def load_deltas_B(self, deltas: Registers, B: Registers, t: int) -> None:
        lane_group, channel_lane = divide(cuda.threadIdx.x, BWD_LANES)
        self._delta_pairs.load(deltas, self.deltas.at(t, lane_group * self.channels))
        self._entry_vector.load(B, self.B.at(t, channel_lane * BWD_ENTRIES))

    @device
    def load_g_C(self, g: Registers, C: Registers, t: int) -> None:
        lane_group, channel_lane = divide(cuda.threadIdx.x, BWD_LANES)
        self._channel_vector.load(g, self.g.at(t, lane_group * self.channels))
        self._entry_vector.load(C, self.C.at(t, channel_lane * BWD_ENTRIES))

    @device
    def entry_index(self, shape: BackwardShape, block: Block, row: int, i: int) -> int:
        """The index of the thread's entry `i` in an array of (rows, E, N), or -1 if there is no such entry."""
        lane_group, channel_lane = divide(cuda.threadIdx.x, BWD_LANES)
        channel = lane_group * self.channels + i // BWD_ENTRIES
        entry = shape.first_entry + channel_lane * BWD_ENTRIES + i % BWD_ENTRIES
        index = (opaque(row) * shape.channels + block.first_channel + channel) * shape.d_state + entry
        return index if channel < block.channels_left and entry < shape.d_state else -1

    @device
    def load_entries(self, values: Registers, address: int, shape: BackwardShape, block: Block, row: int) -> None:
        for i in unrolled(self.entries):
            index = self.entry_index(shape, block, row, i)
            values[i] = self.gates.read_optional(address if index >= 0 else 0, index)

    @device
    def load_A(self, A: Registers, parameters: Parameters, shape: BackwardShape, block: Block) -> None:
        self.load_entries(A, parameters.A, shape, block, 0)
        for i in unrolled(self.entries):
            A[i] = self.gates.scale_A(A[i])

    @device
    def load_state(self, values: Registers, address: int, shape: BackwardShape, block: Block, row: int) -> None:
        """Read a row of checkpoints or of summaries, where each thread's registers lie together."""
        fill(values, self.entries, 0)
        if self._has_channels(block):
            self._state.load(values, self._state_at(address, shape, block, row))

    @device
    def store_state(self, values: Registers, address: int, shape: BackwardShape, block: Block, row: int) -> None:
        if self._has_channels(block):
            self._state.store(self._state_at(address, shape, block, row), values)

    @device
    def _has_channels(self, block: Block) -> bool:
        return divide(cuda.threadIdx.x, BWD_LANES)[0] * self.channels < block.channels_left

    @device
    def _state_at(self, address: int, shape: BackwardShape, block: Block, row: int) -> int:
        thread = (i64(row) * shape.groups + block.group) * shape.threads_per_group + block.tile_e * self.threads
        return address + (thread + cuda.threadIdx.x) * self._state.nbytes

    @property
    def _softplus(self) -> bool:
        return self.gates.traits.softplus

    @property
    def _sigmoid(self) -> Any:
        return _sigmoid_float64 if self.gates.traits.working == dtypes.FLOAT64 else sigmoid

    @property
    def _state(self) -> Elements:
        return Elements(self.gates.traits.working, self.entries)

    @property
    def _delta_pairs(self) -> Elements:
        return Elements(self.gates.traits.working, 2 * self.channels, "shared")

    @property
    def _channel_vector(self) -> Elements:
        return Elements(self.gates.traits.working, self.channels, "shared")

    @property
    def _entry_vector(self) -> Elements:
        return Elements(self.gates.traits.working, BWD_ENTRIES, "shared")


def build_summary(traits: BackwardTraits) -> Any:
    """What a segment does to h and to dh, so that the segments can run side by side.

    Both are multiplied by the product of its decays, which is kept as its exponent. To h it adds its last state from
    zero, and to dh each token's `g C`, decayed back to its start.
    """
    chunks, chunk = Chunks.of(traits), traits.config.chunk
    gates, real, entries, channels = chunks.gates, chunks.real, chunks.entries, chunks.channels

    @cuda.jit(launch_bounds=(chunks.threads, 1))
    def summary(
        tokens: Tokens, parameters: Parameters, varlen: Varlen, shape: BackwardShape, summaries: Address
    ) -> None:
        block, words = _block_coordinates(varlen, shape, chunks.block_e), registers(6 * chunks.words, u32)
        A, chunk_decay = registers(entries, real), registers(entries, real)
        h, dh = registers(entries, real), registers(entries, real)
        exponents, chunk_dh, delta_sums = registers(entries, real), registers(entries, real), registers(channels, real)
        deltas, g = registers(2 * channels, real), registers(channels, real)
        B, C = registers(BWD_ENTRIES, real), registers(BWD_ENTRIES, real)
        fill(words, 6 * chunks.words, 0)
        fill(exponents, entries, 0)
        fill(delta_sums, channels, 0)
        fill(h, entries, 0)
        fill(dh, entries, 0)
        chunks.load_A(A, parameters, shape, block)
        token, bias = block.first, gates.read_optional(parameters.dt_bias, chunks.column_channel(block))
        if token < block.end:
            chunks.prefetch(words, tokens, shape, block, token, True)
        while token < block.end:
            # Stage this chunk, and prefetch the next
            chunks.stage(words, shape, block, token, bias, True)
            token = i32(token + chunk)
            chunks.prefetch(words, tokens, shape, block, token, True)
            cuda.syncthreads()

            # Advance h, and decay each `g C` back to the chunk's start
            fill(chunk_decay, entries, 1)
            fill(chunk_dh, entries, 0)
            for t in unrolled(chunk):
                chunks.load_deltas_B(deltas, B, t)
                chunks.load_g_C(g, C, t)
                for i in unrolled(entries):
                    c, n = i // BWD_ENTRIES, i % BWD_ENTRIES
                    decay = gates.decay(deltas[2 * c] * A[i])
                    h[i] = decay * h[i] + deltas[2 * c + 1] * B[n]
                    chunk_decay[i] *= decay
                    chunk_dh[i] += chunk_decay[i] * g[c] * C[n]
                for c in unrolled(channels):
                    delta_sums[c] += deltas[2 * c]

            # And from there to the segment's start
            for i in unrolled(entries):
                dh[i] += gates.decay_over(chunk_dh[i], exponents[i])
                exponents[i] = delta_sums[i // BWD_ENTRIES] * A[i]
            cuda.syncthreads()
        row = 3 * (block.sequence * shape.segments + block.segment)
        chunks.store_state(exponents, summaries, shape, block, row + _EXPONENT)
        chunks.store_state(h, summaries, shape, block, row + _STATE)
        chunks.store_state(dh, summaries, shape, block, row + _GRADIENT)

    return summary


def _reduce_scatter(count: int, lanes: int, spacing: int, working: DType) -> Any:
    """A butterfly over `lanes` lanes `spacing` apart, of `count` sums. The p-th lane gets sum `p * count // lanes`."""
    real, exchange, rounds = working.type, shfl("bfly", working.itemsize // 4), lanes.bit_length() - 1

    @device
    def reduce_scatter(partials: Registers) -> float:
        sent, received = registers(1, real), registers(1, real)
        for level in unrolled(rounds):
            half, mask = count >> level + 1, spacing * lanes >> level + 1
            for i in unrolled((count + 1) // 2):
                if i < half or i == 0:
                    low, high = partials[i], partials[i + half]
                    sent[0] = low if lane() & mask else high
                    exchange(received, sent, mask)
                    partials[i] = (high if lane() & mask else low) + received[0]
        return partials[0]

    return reduce_scatter


def build(traits: BackwardTraits) -> Any:
    chunks, working, accumulates = Chunks.of(traits), traits.op.working, traits.accumulates
    gates, real, entries, channels, block_e = chunks.gates, chunks.real, chunks.entries, chunks.channels, chunks.block_e
    chunk, threads, warps, scalars = traits.config.chunk, chunks.threads, chunks.threads // LANES, gates.scalars
    dxs, ddts, dzs = (Column(working if accumulates else c.dtype, 1, 1) for c in (chunks.xs, chunks.dts, chunks.zs))
    dBCs, shared = Column(working, 1, 1), Elements(working, 1, "shared")
    unscale_A = real(1 if working == dtypes.FLOAT64 else math.log(2))
    y_tile, ddeltas_tile = SharedTile.of(traits, "y", block_e), SharedTile.of(traits, "ddeltas", block_e, 2)
    dBC_tile = SharedTile.of(traits, "dBC", warps * 2 * BWD_BLOCK_N)
    # dA waits in shared memory while the states fill the registers. ptxas would otherwise put off adding to it.
    dA_tile = SharedTile.of(traits, "dA", threads, entries)
    reduce_y, reduce_ddeltas = (_reduce_scatter(count, BWD_LANES, 1, working) for count in (channels, 2 * channels))
    reduce_dBC = _reduce_scatter(2 * BWD_ENTRIES, LANES // BWD_LANES, BWD_LANES, working)

    @device
    def carry(state: Registers, summaries: int, shape: BackwardShape, block: Block, segment: int, which: int) -> None:
        """Take h or dh over one whole segment."""
        exponents, added = registers(entries, real), registers(entries, real)
        row = block.sequence * shape.segments + segment
        chunks.load_state(exponents, summaries, shape, block, 3 * row + _EXPONENT)
        chunks.load_state(added, summaries, shape, block, 3 * row + which)
        for i in unrolled(entries):
            state[i] = gates.decay_over(state[i], exponents[i]) + added[i]

    @device
    def forward_step(after: Registers, before: Registers, A: Registers, t: int) -> None:
        deltas, B = registers(2 * channels, real), registers(BWD_ENTRIES, real)
        chunks.load_deltas_B(deltas, B, t)
        for i in unrolled(entries):
            c = i // BWD_ENTRIES
            after[i] = gates.decay(deltas[2 * c] * A[i]) * before[i] + deltas[2 * c + 1] * B[i % BWD_ENTRIES]

    @device
    def backward_step(dh: Registers, dA: Registers, history: Registers, A: Registers, operands: Any, t: int) -> None:
        """One token. The next one's operands are loaded before its sums are stored, so that the two can overlap."""
        deltas, B, g, C = operands
        y, ddeltas, dBC = registers(channels, real), registers(2 * channels, real), registers(2 * BWD_ENTRIES, real)
        for i in unrolled(entries):
            c, n, h = i // BWD_ENTRIES, i % BWD_ENTRIES, history[(t + 1) * entries + i]
            dh[i] += g[c] * C[n]
            y[c] = y[c] + h * C[n] if n else h * C[n]
            ddeltas[2 * c + 1] = ddeltas[2 * c + 1] + dh[i] * B[n] if n else dh[i] * B[n]
            dBC[n] = dBC[n] + dh[i] * deltas[2 * c + 1] if c else dh[i] * deltas[2 * c + 1]
            dBC[BWD_ENTRIES + n] = dBC[BWD_ENTRIES + n] + h * g[c] if c else h * g[c]
            dh[i] *= gates.decay(deltas[2 * c] * A[i])
            dexponent = dh[i] * history[t * entries + i]
            ddeltas[2 * c] = ddeltas[2 * c] + dexponent * A[i] if n else dexponent * A[i]
            dA[i] += dexponent * deltas[2 * c]
        if t:
            chunks.load_deltas_B(deltas, B, t - 1)
            chunks.load_g_C(g, C, t - 1)

        # Sum dB and dC over the warp's channels, and the others over a channel's lanes
        lane_group, channel_lane = divide(cuda.threadIdx.x, BWD_LANES)
        value, which = reduce_dBC(dBC), lane() // BWD_LANES
        column = (cuda.threadIdx.x & -LANES) + which // BWD_ENTRIES * BWD_BLOCK_N
        shared.write(dBC_tile.at(t, column + channel_lane * BWD_ENTRIES + which % BWD_ENTRIES), value)
        value, column = reduce_ddeltas(ddeltas), channel_lane * 2 * channels // BWD_LANES
        if channels == 2 or channel_lane % 2 == 0:
            shared.write(ddeltas_tile.at(t, lane_group * channels) + column * shared.size, value)
        if gates.gated:
            value = reduce_y(y)
            if channel_lane * channels % BWD_LANES == 0:
                shared.write(y_tile.at(t, lane_group * channels + channel_lane * channels // BWD_LANES), value)

    @device
    def store(column: Column, base: int, stride: int, token: int, value: float, valid: bool) -> None:
        address = mad_wide(base, token, stride)
        if accumulates and valid:
            value += scalars.read(address)
        column.store(address, value, valid)

    @device
    def store_columns(out: BackwardOutputs, block: Block, token: int, D: float, dD_dbias: Registers) -> None:
        """The chunk's dx, ddt and dz, and its terms of dD and of dt_bias's gradient."""
        (row, column), saved, ddeltas = chunks.column(), registers(4, real), registers(2, real)
        batch, start, channel = opaque(block.batch), block.start, chunks.column_channel(block)
        dx_at, ddt_at = token_at(out.dx, batch, start, 0, channel), token_at(out.ddt, batch, start, 0, channel)
        dz_at = token_at(out.dz, batch, start, 0, channel)
        rows = i32(block.end - token) if column < block.channels_left else i32(0)
        for i in unrolled(chunks.xs.count):
            t = i32(row + i * chunks.xs.spacing)
            chunks.saved.vector.load(saved, chunks.saved.at(t, column))
            ddeltas_tile.vector.load(ddeltas, ddeltas_tile.at(t, column))
            x, g, valid = saved[0], shared.read(chunks.g.at(t, column)), t < rows
            ddt = (ddeltas[0] * unscale_A + ddeltas[1] * x) * saved[2]
            store(dxs, dx_at, out.dx.token_stride, token + t, ddeltas[1] * saved[1] + D * g, valid)
            store(ddts, ddt_at, out.ddt.token_stride, token + t, ddt, valid)
            if gates.gated:
                dz = (shared.read(y_tile.at(t, column)) + D * x) * saved[3]
                store(dzs, dz_at, out.dz.token_stride, token + t, dz, valid)
            dD_dbias[0] += g * x if valid else real(0)
            dD_dbias[1] += ddt if valid else real(0)

    @device
    def store_dBC(base: int, pitch: int, block: Block, token: int) -> None:
        """Sum the chunk's dB and dC over the warps."""
        for i in unrolled(chunk // warps):
            t = i32((cuda.threadIdx.x >> 5) + i * warps)
            acc = shared.read(dBC_tile.at(t, lane()))
            for other in unrolled(warps - 1):
                acc += shared.read(dBC_tile.at(t, (other + 1) * LANES + lane()))
            dBCs.store(base + (token + t) * pitch, acc, token + t < block.end)

    @cuda.jit(launch_bounds=(threads, 2 if channels == 2 or working == dtypes.FLOAT64 else 1))
    def fused_bwd(
        tokens: Tokens,
        parameters: Parameters,
        varlen: Varlen,
        shape: BackwardShape,
        summaries: Address,
        checkpoints: Address,
        out: BackwardOutputs,
        batches: I32,
    ) -> None:
        # h at the segment's start
        block, words = _block_coordinates(varlen, shape, block_e), registers(6 * chunks.words, u32)
        A, h, history = registers(entries, real), registers(entries, real), registers((chunk + 1) * entries, real)
        fill(words, 6 * chunks.words, 0)
        chunks.load_A(A, parameters, shape, block)
        chunks.load_entries(h, parameters.initial, shape, block, block.sequence)
        for segment in range(block.segment):
            carry(h, summaries, shape, block, segment, _STATE)
        channel = chunks.column_channel(block)
        D, bias = gates.read_optional(parameters.D, channel), gates.read_optional(parameters.dt_bias, channel)

        # Walk forward. A packed sequence may end within a chunk, so each moves the later ones' checkpoints on by one
        earlier = block.sequence if varlen.cu_seqlens else block.batch * divide(varlen.length + chunk - 1, chunk)[0]
        token, checkpoint = block.first, i32(earlier + divide(block.start + block.first, chunk)[0])
        if token < block.end:
            chunks.prefetch(words, tokens, shape, block, token, False)
        while token + chunk < block.end:
            chunks.store_state(h, checkpoints, shape, block, checkpoint)
            chunks.stage(words, shape, block, token, bias, False)
            token, checkpoint = i32(token + chunk), i32(checkpoint + 1)
            chunks.prefetch(words, tokens, shape, block, token, False)
            cuda.syncthreads()
            for t in unrolled(chunk):
                forward_step(h, h, A, t)
            cuda.syncthreads()

        # dh at the segment's end
        dh, dA, dD_dbias = registers(entries, real), registers(entries, real), registers(2, real)
        deltas, B = registers(2 * channels, real), registers(BWD_ENTRIES, real)
        g, C = registers(channels, real), registers(BWD_ENTRIES, real)
        fill(dA, entries, 0)
        dA_tile.vector.store(dA_tile.at(0, cuda.threadIdx.x), dA)
        fill(dD_dbias, 2, 0)
        chunks.load_entries(dh, parameters.final, shape, block, block.sequence)
        for segment in range(shape.segments - 1, block.segment, -1):
            carry(dh, summaries, shape, block, segment, _GRADIENT)

        # Walk back
        pitch = i64(shape.groups) * LANES * scalars.size
        rows = (i64(block.tile_e) * batches + block.batch) * varlen.length
        dBC_at = out.dBC + (rows + block.start) * pitch + (block.group * LANES + lane()) * scalars.size
        if token < block.end:
            chunks.store_state(h, checkpoints, shape, block, checkpoint)
            chunks.prefetch(words, tokens, shape, block, token, True)
        while block.first <= token < block.end:
            # Recompute the chunk's states
            chunks.stage(words, shape, block, token, bias, True)
            cuda.syncthreads()
            for i in unrolled(entries):
                history[i] = h[i]
            for t in unrolled(chunk):
                forward_step(part(history, (t + 1) * entries), part(history, t * entries), A, t)

            # Take its tokens last first
            chunks.load_deltas_B(deltas, B, chunk - 1)
            chunks.load_g_C(g, C, chunk - 1)
            dA_tile.vector.load(dA, dA_tile.at(0, cuda.threadIdx.x))
            for done in unrolled(chunk):
                backward_step(dh, dA, history, A, (deltas, B, g, C), chunk - 1 - done)
                if done == chunk - 3:  # by now the states have freed enough registers for the next chunk
                    checkpoint = i32(checkpoint - (token > block.first))
                    chunks.load_state(h, checkpoints, shape, block, checkpoint)
                    chunks.prefetch(words, tokens, shape, block, max(i32(token - chunk), block.first), True)
            dA_tile.vector.store(dA_tile.at(0, cuda.threadIdx.x), dA)
            cuda.syncthreads()

            # Store its gradients
            store_columns(out, block, token, D, dD_dbias)
            store_dBC(dBC_at, pitch, block, token)
            token = i32(token - chunk)

        # The segment's partial sums for the parameters, and the initial state's gradient
        partial, (row, column) = block.sequence * shape.segments + block.segment, chunks.column()
        dA_tile.vector.load(dA, dA_tile.at(0, cuda.threadIdx.x))
        for i in unrolled(entries):
            index = chunks.entry_index(shape, block, partial, i)
            if index >= 0:
                scalars.write(out.dA + index * scalars.size, dA[i])
                if out.dinitial and block.segment == 0:
                    index = chunks.entry_index(shape, block, block.sequence, i)
                    scalars.write(out.dinitial + index * scalars.size, dh[i])
        if column < block.channels_left:
            index = (partial * chunks.xs.spacing + row) * shape.channels + chunks.column_channel(block)
            scalars.write(out.dD + index * scalars.size, dD_dbias[0])
            scalars.write(out.dbias + index * scalars.size, dD_dbias[1])

    return fused_bwd
