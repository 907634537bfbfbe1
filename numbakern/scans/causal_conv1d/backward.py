"""The gradients of the depthwise causal convolution.

    u[t] = bias + sum_j weight[j] * x[t - K + 1 + j]        du[t] = activation'(u[t]) * dy[t]
    dx[t] = sum_j weight[j] * du[t + K - 1 - j]             dweight[j] = sum_t du[t] * x[t - K + 1 + j]
    dbias = sum_t du[t]

A thread takes a few neighbouring channels and one segment of a sequence. It leaves partial sums of dweight and dbias
for a reduction, so there are no atomics. The sliding kernel does it all in one pass, with windows of K tokens of x and
du in registers. The two direct kernels take any number of taps: the first stores du, and the second finds the rest.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide, divide_wide, mad_wide
from numbakern.scans.causal_conv1d.plans import (
    THREADS,
    BackwardGrid,
    BackwardInputs,
    BackwardOutputs,
    BackwardTraits,
    Filter,
)
from numbakern.scans.varlen import TokenTensor
from numbakern.scans.varlen_device import sequence_bounds, token_at
from numbakern.tiles.activations import activation_vjp
from numbakern.tiles.elements import Elements, fill

_CHUNK = 8
_HALF = _CHUNK // 2
"""While one half of a chunk is computed, the other half's registers are being loaded."""


class Segment(NamedTuple):
    """`first` and `end` count from the sequence's `start`. The `leading` segment also takes the initial state."""

    row: int
    channel: int
    sequence: int
    batch: int
    start: int
    length: int
    first: int
    end: int
    leading: bool


@device
def _is_idle(grid: BackwardGrid) -> bool:
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x >= grid.threads


@device
def _find_segment(grid: BackwardGrid, vector: int) -> Segment:
    row, vector_index = divide_wide(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, divide(grid.channels, vector)[0])
    sequence, segment = divide_wide(row, grid.segments)
    batch, start, length = sequence_bounds(grid.varlen, sequence)
    tokens = divide(length + grid.segments - 1, grid.segments)[0]
    first, end = i32(min(segment * tokens, length)), i32(min((segment + 1) * tokens, length))
    return Segment(row, vector_index * vector, sequence, batch, start, length, first, end, segment == 0)


def _activation_vjp(kind: Filter) -> Any:
    """The device function that gives du from `(u, dy)`."""
    return (
        activation_vjp(kind.activation, kind.working) if isinstance(kind.activation, str) else device(lambda _, dy: dy)
    )


# The sliding kernel


