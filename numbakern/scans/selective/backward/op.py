"""The backward pass of `mamba1_scan`."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.selective import plans as forward
from numbakern.scans.selective.backward import reference
from numbakern.scans.selective.backward.plans import KERNELS, GradientProblem, Operands
from numbakern.scans.selective.backward.reference import Gradients
from numbakern.scans.sequence_op import grouped, record_no_tokens, sequence_op
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding


def _check(dy: View, dfinal: View | None, *operands: View | None, dt_softplus: bool) -> Gradients:
    like = Gradients._make(view and Spec(view.shape, view.dtype) for view in operands[:-1])
    summed = {name: getattr(like, name) for name in ("A", "D", "dt_bias", "initial_state")}
    return like._replace(
        **{name: spec and Spec(spec.shape, dtypes.computed_as(dy.dtype)) for name, spec in summed.items()}
    )


def _lower(program: Program, found: Gradients, dy: View, dfinal: Any, *operands: Any, dt_softplus: bool) -> None:
    x, dt, A, B, C, D, z, dt_bias, initial, cu_seqlens = operands
    working = dtypes.computed_as(dy.dtype)
    if not x.size:
        record_no_tokens(program, found, found.initial_state, dfinal)
        return
    A, D, dt_bias, initial, dfinal = (
        view and copies.contiguous(program, view, working) for view in (A, D, dt_bias, initial, dfinal)
    )
    shared = dtypes.promote(B.dtype, C.dtype)
    B, C = (walkable(program, grouped(view), shared) for view in (B, C))
    groups, size = B.shape[2:]
    if not size:  # the kernel reads an entry, and then ignores it
        zero = program.scratch((), shared)
        copies.fill(program, zero)
        B = C = zero.broadcast_to((*B.shape[:3], 1))
    dy, x, dt, z = (view and walkable(program, view) for view in (dy, x, dt, z))
    batch, length, channels = x.shape
    varlen = make_varlen(program, batch, length, cu_seqlens)
    features = forward.Features(x.dtype, dt.dtype, shared, None if z is None else z.dtype, dt_softplus)
    problem = GradientProblem(features, varlen.sequences, length, channels, groups, size, cu_seqlens is not None)
    given = forward.Operands(dy, x, dt, z, A, B, C, D, dt_bias, initial, dfinal, varlen)
    program.dispatch(KERNELS, problem, Operands(given, found))
    record_padding(program, varlen, found.x, found.dt, found.z, found.B, found.C)


mamba1_gradients = sequence_op(
    "the gradient of mamba1_scan",
    ("dy", "dstate?", "x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?", "initial_state?", "cu_seqlens?"),
    _check,
    reference.gradients,
    _lower,
)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""
