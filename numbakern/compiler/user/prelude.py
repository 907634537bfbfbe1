"""The parts of Python, `math`, `cmath` and NumPy that are written in the Python that compiles.

They are translated in line like a user's helpers, so a float32 stays a float32 in them. `real_f` and `complex_f` are
the operator or function `f` for such arguments, and `numpy_f` is `np.f`.
"""

import cmath
import math
from typing import Any

import numpy as np

# Sequences


def range_length(start: int, stop: int, step: int) -> int:
    if step > 0:
        return (stop - start - 1) // step + 1 if start < stop else 0
    return (start - stop - 1) // -step + 1 if start > stop else 0


def slice_bounds(start: int | None, stop: int | None, step: int, length: int) -> tuple[int, int]:
    """The first index and the count."""
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first = (low if step > 0 else high) if start is None else _within(start, length, low, high)
    last = (high if step > 0 else low) if stop is None else _within(stop, length, low, high)
    return max(first, 0), range_length(first, last, step)


def _within(end: int, length: int, low: int, high: int) -> int:
    return max(end + length, low) if end < 0 else min(end, high)


def fill(target: Any, value: Any) -> None:
    for i in range(len(target)):
        target[i] = value


def copy(target: Any, source: Any, backwards: bool) -> None:
    for step in range(len(target)):
        i = len(target) - 1 - step if backwards else step
        target[i] = source[i]


def fold(function: Any, items: Any, total: Any) -> Any:
    for item in items:
        total = function(total, item)
    return total


def fold_array(function: Any, array: Any, total: Any) -> Any:
    for item in array:
        total = function(total, item) if array.ndim == 1 else fold_array(function, item, total)
    return total


def either(found: bool, item: Any) -> bool:
    return found or bool(item)


def both(found: bool, item: Any) -> bool:
    return found and bool(item)


