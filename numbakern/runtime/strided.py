"""The views that need no data: shared by `Array`, and by the stand-ins that ops plan with."""

import math
import operator
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_tuple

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
        """A view with the axes in the given order, or reversed.

        >>> nk.zeros((2, 3, 4)).transpose(1, 2, 0).shape
        (3, 4, 2)
        """
        if len(axes) > 1:
            return self._permuted(axes)
        if not axes or axes[0] is None:
            return self.T
        return self._permuted(axes[0] if type(axes[0]) is tuple else normalize_axis_tuple(axes[0], self.ndim, "axes"))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """A view with two axes swapped.

        >>> nk.zeros((2, 3, 4)).swapaxes(0, 2).shape
        (4, 3, 2)
        """
        shape, strides = arithmetic.swapped(self.shape, self.strides, operator.index(axis1), operator.index(axis2))
        return self._derive(0, shape, strides, self.dtype)

    def view(self, dtype: Any = None) -> Self:
        """The same bytes as another dtype. If its size differs, the last axis must be contiguous.

        >>> nk.asarray([1 + 2j]).view(np.float64)
        Array([1., 2.])
        """
        dtype = self.dtype if dtype is None else as_dtype("dtype", dtype)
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
        shape, strides = arithmetic.permuted(self.shape, self.strides, *map(operator.index, order))
        return self._derive(0, shape, strides, self.dtype)

    def _reshaped(self, shape: Shape) -> Self | None:
        layout = arithmetic.reshaped(self.shape, self.strides, self.dtype.itemsize, shape)
        return None if layout is None else self._derive(0, layout[0], layout[1], self.dtype)

    def _indexed(self, key: tuple[Any, ...]) -> Self:
        offset, shape, strides = arithmetic.indexed(self.shape, self.strides, key)
        return self._derive(offset, shape, strides, self.dtype)
