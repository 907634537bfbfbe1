"""NumPy's statistics along either axis, against the rate of a copy, and random numbers. A shape is rows x width."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "std": np.std,
    "nanmean": np.nanmean,
    "any": np.any,
    "norm": np.linalg.norm,
}
_CHECKED = 16


@benchmark(
    axes={"function": list(_FUNCTIONS), "shape": ["16384x16384"], "axis": [0, 1]},
    target=Target("std, nanmean, any and linalg.norm along an axis", floor=0.7, goal=0.9),
)
def along_axis(state: State) -> None:
    function, axis = _FUNCTIONS[state["function"]], state["axis"]
    x: Any = state.normal(state.extents(), np.float32)
    if function is np.any:
        x = x > 4  # about two lines in five have one
    elif function is np.nanmean:
        x = np.where(x > 2, np.nan, x)
    some = nk.asnumpy(x[:_CHECKED] if axis else x[:, :_CHECKED]).astype(np.float64)
    state.bytes = x.nbytes
    state.copy_peer()
    state.check(lambda result: (result[:_CHECKED], function(some, axis=axis)), tolerance=1e-5)
    state.exec(lambda launch: function(x, axis=axis))


@benchmark(
    axes={"method": ["random", "standard_normal"], "dtype": ["float64", "float32"], "size": [2**27]},
    target=Target("rng.random and standard_normal", floor=0.8, goal=1.2),
)
def draw(state: State) -> None:
    method, dtype, size = state["method"], np.dtype(state["dtype"]), state["size"]

    def drawing(rng: Any, count: int = size) -> Callable[[], Any]:
        return functools.partial(getattr(rng, method), count, dtype=dtype.type)

    def pair(_: Any) -> tuple[Any, Any]:
        got = nk.asnumpy(drawing(nk.random.default_rng(1), 10_000)())
        with nk.options(backend="numpy"):
            return got, nk.asnumpy(drawing(nk.random.default_rng(1), 10_000)())

    ours = drawing(nk.random.default_rng(0))
    state.bytes = size * dtype.itemsize
    state.peer("CuPy", lambda cupy: drawing(cupy.random.default_rng(0)), needs="cupy")
    state.copy_peer(counts=False)
    state.check(pair, tolerance=1e-6)
    state.exec(lambda launch: ours())
