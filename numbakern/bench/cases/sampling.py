"""Sampling from float32 logits, beside FlashInfer. A shape is rows x vocabulary."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

_SHAPES = ["1x151936", "64x151936"]
_CHECKED = 2


def _sample(state: State, call_peer: Callable[[Any, Any], Any], **settings: float) -> None:
    logits, uniform = state.normal(state.extents(), np.float32, std=2), state.uniform(state.extents()[0], np.float32)
    state.bytes = logits.nbytes

    def make_peer(flashinfer: Any) -> Callable[[], Any]:
        tensor = to_torch(logits)
        return lambda: call_peer(flashinfer.sampling, tensor)

    def first_rows(tokens: Any) -> tuple[Any, Any]:
        arrays = [nk.asnumpy(x[:_CHECKED]) for x in (logits, uniform)]
        with nk.options(backend="numpy"):
            return tokens[:_CHECKED], nk.sample(*arrays, **settings)

    state.peer("FlashInfer", make_peer, needs="flashinfer")
    state.check(first_rows, 1e-9)
    state.exec(lambda launch: nk.sample(logits, uniform, **settings))


@benchmark(axes={"shape": _SHAPES}, target=Target("Sampling, top-k and top-p", floor=2, goal=5), tunable=False)
def top_k_top_p(state: State) -> None:
    _sample(state, lambda peer, logits: peer.top_k_top_p_sampling_from_logits(logits, 50, 0.9), top_k=50, top_p=0.9)


@benchmark(axes={"shape": _SHAPES}, tunable=False)
def top_p(state: State) -> None:
    _sample(state, lambda peer, logits: peer.top_p_sampling_from_probs(logits.softmax(-1), 0.9), top_p=0.9)


@benchmark(axes={"shape": _SHAPES}, tunable=False)
def unfiltered(state: State) -> None:
    _sample(state, lambda peer, logits: peer.sampling_from_logits(logits))