def ordered(compare: Any, a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    if len(a) == 0 or len(b) == 0:
        return compare(len(a), len(b))
    return ordered(compare, a[1:], b[1:]) if a[0] == b[0] else compare(a[0], b[0])


# Integers


def integer_power(base: int, exponent: int) -> tuple[Any, Any]:
    """The low 64 bits, and the value as a float."""
    bits, factor, size, scale = np.uint64(1), np.uint64(base), np.float64(1), np.float64(base)
    while exponent:
        if exponent & 1:
            bits, size = bits * factor, size * scale
        factor, scale, exponent = factor * factor, scale * scale, exponent >> 1
    return bits, size


def modular_power(base: int, exponent: int, modulus: int) -> int:
    result, base, exponent = 1 % modulus, base % modulus, exponent * 1**exponent  # a negative one is a fault
    while exponent:
        if exponent & 1:
            result = result * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return result


def gcd(a: int, b: int) -> int:
    first, second = np.uint64(abs(a)), np.uint64(abs(b))
    while second:
        first, second = second, first % second
    return int(first)


def lcm(a: int, b: int) -> int:
    return abs(a) // max(gcd(a, b), 1) * abs(b)


def isqrt(n: int) -> int:
    root = min(int(math.sqrt(n)), 2**32 - 1) & (2**32 - 1)
    return root - 1 if root * root > n else root + 1 if n - root * root > 2 * root else root


def integer_fmod(a: int, b: int) -> int:
    rest = np.remainder(a, b)
    return rest - b if rest != 0 and (a < 0) != (b < 0) else rest


def round_integer(n: int, digits: int) -> int:
    if digits >= 0:
        return n
    unit = 10 ** abs(digits)
    whole, rest = divmod(n, unit)
    return (whole + (2 * rest > unit or (2 * rest == unit and whole % 2 == 1))) * unit


def rounding_error(n: int, rounded: float) -> int:
    """`n - rounded`, where `rounded` is the float nearest to n."""
    quarter = int(rounded / 4)
    return int(np.int64(n) - np.int64(quarter) * 4 - np.int64(rounded - 4.0 * quarter))


# Floats


def real_mod(a: float, b: float) -> float:
    rest = math.fmod(a, b)
    if rest == 0:
        return math.copysign(0.0, b)
    return rest + b if (b < 0) != (rest < 0) else rest


def real_floordiv(a: float, b: float) -> float:
    """Through the exact remainder, since `floor(a / b)` is wrong where the quotient rounds up to an integer."""
    rest = math.fmod(a, b)
    quotient = (a - rest) / b - (rest != 0 and (b < 0) != (rest < 0))
    if b == 0 or quotient == 0:
        return a / b if b == 0 else math.copysign(0.0, a / b)
    whole = np.floor(quotient)
    return whole + 1 if quotient - whole > 0.5 else whole


def round_real(x: float, digits: int, fma: Any) -> float:
    """Python rounds the exact value, so the error of the product decides what looks like a tie."""
    wide, unit = np.float64(x), np.float64(10 ** abs(digits))
    scaled = wide * unit if digits >= 0 else wide / unit
    error = fma(wide, unit, -scaled) if digits >= 0 else fma(-scaled, unit, wide)
    whole = np.rint(scaled)
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = np.copysign(scaled + math.copysign(0.5, error), scaled)
    if not abs(scaled) < 2.0**52:
        return wide
    return whole / unit if digits >= 0 else whole * unit


def numpy_round_real(x: float, digits: int) -> float:
    unit = float(10 ** abs(digits))
    return np.rint(x * unit) / unit if digits >= 0 else np.rint(x / unit) * unit


def real_isnan(x: float) -> bool:
    return x != x


def real_isinf(x: float) -> bool:
    return abs(x) == math.inf


def real_isfinite(x: float) -> bool:
    return abs(x) < math.inf


def real_signbit(x: float) -> bool:
    return math.copysign(1.0, x) < 0


def real_degrees(x: float) -> float:
    return x * (180 / math.pi)


def real_radians(x: float) -> float:
    return x * (math.pi / 180)


def real_modf(x: float) -> tuple[float, float]:
    return math.copysign(0.0 if math.isinf(x) else x - np.trunc(x), x), np.trunc(x)


def real_logaddexp(a: float, b: float) -> float:
    return a + math.log(2) if a == b else np.maximum(a, b) + math.log1p(math.exp(-abs(a - b)))


def real_logaddexp2(a: float, b: float) -> float:
    return a + 1 if a == b else np.maximum(a, b) + math.log1p(math.exp2(-abs(a - b))) / math.log(2)


def real_heaviside(x: float, at_zero: float) -> float:
    return 1.0 if x > 0 else 0.0 if x < 0 else at_zero if x == 0 else x


def real_sinc(x: float) -> float:
    return 1.0 if x == 0 else math.sin(math.pi * x) / (math.pi * x)


def isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return a == b or (abs(a - b) < math.inf and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


# NumPy's functions of any kind of number


def numpy_maximum(a: Any, b: Any) -> Any:
    return a if (a > b) | (a != a) else b


def numpy_minimum(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) else b


def numpy_fmax(a: Any, b: Any) -> Any:
    return a if (a > b) | (b != b) else b


def numpy_fmin(a: Any, b: Any) -> Any:
    return a if (a < b) | (b != b) else b


def numpy_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    raised = a if a_min is None else np.maximum(a, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


def numpy_where(condition: Any, x: Any, y: Any) -> Any:
    return x if condition else y


def numpy_square(x: Any) -> Any:
    return x * x


def numpy_sign(x: Any) -> Any:
    if isinstance(x, (complex, np.complexfloating)):
        return _direction(x)
    return 1 if x > 0 else -1 if x < 0 else abs(x)


def _direction(z: Any) -> Any:
    if math.isinf(z.real) != math.isinf(z.imag):
        return complex(np.sign(z.real), 0) if math.isinf(z.real) else complex(0, np.sign(z.imag))
    x, y, _ = _rescaled(z)
    return complex(x / math.hypot(x, y), y / math.hypot(x, y)) if z else 0j


def numpy_reciprocal(x: Any) -> Any:
    return (x if abs(x) == 1 else 0) if isinstance(x, (int, np.integer)) else 1 / x


def numpy_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return np.floor_divide(a, b), np.remainder(a, b)


def numpy_logical_and(a: Any, b: Any) -> Any:
    return np.bool_(a) & np.bool_(b)


def numpy_logical_or(a: Any, b: Any) -> Any:
    return np.bool_(a) | np.bool_(b)


def numpy_logical_xor(a: Any, b: Any) -> Any:
    return np.bool_(a) ^ np.bool_(b)


def numpy_logical_not(x: Any) -> Any:
    return ~np.bool_(x)


def numpy_real(val: Any) -> Any:
    return val.real


def numpy_imag(val: Any) -> Any:
    return val.imag


def numpy_conjugate(x: Any) -> Any:
    return x.conjugate()


def numpy_angle(z: Any) -> Any:
    return np.arctan2(z.imag, z.real)


def numpy_isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return np.bool_(a == b or (np.isfinite(b) and abs(a - b) <= atol + rtol * abs(b)))


# Complex numbers. The inverse functions are Kahan's, from "Branch Cuts for Complex Elementary Functions".
# Zeros, infinities and NaN give what C99's Annex G and the array API standard say. The constants suit float32 too.

_LARGE = 1e9
"""From here on, z² + 1 rounds to z²."""


def complex_add(a: complex, b: complex) -> complex:
    return complex(a.real + b.real, a.imag + b.imag)


def complex_sub(a: complex, b: complex) -> complex:
    return complex(a.real - b.real, a.imag - b.imag)


def complex_mul(a: complex, b: complex) -> complex:
    return complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def complex_truediv(a: complex, b: complex) -> complex:
    """Smith's method, which does not overflow in |b|²."""
    if not b:
        return complex(a.real / abs(b.real), a.imag / abs(b.real))
    if abs(b.real) >= abs(b.imag):
        ratio = b.imag / b.real
        scale = b.real + b.imag * ratio
        return complex((a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale)
    ratio = b.real / b.imag
    scale = b.imag + b.real * ratio
    return complex((a.real * ratio + a.imag) / scale, (a.imag * ratio - a.real) / scale)


def complex_pow(a: complex, b: complex) -> complex:
    if not b or not a:
        return 1 if not b else 0 if b.real > 0 else complex(math.nan, math.nan)
    if b.imag == 0 and abs(b.real) < 100 and b.real == np.floor(b.real):  # multiplied out, so that 1j ** 2 is -1
        power, factor, count = a, a, int(abs(b.real)) - 1
        while count:
            if count & 1:
                power = power * factor
            factor, count = factor * factor, count >> 1
        return power if b.real > 0 else 1 / power
    size, angle = abs(a), cmath.phase(a)
    return cmath.rect(size**b.real * math.exp(-angle * b.imag), angle * b.real + b.imag * math.log(size))


def complex_conjugate(z: complex) -> complex:
    return complex(z.real, -z.imag)


def complex_phase(z: complex) -> float:
    return math.atan2(z.imag, z.real)


def complex_polar(z: complex) -> tuple[float, float]:
    return abs(z), cmath.phase(z)


def real_rect(size: float, angle: float) -> complex:
    return complex(size * math.cos(angle), size * math.sin(angle) if angle else angle)


def complex_isnan(z: complex) -> bool:
    return z != z


def complex_isinf(z: complex) -> bool:
    return math.isinf(z.real) or math.isinf(z.imag)


def complex_isfinite(z: complex) -> bool:
    return math.isfinite(z.real) and math.isfinite(z.imag)


def complex_rint(z: complex) -> complex:
    return complex(np.rint(z.real), np.rint(z.imag))


def _larger_part(z: complex) -> float:
    return np.fmax(abs(z.real), abs(z.imag))


def _rescaled(z: complex) -> tuple[float, float, float]:
    """x, y and s with z = (x + iy) s², so that |x + iy| neither overflows nor is subnormal."""
    scale = 2.0 if _larger_part(z) > 1e30 else 2.0**-40 if _larger_part(z) < 1e-30 else 1.0
    return z.real * (1 / (scale * scale)), z.imag * (1 / (scale * scale)), scale


def complex_sqrt(z: complex) -> complex:
    if not z or math.isinf(z.imag):
        return complex(abs(z.imag), z.imag)
    x, y, scale = _rescaled(z)
    larger = math.sqrt((abs(x) + math.hypot(x, y)) / 2) * scale
    smaller = abs(z.imag) / (2 * larger)
    if z.real >= 0:
        return complex(larger, math.copysign(smaller, z.imag))
    return complex(smaller, math.copysign(larger, z.imag))


def _exp_times(x: float, angle: float, factor: float) -> complex:
    """factor eˣ (cos + i sin)(angle) for a large x, where eˣ alone may overflow."""
    if math.isinf(x) and not math.isfinite(angle):
        return complex(x, math.nan)
    root = math.exp(x / 2)
    return complex(root * math.cos(angle) * factor * root, root * math.sin(angle) * factor * root if angle else angle)


def complex_exp(z: complex) -> complex:
    if z.real > 80:
        return _exp_times(z.real, z.imag, 1.0)
    return 0j if z.real == -math.inf and not math.isfinite(z.imag) else cmath.rect(math.exp(z.real), z.imag)


def complex_exp2(z: complex) -> complex:
    if abs(z.real) < 120:
        return cmath.rect(math.exp2(z.real), z.imag * math.log(2))
    return cmath.exp(complex(z.real * math.log(2), z.imag * math.log(2)))


def complex_expm1(z: complex) -> complex:
    w = cmath.exp(z)
    if not abs(z.real) < 1:
        return complex(w.real - 1, w.imag)
    return complex(math.expm1(z.real) * math.cos(z.imag) - 2 * math.sin(z.imag / 2) ** 2, w.imag)


def _log_abs(z: complex) -> float:
    larger, smaller = _larger_part(z), min(abs(z.real), abs(z.imag))
    x, y, scale = _rescaled(z)
    size = math.hypot(x, y)
    if 0.71 <= size <= 1.73:
        return math.log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2
    return math.log(size) + (2 * math.log(2) if scale > 1 else -80 * math.log(2) if scale < 1 else 0.0)


def complex_log(z: complex) -> complex:
    return complex(_log_abs(z), cmath.phase(z))


def complex_log2(z: complex) -> complex:
    return complex(_log_abs(z) / math.log(2), cmath.phase(z) / math.log(2))


def complex_log10(z: complex) -> complex:
    return complex(_log_abs(z) / math.log(10), cmath.phase(z) / math.log(10))


def complex_log1p(z: complex) -> complex:
    w = complex(z.real + 1, z.imag)
    near_zero = _larger_part(z) < 0.5
    return complex(math.log1p(z.real * (z.real + 2) + z.imag**2) / 2 if near_zero else _log_abs(w), cmath.phase(w))


def _times(a: float, b: float) -> float:
    """a b, where a zero `a` outweighs NaN."""
    return a if a == 0 and b != b else a * b


def complex_sinh(z: complex) -> complex:
    x, y = z.real, z.imag
    if abs(x) > 80:
        w = _exp_times(abs(x), y, 0.5)
        return complex(math.copysign(1.0, x) * w.real, w.imag)
    return complex(_times(math.sinh(x), math.cos(y)), _times(math.sin(y), math.cosh(x)))


def complex_cosh(z: complex) -> complex:
    x, y = z.real, z.imag
    if abs(x) > 80:
        w = _exp_times(abs(x), y, 0.5)
        return complex(w.real, math.copysign(1.0, x) * w.imag)
    return complex(math.cosh(x) * math.cos(y), _times(math.sinh(x), math.sin(y)) if y else _times(y, x))


def complex_tanh(z: complex) -> complex:
    along, across, inverse = math.tanh(z.real), math.tan(z.imag), 1 / math.cosh(z.real)
    if z.imag == 0 or z.real == 0:
        return complex(along, across)
    if math.isinf(z.real) and not math.isfinite(z.imag):
        return complex(along, math.copysign(0.0, z.imag))
    scale = 1 + (along * across) ** 2
    return complex(along * (1 + across * across) / scale, across / scale * inverse * inverse)


def _turned(function: Any, z: complex) -> complex:
    """`-i f(i z)`."""
    w = function(complex(-z.imag, z.real))
    return complex(w.imag, -w.real)


def complex_sin(z: complex) -> complex:
    return _turned(cmath.sinh, z)


def complex_cos(z: complex) -> complex:
    return cmath.cosh(complex(-z.imag, z.real))


def complex_tan(z: complex) -> complex:
    return _turned(cmath.tanh, z)


def complex_asinh(z: complex) -> complex:
    x, y = z.real, z.imag
    if _larger_part(z) > _LARGE:
        return complex(math.copysign(_log_abs(z) + math.log(2), x), math.atan2(y, abs(x)))
    a, b = cmath.sqrt(complex(1 + y, -x)), cmath.sqrt(complex(1 - y, x))
    angle = math.atan2(y, a.real * b.real - a.imag * b.imag) if y else y
    return complex(math.asinh(a.real * b.imag - b.real * a.imag), angle)


def complex_acosh(z: complex) -> complex:
    w = cmath.acos(z)
    return complex(abs(w.imag), math.copysign(w.real, z.imag))


def complex_atanh(z: complex) -> complex:
    x, y = abs(z.real), z.imag
    if _larger_part(z) > _LARGE:
        half = math.hypot(x / 2, y / 2)  # atanh(z) = 1 / z ± iπ / 2
        if math.isinf(half):
            return complex(math.copysign(0.0, z.real), math.copysign(math.pi / 2, y) if y == y else y)
        return complex(z.real / 4 / half / half, math.copysign(math.pi / 2, y) - y / 4 / half / half)
    if x == 1 and abs(y) < 1:  # y² may underflow
        real = (math.log(math.hypot(2, y)) - math.log(abs(y))) / 2
    else:
        real = math.log1p(4 * x / ((1 - x) ** 2 + y * y)) / 4 if x else x
    return complex(math.copysign(real, z.real), math.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


def complex_asin(z: complex) -> complex:
    return _turned(cmath.asinh, z)


def complex_acos(z: complex) -> complex:
    x, y = z.real, z.imag
    if _larger_part(z) > _LARGE:
        return complex(math.atan2(abs(y), x), -math.copysign(_log_abs(z) + math.log(2), y))
    a, b = cmath.sqrt(complex(1 - x, -y)), cmath.sqrt(complex(1 + x, y))
    angle = 2 * math.atan2(a.real, b.real) if x else math.pi / 2
    return complex(angle, math.asinh(b.real * a.imag - b.imag * a.real))


def complex_atan(z: complex) -> complex:
    return _turned(cmath.atanh, z)


# `cuda.atomic` on the CPU: each gives an element's new value from its old one.

ATOMICS: dict[str, Any] = {
    "add": lambda old, value: old + value,
    "sub": lambda old, value: old - value,
    "and_": lambda old, value: old & value,
    "or_": lambda old, value: old | value,
    "xor": lambda old, value: old ^ value,
    "inc": lambda old, value: 0 if old >= value else old + 1,
    "dec": lambda old, value: value if old == 0 or old > value else old - 1,
    "exch": lambda old, value: value,
    "max": lambda old, value: value if old < value else old,
    "min": lambda old, value: value if old > value else old,
    "nanmax": lambda old, value: value if old < value or old != old else old,
    "nanmin": lambda old, value: value if old > value or old != old else old,
    "cas": lambda old, expected, value: value if old == expected else old,
}
