"""NumPy's functions on scalars that Numba lacks on the GPU, for users who write `np.exp(x)` and not `math.exp(x)`."""

import functools
import math
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from numbakern.compiler.literals import with_weak_literals

_IN_MATH = ("exp", "exp2", "expm1", "log1p", "sqrt", "fabs", "floor", "ceil", "trunc", "isinf", "isfinite", "copysign")
_SPELLED_OUT = {
    "square": lambda x: x * x,
    "power": lambda x, y: x**y,
    "sign": lambda x: 1 if x > 0 else -1 if x < 0 else abs(x),
    "where": lambda condition, x, y: x if condition else y,
    "clip": lambda x, low, high: x if x != x else min(max(x, low), high),
}


@functools.cache
def _replacements() -> dict[str, Any]:
    spelled = {
        name: with_weak_literals(FunctionType(function.__code__, {"__name__": __name__}, name))
        for name, function in _SPELLED_OUT.items()
    }
    return {name: getattr(math, name) for name in _IN_MATH} | {"abs": abs, "absolute": abs} | spelled


@functools.cache
def _numpy() -> ModuleType:
    module = ModuleType(np.__name__)
    vars(module).update(vars(np) | _replacements())
    return module


def compilable(value: Any) -> Any:
    """What a user's function should see in place of a value that it reads."""
    if value is np:
        return _numpy()
    return next((new for name, new in _replacements().items() if value is getattr(np, name)), value)
