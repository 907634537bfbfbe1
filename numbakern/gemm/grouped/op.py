"""`route`, `grouped_linear` and `moe`."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import Activation, as_activation
from numbakern.base.axes import as_integer
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.definition import Settings
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import broadcasting
from numbakern.call.view import Spec, View
from numbakern.gemm.grouped import plans, quantized_plans, reference
from numbakern.gemm.grouped.params import MOST_EXPERTS, RouteConfig
from numbakern.gemm.grouped.routing import BAD_EXPERT, BAD_OFFSETS, ByOffsets
from numbakern.gemm.params import check_gated, check_term
from numbakern.gemm.quantized.plans import Operand
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.reference import dequantize
from numbakern.quantization.scheme import Parts, Scheme, operand_names

Values = NDArray[Any]

_MOST_ROWS = 2**31 - 2**16
"""Kernels count rows in 32 bits, with room for a tile past the end."""


class Route(NamedTuple):
    weights: Any
    experts: Any


@declare(lambda logits, *, k: (*logits[:-1], k), structure=lambda _, arrays: Route(arrays[0], arrays[1]))
def route(
    logits: Any, k: int, *, scoring: str = "softmax", normalize: bool = True, out: Any = None, stream: Any = None
) -> Route:
    """Each token's `k` best experts, best first, and their weights. `logits` is (..., E), and both are (..., k).

    The weights are the experts' `"softmax"` or `"sigmoid"` scores, in the dtype of `logits`. With `normalize`, those of
    a token add up to 1. `experts` is int64, and ranks the logits as `topk` does.

    >>> weights, experts = nk.route(np.log([[1.0, 6.0, 1.0, 2.0]]), 2)
    >>> weights.round(3), experts
    (array([[0.75, 0.25]]), array([[1, 3]]))
    """
    if not isinstance(scoring, str) or scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}; expected 'softmax' or 'sigmoid'")
    settings = ("k", as_integer("k", k)), ("sigmoid", scoring == "sigmoid"), ("normalize", bool(normalize))
    return _ROUTE.apply((logits,), settings, out, stream)


@declare(lambda x, weight, *, gated: (x[0], weight[1] // 2 if gated else weight[1]), autocast=("x", "weight"))
def grouped_linear(
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    gated: bool = False,
    out_dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`linear` with a weight for each expert. Rows `offsets[e]` to `offsets[e + 1]` use expert e; later rows give 0.

    `x` is (T, K), `weight` is (E, N, K), `offsets` is (E + 1,) and `bias` broadcasts to (E, N). The offsets are read on
    the device. With `gated`, the result is (T, N / 2): the activation of the first half, times the second half.
    `weight` may be a `QuantizedArray`.

    >>> weight = np.array([[[1.0, 1.0]], [[1.0, -1.0]]])
    >>> nk.grouped_linear(np.full((4, 2), [3.0, 1.0]), weight, [0, 2, 3]).ravel()
    array([4., 4., 2., 0.])
    """
    dtype = None if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype, dtypes.FLOATS)
    settings = ("activation", as_activation(activation)), ("glu", bool(gated)), ("out_dtype", dtype)
    return _GROUPED_LINEAR.apply(*_flattened(x, {"weight": weight}, (offsets, bias), settings), out, stream)


@declare(autocast=("x", "gate_up", "down"))
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    weights: Any,
    experts: Any,
    *,
    activation: Any = "silu",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """A mixture of gated experts: `y[t] = sum over j of weights[t, j] * down[e] @ (activation(gate) * up)`.

    Here `e = experts[t, j]`, where -1 skips, and `gate` and `up` are the halves of `gate_up[e] @ x[t]`. `x` is
    (..., H), `gate_up` is (E, 2 I, H), `down` is (E, H, I), and `weights` and `experts` are (..., k), as `route` gives.
    `gate_up`, `down` or both may be a `QuantizedArray`.

    >>> gate_up, down = np.array([[[1.0], [2.0]], [[1.0], [3.0]]]), np.ones((2, 1, 1))
    >>> nk.moe([[1.0], [2.0]], gate_up, down, [[0.5, 0.5], [1.0, 1.0]], [[0, 1], [1, -1]], activation="relu")
    array([[ 2.5],
           [12. ]])
    """
    settings = (("activation", as_activation(activation)),)
    return _MOE.apply(*_flattened(x, {"gate_up": gate_up, "down": down}, (weights, experts), settings), out, stream)


