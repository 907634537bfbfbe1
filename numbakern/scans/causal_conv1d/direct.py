"""The depthwise causal convolution as it is defined, for any number of taps K.

    y[t, c] = activation(bias[c] + sum_j weight[c, j] * x[t - K + 1 + j, c]),    x[-K + 1 : 0] = the initial state

`channel_threads` threads take turns at the first `tokens` of one channel of one sequence. It alone knows of states and
of `cu_seqlens`, so it is the one-token step, and it redoes the first tokens of each sequence after the sliding kernel.
In a pool, one thread has the channel, and shifts its state in place from the oldest token on.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import device, i32
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.causal_conv1d.plans import THREADS, Filter
from numbakern.scans.slots import Pool
from numbakern.scans.slots_device import slot_of
from numbakern.scans.varlen import TokenTensor, Varlen
from numbakern.scans.varlen_device import check_and_pad, sequence_bounds, token_at
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements


def build(compiled: tuple[Filter, DType | None]) -> Any:
    traits, pool_dtype = compiled
    pooled = pool_dtype is not None
    xs, weights, biases, states = map(Elements, (traits.x, traits.weight, traits.bias, pool_dtype or traits.working))
    real, activation = traits.working.type, activation_function(traits.activation, traits.working)

    @device
    def value_at(first: int, stride: int, history: int, pitch: int, token: int) -> float:
        """Tokens before the first come from the initial state, which ends at `history`, or else are zero."""
        if token >= 0:
            return xs.read(first + token * stride)
        return real(states.read(history + token * pitch)) if history else real(0)

    @cuda.jit(launch_bounds=THREADS)
    def convolve_directly(
        y: TokenTensor,
        x: TokenTensor,
        weight: Address,
        bias: Address,
        initial: Address,
        final: Address,
        varlen: Varlen,
        channels: I32,
        taps: I32,
        tokens: I32,
        channel_threads: I32,
        threads: I64,
        pool: Pool,
    ) -> None:
        check_and_pad(varlen)

        # Find the thread's sequence and channel
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= threads:
            return
        rest, channel = divide_wide(index, channels)
        sequence, rank = divide_wide(rest, channel_threads)
        batch, start, length = sequence_bounds(varlen, sequence)

        first, pitch = token_at(x, batch, start, 0, channel), channels * states.size
        state = sequence * (taps - 1) * pitch + channel * states.size
        if pooled:
            slot = slot_of(pool.slots, sequence)
            if slot < 0:
                return
            state = slot * pool.stride + channel * states.size
        history = initial + state + (taps - 1) * pitch if initial else 0

        # Convolve the thread's tokens
        token = rank
        while token < min(tokens, length):
            result = real(biases.read(bias + channel * biases.size)) if bias else real(0)
            for tap in range(taps):
                factor = real(weights.read(weight + (channel * taps + tap) * weights.size))
                result += factor * value_at(first, x.token_stride, history, pitch, i32(token - taps + 1 + tap))
            xs.write(token_at(y, batch, start + token, 0, channel), activation(result))
            token += channel_threads

        # Store the last K - 1 tokens as the final state
        row = rank
        while final and row < taps - 1:
            value = value_at(first, x.token_stride, history, pitch, i32(length - taps + 1 + row))
            states.write(final + state + row * pitch, value)
            row += channel_threads

    return convolve_directly
