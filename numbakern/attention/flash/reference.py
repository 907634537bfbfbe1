"""Attention in NumPy, computed in float64 for a few queries at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.attention.flash.rule import Rule

Floats = NDArray[Any]

_SCORES_AT_ONCE = 1 << 22


def dense(q: Floats, k: Floats, v: Floats, mask: Any, q_lengths: Any, kv_lengths: Any, *, rule: Rule) -> Any:
    return _batched(
        q, lambda batch, length: (k[batch], v[batch]), v.shape[-1], k.shape[2], mask, q_lengths, kv_lengths, rule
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
    rule: Rule,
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

    return _batched(q, gather, v_pages.shape[-1], page_table.shape[1] * size, mask, q_lengths, kv_lengths, rule)


def packed(q: Floats, k: Floats, v: Floats, cu_seqlens_q: Any, cu_seqlens_k: Any, *, rule: Rule) -> Any:
    result, statistics = np.zeros((*q.shape[:2], v.shape[-1])), np.full((*q.shape[:2], 2), -np.inf)
    for batch in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*map(int, starts[batch : batch + 2])) for starts in (cu_seqlens_q, cu_seqlens_k))
        by_head = [x.swapaxes(0, 1) for x in (q[queries], k[keys], v[keys], result[queries], statistics[queries])]
        _attend(by_head[0], by_head[1], by_head[2], None, batch, rule, by_head[3], by_head[4])
    return rule.returned(result, statistics.sum(axis=-1).T, statistics)


def _batched(
    q: Floats, cache_of: Any, width: int, room: int, mask: Any, q_lengths: Any, kv_lengths: Any, rule: Rule
) -> Any:
    result, statistics = np.zeros((*q.shape[:3], width)), np.full((*q.shape[:3], 2), -np.inf)
    for batch in range(len(q)):
        queries, keys = length_of(q_lengths, batch, len(q), q.shape[2]), length_of(kv_lengths, batch, len(q), room)
        k, v = (x[:, :keys] for x in cache_of(batch, keys))
        own_mask = None if mask is None else np.broadcast_to(mask, (*q.shape[:3], room))[batch, :, :queries, :keys]
        rows = np.s_[batch, :, :queries]
        _attend(q[rows], k, v, own_mask, batch, rule, result[rows], statistics[rows])
    return rule.returned(result, statistics.sum(axis=-1), statistics)


def length_of(lengths: Any, batch: int, count: int, room: int) -> int:
    return room if lengths is None else int(np.broadcast_to(lengths, count)[batch])


def _attend(
    q: Floats, k: Floats, v: Floats, mask: Any, batch: int, rule: Rule, result: Floats, statistics: Floats
) -> None:
    """Fill in one sequence's result and statistics, whose unit is 1. The arrays are (heads, tokens, size)."""
    heads, (kv_heads, keys, _) = len(q), k.shape
    v = v.astype(np.float64)
    for rows, scores, _ in scored(q, k, mask, batch, rule):
        peak = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(axis=-1, keepdims=True)
        sums = (weights.reshape(kv_heads, -1, keys) @ v).reshape(heads, -1, v.shape[-1])
        result[:, rows] = np.where(total == 0, 0, sums / total)
        statistics[:, rows] = np.concatenate([peak, np.log(total)], axis=-1)


def scored(q: Floats, k: Floats, mask: Any, batch: int, rule: Rule) -> Iterator[tuple[slice, Floats, Floats]]:
    """For a few queries at a time: their rows, their final scores, and those scores as the cap left them."""
    (heads, queries, depth), (kv_heads, keys, _), (left, right) = q.shape, k.shape, rule.reach
    if not (keys and heads):
        return
    k = k.astype(np.float64)
    step = max(_SCORES_AT_ONCE // max(heads * keys, 1), 1)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        head, position, key = np.ix_(np.arange(heads), np.arange(keys - queries, keys)[rows], np.arange(keys))
        grouped = q[:, rows].astype(np.float64).reshape(kv_heads, -1, depth)
        scores = (grouped @ k.mT).reshape(heads, position.size, keys) * rule.scale_for(depth)
        if rule.softcap is not None:
            scores = rule.softcap * np.tanh(scores / rule.softcap)
        capped = scores
        if rule.score_mod is not None:
            scores = rule.score_mod.on_host(scores, *(np.asarray(x, np.int32) for x in (batch, head, position, key)))
        if mask is not None:
            own = mask[:, rows]
            scores = np.where(own, scores, -np.inf) if mask.dtype == bool else scores + own.astype(np.float64)
        ahead = key - position
        hidden = (ahead < (-np.inf if left is None else -left)) | (ahead > (np.inf if right is None else right))
        yield rows, np.where(hidden, -np.inf, scores), capped
