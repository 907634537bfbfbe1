"""Planning the kernels that decode: `stream` and `mixed` on Hopper, and `decode`, which is `prefill/mma.py` again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.attention.classify_plans import Tiling, with_lists
from numbakern.attention.launches import Launch, launch_combine, output, with_output
from numbakern.attention.params import BOX_COLUMNS, NO_TMA, PARTIAL_EXTRAS, Output, mappable, tma_source
from numbakern.attention.prefill.plans import Mma, MmaConfig, Wgmma, WgmmaConfig, exchange_bytes
from numbakern.attention.problem import KernelTraits, Operands, Problem, Traits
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
"""The pipeline's stages times the warps along its keys and heads. On an H200, a deeper pipeline gains nothing.

It is twice as many for fp8, which keeps as many bytes in flight.
"""
_MOST_STAGES = 32
_ROOM_FOR_COMBINE = 4 * KIB
"""The shared memory that is left free, so that the combine kernel's blocks can wait beside these."""
_MOST_ITERATIONS = 2**30
_MOST_SEQUENCES = 1024
_LEAST_KEYS = 1024
_PREFILL_COST = 170
_CLUSTER, _CLUSTER_KEYS = 8, range(257, 2049)
_LEAST_BUSY = 0.9
"""The fraction of the multiprocessors that is enough to keep memory busy."""


def _warps_m(rows: int) -> int:
    return 1 if rows <= 16 else 2 if rows <= 32 else 4


def _suits_clusters(problem: Problem, hardware: Hardware) -> bool:
    """Whether one wave of clusters takes all the tiles, each in a few iterations."""
    few = problem.batch * problem.kv_heads * _CLUSTER <= hardware.multiprocessors and problem.seqlen_k in _CLUSTER_KEYS
    small = problem.seqlen_q * problem.group <= 16 and problem.traits.largest_head <= 128
    return hardware.hopper and few and small and not problem.traits.packed


