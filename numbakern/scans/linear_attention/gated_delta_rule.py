"""`gated_delta_rule`, the recurrence of Gated DeltaNet: the op, and its definition in NumPy."""

from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.precision import as_precision
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.scans.linear_attention.gla import as_scale, check_queries, query_shapes, scale_for
from numbakern.scans.linear_attention.plans import for_each_token, lower_recurrence, transposed_state
from numbakern.scans.linear_attention.problem import Inputs, outer
from numbakern.scans.sequence_op import (
    WITH_STATE,
    Values,
    check_shape,
    run_steps,
    sequence_op,
    split_result,
    spread_groups,
    starting_state,
    widened,
    with_state,
)


@declare(query_shapes, structure=WITH_STATE)
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any,
    beta: Any,
    *,
    scale: float | None = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """For each head and token, `S = exp(log_decay) S`, then `S += β k (v - Sᵀ k)ᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` and `beta` are (B, T, H), and the state is (B, H, K, V). `scale` defaults to K^-½. The caller
    normalises k: the state stays bounded while `β ‖k‖² ≤ 2`.
    """
    operands = (q, k, v, log_decay, beta, initial_state, cu_seqlens)
    return _DELTA(
        *operands,
        out=out,
        stream=stream,
        scale=as_scale(scale),
        return_state=bool(return_state),
        precision=as_precision(precision),
    )


def _check(
    q: View, k: View, v: View, log_decay: View, beta: View, *rest: Any, scale: Any, return_state: bool, **_: Any
) -> Any:
    result = check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[:3])
    check_shape("beta", beta, v.shape[:3])
    return result


def _reference(
    q: Values, k: Values, v: Values, *operands: Any, scale: float | None, return_state: bool, **_: Any
) -> Any:
    *gates, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(q.dtype, k.dtype, v.dtype), q, k, v, *gates)
    heads, keys, y = v.shape[2], k.shape[3], np.zeros_like(inputs[2])
    state = starting_state(initial_state, y, (heads, keys, v.shape[3]), cu_seqlens)

    def step(S: Values, q: Values, k: Values, v: Values, log_decay: Values, beta: Values) -> Values:
        q, k = spread_groups(q, heads), spread_groups(k, heads)
        S *= np.exp(log_decay)[..., None, None]
        S += outer(k, beta[..., None] * (v - np.vecmat(k, S)))
        return scale_for(scale, keys) * np.vecmat(q, S)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)


def _lower(
    program: Program, result: Any, *operands: Any, scale: float | None, return_state: bool, precision: str
) -> None:
    q, k, v, log_decay, beta, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    inputs = Inputs(q, k, v, for_each_token(log_decay, y), beta=for_each_token(beta, y))
    states = transposed_state(initial_state), transposed_state(state)
    lower_recurrence(
        program, "delta", y, inputs, *states, cu_seqlens, scale=scale_for(scale, k.shape[3]), precision=precision
    )


_OPERANDS = ("q", "k", "v", "log_decay", "beta", "initial_state?", "cu_seqlens?")
_DELTA = sequence_op("gated_delta_rule", _OPERANDS, _check, _reference, _lower)
