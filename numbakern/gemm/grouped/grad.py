"""Gradients of `route`, `grouped_linear` and `moe`.

That of x is a grouped product with the transposed weights, and that of a weight one whose experts divide K. `moe`
keeps nothing between the passes, and computes its pre-activations again.
"""

import math
from typing import Any

import numpy as np

from numbakern.arrays.gathers import take, take_along_axis
from numbakern.arrays.operators import where
from numbakern.arrays.reductions.op import max as largest
from numbakern.arrays.reductions.op import sum as add_up
from numbakern.base import dtypes
from numbakern.base.dtypes import INT32, DType
from numbakern.call import copies
from numbakern.call.creation import asarray, ones, zeros
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.gemm.dense import grad as dense
from numbakern.gemm.grouped import plans, quantized_plans, reference
from numbakern.gemm.grouped.op import grouped_linear, matrix, moe, route
from numbakern.gemm.grouped.routing import WHOLE, ByChoices, ByOffsets, combine
from numbakern.gemm.quantized.plans import Operand
from numbakern.nn.norm_softmax.op import softmax
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.scheme import Parts, Scheme, operand_names

_FLOAT16_TOP = 2.0**15
_ONES = 8
"""A bias's gradient is that of a weight whose inputs are all 1. This many columns of them fill a vector."""


def _lower_sort(program: Program, results: tuple[View, ...], choices: View, *, experts: int) -> None:
    routing = ByChoices(program, choices, experts, sort=True)
    routing.groups(program, WHOLE)
    copies.copy_all(program, zip(results, (routing.offsets, routing.pairs, routing.positions), strict=True))


def _sort_reference(choices: Any, *, experts: int) -> tuple[Any, ...]:
    offsets, pairs = reference.sort(choices, experts)
    return offsets, pairs, np.argsort(pairs).reshape(choices.shape)


def _combine_reference(rows: Any, weights: Any, choices: Any, positions: Any, *, dtype: DType, **_: Any) -> Any:
    y = np.zeros((len(choices), rows.shape[1]), dtypes.computed_as(dtype))
    for j in range(choices.shape[1]):
        y += np.where(choices[:, j, None] < 0, 0, weights[:, j, None].astype(y.dtype) * rows[positions[:, j]])
    return y


_SORT = Op(
    "moe",
    ("experts",),
    lambda choices, experts: tuple(Spec(shape, INT32) for shape in ((experts + 1,), (choices.size,), choices.shape)),
    _sort_reference,
    _lower_sort,
)
_COMBINE = Op(
    "moe",
    ("rows", "weights", "experts", "positions"),
    lambda rows, weights, *_, dtype, experts: Spec((weights.shape[0], rows.shape[1]), dtype),
    _combine_reference,
    lambda program, y, rows, weights, choices, positions, dtype, experts: combine(
        program, y, rows, weights, choices, positions, experts
    ),
)
_WEIGHT_GRADIENT = Op(
    "grouped_linear",
    ("dy", "x", "offsets"),
    lambda dy, x, offsets, dtype: Spec((offsets.size - 1, dy.shape[1], x.shape[1]), dtype),
    reference.weight_gradient,
    lambda program, dweight, *views, dtype: plans.record_weight_gradient(program, dweight, *views),
)


def _quantized_reference(dz: Any, offsets: Any, *parts: Any, scheme: Scheme, dtype: DType) -> Any:
    weight = Operand(None, Parts(*parts), scheme)
    return reference.grouped_linear(dz, lambda e: matrix(weight, e).T, offsets, None, scheme.shape[2], dtype)


def _lower_quantized(
    program: Program, dx: View, dz: View, offsets: View, *parts: Any, scheme: Scheme, **_: Any
) -> None:
    routing = ByOffsets(dz.shape[0], offsets, dx)
    quantized_plans.multiply_untransposed(program, routing, dx, dz, Operand(None, Parts(*parts), scheme))


_TIMES_QUANTIZED = Op(
    "grouped_linear",
    ("dy", "offsets", *operand_names("weight")),
    lambda dz, *_, scheme, dtype: Spec((dz.shape[0], scheme.shape[2]), dtype),
    _quantized_reference,
    _lower_quantized,
)


def _times_weight(dz: Any, weight: Any, offsets: Any, dtype: DType) -> Any:
    """`dz[row] @ weight[e]`, in `dtype`."""
    if isinstance(weight, QuantizedArray):
        return _TIMES_QUANTIZED(dz, offsets, *weight._parts, scheme=weight._scheme, dtype=dtype)
    return grouped_linear(dz, weight.mT, offsets, out_dtype=dtype)


