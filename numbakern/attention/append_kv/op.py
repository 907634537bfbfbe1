"""`append_kv`: its checks, its definition in NumPy, and the launch of its one kernel."""

from dataclasses import dataclass, replace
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
from numbakern.attention.params import Indices, as_heads, as_indices, as_paged_kv
from numbakern.attention.problem import as_one_batch
from numbakern.attention.rope import op as rope
from numbakern.attention.settings import as_flag
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View, tensor_of
from numbakern.compiler.parameters import I32, I64, Address, Arguments, Tensor2, Tensor3

if TYPE_CHECKING:
    import numbakern.attention.append_kv.scatter

THREADS = 128
LENGTHS = Range("lengths", "the tokens that both k and the cache have room for")
STARTS = Range("cu_seqlens", "the tokens of k")
POSITIONS = Range("positions", "so that the new tokens fit the cache")
POSITIONS_IN_TABLES = Range("positions", "so that the new tokens have rows of cos")
ROPE_POSITIONS = Range("rope_positions", "the rows of cos")
PAGES = Range("page_table", "the pages of k_cache")

_APPEND_KV = KernelRef("append_kv", lambda: numbakern.attention.append_kv.scatter.build)


@dataclass(frozen=True)
class Vector:
    """What a thread writes of a query, a key or a value: `count` elements."""

    new: DType
    cache: DType
    count: int
    table: DType | None = None
    """The dtype of `cos` and `sin`, if the elements are rotated."""
    interleaved: bool = False


@dataclass(frozen=True)
class AppendConfig:
    q: Vector | None
    k: Vector
    v: Vector
    paged: bool
    packed: bool


class Copy(NamedTuple):
    """For the queries, the result stands for the cache."""

    cache: Tensor3
    new: Tensor3
    cache_stride: I64
    new_stride: I64
    """These two lead from one vector of a row to the next."""
    vectors: I64
    scale: KVScale


class Sequences(NamedTuple):
    positions: Indices
    signed: I32
    """Whether a position may be negative."""
    lengths: Indices
    """If the tokens are packed, this is `cu_seqlens`."""


class Tables(NamedTuple):
    cos: Tensor2
    sin: Tensor2
    rows: I64
    pairs: I64
    positions: Indices
    """Each token's row. If their address is 0, it is the token's place in its sequence's cache."""


class Extents(NamedTuple):
    threads: I64
    batch: I64
    kv_heads: I64
    heads: I64
    """The KV heads, and then those of the queries."""
    tokens: I64
    """Those of each sequence, or of all if they are packed."""
    vectors: I64
    room: I64
    """The tokens that one sequence may have."""
    reach: I64
    """The same, or fewer if the tables end sooner."""


class Faults(NamedTuple):
    length: LengthFaults
    position: Address
    rope_position: Address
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
    q: Any
    cos: Any
    sin: Any
    rope_positions: Any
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

    def reach(self, room: int) -> tuple[Range, int]:
        """The check of `positions`, and the place by which a sequence's new tokens must end."""
        if self.cos is not None and self.rope_positions is None and self.cos.shape[0] < room:
            return POSITIONS_IN_TABLES, self.cos.shape[0]
        return POSITIONS, room


