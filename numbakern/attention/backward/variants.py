"""What is compiled into the backward kernels, beside the features of the call."""

from dataclasses import dataclass

from numbakern.attention.flash.variants import TEAM, Features, chunk_columns
from numbakern.base.integers import ceil_div
from numbakern.base.shared_layout import padded_pitch

KEYS = 128
"""In a tile of the Hopper kernel: 64 for each of its two warpgroups."""
PART_BYTES = 64 * 64 * 4
"""Of the float32 sums for dQ that one of those warpgroups makes at each step."""
PARTS = 2
CONTROL_BYTES = 768
"""For the Hopper kernel's barriers and notes."""
STAGING_BYTES = 16 * 128
"""Of shared memory, for each warp that stores a gradient from accumulators."""
SWEEP_BLOCK = 64
"""Queries in a block of the statistics that sweeps read."""
ROW_THREADS = 256
"""In a block of the kernels that run before and after."""
PEAK, LOG_TOTAL, MEAN, SHIFT = range(4)
"""The planes of a block's statistics, which `weights` describes."""
PLANES = 3
"""Without `SHIFT`, which only the Hopper kernel reads."""


def staged_planes(features: Features) -> range:
    """Those that the Hopper kernel brings to shared memory. They are the last of the planes that it is given."""
    return range(PLANES) if features.prescaled else range(MEAN, SHIFT + 1)


@dataclass(frozen=True)
class RowsConfig:
    """Of the kernels that run before and after, which take a block of queries each."""

    rows: int
    planes: int = 0


@dataclass(frozen=True)
class WgmmaConfig:
    size: int
    """Both head sizes are padded to this: 64 or 128."""
    ordered: bool
    """Whether the tiles of keys add to dQ in a fixed order."""
    stages: int = 3
    key_stages: int = 1
    staged: bool = True
    """Whether dQ leaves through shared memory and TMA. Otherwise each thread adds its own, in no order."""
    values_in_registers: bool = False
    band_mib: int = 16
    """Heads are worked on together while their queries, cotangents and sums fit in so much of L2."""

    @property
    def rows(self) -> int:
        """The queries of one step."""
        return PARTS * 64 * 64 // self.size

    @property
    def threads(self) -> int:
        return 128 * (PARTS + 1)

    def shared_bytes(self, features: Features) -> int:
        inputs = 4 * self.size * (self.key_stages * KEYS + self.stages * self.rows)
        slopes, statistics = 4 * KEYS * self.rows, self.stages * len(staged_planes(features)) * 4 * self.rows
        return inputs + slopes + self.staged * PARTS * PART_BYTES + statistics + CONTROL_BYTES


@dataclass(frozen=True)
class MmaSweep:
    wanted: str
    """Whose gradients it finds: `"q"`, `"kv"`, or for large heads `"k"` and `"v"` apart."""
    warps: int
    """Each takes 16 rows."""
    columns: int
    """Of one step."""

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def slabs(self, features: Features) -> int:
        return 1

    def shared_bytes(self, features: Features) -> int:
        pitch = padded_pitch(features.depth, 2) + padded_pitch(features.width, 2)
        tiles = self.rows * pitch + 2 * self.columns * (pitch + 4 * PLANES)
        return max(tiles, self.warps * STAGING_BYTES)


@dataclass(frozen=True)
class TiledSweep:
    wanted: str
    """`"q"` or `"kv"`."""
    rows: int
    """And the columns of one step."""
    chunks: int
    """In a slab: the entries of each gradient that one block finds. A wider head takes several blocks."""

    @property
    def threads(self) -> int:
        return TEAM * TEAM

    def slabs(self, features: Features) -> int:
        size = features.depth if self.wanted == "q" else max(features.depth, features.width)
        return ceil_div(size, self.chunks * chunk_columns(features))

    def shared_bytes(self, features: Features) -> int:
        chunk = padded_pitch(chunk_columns(features), features.dtype.itemsize)
        return self.rows * (4 * chunk + 2 * padded_pitch(self.rows, features.accumulator.itemsize))


@dataclass(frozen=True)
class SweepsConfig:
    sweeps: tuple[MmaSweep | TiledSweep, ...]
