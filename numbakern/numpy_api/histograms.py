"""`np.bincount` and `np.histogram`. Weights are added in a fixed order, so every run gives the same bits."""

import operator
from typing import Any

import numpy as np

from numbakern.arrays.binning.op import BINCOUNT, HISTOGRAM
from numbakern.arrays.gathers import as_indices, refuse
from numbakern.arrays.protocols import implements
from numbakern.arrays.ranges import linspace
from numbakern.arrays.scatter.op import segment_sum
from numbakern.base import dtypes
from numbakern.base.axes import as_integer
from numbakern.call.creation import resident, zeros
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """It waits for the largest value, which sets the result's length."""
    x = x.view(np.uint8) if getattr(x, "dtype", None) == dtypes.BOOL else x
    x, *weighted = resident(as_indices(x, "x"), *(() if weights is None else (weights,)))
    if (minlength := as_integer("minlength", minlength)) < 0:
        raise ValueError(f"minlength is {minlength}; expected at least 0")
    if x.ndim != 1 or any(each.shape != x.shape for each in weighted):
        raise ValueError(f"x has shape {x.shape}; expected one axis, and weights of the same shape")
    if any(each.dtype.kind == "c" for each in weighted):
        raise TypeError("weights is complex; expected real numbers")
    if not x.size:
        return zeros(minlength, np.int64, device=x.device)
    largest = int(x.view(dtypes.bits_of(x.dtype)).max())  # a negative value is then above every other
    if largest > np.iinfo(x.dtype).max:
        raise ValueError(f"x holds {int(x.min())}; expected no negative number")
    count = max(largest + 1, minlength)
    return segment_sum(weighted[0].astype(np.float64, copy=False), x, count) if weighted else BINCOUNT(x, count=count)


def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    """They are worked out on the device, with no wait. NumPy's estimators of a bin's width are lent."""
    if isinstance(bins, str):
        return NotImplemented
    if np.ndim(bins):
        edges = adopt("bins", bins)
        if edges.ndim != 1 or not edges.size:
            raise ValueError(f"bins has shape {edges.shape}; expected a number of bins, or their edges")
        refuse(edges[1:] < edges[:-1], "bins must increase monotonically")
        return resident(a, edges, weights if isinstance(weights, Array) else 0)[1]
    a, bins = resident(a, weights if isinstance(weights, Array) else 0)[0], operator.index(bins)
    if bins < 1:
        raise ValueError(f"bins is {bins}; expected at least 1")
    inexact = dtypes.computed_as(a.dtype).kind == "f"
    first, last = range if range is not None else (a.min(), a.max()) if a.size else (0, 1)
    if not inexact:
        first, last = (end * np.float64(1) for end in (first, last))
    refuse(~(np.isfinite(first) & np.isfinite(last) & (first <= last)), "range must be finite, and must not fall")
    tied = first == last
    if isinstance(tied, Array):
        first, last = np.where(tied, first - 0.5, first), np.where(tied, last + 0.5, last)
    elif tied:
        first, last = first - 0.5, last + 0.5
    dtype = np.result_type(first, last, a) if inexact else np.float64
    edges = linspace(first, last, bins + 1, dtype=dtype, device=a.device)
    refuse(edges[1:] == edges[:-1], "range is too narrow for so many bins")
    return edges


def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    a = adopt("a", a)
    if a.dtype.kind == "c" or (edges := _bin_edges(a, bins, range, weights)) is NotImplemented:
        return NotImplemented
    if weights is not None:
        if (weights := adopt("weights", weights)).shape != a.shape:
            raise ValueError(f"weights has shape {weights.shape}; expected {a.shape}, that of a")
        counts = HISTOGRAM(a.reshape(-1), edges, weights.reshape(-1)).astype(weights.dtype, copy=False)
    else:
        counts = HISTOGRAM(a.reshape(-1), edges, None)
    return counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum() if density else counts, edges


implements(np.bincount, _bincount)
implements(np.histogram, _histogram)
implements(np.histogram_bin_edges, _bin_edges)
