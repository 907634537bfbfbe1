"""What every dense kernel's plan shares, and then the plans of the kernels for any card: `mma`, `simt` and `gemv`.

A plan has the kernel's config, the problems that it takes, and its launch. Every config has `splits`, for split-K.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from numbakern.base import dtypes
from numbakern.base.dtypes import INT8, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, swizzled_pitch
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, Arguments, TensorMap
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.grouped.params import Grouping
from numbakern.gemm.params import EpilogueConfig, Output, SchedulerParams, Triangle, partial_output, reduce_partials

if TYPE_CHECKING:
    import numbakern.gemm.dense.gemv
    import numbakern.gemm.dense.mma
    import numbakern.gemm.dense.simt

_GEMM_MMA = KernelRef("gemm_mma", lambda: numbakern.gemm.dense.mma.build)
_GEMM_SIMT = KernelRef("gemm_simt", lambda: numbakern.gemm.dense.simt.build)
_GEMV = KernelRef("gemv", lambda: numbakern.gemm.dense.gemv.build)

_GROUP_ROWS = 2048
"""The rows in one group of the threadblock swizzle."""
_FEWEST_K_TILES, _MOST_SPLITS = 8, 128


Config = TypeVar("Config", bound=Any)

_LONGEST_INT8_SUM = 2**17 - 1


@stable_ids("gemm")
@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    """The rows of B. A gated linear unit's result has half as many columns, and so does each of its tiles."""
    k: int
    dtype: DType
    """The dtype that both operands have, or are cast to."""
    precision: str
    a_transposed: bool
    b_transposed: bool
    """An operand is transposed (MN-major) if its contiguous axis is not K. Neither is in `x @ w.T`."""
    epilogue: EpilogueConfig
    symmetric: bool = False
    """Whether B is the very same view as A. A kernel may then leave out what lies above the diagonal."""

    @property
    def promotes(self) -> bool:
        """Whether each K tile's sum must leave the tensor cores: for accuracy, to be scaled, or before int32 wraps."""
        scaling = self.epilogue.scaling
        return scaling is not None and (scaling.blockwise or self.dtype != INT8 or self.k > _LONGEST_INT8_SUM)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The lengths of A and of B along their contiguous axes."""
        a, b = self.m if self.a_transposed else self.k, self.n if self.b_transposed else self.k
        return a * self.dtype.itemsize, b * self.dtype.itemsize

    def transposed(self) -> "Problem":
        """The product with A and B in each other's places."""
        return replace(self, m=self.n, n=self.m, a_transposed=self.b_transposed, b_transposed=self.a_transposed)

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batch * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def triangle(self, block_m: int, block_n: int) -> Triangle | None:
        return Triangle.of(block_m, block_n) if self.symmetric else None

    def visited_tiles(self, block_m: int, block_n: int) -> int:
        """The tiles of a kernel that takes them from `tile_scheduler(self.triangle(block_m, block_n))`."""
        if triangle := self.triangle(block_m, block_n):
            return self.batch * triangle.tiles(ceil_div(self.m, block_m), ceil_div(self.n, block_n))
        return self.tiles(block_m, block_n)


class Operands(NamedTuple):
    """`a` is (batch, M, K) and `b` is (batch, N, K)."""

    a: View
    b: View
    output: Output


@dataclass(frozen=True)
class Traits(Generic[Config]):
    """What a kernel is compiled for."""

    config: Config
    dtype: DType
    a_transposed: bool
    b_transposed: bool
    epilogue: EpilogueConfig
    promote: bool = False
    """Whether each K tile's sum joins the accumulator by an ordinary addition. Tensor cores round sums toward zero."""
    triangle: Triangle | None = None
    """The part of a symmetric product that `tile_scheduler` visits."""
    grouping: Grouping | None = None
    """With one, the launch has a `GroupedSchedule`. `wgmma`, `mma`, `simt` and `gemv` take it."""
    b_dtype: DType | None = None
    """That of B, if it is not `dtype`. Only `simt` converts it."""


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


