"""What `cdist`, `nearest` and `kernel_sum` ask of their points and their metric."""

from typing import Any

from numbakern.base.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS, DType, computed_as, promote
from numbakern.call.view import View

METRICS = ("euclidean", "sqeuclidean", "cosine", "dot")
_REAL = (BOOL, *INTEGERS, *FLOATS)


def as_metric(metric: Any) -> str:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric is {metric!r}; expected one of {', '.join(map(repr, METRICS))}")
    return metric


def require_real(name: str, dtype: DType) -> None:
    if dtype not in _REAL:
        raise TypeError(f"{name} has dtype {dtype}; expected bool, an integer, float16 to float64 or bfloat16")


def check_points(x: View, y: View) -> DType:
    """Raise unless x is (M, D) and y is (N, D). Returns the dtype of their distances."""
    for name, view, rows in (("x", x, "M"), ("y", y, "N")):
        require_real(name, view.dtype)
        if view.ndim != 2:
            raise ValueError(f"{name} has shape {view.shape}; expected ({rows}, D), with a point in each row")
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"y has shape {y.shape}; expected (N, {x.shape[1]}), as x has shape {x.shape}")
    return distance_dtype(x.dtype, y.dtype)


def point_dtype(x: DType, y: DType) -> DType:
    """The float that holds the coordinates of both sets. Integers count as float64, as in SciPy."""
    return promote(*(dtype if dtype in FLOATS else FLOAT64 for dtype in (x, y)))


def distance_dtype(x: DType, y: DType) -> DType:
    return computed_as(point_dtype(x, y))
