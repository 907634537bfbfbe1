"""The tile scheduler: which tile of the result, and which K tiles, a block works on."""

from collections.abc import Callable
from typing import NamedTuple

from numbakern.compiler.language import device, i32
from numbakern.gemm.params import SchedulerParams, Triangle
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.order import grouped_order


class WorkTile(NamedTuple):
    batch: int
    out_batch: int
    """The matrix that it writes. Under split-K, each split has its own."""
    tile_m: int
    tile_n: int
    first_k_tile: int
    k_tiles: int


@device
def work_tile(schedule: SchedulerParams, index: int) -> WorkTile:
    out_batch, within = divide(index, schedule.tiles_m * schedule.tiles_n)
    split, batch = divide(out_batch, schedule.batches)
    tile_m, tile_n = grouped_order(within, schedule.tiles_m, schedule.tiles_n, schedule.group_m)
    first = i32(split * schedule.k_tiles_per_split)
    k_tiles = min(schedule.k_tiles_per_split, i32(schedule.k_tiles - first))
    return WorkTile(batch, out_batch, tile_m, tile_n, first, k_tiles)


def tile_scheduler(triangle: Triangle | None) -> Callable[[SchedulerParams, int], WorkTile]:
    """`work_tile` or, for a symmetric product, the same over only the tiles that its `Triangle` takes."""
    if triangle is None:
        return work_tile
    square_m, square_n = triangle

    @device
    def lower_work_tile(schedule: SchedulerParams, index: int) -> WorkTile:
        side = min(divide(schedule.tiles_m, square_m)[0], divide(schedule.tiles_n, square_n)[0])
        in_squares, rows_left = i32((side * (side + 1) >> 1) * square_m * square_n), schedule.tiles_m - side * square_m
        out_batch, within = divide(index, in_squares + rows_left * schedule.tiles_n)
        if within < in_squares:
            square, inner = divide(within, square_m * square_n)
            row, column = triangular_order(square, side, divide(schedule.group_m + square_m - 1, square_m)[0])
            inner_n, inner_m = divide(inner, square_m)
            tile_m, tile_n = i32(row * square_m + inner_m), i32(column * square_n + inner_n)
        else:
            tile_n, row = divide(within - in_squares, rows_left)
            tile_m = i32(side * square_m + row)
        split, batch = divide(out_batch, schedule.batches)
        first = i32(split * schedule.k_tiles_per_split)
        k_tiles = min(schedule.k_tiles_per_split, i32(schedule.k_tiles - first))
        return WorkTile(batch, out_batch, tile_m, tile_n, first, k_tiles)

    return lower_work_tile


@device
def triangular_order(index: int, side: int, group_m: int) -> tuple[int, int]:
    """The row and column of tile number `index`, of those on or below the diagonal of a square of `side` tiles.

    The upper half of the triangle, turned round, completes the lower half to a rectangle, as in LAPACK's rectangular
    full packed format. That rectangle is taken in the order of the threadblock swizzle.
    """
    half = i32(side >> 1)
    row, column = grouped_order(index, i32(side - half), i32(2 * half + 1), group_m)
    if column <= row + half:
        return i32(row + half), column
    return i32(half - 1 - row), i32(2 * half - column)
