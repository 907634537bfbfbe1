"""For the two bf16x6 kernels: the problems that they take, their configs, and their launches."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from numbakern.base.dtypes import FLOAT32, UINT8
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.precision import planes_for
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.gemm.dense.bf16x6_params import (
    BLOCK_K,
    SCREEN_BLOCKS,
    SCREEN_LAYOUT,
    SCREEN_THREADS,
    STRIP_M,
    STRIP_N,
    Bf16x6MmaConfig,
    Bf16x6WgmmaConfig,
    Flags,
    MappedOperand,
    ScreenedOperand,
)
from numbakern.gemm.dense.cost_model import simt_cycles
from numbakern.gemm.dense.params import Operands, Problem, SimtConfig, Variant
from numbakern.gemm.dense.plans import DenseKernel, Simt, is_transposed, tma_operand, vectorized
from numbakern.gemm.params import EpilogueConfig, SchedulerParams

if TYPE_CHECKING:
    import numbakern.gemm.dense.bf16x6_mma
    import numbakern.gemm.dense.bf16x6_screen
    import numbakern.gemm.dense.bf16x6_wgmma
    import numbakern.gemm.dense.simt

Config = TypeVar("Config", Bf16x6WgmmaConfig, Bf16x6MmaConfig)

_GEMM_BF16X6_WGMMA = KernelRef("gemm_bf16x6_wgmma", lambda: numbakern.gemm.dense.bf16x6_wgmma.build)
_GEMM_BF16X6_MMA = KernelRef("gemm_bf16x6_mma", lambda: numbakern.gemm.dense.bf16x6_mma.build)
_GEMM_BF16X6_SCREEN = KernelRef("gemm_bf16x6_screen", lambda: numbakern.gemm.dense.bf16x6_screen.build)
_GEMM_SIMT_REDO = KernelRef("gemm_simt_redo", lambda: numbakern.gemm.dense.simt.build_redo)

_LARGE_REDO, _SMALL_REDO = SimtConfig(128, 128, 8, 8, 16), SimtConfig(64, 128, 8, 8, 8, 3)
_SHORTEST_K = 128
"""Over a shorter K, the tensor cores' truncation can outweigh a plain loop's roundings."""
_FEWEST_PRODUCTS = 1 << 25
"""A smaller product would not repay the second launch, nor the second compile."""
_FEWEST_K_TILES, _MOST_SPLITS = 2, 128
_MOST_UNSCREENED = 0.38
"""Data that defeats the fast kernel pays for both. So past this share of the plain kernel's time, a screen decides."""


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
    program.launch(
        _GEMM_SIMT_REDO,
        Variant(tile, a.dtype, is_transposed(a), is_transposed(b), epilogue),
        Arguments(
            a=a.tensor(), b=b.tensor(), out=output.params, schedule=schedule, k=k, flags=flags, verdicts=verdicts
        ),
        grid=schedule.tiles,
        block=tile.threads,
        shared=tile.layout(a.dtype).nbytes,
    )


def _redo_tile(elements: int, hardware: Hardware, config: Any) -> SimtConfig:
    few = elements < 1.5 * hardware.multiprocessors * _LARGE_REDO.block_m * _LARGE_REDO.block_n
    return _SMALL_REDO if few else _LARGE_REDO


def _launch_screen(program: Program, operands: Operands) -> Any:
    """Record the screen's launch, and return the address of its verdicts."""

    def screened(view: View) -> ScreenedOperand:
        stored = (view.mT if is_transposed(view) else view).distinct()
        (batch, rows, _), row_vectors = stored.shape, ceil_div(stored.shape[2], 4)
        return ScreenedOperand(stored.tensor(2), rows=rows, row_vectors=row_vectors, vectors=batch * rows * row_vectors)

    verdicts = program.scratch((SCREEN_BLOCKS,), UINT8).address
    arguments = Arguments(verdicts=verdicts, a=screened(operands.a), b=screened(operands.b))
    shared = SCREEN_LAYOUT.nbytes
    program.launch(_GEMM_BF16X6_SCREEN, None, arguments, grid=SCREEN_BLOCKS, block=SCREEN_THREADS, shared=shared)
    return verdicts


