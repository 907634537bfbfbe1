"""`rms_norm`, `layer_norm`, `softmax`, `log_softmax` and `normalize`."""

import math
import numbers
from functools import partial
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from numbakern.base import dtypes
from numbakern.base.axes import as_integer, as_number
from numbakern.call import copies
from numbakern.call.declaration import declare, second_result_if
from numbakern.call.definition import Settings
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Split, broadcasting
from numbakern.call.view import Spec, View
from numbakern.nn.norm_softmax import reference
from numbakern.nn.norm_softmax.plans import Operands, in_groups, lower_rows

_REALS = (*dtypes.FLOATS, *dtypes.INTEGERS)


@declare(structure=second_result_if("return_sum"))
def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    return_sum: bool = False,
    gate: Any = None,
    gate_first: bool = False,
    group_size: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`s / sqrt(mean(s²) + eps) * weight * silu(gate)` along the last axis, where `s` is `x + residual`.

    `x` is (..., D), `weight` is (D,), and `residual` and `gate` broadcast to `x`. With `gate_first` it is
    `s * silu(gate)` that is normalized, as in Mamba-2. With `group_size`, each run of so many elements has a mean of
    its own. With `return_sum` the result is `(y, s)`. Both have the dtype of `x`, and `y` is computed from `s` before
    that is rounded.

    >>> nk.rms_norm([1.0, -7.0], weight=[10.0, 10.0]).round(3)
    array([  2., -14.])
    """
    settings: Settings = ("formula", "rms_norm"), ("eps", as_eps(eps)), ("return_sum", bool(return_sum))
    if gate is not None or group_size is not None:
        settings += tuple(gate_settings(gate, gate_first, group_size).items())
    return _NORM.apply((x, weight, None, residual, gate), settings, out, stream)


@declare(structure=second_result_if("return_sum"))
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    return_sum: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`(s - mean(s)) / sqrt(var(s) + eps) * weight + bias` along the last axis, where `s` is `x + residual`.

    `bias` is (D,), and the rest is as in `rms_norm`. The variance is the biased one.

    >>> nk.layer_norm([1.0, 2.0, 3.0]).round(3)
    array([-1.225,  0.   ,  1.225])
    """
    settings = ("formula", "layer_norm"), ("eps", as_eps(eps)), ("return_sum", bool(return_sum))
    return _NORM.apply((x, weight, bias, residual, None), settings, out, stream)


@declare()
def softmax(x: Any, axis: int = -1, *, out: Any = None, stream: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`. An entry of -inf gives 0, but a row of nothing else gives NaN.

    >>> nk.softmax([5.0, 5.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _SOFTMAX.apply_to_one(x, (("axis", as_integer("axis", axis)),), out, stream)


@declare()
def log_softmax(x: Any, axis: int = -1, *, out: Any = None, stream: Any = None) -> Any:
    """`x - log(sum(exp(x)))` along `axis`.

    >>> nk.log_softmax([0.0, 1000.0])
    array([-1000.,     0.])
    """
    return _LOG_SOFTMAX.apply_to_one(x, (("axis", as_integer("axis", axis)),), out, stream)


@declare()
def normalize(x: Any, axis: int = -1, *, eps: float = 1e-12, out: Any = None, stream: Any = None) -> Any:
    """`x / max(‖x‖₂, eps)` along `axis`.

    >>> nk.normalize([3.0, 4.0]).round(3)
    array([0.6, 0.8])
    """
    return _NORMALIZE.apply_to_one(x, (("axis", as_integer("axis", axis)), ("eps", as_eps(eps))), out, stream)


def as_eps(eps: Any) -> float:
    if type(eps) is not float and not isinstance(eps := as_number(eps), numbers.Real):
        raise TypeError(f"eps is {eps!r}; expected a number")
    if not 0.0 <= (number := float(eps)) < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a finite number that is not negative")
    return number


def gate_settings(gate: Any, gate_first: Any, group_size: Any) -> dict[str, Any]:
    group_size = None if group_size is None else as_integer("group_size", group_size)
    return {"gate_first": gate is not None and bool(gate_first), "group_size": group_size}


def _check_rows(x: View) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOATS)
    if not x.ndim:
        raise ValueError("x has shape (); expected at least one axis")
    return Spec(x.shape, x.dtype)


def _check_norm(x: View, *others: View | None, return_sum: bool, group_size: int | None = None, **_: Any) -> Any:
    weight, bias, residual, gate = others
    spec = _check_rows(x)
    for name, view in (("weight", weight), ("bias", bias), ("residual", residual)):
        if view is not None and view.dtype not in _REALS:
            raise TypeError(f"{name} has dtype {view.dtype}; expected a float or integer dtype")
    for name, view in (("weight", weight), ("bias", bias)):
        if view is not None and view.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {view.shape}; expected {x.shape[-1:]}, as x has shape {x.shape}")
    if residual is not None:
        residual.broadcast_to(x.shape, "residual")
    if gate is not None:
        dtypes.require_dtype("gate", gate.dtype, dtypes.FLOATS)
        gate.broadcast_to(x.shape, "gate")
    if group_size is not None and (group_size < 1 or x.shape[-1] % group_size):
        raise ValueError(f"group_size is {group_size}; expected a positive divisor of the {x.shape[-1]} columns of x")
    return (spec, spec) if return_sum else spec


def _lower_norm(
    program: Program,
    result: Any,
    x: View,
    *others: View | None,
    formula: str,
    eps: float,
    return_sum: bool,
    gate_first: bool = False,
    group_size: int | None = None,
) -> None:
    y, s = result if return_sum else (result, None)
    weight, bias = (view and copies.contiguous(program, view) for view in others[:2])
    groups, (x, y, residual, gate) = in_groups(group_size, x, y, *others[2:])
    operands = Operands(x, y, residual, s, weight, bias, math.sqrt(eps), gate, gate_first, groups)
    lower_rows(program, formula, operands)


def _check_along_axis(x: View, *, axis: int, **_: Any) -> Spec:
    spec = _check_rows(x)
    normalize_axis_index(axis, x.ndim)
    return spec


def _lower_along_axis(program: Program, y: View, x: View, *, formula: str, axis: int, eps: float) -> None:
    lower_rows(program, formula, Operands(x, y, floor=eps), axis)


def _split_norm(*views: View | None, return_sum: bool, **_: Any) -> Split:
    return broadcasting(*views, whole=[-1], results=1 + return_sum)


def _split_along_axis(x: View, *, axis: int, **_: Any) -> Split:
    return broadcasting(x, whole=[axis])


def _along_axis(**fixed: Any) -> Op:
    """An op with some settings fixed, so that its calls need not hash them."""
    definition, lower = partial(reference.along_axis, **fixed), partial(_lower_along_axis, **fixed)
    return Op("softmax", ("x",), _check_along_axis, definition, lower, elementwise=True, split=_split_along_axis)


# A thread reads each element before it writes it, so `out` may be an input.
_NORM = Op(
    "norm",
    ("x", "weight?", "bias?", "residual?", "gate?"),
    _check_norm,
    reference.norm,
    _lower_norm,
    elementwise=True,
    split=_split_norm,
)
_SOFTMAX = _along_axis(formula="softmax", eps=0.0)
_LOG_SOFTMAX = _along_axis(formula="log_softmax", eps=0.0)
_NORMALIZE = _along_axis(formula="normalize")
