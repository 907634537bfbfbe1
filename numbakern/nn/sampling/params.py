"""What `sample`'s reference, plan and kernel share: the definition of a token's weight, and the kernel's parameters.

    weight = ⌊2^(t + bits)⌋,    t = (logit - largest logit) * log2(e) / temperature

Weights are integers, so their sums are exact in any order. 2^t is taken in float32, by operations that round alike
everywhere: `2^round(t)` times a polynomial of `t - round(t)`. So every back end draws the same token.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from numbakern.arrays.sort.params import Order
from numbakern.base import dtypes
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import F32, F64, I32, Address, Tensor1, Tensor2
from numbakern.tiles.group_shape import PARTIAL_BYTES

EXP2_POLYNOMIAL = tuple(np.array([1.3264730e-3, 9.6715130e-3, 5.5507336e-2, 0.24022242, 0.69314700, 1], np.float32))
"""2^f from -½ to ½, within 10⁻⁷, highest power first."""
LEAST_EXPONENT: Any = np.float32(-64)
"""A lower t, whose weight is 0 too, is raised to this."""
LOG2_E = math.log2(math.e)
LARGEST_FACTOR = float(np.finfo(np.float32).max)
"""The limit on `log2(e) / temperature`."""


def top_weight(vocabulary: int) -> float:
    """2^bits, the weight of the likeliest token. No row's sum reaches 2⁶²."""
    return 2.0 ** min(40, 62 - vocabulary.bit_length())


class Rule(NamedTuple):
    """A value for each row, which may be from 0 to `most`."""

    name: str
    neutral: float
    most: float
    expected: str

    @property
    def message(self) -> str:
        return f"{self.name} is out of range in row {{value}}; expected {self.expected}"


UNIFORM, TEMPERATURE, TOP_K, TOP_P, MIN_P = range(5)
RULES = (
    Rule("uniform", 0, 1, "a number from 0 to 1"),
    Rule("temperature", 1, sys.float_info.max, "a finite number that is not negative"),
    Rule("top_k", 0, math.inf, "a count of tokens, or 0 for all of them"),
    Rule("top_p", 1, 1, "a number from 0 to 1"),
    Rule("min_p", 0, 1, "a number from 0 to 1"),
)
NO_DISTRIBUTION = "logits has a NaN, or nothing but -inf, in row {value}; expected some token that can be drawn"

THREADS = TILE = 512
"""A tile is the logits that a warp takes at once."""
DIGIT_BITS = 11
BINS = 1 << DIGIT_BITS
LAYOUT = SharedLayout(partials=2 * PARTIAL_BYTES * THREADS // 32, broadcast=32, histogram=8 * BINS)
SETTING_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)


def rounds_of(dtype: dtypes.DType) -> int:
    """The digits of a key, each of which takes a round of radix select."""
    return -(-8 * dtype.itemsize // DIGIT_BITS)


class Setting(NamedTuple):
    rows: Tensor1
    kind: I32
    """The place of their dtype in `SETTING_DTYPES`."""
    number: F64
    """It serves every row, if the address of `rows` is 0."""
    fault: Address


class Settings(NamedTuple):
    uniform: Setting
    temperature: Setting
    top_k: Setting
    top_p: Setting
    min_p: Setting


class Scratch(NamedTuple):
    tile_max: Tensor1
    """For each row, the largest key of each tile."""
    tile_sums: Tensor1
    """For each tile of each row, the weight above the threshold, and the count of tokens that are at it."""
    histograms: Tensor2
    selections: Tensor2
    """For each row and each round, its histogram and the `Selection` before it. A row with one block has neither."""


class SampleArguments(NamedTuple):
    logits: Tensor2
    tokens: Address
    settings: Settings
    scratch: Scratch
    order: Order
    vocabulary: I32
    top_weight: F32
    splits: I32
    """The blocks of each row."""
    top_k_rounds: I32
    rounds: I32
    """Those of top-k, and then of top-p."""
    no_distribution: Address
