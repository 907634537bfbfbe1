"""`append_kv`."""

from typing import Any

import numpy as np

from numbakern.attention.append import plans, reference
from numbakern.attention.indices import check_indices, check_page_table, check_range, on_host
from numbakern.base import dtypes
from numbakern.call.op import Op
from numbakern.call.view import View


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    positions: Any,
    *,
    page_table: Any = None,
    out: None = None,
    stream: Any = None,
) -> None:
    """Write new keys and values, (B, Hkv, S, D) and (B, Hkv, S, Dv), into their caches in place.

    `positions`, (B,), is where each sequence's first new token goes. The caches are (B, Hkv, room, D), or with a
    `page_table` (P, page_size, Hkv, D), as for `paged_attention`. `k` and `v` are cast to their caches' dtypes.
    """
    if out is not None:
        raise TypeError(f"out is {type(out).__name__}; expected None, as append_kv writes its caches and has no result")
    _APPEND(k_cache, v_cache, k, v, positions, page_table, stream=stream)


def _check(k_cache: View, v_cache: View, k: View, v: View, positions: View, page_table: View | None) -> None:
    for name, view in (("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
        if view.ndim != 4:
            raise ValueError(f"{name} has shape {view.shape}; expected four axes")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v has shape {v.shape}; expected it to start with {k.shape[:3]}, as k does")
    batch, heads = k.shape[:2]
    leading = (*k_cache.shape[:2], heads) if page_table else (batch, heads, k_cache.shape[2])
    for name, cache, new in (("k", k_cache, k), ("v", v_cache, v)):
        if cache.shape != (*leading, new.shape[3]):
            raise ValueError(
                f"{name}_cache has shape {cache.shape}; expected {(*leading, new.shape[3])}, as {name} is {new.shape}"
            )
    check_indices("positions", positions, (batch,), "a position for each sequence")
    if page_table:
        check_page_table(page_table, batch)
    if k.shape[2] > _room(k_cache, page_table):
        raise ValueError(
            f"k has {k.shape[2]} tokens; expected at most the {_room(k_cache, page_table)} of a sequence's cache"
        )


def _room(k_cache: Any, page_table: Any) -> int:
    return int(k_cache.shape[2] if page_table is None else k_cache.shape[1] * page_table.shape[1])


def _check_values(k_cache: Any, v_cache: Any, k: Any, v: Any, positions: Any, page_table: Any) -> None:
    (batch, _, tokens, _), starts, table = k.shape, on_host(positions), on_host(page_table)
    check_range("positions", starts, _room(k_cache, page_table) - tokens, f"so that {tokens} more tokens fit the cache")
    if starts is not None and table is not None and tokens:
        entries = (np.broadcast_to(starts, batch).astype(np.int64)[:, None] + np.arange(tokens)) // k_cache.shape[1]
        check_range("page_table", np.take_along_axis(table, entries, 1), k_cache.shape[0] - 1, "the pages of k_cache")


_APPEND = Op(
    "append_kv",
    ("k_cache", "v_cache", "k", "v", "positions", "page_table?"),
    _check,
    reference.append_kv,
    plans.lower,
    updates=("k_cache", "v_cache"),
    check_values=_check_values,
    sees_shapes=True,
)
