"""Cutting a NumPy array into blocks, so that a reference's temporaries stay in the CPU's cache."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ELEMENTWISE_BLOCK = 1 << 14
_TILE, _TILE_WIDTH, _LINE_BYTES = 1 << 16, 256, 64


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


def write_by_tiles(write: Callable[..., Any], out: NDArray[Any], inputs: Sequence[Any]) -> NDArray[Any]:
    """`write(out, *inputs)`, for an elementwise function of inputs that broadcast to `out`.

    Where the inputs are transposed against `out`, and their columns would thrash the cache, each tile is computed in
    their order and transposed from a padded buffer.
    """
    full = [x for x in inputs if x.shape == out.shape and all(x.strides)] if out.size > _TILE else []
    inner = _fastest_axis(out) if full else 0
    if (
        not full
        or not all(_thrashes(x, inner, len(full)) for x in full)
        or any(np.may_share_memory(x, out) for x in inputs)
    ):
        write(out, *inputs)
        return out
    inputs = [np.broadcast_to(x, out.shape) if x.ndim else x for x in inputs]
    across, width = _fastest_axis(full[0]), max(_TILE_WIDTH, _TILE * out.shape[inner] // out.size)
    for first in range(0, out.shape[inner], width):
        slab = (*(slice(None),) * inner, slice(first, first + width))
        for block in blocks_of(full[0][slab], _TILE, (inner,)):
            tile = _padded_like(full[0][slab][block], out.dtype, across)
            write(tile, *(x[slab][block] if x.ndim else x for x in inputs))
            out[slab][block] = tile
    return out


def _thrashes(x: NDArray[Any], axis: int, arrays: int) -> bool:
    """Whether columns along `axis` evict each other: they fall in few sets, are of several arrays, or are long."""
    lines, length = abs(x.strides[axis]) / _LINE_BYTES, x.shape[axis]
    return axis != _fastest_axis(x) and lines >= 4 and length >= (64 if lines % 8 == 0 or arrays > 1 else 2048)


def _fastest_axis(x: NDArray[Any]) -> int:
    return min(range(x.ndim), key=lambda axis: (x.shape[axis] == 1, abs(x.strides[axis])))


def _padded_like(x: NDArray[Any], dtype: np.dtype[Any], axis: int) -> NDArray[Any]:
    """`empty_like`. Rows along `axis` of an even number of cache lines get one more."""
    shape = list(x.shape)
    if shape[axis] * dtype.itemsize % (2 * _LINE_BYTES) == 0:
        shape[axis] += _LINE_BYTES // dtype.itemsize
    return np.empty_like(x, dtype, shape=shape)[tuple(map(slice, x.shape))]
