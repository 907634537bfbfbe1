"""The backward pass of `causal_conv1d`."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.convolution import plans as forward
from numbakern.scans.convolution.backward import reference
from numbakern.scans.convolution.backward.plans import KERNELS, GradientProblem, Operands
from numbakern.scans.convolution.backward.reference import Gradients
from numbakern.scans.sequence_op import record_no_tokens, sequence_op
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding


def _check(dy: View, dfinal: View | None, x: View, *operands: View | None, activation: str | None) -> Gradients:
    summed = (view and Spec(view.shape, dtypes.computed_as(x.dtype)) for view in operands[:-1])
    return Gradients(Spec(x.shape, x.dtype), *summed)


def _lower(program: Program, found: Gradients, dy: View, dfinal: Any, *operands: Any, activation: str | None) -> None:
    x, weight, bias, initial, cu_seqlens = operands
    if not x.size:
        record_no_tokens(program, found, found.initial_state, dfinal)
        return
    dy, x = walkable(program, dy), walkable(program, x)
    weight, bias = (view and copies.contiguous(program, view) for view in (weight, bias))
    initial, dfinal = (
        view and copies.contiguous(program, view, dtypes.computed_as(x.dtype)) for view in (initial, dfinal)
    )
    batch, length, channels = x.shape
    varlen = make_varlen(program, batch, length, cu_seqlens)
    kind = forward.Filter(x.dtype, weight.dtype, (bias or weight).dtype, activation)
    aligned = x.vectorizable(forward.RUN) and dy.vectorizable(forward.RUN)
    problem = GradientProblem(kind, batch, length, channels, weight.shape[1], aligned, varlen.sequences)
    given = forward.Operands(dy, x, weight, bias, initial, dfinal, varlen, cu_seqlens is not None)
    program.dispatch(KERNELS, problem, Operands(given, found))
    record_padding(program, varlen, found.x)


convolution_gradients = sequence_op(
    "the gradient of causal_conv1d",
    ("dy", "dstate?", "x", "weight", "bias?", "initial_state?", "cu_seqlens?"),
    _check,
    reference.gradients,
    _lower,
)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""