def fitting_splits(k: int, block_k: int, splits: int) -> int:
    """The most splits, up to `splits`, that leave none of them empty."""
    k_tiles = ceil_div(k, block_k)
    return ceil_div(k_tiles, ceil_div(k_tiles, max(splits, 1)))


def group_tiles(block_m: int, tiles_m: int) -> int:
    """The `group_m` of a schedule."""
    return max(1, min(_GROUP_ROWS // block_m, tiles_m))


def cast(program: Program, view: View, dtype: DType) -> View:
    return view if view.dtype == dtype else copies.repack(program, view, dtype)


def tma_operand(program: Program, view: View, dtype: DType, transposed: bool) -> View:
    """The operand, repacked if a tensor map cannot describe it in that dtype and orientation."""
    stored = view.mT if transposed else view
    if not stored.mappable or stored.dtype != dtype or stored.distinct().shape[1:] != stored.shape[1:]:
        stored = copies.repack(program, stored, dtype)
    return stored.mT if transposed else stored


def declines_tensor_cores(problem: Problem, *more: DType) -> str | None:
    """Why tensor cores that take half types, int8, tf32, scaled codes and `more` cannot take the problem."""
    taken = (*dtypes.HALVES, dtypes.INT8, *more)
    if problem.epilogue.scaling is not None:
        return None
    if problem.dtype not in taken and problem.precision != "tf32":
        return f"it takes {', '.join(sorted(map(str, taken)))}, and float32 as tf32"
    if problem.dtype == dtypes.INT8 and problem.epilogue.accumulator != dtypes.INT32:
        return "tensor cores add int8 in 32 bits"
    return None


class MappedOperand(NamedTuple):
    """A or B, as TMA loads it."""

    map: TensorMap
    batched: I32
    """It is 1, or 0 if one matrix serves the whole batch."""

    @classmethod
    def of(cls, view: View, block_mn: int, block_k: int, box_columns: int) -> "MappedOperand":
        stored, rows = (view.mT, block_k) if is_transposed(view) else (view, block_mn)
        return cls(map=stored.tensor_map((1, rows, box_columns)), batched=view.distinct().shape[0] > 1)


@dataclass(frozen=True)
class Gemm(Generic[Config]):
    """A launch of a tiled kernel, whose operands are as it can read them."""

    program: Program
    traits: Traits[Config]
    operands: Operands
    schedule: SchedulerParams

    def compiled_for(self, vector_width: int, **fields: Any) -> "Gemm[Config]":
        """The same with a narrower epilogue, and with the config's `fields` that only the host reads reset."""
        config, epilogue = replace(self.traits.config, **fields), self.traits.epilogue.narrowed(vector_width)
        return replace(self, traits=replace(self.traits, config=config, epilogue=epilogue))

    def launch(self, kernel: KernelRef[Traits[Config]], layout: SharedLayout, **last: Any) -> None:
        """Launch one block for each work tile. `last` are the arguments that follow `k`."""
        (a, b, output), schedule, threads = self.operands, self.schedule, self.traits.config.threads
        arguments = Arguments(a=a.tensor(), b=b.tensor(), out=output.params, schedule=schedule, k=a.shape[2], **last)
        self.program.launch(kernel, self.traits, arguments, grid=schedule.tiles, block=threads, shared=layout.nbytes)

    def launch_persistent(
        self, kernel: KernelRef[Traits[Config]], blocks: int, box: tuple[int, int], **last: Any
    ) -> None:
        """Launch `blocks` that load by TMA. `box` is the K of a K tile, and the columns of a TMA box."""
        (a, b, output), config = self.operands, self.traits.config
        maps = {"a": MappedOperand.of(a, config.block_m, *box), "b": MappedOperand.of(b, config.block_n, *box)}
        arguments = Arguments(**maps, out=output.params, schedule=self.schedule, **last)
        shared = config.layout.nbytes
        self.program.launch(kernel, self.traits, arguments, grid=blocks, block=config.threads, shared=shared)


class DenseKernel(Kernel[Problem, Config]):
    """A launch repacks the operands if it must, runs the GEMM, and under split-K reduces the partials."""

    triangular = True
    """Whether its kernel uses `tile_scheduler(traits.triangle)`, and so computes half of a symmetric product."""

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        a = self.prepare(program, problem, config, operands.a)
        b = a if operands.b is operands.a else self.prepare(program, problem, config, operands.b)
        problem = replace(problem, symmetric=problem.symmetric and self.triangular)
        block_m, block_n, block_k = self.tile_shape(problem, config)
        splits = fitting_splits(problem.k, block_k, config.splits)
        staged = splits > 1 and not self.sums_splits(config)
        output = partial_output(program, operands.output, splits) if staged else operands.output
        tiles_m, k_tiles = ceil_div(problem.m, block_m), ceil_div(problem.k, block_k)
        schedule = SchedulerParams(
            tiles=problem.visited_tiles(block_m, block_n) * splits,
            batches=problem.batch,
            tiles_m=tiles_m,
            tiles_n=ceil_div(problem.n, block_n),
            group_m=group_tiles(block_m, tiles_m),
            k_tiles=k_tiles,
            k_tiles_per_split=ceil_div(k_tiles, splits),
        )
        # The splits are a run-time argument, so they are left out of what is compiled.
        transposed = is_transposed(a), is_transposed(b)
        traits = Traits(replace(config, splits=1), problem.dtype, *transposed, output.epilogue, problem.promotes)
        traits = replace(traits, triangle=problem.triangle(block_m, block_n))
        self.multiply(problem, Gemm(program, traits, Operands(a, b, output), schedule))
        if staged:
            reduce_partials(program, output.result, operands.output, lower=problem.symmetric)

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return min(self.candidates(problem, hardware), key=lambda config: self.cycles(problem, hardware, config))

    def cycles(self, problem: Problem, hardware: Hardware, config: Config) -> float:
        """The cost model. Without one, the first candidate is chosen."""
        return 0

    def sums_splits(self, config: Config) -> bool:
        """Whether the kernel adds up its splits itself."""
        return False

    def with_split_k(self, problem: Problem, hardware: Hardware, config: Config) -> Iterator[Config]:
        """The config, and if its tiles leave multiprocessors idle, the same with K split to fill them twice over."""
        yield config
        block_m, block_n, block_k = self.tile_shape(problem, config)
        tiles = problem.visited_tiles(block_m, block_n)
        # A triangle's tiles seldom divide the multiprocessors, so it has more numbers of waves to choose from.
        wanted = (waves * hardware.multiprocessors // tiles for waves in ((2, 4, 6) if problem.symmetric else (2,)))
        for splits in {fitting_splits(problem.k, _FEWEST_K_TILES * block_k, min(n, _MOST_SPLITS)) for n in wanted}:
            if splits > 1:
                yield replace(config, splits=splits)

    def tile_shape(self, problem: Problem, config: Config) -> tuple[int, int, int]:
        """The M and N of the tile that a block, or a cluster, works on, and the K of one K tile."""
        return config.block_m, config.block_n, config.block_k

    def prepare(self, program: Program, problem: Problem, config: Config, view: View) -> View:
        """An operand as the kernel can read it."""
        return vectorized(program, view, problem.dtype)

    @abstractmethod
    def multiply(self, problem: Problem, gemm: Gemm[Config]) -> None:
        """Record the kernel's launch."""


def _tiled_cycles(problem: Problem, hardware: Hardware, config: Any, block_k: int, rate: float, latency: int) -> float:
    """The time of a kernel that gives each block one tile. It was fitted on an H100, to 150 random shapes.

    A multiprocessor does `rate` multiply-adds a cycle, and a lone block waits for `latency` cycles in each K tile.
    """
    blocks = ceil_div(problem.visited_tiles(config.block_m, config.block_n) * config.splits, hardware.multiprocessors)
    k_tiles = ceil_div(ceil_div(problem.k, block_k), config.splits)
    area, edges = config.block_m * config.block_n, config.block_m + config.block_n
    # A small tile spends more of its time loading.
    k_tile = max(area * block_k / rate * (1 + 15 * edges / area), edges * block_k * problem.dtype.itemsize / 32)
    partial_bytes = 2 * problem.batch * problem.m * problem.n * problem.epilogue.accumulator.itemsize
    reduction = 2500 + config.splits * (150 + partial_bytes / hardware.bytes_per_cycle / 1.5)
    return k_tiles * (blocks * k_tile + latency) + blocks * area / 5 + reduction * (config.splits > 1)


def repack_cycles(problem: Problem, hardware: Hardware) -> float:
    """The time that `vectorized` takes over contiguous operands whose rows are not whole vectors."""
    size, sides = problem.dtype.itemsize, zip((problem.m, problem.n), problem.row_bytes, strict=True)
    odd = [rows for rows, row_bytes in sides if row_bytes % VECTOR_BYTES]
    return sum(4500 + 2.4 * problem.batch * rows * problem.k * size / hardware.bytes_per_cycle for rows in odd)


# mma


@stable_ids(block_k_bytes="depth_bytes")
@dataclass(frozen=True)
class MmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    block_k_bytes: int = 64
    stages: int = 4
    splits: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def layout(self, dtype: DType, a_transposed: bool, b_transposed: bool, glu: bool = False) -> SharedLayout:
        size, block_k, halves = dtype.itemsize, self.block_k_bytes // dtype.itemsize, 2 if glu else 1
        a, b = (
            block_k * swizzled_pitch(block_mn, size, True) if transposed else block_mn * swizzled_pitch(block_k, size)
            for block_mn, transposed in ((self.block_m, a_transposed), (self.block_n // halves, b_transposed))
        )
        return SharedLayout(stage=Repeated(self.stages, a=a, b=halves * b))


_SMALL_MMA_TILES = (MmaConfig(64, 64, 2, 2, 128, 3), MmaConfig(16, 64, 1, 4, 128, 4))
_MMA_TILES = (
    MmaConfig(128, 256, 2, 4, 128, 3),
    MmaConfig(128, 128, 2, 2, 128, 3),
    MmaConfig(128, 64, 2, 2, 128, 3),
    *_SMALL_MMA_TILES,
)
_CROWDED_MMA_TILES = (MmaConfig(128, 128, 2, 4, 128, 4), MmaConfig(128, 64, 2, 2, 128, 3), *_SMALL_MMA_TILES)
"""These leave registers for float64's accumulator, for a second one, or for the loads of a card with no `cp.async`."""


class Mma(DenseKernel[MmaConfig]):
    name = "mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := declines_tensor_cores(problem, dtypes.FLOAT64):
            return reason
        on_any_card = problem.dtype in (dtypes.FLOAT16, dtypes.INT8) or problem.epilogue.scaling is not None
        if hardware.capability < (8, 0) and not on_any_card:
            return f"tensor cores take {problem.dtype} only from compute capability 8.0"
        return None

    def cycles(self, problem: Problem, hardware: Hardware, config: MmaConfig) -> float:
        rates, size = hardware.rates, problem.dtype.itemsize
        rate = rates.float64 if size == 8 else rates.int8 if problem.dtype == INT8 else 2 * rates.half / size
        rate *= 0.75 if hardware.hopper and size < 8 else 1  # the rest of its peak needs wgmma
        rate *= 0.9 if config.stages == 2 else 1  # a load then has less than one K tile's time to arrive
        return _tiled_cycles(problem, hardware, config, self.tile_shape(problem, config)[2], rate, 150)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        crowded = problem.dtype == dtypes.FLOAT64 or problem.promotes or hardware.capability < (8, 0)
        for tile in _CROWDED_MMA_TILES if crowded else _MMA_TILES:
            if problem.epilogue.glu:  # a warp takes at least 16 columns of each half
                tile = replace(tile, warps_n=min(tile.warps_n, tile.block_n // 32))
            while tile.stages >= 2 and self._most_shared(problem, tile) > hardware.shared_per_block:
                tile = replace(tile, stages=tile.stages - 1)
            if tile.stages >= 2:
                yield from self.with_split_k(problem, hardware, tile)

    def _most_shared(self, problem: Problem, config: MmaConfig) -> int:
        """A transposed operand may be repacked as one that is not."""
        majors = [(a, b) for a in {False, problem.a_transposed} for b in {False, problem.b_transposed}]
        return max(config.layout(problem.dtype, *transposed, problem.epilogue.glu).nbytes for transposed in majors)

    def tile_shape(self, problem: Problem, config: MmaConfig) -> tuple[int, int, int]:
        return config.block_m, config.block_n, config.block_k_bytes // problem.dtype.itemsize

    def prepare(self, program: Program, problem: Problem, config: MmaConfig, view: View) -> View:
        return vectorized(program, view, problem.dtype, transposable=problem.dtype.itemsize > 1)

    def multiply(self, problem: Problem, gemm: Gemm[MmaConfig]) -> None:
        traits = gemm.traits
        layout = traits.config.layout(problem.dtype, traits.a_transposed, traits.b_transposed, traits.epilogue.glu)
        gemm.compiled_for(2).launch(_GEMM_MMA, layout)


# simt

SIMT_PADDING = 4
"""The elements after each row in shared memory, which spread the stores of a transposition over the banks."""


@dataclass(frozen=True)
class SimtConfig:
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    blocks_per_sm: int = 2
    """The blocks that a multiprocessor must have the registers for."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * (self.block_n // self.thread_n)

    @property
    def vectorized(self) -> bool:
        """Large tiles read whole vectors, which is worth a repack. Small ones read any strides as they are."""
        return self.thread_m * self.thread_n > 16

    def layout(self, accumulator: DType) -> SharedLayout:
        a, b = (self.block_k * (rows + SIMT_PADDING) * accumulator.itemsize for rows in (self.block_m, self.block_n))
        return SharedLayout(stage=Repeated(2, a=a, b=b))


_SIMT_TILES = (SimtConfig(64, 64, 8, 4, 4, 1), SimtConfig(16, 32, 8, 4, 4, 1))
_FOUR_BYTE_TILES = (SimtConfig(128, 128, 8, 8, 16), SimtConfig(128, 128, 8, 8, 8), SimtConfig(64, 128, 8, 8, 8, 3))


class Simt(DenseKernel[SimtConfig]):
    name = "simt"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return None if problem.epilogue.scaling is None else "it takes no scales"

    def cycles(self, problem: Problem, hardware: Hardware, config: SimtConfig) -> float:
        # Each multiply-add needs its operands from shared memory, and a larger thread tile needs fewer.
        peak = hardware.rates.float64 if problem.dtype == dtypes.FLOAT64 else hardware.rates.float32
        rate = peak / (1 + 1 / config.thread_m + 1 / config.thread_n)
        tiled = _tiled_cycles(problem, hardware, config, config.block_k, rate, 400)
        handicap = 2000 * (config.block_m > 16)  # a larger tile must repay one more compile
        return tiled + handicap + repack_cycles(problem, hardware) * config.vectorized

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SimtConfig]:
        large = problem.epilogue.accumulator.itemsize == 4 and min(problem.m, problem.n) >= 64
        # A gated tile takes its columns in pairs from each half, which a vector of a transposed B would span.
        large = large and problem.dtype != dtypes.BOOL and not (problem.epilogue.glu and problem.b_transposed)
        for tile in (*(_FOUR_BYTE_TILES if large else ()), *_SIMT_TILES):
            yield from self.with_split_k(problem, hardware, tile)

    def prepare(self, program: Program, problem: Problem, config: SimtConfig, view: View) -> View:
        return (vectorized if config.vectorized else cast)(program, view, problem.dtype)

    def multiply(self, problem: Problem, gemm: Gemm[SimtConfig]) -> None:
        config = gemm.traits.config
        gemm.compiled_for(4 if config.vectorized else 1).launch(_GEMM_SIMT, config.layout(problem.epilogue.accumulator))


# gemv


@stable_ids(block_m="rows", vectors="lines")
@dataclass(frozen=True)
class GemvConfig:
    block_m: int
    threads_k: int
    threads_n: int
    vectors: int
    """The vectors of B that a thread loads at once: from that many columns or, if B is transposed, at that many K."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.threads_k * self.threads_n

    def thread_tile(self, dtype: DType, b_transposed: bool) -> tuple[int, int]:
        """The N and the K that those vectors cover."""
        width = VECTOR_BYTES // dtype.itemsize
        return (width, self.vectors) if b_transposed else (self.vectors, width)

    def layout(self, block_n: int, accumulator: DType) -> SharedLayout:
        return SharedLayout(partials=block_n * (self.threads_k + 1) * accumulator.itemsize)


MOST_GEMV_ROWS = 8
_GEMV_BLOCKS_PER_SM, _MOST_GEMV_SPLITS = 4, 512


def _few_rows(problem: Problem) -> Problem:
    """A product with few columns is run as its transpose."""
    return problem if problem.m <= problem.n else problem.transposed()


class Gemv(DenseKernel[GemvConfig]):
    name, triangular = "gemv", False

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.epilogue.scaling is not None:
            return "it takes no scales"
        if min(problem.m, problem.n) > MOST_GEMV_ROWS:
            return f"it takes at most {MOST_GEMV_ROWS} rows or columns"
        if problem.epilogue.glu and problem.m > problem.n:
            return "it gates only a product that has no more rows than columns"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        tensor_cores = problem.dtype in (*dtypes.HALVES, dtypes.INT8) and hardware.capability >= (8, 0)
        if tensor_cores and min(problem.m, problem.n) > 2:
            return "tensor cores are quicker from 3 rows"
        if problem.k * max(problem.m, problem.n) < 4096:
            return "the matrices are too small to be worth aligning"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[GemvConfig]:
        problem, halves = _few_rows(problem), 2 if problem.epilogue.glu else 1
        block_m = 1 if problem.m == 1 else max(next_power_of_two(problem.m), 2)
        if problem.b_transposed:
            shapes = [(16, 16, 8), (32, 8, 8), (8, 32, 4)]
        elif problem.n < 16:
            shapes = [(256, 1, 1)]
        else:
            shapes = [(32, 4, 4), (32, 4, 2), (128, 1, 4), (128, 1, 8)]
        for threads_k, threads_n, most in shapes:
            vectors = most if problem.dtype.itemsize > 1 else min(most, 4)
            config = GemvConfig(block_m, threads_k, max(threads_n, halves), vectors)
            _, block_n, block_k = self.tile_shape(problem, config)
            wanted = _GEMV_BLOCKS_PER_SM * hardware.multiprocessors // problem.tiles(block_m, block_n)
            splits = fitting_splits(problem.k, _FEWEST_K_TILES * block_k, min(wanted, _MOST_GEMV_SPLITS))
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

    def multiply(self, problem: Problem, gemm: Gemm[GemvConfig]) -> None:
        traits = replace(gemm.traits, b_transposed=problem.b_transposed)
        layout = traits.config.layout(self.tile_shape(problem, traits.config)[1], problem.epilogue.accumulator)
        replace(gemm, traits=traits).compiled_for(1).launch(_GEMV, layout)
