"""`rope`: its checks, its definition in NumPy, and the launches of its kernels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.attention.checks import Range, check_indices, indexed_op, on_host
from numbakern.attention.params import as_heads, as_indices
from numbakern.attention.settings import as_flag
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.compiler.parameters import I32, I64, Arguments

if TYPE_CHECKING:
    import numbakern.attention.rope.rotate

_POSITIONS = Range("positions", "the rows of cos")
THREADS = 128
HEADS = 4
"""The heads that one thread takes at once: it reads their angles once, and their loads are in flight together."""

_KERNEL = KernelRef("rope", lambda: numbakern.attention.rope.rotate.build)
_TABLES_KERNEL = KernelRef("rope_bwd_tables", lambda: numbakern.attention.rope.rotate.build_table_gradients)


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


@declare()
def rope(
    x: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Rotary position embedding: rotate pairs of the entries of `x`, (B, H, S, D), by each token's angles.

    `cos` and `sin` are (positions, R), with 2R ≤ D. Entry i pairs with i + R, or 2i with 2i + 1 if `interleaved`, and
    entries from 2R on are kept. `positions` broadcasts to (B, S), and defaults to 0, 1, ....

    >>> cos, sin = np.array([[1.0], [0.0]]), np.array([[0.0], [1.0]])  # no turn, then a quarter turn
    >>> nk.rope(np.array([[[[1.0, 2.0], [1.0, 2.0]]]]), cos, sin)[0, 0]
    array([[ 1.,  2.],
           [-2.,  1.]])
    """
    return _ROPE(x, cos, sin, positions, out=out, stream=stream, interleaved=as_flag("interleaved", interleaved))


def _check(x: View, cos: View, sin: View, positions: View | None, *, interleaved: bool) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOATS)
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}; expected (B, H, S, D)")
    check_tables(cos, sin, "x", x)
    batch, _, tokens, _ = x.shape
    if positions is None and cos.shape[0] < tokens:
        raise ValueError(f"cos has shape {cos.shape}; expected a row for each of the {tokens} tokens of x")
    check_indices("positions", positions, (batch, tokens), "a position for each token")
    return Spec(x.shape, x.dtype)


def check_tables(cos: View, sin: View, name: str, x: View) -> None:
    """`x` is what they rotate, and `name` is its name."""
    dtypes.require_dtype("cos", cos.dtype, dtypes.FLOATS)
    dtypes.require_dtype("sin", sin.dtype, dtypes.FLOATS)
    most = x.shape[-1] // 2
    if cos.ndim != 2 or cos.shape[1] > most:
        raise ValueError(
            f"cos has shape {cos.shape}; expected (positions, R) with R at most {most}, half of {name}'s D"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {sin.shape}; expected {cos.shape}, as cos has")


def check_positions(x: Any, positions: Any, rows: int) -> None:
    _POSITIONS.check(on_host(positions, x.shape[0], x.shape[2]), rows - 1)


def check_values(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool) -> None:
    check_positions(x, positions, cos.shape[0])


def reference(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool) -> Any:
    batch, _, tokens, _ = x.shape
    rows = np.broadcast_to(np.arange(tokens) if positions is None else positions, (batch, tokens))
    cosine, sine = (table[rows][:, None].astype(np.float64) for table in (cos, sin))
    first, second = halves(cos.shape[1], interleaved)
    result = x.astype(np.float64)
    result[first], result[second] = (
        result[first] * cosine - result[second] * sine,
        result[second] * cosine + result[first] * sine,
    )
    return result


def halves(pairs: int, interleaved: bool) -> tuple[Any, Any]:
    """Indices of the first entry of each pair, and of the second."""
    if interleaved:
        return np.s_[..., 0 : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]
    return np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs]


def in_one_dtype(program: Program, cos: View, sin: View) -> list[View]:
    table = dtypes.promote(cos.dtype, sin.dtype)
    return [view if view.dtype == table else copies.contiguous(program, view, table) for view in (cos, sin)]


def lower(
    program: Program, y: View, x: View, cos: View, sin: View, positions: Any, *, interleaved: bool, sign: int = 1
) -> None:
    """A `sign` of -1 rotates the other way."""
    (batch, heads, tokens, head_dim), (rows, pairs) = x.shape, cos.shape
    if positions and not (heads and pairs):  # no thread below would read a position
        lower_tables(program, (y, y), x, x, positions, shape=(rows, 0), interleaved=interleaved)
    cos, sin = in_one_dtype(program, cos, sin)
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
        fault=_POSITIONS.fault(program) if positions else 0,
    )
    config = RopeConfig(x.dtype, cos.dtype, count, interleaved)
    program.launch(_KERNEL, config, arguments, grid=ceil_div(threads, THREADS), block=THREADS)


def lower_tables(
    program: Program, found: Any, dy: View, x: View, positions: Any, *, shape: tuple[int, int], interleaved: bool
) -> None:
    """The kernel also checks every position, and does only that if the tables have no entries."""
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
        fault=_POSITIONS.fault(program) if positions else 0,
    )
    grid = max(ceil_div(32 * extents.warps, THREADS), bool(positions))
    program.launch(_TABLES_KERNEL, x.dtype, arguments, grid=grid, block=THREADS)


_ROPE = indexed_op(
    "rope",
    ("x", "cos", "sin", "positions?"),
    _check,
    reference,
    lower,
    check_values=check_values,
    elementwise=True,
)
