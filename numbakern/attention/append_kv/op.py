"""`append_kv`: its checks, its definition in NumPy, and the launch of its one kernel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numbakern.attention import kv_scales
from numbakern.attention.checks import (
    LengthFaults,
    Range,
    check_indices,
    check_page_table,
    count_sequences,
    indexed_op,
    on_host,
)
from numbakern.attention.kv_scales import FP8, KVScale, Numbers
from numbakern.attention.problem import as_heads, as_indices, as_one_batch, as_paged_kv
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I64, Address, Arguments, Tensor3

if TYPE_CHECKING:
    import numbakern.attention.append_kv.scatter

THREADS = 128
LENGTHS = Range("lengths", "the tokens that both k and the cache have room for")
STARTS = Range("cu_seqlens", "the tokens of k")
POSITIONS = Range("positions", "so that the new tokens fit the cache")
PAGES = Range("page_table", "the pages of k_cache")

_APPEND_KV = KernelRef("append_kv", lambda: numbakern.attention.append_kv.scatter.build)


@dataclass(frozen=True)
class Vector:
    """What a thread writes of a key or of a value: `count` elements, which are only moved unless the dtypes differ."""

    new: DType
    cache: DType
    count: int


@dataclass(frozen=True)
class AppendConfig:
    k: Vector
    v: Vector
    paged: bool
    packed: bool


class Copy(NamedTuple):
    cache: Tensor3
    new: Tensor3
    cache_stride: I64
    new_stride: I64
    """These two lead from one vector of a row to the next."""
    vectors: I64
    scale: KVScale


class Extents(NamedTuple):
    threads: I64
    batch: I64
    heads: I64
    tokens: I64
    """Those of each sequence, or of all if they are packed."""
    vectors: I64
    room: I64
    """The tokens that one sequence may have."""


class Faults(NamedTuple):
    length: LengthFaults
    position: Address
    page: Address


class _Operands(NamedTuple):
    """The op's views or arrays. `_with_heads` brings them to one layout."""

    k_cache: Any
    k: Any
    positions: Any
    page_table: Any
    lengths: Any
    cu_seqlens: Any
    k_scale: Any
    v_scale: Any
    v_cache: Any = None
    v: Any = None

    @property
    def pairs(self) -> list[tuple[Any, Any, Any]]:
        """Each cache, with its new tokens and its scale."""
        return [(self.k_cache, self.k, self.k_scale), (self.v_cache, self.v, self.v_scale)][: 1 + (self.v is not None)]

    @property
    def batch(self) -> int:
        return int(self.k.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1)

    @property
    def room(self) -> int:
        """The tokens that one sequence may have, given the layout of `_with_heads`."""
        matrices, _, tokens, _ = self.k_cache.shape
        return int(tokens if self.page_table is None else tokens * self.page_table.shape[1] * (matrices > 0))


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
    cu_seqlens: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out: None = None,
    stream: Any = None,
) -> None:
    """Write new keys and values, (B, Hkv, S, D) and (B, Hkv, S, Dv), into their caches in place.

    `positions`, (B,), is where each sequence's first new token goes, and a negative one skips its sequence.
    `lengths`, (B,), says how many of a sequence's S tokens are real. The rest are padding, and are not written.
    With `cu_seqlens`, (B + 1,), the new tokens are packed instead, (T, Hkv, D), and those after the last are padding.

    The caches are (B, Hkv, room, D), or with a `page_table` (P, page_size, Hkv, D), as for `paged_attention`. `k` and
    `v` are cast to their caches' dtypes. For a cache of fp8 they are first divided by `k_scale` or `v_scale`, a number
    or (Hkv,), and the quotient saturates. A token with no place in the cache is a `ValueError`.

    `v_cache` and `v` may both be None. `k_cache` and `k` may then lack the axis of heads, as `mla_attention`'s do.

    >>> k_cache, v_cache, token = np.zeros((1, 1, 4, 1)), np.zeros((1, 1, 4, 1)), np.ones((1, 1, 1, 1))
    >>> _ = nk.append_kv(k_cache, v_cache, token, 5 * token, positions=[2])
    >>> v_cache.ravel()
    array([0., 0., 5., 0.])
    """
    if out is not None:
        raise TypeError(f"out is {type(out).__name__}; expected None, as append_kv writes its caches and has no result")
    if (v_cache is None) != (v is None):
        raise TypeError(f"{'v' if v is None else 'v_cache'} is None; expected an array, or None for both v_cache and v")
    scales, numbers = kv_scales.split_scales(k_scale, v_scale)
    op, values = (_APPEND_KEYS, ()) if v is None else (_APPEND, (v_cache, v))
    op(k_cache, k, positions, page_table, lengths, cu_seqlens, *scales, *values, stream=stream, numbers=numbers)


