"""The device function of each ufunc.

The front end of users' functions knows NumPy's ufuncs, with their results at the edges: zero divisors, NaN, long shifts
and branch cuts (`compiler/user/prelude.py`). So most are compiled from the ufunc itself, and the rest from the
definitions here.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature, UserFunction
from numbakern.compiler.language import device
from numbakern.compiler.user.gpu import device_function
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import ElementwiseConfig
from numbakern.tiles.status import report

Function = Callable[..., Any]


def _isclose(a: Any, b: Any, rtol: float, atol: float, equal_nan: bool) -> bool:
    return np.isclose(a, b, rtol, atol) or (equal_nan and a != a and b != b)


_ANY_DTYPE: dict[str, Function] = {
    "isclose": _isclose,
    "nan_to_num": lambda x, nan, high, low: nan if x != x else high if x == math.inf else low if x == -math.inf else x,
}


def _before(a: complex, b: complex) -> bool:
    """NumPy orders complex numbers by their real parts, and then by their imaginary parts."""
    return a.imag < b.imag if a.real == b.real else a.real < b.real and a == a and b == b


def _larger(a: complex, b: complex) -> complex:
    return b if a == a and (b != b or _before(a, b)) else a


def _smaller(a: complex, b: complex) -> complex:
    return b if a == a and (b != b or _before(b, a)) else a


_COMPLEX: dict[str, Function] = {
    "less": _before,
    "less_equal": lambda a, b: _before(a, b) or a == b,
    "greater": lambda a, b: _before(b, a),
    "greater_equal": lambda a, b: _before(b, a) or a == b,
    "maximum": _larger,
    "minimum": _smaller,
    "fmax": lambda a, b: a if b != b else b if a != a else _larger(a, b),
    "fmin": lambda a, b: a if b != b else b if a != a else _smaller(a, b),
    "clip": lambda x, low, high: _smaller(_larger(x, low), high),
}


def _half_nextafter(dtype: DType) -> Function:
    """In float32: a step of 5/8 eps |a| is within half a step of the neighbour, to which the store then rounds."""
    limits = ml_dtypes.finfo(dtype)
    ratio, least, most = 0.625 * float(limits.eps), float(limits.smallest_subnormal), float(limits.max)

    def nextafter(a: float, b: float) -> float:
        if not (a < b or a > b):
            return b if a == b else a + b
        moved = most if math.isinf(a) else a + math.copysign(max(ratio * abs(a), least), b - a)
        return math.copysign(moved, a if a else b)

    return nextafter


def _masked(function: Function, count: int) -> Function:
    if count == 1:
        return lambda x, where, old: function(x) if where else old
    return lambda a, b, where, old: function(a, b) if where else old


def _compiled(name: str, function: Function, given: list[DType], results: tuple[DType, ...]) -> Any:
    inputs = tuple("np." * (dtype.kind in "biu") + dtypes.computed_as(dtype).name for dtype in given)
    return device_function(Signature(UserFunction(name, function), inputs, tuple(x.name for x in results), casts=True))


def build(config: ElementwiseConfig) -> Any:
    masked, _, name = str(config.operation).rpartition(" ")
    given = [source.given for source in config.sources]
    if name == "power" and given[0].kind == "i":
        power = _compiled(name, lambda a, b: np.uint64(a) ** np.uint64(b), given[:2], config.results)

        def check(a: int, b: int, fault: int) -> None:
            if b < 0:
                report(fault, b, 0)

        return elementwise_kernel(config, device(lambda a, b, fault: power(a, b)), device(check))
    if name == "nextafter" and given[0] in dtypes.HALVES:
        function = _half_nextafter(given[0])
    else:
        function = (_ANY_DTYPE | _COMPLEX if given[0].kind == "c" else _ANY_DTYPE).get(name) or getattr(np, name)
    if masked:
        function = _masked(function, len(given) - 2)
    return elementwise_kernel(config, _compiled(name, function, given, config.results))
