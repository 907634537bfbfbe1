"""Prefix scans, the causal convolution, Mamba-1, and the wide-key ops."""

import functools
import math
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

WIDE_SHAPES = ("1x128x1x32768x256", "2x128x8x64x128")
"""B x T x H x L x E."""

_EXPONENTIALS_PER_CYCLE = 16
_CHECKED = 8
"""Lines or channels, the last ones, that are checked on the host."""
_HALF_TOLERANCE, _SINGLE_TOLERANCE = 4e-3, 2e-6


def _wide(x: Any) -> Any:
    return nk.asnumpy(x).astype(np.float64)


def _defined(op: Any, *arrays: Any, **keywords: Any) -> Any:
    """The op by its definition, in float64."""
    wide = list(map(_wide, arrays))
    with nk.options(backend="numpy"):
        return op(*wide, **keywords)


@benchmark(
    axes={"shape": ["268435456:0", "16384x16384:1", "16384x16384:0"]}, target=Target("cumsum", floor=0.7, goal=0.92)
)
def cumsum(state: State) -> None:
    """The number after the colon is the axis."""
    extents, _, digit = state["shape"].partition(":")
    axis, x = int(digit), state.normal(tuple(map(int, extents.split("x"))), "float32")
    state.bytes = 2 * x.nbytes
    state.copy_peer()
    state.torch_peer("torch.cumsum", lambda torch, x: torch.cumsum(x, axis), x, counts=False)

    def pair(y: Any) -> tuple[Any, Any]:
        if x.ndim == 1:  # the running sum at the end of each piece
            piece = math.gcd(x.size, 1 << 14)
            return y[piece - 1 :: piece], nk.asnumpy(x).reshape(-1, piece).sum(1, np.float64).cumsum()
        lines = tuple(slice(None) if other == axis else slice(-_CHECKED, None) for other in range(x.ndim))
        return y[lines], _wide(x[lines]).cumsum(axis)

    state.check(pair, _SINGLE_TOLERANCE)
    state.exec(lambda launch: nk.cumsum(x, axis))


@benchmark(axes={"shape": ["64x1048576", "8x4096x4096"]}, target=Target("linear_recurrence", floor=0.6, goal=0.9))
def linear_recurrence(state: State) -> None:
    a, b = state.uniform(state.extents(), "float32", 0.5, 1.0), state.normal(state.extents(), "float32")
    state.bytes = 3 * b.nbytes
    state.copy_peer()

    def pair(h: Any) -> tuple[Any, Any]:
        lines = (slice(-1, None), slice(1 << 15), *[slice(-_CHECKED, None)] * (b.ndim - 2))
        return h[lines], _defined(nk.linear_recurrence, a[lines], b[lines], axis=1)

    state.check(pair, _SINGLE_TOLERANCE)
    state.exec(lambda launch: nk.linear_recurrence(a, b, axis=1))


@benchmark(axes={"shape": ["4x4096x4096x4"]})
def causal_conv1d(state: State) -> None:
    """B x T x C x K."""
    *shape, taps = state.extents()
    x, weight = state.normal(shape, nk.bfloat16), state.normal((shape[2], taps), nk.bfloat16, std=0.5)
    bias, last = state.normal(shape[2], nk.bfloat16), slice(-_CHECKED, None)
    state.bytes = 2 * x.nbytes
    state.copy_peer()

    def pair(y: Any) -> tuple[Any, Any]:
        return y[..., last], _defined(nk.causal_conv1d, x[..., last], weight[last], bias[last], activation="silu")

    state.check(pair, _HALF_TOLERANCE)
    state.exec(lambda launch: nk.causal_conv1d(x, weight, bias, activation="silu"))


