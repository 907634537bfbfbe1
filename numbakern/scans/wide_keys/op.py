"""`recurrent_attention`, `dense_causal_attention` and `rwkv8`."""

import math
import numbers
from typing import Any

from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.call import copies
from numbakern.call.declaration import Lengths, declare, second_result_if
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import (
    WITH_STATE,
    check_axes,
    check_shape,
    check_state,
    result_shapes,
    sequence_op,
    split_result,
    state_parts,
    with_state,
)
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding
from numbakern.scans.wide_keys import reference
from numbakern.scans.wide_keys.plans import KERNELS, Operands, Problem, record_w
from numbakern.scans.wide_keys.reference import Rwkv8State

Optional = View | None


def _check_tokens(q: View, v: View) -> Spec:
    batch, length, heads, _ = check_axes("q", q, "B, T, H, L")
    head_dim_v = check_axes("v", v, "B, T, H or 1, E")[3]
    check_shape("v", v, (batch, length, heads, head_dim_v), (batch, length, 1, head_dim_v))
    return Spec((batch, length, heads, head_dim_v), dtypes.promote(q.dtype, v.dtype))


def _check_dense(q: View, v: View, decay: Optional) -> Spec:
    y = _check_tokens(q, v)
    check_shape("decay", decay, q.shape[2:3])
    return y


def _check_recurrent(
    q: View, v: View, decay: Optional, initial_state: Optional, cu_seqlens: Optional, return_state: bool
) -> Any:
    y = _check_dense(q, v, decay)
    state = check_state(y, (*q.shape[2:], v.shape[3]), initial_state, cu_seqlens)
    return with_state(y, state, return_state)


def _check_rwkv8(
    q: View, v: View, decay: View, rho: Optional, n: Optional, cu_seqlens: Optional, eps: float, return_state: bool
) -> Any:
    y = _check_tokens(q, v)
    check_shape("decay", decay, q.shape[2:])
    state = Rwkv8State(
        check_state(y, (*q.shape[2:], v.shape[3]), rho, cu_seqlens, "initial_state.rho"),
        check_state(y, q.shape[2:], n, cu_seqlens, "initial_state.n"),
    )
    return with_state(y, state, return_state)


def _operands(
    program: Program,
    y: View,
    final: Optional,
    q: View,
    v: View,
    decay: Optional,
    initial: Optional,
    cu_seqlens: Optional,
) -> Operands:
    decay, initial = (
        view and copies.contiguous(program, view, dtypes.computed_as(y.dtype)) for view in (decay, initial)
    )
    q, v = walkable(program, q), walkable(program, v).broadcast_to(y.shape)
    return Operands(y, q, None, v, decay, initial, final, make_varlen(program, q.shape[0], q.shape[1], cu_seqlens))


def _attend(program: Program, operands: Operands, *, dense: bool = False) -> None:
    if operands.y.size and operands.q.size:
        program.dispatch(KERNELS[:2] if dense else KERNELS, Problem.of(operands, dense), operands)
        return
    record_padding(program, operands.varlen)
    copies.fill(program, operands.y)
    if operands.final is not None and operands.initial is not None:
        copies.copy(program, operands.final, operands.initial)
    elif operands.final is not None:
        copies.fill(program, operands.final)


def _lower_dense(program: Program, y: View, q: View, v: View, decay: Optional) -> None:
    _attend(program, _operands(program, y, None, q, v, decay, None, None), dense=True)


def _lower_recurrent(
    program: Program,
    result: Any,
    q: View,
    v: View,
    decay: Optional,
    initial: Optional,
    cu_seqlens: Optional,
    return_state: bool,
) -> None:
    _attend(program, _operands(program, *split_result(result, return_state), q, v, decay, initial, cu_seqlens))


def _lower_rwkv8(
    program: Program,
    result: Any,
    q: View,
    v: View,
    decay: View,
    rho: Optional,
    n: Optional,
    cu_seqlens: Optional,
    eps: float,
    return_state: bool,
) -> None:
    y, final = split_result(result, return_state)
    operands = _operands(program, y, final and final.rho, q, v, decay, rho, cu_seqlens)
    _attend(program, operands._replace(w=record_w(program, operands, n, final and final.n, eps)))


_DENSE = Op(
    "dense_causal_attention", ("q", "v", "decay?"), _check_dense, reference.dense_causal_attention, _lower_dense
)
_RECURRENT = sequence_op(
    "recurrent_attention",
    ("q", "v", "decay?", "initial_state?", "cu_seqlens?"),
    _check_recurrent,
    reference.recurrent_attention,
    _lower_recurrent,
)
_RWKV8 = sequence_op(
    "rwkv8",
    ("q", "v", "decay", "initial_state.rho?", "initial_state.n?", "cu_seqlens?"),
    _check_rwkv8,
    reference.rwkv8,
    _lower_rwkv8,
)


def _shapes(q: Lengths, v: Lengths, cu_seqlens: Lengths | None) -> list[Lengths]:
    """The shapes of y, ρ and RWKV-8's n."""
    return result_shapes((*q[:3], v[3]), cu_seqlens, (*q[2:], v[3]), q[2:])


@declare(_shapes, structure=WITH_STATE)
def recurrent_attention(
    q: Any,
    v: Any,
    decay: Any = None,
    *,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The attention of the Dragon Hatchling (BDH) model. For each head and step, `y = qᵀρ` and then `ρ = γ (ρ + q vᵀ)`.

    `q` is (B, T, H, L), `v` is (B, T, H or 1, E), and `decay` is γ, of shape (H,), or 1 if it is None. The result is
    (B, T, H, E) and the state (B, H, L, E).
    """
    operands = (q, v, decay, initial_state, cu_seqlens)
    return _RECURRENT(*operands, out=out, stream=stream, return_state=bool(return_state))


@declare(lambda q, v: (*q[:3], v[3]))
def dense_causal_attention(q: Any, v: Any, decay: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """`y[t] = Σ_{s<t} γ^(t-s) (q[t] · q[s]) v[s]`: `recurrent_attention` from a zero state, in quadratic form.

    `q` is (B, T, H, L), `v` is (B, T, H or 1, E), and `decay` is γ, of shape (H,), or 1 if it is None.
    """
    return _DENSE(q, v, decay, out=out, stream=stream)


@declare(_shapes, structure=second_result_if("return_state", Rwkv8State))
def rwkv8(
    q: Any,
    v: Any,
    decay: Any,
    *,
    eps: float = 1e-6,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The normalised recurrence that `burn_dragon_kernel` calls RWKV-8, which is not ROSA. For each head and step:

        y = Σ_l q_l / (Σq + eps) · ρ_l / (n_l + eps)
        ρ_l = d_l ρ_l + q_l v
        n_l = d_l n_l + q_l

    `q` is (B, T, H, L) and not negative, `v` is (B, T, H or 1, E), and `decay` is d, of shape (H, L). The state is a
    named tuple `(rho, n)`, of shapes (B, H, L, E) and (B, H, L).
    """
    if not isinstance(eps := as_number(eps), numbers.Real):
        raise TypeError(f"eps is {eps!r}; expected a number")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a finite number that is not negative")
    state = state_parts(initial_state, Rwkv8State._fields)
    operands = (q, v, decay, *state, cu_seqlens)
    return _RWKV8(*operands, out=out, stream=stream, eps=float(eps), return_state=bool(return_state))
