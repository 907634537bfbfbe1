"""The plan of the float64 kernel for Hopper: the problems that it takes, its configs, and its launch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from numbakern.base.dtypes import FLOAT64, INT32
from numbakern.base.hardware import H100, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, pipeline_barriers
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Tensor2
from numbakern.gemm.dense.plans import DenseKernel, Gemm, Problem, is_transposed, tma_operand
from numbakern.gemm.params import SchedulerParams

if TYPE_CHECKING:
    import numbakern.gemm.dense.dmma

_GEMM_DMMA = KernelRef("gemm_dmma", lambda: numbakern.gemm.dense.dmma.build)


BLOCK_K, BOX_COLUMNS = 32, 16
"""A TMA box is 128 bytes wide."""

_MOST_STAGES = 12


@dataclass(frozen=True)
class DmmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    """The grid of consumer warps. Each takes a multiple of 16 rows by a multiple of 16 columns."""
    blocks_per_sm: int = 1
    splits: int = 1
    stream_k: bool = False
    block_k: ClassVar[int] = BLOCK_K

    @property
    def consumer_warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def moves_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which gives up its registers. Otherwise it is one warp."""
        return self.block_m * self.block_n >= 32 * 32 * self.consumer_warps

    @property
    def threads(self) -> int:
        return 32 * (self.consumer_warps + (4 if self.moves_registers else 1))

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * BLOCK_K * FLOAT64.itemsize

    @property
    def stages(self) -> int:
        room = H100.shared_for(self.blocks_per_sm) - pipeline_barriers(_MOST_STAGES)
        return min(room // self.stage_bytes, _MOST_STAGES)

    @property
    def layout(self) -> SharedLayout:
        a, b = (rows * BLOCK_K * FLOAT64.itemsize for rows in (self.block_m, self.block_n))
        return SharedLayout(stage=Repeated(self.stages, a=a, b=b), barriers=pipeline_barriers(self.stages))


class StreamKParams(NamedTuple):
    """See dmma.py. Without Stream-K, every tile is whole and no block has K tiles of its own."""

    whole_tiles: I32
    whole_waves: I32
    k_tiles_per_block: I32
    longer_blocks: I32
    """The first blocks take one more K tile each."""
    partials: Tensor2
    semaphores: Tensor2
    """For each block and warp: its accumulator, and an int32 that starts at 0 and counts the lanes that have stored."""


_TILES = {
    DmmaConfig(128, 128, 2, 4): 0.965,
    DmmaConfig(128, 64, 4, 2): 0.935,
    DmmaConfig(64, 64, 2, 4): 0.885,
    DmmaConfig(64, 32, 2, 2, blocks_per_sm=2): 0.85,
    DmmaConfig(32, 32, 2, 2, blocks_per_sm=2): 0.73,
}
"""The share of the tensor cores' rate that each tile's mainloop reaches on an H200."""
_FEWEST_K_TILES, _MOST_SPLIT_WAVES = 4, 4
_MOST_STREAMED_K = 1 << 26
"""Stream-K counts the K tiles of two waves in 32 bits."""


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

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        return None if problem.dtype == FLOAT64 else "it takes float64"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        extents = problem.m, problem.n, problem.k
        return "mma is quicker for matrices as thin or as small" if min(extents) <= 16 or max(extents) <= 64 else None

    def cycles(self, problem: Problem, hardware: Hardware, config: DmmaConfig) -> float:
        """The time, less the launch. It was fitted on an H200 to squares, and on an H100 to 50 random shapes."""
        area = config.block_m * config.block_n
        tiles = problem.visited_tiles(config.block_m, config.block_n) * config.splits
        rate = hardware.rates.float64 * _TILES[replace(config, splits=1, stream_k=False)]
        row_cycles = 9 if any(n % 128 for n in problem.row_bytes) else 6  # L2 is slower for a row across two lines
        loads = row_cycles * (config.block_m + config.block_n) * min(tiles / hardware.multiprocessors, 1)
        tile = ceil_div(problem.k, BLOCK_K * config.splits) * max(BLOCK_K * area / rate, loads) + area / 3 + 300
        if config.stream_k:
            return tiles / hardware.multiprocessors * tile + 3000 + 0.7 * area * config.blocks_per_sm
        reduction = 4000 + 80 * config.splits + tiles * area / 350
        per_sm = ceil_div(tiles, hardware.multiprocessors)  # a multiprocessor's blocks may each have one tile more
        turns = (per_sm + round_up(per_sm, config.blocks_per_sm)) / 2 if per_sm > 1 else 1
        return turns * tile + reduction * (config.splits > 1)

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

    def prepare(self, program: Program, problem: Problem, config: DmmaConfig, view: View) -> View:
        return tma_operand(program, view, problem.dtype, is_transposed(view))

    def multiply(self, problem: Problem, gemm: Gemm[DmmaConfig]) -> None:
        program, config = gemm.program, gemm.traits.config
        blocks = min(gemm.schedule.tiles, config.blocks_per_sm * program.hardware.multiprocessors)
        stream_k = _stream_k(program, config, gemm.schedule, blocks)
        gemm = gemm.compiled_for(2, stream_k=False)
        gemm.launch_persistent(_GEMM_DMMA, blocks, (BLOCK_K, BOX_COLUMNS), stream_k=stream_k)
