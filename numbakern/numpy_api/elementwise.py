"""NumPy's elementwise functions that are no ufuncs: parts of complex numbers, rounding, clipping and closeness."""

import math
import operator
from typing import Any

import ml_dtypes
import numpy as np

from numbakern.arrays.operators import elementwise_op, in_blocks, where
from numbakern.arrays.protocols import implements
from numbakern.base import dtypes
from numbakern.call.creation import asarray, assign, zeros
from numbakern.inline.engine import Loop
from numbakern.inline.scalars import Kind, promote
from numbakern.runtime.array import Array, mark_scalar, register
from numbakern.runtime.importing import adopt

_NOT_GIVEN: Any = object()


def _part(z: Array, index: int) -> Array:
    dtype = np.finfo(z.dtype).dtype
    view = z._derive(index * dtype.itemsize, z.shape, z.strides, dtype)
    return mark_scalar(view) if z._is_scalar else view


def real(x: Array) -> Array:
    """The real parts, as a view.

    >>> z = nk.asarray([1 + 2j, 3 - 4j])
    >>> z.real[0] = 9
    >>> print(z)
    [9.+2.j 3.-4.j]
    """
    return _part(x, 0) if x.dtype.kind == "c" else x


def imag(x: Array) -> Array:
    """The imaginary parts, as a view. Those of real numbers are read-only zeros.

    >>> print(nk.asarray([1 + 2j, 3 - 4j]).imag)
    [ 2. -4.]
    """
    if x.dtype.kind == "c":
        return _part(x, 1)
    nothing = zeros(x.shape, x.dtype, device=x.device)
    nothing._writable = False
    return mark_scalar(nothing)


def _set_imag(x: Array, value: Any) -> None:
    if x.dtype.kind != "c":
        raise TypeError(f"the array has dtype {x.dtype}, which has no imaginary part to set")
    assign(imag(x), value)


def angle(z: Any, deg: bool = False) -> Any:
    """The angles of complex numbers from the positive real axis.

    >>> print(np.angle(nk.asarray([1j, -1]), deg=True))
    [ 90. 180.]
    """
    result = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    if deg:
        result *= 180 / math.pi
    return result


def sinc(x: Any) -> Any:
    """sin(πx) / (πx), and 1 at 0.

    >>> print(np.sinc(nk.asarray([0, 0.5])).round(4))
    [1.     0.6366]
    """
    y = math.pi * x
    y = where(y, y, float(ml_dtypes.finfo(y.dtype).eps))
    return np.sin(y) / y


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """Rounds to so many decimals, with ties to even. It takes NumPy's steps, so it gives NumPy's bits.

    >>> print(nk.asarray([0.125, 2.5]).round(2), np.round(nk.asarray([15, 25]), -1))
    [0.12 2.5 ] [20 20]
    """
    x, decimals = asarray(a), operator.index(decimals)
    if x.dtype.kind in "iu" and decimals >= 0:
        return np.positive(x, out=out)
    if not decimals:
        return np.rint(x, out=out)
    if x.dtype.kind == "c":  # as real numbers, so that an infinite part does not spoil the other
        result = round(x[..., None].view(x.real.dtype), decimals).view(x.dtype).reshape(x.shape)
        return mark_scalar(result) if out is None else np.positive(result, out=out)
    if x.dtype == dtypes.BOOL:
        raise TypeError(f"decimals is {decimals}; expected 0 for an array of bool")
    unit = 10.0 ** min(abs(decimals), 308) * (math.inf if abs(decimals) > 308 else 1)
    scale, restore = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    scaled = scale(x, unit)
    np.rint(scaled, out=scaled)
    if x.dtype.kind not in "iu":
        return restore(scaled, unit, out=scaled if out is None else out)
    result = restore(scaled, unit, out=scaled).astype(x.dtype)
    return result if out is None else np.positive(result, out=out)


def _resolve_clip(*kinds: Kind) -> Loop:
    common = promote(*kinds)
    return Loop((common,) * 3, (common,))


_CLIP = elementwise_op("clip", ("a", "min", "max"), _resolve_clip, np.clip)


def clip(a: Any, a_min: Any = _NOT_GIVEN, a_max: Any = _NOT_GIVEN, out: Any = None, **bounds: Any) -> Any:
    """Limits the values. Either bound may be None, and where the bounds cross, the upper one wins.

    >>> print(nk.asarray([-1, 5, 9]).clip(0, 6))
    [0 5 6]
    """
    if not bounds.keys() <= {"min", "max"}:
        return NotImplemented
    low, high = a_min, a_max
    if a_min is _NOT_GIVEN and a_max is _NOT_GIVEN:
        low, high = bounds.get("min"), bounds.get("max")
    elif a_min is _NOT_GIVEN or a_max is _NOT_GIVEN:
        raise TypeError("clip was given one of a_min and a_max; expected both, of which one may be None")
    elif bounds:
        raise ValueError("clip was given min or max with a_min and a_max; expected one pair")
    a = adopt("a", a)
    if a.dtype.kind in "iu":  # a Python integer beyond the dtype limits nothing
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None:
        return np.positive(a, out=out) if high is None else np.minimum(a, high, out=out)
    return np.maximum(a, low, out=out) if high is None else _CLIP(a, low, high, out=out)


