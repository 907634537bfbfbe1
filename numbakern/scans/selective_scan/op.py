"""`mamba1_scan`: its checks and its lowering."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.selective_scan import reference
from numbakern.scans.selective_scan.params import Traits
from numbakern.scans.selective_scan.plans import KERNELS, Operands, Problem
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
    with_state,
)
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding

Optional = View | None


def _check(
    x: View,
    dt: View,
    A: View,
    B: View,
    C: View,
    D: Optional,
    z: Optional,
    dt_bias: Optional,
    initial_state: Optional,
    cu_seqlens: Optional,
    dt_softplus: bool,
    return_state: bool,
) -> Any:
    channels = check_axes("x", x, "B, T, E")[2]
    check_gates(x, dt, D, z, dt_bias)
    d_state = check_projections(x, B, C, "channels")[1]
    check_shape("A", A, (channels, d_state))
    y = Spec(x.shape, x.dtype)
    return with_state(y, check_state(y, A.shape, initial_state, cu_seqlens), return_state)


def _lower(
    program: Program,
    result: Any,
    x: View,
    dt: View,
    A: View,
    B: View,
    C: View,
    D: Optional,
    z: Optional,
    dt_bias: Optional,
    initial: Optional,
    cu_seqlens: Optional,
    dt_softplus: bool,
    return_state: bool,
) -> None:
    y, final = split_result(result, return_state)
    working = dtypes.computed_as(x.dtype)
    A = copies.contiguous(program, A, working)
    D, dt_bias, initial = (view and copies.contiguous(program, view, working) for view in (D, dt_bias, initial))
    varlen = make_varlen(program, x.shape[0], x.shape[1], cu_seqlens, y)
    if not y.size:
        record_padding(program, varlen)
        return copies.fill(program, final) if initial is None else copies.copy(program, final, initial)
    B, C = grouped(B), grouped(C)
    if not A.size:  # a state of no entries gives what one entry that stays zero gives
        zero = program.scratch((), working)
        copies.fill(program, zero)
        A = copies.contiguous(program, zero.broadcast_to((x.shape[2], 1)))
        B = C = zero.broadcast_to((*x.shape[:2], 1, 1))
        initial = final = None
    common = dtypes.promote(B.dtype, C.dtype)
    x, dt = walkable(program, x), walkable(program, dt)
    B, C = walkable(program, B, common), walkable(program, C, common)
    z = z and walkable(program, z)
    traits = Traits(x.dtype, dt.dtype, common, None if z is None else z.dtype, dt_softplus)
    (_, length, channels), (groups, d_state) = x.shape, B.shape[2:]
    problem = Problem(traits, varlen.sequences, length, channels, groups, d_state, cu_seqlens is not None)
    return program.dispatch(KERNELS, problem, Operands(y, x, dt, z, A, B, C, D, dt_bias, initial, final, varlen))


OPERANDS = ("x", "dt", "A", "B", "C", "D?", "z?", "dt_bias?", "initial_state?", "cu_seqlens?")
_MAMBA1 = sequence_op("mamba1_scan", OPERANDS, _check, reference.mamba1_scan, _lower)


@declare(lambda x, A, cu_seqlens: result_shapes(x, cu_seqlens, A), structure=WITH_STATE)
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
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The selective scan of Mamba-1. For each channel and step:

        Δ = dt + dt_bias, through softplus if `dt_softplus`
        h = exp(Δ A) ⊙ h + Δ x B
        y = (h · C + D x) silu(z)

    `x`, `dt` and `z` are (B, T, E), `A` is (E, N), and `D` and `dt_bias` are (E,). `B` and `C` are (B, T, N), or
    (B, T, G, N) where each of G groups serves E / G neighbouring channels. The state is (B, E, N).
    """
    operands = (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens)
    return _MAMBA1(*operands, out=out, stream=stream, dt_softplus=bool(dt_softplus), return_state=bool(return_state))
