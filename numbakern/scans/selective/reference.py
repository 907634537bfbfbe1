"""Mamba-1's scan in NumPy, one token at a time."""

from typing import Any

import numpy as np

from numbakern.scans import mamba, sequences
from numbakern.scans.sequences import Values


def mamba1_scan(
    x: Values,
    dt: Values,
    A: Values,
    B: Values,
    C: Values,
    D: Values | None = None,
    z: Values | None = None,
    dt_bias: Values | None = None,
    initial_state: Values | None = None,
    cu_seqlens: Values | None = None,
    *,
    dt_softplus: bool = False,
    return_state: bool = False,
) -> Any:
    dtype = x.dtype
    x, dt, A, B, C, D, z, dt_bias = sequences.widened(dtype, x, dt, A, B, C, D, z, dt_bias)
    y = np.empty_like(x)
    state = sequences.starting_state(initial_state, y, A.shape, cu_seqlens)

    def step(h: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        h *= np.exp(delta[..., None] * A)
        h += (delta * x)[..., None] * mamba.spread_groups(B, len(A))
        return np.asarray((h * mamba.spread_groups(C, len(A))).sum(-1))

    sequences.run_steps(step, y, [state], [x, mamba.step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    y = sequences.zero_padding(mamba.gated_output(y, x, D, z), cu_seqlens)
    return sequences.with_state(y.astype(dtype), state, return_state)
