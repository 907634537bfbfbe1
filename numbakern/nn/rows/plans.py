"""Planning the row kernel. A row is held by one team, or in pieces by a cluster, or else read twice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.lines import LANES, MOST_THREADS, TeamShape, as_lines, interleaved, lines_argument
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.nn.rows.merge
    import numbakern.nn.rows.resident

SUMMARY_FIELDS, MOST_CLUSTERED = 4, 8
_HELD_BYTES = 128
"""Of values in a thread's registers: half of the 64 registers that a block of 1024 threads leaves to each."""
_NARROW_RUNS, _SHORTEST_RAGGED = 8, 256
_PREFETCHED_SHARE = 16
"""Rows that are yet to be read take one part in so many of the L2 cache."""
_PIECE_THREADS, _MERGE_THREADS = 256, 256
_COLUMN_BYTES = 64
"""Of neighbouring columns that a warp reads together."""

_NORM = KernelRef("norm", lambda: numbakern.nn.rows.resident.build)
_NORM_COMBINE = KernelRef("norm_combine", lambda: numbakern.nn.rows.merge.build)


class Operands(NamedTuple):
    x: View
    y: View
    residual: View | None = None
    total: View | None = None
    """Where `x + residual` goes."""
    weight: View | None = None
    bias: View | None = None
    floor: float = 0.0
    """`eps` in the units of `x`."""


@dataclass(frozen=True)
class Features:
    """What is compiled in, whichever kernel runs. An absent operand has no dtype."""

    formula: str
    dtype: DType
    residual: DType | None
    weight: DType | None
    bias: DType | None
    return_sum: bool
    run: int
    """Elements in one access: 16 bytes of `x`, or 1 where rows are not contiguous."""
    ragged: bool
    """Whether rows start or end between vectors. Then each thread may hold one more element, from either edge."""
    rank: int

    @property
    def computed(self) -> DType:
        return dtypes.computed_as(self.dtype)

    def most_threads(self, runs: int) -> int:
        """The largest block leaves 64 registers to each thread, which the hungrier variants would spill from."""
        loaded = sum(max(self.run * dtype.itemsize, 4) for dtype in (self.dtype, self.residual) if dtype is not None)
        held = self.run * self.computed.itemsize
        awkward = self.dtype == dtypes.FLOAT64 or self.run == 1 or (self.ragged and self.weight is not None)
        roomy = runs * max(loaded, held) <= _HELD_BYTES and not awkward
        return MOST_THREADS if roomy else MOST_THREADS // 2


@stable_ids("norm")
@dataclass(frozen=True)
class Problem:
    features: Features
    rows: int
    width: int
    abreast: int
    """Rows that are read together because they are really columns."""

    @property
    def runs(self) -> int:
        return ceil_div(self.width, self.features.run)

    @property
    def most_runs(self) -> int:
        """For each thread."""
        return _HELD_BYTES // (self.features.run * self.features.computed.itemsize)

    @property
    def capacity(self) -> int:
        """The runs of one row that a block can hold."""
        return self.most_runs * self.features.most_threads(self.most_runs) // self.abreast


@dataclass(frozen=True)
class RowConfig:
    runs: int
    """That each thread holds."""
    pieces: int = 1
    """Of a row, each in a block of its own."""
    ahead: int = 0
    """Rows between the one that a team reads and the one that it asks the L2 cache for, if it asks."""

    def teams(self, problem: Problem) -> TeamShape:
        least = 1 if self.pieces == 1 else LANES // problem.abreast + 1  # a piece's team must be a whole block
        edges = 2 * (problem.features.run - 1) * problem.features.ragged
        size = max(ceil_div(problem.runs, self.runs * self.pieces), least, edges)
        return TeamShape.of_at_least(size, problem.abreast)


@dataclass(frozen=True)
class Variant:
    features: Features
    runs: int
    technique: str
    alone: bool
    """Whether a block is one team of several warps. Knowing so shortens each reduction."""
    prefetches: bool


@dataclass(frozen=True)
class MergeVariant:
    formula: str
    computed: DType


class _RowKernel(Kernel[Problem, RowConfig]):
    def choose(self, problem: Problem, hardware: Hardware) -> RowConfig:
        return next(iter(self.candidates(problem, hardware)))

    def launch(self, program: Program, problem: Problem, config: RowConfig, operands: Operands) -> None:
        features, teams = problem.features, config.teams(problem)
        x, y, residual, total, weight, bias, floor = operands
        lines = [lines_argument(view, features.rank) for view in (x, y, residual)]
        length = min(ceil_div(problem.runs, config.pieces) * features.run, problem.width)
        pieces = ceil_div(problem.width, length)
        extent = (problem.rows, problem.width, pieces, length)
        arguments = (*lines, total, weight, bias, x.shape[:-1], extent, teams.argument, floor)
        # A cluster of one block may not use the instruction that sends a summary.
        technique = Registers.name if self.name == Cluster.name and pieces == 1 else self.name
        clustered = technique == Cluster.name
        mailbox_bytes = VECTOR_BYTES + teams.per_block * pieces * SUMMARY_FIELDS * features.computed.itemsize

        def run(summaries: View | None, merged: View | None) -> None:
            program.launch(
                _NORM,
                Variant(features, config.runs, technique, teams.per_block == 1, config.ahead > 0),
                (*arguments, summaries, merged, teams.shared_bytes, config.ahead),
                grid=ceil_div(problem.rows, teams.per_block) * pieces,
                block=teams.threads,
                shared=teams.shared_bytes + clustered * mailbox_bytes,
                cluster=pieces if clustered else 1,
            )

        if self.name != TwoPasses.name:
            run(None, None)
            return
        summaries = program.scratch((problem.rows, pieces, SUMMARY_FIELDS), features.computed)
        merged = program.scratch((problem.rows, SUMMARY_FIELDS), features.computed)
        mergers = TeamShape.of_at_least(min(pieces, _MERGE_THREADS))
        run(summaries, None)
        program.launch(
            _NORM_COMBINE,
            MergeVariant(features.formula, features.computed),
            (summaries, merged, extent, mergers.argument),
            grid=ceil_div(problem.rows, mergers.per_block),
            block=mergers.threads,
            shared=mergers.shared_bytes,
        )
        run(None, merged)