def build_sliding(traits: BackwardTraits) -> Any:
    kind, vector, taps, stateful = traits.filter, traits.vector, traits.taps, traits.stateful
    xs, ws, biases, accs = (Elements(dtype, vector) for dtype in (kind.x, kind.weight, kind.bias, kind.working))
    real, newest, vjp = kind.working.type, (taps - 1) * vector, _activation_vjp(kind)

    @device
    def fetch_half(words: Registers, first: int, address: int, stride: int, token: int, last: int) -> None:
        for i in unrolled(_HALF):
            xs.fetch(part(words, (first + i) * xs.words), mad_wide(address, min(i32(token + i), last), stride))

    @cuda.jit(launch_bounds=(THREADS, 3))
    def sliding_gradients(inputs: BackwardInputs, outputs: BackwardOutputs, grid: BackwardGrid) -> None:
        if _is_idle(grid):
            return
        segment = _find_segment(grid, vector)
        channel, pitch = segment.channel, grid.channels * accs.size
        state = segment.sequence * (taps - 1) * pitch + channel * accs.size
        # An empty sequence reads no token, but still passes its state's cotangent on.
        start, last = segment.start, i32(segment.length - 1)
        x_at = token_at(inputs.x, segment.batch, start, 0, channel)
        dy_at = token_at(inputs.dy, segment.batch, start, 0, channel)
        dx_at = token_at(outputs.dx, segment.batch, start, 0, channel)

        # Load the weights, and the K - 1 tokens before the segment
        weights, bias_values = registers(vector * taps, ws.value), registers(vector, biases.value)
        window, du, values = registers(taps * vector, real), registers(taps * vector, real), registers(vector, real)
        dweight, dbias = registers(vector * taps, real), registers(vector, real)
        fill(bias_values, vector, 0)
        fill(du, taps * vector, 0)
        fill(dweight, vector * taps, 0)
        fill(dbias, vector, 0)
        if inputs.bias:
            biases.load(bias_values, inputs.bias + channel * biases.size)
        for i in unrolled(taps):
            ws.load(part(weights, i * vector), inputs.weight + (channel * taps + i * vector) * ws.size)
        for tap in unrolled(taps - 1):
            earlier = i32(segment.first - taps + 1 + tap)
            fill(values, vector, 0)
            if earlier >= 0:
                xs.load(values, mad_wide(x_at, earlier, inputs.x.token_stride))
            elif stateful and inputs.initial:
                accs.load(values, inputs.initial + state + (segment.first + tap) * pitch)
            for c in unrolled(vector):
                window[(tap + 1) * vector + c] = values[c]

        # Slide to K - 1 tokens past the segment, where its last dx is complete
        x_words, dy_words = registers(_CHUNK * xs.words, u32), registers(_CHUNK * xs.words, u32)
        fill(x_words, _CHUNK * xs.words, 0)
        fill(dy_words, _CHUNK * xs.words, 0)
        token, dfinal = segment.first, registers(vector, real)
        stop = i32(segment.end + taps - 1 if segment.first < segment.end or segment.leading else 0)
        fetched = i32(stop if segment.length else 0)
        if segment.length:
            fetch_half(x_words, 0, x_at, inputs.x.token_stride, token, last)
            fetch_half(dy_words, 0, dy_at, inputs.dy.token_stride, token, last)
        while token < stop:
            for i_chunk in unrolled(_CHUNK):
                t, t_dx = i32(token + i_chunk), i32(token + i_chunk - taps + 1)
                if i_chunk % _HALF == 0 and i32(t + _HALF) < fetched:
                    fetch_half(x_words, _HALF - i_chunk, x_at, inputs.x.token_stride, t + _HALF, last)
                    fetch_half(dy_words, _HALF - i_chunk, dy_at, inputs.dy.token_stride, t + _HALF, last)
                for i in unrolled(newest):
                    window[i], du[i] = window[i + vector], du[i + vector]
                xs.unpack(part(window, newest), part(x_words, i_chunk * xs.words))
                xs.unpack(values, part(dy_words, i_chunk * xs.words))
                # Recompute u. Tokens past the segment give to its dx, but not to its dweight or dbias.
                for c in unrolled(vector):
                    u = real(bias_values[c])
                    for tap in unrolled(taps):
                        u += real(weights[c * taps + tap]) * window[tap * vector + c]
                    du_t = vjp(u, values[c])
                    du[newest + c] = du_t if t < segment.length else real(0)
                    du_owned = du_t if t < segment.end else real(0)
                    dbias[c], values[c] = dbias[c] + du_owned, 0
                    for tap in unrolled(taps):
                        dweight[c * taps + tap] += du_owned * window[tap * vector + c]
                        values[c] += real(weights[c * taps + tap]) * du[newest - tap * vector + c]
                if stateful and inputs.dfinal and segment.length <= t < stop:
                    accs.load(dfinal, inputs.dfinal + state + (t - segment.length) * pitch)
                    for c in unrolled(vector):
                        values[c] += dfinal[c]
                # Store the dx of K - 1 tokens ago, which may belong to the initial state
                if segment.first <= t_dx < segment.end:
                    xs.store(mad_wide(dx_at, t_dx, outputs.dx.token_stride), values)
                elif stateful and outputs.dinitial and segment.leading and t_dx < 0:
                    accs.store(outputs.dinitial + state + t * pitch, values)
            token = i32(token + _CHUNK)

        # Store the segment's partial sums
        partial = segment.row * grid.channels + channel
        for i in unrolled(taps):
            accs.store(outputs.dweight + (partial * taps + i * vector) * accs.size, part(dweight, i * vector))
        if outputs.dbias:
            accs.store(outputs.dbias + partial * accs.size, dbias)

    return sliding_gradients


