"""Complex products, of square matrices in NumPy's own layout."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_CASES = {
    "complex64": ("float32", 4e-6, Target("complex64 GEMM", floor=1.6, goal=2.2)),
    "complex128": ("float64", 1e-14, Target("complex128 GEMM", floor=0.9, goal=1.05)),
}
"""The dtype of the parts, about twice the RMS error of a plain product, and the target."""
_CHECKED = slice(None, None, -127)


@benchmark(axes={"dtype": list(_CASES), "size": [3072]}, tunable=False)
def product(state: State) -> None:
    dtype, size = state["dtype"], state["size"]
    real, tolerance, state.target = _CASES[dtype]
    a, b = (state.normal((size, 2 * size), real).view(dtype) for _ in range(2))
    state.flops, state.bytes = 8 * size**3, 3 * a.nbytes

    def pair(result: Any) -> tuple[Any, Any]:
        rows, columns = (nk.asnumpy(x).astype(np.complex128) for x in (a[_CHECKED], b[:, _CHECKED]))
        return result[_CHECKED, _CHECKED], rows @ columns

    state.torch_peer(f"cuBLAS {dtype}", lambda torch, a, b: a @ b, a, b)
    state.check(pair, tolerance)
    state.exec(lambda launch: nk.matmul(a, b))
