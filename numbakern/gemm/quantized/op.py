"""`linear` with a quantized operand, `bitlinear` and `rms_norm_linear`.

Each operand travels as a dense array or as its six parts.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.activations import Activation, as_activation
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Axes, Split
from numbakern.call.view import Spec, View
from numbakern.dispatch.selection import select
from numbakern.gemm.dense.reference import product
from numbakern.gemm.params import Output, check_gated, check_term, ungated_shape
from numbakern.gemm.quantized.plans import (
    DequantGemv,
    Dequantized,
    DequantMma,
    Norm,
    Operand,
    Operands,
    Problem,
    Scaled,
    multiply_dense,
    multiply_untransposed,
    ungated,
)
from numbakern.gemm.quantized.small_m_plans import SmallMHalf, SmallMInt8
from numbakern.gemm.quantized.wgmma_plans import DequantWgmma
from numbakern.nn.norm_softmax.op import as_eps
from numbakern.nn.norm_softmax.plans import Operands as NormOperands
from numbakern.nn.norm_softmax.plans import lower_rows
from numbakern.nn.norm_softmax.reference import norm
from numbakern.quantization import reference
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.op import dequantize, from_stored_order, in_stored_order
from numbakern.quantization.plans import record_quantize
from numbakern.quantization.scheme import Parts, Scheme, operand_names, scheme_for
from numbakern.quantization.streaming import part_axes

KERNELS = (Scaled(), SmallMInt8(), SmallMHalf(), DequantWgmma(), DequantMma(), DequantGemv(), Dequantized())
"""The kernels, in order of preference."""
BIT_FORMATS = ("ternary", "binary", "int8")
_ABSENT = (None,) * len(Parts._fields)
_LEAST_FUSED_EPS = 1e-30
"""Beside it, squares that underflow do not matter."""


def quantized_linear(x: Any, weight: Any, bias: Any, residual: Any, **settings: Any) -> Any:
    return _call(x, weight, bias, residual, on_the_fly=None, **settings)


def float16_matmul(x: Any, weight: QuantizedArray) -> Any:
    """`x @ weight` for a float16 matrix `x`, whatever the weight's range. The weight's leading axes are its rows."""
    y = _MATMUL(x, *weight._parts, scheme=weight._scheme)
    return y if weight.column_order is None else from_stored_order(y, weight)


@declare(lambda x, weight, *, gated: (*x[:-1], weight[0] // 2 if gated else weight[0]))
def rms_norm_linear(
    x: Any,
    norm_weight: Any,
    weight: Any,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    activation: Any = None,
    gated: bool = False,
    residual: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`linear(rms_norm(x, norm_weight, eps=eps), weight, ...)`, as a decoder calls it. It has no gradient.

    For one row on Hopper, with a weight of integer codes under 8 bits, the norm usually costs no launch of its own.

    >>> nk.rms_norm_linear([1.0, -7.0], [10.0, 10.0], [[1.0, 1.0]]).round(3)
    array([-12.])
    """
    dtype = None if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype)
    settings = {"activation": as_activation(activation), "out_dtype": dtype, "precision": "highest", "glu": bool(gated)}
    if isinstance(x, QuantizedArray):
        raise TypeError("x is a QuantizedArray; expected a dense array, which can be normalized")
    return _call(x, weight, bias, residual, norm_weight, eps=as_eps(eps), out=out, stream=stream, **settings)


@declare(lambda x, weight: (*x[:-1], weight[0]))
def bitlinear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    weight_format: str = "ternary",
    activation: Any = None,
    residual: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """BitNet's layer: `linear` of `x`, quantized to int8 by row, and `weight`, quantized to `weight_format`.

    `x` is (..., K) and `weight` is (N, K). The format is `"ternary"`, `"binary"` or `"int8"`, with its default group.
    A `weight` that is a `QuantizedArray` is used as it is, which spares quantizing it on every call.

    >>> x, weight = np.ones((1, 4), np.float32), np.array([[1, 1, 1, -1]], np.float32)
    >>> nk.bitlinear(x, weight).round(3)
    array([[2.]], dtype=float32)
    """
    if not isinstance(weight_format, str) or weight_format not in BIT_FORMATS:
        raise ValueError(f"weight_format is {weight_format!r}; expected one of {', '.join(BIT_FORMATS)}")
    dtype = None if out_dtype is None else dtypes.as_dtype("out_dtype", out_dtype)
    settings = {"activation": as_activation(activation), "out_dtype": dtype, "precision": "highest", "glu": False}
    return _call(x, weight, bias, residual, on_the_fly=weight_format, out=out, stream=stream, **settings)


