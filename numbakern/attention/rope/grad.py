"""The gradient of `rope`. Its backward ops take arguments that the forward call has checked."""

from functools import partial
from typing import Any

import numpy as np

from numbakern.attention.checks import indexed_op
from numbakern.attention.rope.op import check_positions, check_values, halves, lower, lower_tables, reference, rope
from numbakern.base import dtypes
from numbakern.call.gradient import Backward, Rule
from numbakern.call.view import Spec


def _table_gradients(dy: Any, x: Any, positions: Any, *, shape: tuple[int, int], interleaved: bool) -> tuple[Any, ...]:
    (batch, _, tokens, _), (first, second) = x.shape, halves(shape[1], interleaved)
    dy, x, found = dy.astype(np.float64), x.astype(np.float64), np.zeros((2, *shape))
    rows = np.broadcast_to(np.arange(tokens) if positions is None else positions, (batch, tokens))
    np.add.at(found[0], rows, (dy[first] * x[first] + dy[second] * x[second]).sum(axis=1))
    np.add.at(found[1], rows, (dy[second] * x[first] - dy[first] * x[second]).sum(axis=1))
    return tuple(found)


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
    lower_tables,
    check_values=lambda dy, x, positions, shape, **_: check_positions(x, positions, shape[0]),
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