def _flattened(x: Any, weights: dict[str, Any], rest: tuple[Any, ...], settings: Settings) -> tuple[Any, Settings]:
    """An op's arrays and settings. A quantized weight leaves None in its place, and the weights' parts come last."""
    for name, weight in weights.items():
        if weight is None:
            raise TypeError(f"{name} is None; expected an array")
        if type(weight) is QuantizedArray and weight.column_order is not None:
            raise ValueError(f"{name} has a column_order; expected none. `linear` takes such experts one at a time")
    if QuantizedArray not in map(type, weights.values()):
        return (x, *weights.values(), *rest), settings
    operands = [
        Operand(None, w._parts, w._scheme) if type(w) is QuantizedArray else Operand.of(w) for w in weights.values()
    ]
    dense, parts, schemes = zip(*operands, strict=True)
    return (x, *dense, *rest, *itertools.chain(*parts)), (*settings, ("schemes", schemes))


def _joining(weights: int, function: Callable[..., Any], first: int = 1) -> Callable[..., Any]:
    """It undoes `_flattened`: `function` gets an `Operand` for each of the `weights` from argument `first` on."""
    size = len(Parts._fields)

    def joined(*arrays: Any, schemes: tuple[Scheme | None, ...] = (), **settings: Any) -> Any:
        end = len(arrays) - size * len(schemes)
        operands = [Operand.of(dense) for dense in arrays[first : first + weights]]
        for i, scheme in enumerate(schemes):
            operands[i] = Operand(operands[i].dense, Parts(*arrays[end + i * size :][:size]), scheme)
        return function(*arrays[:first], *operands, *arrays[first + weights : end], **settings)

    return joined


def _working_dtype(x: Any, **weights: Operand) -> DType:
    """The dense operands set it."""
    dense = {"x": x} | {name: weight.dense for name, weight in weights.items() if weight.scheme is None}
    for name, operand in dense.items():
        dtypes.require_dtype(name, operand.dtype, dtypes.FLOATS)
    return dtypes.promote(*(operand.dtype for operand in dense.values()))


def matrix(weight: Operand, expert: int) -> Values:
    """One expert's dense weight, on the host."""
    if weight.scheme is None:
        return weight.dense[expert]
    return dequantize(weight.matrices(expert, expert + 1).parts, weight.scheme.with_rows(1))[0]


def _as_rows(program: Program, view: View) -> View:
    return copies.reshape(program, view, math.prod(view.shape[:-1]), view.shape[-1])


def _flat(array: Values) -> Values:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


# route


def _check_route(logits: View, *, k: int, **_: Any) -> Route:
    dtypes.require_dtype("logits", logits.dtype, dtypes.FLOATS)
    if not logits.ndim:
        raise ValueError("logits is a scalar; expected (..., experts)")
    if not 0 <= k <= logits.shape[-1]:
        raise ValueError(f"k is {k}; expected 0 to {logits.shape[-1]}, the length of the last axis of logits")
    shape = (*logits.shape[:-1], k)
    return Route(Spec(shape, logits.dtype), Spec(shape, dtypes.INT64))


def _route_reference(logits: Values, *, k: int, **settings: bool) -> Route:
    return Route(*(each.reshape(*logits.shape[:-1], k) for each in reference.route(_flat(logits), k, **settings)))


def _lower_route(program: Program, result: Route, logits: View, *, k: int, **settings: bool) -> None:
    views = (_as_rows(program, view) for view in (logits, *result))
    plans.record_route(program, RouteConfig(logits.dtype, **settings), *views)


_ROUTE = Op(
    "route",
    ("logits",),
    _check_route,
    _route_reference,
    _lower_route,
    split=lambda logits, **_: broadcasting(logits, whole=[-1], results=2),
)


# grouped_linear


def _check_grouped(
    x: View, weight: Operand, offsets: View, bias: View | None, *, glu: bool, out_dtype: DType | None, **_: Any
) -> Spec:
    dtype = _working_dtype(x, weight=weight)
    if x.ndim != 2 or x.shape[0] > _MOST_ROWS:
        raise ValueError(f"x has shape {x.shape}; expected (T, K), with at most {_MOST_ROWS} rows")
    if len(weight.shape) != 3 or weight.shape[2] != x.shape[1]:
        raise ValueError(f"weight has shape {weight.shape}; expected (E, N, {x.shape[1]}), as x has shape {x.shape}")
    dtypes.require_dtype("offsets", offsets.dtype, dtypes.INTEGERS)
    if offsets.shape != (weight.shape[0] + 1,):
        raise ValueError(f"offsets has shape {offsets.shape}; expected ({weight.shape[0] + 1},), one past the experts")
    check_term("bias", bias, weight.shape[:2], dtypes.computed_as(dtype))
    return Spec((x.shape[0], check_gated(weight.shape, glu)), dtype if out_dtype is None else out_dtype)


def check_offsets(op: str, offsets: Any, rows: int) -> None:
    """Give offsets on the host the errors that the kernel would report."""
    if not isinstance(offsets, np.ndarray):
        return
    offsets = offsets.astype(np.int64)
    if offsets[0]:
        raise ValueError(f"{op}: {BAD_OFFSETS.start.format(value=offsets[0])}")
    for index in np.flatnonzero((offsets[1:] < offsets[:-1]) | (offsets[1:] > rows))[:1]:
        before, value = offsets[index : index + 2]
        message, limit = (BAD_OFFSETS.order, before) if value < before else (BAD_OFFSETS.end, rows)
        raise ValueError(f"{op}: {message.format(value=value, limit=limit)}")


