"""The depthwise causal convolution, with its K taps and a sliding window of x in registers.

    y[t, c] = activation(bias[c] + sum_j weight[c, j] * x[t - K + 1 + j, c])

A thread takes `vector` neighbouring channels and one segment of a row's tokens, which it loads `chunk` at a time.
Warps have no roles and share nothing. Tokens before a row's first are zeros: `direct` redoes those that have a history.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide_wide, mad_wide
from numbakern.scans.causal_conv1d.plans import THREADS, Filter, SlidingConfig
from numbakern.scans.varlen import TokenTensor
from numbakern.scans.varlen_device import token_at
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, fill


def build(compiled: tuple[Filter, SlidingConfig, int]) -> Any:
    traits, config, taps = compiled
    vector, chunk, real = config.vector, config.chunk, traits.working.type
    xs, ws, biases = Elements(traits.x, vector), Elements(traits.weight, vector), Elements(traits.bias, vector)
    activation = activation_function(traits.activation, traits.working)

    @cuda.jit(launch_bounds=(THREADS, 2))
    def convolve_sliding(
        y: TokenTensor,
        x: TokenTensor,
        weight: Address,
        bias: Address,
        length: I32,
        segment_length: I32,
        segments: I32,
        vectors: I32,
        threads: I64,
    ) -> None:
        # Find the thread's channels and segment
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= threads:
            return
        rest, vector_index = divide_wide(index, vectors)
        batch, segment = divide_wide(rest, segments)
        token, channel = i32(segment * segment_length), vector_index * vector
        end = i32(min(token + segment_length, length))
        x_at, y_at = token_at(x, batch, 0, 0, channel), token_at(y, batch, 0, 0, channel)

        # Load the weights, and the K - 1 tokens before the segment
        weights, bias_values = registers(vector * taps, ws.value), registers(vector, biases.value)
        window, values = registers(taps * vector, real), registers(vector, real)
        for i in unrolled(taps):
            ws.load(part(weights, i * vector), weight + (channel * taps + i * vector) * ws.size)
        fill(bias_values, vector, 0)
        if bias:
            biases.load(bias_values, bias + channel * biases.size)
        for tap in unrolled(taps - 1):
            earlier = i32(token - taps + 1 + tap)
            xs.load(values, mad_wide(x_at, max(earlier, i32(0)), x.token_stride))
            for c in unrolled(vector):
                window[(tap + 1) * vector + c] = values[c] if earlier >= 0 else real(0)

        # Slide: start a chunk's loads together, then shift the window by one token at a time
        words = registers(chunk * xs.words, u32)
        fill(words, chunk * xs.words, 0)
        while token < end:
            for t in unrolled(chunk):
                xs.fetch(part(words, t * xs.words), mad_wide(x_at, min(i32(token + t), i32(end - 1)), x.token_stride))
            for t in unrolled(chunk):
                for i in unrolled((taps - 1) * vector):
                    window[i] = window[i + vector]
                xs.unpack(part(window, (taps - 1) * vector), part(words, t * xs.words))
                for c in unrolled(vector):
                    value = real(bias_values[c])
                    for tap in unrolled(taps):
                        value += real(weights[c * taps + tap]) * window[tap * vector + c]
                    values[c] = activation(value)
                if i32(token + t) < end:
                    xs.store(mad_wide(y_at, token + t, y.token_stride), values)
            token = i32(token + chunk)

    return convolve_sliding
