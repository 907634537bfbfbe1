"""`linear_attention`, which with a decay for each key is gated linear attention (GLA): the op, and its definition."""

import numbers
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.base.precision import as_precision
from numbakern.call.declaration import Lengths, declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.plans import for_each_token, lower_recurrence, transposed_state
from numbakern.scans.linear_attention.problem import Inputs, outer
from numbakern.scans.sequence_op import (
    WITH_STATE,
    Values,
    check_axes,
    check_shape,
    check_state,
    result_shapes,
    run_steps,
    sequence_op,
    split_result,
    spread_groups,
    starting_state,
    widened,
    with_state,
)


def as_scale(scale: Any) -> float | None:
    if scale is not None and not isinstance(scale := as_number(scale), numbers.Real):
        raise TypeError(f"scale is {scale!r}; expected a number or None")
    return None if scale is None else float(scale)


def scale_for(scale: float | None, keys: int) -> float:
    return max(keys, 1) ** -0.5 if scale is None else scale


def query_shapes(k: Lengths, v: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    """The shape rule that goes with `check_queries`."""
    return result_shapes(v, cu_seqlens, (v[2], k[3], v[3]))


def check_queries(
    q: View, k: View, v: View, initial_state: View | None, cu_seqlens: View | None, *, return_state: bool
) -> Any:
    """The result for q and k of (B, T, G, K), and v of (B, T, H, V), where H is a multiple of G."""
    batch, length, groups, keys = check_axes("q", q, "B, T, H, K")
    check_shape("k", k, q.shape)
    heads, values = check_axes("v", v, "B, T, H, V")[2:]
    if v.shape[:2] != (batch, length) or (heads % groups if groups else heads):
        raise ValueError(
            f"v has shape {v.shape}; expected ({batch}, {length}, a multiple of {groups}, V), as q is {q.shape}"
        )
    y = Spec(v.shape, dtypes.promote(q.dtype, k.dtype, v.dtype))
    return with_state(y, check_state(y, (heads, keys, values), initial_state, cu_seqlens), return_state)


@declare(query_shapes, structure=WITH_STATE)
def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any = None,
    *,
    scale: float | None = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Causal linear attention. For each head and token, `S = exp(log_decay) S + k vᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` is (H,), (B, T, H) or (B, T, H, K), and the state is (B, H, K, V). `scale` defaults to K^-½.
    """
    operands = (q, k, v, log_decay, initial_state, cu_seqlens)
    return _LINEAR(
        *operands,
        out=out,
        stream=stream,
        scale=as_scale(scale),
        return_state=bool(return_state),
        precision=as_precision(precision),
    )


def _check(
    q: View, k: View, v: View, log_decay: View | None, *rest: Any, scale: Any, return_state: bool, **_: Any
) -> Any:
    result = check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[2:3], v.shape[:3], (*v.shape[:3], k.shape[3]))
    return result


def _reference(
    q: Values, k: Values, v: Values, *operands: Any, scale: float | None, return_state: bool, **_: Any
) -> Any:
    log_decay, initial_state, cu_seqlens = operands
    q, k, v, log_decay = widened(dtypes.promote(q.dtype, k.dtype, v.dtype), q, k, v, log_decay)
    heads, keys, y = v.shape[2], k.shape[3], np.zeros_like(v)
    state = starting_state(initial_state, y, (heads, keys, v.shape[3]), cu_seqlens)
    if log_decay is not None and log_decay.ndim < 4:
        log_decay = np.broadcast_to(log_decay, v.shape[:3])[..., None]

    def step(S: Values, q: Values, k: Values, v: Values, log_decay: Values | None) -> Values:
        if log_decay is not None:
            S *= np.exp(log_decay)[..., None]
        S += outer(spread_groups(k, heads), v)
        return scale_for(scale, keys) * np.vecmat(spread_groups(q, heads), S)

    run_steps(step, y, [state], [q, k, v, log_decay], cu_seqlens)
    return with_state(y, state, return_state)


def _lower(
    program: Program, result: Any, *operands: Any, scale: float | None, return_state: bool, precision: str
) -> None:
    q, k, v, log_decay, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    if log_decay is not None and log_decay.ndim < 4:
        log_decay = for_each_token(log_decay, y)
    states = transposed_state(initial_state), transposed_state(state)
    lower_recurrence(
        program,
        "additive",
        y,
        Inputs(q, k, v, log_decay),
        *states,
        cu_seqlens,
        scale=scale_for(scale, k.shape[3]),
        precision=precision,
    )


_OPERANDS = ("q", "k", "v", "log_decay?", "initial_state?", "cu_seqlens?")
_LINEAR = sequence_op("linear_attention", _OPERANDS, _check, _reference, _lower)
