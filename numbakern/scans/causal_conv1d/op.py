"""`causal_conv1d`."""

from typing import Any

from numbakern.base import dtypes
from numbakern.base.activations import Activation, as_activation
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.causal_conv1d import reference
from numbakern.scans.causal_conv1d.plans import KERNELS, VECTOR, Filter, Operands, Problem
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
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding


def _check(
    x: View,
    weight: View,
    bias: View | None,
    initial_state: View | None,
    cu_seqlens: View | None,
    activation: Activation | None,
    return_state: bool,
) -> Any:
    channels = check_axes("x", x, "B, T, C")[2]
    taps = check_axes("weight", weight, "C, K")[1]
    check_shape("weight", weight, (channels, max(taps, 1)))
    check_shape("bias", bias, (channels,))
    y = Spec(x.shape, x.dtype)
    state = check_state(y, (taps - 1, channels), initial_state, cu_seqlens)
    return with_state(y, state, return_state)


def _lower(
    program: Program,
    result: Any,
    x: View,
    weight: View,
    bias: View | None,
    initial: View | None,
    cu_seqlens: View | None,
    activation: Activation | None,
    return_state: bool,
) -> None:
    y, final = split_result(result, return_state)
    x, weight, bias = (
        walkable(program, x),
        copies.contiguous(program, weight),
        bias and copies.contiguous(program, bias),
    )
    initial = initial and copies.contiguous(program, initial, dtypes.computed_as(x.dtype))
    varlen = make_varlen(program, x.shape[0], x.shape[1], cu_seqlens, y)
    if not y.size:
        record_padding(program, varlen)
    kind = Filter(x.dtype, weight.dtype, (bias or weight).dtype, activation)
    problem = Problem(kind, x.shape[0], x.shape[1], x.shape[2], weight.shape[1], x.vectorizable(VECTOR))
    program.dispatch(KERNELS, problem, Operands(y, x, weight, bias, initial, final, varlen))


_OPERANDS = ("x", "weight", "bias?", "initial_state?", "cu_seqlens?")
_CONVOLUTION = sequence_op("causal_conv1d", _OPERANDS, _check, reference.causal_conv1d, _lower)


@declare(
    lambda x, weight, cu_seqlens: result_shapes(x, cu_seqlens, (weight[1] - 1, x[2])),
    structure=WITH_STATE,
)
def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`y[t] = activation(bias + Σ_j weight[j] x[t - K + 1 + j])`, for each channel.

    `x` is (B, T, C), `weight` is (C, K) and `bias` is (C,). The state is the last K - 1 tokens, oldest first, of shape
    (B, K - 1, C). `activation` is as in `linear`: a name such as `"silu"`, or a Python function of one float.
    """
    operands = (x, weight, bias, initial_state, cu_seqlens)
    settings = {"activation": as_activation(activation), "return_state": bool(return_state)}
    return _CONVOLUTION(*operands, out=out, stream=stream, **settings)
