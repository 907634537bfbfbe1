"""NumPy's functions that only ask about an `Array`, view it or copy it."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numbakern.arrays.protocols import implements
from numbakern.call.creation import empty, full
from numbakern.runtime.array import Array, register


def _size(x: Array, axis: Any = None) -> int:
    return x.size if axis is None else math.prod(x.shape[each] for each in normalize_axis_tuple(axis, x.ndim))


def _expand_dims(x: Array, axis: Any) -> Array:
    rank = x.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, rank)
    return x[tuple(None if each in added else slice(None) for each in range(rank))]


def _squeeze(self: Array, axis: Any = None) -> Array:
    """A view without the axes of length 1, or without those of them that `axis` names."""
    ones = [each for each, extent in enumerate(self.shape) if extent == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, self.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"axis is {axis}; expected axes of length 1 in the shape {self.shape}")
    return self.reshape([extent for each, extent in enumerate(self.shape) if each not in dropped])


def _empty_like(x: Array, dtype: Any = None, shape: Any = None) -> Array:
    return empty(x.shape if shape is None else shape, x.dtype if dtype is None else dtype, device=x.device)


def _full_like(x: Array, value: Any, dtype: Any = None, shape: Any = None) -> Array:
    return full(x.shape if shape is None else shape, value, x.dtype if dtype is None else dtype, device=x.device)


implements(np.shape, lambda x: x.shape)
implements(np.ndim, lambda x: x.ndim)
implements(np.size, _size)
implements(np.result_type, lambda *items: np.result_type(*(x.dtype if isinstance(x, Array) else x for x in items)))
implements(np.reshape, lambda x, shape: x.reshape(shape))
implements(np.ravel, lambda x: (x if x._dense else x.copy()).reshape(-1))
implements(np.transpose, lambda x, axes=None: x.transpose(axes))
implements(np.swapaxes, Array.swapaxes)
implements(np.expand_dims, _expand_dims)
implements(np.squeeze, _squeeze)
implements(np.copy, lambda x: x.copy())
implements(np.astype, lambda x, dtype, copy=True: x.astype(dtype, copy=copy))
implements(np.empty_like, _empty_like)
implements(np.full_like, _full_like)
implements(np.zeros_like, lambda x, dtype=None, shape=None: _full_like(x, 0, dtype, shape))
implements(np.ones_like, lambda x, dtype=None, shape=None: _full_like(x, 1, dtype, shape))
register(squeeze=_squeeze)