@declare(lambda q: q, updates=("k_cache", "v_cache"), returns_if="q")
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
    q: Any = None,
    cos: Any = None,
    sin: Any = None,
    interleaved: bool = False,
    rope_positions: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Write new keys and values, (B, Hkv, S, D) and (B, Hkv, S, Dv), into their caches in place.

    `positions`, (B,), is where each sequence's first new token goes, and a negative one skips its sequence.
    `lengths`, (B,), says how many of a sequence's S tokens are real. The rest are padding, and are not written.
    With `cu_seqlens`, (B + 1,), the new tokens are packed instead, (T, Hkv, D), and those after the last are padding.

    The caches are (B, Hkv, room, D), or with a `page_table` (P, page_size, Hkv, D), as for `paged_attention`. `k` and
    `v` are cast to their caches' dtypes. For a cache of fp8 they are first divided by `k_scale` or `v_scale`, a number
    or (Hkv,), and the quotient saturates. A token with no place in the cache is a `ValueError`.

    `v_cache` and `v` may both be None. `k_cache` and `k` may then lack the axis of heads, as `mla_attention`'s do.

    With `cos` and `sin`, the keys are first rotated as by `rope`, each at its place in the cache, or else at its entry
    of `rope_positions`, (B, S) or (T,). So is `q`, (B, Hq, S, D) or (T, Hq, D), if it is given, and that is the result.
    It has zeros for the tokens that are not written. Without `q` the result is None.

    >>> k_cache, v_cache, token = np.zeros((1, 1, 4, 1)), np.zeros((1, 1, 4, 1)), np.ones((1, 1, 1, 1))
    >>> _ = nk.append_kv(k_cache, v_cache, token, 5 * token, positions=[2])
    >>> v_cache.ravel()
    array([0., 0., 5., 0.])
    >>> cos, sin = np.array([[1.0], [0.0]]), np.array([[0.0], [1.0]])  # no turn, then a quarter turn
    >>> cache, token = np.zeros((1, 1, 2, 2)), np.array([[[[1.0, 2.0]]]])
    >>> nk.append_kv(cache, None, token, None, [1], q=10 * token, cos=cos, sin=sin).ravel()
    array([-20.,  10.])
    >>> cache.ravel()
    array([ 0.,  0., -2.,  1.])
    """
    if out is not None and q is None:
        raise TypeError(f"out is {type(out).__name__}; expected None, as append_kv has no result without q")
    if (v_cache is None) != (v is None):
        raise TypeError(f"{'v' if v is None else 'v_cache'} is None; expected an array, or None for both v_cache and v")
    scales, numbers = kv_scales.split_scales(k_scale, v_scale)
    op, values = (_APPEND_KEYS, ()) if v is None else (_APPEND, (v_cache, v))
    operands = k_cache, k, positions, page_table, lengths, cu_seqlens, *scales, q, cos, sin, rope_positions, *values
    return op(*operands, out=out, stream=stream, numbers=numbers, interleaved=as_flag("interleaved", interleaved))


def _check(*views: Any, numbers: Numbers, interleaved: bool) -> Spec | None:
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
    _check_rotation(given, x.k.shape[:3:2][packed:])
    return given.q and Spec(given.q.shape, given.q.dtype)


def _check_rotation(given: _Operands, tokens: tuple[int, ...]) -> None:
    """`tokens` is (B, S), or (T,) if they are packed."""
    if not (given.cos and given.sin):
        for name in ("cos", "sin", "q", "rope_positions"):
            if getattr(given, name):
                raise TypeError(f"{'sin' if given.cos else 'cos'} is None; expected an array, as {name} is given")
        return
    rope.check_tables(given.cos, given.sin, "k", given.k)
    check_indices("rope_positions", given.rope_positions, tokens, "a position for each token")
    if q := given.q:
        dtypes.require_dtype("q", q.dtype, dtypes.FLOATS)
        first, *others = *tokens, given.k.shape[-1]
        if q.shape[:1] + q.shape[2:] != (first, *others):
            wanted = ", ".join(map(str, (first, "Hq", *others)))
            raise ValueError(f"q has shape {q.shape}; expected ({wanted}), as k is {given.k.shape}")


def _with_heads(operands: tuple[Any, ...]) -> _Operands:
    """Caches and new tokens as (batch, heads, tokens, D). Pages stand for the batch, and packed tokens are one."""
    x = _Operands(*operands)
    paged, packed, headless = x.page_table is not None, x.cu_seqlens is not None, x.k_cache.ndim == 3

    def cache(array: Any) -> Any:
        return array[:, None] if headless else array.swapaxes(1, 2) if paged else array

    def new(array: Any) -> Any:
        array = array[:, None] if headless else array
        return as_one_batch(array) if packed else array

    x = x._replace(k_cache=cache(x.k_cache), k=new(x.k), q=as_one_batch(x.q) if packed else x.q)
    return x if x.v is None else x._replace(v_cache=cache(x.v_cache), v=new(x.v))


def _check_values(*operands: Any, **_: Any) -> None:
    """Whatever depends on an array of the device is left to the kernel."""
    if not any(isinstance(operand, np.ndarray) for operand in operands[2:6]):
        return
    x = _with_heads(operands)
    LENGTHS.check(on_host(x.lengths, x.batch), min(x.k.shape[2], x.room))
    STARTS.check_starts(on_host(x.cu_seqlens), x.k.shape[2])
    if any(each is not None and on_host(each) is None for each in (x.positions, x.lengths, x.cu_seqlens)):
        return
    starts, counts = _starts_and_counts(x)
    allowed, reach = x.reach(x.room)
    if (full := np.flatnonzero((counts > 0) & (starts > reach - counts))).size:
        allowed.check(starts[full[:1]], reach - int(counts[full[0]]))
    if on_host(x.rope_positions) is not None:
        matrices, tokens = _written(x)[1]
        ROPE_POSITIONS.check(np.broadcast_to(x.rope_positions, x.k.shape[:3:2])[matrices, tokens], x.cos.shape[0] - 1)
    if on_host(x.page_table) is not None and x.room:
        sequences, targets = _written(x)[::2]
        PAGES.check(x.page_table[sequences, targets // x.k_cache.shape[2]], x.k_cache.shape[0] - 1)


def _reference(*operands: Any, numbers: Numbers, interleaved: bool) -> Any:
    x, q = _with_heads(operands), _Operands(*operands).q
    sequences, (matrices, tokens), slots = _written(x)
    result = None if q is None else np.zeros(q.shape, q.dtype)
    if not slots.size:
        return result
    source = np.s_[matrices, :, tokens]
    new = [each[source] for _, each, _ in x.pairs]
    if x.cos is not None:
        given = x.rope_positions
        angles = slots if given is None else np.broadcast_to(given, x.k.shape[:3:2])[matrices, tokens]

        def rotated(rows: Any) -> Any:
            turned = rope.reference(rows[:, :, None], x.cos, x.sin, angles[:, None], interleaved=interleaved)
            return turned[:, :, 0].astype(rows.dtype)

        new[0] = rotated(new[0])
        if result is not None:
            (result if x.cu_seqlens is None else as_one_batch(result))[source] = rotated(x.q[source])
    if x.page_table is not None:
        entries, slots = np.divmod(slots, x.k_cache.shape[2])
        sequences = x.page_table[sequences, entries]
    for (cache, _, scale), rows, number in zip(x.pairs, new, numbers, strict=False):
        if cache.dtype in FP8:
            rows, largest = rows.astype(np.float32, copy=False), float(ml_dtypes.finfo(cache.dtype).max)
            np.divide(rows, kv_scales.scale_on_host(scale, number), out=rows, where=rows != 0)
            np.clip(rows, -largest, largest, out=rows)
        cache[sequences, :, slots] = rows
    return result


def _starts_and_counts(x: _Operands) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Each sequence's position, and its new tokens. One that is skipped has none."""
    counts = np.diff(x.cu_seqlens) if x.cu_seqlens is not None else x.k.shape[2] if x.lengths is None else x.lengths
    starts = np.broadcast_to(x.positions, x.batch)
    return starts, np.where(starts >= 0, np.asarray(counts, np.int64), 0)


