"""Mamba-1's scan and its gradients in NumPy, one token at a time."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.activations import DERIVATIVES, activate
from numbakern.scans.reference import (
    Values,
    gated_output,
    padded,
    run_steps,
    sequence_ranges,
    spread_groups,
    starting_state,
    step_sizes,
    unpadded,
    widened,
    zero_padding,
)
from numbakern.scans.sequence_op import with_state

_CHUNK = 64


def mamba1_scan(
    x: Values,
    dt: Values,
    A: Values,
    B: Values,
    C: Values,
    D: Values | None = None,
    z: Values | None = None,
    dt_bias: Values | None = None,
    initial_state: Values | None = None,
    cu_seqlens: Values | None = None,
    *,
    dt_softplus: bool = False,
    return_state: bool = False,
) -> Any:
    dtype = x.dtype
    x, dt, A, B, C, D, z, dt_bias = widened(dtype, x, dt, A, B, C, D, z, dt_bias)
    y = np.empty_like(x)
    state = starting_state(initial_state, y, A.shape, cu_seqlens)

    def step(h: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        h *= np.exp(delta[..., None] * A)
        h += (delta * x)[..., None] * spread_groups(B, len(A))
        return np.asarray((h * spread_groups(C, len(A))).sum(-1))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    y = zero_padding(gated_output(y, x, D, z), cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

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
    """The states of a chunk of tokens are recomputed from a checkpoint. `fused_bwd.py` has the equations."""
    *floats, initial, cu_seqlens = operands
    dy, x, dt, A, B, C, D, z, dt_bias = widened(dy.dtype, dy, *floats)
    length, (dy, x, dt, B, C, z) = x.shape[1], unpadded(cu_seqlens, dy, x, dt, B, C, z)
    delta = step_sizes(dt, dt_bias, dt_softplus)
    g = dy if z is None else dy * activate("silu", z)
    states, dstates = (starting_state(given, x, A.shape, cu_seqlens) for given in (initial, dfinal))
    y, ddelta_x, ddelta, dA, dB, dC = map(np.zeros_like, (x, x, x, A, B, C))
    groups = B.shape[2] if B.ndim == 4 else 1

    def advanced(h: Values, t: int) -> Values:
        added = (delta[:, t] * x[:, t])[..., None] * spread_groups(B[:, t], len(A))
        return np.asarray(np.exp(delta[:, t, :, None] * A) * h + added)

    def by_group(each_channel: Values) -> Values:
        return each_channel.reshape(len(x), groups, len(A) // groups, A.shape[1]).sum(2).reshape(len(x), *B.shape[2:])

    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        every = itertools.accumulate(range(start, end), advanced, initial=states[rows])
        checkpoints, dh = list(itertools.islice(every, 0, end - start, _CHUNK)), dstates[rows]
        for first in reversed(range(start, end, _CHUNK)):
            tokens = range(first, min(first + _CHUNK, end))
            history = list(itertools.accumulate(tokens, advanced, initial=checkpoints.pop()))
            for t in reversed(tokens):
                h, B_t, C_t = history.pop(), *(spread_groups(each[:, t], len(A)) for each in (B, C))
                dh += g[:, t, :, None] * C_t
                y[:, t], ddelta_x[:, t] = (h * C_t).sum(-1), (dh * B_t).sum(-1)
                dB[:, t], dC[:, t] = by_group(dh * (delta[:, t] * x[:, t])[..., None]), by_group(h * g[:, t, :, None])
                dh *= np.exp(delta[:, t, :, None] * A)
                ddelta[:, t] = (dh * history[-1] * A).sum(-1)
                dA += (dh * history[-1] * delta[:, t, :, None]).sum(0)

    skip = 0 if D is None else D
    ddt = (ddelta + ddelta_x * x) * (-np.expm1(-delta) if dt_softplus else 1)
    dz = None if z is None else dy * (y + skip * x) * DERIVATIVES["silu"](z)
    dD, dbias, each_token = (g * x).sum((0, 1)), ddt.sum((0, 1)), (ddelta_x * delta + skip * g, ddt, dB, dC, dz)
    dx, ddt, dB, dC, dz = (None if each is None else padded(each, length) for each in each_token)
    return Gradients(dx, ddt, dA, dB, dC, dD, dz, dbias, dstates)
