"""Planning the causal convolution."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import Varlen

if TYPE_CHECKING:
    import numbakern.scans.convolution.direct
    import numbakern.scans.convolution.sliding

THREADS = 128
RUN = 4
"""Neighbouring channels that a thread of the sliding kernel takes, where they are aligned."""

_MOST_TAPS = 8
_MOST_TOKENS = 32
"""For each thread."""

_CONV1D_SLIDING = KernelRef("conv1d_sliding", lambda: numbakern.scans.convolution.sliding.build)
_CONV1D_DIRECT = KernelRef("conv1d_direct", lambda: numbakern.scans.convolution.direct.build)


@dataclass(frozen=True)
class Filter:
    x: DType
    weight: DType
    bias: DType
    activation: Activation | None

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.x)


@stable_ids("causal_conv1d")
@dataclass(frozen=True)
class Problem:
    filter: Filter
    batch: int
    length: int
    channels: int
    taps: int
    aligned: bool


class Operands(NamedTuple):
    """All but `x` are contiguous."""

    y: View
    x: View
    weight: View
    bias: View | None
    initial: View | None
    final: View | None
    varlen: Varlen
    packed: bool


@dataclass(frozen=True)
class SlidingConfig:
    run: int
    chunk: int = 8
    """Tokens that a thread loads at once."""
    chunks: int = 1
    """How many of those it takes, to pay for loading its weights."""


@dataclass(frozen=True)
class DirectConfig:
    """It has nothing to choose."""


class Sliding(Kernel[Problem, SlidingConfig]):
    name = "sliding"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return f"it keeps at most {_MOST_TAPS} taps in registers" if problem.taps > _MOST_TAPS else None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return "there are too few tokens to slide over" if problem.length <= problem.taps else None

    def choose(self, problem: Problem, hardware: Hardware) -> SlidingConfig:
        run = RUN if problem.aligned and problem.filter.working == dtypes.FLOAT32 else 1
        config = SlidingConfig(run, 16 if run > 1 and problem.filter.x in dtypes.HALVES else 8)
        threads = problem.batch * ceil_div(problem.length, config.chunk) * problem.channels // config.run
        waves = threads // (hardware.multiprocessors * hardware.threads_per_multiprocessor)
        return replace(config, chunks=min(max(waves, 1), _MOST_TOKENS // config.chunk))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SlidingConfig]:
        chosen = self.choose(problem, hardware)
        return (replace(chosen, chunks=chunks) for chunks in sorted({1, 2, 4, chosen.chunks}))

    def launch(self, program: Program, problem: Problem, config: SlidingConfig, operands: Operands) -> None:
        runs, pieces = problem.channels // config.run, ceil_div(problem.length, config.chunk * config.chunks)
        total = problem.batch * pieces * runs
        program.launch(
            _CONV1D_SLIDING,
            (problem.filter, replace(config, chunks=1), problem.taps),
            (*_arguments(operands), problem.length, config.chunk * config.chunks, pieces, runs, total),
            grid=ceil_div(total, THREADS),
            block=THREADS,
        )
        # It took each row of the batch for one sequence with no history. What that got wrong is done again.
        wrong = problem.taps - 1 if operands.packed or operands.initial is not None else 0
        if wrong or operands.packed or operands.final is not None:
            _launch_direct(program, problem, operands, wrong, max(problem.taps - 1, operands.packed))


class Direct(Kernel[Problem, DirectConfig]):
    name = "direct"

    def choose(self, problem: Problem, hardware: Hardware) -> DirectConfig:
        return DirectConfig()

    def launch(self, program: Program, problem: Problem, config: DirectConfig, operands: Operands) -> None:
        typical = problem.batch * problem.length // max(operands.varlen.sequences, 1)
        _launch_direct(program, problem, operands, problem.length, max(typical, 1))


def _launch_direct(program: Program, problem: Problem, operands: Operands, tokens: int, slots: int) -> None:
    """The first `tokens` of each sequence, and its final state, by `slots` threads for each channel."""
    total = operands.varlen.sequences * slots * problem.channels
    states = (operands.initial, operands.final, operands.varlen)
    program.launch(
        _CONV1D_DIRECT,
        problem.filter,
        (*_arguments(operands), *states, problem.channels, problem.taps, tokens, slots, total),
        grid=ceil_div(total, THREADS),
        block=THREADS,
    )


def _arguments(operands: Operands) -> tuple[object, ...]:
    return token_tensor(operands.y), token_tensor(operands.x), operands.weight, operands.bias


KERNELS = (Sliding(), Direct())
