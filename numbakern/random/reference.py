"""A draw in NumPy, from the words of its own Philox. `philox.py` has the equations."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.locks import new_lock
from numbakern.random.params import QUARTER_ANGLE, WORDS_PER_COUNTER, Draw, on_circle

Values = NDArray[Any]

_ELEMENTS_PER_BLOCK = 1 << 14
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
            block[:] = _convert(draw, words, shift, scale)[: block.size]
        if draw.scaled:
            block *= scale.view(np.float64)
            block += shift.view(np.float64)
    return result.reshape(shape)


def _convert(draw: Draw, words: Values, shift: Any, scale: Any) -> Values:
    if draw.distribution == "integers":
        return shift + ((words >> 32) * scale + ((words & _LOW_HALF) * scale >> 32) >> 32)
    if draw.distribution == "wide_integers":
        return shift + (_scaled_on_host(words[::2], words[1::2], scale) if scale else words[::2])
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


def _scaled_on_host(high: Values, low: Values, scale: Any) -> Values:
    """`scaled_wide`. The low word adds less than `scale` to the middle one, so with a small scale it seldom carries."""
    if scale >> 60:
        return scaled_wide(high, low, scale)
    high = high.copy()
    result, may_carry = _high_half(high, scale), np.flatnonzero(high * scale > ~scale)
    if may_carry.size:
        result[may_carry] = scaled_wide(high[may_carry], low[may_carry], scale)
    return result


def scaled_wide(high: Any, low: Any, scale: Any) -> Any:
    """`(high 2⁶⁴ + low) scale >> 128`, for arrays of uint64 on the host or on the GPU."""
    middle = high * scale
    return _high_half(high, scale) + (middle + _high_half(low, scale) < middle)


def _high_half(a: Any, b: Any) -> Any:
    """Of the product of two uint64."""
    a_0, a_1, b_0, b_1 = a & _LOW_HALF, a >> 32, b & _LOW_HALF, b >> 32
    middle = a_1 * b_0 + (a_0 * b_0 >> 32)
    return a_1 * b_1 + (middle >> 32) + ((middle & _LOW_HALF) + a_0 * b_1 >> 32)
