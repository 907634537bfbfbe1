"""Planning the reduction of each line of a view. Long lines go in pieces, whose results are reduced in turn."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.lines import LANES, TeamShape, interleaved, lines_argument
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.arrays.reductions.teamwise

THREADS = 256
_MOST_ABREAST_VALUES = 8
_LEAST_TEAM = 4
"""So that a team's loads cover whole sectors."""
_LEAST_STEPS, _STEPS_WORTH_SPLITTING = 8, 32
_MOST_STEPS = 256
"""Additions in a row into one accumulator. Its rounding error grows with them."""
_WAVES = (4, 2, 8)

_REDUCTION = KernelRef("reduction", lambda: numbakern.arrays.reductions.teamwise.build)


def accumulator_for(name: str, dtype: DType) -> DType:
    """What `name` combines values of `dtype` in. It has at least the 4 bytes that lanes exchange."""
    if dtype.kind in "biu" and name == "sum":
        return dtypes.INT64  # it wraps as every narrower or unsigned type does
    return dtypes.INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtypes.computed_as(dtype)


class Operands(NamedTuple):
    x: View
    y: View
    """Contiguous, with an element for each line."""
    divisor: int
    positions: View | None = None
    """For `argmax` of pieces' results: where each of them came from."""


@dataclass(frozen=True)
class Variant:
    name: str
    source: DType
    accumulator: DType
    result: DType
    run: int
    """Elements in one load."""
    along: bool
    """Whether they are neighbours in one line, rather than from `run` neighbouring lines."""
    rank: int


@stable_ids("reduction")
@dataclass(frozen=True)
class Problem:
    variant: Variant
    lines: int
    """Of runs, where those lie across lines."""
    length: int
    abreast: int

    @classmethod
    def of(cls, name: str, x: View, accumulator: DType, result: DType) -> "Problem":
        along, run = x.unit_stride() and x.shape[-1] > 1, VECTOR_BYTES // x.itemsize
        if not along:
            run = min(run, _MOST_ABREAST_VALUES)
            run = run if x.vectorizable(run, -2) else 1
        lines, neighbours = (extent // (1 if along else run) for extent in (math.prod(x.shape[:-1]), x.shape[-2]))
        abreast = min(next_power_of_two(neighbours), LANES) if interleaved(x) and not along else 1
        return cls(Variant(name, x.dtype, accumulator, result, run, along, x.ndim - 1), lines, x.shape[-1], abreast)

    @property
    def loads(self) -> int:
        """For each line."""
        return ceil_div(self.length, self.variant.run) if self.variant.along else self.length


@dataclass(frozen=True)
class ReductionConfig:
    team: int
    pieces: int


class Teamwise(Kernel[Problem, ReductionConfig]):
    name = "teams"

    def choose(self, problem: Problem, hardware: Hardware) -> ReductionConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ReductionConfig]:
        least = min(problem.loads, _LEAST_TEAM) if problem.abreast == 1 else 1
        size = min(max(problem.loads // _LEAST_STEPS, least), THREADS // problem.abreast)
        teams = TeamShape.of_at_least(size, problem.abreast)
        steps, blocks = ceil_div(problem.loads, teams.size), ceil_div(problem.lines, teams.per_block)
        wave = hardware.multiprocessors * hardware.threads_per_multiprocessor // teams.threads
        most = steps // _LEAST_STEPS if steps > _STEPS_WORTH_SPLITTING else 1
        counts = (max(min(waves * wave // blocks, most), ceil_div(steps, _MOST_STEPS)) for waves in _WAVES)
        for pieces in dict.fromkeys(counts):
            yield ReductionConfig(teams.size, pieces)

    def launch(self, program: Program, problem: Problem, config: ReductionConfig, operands: Operands) -> None:
        variant, teams = problem.variant, TeamShape(config.team, problem.abreast)
        x, y, divisor, sources = operands
        locating = variant.name.startswith("arg")
        length = round_up(ceil_div(problem.length, config.pieces), teams.size * (variant.run if variant.along else 1))
        pieces = ceil_div(problem.length, length)
        values, positions = (None, y) if locating else (y, None)
        if pieces > 1:
            values = program.scratch((y.size, pieces), variant.accumulator)
            positions = program.scratch((y.size, pieces), dtypes.INT64) if locating else None
        name = "sum" if variant.name == "mean" and pieces > 1 else variant.name
        result = variant.accumulator if values is not y else variant.result
        runs = x if variant.along else x[..., :: variant.run, :]
        groups = ceil_div(problem.lines, teams.per_block)
        extent = (problem.lines, problem.length, groups, pieces, length)
        lines = lines_argument(runs, variant.rank)
        program.launch(
            _REDUCTION,
            Variant(name, variant.source, variant.accumulator, result, variant.run, variant.along, variant.rank),
            (lines, runs.shape[:-1], extent, teams.argument, values, positions, sources, divisor),
            grid=groups * pieces,
            block=teams.threads,
            shared=teams.shared_bytes,
        )
        if values is not None and pieces > 1:
            rest = Problem.of(variant.name, values, variant.accumulator, variant.result)
            self.launch(program, rest, self.choose(rest, program.hardware), Operands(values, y, divisor, positions))


KERNELS = (Teamwise(),)
