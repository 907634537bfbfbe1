"""The gradients of the norms and of softmax."""

from collections.abc import Callable
from typing import Any

from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.nn.rows.backward.op import along_axis_backward, norm_backward
from numbakern.nn.rows.op import layer_norm, log_softmax, normalize, rms_norm, softmax


def _norm(op: Callable[..., Any], *vectors: str) -> Rule:
    def from_sum(arguments: Arguments) -> bool:
        """The returned sum is one array to read in place of two. Its rounding would harm a variance, though."""
        return op is rms_norm and arguments["return_sum"] and arguments["residual"] is not None

    def backward(step: Backward) -> dict[str, Any]:
        given = step.arguments
        x, residual = (step.result[1], None) if from_sum(given) else (given["x"], given["residual"])
        dy, dsum = step.cotangents
        summed = {name: given[name].dtype for name in vectors if name in step.wanted}
        found = norm_backward(op.__name__, x, residual, given["weight"], dy, dsum, eps=given["eps"], summed=summed)
        return dict(zip(("x", "weight", "bias"), found, strict=True), residual=found[0])

    def unread(arguments: Arguments) -> tuple[str, ...]:
        return ("x", "residual", "y") if from_sum(arguments) else ("bias", "y", "state")

    return Rule(op, ("x", *vectors, "residual"), backward, unread=unread)


def _softmax(op: Callable[..., Any]) -> Rule:
    def backward(step: Backward) -> dict[str, Any]:
        return {"x": along_axis_backward(op.__name__, step.result, step.cotangent, axis=step.arguments["axis"])}

    return Rule(op, ("x",), backward, unread=("x",))


def _normalize(step: Backward) -> dict[str, Any]:
    x, axis, eps = (step.arguments[name] for name in ("x", "axis", "eps"))
    return {"x": along_axis_backward("normalize", x, step.cotangent, axis=axis, eps=eps)}


RULES = (
    _norm(rms_norm, "weight"),
    _norm(layer_norm, "weight", "bias"),
    _softmax(softmax),
    _softmax(log_softmax),
    Rule(normalize, ("x",), _normalize, unread=RESULTS),
)
