"""Planning `rope`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.attention.indices import Range, as_heads, as_indices
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View

if TYPE_CHECKING:
    import numbakern.attention.rope.pairs

POSITIONS = Range("positions", "the rows of cos")
THREADS = 128
HEADS = 4
"""That one thread turns by the same angles, which it reads once."""

_ROPE = KernelRef("rope", lambda: numbakern.attention.rope.pairs.build)


@dataclass(frozen=True)
class RopeConfig:
    dtype: DType
    table: DType
    count: int
    """Pairs for each thread. With more than one, every access is a vector."""
    interleaved: bool


def lower(
    program: Program,
    result: View,
    x: View,
    cos: View,
    sin: View,
    positions: View | None,
    *,
    interleaved: bool,
    sense: int = 1,
) -> None:
    """A `sense` of -1 turns the other way."""
    (batch, heads, tokens, size), (rows, pairs) = x.shape, cos.shape
    table = dtypes.promote(cos.dtype, sin.dtype)
    cos, sin = (view if view.dtype == table else copies.contiguous(program, view, table) for view in (cos, sin))
    count = VECTOR_BYTES // x.itemsize
    if not all(view.vectorizable(count) for view in (x, cos, sin)):
        count = 1
    runs = (size - pairs) // count  # one for each run of pairs, and one for each run of the rest
    shape = batch, ceil_div(heads, HEADS), tokens, runs
    total = batch * shape[1] * tokens * runs
    tables = [(view, *view.strides) for view in (cos, sin)]
    arguments = as_heads(result), as_heads(x), x.strides[3], *tables, as_indices(program, positions, batch, tokens)
    program.launch(
        _ROPE,
        RopeConfig(x.dtype, table, count, interleaved),
        (*arguments, (total, heads, tokens, runs, rows, pairs), sense, positions and POSITIONS.fault(program)),
        grid=ceil_div(total, THREADS),
        block=THREADS,
    )
