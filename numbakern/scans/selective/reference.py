"""Mamba-1's scan in NumPy, one token at a time."""

from typing import Any

import numpy as np

from numbakern.scans.reference import (
    Values,
    gated_output,
    run_steps,
    spread_groups,
    starting_state,
    step_sizes,
    widened,
    zero_padding,
)
from numbakern.scans.sequence_op import with_state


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
    x, dt, A, B, C, D, z, dt_bias = widened(dtype, x, dt, A, B, C, D, z, dt_bias)
    y = np.empty_like(x)
    state = starting_state(initial_state, y, A.shape, cu_seqlens)

    def step(h: Values, x: Values, delta: Values, B: Values, C: Values) -> Values:
        h *= np.exp(delta[..., None] * A)
        h += (delta * x)[..., None] * spread_groups(B, len(A))
        return np.asarray((h * spread_groups(C, len(A))).sum(-1))

    run_steps(step, y, [state], [x, step_sizes(dt, dt_bias, dt_softplus), B, C], cu_seqlens)
    y = zero_padding(gated_output(y, x, D, z), cu_seqlens)
    return with_state(y.astype(dtype), state, return_state)
