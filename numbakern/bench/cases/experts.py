"""A mixture-of-experts layer of Qwen3-30B-A3B's size: 128 experts of 2048 by 768, of which each token chooses 8."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

EXPERTS, TOP_K, WIDTH, INNER = 128, 8, 2048, 768


def torch_layer(torch: Any, x: Any, gate_up: Any, down: Any, weights: Any, experts: Any) -> Any:
    """The layer on PyTorch's grouped product, with no host wait."""
    chosen, order = experts.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*experts.shape, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]


def routed(state: State) -> tuple[nk.Array, nk.Array, nk.Array, int]:
    """The tokens, their random routing, and the number of experts that it uses."""
    tokens, rng = int(state["tokens"]), np.random.default_rng(0)
    experts = rng.random((tokens, EXPERTS)).argsort(1)[:, :TOP_K].copy()
    x, weights = state.normal((tokens, WIDTH), nk.bfloat16), state.uniform(experts.shape, np.float32)
    state.flops = 6 * experts.size * WIDTH * INNER
    return x, weights, nk.asarray(experts), len(np.unique(experts))


def _layer(state: State, *, of_copy: bool = False, format: str | None = None) -> None:
    """With a `format`, the peers take the quantized weights' values in bfloat16."""
    x, weights, experts, used = routed(state)
    gate_up: Any = state.normal((EXPERTS, 2 * INNER, WIDTH), nk.bfloat16, std=WIDTH**-0.5)
    down: Any = state.normal((EXPERTS, WIDTH, INNER), nk.bfloat16, std=INNER**-0.5)
    dense = x, gate_up, down, weights, experts
    if format is not None:
        gate_up, down = (nk.quantize(each, format) for each in (gate_up, down))
        for values, quantized in zip(dense[1:3], (gate_up, down), strict=True):
            nk.dequantize(quantized, nk.bfloat16, out=values)
        state.peer("Our bfloat16", lambda: lambda: nk.moe(*dense), counts=not of_copy)
    state.bytes = used * (gate_up.nbytes + down.nbytes) // EXPERTS + 2 * x.nbytes
    state.torch_peer("PyTorch", torch_layer, *dense, tolerance=1e-2, counts=not of_copy and format is None)
    if of_copy:
        state.copy_peer()
    state.exec(lambda launch: nk.moe(x, gate_up, down, weights, experts))


@benchmark(axes={"tokens": [1]}, target=Target("`moe`, 1 token", floor=2, goal=3))
def moe_decode(state: State) -> None:
    _layer(state)


@benchmark(axes={"tokens": [32]}, target=Target("`moe`, 32 tokens, of copy", floor=0.8, goal=0.95))
def moe_batch(state: State) -> None:
    _layer(state, of_copy=True)


@benchmark(axes={"tokens": [4096]}, target=Target("`moe`, 4096 tokens", floor=1.6, goal=2.3))
def moe_prefill(state: State) -> None:
    _layer(state)


@benchmark(
    axes={"format": ["int4", "mxfp4"], "tokens": [32]}, target=Target("`moe`, quantized, of copy", floor=0.55, goal=0.8)
)
def moe_quantized_batch(state: State) -> None:
    _layer(state, of_copy=True, format=state["format"])


@benchmark(axes={"format": ["int4", "mxfp4"], "tokens": [1, 4096]})
def moe_quantized(state: State) -> None:
    _layer(state, format=state["format"])
