"""Gradients of the matrix products, which are more products. Those of complex arrays are conjugated, as PyTorch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.joining import concatenate
from numbakern.arrays.operators import UFUNCS
from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES, as_activation
from numbakern.base.dtypes import DType
from numbakern.call.creation import empty, zeros
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.view import View
from numbakern.gemm.dense.op import EPILOGUE, addmm, linear, matmul
from numbakern.gemm.params import check_gated, check_term
from numbakern.gemm.quantized.op import float16_matmul
from numbakern.nn.activations.grad import activate_with_derivative, activation_backward, gated_backward
from numbakern.nn.activations.op import halves
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.op import dequantize, quantize
from numbakern.runtime.importing import adopt


def working_dtype(*operands: Any) -> DType:
    """The dtype that the product's operands are multiplied in."""
    dense = [operand.dtype for operand in operands if not isinstance(operand, QuantizedArray)]
    if len(set(dense)) == 1:
        return dense[0]
    return dtypes.promote(*dense) if dense else dtypes.FLOAT32


def backward_types(working: DType, dy: Any, precision: str) -> tuple[DType, str]:
    """The dtype that `dy` is rounded to, so that it can use the forward pass's tensor cores, and their precision.

    A wider `dy` could overflow or vanish in float16. tf32 has the same 10 bits, with float32's range.
    """
    return (dtypes.FLOAT32, "tf32") if working == dtypes.FLOAT16 and dy.dtype != working else (working, precision)


def _conjugate(x: Any) -> Any:
    return UFUNCS[np.conjugate](x) if x.dtype.kind == "c" else x


def _shaped(x: Any, shape: tuple[int, ...]) -> Any:
    """A view costs the host as much as a launch, so none is made in vain."""
    return x if x.shape == shape else x.reshape(shape)


def _fold(x: Any, batch: tuple[int, ...]) -> Any:
    """The matrices of `x`, one above the other along each axis where `batch` has a single one."""
    x, axes = _shaped(x, (1,) * (len(batch) + 2 - x.ndim) + x.shape), range(len(batch))
    kept, summed = [axis for axis in axes if batch[axis] != 1], [axis for axis in axes if batch[axis] == 1]
    if not summed:
        return x
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in (*summed, -2)), x.shape[-1])
    return x.transpose((*kept, *summed, -2, -1)).reshape(shape)


def _product(a: Any, b: Any, like: Any, precision: str, alpha: complex = 1) -> Any:
    """`alpha * a @ b` in the shape of `like`, and in its dtype unless that is real and the product is not."""
    direct = like.dtype.kind == "c" or "c" not in (a.dtype.kind, b.dtype.kind)
    settings: dict[str, Any] = {"out_dtype": like.dtype if direct else None, "precision": precision}
    if alpha == 1:
        return _shaped(matmul(a, b, **settings), like.shape)
    unread = empty((), a.dtype, device=a.device)
    return _shaped(addmm(unread, a, b, alpha=alpha, beta=0, **settings), like.shape)


def _matmul(step: Backward, alpha: complex = 1) -> dict[str, Any]:
    """The batch axes that an operand lacks join the axis that its gradient's product sums."""
    a, b = step.arguments["a"], step.arguments["b"]
    dtype, precision = backward_types(working_dtype(a, b), step.cotangent, step.arguments["precision"])
    a_matrix, b_matrix = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    dy, rank, found = step.cotangent.astype(dtype, copy=False), max(a_matrix.ndim, b_matrix.ndim), {}
    dy = _shaped(dy, (*dy.shape[: rank - 2], a_matrix.shape[-2], b_matrix.shape[-1]))
    if "a" in step.wanted:
        batch = (1,) * (rank - a_matrix.ndim) + a_matrix.shape[:-2]
        rows = _fold(dy.mT, batch).mT if 1 in batch else dy
        found["a"] = _product(rows, _fold(_conjugate(b_matrix).mT, batch), a, precision, alpha)
    if "b" in step.wanted:
        batch = (1,) * (rank - b_matrix.ndim) + b_matrix.shape[:-2]
        found["b"] = _product(_fold(_conjugate(a_matrix), batch).mT, _fold(dy, batch), b, precision, alpha)
    return found


def _addmm(step: Backward) -> dict[str, Any]:
    """`alpha` and `beta` scale unrounded sums, since `alpha * dy` alone could overflow or vanish in a half type."""
    alpha, beta = (complex(step.arguments[name]).conjugate() for name in ("alpha", "beta"))
    c, dy = step.arguments["c"], step.cotangent
    found = _matmul(step, alpha) if step.wanted & {"a", "b"} else {}
    if "c" in step.wanted and beta in (0, 1):
        found["c"] = dy if beta else zeros(c.shape, c.dtype, device=c.device)
    elif "c" in step.wanted:
        found["c"] = dy.astype(dtypes.computed_as(dy.dtype), copy=False) * (beta if beta.imag else beta.real)
    return found


