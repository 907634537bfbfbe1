"""The arithmetic of views, with NumPy's meanings. Strides and offsets are in bytes."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

Shape = tuple[int, ...]

REMEMBERED = 512
"""Answers that are kept by a function of layouts, since working one out takes as long as a launch."""

_BASIC = (slice, int, type(None), type(Ellipsis), np.integer)


def dense(shape: Shape, itemsize: int) -> Shape:
    """The strides of a C-contiguous array."""
    strides: Shape = ()
    for extent in shape[::-1]:
        strides = (itemsize, *strides)
        itemsize *= extent or 1
    return strides


def is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= extent
    return True


def span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The offsets of a view's lowest byte, and of the one past its highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + itemsize


def merged(shape: Shape, *strides: Shape) -> tuple[Shape, list[Shape]]:
    """Drop axes of length 1, and join neighbours that are one run in every set of strides."""
    axes: list[list[int]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1:] == [step * extent for step in steps]:
            axes[-1] = [axes[-1][0] * extent, *steps]
        else:
            axes.append([extent, *steps])
    return tuple(axis[0] for axis in axes), [tuple(axis[1 + i] for axis in axes) for i in range(len(strides))]


def chunks(shape: Shape, itemsize: int, nbytes: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Cut an array that has an axis into runs of its C order, of at most `nbytes`: each one's offset and index."""
    strides = dense(shape, itemsize)
    axis = next(axis for axis, stride in enumerate(strides) if stride <= nbytes)
    count = nbytes // strides[axis]
    for index in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], count)):
        yield sum(map(operator.mul, index, strides)), (*index[:-1], slice(index[-1], index[-1] + count))


def complete(shape: Shape, size: int) -> Shape:
    """`shape` with its -1 worked out, if it holds `size` elements."""
    full = shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        place = shape.index(-1)
        full = (*shape[:place], size // known, *shape[place + 1 :])
    if math.prod(full) != size or (full and min(full) < 0):
        raise ValueError(f"shape is {shape}; expected one that holds {size} elements")
    return full


@functools.lru_cache(REMEMBERED)
def reshaped(shape: Shape, strides: Shape, itemsize: int, wanted: Shape) -> tuple[Shape, Shape] | None:
    """The shape and strides that show the same elements in the shape `wanted`, or None if that takes a copy."""
    target = complete(wanted, math.prod(shape))
    if is_dense(shape, strides, itemsize):
        return target, dense(target, itemsize)
    extents, (steps,) = merged(shape, strides)
    runs = list(zip(extents, steps, strict=True))
    result, left, step = [], 1, itemsize
    for extent in reversed(target):
        if left == 1 and extent != 1:
            left, step = runs.pop()
        if left % extent:
            return None
        result.append(step)
        left, step = left // extent, step * extent
    return target, tuple(reversed(result))


@functools.lru_cache(REMEMBERED)
def permuted(shape: Shape, strides: Shape, *axes: int) -> tuple[Shape, Shape]:
    """The shape and strides with the axes in the given order."""
    order = normalize_axis_tuple(axes, len(shape), "axes")
    if len(order) != len(shape):
        raise ValueError(f"axes is {order}; expected an order for all {len(shape)} axes")
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@functools.lru_cache(REMEMBERED)
def swapped(shape: Shape, strides: Shape, axis1: int, axis2: int) -> tuple[Shape, Shape]:
    """The same, with two axes swapped."""
    order = list(range(len(shape)))
    first, second = normalize_axis_index(axis1, len(shape)), normalize_axis_index(axis2, len(shape))
    order[first], order[second] = second, first
    return permuted(shape, strides, *order)


def broadcast(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides that repeat a view to the shape `target`, or None if it does not broadcast."""
    added = len(target) - len(shape)
    if added < 0 or any(extent not in (1, want) for extent, want in zip(shape, target[added:], strict=True)):
        return None
    return (0,) * added + tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))


def is_basic(key: Sequence[Any]) -> bool:
    """Whether an index gives a view: it has only integers, slices, `None` and `...`."""
    for item in key:  # noqa: SIM110 (a generator takes twice as long)
        if type(item) is bool or not isinstance(item, _BASIC):
            return False
    return True


def indexed(shape: Shape, strides: Shape, key: Sequence[Any]) -> tuple[int, Shape, Shape]:
    """The offset, shape and strides that a basic index selects."""
    offset, axis, rank = 0, 0, len(shape)
    extents: Shape = ()
    steps: Shape = ()
    for item in key:
        if item is None:
            extents += (1,)
            steps += (0,)
        elif item is Ellipsis:
            end = axis + rank - len(key) + key.count(None) + 1
            if end < axis or key.count(Ellipsis) > 1:
                raise _misfit(key, shape)
            extents, steps, axis = extents + shape[axis:end], steps + strides[axis:end], end
        elif axis == rank:
            raise _misfit(key, shape)
        elif type(item) is slice:
            start, stop, step = item.indices(shape[axis])
            if (count := -((start - stop) // step)) <= 0:
                start, count, step = 0, 0, 1
            offset += start * strides[axis]
            extents += (count,)
            steps += (step * strides[axis],)
            axis += 1
        else:
            extent = shape[axis]
            if not -extent <= item < extent:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {extent}")
            offset += operator.index(item) % extent * strides[axis]
            axis += 1
    return offset, extents + shape[axis:], steps + strides[axis:]


def _misfit(key: Sequence[Any], shape: Shape) -> IndexError:
    return IndexError(f"the index {tuple(key)} does not fit an array of shape {shape}")


def repeats(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements surely share memory, as in a broadcast or a sliding window."""
    low, high = span(shape, strides, itemsize)
    return math.prod(shape) * itemsize > high - low or any(n > 1 and not s for n, s in zip(shape, strides, strict=True))
