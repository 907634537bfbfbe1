"""Correctly rounded arithmetic in PTX's four rounding modes, from NumPy's round-to-nearest.

The method is to round to odd in a wider format: an inexact result keeps a set last bit, so rounding it again to a
narrower format gives what one rounding of the exact value would.
"""

from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from numbakern.emulator.ptx_types import FLOAT_FORMATS, UNITS, Array

MODES = ("rn", "rz", "rm", "rp")

_JUST_ABOVE_ONE, _JUST_BELOW_ONE = np.array(1 + 2.0**-52), np.array(1 - 2.0**-52)
_SPLITTER = 2.0**27 + 1
# Products of factors between these neither overflow nor underflow when they are split.
_SMALL, _LARGE = 2.0**-450, 2.0**450
_SMALLEST_NORMAL = {kind: float(ml_dtypes.finfo(dtype).smallest_normal) for kind, dtype in FLOAT_FORMATS.items()}


def flush(values: Array, kind: str = "f32") -> Array:
    """Replace what is subnormal in format `kind` with a zero of the same sign."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL[kind])


def saturate(values: Array) -> Array:
    """Clamp to [0, 1]. NaN becomes 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding left out."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def odd_sum(a: Array, b: Array) -> Array:
    """The sum, rounded to odd."""
    return _to_odd(*two_sum(a, b))


def redirect(nearest: Array, residual: Array, mode: str) -> Array:
    """Turn a result rounded to nearest into one rounded by `mode`. `residual` has the sign of exact minus nearest."""
    if mode == "rn":
        return nearest
    bits = nearest.view(UNITS[nearest.itemsize])
    negative = bits >> (8 * nearest.itemsize - 1) != 0
    too_far = np.where(negative, residual > 0, residual < 0)
    too_near = np.where(negative, residual < 0, residual > 0)
    outwards = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[mode]
    return (bits + (too_near & outwards) - (too_far & ~outwards)).view(nearest.dtype)


def narrow(values: Array, kind: str, mode: str = "rn") -> Array:
    """Round float32 or float64 values to the float format `kind`. Formats below 32 bits come back as bits."""
    dtype = FLOAT_FORMATS[kind]
    if dtype.itemsize < 4 and values.itemsize == 8:  # ml_dtypes would round twice
        single = values.astype(np.float32)
        values = _to_odd(single, values - single)
    result = values.astype(dtype)
    if mode != "rn":
        result = redirect(result, values - result.astype(values.dtype), mode)
    if dtype.itemsize >= 4:
        return result
    bits = result.view(UNITS[dtype.itemsize])
    bits[np.isnan(values)] = (1 << 8 * dtype.itemsize - 1) - 1  # the canonical NaN
    return bits


def fma32(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` in float32, rounded once to nearest."""
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    result = (total * _JUST_ABOVE_ONE).astype(np.float32)
    if result.tobytes() == (total * _JUST_BELOW_ONE).astype(np.float32).tobytes():  # no lane is near a tie
        return result
    return odd_sum(product, addend).astype(np.float32)


def fma64(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` in float64, rounded once to nearest (Boldo and Melquiond's method)."""
    product, product_error = _two_product(a, b)
    total, total_error = two_sum(c, product)
    correction = odd_sum(total_error, product_error)
    regular = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(regular, np.where(correction == 0, total, total + correction), total)
    result = np.where(regular & np.isinf(c), c, result)
    smaller, larger = np.minimum(np.abs(a), np.abs(b)), np.maximum(np.abs(a), np.abs(b))
    extreme = regular & np.isfinite(c) & ((smaller < _SMALL) | (larger > _LARGE) | (np.abs(c) > _LARGE**2))
    for lane in np.flatnonzero(extreme):
        exact = Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])
        try:
            result[lane] = float(exact)
        except OverflowError:
            result[lane] = np.inf if exact > 0 else -np.inf
    return result


def fma_residual(nearest: Array, a: Array, b: Array, c: Array) -> Array | None:
    """What `fma64` rounded away, by Boldo and Muller's ErrFma, or None unless every operand is of moderate size."""
    sizes = np.abs([a, b, c])
    if not ((sizes == 0) | (sizes > _SMALL) & (sizes < _LARGE)).all():
        return None
    product, product_error = _two_product(a, b)
    small, small_error = two_sum(c, product_error)
    total, total_error = two_sum(product, small)
    return ((total - nearest) + total_error) + small_error


def exact_residual(nearest: Array, operands: tuple[Array, ...], residual: Callable[..., Fraction]) -> Array:
    """The sign of `residual(nearest, *operands)` in exact arithmetic, lane by lane: slow, for float64's rare modes."""
    signs = np.zeros_like(nearest)
    for lane in np.flatnonzero(np.isfinite(operands).all(axis=0) & ~np.isnan(nearest)):
        overflowed = np.isinf(nearest[lane])
        try:
            left = residual(Fraction(0 if overflowed else nearest[lane]), *(Fraction(x[lane]) for x in operands))
        except ZeroDivisionError:
            continue
        signs[lane] = -np.sign(nearest[lane]) if overflowed else (left > 0) - (left < 0)
    return signs


def _to_odd(nearest: Array, residual: Array) -> Array:
    inexact = np.abs(residual) > 0
    if not np.count_nonzero(inexact):
        return nearest
    too_far = inexact & (np.signbit(residual) ^ np.signbit(nearest))
    return (nearest.view(UNITS[nearest.itemsize]) - too_far | inexact).view(nearest.dtype)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    product, (a_high, a_low), (b_high, b_low) = a * b, _split(a), _split(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _split(values: Array) -> tuple[Array, Array]:
    scaled = values * _SPLITTER
    high = scaled - (scaled - values)
    return high, values - high