class Registers(_RowKernel):
    name = "registers"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.runs > problem.capacity:
            return f"a block holds at most {problem.capacity * problem.features.run} elements of such a row"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        alone = self.choose(problem, hardware).teams(problem).threads > MOST_THREADS // 2
        if alone and problem.rows > hardware.multiprocessors and hardware.max_cluster > 1:
            return "a block would fill a multiprocessor, so its loads could not overlap another's arithmetic"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        features, most = problem.features, problem.most_runs
        few = max(most // _NARROW_RUNS, 1)
        # A team of a short row is still wide enough to read a whole cache line at once.
        choices = (few, most // 2) if features.run > 1 else (few,)
        first = next((runs for runs in choices if problem.runs <= _NARROW_RUNS * runs), most)
        configs = [RowConfig(runs) for runs in dict.fromkeys((first, most, most // 2, 2 * most))]
        configs = [each for each in configs if each.teams(problem).threads <= features.most_threads(each.runs)]
        if (ahead := _rows_ahead(problem, hardware)) and configs[0].teams(problem).block_wide:
            # The three reductions of `layer_norm` leave too few loads in flight.
            wanted = features.formula == "layer_norm" and features.dtype in dtypes.HALVES and features.residual is None
            configs.insert(0 if wanted else 1, RowConfig(configs[0].runs, ahead=ahead))
        return iter(configs)


def _rows_ahead(problem: Problem, hardware: Hardware) -> int:
    """How far ahead to prefetch, where one instruction can."""
    if hardware.capability < (9, 0) or problem.features.run == 1:
        return 0
    return ceil_div(hardware.l2_bytes // _PREFETCHED_SHARE, problem.runs * VECTOR_BYTES)


def _pieces_for(problem: Problem, threads: int) -> int:
    return max(ceil_div(problem.runs, problem.most_runs * threads // problem.abreast), 2)


def _most_pieces(hardware: Hardware) -> int:
    return min(hardware.max_cluster, MOST_CLUSTERED)


class Cluster(_RowKernel):
    name = "cluster"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (9, 0):
            return "it needs compute capability 9.0"
        if problem.runs > _most_pieces(hardware) * problem.capacity:
            most = _most_pieces(hardware) * problem.capacity * problem.features.run
            return f"a cluster holds at most {most} elements of such a row"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        most = problem.features.most_threads(problem.most_runs)
        counts = (next_power_of_two(_pieces_for(problem, threads)) for threads in (_PIECE_THREADS, most // 2, most))
        for pieces in dict.fromkeys(min(count, _most_pieces(hardware)) for count in counts):
            yield RowConfig(problem.most_runs, pieces, _rows_ahead(problem, hardware))


class TwoPasses(_RowKernel):
    name = "two_passes"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        for pieces in dict.fromkeys(_pieces_for(problem, threads) for threads in (_PIECE_THREADS, 2 * _PIECE_THREADS)):
            yield RowConfig(problem.most_runs, pieces)


KERNELS = (Registers(), Cluster(), TwoPasses())


def _in_phase(first: View, second: View) -> bool:
    """Whether each row is contiguous in both views, with the same elements on the boundaries of vectors."""
    places = zip((first.offset, *first.strides), (second.offset, *second.strides), strict=True)
    contiguous = first.unit_stride() and second.unit_stride() and first.itemsize == second.itemsize
    return contiguous and all((one - other) % VECTOR_BYTES == 0 for one, other in places)


def lower_rows(program: Program, formula: str, operands: Operands, axis: int = -1) -> None:
    """Record `formula` along `axis`. `y` and `total` are contiguous, and so are `weight` and `bias`."""
    x, y, residual, total, weight, bias, _ = operands
    columns = math.prod(y.shape[axis:][1:]) if y.shape[axis] > 1 else 1

    def along(view: View) -> View:
        """Lines of the view. It is first laid out like `y` if it would otherwise be read across its grain."""
        moved = view.moveaxis(axis, -1)
        outer = sum(extent > 1 for extent in view.shape) > 4  # more axes than the kernel may walk
        if interleaved(moved) != (columns > 1) or (outer and columns > 1):
            return copies.contiguous(program, view).moveaxis(axis, -1)
        return moved

    x, y, *added = as_lines(program, along(x), y.moveaxis(axis, -1), *([along(residual)] if residual else []))
    run = VECTOR_BYTES // x.itemsize
    aligned = all(view.vectorizable(run) for view in (x, y, *added))
    ragged = not aligned and y.shape[-1] >= _SHORTEST_RAGGED and all(_in_phase(view, y) for view in (x, *added))
    run = run if aligned or ragged else 1
    residual = added[0] if added else None
    extras = [view.dtype if view else None for view in (residual, weight, bias)]
    features = Features(formula, x.dtype, extras[0], extras[1], extras[2], total is not None, run, ragged, x.ndim - 1)
    abreast = min(next_power_of_two(columns), _COLUMN_BYTES // x.itemsize)
    problem = Problem(features, math.prod(x.shape[:-1]), x.shape[-1], abreast)
    program.dispatch(KERNELS, problem, operands._replace(x=x, y=y, residual=residual))
