"""Indexing, gathering and joining the rows of quantized arrays. No value changes, and no code is decoded in vain."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays import gathers, joining
from numbakern.base.dtypes import FLOAT32
from numbakern.call.creation import asnumpy
from numbakern.call.op import CAST
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.op import dequantize
from numbakern.quantization.scheme import Parts, Scheme
from numbakern.runtime.array import Array


def rows(q: QuantizedArray, key: Any, stream: Any = None) -> QuantizedArray:
    """`q[key]`. An integer or a slice gives a view, unless it cuts through groups of several rows."""
    if q.ndim < 2 or isinstance(key, tuple | bool) or key is Ellipsis:
        raise IndexError(f"the index is {key!r}, of {q._scheme}; expected one index, for the first of two axes or more")
    if key is None:
        shape, parts = (1, *q.shape), Parts(*(None if part is None else part[None] for part in q._parts))
        return QuantizedArray._assemble(replace(q._scheme, shape=shape), parts, q.column_order)
    if isinstance(key, slice) and (kept := _whole_groups(q, key)) is not None:
        return kept
    if not isinstance(key, slice | int | np.integer):
        key = gathers.as_indices(key)
    q = _grouped_within(q, 0)

    def pick(part: Any) -> Any:
        if isinstance(key, slice | int | np.integer):
            return part[key, ...]
        if isinstance(part, Array):
            return gathers.take(part, key, 0, stream=stream)
        return part.take(asnumpy(key), 0)  # or else the whole table would be sent to the GPU

    parts = Parts(*(None if part is None else pick(part) for part in q._parts._replace(global_scale=None)))
    shape = (*parts.codes.shape[:-1], q.shape[-1])
    if (scale := q.global_scale) is not None:
        parts = parts._replace(global_scale=pick(scale) if q.ndim > 2 else np.broadcast_to(scale, shape[:-2]))
    return QuantizedArray._assemble(replace(q._scheme, shape=shape), parts, q.column_order)


def _whole_groups(q: QuantizedArray, key: slice) -> QuantizedArray | None:
    """A slice that keeps one scale for the whole tensor, or a matrix's blocks."""
    (start, stop, step), height = key.indices(len(q)), q._scheme.group[0]
    if q.group_size == "tensor" and range(start, stop, step):
        groups = slice(None)
    elif q.ndim == 2 and height > 1 and step == 1 and start < stop and not start % height:
        groups = slice(start // height, -(-stop // height))
    else:
        return None
    codes, zeros = q.codes[key], None if q._parts.zeros is None else q._parts.zeros[groups]
    parts = q._parts._replace(codes=codes, scales=q.scales[groups], zeros=zeros)
    return QuantizedArray._assemble(q._scheme.with_rows(len(codes)), parts, q.column_order)


def _grouped_within(q: QuantizedArray, axis: int) -> QuantizedArray:
    """The same values, with scales repeated so that no group spans two entries of `axis`."""
    size = q.group_size
    if size != "tensor" and not (isinstance(size, tuple) and axis == q.ndim - 2):
        return q
    scheme = replace(q._scheme, group_size=size[1] if isinstance(size, tuple) else "row")

    def repeated(part: Any) -> Any:
        if size == "tensor":
            return np.broadcast_to(part, scheme.specs.scales.shape)
        return np.repeat(part, q._scheme.group[0], -2)[..., : q.shape[-2], :]

    zeros = None if q._parts.zeros is None else repeated(q._parts.zeros)
    return QuantizedArray._assemble(scheme, q._parts._replace(scales=repeated(q.scales), zeros=zeros), q.column_order)


def _take(q: QuantizedArray, indices: Any, axis: int | None, fill_value: Any, out: Any, stream: Any) -> Any:
    if axis is None or normalize_axis_index(axis, q.ndim) or q.ndim < 2:
        raise ValueError(
            f"axis is {axis}, of {q._scheme}; expected 0, with rows to take. nk.dequantize gives its values"
        )
    if fill_value is not None:
        raise ValueError(f"fill_value is {fill_value!r}; expected None for a QuantizedArray")
    values = dequantize(rows(q, gathers.as_indices(indices), stream), stream=stream)
    return values if out is None else CAST(values, dtype=FLOAT32, out=out, stream=stream)


def _concatenate(arrays: Sequence[Any], axis: int | None, dtype: Any, out: Any, stream: Any) -> QuantizedArray:
    if dtype is not None or out is not None:
        raise TypeError("dtype or out is given; expected neither for quantized arrays, whose format is kept")
    for number, q in enumerate(arrays):
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"arrays[{number}] is {type(q).__name__}; expected a QuantizedArray, as arrays[0] is")
    first = arrays[0]
    if axis is None or (axis := normalize_axis_index(axis, first.ndim)) == first.ndim - 1:
        raise ValueError(f"axis is {axis}, of {first._scheme}; expected any but the last, along which codes are packed")
    for number, q in enumerate(arrays):
        _check_joinable(f"arrays[{number}]", q, first, axis)

    # Find one scheme for them all
    height = first.group_size[0] if isinstance(first.group_size, tuple) else 0
    keeps_blocks = height and all(q.group_size == first.group_size for q in arrays)
    if not (keeps_blocks and not any(q.shape[-2] % height for q in arrays[:-1])):
        arrays = [_grouped_within(q, axis) for q in arrays]
    if len({q._scheme.format for q in arrays}) > 1:
        arrays = list(map(_with_zero_points, arrays))
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in arrays), *first.shape[axis + 1 :])
    scheme = Scheme(arrays[0]._scheme.format, shape, arrays[0].group_size)

    def join(*pieces: Any) -> Any:
        if pieces[0] is None or pieces[0].ndim <= axis:
            return pieces[0]
        on_host = all(isinstance(piece, np.ndarray) for piece in pieces)
        return np.concatenate(pieces, axis) if on_host else joining.concatenate(pieces, axis, stream=stream)

    return QuantizedArray._assemble(scheme, Parts(*map(join, *(q._parts for q in arrays))), first.column_order)


def _check_joinable(name: str, q: QuantizedArray, first: QuantizedArray, axis: int) -> None:
    def described(each: QuantizedArray) -> tuple[Any, ...]:
        group = each._scheme.group[1], None if axis == each.ndim - 2 else _grouped_within(each, axis)._scheme.group[0]
        return each.format, group, each.shape[:axis], each.shape[axis + 1 :]

    if q.ndim != first.ndim or described(q) != described(first):
        raise ValueError(f"{name} is {q._scheme}; expected {first._scheme}, but for axis {axis}")
    for shared in ("column_order", *["global_scale"] * (axis == q.ndim - 2)):
        ours, theirs = getattr(q, shared), getattr(first, shared)
        if ours is not theirs and (
            ours is None or theirs is None or not np.array_equal(asnumpy(ours), asnumpy(theirs))
        ):
            raise ValueError(
                f"{name} has another {shared} than arrays[0]; expected the same, as one matrix has only one"
            )


def _with_zero_points(q: QuantizedArray) -> QuantizedArray:
    scheme = replace(q._scheme, format=FORMATS[q.format])
    return QuantizedArray._assemble(scheme, q._parts._replace(zeros=q.zeros), q.column_order)


gathers.CONTAINERS[QuantizedArray], joining.CONTAINERS[QuantizedArray] = _take, _concatenate
QuantizedArray._rows = rows
