"""Mamba-2, Mamba-3 and linear attention in NumPy, one token at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.scans.recurrent.queries import scale_for
from numbakern.scans.reference import (
    Values,
    gated_output,
    run_steps,
    spread_groups,
    starting_state,
    step_sizes,
    widened,
    zero_padding,
)
from numbakern.scans.sequence_op import with_state


class Mamba3State(NamedTuple):
    """What `mamba3_scan` carries from one call to the next. It has a row for each sequence."""

    phase: Any
    """(B, H, R): φ, from 0 to 2π."""
    matrix: Any
    """(B, H, P, N): S."""
    last_k: Any
    """(B, H, N): the last token's B, rotated."""
    last_x: Any
    """(B, H, P)."""


def outer(rows: Values, columns: Values) -> Values:
    return rows[..., None] * columns[..., None, :]


def mamba2_scan(x: Values, *operands: Any, dt_softplus: bool, return_state: bool) -> Any:
    *given, initial_state, cu_seqlens = operands
    x, dt, A, B, C, D, z, dt_bias = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    state = starting_state(initial_state, y, (*x.shape[2:], B.shape[-1]), cu_seqlens)

    def step(S: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        S *= np.exp(delta * A)[..., None, None]
        S += outer(delta[..., None] * x, spread_groups(B, heads))
        return np.matvec(S, spread_groups(C, heads))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def _rotated(keys: Values, phase: Values) -> Values:
    result, end = keys.copy(), 2 * phase.shape[-1]
    first, second = keys[..., 0:end:2], keys[..., 1:end:2]
    result[..., 0:end:2] = first * np.cos(phase) - second * np.sin(phase)
    result[..., 1:end:2] = first * np.sin(phase) + second * np.cos(phase)
    return result


def mamba3_rows(x: Any, B: Any, angles: Any) -> Mamba3State:
    """The shapes of one sequence's state."""
    (heads, values), keys = x.shape[2:], B.shape[-1]
    return Mamba3State((heads, angles.shape[3]), (heads, values, keys), (heads, keys), (heads, values))


def mamba3_scan(x: Values, *operands: Any, return_state: bool) -> Any:
    *given, cu_seqlens = operands
    x, dt, A, B, C, trapezoid, angles, D, z, *initial = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    rows = mamba3_rows(x, B, angles)
    state = Mamba3State(*(starting_state(part, y, row, cu_seqlens) for part, row in zip(initial, rows, strict=True)))

    def step(phase: Values, S: Values, last_k: Values, last_x: Values, *token: Values) -> Values:
        x, delta, A, B, C, blend, angles = token
        phase[...] = (phase + angles * delta[..., None]) % math.tau
        k, q = _rotated(spread_groups(B, heads), phase), _rotated(spread_groups(C, heads), phase)
        S += outer(((1 - blend) * delta)[..., None] * last_x, last_k)
        S *= np.exp(delta * A)[..., None, None]
        S += outer((blend * delta)[..., None] * x, k)
        last_k[...], last_x[...] = k, x
        return np.matvec(S, q)

    run_steps(step, y, state, [x, dt, np.broadcast_to(A, dt.shape), B, C, trapezoid, angles], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def linear_attention(q: Values, k: Values, v: Values, *operands: Any, scale: float | None, return_state: bool) -> Any:
    log_decay, initial_state, cu_seqlens = operands
    q, k, v, log_decay = widened(dtypes.promote(q.dtype, k.dtype, v.dtype), q, k, v, log_decay)
    heads, keys, y = v.shape[2], k.shape[3], np.zeros_like(v)
    state = starting_state(initial_state, y, (heads, keys, v.shape[3]), cu_seqlens)
    if log_decay is not None and log_decay.ndim < 4:
        log_decay = np.broadcast_to(log_decay, v.shape[:3])[..., None]

    def step(S: Values, q: Values, k: Values, v: Values, log_decay: Values | None) -> Values:
        if log_decay is not None:
            S *= np.exp(log_decay)[..., None]
        S += outer(spread_groups(k, heads), v)
        return scale_for(scale, keys) * np.vecmat(spread_groups(q, heads), S)

    run_steps(step, y, [state], [q, k, v, log_decay], cu_seqlens)
    return with_state(y, state, return_state)
