"""`segment_sum`, and the ops behind `x[indices] = value`, `ufunc.at` and `ufunc.reduceat`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays import assigned
from numbakern.arrays.gathers import (
    OUT_OF_RANGE,
    as_indices,
    check_ids,
    check_range,
    chosen_shape,
    record_ids,
)
from numbakern.arrays.reductions.op import result_dtype
from numbakern.arrays.scatter import plans
from numbakern.base import dtypes
from numbakern.base.axes import as_integer
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import declare, with_axis
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.compiler import host
from numbakern.runtime.importing import Operand
from numbakern.runtime.strides import Shape

_BAD_ID = "segment_ids holds {value}; expected ids that are at least 0 and below count, which is {limit}"
_CHUNK = 1 << 15


@declare(lambda x, segment_ids, *, count: (count, *x[len(segment_ids) :]))
def segment_sum(x: Any, segment_ids: Any, count: int, *, out: Any = None, stream: Any = None) -> Any:
    """`y[s]` is the sum of the rows `x[i]` for which `segment_ids[i] == s`, for each s below `count`.

    `segment_ids` has the shape of the first axes of `x`, and may be in any order. The rows are added in a fixed order,
    so every run gives the same bits. The result has the dtype that `sum` gives. An id that is negative or not below
    `count` is an `IndexError`, which for ids on the GPU is raised at the next wait.

    >>> nk.segment_sum(np.array([1.0, 2.0, 4.0]), np.array([2, 0, 2]), 3)
    array([2., 0., 5.])
    """
    ids, count = as_indices(segment_ids, "segment_ids"), as_integer("count", count)
    return _SEGMENT_SUM(x, ids, count=count, out=out, stream=stream)


def scatter(x: Operand, axis: int, indices: Sequence[Operand], value: Any, ufunc: str = "", dtype: Any = None) -> None:
    """`x[:, ..., :, *indices] = value`, with the first of `indices` on `axis`. Of equal indices, the last wins.

    With the name of a `ufunc` it is that ufunc's `at`, which computes in `dtype`.
    """
    dtype, lengths = x.dtype if dtype is None else dtype, x.shape[axis : axis + len(indices)]
    source, scalars = assigned.read(value, dtype, x.ndim - len(indices) + max(array.ndim for array in indices))
    settings = ("axis", axis), ("lengths", lengths), ("ufunc", ufunc), ("dtype", dtype)
    _SCATTER.apply((x, source, *indices), settings, None, None, scalars)


def _selected_shape(x: View, indices: Sequence[View], axis: int) -> Shape:
    return (*x.shape[:axis], *chosen_shape(indices), *x.shape[axis + len(indices) :])


def _check_scatter(x: View, value: View | None, *indices: View, axis: int, dtype: DType, **_: Any) -> None:
    assigned.check(value, _selected_shape(x, indices, axis), dtype)


def _scatter_on_host(
    x: NDArray[Any], value: Any, *indices: Any, axis: int, ufunc: str, dtype: DType, scalars: Any = (), **_: Any
) -> None:
    # NumPy visits the indices in the order of their memory, which decides the winner among equal ones.
    key: Any = (*(slice(None),) * axis, *(np.asarray(array, order="C") for array in indices))
    value = assigned.on_host(value, dtype, scalars)
    if not ufunc:
        x[key] = value
        return
    wide = x.astype(dtypes.computed_as(x.dtype), copy=False)
    getattr(np, ufunc).at(wide, key, np.asarray(value, dtypes.computed_as(dtype)))
    if wide is not x:
        x[key] = wide[key]


def _lower_scatter(
    program: Program, _: None, x: View, value: Any, *indices: View, axis: int, ufunc: str, dtype: DType, lengths: Shape
) -> None:
    values = assigned.on_device(program, value, _selected_shape(x, indices, axis), dtype)
    if ufunc and x.dtype in dtypes.HALVES:  # each launch of the reduction would round the sums again
        wide = copies.contiguous(program, x, dtypes.FLOAT32)
        plans.record_scatter(program, wide, axis, indices, values, ufunc)
        copies.copy(program, x, wide)
    else:
        plans.record_scatter(program, x, axis, indices, values, ufunc)


def _check_segment_sum(x: View, ids: View, *, count: int) -> Spec:
    dtypes.require_dtype("x", x.dtype, dtypes.NUMBERS)
    if count < 0:
        raise ValueError(f"count is {count}; expected at least 0")
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"segment_ids has shape {ids.shape}; expected the first axes of {x.shape}, the shape of x")
    return Spec((count, *x.shape[ids.ndim :]), result_dtype("sum", x.dtype))


def _segment_sum_on_host(x: NDArray[Any], ids: NDArray[Any], *, count: int) -> NDArray[Any]:
    """It adds in 64 bits, so a large result is worked out a few columns at a time."""
    shape, width = (count, *x.shape[ids.ndim :]), math.prod(x.shape[ids.ndim :])
    x, ids = x.reshape(ids.size, width), ids.reshape(-1)
    if x.dtype == dtypes.FLOAT32 and x.size >= host.WORTH_COMPILING:
        return _added_float32(x, ids, shape)
    y = np.empty((count, width), result_dtype("sum", x.dtype))
    step = max(_CHUNK // max(count, 1), width // 4, 1)
    for first in range(0, width, step):
        y[:, first : first + step] = _added(x[:, first : first + step], ids, count)
    return y.reshape(shape)


def _added_float32(x: NDArray[Any], ids: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """The float64 sums are rounded where they lie, and the other half of their memory is then given back."""
    y = np.zeros(2 * math.prod(shape), x.dtype)
    sums = y.view(np.float64)
    host.for_each(_add_element if x.shape[1] == 1 else _add_row, len(ids), sums.reshape(-1, x.shape[1]), x, ids)
    for first in range(0, len(sums), _CHUNK):
        y[: len(sums)][first : first + _CHUNK] = sums[first : first + _CHUNK]
    del sums
    y.resize(shape, refcheck=False)
    return y


def _add_element(i: int, sums: Any, x: Any, ids: Any) -> None:
    """With no inner loop, the CPU overlaps more of the cache's misses."""
    sums[ids[i], 0] += x[i, 0]