def _call(x: Any, weight: Any, bias: Any, residual: Any, *norm_weight: Any, **settings: Any) -> Any:
    if type(x) is QuantizedArray and x._column_order is not None:
        x = dequantize(x, getattr(weight, "dtype", np.float32), stream=settings["stream"])
    if type(weight) is QuantizedArray and weight._column_order is not None:
        x = in_stored_order("x", x, weight, settings["stream"])
        norm_weight = tuple(in_stored_order("norm_weight", each, weight, settings["stream"]) for each in norm_weight)
    arrays: list[Any] = []
    schemes = []
    for name, operand in (("x", x), ("weight", weight)):
        if operand is None:
            raise TypeError(f"{name} is None; expected an array")
        quantized = isinstance(operand, QuantizedArray)
        arrays += (None, *operand._parts) if quantized else (operand, *_ABSENT)
        schemes.append(operand._scheme if quantized else None)
    op = _NORM_LINEAR if norm_weight else _LINEAR
    return op(*norm_weight, *arrays, bias, residual, schemes=tuple(schemes), **settings)


def _unflatten(arrays: tuple[Any, ...], schemes: tuple[Scheme | None, ...]) -> tuple[Operand, Operand, Any, Any]:
    count = 1 + len(_ABSENT)
    x, weight = (
        Operand(arrays[i * count], Parts(*arrays[i * count + 1 : (i + 1) * count]), schemes[i]) for i in (0, 1)
    )
    return x, weight, arrays[-2], arrays[-1]


def _working_dtype(x: Operand, weight: Operand) -> DType:
    dense = [operand.dense.dtype for operand in (x, weight) if operand.scheme is None]
    return dtypes.promote(*dense) if dense else dtypes.FLOAT32


def _result_dtype(x: Operand, weight: Operand, out_dtype: DType | None) -> DType:
    return _working_dtype(x, weight) if out_dtype is None else out_dtype


def _check(*views: View | None, schemes: Any, out_dtype: DType | None, glu: bool, **settings: Any) -> Spec:
    x, weight, bias, residual = _unflatten(views, schemes)
    for name, operand in (("x", x), ("weight", weight)):
        if operand.scheme is None:
            dtypes.require_dtype(name, operand.dense.dtype, dtypes.FLOATS)
    if not x.shape:
        raise ValueError("x is a scalar; expected an array with at least one axis")
    if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {weight.shape}; expected (N, {x.shape[-1]}), as x has shape {x.shape}")
    if out_dtype is not None and out_dtype not in dtypes.FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}; expected a real float")
    shape, accumulator = (*x.shape[:-1], check_gated(weight.shape, glu)), dtypes.computed_as(_working_dtype(x, weight))
    check_term("bias", bias, ungated_shape(shape, glu), accumulator)
    check_term("residual", residual, shape, accumulator)
    return Spec(shape, _result_dtype(x, weight, out_dtype))


def _quantized_on_the_fly(x: Operand, weight: Operand, format: str | None, quantize: Any) -> list[Operand]:
    """`quantize(dense, scheme)` gives the parts."""
    operands = []
    for operand, name in ((x, "int8"), (weight, format)):
        if format is not None and name is not None and operand.scheme is None:
            scheme = scheme_for(FORMATS[name], operand.shape)
            operand = Operand(None, quantize(operand.dense, scheme), scheme)
        operands.append(operand)
    return operands


def _reference(
    *arrays: Any, schemes: Any, on_the_fly: str | None, out_dtype: DType | None, precision: str, **settings: Any
) -> Any:
    x, weight, bias, residual = _unflatten(arrays, schemes)
    a, b = (
        np.asarray(each.dense if each.scheme is None else reference.dequantize(each.parts, each.scheme))
        for each in _quantized_on_the_fly(x, weight, on_the_fly, reference.quantize)
    )
    return product(a, b.T, _result_dtype(x, weight, out_dtype), bias=bias, residual=residual, **settings)


