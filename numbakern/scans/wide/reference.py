"""The wide-key ops in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.scans.reference import Values, run_steps, starting_state, widened
from numbakern.scans.sequence_op import with_state

_PANEL_ROWS = 256


class Rwkv8State(NamedTuple):
    rho: Any
    """(B, H, L, E)."""
    n: Any
    """(B, H, L)."""


def _prepared(q: Values, v: Values, decay: Values | None) -> tuple[Any, Values, Values, Values, Values]:
    """The result's dtype, the arguments in the working dtype, and room for the result."""
    dtype = dtypes.promote(q.dtype, v.dtype)
    q, v, decay = widened(dtype, q, v, np.ones(q.shape[2]) if decay is None else decay)
    assert decay is not None
    return dtype, q, v, decay, np.empty((*q.shape[:3], v.shape[3]), q.dtype)


def recurrent_attention(
    q: Values,
    v: Values,
    decay: Values | None = None,
    initial_state: Values | None = None,
    cu_seqlens: Values | None = None,
    *,
    return_state: bool = False,
) -> Any:
    dtype, q, v, gamma, y = _prepared(q, v, decay)
    state = starting_state(initial_state, y, (*q.shape[2:], v.shape[3]), cu_seqlens)

    def step(rho: Values, q: Values, v: Values) -> Values:
        read = (q[:, :, None] @ rho)[:, :, 0]
        rho += q[..., None] * v[:, :, None]
        rho *= gamma[:, None, None]
        return np.asarray(read)

    run_steps(step, y, [state], [q, v], cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


def dense_causal_attention(q: Values, v: Values, decay: Values | None = None) -> Values:
    dtype, q, v, gamma, y = _prepared(q, v, decay)
    q, v = q.swapaxes(1, 2), v.swapaxes(1, 2)
    for first in range(0, y.shape[1], _PANEL_ROWS):
        end = min(first + _PANEL_ROWS, y.shape[1])
        lag = np.arange(first, end)[:, None] - np.arange(end)
        weights = gamma[:, None, None] ** np.maximum(lag, 0).astype(gamma.dtype)
        scores = np.where(lag > 0, q[:, :, first:end] @ q[:, :, :end].mT * weights, 0)
        y[:, first:end] = (scores @ v[:, :, :end]).swapaxes(1, 2)
    # Zero times a later value, or a power of the decay, may have left a NaN where the recurrence has none.
    if not np.isfinite(y[:, -1:]).all():
        y = recurrent_attention(q.swapaxes(1, 2), v.swapaxes(1, 2), gamma)
    return y.astype(dtype)


def rwkv8(
    q: Values,
    v: Values,
    decay: Values,
    initial_rho: Values | None = None,
    initial_n: Values | None = None,
    cu_seqlens: Values | None = None,
    *,
    eps: float = 1e-6,
    return_state: bool = False,
) -> Any:
    dtype, q, v, decay, y = _prepared(q, v, decay)
    state = Rwkv8State(
        starting_state(initial_rho, y, (*q.shape[2:], v.shape[3]), cu_seqlens),
        starting_state(initial_n, y, q.shape[2:], cu_seqlens),
    )

    def step(rho: Values, n: Values, q: Values, v: Values) -> Values:
        weights = q / (q.sum(-1, keepdims=True) + eps) / (n + eps)
        read = (weights[:, :, None] @ rho)[:, :, 0]
        rho[...] = decay[..., None] * rho + q[..., None] * v[:, :, None]
        n[...] = decay * n + q
        return np.asarray(read)

    run_steps(step, y, state, [q, v], cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)
