"""For the two bf16x6 kernels: their configs and structs, the problems that they take, and their launches."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from numbakern.base.dtypes import FLOAT32, UINT8
from numbakern.base.hardware import H100, KIB, Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.precision import planes_for
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Arguments, Tensor2, Tensor3
from numbakern.gemm.dense.plans import (
    DenseKernel,
    Gemm,
    Operands,
    Problem,
    Simt,
    SimtConfig,
    Traits,
    is_transposed,
    repack_cycles,
    tma_operand,
    vectorized,
)
from numbakern.gemm.params import EpilogueConfig, SchedulerParams

if TYPE_CHECKING:
    import numbakern.gemm.dense.bf16x6_guards
    import numbakern.gemm.dense.bf16x6_mma
    import numbakern.gemm.dense.bf16x6_wgmma
    import numbakern.gemm.dense.simt


_GEMM_BF16X6_WGMMA = KernelRef("gemm_bf16x6_wgmma", lambda: numbakern.gemm.dense.bf16x6_wgmma.build)
_GEMM_BF16X6_MMA = KernelRef("gemm_bf16x6_mma", lambda: numbakern.gemm.dense.bf16x6_mma.build)
_GEMM_BF16X6_SCREEN = KernelRef("gemm_bf16x6_screen", lambda: numbakern.gemm.dense.bf16x6_guards.build_screen)
_GEMM_SIMT_REDO = KernelRef("gemm_simt_redo", lambda: numbakern.gemm.dense.simt.build_redo)


BLOCK_K = 32
"""The K of a K tile, and of each partial sum that is promoted."""
STRIP_M, STRIP_N = 16, 64
"""A strip is the part of the result that one flag hands to the plain kernel."""
RANGE_BYTES = 8
"""The size of one thread's `Range` in shared memory."""
PLANE_STAGES = 2
"""The stages of B's planes in the Hopper kernel."""

