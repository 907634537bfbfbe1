"""`mamba3_scan`: the op, its state, and its definition in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.precision import as_precision
from numbakern.call.declaration import Lengths, declare, second_result_if
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.plans import for_each_token, lower_recurrence
from numbakern.scans.linear_attention.problem import Inputs, State, outer
from numbakern.scans.sequence_op import (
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
    state_parts,
    widened,
    with_state,
    zero_padding,
)


class Mamba3State(NamedTuple):
    """What `mamba3_scan` carries from one call to the next. It has a row for each sequence."""

    phase: Any
    """(B, H, R): φ, from 0 to 2π."""
    matrix: Any
    """(B, H, P, N): S."""
    last_k: Any
    """(B, H, N): the last token's B, rotated."""
    last_x: Any
    """(B, H, P)."""


def _shapes(x: Lengths, B: Lengths, angles: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    return result_shapes(x, cu_seqlens, (x[2], angles[3]), (*x[2:], B[-1]), (x[2], B[-1]), x[2:])


@declare(_shapes, structure=second_result_if("return_state", Mamba3State))
def mamba3_scan(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    trapezoid: Any,
    angles: Any,
    *,
    D: Any = None,
    z: Any = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Mamba-3's scan: Mamba-2's, with keys that rotate and the trapezoidal rule. With Δ = `dt` and λ = `trapezoid`:

        φ = (φ + angles Δ) mod 2π;  k and q are B and C, with their first R adjacent pairs rotated by φ
        S = exp(Δ A) (S + (1 - λ) Δ x_prev k_prevᵀ) + λ Δ x kᵀ
        y = (S q + D x) silu(z)

    Shapes are as in `mamba2_scan`. `A` is (H,) or (B, T, H), `trapezoid` is (B, T, H), and `angles` is
    (B, T, H or 1, R) with 2 R ≤ N. The state is the named tuple `(phase, matrix, last_k, last_x)`.
    """
    initial = state_parts(initial_state, Mamba3State._fields)
    operands = (x, dt, A, B, C, trapezoid, angles, D, z, *initial, cu_seqlens)
    return _MAMBA3(
        *operands, out=out, stream=stream, return_state=bool(return_state), precision=as_precision(precision)
    )


def _state_rows(x: Any, B: Any, angles: Any) -> Mamba3State:
    """The shapes of one sequence's state."""
    (heads, values), keys = x.shape[2:], B.shape[-1]
    return Mamba3State((heads, angles.shape[3]), (heads, values, keys), (heads, keys), (heads, values))


def _check(x: View, dt: View, A: View, B: View, C: View, *rest: Any, return_state: bool, **_: Any) -> Any:
    trapezoid, angles, D, z, *initial, cu_seqlens = rest
    y = Spec(check_axes("x", x, "B, T, H, P"), x.dtype)
    check_gates(x, dt, D, z, None)
    check_shape("A", A, x.shape[2:3], dt.shape)
    check_shape("trapezoid", trapezoid, dt.shape)
    keys = check_projections(x, B, C, "heads")[1]
    pairs = check_axes("angles", angles, "B, T, H or 1, R")[3]
    check_shape("angles", angles, (*dt.shape, pairs), (*x.shape[:2], 1, pairs))
    if 2 * pairs > keys:
        raise ValueError(
            f"angles has shape {angles.shape}; expected at most {keys // 2} pairs, as B has {keys} entries"
        )
    if 0 < initial.count(None) < len(initial):
        raise TypeError(f"{_STATE_NAMES[initial.index(None)]} is None; expected an array, as the other parts are")
    parts = zip(_state_rows(x, B, angles), initial, _STATE_NAMES, strict=True)
    state = Mamba3State(*(check_state(y, row, given, cu_seqlens, name) for row, given, name in parts))
    return with_state(y, state, return_state)


def _rotated(keys: Values, phase: Values) -> Values:
    result, end = keys.copy(), 2 * phase.shape[-1]
    first, second = keys[..., 0:end:2], keys[..., 1:end:2]
    result[..., 0:end:2] = first * np.cos(phase) - second * np.sin(phase)
    result[..., 1:end:2] = first * np.sin(phase) + second * np.cos(phase)
    return result


def _reference(x: Values, *operands: Any, return_state: bool, **_: Any) -> Any:
    *given, cu_seqlens = operands
    x, dt, A, B, C, trapezoid, angles, D, z, *initial = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    rows = _state_rows(x, B, angles)
    state = Mamba3State(*(starting_state(part, y, row, cu_seqlens) for part, row in zip(initial, rows, strict=True)))

    def step(phase: Values, S: Values, last_k: Values, last_x: Values, *token: Values) -> Values:
        x, delta, A, B, C, trapezoid, angles = token
        phase[...] = (phase + angles * delta[..., None]) % math.tau
        k, q = _rotated(spread_groups(B, heads), phase), _rotated(spread_groups(C, heads), phase)
        S += outer(((1 - trapezoid) * delta)[..., None] * last_x, last_k)
        S *= np.exp(delta * A)[..., None, None]
        S += outer((trapezoid * delta)[..., None] * x, k)
        last_k[...], last_x[...] = k, x
        return np.matvec(S, q)

    run_steps(step, y, state, [x, dt, np.broadcast_to(A, dt.shape), B, C, trapezoid, angles], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def _state_views(phase: Any = None, matrix: Any = None, last_k: Any = None, last_x: Any = None) -> State:
    return State() if matrix is None else State(matrix, phase[:, :, None], last_k[:, :, None], last_x[..., None])


def _lower(program: Program, result: Any, *operands: Any, return_state: bool, precision: str) -> None:
    x, dt, A, B, C, trapezoid, angles, D, z, *initial, cu_seqlens = operands
    y, state = split_result(result, return_state)
    A, dt, trapezoid, D = (for_each_token(view, y) for view in (A, dt, trapezoid, D))
    angles = angles.broadcast_to((*x.shape[:3], angles.shape[3]))
    inputs = Inputs(grouped(C), grouped(B), x, A, dt, beta=trapezoid, D=D, z=z, angles=angles)
    lower_recurrence(
        program,
        "additive",
        y,
        inputs,
        _state_views(*initial),
        _state_views(*state or ()),
        cu_seqlens,
        precision=precision,
    )


_STATE_NAMES = tuple(f"initial_state.{name}" for name in Mamba3State._fields)
_OPERANDS = ("x", "dt", "A", "B", "C", "trapezoid", "angles", "D?", "z?", *(f"{name}?" for name in _STATE_NAMES))
_MAMBA3 = sequence_op("mamba3_scan", (*_OPERANDS, "cu_seqlens?"), _check, _reference, _lower)
