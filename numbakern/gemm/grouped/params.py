"""What the kernels of a grouped product read about its routing. Nothing here imports Numba.

A *pair* is one choice of an expert by a token: number `token * top_k + j`. The product has a *row* for each pair, and
the rows of one expert lie together. A *row tile* is up to `block_m` rows of one expert.
"""

from typing import NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.params import SchedulerParams

ENTRY_BYTES = 16
SORT_THREADS, TABLE_THREADS, COMBINE_THREADS, WARP_PER_ROW_THREADS = 512, 256, 128, 128
MOST_EXPERTS = 4096
"""The sort counts them in shared memory."""


class Grouping(NamedTuple):
    """What a grouped kernel is compiled for."""

    axis: str = "m"
    """The axis that the experts divide: `"m"`, or `"k"` in a weight's gradient."""
    gathered: bool = False
    """Whether A holds tokens, so that each row is fetched from its pair's token."""
    unsorted: DType | None = None
    """With very few tokens nothing is sorted, and each pair is a row tile. This is then the dtype of `experts`."""


class Groups(NamedTuple):
    """The routing as a kernel parameter, which `scheduler.RowTiles` reads."""

    table: Address
    """Entries of four int32. The first holds the number of row tiles, and each later one a tile's expert, first row and
    end. If the pairs are unsorted, it is the flat `experts` instead."""
    most_tiles: I32
    """The bound on that number which the host knows."""
    experts: I32
    pairs: Address = 0
    """The int32 pair of each row."""
    top_k: I32 = 1


class GroupedSchedule(NamedTuple):
    """It takes the place of `SchedulerParams` in a grouped launch. Its `bound` assumes the most row tiles."""

    bound: SchedulerParams
    groups: Groups

    @property
    def tiles(self) -> int:
        return self.bound.tiles


class OffsetFaults(NamedTuple):
    """What can be wrong with an entry of `offsets`."""

    start: Address
    order: Address
    end: Address


class CombineConfig(NamedTuple):
    dtype: DType
    rows: DType
    weights: DType
    experts: DType
    vector_width: int
    sorted: bool
    scaled: bool


class RouteConfig(NamedTuple):
    dtype: DType
    sigmoid: bool
    normalize: bool


def sort_layout(experts: int = MOST_EXPERTS) -> SharedLayout:
    """`counters` has two int32 for each expert, and for the skipped pairs: all the first ones, and then the rest."""
    return SharedLayout(chunk=4 * SORT_THREADS, counters=8 * (experts + 1))
