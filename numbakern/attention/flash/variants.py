"""What is compiled into the attention kernels: the features of a call, and each kernel's tiles."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import UserFunction
from numbakern.base.integers import round_up
from numbakern.base.shared_layout import padded_pitch
from numbakern.base.stable_ids import stable_ids

Config = TypeVar("Config")

BOX_COLUMNS = 64
"""Of a half type, in one 128-byte row of a TMA box."""
STAGING_BYTES = 4096
"""For each warp that stores by TMA."""
CONTROL_BYTES = 512
"""For the Hopper kernel's barriers and its notes of tiles."""
STATISTICS = 4
"""Columns after the values of a split's row: its peak, its total, and padding."""
TEAM = 16
"""Threads of the tiled kernel that share rows."""
MERGE_THREADS = 256


@stable_ids(depth="head_dim", width="head_dim_v")
@dataclass(frozen=True)
class Features:
    dtype: DType
    depth: int
    """The head size of q and k, rounded up to 16."""
    width: int
    """That of v."""
    packed: bool = False
    paged: bool = False
    windowed: bool = False
    """Whether a query may be kept from the first keys. The limit on the right is a run-time argument."""
    mask: DType | None = None
    mask_run: int = 1
    """Neighbouring entries of the mask that one load can read."""
    capped: bool = False
    score_mod: UserFunction | None = None
    prescaled: bool = False
    """Whether scores are scaled first. If nothing else changes them, the scale rides along in the exponential."""

    @property
    def accumulator(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def staged(self) -> bool:
        """Whether `wgmma` stores through shared memory and TMA, which would run over into the next packed sequence."""
        return not self.packed


@dataclass(frozen=True)
class Variant(Generic[Config]):
    features: Features
    config: Config
    split: bool = False
    """Whether a block takes only a stretch of the keys, and leaves its sums for the merge."""
    page_rows: int = 0
    """Keys that one TMA box takes from a page."""


@stable_ids(keys="block_n")
@dataclass(frozen=True)
class WgmmaConfig:
    keys: int
    """In one tile."""
    consumers: int = 2
    """Warpgroups that multiply, each for 64 queries."""
    stages: int = 2
    query_stages: int = 1
    queries_in_registers: bool = False
    cluster: int = 1
    """Blocks with neighbouring queries, which share the loads of keys and values. Their tiles must all be alike."""
    dynamic: bool = False
    """Whether blocks draw tiles from a counter. Otherwise each takes a fixed share."""

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def shared_bytes(self, features: Features) -> int:
        depth, width = (2 * round_up(size, BOX_COLUMNS) for size in (features.depth, features.width))
        tiles = self.query_stages * self.rows * depth + self.stages * self.keys * (depth + width)
        return tiles + features.staged * 4 * self.consumers * STAGING_BYTES + CONTROL_BYTES


@stable_ids(keys="block_n")
@dataclass(frozen=True)
class MmaConfig:
    row_warps: int
    """Warps that each take 16 rows."""
    key_warps: int
    """Warps that each take a part of every tile of keys, for the same rows."""
    keys: int
    """In one tile."""
    stages: int
    splits: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    def shared_bytes(self, features: Features) -> int:
        depth, width = padded_pitch(features.depth, 2), padded_pitch(features.width, 2)
        handed_over = _handed_over(features, self.rows, self.key_warps)
        return max(self.rows * depth + self.stages * self.keys * (depth + width), handed_over)


@stable_ids(keys="block_n")
@dataclass(frozen=True)
class StreamConfig:
    row_warps: int
    key_warps: int
    """Both are as in `MmaConfig`, for each head."""
    heads: int
    """Neighbouring heads of keys that a block takes together."""
    keys: int
    """In one step."""
    stages: int
    blocks: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.row_warps

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.heads * self.row_warps * self.key_warps

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 1)

    def shared_bytes(self, features: Features) -> int:
        key_bytes = sum(2 * round_up(size, BOX_COLUMNS) for size in (features.depth, features.width))
        ring = self.stages * self.heads * self.keys * key_bytes
        return ring + _handed_over(features, self.heads * self.rows, self.key_warps) + CONTROL_BYTES


def _handed_over(features: Features, rows: int, key_warps: int) -> int:
    """The bytes that `handover.Handover` needs."""
    return (key_warps - 1) * rows * (features.width + 8) * 4


@dataclass(frozen=True)
class MergeConfig:
    dtype: DType
    columns: int
    """Of a row, that one warp takes. With fewer, it reads more splits at once."""


def chunk_columns(features: Features) -> int:
    """Of the keys or values that the tiled kernel holds at once: 16 bytes of sums for each thread of a team."""
    return TEAM * 16 // features.accumulator.itemsize


@stable_ids(keys="block_n")
@dataclass(frozen=True)
class TiledConfig:
    teams: int
    own_rows: int
    """Of one team."""
    keys: int
    """In one tile."""
    splits: int = 1

    @property
    def rows(self) -> int:
        return self.teams * self.own_rows

    @property
    def threads(self) -> int:
        return TEAM * self.teams

    def shared_bytes(self, features: Features) -> int:
        size, chunk = features.dtype.itemsize, chunk_columns(features)
        row = padded_pitch(round_up(features.depth, chunk), size) + padded_pitch(
            self.keys, features.accumulator.itemsize
        )
        return self.rows * row + 2 * self.keys * padded_pitch(chunk, size)