def _lower(
    program: Program,
    result: View,
    *views: View | None,
    schemes: Any,
    on_the_fly: str | None,
    out_dtype: DType | None,
    activation: Activation | None,
    precision: str,
    glu: bool,
    norm: Norm | None = None,
) -> None:
    x, weight, bias, residual = _unflatten(views, schemes)
    x, weight = _quantized_on_the_fly(x, weight, on_the_fly, lambda *given: record_quantize(program, *given))
    m, (n, k), dtype = math.prod(x.shape[:-1]), weight.shape, _working_dtype(x, weight)
    bias, residual = (
        term and copies.reshape(program, term.broadcast_to(shape), 1, m, shape[-1])
        for term, shape in ((bias, ungated_shape(result.shape, glu)), (residual, result.shape))
    )
    result = result.reshape(1, m, result.shape[-1])
    output = Output(result, dtypes.computed_as(dtype), bias, residual, activation, glu=glu)
    problem = Problem(m, n, k, dtype, x.scheme, weight.scheme) if weight.scheme and k else None
    if norm and not (problem and _fuses(program, problem, norm)):
        normed = program.scratch(x.shape, x.dense.dtype)
        if normed.size:
            lower_rows(program, "rms_norm", NormOperands(x.dense, normed, weight=norm.weight, floor=norm.eps**0.5))
        x, norm = Operand.of(normed), None
    operands = Operands(x, weight, output, precision, norm=norm)
    if problem:
        program.dispatch(KERNELS, problem, operands)
    elif x.scheme is None:
        multiply_dense(program, dtype, operands)
    else:
        with ungated(program, operands) as sums:
            multiply_dense(program, dtype, sums)


def _fuses(program: Program, problem: Problem, norm: Norm) -> bool:
    suits = problem.m == 1 and norm.eps >= _LEAST_FUSED_EPS and norm.weight.dtype in (*dtypes.HALVES, dtypes.FLOAT32)
    return suits and isinstance(select(KERNELS, problem, program.hardware, program.options).kernel, SmallMInt8)


def _check_normed(norm_weight: View, x: View, *rest: View | None, eps: float, **settings: Any) -> Spec:
    result = _check(x, *rest, **settings)
    dtypes.require_dtype("norm_weight", norm_weight.dtype, dtypes.FLOATS)
    if norm_weight.shape != x.shape[-1:]:
        raise ValueError(
            f"norm_weight has shape {norm_weight.shape}; expected {x.shape[-1:]}, as x has shape {x.shape}"
        )
    return result


def _normed_reference(norm_weight: Any, x: Any, *rest: Any, eps: float, **settings: Any) -> Any:
    normed = norm(x, norm_weight, None, None, None, formula="rms_norm", eps=eps, return_sum=False) if x.size else x
    return _reference(normed, *rest, on_the_fly=None, **settings)


def _lower_normed(program: Program, result: View, norm_weight: View, *views: Any, eps: float, **settings: Any) -> None:
    _lower(
        program, result, *views, norm=Norm(copies.contiguous(program, norm_weight), eps), on_the_fly=None, **settings
    )


def _split_normed(norm_weight: View, *views: View | None, **settings: Any) -> Split:
    plain = _split(*views, on_the_fly=None, **settings)
    return plain._replace(operands=[[None], *plain.operands])


def _split(*views: View | None, schemes: Any, on_the_fly: str | None, glu: bool, **_: Any) -> Split:
    """Cut the rows of `x` and of `weight`. A dense operand stays whole where quantizing it looks at all of it.

    So does a gated weight, whose halves go together.
    """
    x, weight, _bias, _residual = _unflatten(views, schemes)
    n, k = len(x.shape) - 1, x.shape[-1]
    whole_x = on_the_fly and x.scheme is None and x.dense.dtype == dtypes.FLOAT64
    rows = [None if whole_x else axis for axis in range(n)]
    column = None if glu or (on_the_fly and weight.scheme is None) else n
    operands: list[Axes] = []
    for scheme, axes in zip(schemes, ([*rows, None], [column, None]), strict=True):
        operands += [axes, *(part_axes(scheme, axes) if scheme else [()] * len(_ABSENT))]

    def settings(block: tuple[int, ...]) -> dict[str, Any]:
        pairs = zip(schemes, ((*block[:n], k), (block[n], k)), strict=True)
        return {"schemes": tuple(scheme and replace(scheme, shape=shape) for scheme, shape in pairs)}

    result = [*rows, column]
    return Split((*x.shape[:-1], weight.shape[0]), [*operands, result, result], [result], settings=settings)


_NAMES = ("x?", *operand_names("x"), "weight?", *operand_names("weight"), "bias?", "residual?")
_LINEAR = Op("linear", _NAMES, _check, _reference, _lower, split=_split)
_NORM_LINEAR = Op(
    "rms_norm_linear", ("norm_weight", *_NAMES), _check_normed, _normed_reference, _lower_normed, split=_split_normed
)
_MATMUL = Op(
    "quantized_matmul",
    ("x", *operand_names("weight")),
    lambda x, *parts, scheme: Spec((x.shape[0], scheme.shape[-1]), x.dtype),
    lambda x, *parts, scheme: product(
        x, reference.dequantize(Parts(*parts), scheme).reshape(x.shape[1], scheme.shape[-1]), x.dtype
    ),
    lambda program, y, x, *parts, scheme: multiply_untransposed(program, y, x, Operand(None, Parts(*parts), scheme)),
)
