"""Planning the forward pass. A row is held by one group of threads, or split over a cluster, or else read twice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import MBARRIER_BYTES, SharedLayout, aligned
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.rowwise import coalesce_outer_axes, interleaved
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import I32, I64, Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.tiles.group_shape import LANES, MAX_THREADS, GroupShape
from numbakern.tiles.narrow_shape import (
    MIN_ROWS,
    THREADS,
    NarrowConfig,
    narrow_declines,
    narrow_defers,
    narrow_layout,
)

if TYPE_CHECKING:
    import numbakern.nn.norm_softmax.forward
    import numbakern.nn.norm_softmax.narrow

STATS_FIELDS, MAX_CLUSTER = 4, 8
_HELD_BYTES = 128
"""The bytes of a row that a thread holds: half of the 64 registers that a block of 1024 threads leaves to each."""
_NARROW_VECTORS, _SHORTEST_PEELED = 8, 256
_PREFETCH_L2_DIVISOR = 16
"""Prefetched rows take the L2 cache's size divided by this."""
_SPLIT_THREADS, _COMBINE_THREADS = 256, 256
_COLUMN_BYTES = 64
"""The bytes of neighbouring columns that a warp reads together."""

_NORM = KernelRef("norm", lambda: numbakern.nn.norm_softmax.forward.build)
_NORM_COMBINE = KernelRef("norm_combine", lambda: numbakern.nn.norm_softmax.forward.build_combine)
_NORM_NARROW_ROWS = KernelRef("norm_narrow_rows", lambda: numbakern.nn.norm_softmax.narrow.build_rows)
_NORM_NARROW_COLUMNS = KernelRef("norm_narrow_columns", lambda: numbakern.nn.norm_softmax.narrow.build_columns)


class Operands(NamedTuple):
    x: View
    y: View
    residual: View | None = None
    s: View | None = None
    """The output for `x + residual`."""
    weight: View | None = None
    bias: View | None = None
    floor: float = 0.0
    """`eps` in the units of `x`."""
    gate: View | None = None
    gate_first: bool = False
    weight_rows: int = 1
    """With groups, each is a row here, and row r has row `r % weight_rows` of the weight."""


@stable_ids(vec_size="run", peeled="ragged")
@dataclass(frozen=True)
class Traits:
    """What is compiled in, whichever kernel runs. An absent operand has no dtype."""

    formula: str
    dtype: DType
    residual: DType | None
    weight: DType | None
    bias: DType | None
    return_sum: bool
    vec_size: int
    """The elements in one access: 16 bytes of `x`, or 1 where rows are not contiguous."""
    peeled: bool
    """Whether rows start or end between vectors. Then each thread may hold one more element, peeled from an edge."""
    rank: int
    gate: DType | None = None
    gate_first: bool = False
    grouped: bool = False
    """Whether the weight has several rows."""

    @property
    def computed(self) -> DType:
        return dtypes.computed_as(self.dtype)

    def max_threads(self, vectors: int) -> int:
        """The largest block leaves 64 registers to each thread, which the hungrier variants would spill from."""
        inputs = (dtype for dtype in (self.dtype, self.residual, self.gate) if dtype is not None)
        loaded = sum(max(self.vec_size * dtype.itemsize, 4) for dtype in inputs)
        held = self.vec_size * self.computed.itemsize
        awkward = self.dtype == dtypes.FLOAT64 or self.vec_size == 1 or (self.peeled and self.weight is not None)
        roomy = vectors * max(loaded, held) <= _HELD_BYTES and not awkward and self.gate is None
        return MAX_THREADS if roomy else MAX_THREADS // 2


@stable_ids("norm", traits="features", interleave="abreast")
@dataclass(frozen=True)
class Problem:
    traits: Traits
    rows: int
    width: int
    interleave: int
    """The rows that are read together because they are really columns."""

    @property
    def vectors(self) -> int:
        return ceil_div(self.width, self.traits.vec_size)

    @property
    def max_vectors(self) -> int:
        """The vectors that a thread can hold."""
        return _HELD_BYTES // (self.traits.vec_size * self.traits.computed.itemsize)

    @property
    def capacity(self) -> int:
        """The vectors of one row that a block can hold."""
        return self.max_vectors * self.traits.max_threads(self.max_vectors) // self.interleave


