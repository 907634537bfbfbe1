"""The backward pass of the three wide-key ops, as one op, and their gradient rules."""

from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import (
    Values,
    packed_as,
    padded,
    record_no_tokens,
    run_steps,
    run_steps_backward,
    sequence_op,
    starting_state,
    state_parts,
    unpadded,
    widened,
)
from numbakern.scans.varlen import make_varlen, record_padding, walkable
from numbakern.scans.wide_keys.op import Rwkv8State, dense_causal_attention, recurrent_attention, rwkv8
from numbakern.scans.wide_keys.plans import Operands, record_w
from numbakern.scans.wide_keys.plans_bwd import (
    KERNELS,
    BackwardOperands,
    BackwardProblem,
    Gradients,
    decay_partials,
    finish,
)


def _check(dy: View, drho: Any, dn: Any, q: View, v: View, *views: Any, decay_grad: bool, **_: Any) -> Gradients:
    (decay, rho, n, _cu_seqlens), working = views, dtypes.computed_as(dy.dtype)
    constants = (view and Spec(view.shape, working) for view in (decay if decay_grad else None, rho, n))
    return Gradients(Spec(q.shape, dy.dtype), Spec(v.shape, dy.dtype), *constants)


def _reference(dy: Values, drho: Any, dn: Any, *operands: Any, eps: float | None, **_: bool) -> Gradients:
    """`plans_bwd.py` derives them."""
    q, v, decay, rho, n, cu_seqlens = operands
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


def _recurrence(w: Values, k: Values, v: Values, dy: Values, d: Values, gain: Values, *others: Any) -> list[Values]:
    """The gradients of w, of k and v before the gain, and each sequence's of d. `dstate` becomes the initial one."""
    state, dstate, cu_seqlens = others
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
    return [dw, dk, dv, dd]


def _lower(
    program: Program, grads: Gradients, dy: View, *views: Any, eps: float | None, dense: bool, **_: bool
) -> None:
    drho, dn, q, v, decay, rho, n, cu_seqlens = views
    working, varlen = dtypes.computed_as(dy.dtype), make_varlen(program, dy.shape[0], dy.shape[1], cu_seqlens)
    drho, dn, decay, rho, n = packed_as(program, working, drho, dn, decay, rho, n)
    dy, v = walkable(program, dy), walkable(program, v, dy.dtype).broadcast_to(dy.shape)
    q = walkable(program, q, dy.dtype if eps is None else working)
    forward = Operands(dy, q, None, v, decay, rho, None, varlen)
    if eps is not None:
        forward = forward._replace(w=record_w(program, forward, n, None, eps))
    operands = BackwardOperands(forward, drho, n, dn, eps or 0.0, grads)
    problem = BackwardProblem.for_operands(operands, dense)
    if dy.size and q.size:
        program.dispatch(KERNELS[:2] if dense else KERNELS, problem, operands)
    else:  # nothing passes through ρ, though it may still do so through n
        zeros = [program.scratch(q.shape, working) for _ in range(2)] if problem.normalised else [grads.q] * 2
        ddecay = decay_partials(program, problem, 0)
        record_no_tokens(program, (*zeros, grads.v, grads.rho), grads.rho, drho)
        finish(program, problem, operands, zeros[0], zeros[1], ddecay)
    record_padding(program, varlen, grads.q, grads.v)


_OPERANDS = ("dy", "drho?", "dn?", "q", "v", "decay?", "rho?", "n?", "cu_seqlens?")
_BACKWARD = sequence_op("the gradient of a wide-key op", _OPERANDS, _check, _reference, _lower)
"""It takes arguments that the forward op has checked. `eps` is None for BDH."""


def _bdh(call: Backward) -> dict[str, Any]:
    (dy, drho), given = call.cotangents, call.arguments
    operands = (given["q"], given["v"], given["decay"], given.get("initial_state"), None, given.get("cu_seqlens"))
    settings = {"eps": None, "dense": "initial_state" not in given, "decay_grad": "decay" in call.wanted}
    grads = _BACKWARD(dy, drho, None, *operands, **settings)
    return grads._asdict() | {"initial_state": grads.rho}


def _rwkv8(call: Backward) -> dict[str, Any]:
    (dy, dstate), given = call.cotangents, call.arguments
    dstate, state = (state_parts(parts, Rwkv8State) for parts in (dstate, given["initial_state"]))
    operands = (given["q"], given["v"], given["decay"], *state, given["cu_seqlens"])
    grads = _BACKWARD(dy, *dstate, *operands, eps=float(given["eps"]), dense=False, decay_grad="decay" in call.wanted)
    return grads._asdict() | {"initial_state": Rwkv8State(grads.rho, grads.n)}


RULES = (
    Rule(dense_causal_attention, ("q", "v", "decay"), _bdh, unread=RESULTS),
    Rule(recurrent_attention, ("q", "v", "decay", "initial_state"), _bdh, unread=RESULTS),
    Rule(rwkv8, ("q", "v", "decay", "initial_state"), _rwkv8, unread=RESULTS),
)