class Decode(Mma):
    name = "decode"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _TOO_MANY_ROWS if problem.typical_queries * problem.group > _MOST_ROWS else None

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        for config in super().candidates(problem, hardware):
            if _suits_clusters(problem, hardware):
                yield replace(config, splits=1, cluster=_CLUSTER)
            yield config

    def tiles(self, problem: Problem) -> Iterator[MmaConfig]:
        warps_m = _warps_m(problem.typical_queries * problem.group)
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
    prefill_cost: int = 0
    """In `mixed`, that of `DecodeScheduler`, in hundredths."""

    @property
    def consumer_warps(self) -> int:
        return self.heads * self.warps_m * self.warps_n

    def producer_warps(self, kernel: KernelTraits["StreamConfig"]) -> int:
        """A power of two. More than the stages could mistake one phase of a barrier for another."""
        return min(1 << self.stages.bit_length() - 1, 4) if kernel.traits.paged and not kernel.page_rows else 1

    def layout(self, traits: Traits) -> SharedLayout:
        column = self.heads * self.block_n * traits.kv_dtype.itemsize
        k, v = (column * round_up(size, BOX_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return SharedLayout(
            stage=Repeated(self.stages, k=k, v=v),
            exchange=exchange_bytes(traits, 16 * self.heads * self.warps_m, self.warps_n),
            barriers=pipeline_barriers(_MOST_STAGES),
        )


def kv_swizzle(traits: Traits, head_dim: int) -> int:
    """The bytes of a row in one of `stream`'s boxes."""
    return math.gcd(round_up(head_dim, BOX_COLUMNS) * traits.kv_dtype.itemsize, 128)


class Stream(Kernel[Problem, StreamConfig]):
    name = "stream"
    builder = KernelRef("attention_stream", lambda: numbakern.attention.decode.stream.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.traits.packed:
            return "it does not take packed sequences"
        return _declines_streaming(problem, hardware, problem.seqlen_q)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.typical_keys < _LEAST_KEYS:
            return "the sequences are too short to fill its pipeline"
        if _suits_clusters(problem, hardware):
            return "`decode` combines so few keys with no second launch"
        return _defers_streaming(problem)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[StreamConfig]:
        traits, rows = problem.traits, problem.typical_queries * problem.group
        # Packed sequences with more rows than this on average are mostly a prefill, beside decodes of one token.
        warps_m = _warps_m(problem.group if traits.packed and rows > _MOST_ROWS // 2 else rows)
        # Widening fp8 takes twice the warps to hide, which there are registers for if heads are small.
        fp8 = traits.fp8 is not None
        warps = (2 if fp8 and traits.largest_head <= 128 else 1) * _WARPS // warps_m
        warp_keys = 32 if traits.largest_head <= 64 else 16
        # Two heads read longer runs of a page and halve a block's segments, but double the splits of a long sequence.
        many = problem.batch * problem.kv_heads > 2 * hardware.multiprocessors
        for heads in (2, 1, 4) if many or (traits.paged and (fp8 or problem.batch > 1)) else (1, 2):
            if warps % heads == 0 and problem.kv_heads % heads == 0:
                stages = (2 if fp8 else 1) * _WARP_STAGES // warps
                tile = StreamConfig(warps_m, warps // heads, heads, warp_keys * warps // heads, stages)
                while tile.layout(traits).nbytes > hardware.shared_per_block - _ROOM_FOR_COMBINE:
                    tile = replace(tile, stages=tile.stages - 1)
                yield replace(tile, blocks=_blocks(problem, hardware, tile))

    def launch(self, program: Program, problem: Problem, config: StreamConfig, operands: Operands) -> None:
        with_output(program, problem, operands, self.prepare(program, problem, config, operands))

    def prepare(
        self, program: Program, problem: Problem, config: StreamConfig, operands: Operands, beside: Launch | None = None
    ) -> Launch:
        """As `Wgmma.prepare`. The launch `beside` comes between this kernel's and that of the combine."""
        traits, head_sets = problem.traits, problem.kv_heads // config.heads
        page_rows, decode_rows = problem.page_rows(config.block_n), 16 * config.warps_m * traits.packed
        kernel = KernelTraits(traits, replace(config, blocks=0), page_rows=page_rows, decode_rows=decode_rows)
        gathers, queries = traits.paged and not page_rows, decode_rows // problem.group or problem.seqlen_q
        staged = readable if gathers else mappable
        keys, values = (staged(program, view, traits.kv_dtype) for view in (operands.k, operands.v))
        inputs, k, v = problem.inputs(program, operands, k=keys, v=values), NO_TMA, NO_TMA
        tiling = Tiling(queries, config.block_n, problem.heads)
        seqlens = with_lists(program, problem, operands, problem.seqlen_info(program, operands), tiling)
        if not gathers:
            box = page_rows or config.block_n, config.heads
            k, v = (tma_source(x, *box, kv_swizzle(traits, x.shape[-1])) for x in (keys, values))
        tiles, partials, split_ranges = head_sets * problem.batch, None, 0
        if problem.ragged or traits.masked or tiles % config.blocks:
            rows = tiles + config.blocks, config.heads * problem.group, queries
            partials = program.scratch((*rows, traits.head_dim_v + PARTIAL_EXTRAS), dtypes.FLOAT32)
            split_ranges = program.scratch((tiles, 2), dtypes.INT32).address

        def launch(o: View, out: Output) -> None:
            program.launch(
                self.builder,
                kernel,
                Arguments(
                    k=k,
                    v=v,
                    inputs=inputs,
                    out=out,
                    partials=output(partials, 0, 0, 0),
                    split_ranges=split_ranges,
                    params=operands.score_params(),
                    seqlens=seqlens,
                    head_sets=head_sets,
                    faults=problem.faults(program),
                ),
                grid=config.blocks,
                block=32 * (config.consumer_warps + config.producer_warps(kernel)),
                shared=config.layout(traits).nbytes,
            )
            if beside:
                beside(o, out)
            if partials:
                splits = ceil_div(config.blocks, tiles)
                launch_combine(program, problem, operands, partials, out, splits, partials.strides[0], split_ranges)

        return launch


@dataclass(frozen=True)
class MixedConfig:
    decode: StreamConfig
    prefill: WgmmaConfig


class Mixed(Kernel[Problem, MixedConfig]):
    """Packed queries on a paged cache, by `stream` and `wgmma` side by side. `attention/mixed.py` divides the work."""

    name = "mixed"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not (problem.traits.packed and problem.traits.paged):
            return "it takes packed queries on a paged cache"
        if problem.batch * problem.heads * ceil_div(problem.seqlen_q, 64) > _MOST_ITERATIONS:
            return "it counts its tiles in 32 bits"
        return _declines_streaming(problem, hardware, 1)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _defers_streaming(problem)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MixedConfig]:
        prefill = replace(Wgmma().choose(problem, hardware), dynamic=True)
        for decode in Stream().candidates(problem, hardware):
            yield MixedConfig(replace(decode, prefill_cost=_PREFILL_COST), prefill)

    def launch(self, program: Program, problem: Problem, config: MixedConfig, operands: Operands) -> None:
        prefill = Wgmma().prepare(program, problem, config.prefill, operands, 16 * config.decode.warps_m)
        with_output(program, problem, operands, Stream().prepare(program, problem, config.decode, operands, prefill))


def _declines_streaming(problem: Problem, hardware: Hardware, queries: int) -> str | None:
    if queries * problem.group > _MOST_ROWS:
        return _TOO_MANY_ROWS
    if problem.batch * problem.kv_heads * ceil_div(problem.seqlen_k, 16) > _MOST_ITERATIONS:
        return "it counts its iterations in 32 bits"
    return problem.declines_tma(hardware)


def _defers_streaming(problem: Problem) -> str | None:
    return "each of its blocks would read the lengths of all the sequences" if problem.batch > _MOST_SEQUENCES else None


def _blocks(problem: Problem, hardware: Hardware, config: StreamConfig) -> int:
    """If nearly as many will do, a count that splits no tile, or else one that splits every set of heads alike."""
    head_sets, most = problem.kv_heads // config.heads, hardware.multiprocessors
    counts = range(most, math.ceil(_LEAST_BUSY * most) - 1, -1)
    return max(counts, key=lambda count: (head_sets * problem.batch % count == 0, count % head_sets == 0))
