"""What the dense kernels and their plans both read: the problem, and each kernel's config, layout and structs.

Every config has `splits`, the split-K factor. Nothing here imports Numba.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from numbakern.base.dtypes import INT8, DType
from numbakern.base.hardware import H100
from numbakern.base.integers import ceil_div
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Address, TensorMap
from numbakern.gemm.params import EpilogueConfig, Output, Triangle

Config = TypeVar("Config", bound=Any)

WGMMA_BLOCK_K_BYTES = 128
SIMT_PADDING = 4
"""The elements after each row in shared memory, which spread the stores of a transposition over the banks."""

_LONGEST_INT8_SUM = 2**17 - 1
_MOST_STAGES = 16


@stable_ids("gemm")
@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    """The dtype that both operands have, or are cast to."""
    precision: str
    a_transposed: bool
    b_transposed: bool
    """An operand is transposed (MN-major) if its contiguous axis is not K. Neither is in `x @ w.T`."""
    epilogue: EpilogueConfig
    symmetric: bool = False
    """Whether B is the very same view as A. A kernel may then leave out what lies above the diagonal."""

    @property
    def promotes(self) -> bool:
        """Whether each K tile's sum must leave the tensor cores: for accuracy, to be scaled, or before int32 wraps."""
        scaling = self.epilogue.scaling
        return scaling is not None and (scaling.blockwise or self.dtype != INT8 or self.k > _LONGEST_INT8_SUM)

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batch * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def triangle(self, block_m: int, block_n: int) -> Triangle | None:
        return Triangle.of(block_m, block_n) if self.symmetric else None

    def visited_tiles(self, block_m: int, block_n: int) -> int:
        """The tiles of a kernel that takes them from `tile_scheduler(self.triangle(block_m, block_n))`."""
        if triangle := self.triangle(block_m, block_n):
            return self.batch * triangle.tiles(ceil_div(self.m, block_m), ceil_div(self.n, block_n))
        return self.tiles(block_m, block_n)


class Operands(NamedTuple):
    """`a` is (batch, M, K) and `b` is (batch, N, K)."""

    a: View
    b: View
    output: Output


@dataclass(frozen=True)
class Variant(Generic[Config]):
    """What a kernel is compiled for."""

    config: Config
    dtype: DType
    a_transposed: bool
    b_transposed: bool
    epilogue: EpilogueConfig
    promote: bool = False
    """Whether each K tile's sum joins the accumulator by an ordinary addition. Tensor cores round sums toward zero."""
    triangle: Triangle | None = None
    """This is for `tile_scheduler`."""


@dataclass(frozen=True)
class WgmmaConfig:
    block_m: int
    block_n: int
    consumers: int = 2
    """The number of consumer warpgroups. One more warpgroup is the producer."""
    pingpong: bool = False
    """Whether two consumers take alternate tiles whole. Otherwise they are cooperative, and divide each tile's rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """The cluster's shape. Its blocks multicast the operand that they have in common."""
    splits: int = 1
    blocks_per_sm: int = 1

    @property
    def warpgroup_m(self) -> int:
        """The rows of one consumer."""
        return self.block_m if self.pingpong else self.block_m // self.consumers

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def stages(self) -> int:
        room = H100.shared_for(self.blocks_per_sm) - self._layout(0).nbytes
        return min(room // ((self.block_m + self.block_n) * WGMMA_BLOCK_K_BYTES), _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        return self._layout(self.stages)

    def subtile_bytes(self, dtype: DType) -> int:
        """The bytes of each row in one epilogue subtile."""
        return math.gcd(self.block_n * dtype.itemsize, self._widest_subtile)

    def _layout(self, stages: int) -> SharedLayout:
        return SharedLayout(
            stage=Repeated(stages, a=self.block_m * WGMMA_BLOCK_K_BYTES, b=self.block_n * WGMMA_BLOCK_K_BYTES),
            subtiles=4 * self.consumers * 2 * 16 * self._widest_subtile,  # each consumer warp has two, of 16 rows
            barriers=pipeline_barriers(_MOST_STAGES),
        )

    @property
    def _widest_subtile(self) -> int:
        """Three consumers make do with narrower subtiles, to keep a fourth stage."""
        return 64 if self.consumers == 3 and self.block_n > 160 else 128


class TmaOperand(NamedTuple):
    """A or B, as the Hopper kernel takes it."""

    map: TensorMap
    batched: I32
    """It is 1, or 0 if one matrix serves the whole batch."""
    loaded_rows: I32
    """The rows of a tile that are loaded. Few rows cut a box short, or leave a block with no slice to multicast."""
    address: Address
    prefetch_bytes: I32
    """A small product asks L2 for its operands whole, since memory is quicker in order than by boxes."""
    rows: I32
    batch_stride: I64
    row_stride: I64
    """These three describe the matrices to `OverflowRepair`."""


class Edges(NamedTuple):
    """TMA is several times slower for a row outside its tensor than for one inside, so no tile has many of those."""

    last_m0: I32
    last_n0: I32
    """The last tile starts here. Where it overlaps the one before, both store the same bits."""
    tma_bytes: I32
    """The bytes that a stage's full barrier expects."""
    k: I32


@stable_ids(block_k_bytes="depth_bytes")
@dataclass(frozen=True)
class MmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    block_k_bytes: int = 64
    stages: int = 4
    splits: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def layout(self, dtype: DType, a_transposed: bool, b_transposed: bool) -> SharedLayout:
        size, block_k = dtype.itemsize, self.block_k_bytes // dtype.itemsize
        a, b = (
            block_k * padded_pitch(block_mn, size, True) if transposed else block_mn * padded_pitch(block_k, size)
            for block_mn, transposed in ((self.block_m, a_transposed), (self.block_n, b_transposed))
        )
        return SharedLayout(stage=Repeated(self.stages, a=a, b=b))


@dataclass(frozen=True)
class SimtConfig:
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    blocks_per_sm: int = 2
    """The blocks that a multiprocessor must have the registers for."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * (self.block_n // self.thread_n)

    @property
    def vectorized(self) -> bool:
        """Large tiles read whole vectors, which is worth a repack. Small ones read any strides as they are."""
        return self.thread_m * self.thread_n > 16

    def layout(self, accumulator: DType) -> SharedLayout:
        a, b = (self.block_k * (rows + SIMT_PADDING) * accumulator.itemsize for rows in (self.block_m, self.block_n))
        return SharedLayout(stage=Repeated(2, a=a, b=b))


@stable_ids(block_m="rows", vectors="lines")
@dataclass(frozen=True)
class GemvConfig:
    block_m: int
    threads_k: int
    threads_n: int
    vectors: int
    """The vectors of B that a thread loads at once: from that many columns or, if B is transposed, at that many K."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.threads_k * self.threads_n

    def thread_tile(self, dtype: DType, b_transposed: bool) -> tuple[int, int]:
        """The N and the K that those vectors cover."""
        width = VECTOR_BYTES // dtype.itemsize
        return (width, self.vectors) if b_transposed else (self.vectors, width)

    def layout(self, block_n: int, accumulator: DType) -> SharedLayout:
        return SharedLayout(partials=block_n * (self.threads_k + 1) * accumulator.itemsize)
