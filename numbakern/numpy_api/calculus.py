"""NumPy's derivatives and integrals of samples, and its polynomials' values. Each takes NumPy's own steps."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numbakern.arrays.protocols import implements
from numbakern.call.creation import empty, resident
from numbakern.runtime.array import Array


def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences, and one-sided ones at the ends. Uneven samples and `edge_order=2` are lent."""
    f = resident(f, *(step for step in spacings if isinstance(step, Array)))[0]
    if f.dtype == bool or edge_order != 1 or any(map(np.ndim, spacings)):
        return NotImplemented
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) not in (0, 1, len(axes)):
        raise TypeError(f"{len(spacings)} spacings are given; expected one, or one for each of {len(axes)} axes")
    if any(f.shape[each] < 2 for each in axes):
        raise ValueError(f"f has shape {f.shape}; expected at least 2 samples along each axis of the gradient")
    f, slopes = f.astype(np.float64) if f.dtype.kind in "iu" else f, []
    for each, step in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        slopes.append(empty(f.shape, f.dtype, device=f.device))
        rows, slope = f.swapaxes(0, each), slopes[-1].swapaxes(0, each)
        np.subtract(rows[2:], rows[:-2], out=slope[1:-1])  # type: ignore[call-overload]
        slope[1:-1] /= 2.0 * step
        slope[:1], slope[-1:] = (rows[1:2] - rows[:1]) / step, (rows[-1:] - rows[-2:-1]) / step
    return slopes[0] if len(axes) == 1 else tuple(slopes)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        y, x = resident(y, x)
        along = [-1 if each == axis % y.ndim else 1 for each in range(y.ndim)]
        dx = np.diff(x).reshape(along) if x.ndim == 1 else np.diff(x, axis=axis)
    before = (slice(None),) * normalize_axis_tuple(axis, y.ndim)[0]
    areas = y[*before, 1:] + y[*before, :-1]
    areas = np.multiply(dx, areas, out=areas if type(dx) is float and areas.dtype.kind in "fc" else None)
    return np.divide(areas, 2.0, out=areas if areas.dtype.kind in "fc" else None).sum(axis)


def _polyval(p: Any, x: Any) -> Any:
    """By Horner's rule."""
    if isinstance(p, np.poly1d) or isinstance(x, np.poly1d):
        return NotImplemented
    p = p if isinstance(p, Array) else np.asarray(p)
    x = resident(x, p if isinstance(p, Array) else x)[0]
    y = np.zeros_like(x)
    for coefficient in p:
        y = y * x
        y = y + coefficient
    return y


implements(np.gradient, _gradient)
implements(np.trapezoid, _trapezoid)
implements(np.polyval, _polyval)
