"""Attention and its gradients in NumPy, for a few queries at a time.

They are computed in float64. Where a q · k could overflow in the kernels, its large terms are summed apart, as in
`overflow.py`, and in a long double, whose range holds them where it is wider than float64.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.attention.kv_scales import FP8, NO_SCALES, result_dtype, scale_on_host
from numbakern.attention.params import LARGE_PRODUCT
from numbakern.attention.problem import as_one_batch
from numbakern.attention.settings import Settings
from numbakern.base import dtypes

Floats = NDArray[Any]

_SCORES_AT_ONCE = 1 << 22


class _Sequence(NamedTuple):
    """Where one sequence lies in arrays of (batch, heads, tokens, ...), of which packed sequences are one batch."""

    batch: int
    queries: tuple[Any, ...]
    keys: tuple[Any, ...]
    mask: Any = None


def _padded(q: Floats, room: int, mask: Any, q_lengths: Any, kv_lengths: Any) -> Iterator[_Sequence]:
    queries = np.broadcast_to(q.shape[2] if q_lengths is None else q_lengths, len(q)).tolist()
    keys = np.broadcast_to(room if kv_lengths is None else kv_lengths, len(q)).tolist()
    for batch, (m, n) in enumerate(zip(queries, keys, strict=True)):
        own_mask = None if mask is None else np.broadcast_to(mask, (*q.shape[:3], room))[batch, :, :m, :n]
        yield _Sequence(batch, np.s_[batch, :, :m], np.s_[batch, :, :n], own_mask)


def _packed(cu_seqlens_q: Any, cu_seqlens_k: Any) -> Iterator[_Sequence]:
    for batch in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*starts[batch : batch + 2].tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
        yield _Sequence(batch, np.s_[0, :, queries], np.s_[0, :, keys])


def dense(q: Floats, k: Floats, v: Floats, sinks: Any, *extras: Any, settings: Settings, scales: Any) -> Any:
    sequences = ((each, k[each.keys], v[each.keys]) for each in _padded(q, k.shape[2], *extras))
    return settings.returned(*_attend(q, v.shape[-1], sinks, scales, sequences, settings))


def paged(
    q: Floats, k_pages: Floats, v_pages: Floats, *extras: Any, settings: Settings, scales: Any = NO_SCALES
) -> Any:
    """The `extras` end in `mask` and `q_lengths`, or for packed queries in `cu_seqlens_q`."""
    (sinks, page_table, kv_lengths, *rest), (count, size) = extras, k_pages.shape[:2]

    def gather(cache: Floats, sequence: _Sequence) -> Floats:
        entries, slots = np.divmod(np.arange(sequence.keys[2].stop), max(size, 1))
        pages, rows = page_table[sequence.batch, entries], np.zeros((len(slots), *cache.shape[2:]), cache.dtype)
        exists = (pages >= 0) & (pages < count)  # those before every query's window need not
        rows[exists] = cache[pages[exists], slots[exists]]
        return rows.swapaxes(0, 1)

    def attend(q: Floats, found: Iterator[_Sequence]) -> tuple[Floats, Floats, Floats]:
        sequences = ((each, gather(k_pages, each), gather(v_pages, each)) for each in found)
        return _attend(q, v_pages.shape[-1], sinks, scales, sequences, settings)

    if q.ndim == 4:
        return settings.returned(*attend(q, _padded(q, page_table.shape[1] * size, rest[0], rest[1], kv_lengths)))
    lengths = np.broadcast_to(kv_lengths, len(page_table)).tolist()
    found = (each._replace(keys=np.s_[0, :, : lengths[each.batch]]) for each in _packed(*rest, *rest))
    return _as_packed(*attend(as_one_batch(q), found), settings)


def packed(q: Floats, k: Floats, v: Floats, sinks: Any, *cu_seqlens: Any, settings: Settings, scales: Any) -> Any:
    q, k, v = map(as_one_batch, (q, k, v))
    sequences = ((each, k[each.keys], v[each.keys]) for each in _packed(*cu_seqlens))
    return _as_packed(*_attend(q, v.shape[-1], sinks, scales, sequences, settings), settings)


def _as_packed(result: Floats, lse: Floats, statistics: Floats, settings: Settings) -> Any:
    return settings.returned(result[0].swapaxes(0, 1), lse[0], statistics[0].swapaxes(0, 1))


def dense_backward(*arrays: Any, settings: Settings, deterministic: bool) -> tuple[Floats, ...]:
    return _attend_backward(arrays[:7], arrays[7], _padded(arrays[0], arrays[1].shape[2], *arrays[8:]), settings)


def packed_backward(*arrays: Any, settings: Settings, deterministic: bool) -> tuple[Floats, ...]:
    gradients = _attend_backward(map(as_one_batch, arrays[:7]), arrays[7], _packed(*arrays[8:]), settings)
    return *(x[0].swapaxes(0, 1) for x in gradients[:3]), *gradients[3:]


def _attend(
    q: Floats, head_dim_v: int, sinks: Any, scales: Any, sequences: Any, settings: Settings
) -> tuple[Floats, Floats, Floats]:
    """The result, the lse, and the statistics, whose unit is 1. Each of `sequences` comes with its k and v."""
    result, statistics = np.zeros((*q.shape[:3], head_dim_v)), np.full((*q.shape[:3], 2), -np.inf)
    lse = statistics[..., 0].copy()
    for sequence, k, v in sequences:
        dtype, v = result_dtype(q, k, v), v.astype(np.float64)
        if k.dtype in FP8:
            k_scale, v_scale = (scale[..., None] for scale in map(scale_on_host, scales, settings.kv_scales))
            k, v = k.astype(np.float64) * k_scale, v * v_scale
        for rows, p, empty, own_statistics, _ in _softmax(q[sequence.queries], k, sequence, dtype, settings):
            o = (p.reshape(len(v), -1, p.shape[-1]) @ v).reshape(len(p), -1, head_dim_v)
            result[sequence.queries][:, rows] = np.where(empty, 0, o / p.sum(axis=-1, keepdims=True))
            statistics[sequence.queries][:, rows] = own_statistics
        own = statistics[sequence.queries]
        lse[sequence.queries] = own.sum(axis=-1)
        if sinks is not None:
            gap = _sink_gap(sinks, own)
            result[sequence.queries] /= 1 + np.exp(gap)
            lse[sequence.queries] = np.logaddexp(lse[sequence.queries], sinks.astype(np.float64)[:, None])
            own[..., 1:] += np.where(own[..., :1] == -np.inf, 0, np.logaddexp(0, gap))
    return result, lse, statistics


def _sink_gap(sinks: Floats, statistics: Floats) -> Floats:
    """The log of each query's odds for its sink against its keys, (heads, queries, 1). A sink of -inf is none."""
    sinks = sinks.astype(np.float64)[:, None, None]
    return np.where(sinks == -np.inf, sinks, sinks - statistics[..., :1] - statistics[..., 1:])


