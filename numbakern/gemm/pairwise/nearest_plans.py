"""Planning `nearest`: a cascade of searches, each for the rows that the one before left in doubt.

    a float16 product (wgmma or mma)  →  the direct search in float32  →  the direct search in float64

Each is followed by a merge of its splits and by rescoring. All are launched, and those with no rows end at once, so the
host never waits. A large k has no lists: blocks of rows get all their distances, and then `topk`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from numbakern.arrays.topk.plans import record_topk
from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType, computed_as
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments, divmod_by
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.pairwise.nearest_params import (
    BLOCK_N,
    CENTRE_THREADS,
    DIRECT,
    DIRECT_TILE,
    EXACT,
    FILTER_ENTRY_BYTES,
    LARGEST_HALF,
    MMA_BLOCK_K,
    PRODUCT,
    THREADS,
    UNIT,
    VECTOR,
    WGMMA_BLOCK_K,
    Bound,
    DirectTraits,
    ExactTraits,
    Frame,
    Lists,
    MmaConfig,
    MmaTraits,
    PointsParams,
    PointsTraits,
    PrepareTraits,
    Queries,
    RescoreTraits,
    Results,
    TermRule,
    Tiling,
    WgmmaConfig,
    frame_layout,
    merge_layout,
)
from numbakern.quantization.params import QTensor, code_traits, contiguous_parts, qtensor
from numbakern.quantization.scheme import Parts, Scheme

if TYPE_CHECKING:
    import numbakern.gemm.pairwise.nearest_direct
    import numbakern.gemm.pairwise.nearest_merge
    import numbakern.gemm.pairwise.nearest_mma
    import numbakern.gemm.pairwise.nearest_prepare
    import numbakern.gemm.pairwise.nearest_rescore
    import numbakern.gemm.pairwise.nearest_wgmma

_FRAME = KernelRef("nearest_frame", lambda: numbakern.gemm.pairwise.nearest_prepare.build_frame)
_PREPARE = KernelRef("nearest_prepare", lambda: numbakern.gemm.pairwise.nearest_prepare.build)
_WGMMA = KernelRef("nearest_wgmma", lambda: numbakern.gemm.pairwise.nearest_wgmma.build)
_MMA = KernelRef("nearest_mma", lambda: numbakern.gemm.pairwise.nearest_mma.build)
_DIRECT = KernelRef("nearest_direct", lambda: numbakern.gemm.pairwise.nearest_direct.build)
_MERGE = KernelRef("nearest_merge", lambda: numbakern.gemm.pairwise.nearest_merge.build)
_RESCORE = KernelRef("nearest_rescore", lambda: numbakern.gemm.pairwise.nearest_rescore.build)

LONGEST_LIST = 256
"""The largest k that is found through lists."""
_FEW_DIMENSIONS = 8
_MOST_DIMENSIONS = 1 << 16
"""Beyond this, the error of a float32 sum has no useful bound."""
_SMALL_WORK = 1 << 24
"""A search of so few terms takes less time than the launches that a product needs."""
_LONGEST_WITHOUT_HEAPS, _WIDEST_WITHOUT_HEAPS = 1 << 15, 512
"""With k = 1, such a corpus is searched in registers. Beyond it heaps cost little, and leave fewer rows in doubt."""
_LANE_VECTORS = 4
_MOST_SPLITS = 1024
_SHARED_HEAP_BYTES = 16 << 10
_DIRECT_BLOCKS_PER_SM, _RESCORE_BLOCKS_PER_SM = 4, 32
_HALF_ROUNDING = 2.0**-11
_WARPS = THREADS // 32

_ALL_ROWS = Queries(rows=0, size=0)
_NO_FRAME = Frame(centre=0, scale=0)
_NO_CODES = QTensor(0, 0, 0, 0, 0, 0, 0, *[divmod_by(1)] * 5)
_EXACT = Bound(EXACT, 0, 0, 0, 0, 0, 0, 0, 0)

Config = TypeVar("Config", WgmmaConfig, MmaConfig)


class PointSet(NamedTuple):
    """Queries or a corpus, as the kernels take them."""

    traits: PointsTraits
    params: PointsParams
    dense: View | None

    @classmethod
    def of(cls, view: View) -> "PointSet":
        params = PointsParams(view.tensor(), _NO_CODES, *view.shape)
        return cls(PointsTraits(view.dtype, view.vectorizable(VECTOR)), params, view)

    @classmethod
    def quantized(cls, program: Program, parts: Parts, scheme: Scheme) -> "PointSet":
        params = PointsParams(tensor_of(None, 2), qtensor(contiguous_parts(program, parts), scheme), *scheme.shape)
        return cls(PointsTraits(FLOAT32, True, code_traits(scheme, VECTOR)), params, None)

    @property
    def is_operand(self) -> bool:
        """Whether the tensor cores can read it where it lies."""
        view = self.dense
        return (
            view is not None
            and view.dtype == FLOAT16
            and self.traits.vectorized
            and view.mappable
            and all(view.strides)
        )


@stable_ids("nearest")
@dataclass(frozen=True)
class NearestProblem:
    m: int
    n: int
    d: int
    k: int
    metric: str
    x_dtype: DType
    y_dtype: DType
    quantized: bool

    @property
    def work(self) -> DType:
        """The narrower float that holds the coordinates of both sets."""
        single = all(np.can_cast(computed_as(dtype), FLOAT32) for dtype in (self.x_dtype, self.y_dtype))
        return FLOAT32 if single else FLOAT64

    @property
    def heaps(self) -> bool:
        return self.k > 1 or self.n > _LONGEST_WITHOUT_HEAPS or self.d > _WIDEST_WITHOUT_HEAPS

    @property
    def capacity(self) -> int:
        """The length of a product's lists. It leaves room for the points that are as near as the k-th in float16.

        Their number grows with k, and with √D, by which distances concentrate.
        """
        spare = (self.k // 4 + 6) * math.sqrt(min(max(self.d / 384, 1), 4))
        return self.k + int(spare) if self.heaps else 3

    @property
    def lanes(self) -> int:
        """The lanes that share a point."""
        return min(next_power_of_two(max(ceil_div(self.d, _LANE_VECTORS * VECTOR), 1)), 32)

    def heap_bytes(self, rows: int) -> int:
        return rows * self.capacity * FILTER_ENTRY_BYTES * self.heaps


class Operands(NamedTuple):
    x: PointSet
    y: PointSet
    distances: View
    indices: View


def _address(view: View | None) -> int:
    return tensor_of(view, 0).address


def _exact_traits(problem: NearestProblem, operands: Operands) -> ExactTraits:
    metric = "sqeuclidean" if problem.metric == "euclidean" else problem.metric
    return ExactTraits(operands.x.traits, operands.y.traits, metric)


class _Cascade:
    """Records the searches of one call. `queries` are those of the next."""

    def __init__(self, program: Program, problem: NearestProblem, operands: Operands) -> None:
        self.program, self.problem, self.operands = program, problem, operands
        self.queries, self.pairs = _ALL_ROWS, _exact_traits(problem, operands)
        self.counters = program.scratch((3,), INT32)
        """The rows that the first and the second search leave in doubt, and the `Bound`'s `void`."""
        copies.fill(program, self.counters)
        *counts, self.void = (self.counters[i:].address for i in range(3))
        self._doubtful = [Queries(rows=program.scratch((problem.m,), INT32).address, size=count) for count in counts]
        keys = program.scratch(operands.indices.shape, INT64) if problem.k > 1 else None
        self._results = Results(
            operands.distances.address,
            operands.indices.address,
            _address(keys),
            problem.k,
            problem.metric == "euclidean",
        )

    def lists(self, cost: DType, capacity: int, room: int, most_splits: int) -> Lists:
        """An exact search needs no more than k of a query's entries, and any other gains from those that it has."""
        merged_capacity = capacity if cost == FLOAT64 else 2 * capacity + 8
        merged_rows = min(self.problem.m, room // 2) * (most_splits > 1)
        entries, merged = (
            self.program.scratch((*shape, 2), cost)
            for shape in ((max(room, self.problem.m), capacity), (merged_rows, merged_capacity))
        )
        return Lists(entries.address, capacity, room, most_splits, merged.address, merged_capacity)

    def finish(self, cost: DType, lists: Lists, bound: Bound) -> None:
        """Merge and rescore the lists of a search."""
        program, problem, (x, y, distances, _) = self.program, self.problem, self.operands
        most_blocks = _RESCORE_BLOCKS_PER_SM * program.hardware.multiprocessors
        if self.queries is not _ALL_ROWS:  # there may be no row at all, and a block that ends at once still costs time
            most_blocks //= 4
        if lists.most_splits > 1:
            arguments = Arguments(queries=self.queries, m=problem.m, lists=lists)
            grid, shared = min(ceil_div(problem.m, _WARPS), most_blocks), merge_layout(lists.most_splits).nbytes
            program.launch(_MERGE, cost, arguments, grid=grid, block=THREADS, shared=shared)
        doubtful = _ALL_ROWS if bound.kind == EXACT else self._doubtful.pop(0)
        arguments = Arguments(
            x=x.params,
            y=y.params,
            queries=self.queries,
            lists=lists,
            bound=bound,
            out=self._results,
            doubtful=doubtful,
            lanes=problem.lanes,
        )
        grid = min(ceil_div(problem.m * problem.lanes, THREADS), most_blocks)
        program.launch(_RESCORE, RescoreTraits(self.pairs, distances.dtype), arguments, grid=grid, block=THREADS)
        self.queries = doubtful

    def record(self, *products: Callable[[], None]) -> None:
        """The search by a product, if there is one, and the direct searches."""
        lasting = self.program.scratch_bytes
        for search in (*products, self._search_float32, self._search_float64):
            with self.program.reusing_scratch(lasting):
                search()

    def _search_float32(self) -> None:
        """Only a sum of squares has a relative bound, and only if float32 holds the points."""
        d, k = self.problem.d, self.problem.k
        if self.problem.work == FLOAT32 and self.pairs.metric == "sqeuclidean" and d <= _MOST_DIMENSIONS:
            bound = _EXACT._replace(kind=DIRECT, accumulation=(d + 4) * 2.0**-23, underflow=d * 2.0**-126)
            self._search(FLOAT32, k + k // 8 + 3, bound)

    def _search_float64(self) -> None:
        self._search(FLOAT64, self.problem.k + 1, _EXACT)

    def _search(self, cost: DType, capacity: int, bound: Bound) -> None:
        program, problem, (x, y, *_) = self.program, self.problem, self.operands
        blocks = _DIRECT_BLOCKS_PER_SM * program.hardware.multiprocessors

        # There are lists for every thread of a full card, unless they would outweigh the points
        most_splits = min(ceil_div(problem.n, max(DIRECT_TILE, capacity)), _MOST_SPLITS)
        affordable = (problem.m + problem.n) * max(problem.d, 8) // (4 * capacity)
        room = min(problem.m * most_splits, blocks * THREADS, affordable)
        lists = self.lists(cost, capacity, room, most_splits)
        heap_bytes = THREADS * capacity * 2 * cost.itemsize
        in_shared = heap_bytes <= _SHARED_HEAP_BYTES
        traits = DirectTraits(self.pairs, cost, "shared" if in_shared else "global")
        arguments = Arguments(
            x=x.params, y=y.params, queries=self.queries, lists=lists, distances=tensor_of(None, 2), take_root=0
        )
        grid = min(ceil_div(problem.m, DIRECT_TILE) * most_splits, blocks)
        shared = traits.layout.nbytes + heap_bytes * in_shared
        program.launch(_DIRECT, traits, arguments, grid=grid, block=THREADS, shared=shared)
        self.finish(cost, lists, bound)


class _Rounded(NamedTuple):
    """The operands of a product, and the bound on what it finds."""

    x: View
    y: PointSet
    terms: View
    y_factors: View | None
    frame: Frame
    bound: Bound


def _record_rounding(program: Program, problem: NearestProblem, operands: Operands, void: int) -> _Rounded:
    """nearest_rescore.py derives the bound.

    A tensor core truncates each term of a sum to the last place of the largest, which is an error of 2⁻²³ of the sum
    of the magnitudes. With the roundings of the partial sums and of the norms, that is under 2⁻²² for each coordinate.
    """
    (x, y, *_), d, work = operands, problem.d, problem.work
    dot, cosine = problem.metric == "dot", problem.metric == "cosine"
    rounds_y = cosine or not y.is_operand
    rounds_x = rounds_y or dot or not x.is_operand
    accumulation, underflow = 1.25 * (d + 16) * 2.0**-22, 2.0**-23 * math.sqrt(d)
    rounding = _HALF_ROUNDING + (d + 16) * 2.0**-24  # with the errors of centring and of normalising

    frame = _NO_FRAME
    if rounds_y and not cosine:
        centre = None if dot else program.scratch((round_up(d, VECTOR),), work)
        frame = Frame(centre=_address(centre), scale=program.scratch((1,), FLOAT64).address)
        arguments, shared = Arguments(y=y.params, frame=frame), frame_layout(work).nbytes
        program.launch(_FRAME, PrepareTraits(y.traits, work), arguments, grid=1, block=CENTRE_THREADS, shared=shared)

    def prepare(
        points: PointSet, count: int, rule: TermRule, *, copy: bool, normalise: bool, with_factors: bool, void: int
    ) -> tuple[View | None, View, View | None]:
        halves = program.scratch((points.params.rows, round_up(d, VECTOR)), FLOAT16) if copy else None
        terms, factors = (
            program.scratch((count,), FLOAT32),
            program.scratch((count,), FLOAT64) if with_factors else None,
        )
        arguments = Arguments(
            source=points.params,
            frame=frame,
            normalise=normalise,
            rule=rule,
            halves=tensor_of(halves, 1),
            terms=terms.address,
            padded_count=count,
            factors=_address(factors),
            void=void,
            lanes=problem.lanes,
        )
        grid = ceil_div(count * problem.lanes, THREADS)
        program.launch(_PREPARE, PrepareTraits(points.traits, work), arguments, grid=grid, block=THREADS)
        return halves, terms, factors

    # An infinity that is not clamped must not reach a cost. Its point is nobody's neighbour, except by "dot"
    limit = math.inf if rounds_y else float(np.finfo(FLOAT32).max)
    rule = TermRule(quadratic=(1 - accumulation) / 2, linear=0, constant=0, limit=limit)
    if dot:  # a clamped coordinate would change the products
        error = 1.02 * (rounding * (1 + rounds_y) + accumulation) * UNIT + underflow
        limit = LARGEST_HALF**2 if rounds_y else limit
        rule = TermRule(quadratic=0, linear=-error, constant=-UNIT * underflow, limit=limit)
    y_halves, terms, y_factors = prepare(
        y,
        round_up(problem.n, BLOCK_N),
        rule,
        copy=rounds_y and not problem.quantized,
        normalise=cosine,
        with_factors=problem.quantized,
        void=void if dot or cosine else 0,
    )
    x_halves, x_norms, x_factors = x.dense, None, None
    if rounds_x:
        norm = TermRule(quadratic=1, linear=0, constant=0, limit=math.inf)
        x_halves, x_norms, x_factors = prepare(
            x, problem.m, norm, copy=True, normalise=cosine or dot, with_factors=dot, void=0
        )
    bound = Bound(
        kind=PRODUCT,
        accumulation=accumulation,
        x_rounding=1.02 * rounding * rounds_x,
        y_rounding=1.02 * rounding * rounds_y,
        underflow=underflow,
        x_norms=_address(x_norms),
        x_factors=_address(x_factors),
        scale=frame.scale,
        void=void,
    )
    assert x_halves is not None
    return _Rounded(x_halves, y if y_halves is None else PointSet.of(y_halves), terms, y_factors, frame, bound)


class _Product(Kernel[NearestProblem, Config]):
    """What the two searches on the tensor cores share."""

    scratch_hungry = True
    block_k: int

    def declines(self, problem: NearestProblem, hardware: Hardware) -> str | None:
        if not 0 < problem.d <= _MOST_DIMENSIONS:
            return f"it needs 1 to {_MOST_DIMENSIONS} dimensions"
        if not any(self.candidates(problem, hardware)):
            return "the heaps for this k do not fit in shared memory"
        return None

    def defers(self, problem: NearestProblem, hardware: Hardware) -> str | None:
        if problem.d <= _FEW_DIMENSIONS:
            return "there are few dimensions"
        return "the search is small" if problem.m * problem.n * problem.d <= _SMALL_WORK else None

    def launch(self, program: Program, problem: NearestProblem, config: Config, operands: Operands) -> None:
        cascade = _Cascade(program, problem, operands)
        tiles = map(ceil_div, (problem.m, problem.n, problem.d), (config.block_m, BLOCK_N, self.block_k))
        tiling, shared = Tiling(problem.m, problem.n, *tiles), config.layout.nbytes + problem.heap_bytes(config.block_m)

        def product() -> None:
            rounded = _record_rounding(program, problem, operands, cascade.void)
            lists = cascade.lists(FLOAT32, problem.capacity, problem.m * config.splits, config.splits)
            self._search(program, problem, replace(config, splits=1), rounded, lists, tiling, shared)
            cascade.finish(FLOAT32, lists, rounded.bound)

        cascade.record(product)

    def _search(
        self,
        program: Program,
        problem: NearestProblem,
        config: Config,
        rounded: _Rounded,
        lists: Lists,
        tiling: Tiling,
        shared: int,
    ) -> None:
        raise NotImplementedError

    def _with_splits(self, problem: NearestProblem, config: Config, blocks: int) -> Config:
        """The number of splits that ends soonest, in waves of `blocks`. Each costs its lists, and filling its heaps."""
        tiles_m, tiles_n = ceil_div(problem.m, config.block_m), ceil_div(problem.n, BLOCK_N)
        overhead = 1 + problem.heaps * problem.capacity * 256 / max(problem.d, 128)
        most = min(tiles_n, ceil_div(8 * blocks, tiles_m), _MOST_SPLITS)
        splits = min(
            range(1, most + 1), key=lambda s: ceil_div(tiles_m * s, blocks) * (ceil_div(tiles_n, s) + overhead)
        )
        return replace(config, splits=splits)


class Wgmma(_Product[WgmmaConfig]):
    name = "wgmma"
    block_k = WGMMA_BLOCK_K

    def declines(self, problem: NearestProblem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        return "TMA cannot decode a quantized corpus" if problem.quantized else super().declines(problem, hardware)

    def candidates(self, problem: NearestProblem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """As many consumers as there are queries for come first, and then resident queries."""
        resident = max(ceil_div(problem.d, WGMMA_BLOCK_K), 4)
        for consumers in range(min(ceil_div(problem.m, 64), 3), 0, -1):
            for stages, x_stages in [*((count, resident) for count in range(8, 3, -1)), (6, 6), (5, 5), (4, 4)]:
                config = WgmmaConfig(consumers, stages, x_stages, problem.heaps)
                if config.layout.nbytes + problem.heap_bytes(config.block_m) <= hardware.shared_per_block:
                    yield self._with_splits(problem, config, hardware.multiprocessors)
                    break

    def _search(
        self,
        program: Program,
        problem: NearestProblem,
        config: WgmmaConfig,
        rounded: _Rounded,
        lists: Lists,
        tiling: Tiling,
        shared: int,
    ) -> None:
        assert rounded.y.dense is not None
        arguments = Arguments(
            x=rounded.x.tensor_map((config.block_m, WGMMA_BLOCK_K)),
            y=rounded.y.dense.tensor_map((BLOCK_N, WGMMA_BLOCK_K)),
            terms=rounded.terms.address,
            lists=lists,
            tiling=tiling,
        )
        grid = min(tiling.tiles_m * lists.most_splits, program.hardware.multiprocessors)
        program.launch(_WGMMA, config, arguments, grid=grid, block=config.threads, shared=shared)


class Mma(_Product[MmaConfig]):
    name = "mma"
    block_k = MMA_BLOCK_K

    def candidates(self, problem: NearestProblem, hardware: Hardware) -> Iterator[MmaConfig]:
        for warps in (8, 4, 2, 1)[problem.m <= 64 :]:
            for stages in (3, 2)[hardware.capability < (8, 0) :]:
                config = MmaConfig(warps, stages, problem.heaps)
                shared = config.layout.nbytes + problem.heap_bytes(config.block_m)
                if shared <= hardware.shared_per_block:
                    registers = config.registers(problem.quantized)
                    blocks = hardware.blocks_per_sm(config.threads, shared, registers) * hardware.multiprocessors
                    yield self._with_splits(problem, config, blocks)
                    break

    def _search(
        self,
        program: Program,
        problem: NearestProblem,
        config: MmaConfig,
        rounded: _Rounded,
        lists: Lists,
        tiling: Tiling,
        shared: int,
    ) -> None:
        arguments = Arguments(
            x=rounded.x.tensor(1),
            y=rounded.y.params,
            centre=rounded.frame.centre,
            factors=_address(rounded.y_factors),
            source=rounded.terms.address,
            lists=lists,
            tiling=tiling,
            padded_dimensions=round_up(problem.d, VECTOR),
        )
        traits = MmaTraits(config, PrepareTraits(rounded.y.traits, problem.work) if problem.quantized else None)
        grid = tiling.tiles_m * lists.most_splits
        program.launch(_MMA, traits, arguments, grid=grid, block=config.threads, shared=shared)


@dataclass(frozen=True)
class SimtConfig:
    """It has nothing to tune: the kernel chooses its splits from the number of queries."""


class Simt(Kernel[NearestProblem, SimtConfig]):
    name = "simt"

    def choose(self, problem: NearestProblem, hardware: Hardware) -> SimtConfig:
        return SimtConfig()

    def launch(self, program: Program, problem: NearestProblem, config: SimtConfig, operands: Operands) -> None:
        _Cascade(program, problem, operands).record()


KERNELS = (Wgmma(), Mma(), Simt())


def record_by_sorting(program: Program, problem: NearestProblem, operands: Operands) -> None:
    """For a large k. A block of rows has about as many distances as the results or the corpus have elements."""
    (x, y, distances, indices), m, n, k = operands, problem.m, problem.n, problem.k
    assert x.dense is not None
    height = min(round_up(max(m * k // n, problem.d // 4, (1 << 22) // n, 1), DIRECT_TILE), m)
    matrix = program.scratch((height, n), FLOAT64)
    wide = distances if distances.dtype == FLOAT64 else program.scratch((m, k), FLOAT64)
    traits = DirectTraits(_exact_traits(problem, operands), FLOAT64, None)
    blocks = _DIRECT_BLOCKS_PER_SM * program.hardware.multiprocessors
    lasting = program.scratch_bytes
    for first in range(0, m, height):
        rows, count = slice(first, first + height), min(height, m - first)
        splits = min(ceil_div(blocks * _WARPS, ceil_div(count, DIRECT_TILE)), ceil_div(n, DIRECT_TILE))
        arguments = Arguments(
            x=PointSet.of(x.dense[rows]).params,
            y=y.params,
            queries=_ALL_ROWS,
            lists=Lists(entries=0, capacity=0, room=count * splits, most_splits=splits, merged=0, merged_capacity=0),
            distances=matrix.tensor(),
            take_root=problem.metric == "euclidean",
        )
        grid = min(ceil_div(count, DIRECT_TILE) * splits, blocks)
        program.launch(_DIRECT, traits, arguments, grid=grid, block=THREADS, shared=traits.layout.nbytes)
        with program.reusing_scratch(lasting):
            record_topk(program, wide[rows], indices[rows], matrix[:count], k, problem.metric == "dot", nan_last=True)
    if wide is not distances:
        copies.copy(program, distances, wide)