@benchmark(axes={"shape": ["4x4096x4096x16"]}, target=Target("Mamba-1", floor=0.35, goal=0.8))
def mamba1(state: State) -> None:
    """B x T x E x N, with the gate, the skip and softplus, as a Mamba block calls it."""
    batch, length, channels, size = state.extents()
    x, dt, z = (state.normal((batch, length, channels), nk.bfloat16) for _ in range(3))
    B, C = (state.normal((batch, length, size), nk.bfloat16) for _ in range(2))
    A, D = state.uniform((channels, size), "float32", -size, -1), state.normal(channels, "float32")
    dt_bias, last = state.uniform(channels, "float32", -6, -2), slice(-_CHECKED, None)
    state.bytes = 4 * x.nbytes + 2 * B.nbytes
    state.limit_in_cycles("the exp rate", x.size * size / _EXPONENTIALS_PER_CYCLE / state.hardware.multiprocessors)

    def pair(y: Any) -> tuple[Any, Any]:
        gates = {"D": _wide(D[last]), "z": _wide(z[..., last]), "dt_bias": _wide(dt_bias[last]), "dt_softplus": True}
        return y[..., last], _defined(nk.mamba1_scan, x[..., last], dt[..., last], A[last], B, C, **gates)

    state.check(pair, _HALF_TOLERANCE)
    state.exec(lambda launch: nk.mamba1_scan(x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=True))


def _wide_inputs(state: State) -> tuple[nk.Array, nk.Array]:
    *tokens, keys, values = state.extents()
    return state.uniform((*tokens, keys), "float32"), state.normal((*tokens, values), "float32")


@benchmark(axes={"shape": WIDE_SHAPES}, target=Target("BDH attention", floor=1.2, goal=4))
def bdh_attention(state: State) -> None:
    q, v = _wide_inputs(state)
    decay = state.uniform(q.shape[2], "float32", 0.9, 1.0)

    def masked(q: Any, v: Any, weights: Any) -> Any:
        q = q.transpose(1, 2)
        return ((q @ q.mT * weights) @ v.transpose(1, 2)).transpose(1, 2)

    def make(torch: Any) -> Any:
        """The quadratic form, with its matrix of decays made ahead of time."""
        tokens = torch.arange(q.shape[1], device="cuda")
        weights = (to_torch(decay)[:, None, None] ** (tokens[:, None] - tokens).clamp(min=0)).tril(-1)
        return functools.partial(masked, to_torch(q), to_torch(v), weights)

    state.peer("PyTorch, quadratic", make, needs="torch", tolerance=10 * _SINGLE_TOLERANCE)
    state.check(lambda y: (y, _defined(nk.dense_causal_attention, q, v, decay)), _SINGLE_TOLERANCE)
    state.exec(lambda launch: nk.recurrent_attention(q, v, decay))


@benchmark(axes={"shape": WIDE_SHAPES}, target=Target("rwkv8", floor=1.2, goal=4))
def rwkv8(state: State) -> None:
    q, v = _wide_inputs(state)
    decay, eps = state.uniform(q.shape[2:], "float32", 0.9, 1.0), 1e-6

    def factored(torch: Any, q: Any, v: Any, powers: Any, inverses: Any) -> Any:
        writers = q * inverses
        n = torch.nn.functional.pad(writers[:, :-1].cumsum(1), (0, 0, 0, 0, 1, 0)) * powers
        readers = q / (q.sum(-1, keepdim=True) + eps) / (n + eps) * powers
        scores = (readers.transpose(1, 2) @ writers.permute(0, 2, 3, 1)).tril(-1)
        return (scores @ v.transpose(1, 2)).transpose(1, 2)

    def make(torch: Any) -> Any:
        """The quadratic form with `d^(t-1-s)` split in two, ahead of time. It overflows unless decays are mild."""
        tokens, d = torch.arange(q.shape[1], device="cuda")[:, None, None], to_torch(decay)
        return functools.partial(factored, torch, to_torch(q), to_torch(v), d ** (tokens - 1.0), d ** (-1.0 * tokens))

    def pair(y: Any) -> tuple[Any, Any]:
        return y[..., -_CHECKED:], _defined(nk.rwkv8, q, v[..., -_CHECKED:], decay, eps=eps)

    state.peer("PyTorch, factored", make, needs="torch", tolerance=10 * _SINGLE_TOLERANCE)
    state.check(pair, _SINGLE_TOLERANCE)
    state.exec(lambda launch: nk.rwkv8(q, v, decay, eps=eps))
