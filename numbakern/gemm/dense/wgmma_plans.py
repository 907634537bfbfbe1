"""For the Hopper GEMM: its config and structs, its cost model, the problems that it takes, and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import H100, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, pipeline_barriers
from numbakern.call.program import Program
from numbakern.call.staging import copy_back
from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Address, Arguments, TensorMap
from numbakern.gemm.dense.plans import (
    DenseKernel,
    Gemm,
    Problem,
    declines_tensor_cores,
    fitting_splits,
    is_transposed,
    tma_operand,
)

if TYPE_CHECKING:
    import numbakern.gemm.dense.wgmma

_GEMM_WGMMA = KernelRef("gemm_wgmma", lambda: numbakern.gemm.dense.wgmma.build)

WGMMA_BLOCK_K_BYTES = 128
_MOST_STAGES = 16


@dataclass(frozen=True)
class WgmmaConfig:
    block_m: int
    block_n: int
    consumers: int = 2
    """The number of consumer warpgroups. One more warpgroup is the producer."""
    pingpong: bool = False
    """Whether two consumers take alternate tiles whole. Otherwise they are cooperative, and divide each tile's rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """The cluster's shape. Its blocks multicast the operand that they have in common."""
    splits: int = 1
    blocks_per_sm: int = 1

    @property
    def warpgroup_m(self) -> int:
        """The rows of one consumer."""
        return self.block_m if self.pingpong else self.block_m // self.consumers

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def stages(self) -> int:
        room = H100.shared_for(self.blocks_per_sm) - self._layout(0).nbytes
        return min(room // ((self.block_m + self.block_n) * WGMMA_BLOCK_K_BYTES), _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        return self._layout(self.stages)

    def subtile_bytes(self, dtype: DType, glu: bool = False) -> int:
        """The bytes of each row in one epilogue subtile."""
        return math.gcd((self.block_n // 2 if glu else self.block_n) * dtype.itemsize, self._widest_subtile)

    def _layout(self, stages: int) -> SharedLayout:
        return SharedLayout(
            stage=Repeated(stages, a=self.block_m * WGMMA_BLOCK_K_BYTES, b=self.block_n * WGMMA_BLOCK_K_BYTES),
            subtiles=4 * self.consumers * 2 * 16 * self._widest_subtile,  # each consumer warp has two, of 16 rows
            barriers=pipeline_barriers(_MOST_STAGES),
        )

    @property
    def _widest_subtile(self) -> int:
        """Three consumers make do with narrower subtiles, to keep a fourth stage."""
        return 64 if self.consumers == 3 and self.block_n > 160 else 128


class TmaOperand(NamedTuple):
    """A or B, as the Hopper kernel takes it."""

    map: TensorMap
    batched: I32
    """It is 1, or 0 if one matrix serves the whole batch."""
    loaded_rows: I32
    """The rows of a tile that are loaded. Few rows cut a box short, or leave a block with no slice to multicast."""
    address: Address
    prefetch_bytes: I32
    """A small product asks L2 for its operands whole, since memory is quicker in order than by boxes."""
    rows: I32
    batch_stride: I64
    row_stride: I64
    """These three describe the matrices to `OverflowRepair`."""


class Edges(NamedTuple):
    """TMA is several times slower for a row outside its tensor than for one inside, so no tile has many of those."""

    last_m0: I32
    last_n0: I32
    """The last tile starts here. Where it overlaps the one before, both store the same bits."""
    tma_bytes: I32
    """The bytes that a stage's full barrier expects."""
    k: I32


# The cost model

_ROW_CYCLES = {16: 3.35, 32: 1.4, 64: 1.2, 128: 0.8}
"""The cycles that L2 takes for a row of a K tile while every multiprocessor loads, by the rows' alignment."""


