"""The ops behind `np.searchsorted`, `isin`, `repeat`, `bincount` and `histogram`. Their callers check the shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.binning.plans import record_count, record_runs, record_search
from numbakern.arrays.gathers import record_take_along
from numbakern.arrays.scatter.plans import record_segment_reduce, slot_dtype
from numbakern.arrays.sort.op import record_sorted
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import with_axis
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View

_CHUNK = 1 << 16


def _check_search(a: View, v: View, side: str = "") -> Spec:
    dtypes.require_dtype("a", a.dtype, dtypes.NUMBERS)
    dtypes.require_dtype("v", v.dtype, dtypes.NUMBERS)
    return Spec(v.shape, dtypes.INT64)


def _common(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    common = dtypes.computed_as(dtypes.promote(a.dtype, b.dtype))
    return a.astype(common, copy=False), b.astype(common, copy=False)


def _lower_isin(program: Program, result: View, tests: View, x: View, invert: bool) -> None:
    ordered = program.scratch(tests.shape, tests.dtype)
    record_sorted(program, ordered, tests, axis=0)
    record_search(program, result, ordered, x, "not in" if invert else "in")


def _lower_repeat(
    program: Program, y: View, x: View, counts: View | None, ends: Any, *, axis: int, length: int
) -> None:
    if counts is None:
        spread = y.reshape(*with_axis(y.shape, axis, x.shape[axis], length // x.shape[axis]))
        copies.copy(program, spread, x[(*(slice(None),) * (axis + 1), None)].broadcast_to(spread.shape))
    else:
        runs = program.scratch((length,), dtypes.INT64)
        record_runs(program, runs, copies.contiguous(program, ends))
        record_take_along(program, y, x, runs[(..., *(None,) * (x.ndim - axis - 1))], axis)


def _repeat_on_host(x: NDArray[Any], counts: Any, ends: Any, *, axis: int, length: int) -> NDArray[Any]:
    return np.repeat(x, length // max(x.shape[axis], 1) if counts is None else counts, axis)


def _total_dtype(weights: Any) -> DType:
    kind = "i" if weights is None else weights.dtype.kind
    return dtypes.INT64 if kind in "biu" else dtypes.COMPLEX128 if kind == "c" else dtypes.FLOAT64


def _check_histogram(x: View, edges: View, weights: View | None) -> Spec:
    _check_search(x, edges)
    return Spec((edges.size - 1,), _total_dtype(weights))


def _histogram_on_host(x: NDArray[Any], edges: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any]:
    """A chunk at a time. With no weights it is quicker to sort the values, and seek the edges among them."""
    edges, total = _common(edges, x[:0])[0], np.zeros(edges.size + 1, _total_dtype(weights))
    for first in range(0, x.size, _CHUNK):
        values = x[first : first + _CHUNK].astype(edges.dtype)
        if weights is None:
            values.sort()
            total[1:-1] += np.diff(np.r_[values.searchsorted(edges[:-1]), values.searchsorted(edges[-1], "right")])
        else:
            np.add.at(total, _places(values, edges), weights[first : first + _CHUNK].astype(total.dtype, copy=False))
    return total[1:-1]


def _places(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    """One more than each value's bin. It is guessed as if the bins were equal, and sought where that is wrong."""
    guess = (values - np.float64(edges[0])) * ((edges.size - 1) / (np.float64(edges[-1]) - edges[0]))
    places = guess.astype(np.intp).clip(0, edges.size - 2) + 1
    wrong = np.flatnonzero(~((edges[places - 1] <= values) & (values < edges[places])))
    places[wrong] = edges.searchsorted(values[wrong], "right") - (values[wrong] == edges[-1])
    return places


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
    lambda a, v, side: np.searchsorted(*_common(a, v), side),
    lambda program, result, a, v, side: record_search(program, result, a, v, side),
)
"""`SEARCHSORTED(a, v, side=)`."""

ISIN = Op(
    "isin",
    ("test_elements", "element"),
    lambda tests, x, invert: _check_search(tests, x)._replace(dtype=dtypes.BOOL),
    lambda tests, x, invert: np.isin(*_common(x, tests), invert=invert),
    _lower_isin,
)
"""`ISIN(test_elements, element, invert=)`, where the first has one axis and is not empty."""

REPEAT = Op(
    "repeat",
    ("a", "repeats?", "ends?"),
    lambda x, counts, ends, axis, length: Spec(with_axis(x.shape, axis, length), x.dtype),
    _repeat_on_host,
    _lower_repeat,
)
"""`REPEAT(a, repeats, cumsum(repeats), axis=, length=)`, or with None for both if the repeats are equal.

The `numpy` back end needs no running sums.
"""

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
