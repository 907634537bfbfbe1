"""The backward pass of `mamba1_scan`, and its gradient rule."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.selective_scan import reference
from numbakern.scans.selective_scan.op import OPERANDS, mamba1_scan
from numbakern.scans.selective_scan.params import Traits
from numbakern.scans.selective_scan.plans import BACKWARD_KERNELS, BackwardProblem, Operands
from numbakern.scans.selective_scan.reference import Gradients
from numbakern.scans.sequence_op import grouped, record_no_tokens, sequence_op
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding


def _check(dy: View, dfinal: View | None, *operands: View | None, dt_softplus: bool) -> Gradients:
    like = Gradients._make(view and Spec(view.shape, view.dtype) for view in operands[:-1])
    summed = {name: getattr(like, name) for name in ("A", "D", "dt_bias", "initial_state")}
    return like._replace(
        **{name: spec and Spec(spec.shape, dtypes.computed_as(dy.dtype)) for name, spec in summed.items()}
    )


def _lower(program: Program, grads: Gradients, dy: View, dfinal: Any, *operands: Any, dt_softplus: bool) -> None:
    x, dt, A, B, C, D, z, dt_bias, initial, cu_seqlens = operands
    working = dtypes.computed_as(dy.dtype)
    if not x.size:
        record_no_tokens(program, grads, grads.initial_state, dfinal)
        return
    A, D, dt_bias, initial, dfinal = (
        view and copies.contiguous(program, view, working) for view in (A, D, dt_bias, initial, dfinal)
    )
    common = dtypes.promote(B.dtype, C.dtype)
    B, C = (walkable(program, grouped(view), common) for view in (B, C))
    groups, d_state = B.shape[2:]
    if not d_state:  # the kernel reads an entry, and then ignores it
        zero = program.scratch((), common)
        copies.fill(program, zero)
        B = C = zero.broadcast_to((*B.shape[:3], 1))
    dy, x, dt, z = (view and walkable(program, view) for view in (dy, x, dt, z))
    batch, length, channels = x.shape
    varlen = make_varlen(program, batch, length, cu_seqlens)
    traits = Traits(x.dtype, dt.dtype, common, None if z is None else z.dtype, dt_softplus)
    problem = BackwardProblem(traits, varlen.sequences, length, channels, groups, d_state, cu_seqlens is not None)
    forward = Operands(dy, x, dt, z, A, B, C, D, dt_bias, initial, dfinal, varlen)
    program.dispatch(BACKWARD_KERNELS, problem, (forward, grads))
    record_padding(program, varlen, grads.x, grads.dt, grads.z, grads.B, grads.C)


_BACKWARD = sequence_op(
    "the gradient of mamba1_scan", ("dy", "dstate?", *OPERANDS), _check, reference.gradients, _lower
)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""


def _backward(call: Backward) -> dict[str, Any]:
    operands = (call.arguments[name] for name in (*Gradients._fields, "cu_seqlens"))
    grads = _BACKWARD(*call.cotangents, *operands, dt_softplus=bool(call.arguments["dt_softplus"]))
    return dict(zip(Gradients._fields, grads, strict=True))


RULES = (Rule(mamba1_scan, Gradients._fields, _backward, unread=RESULTS),)
