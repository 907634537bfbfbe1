"""The gradients of the activations, from arguments that the forward pass has checked."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import SLOPES, activate
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.lines import as_rows
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.inline.plans import THREADS, Constant, record_elementwise
from numbakern.nn.activations import halves

if TYPE_CHECKING:
    import numbakern.nn.slopes.elementwise
    import numbakern.nn.slopes.gated

_ELEMENTWISE = KernelRef("activation_bwd", lambda: numbakern.nn.slopes.elementwise.build)
Values = NDArray[Any]

_GATED_ACTIVATION_BWD = KernelRef("gated_activation_bwd", lambda: numbakern.nn.slopes.gated.build)


class Operation(NamedTuple):
    activation: str
    forward: bool


class GatedVariant(NamedTuple):
    activation: str
    dtype: DType
    run: int
    """Elements of each half that a thread takes."""


def activation_backward(activation: str, x: Any, dy: Any, dtype: DType) -> Any:
    """`dy` times the activation's slope at `x`, in `dtype`."""
    return _BACKWARD(x, dy, activation=activation, dtype=dtype)


def activate_with_slope(activation: str, x: Any, residual: Any, dtype: DType, slope_dtype: DType) -> tuple[Any, Any]:
    """`activation(x) + residual` in `dtype`, and the activation's slope at `x`."""
    return _FORWARD(x, residual, activation=activation, wanted=(dtype, slope_dtype))


def gated_backward(activation: str, x: Any, dy: Any, reverse: bool) -> Any:
    """The gradient of both halves of `x`."""
    return _GATED(x, dy, activation=activation, reverse=bool(reverse))


def _times_slope(activation: str, x: Values, dy: Values) -> Values:
    slope = SLOPES[activation](x.astype(np.float64))
    return np.where(slope == 0, 0, dy) if activation == "relu" else dy.astype(np.float64) * slope


def _lower_backward(program: Program, dx: View, x: View, dy: View, *, activation: str, dtype: DType) -> None:
    given = (dtypes.promote(x.dtype, dy.dtype),) * 2
    record_elementwise(program, _ELEMENTWISE, Operation(activation, False), (dx,), (x, dy), given)


def _forward_reference(x: Values, residual: Values | None, *, activation: str, **_: Any) -> tuple[Values, Values]:
    y = activate(activation, x)
    return y if residual is None else y + residual.astype(x.dtype), SLOPES[activation](x.astype(np.float64))


def _lower_forward(program: Program, result: Any, x: View, residual: View | None, *, activation: str, **_: Any) -> None:
    operands = x, residual or Constant(x.dtype, 0)
    record_elementwise(program, _ELEMENTWISE, Operation(activation, True), result, operands, (x.dtype,) * 2)


def _gated_reference(x: Values, dy: Values, *, activation: str, reverse: bool) -> Values:
    dx, dy = np.empty(x.shape), dy.astype(np.float64)
    (gate, values), (dgate, dvalues) = halves(x.astype(np.float64), reverse), halves(dx, reverse)
    dgate[...], dvalues[...] = _times_slope(activation, gate, dy * values), dy * activate(activation, gate)
    return dx


def _lower_gated(program: Program, dx: View, x: View, dy: View, *, activation: str, reverse: bool) -> None:
    rows, width = math.prod(dy.shape[:-1]), dy.shape[-1]
    run = VECTOR_BYTES // x.itemsize
    run = 1 if width % run else run
    x, dy, dx = (as_rows(program, view, run) for view in (x, dy, dx))
    places = [(view, view.strides[0]) for view in (*halves(x, reverse), dy, *halves(dx, reverse))]
    total = rows * width // run
    arguments, grid = (*places, width // run, total), ceil_div(total, THREADS)
    variant = GatedVariant(activation, x.dtype, run)
    program.launch(_GATED_ACTIVATION_BWD, variant, arguments, grid=grid, block=THREADS)


_BACKWARD = Op(
    "activation backward",
    ("x", "dy"),
    lambda x, dy, activation, dtype: Spec(x.shape, dtype),
    lambda x, dy, activation, dtype: _times_slope(activation, x, dy),
    _lower_backward,
)
_FORWARD = Op(
    "activation with its slope",
    ("x", "residual?"),
    lambda x, residual, activation, wanted: tuple(Spec(x.shape, dtype) for dtype in wanted),
    _forward_reference,
    _lower_forward,
)
_GATED = Op("gated backward", ("x", "dy"), lambda x, dy, **_: Spec(x.shape, x.dtype), _gated_reference, _lower_gated)
