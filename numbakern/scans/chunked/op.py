"""`mamba2_scan`, `mamba3_scan` and `linear_attention`."""

from typing import Any

from numbakern.call.declaration import Lengths, declare, second_result_if
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.chunked import reference
from numbakern.scans.chunked.reference import Mamba3State
from numbakern.scans.recurrent.lowering import for_each_token, lower_recurrence, transposed_state
from numbakern.scans.recurrent.problem import Inputs, State
from numbakern.scans.recurrent.queries import as_scale, check_queries, query_shapes, scale_for
from numbakern.scans.sequence_op import (
    WITH_STATE,
    check_axes,
    check_gates,
    check_projections,
    check_shape,
    check_state,
    grouped,
    result_shapes,
    sequence_op,
    split_result,
    state_parts,
    with_state,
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
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Mamba-2's scan. For each head and token, `S = exp(Δ A) S + Δ x Bᵀ`, and `y = (S C + D x) silu(z)`.

    `x`, `z` and `y` are (B, T, H, P); `dt` is (B, T, H); `A`, `D` and `dt_bias` are (H,); the state is (B, H, P, N).
    `B` and `C` are (B, T, G, N), where head h uses group `h // (H / G)`, or (B, T, N) for one group.
    Δ is `dt + dt_bias`, through softplus if asked.
    """
    operands = (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens)
    return _MAMBA2(*operands, out=out, stream=stream, dt_softplus=bool(dt_softplus), return_state=bool(return_state))


def _mamba3_shapes(x: Lengths, B: Lengths, angles: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    return result_shapes(x, cu_seqlens, (x[2], angles[3]), (*x[2:], B[-1]), (x[2], B[-1]), x[2:])


@declare(_mamba3_shapes, structure=second_result_if("return_state", Mamba3State))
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
    return _MAMBA3(*operands, out=out, stream=stream, return_state=bool(return_state))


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
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Causal linear attention. For each head and token, `S = exp(log_decay) S + k vᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` is (H,), (B, T, H) or (B, T, H, K), and the state is (B, H, K, V). `scale` defaults to K^-½.
    """
    operands = (q, k, v, log_decay, initial_state, cu_seqlens)
    return _LINEAR(*operands, out=out, stream=stream, scale=as_scale(scale), return_state=bool(return_state))


def _check_mamba2(
    x: View, dt: View, A: View, B: View, C: View, *rest: Any, dt_softplus: bool, return_state: bool
) -> Any:
    D, z, dt_bias, initial_state, cu_seqlens = rest
    y = Spec(check_axes("x", x, "B, T, H, P"), x.dtype)
    check_gates(x, dt, D, z, dt_bias)
    check_shape("A", A, x.shape[2:3])
    keys = check_projections(x, B, C, "heads")[1]
    return with_state(y, check_state(y, (*x.shape[2:], keys), initial_state, cu_seqlens), return_state)


def _lower_mamba2(program: Program, result: Any, *operands: Any, dt_softplus: bool, return_state: bool) -> None:
    x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    A, dt, dt_bias, D = (for_each_token(view, y) for view in (A, dt, dt_bias, D))
    inputs = Inputs(grouped(C), grouped(B), x, A, dt, dt_bias, D=D, z=z)
    lower_recurrence(
        program, "additive", y, inputs, State(initial_state), State(state), cu_seqlens, softplus=dt_softplus
    )


def _check_mamba3(x: View, dt: View, A: View, B: View, C: View, *rest: Any, return_state: bool) -> Any:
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
        raise TypeError(f"{_MAMBA3_STATE[initial.index(None)]} is None; expected an array, as the other parts are")
    parts = zip(reference.mamba3_rows(x, B, angles), initial, _MAMBA3_STATE, strict=True)
    state = Mamba3State(*(check_state(y, row, given, cu_seqlens, name) for row, given, name in parts))
    return with_state(y, state, return_state)


def _mamba3_views(phase: Any = None, matrix: Any = None, last_k: Any = None, last_x: Any = None) -> State:
    return State() if matrix is None else State(matrix, phase[:, :, None], last_k[:, :, None], last_x[..., None])


def _lower_mamba3(program: Program, result: Any, *operands: Any, return_state: bool) -> None:
    x, dt, A, B, C, trapezoid, angles, D, z, *initial, cu_seqlens = operands
    y, state = split_result(result, return_state)
    A, dt, trapezoid, D = (for_each_token(view, y) for view in (A, dt, trapezoid, D))
    angles = angles.broadcast_to((*x.shape[:3], angles.shape[3]))
    inputs = Inputs(grouped(C), grouped(B), x, A, dt, blend=trapezoid, D=D, z=z, angles=angles)
    lower_recurrence(program, "additive", y, inputs, _mamba3_views(*initial), _mamba3_views(*state or ()), cu_seqlens)


def _check_linear(q: View, k: View, v: View, log_decay: View | None, *rest: Any, scale: Any, return_state: bool) -> Any:
    result = check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[2:3], v.shape[:3], (*v.shape[:3], k.shape[3]))
    return result


def _lower_linear(program: Program, result: Any, *operands: Any, scale: float | None, return_state: bool) -> None:
    q, k, v, log_decay, initial_state, cu_seqlens = operands
    y, state = split_result(result, return_state)
    if log_decay is not None and log_decay.ndim < 4:
        log_decay = for_each_token(log_decay, y)
    states = transposed_state(initial_state), transposed_state(state)
    lower_recurrence(
        program, "additive", y, Inputs(q, k, v, log_decay), *states, cu_seqlens, scale=scale_for(scale, k.shape[3])
    )


_MAMBA3_STATE = tuple(f"initial_state.{name}" for name in Mamba3State._fields)
_MAMBA2 = sequence_op(
    "mamba2_scan",
    ("x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?", "initial_state?", "cu_seqlens?"),
    _check_mamba2,
    reference.mamba2_scan,
    _lower_mamba2,
)
_MAMBA3 = sequence_op(
    "mamba3_scan",
    (
        "x",
        "dt",
        "A",
        "B",
        "C",
        "trapezoid",
        "angles",
        "D?",
        "z?",
        *(f"{name}?" for name in _MAMBA3_STATE),
        "cu_seqlens?",
    ),
    _check_mamba3,
    reference.mamba3_scan,
    _lower_mamba3,
)
_LINEAR = sequence_op(
    "linear_attention",
    ("q", "k", "v", "log_decay?", "initial_state?", "cu_seqlens?"),
    _check_linear,
    reference.linear_attention,
    _lower_linear,
)