def _check(*views: Any, numbers: Numbers) -> None:
    given = _Operands(*views)
    packed, paged = given.cu_seqlens is not None, given.page_table is not None
    headless = given.v is None and given.k_cache.ndim == 3
    for name, (cache, new, _) in zip("kv", given.pairs, strict=False):
        dtypes.require_dtype(f"{name}_cache", cache.dtype, kv_scales.CACHE_DTYPES)
        dtypes.require_dtype(name, new.dtype, dtypes.FLOATS)
        if cache.ndim != 4 - headless:
            raise ValueError(f"{name}_cache has shape {cache.shape}; expected four axes")
        if new.ndim != 4 - packed - headless:
            layout = ("T, Hkv, D" if packed else "B, Hkv, S, D").replace("Hkv, ", "" if headless else "Hkv, ")
            raise ValueError(f"{name} has shape {new.shape}; expected ({layout})")
        if new.shape[:-1] != given.k.shape[:-1]:
            raise ValueError(f"v has shape {new.shape}; expected it to start with {given.k.shape[:-1]}, as k does")
    if packed and given.lengths:
        raise TypeError("lengths is given; expected None, as cu_seqlens holds the lengths of packed tokens")

    batch = count_sequences("cu_seqlens", given.cu_seqlens) if packed else given.batch
    heads = () if headless else (given.k.shape[1],)
    leading = (*given.k_cache.shape[:2], *heads) if paged else (batch, *heads, given.k_cache.shape[-2])
    for name, (cache, new, _) in zip("kv", given.pairs, strict=False):
        if cache.shape != (wanted := (*leading, new.shape[-1])):
            raise ValueError(f"{name}_cache has shape {cache.shape}; expected {wanted}, as {name} is {new.shape}")
    check_indices("positions", given.positions, (batch,), "a position for each sequence")
    check_indices("lengths", given.lengths, (batch,), "a length for each sequence")
    if paged:
        check_page_table(given.page_table, batch)

    x = _with_heads(views)
    kv_scales.check_scale("k_scale", x.k_scale, numbers[0], x.k_cache, x.k.shape[1])
    kv_scales.check_scale("v_scale", x.v_scale, numbers[1], x.v_cache, x.k.shape[1])
    if x.k.shape[2] > x.room and not ((x.lengths or packed) and x.room):
        raise ValueError(f"k has {x.k.shape[2]} tokens; expected at most the {x.room} of a sequence's cache")


def _with_heads(operands: tuple[Any, ...]) -> _Operands:
    """Caches and new tokens as (batch, heads, tokens, D). Pages stand for the batch, and packed tokens are one."""
    x = _Operands(*operands)
    paged, packed, headless = x.page_table is not None, x.cu_seqlens is not None, x.k_cache.ndim == 3

    def cache(array: Any) -> Any:
        return array[:, None] if headless else array.swapaxes(1, 2) if paged else array

    def new(array: Any) -> Any:
        array = array[:, None] if headless else array
        return as_one_batch(array) if packed else array

    x = x._replace(k_cache=cache(x.k_cache), k=new(x.k))
    return x if x.v is None else x._replace(v_cache=cache(x.v_cache), v=new(x.v))


