"""Planning the Hopper kernel for a few rows of `x`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from numbakern.base.hardware import H100, KIB, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.outputs import Finish
from numbakern.gemm.quantized.plans.unpacking import Unpacking, declines_tma, prepare
from numbakern.gemm.quantized.problem import STEP, Operands, Problem

X_COLUMNS = 64
"""`x` is loaded as rows of so many columns, two for each step, which lets lanes read their runs from different banks."""

_MOST_ROWS = 16
_MOST_STAGES = 16
_BARRIER_BYTES = 16 * _MOST_STAGES
_SHAPES = ((4, 4, 2), (2, 4, 3), (2, 2, 4), (2, 1, 8), (1, 1, 8))
"""Tiles, warps and teams."""


@dataclass(frozen=True)
class StreamConfig:
    rows: int
    """Of `x`: 8 or 16."""
    tiles: int
    """Of 16 rows of the weight, for each warp."""
    warps: int
    """That multiply, in each team. One more loads."""
    teams: int
    steps: int = 2
    """In a stage."""

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 1) * self.teams

    def code_bytes(self, bits: int) -> int:
        """Of one row of the weight in a stage."""
        return self.steps * STEP * bits // 8

    def x_at(self, bits: int) -> int:
        return round_up(self.block_n * self.code_bytes(bits), KIB)

    def stage_bytes(self, bits: int) -> int:
        return self.x_at(bits) + self.rows * self.steps * STEP * 2

    def stages(self, bits: int) -> int:
        """Each team has the same number to itself."""
        fitting = min((H100.shared_per_block - _BARRIER_BYTES) // self.stage_bytes(bits), _MOST_STAGES)
        return fitting - fitting % self.teams

    def shared_bytes(self, bits: int) -> int:
        return self.stages(bits) * self.stage_bytes(bits) + _BARRIER_BYTES


@dataclass(frozen=True)
class StreamVariant:
    config: StreamConfig
    unpacking: Unpacking
    stepwise: bool
    """Whether a row's scale changes along K."""
    finish: Finish


class DecodingStream(Kernel[Problem, StreamConfig]):
    name = "decoding_stream"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.m > _MOST_ROWS:
            return f"it takes up to {_MOST_ROWS} rows"
        if problem.k % X_COLUMNS:
            return f"K must be a multiple of {X_COLUMNS}"
        return declines_tma(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> StreamConfig:
        """The narrowest blocks that need the fewest waves."""
        return min(self.candidates(problem, hardware), key=lambda each: (_waves(problem, hardware, each), each.block_n))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[StreamConfig]:
        bits = problem.weight.format.bits
        for shape in _SHAPES:
            config = StreamConfig(round_up(problem.m, 8), *shape, steps=8 // bits)
            while config.stages(bits) < 2 * config.teams and config.code_bytes(bits) > 32:
                config = replace(config, steps=config.steps // 2)
            yield config

    def launch(self, program: Program, problem: Problem, config: StreamConfig, operands: Operands) -> None:
        x, unpacking, source, output = prepare(program, problem, operands)
        if not x.mappable or x.dtype != unpacking.dtype or x.distinct().shape != x.shape:
            x = copies.repack(program, x, unpacking.dtype)
        bits, (m, k) = problem.weight.format.bits, x.shape
        width = ceil_div(problem.n, _waves(problem, program.hardware, config) * program.hardware.multiprocessors)
        codes: Any = source.codes
        box_bytes = min(config.code_bytes(bits), 128)
        maps = (
            x.reshape(m, k // X_COLUMNS, X_COLUMNS).tensor_map((m, STEP // X_COLUMNS, X_COLUMNS)),
            codes.tensor_map((width, box_bytes), box_bytes),
        )
        steps_each = round_up(ceil_div(k, STEP * config.teams), config.steps)
        loaded_bytes = width * config.code_bytes(bits) + m * config.steps * STEP * x.itemsize
        program.launch(
            "numbakern.gemm.quantized.decoding_stream",
            StreamVariant(config, unpacking, problem.weight.groups[2] > 1, output.finish.in_runs_of(1)),
            (*maps, source, output.argument, width, steps_each, loaded_bytes),
            grid=ceil_div(problem.n, width),
            block=config.threads,
            shared=config.shared_bytes(bits),
        )


def _waves(problem: Problem, hardware: Hardware, config: StreamConfig) -> int:
    return ceil_div(problem.n, config.block_n * hardware.multiprocessors)
