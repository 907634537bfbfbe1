"""The plan of the float64 kernel for Hopper: the problems that it takes, its configs, and its launch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from numbakern.base.dtypes import FLOAT64, INT32
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.gemm.dense.dmma_params import BLOCK_K, BOX_COLUMNS, DmmaConfig, DmmaOperand, StreamKParams
from numbakern.gemm.dense.params import Operands, Problem, Variant
from numbakern.gemm.dense.plans import DenseKernel, is_transposed, tma_operand
from numbakern.gemm.params import SchedulerParams

if TYPE_CHECKING:
    import numbakern.gemm.dense.dmma

_GEMM_DMMA = KernelRef("gemm_dmma", lambda: numbakern.gemm.dense.dmma.build)

_TILES = {
    DmmaConfig(128, 128, 2, 4): 0.965,
    DmmaConfig(128, 64, 4, 2): 0.935,
    DmmaConfig(64, 64, 2, 4): 0.885,
    DmmaConfig(64, 32, 2, 2, blocks_per_sm=2): 0.85,
    DmmaConfig(32, 32, 2, 2, blocks_per_sm=2): 0.73,
}
"""The share of the tensor cores' rate that each tile's mainloop reaches on an H200."""
_PRODUCTS_PER_CYCLE = 128
_FEWEST_K_TILES, _MOST_SPLIT_WAVES = 4, 4
_MOST_STREAMED_K = 1 << 26
"""Stream-K counts the K tiles of two waves in 32 bits."""


def _cycles(problem: Problem, hardware: Hardware, config: DmmaConfig) -> float:
    """The time, less the launch. It was fitted on an H200, to squares from 256 to 2560."""
    area, tiles = config.block_m * config.block_n, problem.visited_tiles(config.block_m, config.block_n) * config.splits
    rate = _PRODUCTS_PER_CYCLE * _TILES[replace(config, splits=1, stream_k=False)]
    tile = ceil_div(problem.k, BLOCK_K * config.splits) * BLOCK_K * area / rate + area / 6 + 300
    if config.stream_k:
        return tiles / hardware.multiprocessors * tile + 3000 + 0.7 * area * config.blocks_per_sm
    reduction = 4000 + 80 * config.splits + tiles * area / 200
    per_sm = ceil_div(tiles, hardware.multiprocessors)  # the blocks of one multiprocessor may each have one tile more
    return (round_up(per_sm, config.blocks_per_sm) if per_sm > 1 else 1) * tile + reduction * (config.splits > 1)


def _operand(view: View, block_mn: int) -> DmmaOperand:
    stored, rows = (view.mT, BLOCK_K) if is_transposed(view) else (view, block_mn)
    return DmmaOperand(map=stored.tensor_map((1, rows, BOX_COLUMNS)), batched=view.distinct().shape[0] > 1)


def _stream_k(program: Program, config: DmmaConfig, schedule: SchedulerParams, blocks: int) -> StreamKParams:
    waves, left_over = divmod(schedule.tiles, blocks)
    whole_tiles, partials, semaphores = schedule.tiles, None, None
    if config.stream_k and left_over and schedule.k_tiles_per_split == schedule.k_tiles:
        whole_tiles = (waves - 1) * blocks
        warp_tile = config.block_m * config.block_n // config.consumer_warps
        partials = program.scratch((blocks, config.consumer_warps, warp_tile), FLOAT64)
        semaphores = program.scratch((blocks, config.consumer_warps), INT32)
        copies.fill(program, semaphores)
    k_tiles_per_block, longer_blocks = divmod((schedule.tiles - whole_tiles) * schedule.k_tiles, blocks)
    return StreamKParams(
        whole_tiles=whole_tiles,
        whole_waves=whole_tiles // blocks,
        k_tiles_per_block=k_tiles_per_block,
        longer_blocks=longer_blocks,
        partials=tensor_of(partials, 2),
        semaphores=tensor_of(semaphores, 2),
    )


class Dmma(DenseKernel[DmmaConfig]):
    name = "dmma"
    triangular = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        return None if problem.dtype == FLOAT64 else "it takes float64"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        extents = problem.m, problem.n, problem.k
        return "mma is quicker for matrices as thin or as small" if min(extents) <= 16 or max(extents) <= 64 else None

    def choose(self, problem: Problem, hardware: Hardware) -> DmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[DmmaConfig]:
        """Stream-K evens out more than one wave of tiles, and split-K makes whole waves of less than one."""
        for config in _TILES:
            yield config
            tiles = problem.visited_tiles(config.block_m, config.block_n)
            wave = config.blocks_per_sm * hardware.multiprocessors
            if tiles >= wave:
                if tiles % wave and problem.k <= _MOST_STREAMED_K:
                    yield replace(config, stream_k=True)
                continue
            most = problem.k // (_FEWEST_K_TILES * BLOCK_K)
            for splits in sorted({min(waves * wave // tiles, most) for waves in range(1, _MOST_SPLIT_WAVES + 1)}):
                if splits > 1:
                    yield replace(config, splits=splits)

    def tile_shape(self, problem: Problem, config: DmmaConfig) -> tuple[int, int, int]:
        return config.block_m, config.block_n, BLOCK_K

    def prepare(self, program: Program, problem: Problem, config: DmmaConfig, view: View) -> View:
        return tma_operand(program, view, problem.dtype, is_transposed(view))

    def multiply(
        self,
        program: Program,
        problem: Problem,
        variant: Variant[DmmaConfig],
        operands: Operands,
        schedule: SchedulerParams,
    ) -> None:
        config, (a, b, output) = variant.config, operands
        blocks = min(schedule.tiles, config.blocks_per_sm * program.hardware.multiprocessors)
        arguments = Arguments(
            a=_operand(a, config.block_m),
            b=_operand(b, config.block_n),
            out=output.params,
            schedule=schedule,
            stream_k=_stream_k(program, config, schedule, blocks),
        )
        # Stream-K is a run-time argument, so it is left out of what is compiled.
        program.launch(
            _GEMM_DMMA,
            replace(variant, config=replace(config, stream_k=False), epilogue=variant.epilogue.narrowed(2)),
            arguments,
            grid=blocks,
            block=config.threads,
            shared=config.layout.nbytes,
        )
