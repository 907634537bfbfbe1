"""Reductions, scans and softmax over a matrix with a few columns."""

from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

_AXES = {"shape": ["10000000x4:0", "10000000x4:1"], "dtype": ["float32", "float64"]}
"""The number after the colon is the axis."""
_CHECKED_ROWS = 1 << 18
_TOLERANCES = {"float32": 2e-6, "float64": 1e-12}


def _along_an_axis(state: State, op: Any, reduces: bool = False) -> None:
    """The copy moves the fewest bytes that the op could: those of `x` and of its result."""
    extents, _, digit = state["shape"].partition(":")
    axis, x = int(digit), state.normal(tuple(map(int, extents.split("x"))), state["dtype"])
    state.bytes = x.nbytes + (x.nbytes // x.shape[axis] if reduces else x.nbytes)
    state.copy_peer()

    def pair(y: Any) -> tuple[Any, Any]:
        """A whole column if the op runs down it, and otherwise the last rows."""
        part = slice(-_CHECKED_ROWS, None) if axis else (..., slice(-1, None)) if x.ndim > 1 else ...
        values = nk.asnumpy(x[part]).astype(np.float64)
        with nk.options(backend="numpy"):
            want = op(values, axis)
        return y[part], want

    state.check(pair, _TOLERANCES[state["dtype"]])
    state.exec(lambda launch: op(x, axis))


@benchmark(axes=_AXES, target=Target("sum, few columns", floor=0.7, goal=0.9))
def sum_along(state: State) -> None:
    _along_an_axis(state, nk.sum, reduces=True)


@benchmark(
    axes=_AXES | {"shape": [*_AXES["shape"], "40000000:0"]}, target=Target("cumsum, few columns", floor=0.7, goal=0.9)
)
def cumsum(state: State) -> None:
    _along_an_axis(state, nk.cumsum)


@benchmark(axes=_AXES, target=Target("softmax, few columns", floor=0.7, goal=0.9))
def softmax(state: State) -> None:
    """Down a column that L2 cannot hold, `x` must be read twice, which allows about 2/3 of the copy's speed."""
    _along_an_axis(state, nk.softmax)