# The direct kernels


def _direct_accessors(kind: Filter) -> tuple[Any, ...]:
    xs, weights, accs, real = Elements(kind.x), Elements(kind.weight), Elements(kind.working), kind.working.type

    @device
    def element_at(tensor: TokenTensor, segment: Segment, token: int) -> int:
        return token_at(tensor, segment.batch, segment.start + token, 0, segment.channel)

    @device
    def in_state(segment: Segment, grid: BackwardGrid, taps: int, row: int) -> int:
        return ((segment.sequence * (taps - 1) + row) * grid.channels + segment.channel) * accs.size

    @device
    def history(inputs: BackwardInputs, segment: Segment, grid: BackwardGrid, taps: int, token: int) -> float:
        if token >= 0:
            return xs.read(element_at(inputs.x, segment, token))
        return (
            accs.read(inputs.initial + in_state(segment, grid, taps, token + taps - 1)) if inputs.initial else real(0)
        )

    @device
    def weight(inputs: BackwardInputs, segment: Segment, taps: int, tap: int) -> float:
        return real(weights.read(inputs.weight + (segment.channel * taps + tap) * weights.size))

    return xs, accs, element_at, in_state, history, weight


def build_direct_du(kind: Filter) -> Any:
    xs, accs, element_at, _, history, weight = _direct_accessors(kind)
    biases, real, vjp = Elements(kind.bias), kind.working.type, _activation_vjp(kind)

    @cuda.jit(launch_bounds=THREADS)
    def direct_activation_gradient(
        inputs: BackwardInputs, outputs: BackwardOutputs, grid: BackwardGrid, du: TokenTensor, taps: I32
    ) -> None:
        if _is_idle(grid):
            return
        segment = _find_segment(grid, 1)
        bias = real(biases.read(inputs.bias + segment.channel * biases.size)) if inputs.bias else real(0)
        dbias = real(0)
        for token in range(segment.first, segment.end):
            u = bias
            for tap in range(taps):
                u += weight(inputs, segment, taps, tap) * history(inputs, segment, grid, taps, token - taps + 1 + tap)
            du_t = vjp(u, xs.read(element_at(inputs.dy, segment, token)))
            accs.write(element_at(du, segment, token), du_t)
            dbias += du_t
        if outputs.dbias:
            accs.write(outputs.dbias + (segment.row * grid.channels + segment.channel) * accs.size, dbias)

    return direct_activation_gradient


def build_direct(kind: Filter) -> Any:
    (xs, accs, element_at, in_state, history, weight), real = _direct_accessors(kind), kind.working.type

    @cuda.jit(launch_bounds=THREADS)
    def direct_gradients(
        inputs: BackwardInputs, outputs: BackwardOutputs, grid: BackwardGrid, du: TokenTensor, taps: I32
    ) -> None:
        if _is_idle(grid):
            return
        segment = _find_segment(grid, 1)
        # dx and dinitial
        for token in range(1 - taps if segment.leading and outputs.dinitial else segment.first, segment.end):
            reach, acc = token + taps - 1, real(0)
            if inputs.dfinal and reach >= segment.length:
                acc = accs.read(inputs.dfinal + in_state(segment, grid, taps, reach - segment.length))
            for later in range(max(token, 0), min(reach + 1, segment.length)):
                acc += weight(inputs, segment, taps, reach - later) * accs.read(element_at(du, segment, later))
            if token >= 0:
                xs.write(element_at(outputs.dx, segment, token), acc)
            else:
                accs.write(outputs.dinitial + in_state(segment, grid, taps, reach), acc)
        # The segment's partial sum of dweight
        for tap in range(taps):
            acc, index = real(0), (segment.row * grid.channels + segment.channel) * taps + tap
            for token in range(segment.first, segment.end):
                du_t = accs.read(element_at(du, segment, token))
                acc += du_t * history(inputs, segment, grid, taps, token - taps + 1 + tap)
            accs.write(outputs.dweight + index * accs.size, acc)

    return direct_gradients
