"""Which tile of the result, and which stretch of K, a block works on."""

from typing import NamedTuple

from numbakern.compiler.language import device, i32
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.order import grouped_order


class Work(NamedTuple):
    """All the tiles of a launch. K is counted in steps, each as deep as a tile."""

    tiles: I32
    batches: I32
    down: I32
    across: I32
    band: I32
    steps: I32
    steps_in_split: I32


class Tile(NamedTuple):
    batch: int
    matrix: int
    """Of the result, where each split of K has its own."""
    down: int
    across: int
    first_step: int
    steps: int


@device
def locate(work: Work, index: int) -> Tile:
    matrix, within = divide(index, work.down * work.across)
    split, batch = divide(matrix, work.batches)
    down, across = grouped_order(within, work.down, work.across, work.band)
    first = i32(split * work.steps_in_split)
    return Tile(batch, matrix, down, across, first, min(work.steps_in_split, i32(work.steps - first)))
