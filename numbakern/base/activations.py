"""The activations that ops take by name, and their definitions in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.functions import UserFunction

Activation = str | UserFunction

TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""`gelu_tanh(x)` is `x / 2 * (1 + tanh(TANH_SCALE * (x + TANH_CUBIC * x³)))`."""

FLAT = 1000.0
"""Beyond this magnitude every gate and slope is 0 or 1. Stopping there keeps 0 from meeting an infinity."""

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _gate(x: NDArray[Any], logit: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(x, -FLAT) / (1 + np.exp(-logit))


DEFINITIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: np.maximum(x, -FLAT) * 0.5 * _erfc(x.astype(np.float64) / -math.sqrt(2)),
    "gelu_tanh": lambda x: _gate(x, 2 * TANH_SCALE * (x + TANH_CUBIC * x**3)),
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
        lambda x: _gate_slope(x, 2 * TANH_SCALE * (x + TANH_CUBIC * x**3), 2 * TANH_SCALE * (1 + 3 * TANH_CUBIC * x**2))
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
        return np.asarray(DEFINITIONS[activation](x) if isinstance(activation, str) else activation.on_host(x), x.dtype)