def _resolve_isclose(a: Kind, b: Kind, *_: Kind) -> Loop:
    common = promote(a, float if b is int else b if isinstance(b, type) else promote(b, float))
    tolerance = np.finfo(dtypes.computed_as(common)).dtype
    return Loop((common, common, tolerance, tolerance, dtypes.BOOL), (dtypes.BOOL,))


def _isclose_on_host(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan[0] else close


_ISCLOSE = elementwise_op(
    "isclose", ("a", "b", "rtol", "atol", "equal_nan"), _resolve_isclose, in_blocks(_isclose_on_host)
)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    """Where |a - b| ≤ atol + rtol |b|, or the two are the same infinity.

    >>> print(np.isclose(nk.asarray([1.0, 2.0]), [1.000001, 2.1]))
    [ True False]
    """
    return _ISCLOSE(a, b, rtol, atol, bool(equal_nan))


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere. The result is a Python bool, so it waits for the GPU.

    >>> np.allclose(nk.asarray([0.1]) * 3, 0.3)
    True
    """
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Whether the shapes and the values are the same. It waits for the GPU.

    >>> np.array_equal(nk.asarray([1, 2]), [1.0, 2.0])
    True
    """
    pair = _numeric(a1, a2)
    if pair is None or pair[0].shape != pair[1].shape:
        return False
    a, b = pair
    return bool(((a == b) | (a != a) & (b != b) if equal_nan else a == b).all())


def _array_equiv(a1: Any, a2: Any) -> bool:
    pair = _numeric(a1, a2)
    if pair is None or any(m != n and 1 not in (m, n) for m, n in zip(*(x.shape[::-1] for x in pair), strict=False)):
        return False
    return bool((pair[0] == pair[1]).all())


def _numeric(*values: Any) -> list[Any] | None:
    """The values as arrays, or None if one is no array of numbers."""
    try:
        return [adopt("an operand", x) for x in values]
    except (TypeError, ValueError):
        return None


def _nan_to_num_on_host(x: Any, nan: Any, high: Any, low: Any) -> Any:
    result, places = x.copy(), np.flatnonzero(~np.isfinite(x))
    result[places] = np.where(np.isnan(x[places]), nan[places], np.where(x[places] > 0, high[places], low[places]))
    return result


_NAN_TO_NUM = elementwise_op(
    "nan_to_num", ("x", "nan", "posinf", "neginf"), lambda x, *_: Loop((x,) * 4, (x,)), in_blocks(_nan_to_num_on_host)
)


def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """Replaces NaN, and the infinities by default with the largest finite numbers. With `copy=False` it writes `x`.

    >>> print(np.nan_to_num(nk.asarray([np.nan, np.inf, 2]), posinf=9))
    [0. 9. 2.]
    """
    if x.dtype.kind in "biu":
        return x.copy() if copy else x
    if x.dtype.kind == "c":
        result = x.copy() if copy else x
        for part in (result.real, result.imag):
            nan_to_num(part, False, nan, posinf, neginf)
        return result
    largest = float(ml_dtypes.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _NAN_TO_NUM(x, nan, high, low, out=None if copy else x)


def _is_infinity(x: Any, sign: int, out: Any) -> Any:
    if x.dtype.kind == "c":
        raise TypeError(f"x has dtype {x.dtype}; expected real numbers, whose infinities have a sign")
    return np.equal(x, sign * math.inf, out=out)


def _real_if_close(a: Any, tol: float = 100) -> Any:
    if a.dtype.kind != "c":
        return a
    return a.real if (abs(a.imag) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol)).all() else a


for _function in (real, imag, angle, sinc, round, clip, isclose, allclose, array_equal, nan_to_num):
    implements(getattr(np, _function.__name__), _function)
implements(np.around, round)
# The method `clip` of a host array calls this ufunc.
implements(np._core.umath.clip, lambda a, low, high, out=None: _CLIP(a, low, high, out=out))  # type: ignore[attr-defined]
implements(np.array_equiv, _array_equiv)
implements(np.real_if_close, _real_if_close)
implements(np.fix, lambda x, out=None: np.trunc(x, out=out))
implements(np.isposinf, lambda x, out=None: _is_infinity(x, 1, out))
implements(np.isneginf, lambda x, out=None: _is_infinity(x, -1, out))
implements(np.isreal, lambda x: x.imag == 0)
implements(np.iscomplex, lambda x: x.imag != 0)
implements(np.isrealobj, lambda x: x.dtype.kind != "c")
implements(np.iscomplexobj, lambda x: x.dtype.kind == "c")
register(real=property(real, lambda x, value: assign(real(x), value)), imag=property(imag, _set_imag))  # type: ignore[arg-type]
