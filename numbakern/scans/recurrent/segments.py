"""Launching a recurrence, with each sequence cut into segments where there are too few to fill the card.

A segment takes the state S to `S M + L`. A first pass, the summary, finds L by starting from zero. It finds M from
extra rows of the state, the probes, whose values are 0: they start as the identity, or as one row of ones where M is
diagonal. A small kernel joins the summaries into each segment's starting state, and the last pass gives the outputs.

Segments and chunks form products that the definition does not: M, a score in a half type, or zero times a later
token. So they can give an infinity or a NaN where it gives none. A head of a sequence in which they give one is
therefore run again, token by token, by a last launch whose blocks otherwise end at once.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.recurrent.parameters import Retry, Sizes, as_tensors
from numbakern.scans.recurrent.problem import Form, Operands, Problem, State
from numbakern.scans.sequence_split import count_segments
from numbakern.scans.varlen import Faults, Varlen, make_varlen

if TYPE_CHECKING:
    import numbakern.scans.recurrent.join

Config = TypeVar("Config")

SEGMENT_MULTIPLE = 16
JOINED_ROWS = 8
"""Of the state, for each block of the joining kernel."""
MOST_JOINED_KEYS = 1024
"""It has a thread for each key."""

_SEGMENTS_COMBINE = KernelRef("segments_combine", lambda: numbakern.scans.recurrent.join.build)


@dataclass(frozen=True)
class JoinConfig:
    dtype: DType
    dense: bool
    rotates: bool


class Pass(NamedTuple):
    """How one pass is launched."""

    kernel: KernelRef[Any]
    config: Any
    rows_in_block: int
    threads: int
    shared: int


def choose_segments(problem: Problem, spare: int, shortest: int) -> int:
    """`spare` is how many times over the card could hold the work, and no segment is under `shortest` tokens.

    Two passes take twice the time of one, and probes for a dense M as much again. Joining takes time for each segment.
    """
    length, fewest = problem.mean_length, 4 if problem.form.corrects else 3
    most = math.isqrt(length) if problem.keys <= MOST_JOINED_KEYS else 1
    return count_segments(spare, length, shortest, fewest=fewest, most=most)


class SegmentedKernel(Kernel[Problem, Config]):
    """A kernel of the recurrence. Its config has a field `segments`."""

    @abstractmethod
    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        """The operands in a layout that the kernel takes. If `y` is another view, it is copied back."""

    @abstractmethod
    def plan_pass(
        self, program: Program, problem: Problem, config: Config, operands: Operands, form: Form, rows: int
    ) -> Pass:
        """For a state of `rows` rows."""

    @abstractmethod
    def plan_retry(self, problem: Problem, config: Config, operands: Operands) -> Pass | None:
        """The pass that takes each sequence whole and token by token, unless that is what `config` does."""

    def launch(self, program: Program, problem: Problem, config: Any, operands: Operands) -> None:
        (batch, length), segments = operands.y.shape[:2], config.segments
        prepared, second = self.prepare(program, problem, operands), self.plan_retry(problem, config, operands)
        form = replace(problem.form, types=prepared.inputs.types)
        where = make_varlen(program, batch, length, operands.cu_seqlens, prepared.y)

        starts, retry = State(), Retry()
        if segments > 1:
            rows = problem.values + (problem.keys if form.corrects else 1)
            summaries, starts = (_scratch(program, problem, segments, count) for count in (rows, problem.values))
            plan = self.plan_pass(program, problem, config, prepared, replace(form, summary=True), rows)
            sizes = _sizes(problem, prepared, plan, rows, segments)
            _run(program, plan, prepared._replace(final=summaries), State(), where, sizes, retry, segments - 1)
            _join(program, problem, summaries, starts, sizes)
        plan = self.plan_pass(program, problem, config, prepared, form, problem.values)
        sizes = _sizes(problem, prepared, plan, problem.values, segments)
        if second is not None:
            warps = sizes.slices * plan.threads // 32
            flags: Any = program.scratch((problem.sequences, segments, problem.heads, warps), dtypes.INT32)
            retry = Retry(flags, segments, warps)
        _run(program, plan, prepared, starts, where, sizes, retry, segments)
        if prepared.y is not operands.y:
            copies.copy(program, operands.y, prepared.y)
        if second is not None:
            sizes, where = _sizes(problem, operands, second, problem.values, 1), where._replace(faults=Faults())
            _run(program, second, operands, State(), where, sizes, retry._replace(second=True), 1)


def _sizes(problem: Problem, operands: Operands, plan: Pass, rows: int, segments: int) -> Sizes:
    group, slices = problem.heads // operands.inputs.k.shape[2], max(ceil_div(rows, plan.rows_in_block), 1)
    return Sizes(problem.heads, group, problem.keys, problem.values, problem.pairs, rows, slices, segments)


def _run(
    program: Program,
    plan: Pass,
    operands: Operands,
    starts: State,
    where: Varlen,
    sizes: Sizes,
    retry: Retry,
    segments: int,
) -> None:
    """Launch a pass over the first `segments` of each sequence."""
    tokens, states = as_tensors(*operands.inputs, operands.y), as_tensors(*operands.initial, *starts, *operands.final)
    arguments = (tokens, states, where, sizes, operands.scale, retry)
    grid = where.sequences * segments * sizes.heads * sizes.slices
    program.launch(plan.kernel, plan.config, arguments, grid=grid, block=plan.threads, shared=plan.shared)


def _scratch(program: Program, problem: Problem, segments: int, rows: int) -> State:
    outer, dtype = (problem.sequences * (segments - 1), problem.heads), problem.form.accumulator
    phase = program.scratch((*outer, 1, problem.pairs), dtype) if problem.form.rotates else None
    return State(program.scratch((*outer, rows, problem.keys), dtype), phase)


def _join(program: Program, problem: Problem, summaries: State, starts: State, sizes: Sizes) -> None:
    form, slices = problem.form, ceil_div(problem.values, JOINED_ROWS)
    program.launch(
        _SEGMENTS_COMBINE,
        JoinConfig(form.accumulator, form.corrects, form.rotates),
        (as_tensors(*summaries, *starts), sizes._replace(slices=slices)),
        grid=problem.sequences * problem.heads * slices,
        block=round_up(problem.keys, 32),
        shared=problem.keys * JOINED_ROWS * form.accumulator.itemsize,
    )
