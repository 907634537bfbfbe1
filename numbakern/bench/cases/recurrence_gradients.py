"""The backward passes of the recurrences on a matrix state, beside their own forward passes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases import recurrences as forward
from numbakern.bench.cases.recurrences import DELTA, MAMBA, RWKV

_TARGET = Target("Recurrences' backward", floor=0.28, goal=0.4)
_TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-5}
"""A decay's gradient is the difference of two sums, each with the rounding error of a forward pass."""
_CHECKED = 160
"""Tokens."""


def _run(state: State, op: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    y, pullback = nk.vjp(op, *arguments)
    dy = state.normal(y.shape, y.dtype)
    state.bytes = 2 * sum(array.nbytes for array in arguments) + dy.nbytes
    state.peer("our forward pass", lambda: functools.partial(op, *arguments))
    state.check(functools.partial(_last_tokens, op, arguments, dy), _TOLERANCES[y.dtype.name])
    state.exec(lambda launch: pullback(dy))


def _last_tokens(op: Callable[..., Any], arguments: tuple[Any, ...], dy: Any, gradients: dict[str, Any]) -> Any:
    """Those of the last head, against float64 on the host. They start from the state that the others leave."""

    def cut(array: Any, tokens: slice) -> Any:
        return forward.last_head(array if array.ndim == 1 else array[:, tokens])

    def on_host(array: Any) -> Any:
        return nk.asnumpy(array).astype(np.float64)

    early, late = slice(-_CHECKED), slice(-_CHECKED, None)
    before = op(*(cut(x, early) for x in arguments), return_state=True)[1]
    before = tuple(map(on_host, before)) if isinstance(before, tuple) else on_host(before)
    cotangent, *given = (on_host(cut(x, late)) for x in (dy, *arguments))
    with nk.options(backend="numpy"):
        want = nk.vjp(op, *given, initial_state=before)[1](cotangent)
    names = [name for name, gradient in gradients.items() if gradient.ndim > 1]
    return [cut(gradients[name], late) for name in names], [want[name] for name in names]


@benchmark(axes={"shape": [MAMBA]}, target=_TARGET)
def mamba2(state: State) -> None:
    _run(state, nk.mamba2_scan, forward.mamba2_inputs(state))


@benchmark(axes={"shape": [MAMBA]}, target=_TARGET)
def linear_attention(state: State) -> None:
    _run(state, nk.linear_attention, forward.linear_inputs(state))


@benchmark(axes={"shape": [MAMBA]}, target=_TARGET)
def mamba3(state: State) -> None:
    _run(state, nk.mamba3_scan, forward.mamba3_inputs(state))


@benchmark(axes={"shape": [DELTA]}, target=_TARGET)
def gated_delta_rule(state: State) -> None:
    _run(state, nk.gated_delta_rule, forward.delta_inputs(state))


@benchmark(axes={"shape": [DELTA]})
def kimi_delta_attention(state: State) -> None:
    _run(state, nk.gated_delta_rule, forward.kimi_inputs(state))


@benchmark(axes={"shape": [RWKV]}, target=_TARGET)
def rwkv7(state: State) -> None:
    _run(state, nk.rwkv7, forward.rwkv7_inputs(state))


@benchmark(axes={"shape": [MAMBA]})
def mamba2_float32(state: State) -> None:
    _run(state, nk.mamba2_scan, forward.mamba2_inputs(state, "float32"))
