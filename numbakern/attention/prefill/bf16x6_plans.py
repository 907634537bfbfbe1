"""Planning the two float32 forward kernels on tensor cores: which problems they take, their tiles, and the redo."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from numbakern.attention.params import Redo, as_heads
from numbakern.attention.prefill.plans import SplitKV, Tiled
from numbakern.attention.problem import BOX_COLUMNS, LARGEST_SPLIT_SCORE, Features, Operands, Problem
from numbakern.base.dtypes import FLOAT32, UINT8
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.call.program import Program

if TYPE_CHECKING:
    import numbakern.attention.prefill.bf16x6_mma
    import numbakern.attention.prefill.bf16x6_wgmma
    import numbakern.attention.prefill.simt

ROW_COLUMNS = 32
"""The threads that load a row take this many columns at once."""
_LARGEST_HEAD = 128
_LEAST_ROWS, _LEAST_KEYS = 64, 96
_KEYS_FOR_LONG_BLOCKS = 512
_SPEEDS = {2: 1.0, 3: 1.15}
"""For each count of consumers, the relative speed on an H200."""

_REDO = KernelRef("attention_tiled_redo", lambda: numbakern.attention.prefill.simt.build_redo)


@dataclass(frozen=True)
class Bf16x6WgmmaConfig:
    block_n: int
    planes: int = 3
    consumers: int = 2
    stages: int = 1
    q_planes_in_registers: int = 1
    """The planes of Q that are read from shared memory once for each block of keys, and not once for each product."""
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def layout(self, features: Features) -> SharedLayout:
        sizes = features.head_dim, features.head_dim_v
        qk_row, v_row = (2 * self.planes * round_up(size, BOX_COLUMNS) for size in sizes)
        return SharedLayout(
            q=Repeated(self.consumers, 64 * qk_row),
            k=Repeated(self.stages, self.block_n * qk_row),
            v=Repeated(self.stages, self.block_n * v_row),
            k_barriers=pipeline_barriers(self.stages),
            v_barriers=pipeline_barriers(self.stages),
        )


@dataclass(frozen=True)
class Bf16x6MmaConfig:
    warps: int
    block_n: int
    planes: int = 3
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def layout(self, features: Features) -> SharedLayout:
        sizes = features.head_dim, features.head_dim_v
        qk_row, v_row = (self.planes * padded_pitch(round_up(size, ROW_COLUMNS), 2) for size in sizes)
        return SharedLayout(q=self.block_m * qk_row, k=self.block_n * qk_row, v=self.block_n * v_row)


Config = TypeVar("Config", Bf16x6WgmmaConfig, Bf16x6MmaConfig)


def _block_n(problem: Problem) -> int:
    """Tensor cores truncate, so a sum of 64 keys in them has as much error as a plain loop's of about 200."""
    keys = min(problem.typical_keys, problem.window_left + problem.window_right + 1)
    return 64 if keys >= _KEYS_FOR_LONG_BLOCKS or problem.planes < 3 else 32


class Bf16x6(SplitKV[Config]):
    """The kernel flags the rows that it cannot vouch for, and a launch of the plain one then redoes their tiles."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        features = problem.features
        if features.dtype != FLOAT32:
            return "it takes float32"
        if max(features.head_dim, features.head_dim_v) > _LARGEST_HEAD:
            return f"it takes head sizes up to {_LARGEST_HEAD}"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability not in ((8, 0), (9, 0), (10, 0)):
            return "this card's tensor cores are too slow for six products to pay"
        if problem.typical_queries * problem.group < _LEAST_ROWS or problem.typical_keys < _LEAST_KEYS:
            return "so few queries or keys would leave most of a tile empty"
        return None

    def launch_splits(
        self, program: Program, problem: Problem, config: Config, operands: Operands, arguments: dict[str, Any]
    ) -> None:
        flags = program.scratch((*operands.o.shape[:3], config.splits), UINT8)
        redo = Redo(flags=as_heads(flags), largest_score=LARGEST_SPLIT_SCORE if operands.statistics else math.inf)
        plain = replace(Tiled().choose(problem, program.hardware), splits=config.splits)
        self.launch_tiles(program, self.builder, problem, config, arguments, redo=redo)
        self.launch_tiles(program, _REDO, problem, plain, arguments, redo=redo)


class Bf16x6Wgmma(Bf16x6[Bf16x6WgmmaConfig]):
    name = "bf16x6_wgmma"
    builder = KernelRef("attention_bf16x6_wgmma", lambda: numbakern.attention.prefill.bf16x6_wgmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return super().declines(problem, hardware) if hardware.hopper else "it needs compute capability 9.0"

    def tiles(self, problem: Problem) -> Iterator[Bf16x6WgmmaConfig]:
        features, block_n = problem.features, _block_n(problem)
        small = max(features.head_dim, features.head_dim_v) <= BOX_COLUMNS
        stages = 2 if small or block_n * problem.planes <= 128 else 1
        tile = Bf16x6WgmmaConfig(block_n, problem.planes, stages=stages, q_planes_in_registers=64 // block_n)
        yield tile
        needs_registers = features.packed or features.paged or features.capped or features.score_mod
        if small and block_n == 64 and not (needs_registers or features.mask is not None):
            yield replace(tile, consumers=3)

    def choose(self, problem: Problem, hardware: Hardware) -> Bf16x6WgmmaConfig:
        def time(config: Bf16x6WgmmaConfig) -> float:
            blocks = problem.schedule(hardware, config.block_m, problem.group).tiles * config.splits
            waves = ceil_div(blocks, hardware.multiprocessors)
            return waves * config.block_m / config.splits / _SPEEDS[config.consumers]

        return min(self.candidates(problem, hardware), key=time)


class Bf16x6Mma(Bf16x6[Bf16x6MmaConfig]):
    name = "bf16x6_mma"
    builder = KernelRef("attention_bf16x6_mma", lambda: numbakern.attention.prefill.bf16x6_mma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return (
            super().declines(problem, hardware) if hardware.capability >= (8, 0) else "it needs compute capability 8.0"
        )

    def tiles(self, problem: Problem) -> Iterator[Bf16x6MmaConfig]:
        if max(problem.features.head_dim, problem.features.head_dim_v) <= 64:
            yield Bf16x6MmaConfig(8, _block_n(problem), problem.planes)
        else:
            yield Bf16x6MmaConfig(8, 32, problem.planes)
        yield Bf16x6MmaConfig(4, 16, problem.planes)
