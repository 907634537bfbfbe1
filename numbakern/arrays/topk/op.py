"""`topk`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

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


class TopK(NamedTuple):
    values: Any
    indices: Any


@declare(lambda x, *, k, axis: with_axis(x, axis, k), structure=lambda _, arrays: TopK(arrays[0], arrays[1]))
def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True, out: Any = None, stream: Any = None) -> TopK:
    """The `k` largest entries along `axis` in falling order, and their int64 positions.

    Equal entries come in the order of their positions. NaN is above every number, as in `np.sort`. With
    `largest=False` they are the smallest, in rising order.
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
    keys = np.moveaxis(x, axis, -1).astype(dtypes.computed_as(x.dtype))
    if largest:  # reversed before and after, so that ties keep their order
        order = keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(keys, kind="stable")
    indices = np.moveaxis(order[..., :k], -1, axis)
    return TopK(np.take_along_axis(x, indices, axis), indices)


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