@stable_ids(vectors="runs", splits="pieces", prefetch_distance="ahead")
@dataclass(frozen=True)
class RowConfig:
    vectors: int
    """The vectors that each thread holds."""
    splits: int = 1
    """The blocks that share a row."""
    prefetch_distance: int = 0
    """How many rows further on a group prefetches into L2, or 0 if it does not."""

    def groups(self, problem: Problem) -> GroupShape:
        least = 1 if self.splits == 1 else LANES // problem.interleave + 1  # a split's group must be a whole block
        edges = 2 * (problem.traits.vec_size - 1) * problem.traits.peeled
        size = max(ceil_div(problem.vectors, self.vectors * self.splits), least, edges)
        return GroupShape.of_at_least(size, problem.interleave)


@dataclass(frozen=True)
class KernelTraits:
    op: Traits
    vectors: int
    kernel: str
    """The name of one of `KERNELS`."""
    block_per_row: bool
    """Whether a block is one group of several warps. Knowing so shortens each reduction."""
    prefetches: bool


@dataclass(frozen=True)
class CombineTraits:
    formula: str
    computed: DType


class RowSplits(NamedTuple):
    """The kernels' parameter for how the rows are split."""

    rows: I64
    width: I64
    splits: I32
    split_length: I32
    """The elements in each split but the last."""


class _RowKernel(Kernel[Problem, RowConfig]):
    def choose(self, problem: Problem, hardware: Hardware) -> RowConfig:
        return next(iter(self.candidates(problem, hardware)))

    def launch(self, program: Program, problem: Problem, config: RowConfig, operands: Operands) -> None:
        traits, groups = problem.traits, config.groups(problem)
        x, y, residual, s, weight, bias, floor, gate = operands[:8]
        length = min(ceil_div(problem.vectors, config.splits) * traits.vec_size, problem.width)
        splits = ceil_div(problem.width, length)
        row_splits = RowSplits(rows=problem.rows, width=problem.width, splits=splits, split_length=length)
        # A cluster of one block may not use `st.async`.
        kernel = Registers.name if self.name == Cluster.name and splits == 1 else self.name
        clustered = kernel == Cluster.name
        stats_bytes = groups.per_block * splits * STATS_FIELDS * traits.computed.itemsize
        smem = SharedLayout(
            reduce=groups.shared_bytes,
            barrier=clustered * MBARRIER_BYTES,
            stats=aligned(VECTOR_BYTES, clustered * stats_bytes),
        )

        def launch_pass(partial_stats: View | None = None, row_stats: View | None = None) -> None:
            arguments = Arguments(
                x=x.tensor(),
                y=y.tensor(),
                residual=tensor_of(residual, x.ndim),
                s=tensor_of(s, 0).address,
                weight=tensor_of(weight, 0).address,
                bias=tensor_of(bias, 0).address,
                shape=x.shape[:-1],
                problem=row_splits,
                planned=groups.params,
                floor=floor,
                partial_stats=tensor_of(partial_stats, 0).address,
                row_stats=tensor_of(row_stats, 0).address,
                barrier_offset=smem["barrier"].start,
                prefetch_distance=config.prefetch_distance,
                gate=tensor_of(gate, x.ndim),
                weight_rows=operands.weight_rows,
            )
            program.launch(
                _NORM,
                KernelTraits(traits, config.vectors, kernel, groups.per_block == 1, config.prefetch_distance > 0),
                arguments,
                grid=ceil_div(problem.rows, groups.per_block) * splits,
                block=groups.threads,
                shared=smem.nbytes,
                cluster=splits if clustered else 1,
            )

        if self.name != TwoPasses.name:
            launch_pass()
            return
        partials = program.scratch((problem.rows, splits, STATS_FIELDS), traits.computed)
        launch_pass(partial_stats=partials)
        launch_pass(row_stats=_combine(program, traits, partials, row_splits, _COMBINE_THREADS))


def _combine(program: Program, traits: Traits, partials: View, splits: RowSplits, most_threads: int) -> View:
    """The statistics of each row, from those of its splits."""
    stats = program.scratch((splits.rows, STATS_FIELDS), traits.computed)
    groups = GroupShape.of_at_least(min(splits.splits, most_threads))
    program.launch(
        _NORM_COMBINE,
        CombineTraits(traits.formula, traits.computed),
        Arguments(partial_stats=partials.address, row_stats=stats.address, problem=splits, groups=groups.params),
        grid=ceil_div(splits.rows, groups.per_block),
        block=groups.threads,
        shared=groups.shared_bytes,
    )
    return stats


