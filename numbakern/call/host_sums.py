"""Sums over a large float32 array on the host, by compiled loops that widen to float64 in registers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.compiler import host

Term = Callable[[Any, Any], Any]

_LEAST = 8 * host.WORTH_COMPILING


def takes(x: NDArray[Any], axes: Sequence[int]) -> bool:
    """Whether `x` is large, dense and float32, and `axes` are neighbours."""
    neighbours = len(axes) > 0 and max(axes) - min(axes) == len(axes) - 1
    return neighbours and x.dtype == np.float32 and x.size >= _LEAST and x.flags.c_contiguous and x.flags.aligned


def sum_of(term: Term, x: NDArray[Any], axes: Sequence[int], centre: Any = 0.0) -> NDArray[np.float64]:
    """Σ `term(x, centre)` over `axes`, which are kept. `centre` broadcasts to the result."""
    sums = np.zeros([1 if axis in axes else extent for axis, extent in enumerate(x.shape)])
    lanes = x.reshape(math.prod(x.shape[: min(axes)]), x.size // sums.size, -1)
    sets = len(lanes)
    centres = np.broadcast_to(np.asarray(centre, np.float64), sums.shape).reshape(sets, -1)
    host.for_each(_adding(term), sets, sums.reshape(sets, -1), centres, lanes, x.reshape(sets, -1))
    return sums


def element(x: Any, centre: Any) -> Any:
    return x


def square(x: Any, centre: Any) -> Any:
    return (x - centre) ** 2


@functools.cache
def _adding(term: Term) -> Callable[..., None]:
    def add(i: int, sums: Any, centres: Any, lanes: Any, rows: Any) -> None:
        own, centre, total = sums[i], centres[i], 0.0
        if len(own) == 1:
            for value in rows[i]:
                total += term(np.float64(value), centre[0])
            own[0] = total
        else:
            for line in lanes[i]:
                for k in range(min(len(own), len(centre), len(line))):
                    own[k] += term(np.float64(line[k]), centre[k])

    return add
