"""The gradient of `causal_conv1d`."""

from dataclasses import replace
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.causal_conv1d.op import OPERANDS, causal_conv1d, reference
from numbakern.scans.causal_conv1d.plans import BACKWARD_KERNELS, VECTOR, BackwardProblem, Gradients, prepare
from numbakern.scans.sequence_op import (
    Values,
    padded,
    record_no_tokens,
    sequence_op,
    sequence_ranges,
    starting_state,
    unpadded,
    widened,
)
from numbakern.scans.varlen import record_padding, walkable


def _check(dy: View, dfinal: View | None, x: View, *operands: View | None, activation: str | None) -> Gradients:
    summed = (view and Spec(view.shape, dtypes.computed_as(x.dtype)) for view in operands[:-1])
    return Gradients(Spec(x.shape, x.dtype), *summed)


def _reference(dy: Values, dfinal: Values | None, *operands: Any, activation: str | None) -> Gradients:
    *floats, initial, cu_seqlens = operands
    g, x, weight, bias = widened(dy.dtype, dy, *floats)
    g, x = unpadded(cu_seqlens, g, x)
    if activation is not None:
        g *= DERIVATIVES[activation](reference(x, weight, bias, initial, cu_seqlens).astype(np.float64))
    (channels, taps), dx, dweight = weight.shape, np.empty_like(x), np.zeros_like(weight)
    state, dstate = (starting_state(given, x, (taps - 1, channels), cu_seqlens) for given in (initial, dfinal))
    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        history = np.concatenate([state[rows], x[:, start:end]], axis=1)
        dhistory = np.concatenate([np.zeros_like(x[:, start:end]), dstate[rows]], axis=1)
        for tap in range(taps):
            dhistory[:, tap : tap + end - start] += weight[:, tap] * g[:, start:end]
            dweight[:, tap] += (history[:, tap : tap + end - start] * g[:, start:end]).sum((0, 1))
        dstate[rows], dx[:, start:end] = dhistory[:, : taps - 1], dhistory[:, taps - 1 :]
    return Gradients(padded(dx, dy.shape[1]), dweight, g.sum((0, 1)), dstate)


def _lower(program: Program, grads: Gradients, dy: View, dfinal: Any, *views: Any, activation: str | None) -> None:
    if not dy.size:
        return record_no_tokens(program, grads, grads.initial_state, dfinal)
    problem, given = prepare(program, walkable(program, dy), dfinal, views, activation, backward=True)
    problem = replace(problem, aligned=problem.aligned and given.y.vectorizable(VECTOR))
    program.dispatch(
        BACKWARD_KERNELS, BackwardProblem(**vars(problem), sequences=given.varlen.sequences), (given, grads)
    )
    return record_padding(program, given.varlen, grads.x)


_BACKWARD = sequence_op("the gradient of causal_conv1d", ("dy", "dstate?", *OPERANDS), _check, _reference, _lower)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""


def _backward(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*Gradients._fields, "cu_seqlens"))
    return dict(_BACKWARD(*step.cotangents, *operands, activation=step.arguments["activation"])._asdict())


def _refuse(arguments: Arguments) -> str | None:
    return "activation is a function; expected a name" if callable(arguments["activation"]) else None


RULES = (Rule(causal_conv1d, Gradients._fields, _backward, refuses=_refuse, unread=RESULTS),)
