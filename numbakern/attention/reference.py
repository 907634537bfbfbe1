"""Attention and its gradients in NumPy, computed in float64 for a few queries at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.attention.problem import Settings

Floats = NDArray[Any]

_SCORES_AT_ONCE = 1 << 22


def dense(q: Floats, k: Floats, v: Floats, mask: Any, q_lengths: Any, kv_lengths: Any, *, settings: Settings) -> Any:
    return _batched(
        q, lambda batch, length: (k[batch], v[batch]), v.shape[-1], k.shape[2], mask, q_lengths, kv_lengths, settings
    )


def paged(
    q: Floats,
    k_pages: Floats,
    v_pages: Floats,
    page_table: Any,
    kv_lengths: Any,
    mask: Any,
    q_lengths: Any,
    *,
    settings: Settings,
) -> Any:
    count, size = k_pages.shape[:2]

    def gather(batch: int, length: int) -> tuple[Floats, ...]:
        entries, slots = np.divmod(np.arange(length), max(size, 1))
        pages = page_table[batch, entries]
        exists = (pages >= 0) & (pages < count)  # those before every query's window need not
        gathered = [np.zeros((length, *cache.shape[2:]), cache.dtype) for cache in (k_pages, v_pages)]
        for rows, cache in zip(gathered, (k_pages, v_pages), strict=True):
            rows[exists] = cache[pages[exists], slots[exists]]
        return tuple(rows.swapaxes(0, 1) for rows in gathered)

    return _batched(q, gather, v_pages.shape[-1], page_table.shape[1] * size, mask, q_lengths, kv_lengths, settings)


def packed(q: Floats, k: Floats, v: Floats, cu_seqlens_q: Any, cu_seqlens_k: Any, *, settings: Settings) -> Any:
    result, statistics = np.zeros((*q.shape[:2], v.shape[-1])), np.full((*q.shape[:2], 2), -np.inf)
    for batch in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*map(int, starts[batch : batch + 2])) for starts in (cu_seqlens_q, cu_seqlens_k))
        by_head = [x.swapaxes(0, 1) for x in (q[queries], k[keys], v[keys], result[queries], statistics[queries])]
        _attend(by_head[0], by_head[1], by_head[2], None, batch, settings, by_head[3], by_head[4])
    return settings.returned(result, statistics.sum(axis=-1).T, statistics)


def _batched(
    q: Floats, cache_of: Any, head_dim_v: int, room: int, mask: Any, q_lengths: Any, kv_lengths: Any, settings: Settings
) -> Any:
    result, statistics = np.zeros((*q.shape[:3], head_dim_v)), np.full((*q.shape[:3], 2), -np.inf)
    for batch in range(len(q)):
        queries, keys = _length_of(q_lengths, batch, len(q), q.shape[2]), _length_of(kv_lengths, batch, len(q), room)
        k, v = (x[:, :keys] for x in cache_of(batch, keys))
        seq_mask = None if mask is None else np.broadcast_to(mask, (*q.shape[:3], room))[batch, :, :queries, :keys]
        rows = np.s_[batch, :, :queries]
        _attend(q[rows], k, v, seq_mask, batch, settings, result[rows], statistics[rows])
    return settings.returned(result, statistics.sum(axis=-1), statistics)


def _length_of(lengths: Any, batch: int, count: int, room: int) -> int:
    return room if lengths is None else int(np.broadcast_to(lengths, count)[batch])


def _attend(
    q: Floats, k: Floats, v: Floats, mask: Any, batch: int, settings: Settings, result: Floats, statistics: Floats
) -> None:
    """Fill in one sequence's result and statistics, whose unit is 1. The arrays are (heads, tokens, head_dim)."""
    heads, (kv_heads, keys, _) = len(q), k.shape
    v = v.astype(np.float64)
    for rows, scores, _ in _scores(q, k, mask, batch, settings):
        row_max = scores.max(axis=-1, keepdims=True)
        p = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
        row_sum = p.sum(axis=-1, keepdims=True)
        acc_o = (p.reshape(kv_heads, -1, keys) @ v).reshape(heads, -1, v.shape[-1])
        result[:, rows] = np.where(row_sum == 0, 0, acc_o / row_sum)
        statistics[:, rows] = np.concatenate([row_max, np.log(row_sum)], axis=-1)