SCREEN_BLOCKS, SCREEN_THREADS = 128, 1024
SCREEN_LAYOUT = SharedLayout(votes=4 * SCREEN_THREADS // 32)

_MOST_STAGES = 8


class ScreenedOperand(NamedTuple):
    """A or B in its memory order, as matrices of `rows` by `row_vectors` vectors of 16 bytes."""

    tensor: Tensor2
    rows: I32
    row_vectors: I32
    vectors: I64
    contiguous: I32


class Flags(NamedTuple):
    """One byte for each strip of each matrix, which is 1 if the plain kernel must compute that strip."""

    strips: Tensor3
    lower: I32
    """It is 1 for a symmetric product, whose flags above the diagonal may not have been written."""


@dataclass(frozen=True)
class Bf16x6Config:
    block_m: int
    block_n: int
    _: KW_ONLY
    planes: int = 3
    """Three planes make six products, and two make three."""
    splits: int = 1
    screened: bool = False
    """Whether the screen of bf16x6_guards.py runs first."""
    block_k: ClassVar[int] = BLOCK_K


@dataclass(frozen=True)
class Bf16x6WgmmaConfig(Bf16x6Config):
    @property
    def threads(self) -> int:
        return 384

    @property
    def stages(self) -> int:
        """The stages of float32 tiles."""
        room = H100.shared_per_block - self._layout(0).nbytes
        return min(room // ((self.block_m + self.block_n) * BLOCK_K * 4), _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        return self._layout(self.stages)

    def _layout(self, stages: int) -> SharedLayout:
        return SharedLayout(
            stage=Repeated(stages, a=self.block_m * BLOCK_K * 4, b=self.block_n * BLOCK_K * 4),
            b_planes=Repeated(PLANE_STAGES, self.planes * self.block_n * BLOCK_K * 2),
            b_ranges=Repeated(PLANE_STAGES, 128 * RANGE_BYTES),
            barriers=pipeline_barriers(_MOST_STAGES),
            plane_barriers=pipeline_barriers(PLANE_STAGES),
        )


@dataclass(frozen=True)
class Bf16x6MmaConfig(Bf16x6Config):
    warps_m: int
    warps_n: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def layout(self, a_transposed: bool, b_transposed: bool) -> SharedLayout:
        a, b = (
            BLOCK_K * padded_pitch(block_mn, 2) if transposed else block_mn * padded_pitch(BLOCK_K, 2)
            for block_mn, transposed in ((self.block_m, a_transposed), (self.block_n, b_transposed))
        )
        return SharedLayout(
            stage=Repeated(2, a=self.planes * a, b=self.planes * b),
            a_floats=self.block_m * BLOCK_K * 4,
            b_floats=self.block_n * BLOCK_K * 4,
            ranges=self.threads * RANGE_BYTES,
        )


Config = TypeVar("Config", Bf16x6WgmmaConfig, Bf16x6MmaConfig)

_LARGE_REDO, _SMALL_REDO = SimtConfig(128, 128, 8, 8, 16), SimtConfig(64, 128, 8, 8, 8, 3)
_SHORTEST_K = 128
"""Over a shorter K, the tensor cores' truncation can outweigh a plain loop's roundings."""
_FEWEST_PRODUCTS = 1 << 25
"""A smaller product would not repay the second launch, nor the second compile."""
_FEWEST_K_TILES, _MOST_SPLITS = 2, 128
_MOST_UNSCREENED = 0.38
"""Data that defeats the fast kernel pays for both. So past this share of the plain kernel's time, a screen decides."""
_MOST_SCREEN = 0.25
"""Such data then pays for the screen, which may take this share."""


def launch_redo(
    program: Program,
    tile: SimtConfig,
    epilogue: EpilogueConfig,
    operands: Operands,
    flags: Flags,
    split_k: int,
    verdicts: Any = 0,
) -> None:
    """Launch the plain kernel on the flagged strips. Each matrix of the result is the sum over `split_k` of K."""
    a, b, output = operands
    (matrices, m, n), (batch, _, k) = output.result.shape, a.shape
    tiles_m, tiles_n = ceil_div(m, tile.block_m), ceil_div(n, tile.block_n)
    schedule = SchedulerParams(
        tiles=matrices * tiles_m * tiles_n,
        batches=batch,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        group_m=min(16, tiles_m),
        k_tiles=ceil_div(k, tile.block_k),
        k_tiles_per_split=ceil_div(split_k, tile.block_k),
    )
    gemm = Gemm(program, Traits(tile, a.dtype, is_transposed(a), is_transposed(b), epilogue), operands, schedule)
    # The blocks of a partial wave would crowd onto the multiprocessors that are free first. Padding keeps them apart.
    layout, per_sm = tile.layout(a.dtype), ceil_div(schedule.tiles, program.hardware.multiprocessors)
    if per_sm < tile.blocks_per_sm:
        layout = SharedLayout(padded=program.hardware.shared_for(per_sm + 1) + KIB)
    gemm.launch(_GEMM_SIMT_REDO, layout, flags=flags, verdicts=verdicts)


def _plain_cycles(problem: Problem, hardware: Hardware) -> float:
    return Simt().cycles(problem, hardware, Simt().choose(problem, hardware))


def _screen_cycles(problem: Problem) -> float:
    return 7500 + problem.batch * (problem.m + problem.n) * problem.k / 500


def _launch_screen(program: Program, operands: Operands) -> Any:
    """Record the screen's launch, and return the address of its verdicts."""

    def screened(view: View) -> ScreenedOperand:
        stored = (view.mT if is_transposed(view) else view).distinct()
        (batch, rows, _), row_vectors = stored.shape, ceil_div(stored.shape[2], 4)
        counts = {"rows": rows, "row_vectors": row_vectors, "vectors": batch * rows * row_vectors}
        return ScreenedOperand(stored.tensor(2), **counts, contiguous=stored.contiguous and stored.shape[2] % 4 == 0)

    verdicts = program.scratch((SCREEN_BLOCKS,), UINT8).address
    arguments = Arguments(verdicts=verdicts, a=screened(operands.a), b=screened(operands.b))
    shared = SCREEN_LAYOUT.nbytes
    program.launch(_GEMM_BF16X6_SCREEN, None, arguments, grid=SCREEN_BLOCKS, block=SCREEN_THREADS, shared=shared)
    return verdicts


class Bf16x6(DenseKernel[Config]):
    """The fast kernel flags the strips that it cannot vouch for, and a launch of the plain one then computes those."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.dtype != FLOAT32 or problem.epilogue.scaling is not None:
            return "it takes float32"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.precision == "tf32":
            return "one tf32 product is quicker"
        if problem.k < _SHORTEST_K or problem.batch * problem.m * problem.n * problem.k < _FEWEST_PRODUCTS:
            return f"it is for large products, with K from {_SHORTEST_K}"
        plain, config = _plain_cycles(problem, hardware), self.choose(problem, hardware)
        if plain < self.cycles(problem, hardware, config) + repack_cycles(problem, hardware):
            return "plain float32 is quicker"
        if config.screened and _screen_cycles(problem) > _MOST_SCREEN * plain:
            return "data that defeats it would cost over 1.5 times plain float32"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> list[Config]:
        ranked = sorted(self.valid(problem, hardware), key=lambda config: self.cycles(problem, hardware, config))
        return [config for rank, config in enumerate(ranked) if rank < 4 or config.splits == 1]

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        """Each tile, and the splits of K that just fill one to four waves."""
        plain = _plain_cycles(problem, hardware)
        for tile in self.tiles(problem, hardware):
            tiles = problem.visited_tiles(tile.block_m, tile.block_n)
            most = min(problem.k // (_FEWEST_K_TILES * BLOCK_K), _MOST_SPLITS)
            for splits in sorted({max(min(waves * hardware.multiprocessors // tiles, most), 1) for waves in range(5)}):
                config = replace(tile, splits=splits)
                yield replace(config, screened=self.cycles(problem, hardware, config) > _MOST_UNSCREENED * plain)

    def cycles(self, problem: Problem, hardware: Hardware, config: Config) -> float:
        """The time, beside that of `Simt.cycles`. It was fitted on an H200."""
        waves = ceil_div(
            problem.visited_tiles(config.block_m, config.block_n) * config.splits, hardware.multiprocessors
        )
        mainloop = ceil_div(problem.k, BLOCK_K * config.splits) * self.k_tile_cycles(hardware, config)
        epilogue = 0.4 * config.block_m * config.block_n
        reduction = 2600 + config.splits * problem.batch * problem.m * problem.n / 285
        screen = _screen_cycles(problem) * config.screened
        return 5000 + waves * (mainloop + epilogue) + reduction * (config.splits > 1) + screen

    @abstractmethod
    def tiles(self, problem: Problem, hardware: Hardware) -> list[Config]:
        """The configs without split-K."""

    @abstractmethod
    def k_tile_cycles(self, hardware: Hardware, config: Config) -> float:
        """The time that a multiprocessor spends on one K tile."""

    def multiply(self, problem: Problem, gemm: Gemm[Config]) -> None:
        program, traits, (matrices, m, n) = gemm.program, gemm.traits, gemm.operands.output.result.shape
        strips = program.scratch((matrices, ceil_div(m, STRIP_M), ceil_div(n, STRIP_N)), UINT8)
        flags = Flags(strips=strips.tensor(), lower=traits.triangle is not None)
        verdicts = _launch_screen(program, gemm.operands) if traits.config.screened else 0
        self.multiply_planes(gemm.compiled_for(2, screened=False), flags=flags, verdicts=verdicts)

        # The plain kernel has tiles of its own, over the same splits of K.
        few = matrices * m * n < 1.5 * program.hardware.multiprocessors * _LARGE_REDO.block_m * _LARGE_REDO.block_n
        tile, split_k = _SMALL_REDO if few else _LARGE_REDO, gemm.schedule.k_tiles_per_split * BLOCK_K
        launch_redo(program, tile, traits.epilogue, gemm.operands, flags, split_k, verdicts)

    @abstractmethod
    def multiply_planes(self, gemm: Gemm[Config], **guards: Any) -> None:
        """Record the fast kernel's launch. `guards` are its last arguments."""


_WGMMA_CYCLES = {(256, 128): (2600, 4050), (128, 128): (1750, 2450), (128, 64): (1250, 1700)}
"""For each tile, the measured time of one K tile with two planes and with three.

The narrow tile's are a tenth over, so that split-K wins their ties: it also gives a redo the blocks to fill the card.
"""


class Bf16x6Wgmma(Bf16x6[Bf16x6WgmmaConfig]):
    name = "bf16x6_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return super().declines(problem, hardware) if hardware.hopper else "it needs compute capability 9.0"

    def tiles(self, problem: Problem, hardware: Hardware) -> list[Bf16x6WgmmaConfig]:
        return [Bf16x6WgmmaConfig(*shape, planes=planes_for(problem.precision)) for shape in _WGMMA_CYCLES]

    def k_tile_cycles(self, hardware: Hardware, config: Bf16x6WgmmaConfig) -> float:
        return _WGMMA_CYCLES[config.block_m, config.block_n][config.planes - 2]

    def prepare(self, program: Program, problem: Problem, config: Bf16x6WgmmaConfig, view: View) -> View:
        view = vectorized(program, view, FLOAT32)
        return tma_operand(program, view, FLOAT32, is_transposed(view))

    def multiply_planes(self, gemm: Gemm[Bf16x6WgmmaConfig], **guards: Any) -> None:
        blocks = min(gemm.schedule.tiles, gemm.program.hardware.multiprocessors)
        gemm.launch_persistent(_GEMM_BF16X6_WGMMA, blocks, (BLOCK_K, BLOCK_K), **guards)


_MMA_TILES = (Bf16x6MmaConfig(128, 128, 4, 2), Bf16x6MmaConfig(64, 64, 4, 1))


class Bf16x6Mma(Bf16x6[Bf16x6MmaConfig]):
    name = "bf16x6_mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (8, 0):
            return "tensor cores take bfloat16 only from compute capability 8.0"
        return super().declines(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.hopper or hardware.rates.half < 12 * hardware.rates.float32:
            return "it pays only where `mma.sync` runs at 12 times the float32 rate, as on the A100"
        return super().defers(problem, hardware)

    def tiles(self, problem: Problem, hardware: Hardware) -> list[Bf16x6MmaConfig]:
        tiles = (replace(tile, planes=planes_for(problem.precision)) for tile in _MMA_TILES)
        return [tile for tile in tiles if tile.layout(False, False).nbytes <= hardware.shared_per_block]

    def k_tile_cycles(self, hardware: Hardware, config: Bf16x6MmaConfig) -> float:
        return config.block_m * config.block_n * config.planes / 16 + 6 * (config.block_m + config.block_n)

    def multiply_planes(self, gemm: Gemm[Bf16x6MmaConfig], **guards: Any) -> None:
        layout = gemm.traits.config.layout(gemm.traits.a_transposed, gemm.traits.b_transposed)
        gemm.launch(_GEMM_BF16X6_MMA, layout, **guards)
