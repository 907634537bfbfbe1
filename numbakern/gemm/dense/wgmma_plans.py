"""For the Hopper GEMM: its config and structs, its cost model, the problems that it takes, and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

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
    Operands,
    Problem,
    declines_tensor_cores,
    fitting_splits,
    group_tiles,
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
    swap_ab: bool = False
    """Whether A and B change places (swap-AB). The fields above then describe the transposed product."""
    cluster_split_k: bool = False
    """Whether a tile's splits are a cluster, which adds them up itself. There is then no multicast."""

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
            # Each consumer warp has two subtiles, of 16 rows.
            subtiles=0 if self.swap_ab else 4 * self.consumers * 2 * 16 * self._widest_subtile,
            barriers=pipeline_barriers(_MOST_STAGES),
        )

    @property
    def _widest_subtile(self) -> int:
        """Tall tiles make do with narrower subtiles, to keep a fourth stage."""
        return 64 if self.block_m > 128 and self.block_m + self.block_n > 352 else 128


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
    splits: I32


# The cost model

_ROW_CYCLES = {16: 3.41, 32: 1.71, 64: 1.42, 128: 0.88}
"""The cycles that L2 takes for a row of a K tile while every multiprocessor loads, by the rows' alignment."""
_COUPLING = {(1, 1): 1, (2, 1): 1.04, (1, 2): 1.04, (2, 2): 1.067, (4, 1): 1.003, (1, 4): 1.003}
"""A block's mainloop is so much slower for waiting on the others of its cluster."""


def _as_run(problem: Problem, config: WgmmaConfig) -> Problem:
    return problem.transposed() if config.swap_ab else problem