def _written(x: _Operands) -> tuple[NDArray[np.int64], tuple[Any, Any], NDArray[np.int64]]:
    """For each token that is written: its sequence, its two indices in k, and its place in the sequence's cache."""
    starts, counts = _starts_and_counts(x)
    sequences = np.repeat(np.arange(x.batch), counts)
    offsets = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    source = (sequences, offsets) if x.cu_seqlens is None else (0, x.cu_seqlens[sequences].astype(np.int64) + offsets)
    return sequences, source, starts[sequences].astype(np.int64) + offsets


def _lower(program: Program, result: View | None, *views: Any, numbers: Numbers, interleaved: bool) -> None:
    x = _with_heads(views)
    (matrices, kv_heads, tokens), (pages, page_size), packed = x.k.shape[:3], x.k_cache.shape[::2], bool(x.cu_seqlens)
    tables = rope.in_one_dtype(program, x.cos, x.sin) if x.cos else []

    def copy(cache: View, new: View, tables: list[View], scale: KVScale) -> tuple[Vector, Copy]:
        count = VECTOR_BYTES // new.itemsize
        count = count if all(view.vectorizable(count) for view in (cache, new, *tables)) else 1
        if tables:
            vector = Vector(new.dtype, cache.dtype, count, tables[0].dtype, interleaved)
        elif new.dtype != cache.dtype:
            vector = Vector(new.dtype, cache.dtype, count)
        else:  # the bits are only moved, so one kernel serves every dtype
            moved = dtypes.bits_of(dtypes.COMPLEX128 if count > 1 else new.dtype)
            vector = Vector(moved, moved, 1)
        return vector, Copy(
            cache=as_heads(cache),
            new=as_heads(new),
            cache_stride=cache.strides[3] * count,
            new_stride=new.strides[3] * count,
            vectors=new.shape[3] // count if new.size else 0,
            scale=scale,
        )

    k_scale, v_scale = (
        kv_scales.as_kv_scale(program, scale, number, kv_heads)
        for scale, number in zip((x.k_scale, x.v_scale), numbers, strict=True)
    )
    k_vector, k_copy = copy(x.k_cache, x.k, tables, k_scale)
    nothing = k_copy._replace(vectors=0)
    v_vector, v_copy = (
        copy(x.v_cache, x.v, [], v_scale) if x.v_cache and x.v else (replace(k_vector, table=None), nothing)
    )
    q_vector, q_copy = (
        copy(as_one_batch(result) if packed else result, x.q, tables, k_scale) if x.q and result else (None, nothing)
    )

    # Even with nothing to copy, each token has a thread to check it, and each length or entry of cu_seqlens has one.
    kv_heads, vectors = max(kv_heads, 1), max(q_copy.vectors, k_copy.vectors, v_copy.vectors, 1)
    heads, room = kv_heads + (x.q.shape[1] if x.q else 0), page_size * (x.page_table.shape[1] if x.page_table else 1)
    threads, (allowed, reach) = matrices * heads * max(tokens, 1) * vectors, x.reach(room)
    (cos, sin), (rows, pairs) = tables or (None, None), x.cos.shape if x.cos else (0, 0)
    arguments = Arguments(
        q=q_copy,
        k=k_copy,
        v=v_copy,
        tables=Tables(
            cos=tensor_of(cos, 2),
            sin=tensor_of(sin, 2),
            rows=rows,
            pairs=pairs,
            positions=as_indices(program, x.rope_positions, matrices, tokens),
        ),
        sequences=Sequences(
            positions=as_indices(program, x.positions, x.batch),
            signed=x.positions.dtype.kind == "i",
            lengths=as_indices(program, x.cu_seqlens or x.lengths, x.batch + packed),
        ),
        paged_kv=as_paged_kv(program, x.page_table, page_size, pages),
        extents=Extents(
            threads=threads,
            batch=x.batch,
            kv_heads=kv_heads,
            heads=heads,
            tokens=tokens,
            vectors=vectors,
            room=room,
            reach=reach,
        ),
        faults=Faults(
            length=(STARTS if packed else LENGTHS).length_faults(program, packed=packed),
            position=allowed.fault(program),
            rope_position=ROPE_POSITIONS.fault(program) if x.rope_positions else 0,
            page=PAGES.fault(program),
        ),
    )
    config = AppendConfig(q_vector, k_vector, v_vector, x.page_table is not None, packed)
    program.launch(_APPEND_KV, config, arguments, grid=ceil_div(max(threads, x.batch + packed), THREADS), block=THREADS)


def _op(*values: str) -> Op:
    optional = "page_table", "lengths", "cu_seqlens", "k_scale", "v_scale", "q", "cos", "sin", "rope_positions"
    operands = "k_cache", "k", "positions", *(f"{name}?" for name in optional), *values
    updates = "k_cache", *values[:1]
    return indexed_op("append_kv", operands, _check, _reference, _lower, updates=updates, check_values=_check_values)


_APPEND, _APPEND_KEYS = _op("v_cache", "v"), _op()
