"""Planning `rope` and the gradients of its tables."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.attention.checks import Range
from numbakern.attention.params import as_heads, as_indices
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Arguments

if TYPE_CHECKING:
    import numbakern.attention.rope.rotate

POSITIONS = Range("positions", "the rows of cos")
THREADS = 128
HEADS = 4
"""The heads that one thread takes at once: it reads their angles once, and their loads are in flight together."""

_ROPE = KernelRef("rope", lambda: numbakern.attention.rope.rotate.build)
_ROPE_BWD_TABLES = KernelRef("rope_bwd_tables", lambda: numbakern.attention.rope.rotate.build_table_gradients)


@dataclass(frozen=True)
class RopeConfig:
    dtype: DType
    table: DType
    count: int
    """The pairs for each thread. With more than one, every access is a vector."""
    interleaved: bool


class Extents(NamedTuple):
    threads: I64
    heads: I64
    tokens: I64
    vectors: I64
    """A row has one for each `count` pairs, and one for each `count` entries beyond them."""
    positions: I64
    pairs: I32


class TableExtents(NamedTuple):
    warps: I64
    positions: I64
    batch: I64
    heads: I64
    tokens: I64
    pairs: I64
    pair_stride: I64
    partner: I64
    """The bytes from a pair's first entry to its second."""


def lower(
    program: Program, y: View, x: View, cos: View, sin: View, positions: Any, *, interleaved: bool, sign: int = 1
) -> None:
    """A `sign` of -1 rotates the other way."""
    (batch, heads, tokens, head_dim), (rows, pairs) = x.shape, cos.shape
    table = dtypes.promote(cos.dtype, sin.dtype)
    cos, sin = (view if view.dtype == table else copies.contiguous(program, view, table) for view in (cos, sin))
    count = VECTOR_BYTES // x.itemsize
    if not all(view.vectorizable(count) for view in (x, cos, sin)):
        count = 1
    vectors = (head_dim - pairs) // count
    threads = batch * ceil_div(heads, HEADS) * tokens * vectors
    arguments = Arguments(
        y=as_heads(y),
        x=as_heads(x),
        x_stride=x.strides[3],
        cos=cos.tensor(),
        sin=sin.tensor(),
        positions=as_indices(program, positions, batch, tokens),
        extents=Extents(threads=threads, heads=heads, tokens=tokens, vectors=vectors, positions=rows, pairs=pairs),
        sign=sign,
        fault=POSITIONS.fault(program) if positions else 0,
    )
    config = RopeConfig(x.dtype, table, count, interleaved)
    program.launch(_ROPE, config, arguments, grid=ceil_div(threads, THREADS), block=THREADS)


def lower_table_gradients(
    program: Program, found: Any, dy: View, x: View, positions: Any, *, shape: tuple[int, int], interleaved: bool
) -> None:
    if not x.size:
        for table in found:
            copies.fill(program, table)
        return
    (rows, pairs), (batch, heads, tokens, _) = shape, x.shape
    dy, x = (view if view.unit_stride() else copies.contiguous(program, view) for view in (dy, x))
    extents = TableExtents(
        warps=rows * ceil_div(pairs, 32),
        positions=rows,
        batch=batch,
        heads=heads,
        tokens=tokens,
        pairs=pairs,
        pair_stride=x.itemsize * (2 if interleaved else 1),
        partner=x.itemsize * (1 if interleaved else pairs),
    )
    arguments = Arguments(
        d_cos=found[0].address,
        d_sin=found[1].address,
        dy=as_heads(dy),
        x=as_heads(x),
        positions=as_indices(program, positions, batch, tokens),
        extents=extents,
        fault=POSITIONS.fault(program) if positions else 0,
    )
    program.launch(_ROPE_BWD_TABLES, x.dtype, arguments, grid=ceil_div(32 * extents.warps, THREADS), block=THREADS)
