"""`recurrent_attention`, `dense_causal_attention` and `rwkv8`."""

import math
import numbers
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import (
    StatefulOp,
    Values,
    check_axes,
    check_shape,
    check_state,
    declare_stateful,
    packed_as,
    record_no_tokens,
    result_shapes,
    run_steps,
    split_result,
    starting_state,
    widened,
    with_state,
)
from numbakern.scans.slots import Slots, dispatch_on
from numbakern.scans.varlen import make_varlen, walkable
from numbakern.scans.wide_keys.plans import KERNELS, Operands, Problem, record_w

_PANEL_ROWS = 256


class Rwkv8State(NamedTuple):
    rho: Any
    """(B, H, L, E)."""
    n: Any
    """(B, H, L)."""


def _check_tokens(q: View, v: View) -> Spec:
    batch, length, heads, _ = check_axes("q", q, "B, T, H, L")
    head_dim_v = check_axes("v", v, "B, T, H or 1, E")[3]
    check_shape("v", v, (batch, length, heads, head_dim_v), (batch, length, 1, head_dim_v))
    return Spec((batch, length, heads, head_dim_v), dtypes.promote(q.dtype, v.dtype))


def _check_dense(q: View, v: View, decay: View | None) -> Spec:
    y = _check_tokens(q, v)
    check_shape("decay", decay, q.shape[2:3])
    return y


def _check_recurrent(q: View, v: View, decay: View | None, *state: Any, return_state: bool) -> Any:
    y = _check_dense(q, v, decay)
    return with_state(y, check_state(y, (*q.shape[2:], v.shape[3]), *state), return_state)


def _check_rwkv8(q: View, v: View, decay: View, rho: Any, n: Any, cu_seqlens: Any, return_state: bool, **_: Any) -> Any:
    y = _check_tokens(q, v)
    check_shape("decay", decay, q.shape[2:])
    state = Rwkv8State(
        check_state(y, (*q.shape[2:], v.shape[3]), rho, cu_seqlens, "initial_state.rho"),
        check_state(y, q.shape[2:], n, cu_seqlens, "initial_state.n"),
    )
    return with_state(y, state, return_state)


def _prepared(q: Values, v: Values, decay: Any) -> tuple[Any, Values, Values, Values, Values]:
    """The result's dtype, the arguments in the working dtype, and room for the result."""
    dtype = dtypes.promote(q.dtype, v.dtype)
    q, v, decay = widened(dtype, q, v, np.ones(q.shape[2]) if decay is None else decay)
    return dtype, q, v, decay, np.empty((*q.shape[:3], v.shape[3]), q.dtype)


