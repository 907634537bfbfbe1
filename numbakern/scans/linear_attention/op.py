"""The five ops on a matrix state, each with its checks and its definition in NumPy. `problem` unites them."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.base.precision import as_precision
from numbakern.call.declaration import Lengths
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.plans import lower_recurrence
from numbakern.scans.linear_attention.problem import Inputs, UpdateRule, normalized, outer, rotated
from numbakern.scans.sequence_op import (
    StatefulOp,
    Values,
    check_axes,
    check_gates,
    check_projections,
    check_shape,
    check_state,
    declare_stateful,
    gated_output,
    result_shapes,
    run_steps,
    spread_groups,
    starting_state,
    state_names,
    step_sizes,
    widened,
    with_state,
    zero_padding,
)

# Mamba-2, the state space duality (SSD) layer, and Mamba-3


@declare_stateful(lambda x, B, cu_seqlens: result_shapes(x, cu_seqlens, (*x[2:], B[-1])))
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
    dt_limit: tuple[float, float] | None = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    state_indices: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Mamba-2's scan. For each head and token, `S = exp(Δ A) S + Δ x Bᵀ`, and `y = (S C + D x) silu(z)`.

    `x`, `z` and `y` are (B, T, H, P); `dt` is (B, T, H); `A`, `D` and `dt_bias` are (H,); the state is (B, H, P, N).
    `B` and `C` are (B, T, G, N), where head h uses group `h // (H / G)`, or (B, T, N) for one group.
    Δ is `dt + dt_bias`, through softplus if asked, and then clipped to any `dt_limit`, which is `(least, most)`.

    >>> x, ones = np.ones((1, 3, 1, 1)), np.ones((1, 3, 1))
    >>> nk.mamba2_scan(x, dt=ones, A=np.log([0.5]), B=ones, C=ones).ravel()
    array([1.  , 1.5 , 1.75])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    settings = {"softplus": bool(dt_softplus), "dt_limit": as_dt_limit(dt_limit), "precision": as_precision(precision)}
    return _MAMBA2((x, dt, A, B, C, D, z, dt_bias), keywords, out, stream, **settings)


def as_dt_limit(dt_limit: Any) -> tuple[float, float] | None:
    if dt_limit is None:
        return None
    bounds = [as_number(bound) for bound in dt_limit] if isinstance(dt_limit, tuple | list) else []
    if len(bounds) != 2 or not all(isinstance(bound, numbers.Real) for bound in bounds):
        raise TypeError(f"dt_limit is {dt_limit!r}; expected two numbers, (least, most), or None")
    if not bounds[0] <= bounds[1]:
        raise ValueError(f"dt_limit is {dt_limit!r}; expected (least, most), with least ≤ most")
    return float(bounds[0]), float(bounds[1])


def _check_mamba2(x: View, dt: View, A: View, B: View, C: View, *rest: Any, return_state: bool, **_: Any) -> Any:
    D, z, dt_bias, initial_state, cu_seqlens = rest
    y = Spec(check_axes("x", x, "B, T, H, P"), x.dtype)
    check_gates(x, dt, D, z, dt_bias)
    check_shape("A", A, x.shape[2:3])
    keys = check_projections(x, B, C, "heads")[1]
    return with_state(y, check_state(y, (*x.shape[2:], keys), initial_state, cu_seqlens), return_state)


def _reference_mamba2(x: Values, *operands: Any, softplus: bool, dt_limit: Any, return_state: bool, **_: Any) -> Any:
    *given, initial_state, cu_seqlens = operands
    x, dt, A, B, C, D, z, dt_bias = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    state = starting_state(initial_state, y, (*x.shape[2:], B.shape[-1]), cu_seqlens)

    def step(S: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        S *= np.exp(delta * A)[..., None, None]
        S += outer(delta[..., None] * x, spread_groups(B, heads))
        return np.matvec(S, spread_groups(C, heads))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, softplus, dt_limit), B, C], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def _lower_mamba2(program: Program, result: Any, *operands: Any, **settings: Any) -> None:
    x, dt, A, B, C, D, z, dt_bias, *rest = operands
    inputs = Inputs(C, B, x, A, dt, dt_bias, D=D, z=z)
    lower_recurrence(program, "additive", result, inputs, *rest, **settings)


_MAMBA2_OPERANDS = ("x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?")
_MAMBA2 = StatefulOp("mamba2_scan", _MAMBA2_OPERANDS, _check_mamba2, _reference_mamba2, _lower_mamba2)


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


@declare_stateful(_shapes, Mamba3State)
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
    state: Any = None,
    state_indices: Any = None,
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

    >>> x, dt, B = np.ones((1, 3, 1, 1)), np.ones((1, 3, 1)), np.ones((1, 3, 1, 2))
    >>> nk.mamba3_scan(x, dt, np.log([0.5]), B, B, trapezoid=dt / 2, angles=0 * x).ravel()
    array([1. , 2. , 2.5])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _MAMBA3((x, dt, A, B, C, trapezoid, angles, D, z), keywords, out, stream, precision=as_precision(precision))


def _state_rows(x: Any, B: Any, angles: Any) -> Mamba3State:
    """The shapes of one sequence's state."""
    (heads, values), keys = x.shape[2:], B.shape[-1]
    return Mamba3State((heads, angles.shape[3]), (heads, values, keys), (heads, keys), (heads, values))


