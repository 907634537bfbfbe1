"""The gradients of the norms and softmax, from arguments that the forward pass has checked."""

import math
from typing import Any

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.nn.rows.backward import reference
from numbakern.nn.rows.backward.plans import Operands, lower_backward


def norm_backward(
    formula: str, x: Any, residual: Any, weight: Any, dy: Any, dsum: Any, *, eps: float, summed: dict[str, DType]
) -> tuple[Any, Any, Any]:
    """The gradients of `x + residual`, of the weight and of the bias.

    `summed` has the dtype of `"weight"` and of `"bias"` if that gradient is wanted. The others are None.
    """
    settings = {"formula": formula, "eps": float(eps), "summed": tuple(summed.items())}
    return _NORM(x, residual, weight, dy, dsum, **settings)


def along_axis_backward(formula: str, x: Any, dy: Any, *, axis: int, eps: float = 0.0) -> Any:
    """For `softmax` and `log_softmax`, `x` is their result."""
    return _ALONG_AXIS(x, dy, formula=formula, axis=int(axis), eps=float(eps))


def _check_norm(x: View, *others: View | None, summed: tuple[tuple[str, DType], ...], **_: Any) -> tuple[Any, ...]:
    vectors = {name: Spec(x.shape[-1:], dtype) for name, dtype in summed}
    return Spec(x.shape, x.dtype), vectors.get("weight"), vectors.get("bias")


def _lower_norm(
    program: Program,
    result: tuple[View, View | None, View | None],
    x: View,
    residual: View | None,
    weight: View | None,
    dy: View,
    dsum: View | None,
    *,
    formula: str,
    eps: float,
    **_: Any,
) -> None:
    dx, dweight, dbias = result
    if not x.size:
        for vector in filter(None, (dweight, dbias)):
            copies.fill(program, vector)
        return
    if residual is not None and residual.dtype not in dtypes.FLOATS:
        residual = copies.contiguous(program, residual, dtypes.computed_as(x.dtype))
    if weight is not None:
        weight = copies.contiguous(program, weight, x.dtype if weight.dtype == x.dtype else dtypes.computed_as(x.dtype))
    residual = residual and residual.broadcast_to(x.shape)
    lower_backward(program, formula, Operands(x, dy, dx, residual, dsum, weight, dweight, dbias, math.sqrt(eps)))


def _lower_along_axis(program: Program, dx: View, x: View, dy: View, *, formula: str, axis: int, eps: float) -> None:
    x, dy, dx = (view.moveaxis(axis, -1) for view in (x, dy, dx))
    rows = dx if dx.contiguous else program.scratch(dx.shape, dx.dtype)
    lower_backward(program, formula, Operands(x, dy, rows, floor=eps))
    if rows is not dx:
        copies.copy(program, dx, rows)


_NORM = Op("norm backward", ("x", "residual?", "weight?", "dy", "dsum?"), _check_norm, reference.norm, _lower_norm)
_ALONG_AXIS = Op(
    "softmax backward", ("x", "dy"), lambda x, dy, **_: Spec(x.shape, x.dtype), reference.along_axis, _lower_along_axis
)