def _attend_backward(arrays: Any, sinks: Any, sequences: Iterator[_Sequence], settings: Settings) -> tuple[Floats, ...]:
    """The softmax is taken afresh, so the values of the result and of the statistics go unused."""
    *inputs, result, _, d_result, d_lse = arrays
    dq, dk, dv = (np.zeros(x.shape) for x in inputs)
    d_sinks = np.zeros(dq.shape[1])

    def grouped(x: Floats) -> Floats:
        return x.reshape(dk.shape[1], -1, x.shape[-1])

    for sequence in sequences:
        _, queries, keys, _ = sequence
        q, k, v = (x[own].astype(np.float64) for x, own in zip(inputs, (queries, keys, keys), strict=True))
        statistics, deltas = np.full((*q.shape[:2], 2), -np.inf), np.zeros((*q.shape[:2], 1))
        if d_lse is not None:
            deltas -= d_lse[queries][..., None]
        for rows, p, empty, own_statistics, capped in _softmax(q, k, sequence, result.dtype, settings):
            p /= np.where(empty, 1, p.sum(axis=-1, keepdims=True))
            if sinks is not None:
                statistics[:, rows] = own_statistics
                p /= 1 + np.exp(_sink_gap(sinks, own_statistics))
            do = grouped(d_result[queries][:, rows].astype(np.float64))
            dp = (do @ v.mT).reshape(p.shape)
            deltas[:, rows] += np.where(empty, 0, (p * dp).sum(axis=-1, keepdims=True))
            ds = p * (dp - np.where(empty, 0, deltas[:, rows])) * settings.scale_for(q.shape[-1])
            if settings.softcap is not None:
                ds *= 1 - (capped / settings.softcap) ** 2
            dq[queries][:, rows] = (grouped(ds) @ k).reshape(len(q), -1, q.shape[-1])
            dk[keys] += grouped(ds).mT @ grouped(q[:, rows])
            dv[keys] += grouped(p).mT @ do
        if sinks is not None:
            p_sink = 1 / (1 + np.exp(-_sink_gap(sinks, statistics)))
            d_sinks -= np.where(p_sink == 0, 0, p_sink * deltas).sum(axis=(1, 2))
    return (dq, dk, dv) if sinks is None else (dq, dk, dv, d_sinks)


