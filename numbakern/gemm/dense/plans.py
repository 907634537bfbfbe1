"""For each dense kernel: the problems that it takes, the configs that it chooses among, and its launch."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense.cost_model import simt_cycles, tiled_cycles, wave_size, wgmma_cycles, work_tiles
from numbakern.gemm.dense.params import (
    WGMMA_BLOCK_K_BYTES,
    Config,
    Edges,
    GemvConfig,
    MmaConfig,
    Operands,
    Problem,
    SimtConfig,
    TmaOperand,
    Variant,
    WgmmaConfig,
)
from numbakern.gemm.params import SchedulerParams, partial_output, reduce_partials

if TYPE_CHECKING:
    import numbakern.gemm.dense.gemv
    import numbakern.gemm.dense.mma
    import numbakern.gemm.dense.simt
    import numbakern.gemm.dense.wgmma

_GEMM_WGMMA = KernelRef("gemm_wgmma", lambda: numbakern.gemm.dense.wgmma.build)
_GEMM_MMA = KernelRef("gemm_mma", lambda: numbakern.gemm.dense.mma.build)
_GEMM_SIMT = KernelRef("gemm_simt", lambda: numbakern.gemm.dense.simt.build)
_GEMV = KernelRef("gemv", lambda: numbakern.gemm.dense.gemv.build)

_GROUP_ROWS = 2048
"""The rows in one group of the threadblock swizzle."""
_FEWEST_K_TILES, _MOST_SPLITS = 8, 128


def is_transposed(view: View) -> bool:
    """Whether an operand's rows lie closer together in memory than its elements along K."""
    (rows, k), (row_stride, k_stride) = view.shape[-2:], view.strides[-2:]
    return not view.unit_stride() and rows > 1 and k > 1 and 0 < abs(row_stride) < abs(k_stride)


