"""The ufuncs that scatters reduce with, as device functions of two values of one dtype."""

from collections.abc import Callable
from typing import Any

from numbakern.arrays.sort.keys import precedes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import device

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
}


def combination(ufunc: str, dtype: DType) -> Callable[[Any, Any], Any]:
    before = precedes(dtype)
    extremes = {
        "maximum": lambda a, b: b if a == a and (b != b or before(a, b)) else a,
        "minimum": lambda a, b: b if a == a and (b != b or before(b, a)) else a,
        "fmax": lambda a, b: b if b == b and (a != a or before(a, b)) else a,
        "fmin": lambda a, b: b if b == b and before(b, a) else a,
    }
    return device((_FUNCTIONS | extremes)[ufunc])
