"""Gradients of the norms, softmax and activations."""

from collections.abc import Callable
from typing import Any

from numbakern.autodiff.rule import Arguments, Backward, Rule, results_unread
from numbakern.nn.activations import gelu, gelu_and_mul, gelu_named, relu, silu, silu_and_mul
from numbakern.nn.rows.backward.op import along_axis_backward, norm_backward
from numbakern.nn.rows.op import layer_norm, log_softmax, normalize, rms_norm, softmax
from numbakern.nn.slopes.op import activation_backward, gated_backward


def _norm(op: Callable[..., Any], *vectors: str) -> Rule:
    def from_sum(arguments: Arguments) -> bool:
        """The returned sum is one array to read in place of two. Its rounding would harm a variance, though."""
        return op is rms_norm and arguments["return_sum"] and arguments["residual"] is not None

    def backward(step: Backward) -> dict[str, Any]:
        given = step.arguments
        x, residual = (step.result[1], None) if from_sum(given) else (given["x"], given["residual"])
        dy, dsum = step.cotangent if given["return_sum"] else (step.cotangent, None)
        summed = {name: given[name].dtype for name in vectors if name in step.wanted}
        found = norm_backward(op.__name__, x, residual, given["weight"], dy, dsum, eps=given["eps"], summed=summed)
        return dict(zip(("x", "weight", "bias"), found, strict=True), residual=found[0])

    def unread(arguments: Arguments) -> tuple[str, ...]:
        return ("x", "residual", "y") if from_sum(arguments) else ("bias", "y", "state")

    return Rule(op, ("x", *vectors, "residual"), backward, unread=unread)


def _softmax(op: Callable[..., Any]) -> Rule:
    def backward(step: Backward) -> dict[str, Any]:
        return {"x": along_axis_backward(op.__name__, step.result, step.cotangent, axis=step.arguments["axis"])}

    return Rule(op, ("x",), backward, unread=lambda _: ("x",))


def _normalize(step: Backward) -> dict[str, Any]:
    x, axis, eps = (step.arguments[name] for name in ("x", "axis", "eps"))
    return {"x": along_axis_backward("normalize", x, step.cotangent, axis=axis, eps=eps)}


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
    _norm(rms_norm, "weight"),
    _norm(layer_norm, "weight", "bias"),
    _softmax(softmax),
    _softmax(log_softmax),
    Rule(normalize, ("x",), _normalize, unread=results_unread),
    Rule(relu, ("x",), _relu, unread=lambda _: ("x",)),
    *(Rule(op, ("x",), _smooth, unread=results_unread) for op in (silu, gelu, silu_and_mul, gelu_and_mul)),
)