def _add_row(i: int, sums: Any, x: Any, ids: Any) -> None:
    own, row = sums[ids[i]], x[i]
    for k in range(min(len(own), len(row))):
        own[k] += row[k]


def _added(x: NDArray[Any], ids: NDArray[Any], count: int) -> NDArray[Any]:
    """A chunk of rows at a time, by the quick path that `np.add.at` has for one axis."""
    wide: Any = {"b": np.int64, "i": np.int64, "u": np.uint64, "c": np.complex128}.get(x.dtype.kind, np.float64)
    width = x.shape[1]
    total, step = np.zeros(count * width, wide), max(_CHUNK // width, 1)
    for first in range(0, ids.size, step):
        places = ids[first : first + step].astype(np.intp, copy=False)
        places = places if width == 1 else (places[:, None] * width + np.arange(width)).reshape(-1)
        np.add.at(total, places, x[first : first + step].astype(wide, copy=False).reshape(-1))
    return total.reshape(count, width)


def _lower_segment_sum(program: Program, y: View, x: View, ids: View, *, count: int) -> None:
    total = program.scratch(y.shape, dtypes.FLOAT32) if y.dtype in dtypes.HALVES else y
    copies.fill(program, total)
    slots = program.scratch(ids.shape, plans.slot_dtype(count))
    record_ids(program, slots, ids, count, _BAD_ID)
    if x.size and y.size:
        x = x if x.dtype == y.dtype else copies.contiguous(program, x, y.dtype)
        rows = copies.reshape(program, x, ids.size, *y.shape[1:])
        plans.record_segment_reduce(program, total, rows, slots.reshape(-1), "add")
    if total is not y:
        copies.copy(program, y, total)


def _reduceat_on_host(x: NDArray[Any], indices: NDArray[Any], *, axis: int, ufunc: str, dtype: DType, **_: Any) -> Any:
    x = x.astype(dtypes.computed_as(x.dtype), copy=False)
    return getattr(np, ufunc).reduceat(x, indices.astype(np.intp, copy=False), axis, dtypes.computed_as(dtype))


def _lower_reduceat(program: Program, y: View, x: View, indices: View, *, axis: int, ufunc: str, **_: Any) -> None:
    starts = program.scratch(indices.shape, dtypes.INT64)
    record_ids(program, starts, indices, x.shape[axis], OUT_OF_RANGE)
    if x.size and y.size:
        plans.record_reduceat(program, y, x, starts, axis, ufunc)


_SCATTER = Op(
    "assign",
    ("x", "value?", "indices"),
    _check_scatter,
    _scatter_on_host,
    _lower_scatter,
    updates=("x",),
    check_values=lambda x, value, *indices, lengths, **_: check_range(x, *indices, lengths=lengths),
    sees_shapes=True,
    checks_when_empty=True,
)
_SEGMENT_SUM = Op(
    "segment_sum",
    ("x", "segment_ids"),
    _check_segment_sum,
    _segment_sum_on_host,
    _lower_segment_sum,
    check_values=lambda x, ids, count: check_ids(ids, count, _BAD_ID),
    checks_when_empty=True,
)
REDUCEAT = Op(
    "reduceat",
    ("array", "indices"),
    lambda x, indices, axis, dtype, **_: Spec(with_axis(x.shape, axis, *indices.shape), dtype),
    _reduceat_on_host,
    _lower_reduceat,
    check_values=lambda x, indices, length, **_: check_ids(indices, length, OUT_OF_RANGE),
    checks_when_empty=True,
)
"""`REDUCEAT(array, indices, axis=, length=, ufunc=, dtype=)`, where `length` is that of `axis`."""
