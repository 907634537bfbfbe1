"""float64 products from int8 residues, of square matrices in NumPy's own layout."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_CHECKED = slice(None, None, -331)


def _operands(state: State) -> tuple[nk.Array, nk.Array]:
    size = state["size"]
    a, b = (state.normal((size, size), "float64") for _ in range(2))
    state.flops, state.bytes = 2 * size**3, 3 * a.nbytes
    return a, b


def _run(state: State, a: nk.Array, b: nk.Array, tolerance: float) -> None:
    """Some rows and columns are checked against `longdouble` on the host."""

    def pair(result: Any) -> tuple[Any, Any]:
        rows, columns = (nk.asnumpy(x).astype(np.longdouble) for x in (a[_CHECKED], b[:, _CHECKED]))
        return result[_CHECKED, _CHECKED], (rows @ columns).astype(np.float64)

    state.check(pair, tolerance)
    state.exec(lambda launch: nk.matmul(a, b, precision="high"))


@benchmark(axes={"size": [8192]}, target=Target('float64 GEMM, "high"', floor=1.2, goal=1.6), tunable=False)
def high(state: State) -> None:
    a, b = _operands(state)
    state.torch_peer("cuBLAS float64", lambda torch, a, b: a @ b, a, b)
    _run(state, a, b, 1e-14)


@benchmark(
    axes={"size": [6144]}, target=Target("float64 GEMM on data that defeats the residues", 1 / 1.5, 1.0), tunable=False
)
def defeated(state: State) -> None:
    a, b = _operands(state)
    scales = nk.asarray(2.0 ** (np.arange(state["size"]) % 61 - 30))
    a, b = a * scales, b / scales[:, None]

    def plain() -> Any:
        with nk.options(kernel="dmma" if state.hardware.hopper else "simt"):
            return nk.matmul(a, b)

    state.peer("float64 kernel", lambda: plain)
    _run(state, a, b, 1e-14)
