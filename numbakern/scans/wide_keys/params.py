"""What the wide-key plans and kernels share: tile shapes, compile-time traits and shared memory.

A *key* is one of the `head_dim` channels of q, and a *value* one of the `head_dim_v` channels of v.
"""

from dataclasses import dataclass

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch
from numbakern.base.stable_ids import stable_ids

WARP = 32

# The quadratic forms

TILE, THREAD_GRID, VECTOR = 128, 16, 4
"""A block's `THREAD_GRID`² threads compute `TILE`² scores, reading `VECTOR` keys at once."""
POWER_ROWS = THREAD_GRID + 2
"""The rows of the table of a decay's powers."""
BWD_TILE = 16
"""The tokens whose gradients a thread finds."""
DP_BLOCK_V = 128
DP_PITCH = padded_pitch(DP_BLOCK_V, 4)
DP_LAYOUT = SharedLayout(dy=BWD_TILE * DP_PITCH, v=BWD_TILE * DP_PITCH)
MASK_THREADS, MASK_VECTOR = 256, 8


@stable_ids(block_k="depth", blocks_per_sm="blocks_per_multiprocessor")
@dataclass(frozen=True)
class TriangleConfig:
    block_k: int
    stages: int
    blocks_per_sm: int = 1
    """The occupancy that the split-K aims at."""

    @property
    def pitch(self) -> int:
        return padded_pitch(self.block_k, 4)


@dataclass(frozen=True)
class ScoresTraits:
    config: TriangleConfig
    normalised: bool
    diagonal: bool

    @property
    def one_operand(self) -> bool:
        """Whether w and k are one tile, as they are on BDH's diagonal."""
        return self.diagonal and not self.normalised

    @property
    def layout(self) -> SharedLayout:
        tile = TILE * self.config.pitch
        return SharedLayout(
            stage=Repeated(self.config.stages, w=tile, k=0 if self.one_operand else tile),
            powers=Repeated(2, POWER_ROWS * self.config.pitch * self.normalised),
        )


@dataclass(frozen=True)
class OutputTraits:
    v: DType
    y: DType
    block_m: int
    groups: int
    """The groups of `TILE` threads, which divide the partial scores and then the earlier tokens among them."""

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(p=self.block_m * TILE * 4, partials=self.groups * self.block_m * TILE * 4)


@stable_ids(thread_k="keys")
@dataclass(frozen=True)
class TriangleBackwardConfig:
    thread_k: int
    """The keys of each thread."""
    threads: int

    @property
    def block_k(self) -> int:
        return self.thread_k * self.threads


@dataclass(frozen=True)
class TriangleBackwardTraits:
    config: TriangleBackwardConfig
    dtype: DType
    """The dtype of w, k and their gradients."""
    normalised: bool
    decay_grad: bool


# The recurrent form

WARPS = CHUNK = 8
"""A chunk has a token for each warp, which reduces that token's partial sums."""
THREADS = WARP * WARPS


@stable_ids(thread_k="keys", thread_v="values")
@dataclass(frozen=True)
class RecurrentConfig:
    """A thread holds `thread_k` × `thread_v` of the state. Warps lie along the keys, and lanes along the values."""

    thread_k: int
    thread_v: int
    segments: int = 1

    @property
    def block_k(self) -> int:
        return self.thread_k * WARPS

    @property
    def block_v(self) -> int:
        return self.thread_v * WARP

    def layout(self, working: DType) -> SharedLayout:
        keys, values = (CHUNK * width * working.itemsize for width in (self.block_k, self.block_v))
        return SharedLayout(k=keys, w=keys, v=values, partials=WARPS * values)


class RecurrentBackwardConfig(RecurrentConfig):
    """Here lanes lie along the keys, and warps along the values."""

    @property
    def block_k(self) -> int:
        return self.thread_k * WARP

    @property
    def block_v(self) -> int:
        return self.thread_v * WARPS

    def layout(self, working: DType) -> SharedLayout:
        keys, values = (CHUNK * width * working.itemsize for width in (self.block_k, self.block_v))
        return SharedLayout(k=keys, w=keys, partials=WARPS * keys, v=values, dy=values)


@dataclass(frozen=True)
class RecurrentTraits:
    config: RecurrentConfig
    q: DType
    v: DType
    working: DType
    normalised: bool
    y: DType | None
    """It is None if the kernel only finds what each segment adds to the state."""
    retries: bool = False
    """Whether it runs only where the last token's result is not finite."""


@dataclass(frozen=True)
class RecurrentBackwardTraits:
    config: RecurrentConfig
    k: DType
    v: DType
    normalised: bool
    decay_grad: bool
    reverse: bool = False
    """Whether the kernel carries the state's gradient. The tokens are given to it last first."""
    summarizes: bool = False
    """Whether it only finds what each segment adds."""


# rwkv8's normalisers

MOST_THREADS, BWD_MOST_THREADS = 1024, 512
UNROLL = 8
"""The loads that a thread has in flight."""


@dataclass(frozen=True)
class RowSumsTraits:
    q: DType
    working: DType
    row_threads: int
    """The threads that sum one row."""
    threads: int

    def layout(self, sums: int) -> SharedLayout:
        return SharedLayout(warp_sums=Repeated(sums, self.threads // WARP * self.working.itemsize))
