"""The backward pass of `mamba1_scan`, and its gradient rule."""

import itertools
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES, activate
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.selective_scan.op import OPERANDS, mamba1_scan
from numbakern.scans.selective_scan.plans import BACKWARD_KERNELS, BackwardProblem, Gradients, prepare
from numbakern.scans.sequence_op import (
    Values,
    padded,
    record_no_tokens,
    sequence_op,
    sequence_ranges,
    spread_groups,
    starting_state,
    step_sizes,
    unpadded,
    widened,
)
from numbakern.scans.varlen import record_padding, walkable

_CHUNK = 64


def _check(dy: View, dfinal: View | None, *operands: View | None, dt_softplus: bool) -> Gradients:
    like = Gradients._make(view and Spec(view.shape, view.dtype) for view in operands[:-1])
    summed = {name: getattr(like, name) for name in ("A", "D", "dt_bias", "initial_state")}
    return like._replace(
        **{name: spec and Spec(spec.shape, dtypes.computed_as(dy.dtype)) for name, spec in summed.items()}
    )


def _reference(dy: Values, dfinal: Values | None, *operands: Any, dt_softplus: bool) -> Gradients:
    """The states of a chunk of tokens are recomputed from a checkpoint. `fused_bwd.py` has the equations."""
    *floats, initial, cu_seqlens = operands
    dy, x, dt, A, B, C, D, z, dt_bias = widened(dy.dtype, dy, *floats)
    length, (dy, x, dt, B, C, z) = x.shape[1], unpadded(cu_seqlens, dy, x, dt, B, C, z)
    delta = step_sizes(dt, dt_bias, dt_softplus)
    g = dy if z is None else dy * activate("silu", z)
    states, dstates = (starting_state(given, x, A.shape, cu_seqlens) for given in (initial, dfinal))
    y, ddelta_x, ddelta, dA, dB, dC = map(np.zeros_like, (x, x, x, A, B, C))
    groups = B.shape[2] if B.ndim == 4 else 1

    def advanced(h: Values, t: int) -> Values:
        added = (delta[:, t] * x[:, t])[..., None] * spread_groups(B[:, t], len(A))
        return np.asarray(np.exp(delta[:, t, :, None] * A) * h + added)

    def by_group(each_channel: Values) -> Values:
        return each_channel.reshape(len(x), groups, len(A) // groups, A.shape[1]).sum(2).reshape(len(x), *B.shape[2:])

    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        every = itertools.accumulate(range(start, end), advanced, initial=states[rows])
        checkpoints, dh = list(itertools.islice(every, 0, end - start, _CHUNK)), dstates[rows]
        for first in reversed(range(start, end, _CHUNK)):
            tokens = range(first, min(first + _CHUNK, end))
            history = list(itertools.accumulate(tokens, advanced, initial=checkpoints.pop()))
            for t in reversed(tokens):
                h, B_t, C_t = history.pop(), *(spread_groups(each[:, t], len(A)) for each in (B, C))
                dh += g[:, t, :, None] * C_t
                y[:, t], ddelta_x[:, t] = (h * C_t).sum(-1), (dh * B_t).sum(-1)
                dB[:, t], dC[:, t] = by_group(dh * (delta[:, t] * x[:, t])[..., None]), by_group(h * g[:, t, :, None])
                dh *= np.exp(delta[:, t, :, None] * A)
                ddelta[:, t] = (dh * history[-1] * A).sum(-1)
                dA += (dh * history[-1] * delta[:, t, :, None]).sum(0)

    skip = 0 if D is None else D
    ddt = (ddelta + ddelta_x * x) * (-np.expm1(-delta) if dt_softplus else 1)
    dz = None if z is None else dy * (y + skip * x) * DERIVATIVES["silu"](z)
    dD, dbias, each_token = (g * x).sum((0, 1)), ddt.sum((0, 1)), (ddelta_x * delta + skip * g, ddt, dB, dC, dz)
    dx, ddt, dB, dC, dz = (None if each is None else padded(each, length) for each in each_token)
    return Gradients(dx, ddt, dA, dB, dC, dD, dz, dbias, dstates)


def _lower(program: Program, grads: Gradients, dy: View, dfinal: Any, *views: Any, dt_softplus: bool) -> None:
    if not dy.size:
        return record_no_tokens(program, grads, grads.initial_state, dfinal)
    problem, forward = prepare(program, walkable(program, dy), dfinal, views, dt_softplus, backward=True)
    program.dispatch(BACKWARD_KERNELS, BackwardProblem(**vars(problem)), (forward, grads))
    return record_padding(program, forward.varlen, grads.x, grads.dt, grads.z, grads.B, grads.C)


_BACKWARD = sequence_op("the gradient of mamba1_scan", ("dy", "dstate?", *OPERANDS), _check, _reference, _lower)
"""It takes arguments that the forward op has checked, and a `dy` in the dtype of `x`."""


def _backward(call: Backward) -> dict[str, Any]:
    operands = (call.arguments[name] for name in (*Gradients._fields, "cu_seqlens"))
    return dict(_BACKWARD(*call.cotangents, *operands, dt_softplus=bool(call.arguments["dt_softplus"]))._asdict())


RULES = (Rule(mamba1_scan, Gradients._fields, _backward, unread=RESULTS),)