class Bf16x6(DenseKernel[Config]):
    """The fast kernel flags the strips that it cannot vouch for, and a launch of the plain one then computes those."""

    triangular = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.dtype != FLOAT32 or problem.epilogue.scaling is not None:
            return "it takes float32"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.precision == "tf32":
            return "one tf32 product is quicker"
        if problem.k < _SHORTEST_K or problem.batch * problem.m * problem.n * problem.k < _FEWEST_PRODUCTS:
            return f"it is for large products, with K from {_SHORTEST_K}"
        plain = simt_cycles(problem, hardware, Simt().choose(problem, hardware))
        if plain < self.cycles(problem, hardware, self.choose(problem, hardware)):
            return "plain float32 is quicker"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return min(self.valid(problem, hardware), key=lambda config: self.cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> list[Config]:
        ranked = sorted(self.valid(problem, hardware), key=lambda config: self.cycles(problem, hardware, config))
        return [config for rank, config in enumerate(ranked) if rank < 4 or config.splits == 1]

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        """Each tile, and the splits of K that just fill one to four waves."""
        plain = simt_cycles(problem, hardware, Simt().choose(problem, hardware))
        for tile in self.tiles(problem, hardware):
            tiles = problem.visited_tiles(tile.block_m, tile.block_n)
            most = min(problem.k // (_FEWEST_K_TILES * BLOCK_K), _MOST_SPLITS)
            for splits in sorted({max(min(waves * hardware.multiprocessors // tiles, most), 1) for waves in range(5)}):
                config = replace(tile, splits=splits)
                yield replace(config, screened=self.cycles(problem, hardware, config) > _MOST_UNSCREENED * plain)

    def cycles(self, problem: Problem, hardware: Hardware, config: Config) -> float:
        """The time, beside that of `simt_cycles`. It was fitted on an H200."""
        waves = ceil_div(
            problem.visited_tiles(config.block_m, config.block_n) * config.splits, hardware.multiprocessors
        )
        mainloop = ceil_div(problem.k, BLOCK_K * config.splits) * self.k_tile_cycles(hardware, config)
        epilogue = 0.4 * config.block_m * config.block_n
        reduction = 2600 + config.splits * problem.batch * problem.m * problem.n / 285
        screen = 4000 + problem.batch * (problem.m + problem.n) * problem.k / 500
        return 5000 + waves * (mainloop + epilogue) + reduction * (config.splits > 1) + screen * config.screened

    @abstractmethod
    def tiles(self, problem: Problem, hardware: Hardware) -> list[Config]:
        """The configs without split-K."""

    @abstractmethod
    def k_tile_cycles(self, hardware: Hardware, config: Config) -> float:
        """The time that a multiprocessor spends on one K tile."""

    def tile_shape(self, problem: Problem, config: Config) -> tuple[int, int, int]:
        return config.block_m, config.block_n, BLOCK_K

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[Config],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        matrices, m, n = operands.output.result.shape
        strips = program.scratch((matrices, ceil_div(m, STRIP_M), ceil_div(n, STRIP_N)), UINT8)
        flags = Flags(strips=strips.tensor(), lower=variant.triangle is not None)
        verdicts = _launch_screen(program, operands) if variant.config.screened else 0
        fast = replace(variant, config=replace(variant.config, screened=False), epilogue=variant.epilogue.narrowed(2))
        self.multiply_planes(program, fast, operands, schedule, flags=flags, verdicts=verdicts)

        # The plain kernel has tiles of its own, over the same splits of K.
        redo = _redo_tile(matrices * m * n, program.hardware, variant.config)
        launch_redo(program, redo, variant.epilogue, operands, flags, schedule.k_tiles_per_split * BLOCK_K, verdicts)

    @abstractmethod
    def multiply_planes(
        self, program: Program, variant: Variant[Config], operands: Operands, schedule: SchedulerParams, **guards: Any
    ) -> None:
        """Record the fast kernel's launch. `guards` are its last arguments."""


_WGMMA_CYCLES = {(256, 128): (2600, 4050), (128, 128): (1750, 2450), (128, 64): (1250, 1700)}
"""For each tile, the measured time of one K tile with two planes and with three.

The narrow tile's are a tenth over, so that split-K wins their ties: it also gives a redo the blocks to fill the card.
"""


def _mapped(view: View, block_mn: int) -> MappedOperand:
    stored, rows = (view.mT, BLOCK_K) if is_transposed(view) else (view, block_mn)
    return MappedOperand(map=stored.tensor_map((1, rows, BLOCK_K)), batched=view.distinct().shape[0] > 1)


class Bf16x6Wgmma(Bf16x6[Bf16x6WgmmaConfig]):
    name = "bf16x6_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return super().declines(problem, hardware) if hardware.hopper else "it needs compute capability 9.0"

    def tiles(self, problem: Problem, hardware: Hardware) -> list[Bf16x6WgmmaConfig]:
        return [Bf16x6WgmmaConfig(*shape, planes_for(problem.precision)) for shape in _WGMMA_CYCLES]

    def k_tile_cycles(self, hardware: Hardware, config: Bf16x6WgmmaConfig) -> float:
        return _WGMMA_CYCLES[config.block_m, config.block_n][config.planes - 2]

    def prepare(self, program: Program, problem: Problem, config: Bf16x6WgmmaConfig, view: View) -> View:
        view = vectorized(program, view, FLOAT32)
        return tma_operand(program, view, FLOAT32, is_transposed(view))

    def multiply_planes(
        self,
        program: Program,
        variant: Variant[Bf16x6WgmmaConfig],
        operands: Operands,
        schedule: SchedulerParams,
        **guards: Any,
    ) -> None:
        config, (a, b, output) = variant.config, operands
        arguments = Arguments(
            a=_mapped(a, config.block_m),
            b=_mapped(b, config.block_n),
            out=output.params,
            schedule=schedule,
            **guards,
        )
        grid = min(schedule.tiles, program.hardware.multiprocessors)
        program.launch(
            _GEMM_BF16X6_WGMMA, variant, arguments, grid=grid, block=config.threads, shared=config.layout.nbytes
        )


_MMA_TILES = (Bf16x6MmaConfig(128, 128, 4, 2), Bf16x6MmaConfig(64, 64, 4, 1))


class Bf16x6Mma(Bf16x6[Bf16x6MmaConfig]):
    name = "bf16x6_mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (8, 0):
            return "tensor cores take bfloat16 only from compute capability 8.0"
        return super().declines(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        # Only the A100 and its kin run `mma.sync` at 16 times their float32 rate.
        if hardware.capability != (8, 0):
            return "it pays only on compute capability 8.0"
        return super().defers(problem, hardware)

    def tiles(self, problem: Problem, hardware: Hardware) -> list[Bf16x6MmaConfig]:
        tiles = (replace(tile, planes=planes_for(problem.precision)) for tile in _MMA_TILES)
        return [tile for tile in tiles if tile.layout(False, False).nbytes <= hardware.shared_per_block]

    def k_tile_cycles(self, hardware: Hardware, config: Bf16x6MmaConfig) -> float:
        return config.block_m * config.block_n * config.planes / 16 + 6 * (config.block_m + config.block_n)

    def prepare(self, program: Program, problem: Problem, config: Bf16x6MmaConfig, view: View) -> View:
        return vectorized(program, view, FLOAT32)

    def multiply_planes(
        self,
        program: Program,
        variant: Variant[Bf16x6MmaConfig],
        operands: Operands,
        schedule: SchedulerParams,
        **guards: Any,
    ) -> None:
        config, (a, b, output) = variant.config, operands
        arguments = Arguments(a=a.tensor(), b=b.tensor(), out=output.params, schedule=schedule, k=a.shape[2], **guards)
        shared = config.layout(variant.a_transposed, variant.b_transposed).nbytes
        program.launch(_GEMM_BF16X6_MMA, variant, arguments, grid=schedule.tiles, block=config.threads, shared=shared)
