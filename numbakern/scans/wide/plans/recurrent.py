"""Planning the kernel that takes any wide-key problem, token by token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.params import Output, reduce_partials
from numbakern.scans.sequence_split import segment_length, segments_to_fill
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import token_rows
from numbakern.scans.wide.plans.problem import Operands, Problem

if TYPE_CHECKING:
    import numbakern.scans.wide.recurrent

LANES, WARPS, CHUNK = 32, 8, 8
THREADS = LANES * WARPS
_SHORTEST_SEGMENT = 64

_WIDE_RECURRENT = KernelRef("wide_recurrent", lambda: numbakern.scans.wide.recurrent.build)


@dataclass(frozen=True)
class RecurrentConfig:
    keys: int
    values: int
    """A thread's share of the state. A block's warps lie along the keys, and its lanes along the values."""
    segments: int = 1

    def slices(self, problem: Problem) -> int:
        return ceil_div(problem.keys, self.keys * WARPS)

    def strips(self, problem: Problem) -> int:
        return ceil_div(problem.values, self.values * LANES)

    def blocks(self, problem: Problem) -> int:
        """For one slice of the keys and one segment."""
        return problem.sequences * problem.heads * self.strips(problem)


@dataclass(frozen=True)
class RecurrentVariant:
    config: RecurrentConfig
    q: DType
    v: DType
    working: DType
    normalised: bool
    result: DType | None
    """None if it only finds what each segment adds to the state."""
    retries: bool = False
    """Whether it runs only where the last token's result is not finite."""


_LARGE, _SMALL = RecurrentConfig(16, 4), RecurrentConfig(4, 2)


class Recurrent(Kernel[Problem, RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: Problem, hardware: Hardware) -> RecurrentConfig:
        def cut(config: RecurrentConfig) -> RecurrentConfig:
            typical = problem.length if problem.fresh else problem.length // problem.sequences
            blocks = config.blocks(problem) * config.slices(problem)
            return replace(config, segments=segments_to_fill(hardware, blocks, typical, _SHORTEST_SEGMENT))

        large = cut(_LARGE)
        fills = large.blocks(problem) * large.slices(problem) * large.segments >= hardware.multiprocessors
        covered = 2 * problem.keys > large.keys * WARPS and 2 * problem.values > large.values * LANES
        return large if fills and covered and problem.working == dtypes.FLOAT32 else cut(_SMALL)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        chosen = self.choose(problem, hardware)
        tiles = (_LARGE, RecurrentConfig(8, 4), _SMALL) if problem.working == dtypes.FLOAT32 else (_SMALL,)
        return (replace(tile, segments=chosen.segments) for tile in tiles)

    def launch(self, program: Program, problem: Problem, config: RecurrentConfig, operands: Operands) -> None:
        y, slices, added = operands.y, config.slices(problem), None
        if config.segments > 1:
            added = program.scratch(
                (config.segments, problem.sequences, *operands.q.shape[2:], problem.values), problem.working
            )
            _launch(program, problem, config, operands, None, added, slices)
        # A block takes several slices in turn where the card is full anyway, which bounds the partial sums' memory.
        wanted = ceil_div(2 * program.hardware.multiprocessors, config.blocks(problem) * config.segments)
        splits = ceil_div(slices, ceil_div(slices, wanted))
        if slices == 1 or (splits == 1 and y.dtype == problem.working):
            _launch(program, problem, config, operands, y, added, 1)
        else:
            shares = program.scratch((splits, y.size // problem.values, problem.values), problem.working)
            _launch(program, problem, config, operands, shares, added, splits)
            reduce_partials(program, shares, Output(y.reshape(1, *shares.shape[1:]), problem.working))


def record_final_state(program: Program, problem: Problem, operands: Operands) -> None:
    """The state that a fresh problem leaves, for the kernels that do not form it."""
    if operands.final is not None:
        config = replace(Recurrent().choose(problem, program.hardware), segments=1)
        _launch(program, problem, config, operands, None, operands.final, config.slices(problem))


def record_retry(program: Program, problem: Problem, operands: Operands) -> None:
    """After a quadratic form, run the recurrence for the results that it has left infinite or NaN.

    That form multiplies later values by zero, and its powers of the decay may overflow. The last token shows both.
    """
    y = operands.y
    sums = y if y.dtype == problem.working else program.scratch(y.shape, problem.working)
    _launch(program, problem, _SMALL, operands._replace(final=None), y, None, 1, sums)


def _launch(
    program: Program,
    problem: Problem,
    config: RecurrentConfig,
    operands: Operands,
    result: View | None,
    added: View | None,
    splits: int,
    sums: View | None = None,
) -> None:
    """`sums` makes it a retry, and is where that adds up the slices of the keys."""
    q, v, working = operands.q, operands.v, problem.working
    tile = replace(config, segments=1)
    variant = RecurrentVariant(
        tile, q.dtype, v.dtype, working, problem.normalised, None if result is None else result.dtype, sums is not None
    )
    streams = (token_tensor(q), token_tensor(operands.readers), token_tensor(v))
    planes = result and result.reshape(result.size // operands.y.size * q.shape[0], *operands.y.shape[1:])
    states = (
        operands.decay,
        operands.initial,
        operands.final,
        added,
        operands.varlen._replace(result=token_rows(planes)),
    )
    cuts = (splits, config.segments, segment_length(problem.length, config.segments, CHUNK))
    program.launch(
        _WIDE_RECURRENT,
        variant,
        (
            result,
            sums or result,
            operands.y.size,
            *streams,
            *states,
            problem.heads,
            problem.keys,
            problem.values,
            *cuts,
        ),
        grid=config.blocks(problem) * config.segments * splits,
        block=THREADS,
        shared=CHUNK * (2 * config.keys * WARPS + (1 + WARPS) * config.values * LANES) * working.itemsize,
    )
