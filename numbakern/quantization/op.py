"""`quantize` and `dequantize`."""

import numbers
from typing import Any

import numpy as np

from numbakern.arrays.gathers import take
from numbakern.arrays.sort.op import argsort
from numbakern.base.axes import as_number
from numbakern.base.dtypes import FLOATS, FP8_E4M3, FP8_E5M2, INTEGERS, DType, as_dtype, require_dtype
from numbakern.call.declaration import Arguments, Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.quantization import plans, reference, streaming
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import DEFAULT_THRESHOLD, FORMATS, Format, GroupSize, format_named
from numbakern.quantization.scheme import Parts, Scheme, operand_names, scheme_for
from numbakern.runtime.importing import adopt

_THRESHOLDS, _SCALES = (0.0, 1e38), (1e-18, 1e18)


def _described(given: Arguments) -> tuple[str, Lengths, Any]:
    return given["format"], tuple(given["x"].shape), _group_size(given["group_size"], given["scale"])


def _group_size(group_size: Any, scale: float | None) -> Any:
    return "tensor" if group_size is None and scale else group_size


def _part_shapes(x: Lengths, *, format: str, group_size: Any, symmetric: Any, scale: Any) -> list[Lengths]:
    described = format_named(format, symmetric)
    scheme = Scheme(described, x, _group_size(group_size, scale) or described.group_size)
    return [spec.shape if spec else () for spec in scheme.specs]


@declare(_part_shapes, quantized=_described)
def quantize(
    x: Any,
    format: str,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool | None = None,
    threshold: float | None = None,
    scale: float | None = None,
    row_counts: Any = None,
    out: QuantizedArray | None = None,
    stream: Any = None,
) -> QuantizedArray:
    """`x`, of shape (..., columns), in a low-bit `format`. docs/quantization.md defines each one.

    `group_size` says what shares a scale: a length along the last axis (the last group may be short), a
    (rows, columns) block, `"row"` or `"tensor"`. Each format has its default. `symmetric=True` gives int4 a fixed
    zero point. In `"ternary"`, magnitudes under `threshold` (0.5) times the scale become 0.

    It is a `ValueError` if a scale would overflow, or if all of `x` is so small that the scales would underflow.
    A group that holds NaN or an infinity gets a NaN scale, so all of it dequantizes to NaN. The fp8 formats can take
    one fixed `scale` for the whole tensor instead. Then what is too large saturates, and NaN stays NaN.

    `row_counts` has an integer for each matrix of an `x` of shape (..., rows, columns), such as the tokens that each
    expert was given. A matrix's rows from its count on are not read, change no scale, and dequantize to zeros.

    >>> q = nk.quantize(np.ones((8, 256), np.float32), "int4", group_size=128)
    >>> q.codes.shape, q.scales.shape
    ((8, 128), (8, 2))
    """
    described = format_named(format, symmetric)
    if described.rule is None:
        writable = ", ".join(name for name, other in FORMATS.items() if other.rule)
        raise ValueError(f"format is {format!r}, which can only be read; expected one of {writable}")
    x = adopt("x", x)
    threshold, scale = _as_threshold(threshold, described), _as_scale(scale, described)
    scheme = scheme_for(described, x.shape, _group_size(group_size, scale))
    if out is None:
        parts = _QUANTIZE(x, row_counts, scheme=scheme, threshold=threshold, scale=scale, stream=stream)
        return QuantizedArray._assemble(scheme, parts)
    if not isinstance(out, QuantizedArray):
        raise TypeError(f"out is {type(out).__name__}; expected a QuantizedArray, as the result is")
    if out.column_order is not None:
        raise ValueError("out has a column_order; expected none, as the result has")
    if out._scheme != scheme:
        raise ValueError(f"out is {out._scheme}; expected {scheme}")
    _QUANTIZE(x, row_counts, scheme=scheme, threshold=threshold, scale=scale, out=out._parts, stream=stream)
    return out


