"""The views that need no data: shared by `Array`, and by the stand-ins that ops plan with."""

import math
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakern.base.dtypes import DType, as_dtype
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.strides import Shape


class Strided:
    """A shape, strides in bytes and a dtype, over memory that a subclass names."""

    __slots__ = ("dtype", "shape", "strides")
    dtype: DType
    shape: Shape
    strides: Shape

    def _derive(self, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Self:
        """A view of the same memory, starting `offset` bytes after this one."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._derive(0, self.shape[::-1], self.strides[::-1], self.dtype)

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        return self.swapaxes(-2, -1)

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in the given order, or reversed."""
        order = axes[0] if len(axes) == 1 else axes or None
        if order is None:
            return self.T
        order = normalize_axis_tuple(order, self.ndim, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"axes is {order}; expected an order for all {self.ndim} axes")
        return self._permuted(order)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """A view with two axes swapped."""
        order = list(range(self.ndim))
        first, second = normalize_axis_index(axis1, self.ndim), normalize_axis_index(axis2, self.ndim)
        order[first], order[second] = second, first
        return self._permuted(order)

    def view(self, dtype: Any) -> Self:
        """The same bytes as another dtype. If its size differs, the last axis must be contiguous."""
        dtype = as_dtype("dtype", dtype)
        if dtype.itemsize == self.itemsize:
            return self._derive(0, self.shape, self.strides, dtype)
        if not self.shape or not arithmetic.is_dense(self.shape[-1:], self.strides[-1:], self.itemsize):
            raise ValueError(
                f"dtype is {dtype}, whose size differs from {self.dtype}'s; expected a contiguous last axis"
            )
        count, rest = divmod(self.shape[-1] * self.itemsize, dtype.itemsize)
        if rest:
            raise ValueError(f"dtype is {dtype}; expected one that divides a row of {self.shape[-1]} {self.dtype}")
        return self._derive(0, (*self.shape[:-1], count), (*self.strides[:-1], dtype.itemsize), dtype)

    @property
    def _dense(self) -> bool:
        return arithmetic.is_dense(self.shape, self.strides, self.dtype.itemsize)

    def _permuted(self, order: Any) -> Self:
        return self._derive(0, tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order), self.dtype)

    def _reshaped(self, shape: Shape) -> Self | None:
        shape = arithmetic.complete(shape, self.size)
        strides = arithmetic.reshaped(self.shape, self.strides, self.itemsize, shape)
        return None if strides is None else self._derive(0, shape, strides, self.dtype)

    def _indexed(self, key: tuple[Any, ...]) -> Self:
        return self._derive(*arithmetic.indexed(self.shape, self.strides, key), self.dtype)