def _work_tiles(problem: Problem, config: WgmmaConfig) -> int:
    """The number of work tiles, in whole clusters."""
    clusters = problem.visited_tiles(config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    return clusters * config.cluster * config.splits


def _wave_size(hardware: Hardware, config: WgmmaConfig) -> int:
    """The blocks that run at once. A cluster lies within one GPC, so of 132 multiprocessors, clusters of 4 use 120."""
    usable = hardware.multiprocessors if config.cluster <= 2 else hardware.multiprocessors * 10 // 11
    return config.blocks_per_sm * config.cluster * max(usable // config.cluster, 1)


def _wgmma_cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """The time, less the launch. It was fitted on an H100 and an H200, to none of the benchmark's random shapes."""
    (m, n), k_bytes = (problem.m, problem.n), problem.k * problem.dtype.itemsize
    block_m, block_n, area = config.block_m, config.block_n, config.block_m * config.block_n
    waves = ceil_div(_work_tiles(problem, config), _wave_size(hardware, config))
    busy = _work_tiles(problem, config) / waves / hardware.multiprocessors

    # One K tile waits on the tensor cores, on their reads of shared memory, or on the loads.
    requests = min(block_m / config.cluster_n, m) * _row_cycles(problem, m, problem.a_transposed)
    requests += block_n / config.cluster_m * _row_cycles(problem, n, problem.b_transposed)
    loads = busy * requests + 1.35 * (min(block_m, m) + block_n)
    k_tiles = ceil_div(k_bytes, WGMMA_BLOCK_K_BYTES * config.splits)
    mainloop = k_tiles * _slowest(area / 31, 1.25 * (block_m + area / 64), loads)

    size = problem.epilogue.dtype.itemsize if config.splits == 1 else 4
    terms = 0.062 * (problem.epilogue.activation is not None) + 0.072 * (problem.epilogue.residual is not None)
    stores = 128 // math.gcd(block_n * size, 128)  # for each cache line of the result
    epilogue = area * (size / 26 + 0.033 * (stores - 1) + terms * (config.splits == 1))
    epilogue /= 2 if problem.epilogue.glu and config.splits == 1 else 1
    if config.pingpong:  # one warpgroup's epilogue runs beside the other's mainloop
        working = waves * max(mainloop, (mainloop + 2.9 * epilogue) / 2) + 1.4 * epilogue
    else:
        working = waves * (mainloop + epilogue)

    reduction = 2600 + config.splits * (82 + problem.batch * m * n / 285)
    streaming = problem.batch * (m + n) * k_bytes / 2270
    if config.cluster > 1 and waves > 2:  # a late load from memory holds up the whole cluster
        streaming *= 1.13
    return _slowest(working, streaming) + reduction * (config.splits > 1) + 1200 * (config.cluster > 1)


def _row_cycles(problem: Problem, rows: int, transposed: bool) -> float:
    """Rows that are not aligned even to 16 bytes are repacked."""
    alignment = math.gcd((rows if transposed else problem.k) * problem.dtype.itemsize, 128)
    return _ROW_CYCLES.get(alignment, _ROW_CYCLES[128])


def _slowest(*limits: float) -> float:
    """A little more than the largest limit, where others come near it."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


# The plan

_BOX_ALIGNMENT = 8
"""A box starts on 16 bytes along its contiguous axis, which this many elements ensure."""
_BEST_CANDIDATES = 8
_MOST_PREFETCHED_BYTES = 3 << 20
"""The limit for both operands together. With more, the first K tiles lose more behind the rest than later ones gain."""

_WGMMA_TILES = (
    WgmmaConfig(128, 256),
    WgmmaConfig(128, 192),
    WgmmaConfig(128, 192, pingpong=True),
    WgmmaConfig(128, 128, pingpong=True),
    WgmmaConfig(128, 128),
    WgmmaConfig(128, 64),
    WgmmaConfig(64, 128, consumers=1),
    WgmmaConfig(64, 64, consumers=1),
)
_FILLING_TILES = (
    *(WgmmaConfig(192, block_n, consumers=3) for block_n in (192, 176, 160, 128, 96)),
    WgmmaConfig(128, 160, pingpong=True),
    *(WgmmaConfig(128, block_n) for block_n in (240, 224, 160, 96)),
    *(WgmmaConfig(64, block_n, consumers=1) for block_n in (192, 160, 96, 32)),
)
"""Further shapes fill the last wave. A transposed B, and blockwise scales, come in multiples of 64."""


def _clustered(tiles: tuple[WgmmaConfig, ...], *clusters: tuple[int, int]) -> list[WgmmaConfig]:
    """The slice of B that a block multicasts must be a multiple of 8 rows."""
    every = (replace(tile, cluster_m=m, cluster_n=n) for tile in tiles for m, n in clusters)
    return [each for each in every if each.block_n % (8 * each.cluster_m) == 0]


_USUAL = dict.fromkeys(_clustered(_WGMMA_TILES, (1, 1), (2, 1), (1, 2)), 0)
_RARE = dict.fromkeys(
    _clustered(_FILLING_TILES, (1, 1), (2, 1), (1, 2))
    + _clustered(tuple(tile for tile in _WGMMA_TILES + _FILLING_TILES if not tile.pingpong), (2, 2), (4, 1), (1, 4)),
    200,
)
"""Each config has a handicap: the cycles that it must save to repay one more compile."""


def _suits(problem: Problem, config: WgmmaConfig) -> bool:
    if problem.promotes and (config.warpgroup_m > 64 or config.block_n > 192 or config.consumers > 2):
        return False  # it keeps two accumulators
    epilogue = problem.epilogue
    crowded = (config.pingpong and config.block_n > 160) or (config.consumers == 3 and config.block_n > 176)
    unaligned_bias = epilogue.bias if epilogue.vector_width == 1 else None
    terms = epilogue.activation, epilogue.residual, epilogue.scaling, unaligned_bias
    if crowded and (epilogue.glu or any(term is not None for term in terms)):
        return False  # it has registers left for an aligned bias, and no more
    if epilogue.glu and config.block_n // 2 % (64 if problem.b_transposed else 16 * config.cluster_m):
        return False  # each half of B's tile is loaded by boxes of its own
    tall = config.block_m * (config.cluster_m - 1) >= problem.m or config.block_m >= problem.m + 128
    return not tall and config.block_n * (config.cluster_n - 1) < problem.n


def _loaded_rows(view: View, transposed: bool, block_mn: int, multicast: int) -> int:
    """The extent along M or N of what TMA loads of an operand's tile."""
    if transposed:
        return block_mn
    return min(block_mn, round_up(view.shape[1], block_mn // multicast if multicast > 1 else 1))


def _tma_operand(
    problem: Problem, view: View, transposed: bool, block_mn: int, multicast: int, prefetch: bool, ragged: bool
) -> TmaOperand:
    """A `ragged` operand is one transposed matrix, mapped as the windows that `Operand.load_ragged` reads."""
    block_k = WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
    if transposed:
        view, rows, box = view.mT, block_k, (1, block_k // multicast, block_k)
        if ragged:
            view = view.restride((problem.k, block_k, view.shape[2]), (view.strides[1], *view.strides[1:]))
    else:
        rows = _loaded_rows(view, transposed, block_mn, multicast)
        box = 1, min(rows, block_mn // multicast), block_k
    whole = view.distinct()
    return TmaOperand(
        map=view.tensor_map(box, round_to_tf32=problem.precision == "tf32"),
        batched=whole.shape[0] > 1,
        loaded_rows=rows,
        address=view.address,
        prefetch_bytes=whole.nbytes if prefetch and whole.contiguous else 0,
        rows=view.shape[1],
        batch_stride=view.strides[0],
        row_stride=view.strides[1],
    )


class Wgmma(DenseKernel[WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tensor_cores(problem) if hardware.hopper else "it needs compute capability 9.0"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """The model's best, and the usual configs whatever it makes of them."""
        handicaps = dict(self._handicapped(problem, hardware))
        ranked = sorted(handicaps, key=lambda config: _wgmma_cycles(problem, hardware, config) + handicaps[config])
        for rank, config in enumerate(ranked):
            if rank < _BEST_CANDIDATES or config in _USUAL:
                yield config

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        return (config for config, _ in self._handicapped(problem, hardware))

    def _handicapped(self, problem: Problem, hardware: Hardware) -> Iterator[tuple[WgmmaConfig, int]]:
        four_k_tiles = 4 * WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
        # With a shorter K, one more kernel would not repay its compile.
        fills = problem.k >= four_k_tiles and not problem.b_transposed and problem.epilogue.scaling is None
        for config, handicap in (_USUAL | _RARE if fills else _USUAL).items():
            if config.cluster <= hardware.max_cluster and _suits(problem, config):
                yield config, handicap
                spare = _wave_size(hardware, config) // _work_tiles(problem, config)
                if spare > 1 and not config.pingpong:
                    yield replace(config, splits=fitting_splits(problem.k, four_k_tiles, spare)), handicap

    def tile_shape(self, problem: Problem, config: WgmmaConfig) -> tuple[int, int, int]:
        block_k = WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
        return config.block_m * config.cluster_m, config.block_n * config.cluster_n, block_k

    def prepare(self, program: Program, problem: Problem, config: WgmmaConfig, view: View) -> View:
        return tma_operand(program, view, problem.dtype, is_transposed(view) and problem.dtype in dtypes.HALVES)

    def multiply(self, problem: Problem, gemm: Gemm[WgmmaConfig]) -> None:
        program, config, (a, b, output) = gemm.program, gemm.traits.config, gemm.operands
        # TMA stores the result. One that it cannot describe goes through scratch memory.
        result = stored = output.result
        if not result.storable or (result.itemsize not in (2, 4) and not output.moduli):
            dtype = result.dtype if result.itemsize in (2, 4) else output.accumulator
            stored = program.scratch(result.shape, dtype, aligned_rows=True)
        output, subtile_bytes = output._replace(result=stored), config.subtile_bytes(stored.dtype, output.glu)
        reads = output.bias is not None or output.residual is not None
        epilogue = replace(output.epilogue.narrowed(2 if reads else 1), coalesced=output.coalesced)

        grouping, halves = gemm.traits.grouping, 2 if output.glu else 1
        a_tile = a, gemm.traits.a_transposed, config.block_m, config.cluster_n
        b_tile = b, gemm.traits.b_transposed, config.block_n // halves, config.cluster_m
        prefetch = grouping is None and a.distinct().nbytes + b.distinct().nbytes <= _MOST_PREFETCHED_BYTES
        ragged, a_rows = grouping is not None and grouping.axis == "k", _loaded_rows(*a_tile)
        tma_rows = (0 if grouping and grouping.gathered else a_rows) + halves * _loaded_rows(*b_tile)
        n_alignment = max(_BOX_ALIGNMENT, epilogue.scaling.granularity_n if epilogue.scaling else 1)
        arguments = Arguments(
            a=_tma_operand(problem, *a_tile, prefetch, ragged),
            b=_tma_operand(problem, *b_tile, prefetch, ragged),
            result_map=stored.tensor_map((1, 16, subtile_bytes // stored.itemsize), subtile_bytes),
            out=output.params,
            schedule=gemm.schedule,
            edges=Edges(
                last_m0=round_up(max(problem.m - config.block_m, 0), _BOX_ALIGNMENT if is_transposed(a) else 1),
                last_n0=round_up(max(problem.n - config.block_n, 0) // halves, n_alignment),
                tma_bytes=WGMMA_BLOCK_K_BYTES * tma_rows,
                k=problem.k,
            ),
        )
        program.launch(
            _GEMM_WGMMA,
            replace(gemm.traits, epilogue=epilogue),
            arguments,
            grid=config.cluster * min(gemm.schedule.tiles, _wave_size(program.hardware, config) // config.cluster),
            block=config.threads,
            shared=config.layout.nbytes,
            cluster=config.cluster,
        )
        copy_back(program, (result, stored))
