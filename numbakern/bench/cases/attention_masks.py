"""Attention with a `mask`, in bfloat16. Our time includes reading the mask, and FlexAttention's does not."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

_TOLERANCE, _GRADIENT_TOLERANCE = 5e-3, 8e-3
_DOCUMENT = 700
_PACKED, _PADDED = "2x16x8192x128", "8x16x2048x128"


def _documents(state: State) -> tuple[list[nk.Array], nk.Array]:
    """q, k and v, and a mask under which each document sees itself."""
    batch, heads, length, head_dim = shape = state.extents()
    document = nk.asarray(np.arange(length, dtype=np.int32) // _DOCUMENT)
    state.flops = 4 * batch * heads * length * _DOCUMENT * head_dim
    return [state.normal(shape, nk.bfloat16) for _ in range(3)], document[:, None] == document


def _flex_attention(torch: Any, flex: Any, length: int) -> Callable[..., Any]:
    def same_document(batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
        return document[q_index] == document[k_index]

    document = torch.arange(length, dtype=torch.int32, device="cuda") // _DOCUMENT
    block_mask = flex.create_block_mask(same_document, None, None, length, length)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=block_mask)


def _add_flex_peer(state: State, make: Callable[..., Callable[[], Any]], tolerance: float) -> None:
    state.peer("FlexAttention", make, needs=("torch", "torch.nn.attention.flex_attention"), tolerance=tolerance)


@benchmark(axes={"shape": [_PACKED]}, target=Target("Attention, a mask of documents", floor=1, goal=1.5), tunable=False)
def documents(state: State) -> None:
    arrays, mask = _documents(state)

    def make(torch: Any, flex: Any) -> Callable[[], Any]:
        attend, tensors = _flex_attention(torch, flex, len(mask)), [*map(to_torch, arrays)]
        return lambda: attend(*tensors)

    _add_flex_peer(state, make, _TOLERANCE)
    state.exec(lambda launch: nk.scaled_dot_product_attention(*arrays, mask=mask))


@benchmark(axes={"shape": [_PACKED]}, tunable=False)
def documents_backward(state: State) -> None:
    arrays, mask = _documents(state)
    dy = state.normal(state.extents(), nk.bfloat16)
    state.flops = state.flops and 2.5 * state.flops

    def make(torch: Any, flex: Any) -> Callable[[], Any]:
        tensors, gradient = [to_torch(x).detach().requires_grad_() for x in arrays], to_torch(dy)
        y = _flex_attention(torch, flex, len(mask))(*tensors)
        return lambda: torch.autograd.grad(y, tensors, gradient, retain_graph=True)

    _add_flex_peer(state, make, _GRADIENT_TOLERANCE)
    pullback = nk.vjp(nk.scaled_dot_product_attention, *arrays, mask=mask)[1]
    state.exec(lambda launch: tuple(pullback(dy).values()))


def _beside_cudnn(state: State, mask: nk.Array) -> None:
    def attend(torch: Any, q: Any, k: Any, v: Any, mask: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    q, k, v = (state.normal(state.extents(), nk.bfloat16) for _ in range(3))
    state.torch_peer("cuDNN", attend, q, k, v, mask, tolerance=_TOLERANCE)
    state.exec(lambda launch: nk.scaled_dot_product_attention(q, k, v, mask=mask))


@benchmark(axes={"shape": [_PADDED]}, target=Target("Attention, a padding mask", floor=1.3, goal=1.8), tunable=False)
def padding(state: State) -> None:
    """The sequences fill from half of their room to all of it."""
    batch, _, length, _ = state.extents()
    lengths = np.linspace(length // 2, length, batch).reshape(batch, 1, 1, 1)
    _beside_cudnn(state, nk.asarray(np.arange(length) < lengths))


@benchmark(axes={"shape": [_PADDED]}, target=Target("Attention, an additive bias", floor=1, goal=1.2), tunable=False)
def bias(state: State) -> None:
    """Each head has its own dense bias, which the sequences share."""
    _, heads, length, _ = state.extents()
    _beside_cudnn(state, state.normal((1, heads, length, length), nk.bfloat16))
