"""What the bf16x6 kernels and their plans both read. Nothing here imports Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.hardware import H100
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.compiler.parameters import I32, I64, Tensor2, Tensor3, TensorMap

BLOCK_K = 32
"""The K of a K tile, and of each partial sum that is promoted."""
STRIP_M, STRIP_N = 16, 64
"""A strip is the part of the result that one flag hands to the plain kernel."""
RANGE_BYTES = 8
"""The size of one thread's `Range` in shared memory."""
PLANE_STAGES = 2
"""The stages of B's planes in the Hopper kernel."""

SCREEN_BLOCKS, SCREEN_THREADS = 128, 1024
SCREEN_LAYOUT = SharedLayout(votes=4 * SCREEN_THREADS // 32)

_MOST_STAGES = 8


class ScreenedOperand(NamedTuple):
    """A or B in its memory order, as matrices of `rows` by `row_vectors` vectors of 16 bytes."""

    tensor: Tensor2
    rows: I32
    row_vectors: I32
    vectors: I64


class Flags(NamedTuple):
    """One byte for each strip of each matrix, which is 1 if the plain kernel must compute that strip."""

    strips: Tensor3
    lower: I32
    """It is 1 for a symmetric product, whose flags above the diagonal may not have been written."""


@dataclass(frozen=True)
class Bf16x6WgmmaConfig:
    block_m: int
    block_n: int
    planes: int = 3
    """Three planes make six products, and two make three."""
    splits: int = 1
    screened: bool = False
    """Whether bf16x6_screen.py runs first."""

    @property
    def threads(self) -> int:
        return 384

    @property
    def stages(self) -> int:
        """The stages of float32 tiles."""
        room = H100.shared_per_block - self._layout(0).nbytes
        return min(room // ((self.block_m + self.block_n) * BLOCK_K * 4), _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        return self._layout(self.stages)

    def _layout(self, stages: int) -> SharedLayout:
        return SharedLayout(
            stage=Repeated(stages, a=self.block_m * BLOCK_K * 4, b=self.block_n * BLOCK_K * 4),
            b_planes=Repeated(PLANE_STAGES, self.planes * self.block_n * BLOCK_K * 2),
            b_ranges=Repeated(PLANE_STAGES, 128 * RANGE_BYTES),
            barriers=pipeline_barriers(_MOST_STAGES),
            plane_barriers=pipeline_barriers(PLANE_STAGES),
        )


class MappedOperand(NamedTuple):
    """A or B, as TMA loads it."""

    map: TensorMap
    batched: I32
    """It is 1, or 0 if one matrix serves the whole batch."""


@dataclass(frozen=True)
class Bf16x6MmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    planes: int = 3
    """Three planes make six products, and two make three."""
    splits: int = 1
    screened: bool = False
    """Whether bf16x6_screen.py runs first."""

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def layout(self, a_transposed: bool, b_transposed: bool) -> SharedLayout:
        a, b = (
            BLOCK_K * padded_pitch(block_mn, 2) if transposed else block_mn * padded_pitch(BLOCK_K, 2)
            for block_mn, transposed in ((self.block_m, a_transposed), (self.block_n, b_transposed))
        )
        return SharedLayout(
            stage=Repeated(2, a=self.planes * a, b=self.planes * b),
            a_floats=self.block_m * BLOCK_K * 4,
            b_floats=self.block_n * BLOCK_K * 4,
            ranges=self.threads * RANGE_BYTES,
        )
