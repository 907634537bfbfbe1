"""Gated and expert layers in float64, a token at a time, with inputs and checks for them."""

import math

import numpy as np
import pytest
from scipy.special import expit

import numbakern as nk
from tests.support.checks import epsilon, random, wide

ACTIVATIONS = {None: lambda x: x, "relu": lambda x: np.maximum(x, 0), "silu": lambda x: x * expit(x)}


def gate(preact, activation):
    first, second = np.split(preact, 2, -1)
    return ACTIVATIONS[activation](first) * second


def exact_grouped(x, weight, offsets, bias=None, activation=None, gated=False):
    x, weight = wide(x), wide(weight)
    bias = np.broadcast_to(0 if bias is None else wide(bias), weight.shape[:2])
    y = np.zeros((len(x), weight.shape[1] // (1 + gated)))
    for expert in range(len(weight)):
        rows = slice(offsets[expert], offsets[expert + 1])
        preact = x[rows] @ weight[expert].T + bias[expert]
        y[rows] = gate(preact, activation) if gated else ACTIVATIONS[activation](preact)
    return y


def exact_moe(x, gate_up, down, weights, experts, activation="silu"):
    x, gate_up, down, weights = map(wide, (x, gate_up, down, weights))
    y = np.zeros(x.shape)
    for *token, j in np.argwhere(experts >= 0):
        token, expert = tuple(token), experts[(*token, j)]
        y[token] += weights[token][j] * (down[expert] @ gate(gate_up[expert] @ x[token], activation))
    return y


def scaled(rng, shape, dtype):
    """Weights whose products with normal values are about 1."""
    return (rng.standard_normal(shape) / np.sqrt(max(shape[-1], 1))).astype(dtype)


def layer(rng, dtype, tokens, experts=5, top_k=2, width=72, inner=40):
    """The arguments of `moe`. A token may choose an expert twice."""
    matrices = scaled(rng, (experts, 2 * inner, width), dtype), scaled(rng, (experts, width, inner), dtype)
    weights, choices = rng.random((tokens, top_k), np.float32), rng.integers(experts, size=(tokens, top_k))
    return random(rng, (tokens, width), dtype), *matrices, weights, choices


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def bound(dtype, k):
    """That of `linear`: twice the error of rounding the result, or of a plain sum over K."""
    return epsilon(dtype) * (0.5 if np.dtype(dtype).itemsize == 2 else max(math.sqrt(k) / 3, 1))


def assert_gradients(rng, op, exact, arguments, dtype, **settings):
    """Each gradient against central differences of `exact` in float64, along a few random directions."""
    y, pullback = nk.vjp(op, **arguments, **settings)
    dy = random(rng, (y[0] if isinstance(y, tuple) else y).shape, dtype)
    gradients, floats = pullback(dy), {name for name, value in arguments.items() if value.dtype.kind not in "iu"}
    assert gradients.keys() == floats
    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (arguments[name].shape, arguments[name].dtype)
        for _ in range(3):
            step = 1e-7 * rng.standard_normal(gradient.shape) * np.abs(wide(arguments[name])).mean()
            ahead, behind = (exact(**arguments | {name: wide(arguments[name]) + s}, **settings) for s in (step, -step))
            slope, terms = np.vdot(ahead - behind, wide(dy)) / 2, wide(gradient) * step
            assert abs(terms.sum() - slope) <= max(4 * epsilon(dtype), 1e-6) * np.linalg.norm(terms), name