def _keeps_slope(arguments: Arguments) -> bool:
    """The result shows the slope of a ReLU, unless a residual hides it."""
    activation = arguments["activation"]
    return activation is not None and (activation != "relu" or arguments.get("residual") is not None)


def linear_forward(op: Callable[..., Any], arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """With an activation, the pre-activation leaves the GEMM unrounded, so that the result is still rounded once.

    What is saved is the activation's slope or, for a gated linear unit, the pre-activation.
    """
    gated = arguments.get("gated")
    if not (gated or _keeps_slope(arguments)):
        return op(**arguments), ()
    dense = [name for name in ("x", "weight") if not isinstance(arguments[name], QuantizedArray)]
    working = working_dtype(*(adopt(name, arguments[name]) for name in dense))
    if working not in dtypes.FLOATS:
        return op(**arguments), ()  # which says why not
    name, residual, out_dtype = (arguments.get(name) for name in ("activation", "residual", "out_dtype"))
    dtype = working if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype, dtypes.FLOATS)
    plain = {key: value for key, value in arguments.items() if key not in ("activation", "gated", "residual")}
    preact = op(**plain | {"out_dtype": dtypes.computed_as(working)})
    if gated:
        check_gated(np.shape(arguments["weight"]), glu=True)
        return EPILOGUE(preact, None, residual, dtype=dtype, activation=as_activation(name), glu=True), (preact,)
    if residual is not None:
        residual = adopt("residual", residual)
        check_term("residual", View(0, residual.shape, residual.strides, residual.dtype), preact.shape, preact.dtype)
    y, slope = activate_with_derivative(arguments["activation"], preact, residual, dtype, working)
    return y, (slope,)


def glu_backward(activation: str | None, preact: Any, dy: Any) -> Any:
    """The gradient of both halves of a gated linear unit's pre-activation."""
    dy = dy.astype(preact.dtype, copy=False)
    if activation is None:
        return concatenate([dy * half for half in halves(preact, reverse=True)], -1)
    return gated_backward(activation, preact, dy, False)


def preactivation_gradient(step: Backward, working: DType) -> Any:
    """The cotangent times the activation's slope, after `linear_forward`."""
    dy = step.cotangent
    if step.arguments.get("gated"):
        return glu_backward(step.arguments["activation"], step.saved[0], dy)
    if step.saved:
        return UFUNCS[np.multiply](dy, step.saved[0], out=empty(dy.shape, working, device=dy.device))
    return dy if step.arguments["activation"] is None else activation_backward("relu", step.result, dy, working)


def linear_backward(step: Backward, formats: tuple[str | None, str | None] = (None, None)) -> dict[str, Any]:
    """`formats` are those that `x` and `weight` were quantized to on the fly. Gradients pass straight through that."""
    x, weight, dy = step.arguments["x"], step.arguments["weight"], step.cotangent
    working, precision = backward_types(working_dtype(x, weight), dy, step.arguments.get("precision", "highest"))

    def times(dz: Any, operand: Any, format: str | None, like: Any) -> Any:
        if format is not None and not isinstance(operand, QuantizedArray):
            operand = quantize(operand, format)
        if isinstance(operand, QuantizedArray) and working == dtypes.FLOAT16:
            return _shaped(float16_matmul(dz, operand), like.shape)
        values = dequantize(operand, working) if isinstance(operand, QuantizedArray) else _conjugate(operand)
        return _product(dz, _shaped(values, (dz.shape[1], like.shape[-1])), like, precision)

    dpreact = preactivation_gradient(step, working)
    found = {"residual": dy, "bias": dpreact}
    if step.wanted & {"x", "weight"}:
        dpreact = _shaped(dpreact.astype(working, copy=False), (math.prod(dy.shape[:-1]), weight.shape[0]))
    if "x" in step.wanted:
        found["x"] = times(dpreact, weight, formats[1], x)
    if "weight" in step.wanted:
        found["weight"] = times(dpreact.T, x, formats[0], weight)
    return found


def refuse_functions(arguments: Arguments) -> str | None:
    if callable(arguments["activation"]):
        return f"activation is a function; expected None, or one of {', '.join(DERIVATIVES)}"
    as_activation(arguments["activation"])
    return None


def _unread_by_linear(arguments: Arguments) -> tuple[str, ...]:
    reads_result = arguments["activation"] is not None and not (arguments.get("gated") or _keeps_slope(arguments))
    return ("bias", "residual") if reads_result else ("bias", "residual", "y")


def linear_rule(
    op: Callable[..., Any],
    backward: Callable[[Backward], dict[str, Any]],
    parameters: tuple[str, ...] = ("x", "weight", "bias", "residual"),
) -> Rule:
    forward, saved_shape = functools.partial(linear_forward, op), lambda x, weight: (*x[:-1], weight[-2])
    return Rule(op, parameters, backward, forward, refuse_functions, _unread_by_linear, saved_shape)


RULES = (
    Rule(matmul, ("a", "b"), _matmul, unread=RESULTS),
    Rule(addmm, ("c", "a", "b"), _addmm, unread=("c", "y")),
    linear_rule(linear, linear_backward),
)
