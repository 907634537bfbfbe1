"""Dense products. A shape is M x N x K, or batch x M x N x K."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.first_call import time_first_call
from numbakern.bench.inputs import log_uniform

CUBE = "4096x4096x4096"
GEMM_SET = (
    "1024x1024x1024",
    "2048x2048x2048",
    CUBE,
    "8192x8192x8192",
    "4096x14336x4096",
    "4096x4096x14336",
    "1x14336x4096",
    "16x14336x4096",
    "128x14336x4096",
    "3000x5000x1000",
    "4097x4095x4099",
    "64x512x512x512",
    f"{CUBE}:a@b",
    f"{CUBE}:a.T@b",
)
"""They are `x @ w.T` unless they say otherwise."""

# About twice the RMS error of a plain product in each precision.
_TOLERANCES = {"bfloat16": 4e-3, "float16": 5e-4, "float32": 4e-6, "float64": 1e-14, "tf32": 6e-4, "high": 1e-5}
_CHECKED_LINES = 24


def _operands(state: State, dtype: Any, shape: str = "") -> tuple[nk.Array, nk.Array]:
    """(..., M, K) and (..., K, N), whose product has entries of about 1."""
    shape, _, layout = (shape or state["shape"]).partition(":")
    *batch, m, n, k = map(int, shape.split("x"))
    if layout not in ("", "a@b", "a.T@b"):
        raise ValueError(f"the layout is {layout!r}; expected a@b or a.T@b")

    def matrix(rows: int, columns: int, transposed: bool, std: float) -> nk.Array:
        stored = (*batch, columns, rows) if transposed else (*batch, rows, columns)
        array = state.uniform(stored, dtype, -127, 128) if dtype == "int8" else state.normal(stored, dtype, std=std)
        return array.mT if transposed else array

    a, b = matrix(m, k, layout == "a.T@b", 1.0), matrix(k, n, not layout, k**-0.5)
    state.flops = 2 * math.prod(batch) * m * n * k
    state.bytes = a.nbytes + b.nbytes + math.prod(batch) * m * n * (4 if dtype == "int8" else a.itemsize)
    return a, b


def _spread(length: int) -> slice:
    """A few indices, evenly apart, that end at the last."""
    step = max(1, length // _CHECKED_LINES) | 1
    return slice((length - 1) % step, None, step)


def _wide(x: Any) -> Any:
    return nk.asnumpy(x).astype(np.float64)


def _check_product(state: State, a: Any, b: Any, tolerance: float, finish: Callable[..., Any] | None = None) -> None:
    """Some rows and columns, against float64 on the host."""
    rows, columns = _spread(a.shape[-2]), _spread(b.shape[-1])

    def pair(result: Any) -> tuple[Any, Any]:
        want = _wide(a[..., rows, :]) @ _wide(b[..., columns])
        return result[..., rows, columns], finish(want, rows, columns) if finish else want

    state.check(pair, tolerance)


def _cublas(state: State, a: nk.Array, b: nk.Array, *, tf32: bool = False) -> None:
    def product(torch: Any, a: Any, b: Any) -> Any:
        if not tf32:
            return a @ b
        torch.set_float32_matmul_precision("high")
        try:
            return a @ b
        finally:
            torch.set_float32_matmul_precision("highest")

    state.torch_peer(f"cuBLAS {'tf32' if tf32 else a.dtype.name}", product, a, b)


def beside_cublas(state: State, dtype: str, shape: str = "", precision: str = "highest") -> tuple[nk.Array, nk.Array]:
    """The operands of a product, with its peer and its check."""
    a, b = _operands(state, dtype, shape)
    _cublas(state, a, b, tf32=precision == "tf32")
    _check_product(state, a, b, _TOLERANCES[dtype if precision == "highest" else precision])
    return a, b


def _plain(state: State, dtype: str, precision: str = "highest") -> None:
    a, b = beside_cublas(state, dtype, precision=precision)
    state.exec(lambda launch: nk.matmul(a, b, precision=precision))


@benchmark(axes={"dtype": ["bfloat16", "float16"], "shape": GEMM_SET})
def half(state: State) -> None:
    state.target = Target(f"{state['dtype']} GEMM", floor=0.95, goal=1.05, worst=(0.75, 0.95))
    _plain(state, state["dtype"])


def _random_shape(seed: int) -> str:
    """M from 16 and the others from 256, up to 16384. N and K are multiples of 8, which cuBLAS needs to be fast."""
    draw = random.Random(seed)
    m, n, k = (log_uniform(draw, least, 16384, step) for least, step in ((16, 1), (256, 8), (256, 8)))
    return f"{m}x{n}x{k}"


@benchmark(
    axes={"shape": map(_random_shape, range(100))},
    target=Target("bfloat16 GEMM, random shapes", floor=1, goal=1.05, worst=(0.88, 0.95)),
    tunable=False,
)
def random_shapes(state: State) -> None:
    _plain(state, "bfloat16")


@benchmark(axes={"shape": ["4096x14336x4096", "8192x1536x384"]})
def linear(state: State) -> None:
    m, n, k = state.extents()
    # The shorter K is, the more of PyTorch's time goes to its separate passes over the result.
    state.target = Target("linear, bias + GELU + residual", *((1.4, 2.2) if k < 1024 else (1.05, 1.2)))
    x, b = _operands(state, nk.bfloat16)
    weight, bias, residual = b.T, state.normal(n, nk.bfloat16), state.normal((m, n), nk.bfloat16)

    def eager(torch: Any, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias)) + residual

    def finish(product: Any, rows: slice, columns: slice) -> Any:
        terms = product + _wide(bias[columns])
        return terms * (1 + np.vectorize(math.erf)(terms / math.sqrt(2))) / 2 + _wide(residual[rows, columns])

    state.torch_peer("PyTorch eager", eager, x, weight, bias, residual)
    _check_product(state, x, b, _TOLERANCES["bfloat16"], finish)
    state.exec(lambda launch: nk.linear(x, weight, bias, activation="gelu", residual=residual))


@benchmark(axes={"shape": [CUBE, "8192x8192x8192:a@b", "2048x2048x2048:a@b", "2048x2048x1024"]})
def float32(state: State) -> None:
    large = not state["shape"].startswith("2048")
    state.target = Target("float32 GEMM", 1.8, 2.3) if large else Target("float32 GEMM, 2048 wide", 1.4, 2.0)
    _plain(state, "float32")


@benchmark(axes={"shape": [CUBE]}, target=Target('float32 GEMM, "high"', floor=3.3, goal=4.5))
def float32_high(state: State) -> None:
    _plain(state, "float32", "high")


@benchmark(
    axes={"shape": [CUBE, "1024x1024x1024"]},
    target=Target("float32 GEMM on data that defeats bf16x6", 1 / 1.5, 1.0),
    tunable=False,
)
def float32_tiny(state: State) -> None:
    a, b = _operands(state, "float32")
    a = a * 1e-36

    def plain() -> Any:
        with nk.options(kernel="simt"):
            return nk.matmul(a, b)

    state.peer("simt", lambda: plain)
    _check_product(state, a, b, _TOLERANCES["float32"])
    state.exec(lambda launch: nk.matmul(a, b))


@benchmark(axes={"shape": [CUBE]}, target=Target("tf32 GEMM", floor=0.85, goal=1.0))
def tf32(state: State) -> None:
    _plain(state, "float32", "tf32")


@benchmark(
    axes={"shape": ["1024x1024x1024:a@b", "2048x2048x2048:a.T@b", "3000x5000x1000:a@b", CUBE, "8192x8192x8192:a@b"]},
    target=Target("float64 GEMM", floor=0.95, goal=1.05),
)
def float64(state: State) -> None:
    _plain(state, "float64")


@benchmark(axes={"shape": [CUBE]}, target=Target("int8 GEMM", floor=1.2, goal=1.7))
def int8(state: State) -> None:
    a, b = _operands(state, "int8")
    state.torch_peer("torch._int_mm", lambda torch, a, b: torch._int_mm(a, b), a, b)
    _check_product(state, a, b, tolerance=0)
    state.exec(lambda launch: nk.matmul(a, b))


@benchmark(axes={"shape": ["64x64x64:a@b"]}, target=Target("Host time of a small matmul", floor=0.8, goal=1.5))
def host_time(state: State) -> None:
    a, b = _operands(state, "float32")
    state.flops = state.bytes = None
    state.torch_peer("torch.matmul", lambda torch, a, b: torch.matmul(a, b), a, b)
    _check_product(state, a, b, _TOLERANCES["float32"])
    state.exec(lambda launch: nk.matmul(a, b), mode="host")


@benchmark(axes={"shape": [f"{CUBE}:a@b"]}, target=Target("NumPy in, NumPy out", floor=5, goal=8))
def from_numpy(state: State) -> None:
    # Copied, so that they lie in ordinary memory as a user's do, and not in the pinned memory of our results.
    a, b = (nk.asnumpy(x).copy() for x in _operands(state, "float32"))
    state.bytes = None
    state.peer("CuPy", lambda cupy: lambda: cupy.asnumpy(cupy.asarray(a) @ cupy.asarray(b)), needs="cupy")
    state.torch_peer("PyTorch", lambda torch: (torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda()).cpu().numpy())
    _check_product(state, a, b, _TOLERANCES["float32"])
    state.exec(lambda launch: nk.matmul(a, b), mode="wall")


@benchmark(
    axes={"shape": ["131072x256x4096:a@b"]},
    target=Target("A host array of 8 times memory_limit", floor=0.85, goal=1.0),
    tunable=False,
)
def streamed(state: State) -> None:
    # An array of this size is not pinned, so it lies in ordinary memory as a user's does.
    a, b = map(nk.asnumpy, _operands(state, "float32"))
    state.bytes = None

    def limited(launch: Any) -> Any:
        with nk.options(memory_limit=a.nbytes // 8):
            return nk.matmul(a, b)

    state.peer("no limit", lambda: lambda: nk.matmul(a, b))
    _check_product(state, a, b, _TOLERANCES["float32"])
    state.exec(limited, mode="wall")


@benchmark(axes={"cache": ["cold", "warm"]})
def first_matmul(state: State) -> None:
    time_first_call(state, "x = nk.asarray(np.ones((1024, 1024), nk.bfloat16))", "nk.matmul(x, x.T)")
