"""Mamba-1's gradients in NumPy. The states of a chunk of tokens are found again from the one before it.

With a = exp(ΔA), the state's cotangent at a token is `G = g C + (a G)[next token]`, where g is dy through the gate.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.activations import SLOPES, activate
from numbakern.scans.reference import (
    Values,
    padded,
    sequence_ranges,
    spread_groups,
    starting_state,
    step_sizes,
    unpadded,
    widened,
)

_CHUNK = 64


class Gradients(NamedTuple):
    """None where there is no such argument."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    dt_bias: Any
    initial_state: Any


def gradients(dy: Values, dfinal: Values | None, *operands: Any, dt_softplus: bool) -> Gradients:
    *floats, initial, cu_seqlens = operands
    dy, x, dt, A, B, C, D, z, dt_bias = widened(dy.dtype, dy, *floats)
    length, (dy, x, dt, B, C, z) = x.shape[1], unpadded(cu_seqlens, dy, x, dt, B, C, z)
    delta = step_sizes(dt, dt_bias, dt_softplus)
    g = dy if z is None else dy * activate("silu", z)
    states, adjoints = (starting_state(given, x, A.shape, cu_seqlens) for given in (initial, dfinal))
    y, dweight, ddelta, dA, dB, dC = map(np.zeros_like, (x, x, x, A, B, C))
    groups = B.shape[2] if B.ndim == 4 else 1

    def advanced(h: Values, t: int) -> Values:
        added = (delta[:, t] * x[:, t])[..., None] * spread_groups(B[:, t], len(A))
        return np.asarray(np.exp(delta[:, t, :, None] * A) * h + added)

    def by_group(each_channel: Values) -> Values:
        return each_channel.reshape(len(x), groups, len(A) // groups, A.shape[1]).sum(2).reshape(len(x), *B.shape[2:])

    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        every = itertools.accumulate(range(start, end), advanced, initial=states[rows])
        checkpoints, G = list(itertools.islice(every, 0, end - start, _CHUNK)), adjoints[rows]
        for first in reversed(range(start, end, _CHUNK)):
            tokens = range(first, min(first + _CHUNK, end))
            history = list(itertools.accumulate(tokens, advanced, initial=checkpoints.pop()))
            for t in reversed(tokens):
                h, own_B, own_C = history.pop(), *(spread_groups(each[:, t], len(A)) for each in (B, C))
                G += g[:, t, :, None] * own_C
                y[:, t], dweight[:, t] = (h * own_C).sum(-1), (G * own_B).sum(-1)
                dB[:, t], dC[:, t] = by_group(G * (delta[:, t] * x[:, t])[..., None]), by_group(h * g[:, t, :, None])
                G *= np.exp(delta[:, t, :, None] * A)
                ddelta[:, t] = (G * history[-1] * A).sum(-1)
                dA += (G * history[-1] * delta[:, t, :, None]).sum(0)

    skip = 0 if D is None else D
    ddt = (ddelta + dweight * x) * (-np.expm1(-delta) if dt_softplus else 1)
    dz = None if z is None else dy * (y + skip * x) * SLOPES["silu"](z)
    dD, dbias, each_token = (g * x).sum((0, 1)), ddt.sum((0, 1)), (dweight * delta + skip * g, ddt, dB, dC, dz)
    dx, ddt, dB, dC, dz = (None if each is None else padded(each, length) for each in each_token)
    return Gradients(dx, ddt, dA, dB, dC, dD, dz, dbias, adjoints)
