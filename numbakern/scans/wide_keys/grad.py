"""The backward pass of the three wide-key ops, as one op, and their gradient rules."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import record_no_tokens, sequence_op, state_parts
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding
from numbakern.scans.wide_keys import reference
from numbakern.scans.wide_keys.op import dense_causal_attention, recurrent_attention, rwkv8
from numbakern.scans.wide_keys.plans import Operands, record_w
from numbakern.scans.wide_keys.plans_bwd import KERNELS, BackwardOperands, BackwardProblem, decay_partials, finish
from numbakern.scans.wide_keys.reference import Gradients, Rwkv8State

Optional = View | None


def _check(
    dy: View,
    drho: Optional,
    dn: Optional,
    q: View,
    v: View,
    decay: Optional,
    rho: Optional,
    n: Optional,
    cu_seqlens: Optional,
    decay_grad: bool,
    **_: Any,
) -> Gradients:
    working = dtypes.computed_as(dy.dtype)
    constants = (view and Spec(view.shape, working) for view in (decay if decay_grad else None, rho, n))
    return Gradients(Spec(q.shape, dy.dtype), Spec(v.shape, dy.dtype), *constants)


def _lower(
    program: Program, grads: Gradients, dy: View, *views: Any, eps: float | None, dense: bool, **_: bool
) -> None:
    drho, dn, q, v, decay, rho, n, cu_seqlens = views
    working, varlen = dtypes.computed_as(dy.dtype), make_varlen(program, dy.shape[0], dy.shape[1], cu_seqlens)
    drho, dn, decay, rho, n = (view and copies.contiguous(program, view, working) for view in (drho, dn, decay, rho, n))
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


_BACKWARD = sequence_op(
    "the gradient of a wide-key op",
    ("dy", "drho?", "dn?", "q", "v", "decay?", "rho?", "n?", "cu_seqlens?"),
    _check,
    reference.gradients,
    _lower,
)
"""It takes arguments that the forward op has checked. `eps` is None for BDH."""


def _bdh(call: Backward) -> dict[str, Any]:
    (dy, drho), given = call.cotangents, call.arguments
    operands = (given["q"], given["v"], given["decay"], given.get("initial_state"), None, given.get("cu_seqlens"))
    settings = {"eps": None, "dense": "initial_state" not in given, "decay_grad": "decay" in call.wanted}
    grads = _BACKWARD(dy, drho, None, *operands, **settings)
    return grads._asdict() | {"initial_state": grads.rho}


def _rwkv8(call: Backward) -> dict[str, Any]:
    (dy, dstate), given = call.cotangents, call.arguments
    dstate, state = (state_parts(parts, Rwkv8State._fields) for parts in (dstate, given["initial_state"]))
    operands = (given["q"], given["v"], given["decay"], *state, given["cu_seqlens"])
    grads = _BACKWARD(dy, *dstate, *operands, eps=float(given["eps"]), dense=False, decay_grad="decay" in call.wanted)
    return grads._asdict() | {"initial_state": Rwkv8State(grads.rho, grads.n)}


RULES = (
    Rule(dense_causal_attention, ("q", "v", "decay"), _bdh, unread=RESULTS),
    Rule(recurrent_attention, ("q", "v", "decay", "initial_state"), _bdh, unread=RESULTS),
    Rule(rwkv8, ("q", "v", "decay", "initial_state"), _rwkv8, unread=RESULTS),
)
