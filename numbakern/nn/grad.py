"""The gradients of the activations."""

from typing import Any

from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.nn.activations import gelu, gelu_and_mul, gelu_named, relu, silu, silu_and_mul
from numbakern.nn.slopes.op import activation_backward, gated_backward


def _relu(step: Backward) -> dict[str, Any]:
    """The result has the same slopes as `x`, and the next layer keeps it anyway."""
    return {"x": activation_backward("relu", step.result, step.cotangent, step.result.dtype)}


def _smooth(step: Backward) -> dict[str, Any]:
    x = step.arguments["x"]
    name = gelu_named(step.arguments["approximate"]) if "approximate" in step.arguments else "silu"
    if "reverse" in step.arguments:
        return {"x": gated_backward(name, x, step.cotangent, step.arguments["reverse"])}
    return {"x": activation_backward(name, x, step.cotangent, x.dtype)}


RULES = (
    Rule(relu, ("x",), _relu, unread=("x",)),
    *(Rule(op, ("x",), _smooth, unread=RESULTS) for op in (silu, gelu, silu_and_mul, gelu_and_mul)),
)
