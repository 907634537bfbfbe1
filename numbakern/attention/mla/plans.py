"""Planning the two kernels of latent attention. Both are Stream-K over the cache, for each tile of rows."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from numbakern.attention.checks import Faults
from numbakern.attention.launches import launch_combine, output, with_output
from numbakern.attention.params import (
    BOX_COLUMNS,
    PARTIAL_EXTRAS,
    Inputs,
    Output,
    ScoreParams,
    SeqlenInfo,
    mappable,
    tma_source,
)
from numbakern.attention.problem import KernelTraits, Operands, Problem, Traits
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import MBARRIER_BYTES, Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.call.program import Program
from numbakern.call.staging import readable
from numbakern.call.view import View
from numbakern.compiler.parameters import Address, Arguments
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.mla.mma
    import numbakern.attention.mla.wgmma

Config = TypeVar("Config", bound=Any)
"""It has `block_m`, `block_n`, `threads`, `blocks` and `layout`."""

SLICES = 4
"""The warps of `mla_mma` that share 16 rows."""
_LARGEST_HEAD = 576
_MOST_ITERATIONS = 2**30
_MOST_TILES = 65535
_LEAST_BUSY = 0.9
_KEYS_IN_SPLIT = 128
"""A block takes at least this many of the keys that there is room for, since each split costs a row of float32."""


class MlaArguments(NamedTuple):
    inputs: Inputs
    out: Output
    partials: Output
    split_ranges: Address
    params: ScoreParams
    seqlens: SeqlenInfo
    faults: Faults


@dataclass(frozen=True)
class MlaWgmmaConfig:
    blocks: int = 0
    """The blocks that divide the keys among them, for each tile of rows."""

    block_m: ClassVar[int] = 64
    block_n: ClassVar[int] = 64
    stages: ClassVar[int] = 2
    threads: ClassVar[int] = 384

    def layout(self, traits: Traits) -> SharedLayout:
        row = 2 * round_up(traits.head_dim, BOX_COLUMNS)
        return SharedLayout(
            q=self.block_m * row,
            k=Repeated(self.stages, self.block_n * row),
            p=2 * self.block_m * self.block_n,
            row_stats=128 * 16,
            k_barriers=pipeline_barriers(self.stages),
            p_barriers=pipeline_barriers(1),
            ragged_barrier=MBARRIER_BYTES,
        )


@dataclass(frozen=True)
class MlaMmaConfig:
    warps_m: int
    """The sets of `SLICES` warps, each of which takes 16 rows."""
    block_n: int
    stages: int
    blocks: int = 0

    @property
    def block_m(self) -> int:
        return 16 * self.warps_m

    @property
    def threads(self) -> int:
        return 32 * SLICES * self.warps_m

    def layout(self, traits: Traits) -> SharedLayout:
        return SharedLayout(
            k=Repeated(self.stages, self.block_n * padded_pitch(round_up(traits.head_dim, 16 * SLICES), 2)),
            s=Repeated(SLICES * self.warps_m, 16 * self.block_n * 4),
        )


class _StreamK(Kernel[Problem, Config], Generic[Config]):
    builder: ClassVar[KernelRef[Any]]
    value_step: ClassVar[int]
    """What `value_size` must be a multiple of, once rounded up to 16."""

    @abstractmethod
    def tiles(self, problem: Problem) -> Iterator[Config]:
        """The best tile first, and then smaller ones for cards with less shared memory."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        traits = problem.traits
        if traits.head_dim > _LARGEST_HEAD or traits.head_dim_v % self.value_step:
            return f"it takes keys of up to {_LARGEST_HEAD}, and a value_size that is a multiple of {self.value_step}"
        if problem.batch * ceil_div(problem.seqlen_k, 16) > _MOST_ITERATIONS:
            return "it counts its iterations in 32 bits"
        if ceil_div(problem.heads * problem.seqlen_q, 16) > _MOST_TILES:
            return "a sequence has too many queries for its grid"
        return problem.declines_halves(hardware)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[Config]:
        for tile in self.tiles(problem):
            shared = tile.layout(problem.traits).nbytes
            if shared <= hardware.shared_per_block:
                wave = hardware.multiprocessors * hardware.blocks_per_sm(tile.threads, shared, 168)
                yield replace(tile, blocks=_blocks(problem, wave, _m_blocks(problem, tile)))

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        traits, batch = problem.traits, problem.batch
        k = readable(program, operands.k, traits.dtype)
        inputs = problem.inputs(program, operands, k=k, v=k)
        seqlens, partials, split_ranges = problem.seqlen_info(program, operands), None, 0
        page_rows, more_arguments = self.tma_arguments(program, problem, k)
        if config.blocks > 1:
            shape = batch + config.blocks - 1, problem.heads, problem.seqlen_q, traits.head_dim_v + PARTIAL_EXTRAS
            partials = program.scratch(shape, dtypes.FLOAT32)
            split_ranges = program.scratch((batch, 2), dtypes.INT32).address

        def launch(_: View, out: Output) -> None:
            args = MlaArguments(
                inputs=inputs,
                out=out,
                partials=output(partials, 0, 0, 0),
                split_ranges=split_ranges,
                params=operands.score_params(),
                seqlens=seqlens,
                faults=problem.faults(program),
            )
            program.launch(
                self.builder,
                KernelTraits(traits, replace(config, blocks=0), page_rows=page_rows),
                Arguments(args=args, **more_arguments),
                grid=(config.blocks, _m_blocks(problem, config)),
                block=config.threads,
                shared=config.layout(traits).nbytes,
            )
            if partials:
                splits = ceil_div(config.blocks, batch)
                launch_combine(program, problem, operands, partials, out, splits, partials.strides[0], split_ranges)

        with_output(program, problem, operands, launch)

    def tma_arguments(self, program: Program, problem: Problem, k: View) -> tuple[int, dict[str, Any]]:
        """The keys in one box, and the arguments that follow `args`."""
        return 0, {}


