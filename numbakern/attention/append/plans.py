"""Planning `append_kv`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numbakern.attention.indices import Range, as_heads, as_indices
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View

if TYPE_CHECKING:
    import numbakern.attention.append.scatter

THREADS = 128
LENGTHS = Range("lengths", "the tokens that both k and the cache have room for")
POSITIONS = Range("positions", "so that the new tokens fit the cache")
PAGES = Range("page_table", "the pages of k_cache")

_APPEND_KV = KernelRef("append_kv", lambda: numbakern.attention.append.scatter.build)


@dataclass(frozen=True)
class AppendConfig:
    key_bytes: int
    value_bytes: int
    """That one thread moves: a vector, or one element."""
    paged: bool


def lower(
    program: Program,
    _: None,
    k_cache: View,
    v_cache: View,
    k: View,
    v: View,
    positions: View,
    page_table: View | None,
    lengths: View | None,
) -> None:
    if page_table:
        k_cache, v_cache = k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    (batch, heads, tokens, _size), (count, room) = k.shape, k_cache.shape[::2]

    def move(cache: View, new: View) -> tuple[int, tuple[Any, ...]]:
        """The bytes of a piece, and the argument `scatter.Move`."""
        new = new if new.dtype == cache.dtype else copies.contiguous(program, new, cache.dtype)
        run = VECTOR_BYTES // new.itemsize
        run = run if cache.vectorizable(run) and new.vectorizable(run) else 1
        steps = cache.strides[3] * run, new.strides[3] * run
        return run * new.itemsize, (as_heads(cache), as_heads(new), *steps, new.shape[3] // run)

    (key_bytes, keys), (value_bytes, values) = move(k_cache, k), move(v_cache, v)
    pieces = max(keys[-1], values[-1])
    total = batch * heads * tokens * pieces
    pages = as_indices(program, page_table, *(page_table.shape if page_table else ())), room, count
    extents = total, heads, tokens, pieces, room * page_table.shape[1] if page_table else room
    places = as_indices(program, positions, batch), as_indices(program, lengths, batch), positions.dtype.kind == "i"
    faults = tuple(allowed.fault(program) for allowed in (LENGTHS, POSITIONS, PAGES))
    program.launch(
        _APPEND_KV,
        AppendConfig(key_bytes, value_bytes, page_table is not None),
        (keys, values, places, pages, extents, faults),
        grid=ceil_div(total, THREADS),
        block=THREADS,
    )
