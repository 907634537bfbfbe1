"""Seeded random shapes, dtypes and layouts of each family, which show where a cost model has a cliff.

No table has an entry for them. Those of bfloat16 products and of attention's forward pass lie with their families.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, benchmark
from numbakern.bench.cases import attention, attention_backward, gemm, nn, quantized_gemm, recurrences
from numbakern.bench.inputs import log_uniform


def _one_of(draw: random.Random, choices: Sequence[Any]) -> Any:
    return choices[int(len(choices) * draw.random())]


def product_case(seed: int) -> str:
    draw = random.Random(seed)
    m, n, k = (log_uniform(draw, 64, 8192) for _ in range(3))
    return f"{('float32', 'float64')[seed % 2]} {m}x{n}x{k}{_one_of(draw, ('', ':a@b', ':a@b', ':a.T@b'))}"


@benchmark(axes={"case": map(product_case, range(24))}, tunable=False)
def products(state: State) -> None:
    dtype, shape = state["case"].split()
    a, b = gemm.beside_cublas(state, dtype, shape)
    state.exec(lambda launch: nk.matmul(a, b))


def quantized_case(seed: int) -> str:
    draw = random.Random(seed)
    m, n, k = log_uniform(draw, 1, 2048), log_uniform(draw, 1024, 32768, 128), log_uniform(draw, 1024, 16384, 256)
    return f"{_one_of(draw, ('int4', 'int8', 'q4_0', 'mxfp4'))} {m}x{n}x{k}"


@benchmark(axes={"case": map(quantized_case, range(12))}, tunable=False)
def quantized(state: State) -> None:
    format, shape = state["case"].split()
    call = quantized_gemm.weight_only(state, format, 128 if format == "int4" else None, shape)
    state.exec(lambda launch: call())


def decode_shape(seed: int) -> str:
    """Sequences by keys."""
    draw = random.Random(seed)
    batch = log_uniform(draw, 1, 256)
    return f"{batch}x{log_uniform(draw, 256, min(400_000 // batch, 65536))}"


@benchmark(axes={"shape": map(decode_shape, range(8))}, tunable=False)
def decode(state: State) -> None:
    attention.decode.function(state)


@benchmark(axes={"shape": map(attention.random_shape, range(100, 108))}, tunable=False)
def attention_gradients(state: State) -> None:
    call = attention_backward.backward(state, *attention.parsed(state["shape"]))
    state.exec(lambda launch: call())


def recurrence_case(seed: int) -> str:
    draw = random.Random(seed)
    length, tokens, heads = log_uniform(draw, 256, 16384), log_uniform(draw, 4096, 32768), log_uniform(draw, 8, 64)
    sizes = max(round(tokens / length), 1), length, heads, _one_of(draw, (64, 128)), _one_of(draw, (64, 128))
    return "x".join(map(str, sizes))


@benchmark(axes={"op": ["mamba2_scan", "gated_delta_rule"], "shape": map(recurrence_case, range(4))}, tunable=False)
def scans(state: State) -> None:
    recurrences.long_sequence.function(state)


def delta_rule_shape(seed: int) -> str:
    """The heads are a model's, as flash-linear-attention takes a minute to tune itself for each count of them."""
    batch, length, *_ = recurrence_case(seed).split("x")
    return f"{batch}x{length}x32x128x128"


@benchmark(axes={"shape": map(delta_rule_shape, range(8))}, tunable=False)
def delta_rule(state: State) -> None:
    recurrences.gated_delta_rule.function(state)


_ROW_OPS: dict[str, tuple[Any, int]] = {
    "softmax": (nk.softmax, 2),
    "rms_norm": (nk.rms_norm, 2),
    "cumsum": (lambda x: nk.cumsum(x, -1), 2),
    "sum": (lambda x: nk.sum(x, -1), 1),
}
"""Each with the bytes that it moves, in units of `x`."""


def row_case(seed: int) -> str:
    """Any width, in 64 to 256 million elements. A transposed array's rows run down its memory."""
    draw = random.Random(seed)
    width, size = log_uniform(draw, 16, 200_000), log_uniform(draw, 1 << 26, 1 << 28)
    op, dtype = list(_ROW_OPS)[seed % len(_ROW_OPS)], _one_of(draw, ("float32", "float32", "float64"))
    return f"{op} {dtype} {size // width}x{width}{_one_of(draw, ('', '', ':T'))}"


@benchmark(axes={"case": map(row_case, range(16))}, tunable=False)
def rows(state: State) -> None:
    name, dtype, layout = state["case"].split()
    (op, traffic), shape = _ROW_OPS[name], tuple(map(int, layout.removesuffix(":T").split("x")))
    x = state.normal(shape[::-1], dtype).T if layout.endswith(":T") else state.normal(shape, dtype)
    state.bytes = traffic * x.nbytes
    state.copy_peer()
    nn.check_rows(state, op, x, tolerance=50 * float(np.finfo(dtype).eps))
    state.exec(lambda launch: op(x))
