"""`quantize` and `dequantize`."""

import numbers
from typing import Any

import numpy as np

from numbakern.base.dtypes import FLOATS, DType, as_dtype, require_dtype
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.quantization import plans, reference
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import DEFAULT_THRESHOLD, FORMATS, Format, GroupSize, format_named
from numbakern.quantization.scheme import Parts, Scheme, operand_names, scheme_for
from numbakern.runtime.importing import adopt

_LARGEST_THRESHOLD = float(np.finfo(np.float32).max)


def quantize(
    x: Any,
    format: str,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool | None = None,
    threshold: float | None = None,
    out: QuantizedArray | None = None,
    stream: Any = None,
) -> QuantizedArray:
    """`x`, of shape (..., columns), in a low-bit `format`. docs/quantization.md defines each one.

    `group_size` says what shares a scale: a length along the last axis (the last group may be short), a
    (rows, columns) block, `"row"` or `"tensor"`. Each format has its default. `symmetric=True` gives int4 a fixed
    zero point. In `"ternary"`, magnitudes under `threshold` (0.5) times the scale become 0.

    A group that holds NaN or an infinity gets a NaN scale, so all of it dequantizes to NaN.
    """
    described = format_named(format, symmetric)
    if described.rule is None:
        writable = ", ".join(name for name, other in FORMATS.items() if other.rule)
        raise ValueError(f"format is {format!r}, which can only be read; expected one of {writable}")
    x = adopt("x", x)
    scheme, threshold = scheme_for(described, x.shape, group_size), _as_threshold(threshold, described)
    if out is None:
        return QuantizedArray._assemble(scheme, _QUANTIZE(x, scheme=scheme, threshold=threshold, stream=stream))
    if not isinstance(out, QuantizedArray):
        raise TypeError(f"out is {type(out).__name__}; expected a QuantizedArray, as the result is")
    if out._scheme != scheme:
        raise ValueError(f"out is {out._scheme}; expected {scheme}")
    _QUANTIZE(x, scheme=scheme, threshold=threshold, out=out._parts, stream=stream)
    out._reordered = None
    return out


def dequantize(q: QuantizedArray, dtype: Any = np.float32, *, out: Any = None, stream: Any = None) -> Any:
    """The values of `q`. They are computed in float32, and then cast to `dtype`."""
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q is {type(q).__name__}; expected a QuantizedArray")
    return _DEQUANTIZE(*q._parts, scheme=q._scheme, dtype=as_dtype("dtype", dtype, FLOATS), out=out, stream=stream)


def _as_threshold(threshold: Any, format: Format) -> float:
    if threshold is None:
        return DEFAULT_THRESHOLD
    if format.name != "ternary":
        raise ValueError(f"threshold is {threshold!r}; expected None, since only ternary has one, not {format.name}")
    if not isinstance(threshold, numbers.Real):
        raise TypeError(f"threshold is {threshold!r}; expected a number")
    if not 0 <= float(threshold) <= _LARGEST_THRESHOLD:
        raise ValueError(f"threshold is {threshold!r}; expected a finite number that is not negative")
    return float(threshold)


def _check_quantize(x: View, scheme: Scheme, threshold: float) -> Parts:
    require_dtype("x", x.dtype, FLOATS)
    return scheme.specs


def _check_dequantize(*parts: View | None, scheme: Scheme, dtype: DType) -> Spec:
    scheme.check(Parts(*parts), "q.")
    return Spec(scheme.shape, dtype)


def _lower_quantize(program: Program, parts: Parts, x: View, scheme: Scheme, threshold: float) -> None:
    plans.record_quantize(program, x, scheme, parts, threshold)


_QUANTIZE = Op("quantize", ("x",), _check_quantize, reference.quantize, _lower_quantize)
_DEQUANTIZE = Op(
    "dequantize",
    operand_names("q"),
    _check_dequantize,
    lambda *parts, scheme, dtype: reference.dequantize(Parts(*parts), scheme),
    lambda program, y, *parts, scheme, dtype: plans.record_dequantize(program, y, Parts(*parts), scheme),
)
