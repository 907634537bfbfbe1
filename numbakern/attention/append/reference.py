"""Appending to a cache in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def append_kv(
    k_cache: NDArray[Any], v_cache: NDArray[Any], k: NDArray[Any], v: NDArray[Any], positions: Any, page_table: Any
) -> None:
    batch, _, count, _ = k.shape
    sequences = np.arange(batch)[:, None]
    tokens = np.broadcast_to(positions, batch).astype(np.int64)[:, None] + np.arange(count)
    for cache, new in ((k_cache, k), (v_cache, v)):
        if page_table is None:
            cache[sequences, :, tokens] = new.swapaxes(1, 2)
        elif new.size:
            entries, slots = np.divmod(tokens, cache.shape[1])
            cache[page_table[sequences, entries], slots] = new.swapaxes(1, 2)
