"""The host time of a call on PyTorch's tensors, against PyTorch's own. A shape is M x N x K."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

SMALL = "64x64x64"


def _linear(state: State, module: str) -> None:
    """`module` has the `linear` to time. With no GPU it is `nk.linear` on `Array`s, which plans the same kernel."""
    m, n, k = state.extents()
    x, weight = state.normal((m, k), np.float32), state.normal((n, k), np.float32)
    state.torch_peer("PyTorch", lambda torch, x, weight: torch.nn.functional.linear(x, weight), x, weight)
    state.check(lambda y: (y, nk.asnumpy(x).astype(np.float64) @ nk.asnumpy(weight).T), tolerance=1e-6)
    linear: Callable[..., Any] = nk.linear
    first, second = x, weight
    if nk.backend() == "cuda":
        try:
            linear, first, second = importlib.import_module(module).linear, to_torch(x), to_torch(weight)
        except ImportError:
            state.skip("it needs PyTorch")
    state.exec(lambda launch: linear(first, second), mode="host")


@benchmark(axes={"shape": [SMALL]}, target=Target("Host time of a small numbakern.torch.linear", floor=0.45, goal=0.8))
def host_time_operator(state: State) -> None:
    _linear(state, "numbakern.torch")


@benchmark(axes={"shape": [SMALL]}, target=Target("Host time of a small linear on tensors", floor=0.35, goal=0.8))
def host_time(state: State) -> None:
    _linear(state, "numbakern")
