"""The standard's functions whose signature or result is not that of NumPy's."""

from typing import Any

import numpy as np

from numbakern.arrays.sort import op as sorting
from numbakern.numpy_api.linalg import promoted_matmul
from numbakern.runtime.array import Array


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """The positions that sort `x`. The order is always stable.

    >>> nk.array_api.argsort(nk.asarray([1, 3, 1]), descending=True).tolist()
    [1, 0, 2]
    """
    return sorting.argsort(x, axis, descending=descending)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy of `x`.

    >>> nk.array_api.sort(nk.asarray([1, 3, 2]), descending=True).tolist()
    [3, 2, 1]
    """
    return sorting.sort(x, axis, descending=descending)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Any:
    """`x` held between the bounds, in its own dtype.

    >>> nk.array_api.clip(nk.arange(4), max=2).tolist()
    [0, 1, 2, 2]
    """
    return np.clip(x, min, max).astype(x.dtype, copy=False)


def matmul(x1: Array, x2: Array, /) -> Any:
    """The matrix product in the operands' promoted dtype, even if both are int8.

    >>> nk.array_api.matmul(nk.ones(3, "int8"), nk.ones(3, "int8")).dtype
    dtype('int8')
    """
    return promoted_matmul(x1, x2)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Any:
    """The sum along `axis` of `conj(x1) * x2`.

    >>> nk.array_api.vecdot(nk.eye(2), nk.arange(2.0)).tolist()
    [0.0, 1.0]
    """
    return np.vecdot(x1, x2, axis=axis)  # type: ignore[call-overload]
