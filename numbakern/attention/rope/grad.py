"""The gradient of `rope`. Its backward ops take arguments that the forward call has checked."""

from functools import partial
from typing import Any

import numpy as np

from numbakern.attention.checks import indexed_op, on_host
from numbakern.attention.problem import as_heads, as_indices
from numbakern.attention.rope.op import (
    POSITIONS,
    TABLES_KERNEL,
    THREADS,
    TableExtents,
    check_values,
    halves,
    lower,
    reference,
    rope,
)
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.call import copies
from numbakern.call.gradient import Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.compiler.parameters import Arguments


def _table_gradients(dy: Any, x: Any, positions: Any, *, shape: tuple[int, int], interleaved: bool) -> tuple[Any, ...]:
    (batch, _, tokens, _), (first, second) = x.shape, halves(shape[1], interleaved)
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
    program.launch(TABLES_KERNEL, x.dtype, arguments, grid=ceil_div(32 * extents.warps, THREADS), block=THREADS)


ROPE_INPUT = indexed_op(
    "rope_backward",
    ("dy", "cos", "sin", "positions?"),
    lambda dy, *_, interleaved: Spec(dy.shape, dy.dtype),
    lambda dy, cos, sin, positions, interleaved: reference(dy, cos, -sin, positions, interleaved=interleaved),
    partial(lower, sign=-1),
    check_values=check_values,
)
"""The gradient of `x`: the cotangent, rotated back."""

ROPE_TABLES = indexed_op(
    "rope_tables_backward",
    ("dy", "x", "positions?"),
    lambda dy, *_, shape, interleaved: (Spec(shape, dtypes.computed_as(dy.dtype)),) * 2,
    _table_gradients,
    _lower_tables,
    check_values=lambda dy, x, positions, shape, interleaved: POSITIONS.check(on_host(positions), shape[0] - 1),
)
"""The gradients of `cos` and `sin`, which have that `shape`."""


def _rope(step: Backward) -> dict[str, Any]:
    x, cos, sin, positions = (step.arguments[name] for name in ("x", "cos", "sin", "positions"))
    found, interleaved = {}, bool(step.arguments["interleaved"])
    if "x" in step.wanted:
        found["x"] = ROPE_INPUT(step.cotangent, cos, sin, positions, interleaved=interleaved)
    if step.wanted - {"x"}:
        found["cos"], found["sin"] = ROPE_TABLES(step.cotangent, x, positions, shape=cos.shape, interleaved=interleaved)
    return found


RULES = (Rule(rope, ("x", "cos", "sin"), _rope, unread=("y",)),)
