"""`matmul`, `addmm` and `linear`."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.protocols import binary_methods, implements
from numbakern.base import dtypes
from numbakern.base.activations import Activation, as_activation
from numbakern.base.axes import as_number
from numbakern.base.dtypes import DType
from numbakern.base.precision import as_precision
from numbakern.call import copies
from numbakern.call.declaration import Lengths, broadcast, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Block, Split
from numbakern.call.view import Spec, View
from numbakern.gemm.dense import reference
from numbakern.gemm.dense.lowering import lower_product
from numbakern.gemm.params import Output, are_uniform, check_gated, check_term, reduce_partials, ungated_shape
from numbakern.gemm.quantized.op import quantized_linear
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime.array import Array, register
from numbakern.runtime.importing import adopt
from numbakern.runtime.strides import Shape


def _product_shape(a: Lengths, b: Lengths) -> Lengths:
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@declare(_product_shape, autocast=("a", "b"))
def matmul(
    a: Any, b: Any, *, out_dtype: Any = None, precision: str = "highest", out: Any = None, stream: Any = None
) -> Any:
    """`np.matmul`: (..., M, K) by (..., K, N) gives (..., M, N). Batches broadcast, and an operand may be a vector.

    The result has the operands' promoted dtype, or `out_dtype`, except that int8 by int8 gives int32. Half types add
    up in float32. By default the error is no more than a plain loop's. For float32, `precision` trades accuracy for
    speed: `"high"` keeps about 16 bits of each product, and `"tf32"` about 10. `"tf32x3"` permits 21. For float64,
    `"high"` takes int8 residues wherever they are faster, and is as accurate.

    >>> nk.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.])
    """
    settings = ("out_dtype", _dtype(out_dtype)), ("precision", as_precision(precision))
    a, b, symmetric = _paired(("a", "b"), a, b)
    return _MATMUL.apply((a, b), (*settings, ("symmetric", True)) if symmetric else settings, out, stream)


@declare(_product_shape, autocast=("a", "b"))
def addmm(
    c: Any,
    a: Any,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    out_dtype: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`alpha * a @ b + beta * c` in one kernel. `c` broadcasts to the product, and with `beta=0` it is not read.

    >>> nk.addmm([10.0, 20.0], np.eye(2), np.eye(2), alpha=3)
    array([[13., 20.],
           [10., 23.]])
    """
    alpha, beta = _number("alpha", alpha), _number("beta", beta)
    settings = {"alpha": alpha, "beta": beta, "out_dtype": _dtype(out_dtype), "precision": as_precision(precision)}
    a, b, symmetric = _paired(("a", "b"), a, b)
    return _ADDMM.apply((c, a, b), (*settings.items(), ("symmetric", symmetric)), out, stream)


