"""From a flat index to a place: in a strided array, or in a grid of tiles."""

from numbakern.compiler.language import device, i32, unrolled
from numbakern.ptx.arithmetic import divide, divide_wide


@device
def offset_of(index: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The offset of element number `index`, in C order. Calls that differ only in `strides` share their divisions."""
    offset = 0
    for i in unrolled(len(shape) - 1):
        axis = len(shape) - 1 - i
        index, position = divide_wide(index, shape[axis])
        offset += position * strides[axis]
    return offset + index * strides[0]


@device
def banded(index: int, rows: int, columns: int, band: int) -> tuple[int, int]:
    """The row and column of tile number `index`, going down a band of rows before moving along it.

    Tiles that run at the same time then form a squarish patch, whose operands stay in L2.
    """
    whole, within = divide(index, band * columns)
    first = i32(whole * band)
    column, row = divide(within, min(band, i32(rows - first)))
    return i32(first + row), column
