"""NumPy's functions on sets: `unique` and its kin, and `isin`. Those whose result's length depends on the data wait."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays.binning.op import ISIN
from numbakern.arrays.gathers import take
from numbakern.arrays.protocols import implements
from numbakern.arrays.sort.op import LEXSORT, argsort, sort
from numbakern.call.creation import empty, full, resident


def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or the distinct slices along `axis`. They are always sorted."""
    axis = None if axis is None else normalize_axis_index(axis, ar.ndim)
    sliced = axis is not None and ar.ndim > 1
    x = np.moveaxis(ar, axis, 0) if sliced else ar.reshape(-1)

    # Sort, and mark where each run of equal entries starts
    starts: Any = full(len(x), True, device=x.device)
    if sliced:
        columns = x.reshape(len(x), math.prod(x.shape[1:])).T[::-1]
        order = LEXSORT(*columns, axis=0) if len(columns) else argsort(starts)
        x = take(x, order, 0)
        starts[1:] = (x[1:] != x[:-1]).any(tuple(range(1, x.ndim)))
    else:
        order = argsort(x) if return_index or return_inverse else None
        x = sort(x) if order is None else take(x, order)
        np.not_equal(x[1:], x[:-1], out=starts[1:])
        if equal_nan and x.dtype.kind not in "biu":
            starts[1:] &= x[:-1] == x[:-1]

    found = [np.moveaxis(x[starts], 0, axis) if sliced else x[starts]]
    if return_index:
        found.append(order[starts])
    if return_inverse:
        runs = np.cumsum(starts)
        runs -= 1
        inverse = empty(len(x), np.int64, device=x.device)
        inverse[order] = runs
        found.append(inverse if sliced else inverse.reshape(ar.shape))
    if return_counts:
        firsts = np.flatnonzero(starts)
        counts = full(len(firsts), len(x), np.int64, device=x.device)
        counts[:-1] = firsts[1:]
        counts -= firsts
        found.append(counts)
    return tuple(found) if len(found) > 1 else found[0]


def _named(function: Any, index: bool, inverse: bool, counts: bool) -> None:
    """One of the array API standard's forms, for which no NaN equals another."""
    implements(function, lambda x: function([])._make(_unique(x, index, inverse, counts, equal_nan=False)))


def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, kind: Any = None) -> Any:
    element, tests = resident(element, test_elements)
    if not tests.size:
        return full(element.shape, bool(invert), device=element.device)
    return ISIN(tests.reshape(-1), element, invert=bool(invert))


def _filtered(invert: bool, ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first, second = resident(ar1, ar2)
    first = first.reshape(-1) if assume_unique else _unique(first)
    chosen = first[_isin(first, second, invert=invert)]
    return chosen if invert else sort(chosen.astype(np.result_type(first, second), copy=False))


implements(np.unique, _unique)
implements(np.unique_values, lambda x: _unique(x, equal_nan=False))
_named(np.unique_all, index=True, inverse=True, counts=True)
_named(np.unique_inverse, index=False, inverse=True, counts=False)
_named(np.unique_counts, index=False, inverse=False, counts=True)
implements(np.isin, _isin)
implements(np.union1d, lambda ar1, ar2: _unique(np.concatenate((ar1, ar2), axis=None)))
implements(np.intersect1d, functools.partial(_filtered, False))
implements(np.setdiff1d, functools.partial(_filtered, True))
