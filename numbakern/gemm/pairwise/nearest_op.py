"""`nearest`: its checks, its definition in NumPy, and how a host corpus is streamed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.topk.op import topk
from numbakern.base.axes import as_integer
from numbakern.base.dtypes import FLOAT32, FLOAT64, INT64
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Block, Split
from numbakern.call.view import Spec, View
from numbakern.gemm.pairwise import metrics
from numbakern.gemm.pairwise.nearest_params import NONE
from numbakern.gemm.pairwise.nearest_plans import (
    KERNELS,
    LONGEST_LIST,
    NearestProblem,
    Operands,
    PointSet,
    record_by_sorting,
)
from numbakern.gemm.pairwise.problem import as_metric, check_points
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.op import in_stored_order
from numbakern.quantization.reference import dequantize
from numbakern.quantization.scheme import Parts, Scheme, operand_names
from numbakern.quantization.streaming import part_axes

_ABSENT = (None,) * len(Parts._fields)
_MOST_POINTS = NONE - 1024
_CHUNK = 1 << 17


class Neighbours(NamedTuple):
    distances: Any
    indices: Any


@declare(lambda x, *, k: (x[0], k), structure=lambda _, arrays: Neighbours(arrays[0], arrays[1]))
def nearest(
    x: Any, y: Any, k: int = 1, *, metric: str = "euclidean", out: Any = None, stream: Any = None
) -> Neighbours:
    """For each row of `x`, (M, D), the `k` nearest rows of `y`, (N, D): their distances and int64 indices, each (M, k).

    The metrics are those of `cdist`, and `"dot"` takes the largest. The best comes first, ties go to the lower index,
    and NaN comes last. The answers are those of a brute-force search in float64. `y` may be a `QuantizedArray`.

    >>> nk.nearest(np.array([[0.0, 0.0]]), np.array([[3.0, 4.0], [0.0, 1.0], [6.0, 8.0]]), 2)
    Neighbours(distances=array([[1., 5.]]), indices=array([[1, 0]]))
    """
    k, metric = as_integer("k", k), as_metric(metric)
    if y is None:
        raise TypeError("y is None; expected an array")
    if isinstance(y, QuantizedArray) and y.column_order is not None:
        x = in_stored_order("x", x, y, stream)
    scheme, corpus = (y._scheme, (None, *y._parts)) if isinstance(y, QuantizedArray) else (None, (y, *_ABSENT))
    settings = ("k", k), ("metric", metric), ("scheme", scheme), ("block_of_k", None)
    return _NEAREST.apply((x, *corpus), settings, out, stream)


def _corpus(y: View | None, scheme: Scheme | None) -> Any:
    """What has the corpus's shape and dtype."""
    return y if scheme is None else View(0, scheme.shape, (0,) * len(scheme.shape), FLOAT32)


def _check(
    x: View, y: View | None, *parts: Any, k: int, scheme: Scheme | None, block_of_k: int | None, **_: Any
) -> Any:
    """`block_of_k` is the whole call's k, where this is one block of a corpus. Its distances are then float64."""
    corpus = _corpus(y, scheme)
    dtype = check_points(x, corpus)
    if scheme is not None:
        scheme.check(Parts(*parts), "y.")
    if not 0 <= k <= corpus.shape[0]:
        raise ValueError(f"k is {k}; expected 0 to {corpus.shape[0]}, the number of rows of y")
    return Neighbours(Spec((x.shape[0], k), FLOAT64 if block_of_k else dtype), Spec((x.shape[0], k), INT64))


def _lower(
    program: Program,
    result: Neighbours,
    x: View,
    y: View | None,
    *parts: Any,
    k: int,
    metric: str,
    scheme: Scheme | None,
    block_of_k: int | None,
) -> None:
    corpus = _corpus(y, scheme)
    for name, view in (("x", x), ("y", corpus)):
        if view.shape[0] > _MOST_POINTS:
            raise ValueError(f"{name} has shape {view.shape}; expected at most {_MOST_POINTS} rows on the device")
    points = PointSet.of(corpus) if scheme is None else PointSet.quantized(program, Parts(*parts), scheme)
    problem = NearestProblem(
        x.shape[0], corpus.shape[0], x.shape[1], k, metric, x.dtype, corpus.dtype, scheme is not None
    )
    operands = Operands(PointSet.of(x), points, *result)
    # The two ways add a pair's terms in different orders. Equal points tie only if all blocks go the same way.
    if (block_of_k or k) > LONGEST_LIST:
        record_by_sorting(program, problem, operands)
    else:
        program.dispatch(KERNELS, problem, operands)


