"""`append_kv`."""

from typing import Any

import numpy as np

from numbakern.attention.append_kv import plans, reference
from numbakern.attention.checks import check_indices, check_page_table, on_host
from numbakern.base import dtypes
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.view import View


@declare(updates=("k_cache", "v_cache"))
def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    positions: Any,
    *,
    page_table: Any = None,
    lengths: Any = None,
    out: None = None,
    stream: Any = None,
) -> None:
    """Write new keys and values, (B, Hkv, S, D) and (B, Hkv, S, Dv), into their caches in place.

    `positions`, (B,), is where each sequence's first new token goes, and a negative one skips its sequence.
    `lengths`, (B,), says how many of a sequence's S tokens are real. The rest are padding, and are not written.

    The caches are (B, Hkv, room, D), or with a `page_table` (P, page_size, Hkv, D), as for `paged_attention`. `k` and
    `v` are cast to their caches' dtypes. A token with no place in the cache is a `ValueError`.
    """
    if out is not None:
        raise TypeError(f"out is {type(out).__name__}; expected None, as append_kv writes its caches and has no result")
    _APPEND(k_cache, v_cache, k, v, positions, page_table, lengths, stream=stream)


def _check(
    k_cache: View, v_cache: View, k: View, v: View, positions: View, page_table: View | None, lengths: View | None
) -> None:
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
    check_indices("lengths", lengths, (batch,), "a length for each sequence")
    if page_table:
        check_page_table(page_table, batch)
    room = _room(k_cache, page_table)
    if k.shape[2] > room and not (lengths and room):
        raise ValueError(f"k has {k.shape[2]} tokens; expected at most the {room} of a sequence's cache")


def _room(k_cache: Any, page_table: Any) -> int:
    """The tokens that one sequence may have."""
    if page_table is None:
        return int(k_cache.shape[2])
    return int(k_cache.shape[1] * page_table.shape[1]) if k_cache.shape[0] else 0


def _check_values(k_cache: Any, v_cache: Any, k: Any, v: Any, positions: Any, page_table: Any, lengths: Any) -> None:
    """Whatever depends on an array of the device is left to the kernel."""
    (batch, _, tokens, _), room = k.shape, _room(k_cache, page_table)
    plans.LENGTHS.check(on_host(lengths), min(tokens, room))
    if on_host(positions) is None or (lengths is not None and on_host(lengths) is None):
        return
    starts = np.broadcast_to(positions, batch)
    counts = np.broadcast_to(tokens if lengths is None else lengths, batch).astype(np.int64)
    if (full := np.flatnonzero((counts > 0) & (starts > room - counts))).size:
        plans.POSITIONS.check(starts[full[:1]], room - int(counts[full[0]]))
    if on_host(page_table) is not None and room:
        sequences, _, targets = reference.written(k.shape, starts, counts)
        plans.PAGES.check(page_table[sequences, targets // k_cache.shape[1]], k_cache.shape[0] - 1)


_APPEND = Op(
    "append_kv",
    ("k_cache", "v_cache", "k", "v", "positions", "page_table?", "lengths?"),
    _check,
    reference.append_kv,
    plans.lower,
    updates=("k_cache", "v_cache"),
    check_values=_check_values,
    sees_shapes=True,
)
