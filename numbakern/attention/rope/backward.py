"""The backward pass of `rope`, for arguments that the forward call has checked."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from numbakern.attention.indices import as_heads, as_indices, on_host
from numbakern.attention.rope import plans, reference
from numbakern.attention.rope.op import check_values
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View

if TYPE_CHECKING:
    import numbakern.attention.rope.tables

_ROPE_BWD_TABLES = KernelRef("rope_bwd_tables", lambda: numbakern.attention.rope.tables.build)


def _table_gradients(dy: Any, x: Any, positions: Any, *, shape: tuple[int, int], interleaved: bool) -> tuple[Any, ...]:
    (batch, _, tokens, _), (first, second) = x.shape, reference.halves(shape[1], interleaved)
    dy, x, found = dy.astype(np.float64), x.astype(np.float64), np.zeros((2, *shape))
    rows = np.broadcast_to(np.arange(tokens) if positions is None else positions, (batch, tokens))
    np.add.at(found[0], rows, (dy[first] * x[first] + dy[second] * x[second]).sum(axis=1))
    np.add.at(found[1], rows, (dy[second] * x[first] - dy[first] * x[second]).sum(axis=1))
    return tuple(found)


def _lower_tables(
    program: Program, found: Any, dy: View, x: View, positions: Any, *, shape: tuple[int, int], interleaved: bool
) -> None:
    if not x.size:
        for table in found:
            copies.fill(program, table)
        return
    (rows, pairs), size = shape, x.itemsize
    dy, x = (view if view.unit_stride() else copies.contiguous(program, view) for view in (dy, x))
    pairing = (2 * size, size) if interleaved else (size, pairs * size)
    warps, indices = rows * ceil_div(pairs, 32), as_indices(program, positions, x.shape[0], x.shape[2])
    fault = positions and plans.POSITIONS.fault(program)
    program.launch(
        _ROPE_BWD_TABLES,
        x.dtype,
        (*found, as_heads(dy), as_heads(x), indices, (warps, rows, *x.shape[:3], pairs, *pairing), fault),
        grid=ceil_div(32 * warps, plans.THREADS),
        block=plans.THREADS,
    )


ROPE_INPUT = Op(
    "rope_backward",
    ("dy", "cos", "sin", "positions?"),
    lambda dy, *_, interleaved: Spec(dy.shape, dy.dtype),
    lambda dy, cos, sin, positions, interleaved: reference.rope(dy, cos, -sin, positions, interleaved=interleaved),
    partial(plans.lower, sense=-1),
    check_values=check_values,
    sees_shapes=True,
)
"""The gradient of `x`: the cotangent, turned back."""

ROPE_TABLES = Op(
    "rope_tables_backward",
    ("dy", "x", "positions?"),
    lambda dy, *_, shape, interleaved: (Spec(shape, dtypes.computed_as(dy.dtype)),) * 2,
    _table_gradients,
    _lower_tables,
    check_values=lambda dy, x, positions, shape, interleaved: plans.POSITIONS.check(on_host(positions), shape[0] - 1),
)
"""The gradients of `cos` and `sin`, which have that `shape`."""
