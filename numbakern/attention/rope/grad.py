"""The gradient of `rope`. Its backward ops take arguments that the forward call has checked."""

from functools import partial
from typing import Any

from numbakern.attention.checks import on_host
from numbakern.attention.rope import plans, reference
from numbakern.attention.rope.op import check_values, rope
from numbakern.base import dtypes
from numbakern.call.gradient import Backward, Rule
from numbakern.call.op import Op
from numbakern.call.view import Spec

ROPE_INPUT = Op(
    "rope_backward",
    ("dy", "cos", "sin", "positions?"),
    lambda dy, *_, interleaved: Spec(dy.shape, dy.dtype),
    lambda dy, cos, sin, positions, interleaved: reference.rope(dy, cos, -sin, positions, interleaved=interleaved),
    partial(plans.lower, sign=-1),
    check_values=check_values,
    sees_shapes=True,
)
"""The gradient of `x`: the cotangent, rotated back."""

ROPE_TABLES = Op(
    "rope_tables_backward",
    ("dy", "x", "positions?"),
    lambda dy, *_, shape, interleaved: (Spec(shape, dtypes.computed_as(dy.dtype)),) * 2,
    reference.table_gradients,
    plans.lower_table_gradients,
    check_values=lambda dy, x, positions, shape, interleaved: plans.POSITIONS.check(on_host(positions), shape[0] - 1),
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
