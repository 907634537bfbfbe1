"""Attention's backward pass alone, in bfloat16 and float32, beside those of PyTorch's fused back ends."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

_TOKENS, _MODEL_WIDTH = 16384, 2048
_AXES: dict[str, list[Any]] = {"head_size": [64, 128], "length": [1024, 4096, 16384], "causal": [False, True]}
_TOLERANCE = 8e-3
"""About twice the RMS error of rounding the result, the weights, their slopes and the gradients to bfloat16."""
_FLOAT32_TOLERANCE = 1.5e-6
_CHECKED_QUERIES = 16


def _add_peers(state: State, arrays: list[nk.Array], causal: bool, cudnn: bool) -> None:
    def on(backend: str) -> Callable[[Any], Callable[[], Any]]:
        def make(torch: Any) -> Callable[[], Any]:
            *inputs, dy = map(to_torch, arrays)
            inputs = [x.detach().requires_grad_() for x in inputs]
            with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
                y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)
            return lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)

        return make

    if arrays[0].dtype == np.float32:
        state.peer("PyTorch efficient", on("EFFICIENT_ATTENTION"), needs="torch")
    else:
        if cudnn:
            state.peer("cuDNN", on("CUDNN_ATTENTION"), needs="torch", tolerance=_TOLERANCE)
        state.peer("FlashAttention-2", on("FLASH_ATTENTION"), needs="torch")


def _check_last_queries(state: State, arrays: list[nk.Array], causal: bool) -> None:
    """Their gradient in the last head of the last sequence, against float64 on the host."""
    last, head = np.s_[-1:, -1:, -_CHECKED_QUERIES:], np.s_[-1:, -1:]

    def pair(gradients: Any) -> tuple[Any, Any]:
        parts = zip(arrays, (last, head, head, last), strict=True)
        q, k, v, dy = (nk.asnumpy(x[part]).astype(np.float64) for x, part in parts)
        with nk.options(backend="numpy"):
            want = nk.vjp(nk.scaled_dot_product_attention, q, k, v, causal=causal)[1](dy)["q"]
        return gradients[0][last], want

    state.check(pair, _FLOAT32_TOLERANCE if arrays[0].dtype == np.float32 else _TOLERANCE)


def backward(
    state: State, shape: tuple[int, ...], causal: bool, dtype: Any = nk.bfloat16, *, cudnn: bool = True, **settings: Any
) -> Callable[[], Any]:
    """Our call, once the case has its peers and its check."""
    q, k, v, dy = arrays = [state.normal(shape, dtype) for _ in range(4)]
    state.flops, state.bytes = (5 if causal else 10) * q.size * shape[2], 8 * q.nbytes
    _add_peers(state, arrays, causal, cudnn)
    _check_last_queries(state, arrays, causal)
    pullback = nk.vjp(nk.scaled_dot_product_attention, q, k, v, causal=causal)[1]
    return lambda: tuple(pullback(dy, **settings).values())


def _time(state: State, *, deterministic: bool, dtype: Any = nk.bfloat16, tokens: int = _TOKENS) -> None:
    depth, length = state["head_size"], state["length"]
    shape = max(tokens // length, 1), _MODEL_WIDTH // depth, length, depth
    call = backward(state, shape, state["causal"], dtype, deterministic=deterministic)
    state.exec(lambda launch: call())


@benchmark(axes=_AXES, target=Target("Attention backward", floor=0.75, goal=1.05))
def unordered(state: State) -> None:
    """With `deterministic=False`. The peers vary their bits too."""
    _time(state, deterministic=False)


@benchmark(axes=_AXES, target=Target("Attention backward, deterministic", floor=1, goal=1.2, worst=(1, 1.2)))
def deterministic(state: State) -> None:
    """The default, which repeats its bits, beside peers that do not."""
    _time(state, deterministic=True)


@benchmark(axes=_AXES | {"length": [2048]})
def float32(state: State) -> None:
    """The default in float32, beside PyTorch's only fused kernel for it."""
    _time(state, deterministic=True, dtype=np.float32, tokens=4096)