class Registers(_RowKernel):
    name = "registers"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.vectors > problem.capacity:
            return f"a block holds at most {problem.capacity * problem.traits.vec_size} elements of such a row"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        fills_sm = self.choose(problem, hardware).groups(problem).threads > MAX_THREADS // 2
        if fills_sm and problem.rows > hardware.multiprocessors and hardware.max_cluster > 1:
            return "a block would fill a multiprocessor, so its loads could not overlap another's arithmetic"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        traits, most = problem.traits, problem.max_vectors
        few = max(most // _NARROW_VECTORS, 1)
        # A group of a short row is still wide enough to read a whole cache line at once.
        choices = (few, most // 2) if traits.vec_size > 1 else (few,)
        first = next((vectors for vectors in choices if problem.vectors <= _NARROW_VECTORS * vectors), most)
        configs = [RowConfig(vectors) for vectors in dict.fromkeys((first, most, most // 2, 2 * most))]
        configs = [each for each in configs if each.groups(problem).threads <= traits.max_threads(each.vectors)]
        if (distance := _prefetch_distance(problem, hardware)) and configs[0].groups(problem).block_wide:
            # The three reductions of `layer_norm` leave too few loads in flight.
            wanted = traits.formula == "layer_norm" and traits.dtype in dtypes.HALVES and traits.residual is None
            configs.insert(0 if wanted else 1, RowConfig(configs[0].vectors, prefetch_distance=distance))
        return iter(configs)


def _prefetch_distance(problem: Problem, hardware: Hardware) -> int:
    """The distance in rows at which to prefetch, on cards that have a bulk prefetch."""
    if hardware.capability < (9, 0) or problem.traits.vec_size == 1:
        return 0
    return ceil_div(hardware.l2_bytes // _PREFETCH_L2_DIVISOR, problem.vectors * VECTOR_BYTES)


def _splits_for(problem: Problem, threads: int) -> int:
    return max(ceil_div(problem.vectors, problem.max_vectors * threads // problem.interleave), 2)


def _max_splits(hardware: Hardware) -> int:
    return min(hardware.max_cluster, MAX_CLUSTER)


class Cluster(_RowKernel):
    name = "cluster"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (9, 0):
            return "it needs compute capability 9.0"
        if problem.vectors > _max_splits(hardware) * problem.capacity:
            most = _max_splits(hardware) * problem.capacity * problem.traits.vec_size
            return f"a cluster holds at most {most} elements of such a row"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        most = problem.traits.max_threads(problem.max_vectors)
        counts = (next_power_of_two(_splits_for(problem, threads)) for threads in (_SPLIT_THREADS, most // 2, most))
        for splits in dict.fromkeys(min(count, _max_splits(hardware)) for count in counts):
            yield RowConfig(problem.max_vectors, splits, _prefetch_distance(problem, hardware))


class TwoPasses(_RowKernel):
    name = "two_passes"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RowConfig]:
        for splits in dict.fromkeys(_splits_for(problem, threads) for threads in (_SPLIT_THREADS, 2 * _SPLIT_THREADS)):
            yield RowConfig(problem.max_vectors, splits)


@dataclass(frozen=True)
class NarrowTraits:
    formula: str
    dtype: DType
    columns: int = 0
    """It is compiled in only for the kernel that works along the rows, which also takes a weight and a bias."""
    weight: DType | None = None
    bias: DType | None = None
    first_pass: bool = False


class Narrow(Kernel[Problem, NarrowConfig]):
    """For a matrix with a few columns. Those are the problem's rows if they are interleaved."""

    name = "narrow"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        traits = problem.traits
        if traits.rank > 1 or traits.residual is not None or traits.return_sum or traits.gate or traits.grouped:
            return "it takes one matrix, with no residual, sum, gate or groups"
        return narrow_declines(self._matrix(problem)[1], traits.dtype)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        # In float64, the general kernel is slower for strided rows than this one is with its bank conflicts.
        whole_rows = problem.interleave == 1 and (problem.traits.vec_size > 1 or problem.traits.dtype == dtypes.FLOAT32)
        return narrow_defers(*self._matrix(problem), problem.traits.dtype, whole_rows)

    def choose(self, problem: Problem, hardware: Hardware) -> NarrowConfig:
        for_kernel = NarrowConfig.for_rows if problem.interleave == 1 else NarrowConfig.for_columns
        return for_kernel(self._matrix(problem)[1], problem.traits.dtype)

    def launch(self, program: Program, problem: Problem, config: NarrowConfig, operands: Operands) -> None:
        traits, (rows, columns), (x, y, _, _, weight, bias, floor) = problem.traits, self._matrix(problem), operands[:7]
        shape = config.shape(rows, columns)

        def launch(kernel: KernelRef[NarrowTraits], compiled: NarrowTraits, **addresses: int) -> None:
            source, target = (
                view.tensor() if problem.interleave == 1 else view.moveaxis(0, 1).tensor() for view in (x, y)
            )
            smem = narrow_layout(shape, x.dtype, STATS_FIELDS * x.itemsize * compiled.first_pass)
            arguments = Arguments(x=source, y=target, **addresses, shape=shape, floor=floor)
            program.launch(kernel, compiled, arguments, grid=shape.tiles, block=THREADS, shared=smem.nbytes)

        if problem.interleave == 1:
            compiled = NarrowTraits(traits.formula, x.dtype, columns, traits.weight, traits.bias)
            launch(_NORM_NARROW_ROWS, compiled, weight=tensor_of(weight, 0).address, bias=tensor_of(bias, 0).address)
            return
        partials = program.scratch((columns, shape.tiles, STATS_FIELDS), x.dtype)
        splits = RowSplits(rows=columns, width=rows, splits=shape.tiles, split_length=shape.tile_rows)
        launch(_NORM_NARROW_COLUMNS, NarrowTraits(traits.formula, x.dtype, first_pass=True), stats=partials.address)
        stats = _combine(program, traits, partials, splits, MAX_THREADS)
        launch(_NORM_NARROW_COLUMNS, NarrowTraits(traits.formula, x.dtype), stats=stats.address)

    def _matrix(self, problem: Problem) -> tuple[int, int]:
        return (problem.rows, problem.width) if problem.interleave == 1 else (problem.width, problem.rows)


KERNELS = (Narrow(), Registers(), Cluster(), TwoPasses())


def _same_alignment(first: View, second: View) -> bool:
    """Whether each row is contiguous in both views, with the same elements on the boundaries of vectors."""
    offsets = zip((first.offset, *first.strides), (second.offset, *second.strides), strict=True)
    contiguous = first.unit_stride() and second.unit_stride() and first.itemsize == second.itemsize
    return contiguous and all((one - other) % VECTOR_BYTES == 0 for one, other in offsets)


def in_groups(group_size: int | None, x: View, *others: View | None) -> tuple[int, list[Any]]:
    """The groups in a row of `x`, and all the views, broadcast to `x`, with each group as a row."""
    views = [view and view.broadcast_to(x.shape) for view in (x, *others)]
    if group_size is None or group_size == x.shape[-1]:
        return 1, views
    groups = x.shape[-1] // group_size
    return groups, [view and view.reshape(*x.shape[:-1], groups, group_size) for view in views]


def lower_rows(program: Program, formula: str, operands: Operands, axis: int = -1) -> None:
    """Record `formula` along `axis`. `y` and `s` are contiguous, and so are `weight` and `bias`."""
    x, y, residual, s, weight, bias, _, gate, gate_first, weight_rows = operands
    columns = math.prod(y.shape[axis:][1:]) if y.shape[axis] > 1 else 1

    # The narrow kernels read any layout of a matrix as it is.
    plain = x.ndim == 2 and residual is None and s is None and gate is None and weight_rows == 1
    narrow = plain and not (narrow_declines(x.shape[1], x.dtype) or x.shape[0] < MIN_ROWS)

    def along(view: View) -> View:
        """The view with `axis` last. It is first laid out like `y` if its loads would otherwise not coalesce."""
        moved = view.moveaxis(axis, -1)
        outer = sum(extent > 1 for extent in view.shape) > 4  # more axes than the kernel may walk
        if (interleaved(moved) != (columns > 1) and not narrow) or (outer and columns > 1):
            return copies.contiguous(program, view).moveaxis(axis, -1)
        return moved

    views = along(x), y.moveaxis(axis, -1), *map(along, filter(None, (residual, gate)))
    x, y, *added = coalesce_outer_axes(program, *views)
    vec_size = VECTOR_BYTES // x.itemsize
    vectorizable = all(view.vectorizable(vec_size) for view in (x, y, *added))
    peelable = y.shape[-1] >= _SHORTEST_PEELED and all(_same_alignment(view, y) for view in (x, *added))
    peeled = peelable and not vectorizable and gate is None
    vec_size = vec_size if vectorizable or peeled else 1
    residual, gate = residual and added[0], gate and added[-1]
    extras: list[Any] = [view and view.dtype for view in (residual, weight, bias, gate)]
    optional = extras[3], gate_first, weight is not None and weight_rows > 1
    traits = Traits(
        formula, x.dtype, extras[0], extras[1], extras[2], s is not None, vec_size, peeled, x.ndim - 1, *optional
    )
    interleave = min(next_power_of_two(columns), _COLUMN_BYTES // x.itemsize)
    problem = Problem(traits, math.prod(x.shape[:-1]), x.shape[-1], interleave)
    program.dispatch(KERNELS, problem, operands._replace(x=x, y=y, residual=residual, gate=gate))
