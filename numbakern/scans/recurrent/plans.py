"""Planning the kernel that takes one token at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.scans.recurrent.problem import Form, Operands, Problem
from numbakern.scans.recurrent.segments import Pass, SegmentedKernel, choose_segments

if TYPE_CHECKING:
    import numbakern.scans.recurrent.steps

RUN = 4
"""Neighbouring keys that a thread holds together."""
THREADS, MOST_THREADS = 128, 256
"""In a block: as a rule, and where all of it shares one row."""
REDUCTION_BYTES = 8 * MOST_THREADS // 32
"""Of shared memory, for one sum over a block."""

_BUSY_THREADS = 512
"""On a multiprocessor, enough to hide the wait for each token's loads."""
_SHORTEST_SEGMENT = 64

_RECURRENT_FWD = KernelRef("recurrent_fwd", lambda: numbakern.scans.recurrent.steps.build)


@dataclass(frozen=True)
class RecurrentConfig:
    segments: int = 1


@dataclass(frozen=True)
class Steps:
    """`lanes` threads share `rows` rows of the state, and each holds `runs` runs of keys of them."""

    form: Form
    lanes: int
    runs: int
    rows: int
    vectors: bool
    """Whether the tokens' runs are aligned vectors."""
    state_axis: int | None
    """The axis along which those of every state are, if any."""

    @property
    def blocks(self) -> int:
        """That share a multiprocessor, at the least. It caps the registers."""
        light = _is_light(self.form) and self.vectors and self.runs <= 2 and self.lanes <= 32
        return _BUSY_THREADS // THREADS if light else 1


def _is_light(form: Form) -> bool:
    """Whether a thread can do with 128 registers. The other forms take up to twice as many."""
    return not (form.rotates or form.keyed_decay) and form.accumulator.itemsize == 4


def share_keys(keys: int) -> tuple[int, int, int]:
    """The lanes, runs and rows of `Steps`."""
    runs = next_power_of_two(ceil_div(keys, RUN))
    if runs <= 4 * 32:
        lanes = min(max(runs // 2, 1), 32)
        return lanes, runs // lanes, RUN
    return MOST_THREADS, ceil_div(keys, RUN * MOST_THREADS), 1


class Recurrent(SegmentedKernel[RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: Problem, hardware: Hardware) -> RecurrentConfig:
        lanes, _, rows = share_keys(problem.keys)
        threads = problem.sequences * problem.heads * round_up(lanes * ceil_div(problem.values, rows), 32)
        resident = _BUSY_THREADS if _is_light(problem.form) else _BUSY_THREADS // 2
        spare = hardware.multiprocessors * resident // threads if threads and problem.keys else 1
        return RecurrentConfig(choose_segments(problem, spare, _SHORTEST_SEGMENT))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        segments = self.choose(problem, hardware).segments
        yield from map(RecurrentConfig, sorted({1, segments, 2 * segments - 1}))

    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        return operands

    def plan_pass(
        self, program: Program, problem: Problem, config: RecurrentConfig, operands: Operands, form: Form, rows: int
    ) -> Pass:
        return plan_steps(problem, config.segments, operands, form, rows)

    def plan_retry(self, problem: Problem, config: RecurrentConfig, operands: Operands) -> Pass | None:
        return plan_steps(problem, 1, operands, problem.form, problem.values) if config.segments > 1 else None


def plan_steps(problem: Problem, segments: int, operands: Operands, form: Form, rows: int) -> Pass:
    lanes, runs, own_rows = share_keys(problem.keys)
    given = operands.inputs
    wide = (operands.y, given.q, given.k, given.v, given.z, given.a, given.b)
    views = (*wide, given.log_decay if form.keyed_decay else None)
    vectors = all(view.vectorizable(RUN) for view in views if view is not None)
    matrices = [view for view in (operands.initial.matrix, operands.final.matrix) if view is not None]
    axes = (axis for axis in (3, 2) if all(view.vectorizable(RUN, axis) for view in matrices))
    state_axis = next(axes, None) if segments == 1 else None
    steps = Steps(form, lanes, runs, own_rows, vectors, state_axis)
    threads = max(min(round_up(lanes * ceil_div(rows, own_rows), 32), THREADS), lanes, 32)
    shared = 4 * REDUCTION_BYTES if lanes > 32 else 0
    return Pass(_RECURRENT_FWD, steps, threads // lanes * own_rows, threads, shared)
