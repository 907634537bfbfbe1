"""From a flat index to coordinates: in a strided array, or in a grid of tiles."""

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
def grouped_order(index: int, tiles_m: int, tiles_n: int, group_m: int) -> tuple[int, int]:
    """`(tile_m, tile_n)` of tile number `index`, going down a group of `group_m` rows before moving along it.

    This is the threadblock swizzle: tiles that run at the same time form a squarish patch, whose operands stay in L2.
    """
    group, within = divide(index, group_m * tiles_n)
    first_m = i32(group * group_m)
    tile_n, tile_m = divide(within, min(group_m, i32(tiles_m - first_m)))
    return i32(first_m + tile_m), tile_n
