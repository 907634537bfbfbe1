"""The values that lengths, `cu_seqlens` and pages may hold. They are checked here if they are on the host.

The kernels check them too, in `checks`, and raise the same errors through the arguments that `faults` makes.
"""

from typing import Any

import numpy as np

from numbakern.attention.indices import Range, on_host
from numbakern.call.program import Program

_Q_LENGTHS, _KV_LENGTHS = Range("q_lengths", "the tokens of q"), Range("kv_lengths", "the tokens of k")
_PAGED_LENGTHS = Range("kv_lengths", "the tokens that page_table has room for")
_PAGES = Range("page_table", "the pages of k_pages")
_STARTS = Range("cu_seqlens_q", "the tokens of q"), Range("cu_seqlens_k", "the tokens of k")
_STARTS_LATE = " starts at {value}; expected it to start at 0"
_FALLS = " falls from {limit} to {value}; expected it never to fall"


def check_lengths(q: Any, k: Any, q_lengths: Any, kv_lengths: Any) -> None:
    _Q_LENGTHS.check(on_host(q_lengths), q.shape[2])
    _KV_LENGTHS.check(on_host(kv_lengths), k.shape[2])


def check_starts(q: Any, k: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> None:
    for allowed, starts, tokens in zip(_STARTS, map(on_host, (cu_seqlens_q, cu_seqlens_k)), (q, k), strict=True):
        if starts is not None:
            allowed.check(starts, tokens.shape[0])
            if starts[0]:
                raise ValueError(allowed.name + _STARTS_LATE.format(value=starts[0]))
            if (falls := np.flatnonzero(starts[1:] < starts[:-1])).size:
                raise ValueError(allowed.name + _FALLS.format(limit=starts[falls[0]], value=starts[falls[0] + 1]))


def check_pages(q: Any, k_pages: Any, page_table: Any, q_lengths: Any, kv_lengths: Any, left: int | None) -> None:
    """Only a page that holds a key within some query's reach must exist. The window admits `left` earlier keys."""
    (count, size), (batch, entries) = k_pages.shape[:2], page_table.shape
    _Q_LENGTHS.check(on_host(q_lengths), q.shape[2])
    _PAGED_LENGTHS.check(on_host(kv_lengths), entries * size)
    given = page_table, np.array(q.shape[2]) if q_lengths is None else q_lengths, kv_lengths
    if all(on_host(x) is not None for x in given):
        queries, keys = (np.broadcast_to(x, batch).astype(np.int64)[:, None] for x in given[1:])
        first = 0 if left is None else keys - queries - min(left, entries * size)
        starts = np.arange(entries) * size
        _PAGES.check(page_table[(queries > 0) & (starts < keys) & (starts + size > first)], count - 1)


def faults(program: Program, *, ragged: bool, packed: bool, paged: bool) -> tuple[Any, ...]:
    """The argument `checks.Faults`. A launch with no lengths to read gets none, which spares it the status word."""
    if not ragged:
        return (None,) * 7
    lengths = [
        (
            allowed.fault(program),
            *(program.fault(ValueError, allowed.name + text) if packed else None for text in (_STARTS_LATE, _FALLS)),
        )
        for allowed in (_STARTS if packed else (_Q_LENGTHS, _PAGED_LENGTHS if paged else _KV_LENGTHS))
    ]
    return *lengths, _PAGES.fault(program) if paged else None
