"""Large random inputs, made quickly: a block from the host is repeated on the device."""

import functools
import math
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.call.creation import asarray, empty
from numbakern.runtime.array import Array

PERIOD = 262_139
"""A prime, so that the rows of a matrix do not repeat until there are this many."""


@functools.lru_cache(maxsize=32)  # the tuner dry-runs a case once for each candidate
def _block(size: int, dtype: DType, uniform: bool, scale: float, shift: float, seed: int) -> NDArray[Any]:
    generator = np.random.default_rng(seed)
    values = shift + scale * (generator.random(size) if uniform else generator.standard_normal(size))
    return (np.floor(values) if dtype.kind in "iub" else values).astype(dtype)


def random_array(shape: tuple[int, ...], dtype: DType, uniform: bool, scale: float, shift: float, seed: int) -> Array:
    """`shift + scale * draws`, which are standard normal or in [0, 1). Integers are rounded down."""
    size = math.prod(shape)
    block = asarray(_block(min(size, PERIOD), dtype, uniform, scale, shift, seed))
    if size <= PERIOD:
        return block.reshape(shape)
    repeated = empty((ceil_div(size, PERIOD), PERIOD), dtype)
    repeated[...] = block
    return repeated.reshape(-1)[:size].reshape(shape)


def log_uniform(draw: random.Random, least: int, most: int, step: int = 1) -> int:
    """A multiple of `step`. It uses only `random()`, whose sequence Python keeps from version to version."""
    return step * round(least * (most / least) ** draw.random() / step)