def _grouped_reference(
    x: Values, weight: Operand, offsets: Values, bias: Values | None, *, out_dtype: DType | None, **epilogue: Any
) -> Values:
    dtype = _working_dtype(x, weight=weight) if out_dtype is None else out_dtype
    bias = None if bias is None else np.broadcast_to(bias, weight.shape[:2])
    columns = check_gated(weight.shape, epilogue["glu"])
    return reference.grouped_linear(x, functools.partial(matrix, weight), offsets, bias, columns, dtype, **epilogue)


def _lower_grouped(
    program: Program, y: View, x: View, weight: Operand, offsets: View, bias: View | None, **settings: Any
) -> None:
    routing, dtype = ByOffsets(x.shape[0], offsets, y), _working_dtype(x, weight=weight)
    bias = bias and bias.broadcast_to(weight.shape[:2])
    quantized_plans.multiply(program, routing, y, x, weight, dtype, bias, settings["activation"], glu=settings["glu"])


_GROUPED_LINEAR = Op(
    "grouped_linear",
    ("x", "weight?", "offsets", "bias?", *operand_names("weight")),
    _joining(1, _check_grouped),
    _joining(1, _grouped_reference),
    _joining(1, _lower_grouped, first=3),
    check_values=lambda x, weight, offsets, *rest, **_: check_offsets("grouped_linear", offsets, x.shape[0]),
    sees_shapes=True,
    checks_when_empty=True,
)


# moe


def _check_moe(x: View, gate_up: Operand, down: Operand, weights: View, experts: View, **_: Any) -> Spec:
    dtype = _working_dtype(x, gate_up=gate_up, down=down)
    dtypes.require_dtype("weights", weights.dtype, dtypes.FLOATS)
    dtypes.require_dtype("experts", experts.dtype, dtypes.INTEGERS)
    if not x.ndim:
        raise ValueError("x is a scalar; expected (..., H)")
    shape, width = gate_up.shape, x.shape[-1]
    if len(shape) != 3 or shape[1] % 2 or shape[2] != width or shape[0] > MOST_EXPERTS:
        raise ValueError(f"gate_up has shape {shape}; expected (E, 2 I, {width}), with at most {MOST_EXPERTS} experts")
    if down.shape != (expected := (shape[0], width, shape[1] // 2)):
        raise ValueError(f"down has shape {down.shape}; expected {expected}, as gate_up has shape {shape}")
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1] or experts.size > _MOST_ROWS:
        tokens = "".join(f"{length}, " for length in x.shape[:-1])
        raise ValueError(f"experts has shape {experts.shape}; expected ({tokens}k), with at most {_MOST_ROWS} in all")
    if weights.shape != experts.shape:
        raise ValueError(f"weights has shape {weights.shape}; expected that of experts, {experts.shape}")
    return Spec(x.shape, dtype)


def check_experts(experts: Any, count: int) -> None:
    """Give choices on the host the error that the kernel would report."""
    if isinstance(experts, np.ndarray) and experts.size:
        for value in (experts.min(), experts.max()):
            if not -1 <= int(value) < count:
                raise ValueError(f"moe: {BAD_EXPERT.format(value=value.astype(np.int64), limit=count - 1)}")


def _moe_reference(
    x: Values, gate_up: Operand, down: Operand, weights: Values, experts: Values, *, activation: Activation | None
) -> Values:
    dtype = _working_dtype(x, gate_up=gate_up, down=down)
    tokens, routed = _flat(x).astype(dtype, copy=False), (_flat(weights), _flat(experts), down.shape[0])
    first, second = functools.partial(matrix, gate_up), functools.partial(matrix, down)
    return reference.moe(tokens, first, second, *routed, dtype, activation).reshape(x.shape)


def _lower_moe(
    program: Program, y: View, x: View, gate_up: Operand, down: Operand, *routed: View, activation: Activation | None
) -> None:
    y, x, weights, experts = (_as_rows(program, view) for view in (y, x, *routed))
    plans.record_moe(program, y, x, gate_up, down, weights, experts, activation, quantized_plans.multiply)


_MOE = Op(
    "moe",
    ("x", "gate_up?", "down?", "weights", "experts", *operand_names("gate_up"), *operand_names("down")),
    _joining(2, _check_moe),
    _joining(2, _moe_reference),
    _joining(2, _lower_moe, first=3),
    check_values=_joining(2, lambda x, gate_up, down, weights, experts, **_: check_experts(experts, down.shape[0])),
    sees_shapes=True,
    checks_when_empty=True,
)
