"""Which problems suit the wgmma kernel that multiplies codes raw, and what it is compiled for."""

import math
from dataclasses import dataclass

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import H100, KIB
from numbakern.base.integers import round_up
from numbakern.gemm.params import EpilogueConfig
from numbakern.gemm.quantized.plans.unpacking import RUN, SHARED_STEPS
from numbakern.gemm.quantized.plans.wgmma_config import TILE_ROWS, DecodingConfig
from numbakern.gemm.quantized.problem import STEP, Problem
from numbakern.quantization.source import Decoding, decoding_for

PASS = SHARED_STEPS * STEP
RAW_TOP = {dtypes.FLOAT16: 14, dtypes.BFLOAT16: 126}
"""The exponent that the largest `x` of a pass is given."""
RAW_GAIN = {dtypes.FLOAT16: 2 ** (24 - 14), dtypes.BFLOAT16: 2 ** (133 - 126)}
"""It undoes that exponent and the least half's."""

_MOST_PASSES = 4
"""Of codes in flight."""
_BARRIER_BYTES = 512


@dataclass(frozen=True)
class RawLayout:
    """Of one pass of a block's rows of `x`. See arrange_raw.py."""

    dtype: DType
    rows: int
    bits: int
    groups: int
    """In a step."""

    @property
    def nbytes(self) -> int:
        return self.rows * (2 * PASS + 4 * (1 + SHARED_STEPS * self.groups))


@dataclass(frozen=True)
class RawVariant:
    """Shared memory holds the stages of codes, those of `x`, the warps' factors, and the barriers."""

    config: DecodingConfig
    layout: RawLayout
    decoding: Decoding
    """A run is one, two or four steps, whose scales a lane fetches at once."""
    stepwise: bool
    """Whether a row's scale changes along K."""
    finish: EpilogueConfig

    @property
    def bits(self) -> int:
        return self.layout.bits

    @property
    def groups_together(self) -> int:
        """As many of a step as there are registers for the sums of."""
        return min(self.layout.groups, 128 // self.config.consumers // self.config.rows)

    @property
    def unrolled_steps(self) -> int:
        """With many sums in a pass, the assembler would put off adding them up until it had to spill registers."""
        return SHARED_STEPS if self.layout.groups == 1 else 1

    @property
    def code_bytes(self) -> int:
        """Of one row in a stage."""
        return self.config.code_bytes(self.bits)

    @property
    def x_stage_bytes(self) -> int:
        return round_up(self.layout.nbytes, KIB)

    @property
    def table_bytes(self) -> int:
        """Of a warp's factors. The padding puts the four runs in different banks."""
        return 4 * (128 * self.decoding.count // self.decoding.piece + 32)

    @property
    def passes(self) -> int:
        return min(self._room // (self.config.block_n * self.code_bytes + self.x_stage_bytes), _MOST_PASSES)

    @property
    def code_stages(self) -> int:
        return self.passes * self.config.consumers

    @property
    def x_stages(self) -> int:
        """One more if it fits, since `x` is released later than the codes."""
        return min((self._room - self.x_at) // self.x_stage_bytes, self.passes + 1)

    @property
    def x_at(self) -> int:
        return self.code_stages * TILE_ROWS * self.code_bytes

    @property
    def factors_at(self) -> int:
        return self.x_at + self.x_stages * self.x_stage_bytes

    @property
    def barriers_at(self) -> int:
        return self.factors_at + self._all_factor_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + _BARRIER_BYTES

    @property
    def _all_factor_bytes(self) -> int:
        return 4 * self.config.consumers * self.table_bytes

    @property
    def _room(self) -> int:
        return H100.shared_per_block - self._all_factor_bytes - _BARRIER_BYTES


def is_raw(problem: Problem, config: DecodingConfig) -> bool:
    """Raw codes cost less to decode but more for each sum, so they suit one block of few rows."""
    scheme, piece = problem.weight, decoding_for(problem.weight, STEP).piece
    small = scheme.format.code == dtypes.UINT8 and scheme.format.bits <= 4
    in_groups = scheme.format.bits == 4 and scheme.group[1] == piece >= RUN and problem.k % STEP == 0
    shaped = problem.m <= config.rows <= 16 and (config.tiles, config.steps) == (1, SHARED_STEPS)
    return small and shaped and (piece == STEP or in_groups)


def raw_layouts(problem: Problem, rows: int) -> tuple[RawLayout, Decoding]:
    """A run has two or four groups if each row has a multiple of so many, which keeps their scales aligned."""
    scheme, bits, piece = problem.weight, problem.weight.format.bits, decoding_for(problem.weight, STEP).piece
    layout = RawLayout(problem.dtype if problem.x is None else dtypes.BFLOAT16, rows, bits, STEP // piece)
    count = math.gcd(scheme.groups[2], 4) * piece if bits == 4 and scheme.group[1] == piece else STEP
    return layout, decoding_for(scheme, count)
