"""The causal convolution and its gradients, in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from numbakern.base.activations import DERIVATIVES, Activation, activate
from numbakern.scans.reference import Values, padded, sequence_ranges, starting_state, unpadded, widened
from numbakern.scans.sequence_op import with_state


def causal_conv1d(
    x: Values,
    weight: Values,
    bias: Values | None = None,
    initial_state: Values | None = None,
    cu_seqlens: Values | None = None,
    *,
    activation: Activation | None = None,
    return_state: bool = False,
) -> Any:
    dtype, (channels, taps) = x.dtype, weight.shape
    x, weight, bias = widened(dtype, x, weight, bias)
    y = np.zeros_like(x) if bias is None else np.broadcast_to(bias, x.shape).copy()
    state = starting_state(initial_state, y, (taps - 1, channels), cu_seqlens)
    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        history = np.concatenate([state[rows], x[:, start:end]], axis=1)
        for tap in range(taps):
            y[:, start:end] += weight[:, tap] * history[:, tap : tap + end - start]
        state[rows] = history[:, end - start :]
    y = padded(activate(activation, *unpadded(cu_seqlens, y)), x.shape[1])
    return with_state(y.astype(dtype), state, return_state)


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

    x: Any
    weight: Any
    bias: Any
    initial_state: Any


def gradients(dy: Values, dfinal: Values | None, *operands: Any, activation: str | None) -> Gradients:
    *floats, initial, cu_seqlens = operands
    g, x, weight, bias = widened(dy.dtype, dy, *floats)
    g, x = unpadded(cu_seqlens, g, x)
    if activation is not None:
        g *= DERIVATIVES[activation](causal_conv1d(x, weight, bias, initial, cu_seqlens).astype(np.float64))
    (channels, taps), dx, dweight = weight.shape, np.empty_like(x), np.zeros_like(weight)
    state, dstate = (starting_state(given, x, (taps - 1, channels), cu_seqlens) for given in (initial, dfinal))
    for rows, start, end in sequence_ranges(cu_seqlens, x.shape[1]):
        history = np.concatenate([state[rows], x[:, start:end]], axis=1)
        dhistory = np.concatenate([np.zeros_like(x[:, start:end]), dstate[rows]], axis=1)
        for tap in range(taps):
            dhistory[:, tap : tap + end - start] += weight[:, tap] * g[:, start:end]
            dweight[:, tap] += (history[:, tap : tap + end - start] * g[:, start:end]).sum((0, 1))
        dstate[rows], dx[:, start:end] = dhistory[:, : taps - 1], dhistory[:, taps - 1 :]
    return Gradients(padded(dx, dy.shape[1]), dweight, g.sum((0, 1)), dstate)
