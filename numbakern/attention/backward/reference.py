"""Attention's gradients in NumPy, in float64. The softmax is taken afresh, so the result and statistics go unused."""

from typing import Any

import numpy as np

from numbakern.attention.flash.reference import Floats, length_of, scored
from numbakern.attention.flash.rule import Rule


def dense(*arrays: Any, rule: Rule, deterministic: bool) -> tuple[Floats, ...]:
    q, k, v, _, _, d_result, d_lse, mask, q_lengths, kv_lengths = arrays
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    for batch in range(len(q)):
        queries = np.s_[batch, :, : length_of(q_lengths, batch, len(q), q.shape[2])]
        keys = np.s_[batch, :, : length_of(kv_lengths, batch, len(q), k.shape[2])]
        own_mask = None if mask is None else np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))[*queries, keys[-1]]
        cotangents = d_result[queries], None if d_lse is None else d_lse[queries]
        _sequence((q[queries], k[keys], v[keys]), cotangents, own_mask, rule, (dq[queries], dk[keys], dv[keys]))
    return dq, dk, dv


def packed(*arrays: Any, rule: Rule, deterministic: bool) -> tuple[Floats, ...]:
    q, k, v, _, _, d_result, d_lse, cu_seqlens_q, cu_seqlens_k = arrays
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    for batch in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*map(int, starts[batch : batch + 2])) for starts in (cu_seqlens_q, cu_seqlens_k))
        own = q[queries], k[keys], v[keys], dq[queries], dk[keys], dv[keys], d_result[queries]
        by_head = tuple(x.swapaxes(0, 1) for x in own)
        _sequence(by_head[:3], (by_head[6], None if d_lse is None else d_lse[:, queries]), None, rule, by_head[3:6])
    return dq, dk, dv


def _sequence(inputs: tuple[Floats, ...], cotangents: Any, mask: Any, rule: Rule, found: tuple[Floats, ...]) -> None:
    """Fill in one sequence's gradients. The arrays are (heads, tokens, size)."""
    (q, k, v), (d_result, d_lse), (dq, dk, dv) = (x.astype(np.float64) for x in inputs), cotangents, found

    def grouped(x: Floats) -> Floats:
        return x.reshape(len(k), -1, x.shape[-1])

    for rows, scores, capped in scored(q, k, mask, 0, rule):
        peak = scores.max(axis=-1, keepdims=True)
        dead = peak == -np.inf
        weights = np.exp(scores - np.where(dead, 0, peak))
        weights /= np.where(dead, 1, weights.sum(axis=-1, keepdims=True))
        cotangent = grouped(d_result[:, rows].astype(np.float64))
        pulls = (cotangent @ v.mT).reshape(scores.shape)
        mean = (weights * pulls).sum(axis=-1, keepdims=True) - (0 if d_lse is None else d_lse[:, rows, None])
        slopes = weights * (pulls - np.where(dead, 0, mean)) * rule.scale_for(q.shape[-1])
        if rule.softcap is not None:
            slopes *= 1 - (capped / rule.softcap) ** 2
        dq[:, rows] = (grouped(slopes) @ k).reshape(len(q), -1, q.shape[-1])
        dk += grouped(slopes).mT @ grouped(q[:, rows])
        dv += grouped(weights).mT @ cotangent
