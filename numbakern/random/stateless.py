"""Random numbers that are functions of a seed and an index, by Philox4x32-10.

They are plain Python of the kind that compiles, so users' functions call them as they would a helper of their own.
"""

import math
import operator

_WORD = 0xFFFFFFFF
_UNIFORM, _NORMAL = 0, 1
"""A word of the counter, so that the two distributions are independent at the same seed and index."""


def uniform_at(seed: int, index: int) -> float:
    """Number `index` of the stream `seed`: a float64 in [0, 1). The low 64 bits of each integer count.

    >>> round(nk.random.uniform_at(7, 0), 4)
    0.9546
    >>> jitter = nk.elementwise(lambda i: nk.random.uniform_at(7, i))
    >>> print(nk.asnumpy(jitter(nk.asarray([0, 1]))).round(4))
    [0.9546 0.407 ]
    """
    first, second, _, _ = philox(seed, index, _UNIFORM)
    return _fraction(first, second)


def normal_at(seed: int, index: int) -> float:
    """As `uniform_at`, from the standard normal distribution, by the Box-Muller transform.

    >>> round(nk.random.normal_at(7, 0), 4)
    -0.4387
    """
    first, second, third, fourth = philox(seed, index, _NORMAL)
    return math.sqrt(-2 * math.log(1 - _fraction(first, second))) * math.cos(2 * math.pi * _fraction(third, fourth))


def philox(seed: int, index: int, stream: int) -> tuple[int, int, int, int]:
    """Four random words, for the counter (index's low word, its high word, stream, 0)."""
    key_0, key_1 = _words(seed)
    a, b = _words(index)
    c, d = stream & _WORD, 0
    for _ in range(10):
        first, second = 0xD2511F53 * (a & _WORD), 0xCD9E8D57 * (c & _WORD)
        a, b, c, d = (
            (second >> 32 ^ b ^ key_0) & _WORD,
            second & _WORD,
            (first >> 32 ^ d ^ key_1) & _WORD,
            first & _WORD,
        )
        key_0, key_1 = key_0 + 0x9E3779B9 & _WORD, key_1 + 0xBB67AE85 & _WORD
    return a, b, c, d


def _words(value: int) -> tuple[int, int]:
    whole = operator.index(value)
    return whole & _WORD, whole >> 32 & _WORD


def _fraction(high: int, low: int) -> float:
    return ((high & _WORD) << 21 | (low & _WORD) >> 11) * 2.0**-53
