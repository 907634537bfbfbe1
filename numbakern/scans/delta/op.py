"""`gated_delta_rule` and `rwkv7`."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.delta import reference
from numbakern.scans.recurrent.lowering import for_each_token, lower_recurrence, transposed_state
from numbakern.scans.recurrent.problem import Inputs, State
from numbakern.scans.recurrent.queries import as_scale, check_queries, query_shapes, scale_for
from numbakern.scans.sequence_op import (
    WITH_STATE,
    check_axes,
    check_shape,
    check_state,
    result_shapes,
    sequence_op,
    split_result,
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
    out: Any = None,
    stream: Any = None,
) -> Any:
    """For each head and token, `S = exp(log_decay) S`, then `S += β k (v - Sᵀ k)ᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` and `beta` are (B, T, H), and the state is (B, H, K, V). `scale` defaults to K^-½. The caller
    normalises k: the state stays bounded while `β ‖k‖² ≤ 2`.
    """
    operands = (q, k, v, log_decay, beta, initial_state, cu_seqlens)
    return _DELTA(*operands, out=out, stream=stream, scale=as_scale(scale), return_state=bool(return_state))


@declare(lambda k, v, cu_seqlens: result_shapes(v, cu_seqlens, (*v[2:], k[3])), structure=WITH_STATE)
def rwkv7(
    r: Any,
    log_decay: Any,
    k: Any,
    v: Any,
    a: Any,
    b: Any,
    *,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """RWKV-7's time mixing. For each head and token, `S = S diag(exp(log_decay)) + (S a) bᵀ + v kᵀ`, and `y = S r`.

    All are (B, T, H, N), though `v` and `y` may have another size. The state is (B, H, value, key), as in RWKV's own
    code, which is the transpose of flash-linear-attention's. `r`, `k` and `v` set the result's dtype.
    """
    operands = (r, log_decay, k, v, a, b, initial_state, cu_seqlens)
    return _RWKV7(*operands, out=out, stream=stream, return_state=bool(return_state))


def _check_delta(
    q: View, k: View, v: View, log_decay: View, beta: View, *rest: Any, scale: Any, return_state: bool
) -> Any:
    result = check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[:3])
    check_shape("beta", beta, v.shape[:3])
    return result


def _lower_delta(program: Program, result: Any, *operands: Any, scale: float | None, return_state: bool) -> None:
    q, k, v, log_decay, beta, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    inputs = Inputs(q, k, v, for_each_token(log_decay, y), blend=for_each_token(beta, y))
    states = transposed_state(initial_state), transposed_state(state)
    lower_recurrence(program, "delta", y, inputs, *states, cu_seqlens, scale=scale_for(scale, k.shape[3]))


def _check_rwkv7(r: View, log_decay: View, k: View, v: View, a: View, b: View, *rest: Any, return_state: bool) -> Any:
    heads, keys = check_axes("r", r, "B, T, H, N")[2:]
    for name, view in {"log_decay": log_decay, "k": k, "a": a, "b": b}.items():
        check_shape(name, view, r.shape)
    values = check_axes("v", v, "B, T, H, N")[3]
    check_shape("v", v, (*r.shape[:3], values))
    y = Spec(v.shape, dtypes.promote(r.dtype, k.dtype, v.dtype))
    return with_state(y, check_state(y, (heads, values, keys), *rest), return_state)


def _lower_rwkv7(program: Program, result: Any, *operands: Any, return_state: bool) -> None:
    r, log_decay, k, v, a, b, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    inputs = Inputs(r, k, v, log_decay, a=a, b=b)
    lower_recurrence(program, "rwkv", y, inputs, State(initial_state), State(state), cu_seqlens)


_DELTA = sequence_op(
    "gated_delta_rule",
    ("q", "k", "v", "log_decay", "beta", "initial_state?", "cu_seqlens?"),
    _check_delta,
    reference.gated_delta_rule,
    _lower_delta,
)
_RWKV7 = sequence_op(
    "rwkv7",
    ("r", "log_decay", "k", "v", "a", "b", "initial_state?", "cu_seqlens?"),
    _check_rwkv7,
    reference.rwkv7,
    _lower_rwkv7,
)