def _softmax(q: Floats, k: Floats, sequence: _Sequence, dtype: Any, settings: Settings) -> Iterator[tuple[Any, ...]]:
    """q and k are one sequence's, (heads, tokens, head_dim), and `dtype` is the result's. For a few queries at a time:

    their rows; p, not yet normalised; whether each sees no key; their statistics; and the scores as the cap left them.
    """
    (heads, queries, head_dim), (kv_heads, keys, _), (left, right) = q.shape, k.shape, settings.window
    if not (keys and heads):
        return
    k, mask = k.astype(np.float64), sequence.mask
    accumulator = dtypes.computed_as(settings.working_dtype(dtype))
    largest, k_bounds = np.finfo(accumulator).max, _bounds(k)
    block_m = max(_SCORES_AT_ONCE // max(heads * keys, 1), 1)
    for first in range(0, queries, block_m):
        rows = slice(first, first + block_m)
        head, position, key = np.ix_(np.arange(heads), np.arange(keys - queries, keys)[rows], np.arange(keys))
        grouped = q[:, rows].astype(np.float64).reshape(kv_heads, -1, head_dim)
        scores = _products(grouped, k, k_bounds, LARGE_PRODUCT[accumulator], settings.scale_for(head_dim))
        scores = scores.reshape(heads, position.size, keys)
        if settings.softcap is not None:
            scores = settings.softcap * np.tanh(scores / settings.softcap)
        capped, ahead = scores, key - position
        hidden = (ahead < (-np.inf if left is None else -left)) | (ahead > (np.inf if right is None else right))
        if settings.score_mod is not None:
            indices = (np.asarray(x, np.int32) for x in (sequence.batch, head, position, key))
            scores = settings.score_mod.on_host(scores.astype(np.float64, copy=False), *indices)
            hidden = hidden | ((scores < -largest) & ~(capped < -largest))
        if mask is not None and mask.dtype == bool:
            hidden = hidden | ~mask[:, rows]
        elif mask is not None:
            bias = mask[:, rows].astype(np.float64)
            scores, hidden = scores + np.where(bias > largest, np.inf, bias), hidden | (bias == -np.inf)
        scores = np.where(hidden, -np.inf, scores)
        row_max = scores.max(axis=-1, keepdims=True)
        p = np.exp(scores - np.where(row_max == -np.inf, 0, row_max)).astype(np.float64, copy=False)
        statistics = np.concatenate([row_max, np.log(p.sum(axis=-1, keepdims=True))], axis=-1)
        yield rows, p, hidden.all(axis=-1, keepdims=True), statistics, capped


def _bounds(x: Floats) -> Floats:
    """The largest finite magnitude in each column of a head."""
    return np.max(abs(x), axis=(0, 1), where=np.isfinite(x), initial=0)


def _products(q: Floats, k: Floats, k_bounds: Floats, large: float, scale: float) -> Floats:
    """`q @ k.mT * scale`."""
    bounds = _bounds(q) * k_bounds
    apart = ~(bounds < large)
    if not apart.any() and bounds.sum() * abs(scale) < LARGE_PRODUCT[dtypes.FLOAT64]:
        return q @ k.mT * scale
    small, rest = q[..., ~apart] @ k[..., ~apart].mT, np.zeros((), np.longdouble)
    for column in np.flatnonzero(apart):
        terms = q[..., column, None].astype(np.longdouble) * k[:, None, :, column]
        small, rest = small + np.where(abs(terms) < large, terms, 0), rest + np.where(abs(terms) < large, 0, terms)
    return (rest + small) * scale