def _grouped_backward(step: Backward) -> dict[str, Any]:
    x, weight, offsets = (step.arguments[name] for name in ("x", "weight", "offsets"))
    working, _ = dense.backward_types(dense.working_dtype(x, weight), step.cotangent, "highest")
    dz, found = dense.preactivation_gradient(step, working).astype(working, copy=False), {}
    if "x" in step.wanted:
        found["x"] = _times_weight(dz, weight, offsets, x.dtype)
    if "weight" in step.wanted:
        found["weight"] = _WEIGHT_GRADIENT(dz, x, offsets, dtype=weight.dtype)
    if "bias" in step.wanted:
        inputs = ones((len(dz), _ONES), working, device=dz.device)
        found["bias"] = _WEIGHT_GRADIENT(dz, inputs, offsets, dtype=dtypes.computed_as(working))[..., 0]
    return found


def _rounded(rows: Any, dtype: DType) -> tuple[Any, Any]:
    """`rows` in `dtype`, and the power of two that they were divided by to fit float16, or None."""
    if dtype != dtypes.FLOAT16 or not rows.size:
        return rows.astype(dtype, copy=False), None
    top = largest(where(np.isfinite(rows), abs(rows), 0))
    scale = np.exp2(np.ceil(np.log2(np.maximum(top / _FLOAT16_TOP, 1))))
    return (rows / scale).astype(dtype), scale


def _restored(gradient: Any, scale: Any) -> Any:
    return gradient if scale is None else np.multiply(gradient, scale, out=gradient)


def _moe_backward(step: Backward) -> dict[str, Any]:
    """With `dh = dy @ down[e]` for each pair, the gradient of its weight is `dh · hidden`."""
    x, gate_up, down, weights = (step.arguments[name] for name in ("x", "gate_up", "down", "weights"))
    dy, activation, experts = step.cotangent, step.arguments["activation"], down.shape[0]
    (top_k,), working, wide = weights.shape[-1:], dy.dtype, dtypes.computed_as(dy.dtype)
    tokens, width = math.prod(x.shape[:-1]), x.shape[-1]
    choices = asarray(step.arguments["experts"], device=dy.device).reshape(tokens, top_k)
    offsets, pairs, positions = _SORT(choices, experts=experts)
    sources = pairs // max(top_k, 1)
    x_rows, dy_rows = (take(each.reshape(tokens, width).astype(working, copy=False), sources, 0) for each in (x, dy))
    factors = take(weights.reshape(-1), pairs, 0).astype(wide, copy=False)[:, None]
    dhidden, found = _times_weight(dy_rows, down, offsets, wide), {}

    if step.wanted & {"weights", "down"}:
        hidden = grouped_linear(x_rows, gate_up, offsets, activation=activation, gated=True, out_dtype=wide)
    if "weights" in step.wanted:
        found["weights"] = take(add_up(dhidden * hidden, 1), positions, 0).reshape(weights.shape)
    if "down" in step.wanted:
        weighted, scale = _rounded(hidden * factors, working)
        found["down"] = _restored(_WEIGHT_GRADIENT(dy_rows, weighted, offsets, dtype=down.dtype), scale)
    if step.wanted & {"x", "gate_up"}:
        preact = grouped_linear(x_rows, gate_up, offsets, out_dtype=wide)
        dz, scale = _rounded(dense.glu_backward(activation, preact, dhidden * factors), working)
    if "gate_up" in step.wanted:
        found["gate_up"] = _restored(_WEIGHT_GRADIENT(dz, x_rows, offsets, dtype=gate_up.dtype), scale)
    if "x" in step.wanted:
        rows, unit = (
            _restored(_times_weight(dz, gate_up, offsets, wide), scale),
            ones(choices.shape, wide, device=dy.device),
        )
        found["x"] = _COMBINE(rows, unit, choices, positions, dtype=x.dtype, experts=experts).reshape(x.shape)
    return found


def _route_backward(step: Backward) -> dict[str, Any]:
    """Each weight is `exp(score) / total`, so the gradient of a chosen score starts from `weight * dweight`."""
    logits, k, scoring, normalize = (step.arguments[name] for name in ("logits", "k", "scoring", "normalize"))
    wide, sigmoid = dtypes.computed_as(logits.dtype), scoring == "sigmoid"
    logits = logits.astype(wide, copy=False)
    weights, experts = route(logits, k, scoring=scoring, normalize=normalize)
    dscores = weights * step.cotangents[0].astype(wide, copy=False)
    dtotal = add_up(dscores, -1, keepdims=True)
    if normalize:
        dscores = dscores - weights * dtotal
    if sigmoid:
        dscores = dscores / (1 + np.exp(take_along_axis(logits, experts, -1)))
    dlogits: Any = zeros(logits.shape, wide, device=logits.device)
    np.put_along_axis(dlogits, experts, dscores, -1)
    return {"logits": dlogits if sigmoid or normalize else dlogits - softmax(logits) * dtotal}


RULES = (
    Rule(route, ("logits",), _route_backward, unread=RESULTS),
    dense.linear_rule(grouped_linear, _grouped_backward, ("x", "weight", "bias")),
    Rule(moe, ("x", "gate_up", "down", "weights"), _moe_backward, refuses=dense.refuse_functions, unread=RESULTS),
)
