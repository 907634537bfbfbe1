"""Nearest neighbours: the assignment step of k-means, and a search of embeddings."""

import functools
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

_CHECKED_ROWS = 4
_TORCH_BLOCK = 1024
"""The queries whose products with the corpus PyTorch holds at once."""


def _run(state: State, x: nk.Array, y: nk.Array, k: int) -> None:
    def last_rows(found: Any) -> tuple[Any, Any]:
        queries, corpus = nk.asnumpy(x[-_CHECKED_ROWS:]), nk.asnumpy(y)
        with nk.options(backend="numpy"):
            return found.indices[-_CHECKED_ROWS:], nk.nearest(queries, corpus, k).indices

    state.flops = 2 * x.size * len(y)
    state.check(last_rows, tolerance=0)
    state.exec(lambda launch: nk.nearest(x, y, k))


def _scores(torch: Any, x: Any, y: Any, bias: Any) -> Any:
    return torch.addmm(bias, x, y.T)


def _operands(state: State, dtype: Any) -> tuple[nk.Array, nk.Array, nk.Array]:
    """The queries, the corpus, and `-‖y‖² / 2`, which the peers are given for free."""
    m, n, d = state.extents()
    x, y = state.normal((m, d), dtype), state.normal((n, d), dtype)
    return x, y, -0.5 * nk.sum(y * y, 1)


@benchmark(axes={"shape": ["1048576x1024x128"]}, target=Target("Nearest centre, float16", floor=1.1, goal=1.7))
def centres_float16(state: State) -> None:
    x, y, bias = _operands(state, np.float16)

    def flash_kmeans(torch: Any, module: Any) -> Any:
        points, centres = to_torch(x)[None], to_torch(y)[None]
        x_sq, c_sq = (each.float().square().sum(-1) for each in (points, centres))
        return functools.partial(module.euclid_assign_triton, points, centres, x_sq, c_sq=c_sq)

    state.peer("flash-kmeans", flash_kmeans, needs=("torch", "flash_kmeans.assign_euclid_triton"))
    state.torch_peer("PyTorch", lambda *given: _scores(*given).argmax(1), x, y, bias, counts=False)
    _run(state, x, y, 1)


@benchmark(axes={"shape": ["1048576x1024x128"]}, target=Target("Nearest centre, float32", floor=2.5, goal=7))
def centres_float32(state: State) -> None:
    x, y, bias = _operands(state, np.float32)
    state.torch_peer("PyTorch", lambda *given: _scores(*given).argmax(1), x, y, bias)
    _run(state, x, y, 1)


def _search(state: State, dtype: Any) -> None:
    def in_blocks(torch: Any, x: Any, y: Any, bias: Any) -> Any:
        return [_scores(torch, block, y, bias).topk(k) for block in x.split(_TORCH_BLOCK)]

    (x, y, bias), k = _operands(state, dtype), int(state["k"])
    state.torch_peer("PyTorch", in_blocks, x, y, bias)
    _run(state, x, y, k)


@benchmark(axes={"shape": ["4096x500000x384"], "k": [10]}, target=Target("10 nearest, float16", floor=4.5, goal=7))
def search_float16(state: State) -> None:
    _search(state, np.float16)


@benchmark(axes={"shape": ["4096x500000x384"], "k": [10]}, target=Target("10 nearest, float32", floor=3, goal=12))
def search_float32(state: State) -> None:
    _search(state, np.float32)
