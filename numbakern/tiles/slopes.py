"""The derivatives of the named activations, in a kernel."""

import math
from collections.abc import Callable

from numbakern.base import dtypes
from numbakern.base.activations import FLAT, TANH_CUBIC, TANH_SCALE
from numbakern.base.dtypes import DType
from numbakern.compiler.language import device
from numbakern.ptx.arithmetic import LOG2_E, exp2, reciprocal, selp
from numbakern.tiles.activations import normal_cdf

_SINGLE = device(lambda x: exp2(x * -LOG2_E)), reciprocal, normal_cdf, selp
_DOUBLE = (
    device(lambda x: math.exp(-x)),
    device(lambda x: 1.0 / x),
    device(lambda x: 0.5 * math.erfc(x * -math.sqrt(0.5))),
    device(lambda condition, a, b: a if condition else b),
)


def times_slope(activation: str, dtype: DType) -> Callable[[float, float], float]:
    """The device function `(x, dy)`: `dy` times the slope at `x`, for values of float32 or float64."""
    decay, invert, cumulative, either = _DOUBLE if dtype == dtypes.FLOAT64 else _SINGLE
    zero, one, flat, linear, cubic = map(dtype.type, (0, 1, FLAT, 2 * TANH_SCALE, 2 * TANH_SCALE * TANH_CUBIC))
    thrice_cubic, half, density = 3 * cubic, one / 2, dtype.type(1 / math.sqrt(2 * math.pi))

    @device
    def gated(x: float, logit: float, rate: float) -> float:
        """Of `x * sigmoid(logit)`, where `rate` is the slope of the logit."""
        odds = decay(logit)
        gate = invert(one + odds)
        return gate * (one + x * rate * (odds * gate if logit > zero else one - gate))  # 1 - gate cancels near 1

    slopes = {
        "gelu": lambda x: cumulative(x) + x * density * decay(half * x * x),
        "gelu_tanh": lambda x: gated(x, x * (linear + cubic * x * x), linear + thrice_cubic * x * x),
        "silu": lambda x: gated(x, x, one),
    }
    if activation == "relu":
        return device(lambda x, dy: zero if x <= zero else dy)
    slope = device(slopes[activation])
    return device(lambda x, dy: dy * slope(either(abs(x) > flat, math.copysign(flat, x), x)))
