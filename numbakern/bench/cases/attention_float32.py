"""Attention's forward pass in float32, beside PyTorch's memory-efficient kernel."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases.attention import check_last_queries

_TOLERANCES = {"highest": 1e-6, "high": 2e-5}


def _attend(state: State, shape: tuple[int, int, int, int], causal: bool, precision: str = "highest") -> None:
    def efficient(torch: Any, q: Any, k: Any, v: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    batch, heads, length, head_dim = shape
    q, k, v = (state.normal(shape, np.float32) for _ in range(3))
    state.flops = (2 if causal else 4) * batch * heads * length**2 * head_dim
    state.bytes = 4 * q.nbytes
    state.torch_peer("PyTorch efficient", efficient, q, k, v)
    check_last_queries(state, q, k, v, causal=causal, tolerance=_TOLERANCES[precision])
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v, causal=causal, precision=precision))


@benchmark(
    axes={"head_size": [64, 128], "causal": [False, True]},
    target=Target("Attention forward, float32", floor=1.8, goal=3),
)
def forward(state: State) -> None:
    _attend(state, (4, 16, 2048, state["head_size"]), state["causal"])


@benchmark(axes={"head_size": [128]})
def forward_high(state: State) -> None:
    """With `precision="high"`, which the peer does not have."""
    _attend(state, (4, 16, 2048, state["head_size"]), False, "high")
