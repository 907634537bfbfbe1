"""The activations that ops take by name, and their definitions in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.functions import UserFunction
from numbakern.base.host_blocks import by_blocks

Activation = str | UserFunction

TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""`gelu_tanh(x)` is `x / 2 * (1 + tanh(TANH_SCALE * (x + TANH_CUBIC * x³)))`."""

FLAT = 1000.0
"""Beyond this magnitude every gate and slope is 0 or 1. Stopping there keeps 0 from meeting an infinity."""

_ERFC_FIRST, _ERFC_LAST, _ERFC_STEPS = -6, 28, 512
"""Outside this range `erfc` rounds to 2 or 0. The table has that many entries for each unit of it."""


@functools.cache
def _erfc_table() -> NDArray[Any]:
    steps = range(_ERFC_FIRST * _ERFC_STEPS, _ERFC_LAST * _ERFC_STEPS + 1)
    return np.array([math.erfc(step / _ERFC_STEPS) for step in steps])


def _erfc(z: NDArray[Any]) -> NDArray[Any]:
    """NumPy has none. It is the nearest entry of a table, less the integral of 2 exp(-t²) / √π from there to z.

    The integral is a series around the middle of that short stretch.
    """
    z = np.clip(z, _ERFC_FIRST, _ERFC_LAST)
    step = np.rint(z * _ERFC_STEPS)
    rest = z - step / _ERFC_STEPS
    r2, m2 = rest * rest, np.square(z - rest / 2)
    series = 1 + r2 * ((2 * m2 - 1) / 12 + r2 * ((m2 - 3) * m2 + 0.75) / 120)
    nearest = _erfc_table().take(step.astype(np.intp) - _ERFC_FIRST * _ERFC_STEPS, mode="clip")
    return nearest - 2 / math.sqrt(math.pi) * rest * np.exp(-m2) * series


def _gate(x: NDArray[Any], logit: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(x, -FLAT) / (1 + np.exp(-logit))


DEFINITIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: np.maximum(x, -FLAT) * 0.5 * _erfc(x.astype(np.float64) / -math.sqrt(2)),
    "gelu_tanh": lambda x: _gate(x, 2 * TANH_SCALE * (x + TANH_CUBIC * x * x * x)),
    "silu": lambda x: _gate(x, x),
}


def _gate_slope(x: NDArray[Any], logit: NDArray[Any], rate: Any) -> NDArray[Any]:
    return (1 + x * rate / (1 + np.exp(logit))) / (1 + np.exp(-logit))


def _clipped(slope: Callable[[NDArray[Any]], NDArray[Any]]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    return lambda x: slope(np.clip(x, -FLAT, FLAT))


DERIVATIVES: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "relu": lambda x: np.where(x <= 0, 0.0, 1.0),
    "gelu": _clipped(lambda x: 0.5 * _erfc(x / -math.sqrt(2)) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": _clipped(
        lambda x: _gate_slope(
            x, 2 * TANH_SCALE * (x + TANH_CUBIC * x * x * x), 2 * TANH_SCALE * (1 + 3 * TANH_CUBIC * x**2)
        )
    ),
    "silu": _clipped(lambda x: _gate_slope(x, x, 1)),
}
"""The derivatives, for float64."""


def as_activation(activation: Any) -> Activation | None:
    """Read an `activation` argument as a hashable setting."""
    if activation is None or (isinstance(activation, str) and activation in DEFINITIONS):
        return activation
    if isinstance(activation, str):
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(DEFINITIONS)}, or a function")
    function = UserFunction("activation", activation)
    function.require_arguments(1)
    return function


def activate(activation: Activation | None, x: NDArray[Any]) -> NDArray[Any]:
    """Apply an activation to float32 or float64 values on the host."""
    if activation is None:
        return x
    with np.errstate(all="ignore"):
        if isinstance(activation, str):
            return by_blocks(DEFINITIONS[activation], x.dtype, x)
        return np.asarray(activation.on_host(x), x.dtype)
