"""Planning the `mma.sync` kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import padded_pitch
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.dense.params import DenseKernel, Operands, Problem, Variant, vectorized, work_for
from numbakern.gemm.dense.plans.tiled import estimated_cycles, with_splits

if TYPE_CHECKING:
    import numbakern.gemm.dense.mma

_GEMM_MMA = KernelRef("gemm_mma", lambda: numbakern.gemm.dense.mma.build)


@dataclass(frozen=True)
class MmaConfig:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    depth_bytes: int = 64
    stages: int = 4
    splits: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def shared_bytes(self, itemsize: int, a_transposed: bool, b_transposed: bool) -> int:
        depth = self.depth_bytes // itemsize
        return self.stages * sum(
            depth * padded_pitch(extent, itemsize, True) if transposed else extent * padded_pitch(depth, itemsize)
            for extent, transposed in ((self.block_m, a_transposed), (self.block_n, b_transposed))
        )


_SMALL_TILES = (MmaConfig(64, 64, 2, 2, 128, 3), MmaConfig(16, 64, 1, 4, 128, 4))
_TILES = (MmaConfig(128, 128, 2, 2), *_SMALL_TILES)
_WIDE_TILES = (MmaConfig(128, 128, 2, 4, 128, 4), MmaConfig(128, 64, 2, 2, 128, 3), *_SMALL_TILES)
"""For accumulators that take twice the registers: float64's, and the two of tf32x3."""


class Mma(DenseKernel[MmaConfig]):
    name = "mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.finish.scaling is not None:
            return None
        if problem.dtype not in (*dtypes.HALVES, dtypes.INT8, dtypes.FLOAT64) and problem.precision == "highest":
            return "it takes bfloat16, float16, int8, float64, and float32 at a tf32 precision"
        if problem.dtype == dtypes.INT8 and problem.finish.accumulator != dtypes.INT32:
            return "tensor cores add int8 in 32 bits"
        if hardware.capability < (8, 0) and problem.dtype not in (dtypes.FLOAT16, dtypes.INT8):
            return f"tensor cores take {problem.dtype} only from compute capability 8.0"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        def cycles(config: MmaConfig) -> float:
            rate = 128 if problem.dtype == dtypes.FLOAT64 else 2048 / problem.dtype.itemsize
            # With two blocks on a multiprocessor, one multiplies while the other is at its barrier.
            rate *= 1.2 if 2 * self._most_shared(problem, config) < hardware.shared_per_multiprocessor else 1
            return estimated_cycles(problem, hardware, config, self.depth(problem, config), rate)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        wide = problem.dtype == dtypes.FLOAT64 or problem.promotes
        for tile in _WIDE_TILES if wide else _TILES:
            while tile.stages >= 2 and self._most_shared(problem, tile) > hardware.shared_per_block:
                tile = replace(tile, stages=tile.stages - 1)
            if tile.stages >= 2:
                yield from with_splits(problem, hardware, tile, self.depth(problem, tile))

    def _most_shared(self, problem: Problem, config: MmaConfig) -> int:
        layouts = [(a, b) for a in {False, problem.a_transposed} for b in {False, problem.b_transposed}]
        return max(config.shared_bytes(problem.dtype.itemsize, *layout) for layout in layouts)

    def depth(self, problem: Problem, config: MmaConfig) -> int:
        return config.depth_bytes // problem.dtype.itemsize

    def prepare(self, program: Program, problem: Problem, config: MmaConfig, view: View) -> View:
        return vectorized(program, view, problem.dtype, transposable=problem.dtype.itemsize > 1)

    def multiply(
        self, program: Program, problem: Problem, variant: Variant[MmaConfig], operands: Operands, splits: int
    ) -> None:
        config, (a, b, output) = variant.config, operands
        work = work_for(problem, config.block_m, config.block_n, self.depth(problem, config), splits)
        program.launch(
            _GEMM_MMA,
            replace(variant, finish=variant.finish.narrowed(2)),
            (a.tensor(), b.tensor(), output.params, work, problem.k),
            grid=work[0],
            block=config.threads,
            shared=config.shared_bytes(problem.dtype.itemsize, variant.a_transposed, variant.b_transposed),
        )