def _check_values(*operands: Any, numbers: Numbers) -> None:
    """Whatever depends on an array of the device is left to the kernel."""
    if not any(isinstance(operand, np.ndarray) for operand in operands[2:6]):
        return
    x = _with_heads(operands)
    LENGTHS.check(on_host(x.lengths, x.batch), min(x.k.shape[2], x.room))
    STARTS.check_starts(on_host(x.cu_seqlens), x.k.shape[2])
    if any(each is not None and on_host(each) is None for each in (x.positions, x.lengths, x.cu_seqlens)):
        return
    starts, counts = _starts_and_counts(x)
    if (full := np.flatnonzero((counts > 0) & (starts > x.room - counts))).size:
        POSITIONS.check(starts[full[:1]], x.room - int(counts[full[0]]))
    if on_host(x.page_table) is not None and x.room:
        sequences, _, targets = _written(x)
        PAGES.check(x.page_table[sequences, targets // x.k_cache.shape[2]], x.k_cache.shape[0] - 1)


def _reference(*operands: Any, numbers: Numbers) -> None:
    x = _with_heads(operands)
    sequences, tokens, slots = _written(x)
    if not slots.size:
        return
    source = np.s_[sequences if x.cu_seqlens is None else 0, :, tokens]
    if x.page_table is not None:
        entries, slots = np.divmod(slots, x.k_cache.shape[2])
        sequences = x.page_table[sequences, entries]
    for (cache, new, scale), number in zip(x.pairs, numbers, strict=False):
        rows = new[source]
        if cache.dtype in FP8:
            rows, largest = rows.astype(np.float32, copy=False), float(ml_dtypes.finfo(cache.dtype).max)
            np.divide(rows, kv_scales.scale_on_host(scale, number), out=rows, where=rows != 0)
            np.clip(rows, -largest, largest, out=rows)
        cache[sequences, :, slots] = rows


def _starts_and_counts(x: _Operands) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Each sequence's position, and its new tokens. One that is skipped has none."""
    counts = np.diff(x.cu_seqlens) if x.cu_seqlens is not None else x.k.shape[2] if x.lengths is None else x.lengths
    starts = np.broadcast_to(x.positions, x.batch)
    return starts, np.where(starts >= 0, np.asarray(counts, np.int64), 0)


def _written(x: _Operands) -> tuple[NDArray[np.int64], ...]:
    """For each token that is written: its sequence, its index in k, and that in the sequence's cache."""
    starts, counts = _starts_and_counts(x)
    sequences = np.repeat(np.arange(x.batch), counts)
    offsets = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    tokens = offsets if x.cu_seqlens is None else x.cu_seqlens[sequences].astype(np.int64) + offsets
    return sequences, tokens, starts[sequences].astype(np.int64) + offsets


def _lower(program: Program, _: None, *views: Any, numbers: Numbers) -> None:
    x = _with_heads(views)
    (matrices, heads, tokens), (pages, page_size), packed = x.k.shape[:3], x.k_cache.shape[::2], bool(x.cu_seqlens)

    def copy(cache: View, new: View, scale: View | None, number: float | None) -> tuple[Vector, Copy]:
        if new.dtype != cache.dtype and cache.dtype not in FP8:
            new = copies.contiguous(program, new, cache.dtype)
        count = VECTOR_BYTES // new.itemsize
        count = count if cache.vectorizable(count) and new.vectorizable(count) else 1
        moved = dtypes.bits_of(dtypes.COMPLEX128 if count > 1 else new.dtype)
        return Vector(new.dtype, cache.dtype, count) if cache.dtype in FP8 else Vector(moved, moved, 1), Copy(
            cache=as_heads(cache),
            new=as_heads(new),
            cache_stride=cache.strides[3] * count,
            new_stride=new.strides[3] * count,
            vectors=new.shape[3] // count if new.size else 0,
            scale=kv_scales.as_kv_scale(program, scale, number, heads),
        )

    k_vector, k_copy = copy(x.k_cache, x.k, x.k_scale, numbers[0])
    v_vector, v_copy = copy(x.v_cache, x.v, x.v_scale, numbers[1]) if x.v else (k_vector, k_copy._replace(vectors=0))
    # Even with nothing to copy, each token has a thread to check it, and each length or entry of cu_seqlens has one.
    heads, vectors = max(heads, 1), max(k_copy.vectors, v_copy.vectors, 1)
    threads, room = (
        matrices * heads * max(tokens, 1) * vectors,
        page_size * (x.page_table.shape[1] if x.page_table else 1),
    )
    arguments = Arguments(
        k=k_copy,
        v=v_copy,
        positions=as_indices(program, x.positions, x.batch),
        lengths=as_indices(program, x.cu_seqlens or x.lengths, x.batch + packed),
        signed=x.positions.dtype.kind == "i",
        paged_kv=as_paged_kv(program, x.page_table, page_size, pages),
        extents=Extents(threads=threads, batch=x.batch, heads=heads, tokens=tokens, vectors=vectors, room=room),
        faults=Faults(
            length=(STARTS if packed else LENGTHS).length_faults(program, packed=packed),
            position=POSITIONS.fault(program),
            page=PAGES.fault(program),
        ),
    )
    config = AppendConfig(k_vector, v_vector, x.page_table is not None, packed)
    program.launch(_APPEND_KV, config, arguments, grid=ceil_div(max(threads, x.batch + packed), THREADS), block=THREADS)


def _op(*values: str) -> Op:
    operands = "k_cache", "k", "positions", "page_table?", "lengths?", "cu_seqlens?", "k_scale?", "v_scale?", *values
    updates = "k_cache", *values[:1]
    return indexed_op("append_kv", operands, _check, _reference, _lower, updates=updates, check_values=_check_values)


_APPEND, _APPEND_KEYS = _op("v_cache", "v"), _op()
