"""The products of NumPy programs: Gram matrices, tall and thin matrices, and batches of tiny ones."""

import math
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_TOLERANCES = {"float32": 4e-6, "float64": 1e-14}
"""About twice the RMS error of a plain product."""
_DTYPES = list(_TOLERANCES)
_GRAM_TARGETS = {"float32": (2.5, 4.0), "float64": (1.5, 1.9)}
_THIN = Target("Tall and thin products", floor=0.65, goal=0.9)


def _wide(x: Any) -> Any:
    return nk.asnumpy(x).astype(np.float64)


def _gram_of(state: State, x: nk.Array) -> None:
    """A few columns are checked against each other. They lie in both triangles."""
    columns = slice(None, None, -(x.shape[1] // 4 + 1))

    def pair(result: Any) -> tuple[Any, Any]:
        some = _wide(x[:, columns])
        return result[columns, columns], some.T @ some

    state.check(pair, _TOLERANCES[state["dtype"]])
    state.exec(lambda launch: nk.matmul(x.T, x))


@benchmark(axes={"dtype": _DTYPES, "shape": ["131072x768"]}, tunable=False)
def gram(state: State) -> None:
    dtype, (k, n) = state["dtype"], state.extents()
    state.target = Target(f"x.T @ x in {dtype}", *_GRAM_TARGETS[dtype])
    x = state.normal((k, n), dtype)
    state.flops, state.bytes = 2 * n * n * k, x.nbytes  # the work of the general product, which the peer does
    state.torch_peer(f"cuBLAS {dtype}", lambda torch, x: x.T @ x, x)
    _gram_of(state, x)


@benchmark(axes={"dtype": _DTYPES, "shape": ["3000000x16"]}, target=_THIN, tunable=False)
def thin_gram(state: State) -> None:
    x = state.normal(state.extents(), state["dtype"])
    state.bytes = x.nbytes
    state.copy_peer()
    _gram_of(state, x)


def _at_memory_speed(state: State) -> None:
    """The shape is that of `a`, an `@`, and that of `b`."""
    shapes = [tuple(map(int, shape.split("x"))) for shape in state["shape"].split("@")]
    a, b = (state.normal(shape, state["dtype"]) for shape in shapes)
    state.bytes = a.nbytes + b.nbytes + math.prod(a.shape[:-1]) * math.prod(b.shape[1:][-1:]) * a.itemsize
    some = slice(None, None, -(len(a) // 64 + 1))
    state.copy_peer()
    state.check(
        lambda result: (result[some], _wide(a[some]) @ _wide(b[some] if b.ndim == 3 else b)), _TOLERANCES[a.dtype.name]
    )
    state.exec(lambda launch: nk.matmul(a, b))


@benchmark(axes={"dtype": _DTYPES, "shape": ["3000000x40@40x8", "1000000x120@120"]}, target=_THIN, tunable=False)
def tall(state: State) -> None:
    _at_memory_speed(state)


@benchmark(
    axes={"dtype": _DTYPES, "shape": ["1000000x4x4@1000000x4x4", "100000x16x16@100000x16x16"]},
    target=Target("Batches of tiny matrices", floor=0.6, goal=0.9),
    tunable=False,
)
def tiny(state: State) -> None:
    _at_memory_speed(state)