def _split(x: View, y: View | None, *parts: Any, k: int, metric: str, scheme: Scheme | None, **_: Any) -> Split:
    """Along M and N. Each block of the corpus gives its own best, which are merged with the best so far."""
    (m, d), n = x.shape, _corpus(y, scheme).shape[0]

    def step(block: Block, carry: Neighbours | None, *arrays: Any) -> tuple[list[Any], Neighbours]:
        part = scheme and replace(scheme, shape=(block.shape[1], d))
        distances, indices = _NEAREST(
            *arrays, k=min(k, block.shape[1]), metric=metric, scheme=part, block_of_k=max(k, 1)
        )
        best = Neighbours(distances, indices + block.start[1])
        if carry is not None:
            distances, indices = (np.concatenate(pair, 1) for pair in zip(carry, best, strict=True))
            order = topk(-distances if metric == "dot" else distances, min(k, indices.shape[1]), largest=False).indices
            best = Neighbours(*(np.take_along_axis(each, order, 1) for each in (distances, indices)))
        return list(best) if block.last else [None, None], best

    quantized = part_axes(scheme, [1, None]) if scheme else [()] * len(parts)
    return Split((m, n), [[0, None], [1, None], *quantized], [[0, None]] * 2, carried=[1], step=step)


def _reference(
    x: NDArray[Any], y: Any, *parts: Any, k: int, metric: str, scheme: Scheme | None, **_: Any
) -> Neighbours:
    """The fast blocks of the matrix pick candidates, with a margin for their error. Those are scored term by term."""
    y = y if scheme is None else dequantize(Parts(*parts), scheme)
    dot, best = metric == "dot", _Best(x, y, k, "sqeuclidean" if metric == "euclidean" else metric)
    margin = (x.shape[1] + 8) * (2.0**-50 if dot else 2.0**-27)
    x_norms, y_norms = (_one_norms(points if dot else points[:0]) for points in (x, y))
    for rows, columns, keys in metrics.blocks(x, y, best.metric, FLOAT32) if k else ():
        keys = np.negative(keys, out=keys) if dot else keys
        limits = best.worst[rows]
        if k < keys.shape[1] and np.isnan(limits).any():
            limits = np.fmin(limits, np.fmin.reduce(keys, 1) if k == 1 else np.partition(keys, k - 1)[:, k - 1])
        sizes = x_norms[rows] * np.fmax.reduce(y_norms[columns]) if dot else limits
        i, j = np.divmod(np.flatnonzero(~(keys > (limits + margin * sizes)[:, None])), keys.shape[1])
        best.offer(i + rows.start, j + columns.start)
    best.merge()
    keys = best.keys.reshape(len(x), k)
    return Neighbours(
        0 - keys if dot else np.sqrt(keys) if metric == "euclidean" else keys, best.columns.reshape(len(x), k)
    )


def _one_norms(points: NDArray[Any]) -> NDArray[Any]:
    step = max(_CHUNK // max(points.shape[1], 1), 1)
    sums = [np.abs(points[i : i + step].astype(FLOAT64)).sum(1) for i in range(0, len(points), step)]
    return np.concatenate([np.empty(0), *sums])


class _Best:
    """The best k pairs of each row so far, as flat arrays in the order of the results. The least key is best."""

    def __init__(self, x: NDArray[Any], y: NDArray[Any], k: int, metric: str) -> None:
        self.x, self.y, self.k, self.metric = x, y, k, metric
        self.rows, self.columns, self.keys = np.empty(0, INT64), np.empty(0, INT64), np.empty(0)
        self.worst = np.full(len(x), np.nan)
        """Each row's k-th key, once it has one."""
        self._offered: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = []
        self._waiting = 0

    def offer(self, rows: NDArray[Any], columns: NDArray[Any]) -> None:
        """Each row's columns must come in rising order."""
        step = max(_CHUNK // max(self.x.shape[1], 1), 1)
        for start in range(0, len(rows), step):
            i, j = rows[start : start + step], columns[start : start + step]
            keys = metrics.paired(self.x, self.y, i, j, self.metric)
            self._offered.append((i, j, -keys if self.metric == "dot" else keys))
        self._waiting += len(rows)
        if self._waiting >= len(self.x) * self.k:
            self.merge()

    def merge(self) -> None:
        if not self._offered:
            return
        rows, columns, keys = map(
            np.concatenate, zip((self.rows, self.columns, self.keys), *self._offered, strict=True)
        )
        # Complex numbers sort as pairs, and unlike `lexsort` that gains from the runs that are in order already.
        pairs, nan = np.empty(len(rows), complex), np.isnan(keys)
        pairs.real, pairs.imag = 2 * rows + nan, np.where(nan, 0, keys)
        order, counts = np.argsort(pairs, kind="stable"), np.bincount(rows, minlength=len(self.x))
        ranks = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        kept, last = order[ranks < self.k], order[ranks == self.k - 1]
        self.worst[rows[last]] = keys[last]
        self.rows, self.columns, self.keys = rows[kept], columns[kept], keys[kept]
        self._offered, self._waiting = [], 0


_NEAREST = Op("nearest", ("x", "y?", *operand_names("y")), _check, _reference, _lower, split=_split)
