"""The settings that the three attention ops share: which keys a query sees, and how they are scored."""

import math
import numbers
import operator
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.functions import UserFunction


class Rule(NamedTuple):
    reach: tuple[int | None, int | None]
    """The keys that a query sees to the left and to the right of its own position. None is all of them."""
    scale: float | None
    softcap: float | None
    score_mod: UserFunction | None
    return_lse: bool
    return_statistics: bool = False
    """For the backward pass: each query's peak and the log of its total, (..., 2), which their sum would round off.

    A weight is `exp((score - peak) * unit - log_total)`, where `unit` is the part of the scale that the kernels put
    off until the exponential. A query that sees no key has the peak -inf.
    """

    def returned(self, result: Any, lse: Any, statistics: Any) -> Any:
        """Those of the three that the op returns."""
        extras = (lse,) * self.return_lse + (statistics,) * self.return_statistics
        return (result, *extras) if extras else result

    def among(self, returned: Any) -> tuple[Any, Any, Any]:
        """The reverse: all three, with None for one that is not returned."""
        if not (self.return_lse or self.return_statistics):
            return returned, None, None
        return returned[0], returned[1] if self.return_lse else None, returned[-1] if self.return_statistics else None

    def scale_for(self, depth: int) -> float:
        return depth**-0.5 if self.scale is None else self.scale


def as_rule(causal: Any, window: Any, scale: Any, softcap: Any, score_mod: Any, return_lse: Any) -> Rule:
    left, right = (None, None) if window is None else _window(window)
    cap = _number("softcap", softcap)
    if cap is not None and cap <= 0:
        raise ValueError(f"softcap is {softcap!r}; expected a positive number, or None for no cap")
    function = None if score_mod is None else UserFunction("score_mod", score_mod)
    if function is not None:
        function.require_arguments(5)
    reach = left, 0 if as_flag("causal", causal) else right
    return Rule(reach, _number("scale", scale), cap, function, as_flag("return_lse", return_lse))


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def _window(window: Any) -> tuple[int | None, int | None]:
    try:
        left, right = (None if side is None else operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None") from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window!r}; expected sides that are not negative, or None for no limit")
    return left, right


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    number = value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(number)
