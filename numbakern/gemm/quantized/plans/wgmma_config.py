"""The shape of a block of the Hopper kernels that multiply a quantized weight on wgmma."""

from dataclasses import dataclass

from numbakern.base.hardware import H100, KIB
from numbakern.gemm.quantized.problem import STEP

TILE_ROWS = 64

_MOST_STAGES = 8
_BARRIER_BYTES = 16 * _MOST_STAGES
_LEAVING_L1 = 195 * KIB
"""Of shared memory. With more, L1 shrinks from 60 KiB to 28, which no longer holds a line of scales for each row."""


@dataclass(frozen=True)
class DecodingConfig:
    rows: int
    """Of `x`, for each block: 8, 16, 32 or 64."""
    consumers: int = 2
    tiles: int = 2
    """Of the weight's rows, for each consumer."""
    sides: int = 2
    """Sets of registers. With two, a consumer decodes one tile's step while the last is multiplied."""
    steps: int = 2
    """In a stage."""
    splits: int = 1

    @property
    def block_n(self) -> int:
        return self.consumers * self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def registers_beside(self, loading: int) -> int:
        """Of a thread that multiplies, if one that loads has so many."""
        each = 512 // (self.consumers + 1) & -8
        return min((each * (self.consumers + 1) - loading) // self.consumers & -8, 240)

    def code_bytes(self, bits: int) -> int:
        """Of one row of the weight in a stage."""
        return self.steps * STEP * bits // 8

    # The rest is for the kernel that decodes. raw.py has the other's memory.

    def stage_bytes(self, bits: int) -> int:
        return self.block_n * self.code_bytes(bits) + self.rows * self.steps * STEP * 2

    def stages(self, bits: int) -> int:
        few, most = ((room - _BARRIER_BYTES) // self.stage_bytes(bits) for room in (_LEAVING_L1, H100.shared_per_block))
        return min(few if few >= 3 else most, _MOST_STAGES)

    def shared_bytes(self, bits: int) -> int:
        return self.stages(bits) * self.stage_bytes(bits) + _BARRIER_BYTES
