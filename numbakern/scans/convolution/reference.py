"""The causal convolution in NumPy."""

from typing import Any

import numpy as np

from numbakern.base.activations import Activation, activate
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
