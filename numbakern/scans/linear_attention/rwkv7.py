"""`rwkv7`: the op, and its definition in NumPy."""

from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.precision import as_precision
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.plans import lower_recurrence
from numbakern.scans.linear_attention.problem import Inputs, State, outer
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
    starting_state,
    widened,
    with_state,
)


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
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """RWKV-7's time mixing. For each head and token, `S = S diag(exp(log_decay)) + (S a) bᵀ + v kᵀ`, and `y = S r`.

    All are (B, T, H, N), though `v` and `y` may have another size. The state is (B, H, value, key), as in RWKV's own
    code, which is the transpose of flash-linear-attention's. `r`, `k` and `v` set the result's dtype.
    """
    operands = (r, log_decay, k, v, a, b, initial_state, cu_seqlens)
    return _RWKV7(*operands, out=out, stream=stream, return_state=bool(return_state), precision=as_precision(precision))


def _check(
    r: View, log_decay: View, k: View, v: View, a: View, b: View, *rest: Any, return_state: bool, **_: Any
) -> Any:
    heads, keys = check_axes("r", r, "B, T, H, N")[2:]
    for name, view in {"log_decay": log_decay, "k": k, "a": a, "b": b}.items():
        check_shape(name, view, r.shape)
    values = check_axes("v", v, "B, T, H, N")[3]
    check_shape("v", v, (*r.shape[:3], values))
    y = Spec(v.shape, dtypes.promote(r.dtype, k.dtype, v.dtype))
    return with_state(y, check_state(y, (heads, values, keys), *rest), return_state)


def _reference(r: Values, log_decay: Values, k: Values, v: Values, *operands: Any, return_state: bool, **_: Any) -> Any:
    a, b, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(r.dtype, k.dtype, v.dtype), r, log_decay, k, v, a, b)
    y = np.zeros_like(inputs[3])
    state = starting_state(initial_state, y, (*v.shape[2:], k.shape[3]), cu_seqlens)

    def step(S: Values, r: Values, log_decay: Values, k: Values, v: Values, a: Values, b: Values) -> Values:
        S[...] = S * np.exp(log_decay)[..., None, :] + outer(np.matvec(S, a), b) + outer(v, k)
        return np.matvec(S, r)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)


def _lower(program: Program, result: Any, *operands: Any, return_state: bool, precision: str) -> None:
    r, log_decay, k, v, a, b, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    inputs = Inputs(r, k, v, log_decay, a=a, b=b)
    lower_recurrence(program, "rwkv", y, inputs, State(initial_state), State(state), cu_seqlens, precision=precision)


_OPERANDS = ("r", "log_decay", "k", "v", "a", "b", "initial_state?", "cu_seqlens?")
_RWKV7 = sequence_op("rwkv7", _OPERANDS, _check, _reference, _lower)
