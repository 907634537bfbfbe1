"""Elementwise work on the host whose operands are transposed against its result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.host_blocks import blocks_of
from numbakern.compiler import host

_TILE, _TILE_WIDTH, _LINE_BYTES = 1 << 16, 256, 64
_COMPILED_TILE_BYTES, _COMPILED_TILE_WIDTH = 1 << 20, 64
_SHORTEST, _LEAST_COMPILED = 16, 8 * host.WORTH_COMPILING


def write_by_tiles(write: Callable[..., Any], out: NDArray[Any], inputs: Sequence[Any]) -> NDArray[Any]:
    """`write(out, *inputs)`, for an elementwise function of inputs that broadcast to `out`.

    Where the inputs are transposed against `out`, each tile is computed in their order and transposed from a padded
    buffer. A large matrix has a compiled loop for that. Without it, tiles only pay if columns would thrash the cache.
    """
    full = [x for x in inputs if x.shape == out.shape and all(x.strides)] if out.size > _TILE else []
    inner = _fastest_axis(out) if full else 0
    compiled = bool(full) and _is_large_matrix(out, inner) and all(_fastest_axis(x) != inner for x in full)
    tiled = compiled or (full and all(_thrashes(x, inner, len(full)) for x in full))
    if not tiled or any(np.may_share_memory(x, out) for x in inputs):
        write(out, *inputs)
        return out
    inputs = [np.broadcast_to(x, out.shape) if x.ndim else x for x in inputs]
    size, width = (
        (min(_COMPILED_TILE_BYTES, out.nbytes // 10) // out.itemsize, _COMPILED_TILE_WIDTH)
        if compiled
        else (_TILE, _TILE_WIDTH)
    )
    across, width = _fastest_axis(full[0]), max(width, size * out.shape[inner] // out.size)
    for first in range(0, out.shape[inner], width):
        slab = (*(slice(None),) * inner, slice(first, first + width))
        for block in blocks_of(full[0][slab], size, (inner,)):
            tile, target = _padded_like(full[0][slab][block], out.dtype, across), out[slab][block]
            write(tile, *(x[slab][block] if x.ndim else x for x in inputs))
            if compiled and min(tile.shape) > 1:
                host.copy_transposed(*((target, tile.T) if inner else (target.T, tile)))
            else:
                target[...] = tile
    return out


def _is_large_matrix(x: NDArray[Any], inner: int) -> bool:
    dense = x.ndim == 2 and x.strides[inner] == x.itemsize <= 8
    return dense and x.size >= _LEAST_COMPILED and min(x.shape) >= _SHORTEST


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
