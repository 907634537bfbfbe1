"""A draw in NumPy, from the words of its own Philox. `philox.py` has the equations."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.integers import next_power_of_two
from numbakern.base.locks import new_lock
from numbakern.compiler import host
from numbakern.random.params import QUARTER_ANGLE, WORDS_PER_COUNTER, Draw, on_circle

Values = NDArray[Any]

_ELEMENTS_PER_BLOCK = 1 << 15
_LOW_HALF = 2**32 - 1
_reserving = new_lock()


def draw_on_host(position: Values, *, draw: Draw, shape: tuple[int, ...], scalars: Any) -> Values:
    result = np.empty(math.prod(shape), draw.dtype)
    key_0, key_1, shift, scale = np.array(scalars, np.int64).view(np.uint64)  # a `Stream`
    with _reserving:
        counter, skipped = divmod(int(position), WORDS_PER_COUNTER)
        position += draw.words(result.size)
    source = np.random.Philox(key=np.array([key_0, key_1]), counter=counter)
    source.random_raw(skipped)
    for start in range(0, result.size, _ELEMENTS_PER_BLOCK):
        block = result[start : start + _ELEMENTS_PER_BLOCK]
        if draw.distribution == "uniform":
            np.random.Generator(source).random(dtype=draw.dtype, out=block)
        else:
            words = source.random_raw(draw.words(block.size))
            block[:] = _convert(draw, words, shift, scale, result.size >= host.WORTH_COMPILING)[: block.size]
        if draw.scaled:
            block *= scale.view(np.float64)
            block += shift.view(np.float64)
    return result.reshape(shape)


def _convert(draw: Draw, words: Values, shift: Any, scale: Any, compiled: bool) -> Values:
    if draw.distribution.endswith("integers"):
        wide = draw.distribution == "wide_integers"
        if not scale:
            return shift + words[:: 1 + wide]
        if not compiled:
            return shift + (scaled_wide(words[::2], words[1::2], scale) if wide else _scaled(words, scale))
        values = np.empty(len(words) >> wide, np.uint64)
        host.for_each(_scale_pair if wide else _scale_word, len(values), values, words, np.array([shift, scale]))
        return values
    bits = words.view(np.uint32) if draw.dtype.char == "f" else words
    if draw.distribution == "exponential":
        return _exponential(bits)
    if draw.dtype.char == "f":
        angle = bits[1::2].view(np.int32).astype(np.float32) * np.float32(math.pi / 2**31)
        cosine, sine = np.cos(angle), np.sin(angle)
    else:
        cosine, sine = on_circle(bits[1::2].view(np.int64) * QUARTER_ANGLE)
    radius = np.sqrt(2 * _exponential(bits[::2]))
    return np.stack((radius * cosine, radius * sine), -1).reshape(-1)


def _exponential(bits: Values) -> Values:
    if bits.itemsize == 4:
        return 0 - np.log(bits.astype(np.float32) * 2.0**-32 + 2.0**-33)
    return 0 - np.log(1 - (bits >> 11).view(np.int64) * 2.0**-53)


def _scale_word(i: int, values: Any, words: Any, stream: Any) -> None:
    values[i] = np.uint64(stream[0]) + _scaled(np.uint64(words[i]), np.uint64(stream[1]))


def _scale_pair(i: int, values: Any, words: Any, stream: Any) -> None:
    high, low = np.uint64(words[2 * i]), np.uint64(words[2 * i + 1])
    values[i] = np.uint64(stream[0]) + scaled_wide(high, low, np.uint64(stream[1]))


def _scaled(word: Any, scale: Any) -> Any:
    """`word scale >> 64`, for a scale of 1 to 2³², by products of 32-bit numbers, which SIMD has."""
    high, low, factor = word >> 32, word & _LOW_HALF, scale - 1 & _LOW_HALF
    return high * factor + high + (low * factor + low >> 32) >> 32


def argsort_in_place(keys: Values) -> None:
    """Replace uniform 64-bit keys by their stable order. While they are sorted, positions stand in their low bits."""
    mask = np.uint64(next_power_of_two(len(keys)) - 1)
    low, starts = keys.astype(np.min_scalar_type(mask)), range(0, len(keys), _ELEMENTS_PER_BLOCK)
    for start in starts:
        block = keys[start : start + _ELEMENTS_PER_BLOCK]
        block &= ~mask
        block |= np.arange(start, start + len(block), dtype=np.uint64)
    keys.sort()
    blocks = ((start, keys[start : start + _ELEMENTS_PER_BLOCK + 1]) for start in starts)
    pairs = np.concatenate([start + np.flatnonzero(block[1:] ^ block[:-1] <= mask) for start, block in blocks])
    tied = np.union1d(pairs, pairs + 1)
    keys[tied] = keys[tied][np.argsort(keys[tied] & ~mask | low[keys[tied] & mask] & mask, kind="stable")]
    keys &= mask


def first_distinct(draws: Values, population: int, count: int) -> Values:
    """Of draws that are uniform below `population`, and so need no hashing."""
    result, slots = np.empty(count, np.int64), next_power_of_two(min(population, 2 * count))
    host.for_each(_keep_new, 1, result, draws, np.full(slots, -1, np.int32 if population < 2**31 else np.int64))
    return result


def _keep_new(_: int, result: Any, draws: Any, table: Any) -> None:
    """`table` is a set with linear probing."""
    found = 0
    for value in draws:
        if found == len(result):
            break
        slot = value & len(table) - 1
        while (table[slot] != value) & (table[slot] >= 0):
            slot = slot + 1 & len(table) - 1
        result[found] = value
        found += table[slot] < 0
        table[slot] = value


def scaled_wide(high: Any, low: Any, scale: Any) -> Any:
    """`(high 2⁶⁴ + low) scale >> 128`, for arrays of uint64 on the host or on the GPU."""
    middle = high * scale
    return _high_half(high, scale) + (middle + _high_half(low, scale) < middle)


def _high_half(a: Any, b: Any) -> Any:
    """Of the product of two uint64."""
    a_0, a_1, b_0, b_1 = a & _LOW_HALF, a >> 32, b & _LOW_HALF, b >> 32
    middle = a_1 * b_0 + (a_0 * b_0 >> 32)
    return a_1 * b_1 + (middle >> 32) + ((middle & _LOW_HALF) + a_0 * b_1 >> 32)
