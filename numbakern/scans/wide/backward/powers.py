"""Carrying a value, and its derivative by the decay, over many tokens."""

import math

from numbakern.compiler.language import device


@device
def power_and_slope(decay: float, tokens: float, one: float) -> tuple[float, float]:
    """`decay ** tokens` and its derivative, with no division, so that a decay may be 0."""
    if tokens < one:
        return one, one - one
    short = math.pow(decay, tokens - one)
    return short * decay, short * tokens
