"""The keyword arguments that attention's ops share, checked."""

import math
import numbers
import operator
from typing import Any, NamedTuple

import numpy as np

from numbakern.attention.kv_scales import NO_SCALES, Numbers
from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.base.dtypes import DType
from numbakern.base.functions import UserFunction
from numbakern.base.precision import as_precision

_ORDINARY_SCALES = (1e-12, 1e12)
"""A scale between these can wait until the exponential: it keeps the scores' order, and nothing over- or underflows."""
_HUGE_FACTOR = 2.0**126


class Settings(NamedTuple):
    """What the three ops share: which keys a query sees, and how they are scored."""

    window: tuple[int | None, int | None]
    """The keys that a query sees to the left and to the right of its own position. None is all of them."""
    scale: float | None
    softcap: float | None
    score_mod: UserFunction | None
    return_lse: bool
    precision: str = "highest"
    return_statistics: bool = False
    """For the backward pass: each query's row_max and log(row_sum), (..., 2), which their sum would round off.

    `p = exp((s - row_max) * softmax_scale - log(row_sum))`, where `softmax_scale` is the part of the scale that the
    kernels put off until the exponential. A query that sees no key has the row_max -inf.
    """
    kv_scales: Numbers = NO_SCALES

    def returned(self, result: Any, lse: Any, statistics: Any) -> Any:
        """What the op returns: `result`, with `lse` and `statistics` if they were asked for."""
        extras = (lse,) * self.return_lse + (statistics,) * self.return_statistics
        return (result, *extras) if extras else result

    def among(self, returned: Any) -> tuple[Any, Any, Any]:
        """The reverse: all three, with None for one that is not returned."""
        if not (self.return_lse or self.return_statistics):
            return returned, None, None
        return returned[0], returned[1] if self.return_lse else None, returned[-1] if self.return_statistics else None

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def working_dtype(self, dtype: DType) -> DType:
        """The kernels' dtype for a result of `dtype`.

        Under an extreme scale, a score of ordinary size has a q · k that float32 cannot hold, so they work in float64.
        """
        scale, cap = abs(self.scale or 1), self.softcap or 1
        return dtype if _is_ordinary(scale) and max(cap, cap / scale, scale / cap) < _HUGE_FACTOR else dtypes.FLOAT64

    def prescales(self, dtype: DType, mask: DType | None) -> bool:
        """The `prescaled` of `Traits`."""
        modified = self.softcap is not None or self.score_mod is not None or (mask is not None and mask != dtypes.BOOL)
        return modified or dtype not in dtypes.HALVES or not _is_ordinary(self.scale_for(1))


def _is_ordinary(scale: float) -> bool:
    return _ORDINARY_SCALES[0] < scale < _ORDINARY_SCALES[1]


def as_settings(
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    score_mod: Any,
    return_lse: Any,
    precision: Any = "highest",
    kv_scales: Numbers = NO_SCALES,
) -> Settings:
    left, right = (None, None) if window is None else _window(window)
    cap = _number("softcap", softcap)
    if cap is not None and cap <= 0:
        raise ValueError(f"softcap is {softcap!r}; expected a positive number, or None for no cap")
    function = None if score_mod is None else UserFunction("score_mod", score_mod)
    if function is not None:
        function.require_arguments(5)
    window = left, 0 if as_flag("causal", causal) else right
    with_lse = as_flag("return_lse", return_lse)
    return Settings(
        window, _number("scale", scale), cap, function, with_lse, as_precision(precision), kv_scales=kv_scales
    )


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
    number = as_number(value)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(number)
