"""`linear` with quantized operands. A shape is M x N x K."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.quantization.formats import FORMATS

_CHECKED = 64
"""The last so many rows and columns are checked."""


def _product(state: State, x: Any, weight: nk.QuantizedArray) -> Callable[[], Any]:
    """Our call, once the case has its check."""
    (m, k), n = x.shape, weight.shape[0]
    state.flops, state.bytes = 2 * m * n * k, x.nbytes + weight.nbytes + 2 * m * n

    def last_rows(operand: Any) -> Any:
        dense = nk.dequantize(operand) if isinstance(operand, nk.QuantizedArray) else operand
        return nk.asnumpy(dense[-_CHECKED:]).astype(np.float64)

    state.check(lambda y: (y[-_CHECKED:, -_CHECKED:], last_rows(x) @ last_rows(weight).T), 4e-3)
    return lambda: nk.linear(x, weight, out_dtype=nk.bfloat16)


def _run(state: State, call: Callable[[], Any]) -> None:
    state.exec(lambda launch: call())


def _dense(state: State, shape: str = "") -> tuple[nk.Array, nk.Array]:
    m, n, k = map(int, (shape or state["shape"]).split("x"))
    return state.normal((m, k), nk.bfloat16), state.normal((n, k), nk.bfloat16, std=k**-0.5)


def weight_only(state: State, format: str, group_size: Any, shape: str = "") -> Callable[[], Any]:
    x, weight = _dense(state, shape)
    state.torch_peer("cuBLAS bfloat16", lambda torch, x, weight: x @ weight.T, x, weight)
    return _product(state, x, nk.quantize(weight, format, group_size=group_size))


@benchmark(axes={"shape": [f"{m}x28672x8192" for m in (1, 16, 64)]})
def int4(state: State) -> None:
    few = state.extents()[0] <= 16
    state.target = Target("int4 weights, group 128", *((2.8, 3.7) if few else (1.6, 3.0)))
    _run(state, weight_only(state, "int4", 128))


@benchmark(axes={"shape": ["1x28672x8192"]}, target=Target("Ternary weights", floor=4.5, goal=7))
def ternary(state: State) -> None:
    _run(state, weight_only(state, "ternary", "tensor"))


@benchmark(axes={"format": ["int4", "int8", "nvfp4"], "shape": ["16x28672x8192", "16x4096x4096"]}, tunable=False)
def default_groups(state: State) -> None:
    _run(state, weight_only(state, state["format"], FORMATS[state["format"]].group_size))


@benchmark(axes={"shape": ["4096x4096x4096"]}, target=Target("fp8 GEMM", floor=0.9, goal=1.1))
def fp8(state: State) -> None:
    x, weight = (nk.quantize(dense, "fp8_e4m3", group_size="tensor") for dense in _dense(state))

    def scaled(torch: Any, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
        return torch._scaled_mm(a, b.T, a_scale.reshape(()), b_scale.reshape(()), out_dtype=torch.bfloat16)

    state.torch_peer("torch._scaled_mm", scaled, x.codes, weight.codes, x.scales, weight.scales)
    _run(state, _product(state, x, weight))


@benchmark(axes={"shape": ["4096x4096x4096"]})
def scaled_int8(state: State) -> None:
    x, weight = (nk.quantize(dense, "int8") for dense in _dense(state))
    state.torch_peer("torch._int_mm", lambda torch, a, b: torch._int_mm(a, b.T), x.codes, weight.codes)
    _run(state, _product(state, x, weight))
