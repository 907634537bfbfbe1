"""Filling an array from Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011), with the words in NumPy's order:

    word[w] = philox(key, counter = w // 4 + 1)[w % 4]

A draw starts at the word where the last one stopped, which need not be a counter's first. So a block makes 4096
words in shared memory, and then each thread turns pairs of them into vectors of the result. All warps have the
same role. For a word w, or in float32 for each of its halves, with u = w / 2⁶⁴:

    uniform       shift + scale u, with u cut to the digits of the dtype
    exponential   -scale log(1 - u)
    normal        shift + scale √(-2 log(1 - u₁)) (cos, sin)(2π u₂), the Box-Muller transform
    integers      shift + ⌊scale u⌋, where u has 128 bits if scale is over 2³². No value is favoured by more than 2⁻³²

Its speed is that of the integer multiplier rather than of the memory: 32 bytes take 68 products of 32 by 32 bits.
On cards with fast float64, that unit helps with half of them.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    f32,
    f64,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    u64,
    unrolled,
)
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx import arithmetic, exact
from numbakern.ptx.arithmetic import HIGH_WORD_OF_2_TO_52, add_128, mul_hi_64, multiplier_by_fma, opaque
from numbakern.random import params
from numbakern.random.params import (
    LAYOUT,
    QUARTER_ANGLE,
    TILE_COUNTERS,
    TILE_PAIRS,
    WORDS_PER_COUNTER,
    PhiloxConfig,
    Stream,
)
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_MULTIPLIERS = 0xD2E7470EE14C6C93, 0xCA5A826395121157
_WEYL_0, _WEYL_1 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBB67AE8584CAA73B)
_ROUNDS, _WORD_BYTES, _ONE_IN_64_BITS = 10, 8, 2.0**-64
_PAIR_BYTES = 2 * _WORD_BYTES
_POSITION = Elements(dtypes.INT64)
smem = SharedMemory(LAYOUT)
_STAGED_WORD, _STAGED_COUNTER = Elements(dtypes.INT64, 1, "shared"), Elements(dtypes.INT64, WORDS_PER_COUNTER, "shared")

_on_circle = device(params.on_circle)


def _as_int64(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _multiplier(constant: int) -> Any:
    """What `multiplier_by_fma` gives, in integers alone."""
    signed = _as_int64(constant)

    @device
    def multiply(a: int, prefix: int) -> tuple[int, int, int]:
        high, low = _multiply(signed, a)
        return high, low, prefix

    return multiply


def _rounds(fast_float64: bool) -> Any:
    multiply_0, multiply_1 = map(multiplier_by_fma if fast_float64 else _multiplier, _MULTIPLIERS)

    @device
    def philox(words: Registers, high_0: int, low_0: int, key_0: int, key_1: int) -> None:
        """For a counter whose upper three words are 0, given the first round's one product."""
        a, b, c, d = key_0, i64(0), high_0 ^ key_1, low_0
        prefix_a, prefix_c = HIGH_WORD_OF_2_TO_52, HIGH_WORD_OF_2_TO_52
        for i in unrolled(_ROUNDS - 1):
            key_0, key_1 = i64(u64(key_0) + _WEYL_0), i64(u64(key_1) + _WEYL_1)
            high_0, low_0, prefix_0 = multiply_0(a, prefix_a)
            high_1, low_1, prefix_1 = multiply_1(c, prefix_c)
            a, b, c, d = high_1 ^ b ^ key_0, low_1, high_0 ^ d ^ key_1, low_0
            prefix_a, prefix_c = prefix_1, prefix_0 if i else HIGH_WORD_OF_2_TO_52  # all counters share the first
        words[0], words[1], words[2], words[3] = a, b, c, d

    return philox


@device
def _multiply(a: int, b: int) -> tuple[int, int]:
    """The high and low halves of an unsigned product."""
    return mul_hi_64(a, b), i64(u64(a) * u64(b))


@device
def _fraction(word: int) -> float:
    return f64(u64(word & -2048)) * _ONE_IN_64_BITS


def _floats(distribution: str) -> Any:
    """`convert(values, pair of words, stream)`, for float32, which has no shift or scale."""
    is_uniform, is_normal = distribution == "uniform", distribution == "normal"

    @device
    def exponential(half: int) -> float:
        return f32(0) - math.log(f32(half) * f32(2.0**-32) + f32(2.0**-33))

    @device
    def convert(values: Registers, words: Registers, stream: Stream) -> None:
        halves = reinterpret(words, u32)
        if is_normal:
            for j in unrolled(2):
                radius = arithmetic.sqrt(f32(2) * exponential(halves[2 * j]))
                angle = f32(i32(halves[2 * j + 1])) * f32(math.pi / 2**31)
                values[2 * j], values[2 * j + 1] = radius * arithmetic.cos(angle), radius * arithmetic.sin(angle)
        else:
            for j in unrolled(4):
                values[j] = f32(u32(halves[j] >> u32(8))) * f32(2.0**-24) if is_uniform else exponential(halves[j])

    return convert