def _check_mamba3(x: View, dt: View, A: View, B: View, C: View, *rest: Any, return_state: bool, **_: Any) -> Any:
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


def _reference_mamba3(x: Values, *operands: Any, return_state: bool, **_: Any) -> Any:
    *given, cu_seqlens = operands
    x, dt, A, B, C, trapezoid, angles, D, z, *initial = widened(x.dtype, x, *given)
    heads, y = x.shape[2], np.zeros_like(x)
    rows = _state_rows(x, B, angles)
    state = Mamba3State(*(starting_state(part, y, row, cu_seqlens) for part, row in zip(initial, rows, strict=True)))

    def step(phase: Values, S: Values, last_k: Values, last_x: Values, *token: Values) -> Values:
        x, delta, A, B, C, trapezoid, angles = token
        phase[...] = (phase + angles * delta[..., None]) % math.tau
        k, q = rotated(spread_groups(B, heads), phase), rotated(spread_groups(C, heads), phase)
        S += outer(((1 - trapezoid) * delta)[..., None] * last_x, last_k)
        S *= np.exp(delta * A)[..., None, None]
        S += outer((trapezoid * delta)[..., None] * x, k)
        last_k[...], last_x[...] = k, x
        return np.matvec(S, q)

    run_steps(step, y, state, [x, dt, np.broadcast_to(A, dt.shape), B, C, trapezoid, angles], cu_seqlens)
    return with_state(zero_padding(gated_output(y, x, D, z), cu_seqlens), state, return_state)


def _lower_mamba3(program: Program, result: Any, *operands: Any, **settings: Any) -> None:
    x, dt, A, B, C, trapezoid, angles, D, z, *initial, cu_seqlens = operands
    inputs = Inputs(C, B, x, A, dt, beta=trapezoid, D=D, z=z, angles=angles)
    lower_recurrence(program, "additive", result, inputs, initial, cu_seqlens, **settings)


_STATE_NAMES = state_names("initial_state", Mamba3State)
_MAMBA3_OPERANDS = ("x", "dt", "A", "B", "C", "trapezoid", "angles", "D?", "z?")
_MAMBA3 = StatefulOp("mamba3_scan", _MAMBA3_OPERANDS, _check_mamba3, _reference_mamba3, _lower_mamba3, Mamba3State)


# Linear attention, which with a decay for each key is gated linear attention (GLA)


def as_scale(scale: Any) -> float | None:
    if scale is not None and not isinstance(scale := as_number(scale), numbers.Real):
        raise TypeError(f"scale is {scale!r}; expected a number or None")
    return None if scale is None else float(scale)


