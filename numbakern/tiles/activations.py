"""Activations in a kernel, by name or as a user's function, and the derivatives of the named ones."""

import math
from collections.abc import Callable
from typing import Any

from numbakern.base import dtypes
from numbakern.base.activations import FLAT, TANH_CUBIC, TANH_SCALE, Activation
from numbakern.base.dtypes import DType
from numbakern.compiler.language import device, f32, unrolled
from numbakern.compiler.user.gpu import on_device
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum, reciprocal, selp

# log2 Φ(-t) for t ≥ 0, highest power first: a minimax fit, weighted by the error that it leaves in GELU, which is
# under 5e-8. Past the fitted range it keeps falling, so t needs no clamp.
_LOG_TAIL = tuple(
    map(
        f32,
        (
            -2.1180413e-06,
            3.1336986e-05,
            -1.5085125e-04,
            -2.14479e-04,
            7.153181e-03,
            -0.052549213,
            -0.4591941,
            -1.1511064,
            -1,
        ),
    )
)


@device
def sigmoid(x: float) -> float:
    """The logistic function, in float32."""
    return reciprocal(f32(1) + exp2(x * -LOG2_E))


@device
def normal_cdf(x: float) -> float:
    """Φ(x) in float32, in half the instructions of `erf`."""
    logarithm = _LOG_TAIL[0]
    for i in unrolled(len(_LOG_TAIL) - 1):
        logarithm = logarithm * abs(x) + _LOG_TAIL[i + 1]
    tail = exp2(logarithm)
    return f32(1) - tail if x > f32(0) else tail


# The factor beside the gate stops at -FLAT, so that -inf gives 0. A NaN passes through the gate.
_floored = device(lambda x: maximum(x, f32(-FLAT)))
_floored_double = device(lambda x: -FLAT if x < -FLAT else x)

_SINGLE = {
    "relu": device(lambda x: f32(0) if x < f32(0) else x),
    "gelu": device(lambda x: _floored(x) * normal_cdf(x)),
    "gelu_tanh": device(
        lambda x: _floored(x) * sigmoid(x * (f32(2 * TANH_SCALE) + f32(2 * TANH_SCALE * TANH_CUBIC) * x * x))
    ),
    "silu": device(lambda x: _floored(x) * sigmoid(x)),
}
_DOUBLE = {
    "relu": device(lambda x: 0.0 if x < 0.0 else x),
    "gelu": device(lambda x: _floored_double(x) * 0.5 * math.erfc(x * -math.sqrt(0.5))),
    "gelu_tanh": device(
        lambda x: _floored_double(x) / (1.0 + math.exp(-2 * TANH_SCALE * (x + TANH_CUBIC * x * x * x)))
    ),
    "silu": device(lambda x: _floored_double(x) / (1.0 + math.exp(-x))),
}
_identity = device(lambda x: x)


def activation_function(activation: Activation | None, dtype: DType) -> Callable[[Any], Any]:
    """The device function for values of float32 or float64. A user's may return any numeric type."""
    if activation is None:
        return _identity
    if isinstance(activation, str):
        return (_DOUBLE if dtype == dtypes.FLOAT64 else _SINGLE)[activation]
    return on_device(activation)


_SINGLE_MATH = device(lambda x: exp2(x * -LOG2_E)), reciprocal, normal_cdf, selp
_DOUBLE_MATH = (
    device(lambda x: math.exp(-x)),
    device(lambda x: 1.0 / x),
    device(lambda x: 0.5 * math.erfc(x * -math.sqrt(0.5))),
    device(lambda condition, a, b: a if condition else b),
)


def activation_vjp(activation: str, dtype: DType) -> Callable[[float, float], float]:
    """The device function `(x, dy)`: `dy` times the derivative at `x`, for values of float32 or float64."""
    exp_neg, rcp, cdf, select = _DOUBLE_MATH if dtype == dtypes.FLOAT64 else _SINGLE_MATH
    zero, one, flat, linear, cubic = map(dtype.type, (0, 1, FLAT, 2 * TANH_SCALE, 2 * TANH_SCALE * TANH_CUBIC))
    thrice_cubic, half, density = 3 * cubic, one / 2, dtype.type(1 / math.sqrt(2 * math.pi))

    @device
    def gated(x: float, logit: float, dlogit: float) -> float:
        """The derivative of `x * sigmoid(logit)`, where `dlogit` is that of the logit."""
        odds = exp_neg(logit)
        gate = rcp(one + odds)
        return gate * (one + x * dlogit * (odds * gate if logit > zero else one - gate))  # 1 - gate cancels near 1

    derivatives = {
        "gelu": lambda x: cdf(x) + x * density * exp_neg(half * x * x),
        "gelu_tanh": lambda x: gated(x, x * (linear + cubic * x * x), linear + thrice_cubic * x * x),
        "silu": lambda x: gated(x, x, one),
    }
    if activation == "relu":
        return device(lambda x, dy: zero if x <= zero else dy)
    derivative = device(derivatives[activation])
    return device(lambda x, dy: dy * derivative(select(abs(x) > flat, math.copysign(flat, x), x)))
