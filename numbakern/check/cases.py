"""The checks. Each is about as small as still takes a card's usual kernel, and most lengths leave a partial tile."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.check.definition import Check, Inputs

_BFLOAT16, _FLOAT16, _FLOAT32, _FLOAT64 = 6e-3, 8e-4, 3e-6, 1e-14
"""Bounds for results that are rounded to that dtype."""
_CHAINED_BFLOAT16 = 1.5e-2
"""The bound where intermediate values are rounded too."""


def _matmul(inputs: Inputs, dtype: Any, m: int, n: int, k: int) -> Any:
    return nk.matmul(inputs.normal((m, k), dtype), inputs.normal((k, n), dtype))


def _linear(inputs: Inputs, rows: int) -> Any:
    x, weight, bias = (inputs.normal(shape, np.float16, 0.2) for shape in ((rows, 1024), (776, 1024), (776,)))
    return nk.linear(x, weight, bias, activation="gelu")


def _quantized_linear(inputs: Inputs, format: str, rows: int) -> Any:
    return nk.linear(inputs.normal((rows, 1024), nk.bfloat16), inputs.quantized((768, 1024), format))


def _moe(inputs: Inputs) -> Any:
    tokens, experts, width, inner = 300, 8, 256, 128
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    gate_up, down = (inputs.normal(shape, nk.bfloat16, shape[-1] ** -0.5) for shape in shapes)
    chosen = inputs.exact(inputs.rng.random((tokens, experts)).argsort()[:, :2].copy())
    x, weights = inputs.normal((tokens, width), nk.bfloat16), inputs.uniform((tokens, 2), np.float32, 0, 1)
    return nk.moe(x, gate_up, down, weights, chosen)


def _cdist(inputs: Inputs) -> Any:
    return nk.cdist(inputs.normal((300, 24), np.float32), inputs.normal((700, 24), np.float32))


def _nearest(inputs: Inputs) -> Any:
    return nk.nearest(inputs.normal((100, 128), np.float16), inputs.normal((2000, 128), np.float16), 4)


def _heads(inputs: Inputs, dtype: Any, length: int, head_dim: int) -> list[Any]:
    return [inputs.normal((1, heads, length, head_dim), dtype) for heads in (4, 2, 2)]


def _prefill(inputs: Inputs, dtype: Any, head_dim: int) -> Any:
    return nk.scaled_dot_product_attention(*_heads(inputs, dtype, 520, head_dim), causal=True)


def _attention_backward(inputs: Inputs) -> Any:
    y, pullback = nk.vjp(nk.scaled_dot_product_attention, *_heads(inputs, nk.bfloat16, 300, 128), causal=True)
    return pullback(inputs.normal(y.shape, nk.bfloat16))


def _decode(inputs: Inputs) -> Any:
    q = inputs.normal((2, 8, 1, 128), np.float16)
    k_pages, v_pages = (inputs.normal((512, 16, 2, 128), np.float16) for _ in range(2))
    page_table = inputs.exact(inputs.rng.permutation(512).astype(np.int32).reshape(2, -1))
    return nk.paged_attention(q, k_pages, v_pages, page_table, inputs.exact(np.array([4000, 333], np.int32)))


def _cumsum(inputs: Inputs) -> Any:
    return nk.cumsum(inputs.normal((3, 100_004), np.float32), 1)


def _causal_conv1d(inputs: Inputs) -> Any:
    x, weight, bias = (inputs.normal(shape, nk.bfloat16) for shape in ((2, 300, 512), (512, 4), (512,)))
    return nk.causal_conv1d(x, weight, bias, activation="silu")


def _mamba1(inputs: Inputs) -> Any:
    x, B, C = (inputs.normal((2, 300, width), nk.bfloat16) for width in (128, 16, 16))
    dt, A = inputs.uniform(x.shape, nk.bfloat16, 0.001, 0.1), inputs.uniform((128, 16), np.float32, -4, -0.5)
    return nk.mamba1_scan(x, dt, A, B, C)


def _mamba2(inputs: Inputs, length: int) -> Any:
    x = inputs.normal((2, length, 4, 64), nk.bfloat16)
    dt, A = inputs.uniform(x.shape[:3], np.float32, 0.001, 0.1), inputs.uniform((4,), np.float32, -4, -0.5)
    B, C = (inputs.normal((2, length, 128), nk.bfloat16) for _ in range(2))
    return nk.mamba2_scan(x, dt, A, B, C, initial_state=inputs.normal((2, 4, 64, 128), np.float32), return_state=True)


def _gated_delta_rule(inputs: Inputs) -> Any:
    q, k, v = (inputs.normal((2, 300, 4, 64), nk.bfloat16, 1 / 8) for _ in range(3))
    log_decay, beta = (inputs.uniform(q.shape[:3], np.float32, *limits) for limits in ((-0.1, 0), (0, 1)))
    return nk.gated_delta_rule(q, k, v, log_decay, beta)


def _round_trip(inputs: Inputs, format: str) -> Any:
    return nk.dequantize(nk.quantize(inputs.exact(inputs.rng.normal(size=(100, 1024)).astype(nk.bfloat16)), format))


def _rms_norm(inputs: Inputs) -> Any:
    return nk.rms_norm(inputs.normal((100, 4096), nk.bfloat16), inputs.normal((4096,), nk.bfloat16))


def _softmax(inputs: Inputs) -> Any:
    return nk.softmax(inputs.normal((5, 50_257), np.float32))


def _sample(inputs: Inputs) -> Any:
    logits, uniform = inputs.normal((8, 32_000), np.float32, 2), inputs.uniform((8,), np.float32, 0, 1)
    return nk.sample(logits, uniform, top_k=50, top_p=0.9)


def _sort(inputs: Inputs) -> Any:
    return nk.argsort(inputs.normal((100_003,), np.float32))


def _sum(inputs: Inputs) -> Any:
    return nk.sum(inputs.normal((1000, 516), np.float32), 0)


def _segment_sum(inputs: Inputs) -> Any:
    return nk.segment_sum(inputs.normal((3000, 64), np.float32), inputs.exact(inputs.rng.integers(100, size=3000)), 100)


def _operators(inputs: Inputs) -> Any:
    return inputs.normal((300, 1000), np.float32) * inputs.normal((1000,), np.float32)


def _random(inputs: Inputs) -> Any:
    generator: Any = np.random.Generator(np.random.Philox(0)) if inputs.reference else nk.random.default_rng(0)
    return generator.random(100_003)


CHECKS = (
    Check("gemm.bfloat16", _BFLOAT16, _matmul, (nk.bfloat16, 777, 1032, 520)),
    Check("gemm.float16_linear", _FLOAT16, _linear, (300,)),
    Check("gemm.float16_one_row", _FLOAT16, _linear, (1,)),
    Check("gemm.float32", _FLOAT32, _matmul, (np.float32, 1031, 1544, 264)),
    Check("gemm.float64", _FLOAT64, _matmul, (np.float64, 904, 904, 904)),
    Check("gemm.complex64", _FLOAT32, _matmul, (np.complex64, 1031, 772, 132)),
    Check("gemm.int4_one_row", _CHAINED_BFLOAT16, _quantized_linear, ("int4", 1)),
    Check("gemm.int4_few_rows", _CHAINED_BFLOAT16, _quantized_linear, ("int4", 16)),
    Check("gemm.int4_many_rows", _CHAINED_BFLOAT16, _quantized_linear, ("int4", 300)),
    Check("gemm.experts", _CHAINED_BFLOAT16, _moe),
    Check("gemm.pairs_cdist", _FLOAT32, _cdist),
    Check("gemm.pairs_nearest", _FLOAT32, _nearest),
    Check("attention.prefill", _BFLOAT16, _prefill, (nk.bfloat16, 128)),
    Check("attention.decode", _FLOAT16, _decode),
    Check("attention.backward", _CHAINED_BFLOAT16, _attention_backward),
    Check("attention.float32", _FLOAT32, _prefill, (np.float32, 64)),
    Check("scans.cumsum", _FLOAT32, _cumsum),
    Check("scans.causal_conv1d", _BFLOAT16, _causal_conv1d),
    Check("scans.mamba1", _BFLOAT16, _mamba1),
    Check("scans.mamba2", _CHAINED_BFLOAT16, _mamba2, (300,)),
    Check("scans.mamba2_step", _BFLOAT16, _mamba2, (1,)),
    Check("scans.gated_delta_rule", _CHAINED_BFLOAT16, _gated_delta_rule),
    Check("quantization.int4", 0, _round_trip, ("int4",)),
    Check("quantization.fp8", 0, _round_trip, ("fp8_e4m3",)),
    Check("nn.rms_norm", _BFLOAT16, _rms_norm),
    Check("nn.softmax", _FLOAT32, _softmax),
    Check("nn.sample", 0, _sample),
    Check("arrays.argsort", 0, _sort),
    Check("arrays.sum", _FLOAT32, _sum),
    Check("arrays.segment_sum", _FLOAT32, _segment_sum),
    Check("arrays.operators", _FLOAT32, _operators),
    Check("random.uniform", 0, _random),
)