@declare()
def dequantize(q: QuantizedArray, dtype: Any = np.float32, *, out: Any = None, stream: Any = None) -> Any:
    """The values of `q`. They are computed in float32, and then cast to `dtype`.

    >>> nk.dequantize(nk.quantize(np.array([[1, 0.3, -127]], np.float32), "int8"))
    array([[   1.,    0., -127.]], dtype=float32)
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q is {type(q).__name__}; expected a QuantizedArray")
    if q._column_order is not None:
        return from_stored_order(dequantize(q._as_stored(), dtype, stream=stream), q, out=out, stream=stream)
    return _DEQUANTIZE(*q._parts, scheme=q._scheme, dtype=as_dtype("dtype", dtype, FLOATS), out=out, stream=stream)


def in_stored_order(name: str, x: Any, q: QuantizedArray, stream: Any = None) -> Any:
    """`x`, with its last axis in the `column_order` of `q`, so that it can meet the codes as they lie."""
    x = dequantize(x, stream=stream) if isinstance(x, QuantizedArray) else adopt(name, x)
    if x.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"{name} has shape {x.shape}; expected a last axis of {q.shape[-1]}, as in {q._scheme}")
    return take(x, q.column_order, -1, stream=stream)


def from_stored_order(x: Any, q: QuantizedArray, *, out: Any = None, stream: Any = None) -> Any:
    order = q.column_order
    inverse = np.argsort(order) if isinstance(order, np.ndarray) else argsort(order, stream=stream)
    return take(x, inverse, -1, out=out, stream=stream)


def _as_threshold(threshold: Any, format: Format) -> float:
    if threshold is None:
        return DEFAULT_THRESHOLD
    if format.name != "ternary":
        raise ValueError(f"threshold is {threshold!r}; expected None, since only ternary has one, not {format.name}")
    return _within("threshold", threshold, *_THRESHOLDS)


def _as_scale(scale: Any, format: Format) -> float | None:
    if scale is None:
        return None
    if format.code not in (FP8_E4M3, FP8_E5M2):
        raise ValueError(f"scale is {scale!r}; expected None, since only fp8 takes a fixed one, not {format.name}")
    return _within("scale", scale, *_SCALES)


def _within(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value := as_number(value), numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} is {value!r}; expected a number from {least:g} to {most:g}")
    return float(value)


def _check_quantize(x: View, row_counts: View | None, scheme: Scheme, **_: Any) -> Parts:
    require_dtype("x", x.dtype, FLOATS)
    if row_counts is not None:
        require_dtype("row_counts", row_counts.dtype, INTEGERS)
        if x.ndim < 2 or row_counts.shape != x.shape[:-2]:
            raise ValueError(
                f"row_counts has shape {row_counts.shape}; expected one count for each matrix of x, of shape {x.shape}"
            )
        if scheme.format.bits == 1 and scheme.group[0] > 1:
            raise ValueError(
                f"group_size is {scheme.group_size!r}; expected groups within a row, such as 'row', since binary has "
                "no code for the zeros that row_counts calls for"
            )
    return scheme.specs


def _check_dequantize(*parts: View | None, scheme: Scheme, dtype: DType) -> Spec:
    scheme.check(Parts(*parts), "q.")
    return Spec(scheme.shape, dtype)


def _check_row_counts(x: Any, row_counts: Any, **_: Any) -> None:
    if isinstance(row_counts, np.ndarray):
        reference.check_row_counts(row_counts, x.shape[-2])


def _lower_quantize(program: Program, parts: Parts, x: View, row_counts: View | None, **settings: Any) -> None:
    plans.record_quantize(program, x, parts=parts, row_counts=row_counts, **settings)


_QUANTIZE = Op(
    "quantize",
    ("x", "row_counts?"),
    _check_quantize,
    lambda x, row_counts, **settings: reference.quantize(x, row_counts=row_counts, **settings),
    _lower_quantize,
    check_values=_check_row_counts,
    sees_shapes=True,
    checks_when_empty=True,
    split=streaming.split_quantize,
)
_DEQUANTIZE = Op(
    "dequantize",
    operand_names("q"),
    _check_dequantize,
    lambda *parts, scheme, dtype: reference.dequantize(Parts(*parts), scheme),
    lambda program, y, *parts, scheme, dtype: plans.record_dequantize(program, y, Parts(*parts), scheme),
    split=streaming.split_dequantize,
)
