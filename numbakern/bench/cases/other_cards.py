"""The kernels of cards without wgmma or TMA, forced on this one, with the configs that such a card would choose."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, RTX_4090
from numbakern.bench import State, Target, benchmark
from numbakern.bench.cases import attention, attention_backward, gemm, quantized_gemm
from numbakern.call.explain import program_of

_CARDS = {"A100": A100, "RTX 4090": RTX_4090}
_ATTENTION: dict[str, list[Any]] = {"card": [*_CARDS], "head_size": [64, 128], "causal": [False, True]}
_BATCH, _LENGTH, _MODEL_WIDTH = 4, 4096, 2048


def _exec_as_on_card(state: State, kernel: str, call: Callable[[], Any]) -> None:
    """The config fits that card's shared memory, and fills this card's multiprocessors."""
    card = replace(_CARDS[state["card"]], multiprocessors=state.hardware.multiprocessors)
    with options.override(kernel=kernel):
        program = program_of(call, (), {}, card)
    assert program is not None
    config = next(choice.config for choice in program.choices if choice.kernel.name == kernel)

    def forced(launch: Any) -> Any:
        with options.override(kernel=kernel, config=config):
            return call()

    state.exec(forced)


@benchmark(
    axes={"card": _CARDS, "shape": [gemm.CUBE, "3000x5000x2000:a@b"]},
    target=Target("The mma product", floor=0.52, goal=0.62),
    tunable=False,
)
def product(state: State) -> None:
    _exec_as_on_card(state, "mma", functools.partial(nk.matmul, *gemm.beside_cublas(state, "bfloat16")))


@benchmark(axes=_ATTENTION, target=Target("mma attention, forward", floor=1, goal=1.1), tunable=False)
def attention_forward(state: State) -> None:
    depth, causal = state["head_size"], state["causal"]
    arrays = attention.prefill(state, (_BATCH, _MODEL_WIDTH // depth, _LENGTH, depth), causal, cudnn=False)
    _exec_as_on_card(state, "mma", lambda: nk.scaled_dot_product_attention(*arrays, causal=causal))


@benchmark(axes=_ATTENTION, target=Target("mma attention, backward", floor=0.85, goal=1), tunable=False)
def attention_gradients(state: State) -> None:
    shape = _BATCH, _MODEL_WIDTH // state["head_size"], _LENGTH, state["head_size"]
    _exec_as_on_card(state, "mma", attention_backward.backward(state, shape, state["causal"], cudnn=False))


@benchmark(axes={"card": _CARDS, "shape": [f"{m}x28672x4096" for m in (1, 16, 64)]}, tunable=False)
def int4(state: State) -> None:
    state.target = Target("int4 without TMA or wgmma", *((2.4, 3.2) if state.extents()[0] <= 16 else (1.2, 1.8)))
    _exec_as_on_card(state, "decoding_mma", quantized_gemm.weight_only(state, "int4", 128))
