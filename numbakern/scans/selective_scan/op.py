"""`mamba1_scan`: its checks, and its definition in NumPy."""

from dataclasses import replace
from typing import Any

import numpy as np

from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.selective_scan.plans import KERNELS, prepare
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
    record_no_tokens,
    result_shapes,
    run_steps,
    split_result,
    spread_groups,
    starting_state,
    step_sizes,
    widened,
    with_state,
    zero_padding,
)
from numbakern.scans.slots import Slots, dispatch_on


def _check(x: View, dt: View, A: View, B: View, C: View, *optional: Any, return_state: bool, **_: bool) -> Any:
    D, z, dt_bias, initial_state, cu_seqlens = optional
    channels = check_axes("x", x, "B, T, E")[2]
    check_gates(x, dt, D, z, dt_bias)
    d_state = check_projections(x, B, C, "channels")[1]
    check_shape("A", A, (channels, d_state))
    y = Spec(x.shape, x.dtype)
    return with_state(y, check_state(y, A.shape, initial_state, cu_seqlens), return_state)


def reference(*operands: Any, dt_softplus: bool = False, return_state: bool = False) -> Any:
    *floats, initial_state, cu_seqlens = operands
    dtype = floats[0].dtype
    x, dt, A, B, C, D, z, dt_bias = widened(dtype, *floats)
    y = np.empty_like(x)
    state = starting_state(initial_state, y, A.shape, cu_seqlens)

    def step(h: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        h *= np.exp(delta[..., None] * A)
        h += (delta * x)[..., None] * spread_groups(B, len(A))
        return np.asarray((h * spread_groups(C, len(A))).sum(-1))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    y = zero_padding(gated_output(y, x, D, z), cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)


def _lower(
    program: Program, result: Any, *views: Any, dt_softplus: bool, return_state: bool, slots: Slots | None = None
) -> None:
    y, final = split_result(result, return_state)
    if not y.size:
        return record_no_tokens(program, [final], final, views[-2])
    problem, operands = prepare(program, y, final, views, dt_softplus)
    if not problem.d_state:  # a state of no entries gives what one entry that stays zero gives
        A = program.scratch((problem.channels, 1), problem.traits.working)
        copies.fill(program, A)
        problem, operands = replace(problem, d_state=1), operands._replace(A=A, initial=None, final=None)
    return dispatch_on(slots, program, KERNELS, problem, operands)


OPERANDS = ("x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?", "initial_state?", "cu_seqlens?")
_MAMBA1 = StatefulOp("mamba1_scan", OPERANDS[:-2], _check, reference, _lower)


@declare_stateful(lambda x, A, cu_seqlens: result_shapes(x, cu_seqlens, A))
def mamba1_scan(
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
    state: Any = None,
    state_indices: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The selective scan of Mamba-1. For each channel and step:

        Δ = dt + dt_bias, through softplus if `dt_softplus`
        h = exp(Δ A) ⊙ h + Δ x B
        y = (h · C + D x) silu(z)

    `x`, `dt` and `z` are (B, T, E), `A` is (E, N), and `D` and `dt_bias` are (E,). `B` and `C` are (B, T, N), or
    (B, T, G, N) where each of G groups serves E / G neighbouring channels. The state is (B, E, N).

    >>> ones = np.ones((1, 3, 1))
    >>> nk.mamba1_scan(ones, dt=ones, A=np.log([[0.5]]), B=ones, C=ones).ravel()
    array([1.  , 1.5 , 1.75])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _MAMBA1((x, dt, A, B, C, D, z, dt_bias), keywords, out, stream, dt_softplus=bool(dt_softplus))
