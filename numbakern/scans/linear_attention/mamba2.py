"""`mamba2_scan`, the state space duality (SSD) layer: the op, and its definition in NumPy."""

from typing import Any

import numpy as np

from numbakern.base.precision import as_precision
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.plans import for_each_token, lower_recurrence
from numbakern.scans.linear_attention.problem import Inputs, State, outer
from numbakern.scans.sequence_op import (
    WITH_STATE,
    Values,
    check_axes,
    check_gates,
    check_projections,
    check_shape,
    check_state,
    gated_output,
    grouped,
    result_shapes,
    run_steps,
    sequence_op,
    split_result,
    spread_groups,
    starting_state,
    step_sizes,
    widened,
    with_state,
    zero_padding,
)


@declare(lambda x, B, cu_seqlens: result_shapes(x, cu_seqlens, (*x[2:], B[-1])), structure=WITH_STATE)
def mamba2_scan(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Mamba-2's scan. For each head and token, `S = exp(Δ A) S + Δ x Bᵀ`, and `y = (S C + D x) silu(z)`.

    `x`, `z` and `y` are (B, T, H, P); `dt` is (B, T, H); `A`, `D` and `dt_bias` are (H,); the state is (B, H, P, N).
    `B` and `C` are (B, T, G, N), where head h uses group `h // (H / G)`, or (B, T, N) for one group.
    Δ is `dt + dt_bias`, through softplus if asked.
    """
    operands = (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens)
    return _MAMBA2(
        *operands,
        out=out,
        stream=stream,
        dt_softplus=bool(dt_softplus),
        return_state=bool(return_state),
        precision=as_precision(precision),
    )


def _check(
    x: View, dt: View, A: View, B: View, C: View, *rest: Any, dt_softplus: bool, return_state: bool, **_: Any
) -> Any:
    D, z, dt_bias, initial_state, cu_seqlens = rest
    y = Spec(check_axes("x", x, "B, T, H, P"), x.dtype)
    check_gates(x, dt, D, z, dt_bias)
    check_shape("A", A, x.shape[2:3])
    keys = check_projections(x, B, C, "heads")[1]
    return with_state(y, check_state(y, (*x.shape[2:], keys), initial_state, cu_seqlens), return_state)


def _reference(x: Values, *operands: Any, dt_softplus: bool, return_state: bool, **_: Any) -> Any:
    *given, initial_state, cu_seqlens = operands
    x, dt, A, B, C, D, z, dt_bias = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    state = starting_state(initial_state, y, (*x.shape[2:], B.shape[-1]), cu_seqlens)

    def step(S: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        S *= np.exp(delta * A)[..., None, None]
        S += outer(delta[..., None] * x, spread_groups(B, heads))
        return np.matvec(S, spread_groups(C, heads))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def _lower(
    program: Program, result: Any, *operands: Any, dt_softplus: bool, return_state: bool, precision: str
) -> None:
    x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    A, dt, dt_bias, D = (for_each_token(view, y) for view in (A, dt, dt_bias, D))
    inputs = Inputs(grouped(C), grouped(B), x, A, dt, dt_bias, D=D, z=z)
    lower_recurrence(
        program,
        "additive",
        y,
        inputs,
        State(initial_state),
        State(state),
        cu_seqlens,
        softplus=dt_softplus,
        precision=precision,
    )


_OPERANDS = ("x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?", "initial_state?", "cu_seqlens?")
_MAMBA2 = sequence_op("mamba2_scan", _OPERANDS, _check, _reference, _lower)
