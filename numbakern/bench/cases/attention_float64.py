"""Attention's forward pass in float64, for which PyTorch has no fused kernel."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases.attention import check_last_queries

_TOLERANCE = 4e-15
"""The float64 reference errs more than the kernel does."""


@benchmark(axes={"head_size": [64, 128]}, target=Target("Attention forward, float64", floor=2, goal=3.5))
def forward(state: State) -> None:
    def attend(torch: Any, *arrays: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(*arrays)

    batch, heads, length, head_dim = shape = 2, 16, 2048, state["head_size"]
    q, k, v = (state.normal(shape, np.float64) for _ in range(3))
    state.flops = 4 * batch * heads * length**2 * head_dim
    state.bytes = 4 * q.nbytes
    state.torch_peer("PyTorch", attend, q, k, v)
    check_last_queries(state, q, k, v, tolerance=_TOLERANCE)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v))
