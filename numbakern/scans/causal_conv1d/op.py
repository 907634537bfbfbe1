"""`causal_conv1d`: its checks, and its definition in NumPy."""

from typing import Any

import numpy as np

from numbakern.base.activations import Activation, activate, as_activation
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.causal_conv1d.plans import KERNELS, prepare
from numbakern.scans.sequence_op import (
    StatefulOp,
    Values,
    blocks,
    check_axes,
    check_shape,
    check_state,
    declare_stateful,
    result_shapes,
    sequence_ranges,
    split_result,
    starting_state,
    widened,
    with_state,
)
from numbakern.scans.slots import Slots, dispatch_on


def _check(x: View, weight: View, bias: View | None, *state: Any, return_state: bool, **_: Any) -> Any:
    channels = check_axes("x", x, "B, T, C")[2]
    taps = check_axes("weight", weight, "C, K")[1]
    check_shape("weight", weight, (channels, max(taps, 1)))
    check_shape("bias", bias, (channels,))
    y = Spec(x.shape, x.dtype)
    return with_state(y, check_state(y, (taps - 1, channels), *state), return_state)


def reference(x: Values, *operands: Any, activation: Activation | None = None, return_state: bool = False) -> Any:
    """It takes a block of tokens at a time, with the state before it, so that the temporaries stay in the cache."""
    (weight, bias), (initial_state, cu_seqlens) = widened(x.dtype, *operands[:2]), operands[2:]
    (channels, taps), y = weight.shape, np.zeros(x.shape, x.dtype)
    state = starting_state(initial_state, x[:, :0].astype(weight.dtype), (taps - 1, channels), cu_seqlens)
    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        for block in blocks((len(x), end - start, channels), 1):
            tokens, before = x[:, start:end][block], state[rows][block[0], :, block[2]]
            history: Values = np.concatenate([before, tokens], axis=1, dtype=state.dtype)
            u: Values = np.zeros(tokens.shape, state.dtype)
            if bias is not None:
                u[...] = bias[block[2]]
            for tap in range(taps):
                u += weight[block[2], tap].copy() * history[:, tap : tap + u.shape[1]]
            y[:, start:end][block], before[...] = activate(activation, u), history[:, u.shape[1] :]
    return with_state(y, state, return_state)


def _lower(
    program: Program, result: Any, *views: Any, activation: Any, return_state: bool, slots: Slots | None = None
) -> None:
    dispatch_on(slots, program, KERNELS, *prepare(program, *split_result(result, return_state), views, activation))


OPERANDS = ("x", "weight", "bias?", "initial_state?", "cu_seqlens?")
_CONVOLUTION = StatefulOp("causal_conv1d", OPERANDS[:-2], _check, reference, _lower)


@declare_stateful(lambda x, weight, cu_seqlens: result_shapes(x, cu_seqlens, (weight[1] - 1, x[2])))
def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    initial_state: Any = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    state_indices: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`y[t] = activation(bias + Σ_j weight[j] x[t - K + 1 + j])`, for each channel.

    `x` is (B, T, C), `weight` is (C, K) and `bias` is (C,). The state is the last K - 1 tokens, oldest first, of shape
    (B, K - 1, C). `activation` is as in `linear`: a name such as `"silu"`, or a Python function of one float.

    >>> x = np.array([1.0, 2.0, 4.0]).reshape(1, 3, 1)
    >>> nk.causal_conv1d(x, np.array([[-1.0, 1.0]])).ravel()  # x[t] - x[t - 1]
    array([1., 1., 2.])
    """
    keywords = (initial_state, return_state, cu_seqlens, state, state_indices)
    return _CONVOLUTION((x, weight, bias), keywords, out, stream, activation=as_activation(activation))
