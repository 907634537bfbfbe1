"""What the plan, the kernel and the reference of a draw all read. Nothing here imports Numba."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.compiler.parameters import I64

WORDS_PER_COUNTER, TILE_COUNTERS = 4, 1024
TILE_PAIRS = TILE_COUNTERS * WORDS_PER_COUNTER // 2 - 8
"""A tile may start at any word of a counter, so it uses fewer than it makes. Its results still start on 128 bytes."""
LAYOUT = SharedLayout(counters=Repeated(TILE_COUNTERS, 8 * WORDS_PER_COUNTER))


@dataclass(frozen=True)
class Draw:
    """Each pair of 64-bit words of the stream becomes `per_pair` neighbouring elements."""

    distribution: str
    """One of "uniform", "normal", "exponential", "integers", or "wide_integers" for a range of more than 2³²."""
    dtype: DType
    scaled: bool = False
    """Whether a float64 takes the stream's shift and scale."""

    @property
    def per_pair(self) -> int:
        return 1 if self.distribution == "wide_integers" else 4 if self.dtype.char == "f" else 2

    def words(self, size: int) -> int:
        """What `size` elements take from the stream. Uniform doubles take a word each, as NumPy's do."""
        return size if self.distribution == "uniform" and self.per_pair == 2 else 2 * -(-size // self.per_pair)


@dataclass(frozen=True)
class PhiloxConfig:
    draw: Draw
    fast_float64: bool
    """Whether the float64 unit takes half of the products."""

    @property
    def threads(self) -> int:
        """Fewer threads share their set-up among more counters. A float64 logarithm needs more to hide its latency."""
        return 256 if self.draw.dtype.char == "d" and self.draw.distribution != "uniform" else 128


class Stream(NamedTuple):
    """A kernel's parameter, and a call's runtime scalars. `shift` and `scale` are int64, or the bits of float64."""

    key_0: I64
    key_1: I64
    shift: I64
    scale: I64


QUARTER_ANGLE = math.pi / 2**65
"""Times an int64, it is the argument of `on_circle`."""
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(8)))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(9)))


def on_circle(quarter: Any) -> tuple[Any, Any]:
    """The cosine and sine of four times an angle from -π/4 to π/4, within 1e-15, by Taylor series and two doublings."""
    square = quarter * quarter
    sine, cosine = 0.0, 0.0
    for term in _SINE:
        sine = sine * square + term
    for term in _COSINE:
        cosine = cosine * square + term
    sine = sine * quarter
    sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
    return 1 - 2 * sine * sine, 2 * sine * cosine
