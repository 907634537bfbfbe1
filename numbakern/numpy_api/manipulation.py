"""NumPy's functions that join, repeat, shift and pad arrays, and those that copy into one."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakern.arrays.joining import concatenate
from numbakern.arrays.protocols import implements
from numbakern.arrays.ranges import arange, diagonal_of
from numbakern.base.axes import as_integer, as_number
from numbakern.base.integers import as_shape, ceil_div
from numbakern.call.creation import asnumpy, empty, require_cast, resident, zeros
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt

_ABSENT = inspect.signature(np.diff).parameters["prepend"].default


def _along(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _with_rank(x: Array, rank: int) -> Any:
    """With leading axes of length 1, up to `rank` axes."""
    return x[(*(None,) * (rank - x.ndim), ...)]


def _concatenate(
    arrays: Sequence[Any], axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    if out is not None and dtype is not None:
        raise TypeError("out and dtype are both given; expected at most one")
    if casting != "same_kind":
        arrays = resident(*arrays)
        dtype = np.result_type(*(arrays if out is None else [out]) if dtype is None else [dtype])
        for number, x in enumerate(arrays):
            require_cast(f"arrays[{number}]", x.dtype, dtype, casting)
        arrays = [x.astype(dtype, copy=False) for x in arrays]
    return concatenate(arrays, axis, dtype=dtype, out=out)


def _stack(arrays: Sequence[Any], axis: int = 0, **keywords: Any) -> Any:
    arrays = resident(*arrays)
    for number, x in enumerate(arrays):
        if x.shape != arrays[0].shape:
            raise ValueError(f"arrays[{number}] has shape {x.shape}; expected {arrays[0].shape}, that of the first")
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    return _concatenate([x[(slice(None),) * axis + (None,)] for x in arrays], axis, **keywords)


def _stacking(shaped: Callable[[Any], Any], axis: int) -> Callable[..., Any]:
    """Joins along `axis`, or along the last one that the `shaped` arrays have."""

    def stack(arrays: Sequence[Any], **keywords: Any) -> Any:
        arrays = list(map(shaped, resident(*arrays)))
        return _concatenate(arrays, min(axis, arrays[0].ndim - 1), **keywords)

    return stack


def _block(arrays: Any) -> Any:
    def rank(tree: Any) -> int:
        return max(map(rank, tree), default=0) if type(tree) is list else np.ndim(tree)

    def depth(tree: Any) -> int:
        if type(tree) is tuple:
            raise TypeError("arrays holds a tuple; expected only lists, to arrange the blocks")
        depths = set(map(depth, tree)) if type(tree) is list else {-1}
        if len(depths) != 1:
            raise ValueError("arrays holds an empty list, or lists of unequal depth; expected blocks of one depth")
        return depths.pop() + 1

    def join(tree: list[Any], level: int) -> Any:
        blocks = resident(*(tree if level == 1 else (join(each, level - 1) for each in tree)))
        return concatenate([_with_rank(x, ndim) for x in blocks], -level)

    levels = depth(arrays)
    ndim = max(levels, rank(arrays))
    return join(arrays, levels) if levels else arrays.copy()


def _tile(x: Any, reps: Any) -> Any:
    (x,), reps = resident(x), as_shape(reps)
    x = _with_rank(x, len(reps))
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, x.shape, strict=True))
    repeated = np.broadcast_to(x[(*(None, slice(None)) * x.ndim, ...)], [n for pair in pairs for n in pair])
    return repeated.copy().reshape([count * length for count, length in pairs])


def _resize(x: Array, shape: Any) -> Any:
    size = math.prod(shape := as_shape(shape))
    if min(shape, default=0) < 0 or not x.size:
        return zeros(shape, x.dtype, device=x.device)
    return _tile(x.reshape(-1), ceil_div(size, x.size))[:size].reshape(shape)


def _roll(x: Array, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(x.reshape(-1), shift, 0).reshape(x.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, x.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError(f"shift is {shift!r}; expected an integer or a sequence of them")
    shifts = [0] * x.ndim
    for by, each in pairs:
        shifts[each] = (shifts[each] + int(by)) % (x.shape[each] or 1)
    y, whole = empty(x.shape, x.dtype, device=x.device), slice(None)
    moves = [
        [(slice(by, None), slice(-by)), (slice(by), slice(-by, None))] if by else [(whole, whole)] for by in shifts
    ]
    for corner in itertools.product(*moves):
        y[*(target for target, _ in corner), ...] = x[*(source for _, source in corner), ...]
    return y


def _fft_shifting(sign: int) -> Callable[..., Any]:
    def shift(x: Array, axes: Any = None) -> Any:
        axes = range(x.ndim) if axes is None else as_shape(axes)
        return _roll(x, [sign * (x.shape[axis] // 2) for axis in axes], tuple(axes))

    return shift


def _mirrored(index: Any, period: int, last: int) -> Any:
    index = index % period
    return np.minimum(index, last - index)


_PAD_SOURCES: dict[str, Callable[[Any, int], Any]] = {
    "wrap": lambda index, n: index % n,
    "symmetric": lambda index, n: _mirrored(index, 2 * n, 2 * n - 1),
    "reflect": lambda index, n: _mirrored(index, max(2 * n - 2, 1), 2 * n - 2),
}
"""The position that a mode copies to each `index` outside an axis of length `n`."""


def _pad(x: Array, pad_width: Any, mode: Any = "constant", **settings: Any) -> Any:
    """The modes that only copy. Each axis in turn pads all that the earlier ones filled, as in NumPy."""
    values = settings.pop("constant_values", 0) if mode == "constant" else 0
    if mode in ("reflect", "symmetric") and settings.get("reflect_type") == "even":
        settings = {}
    if settings or mode not in ("constant", "edge", "empty", *_PAD_SOURCES):
        return NotImplemented
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    if (pad_width := np.asarray(pad_width)).dtype.kind not in "iu":
        raise TypeError(f"pad_width has dtype {pad_width.dtype}; expected integers")
    if (pad_width < 0).any():
        raise ValueError(f"pad_width is {pad_width.tolist()}; expected no negative width")
    widths, values = np.broadcast_to(pad_width, (x.ndim, 2)).tolist(), np.broadcast_to(values, (x.ndim, 2))
    y = empty([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], x.dtype, device=x.device)
    inner = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    y[*inner, ...] = x
    for axis, (n, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if mode == "empty" or not before + after:
            continue
        if not n and mode != "constant":
            raise ValueError(f"axis {axis} is empty; expected elements for mode {mode!r} to copy")
        band = y[*(slice(None),) * (axis + 1), *inner[axis + 1 :]]
        filled = _along(band, axis, before, before + n)
        for side, (start, stop) in enumerate([(-before, 0), (n, n + after)]):
            if mode == "constant":
                source = values[axis, side]
            elif mode == "edge":
                source = _along(filled, axis, *((-1, None) if side else (0, 1))).copy()
            elif (count := stop - start) < n:  # one image of the axis is enough, and a view shows it
                image, skip = filled if mode == "wrap" else np.flip(filled, axis), int(mode == "reflect")
                first = skip if side else n - skip - count
                source = _along(image, axis, first, first + count).copy()
            else:
                source = filled.take(_PAD_SOURCES[mode](arange(start, stop, device=x.device), n), axis)
            _along(band, axis, before + start, before + stop)[...] = source
    return y


def _diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = _ABSENT, append: Any = _ABSENT) -> Any:
    if as_integer("n", n) < 0:
        raise ValueError(f"n is {n}; expected an order that is not negative")
    if not n:
        return x
    parts = [part for part in (prepend, x, append) if part is not _ABSENT]
    shape = np.shape(x)
    if not shape:
        raise ValueError("a is a scalar; expected an array with at least one axis")
    axis = normalize_axis_index(axis, len(shape))
    edge = (*shape[:axis], 1, *shape[axis + 1 :])
    parts = [part if part.ndim else np.broadcast_to(part, edge) for part in resident(*parts)]
    x = concatenate(parts, axis) if len(parts) > 1 else parts[0]
    for _ in range(n):
        x = (np.not_equal if x.dtype == bool else np.subtract)(_along(x, axis, 1, None), _along(x, axis, None, -1))
    return x


def _one_axis(x: Array, axis: int | None) -> tuple[Array, int]:
    return (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def _delete(x: Any, obj: Any, axis: int | None = None) -> Any:
    x, axis = _one_axis(resident(x, obj if isinstance(obj, Array) else x)[0], axis)
    positions = range(x.shape[axis])
    if isinstance(obj, slice | int | np.integer) and not isinstance(obj, bool):
        if not isinstance(obj, slice):
            obj = slice(positions[obj], positions[obj] + 1)
        if (gone := positions[obj]).step == 1:
            return concatenate([_along(x, axis, 0, gone.start), _along(x, axis, gone.start + len(gone), None)], axis)
    return x.take(np.delete(np.arange(len(positions)), asnumpy(obj) if isinstance(obj, Array) else obj), axis)


def _insert(x: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    """At one position. NumPy has other rules for several."""
    if not isinstance(obj := as_number(obj), int | np.integer) or isinstance(obj, bool):
        return NotImplemented
    x, axis = _one_axis(resident(x, values if isinstance(values, Array) else x)[0], axis)
    if not -x.shape[axis] <= obj <= x.shape[axis]:
        raise IndexError(f"index {obj} is out of bounds for axis {axis} with size {x.shape[axis]}")
    values = np.moveaxis(_with_rank(resident(x, values, dtype=x.dtype)[1].astype(x.dtype, copy=False), x.ndim), 0, axis)
    values = np.broadcast_to(values, (*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :]))
    return concatenate([_along(x, axis, None, int(obj)), values, _along(x, axis, int(obj), None)], axis)


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Array):
        src, where = (asnumpy(x) if isinstance(x, Array) else x for x in (src, where))
        np.copyto(dst, src, casting, where)
        return
    if type(src) in (int, float, complex):  # a Python number has no dtype, and NumPy has rules for each kind
        np.copyto(np.empty((), dst.dtype), src, casting)
    else:
        require_cast("src", adopt("src", src).dtype, dst.dtype, casting)
    if where is True:
        dst[...] = src
    else:
        identity: Any = np.absolute if dst.dtype == bool else np.positive
        identity(resident(dst, src, dtype=dst.dtype)[1].astype(dst.dtype, copy=False), out=dst, where=where)


def _fill_diagonal(x: Array, val: Any, wrap: bool = False) -> None:
    """With `wrap`, a tall matrix has a diagonal in each block of rows."""
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"a has shape {x.shape}; expected a matrix, or more axes of one length")
    values = resident(x, val, dtype=x.dtype)[1]
    blocks = [x[start:] for start in range(0, len(x), x.shape[1] + 1)] if wrap and x.ndim == 2 else [x]
    diagonals = list(map(diagonal_of, blocks))
    if values.size and diagonals:
        ends = list(itertools.accumulate(map(len, diagonals), initial=0))
        values = _resize(values, ends[-1])
        for diagonal, start in zip(diagonals, ends, strict=False):
            diagonal[...] = values[start : start + len(diagonal)]


implements(np.concatenate, _concatenate)
implements(np.stack, _stack)
implements(np.vstack, _stacking(lambda x: _with_rank(x, 2), 0))
implements(np.hstack, _stacking(lambda x: _with_rank(x, 1), 1))
implements(np.dstack, _stacking(np.atleast_3d, 2))
implements(np.column_stack, _stacking(lambda x: x if x.ndim > 1 else _with_rank(x, 2).T, 1))
implements(np.block, _block)
implements(np.append, lambda x, values, axis=None: concatenate(resident(x, values), axis))
implements(np.delete, _delete)
implements(np.insert, _insert)
implements(np.tile, _tile)
implements(np.resize, _resize)
implements(np.roll, _roll)
implements(np.fft.fftshift, _fft_shifting(1))
implements(np.fft.ifftshift, _fft_shifting(-1))
implements(np.pad, _pad)
implements(np.diff, _diff)
implements(np.copyto, _copyto)
implements(np.fill_diagonal, _fill_diagonal)
