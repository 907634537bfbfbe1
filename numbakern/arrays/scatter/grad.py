"""The gradient of `segment_sum`: each row gets the cotangent of its segment."""

from typing import Any

from numbakern.arrays.gathers import take
from numbakern.arrays.scatter.op import segment_sum
from numbakern.call.gradient import Backward, Rule


def _backward(backward: Backward) -> dict[str, Any]:
    return {"x": take(backward.cotangent, backward.arguments["segment_ids"], 0)}


RULES = (Rule(segment_sum, ("x",), _backward, unread=("x", "y")),)
