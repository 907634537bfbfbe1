"""The wide-key gradients in NumPy. `plans/problem.py` derives them."""

from typing import Any, NamedTuple

import numpy as np

from numbakern.scans.reference import Values, padded, run_steps, run_steps_backward, starting_state, unpadded, widened


class Gradients(NamedTuple):
    """None where there is no such argument."""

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
    dy, q, v, d = widened(dy.dtype, dy, q, v, np.ones(q.shape[2]) if decay is None else decay)
    length, row, (dy, q, v) = q.shape[1], q.shape[2:], unpadded(cu_seqlens, dy, q, v)
    state, adjoint = (starting_state(given, dy, (*row, v.shape[3]), cu_seqlens) for given in (rho, drho))
    if eps is None:
        dw, dk, dv, slopes = _recurrence(q, q, v, dy, d[:, None], d[:, None], state, adjoint, cu_seqlens)
        # γ is also the gain of what is written, and `dk` and `dv` are those of the products with it.
        dgamma = slopes.sum((0, 2)) + (q * dk).sum((0, 1, 3))
        dq, dv = (padded(x, length) for x in (dw + d[:, None] * dk, _like_values(d[:, None] * dv, v)))
        return Gradients(dq, dv, dgamma, adjoint, None)

    def count(n: Values, q: Values) -> Values:
        before = n.copy()
        n[...] = d * n + q
        return before

    def uncount(dn: Values, pull: Values) -> Values:
        after = dn.copy()
        dn[...] = d * dn + pull
        return after

    counts, dcounts = np.empty_like(q), np.empty_like(q)
    n, dn = (starting_state(given, dy, row, cu_seqlens) for given in (n, dn))
    run_steps(count, counts, [n], [q], cu_seqlens)
    totals = q.sum(-1, keepdims=True) + eps
    w = q / totals / (counts + eps)
    dw, dk, dv, slopes = _recurrence(w, q, v, dy, d, np.ones_like(d), state, adjoint, cu_seqlens)
    run_steps_backward(uncount, dcounts, [dn], [-dw * w / (counts + eps)], cu_seqlens)
    dq = dk + dcounts + (dw / (counts + eps) - (dw * w).sum(-1, keepdims=True)) / totals
    dq, dv = (padded(x, length) for x in (dq, _like_values(dv, v)))
    return Gradients(dq, dv, slopes.sum(0) + (dcounts * counts).sum((0, 1)), adjoint, dn)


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
    adjoint: Values,
    cu_seqlens: Values | None,
) -> tuple[Values, Values, Values, Values]:
    """The gradients of w, of k and v before the gain, and each sequence's of d. `adjoint` becomes the initial one."""
    dw, dk, dv = np.empty_like(k), np.empty_like(k), np.empty_like(dy)
    tangent, slopes = np.zeros_like(state), np.zeros(state.shape[:3], state.dtype)

    def advance(rho: Values, sigma: Values, slopes: Values, w: Values, k: Values, v: Values, dy: Values) -> Values:
        read = (rho @ dy[..., None])[..., 0]
        slopes += w * (sigma @ dy[..., None])[..., 0]
        sigma[...] = d[..., None] * sigma + rho
        rho[...] = d[..., None] * rho + (gain * k)[..., None] * v[:, :, None]
        return np.asarray(read)

    def retreat(G: Values, dv: Values, w: Values, k: Values, v: Values, dy: Values) -> Values:
        read, dv[...] = (G @ v[..., None])[..., 0], (k[:, :, None] @ G)[:, :, 0]
        G[...] = d[..., None] * G + w[..., None] * dy[:, :, None]
        return np.asarray(read)

    run_steps(advance, dw, [state, tangent, slopes], [w, k, v, dy], cu_seqlens)
    slopes += (tangent * adjoint).sum(-1)
    run_steps_backward(retreat, dk, [adjoint], [dv, w, k, v, dy], cu_seqlens)
    return dw, dk, dv, slopes
