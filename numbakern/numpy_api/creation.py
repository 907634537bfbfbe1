"""NumPy's functions that make a new `Array`: from another one, or from nothing with `like=`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.arrays.protocols import implements
from numbakern.arrays.ranges import arange, diagonal_of, eye, linspace
from numbakern.base.axes import as_integer
from numbakern.base.integers import as_shape
from numbakern.call.creation import asarray, empty, full, ones, require_order, resident, zeros
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt


def _ordered(make: Callable[..., Array]) -> Callable[..., Array]:
    """`empty`, `zeros` or `ones` with NumPy's signature."""

    def made(shape: Any, dtype: Any = None, order: Any = "C", *, device: int | None = None) -> Array:
        step = -1 if require_order(order) == "F" else 1
        y = make(as_shape(shape)[::step], dtype, device=device)
        return y if step == 1 else y.T

    return made


def _like(make: Callable[..., Array]) -> Callable[..., Array]:
    def made(
        x: Array, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
    ) -> Array:
        shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
        return _ordered(make)(shape, dtype, order, device=x.device if device is None else device)

    return made


def _full_like(x: Array, value: Any, *args: Any, **kwargs: Any) -> Array:
    y = _like(empty)(x, *args, **kwargs)
    y[...] = value
    return y


def _full(shape: Any, value: Any, dtype: Any = None, order: Any = "C", *, device: int | None = None) -> Array:
    y = full(shape, value, dtype, device=device)
    return y.astype(y.dtype, order, copy=False)


def array(
    x: Any,
    dtype: Any = None,
    order: Any = "K",
    *,
    copy: bool | None = True,
    subok: bool = False,
    ndmin: int = 0,
    device: int | None = None,
) -> Array:
    """`np.array`. As there, `copy=None` copies only if it must, and with `copy=False` that is an error."""
    given = x if isinstance(x, list | tuple | int | float | complex) else adopt("x", x)
    y = asarray(x, dtype, device=device)
    y = y.astype(y.dtype, order or "K", copy=False)
    shared = isinstance(given, Array) and (y._address, y.device) == (given._address, given.device)
    if copy is False and not shared:
        raise ValueError("copy is False, but x is not on that device in that dtype and order; expected copy=None")
    y = y.copy(order) if copy and shared else y
    return y[(None,) * (ndmin - y.ndim)] if ndmin > y.ndim else y


def _asarray(x: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    return array(x, dtype, order, copy=copy, device=device)


def _lower_triangle(rows: int, columns: int, k: int, device: int | None) -> Array:
    """The mask `j <= i + k`. It depends only on `j - i`, so it is a view of one row of flags."""
    flags = zeros(rows + columns, bool, device=device)
    flags[: max(rows + as_integer("k", k) + 1, 0)] = True
    return flags._derive(rows, (rows, columns), (-1, 1), flags.dtype)


def _triangle_of(x: Array, k: int) -> Array:
    if not x.ndim:
        raise TypeError("m is a scalar; expected an array with at least one axis")
    return _lower_triangle(x.shape[-2:][0], x.shape[-1], k, x.device)


def _diag(x: Array, k: int = 0) -> Array:
    if x.ndim == 2:
        return np.diagonal(x, k)  # type: ignore[return-value]
    if x.ndim != 1:
        raise ValueError(f"v has shape {x.shape}; expected a vector or a matrix")
    y = zeros((x.size + abs(k),) * 2, x.dtype, device=x.device)
    diagonal_of(y[max(-k, 0) :, max(k, 0) :])[...] = x
    return y


def _meshgrid(*vectors: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is {indexing!r}; expected 'xy' or 'ij'")
    axes = list(range(len(vectors)))
    axes[:2] = axes[:2] if indexing == "ij" else axes[:2][::-1]
    grids: Any = [
        x.reshape([x.size if axis == own else 1 for axis in range(len(axes))])
        for x, own in zip(resident(*vectors), axes, strict=True)
    ]
    return tuple(x.copy() if copy else x for x in (grids if sparse else np.broadcast_arrays(*grids)))


def _logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Any:
    if np.ndim(base):
        return NotImplemented
    y = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return y if dtype is None else y.astype(dtype, copy=False)


for _numpys, _like_numpys, _make in (
    (np.empty, np.empty_like, empty),
    (np.zeros, np.zeros_like, zeros),
    (np.ones, np.ones_like, ones),
):
    implements(_numpys, _ordered(_make))
    implements(_like_numpys, _like(_make))
implements(np.full, _full)
implements(np.full_like, _full_like)
implements(np.array, array)
implements(np.asarray, _asarray)
implements(np.asanyarray, _asarray)
implements(np.ascontiguousarray, lambda x, dtype=None: array(x, dtype, "C", copy=None, ndmin=1))
implements(np.asfortranarray, lambda x, dtype=None: array(x, dtype, "F", copy=None, ndmin=1))
implements(np.copy, lambda x, order="K", subok=False: x.copy(order))
implements(np.astype, lambda x, dtype, copy=True, device=None: asarray(x.astype(dtype, copy=copy), device=device))
implements(np.arange, arange)
implements(np.linspace, linspace)
implements(np.logspace, _logspace)
implements(np.eye, eye)
implements(np.identity, lambda n, dtype=None: eye(n, dtype=dtype))
implements(np.tri, lambda N, M=None, k=0, dtype=float: _lower_triangle(N, N if M is None else M, k, None).astype(dtype))
implements(np.tril, lambda x, k=0: np.where(_triangle_of(x, k), x, x.dtype.type(0)))
implements(np.triu, lambda x, k=0: np.where(_triangle_of(x, k - 1), x.dtype.type(0), x))
implements(np.diag, _diag)
implements(np.diagflat, lambda x, k=0: _diag(x.reshape(-1), k))
implements(np.meshgrid, _meshgrid)
