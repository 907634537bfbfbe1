"""Operators, gathers and a user's own function, against the rate of a copy. A shape is rows x width."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

LARGE, SMALL = "16384x8192", "32x32"
_HALF_ERROR = 4e-3
_LAST_ROWS = slice(-4, None)


def _last_rows(x: nk.Array) -> Any:
    return nk.asnumpy(x if x.ndim == 1 else x[_LAST_ROWS]).astype(np.float64)


def _elementwise(state: State, op: Callable[..., Any], eager: Callable[..., Any], *arrays: nk.Array) -> None:
    def pair(result: nk.Array) -> tuple[Any, Any]:
        with nk.options(backend="numpy"):
            return result[_LAST_ROWS], op(*map(_last_rows, arrays))

    state.bytes = arrays[0].nbytes + sum(x.nbytes for x in arrays)
    state.copy_peer()
    state.torch_peer("PyTorch", eager, *arrays, counts=False)
    state.check(pair, _HALF_ERROR)
    state.exec(lambda launch: op(*arrays))


@benchmark(axes={"shape": [LARGE], "other": ["matrix", "row", "column"]})
def add(state: State) -> None:
    rows, width = state.extents()
    other = {"matrix": (rows, width), "row": (width,), "column": (rows, 1)}[state["other"]]
    arrays = state.normal((rows, width), nk.bfloat16), state.normal(other, nk.bfloat16)
    _elementwise(state, lambda x, y: x + y, lambda torch, x, y: x + y, *arrays)


@nk.elementwise
def _gated(x: float, gate: float) -> float:
    return 0.5 * x * math.tanh(gate) + 1


@benchmark(axes={"shape": [LARGE]})
def own_function(state: State) -> None:
    arrays = [state.normal(state.extents(), nk.bfloat16) for _ in range(2)]
    _elementwise(state, _gated, lambda torch, x, gate: 0.5 * x * gate.tanh() + 1, *arrays)


@benchmark(axes={"shape": [LARGE]})
def take_rows(state: State) -> None:
    table = state.normal(state.extents(), nk.bfloat16)
    order = np.random.default_rng(0).permutation(len(table))
    indices = nk.asarray(order)
    state.bytes = 2 * table.nbytes
    state.copy_peer()
    state.torch_peer("PyTorch", lambda torch, table, indices: table[indices], table, indices, counts=False)
    state.check(lambda rows: (rows[-1], nk.asnumpy(table[int(order[-1])])), tolerance=0)
    state.exec(lambda launch: table[indices])


@benchmark(axes={"shape": [SMALL]}, target=Target("Host time of a small a + b", floor=0.8, goal=1.0))
def host_time(state: State) -> None:
    x, y = (state.normal(state.extents(), np.float32) for _ in range(2))
    state.torch_peer("PyTorch", lambda torch, x, y: x + y, x, y)
    state.check(lambda total: (total, nk.asnumpy(x) + nk.asnumpy(y)), tolerance=0)
    state.exec(lambda launch: x + y, mode="host")


@benchmark(axes={"shape": [SMALL]}, target=Target("Host time of a small a * 2.0", floor=0.8, goal=1.0))
def host_time_scalar(state: State) -> None:
    x = state.normal(state.extents(), np.float32)
    state.torch_peer("PyTorch", lambda torch, x: x * 2.0, x)
    state.check(lambda doubled: (doubled, nk.asnumpy(x) * 2.0), tolerance=0)
    state.exec(lambda launch: x * 2.0, mode="host")


def _assign(target: Any, key: Any, value: Any) -> Any:
    target[key] = value
    return target


_SMALL_CALLS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "assign": lambda library, x, y: _assign(x, ..., y),
    "fill": lambda library, x, y: _assign(x, ..., 1.0),
    "fill_slice": lambda library, x, y: _assign(x, np.s_[:, 2:9], 0.0),
    "negative": lambda library, x, y: -x,
    "sum": lambda library, x, y: x.sum(-1),
    "cumsum": lambda library, x, y: library.cumsum(x, -1),
    "concatenate": lambda library, x, y: library.concatenate([x, y]),
}
"""Each is spelled alike in NumPy, numbakern and PyTorch."""


@benchmark(axes={"call": list(_SMALL_CALLS), "shape": [SMALL]})
def host_time_of(state: State) -> None:
    call = _SMALL_CALLS[state["call"]]
    x, y = (state.normal(state.extents(), np.float32) for _ in range(2))
    want = call(np, nk.asnumpy(x).astype(np.float64), nk.asnumpy(y))
    state.torch_peer("PyTorch", call, x, y)
    state.check(lambda result: (result, want), tolerance=1e-6)
    state.exec(lambda launch: call(nk, x, y), mode="host")