def scale_for(scale: float | None, keys: int) -> float:
    return max(keys, 1) ** -0.5 if scale is None else scale


def _query_shapes(k: Lengths, v: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    """The shape rule that goes with `_check_queries`."""
    return result_shapes(v, cu_seqlens, (v[2], k[3], v[3]))


def _check_queries(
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


@declare_stateful(_query_shapes)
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
    state: Any = None,
    state_indices: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Causal linear attention. For each head and token, `S = exp(log_decay) S + k vᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` is (H,), (B, T, H) or (B, T, H, K), and the state is (B, H, K, V). `scale` defaults to K^-½.

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.linear_attention(ones, ones, ones, log_decay=np.log([0.5])).ravel()
    array([1.  , 1.5 , 1.75])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _LINEAR(
        (q, k, v, log_decay), keywords, out, stream, scale=as_scale(scale), precision=as_precision(precision)
    )


def _check_linear(
    q: View, k: View, v: View, log_decay: View | None, *rest: Any, scale: Any, return_state: bool, **_: Any
) -> Any:
    result = _check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[2:3], v.shape[:3], (*v.shape[:3], k.shape[3]))
    return result


def _reference_linear(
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


def _lower_queries(rule: UpdateRule, *names: str) -> Callable[..., None]:
    """The lowering of an op that has q, k, v and a `scale`. `names` are the `Inputs` that follow v."""

    def lower(
        program: Program, result: Any, q: View, k: View, v: View, *rest: Any, scale: Any, **settings: Any
    ) -> None:
        inputs = Inputs(q, k, v, **dict(zip(names, rest[:-2], strict=True)))
        settings |= {"scale": scale_for(scale, k.shape[3]), "transposed": True}
        lower_recurrence(program, rule, result, inputs, *rest[-2:], **settings)

    return lower


_LINEAR_OPERANDS = ("q", "k", "v", "log_decay?")
_LINEAR = StatefulOp(
    "linear_attention", _LINEAR_OPERANDS, _check_linear, _reference_linear, _lower_queries("additive", "log_decay")
)


# The gated delta rule of Gated DeltaNet, and RWKV-7's generalized delta rule


@declare_stateful(_query_shapes)
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any,
    beta: Any,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    state_indices: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """For each head and token, `S = exp(log_decay) S`, then `S += β k (v - Sᵀ k)ᵀ`, and `y = scale qᵀ S`.

    `q` and `k` are (B, T, H, K), or have fewer heads that groups of v's share. `v` and `y` are (B, T, H, V).
    `log_decay` and `beta` are (B, T, H), and the state is (B, H, K, V). `scale` defaults to K^-½. The state
    stays bounded while `β ‖k‖² ≤ 2`. `normalize_qk` first divides q and k by their `sqrt(‖·‖² + 1e-6)`.

    A `log_decay` of (B, T, H, K) gives each key its own decay, which is Kimi delta attention (KDA).

    >>> k, v = np.ones((1, 3, 1, 1)), np.full((1, 3, 1, 1), 8.0)
    >>> nk.gated_delta_rule(k, k, v, log_decay=np.zeros((1, 3, 1)), beta=np.full((1, 3, 1), 0.5)).ravel()
    array([4., 6., 7.])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    settings = {"scale": as_scale(scale), "normalize_qk": bool(normalize_qk), "precision": as_precision(precision)}
    return _DELTA((q, k, v, log_decay, beta), keywords, out, stream, **settings)


def _check_delta(
    q: View, k: View, v: View, log_decay: View, beta: View, *rest: Any, scale: Any, return_state: bool, **_: Any
) -> Any:
    result = _check_queries(q, k, v, *rest, return_state=return_state)
    check_shape("log_decay", log_decay, v.shape[:3], (*v.shape[:3], k.shape[3]))
    check_shape("beta", beta, v.shape[:3])
    return result


def _reference_delta(
    q: Values,
    k: Values,
    v: Values,
    *operands: Any,
    scale: float | None,
    normalize_qk: bool,
    return_state: bool,
    **_: Any,
) -> Any:
    *gates, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(q.dtype, k.dtype, v.dtype), q, k, v, *gates)
    if normalize_qk:
        inputs[:2] = map(normalized, inputs[:2])
    heads, keys, y = v.shape[2], k.shape[3], np.zeros_like(inputs[2])
    state = starting_state(initial_state, y, (heads, keys, v.shape[3]), cu_seqlens)

    def step(S: Values, q: Values, k: Values, v: Values, log_decay: Values, beta: Values) -> Values:
        q, k = spread_groups(q, heads), spread_groups(k, heads)
        S *= np.exp(log_decay if log_decay.ndim == k.ndim else log_decay[..., None])[..., None]
        S += outer(k, beta[..., None] * (v - np.vecmat(k, S)))
        return scale_for(scale, keys) * np.vecmat(q, S)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)


_DELTA_OPERANDS = ("q", "k", "v", "log_decay", "beta")
_DELTA = StatefulOp(
    "gated_delta_rule", _DELTA_OPERANDS, _check_delta, _reference_delta, _lower_queries("delta", "log_decay", "beta")
)


@declare_stateful(lambda k, v, cu_seqlens: result_shapes(v, cu_seqlens, (*v[2:], k[3])))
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
    state: Any = None,
    state_indices: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """RWKV-7's time mixing. For each head and token, `S = S diag(exp(log_decay)) + (S a) bᵀ + v kᵀ`, and `y = S r`.

    All are (B, T, H, N), though `v` and `y` may have another size. The state is (B, H, value, key), as in RWKV's own
    code, which is the transpose of flash-linear-attention's. `r`, `k` and `v` set the result's dtype.

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.rwkv7(ones, np.log(ones / 2), ones, ones, a=-ones, b=ones / 4).ravel()
    array([1.    , 1.25  , 1.3125])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _RWKV7((r, log_decay, k, v, a, b), keywords, out, stream, precision=as_precision(precision))


def _check_rwkv7(
    r: View, log_decay: View, k: View, v: View, a: View, b: View, *rest: Any, return_state: bool, **_: Any
) -> Any:
    heads, keys = check_axes("r", r, "B, T, H, N")[2:]
    for name, view in {"log_decay": log_decay, "k": k, "a": a, "b": b}.items():
        check_shape(name, view, r.shape)
    values = check_axes("v", v, "B, T, H, N")[3]
    check_shape("v", v, (*r.shape[:3], values))
    y = Spec(v.shape, dtypes.promote(r.dtype, k.dtype, v.dtype))
    return with_state(y, check_state(y, (heads, values, keys), *rest), return_state)


def _reference_rwkv7(
    r: Values, log_decay: Values, k: Values, v: Values, *operands: Any, return_state: bool, **_: Any
) -> Any:
    a, b, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(r.dtype, k.dtype, v.dtype), r, log_decay, k, v, a, b)
    y = np.zeros_like(inputs[3])
    state = starting_state(initial_state, y, (*v.shape[2:], k.shape[3]), cu_seqlens)

    def step(S: Values, r: Values, log_decay: Values, k: Values, v: Values, a: Values, b: Values) -> Values:
        S[...] = S * np.exp(log_decay)[..., None, :] + outer(np.matvec(S, a), b) + outer(v, k)
        return np.matvec(S, r)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)


def _lower_rwkv7(program: Program, result: Any, *operands: Any, **settings: Any) -> None:
    r, log_decay, k, v, a, b, *rest = operands
    lower_recurrence(program, "rwkv", result, Inputs(r, k, v, log_decay, a=a, b=b), *rest, **settings)


_RWKV7_OPERANDS = ("r", "log_decay", "k", "v", "a", "b")
_RWKV7 = StatefulOp("rwkv7", _RWKV7_OPERANDS, _check_rwkv7, _reference_rwkv7, _lower_rwkv7)
