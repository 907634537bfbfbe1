"""The gradient of `rope`."""

from typing import Any

from numbakern.attention.rope.backward import ROPE_INPUT, ROPE_TABLES
from numbakern.attention.rope.op import rope
from numbakern.call.gradient import Backward, Rule


def _rope(step: Backward) -> dict[str, Any]:
    x, cos, sin, positions = (step.arguments[name] for name in ("x", "cos", "sin", "positions"))
    found, interleaved = {}, bool(step.arguments["interleaved"])
    if "x" in step.wanted:
        found["x"] = ROPE_INPUT(step.cotangent, cos, sin, positions, interleaved=interleaved)
    if step.wanted - {"x"}:
        found["cos"], found["sin"] = ROPE_TABLES(step.cotangent, x, positions, shape=cos.shape, interleaved=interleaved)
    return found


RULES = (Rule(rope, ("x", "cos", "sin"), _rope, unread=("y",)),)
