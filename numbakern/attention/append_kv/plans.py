"""Planning `append_kv`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.attention.checks import Range
from numbakern.attention.params import as_heads, as_indices, as_paged_kv
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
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


def lower(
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
            vectors=new.shape[3] // count,
        )

    (k_bytes, k_copy), (v_bytes, v_copy) = copy(k_cache, k), copy(v_cache, v)
    vectors, room = max(k_copy.vectors, v_copy.vectors), page_size * (table.shape[1] if table else 1)
    threads, paged_kv = batch * heads * tokens * vectors, as_paged_kv(program, table, page_size, pages)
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
