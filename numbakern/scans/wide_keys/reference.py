"""The wide-key ops and their gradients in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.scans.reference import Values, padded, run_steps, run_steps_backward, starting_state, unpadded, widened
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
        decays = gamma[:, None, None] ** np.maximum(lag, 0).astype(gamma.dtype)
        scores = np.where(lag > 0, q[:, :, first:end] @ q[:, :, :end].mT * decays, 0)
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
        w = q / (q.sum(-1, keepdims=True) + eps) / (n + eps)
        read = (w[:, :, None] @ rho)[:, :, 0]
        rho[...] = decay[..., None] * rho + q[..., None] * v[:, :, None]
        n[...] = decay * n + q
        return np.asarray(read)

    run_steps(step, y, state, [q, v], cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

    q: Any
    v: Any
    decay: Any
    rho: Any
    n: Any


def gradients(
    dy: Values,
    drho: Values | None,
    dn: Values | None,
    q: Values,
    v: Values,
    decay: Values | None,
    rho: Values | None,
    n: Values | None,
    cu_seqlens: Values | None,
    *,
    eps: float | None,
    **_: bool,
) -> Gradients:
    """`plans_bwd.py` derives them."""
    dy, q, v, d = widened(dy.dtype, dy, q, v, np.ones(q.shape[2]) if decay is None else decay)
    length, row, (dy, q, v) = q.shape[1], q.shape[2:], unpadded(cu_seqlens, dy, q, v)
    state, dstate = (starting_state(given, dy, (*row, v.shape[3]), cu_seqlens) for given in (rho, drho))
    if eps is None:
        dw, dk, dv, dd = _recurrence(q, q, v, dy, d[:, None], d[:, None], state, dstate, cu_seqlens)
        # γ is also the gain of what is written, and `dk` and `dv` are those of the products with it.
        dgamma = dd.sum((0, 2)) + (q * dk).sum((0, 1, 3))
        dq, dv = (padded(x, length) for x in (dw + d[:, None] * dk, _like_values(d[:, None] * dv, v)))
        return Gradients(dq, dv, dgamma, dstate, None)

    def n_step(n: Values, q: Values) -> Values:
        before = n.copy()
        n[...] = d * n + q
        return before

    def n_backward_step(dn: Values, dn_t: Values) -> Values:
        after = dn.copy()
        dn[...] = d * dn + dn_t
        return after

    counts, dcounts = np.empty_like(q), np.empty_like(q)
    n, dn = (starting_state(given, dy, row, cu_seqlens) for given in (n, dn))
    run_steps(n_step, counts, [n], [q], cu_seqlens)
    row_sums = q.sum(-1, keepdims=True) + eps
    w = q / row_sums / (counts + eps)
    dw, dk, dv, dd = _recurrence(w, q, v, dy, d, np.ones_like(d), state, dstate, cu_seqlens)
    run_steps_backward(n_backward_step, dcounts, [dn], [-dw * w / (counts + eps)], cu_seqlens)
    dq = dk + dcounts + (dw / (counts + eps) - (dw * w).sum(-1, keepdims=True)) / row_sums
    dq, dv = (padded(x, length) for x in (dq, _like_values(dv, v)))
    return Gradients(dq, dv, dd.sum(0) + (dcounts * counts).sum((0, 1)), dstate, dn)


def _like_values(dv: Values, v: Values) -> Values:
    return dv if dv.shape == v.shape else dv.sum(2, keepdims=True)


def _recurrence(
    w: Values,
    k: Values,
    v: Values,
    dy: Values,
    d: Values,
    gain: Values,
    state: Values,
    dstate: Values,
    cu_seqlens: Values | None,
) -> tuple[Values, Values, Values, Values]:
    """The gradients of w, of k and v before the gain, and each sequence's of d. `dstate` becomes the initial one."""
    dw, dk, dv = np.empty_like(k), np.empty_like(k), np.empty_like(dy)
    tangent, dd = np.zeros_like(state), np.zeros(state.shape[:3], state.dtype)

    def forward_step(rho: Values, sigma: Values, dd: Values, w: Values, k: Values, v: Values, dy: Values) -> Values:
        read = (rho @ dy[..., None])[..., 0]
        dd += w * (sigma @ dy[..., None])[..., 0]
        sigma[...] = d[..., None] * sigma + rho
        rho[...] = d[..., None] * rho + (gain * k)[..., None] * v[:, :, None]
        return np.asarray(read)

    def backward_step(drho: Values, dv: Values, w: Values, k: Values, v: Values, dy: Values) -> Values:
        read, dv[...] = (drho @ v[..., None])[..., 0], (k[:, :, None] @ drho)[:, :, 0]
        drho[...] = d[..., None] * drho + w[..., None] * dy[:, :, None]
        return np.asarray(read)

    run_steps(forward_step, dw, [state, tangent, dd], [w, k, v, dy], cu_seqlens)
    dd += (tangent * dstate).sum(-1)
    run_steps_backward(backward_step, dk, [dstate], [dv, w, k, v, dy], cu_seqlens)
    return dw, dk, dv, dd
