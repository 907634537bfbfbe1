"""Planning the kernel that takes any product on any card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.dense.params import DenseKernel, Operands, Problem, Variant, vectorized, work_for
from numbakern.gemm.dense.plans.tiled import estimated_cycles, with_splits

if TYPE_CHECKING:
    import numbakern.gemm.dense.simt

PADDING = 4
"""Elements after each row in shared memory, which spread the stores of a transposition over the banks."""

_GEMM_SIMT = KernelRef("gemm_simt", lambda: numbakern.gemm.dense.simt.build)


@stable_ids(depth="block_k", resident="blocks_per_sm")
@dataclass(frozen=True)
class SimtConfig:
    block_m: int
    block_n: int
    depth: int
    thread_m: int
    thread_n: int
    resident: int = 2
    """Blocks that a multiprocessor must have the registers for."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * (self.block_n // self.thread_n)

    @property
    def vectors(self) -> bool:
        """Large tiles read whole vectors, which is worth a repack. Small ones read any strides as they are."""
        return self.thread_m * self.thread_n > 16

    def shared_bytes(self, itemsize: int) -> int:
        return 2 * self.depth * (self.block_m + self.block_n + 2 * PADDING) * itemsize


_ANY_TILES = (SimtConfig(64, 64, 8, 4, 4, 1), SimtConfig(16, 32, 8, 4, 4, 1))
_FOUR_BYTE_TILES = (SimtConfig(128, 128, 8, 8, 16), SimtConfig(128, 128, 8, 8, 8), SimtConfig(64, 128, 8, 8, 8, 3))


class Simt(DenseKernel[SimtConfig]):
    name = "simt"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return None if problem.finish.scaling is None else "it takes no scales"

    def choose(self, problem: Problem, hardware: Hardware) -> SimtConfig:
        def cycles(config: SimtConfig) -> float:
            # Each multiply-add needs its operands from shared memory, and a larger share of registers needs fewer.
            rate = 128 / (1 + 1 / config.thread_m + 1 / config.thread_n) / (1 if config.vectors else 1.3)
            return estimated_cycles(problem, hardware, config, config.depth, rate)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SimtConfig]:
        large = problem.finish.accumulator.itemsize == 4 and min(problem.m, problem.n) >= 64
        for tile in (*(_FOUR_BYTE_TILES if large and problem.dtype != dtypes.BOOL else ()), *_ANY_TILES):
            yield from with_splits(problem, hardware, tile, tile.depth)

    def depth(self, problem: Problem, config: SimtConfig) -> int:
        return config.depth

    def prepare(self, program: Program, problem: Problem, config: SimtConfig, view: View) -> View:
        if config.vectors:
            return vectorized(program, view, problem.dtype)
        return view if view.dtype == problem.dtype else copies.repack(program, view, problem.dtype)

    def multiply(
        self, program: Program, problem: Problem, variant: Variant[SimtConfig], operands: Operands, splits: int
    ) -> None:
        config, (a, b, output) = variant.config, operands
        work = work_for(problem, config.block_m, config.block_n, config.depth, splits)
        program.launch(
            _GEMM_SIMT,
            variant if config.vectors else replace(variant, finish=variant.finish.narrowed(1)),
            (a.tensor(), b.tensor(), output.params, work, problem.k),
            grid=work[0],
            block=config.threads,
            shared=config.shared_bytes(output.accumulator.itemsize),
        )