def _scores(q: Floats, k: Floats, mask: Any, batch: int, settings: Settings) -> Iterator[tuple[slice, Floats, Floats]]:
    """For a few queries at a time: their rows, their final scores, and those scores as the cap left them."""
    (heads, queries, head_dim), (kv_heads, keys, _), (left, right) = q.shape, k.shape, settings.window
    if not (keys and heads):
        return
    k = k.astype(np.float64)
    block_m = max(_SCORES_AT_ONCE // max(heads * keys, 1), 1)
    for first in range(0, queries, block_m):
        rows = slice(first, first + block_m)
        head, position, key = np.ix_(np.arange(heads), np.arange(keys - queries, keys)[rows], np.arange(keys))
        grouped = q[:, rows].astype(np.float64).reshape(kv_heads, -1, head_dim)
        scores = (grouped @ k.mT).reshape(heads, position.size, keys) * settings.scale_for(head_dim)
        if settings.softcap is not None:
            scores = settings.softcap * np.tanh(scores / settings.softcap)
        capped = scores
        if settings.score_mod is not None:
            scores = settings.score_mod.on_host(
                scores, *(np.asarray(x, np.int32) for x in (batch, head, position, key))
            )
        if mask is not None:
            sliced = mask[:, rows]
            scores = np.where(sliced, scores, -np.inf) if mask.dtype == bool else scores + sliced.astype(np.float64)
        ahead = key - position
        hidden = (ahead < (-np.inf if left is None else -left)) | (ahead > (np.inf if right is None else right))
        yield rows, np.where(hidden, -np.inf, scores), capped


def dense_backward(*arrays: Any, settings: Settings, deterministic: bool) -> tuple[Floats, ...]:
    """The softmax is taken afresh, so the result and the statistics go unused."""
    q, k, v, _, _, d_result, d_lse, mask, q_lengths, kv_lengths = arrays
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    for batch in range(len(q)):
        queries = np.s_[batch, :, : _length_of(q_lengths, batch, len(q), q.shape[2])]
        keys = np.s_[batch, :, : _length_of(kv_lengths, batch, len(q), k.shape[2])]
        seq_mask = None if mask is None else np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))[*queries, keys[-1]]
        cotangents = d_result[queries], None if d_lse is None else d_lse[queries]
        _attend_backward(
            (q[queries], k[keys], v[keys]), cotangents, seq_mask, settings, (dq[queries], dk[keys], dv[keys])
        )
    return dq, dk, dv


def packed_backward(*arrays: Any, settings: Settings, deterministic: bool) -> tuple[Floats, ...]:
    q, k, v, _, _, d_result, d_lse, cu_seqlens_q, cu_seqlens_k = arrays
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    for batch in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*map(int, starts[batch : batch + 2])) for starts in (cu_seqlens_q, cu_seqlens_k))
        sliced = q[queries], k[keys], v[keys], dq[queries], dk[keys], dv[keys], d_result[queries]
        by_head = tuple(x.swapaxes(0, 1) for x in sliced)
        _attend_backward(
            by_head[:3], (by_head[6], None if d_lse is None else d_lse[:, queries]), None, settings, by_head[3:6]
        )
    return dq, dk, dv


def _attend_backward(
    inputs: tuple[Floats, ...], cotangents: Any, mask: Any, settings: Settings, found: tuple[Floats, ...]
) -> None:
    """Fill in one sequence's gradients. The arrays are (heads, tokens, head_dim)."""
    (q, k, v), (d_result, d_lse), (dq, dk, dv) = (x.astype(np.float64) for x in inputs), cotangents, found

    def grouped(x: Floats) -> Floats:
        return x.reshape(len(k), -1, x.shape[-1])

    for rows, scores, capped in _scores(q, k, mask, 0, settings):
        row_max = scores.max(axis=-1, keepdims=True)
        dead = row_max == -np.inf
        p = np.exp(scores - np.where(dead, 0, row_max))
        p /= np.where(dead, 1, p.sum(axis=-1, keepdims=True))
        do = grouped(d_result[:, rows].astype(np.float64))
        dp = (do @ v.mT).reshape(scores.shape)
        delta = (p * dp).sum(axis=-1, keepdims=True) - (0 if d_lse is None else d_lse[:, rows, None])
        ds = p * (dp - np.where(dead, 0, delta)) * settings.scale_for(q.shape[-1])
        if settings.softcap is not None:
            ds *= 1 - (capped / settings.softcap) ** 2
        dq[:, rows] = (grouped(ds) @ k).reshape(len(q), -1, q.shape[-1])
        dk += grouped(ds).mT @ grouped(q[:, rows])
        dv += grouped(p).mT @ do
