"""Planning Mamba-1's two kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.sequence_split import segment_length, segments_to_fill
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import Varlen

if TYPE_CHECKING:
    import numbakern.scans.selective.fused
    import numbakern.scans.selective.step

STEP_THREADS, STEP_LANES = 128, 4
_MOST_LANES = 8
_SHORTEST_SEGMENT = 64

_SELECTIVE_SCAN_FUSED = KernelRef("selective_scan_fused", lambda: numbakern.scans.selective.fused.build)
_SELECTIVE_SCAN_STEP = KernelRef("selective_scan_step", lambda: numbakern.scans.selective.step.build)


@dataclass(frozen=True)
class Features:
    """What is compiled in, whichever the kernel."""

    x: DType
    dt: DType
    projections: DType
    z: DType | None
    softplus: bool

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.x)


@stable_ids("selective_scan")
@dataclass(frozen=True)
class Problem:
    features: Features
    sequences: int
    length: int
    channels: int
    groups: int
    size: int
    packed: bool


class Operands(NamedTuple):
    """`A`, `D`, `dt_bias` and the states are contiguous, in the working dtype."""

    y: View
    x: View
    dt: View
    z: View | None
    A: View
    B: View
    C: View
    D: View | None
    dt_bias: View | None
    initial: View | None
    final: View | None
    varlen: Varlen


class Layout(NamedTuple):
    """Of shared memory, in bytes. It starts with two buffers of B and C."""

    steps: int
    """Δ and Δx of each token and channel."""
    gates: int
    shares: int
    """The parts of the results, in a row for each lane that adds some up."""
    shares_pitch: int
    nbytes: int


@dataclass(frozen=True)
class FusedConfig:
    lanes: int
    """Threads that share a channel."""
    entries: int
    """Of the state, in each thread."""
    chunk: int
    """Tokens that are loaded at once. A multiple of `lanes`."""
    threads: int = 128
    segments: int = 1
    """Pieces of time that run side by side."""

    @property
    def size(self) -> int:
        return self.lanes * self.entries

    def layout(self, working: DType) -> Layout:
        steps = 4 * self.chunk * self.size * working.itemsize
        row = self.chunk // self.lanes * self.threads * working.itemsize
        shares, pitch = steps + 3 * row, row + VECTOR_BYTES
        return Layout(steps, steps + 2 * row, shares, pitch, shares + self.lanes * pitch)

    def blocks_per_group(self, problem: Problem) -> int:
        return ceil_div(problem.channels // problem.groups, self.threads // self.lanes)

    def blocks(self, problem: Problem) -> int:
        return problem.sequences * problem.groups * self.blocks_per_group(problem)


@dataclass(frozen=True)
class FusedVariant:
    features: Features
    config: FusedConfig
    summarizes: bool = False
    """Whether it only finds what each segment adds to the state, and the sum of its Δ."""
    continues: bool = False
    """Whether it adds the sums over earlier entries of a state that is too large for one launch."""
    finishes: bool = True
    """Whether it writes `y`, and not such sums."""


class Fused(Kernel[Problem, FusedConfig]):
    name = "fused"

    def choose(self, problem: Problem, hardware: Hardware) -> FusedConfig:
        wide = problem.features.working == dtypes.FLOAT64
        size = max(next_power_of_two(problem.size), 4)
        entries = min(size, 4 if wide else 8 if size <= 64 else 16)
        lanes = min(size // entries, _MOST_LANES)
        config = FusedConfig(lanes, entries, lanes if wide else max(lanes, 8 if size > 16 else 16))
        typical = problem.length // problem.sequences if problem.packed else problem.length
        return replace(config, segments=segments_to_fill(hardware, config.blocks(problem), typical, _SHORTEST_SEGMENT))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[FusedConfig]:
        chosen = self.choose(problem, hardware)
        yield chosen
        if problem.features.working == dtypes.FLOAT32:
            for lanes in (2, 4, 8):
                for chunk in (8, 16) if lanes == chosen.lanes else (16,):
                    config = replace(chosen, lanes=lanes, entries=chosen.size // lanes, chunk=chunk)
                    if 4 <= config.entries <= 16 and config != chosen:
                        yield config

    def launch(self, program: Program, problem: Problem, config: FusedConfig, operands: Operands) -> None:
        working, states = problem.features.working, (problem.sequences, config.segments, problem.channels)
        span = segment_length(problem.length, config.segments, config.chunk)
        added = program.scratch((*states, problem.size), working) if config.segments > 1 else None
        elapsed = program.scratch(states, working) if config.segments > 1 else None
        sums = program.scratch(operands.y.shape, working) if problem.size > config.size else None
        shape = (problem.channels, problem.groups, config.blocks_per_group(problem), problem.size)
        for first in range(0, problem.size, config.size):
            last = first + config.size >= problem.size
            variant = FusedVariant(problem.features, replace(config, segments=1), False, first > 0, last)
            summary = replace(variant, features=replace(problem.features, z=None), summarizes=True)
            for each in [replace(summary, continues=False, finishes=True)] * (config.segments > 1) + [variant]:
                arguments = (*_arguments(operands), token_tensor(sums), added, elapsed, operands.varlen)
                program.launch(
                    _SELECTIVE_SCAN_FUSED,
                    each,
                    (*arguments, *shape, first, config.segments, span),
                    grid=config.blocks(problem) * config.segments,
                    block=config.threads,
                    shared=config.layout(working).nbytes,
                )


@dataclass(frozen=True)
class StepConfig:
    run: int
    """Neighbouring entries of the state that a thread moves at once."""


class Step(Kernel[Problem, StepConfig]):
    name = "step"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "it takes one token for each row of the batch" if problem.length != 1 or problem.packed else None

    def choose(self, problem: Problem, hardware: Hardware) -> StepConfig:
        return StepConfig(1 if problem.size % 4 else 4)

    def launch(self, program: Program, problem: Problem, config: StepConfig, operands: Operands) -> None:
        rows = problem.sequences * problem.channels
        program.launch(
            _SELECTIVE_SCAN_STEP,
            (problem.features, config),
            (*_arguments(operands), rows, problem.channels, problem.channels // problem.groups, problem.size),
            grid=ceil_div(rows * STEP_LANES, STEP_THREADS),
            block=STEP_THREADS,
        )


def _arguments(operands: Operands) -> tuple[object, ...]:
    """The kernels' `Tokens` and `Parameters`."""
    tokens = tuple(map(token_tensor, (operands.y, operands.x, operands.dt, operands.z, operands.B, operands.C)))
    return tokens, (operands.A, operands.D, operands.dt_bias, operands.initial, operands.final)


KERNELS = (Step(), Fused())
