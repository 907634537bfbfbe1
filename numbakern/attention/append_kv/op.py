"""`append_kv`: its checks, its definition in NumPy, and the launch of its one kernel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.attention.checks import Range, check_indices, check_page_table, indexed_op, on_host
from numbakern.attention.problem import as_heads, as_indices, as_paged_kv
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I64, Address, Arguments, Tensor3

if TYPE_CHECKING:
    import numbakern.attention.append_kv.scatter

THREADS = 128
LENGTHS = Range("lengths", "the tokens that both k and the cache have room for")
POSITIONS = Range("positions", "so that the new tokens fit the cache")
PAGES = Range("page_table", "the pages of k_cache")

_APPEND_KV = KernelRef("append_kv", lambda: numbakern.attention.append_kv.scatter.build)


@dataclass(frozen=True)
class AppendConfig:
    k_bytes: int
    v_bytes: int
    """These two are the size of a thread's vector: 16 bytes, or one element."""
    paged: bool


class Copy(NamedTuple):
    cache: Tensor3
    new: Tensor3
    cache_stride: I64
    new_stride: I64
    """These two lead from one vector of a row to the next."""
    vectors: I64


class Extents(NamedTuple):
    threads: I64
    heads: I64
    tokens: I64
    vectors: I64
    room: I64
    """The tokens that one sequence may have."""


class Faults(NamedTuple):
    length: Address
    position: Address
    page: Address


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

    >>> k_cache, v_cache, token = np.zeros((1, 1, 4, 1)), np.zeros((1, 1, 4, 1)), np.ones((1, 1, 1, 1))
    >>> _ = nk.append_kv(k_cache, v_cache, token, 5 * token, positions=[2])
    >>> v_cache.ravel()
    array([0., 0., 5., 0.])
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
    LENGTHS.check(on_host(lengths, batch), min(tokens, room))
    if on_host(positions) is None or (lengths is not None and on_host(lengths) is None):
        return
    starts = np.broadcast_to(positions, batch)
    counts = np.broadcast_to(tokens if lengths is None else lengths, batch).astype(np.int64)
    if (full := np.flatnonzero((counts > 0) & (starts > room - counts))).size:
        POSITIONS.check(starts[full[:1]], room - int(counts[full[0]]))
    if on_host(page_table) is not None and room:
        sequences, _, targets = _written(k.shape, starts, counts)
        PAGES.check(page_table[sequences, targets // k_cache.shape[1]], k_cache.shape[0] - 1)


def _reference(k_cache: Any, v_cache: Any, k: Any, v: Any, positions: Any, page_table: Any, lengths: Any) -> None:
    sequences, tokens, targets = _written(k.shape, positions, lengths)
    for cache, new in ((k_cache, k), (v_cache, v)):
        if page_table is None:
            cache[sequences, :, targets] = new[sequences, :, tokens]
        elif targets.size:
            entries, slots = np.divmod(targets, cache.shape[1])
            cache[page_table[sequences, entries], slots] = new[sequences, :, tokens]


def _written(shape: tuple[int, ...], positions: Any, lengths: Any) -> tuple[NDArray[np.int64], ...]:
    """For each token that is written, from k of this `shape`: its sequence, its index in k, and that in the cache."""
    batch, _, count, _ = shape
    starts, counts = np.broadcast_to(positions, batch), np.broadcast_to(count if lengths is None else lengths, batch)
    sequences, tokens = np.nonzero((starts >= 0)[:, None] & (np.arange(count) < counts[:, None]))
    return sequences, tokens, starts[sequences].astype(np.int64) + tokens


def _lower(
    program: Program, _: None, k_cache: View, v_cache: View, k: View, v: View, positions: View, table: Any, lengths: Any
) -> None:
    if table:
        k_cache, v_cache = k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    (batch, heads, tokens), (pages, page_size) = k.shape[:3], k_cache.shape[::2]

    def copy(cache: View, new: View) -> tuple[int, Copy]:
        """The bytes of a vector, and the kernel's argument."""
        new = new if new.dtype == cache.dtype else copies.contiguous(program, new, cache.dtype)
        count = VECTOR_BYTES // new.itemsize
        count = count if cache.vectorizable(count) and new.vectorizable(count) else 1
        return count * new.itemsize, Copy(
            cache=as_heads(cache),
            new=as_heads(new),
            cache_stride=cache.strides[3] * count,
            new_stride=new.strides[3] * count,
            vectors=new.shape[3] // count if new.size else 0,
        )

    (k_bytes, k_copy), (v_bytes, v_copy) = copy(k_cache, k), copy(v_cache, v)
    vectors, room = max(k_copy.vectors, v_copy.vectors), page_size * (table.shape[1] if table else 1)
    # Even with nothing to copy, each token has a thread to check it, and each sequence has one.
    heads, vectors = max(heads, 1), max(vectors, 1)
    threads, paged_kv = batch * heads * max(tokens, 1) * vectors, as_paged_kv(program, table, page_size, pages)
    arguments = Arguments(
        k=k_copy,
        v=v_copy,
        positions=as_indices(program, positions, batch),
        lengths=as_indices(program, lengths, batch),
        signed=positions.dtype.kind == "i",
        paged_kv=paged_kv,
        extents=Extents(threads=threads, heads=heads, tokens=tokens, vectors=vectors, room=room),
        faults=Faults(length=LENGTHS.fault(program), position=POSITIONS.fault(program), page=PAGES.fault(program)),
    )
    config = AppendConfig(k_bytes, v_bytes, table is not None)
    program.launch(_APPEND_KV, config, arguments, grid=ceil_div(threads, THREADS), block=THREADS)


_APPEND = indexed_op(
    "append_kv",
    ("k_cache", "v_cache", "k", "v", "positions", "page_table?", "lengths?"),
    _check,
    _reference,
    _lower,
    updates=("k_cache", "v_cache"),
    check_values=_check_values,
)
