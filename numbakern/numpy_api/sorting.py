"""NumPy's sorts, and the order statistics: medians, quantiles and percentiles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakern.arrays.gathers import refuse, take, take_along_axis
from numbakern.arrays.protocols import implements
from numbakern.arrays.sort.op import GROUP, LEXSORT, PARTITION, argsort, sort
from numbakern.base import dtypes, options
from numbakern.base.axes import as_axis_or_none
from numbakern.call.creation import asnumpy, full, resident
from numbakern.call.op import CAST
from numbakern.runtime.array import Array
from numbakern.runtime.backends import HOST
from numbakern.runtime.importing import adopt

_HOST_BLOCK = 1 << 16
_MOST_PIVOTS = 8
"""A partition about more positions is a sort."""


def _sorting(op: Callable[..., Any]) -> Callable[..., Any]:
    def ordered(a: Array, axis: Any = -1, kind: Any = None, stable: Any = None, descending: Any = False) -> Any:
        if kind is not None:  # every kind is stable, so NumPy only checks it
            np.empty(0).sort(kind=kind, stable=stable)
        return op(a[None] if op is argsort and not a.ndim else a, axis, descending=descending)

    return ordered


def _partition(positions: bool, a: Any, kth: Any, axis: Any = -1) -> Any:
    """The elements below the k-th, those equal to it and those above it each keep their order, on every back end."""
    (a,), axis, kth = resident(a), as_axis_or_none(axis), asnumpy(kth)
    dtypes.require_dtype("kth", kth.dtype, dtypes.INTEGERS)
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    length = a.shape[axis]
    if kth.ndim > 1 or (a.size and ((kth < -length) | (kth >= length)).any()):
        raise ValueError(f"kth is {kth}; expected positions in an axis with size {length}")
    if not (a.size and 0 < kth.size <= _MOST_PIVOTS) or a.dtype.kind == "c":
        return (argsort if positions else sort)(a, axis)
    ranks, x = sorted({k % length for k in kth.reshape(-1).tolist()}), np.moveaxis(a, axis, -1)
    ordered = PARTITION(x, axis=-1, scalars=ranks)
    pivots = [ordered[..., rank : rank + 1].copy() for rank in ranks]
    del ordered
    # NaN compares as the largest. Under a pivot that is NaN itself, the numbers are those up to infinity
    bounds = pivots if a.dtype.kind in "biu" else [np.fmin(pivot, math.inf) for pivot in pivots]
    below = (
        (x < pivot).view(np.uint8) + (x <= bound).view(np.uint8) for pivot, bound in zip(pivots, bounds, strict=True)
    )
    grouped = GROUP(functools.reduce(np.add, below), None if positions else x)
    return grouped if axis == a.ndim - 1 else np.moveaxis(grouped, -1, axis).copy()


def _lexsort(keys: Any, axis: int = -1) -> Any:
    keys = resident(*keys)
    return LEXSORT(*keys, axis=axis) if keys and keys[0].ndim else NotImplemented


def _continuous(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


_POSITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: 0.5 * (np.ceil(n * q - 1) + np.floor(n * q)),
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
}
"""Where quantile q lies among n sorted values, by each of Hyndman and Fan's methods that interpolates."""
_RANKS: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
"""The same for those that pick one value."""


