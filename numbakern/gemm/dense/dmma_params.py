"""What the float64 kernel for Hopper and its plan both read. Nothing here imports Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.dtypes import FLOAT64
from numbakern.base.hardware import H100
from numbakern.base.shared_layout import Repeated, SharedLayout, pipeline_barriers
from numbakern.compiler.parameters import I32, Tensor2, TensorMap

BLOCK_K, BOX_COLUMNS = 32, 16
"""A TMA box is 128 bytes wide."""

_MOST_STAGES = 12


@dataclass(frozen=True)
class DmmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    """The grid of consumer warps. Each takes a multiple of 16 rows by a multiple of 16 columns."""
    blocks_per_sm: int = 1
    splits: int = 1
    stream_k: bool = False

    @property
    def consumer_warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def moves_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which gives up its registers. Otherwise it is one warp."""
        return self.block_m * self.block_n >= 32 * 32 * self.consumer_warps

    @property
    def threads(self) -> int:
        return 32 * (self.consumer_warps + (4 if self.moves_registers else 1))

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * BLOCK_K * FLOAT64.itemsize

    @property
    def stages(self) -> int:
        room = H100.shared_for(self.blocks_per_sm) - pipeline_barriers(_MOST_STAGES)
        return min(room // self.stage_bytes, _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        a, b = (rows * BLOCK_K * FLOAT64.itemsize for rows in (self.block_m, self.block_n))
        return SharedLayout(stage=Repeated(self.stages, a=a, b=b), barriers=pipeline_barriers(self.stages))


class DmmaOperand(NamedTuple):
    map: TensorMap
    batched: I32
    """It is 1, or 0 if one matrix serves the whole batch."""


class StreamKParams(NamedTuple):
    """See stream_k.py. Without Stream-K, every tile is whole and no block has K tiles of its own."""

    whole_tiles: I32
    whole_waves: I32
    k_tiles_per_block: I32
    longer_blocks: I32
    """The first blocks take one more K tile each."""
    partials: Tensor2
    semaphores: Tensor2
    """For each block and warp: its accumulator, and an int32 that starts at 0 and counts the lanes that have stored."""
