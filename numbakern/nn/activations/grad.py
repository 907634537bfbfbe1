"""The gradients of the activations, from arguments that the forward pass has checked."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES, activate
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.rowwise import as_matrix
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.compiler.parameters import Arguments
from numbakern.inline.plans import THREADS, Constant, record_elementwise
from numbakern.nn.activations.op import gelu, gelu_and_mul, gelu_named, halves, relu, silu, silu_and_mul

if TYPE_CHECKING:
    import numbakern.nn.activations.kernels

_ELEMENTWISE = KernelRef("activation_bwd", lambda: numbakern.nn.activations.kernels.build_backward)
_GATED_ACTIVATION_BWD = KernelRef("gated_activation_bwd", lambda: numbakern.nn.activations.kernels.build_gated_backward)
Values = NDArray[Any]


class Operation(NamedTuple):
    activation: str
    forward: bool


class GatedConfig(NamedTuple):
    activation: str
    dtype: DType
    vec_size: int
    """The elements of each half that a thread takes."""


def activation_backward(activation: str, x: Any, dy: Any, dtype: DType) -> Any:
    """`dy` times the activation's derivative at `x`, in `dtype`."""
    return _BACKWARD(x, dy, activation=activation, dtype=dtype)


def activate_with_derivative(
    activation: str, x: Any, residual: Any, dtype: DType, saved_dtype: DType
) -> tuple[Any, Any]:
    """`activation(x) + residual` in `dtype`, and the activation's derivative at `x` in `saved_dtype`."""
    return _FORWARD(x, residual, activation=activation, wanted=(dtype, saved_dtype))


def gated_backward(activation: str, x: Any, dy: Any, reverse: bool) -> Any:
    """The gradient of both halves of `x`."""
    return _GATED(x, dy, activation=activation, reverse=bool(reverse))


def _vjp(activation: str, x: Values, dy: Values) -> Values:
    derivative = DERIVATIVES[activation](x.astype(np.float64))
    return np.where(derivative == 0, 0, dy) if activation == "relu" else dy.astype(np.float64) * derivative


def _lower_backward(program: Program, dx: View, x: View, dy: View, *, activation: str, dtype: DType) -> None:
    given = (dtypes.promote(x.dtype, dy.dtype),) * 2
    record_elementwise(program, _ELEMENTWISE, Operation(activation, False), (dx,), (x, dy), given)


def _forward_reference(x: Values, residual: Values | None, *, activation: str, **_: Any) -> tuple[Values, Values]:
    y = activate(activation, x)
    return y if residual is None else y + residual.astype(x.dtype), DERIVATIVES[activation](x.astype(np.float64))


def _lower_forward(program: Program, result: Any, x: View, residual: View | None, *, activation: str, **_: Any) -> None:
    operands = x, residual or Constant(x.dtype, 0)
    record_elementwise(program, _ELEMENTWISE, Operation(activation, True), result, operands, (x.dtype,) * 2)


def _gated_reference(x: Values, dy: Values, *, activation: str, reverse: bool) -> Values:
    dx, dy = np.empty(x.shape), dy.astype(np.float64)
    (gate, values), (dgate, dvalues) = halves(x.astype(np.float64), reverse), halves(dx, reverse)
    dgate[...], dvalues[...] = _vjp(activation, gate, dy * values), dy * activate(activation, gate)
    return dx


def _lower_gated(program: Program, dx: View, x: View, dy: View, *, activation: str, reverse: bool) -> None:
    rows, width = math.prod(dy.shape[:-1]), dy.shape[-1]
    vec_size = VECTOR_BYTES // x.itemsize
    vec_size = 1 if width % vec_size else vec_size
    x, dy, dx = (as_matrix(program, view, vec_size) for view in (x, dy, dx))
    (gate, value), (dgate, dvalue) = halves(x, reverse), halves(dx, reverse)
    num_vectors = rows * width // vec_size
    arguments = Arguments(
        gate=gate.tensor(1),
        value=value.tensor(1),
        dy=dy.tensor(1),
        dgate=dgate.tensor(1),
        dvalue=dvalue.tensor(1),
        per_row=width // vec_size,
        num_vectors=num_vectors,
    )
    config, grid = GatedConfig(activation, x.dtype, vec_size), ceil_div(num_vectors, THREADS)
    program.launch(_GATED_ACTIVATION_BWD, config, arguments, grid=grid, block=THREADS)


_BACKWARD = Op(
    "activation backward",
    ("x", "dy"),
    lambda x, dy, activation, dtype: Spec(x.shape, dtype),
    lambda x, dy, activation, dtype: _vjp(activation, x, dy),
    _lower_backward,
)
_FORWARD = Op(
    "activation with its derivative",
    ("x", "residual?"),
    lambda x, residual, activation, wanted: tuple(Spec(x.shape, dtype) for dtype in wanted),
    _forward_reference,
    _lower_forward,
)
_GATED = Op("gated backward", ("x", "dy"), lambda x, dy, **_: Spec(x.shape, x.dtype), _gated_reference, _lower_gated)


def _relu(call: Backward) -> dict[str, Any]:
    """The result has the same derivative as `x`, and the next layer keeps it anyway."""
    return {"x": activation_backward("relu", call.result, call.cotangent, call.result.dtype)}


def _smooth(call: Backward) -> dict[str, Any]:
    x = call.arguments["x"]
    name = gelu_named(call.arguments["approximate"]) if "approximate" in call.arguments else "silu"
    if "reverse" in call.arguments:
        return {"x": gated_backward(name, x, call.cotangent, call.arguments["reverse"])}
    return {"x": activation_backward(name, x, call.cotangent, x.dtype)}


RULES = (
    Rule(relu, ("x",), _relu, unread=("x",)),
    *(Rule(op, ("x",), _smooth, unread=RESULTS) for op in (silu, gelu, silu_and_mul, gelu_and_mul)),
)