class _Lanes:
    """An array with the axes that are reduced made one, and the values of a given rank in each lane along that."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        (a,) = resident(a)
        axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
        kept = [each for each in range(a.ndim) if each not in axes]
        self.shape, self.length = tuple(a.shape[each] for each in kept), math.prod(a.shape[each] for each in axes)
        self.kept_shape = tuple(1 if each in axes else extent for each, extent in enumerate(a.shape))
        self.x = a.transpose(*kept, *axes).reshape(*self.shape, self.length)
        self.inexact = dtypes.computed_as(a.dtype).kind in "fc"
        self.skips_nan = skips_nan and self.inexact
        self.count: Any = self.length
        self.cuts: list[slice] = []
        if self.skips_nan and self.shape and self.x.size > _HOST_BLOCK and self.x._storage.device is HOST:
            # The `numpy` back end takes a few lanes at a time, as NumPy does, in place of a copy of them all
            step = max(_HOST_BLOCK * len(self.x) // self.x.size, 1)
            self.cuts = [slice(first, first + step) for first in range(0, len(self.x), step)]
            self.count -= np.concatenate([np.isnan(self.x[cut]).sum(-1) for cut in self.cuts])
        elif self.skips_nan:
            self.count -= np.isnan(self.x).sum(-1)

    def ranked(self, *ranks: Any) -> list[Any]:
        """A rank broadcasts with the lanes, and is clipped to them. A lane that has a NaN gives it, unless it skips."""
        last = np.maximum(self.count - 1, 0)
        ranks = tuple(np.minimum(np.maximum(rank, 0), last).astype(np.int64) for rank in ranks)
        if not self.cuts:
            return self._select(self.x, ranks)
        rest = (slice(None),) * (len(self.shape) - 1)
        parts = [self._select(self.x[cut], [rank[(..., cut, *rest)] for rank in ranks]) for cut in self.cuts]
        return [np.concatenate(each, -len(self.shape)) for each in zip(*parts, strict=True)]

    def _select(self, x: Array, ranks: Sequence[Any]) -> list[Any]:
        if any(isinstance(rank, Array) for rank in ranks):
            ordered = sort(x)
        else:
            kth = {self.length - 1} if self.inexact else set()
            ordered = PARTITION(x, axis=-1, scalars=sorted(kth.union(*(r.reshape(-1).tolist() for r in ranks))))
        found = [
            take_along_axis(ordered[(None,) * (rank.ndim - len(self.shape))], rank[..., None])[..., 0]
            if rank.ndim or isinstance(rank, Array)
            else take(ordered, rank, -1)
            for rank in ranks
        ]
        if self.inexact and not self.skips_nan:
            return [np.where(np.isnan(ordered[..., -1]), ordered[..., -1], values) for values in found]
        return found

    def result(self, values: Any, dtype: Any, keepdims: bool, out: Any, leading: tuple[int, ...] = ()) -> Any:
        """`values` is None where the lanes are empty."""
        values = full((*leading, *self.shape), np.nan, dtype, device=self.x.device) if values is None else values
        values = values.reshape((*leading, *(self.kept_shape if keepdims else self.shape)))
        values = values.astype(dtype, copy=False)
        return CAST(values, dtype=values.dtype, out=out)


def _median(skips_nan: bool, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **_: Any) -> Any:
    lanes = _Lanes(a, axis, skips_nan)
    dtype, middle = lanes.x.dtype if lanes.inexact else dtypes.FLOAT64, None
    if lanes.length:
        ranks = (lanes.count - 1) // 2, lanes.count // 2
        low, high = (values.astype(dtypes.computed_as(dtype), copy=False) for values in lanes.ranked(*ranks))
        middle = np.where(ranks[0] == ranks[1], low, (low + high) / 2)
    return lanes.result(middle, dtype, keepdims, out)


def _quantile(
    function: Callable[..., Any],
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    skips_nan, whole = function.__name__.startswith("nan"), 100 if "percentile" in function.__name__ else 1
    lanes, given = _Lanes(a, axis, skips_nan), q
    q = adopt("q", q)
    if isinstance(q, Array):
        refuse(~((q >= 0) & (q <= whole)), f"q is out of range; expected numbers from 0 to {whole}")
        given = np.zeros(q.shape, q.dtype)

    # NumPy itself checks the other arguments and chooses the dtype, on one element
    stand_in = dtypes.FLOAT16 if lanes.x.dtype == dtypes.BFLOAT16 else lanes.x.dtype
    dtype = function(np.zeros(1, stand_in), given, method=method).dtype
    dtype = lanes.x.dtype if dtype == stand_in else dtype
    if skips_nan and not lanes.length:
        return lanes.result(None, dtype if lanes.inexact else dtypes.FLOAT64, keepdims, out, q.shape)

    if q.ndim and q.size and not isinstance(q, Array) and options.current.get().capture is not None:
        q = np.stack(resident(lanes.x, *q.flat)[1:]).reshape(q.shape)  # as scalars, which need no transfer
    leading, q = q.shape, q / whole if whole != 1 else q
    q = q[(..., *(None,) * len(lanes.shape))] if leading or isinstance(q, Array) else q[()]
    if method in _RANKS or (method == "linear" and q.dtype.kind in "biu"):
        (values,) = lanes.ranked((_RANKS | _POSITIONS)[method](lanes.count, q.astype(np.float64)))
    else:
        position = _POSITIONS[method](lanes.count, q)
        below = np.floor(position)
        (low, high), fraction = lanes.ranked(below, below + 1), (position - below).astype(dtypes.computed_as(dtype))
        gap = high - low
        values = np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    return lanes.result(values, dtype, keepdims, out, leading)


implements(np.sort, _sorting(sort))
implements(np.argsort, _sorting(argsort))
implements(np.partition, functools.partial(_partition, False))
implements(np.argpartition, functools.partial(_partition, True))
implements(np.lexsort, _lexsort)
implements(np.median, functools.partial(_median, False))
implements(np.nanmedian, functools.partial(_median, True))
for _function in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    implements(_function, functools.partial(_quantile, _function))