def _doubles(distribution: str, scaled: bool) -> Any:
    is_uniform, is_normal = distribution == "uniform", distribution == "normal"

    @device
    def exponential(word: int) -> float:
        return 0 - math.log(1 - _fraction(word))

    @device
    def convert(values: Registers, words: Registers, stream: Stream) -> None:
        if is_normal:
            radius, (cosine, sine) = math.sqrt(2 * exponential(words[0])), _on_circle(f64(words[1]) * QUARTER_ANGLE)
            values[0], values[1] = radius * cosine, radius * sine
        else:
            for j in unrolled(2):
                values[j] = _fraction(words[j]) if is_uniform else exponential(words[j])
        for j in unrolled(2 * scaled):  # rounded twice, as NumPy's are
            values[j] = reinterpret(stream.shift, f64) + exact.multiply_float64(
                reinterpret(stream.scale, f64), values[j]
            )

    return convert


@device
def _integers(values: Registers, words: Registers, stream: Stream) -> None:
    """Here and for wide integers, a scale of 0 stands for 2⁶⁴."""
    for j in unrolled(2):
        values[j] = u64(stream.shift) + u64(mul_hi_64(words[j], stream.scale) if stream.scale else words[j])


@device
def _wide_integers(values: Registers, words: Registers, stream: Stream) -> None:
    high, low = _multiply(words[0], stream.scale)
    carry = u64(low) + u64(mul_hi_64(words[1], stream.scale)) < u64(low)
    values[0] = u64(stream.shift) + (u64(high) + u64(carry) if stream.scale else u64(words[0]))


def build_reserve(config: None) -> Any:
    @cuda.jit(launch_bounds=1)
    def reserve(position: Address, start: Address, words: I64) -> None:
        """Take the stream's next words for a draw, whose blocks then need not agree on who is last to read."""
        first = _POSITION.read(position)
        _POSITION.write(start, first)
        _POSITION.write(position, first + words)

    return reserve


def build(config: PhiloxConfig) -> Any:
    draw, threads, philox = config.draw, config.threads, _rounds(config.fast_float64)
    counters_per_thread, multiplier = TILE_COUNTERS // threads, _as_int64(_MULTIPLIERS[0])
    step_high, step_low = map(_as_int64, divmod(threads * _MULTIPLIERS[0], 2**64))
    per_pair, out_vec = draw.per_pair, Elements(draw.dtype, draw.per_pair)
    convert = {"integers": _integers, "wide_integers": _wide_integers}.get(draw.distribution)
    if convert is None:
        convert = _floats(draw.distribution) if draw.dtype.char == "f" else _doubles(draw.distribution, draw.scaled)

    @device
    def convert_pair(values: Registers, address: int, stream: Stream) -> None:
        words = registers(2, i64)
        for j in unrolled(2):
            _STAGED_WORD.load(part(words, j), address + j * _WORD_BYTES)
        convert(values, words, stream)

    @cuda.jit(launch_bounds=threads)
    def fill(out: Address, size: I64, start: Address, stream: Stream) -> None:
        # Make the words of the counters that the tile touches. The first round's product goes up by a constant
        first_pair, tid = i64(cuda.blockIdx.x) * TILE_PAIRS, i32(cuda.threadIdx.x)
        first_word, words = _POSITION.read(start) + 2 * first_pair, registers(WORDS_PER_COUNTER, i64)
        high, low = _multiply(multiplier, (first_word >> 2) + 1 + tid)
        for i in unrolled(counters_per_thread):
            philox(words, high, low, stream.key_0, stream.key_1)
            _STAGED_COUNTER.store(smem.counters(tid + i * threads), words)
            high, low = add_128(high, low, step_high, step_low)
        cuda.syncthreads()

        # Turn pairs of words into vectors, and store them
        staged, values = i32(smem.counters(0) + (first_word & 3) * _WORD_BYTES), registers(per_pair, out_vec.value)
        count, tile = i32(min(size - first_pair * per_pair, TILE_PAIRS * per_pair)), out + first_pair * out_vec.nbytes
        if count == TILE_PAIRS * per_pair:
            source, target = i32(staged + tid * _PAIR_BYTES), opaque(tile + tid * out_vec.nbytes)
            for i in unrolled(2 * counters_per_thread):
                if (i + 1) * threads <= TILE_PAIRS or tid < TILE_PAIRS - i * threads:
                    convert_pair(values, source + i * threads * _PAIR_BYTES, stream)
                    out_vec.store(target + i * threads * out_vec.nbytes, values)
        else:  # the last tile, which may end inside a vector
            pair = tid
            while pair * per_pair < count:
                convert_pair(values, staged + pair * _PAIR_BYTES, stream)
                for j in unrolled(per_pair):
                    if pair * per_pair + j < count:
                        out_vec.write(tile + pair * out_vec.nbytes + j * out_vec.size, values[j])
                pair = i32(pair + threads)

    return fill