def _recurrent_reference(q: Values, v: Values, decay: Any, initial: Any, cu_seqlens: Any, return_state: bool) -> Any:
    dtype, q, v, gamma, y = _prepared(q, v, decay)
    state = starting_state(initial, y, (*q.shape[2:], v.shape[3]), cu_seqlens)

    def step(rho: Values, q: Values, v: Values) -> Values:
        read = (q[:, :, None] @ rho)[:, :, 0]
        rho += q[..., None] * v[:, :, None]
        rho *= gamma[:, None, None]
        return np.asarray(read)

    run_steps(step, y, [state], [q, v], cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


def _dense_reference(q: Values, v: Values, decay: Values | None) -> Values:
    dtype, q, v, gamma, y = _prepared(q, v, decay)
    q, v = q.swapaxes(1, 2), v.swapaxes(1, 2)
    for first in range(0, y.shape[1], _PANEL_ROWS):
        end = min(first + _PANEL_ROWS, y.shape[1])
        lag = np.arange(first, end)[:, None] - np.arange(end)
        decays = gamma[:, None, None] ** np.maximum(lag, 0).astype(gamma.dtype)
        scores = np.where(lag > 0, q[:, :, first:end] @ q[:, :, :end].mT * decays, 0)
        y[:, first:end] = (scores @ v[:, :, :end]).swapaxes(1, 2)
    # A score, a power of the decay or zero times a later value may have left a NaN where the recurrence has none.
    if not np.isfinite(y).all():
        y = _recurrent_reference(q.swapaxes(1, 2), v.swapaxes(1, 2), gamma, None, None, False)
    return y.astype(dtype)


def _rwkv8_reference(q: Values, v: Values, decay: Values, *others: Any, eps: float, return_state: bool) -> Any:
    (dtype, q, v, decay, y), (initial_rho, initial_n, cu_seqlens) = _prepared(q, v, decay), others
    state = Rwkv8State(
        starting_state(initial_rho, y, (*q.shape[2:], v.shape[3]), cu_seqlens),
        starting_state(initial_n, y, q.shape[2:], cu_seqlens),
    )

    def step(rho: Values, n: Values, q: Values, v: Values) -> Values:
        w = q / (q.sum(-1, keepdims=True) + eps) / (n + eps)
        read = (w[:, :, None] @ rho)[:, :, 0]
        rho[...] = decay[..., None] * rho + q[..., None] * v[:, :, None]
        n[...] = decay * n + q
        return np.asarray(read)

    run_steps(step, y, state, [q, v], cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


def _operands(program: Program, y: View, final: View | None, q: View, v: View, *others: Any) -> Operands:
    """The `others` are the decay, the initial ρ and `cu_seqlens`."""
    decay, initial = packed_as(program, dtypes.computed_as(y.dtype), *others[:2])
    q, v = walkable(program, q), walkable(program, v).broadcast_to(y.shape)
    return Operands(y, q, None, v, decay, initial, final, make_varlen(program, q.shape[0], q.shape[1], others[2]))


def _attend(program: Program, operands: Operands, slots: Slots | None = None, *, dense: bool = False) -> None:
    if operands.y.size and operands.q.size:
        problem = Problem.of(operands, dense)
        problem = replace(problem, fresh=False) if slots else problem
        dispatch_on(slots, program, KERNELS[:2] if dense else KERNELS, problem, operands)
    else:
        record_no_tokens(program, (operands.y, operands.final), operands.final, operands.initial)


def _lower_dense(program: Program, y: View, q: View, v: View, decay: View | None) -> None:
    _attend(program, _operands(program, y, None, q, v, decay, None, None), dense=True)


def _lower_recurrent(
    program: Program, result: Any, *views: Any, return_state: bool, slots: Slots | None = None
) -> None:
    _attend(program, _operands(program, *split_result(result, return_state), *views), slots)


def _lower_rwkv8(
    program: Program, result: Any, *views: Any, eps: float, return_state: bool, slots: Slots | None = None
) -> None:
    (y, final), (q, v, decay, rho, n, cu_seqlens) = split_result(result, return_state), views
    operands = _operands(program, y, final and final.rho, q, v, decay, rho, cu_seqlens)
    with slots.gathered(slots.pools[1]) if slots else nullcontext(([n], [final and final.n])) as ([n], [final_n]):
        w = record_w(program, operands, n, final_n, eps)
    _attend(program, operands._replace(w=w), slots)


_BDH_OPERANDS = ("q", "v", "decay?")
_DENSE = Op("dense_causal_attention", _BDH_OPERANDS, _check_dense, _dense_reference, _lower_dense)
_RECURRENT = StatefulOp("recurrent_attention", _BDH_OPERANDS, _check_recurrent, _recurrent_reference, _lower_recurrent)
_RWKV8 = StatefulOp("rwkv8", ("q", "v", "decay"), _check_rwkv8, _rwkv8_reference, _lower_rwkv8, Rwkv8State)


def _shapes(q: Lengths, v: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    """The shapes of y, ρ and RWKV-8's n."""
    return result_shapes((*q[:3], v[3]), cu_seqlens, (*q[2:], v[3]), q[2:])


@declare_stateful(_shapes)
def recurrent_attention(
    q: Any,
    v: Any,
    decay: Any = None,
    *,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    state_indices: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The attention of the Dragon Hatchling (BDH) model. For each head and step, `y = qᵀρ` and then `ρ = γ (ρ + q vᵀ)`.

    `q` is (B, T, H, L), `v` is (B, T, H or 1, E), and `decay` is γ, of shape (H,), or 1 if it is None. The result is
    (B, T, H, E) and the state (B, H, L, E).

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.recurrent_attention(ones, ones, decay=[0.5]).ravel()
    array([0.  , 0.5 , 0.75])
    """
    return _RECURRENT((q, v, decay), (initial_state, return_state, cu_seqlens, state, state_indices), out, stream)


@declare(lambda q, v: (*q[:3], v[3]))
def dense_causal_attention(q: Any, v: Any, decay: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """`y[t] = Σ_{s<t} γ^(t-s) (q[t] · q[s]) v[s]`: `recurrent_attention` from a zero state, in quadratic form.

    `q` is (B, T, H, L), `v` is (B, T, H or 1, E), and `decay` is γ, of shape (H,), or 1 if it is None.

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.dense_causal_attention(ones, ones, decay=[0.5]).ravel()
    array([0.  , 0.5 , 0.75])
    """
    return _DENSE(q, v, decay, out=out, stream=stream)


@declare_stateful(_shapes, Rwkv8State)
def rwkv8(
    q: Any,
    v: Any,
    decay: Any,
    *,
    eps: float = 1e-6,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    state_indices: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The normalised recurrence that `burn_dragon_kernel` calls RWKV-8, which is not ROSA. For each head and step:

        y = Σ_l q_l / (Σq + eps) · ρ_l / (n_l + eps)
        ρ_l = d_l ρ_l + q_l v
        n_l = d_l n_l + q_l

    `q` is (B, T, H, L) and not negative, `v` is (B, T, H or 1, E), and `decay` is d, of shape (H, L). The state is a
    named tuple `(rho, n)`, of shapes (B, H, L, E) and (B, H, L).

    >>> q, v = np.ones((1, 3, 1, 1)), np.array([2.0, 4.0, 6.0]).reshape(1, 3, 1, 1)
    >>> nk.rwkv8(q, v, decay=[[1.0]]).ravel().round(3)  # the mean of the earlier values
    array([0., 2., 3.])
    """
    if not isinstance(eps := as_number(eps), numbers.Real):
        raise TypeError(f"eps is {eps!r}; expected a number")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a finite number that is not negative")
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _RWKV8((q, v, decay), keywords, out, stream, eps=float(eps))
