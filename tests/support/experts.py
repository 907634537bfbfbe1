"""Expert layers in float64, a token at a time, and inputs for them."""

import numpy as np
from scipy.special import expit

from tests.support.checks import random, wide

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
