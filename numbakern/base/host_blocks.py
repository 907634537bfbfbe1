"""Cutting a NumPy array into blocks, so that a reference's temporaries stay in the CPU's cache."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ELEMENTWISE_BLOCK = 1 << 14


def blocks_of(x: NDArray[Any], size: int, whole: Collection[int] = ()) -> Iterator[tuple[Any, ...]]:
    """The index of each block. It has about `size` elements, or more if the axes that are taken `whole` need it.

    The outermost axes in memory are cut first.
    """
    cuts: list[list[Any]] = [[slice(None)] for _ in x.shape]
    room = size // max(math.prod(x.shape[axis] for axis in whole), 1)
    for axis in sorted(set(range(x.ndim)) - set(whole), key=lambda axis: abs(x.strides[axis])):
        if x.shape[axis] > (step := max(room, 1)):
            cuts[axis] = [slice(start, start + step) for start in range(0, x.shape[axis], step)]
        room //= max(x.shape[axis], 1)
    return itertools.product(*cuts, [...])


def results_of(block: tuple[Any, ...], axes: Collection[int]) -> tuple[Any, ...]:
    """The index of a block's part of a reduction over `axes` that keeps them."""
    return tuple(slice(None) if axis in axes else cut for axis, cut in enumerate(block))


def by_blocks(function: Callable[..., Any], dtype: Any, *arrays: NDArray[Any]) -> NDArray[Any]:
    """`function(*arrays)` in `dtype`, for an elementwise function and arrays of one shape."""
    result = np.empty(arrays[0].shape, dtype)
    for block in blocks_of(result, _ELEMENTWISE_BLOCK):
        result[block] = function(*(x[block] for x in arrays))
    return result
