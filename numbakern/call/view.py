"""The stand-in for an array while an op is checked and planned: its layout, but no data and no address yet."""

import math
from typing import Any, NamedTuple, Self, cast

from numpy.lib.array_utils import normalize_axis_index

from numbakern.base.dtypes import DType
from numbakern.base.launch import Pointer, TensorLayout
from numbakern.compiler.parameters import Tensor
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.strided import Strided
from numbakern.runtime.strides import Shape

VECTOR_BYTES = 16
"""The widest access that a thread can make, and the most alignment that a plan knows of."""

_TMA_EXTENT, _TMA_STRIDE = 2**31, 2**40


class Spec(NamedTuple):
    """The shape and dtype of a result."""

    shape: Shape
    dtype: DType


class View(Strided):
    """It lies `offset` bytes into buffer number `slot` of the call. As a kernel's argument it is its address."""

    __slots__ = ("offset", "slot")

    def __init__(self, slot: int, shape: Shape, strides: Shape, dtype: DType, offset: int = 0) -> None:
        self.slot, self.offset = slot, offset
        self.shape, self.strides, self.dtype = shape, strides, dtype

    def _derive(self, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Self:
        return type(self)(self.slot, shape, strides, dtype, self.offset + offset)

    def __repr__(self) -> str:
        return f"View(shape={self.shape}, strides={self.strides}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Self:
        return self._indexed(key if isinstance(key, tuple) else (key,))

    @property
    def address(self) -> int:
        """The `Address` argument of its first element, which each launch fills in."""
        return cast("int", Pointer(self.slot, self.offset))

    def tensor(self, rank: int | None = None) -> Tensor:
        """The `Tensor` argument with the strides of its first `rank` axes: by default, of all."""
        return Tensor(self.address, self.strides[:rank])

    @property
    def contiguous(self) -> bool:
        return self._dense

    def reshape(self, *shape: int) -> Self:
        """A view in another shape. Where the strides may not allow one, use `copies.reshape`."""
        view = self._reshaped(shape)
        assert view is not None, f"{self} cannot be viewed with shape {shape}"
        return view

    def try_reshape(self, *shape: int) -> Self | None:
        return self._reshaped(shape)

    def restride(self, shape: Shape, strides: Shape, offset: int = 0) -> Self:
        """Any view of the same buffer, as `np.lib.stride_tricks.as_strided` gives."""
        return self._derive(offset, shape, strides, self.dtype)

    def moveaxis(self, source: int, destination: int) -> Self:
        order = list(range(self.ndim))
        moved = order.pop(source)
        order.insert(normalize_axis_index(destination, self.ndim), moved)
        return self._permuted(order)

    def broadcast_to(self, shape: Shape, name: str = "an argument") -> Self:
        strides = arithmetic.broadcast(self.shape, self.strides, shape)
        if strides is None:
            raise ValueError(f"{name} has shape {self.shape}; expected one that broadcasts to {shape}")
        return self.restride(shape, strides)

    def distinct(self) -> Self:
        """The view with each repeated axis cut to one element."""
        shape = tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True))
        return self.restride(shape, self.strides)

    def unit_stride(self, axis: int = -1) -> bool:
        """Whether neighbours along `axis` are neighbours in memory."""
        return self.shape[axis] <= 1 or self.strides[axis] == self.itemsize

    def row_alignment(self, axis: int = -1) -> int:
        """The power of two, up to 16, that divides the address of every run along `axis`."""
        others = [stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True)]
        if others:
            del others[axis]
        return math.gcd(VECTOR_BYTES, self.offset, *others)

    def vectorizable(self, count: int, axis: int = -1) -> bool:
        """Whether every run along `axis` is a whole number of aligned vectors of `count` elements."""
        aligned = self.row_alignment(axis) >= min(count * self.itemsize, VECTOR_BYTES)
        return count == 1 or (self.unit_stride(axis) and aligned and self.shape[axis] % count == 0)

    @property
    def mappable(self) -> bool:
        """Whether TMA can describe it: aligned rows and no negative stride."""
        fits = all(0 <= stride < _TMA_STRIDE for n, stride in zip(self.shape, self.strides, strict=True) if n > 1)
        return fits and self.unit_stride() and self.row_alignment() == VECTOR_BYTES and max(self.shape) < _TMA_EXTENT

    @property
    def storable(self) -> bool:
        """Whether TMA can write it. A store fills the last 16 bytes of a row whole, even past the row's end."""
        return self.mappable and self.shape[-1] * self.itemsize % VECTOR_BYTES == 0

    def tensor_map(self, box: Shape, swizzle: int = 128, *, round_to_tf32: bool = False) -> Any:
        """A `TensorMap` argument that moves boxes of shape `box`. Both are in NumPy's order of axes.

        A repeated axis is mapped with one element, so the kernel must use coordinate 0 there.
        """
        assert self.mappable, f"TMA cannot describe {self}"
        shape = self.distinct().shape
        strides = [stride if n > 1 else VECTOR_BYTES for n, stride in zip(shape, self.strides, strict=True)]
        layout = TensorLayout(self.itemsize, shape[::-1], tuple(strides[-2::-1]), box[::-1], swizzle, round_to_tf32)
        return Pointer(self.slot, self.offset, layout)


def tensor_of(view: View | None, rank: int) -> Tensor:
    """`view.tensor(rank)`, or the null tensor for an array that was not given."""
    return Tensor(0, (0,) * rank) if view is None else view.tensor(rank)