@declare(lambda x, weight, *, gated: (*x[:-1], weight[0] // 2 if gated else weight[0]), autocast=("x", "weight"))
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    gated: bool = False,
    residual: Any = None,
    out_dtype: Any = None,
    precision: str = "highest",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`activation(x @ weight.T + bias) + residual` in one kernel, rounded once.

    `x` is (..., K) and `weight` is (N, K). `bias` and `residual` broadcast to the result, (..., N). `activation` is
    `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, or a Python function of one float, which is compiled in.

    With `gated`, the result is (..., N / 2): the activation of the first half times the second half, plus `residual`.
    `bias` still has all N columns.

    `weight`, `x` or both may be a `QuantizedArray`. The dense ones set the dtype, which is float32 if there is none.

    >>> nk.linear([1.0, 2.0], [[1.0, 1.0], [1.0, -1.0]], bias=[0.5, 0.5], activation="relu")
    array([3.5, 0. ])
    >>> nk.linear([1.0, 2.0], [[1.0, 1.0], [1.0, -1.0]], activation="relu", gated=True)
    array([-3.])
    """
    settings = {
        "activation": as_activation(activation),
        "out_dtype": _dtype(out_dtype),
        "precision": as_precision(precision),
        "glu": bool(gated),
    }
    if type(weight) is QuantizedArray or type(x) is QuantizedArray:
        return quantized_linear(x, weight, bias, residual, out=out, stream=stream, **settings)
    x, weight, symmetric = _paired(("x", "weight"), x, weight, transposed=False)
    settings["symmetric"] = symmetric and not gated
    return _LINEAR.apply((x, weight, bias, residual), tuple(settings.items()), out, stream)


def _paired(names: tuple[str, str], a: Any, b: Any, *, transposed: bool = True) -> tuple[Any, Any, bool]:
    """Two operands as arrays, and whether `b` is a view of `a.mT` or, if it is not to be `transposed`, of `a`.

    A plan sees no addresses, so the op must tell it that a product is symmetric.
    """
    if type(a) is not Array or type(b) is not Array:
        a, b = adopt(names[0], a), adopt(names[1], b)
        if type(a) is not type(b) or (type(a) is not Array and (a.size != b.size or a.ctypes.data != b.ctypes.data)):
            return a, b, False
    if type(a) is Array and a._address != b._address:
        return a, b, False
    if a.dtype != b.dtype or min(a.ndim, b.ndim) < 2:
        return a, b, False
    return a, b, _axes(a) == _axes(b.mT if transposed else b) and a.shape[-2] > 1


def _axes(x: Any) -> list[tuple[int, int]]:
    """The length and stride of each axis, less what makes no difference: leading axes, and strides, of length 1."""
    axes = [(length, stride if length > 1 else 0) for length, stride in zip(x.shape, x.strides, strict=True)]
    while len(axes) > 2 and axes[0][0] == 1:
        del axes[0]
    return axes


def _dtype(out_dtype: Any) -> DType | None:
    return None if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype, dtypes.NUMBERS)


def _number(name: str, value: Any) -> complex:
    """As the simplest Python type that holds it, so that `2.0` scales integers."""
    number = as_number(value)
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if isinstance(number, numbers.Integral):
        return int(number)
    number = complex(number)
    return (
        number if number.imag else int(number.real) if number.real.is_integer() and abs(number) < 2**53 else number.real
    )


def _result_dtype(names: tuple[str, str], a: View, b: View, out_dtype: DType | None) -> DType:
    for name, view in zip(names, (a, b), strict=True):
        dtypes.require_dtype(name, view.dtype, dtypes.NUMBERS)
        if not view.ndim:
            raise ValueError(f"{name} is a scalar; expected an array with at least one axis")
    natural = reference.result_dtype(a.dtype, b.dtype)
    if out_dtype is not None and not dtypes.can_cast(natural, out_dtype):
        raise TypeError(f"out_dtype is {out_dtype}; expected one that {natural} casts to as 'same_kind'")
    return natural if out_dtype is None else out_dtype


def _check_matmul(a: View, b: View, *, out_dtype: DType | None, precision: str, symmetric: bool = False) -> Spec:
    dtype = _result_dtype(("a", "b"), a, b, out_dtype)
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        axis = "only" if b.ndim == 1 else "second to last"
        raise ValueError(
            f"b has shape {b.shape}; expected its {axis} axis to be {a.shape[-1]}, as a has shape {a.shape}"
        )
    try:
        np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"b has shape {b.shape}; expected batch axes that broadcast with those of a, {a.shape}"
        ) from None
    return Spec(_product_shape(a.shape, b.shape), dtype)


def _check_addmm(c: View, a: View, b: View, *, alpha: complex, beta: complex, **settings: Any) -> Spec:
    result = _check_matmul(a, b, **settings)
    accumulator = reference.accumulator_for(dtypes.promote(a.dtype, b.dtype), result.dtype)
    check_term("c", c, result.shape, accumulator)
    for name, scale in (("alpha", alpha), ("beta", beta)):
        if not isinstance(scale, {"c": int | float | complex, "f": int | float}.get(accumulator.kind, int)):
            raise TypeError(f"{name} is {scale!r}; expected a number that can scale {accumulator} sums")
    return result


def _check_linear(
    x: View,
    weight: View,
    bias: View | None,
    residual: View | None,
    *,
    activation: Activation | None,
    out_dtype: DType | None,
    precision: str,
    symmetric: bool,
    glu: bool,
) -> Spec:
    dtype = _result_dtype(("x", "weight"), x, weight, out_dtype)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {weight.shape}; expected (N, {x.shape[-1]}), as x has shape {x.shape}")
    shape = (*x.shape[:-1], check_gated(weight.shape, glu))
    accumulator = reference.accumulator_for(dtypes.promote(x.dtype, weight.dtype), dtype)
    check_term("bias", bias, ungated_shape(shape, glu), accumulator)
    check_term("residual", residual, shape, accumulator)
    if (activation is not None or glu) and accumulator.kind != "f":
        what = "gated=True" if glu else "an activation"
        raise TypeError(f"x and weight have dtypes {x.dtype} and {weight.dtype}; {what} expects real floats")
    return Spec(shape, dtype)


def _reference(a: Any, b: Any, *, out_dtype: DType | None, precision: str, **terms: Any) -> Any:
    return reference.product(
        a, b, reference.result_dtype(a.dtype, b.dtype) if out_dtype is None else out_dtype, **terms
    )


def _lower(program: Program, result: View, a: View, b: View, *, out_dtype: DType | None, **terms: Any) -> None:
    lower_product(program, result, a, b, **terms)


def _scaled(c: Any, *, beta: complex, **settings: Any) -> dict[str, Any]:
    return settings | ({"residual": c, "beta": beta} if beta else {})


Terms = tuple[Any, Any, Any, Any]
"""`a`, `b`, `bias` and `residual`."""


def _split(
    terms: Callable[..., Terms], *views: Any, out_dtype: Any, precision: str, symmetric: bool = False, **epilogue: Any
) -> Split:
    """How a product of host arrays is cut into blocks. `terms` finds its `Terms` among the op's operands.

    Along K each block is a plain product in the accumulator's dtype, and the epilogue is applied once, to their sum.
    A symmetric product is cut along M and N only if its result does not fit, and is then mirrored at the end.
    A gated product is never cut along N, since its halves go together.
    """
    a, b, *added = terms(*views)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    *outer, m, n, k = range(len(batch) + 3)
    column = None if epilogue.get("glu") else n
    lengths = (*batch, math.prod(a.shape[-2:-1]), b.shape[-1] if b.ndim > 1 and column else 1, a.shape[-1])
    result = [*outer, *[m] * (a.ndim > 1), *[column] * (b.ndim > 1)]
    b_axes = [k] if b.ndim == 1 else [*outer, k, n] if any(b is view for view in views) else [column, k]
    operands = [[*outer, m, k] if view is a else b_axes if view and view.slot == b.slot else result for view in views]
    dtype = reference.result_dtype(a.dtype, b.dtype) if out_dtype is None else out_dtype
    accumulator = reference.accumulator_for(dtypes.promote(a.dtype, b.dtype), dtype)

    def settings(shape: Shape) -> dict[str, Any]:
        return {"symmetric": symmetric and (shape[m], shape[n]) == (lengths[m], lengths[n])}

    def step(block: Block, acc: Any, *arrays: Any) -> tuple[list[Any], Any]:
        a, b, bias, residual = terms(*arrays)
        partial = _MATMUL(a, b, out_dtype=accumulator, precision=precision, **settings(block.shape))
        if acc is None:
            acc = partial
        else:
            acc += partial
        del partial
        return [EPILOGUE(acc, bias, residual, dtype=dtype, **epilogue) if block.last else None], acc

    mirrored = [m, n] if symmetric and are_uniform(*added) else []
    return Split(
        lengths, operands, [result], [k], step, settings=settings, finished_loops=mirrored, finish=reference.mirror
    )


def _lower_epilogue(
    program: Program, y: View, acc: View, bias: View | None, residual: View | None, *, dtype: DType, **settings: Any
) -> None:
    def matrix(view: View, like: View) -> View:
        rows, columns = math.prod(like.shape[:-1]), math.prod(like.shape[-1:])
        return copies.reshape(program, view.broadcast_to(like.shape), 1, rows, columns)

    terms = bias and matrix(bias, acc), residual and matrix(residual, y)
    reduce_partials(program, matrix(acc, acc), Output(matrix(y, y), acc.dtype, *terms, **settings))


def _check_epilogue(acc: View, bias: View | None, residual: View | None, *, dtype: DType, **settings: Any) -> Spec:
    shape = (*acc.shape[:-1], acc.shape[-1] // 2) if settings.get("glu") else acc.shape
    check_term("residual", residual, shape, acc.dtype)
    return Spec(shape, dtype)


EPILOGUE = Op(
    "epilogue",
    ("acc", "bias?", "residual?"),
    _check_epilogue,
    lambda acc, *terms, dtype, **settings: reference.epilogue(acc, dtype, *terms, **settings),
    _lower_epilogue,
)


def _split_addmm(c: View, a: View, b: View, *, beta: complex, **settings: Any) -> Split:
    return _split(lambda c, a, b: (a, b, None, c if beta else None), c, a, b, beta=beta or 1, **settings)


_split_matmul = functools.partial(_split, lambda a, b: (a, b, None, None))
_MATMUL = Op("matmul", ("a", "b"), _check_matmul, _reference, _lower, split=_split_matmul)
_ADDMM = Op(
    "addmm",
    ("c", "a", "b"),
    _check_addmm,
    lambda c, a, b, **settings: _reference(a, b, **_scaled(c, **settings)),
    lambda program, y, c, a, b, **settings: _lower(program, y, a, b, **_scaled(c, **settings)),
    split=_split_addmm,
)
_LINEAR = Op(
    "linear",
    ("x", "weight", "bias?", "residual?"),
    _check_linear,
    lambda x, weight, bias, residual, **settings: _reference(x, weight.T, bias=bias, residual=residual, **settings),
    lambda program, y, x, weight, bias, residual, **settings: _lower(
        program, y, x, weight.T, bias=bias, residual=residual, **settings
    ),
    split=functools.partial(_split, lambda x, weight, bias, residual: (x, weight.T, bias, residual)),
)

implements(np.matmul, matmul)
register(**binary_methods("matmul", np.matmul, matmul))
