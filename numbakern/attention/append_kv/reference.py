"""Appending to a cache in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def append_kv(
    k_cache: Floats, v_cache: Floats, k: Floats, v: Floats, positions: Any, page_table: Any, lengths: Any
) -> None:
    sequences, tokens, targets = written(k.shape, positions, lengths)
    for cache, new in ((k_cache, k), (v_cache, v)):
        if page_table is None:
            cache[sequences, :, targets] = new[sequences, :, tokens]
        elif targets.size:
            entries, slots = np.divmod(targets, cache.shape[1])
            cache[page_table[sequences, entries], slots] = new[sequences, :, tokens]


def written(shape: tuple[int, ...], positions: Any, lengths: Any) -> tuple[NDArray[np.int64], ...]:
    """For each token that is written, from k of this `shape`: its sequence, its index in k, and that in the cache."""
    batch, _, count, _ = shape
    starts, counts = np.broadcast_to(positions, batch), np.broadcast_to(count if lengths is None else lengths, batch)
    sequences, tokens = np.nonzero((starts >= 0)[:, None] & (np.arange(count) < counts[:, None]))
    return sequences, tokens, starts[sequences].astype(np.int64) + tokens
