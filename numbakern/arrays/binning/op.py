"""The ops behind `np.searchsorted`, `np.bincount` and `np.histogram`. Their callers check the shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.binning.plans import record_count, record_search
from numbakern.arrays.scatter.plans import record_segment_reduce, slot_dtype
from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View

_CHUNK = 1 << 16


def _check_search(a: View, v: View, side: str) -> Spec:
    dtypes.require_dtype("a", a.dtype, dtypes.NUMBERS)
    dtypes.require_dtype("v", v.dtype, dtypes.NUMBERS)
    return Spec(v.shape, dtypes.INT64)


def _search_on_host(a: NDArray[Any], v: NDArray[Any], side: Any) -> Any:
    common = dtypes.computed_as(dtypes.promote(a.dtype, v.dtype))
    return np.searchsorted(a.astype(common, copy=False), v.astype(common, copy=False), side)


def _check_histogram(x: View, edges: View, weights: View | None) -> Spec:
    _check_search(x, edges, "")
    kind = "i" if weights is None else weights.dtype.kind
    dtype = dtypes.INT64 if kind in "biu" else dtypes.COMPLEX128 if kind == "c" else dtypes.FLOAT64
    return Spec((edges.size - 1,), dtype)


def _histogram_on_host(x: NDArray[Any], edges: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any]:
    """A chunk at a time. With no weights it is quicker to sort the values, and seek the edges among them."""
    common = dtypes.computed_as(dtypes.promote(x.dtype, edges.dtype))
    edges, total = edges.astype(common), np.zeros(edges.size + 1, _check_histogram(x, edges, weights).dtype)  # type: ignore[arg-type]
    for first in range(0, x.size, _CHUNK):
        values = x[first : first + _CHUNK].astype(common)
        if weights is None:
            values.sort()
            total[1:-1] += np.diff(np.r_[values.searchsorted(edges[:-1]), values.searchsorted(edges[-1], "right")])
        else:
            places = edges.searchsorted(values, "right") - (values == edges[-1])
            np.add.at(total, places, weights[first : first + _CHUNK].astype(total.dtype, copy=False))
    return total[1:-1]


def _lower_histogram(program: Program, counts: View, x: View, edges: View, weights: View | None) -> None:
    bins = program.scratch(x.shape, slot_dtype(counts.size))
    record_search(program, bins, edges, x, "bin")
    if weights is None or not x.size:
        record_count(program, counts.view(dtypes.INT64), bins)
    else:
        copies.fill(program, counts)
        record_segment_reduce(program, counts, copies.contiguous(program, weights, counts.dtype), bins, "add")


SEARCHSORTED = Op(
    "searchsorted",
    ("a", "v"),
    _check_search,
    _search_on_host,
    lambda program, result, a, v, side: record_search(program, result, a, v, side),
)
"""`SEARCHSORTED(a, v, side=)`."""

BINCOUNT = Op(
    "bincount",
    ("x",),
    lambda x, count: Spec((count,), dtypes.INT64),
    lambda x, count: np.bincount(x.astype(np.intp, copy=False), minlength=count),
    lambda program, counts, x, count: record_count(program, counts, x),
)
"""`BINCOUNT(x, count=)`, for integers from 0 to `count - 1`."""

HISTOGRAM = Op("histogram", ("a", "bins", "weights?"), _check_histogram, _histogram_on_host, _lower_histogram)
"""`HISTOGRAM(x, edges, weights)`, each of one axis. Weights are added in 64 bits."""
