"""The gradient rules of the norms and softmax, and their backward ops. The forward pass has checked the arguments."""

import math
from collections.abc import Callable
from typing import Any

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.nn.norm_softmax import reference
from numbakern.nn.norm_softmax.backward_plans import Operands, lower_backward
from numbakern.nn.norm_softmax.op import gate_settings, layer_norm, log_softmax, normalize, rms_norm, softmax
from numbakern.nn.norm_softmax.plans import in_groups


def norm_backward(
    formula: str, *arrays: Any, eps: float, summed: dict[str, DType], gate: Any = None, **gating: Any
) -> Any:
    """The gradients of `x + residual`, of the weight, of the bias and of any gate.

    `arrays` are x, the residual, the weight, dy and dsum. `summed` has the dtype of `"weight"` and of `"bias"` if that
    gradient is wanted. The others are None.
    """
    return _NORM(*arrays, gate, formula=formula, eps=float(eps), summed=tuple(summed.items()), **gating)


def along_axis_backward(formula: str, x: Any, dy: Any, *, axis: int, eps: float = 0.0) -> Any:
    """For `softmax` and `log_softmax`, `x` is their result."""
    return _ALONG_AXIS(x, dy, formula=formula, axis=int(axis), eps=float(eps))


def _check_norm(x: View, *others: View | None, summed: tuple[tuple[str, DType], ...], **_: Any) -> tuple[Any, ...]:
    vectors = {name: Spec(x.shape[-1:], dtype) for name, dtype in summed}
    dgate = others[-1] and Spec(x.shape, others[-1].dtype)
    return Spec(x.shape, x.dtype), vectors.get("weight"), vectors.get("bias"), dgate


def _lower_norm(
    program: Program,
    result: Any,
    x: View,
    *others: Any,
    formula: str,
    eps: float,
    gate_first: bool = False,
    group_size: int | None = None,
    **_: Any,
) -> None:
    (dx, dweight, dbias, dgate), (residual, weight, dy, dsum, gate) = result, others
    if not x.size:
        for vector in filter(None, (dweight, dbias)):
            copies.fill(program, vector)
        return
    if residual is not None and residual.dtype not in dtypes.FLOATS:
        residual = copies.contiguous(program, residual, dtypes.computed_as(x.dtype))
    if weight is not None:
        weight = copies.contiguous(program, weight, x.dtype if weight.dtype == x.dtype else dtypes.computed_as(x.dtype))
    groups, (x, dy, dx, residual, dsum, gate, dgate) = in_groups(group_size, x, dy, dx, residual, dsum, gate, dgate)
    operands = Operands(
        x, dy, dx, residual, dsum, weight, dweight, dbias, math.sqrt(eps), gate, dgate, gate_first, groups
    )
    lower_backward(program, formula, operands)


def _lower_along_axis(program: Program, dx: View, x: View, dy: View, *, formula: str, axis: int, eps: float) -> None:
    x, dy, dx = (view.moveaxis(axis, -1) for view in (x, dy, dx))
    rows = dx if dx.contiguous else program.scratch(dx.shape, dx.dtype)
    lower_backward(program, formula, Operands(x, dy, rows, floor=eps))
    if rows is not dx:
        copies.copy(program, dx, rows)


_NORM = Op(
    "norm backward",
    ("x", "residual?", "weight?", "dy", "dsum?", "gate?"),
    _check_norm,
    reference.norm_backward,
    _lower_norm,
)
_ALONG_AXIS = Op(
    "softmax backward",
    ("x", "dy"),
    lambda x, dy, **_: Spec(x.shape, x.dtype),
    reference.along_axis_backward,
    _lower_along_axis,
)


def _norm(op: Callable[..., Any], *vectors: str) -> Rule:
    def from_sum(arguments: Arguments) -> bool:
        """The returned sum is one array to read in place of two. Its rounding would harm a variance, though."""
        return op is rms_norm and arguments["return_sum"] and arguments["residual"] is not None

    def backward(call: Backward) -> dict[str, Any]:
        given = call.arguments
        x, residual = (call.result[1], None) if from_sum(given) else (given["x"], given["residual"])
        gate, summed = given.get("gate"), {name: given[name].dtype for name in vectors if name in call.wanted}
        gating = gate_settings(gate, given.get("gate_first"), given.get("group_size"))
        arrays = x, residual, given["weight"], *call.cotangents
        found = norm_backward(op.__name__, *arrays, eps=given["eps"], summed=summed, gate=gate, **gating)
        return dict(zip(("x", "weight", "bias", "gate"), found, strict=True), residual=found[0])

    def unread(arguments: Arguments) -> tuple[str, ...]:
        return ("x", "residual", "y") if from_sum(arguments) else ("bias", "y", "state")

    return Rule(op, ("x", *vectors, "residual", *["gate"] * (op is rms_norm)), backward, unread=unread)


def _softmax(op: Callable[..., Any]) -> Rule:
    def backward(call: Backward) -> dict[str, Any]:
        return {"x": along_axis_backward(op.__name__, call.result, call.cotangent, axis=call.arguments["axis"])}

    return Rule(op, ("x",), backward, unread=("x",))


def _normalize(call: Backward) -> dict[str, Any]:
    x, axis, eps = (call.arguments[name] for name in ("x", "axis", "eps"))
    return {"x": along_axis_backward("normalize", x, call.cotangent, axis=axis, eps=eps)}


RULES = (
    _norm(rms_norm, "weight"),
    _norm(layer_norm, "weight", "bias"),
    _softmax(softmax),
    _softmax(log_softmax),
    Rule(normalize, ("x",), _normalize, unread=RESULTS),
)
