"""How a reduction of a host array is cut into blocks. Along a reduced axis, each block updates a running result."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.operators import UFUNCS, where
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call.split import Block, Split, loops
from numbakern.call.view import View

_NOWHERE = np.iinfo(np.int64).max


def split_reduction(
    reduce: Callable[..., Any], x: View, name: str, axes: tuple[int, ...], dtype: DType, keepdims: bool
) -> Split:
    """`reduce(name, x, dtype)` reduces the `axes` of a block, and `dtype` is that of the result."""
    extreme = name[-3:]
    better = UFUNCS[np.maximum if extreme == "max" else np.minimum]

    def add(block: Block, total: Any, part: Any) -> tuple[list[Any], Any]:
        # Floats add up in float64, so that many blocks lose no more than one tree does.
        wide = dtype if dtype.kind in "biu" else dtypes.promote(dtype, dtypes.FLOAT64)
        part = reduce("sum", part if np.can_cast(part.dtype, dtype) else part.astype(dtype), wide)
        total = part if total is None else total + part
        if not block.last:
            return [None], total
        return [total if name == "sum" else total / math.prod(x.shape[axis] for axis in axes)], None

    def compare(block: Block, best: Any, part: Any) -> tuple[list[Any], Any]:
        part = reduce(name, part, None)
        best = part if best is None else better(best, part)
        return [best if block.last else None], best

    def locate(block: Block, carry: Any, part: Any) -> tuple[list[Any], Any]:
        best, index = reduce(extreme, part, None), _in_whole(reduce(name, part, None), block, x, axes)
        if carry is not None:
            found = carry, (best, index)
            best = better(carry[0], best)
            firsts = (where((value == best) | (value != value), at, _NOWHERE) for value, at in found)
            index = UFUNCS[np.minimum](*firsts)
        return [index if block.last else None], (best, index)

    step = add if name in ("sum", "mean") else locate if name.startswith("arg") else compare
    result = [axis for axis in loops(x.ndim, axes) if keepdims or axis is not None]
    return Split(x.shape, [loops(x.ndim)], [result], axes, step)


def _in_whole(index: Any, block: Block, x: View, axes: tuple[int, ...]) -> Any:
    """A flat position among the reduced axes of a block, as one among those of `x`."""
    position, stride = 0, 1
    for axis in axes[:0:-1]:
        position += (index % block.shape[axis] + block.start[axis]) * stride
        index, stride = index // block.shape[axis], stride * x.shape[axis]
    return position + (index + block.start[axes[0]]) * stride
