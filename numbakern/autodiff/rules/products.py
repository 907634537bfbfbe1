"""Gradients of the matrix products, which are more products. Those of complex arrays are conjugated, as PyTorch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.operators import UFUNCS
from numbakern.autodiff.rule import Arguments, Backward, Rule, results_unread
from numbakern.base import dtypes
from numbakern.base.activations import SLOPES, as_activation
from numbakern.base.dtypes import DType
from numbakern.call.creation import empty, zeros
from numbakern.call.view import View
from numbakern.gemm.dense.op import addmm, linear, matmul
from numbakern.gemm.outputs import check_term
from numbakern.gemm.quantized.op import bitlinear
from numbakern.nn.slopes.op import activate_with_slope, activation_backward
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.op import dequantize, quantize
from numbakern.runtime.importing import adopt


def _working_dtype(*operands: Any) -> DType:
    """That of the product's operands, which a cotangent is rounded to so that it can use the same tensor cores."""
    dense = [operand.dtype for operand in operands if not isinstance(operand, QuantizedArray)]
    return dtypes.promote(*dense) if dense else dtypes.FLOAT32


def _conjugate(x: Any) -> Any:
    return UFUNCS[np.conjugate](x) if x.dtype.kind == "c" else x


def _contract(left: Any, right: Any, like: Any, precision: str) -> Any:
    """`left.mT @ right`, summed over the batch axes that `like` lacks. They join the axis that the product sums."""
    rank = max(left.ndim, right.ndim)
    left, right = (x[(None,) * (rank - x.ndim)] for x in (left, right))
    own = (1,) * (rank - like.ndim) + like.shape
    summed = [axis for axis in range(rank - 2) if own[axis] == 1]
    kept = [axis for axis in range(rank - 2) if own[axis] != 1]

    def folded(x: Any) -> Any:
        length = math.prod(x.shape[axis] for axis in (*summed, -2))
        moved = x.transpose((*kept, *summed, rank - 2, rank - 1))
        return moved.reshape((*moved.shape[: len(kept)], length, x.shape[-1]))

    direct = dtypes.can_cast(dtypes.promote(left.dtype, right.dtype), like.dtype)
    product = matmul(folded(left).mT, folded(right), out_dtype=like.dtype if direct else None, precision=precision)
    return product.reshape(like.shape)


def _matmul(step: Backward) -> dict[str, Any]:
    a, b, precision = (step.arguments[name] for name in ("a", "b", "precision"))
    left, right, dy = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, step.cotangent
    dy = dy[..., None] if b.ndim == 1 else dy
    dy = dy[..., None, :] if a.ndim == 1 else dy
    found = {}
    if step.wanted & {"a", "b"}:
        dy = dy.astype(_working_dtype(a, b), copy=False)
    if "a" in step.wanted:
        found["a"] = _contract(dy.mT, _conjugate(right).mT, left, precision).reshape(a.shape)
    if "b" in step.wanted:
        found["b"] = _contract(_conjugate(left), dy, right, precision).reshape(b.shape)
    return found


def _addmm(step: Backward) -> dict[str, Any]:
    def scaled(name: str) -> Any:
        factor = complex(step.arguments[name]).conjugate()
        return step.cotangent if factor == 1 else step.cotangent * (factor if factor.imag else factor.real)

    found = _matmul(step._replace(cotangent=scaled("alpha"))) if step.wanted & {"a", "b"} else {}
    if "c" in step.wanted:
        c = step.arguments["c"]
        found["c"] = scaled("beta") if step.arguments["beta"] else zeros(c.shape, c.dtype, device=c.device)
    return found


def _keeps_slope(arguments: Arguments) -> bool:
    """The result shows the slope of a ReLU, unless a residual hides it."""
    activation = arguments["activation"]
    return activation is not None and (activation != "relu" or arguments["residual"] is not None)


def _linear_forward(op: Callable[..., Any], arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """With an activation, the sums leave the product unrounded, so that the result is still rounded once."""
    working = _working_dtype(arguments["x"], arguments["weight"])
    if not _keeps_slope(arguments) or working not in dtypes.FLOATS:
        return op(**arguments), ()
    name, residual, out_dtype = (arguments[name] for name in ("activation", "residual", "out_dtype"))
    dtype = working if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype, dtypes.FLOATS)
    sums = op(**{**arguments, "activation": None, "residual": None, "out_dtype": dtypes.computed_as(working)})
    if residual is not None:
        residual = adopt("residual", residual)
        check_term("residual", View(0, residual.shape, residual.strides, residual.dtype), sums.shape, sums.dtype)
    y, slope = activate_with_slope(name, sums, residual, dtype, working)
    return y, (slope,)


def _linear(step: Backward, formats: tuple[str | None, str | None] = (None, None)) -> dict[str, Any]:
    """`formats` are those that `x` and `weight` were quantized to on the fly. Gradients pass straight through that."""
    x, weight, dy = step.arguments["x"], step.arguments["weight"], step.cotangent
    working, precision = _working_dtype(x, weight), step.arguments.get("precision", "highest")

    def values(operand: Any, format: str | None) -> Any:
        if format is not None and not isinstance(operand, QuantizedArray):
            operand = quantize(operand, format)
        return dequantize(operand, working) if isinstance(operand, QuantizedArray) else _conjugate(operand)

    if step.saved:
        dsums = UFUNCS[np.multiply](dy, step.saved[0], out=empty(dy.shape, working, device=dy.device))
    elif step.arguments["activation"] is not None:
        dsums = activation_backward("relu", step.result, dy, working)
    else:
        dsums = dy
    found = {"residual": dy, "bias": dsums}
    if step.wanted & {"x", "weight"}:
        dsums = dsums.astype(working, copy=False).reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
    if "x" in step.wanted:
        found["x"] = matmul(dsums, values(weight, formats[1]), precision=precision).reshape(x.shape)
    if "weight" in step.wanted:
        rows = values(x, formats[0]).reshape(dsums.shape[0], x.shape[-1])
        found["weight"] = _contract(dsums, rows, weight, precision)
    return found


def _refuse_functions(arguments: Arguments) -> str | None:
    if callable(arguments["activation"]):
        return f"activation is a function; expected None, or one of {', '.join(SLOPES)}"
    as_activation(arguments["activation"])
    return None


def _unread_by_linear(arguments: Arguments) -> tuple[str, ...]:
    reads_result = arguments["activation"] is not None and not _keeps_slope(arguments)
    return ("bias", "residual") if reads_result else ("bias", "residual", "y")


def _layer(op: Callable[..., Any], backward: Callable[[Backward], dict[str, Any]]) -> Rule:
    forward = functools.partial(_linear_forward, op)
    return Rule(op, ("x", "weight", "bias", "residual"), backward, forward, _refuse_functions, _unread_by_linear)


RULES = (
    Rule(matmul, ("a", "b"), _matmul, unread=results_unread),
    Rule(addmm, ("c", "a", "b"), _addmm, unread=lambda _: ("c", "y")),
    _layer(linear, _linear),
    _layer(bitlinear, lambda step: _linear(step, ("int8", step.arguments["weight_format"]))),
)
