"""NumPy's advanced indexing: reading and writing an `Array` through masks and arrays of integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.arrays.compaction.op import assign_masked, compress, nonzero
from numbakern.arrays.gathers import as_indices, gather
from numbakern.arrays.scatter.op import scatter
from numbakern.base import dtypes, options
from numbakern.runtime.array import Array, register
from numbakern.runtime.importing import Operand, adopt


class _NoIndexError(IndexError, TypeError):
    """Something that cannot index. It is what NumPy raises, and what our other checks do."""


class Selection(NamedTuple):
    """An index in normal form: `view[:, ..., :, *arrays]`, with the first of the arrays on `axis`."""

    view: Array
    axis: int
    arrays: list[Operand]
    """Integers, and masks of at least one axis."""

    @property
    def one_mask(self) -> bool:
        return len(self.arrays) == 1 and _is_mask(self.arrays[0])

    def integers(self) -> list[Operand]:
        """An array for each indexed axis. For a mask on the device, this waits."""
        return [each for array in self.arrays for each in (nonzero(array) if _is_mask(array) else [array])]


def _read_item(item: Any) -> Any:
    """An item of an index as a basic one, an array of integers, or a mask."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if hasattr(item, "__index__") and not hasattr(item, "shape") and not isinstance(item, bool):
        return item.__index__()
    try:
        array = adopt("the index", item)
        if array.dtype != dtypes.BOOL:
            array = as_indices(item if isinstance(item, list | tuple) else array)
    except TypeError as error:
        raise _NoIndexError(*error.args) from None
    return int(array) if isinstance(array, np.ndarray) and not array.ndim and not _is_mask(array) else array


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray | Array) and item.dtype == dtypes.BOOL


def select(x: Array, key: Sequence[Any]) -> Selection:
    """The basic items make a view, and the arrays then index its axes."""
    items = [_read_item(item) for item in key]
    widths = [item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis) for item in items]
    basic: list[Any] = []
    arrays: list[Operand] = []
    axes: list[int] = []
    advanced: list[tuple[int, int]] = []  # for each array and integer, its number and its place in the view
    axis = 0
    for number, (item, width) in enumerate(zip(items, widths, strict=True)):
        if isinstance(item, int | np.ndarray | Array):
            advanced.append((number, axis))
        if isinstance(item, np.ndarray | Array):
            arrays.append(item if width else item[None])  # a mask with no axes indexes a new one
            basic += [slice(None)] * width or [None]
            axes += range(axis, axis + max(width, 1))
            axis += max(width, 1)
        else:
            basic.append(item)
            axis += x.ndim - sum(widths) if item is Ellipsis else not isinstance(item, int)
    view = x._indexed(tuple(basic))
    if not arrays:
        return Selection(view, 0, [])

    # Arrays that stand together keep their place. If anything parts them, their axes come first.
    start = axis = advanced[0][1] if advanced[-1][0] - advanced[0][0] == len(advanced) - 1 else 0
    kept = [each for each in range(view.ndim) if each not in axes]
    view = view._permuted([*kept[:start], *axes, *kept[start:]])
    for array in arrays:
        if _is_mask(array) and (covered := view.shape[axis : axis + array.ndim]) != array.shape:
            if any(own not in (0, n) for own, n in zip(array.shape, covered, strict=True)):
                raise IndexError(f"a mask has shape {array.shape}; expected {covered}")
            view = view._indexed((slice(None),) * axis + tuple(map(slice, array.shape)))  # an empty axis fits any
        axis += array.ndim if _is_mask(array) else 1
    return Selection(view, start, arrays)


def _gather(self: Array, key: Sequence[Any]) -> Array:
    if len(key) == 1 and type(index := key[0]) is Array and index.shape and self.shape:  # the usual calls
        if index.dtype.kind == "i":
            return gather(self, 0, index)
        if index.dtype.kind == "b" and index.shape == self.shape:
            return compress(self, index)
    view, axis, arrays = selection = select(self, key)
    if not arrays:
        return view.copy()
    if selection.one_mask and arrays[0].ndim == view.ndim:
        return compress(view, arrays[0])
    # A scalar, as from `argmax`, gives a view as in NumPy, or a write to it would be lost. That needs its value.
    scalars = all(isinstance(array, Array) and array._is_scalar for array in arrays)
    is_view, recording = scalars and view.ndim > len(arrays), options.current.get().capture
    if is_view and recording is None:
        return view[(*(slice(None),) * axis, *map(int, arrays))]
    result = gather(view, axis, *selection.integers())
    if is_view:
        recording.in_place_of_views[result._storage] = self._storage
    return result


def _scatter(self: Array, key: Sequence[Any], value: Any) -> None:
    view, axis, arrays = selection = select(self, key)
    if not arrays:
        view[...] = value
    elif selection.one_mask:
        assign_masked(view, axis, arrays[0], value)
    else:
        scatter(view, axis, selection.integers(), value)
        recording = options.current.get().capture
        saves = recording and type(value) is Array and value._storage in recording.unsaved
        if saves and recording.in_place_of_views[value._storage] is self._storage:  # as in `x[i] += 1`
            recording.unsaved.remove(value._storage)


register(_gather=_gather, _scatter=_scatter)
