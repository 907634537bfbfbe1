"""The gradient of `causal_conv1d`."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.causal_conv1d import reference
from numbakern.scans.causal_conv1d.op import causal_conv1d
from numbakern.scans.causal_conv1d.plans import (
    BACKWARD_KERNELS,
    VECTOR,
    BackwardOperands,
    BackwardProblem,
    Filter,
    Operands,
)
from numbakern.scans.causal_conv1d.reference import Gradients
from numbakern.scans.sequence_op import record_no_tokens, sequence_op
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding


def _check(dy: View, dfinal: View | None, x: View, *operands: View | None, activation: str | None) -> Gradients:
    summed = (view and Spec(view.shape, dtypes.computed_as(x.dtype)) for view in operands[:-1])
    return Gradients(Spec(x.shape, x.dtype), *summed)


def _lower(program: Program, grads: Gradients, dy: View, dfinal: Any, *operands: Any, activation: str | None) -> None:
    x, weight, bias, initial, cu_seqlens = operands
    if not x.size:
        record_no_tokens(program, grads, grads.initial_state, dfinal)
        return
    dy, x = walkable(program, dy), walkable(program, x)
    weight, bias = (view and copies.contiguous(program, view) for view in (weight, bias))
    initial, dfinal = (
        view and copies.contiguous(program, view, dtypes.computed_as(x.dtype)) for view in (initial, dfinal)
    )
    batch, length, channels = x.shape
    varlen = make_varlen(program, batch, length, cu_seqlens)
    kind = Filter(x.dtype, weight.dtype, (bias or weight).dtype, activation)
    aligned = x.vectorizable(VECTOR) and dy.vectorizable(VECTOR)
    problem = BackwardProblem(kind, batch, length, channels, weight.shape[1], aligned, varlen.sequences)
    given = Operands(dy, x, weight, bias, initial, dfinal, varlen)
    program.dispatch(BACKWARD_KERNELS, problem, BackwardOperands(given, grads))
    record_padding(program, varlen, grads.x)


_BACKWARD = sequence_op(
    "the gradient of causal_conv1d",
    ("dy", "dstate?", "x", "weight", "bias?", "initial_state?", "cu_seqlens?"),
    _check,
    reference.gradients,
    _lower,
)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""

_DIFFERENTIABLE = ("x", "weight", "bias", "initial_state")


def _backward(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*_DIFFERENTIABLE, "cu_seqlens"))
    grads = _BACKWARD(*step.cotangents, *operands, activation=step.arguments["activation"])
    return dict(zip(_DIFFERENTIABLE, grads, strict=True))


def _refuse(arguments: Arguments) -> str | None:
    return "activation is a function; expected a name" if callable(arguments["activation"]) else None


RULES = (Rule(causal_conv1d, _DIFFERENTIABLE, _backward, refuses=_refuse, unread=RESULTS),)
