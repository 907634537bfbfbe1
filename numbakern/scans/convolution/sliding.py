"""The convolution with its taps and its window in registers. A thread slides along time over a few channels."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide_wide, mad_wide
from numbakern.scans.convolution.plans import THREADS, Filter, SlidingConfig
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import token_at
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, fill


def build(variant: tuple[Filter, SlidingConfig, int]) -> Any:
    kind, config, taps = variant
    run, chunk, real = config.run, config.chunk, kind.working.type
    xs, tap_runs, biases = Elements(kind.x, run), Elements(kind.weight, run), Elements(kind.bias, run)
    activation = activation_function(kind.activation, kind.working)

    @cuda.jit(launch_bounds=(THREADS, 2))
    def convolve_sliding(
        y: TokenTensor,
        x: TokenTensor,
        weight: Address,
        bias: Address,
        length: I32,
        span: I32,
        pieces: I32,
        runs: I32,
        total: I64,
    ) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= total:
            return
        rest, own = divide_wide(index, runs)
        batch, piece = divide_wide(rest, pieces)
        token, channel = i32(piece * span), own * run
        end = i32(min(token + span, length))
        reading, writing = token_at(x, batch, 0, 0, channel), token_at(y, batch, 0, 0, channel)

        weights, offsets = registers(run * taps, tap_runs.value), registers(run, biases.value)
        window, values = registers(taps * run, real), registers(run, real)
        for i in unrolled(taps):
            tap_runs.load(part(weights, i * run), weight + (channel * taps + i * run) * tap_runs.size)
        fill(offsets, run, 0)
        if bias:
            biases.load(offsets, bias + channel * biases.size)
        for tap in unrolled(taps - 1):
            earlier = i32(token - taps + 1 + tap)
            xs.load(values, mad_wide(reading, max(earlier, i32(0)), x.token_stride))
            for c in unrolled(run):
                window[(tap + 1) * run + c] = values[c] if earlier >= 0 else real(0)

        words = registers(chunk * xs.words, u32)
        fill(words, chunk * xs.words, 0)
        while token < end:
            for t in unrolled(chunk):
                xs.fetch(
                    part(words, t * xs.words), mad_wide(reading, min(i32(token + t), i32(end - 1)), x.token_stride)
                )
            for t in unrolled(chunk):
                for i in unrolled((taps - 1) * run):
                    window[i] = window[i + run]
                xs.unpack(part(window, (taps - 1) * run), part(words, t * xs.words))
                for c in unrolled(run):
                    value = real(offsets[c])
                    for tap in unrolled(taps):
                        value += real(weights[c * taps + tap]) * window[tap * run + c]
                    values[c] = activation(value)
                if i32(token + t) < end:
                    xs.store(mad_wide(writing, token + t, y.token_stride), values)
            token = i32(token + chunk)

    return convolve_sliding