def vectorized(program: Program, view: View, dtype: DType, *, transposable: bool = True) -> View:
    """The operand in `dtype` and in whole vectors, repacked and padded with zeros if it is not so already."""
    transposed = transposable and is_transposed(view)
    in_vectors = view.vectorizable(VECTOR_BYTES // dtype.itemsize, -2 if transposed else -1)
    if view.dtype == dtype and in_vectors and transposed == is_transposed(view):
        return view
    packed = copies.repack(program, view.mT if transposed else view, dtype, zero_padding=True)
    return packed.mT[:, : view.shape[1]] if transposed else packed[..., : view.shape[2]]


def _fitting_splits(k: int, block_k: int, splits: int) -> int:
    """The most splits, up to `splits`, that leave none of them empty."""
    k_tiles = ceil_div(k, block_k)
    return ceil_div(k_tiles, ceil_div(k_tiles, max(splits, 1)))


def _launch_tiled(
    program: Program,
    kernel: KernelRef[Variant[Config]],
    variant: Variant[Config],
    layout: SharedLayout,
    operands: Operands,
    schedule: SchedulerParams,
) -> None:
    """Launch one block for each work tile."""
    a, b, output = operands
    arguments = Arguments(a=a.tensor(), b=b.tensor(), out=output.params, schedule=schedule, k=a.shape[2])
    program.launch(kernel, variant, arguments, grid=schedule.tiles, block=variant.config.threads, shared=layout.nbytes)


def tma_operand(program: Program, view: View, dtype: DType, transposed: bool) -> View:
    """The operand, repacked if a tensor map cannot describe it in that dtype and orientation."""
    stored = view.mT if transposed else view
    if not stored.mappable or stored.dtype != dtype or stored.distinct().shape[1:] != stored.shape[1:]:
        stored = copies.repack(program, stored, dtype)
    return stored.mT if transposed else stored


class DenseKernel(Kernel[Problem, Config]):
    """A launch repacks the operands if it must, runs the GEMM, and under split-K reduces the partials."""

    triangular = False
    """Whether its kernel uses `tile_scheduler(variant.triangle)`, and so computes half of a symmetric product."""

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        a = self.prepare(program, problem, config, operands.a)
        b = a if operands.b is operands.a else self.prepare(program, problem, config, operands.b)
        problem = replace(problem, symmetric=problem.symmetric and self.triangular)
        block_m, block_n, block_k = self.tile_shape(problem, config)
        splits = _fitting_splits(problem.k, block_k, config.splits)
        output = operands.output if splits == 1 else partial_output(program, operands.output, splits)
        tiles_m, k_tiles = ceil_div(problem.m, block_m), ceil_div(problem.k, block_k)
        schedule = SchedulerParams(
            tiles=problem.visited_tiles(block_m, block_n) * splits,
            batches=problem.batch,
            tiles_m=tiles_m,
            tiles_n=ceil_div(problem.n, block_n),
            group_m=max(1, min(_GROUP_ROWS // block_m, tiles_m)),
            k_tiles=k_tiles,
            k_tiles_per_split=ceil_div(k_tiles, splits),
        )
        # The splits are a run-time argument, so they are left out of what is compiled.
        transposed = is_transposed(a), is_transposed(b)
        variant = Variant(replace(config, splits=1), problem.dtype, *transposed, output.epilogue, problem.promotes)
        variant = replace(variant, triangle=problem.triangle(block_m, block_n))
        self.multiply(program, problem, variant, Operands(a, b, output), schedule)
        if splits > 1:
            reduce_partials(program, output.result, operands.output, lower=problem.symmetric)

    def with_split_k(self, problem: Problem, hardware: Hardware, config: Config) -> Iterator[Config]:
        """The config, and if its tiles leave multiprocessors idle, the same with K split to fill them twice over."""
        yield config
        block_m, block_n, block_k = self.tile_shape(problem, config)
        tiles = problem.visited_tiles(block_m, block_n)
        # A triangle's tiles seldom divide the multiprocessors, so it has more numbers of waves to choose from.
        wanted = (waves * hardware.multiprocessors // tiles for waves in ((2, 4, 6) if problem.symmetric else (2,)))
        for splits in {_fitting_splits(problem.k, _FEWEST_K_TILES * block_k, min(n, _MOST_SPLITS)) for n in wanted}:
            if splits > 1:
                yield replace(config, splits=splits)

    @abstractmethod
    def tile_shape(self, problem: Problem, config: Config) -> tuple[int, int, int]:
        """The M and N of the tile that a block, or a cluster, works on, and the K of one K tile."""

    @abstractmethod
    def prepare(self, program: Program, problem: Problem, config: Config, view: View) -> View:
        """An operand as the kernel can read it."""

    @abstractmethod
    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[Config],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        """Record the kernel's launch."""


# wgmma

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
    if crowded and any(term is not None for term in terms):
        return False  # it has registers left for an aligned bias, and no more
    tall = config.block_m * (config.cluster_m - 1) >= problem.m or config.block_m >= problem.m + 128
    return not tall and config.block_n * (config.cluster_n - 1) < problem.n


def _loaded_rows(view: View, block_mn: int, multicast: int) -> int:
    """The extent along M or N of what TMA loads of an operand's tile."""
    if is_transposed(view):
        return block_mn
    return min(block_mn, round_up(view.shape[1], block_mn // multicast if multicast > 1 else 1))


def _tma_operand(problem: Problem, view: View, block_mn: int, multicast: int, prefetch: bool) -> TmaOperand:
    block_k = WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
    if is_transposed(view):
        view, rows, box = view.mT, block_k, (1, block_k // multicast, block_k)
    else:
        rows = _loaded_rows(view, block_mn, multicast)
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
    triangular = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.epilogue.scaling is not None:
            return None
        if problem.dtype not in (*dtypes.HALVES, dtypes.INT8) and problem.precision != "tf32":
            return "it takes bfloat16, float16, int8, and float32 as tf32"
        if problem.dtype == dtypes.INT8 and problem.epilogue.accumulator != dtypes.INT32:
            return "tensor cores add int8 in 32 bits"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return self._ranked(problem, hardware)[0]

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """The model's best, and the usual configs whatever it makes of them."""
        for rank, config in enumerate(self._ranked(problem, hardware)):
            if rank < _BEST_CANDIDATES or config in _USUAL:
                yield config

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        return (config for config, _ in self._handicapped(problem, hardware))

    def _ranked(self, problem: Problem, hardware: Hardware) -> list[WgmmaConfig]:
        handicaps = dict(self._handicapped(problem, hardware))
        return sorted(handicaps, key=lambda config: wgmma_cycles(problem, hardware, config) + handicaps[config])

    def _handicapped(self, problem: Problem, hardware: Hardware) -> Iterator[tuple[WgmmaConfig, int]]:
        four_k_tiles = 4 * WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
        # With a shorter K, one more kernel would not repay its compile.
        fills = problem.k >= four_k_tiles and not problem.b_transposed and problem.epilogue.scaling is None
        for config, handicap in (_USUAL | _RARE if fills else _USUAL).items():
            if config.cluster <= hardware.max_cluster and _suits(problem, config):
                yield config, handicap
                spare = wave_size(hardware, config) // work_tiles(problem, config)
                if spare > 1 and not config.pingpong:
                    yield replace(config, splits=_fitting_splits(problem.k, four_k_tiles, spare)), handicap

    def tile_shape(self, problem: Problem, config: WgmmaConfig) -> tuple[int, int, int]:
        block_k = WGMMA_BLOCK_K_BYTES // problem.dtype.itemsize
        return config.block_m * config.cluster_m, config.block_n * config.cluster_n, block_k

    def prepare(self, program: Program, problem: Problem, config: WgmmaConfig, view: View) -> View:
        return tma_operand(program, view, problem.dtype, is_transposed(view) and problem.dtype in dtypes.HALVES)

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[WgmmaConfig],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        config, (a, b, output) = variant.config, operands
        # TMA stores the result. One that it cannot describe goes through scratch memory.
        result = stored = output.result
        if not result.storable or (result.itemsize not in (2, 4) and not output.moduli):
            dtype = result.dtype if result.itemsize in (2, 4) else output.accumulator
            stored = program.scratch(result.shape, dtype, aligned_rows=True)
        output, subtile_bytes = output._replace(result=stored), config.subtile_bytes(stored.dtype)
        reads = output.bias is not None or output.residual is not None
        epilogue = replace(output.epilogue.narrowed(2 if reads else 1), coalesced=output.coalesced)

        a_tile, b_tile = (a, config.block_m, config.cluster_n), (b, config.block_n, config.cluster_m)
        prefetch = a.distinct().nbytes + b.distinct().nbytes <= _MOST_PREFETCHED_BYTES
        n_alignment = max(_BOX_ALIGNMENT, epilogue.scaling.granularity_n if epilogue.scaling else 1)
        arguments = Arguments(
            a=_tma_operand(problem, *a_tile, prefetch),
            b=_tma_operand(problem, *b_tile, prefetch),
            result_map=stored.tensor_map((1, 16, subtile_bytes // stored.itemsize), subtile_bytes),
            out=output.params,
            schedule=schedule,
            edges=Edges(
                last_m0=round_up(max(problem.m - config.block_m, 0), _BOX_ALIGNMENT if is_transposed(a) else 1),
                last_n0=round_up(max(problem.n - config.block_n, 0), n_alignment),
                tma_bytes=WGMMA_BLOCK_K_BYTES * (_loaded_rows(*a_tile) + _loaded_rows(*b_tile)),
                k=problem.k,
            ),
        )
        program.launch(
            _GEMM_WGMMA,
            replace(variant, epilogue=epilogue),
            arguments,
            grid=config.cluster * min(schedule.tiles, wave_size(program.hardware, config) // config.cluster),
            block=config.threads,
            shared=config.layout.nbytes,
            cluster=config.cluster,
        )
        if stored is not result:
            copies.copy(program, result, stored)


# mma

_SMALL_MMA_TILES = (MmaConfig(64, 64, 2, 2, 128, 3), MmaConfig(16, 64, 1, 4, 128, 4))
_MMA_TILES = (MmaConfig(128, 128, 2, 2), *_SMALL_MMA_TILES)
_WIDE_MMA_TILES = (MmaConfig(128, 128, 2, 4, 128, 4), MmaConfig(128, 64, 2, 2, 128, 3), *_SMALL_MMA_TILES)
"""These are for accumulators that take twice the registers: float64's, and the two of a kernel that promotes."""


class Mma(DenseKernel[MmaConfig]):
    name = "mma"
    triangular = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.epilogue.scaling is not None:
            return None
        if problem.dtype not in (*dtypes.HALVES, dtypes.INT8, dtypes.FLOAT64) and problem.precision != "tf32":
            return "it takes bfloat16, float16, int8, float64, and float32 as tf32"
        if problem.dtype == dtypes.INT8 and problem.epilogue.accumulator != dtypes.INT32:
            return "tensor cores add int8 in 32 bits"
        if hardware.capability < (8, 0) and problem.dtype not in (dtypes.FLOAT16, dtypes.INT8):
            return f"tensor cores take {problem.dtype} only from compute capability 8.0"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        def cycles(config: MmaConfig) -> float:
            rate = 128 if problem.dtype == dtypes.FLOAT64 else 2048 / problem.dtype.itemsize
            # With two blocks on a multiprocessor, one multiplies while the other is at its barrier.
            rate *= 1.2 if 2 * self._most_shared(problem, config) < hardware.shared_per_multiprocessor else 1
            return tiled_cycles(problem, hardware, config, self.tile_shape(problem, config)[2], rate)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        for tile in _WIDE_MMA_TILES if problem.dtype == dtypes.FLOAT64 or problem.promotes else _MMA_TILES:
            while tile.stages >= 2 and self._most_shared(problem, tile) > hardware.shared_per_block:
                tile = replace(tile, stages=tile.stages - 1)
            if tile.stages >= 2:
                yield from self.with_split_k(problem, hardware, tile)

    def _most_shared(self, problem: Problem, config: MmaConfig) -> int:
        """A transposed operand may be repacked as one that is not."""
        majors = [(a, b) for a in {False, problem.a_transposed} for b in {False, problem.b_transposed}]
        return max(config.layout(problem.dtype, *transposed).nbytes for transposed in majors)

    def tile_shape(self, problem: Problem, config: MmaConfig) -> tuple[int, int, int]:
        return config.block_m, config.block_n, config.block_k_bytes // problem.dtype.itemsize

    def prepare(self, program: Program, problem: Problem, config: MmaConfig, view: View) -> View:
        return vectorized(program, view, problem.dtype, transposable=problem.dtype.itemsize > 1)

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[MmaConfig],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        variant = replace(variant, epilogue=variant.epilogue.narrowed(2))
        layout = variant.config.layout(variant.dtype, variant.a_transposed, variant.b_transposed)
        _launch_tiled(program, _GEMM_MMA, variant, layout, operands, schedule)


# simt

_SIMT_TILES = (SimtConfig(64, 64, 8, 4, 4, 1), SimtConfig(16, 32, 8, 4, 4, 1))
_FOUR_BYTE_TILES = (SimtConfig(128, 128, 8, 8, 16), SimtConfig(128, 128, 8, 8, 8), SimtConfig(64, 128, 8, 8, 8, 3))


class Simt(DenseKernel[SimtConfig]):
    name = "simt"
    triangular = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return None if problem.epilogue.scaling is None else "it takes no scales"

    def choose(self, problem: Problem, hardware: Hardware) -> SimtConfig:
        return min(self.candidates(problem, hardware), key=lambda config: simt_cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SimtConfig]:
        large = problem.epilogue.accumulator.itemsize == 4 and min(problem.m, problem.n) >= 64
        for tile in (*(_FOUR_BYTE_TILES if large and problem.dtype != dtypes.BOOL else ()), *_SIMT_TILES):
            yield from self.with_split_k(problem, hardware, tile)

    def tile_shape(self, problem: Problem, config: SimtConfig) -> tuple[int, int, int]:
        return config.block_m, config.block_n, config.block_k

    def prepare(self, program: Program, problem: Problem, config: SimtConfig, view: View) -> View:
        if config.vectorized:
            return vectorized(program, view, problem.dtype)
        return view if view.dtype == problem.dtype else copies.repack(program, view, problem.dtype)

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[SimtConfig],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        if not variant.config.vectorized:
            variant = replace(variant, epilogue=variant.epilogue.narrowed(1))
        layout = variant.config.layout(variant.epilogue.accumulator)
        _launch_tiled(program, _GEMM_SIMT, variant, layout, operands, schedule)


# gemv

MOST_GEMV_ROWS = 8
_GEMV_BLOCKS_PER_SM, _MOST_GEMV_SPLITS = 4, 512


def _few_rows(problem: Problem) -> Problem:
    """A product with few columns is run as its transpose."""
    if problem.m <= problem.n:
        return problem
    return replace(
        problem, m=problem.n, n=problem.m, a_transposed=problem.b_transposed, b_transposed=problem.a_transposed
    )


class Gemv(DenseKernel[GemvConfig]):
    name = "gemv"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.epilogue.scaling is not None:
            return "it takes no scales"
        if min(problem.m, problem.n) > MOST_GEMV_ROWS:
            return f"it takes at most {MOST_GEMV_ROWS} rows or columns"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        tensor_cores = problem.dtype in (*dtypes.HALVES, dtypes.INT8) and hardware.capability >= (8, 0)
        if tensor_cores and min(problem.m, problem.n) > 2:
            return "tensor cores are quicker from 3 rows"
        if problem.k * max(problem.m, problem.n) < 4096:
            return "the matrices are too small to be worth aligning"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> GemvConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[GemvConfig]:
        problem = _few_rows(problem)
        block_m = 1 if problem.m == 1 else max(next_power_of_two(problem.m), 2)
        if problem.b_transposed:
            shapes = [(16, 16, 8), (32, 8, 8), (8, 32, 4)]
        elif problem.n < 16:
            shapes = [(256, 1, 1)]
        else:
            shapes = [(32, 4, 4), (32, 4, 2), (128, 1, 4), (128, 1, 8)]
        for threads_k, threads_n, most in shapes:
            config = GemvConfig(block_m, threads_k, threads_n, most if problem.dtype.itemsize > 1 else min(most, 4))
            _, block_n, block_k = self.tile_shape(problem, config)
            wanted = _GEMV_BLOCKS_PER_SM * hardware.multiprocessors // problem.tiles(block_m, block_n)
            splits = _fitting_splits(problem.k, _FEWEST_K_TILES * block_k, min(wanted, _MOST_GEMV_SPLITS))
            yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: GemvConfig, operands: Operands) -> None:
        a, b, output = operands
        if problem.m > problem.n:
            a, b, output = b, a, output.transposed()
        a, b = vectorized(program, a, problem.dtype, transposable=False), vectorized(program, b, problem.dtype)
        super().launch(program, _few_rows(problem), config, Operands(a, b, output))

    def tile_shape(self, problem: Problem, config: GemvConfig) -> tuple[int, int, int]:
        thread_n, thread_k = config.thread_tile(problem.dtype, problem.b_transposed)
        return config.block_m, thread_n * config.threads_n, thread_k * config.threads_k

    def prepare(self, program: Program, problem: Problem, config: GemvConfig, view: View) -> View:
        return view

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[GemvConfig],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        variant = replace(variant, b_transposed=problem.b_transposed, epilogue=variant.epilogue.narrowed(1))
        layout = variant.config.layout(self.tile_shape(problem, variant.config)[1], variant.epilogue.accumulator)
        _launch_tiled(program, _GEMV, variant, layout, operands, schedule)