def _work_tiles(problem: Problem, config: WgmmaConfig) -> int:
    """The number of work tiles, in whole clusters, for the problem as it is run."""
    clusters = problem.visited_tiles(config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    return clusters * config.cluster * config.splits


def _wave_size(hardware: Hardware, config: WgmmaConfig) -> int:
    """The blocks that run at once.

    A cluster lies within one GPC, so 132 multiprocessors hold 39 of 3, 30 of 4 or 14 of 8.
    """
    cluster = config.splits if config.cluster_split_k else config.cluster
    usable = hardware.multiprocessors if cluster <= 2 else hardware.multiprocessors * 10 // 11 - (cluster != 4)
    return config.blocks_per_sm * cluster * max(usable // cluster, 1)


def _wgmma_cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """The time of the problem as it is run, less the launch. It was fitted on an H100, to 750 random shapes.

    None of them is one of the benchmark's.
    """
    (m, n), k_bytes, tiles = (problem.m, problem.n), problem.k * problem.dtype.itemsize, _work_tiles(problem, config)
    block_m, block_n, area = config.block_m, config.block_n, config.block_m * config.block_n
    waves = ceil_div(tiles, _wave_size(hardware, config))
    busy, staged = tiles / waves / hardware.multiprocessors, config.splits > 1 and not config.cluster_split_k

    # One K tile waits on the tensor cores, on their reads of shared memory, or on the loads.
    a_row, b_row = map(_row_cycles, problem.row_bytes)
    requests = min(block_m / config.cluster_n**1.86, m) * a_row + block_n / config.cluster_m**1.86 * b_row
    loads = busy * requests + 1.2 * (min(block_m, m) + block_n)
    tensor_cores = area / 32.2 * (1 - 0.142 * (1 - busy))  # idle multiprocessors leave power for a higher clock
    k_tile = _slowest(tensor_cores, block_m + area / 64, loads) + 41
    coupling = 1 if problem.promotes else _COUPLING[config.cluster_m, config.cluster_n]  # promotion hides the waits
    mainloop = ceil_div(k_bytes, WGMMA_BLOCK_K_BYTES * config.splits) * k_tile * coupling

    size = 4 if staged else problem.epilogue.dtype.itemsize
    terms = 0.062 * (problem.epilogue.activation is not None) + 0.072 * (problem.epilogue.residual is not None)
    pieces = 2.4 if config.swap_ab else 128 // math.gcd(block_n * size, 128)  # the stores for each cache line
    epilogue = area * (size / 25.4 + 0.019 * (pieces - 1) + terms * (not staged))
    epilogue /= 2 if problem.epilogue.glu and not staged else 1
    if config.pingpong:  # one warpgroup's epilogue runs beside the other's mainloop
        working = waves * max(mainloop, (mainloop + 2.5 * epilogue) / 2) + epilogue
    else:
        working = waves * (mainloop + epilogue)

    streaming = problem.batch * ((m + n) * k_bytes + 1.55 * m * n * problem.epilogue.dtype.itemsize) / 1640
    reduction = 2770 + config.splits * (192 + problem.batch * m * n / 497) if staged else 0
    if config.cluster_split_k:
        reduction = 310 + 420 * config.splits + 0.42 * area * busy
    return _slowest(working, streaming) + reduction + 700 * (config.cluster > 1)


def _row_cycles(row_bytes: int) -> float:
    """Rows that are not aligned even to 16 bytes are repacked."""
    return _ROW_CYCLES.get(math.gcd(row_bytes, 128), _ROW_CYCLES[128])


def _slowest(*limits: float) -> float:
    """A little more than the largest limit, where others come near it."""
    return float(sum(limit**6 for limit in limits) ** (1 / 6))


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
    *(WgmmaConfig(192, block_n, consumers=3) for block_n in (192, 176, 160, 144, 128, 96)),
    *(WgmmaConfig(256, block_n) for block_n in (160, 144, 128, 96)),
    WgmmaConfig(128, 160, pingpong=True),
    *(WgmmaConfig(128, block_n) for block_n in (240, 224, 208, 176, 160, 144, 112, 96, 80, 48)),
    *(WgmmaConfig(64, block_n, consumers=1) for block_n in (192, 160, 96, 80, 48, 32)),
)
"""Further shapes fill the last wave. A transposed B, and blockwise scales, come in multiples of 64."""


def _clustered(tiles: tuple[WgmmaConfig, ...], *clusters: tuple[int, int]) -> list[WgmmaConfig]:
    """The slice of B that a block multicasts must be a multiple of 8 rows."""
    every = (replace(tile, cluster_m=m, cluster_n=n) for tile in tiles for m, n in clusters)
    return [each for each in every if each.block_n % (8 * each.cluster_m) == 0]


_USUAL = _clustered(_WGMMA_TILES, (1, 1), (2, 1), (1, 2))
_RARE = [
    *_clustered(_FILLING_TILES, (1, 1), (2, 1), (1, 2)),
    *_clustered(tuple(tile for tile in _WGMMA_TILES + _FILLING_TILES if not tile.pingpong), (2, 2), (4, 1), (1, 4)),
]
_HANDICAP = 200
"""The cycles that any config but a usual one must save, to repay one more compile."""
_SWAPPED_TILES = {64: (1, 256), 128: (2, 256), 192: (3, 192), 256: (2, 168)}
"""For each `block_m`, its consumers, and the widest tile that they have the registers for."""
_CLUSTER_SPLITS = (2, 3, 4, 8)
"""The sizes of cluster that fill most of a GPC."""


def _swap_ab_tiles(problem: Problem) -> Iterator[WgmmaConfig]:
    """Those that cut M evenly. A transposed A would come only in multiples of 64."""
    epilogue = problem.epilogue
    if not (problem.a_transposed or problem.symmetric or epilogue.scaling or epilogue.glu or epilogue.moduli):
        for block_m, (consumers, widest) in _SWAPPED_TILES.items():
            fewest = ceil_div(problem.m, widest)
            exact = (ceil_div(problem.m, count) for count in range(fewest, 3 * fewest + 3))
            # Integer wgmma has only every other width. Short lengths take those too, so that they share kernels.
            widths = {round_up(n, 16 if n > 8 and (n < 64 or problem.dtype == dtypes.INT8) else 8) for n in exact}
            tiles = tuple(WgmmaConfig(block_m, n, consumers, swap_ab=True) for n in sorted(widths) if n <= widest)
            yield from _clustered(tiles, (1, 1), (1, 2), (1, 4))


def _split(problem: Problem, hardware: Hardware, tile: WgmmaConfig, least_k: int) -> Iterator[WgmmaConfig]:
    """The tile with as many splits of K as one wave has room for: summed by a second launch, and in a cluster."""
    count = _work_tiles(problem, tile)
    splits = fitting_splits(problem.k, least_k, _wave_size(hardware, tile) // count)
    if splits > 1 and not tile.pingpong and tile.cluster <= 2:
        yield replace(tile, splits=splits)
        if tile.cluster == 1 and 4 * tile.block_m * tile.block_n <= tile.layout["stage"].nbytes * tile.stages:
            fitting = (n for n in _CLUSTER_SPLITS if n <= min(splits, hardware.max_cluster))
            summed = [replace(tile, splits=n, cluster_split_k=True) for n in fitting]
            yield from [each for each in summed if count * each.splits <= _wave_size(hardware, each)][-2:]


def _suits(problem: Problem, config: WgmmaConfig) -> bool:
    epilogue = problem.epilogue
    widest = 128 if epilogue.scaling and epilogue.scaling.blockwise_by_column else 192
    if problem.promotes and (config.warpgroup_m > 64 or config.block_n > widest or config.consumers > 2):
        return False  # it keeps two accumulators
    crowded = (config.warpgroup_m > 64 and config.block_n > 160) or (config.consumers == 3 and config.block_n > 176)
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


def _swapped(gemm: Gemm[WgmmaConfig]) -> Gemm[WgmmaConfig]:
    (a, b, output), traits, tiles_m = gemm.operands, gemm.traits, gemm.schedule.tiles_n
    group_m = group_tiles(traits.config.block_m * traits.config.cluster_m, tiles_m)
    schedule = gemm.schedule._replace(tiles_m=tiles_m, tiles_n=gemm.schedule.tiles_m, group_m=group_m)
    traits = replace(traits, a_transposed=traits.b_transposed, b_transposed=traits.a_transposed)
    return Gemm(gemm.program, traits, Operands(b, a, output.transposed()), schedule)


class Wgmma(DenseKernel[WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tensor_cores(problem) if hardware.hopper else "it needs compute capability 9.0"

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """The model's best, and the usual configs whatever it makes of them."""
        either_way, handicaps = (problem, problem.transposed()), dict(self._handicapped(problem, hardware))
        ranked = sorted(handicaps, key=lambda c: _wgmma_cycles(either_way[c.swap_ab], hardware, c) + handicaps[c])
        for rank, config in enumerate(ranked):
            if rank < _BEST_CANDIDATES or config in _USUAL:
                yield config

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        return (config for config, _ in self._handicapped(problem, hardware))

    def _handicapped(self, problem: Problem, hardware: Hardware) -> Iterator[tuple[WgmmaConfig, int]]:
        """Each valid config, with its handicap."""
        four_k_tiles, tiles = 4 * WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize, list(_USUAL)
        if problem.k >= four_k_tiles and problem.epilogue.scaling is None:  # else it would not repay its compile
            tiles += (tile for tile in _RARE if not (problem.b_transposed and tile.block_n % 64))
            tiles += _swap_ab_tiles(problem)
        either_way = problem, problem.transposed()
        for index, tile in enumerate(tiles):
            as_run, handicap = either_way[tile.swap_ab], _HANDICAP * (index >= len(_USUAL))
            if tile.cluster <= hardware.max_cluster and _suits(as_run, tile):
                for config in (tile, *_split(as_run, hardware, tile, four_k_tiles)):
                    yield config, handicap

    def tile_shape(self, problem: Problem, config: WgmmaConfig) -> tuple[int, int, int]:
        block_k = WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
        m, n = config.block_m * config.cluster_m, config.block_n * config.cluster_n
        return (n, m, block_k) if config.swap_ab else (m, n, block_k)

    def sums_splits(self, config: WgmmaConfig) -> bool:
        return config.cluster_split_k

    def prepare(self, program: Program, problem: Problem, config: WgmmaConfig, view: View) -> View:
        return tma_operand(program, view, problem.dtype, is_transposed(view) and problem.dtype in dtypes.HALVES)

    def multiply(self, problem: Problem, gemm: Gemm[WgmmaConfig]) -> None:
        # TMA stores the result, and threads a swapped one. One that they cannot store goes through scratch memory.
        program, config, output = gemm.program, gemm.traits.config, gemm.operands.output
        result = stored = output.result
        storable = result.unit_stride() if config.swap_ab else result.storable
        if not storable or (result.itemsize not in (2, 4) and not output.moduli):
            dtype = result.dtype if result.itemsize in (2, 4) else output.accumulator
            stored = program.scratch(result.shape, dtype, aligned_rows=True)
        gemm = replace(gemm, operands=gemm.operands._replace(output=output._replace(result=stored)))
        self._launch(_as_run(problem, config), _swapped(gemm) if config.swap_ab else gemm)
        copy_back(program, (result, stored))

    def _launch(self, problem: Problem, gemm: Gemm[WgmmaConfig]) -> None:
        program, config, (a, b, output) = gemm.program, gemm.traits.config, gemm.operands
        stored, subtile_bytes = output.result, config.subtile_bytes(output.result.dtype, output.glu)
        reads = output.bias is not None or output.residual is not None
        coalesced = stored.itemsize == 2 and stored.mT.vectorizable(4) if config.swap_ab else output.coalesced
        epilogue = replace(output.epilogue.narrowed(2 if reads else 1), coalesced=coalesced)

        grouping, halves = gemm.traits.grouping, 2 if output.glu else 1
        a_tile = a, gemm.traits.a_transposed, config.block_m, config.cluster_n
        b_tile = b, gemm.traits.b_transposed, config.block_n // halves, config.cluster_m
        prefetch = grouping is None and a.distinct().nbytes + b.distinct().nbytes <= _MOST_PREFETCHED_BYTES
        ragged, a_rows = grouping is not None and grouping.axis == "k", _loaded_rows(*a_tile)
        tma_rows = (0 if grouping and grouping.gathered else a_rows) + halves * _loaded_rows(*b_tile)
        n_alignment = max(_BOX_ALIGNMENT, epilogue.scaling.granularity_n if epilogue.scaling else 1)
        m_alignment = _BOX_ALIGNMENT if is_transposed(a) or config.swap_ab else 1
        result_map: Any = (
            None if config.swap_ab else stored.tensor_map((1, 16, subtile_bytes // stored.itemsize), subtile_bytes)
        )
        cluster, wave = config.cluster, _wave_size(program.hardware, config)
        grid = min(cluster * gemm.schedule.tiles, wave)
        if config.cluster_split_k:
            cluster, grid = ceil_div(gemm.schedule.k_tiles, gemm.schedule.k_tiles_per_split), gemm.schedule.tiles
        arguments = Arguments(
            a=_tma_operand(problem, *a_tile, prefetch, ragged),
            b=_tma_operand(problem, *b_tile, prefetch, ragged),
            result_map=result_map,
            out=output.params,
            schedule=gemm.schedule,
            edges=Edges(
                last_m0=round_up(max(problem.m - config.block_m, 0), m_alignment),
                last_n0=round_up(max(problem.n - config.block_n, 0) // halves, n_alignment),
                tma_bytes=WGMMA_BLOCK_K_BYTES * tma_rows,
                k=problem.k,
                splits=cluster,
            ),
        )
        program.launch(
            _GEMM_WGMMA,
            replace(gemm.traits, epilogue=epilogue),
            arguments,
            grid=grid,
            block=config.threads,
            shared=config.layout.nbytes,
            cluster=cluster,
        )
