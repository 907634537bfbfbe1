"""NumPy's functions that find elements, and those that pick or repeat them."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays.binning.op import REPEAT, SEARCHSORTED
from numbakern.arrays.compaction.op import coordinates, nonzero
from numbakern.arrays.gathers import OutOfRangeError, as_indices, refuse, take
from numbakern.arrays.lending import needs_host
from numbakern.arrays.protocols import implements
from numbakern.base.dtypes import BOOL, require_dtype
from numbakern.base.integers import as_shape
from numbakern.call.creation import asnumpy, full, resident
from numbakern.call.op import CAST
from numbakern.call.runtime_scalars import SCALARS
from numbakern.runtime.array import Array
from numbakern.runtime.backends import backend
from numbakern.runtime.importing import Operand, adopt


def _nonzero(a: Array) -> tuple[Array, ...]:
    if not a.ndim:
        raise ValueError("a has no axes; expected at least one, as np.atleast_1d gives")
    return nonzero(a)


def _compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    mask = adopt("condition", condition).astype(bool, copy=False)
    a = resident(a, mask if isinstance(mask, Array) else 0)[0]
    if mask.ndim != 1:
        raise ValueError(f"condition has shape {mask.shape}; expected one axis")
    a, axis = (a.reshape(-1), 0) if axis is None or not a.ndim else (a, normalize_axis_index(axis, a.ndim))
    length = min(a.shape[axis], len(mask))
    if length < len(mask) and mask[length:].any():
        raise OutOfRangeError(f"condition selects beyond the end of an axis with size {length}")
    before = (slice(None),) * axis
    chosen = a[(*before, slice(length))][(*before, mask[:length])]
    return chosen if out is None else CAST(chosen, dtype=chosen.dtype, out=out)


def in_mode(indices: Any, length: int, mode: Any) -> Operand:
    """Indices that are out of range, wrapped or clipped if NumPy's `mode` says so."""
    flags = adopt("indices", indices)
    indices = flags.view(np.uint8) if flags.dtype == np.bool_ else as_indices(indices)
    mode = {0: "clip", 1: "wrap", 2: "raise", None: "raise"}.get(mode, mode)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode is {mode!r}; expected 'raise', 'wrap' or 'clip'")
    if mode == "raise" or not length:
        return indices
    indices = indices.astype(np.int64, copy=False)
    return adopt("indices", indices % length if mode == "wrap" else np.minimum(np.maximum(indices, 0), length - 1))


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    if mode != "raise" or adopt("indices", indices).dtype == np.bool_:
        shape = np.shape(a)
        indices = in_mode(indices, np.size(a) if axis is None else shape[normalize_axis_index(axis, len(shape))], mode)
    return take(a, indices, axis, out=out)


def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a, v, *order = resident(a, v, *(() if sorter is None else (sorter,)))
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}; expected 'left' or 'right'")
    if a.ndim != 1 or (order and order[0].shape != a.shape):
        raise ValueError(f"a has shape {a.shape}; expected one axis, and a sorter of the same shape")
    return SEARCHSORTED(take(a, order[0]) if order else a, v, side=side)


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = adopt("bins", bins), "left" if right else "right"
    if "c" in (adopt("x", x).dtype.kind, edges.dtype.kind):
        raise TypeError("x or bins is complex; expected real numbers")
    if edges.ndim != 1 or len(edges) < 2:
        return _searchsorted(edges, x, side)
    falling = edges[0] > edges[-1]
    edges = np.where(falling, edges[::-1], edges)
    refuse(edges[1:] < edges[:-1], "bins must be monotonically increasing or decreasing")
    found = _searchsorted(edges, x, side)
    if isinstance(falling, Array) or falling:  # `len(edges) - found` if they fall, in place and with no wait
        found *= 1 - 2 * falling
        found += len(edges) * falling
    return found


def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, counts = resident(a, repeats)[0] if isinstance(repeats, Array) else a, adopt("repeats", repeats)
    a, axis = (a.reshape(-1), 0) if axis is None or not a.ndim else (a, normalize_axis_index(axis, a.ndim))
    if hasattr(repeats, "dtype") and counts.ndim and counts.dtype.kind not in "biu":
        raise TypeError(f"repeats has dtype {counts.dtype}; expected integers")
    if counts.shape not in ((), (1,), (a.shape[axis],)):
        raise ValueError(f"repeats has shape {counts.shape}; expected one number, or {a.shape[axis]}")
    counts = counts.astype(np.int64, copy=False)
    if (least := int(counts.min()) if a.shape[axis] else 0) < 0:
        raise ValueError(f"repeats holds {least}; expected no negative number")
    if counts.size == 1:
        return REPEAT(a, None, None, axis=axis, length=least * a.shape[axis])
    ends = None if backend() == "numpy" else np.cumsum(counts)
    return REPEAT(a, counts, ends, axis=axis, length=int(counts.sum()))


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [x if isinstance(x, (Array, *SCALARS)) else np.asarray(x) for x in (*choicelist, default)]
    if needs_host(tuple(choices), {}):
        choices = [asnumpy(x) if isinstance(x, Array) else x for x in choices]
        return np.select([asnumpy(x) for x in condlist], choices[:-1], choices[-1])
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"condlist has {len(condlist)} conditions; expected at least one, and one for each choice")
    dtype, arrays = np.result_type(*choices), resident(*condlist, *(x for x in choices if isinstance(x, Array)))
    shape = np.broadcast_shapes(*map(np.shape, (*arrays, *choices)))
    chosen: Any = full(shape, choices.pop(), dtype, device=arrays[0].device)
    for condition, choice in reversed(list(zip(arrays, choices, strict=False))):
        require_dtype("a condition", condition.dtype, (BOOL,))
        np.copyto(chosen, choice, where=condition)
    return chosen


def _unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    if order != "C" or not (shape := as_shape(shape)):
        return NotImplemented
    places = as_indices(indices).astype(np.int64, copy=len(shape) == 1)  # with one axis it is the result
    refuse((places < 0) | (places >= math.prod(shape)), f"an index is out of bounds for the shape {shape}")
    return unravelled(shape, places)


def unravelled(shape: tuple[int, ...], places: Operand) -> tuple[Any, ...]:
    """The index of flat positions. One that is out of range is so on the first axis."""
    key: list[Any] = [places.astype(np.int64, copy=False)]
    for extent in reversed(shape[1:]):
        key[:1] = divmod(key[0], max(extent, 1))
    return tuple(key)


implements(np.nonzero, _nonzero)
implements(np.flatnonzero, lambda a: coordinates(a.reshape(-1))[0])
implements(np.argwhere, lambda a: coordinates(a).T)
implements(np.compress, _compress)
implements(np.extract, lambda condition, arr: _compress(np.ravel(condition), np.ravel(arr)))
implements(np.take, _take)
implements(np.searchsorted, _searchsorted)
implements(np.digitize, _digitize)
implements(np.repeat, _repeat)
implements(np.select, _select)
implements(np.unravel_index, _unravel_index)