class MlaWgmma(_StreamK[MlaWgmmaConfig]):
    name, value_step = "mla_wgmma", 2 * BOX_COLUMNS
    builder = KernelRef("attention_mla_wgmma", lambda: numbakern.attention.mla.wgmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.page_size % 8:
            return "it needs a page size that is a multiple of 8"
        return super().declines(problem, hardware)

    def tiles(self, problem: Problem) -> Iterator[MlaWgmmaConfig]:
        yield MlaWgmmaConfig()

    def tma_arguments(self, program: Program, problem: Problem, k: View) -> tuple[int, dict[str, Any]]:
        page_rows = math.gcd(problem.page_size, MlaWgmmaConfig.block_n)
        return page_rows, {"k": tma_source(mappable(program, k, problem.traits.dtype), page_rows)}


class MlaMma(_StreamK[MlaMmaConfig]):
    name, value_step = "mla_mma", 16 * SLICES
    builder = KernelRef("attention_mla_mma", lambda: numbakern.attention.mla.mma.build)

    def tiles(self, problem: Problem) -> Iterator[MlaMmaConfig]:
        if problem.heads * problem.seqlen_q > 16:
            yield from (MlaMmaConfig(2, 32, stages) for stages in (3, 2))
        yield from (MlaMmaConfig(1, 32, 2), MlaMmaConfig(1, 16, 3))


def _m_blocks(problem: Problem, config: Any) -> int:
    return ceil_div(problem.heads * problem.seqlen_q, config.block_m)


def _blocks(problem: Problem, wave: int, m_blocks: int) -> int:
    """The blocks for each tile of rows. If nearly as many will do, it is a count that splits no equal sequences."""
    most = max(min(wave // m_blocks, problem.batch * ceil_div(problem.seqlen_k, _KEYS_IN_SPLIT)), 1)
    counts = range(most, math.ceil(_LEAST_BUSY * most) - 1, -1)
    return max(counts, key=lambda count: (problem.batch % count == 0, count % problem.batch == 0))
