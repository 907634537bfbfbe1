"""What the plans and the kernels of `nearest` both read: structs, compile-time traits and shared-memory layouts.

A *search* gives each query a list of *entries*, `(key, index)`, for each split of the corpus. A key is the bits of a
float *cost*, as an integer in the same order. A list is sorted, and ends with an entry whose index is `NONE`: no point
outside the list has a lower cost than that one.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Repeated, SharedLayout, aligned, padded_pitch, pipeline_barriers
from numbakern.compiler.parameters import F32, F64, I32, Address, Tensor2
from numbakern.quantization.params import CodeTraits, QTensor

NONE = 2**31 - 1
VECTOR = 8
"""The coordinates that a thread loads at once."""
THREADS = 128
BLOCK_N, WGMMA_BLOCK_K, MMA_BLOCK_K = 128, 64, 32
DIRECT_TILE = 32
"""The queries of a warp of the direct search, and the points that it takes at a time."""
CENTRE_THREADS = 512
UNIT = 256.0
"""The length that a normalised point has in float16."""
LARGEST_HALF = 65504.0
FILTER_ENTRY_BYTES = 8


@dataclass(frozen=True)
class PointsTraits:
    dtype: DType
    vectorized: bool
    codes: CodeTraits | None = None
    """For a quantized corpus."""


class PointsParams(NamedTuple):
    """One set of points. Either `dense` or `quantized` is null."""

    dense: Tensor2
    quantized: QTensor
    rows: I32
    dimensions: I32


class Queries(NamedTuple):
    """The rows of x that a search is for. With null addresses they are all of them."""

    rows: Address
    size: Address


class Lists(NamedTuple):
    """The lists of one search. The fewer its queries, the more splits there is room for."""

    entries: Address
    capacity: I32
    room: I32
    """The most lists, unless the queries are more than that. Each then has one."""
    most_splits: I32
    merged: Address
    """One list for each query, if there are several splits."""
    merged_capacity: I32


class Frame(NamedTuple):
    """A point p becomes the float16 `(p - centre) * scale`. Null addresses stand for 0 and 1."""

    centre: Address
    scale: Address


class TermRule(NamedTuple):
    """A rounded point's term is `quadratic ‖v‖² + linear ‖v‖ + constant`, or NaN if `‖v‖²` passes `limit`."""

    quadratic: F32
    linear: F32
    constant: F32
    limit: F32


class Bound(NamedTuple):
    """What turns a cost into a lower bound on the exact key. nearest_rescore.py has the formulas."""

    kind: I32
    accumulation: F64
    x_rounding: F64
    y_rounding: F64
    underflow: F64
    x_norms: Address
    x_factors: Address
    scale: Address
    void: Address
    """An int32 that is not 0 if the corpus has a point for which the bound does not hold."""


EXACT, DIRECT, PRODUCT = range(3)
"""The kinds of `Bound`."""


class Results(NamedTuple):
    distances: Address
    indices: Address
    keys: Address
    """The float64 that the distances are rounded from. With k = 1 they stay in registers."""
    k: I32
    take_root: I32


class Tiling(NamedTuple):
    m: I32
    n: I32
    tiles_m: I32
    tiles_n: I32
    k_tiles: I32


@dataclass(frozen=True)
class PrepareTraits:
    points: PointsTraits
    work: DType


@dataclass(frozen=True)
class ExactTraits:
    """For the kernels that read the points themselves. `metric` is `"sqeuclidean"` for `"euclidean"` too."""

    x: PointsTraits
    y: PointsTraits
    metric: str


@dataclass(frozen=True)
class DirectTraits:
    pairs: ExactTraits
    cost: DType
    heaps: str | None
    """The space of the heaps, `"shared"` or `"global"`. With None every distance is stored."""

    @property
    def layout(self) -> SharedLayout:
        """The heaps take as much as they need, at the end."""
        return SharedLayout(y=Repeated(THREADS // DIRECT_TILE, VECTOR * DIRECT_TILE * self.cost.itemsize), heaps=0)


@dataclass(frozen=True)
class RescoreTraits:
    pairs: ExactTraits
    distances: DType


@dataclass(frozen=True)
class WgmmaConfig:
    consumers: int
    stages: int
    x_stages: int
    heaps: bool
    """Whether rows keep their best in heaps. Otherwise k is 1, and registers do."""
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(
            x=Repeated(self.x_stages, self.block_m * WGMMA_BLOCK_K * 2),
            y=Repeated(self.stages, BLOCK_N * WGMMA_BLOCK_K * 2),
            x_barriers=pipeline_barriers(self.x_stages),
            y_barriers=pipeline_barriers(self.stages),
            heaps=aligned(16, 0),
        )


@dataclass(frozen=True)
class MmaConfig:
    warps: int
    stages: int
    heaps: bool
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def registers(self, quantized: bool) -> int:
        """A thread's. With 128, two blocks hide each other's barriers. Loads that pass through registers need more."""
        return 255 if quantized or self.stages == 2 else 128

    @property
    def layout(self) -> SharedLayout:
        pitch = padded_pitch(MMA_BLOCK_K, 2)
        return SharedLayout(stage=Repeated(self.stages, x=self.block_m * pitch, y=BLOCK_N * pitch), heaps=0)


@dataclass(frozen=True)
class MmaTraits:
    config: MmaConfig
    quantized: PrepareTraits | None


def frame_layout(work: DType) -> SharedLayout:
    return SharedLayout(extents=Repeated(CENTRE_THREADS, work.itemsize))


def merge_layout(splits: int) -> SharedLayout:
    """Each warp has a cursor in each split's list."""
    return SharedLayout(cursors=Repeated(THREADS // 32 * splits, 4))
