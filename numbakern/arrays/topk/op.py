"""`topk`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from numbakern.arrays.sort.reference import argsort
from numbakern.arrays.topk.plans import record_topk
from numbakern.base import dtypes
from numbakern.base.axes import as_integer
from numbakern.call import copies
from numbakern.call.declaration import declare, with_axis
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.rowwise import interleaved
from numbakern.call.split import broadcasting
from numbakern.call.view import Spec, View

_CHUNK = 1 << 17


class TopK(NamedTuple):
    values: Any
    indices: Any


@declare(lambda x, *, k, axis: with_axis(x, axis, k), structure=lambda _, arrays: TopK(arrays[0], arrays[1]))
def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True, out: Any = None, stream: Any = None) -> TopK:
    """The `k` largest entries along `axis` in falling order, and their int64 positions.

    Equal entries come in the order of their positions. NaN is above every number, as in `np.sort`. With
    `largest=False` they are the smallest, in rising order.

    >>> nk.topk(np.array([1, 9, 4, 9]), 3)
    TopK(values=array([9, 9, 4]), indices=array([1, 3, 2]))
    """
    settings = ("k", as_integer("k", k)), ("axis", as_integer("axis", axis)), ("largest", bool(largest))
    return _TOPK.apply((x,), settings, out, stream)


def _check(x: View, *, k: int, axis: int, largest: bool) -> TopK:
    if x.dtype not in dtypes.NUMBERS or x.dtype.kind == "c":
        raise TypeError(f"x has dtype {x.dtype}; expected bool, an integer, float16 to float64, or bfloat16")
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}; expected 0 to {x.shape[axis]}, the length of axis {axis} of x")
    shape = with_axis(x.shape, axis, k)
    return TopK(Spec(shape, x.dtype), Spec(shape, dtypes.INT64))


def _reference(x: NDArray[Any], *, k: int, axis: int, largest: bool) -> TopK:
    moved = np.moveaxis(x, axis, -1)
    rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])
    indices = np.moveaxis(best_positions(rows, k, largest).reshape(*moved.shape[:-1], k), -1, axis)
    return TopK(np.take_along_axis(x, indices, axis), indices)


def best_positions(rows: NDArray[Any], k: int, largest: bool) -> NDArray[Any]:
    """The indices of `topk` for a matrix, in NumPy."""
    indices, step = np.empty((len(rows), k), np.int64), max(_CHUNK // max(rows.shape[1], 1), 1)
    for first in range(0, len(rows) if k else 0, step):
        keys = rows[first : first + step].astype(dtypes.computed_as(rows.dtype), copy=False)
        indices[first : first + step] = _best(keys, k, largest)
    return indices


def _best(x: NDArray[Any], k: int, largest: bool) -> NDArray[Any]:
    """The positions of each row's best. Only those that are no worse than the k-th are sorted."""
    width = x.shape[1]
    kth = width - k if largest else k - 1
    threshold = np.partition(x, kth)[:, kth, None]
    found: Any = np.flatnonzero(~(x < threshold) if largest else ~(x > threshold))
    starts = np.searchsorted(found, np.arange(len(x) + 1) * width)
    if len(found) > max(len(x) * k, x.size // 16):  # many tie with the k-th, or are NaN
        return _ranked(x, largest)[:, :k]
    if len(found) == len(x) * k:
        found = found.reshape(-1, k)
        return np.take_along_axis(found, _ranked(x.flat[found], largest), 1) % width
    found = found[_ranked(x.flat[found], largest)]
    return found[np.argsort(found // width, kind="stable")][starts[:-1, None] + np.arange(k)] % width


def _ranked(x: NDArray[Any], largest: bool) -> NDArray[Any]:
    """For `largest` it is reversed before and after, so that NaN comes first and ties keep their order."""
    return x.shape[-1] - 1 - argsort(x[..., ::-1], False)[..., ::-1] if largest else argsort(x, False)


def _lower(program: Program, result: TopK, x: View, *, k: int, axis: int, largest: bool) -> None:
    x = x.moveaxis(axis, -1)
    x = copies.reshape(program, copies.contiguous(program, x) if interleaved(x) else x, -1, x.shape[-1])
    wanted = [view.moveaxis(axis, -1) for view in result]
    packed = [view if view.contiguous else program.scratch(view.shape, view.dtype) for view in wanted]
    record_topk(program, packed[0], packed[1], x, k, largest)
    for target, source in zip(wanted, packed, strict=True):
        if target is not source:
            copies.copy(program, target, source)


_TOPK = Op(
    "topk", ("x",), _check, _reference, _lower, split=lambda x, axis, **_: broadcasting(x, whole=[axis], results=2)
)
