"""The gated delta rule and RWKV-7 in NumPy, one token at a time."""

from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.scans.chunked.reference import outer
from numbakern.scans.recurrent.queries import scale_for
from numbakern.scans.reference import Values, run_steps, spread_groups, starting_state, widened
from numbakern.scans.sequence_op import with_state


def gated_delta_rule(q: Values, k: Values, v: Values, *operands: Any, scale: float | None, return_state: bool) -> Any:
    *gates, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(q.dtype, k.dtype, v.dtype), q, k, v, *gates)
    heads, keys, y = v.shape[2], k.shape[3], np.zeros_like(inputs[2])
    state = starting_state(initial_state, y, (heads, keys, v.shape[3]), cu_seqlens)

    def step(S: Values, q: Values, k: Values, v: Values, log_decay: Values, beta: Values) -> Values:
        q, k = spread_groups(q, heads), spread_groups(k, heads)
        S *= np.exp(log_decay)[..., None, None]
        S += outer(k, beta[..., None] * (v - np.vecmat(k, S)))
        return scale_for(scale, keys) * np.vecmat(q, S)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)


def rwkv7(r: Values, log_decay: Values, k: Values, v: Values, *operands: Any, return_state: bool) -> Any:
    a, b, initial_state, cu_seqlens = operands
    inputs = widened(dtypes.promote(r.dtype, k.dtype, v.dtype), r, log_decay, k, v, a, b)
    y = np.zeros_like(inputs[3])
    state = starting_state(initial_state, y, (*v.shape[2:], k.shape[3]), cu_seqlens)

    def step(S: Values, r: Values, log_decay: Values, k: Values, v: Values, a: Values, b: Values) -> Values:
        S[...] = S * np.exp(log_decay)[..., None, :] + outer(np.matvec(S, a), b) + outer(v, k)
        return np.matvec(S, r)

    run_steps(step, y, [state], inputs, cu_seqlens)
    return with_state(y, state, return_state)
