"""`np.linalg.norm`, `vector_norm` and `matrix_norm`. The norms that need singular values are lent."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numbakern.arrays.protocols import implements
from numbakern.arrays.reductions.op import reduce, result_dtype
from numbakern.base import dtypes

_OF_VECTORS = {None: "norm", 2: "norm", 1: "sum_norm", math.inf: "max_norm", -math.inf: "min_norm"}


def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"ord is {ord!r}; expected a number for the norm of a vector")
    p = None if ord is None else float(ord)
    if p in _OF_VECTORS:
        return reduce(_OF_VECTORS[p], x, axis, None, keepdims)
    if not p:
        return reduce("count_nonzero", x, axis, None, keepdims).astype(result_dtype("norm", x.dtype))
    return reduce("p_norm", x, axis, None, keepdims, parameter=p)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is None and ord is None:
        return reduce("norm", x, None, None, keepdims)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    if len(axes) == 1:
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"the norm is over axes {axes} of x; expected one axis for vectors, or two for matrices")
    if ord in (None, "fro", "f"):
        return reduce("norm", x, axes, None, keepdims)
    if ord in (2, -2, "nuc"):
        return NotImplemented
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"ord is {ord!r}; expected None, 'fro', 'nuc', ±1, ±2 or ±inf for the norm of a matrix")

    # The largest or the least of the columns' or the rows' sums
    dtype, summed = result_dtype("norm", x.dtype), axes[0 if abs(ord) == 1 else 1]
    sums = reduce("sum_norm", x, summed, dtypes.computed_as(dtype), True)
    return reduce("max_norm" if ord > 0 else "min_norm", sums, axes, dtype, keepdims)


def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


implements(np.linalg.norm, _norm)
implements(np.linalg.vector_norm, _vector_norm)
implements(np.linalg.matrix_norm, _matrix_norm)
