"""Finding the products of a matrix and its own transpose. A plan sees no addresses, so the op tells it."""

import math
from typing import Any

from numbakern.call.view import View
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt


def paired(names: tuple[str, str], a: Any, b: Any, *, transposed: bool = True) -> tuple[Any, Any, bool]:
    """Two operands as arrays, and whether `b` is a view of `a.mT` or, if it is not to be `transposed`, of `a`."""
    if type(a) is not Array or type(b) is not Array:
        a, b = adopt(names[0], a), adopt(names[1], b)
        if type(a) is not type(b) or (type(a) is not Array and (a.size != b.size or a.ctypes.data != b.ctypes.data)):
            return a, b, False
    if type(a) is Array and a._address != b._address:
        return a, b, False
    if a.dtype != b.dtype or min(a.ndim, b.ndim) < 2:
        return a, b, False
    return a, b, _axes(a) == _axes(b.mT if transposed else b) and a.shape[-2] > 1


def are_uniform(*terms: View | None) -> bool:
    """Whether each of an epilogue's terms has one value for a whole matrix, so that a symmetric product stays so."""
    return all(view is None or math.prod(view.distinct().shape[-2:]) == 1 for view in terms)


def _axes(x: Any) -> list[tuple[int, int]]:
    """The length and stride of each axis, less what makes no difference: leading axes, and strides, of length 1."""
    axes = [(length, stride if length > 1 else 0) for length, stride in zip(x.shape, x.strides, strict=True)]
    while len(axes) > 2 and axes[0][0] == 1:
        del axes[0]
    return axes
