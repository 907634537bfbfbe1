"""The four products of a layer of an 8B decoder, back to back, in every format of 4 bits or more."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.scheme import scheme_for

SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
"""N and K of the queries, keys and values; the output; the gate and up; and the down projection."""

_FORMATS = ["int4/128", *(name for name, format in FORMATS.items() if format.bits >= 4)]
_CHECKED = 16


def seeded(state: State, name: str, shape: tuple[int, ...]) -> nk.QuantizedArray:
    """A weight whose products have a variance of about 1. `name` is a format, and perhaps a group after a slash."""
    name, _, group = name.partition("/")
    format, std = FORMATS[name], shape[1] ** -0.5
    if format.rule:
        return nk.quantize(state.normal(shape, nk.bfloat16, std=std), name, group_size=int(group) if group else None)
    codes, *rest = scheme_for(format, shape).specs
    std /= 2 ** (8 if format.codebook else format.bits) / 3 * (32 if format.block_scales else 1)
    if format.has_zeros and not format.has_zero_points:  # a random minimum does not centre the levels
        std /= 2

    def part(spec: Any, top: int) -> nk.Array:
        if spec.dtype.kind == "f":
            return state.normal(spec.shape, spec.dtype, std=std)
        return state.uniform(spec.shape, np.uint8, 0, top).astype(spec.dtype)

    tops = 64, 2**format.bits if format.has_zero_points else 64, 0, 256, 0
    others: list[Any] = [x and part(x, top) for x, top in zip(rest, tops, strict=True)]
    return nk.QuantizedArray(name, shape, part(codes, 256), *others)


def _layer(state: State, format: str, prepare: Callable[[Any], Any] = lambda x: x, tolerance: float = 4e-3) -> None:
    rows = state["rows"]
    inputs = [state.normal((rows, k), nk.bfloat16) for _, k in SHAPES]
    weights = [_block_scaled(state, shape) if format == "fp8" else seeded(state, format, shape) for shape in SHAPES]
    state.flops = sum(2 * rows * n * k for n, k in SHAPES)
    state.bytes = sum(weight.nbytes + 2 * rows * sum(weight.shape) for weight in weights)

    def last_rows(results: list[nk.Array]) -> tuple[Any, Any]:
        def wide(x: nk.Array) -> Any:
            return nk.asnumpy(x[-_CHECKED:]).astype(np.float64)

        want = [wide(x) @ wide(nk.dequantize(weight)).T for x, weight in zip(inputs, weights, strict=True)]
        return np.stack([wide(y[:, -_CHECKED:]) for y in results]), np.stack(want)

    def run(launch: Any) -> list[nk.Array]:
        return [nk.linear(prepare(x), w, out_dtype=nk.bfloat16) for x, w in zip(inputs, weights, strict=True)]

    state.check(last_rows, tolerance)
    state.exec(run)


def _block_scaled(state: State, shape: tuple[int, int]) -> nk.QuantizedArray:
    return nk.quantize(state.normal(shape, nk.bfloat16, std=shape[1] ** -0.5), "fp8_e4m3", group_size=(128, 128))


def _dense(state: State) -> list[tuple[nk.Array, nk.Array]]:
    rows = state["rows"]
    return [(state.normal((rows, k), nk.bfloat16), state.normal((n, k), nk.bfloat16, std=k**-0.5)) for n, k in SHAPES]


def _cublas_peer(state: State) -> None:
    def make(torch: Any) -> Callable[[], Any]:
        pairs = [tuple(map(to_torch, pair)) for pair in _dense(state)]
        return lambda: [x @ weight.T for x, weight in pairs]

    state.peer("cuBLAS bfloat16", make, needs="torch")


def _each(row: str, floor: float, goal: float) -> Target:
    return Target(row, floor, goal, worst=(floor, goal))


@benchmark(
    axes={"format": _FORMATS, "rows": [1, 8]}, target=_each("A quantized layer, 1 to 8 rows", 0.6, 0.85), tunable=False
)
def few_rows(state: State) -> None:
    state.copy_peer()
    _layer(state, state["format"])


@benchmark(
    axes={"format": _FORMATS, "rows": [32, 128, 512, 4096]},
    target=_each("A quantized layer, any count of rows", 0.8, 1),
    tunable=False,
)
def any_rows(state: State) -> None:
    _cublas_peer(state)
    _layer(state, state["format"])


@benchmark(axes={"rows": [1, 16, 64, 256, 2048]}, target=_each("An int4 layer", 0.95, 1.3), tunable=False)
def humming(state: State) -> None:
    def make(torch: Any, layers: Any) -> Callable[[], Any]:
        pairs = []
        for x, weight in _dense(state):
            config = {"dtype": "int4", "group_size": 128}
            layer = layers.HummingLayer(*weight.shape, weight_config=config, torch_dtype=torch.bfloat16).cuda()
            layer.load_from_unquantized(to_torch(weight))
            layer.transform()
            pairs.append((to_torch(x), layer))
        return lambda: [layer(x) for x, layer in pairs]

    state.peer("Humming", make, needs=("torch", "humming.layer"))
    _layer(state, "int4/128")


@benchmark(axes={"rows": [4096]}, target=Target("An fp8 layer with block scales", floor=1.4, goal=1.7), tunable=False)
def fp8_blocks(state: State) -> None:
    """`x` is quantized in the timed call, and the check is against `x` as it was."""
    _cublas_peer(state)
    _layer(state, "fp8", lambda x: nk.quantize(x, "fp8_e4m3", group_size=128), tolerance=4e-2)
