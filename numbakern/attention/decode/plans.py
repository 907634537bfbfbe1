"""Planning the kernels that decode: `stream` on Hopper, and `decode`, which is `prefill/mma.py` with other tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.attention.prefill.plans import Mma, MmaConfig, exchange_bytes
from numbakern.attention.problem import (
    BOX_COLUMNS,
    PARTIAL_EXTRAS,
    KernelTraits,
    Operands,
    Output,
    Problem,
    Traits,
    as_heads,
    launch_combine,
    output,
    tma_source,
    with_output,
)
from numbakern.base import dtypes
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, pipeline_barriers
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.staging import readable
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.decode.stream

_MOST_ROWS = 64
_TOO_MANY_ROWS = f"a group's heads have more than {_MOST_ROWS} queries between them"
_WARPS = 4
_WARP_STAGES = 16
"""The pipeline's stages times the warps along its keys and heads. On an H200, a deeper pipeline gains nothing."""
_MOST_STAGES = 32
_ROOM_FOR_COMBINE = 4 * KIB
"""The shared memory that is left free, so that the combine kernel's blocks can wait beside these."""
_MOST_ITERATIONS = 2**30
_MOST_SEQUENCES = 1024
_LEAST_KEYS = 1024
_LEAST_BUSY = 0.9
"""The fraction of the multiprocessors that is enough to keep memory busy."""


def _warps_m(problem: Problem) -> int:
    rows = problem.typical_queries * problem.group
    return 1 if rows <= 16 else 2 if rows <= 32 else 4


class Decode(Mma):
    name = "decode"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _TOO_MANY_ROWS if problem.typical_queries * problem.group > _MOST_ROWS else None

    def tiles(self, problem: Problem) -> Iterator[MmaConfig]:
        warps_m = _warps_m(problem)
        if problem.traits.head_dim_v <= 128:
            yield MmaConfig(warps_m, _WARPS // warps_m, 64, 3)
        for stages in (3, 2):
            yield MmaConfig(warps_m, min(_WARPS // warps_m, 2), 32, stages)
        yield MmaConfig(min(warps_m, 2), 1, 16, 2)


@stable_ids(warps_m="row_warps", warps_n="key_warps")
@dataclass(frozen=True)
class StreamConfig:
    warps_m: int
    warps_n: int
    """These two are as in `MmaConfig`, for each head."""
    heads: int
    """The neighbouring KV heads that a block takes together, which are called a set."""
    block_n: int
    stages: int
    blocks: int = 0

    @property
    def consumer_warps(self) -> int:
        return self.heads * self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * (self.consumer_warps + 1)

    def layout(self, traits: Traits) -> SharedLayout:
        rows = self.heads * self.block_n
        k, v = (2 * rows * round_up(size, BOX_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return SharedLayout(
            stage=Repeated(self.stages, k=k, v=v),
            exchange=exchange_bytes(traits, 16 * self.heads * self.warps_m, self.warps_n),
            barriers=pipeline_barriers(_MOST_STAGES),
        )


class Stream(Kernel[Problem, StreamConfig]):
    name = "stream"
    builder = KernelRef("attention_stream", lambda: numbakern.attention.decode.stream.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.traits.packed:
            return "it does not take packed sequences"
        if problem.seqlen_q * problem.group > _MOST_ROWS:
            return _TOO_MANY_ROWS
        if problem.batch * problem.kv_heads * ceil_div(problem.seqlen_k, 16) > _MOST_ITERATIONS:
            return "it counts its iterations in 32 bits"
        return problem.declines_tma(hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.typical_keys < _LEAST_KEYS:
            return "the sequences are too short to fill its pipeline"
        if problem.batch > _MOST_SEQUENCES:
            return "each of its blocks would read the lengths of all the sequences"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[StreamConfig]:
        traits, warps_m = problem.traits, _warps_m(problem)
        warps, warp_keys = _WARPS // warps_m, 32 if traits.largest_head <= 64 else 16
        # Two heads read longer runs of a page and halve a block's segments, but double the splits of a long sequence.
        many = problem.batch * problem.kv_heads > 2 * hardware.multiprocessors
        for heads in (2, 1, 4) if many or (traits.paged and problem.batch > 1) else (1, 2):
            if warps % heads == 0 and problem.kv_heads % heads == 0:
                tile = StreamConfig(warps_m, warps // heads, heads, warp_keys * warps // heads, _WARP_STAGES // warps)
                while tile.layout(traits).nbytes > hardware.shared_per_block - _ROOM_FOR_COMBINE:
                    tile = replace(tile, stages=tile.stages - 1)
                yield replace(tile, blocks=_blocks(problem, hardware, tile))

    def launch(self, program: Program, problem: Problem, config: StreamConfig, operands: Operands) -> None:
        traits, dtype, head_sets = problem.traits, problem.traits.dtype, problem.kv_heads // config.heads
        page_rows = math.gcd(problem.page_size, config.block_n) if traits.paged else 0
        q = readable(program, operands.q, dtype)
        k, v = (
            tma_source(program, x, dtype, page_rows or config.block_n, config.heads) for x in (operands.k, operands.v)
        )
        pages, seqlens = problem.paged_kv(program, operands), problem.seqlen_info(program, operands)
        tiles, partials, split_ranges = head_sets * problem.batch, None, 0
        if problem.ragged or tiles % config.blocks:
            rows = tiles + config.blocks, config.heads * problem.group, problem.seqlen_q
            partials = program.scratch((*rows, traits.head_dim_v + PARTIAL_EXTRAS), dtypes.FLOAT32)
            split_ranges = program.scratch((tiles, 2), dtypes.INT32).address

        def launch(_: View, out: Output) -> None:
            program.launch(
                self.builder,
                KernelTraits(traits, replace(config, blocks=0), page_rows=page_rows),
                Arguments(
                    k=k,
                    v=v,
                    paged_kv=pages,
                    q=as_heads(q),
                    q_columns=q.shape[-1],
                    out=out,
                    partials=output(partials, 0, 0, 0),
                    split_ranges=split_ranges,
                    params=operands.score_params(),
                    seqlens=seqlens,
                    head_sets=head_sets,
                    faults=problem.faults(program),
                ),
                grid=config.blocks,
                block=config.threads,
                shared=config.layout(traits).nbytes,
            )
            if partials:
                splits = ceil_div(config.blocks, tiles)
                launch_combine(program, problem, operands, partials, out, splits, partials.strides[0], split_ranges)

        with_output(program, problem, operands, launch)


def _blocks(problem: Problem, hardware: Hardware, config: StreamConfig) -> int:
    """If nearly as many will do, a count that splits no tile, or else one that splits every set of heads alike."""
    head_sets, most = problem.kv_heads // config.heads, hardware.multiprocessors
    counts = range(most, math.ceil(_LEAST_BUSY * most) - 1, -1)
    return max(counts, key=lambda count: (head_sets * problem.batch % count == 0, count % head_sets == 0))
