"""The tile scheduler: which tile of the result, and which K tiles, a block works on."""

from typing import NamedTuple

from numbakern.compiler.language import device, i32
from numbakern.gemm.params import SchedulerParams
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
