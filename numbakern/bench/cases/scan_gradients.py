"""The backward passes of the cases in scans.py, each beside its own forward pass."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases import scans as forward

TARGET = Target("Scans' backward", floor=0.2, goal=0.4)

_LAST = slice(-4, None)
"""The lines, channels or tokens that are checked on the host."""
_HALF_TOLERANCE, _SINGLE_TOLERANCE = 4e-3, 1e-5


def _time(state: State, op: Callable[..., Any], dy: nk.Array, **arguments: Any) -> None:
    state.peer("our forward", lambda: functools.partial(op, **arguments))
    pullback = nk.vjp(op, **arguments)[1]
    state.exec(lambda launch: pullback(dy))


def _on_host(op: Callable[..., Any], dy: nk.Array, **arguments: Any) -> dict[str, Any]:
    """The gradients by the definition, in float64."""

    def wide(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(wide, value))
        return nk.asnumpy(value).astype(np.float64) if isinstance(value, nk.Array) else value

    cotangent, arguments = wide(dy), {name: wide(value) for name, value in arguments.items()}
    with nk.options(backend="numpy"):
        return nk.vjp(op, **arguments)[1](cotangent)


def _pairs(found: dict[str, Any], wanted: dict[str, Any], **parts: Any) -> tuple[Any, Any]:
    return [found[name][part] for name, part in parts.items()], [wanted[name] for name in parts]


@benchmark(axes=forward.cumsum.axes, target=TARGET)
def cumsum(state: State) -> None:
    """The number after the colon is the axis."""
    extents, _, digit = state["shape"].partition(":")
    axis, shape = int(digit), tuple(map(int, extents.split("x")))
    x, dy = (state.normal(shape, "float32") for _ in range(2))
    end = tuple(slice(-(1 << 20), None) if other == axis else _LAST for other in range(x.ndim))
    state.bytes = 2 * x.nbytes
    state.check(
        lambda found: _pairs(found, _on_host(nk.cumsum, dy[end], x=x[end], axis=axis), x=end), _SINGLE_TOLERANCE
    )
    _time(state, nk.cumsum, dy, x=x, axis=axis)


@benchmark(axes=forward.linear_recurrence.axes, target=TARGET)
def linear_recurrence(state: State) -> None:
    a = state.uniform(state.extents(), "float32", 0.5, 1.0)
    b, dy = (state.normal(state.extents(), "float32") for _ in range(2))
    state.bytes = 5 * b.nbytes

    def pair(found: Any) -> tuple[Any, Any]:
        """The first steps. Those that are left out reach them through a product of thousands of gains."""
        lines, steps = (slice(-1, None), slice(1 << 13), *[_LAST] * (b.ndim - 2)), (slice(None), slice(1 << 12))
        wanted = _on_host(nk.linear_recurrence, dy[lines], a=a[lines], b=b[lines], axis=1)
        return [found[name][lines][steps] for name in "ab"], [wanted[name][steps] for name in "ab"]

    state.check(pair, _SINGLE_TOLERANCE)
    _time(state, nk.linear_recurrence, dy, a=a, b=b, axis=1)


@benchmark(axes=forward.causal_conv1d.axes, target=TARGET)
def causal_conv1d(state: State) -> None:
    """B x T x C x K."""
    *shape, taps = state.extents()
    x, dy = (state.normal(shape, nk.bfloat16) for _ in range(2))
    weight, bias = state.normal((shape[2], taps), nk.bfloat16, std=0.5), state.normal(shape[2], nk.bfloat16)
    state.bytes = 3 * x.nbytes

    def pair(found: Any) -> tuple[Any, Any]:
        arrays = {"x": x[..., _LAST], "weight": weight[_LAST], "bias": bias[_LAST]}
        wanted = _on_host(nk.causal_conv1d, dy[..., _LAST], **arrays, activation="silu")
        return _pairs(found, wanted, x=(..., _LAST), weight=_LAST, bias=_LAST)

    state.check(pair, _HALF_TOLERANCE)
    _time(state, nk.causal_conv1d, dy, x=x, weight=weight, bias=bias, activation="silu")


@benchmark(axes=forward.mamba1.axes, target=TARGET)
def mamba1(state: State) -> None:
    """B x T x E x N, with the gate, the skip and softplus."""
    batch, length, channels, size = state.extents()
    x, dt, z, dy = (state.normal((batch, length, channels), nk.bfloat16) for _ in range(4))
    B, C = (state.normal((batch, length, size), nk.bfloat16) for _ in range(2))
    A, D = state.uniform((channels, size), "float32", -size, -1), state.normal(channels, "float32")
    tokens, constants = (
        {"x": x, "dt": dt, "z": z},
        {"A": A, "D": D, "dt_bias": state.uniform(channels, "float32", -6, -2)},
    )
    state.bytes = 7 * x.nbytes + 4 * B.nbytes

    def of_channels(found: Any) -> tuple[Any, Any]:
        parts = dict.fromkeys(tokens, (..., _LAST)) | dict.fromkeys(constants, _LAST)
        arrays = {name: array[parts[name]] for name, array in (tokens | constants).items()}
        return _pairs(found, _on_host(nk.mamba1_scan, dy[..., _LAST], **arrays, B=B, C=C, dt_softplus=True), **parts)

    def of_projections(found: Any) -> tuple[Any, Any]:
        """They need every channel, so only the last tokens are run, from the state that ours finds for them."""
        timed, end, shared = tokens | {"B": B, "C": C}, (slice(None), _LAST), constants | {"dt_softplus": True}
        before = {name: array[:, : _LAST.start] for name, array in timed.items()}
        arguments: dict[str, Any] = before | shared
        initial = nk.mamba1_scan(**arguments, return_state=True)[1]
        arrays = {name: array[end] for name, array in timed.items()}
        return _pairs(found, _on_host(nk.mamba1_scan, dy[end], **arrays, **shared, initial_state=initial), B=end, C=end)

    state.check(of_channels, _HALF_TOLERANCE)
    state.check(of_projections, _HALF_TOLERANCE)
    _time(state, nk.mamba1_scan, dy, **tokens, **constants, B=B, C=C, dt_softplus=True)


def _wide_inputs(state: State, op: Callable[..., Any], decay: nk.Array) -> tuple[nk.Array, nk.Array, nk.Array]:
    """q, v and dy. Each column of v has its own gradient, which is checked here."""
    *tokens, keys, values = state.extents()
    q, (v, dy) = (
        state.uniform((*tokens, keys), "float32"),
        (state.normal((*tokens, values), "float32") for _ in range(2)),
    )
    last = (..., slice(-1, None))
    state.check(
        lambda found: _pairs(found, _on_host(op, dy[last], q=q, v=v[last], decay=decay), v=last), _SINGLE_TOLERANCE
    )
    return q, v, dy


@benchmark(axes=forward.bdh_attention.axes, target=TARGET)
def bdh_attention(state: State) -> None:
    op, decay, last = nk.recurrent_attention, state.uniform(state.extents()[2], "float32", 0.9, 1.0), (..., _LAST)
    q, v, dy = _wide_inputs(state, op, decay)
    state.check(lambda found: _pairs(found, _on_host(op, dy, q=q[last], v=v, decay=decay), q=last), _SINGLE_TOLERANCE)
    _time(state, op, dy, q=q, v=v, decay=decay)


@benchmark(axes=forward.rwkv8.axes, target=TARGET)
def rwkv8(state: State) -> None:
    decay, end = state.uniform(state.extents()[2:4], "float32", 0.9, 1.0), (slice(None), slice(-2, None))
    q, v, dy = _wide_inputs(state, nk.rwkv8, decay)

    def pair(found: Any) -> tuple[Any, Any]:
        """Every key enters each one's gradient, so only the last tokens are run, from the state that ours finds."""
        initial = nk.rwkv8(q[:, :-2], v[:, :-2], decay, return_state=True)[1]
        return _pairs(found, _on_host(nk.rwkv8, dy[end], q=q[end], v=v[end], decay=decay, initial_state=initial), q=end)

    state.check(pair, _SINGLE_TOLERANCE)
    _time(state, nk.rwkv8, dy, q=q, v=v, decay=decay)


@benchmark(axes={"shape": ["2x1024x4x2048x256"], "start": ["zero", "state"]})
def long_bdh_attention(state: State) -> None:
    """In bfloat16. From a zero state it runs on tensor cores, and from a given one token by token."""
    batch, length, heads, keys, values = state.extents()
    q, decay = state.normal((batch, length, heads, keys), nk.bfloat16), state.uniform(heads, "float32", 0.9, 1.0)
    v, dy = (state.normal((batch, length, heads, values), nk.bfloat16) for _ in range(2))
    rho = state.normal((batch, heads, keys, values), "float32") if state["start"] == "state" else None

    def pair(found: Any) -> tuple[Any, Any]:
        initial = None if rho is None else rho[:, :, _LAST]
        wanted = _on_host(nk.recurrent_attention, dy, q=q[..., _LAST], v=v, decay=decay, initial_state=initial)
        return _pairs(found, wanted, q=(..., _LAST))

    state.check(pair, _HALF_TOLERANCE)
    _time(state, nk.recurrent_attention, dy, q=q, v=v, decay=decay, initial_state=rho)
