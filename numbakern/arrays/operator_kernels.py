"""The device function of each ufunc, with NumPy's results at the edges: zero divisors, NaN and long shifts."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import device, i64, u64
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.status import report

Function = Callable[..., Any]

_PLAIN: dict[str, Function] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "power": lambda a, b: math.pow(a, b),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "logical_and": lambda a, b: a & b,
    "logical_or": lambda a, b: a | b,
    "logical_xor": lambda a, b: a ^ b,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
    "where": lambda condition, a, b: a if condition else b,
    "logical_not": lambda a: not a,
    "invert": lambda a: ~a,
    "negative": lambda a: -a,
    "conjugate": lambda a: a.conjugate(),
    "positive": lambda a: a,
    "absolute": lambda a: abs(a),
    "square": lambda a: a * a,
    "sqrt": lambda a: math.sqrt(a),
    "exp": lambda a: math.exp(a),
    "log": lambda a: math.log(a),
    "sin": lambda a: math.sin(a),
    "cos": lambda a: math.cos(a),
    "tanh": lambda a: math.tanh(a),
    "isnan": lambda a: a != a,
    "isfinite": lambda a: a - a == a - a,
}
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _comparison(compare: Function, first: DType, second: DType) -> Function:
    if first.kind == second.kind:
        return lambda a, b: compare(a, b)
    # int64 with uint64, which Numba would compare as floats.
    return lambda a, b: compare(b < 0, a < 0) if a < 0 or b < 0 else compare(u64(a), u64(b))


def _integer_functions(dtype: DType) -> dict[str, Function]:
    bits, wide = 8 * dtype.itemsize, u64 if dtype.kind == "u" else i64

    def floor_divide(a: int, b: int) -> int:
        if b == 0:
            return wide(0)
        return wide(-wide(a)) if b < 0 and b == -1 else wide(a) // wide(b)

    def power(a: int, b: int) -> int:
        result, base, exponent = u64(1), u64(wide(a)), u64(wide(b))
        while exponent:
            if exponent & u64(1):
                result *= base
            base, exponent = base * base, exponent >> u64(1)
        return result

    unsigned_power = device(power)

    def signed_power(a: int, b: int, fault: int) -> int:
        if b < 0:
            report(fault, b, 0)
        return unsigned_power(a, b)

    return {
        "floor_divide": floor_divide,
        "remainder": lambda a, b: wide(0) if b == 0 or (b < 0 and b == -1) else wide(a) % wide(b),
        "power": power if dtype.kind == "u" else signed_power,
        "left_shift": lambda a, b: wide(a) << wide(b) if 0 <= b < bits else wide(0),
        "right_shift": lambda a, b: wide(a) >> wide(b) if 0 <= b < bits else wide(-1 if a < 0 else 0),
        "absolute": lambda a: wide(-wide(a)) if a < 0 else wide(a),
    }


def _float_functions(dtype: DType) -> dict[str, Function]:
    zero, half, one = map(dtype.type, (0, 0.5, 1))

    def remainder(a: float, b: float) -> float:
        rest = math.fmod(a, b)
        if rest == zero:
            return math.copysign(zero, b)
        return rest + b if (b < zero) != (rest < zero) else rest

    def floor_divide(a: float, b: float) -> float:
        """Through the exact remainder, since `floor(a / b)` is wrong where the quotient rounds up to an integer."""
        if b == zero:
            return a / b
        rest = math.fmod(a, b)
        quotient = (a - rest) / b
        if rest != zero and (b < zero) != (rest < zero):
            quotient -= one
        if quotient == zero:
            return math.copysign(zero, a / b)
        whole = math.floor(quotient)
        return whole + one if quotient - whole > half else whole

    return {"remainder": remainder, "floor_divide": floor_divide, "negative": lambda a: a * -one}


def _complex_functions(dtype: DType) -> dict[str, Function]:
    zero = np.finfo(dtype).dtype.type(0)

    def divide(a: complex, b: complex) -> complex:
        """Smith's method, which does not overflow in |b|². Numba's own ends the thread on a zero divisor."""
        if b.real == zero and b.imag == zero:
            return complex(a.real / zero, a.imag / zero)
        if abs(b.real) >= abs(b.imag):
            ratio = b.imag / b.real
            scale = b.real + b.imag * ratio
            return complex((a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale)
        ratio = b.real / b.imag
        scale = b.imag + b.real * ratio
        return complex((a.real * ratio + a.imag) / scale, (a.imag * ratio - a.real) / scale)

    return {"divide": divide, "absolute": lambda a: math.hypot(a.real, a.imag)}


_BY_KIND: dict[str, Callable[[DType], dict[str, Function]]] = {
    "b": lambda dtype: {"absolute": _PLAIN["positive"]},
    "i": _integer_functions,
    "u": _integer_functions,
    "f": _float_functions,
    "c": _complex_functions,
}


def build(config: ElementwiseConfig) -> Any:
    name, given = str(config.operation), [dtypes.computed_as(source.given) for source in config.sources]
    if name in _COMPARISONS:
        function = _comparison(_COMPARISONS[name], *given)
    else:
        function = (_PLAIN | _BY_KIND[given[0].kind](given[0]))[name]
    return elementwise_kernel(config, device(function))
