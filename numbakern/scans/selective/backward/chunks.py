"""What both of Mamba-1's backward kernels do with a chunk of tokens: load it, and advance the state over it.

A thread has two parts to play. For what is elementwise it takes a few tokens of one channel, its *column*. For the
state it takes `ENTRIES` entries of a few channels, at every token. Shared memory lies between the two.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.activations import FLAT
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.scans.selective.backward.plans import ENTRIES, SHARING, SLICE, GradientVariant
from numbakern.scans.selective.gates import Gates, Parameters, Tokens
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.tiles.activations import sigmoid
from numbakern.tiles.elements import Elements, fill


class Shape(NamedTuple):
    channels: I32
    groups: I32
    blocks_per_group: I32
    threads_per_group: I32
    """Those that have a channel."""
    size: I32
    first_entry: I32
    segments: I32
    segment_length: I32


class Place(NamedTuple):
    """A block's work. `first` and `end` count from the sequence's `start`."""

    sequence: int
    segment: int
    batch: int
    start: int
    first: int
    end: int
    group: int
    block: int
    channel: int
    """Its first."""
    channels_left: int
    """In its group, from that one on."""


@device
def find_place(varlen: Varlen, shape: Shape, width: int) -> Place:
    rest, block = divide(cuda.blockIdx.x, shape.blocks_per_group)
    rest, group = divide(rest, shape.groups)
    sequence, segment = divide(rest, shape.segments)
    batch, start, length = sequence_bounds(varlen, sequence)
    first, members = i32(min(segment * shape.segment_length, length)), divide(shape.channels, shape.groups)[0]
    end, channel = i32(min(first + shape.segment_length, length)), i32(group * members + block * width)
    return Place(sequence, segment, batch, start, first, end, group, block, channel, i32(members - block * width))


_wide_sigmoid = device(lambda x: 1.0 / (1.0 + math.exp(-x)))


@dataclass(frozen=True)
class Plane(Static):
    """An array in shared memory that has `slots` runs of `numbers` for each token of a chunk."""

    numbers: Elements
    slots: int
    offset: int

    @device
    def at(self, token: int, slot: int) -> int:
        return shared_memory() + self.offset + (token * self.slots + slot) * self.numbers.nbytes


@dataclass(frozen=True)
class Chunks(Static):
    gates: Gates
    channels: int
    """A thread's, of the state."""
    width: int
    tokens: int
    threads: int
    dy: Column
    dt: Column
    z: Column
    projection: Column
    steps: Plane
    """Δ and Δx."""
    gated: Plane
    """dy through the gate."""
    kept: Plane
    """What a column needs again at the end: x, Δ, Δ's slope, and dy times the gate's slope."""
    B: Plane
    C: Plane

    @classmethod
    def of(cls, variant: GradientVariant) -> "Chunks":
        features, config, working = variant.features, variant.config, variant.features.working
        rows, width, chunk = config.threads // config.width, config.width, config.chunk
        columns = [Column(dtype, chunk // rows, rows) for dtype in (features.x, features.dt, features.z or features.x)]
        columns.append(Column(features.projections, chunk * SLICE // config.threads, config.threads // SLICE))
        planes, offset = [], 0
        for run, slots in ((2, width), (1, width), (4, width), (1, SLICE), (1, SLICE)):
            planes.append(Plane(Elements(working, run, "shared"), slots, offset))
            offset += chunk * slots * run * working.itemsize
        return cls(Gates(features), config.channels, width, chunk, config.threads, *columns, *planes)  # type: ignore[arg-type]

    @property
    def real(self) -> Any:
        return self.gates.state.value

    @property
    def entries(self) -> int:
        return self.channels * ENTRIES

    @property
    def states(self) -> Elements:
        """A thread's entries, in a checkpoint or a summary."""
        return Elements(self.gates.state.dtype, self.entries)

    @property
    def words(self) -> int:
        """Enough for any one array's share of a chunk."""
        return max(column.words for column in (self.dy, self.dt, self.z, self.projection))

    @property
    def shared_bytes(self) -> int:
        return 2 * self.C.offset - self.B.offset

    @device
    def column(self) -> tuple[int, int]:
        """The thread's first token of a chunk, and its channel of the block."""
        return divide(cuda.threadIdx.x, self.width)

    @device
    def column_channel(self, place: Place) -> int:
        """Addresses are found from it anew for each chunk, as the states leave no registers to keep them in."""
        return opaque(place.channel + min(self.column()[1], i32(place.channels_left - 1)))

    @device
    def fetch(self, words: Registers, tokens: Tokens, shape: Shape, place: Place, token: int, whole: bool) -> None:
        """Start loading x, dt and B, and if `whole`, dy, z and C. The loads are those of `stage`."""
        row, last, channel = token + self.column()[0], i32(place.end - 1), self.column_channel(place)
        batch, start = opaque(place.batch), place.start
        fill(words, 6 * self.words, 0)  # or a half would be merged into its word's old value, which would stay live
        shared_row, entry = divide(cuda.threadIdx.x, SLICE)
        shared_row, entry = shared_row + token, max(min(shape.first_entry + entry, shape.size - 1), 0)
        self.dy.fetch(words, token_at(tokens.x, batch, start, 0, channel), tokens.x.token_stride, row, last)
        self.dt.fetch(
            part(words, self.words), token_at(tokens.dt, batch, start, 0, channel), tokens.dt.token_stride, row, last
        )
        line = token_at(tokens.B, batch, start, place.group, entry)
        self.projection.fetch(part(words, 2 * self.words), line, tokens.B.token_stride, shared_row, last)
        if whole:
            line = token_at(tokens.C, batch, start, place.group, entry)
            self.projection.fetch(part(words, 3 * self.words), line, tokens.C.token_stride, shared_row, last)
            line = token_at(tokens.y, batch, start, 0, channel)
            self.dy.fetch(part(words, 4 * self.words), line, tokens.y.token_stride, row, last)
            if self.gates.gated:
                line = token_at(tokens.z, batch, start, 0, channel)
                self.z.fetch(part(words, 5 * self.words), line, tokens.z.token_stride, row, last)

    @device
    def stage(self, words: Registers, shape: Shape, place: Place, token: int, bias: float, whole: bool) -> None:
        """Past the last token, channel or entry, what it leaves in shared memory changes nothing."""
        (row, column), left, zero = self.column(), i32(place.end - token), self.real(0)
        rows_left, step, kept = (
            left if column < place.channels_left else i32(0),
            registers(2, self.real),
            registers(4, self.real),
        )
        for i in unrolled(self.dy.count):
            own = i32(row + i * self.dy.spacing)
            inside, x = own < rows_left, self.real(self.dy.value(words, i))
            biased = self.real(self.dt.value(part(words, self.words), i)) + bias
            delta = self.gates.step_size(biased)
            step[0], step[1] = delta if inside else zero, delta * x if inside else zero
            self.steps.numbers.store(self.steps.at(own, column), step)
            if whole:
                dy = self.real(self.dy.value(part(words, 4 * self.words), i))
                kept[0], kept[1], kept[3] = x, delta, zero
                kept[2] = self._sigmoid(biased) if self._softplus else self.real(1)
                if self.gates.gated:
                    z = self.real(self.z.value(part(words, 5 * self.words), i))
                    opening, flat = self._sigmoid(z), self.real(FLAT)  # silu's limits at ±inf are not 0 · inf
                    z = max(z, -flat)
                    slope = opening * (self.real(1) + min(z, flat) * (self.real(1) - opening))
                    kept[3], dy = dy * slope, dy * opening * z
                self.gated.numbers.write(self.gated.at(own, column), dy if inside else zero)
                self.kept.numbers.store(self.kept.at(own, column), kept)
        shared_row, entry = divide(cuda.threadIdx.x, SLICE)
        for i in unrolled(self.projection.count):
            own, inside = shared_row + i * self.projection.spacing, shape.first_entry + entry < shape.size
            B = self.real(self.projection.value(part(words, 2 * self.words), i))
            self.B.numbers.write(self.B.at(own, entry), B if inside else zero)
            if whole:
                C = self.real(self.projection.value(part(words, 3 * self.words), i))
                self.C.numbers.write(self.C.at(own, entry), C if inside else zero)

    @device
    def load_steps(self, steps: Registers, B: Registers, token: int) -> None:
        member, position = divide(cuda.threadIdx.x, SHARING)
        self._own_steps.load(steps, self.steps.at(token, member * self.channels))
        self._own_entries.load(B, self.B.at(token, position * ENTRIES))

    @device
    def load_readings(self, gated: Registers, C: Registers, token: int) -> None:
        member, position = divide(cuda.threadIdx.x, SHARING)
        self._own_channels.load(gated, self.gated.at(token, member * self.channels))
        self._own_entries.load(C, self.C.at(token, position * ENTRIES))

    @device
    def advance(self, after: Registers, before: Registers, rates: Registers, token: int) -> None:
        steps, B = registers(2 * self.channels, self.real), registers(ENTRIES, self.real)
        self.load_steps(steps, B, token)
        for i in unrolled(self.entries):
            c = i // ENTRIES
            after[i] = self.gates.decay(steps[2 * c] * rates[i]) * before[i] + steps[2 * c + 1] * B[i % ENTRIES]

    @device
    def entry_at(self, shape: Shape, place: Place, row: int, i: int) -> int:
        """The index of the thread's entry `i` in an array of (rows, E, N), or -1 if there is no such entry."""
        member, position = divide(cuda.threadIdx.x, SHARING)
        channel, entry = member * self.channels + i // ENTRIES, shape.first_entry + position * ENTRIES + i % ENTRIES
        index = (opaque(row) * shape.channels + place.channel + channel) * shape.size + entry
        return index if channel < place.channels_left and entry < shape.size else -1

    @device
    def load_entries(self, values: Registers, address: int, shape: Shape, place: Place, row: int) -> None:
        for i in unrolled(self.entries):
            index = self.entry_at(shape, place, row, i)
            values[i] = self.gates.optional(address if index >= 0 else 0, index)

    @device
    def load_rates(self, rates: Registers, parameters: Parameters, shape: Shape, place: Place) -> None:
        self.load_entries(rates, parameters.A, shape, place, 0)
        for i in unrolled(self.entries):
            rates[i] = self.gates.rate(rates[i])

    @device
    def load_state(self, values: Registers, address: int, shape: Shape, place: Place, row: int) -> None:
        """From a row of checkpoints or of summaries."""
        fill(values, self.entries, 0)
        if self._has_channels(place):
            self.states.load(values, self._state_at(address, shape, place, row))

    @device
    def store_state(self, values: Registers, address: int, shape: Shape, place: Place, row: int) -> None:
        if self._has_channels(place):
            self.states.store(self._state_at(address, shape, place, row), values)

    @device
    def _has_channels(self, place: Place) -> bool:
        return divide(cuda.threadIdx.x, SHARING)[0] * self.channels < place.channels_left

    @device
    def _state_at(self, address: int, shape: Shape, place: Place, row: int) -> int:
        thread = (i64(row) * shape.groups + place.group) * shape.threads_per_group + place.block * self.threads
        return address + (thread + cuda.threadIdx.x) * self.states.nbytes

    @property
    def _softplus(self) -> bool:
        return self.gates.features.softplus

    @property
    def _sigmoid(self) -> Any:
        return _wide_sigmoid if self.gates.state.dtype == dtypes.FLOAT64 else sigmoid

    @property
    def _own_steps(self) -> Elements:
        return Elements(self.gates.state.dtype, 2 * self.channels, "shared")

    @property
    def _own_channels(self) -> Elements:
        return Elements(self.gates.state.dtype, self.channels, "shared")

    @property
    def _own_entries(self) -> Elements:
        return Elements(self.gates.state.dtype, ENTRIES, "shared")
