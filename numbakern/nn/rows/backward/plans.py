"""Planning the backward row kernel. Each team takes many rows, and keeps its own sums for the weight and the bias."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.lines import TeamShape, as_rows
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.nn.rows.backward.persistent

MOST_THREADS = 512
"""Of a block, and of a multiprocessor when each thread takes the 128 registers that this leaves it."""
TEAM_BYTES = TeamShape(MOST_THREADS).shared_bytes
"""Of shared memory, for reductions. The weight comes after them."""
_HELD_BYTES = 64
"""Of each row's values in a thread. It has as many cotangents, and sums for the weight and for the bias."""
_ROOM_BYTES = 384
"""Of a thread's registers for all those and the words in flight. Wider types have more runs, and so more addresses."""

_NORM_BWD = KernelRef("norm_bwd", lambda: numbakern.nn.rows.backward.persistent.build)


class Operands(NamedTuple):
    x: View
    dy: View
    dx: View
    residual: View | None = None
    dsum: View | None = None
    """The cotangent of `x + residual`, which is added to `dx`."""
    weight: View | None = None
    dweight: View | None = None
    dbias: View | None = None
    floor: float = 0.0
    """`eps` in the units of `x`."""


@dataclass(frozen=True)
class Features:
    formula: str
    dtype: DType
    residual: DType | None
    weight: DType | None
    dsum: bool
    dweight: bool
    dbias: bool
    run: int
    """Elements in one access: 16 bytes of `x`, or 1 where rows are not aligned."""

    @property
    def computed(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def runs(self) -> int:
        """The most that a thread can hold, beside the next row's, which are on their way."""
        count = _HELD_BYTES // self.computed.itemsize
        added = 0 if self.residual is None else self.residual.itemsize
        loaded = count * ((2 + self.dsum) * self.dtype.itemsize + added)
        needed = loaded + (2 + self.dweight + self.dbias) * _HELD_BYTES
        if self.run == 1 or needed > _ROOM_BYTES - (0 if self.dtype in dtypes.HALVES else _HELD_BYTES):
            return count // 2 // self.run
        return count // self.run * (2 if "softmax" in self.formula and self.dtype in dtypes.HALVES else 1)


@stable_ids("norm_backward")
@dataclass(frozen=True)
class Problem:
    features: Features
    rows: int
    width: int


@dataclass(frozen=True)
class Config:
    runs: int
    """That each thread holds."""
    crowding: int = 1
    """Times `MOST_THREADS`, the threads that are launched for each multiprocessor."""
    prefetch: bool = True
    """Whether the row after the next is fetched into L2."""


@dataclass(frozen=True)
class Variant:
    features: Features
    runs: int
    prefetch: bool
    streamed: bool


class _BackwardKernel(Kernel[Problem, Config]):
    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return next(iter(self.candidates(problem, hardware)))

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        features, rows, width = problem.features, problem.rows, problem.width
        streamed = self.name == Streamed.name
        teams = TeamShape.of_at_least(min(ceil_div(width, config.runs * features.run), MOST_THREADS))
        most = program.hardware.multiprocessors * (config.crowding * MOST_THREADS // teams.threads)
        blocks = ceil_div(rows, teams.per_block)
        blocks = ceil_div(blocks, ceil_div(blocks, most))  # as few as take the same number of turns

        vectors = [vector for vector in (operands.dweight, operands.dbias) if vector is not None]
        sums = program.scratch((blocks * teams.per_block, len(vectors), width), features.computed) if vectors else None
        if streamed and sums is not None:
            copies.fill(program, sums)
        held = None if streamed else operands.weight
        kept = teams.threads * config.runs * features.run * held.itemsize if held else 0
        matrices = (operands.x, operands.residual, operands.dy, operands.dsum, operands.dx)
        places = [(view, view.strides[0] if view else 0) for view in matrices]
        program.launch(
            _NORM_BWD,
            Variant(features, config.runs, config.prefetch, streamed),
            (*places, operands.weight, sums, rows, width, teams.argument, operands.floor),
            grid=blocks,
            block=teams.threads,
            shared=TEAM_BYTES + kept,
        )
        if sums is not None:
            totals = program.scratch(sums.shape[1:], sums.dtype)
            lower_reduction(program, "sum", totals, sums, (0,))
            for index, vector in enumerate(vectors):
                copies.copy(program, vector, totals[index])


class Registers(_BackwardKernel):
    name = "registers"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        most = MOST_THREADS * problem.features.runs * problem.features.run
        return f"a block holds at most {most} elements of such a row" if problem.width > most else None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        most = Config(problem.features.runs)
        yield from (most, replace(most, prefetch=False))
        if most.runs > 1 and problem.width <= MOST_THREADS * (most.runs // 2) * problem.features.run:
            yield from (Config(most.runs // 2, crowding) for crowding in (1, 2))


class Streamed(_BackwardKernel):
    """It reads a row twice, a stretch at a time, and keeps its sums in memory."""

    name = "streamed"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        yield from (Config(problem.features.runs, crowding, False) for crowding in (2, 1))


KERNELS = (Registers(), Streamed())


def lower_backward(program: Program, formula: str, operands: Operands) -> None:
    """Record the gradient of `formula` along the last axis. `dx` and the vectors are contiguous."""
    rows, width = math.prod(operands.x.shape[:-1]), operands.x.shape[-1]
    run = VECTOR_BYTES // operands.x.itemsize
    run = 1 if width % run else run
    x, dy, dx, residual, dsum = (view and as_rows(program, view, run) for view in operands[:5])
    assert x and dy and dx
    extras = [view.dtype if view else None for view in (residual, operands.weight)]
    flags = (dsum is not None, operands.dweight is not None, operands.dbias is not None)
    problem = Problem(Features(formula, x.dtype, extras[0], extras[1], *flags, run), rows, width)
    program.dispatch(KERNELS, problem, operands._replace(x=x, dy=dy, dx=dx, residual=residual, dsum=dsum))
