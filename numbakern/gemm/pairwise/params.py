"""The configs, layouts and structs that the plans of `cdist` and `kernel_sum` share with their kernels."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.dtypes import FLOAT32, DType
from numbakern.base.functions import Signature
from numbakern.base.shared_layout import Repeated, SharedLayout, pipeline_barriers
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.gemm.pairwise.nearest_params import PointsTraits

CHUNK = 4
"""The coordinates of a point that lie together once it is packed."""
LIFTED_BYTES = 8 * CHUNK
"""Of a lifted point: three centred coordinates and their squared norm, in float64."""
PACK_THREADS, PACK_LANES = 128, 8
"""A block of the kernels that prepare the points, and the lanes that share one point."""
SIMT_WARPS = 4
MOST_FMA_WEIGHTS, MOST_MMA_WEIGHTS = 4, 32
"""The columns of weights that one pass over the pairs takes: by FMA, and on the float64 tensor cores."""
WEIGHT_ROWS = 8
"""Packed weights are (E / block_e, N / 8, block_e, 8), so that a fragment's are contiguous."""

BLOCK, BLOCK_K, PLANES, STAGES, CONSUMERS, SWIZZLE = 128, 32, 3, 4, 2, 64
"""Of the wgmma kernel, whose tiles are square."""
WGMMA_THREADS = 128 * (CONSUMERS + 1)
TILE_BYTES = PLANES * BLOCK * BLOCK_K * 2

STAGING_ROW_BYTES, STAGING_PITCH = 128, 160
"""A warp of `cdist` passes 8 such rows at a time through shared memory, unless the result's rows start on sectors."""
SIMT_LAYOUT = SharedLayout(staging=Repeated(SIMT_WARPS, 8 * STAGING_PITCH))
WGMMA_LAYOUT = SharedLayout(
    stage=Repeated(STAGES, x=TILE_BYTES, y=TILE_BYTES),
    staging=Repeated(4 * CONSUMERS, 8 * STAGING_PITCH),
    barriers=pipeline_barriers(STAGES),
)


@dataclass(frozen=True)
class Metric:
    name: str
    dtype: DType
    """Of the distances and of the packed points: float32 or float64."""

    @property
    def parts(self) -> int:
        """A unit vector in float32 is packed as a high and a low part, since one would blur near neighbours."""
        return 2 if self.name == "cosine" and self.dtype == FLOAT32 else 1


@dataclass(frozen=True)
class PackConfig:
    source: PointsTraits
    metric: Metric


@dataclass(frozen=True)
class Summand:
    """What `kernel_sum` does with a distance."""

    function: Signature
    block_e: int
    """The columns of weights in a work tile, or 0 if there are no weights."""


@dataclass(frozen=True)
class PairsTraits:
    """What a kernel is compiled for."""

    metric: Metric
    summand: Summand | None
    """None for `cdist`."""
    block_m: int
    block_n: int
    dims: int = 0
    """D, if it is compiled in. It then fits in one chunk."""
    float64_mma: bool = False
    """Whether the distances come from the float64 tensor cores."""

    @property
    def words(self) -> int:
        """The kernel's runtime scalars: two for each of the function's `args`, and a spare one."""
        return 2 * len(self.summand.function.inputs) - 1 if self.summand else 1


class Packed(NamedTuple):
    """Both sets, packed as (chunks, parts, points, CHUNK). The last point is repeated up to a whole tile."""

    x: Tensor2
    y: Tensor2
    chunks: I32


class Norms(NamedTuple):
    """A float32 for each packed point: its squared distance from the centre, or NaN if its planes are of no use."""

    x: Address
    y: Address


class LiftedPoints(NamedTuple):
    """Both are null unless the kernel uses lifted.py."""

    x: Address = 0
    y: Address = 0


class Schedule(NamedTuple):
    """Work tiles are numbered along M, then by their split of N, and then along E."""

    tiles_m: I32
    tiles_n: I32
    splits: I32
    tiles_per_split: I32
    tiles_e: I32


class Output(NamedTuple):
    result: Tensor2
    """The distances (M, N), or the float64 partial sums (splits, M, E) with the strides of their first two axes."""
    weights: Tensor2
    m: I32
    n: I32
    e: I32
