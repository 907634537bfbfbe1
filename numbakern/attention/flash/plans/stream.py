"""Planning the kernel that decodes on Hopper."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numbakern.attention.flash.plans.mma import MOST_DECODED_ROWS
from numbakern.attention.flash.plans.wgmma import declines_tma
from numbakern.attention.flash.problem import (
    Operands,
    Problem,
    faults,
    merge,
    pages,
    readable,
    scoring,
    sequences,
    source,
    with_output,
)
from numbakern.attention.flash.variants import STATISTICS, StreamConfig, Variant
from numbakern.attention.indices import as_heads
from numbakern.base import dtypes
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.flash.stream

_WARPS = 4
_RING_PARTS = 16
"""One warp's keys for one step are a part. On an H200, a deeper ring gains nothing."""
_ROOM_FOR_MERGE = 4 * KIB
"""So that its blocks can wait beside these."""
_MOST_STEPS = 2**30
_MOST_SEQUENCES = 1024
_LEAST_KEYS = 1024
_LEAST_BUSY = 0.9
"""The share of the multiprocessors that is enough to keep memory busy."""

_ATTENTION_STREAM = KernelRef("attention_stream", lambda: numbakern.attention.flash.stream.build)


class Stream(Kernel[Problem, StreamConfig]):
    name = "stream"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.features.packed:
            return "it does not take packed sequences"
        if problem.queries * problem.group > MOST_DECODED_ROWS:
            return f"a group's heads have more than {MOST_DECODED_ROWS} queries between them"
        if problem.batch * problem.kv_heads * ceil_div(problem.keys, 16) > _MOST_STEPS:
            return "it counts its steps in 32 bits"
        return declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.typical_keys < _LEAST_KEYS:
            return "the sequences are too short to fill its ring"
        if problem.batch > _MOST_SEQUENCES:
            return "each of its blocks would read the lengths of all the sequences"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> StreamConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[StreamConfig]:
        features, rows = problem.features, problem.queries * problem.group
        row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
        warps, size = _WARPS // row_warps, max(features.depth, features.width)
        own_keys = 32 if size <= 64 else 16
        # Two heads read longer runs of a page and halve a block's pieces, but they double the splits of a long lane.
        many = problem.batch * problem.kv_heads > 2 * hardware.multiprocessors
        for heads in (2, 1, 4) if many or (features.paged and problem.batch > 1) else (1, 2):
            if warps % heads == 0 and problem.kv_heads % heads == 0:
                tile = StreamConfig(row_warps, warps // heads, heads, own_keys * warps // heads, _RING_PARTS // warps)
                while tile.shared_bytes(features) > hardware.shared_per_block - _ROOM_FOR_MERGE:
                    tile = replace(tile, stages=tile.stages - 1)
                yield replace(tile, blocks=_blocks(problem, hardware, tile))

    def launch(self, program: Program, problem: Problem, config: StreamConfig, operands: Operands) -> None:
        features, sets = problem.features, problem.kv_heads // config.heads
        page_rows = math.gcd(problem.page_size, config.keys) if features.paged else 0
        q = readable(program, operands.q, features.dtype)
        k, v = (
            source(program, view, features.dtype, page_rows or config.keys, config.heads)
            for view in (operands.k, operands.v)
        )
        inputs = k, v, pages(program, problem, operands), as_heads(q), q.shape[-1]
        rest = scoring(problem, operands), sequences(program, problem, operands), sets, faults(program, problem)
        lanes, parts, spans = sets * problem.batch, None, None
        if problem.ragged or lanes % config.blocks:
            shape = lanes + config.blocks, config.heads * problem.group, problem.queries, features.width + STATISTICS
            parts, spans = program.scratch(shape, dtypes.FLOAT32), program.scratch((lanes, 2), dtypes.INT32)

        def launch(_: View, output: Any) -> None:
            program.launch(
                _ATTENTION_STREAM,
                Variant(features, replace(config, blocks=0), page_rows=page_rows),
                (*inputs, output, (as_heads(parts), as_heads(None), as_heads(None), 0, 0, 0), spans, *rest),
                grid=config.blocks,
                block=config.threads,
                shared=config.shared_bytes(features),
            )
            if parts:
                merge(
                    program, problem, operands, parts, output, ceil_div(config.blocks, lanes), parts.strides[0], spans
                )

        with_output(program, problem, operands, launch)


def _blocks(problem: Problem, hardware: Hardware, config: StreamConfig) -> int:
    """If nearly as many will do, a count that cuts no lane, or else one that cuts every set of heads alike."""
    sets, most = problem.kv_heads // config.heads, hardware.multiprocessors
    lanes = sets * problem.batch
    counts = range(most, math.ceil(_LEAST_BUSY * most) - 1, -1)
    return max(counts, key=lambda count: (lanes % count == 0, count % sets == 0))
