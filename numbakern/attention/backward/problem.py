"""One backward pass as the kernels see it, and the launches and arguments that all of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.attention.backward.variants import PART_BYTES, PARTS, PLANES, ROW_THREADS, RowsConfig
from numbakern.attention.flash import problem as flash
from numbakern.attention.flash.variants import Features, Variant
from numbakern.attention.indices import as_heads
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import as_scalar

if TYPE_CHECKING:
    import numbakern.attention.backward.prepare

_LEAST_WAVES = 2
"""With fewer tiles of keys, a group's heads are shared out."""

_ATTENTION_BWD_PREPROCESS = KernelRef("attention_bwd_preprocess", lambda: numbakern.attention.backward.prepare.build)


@stable_ids("attention_backward")
@dataclass(frozen=True)
class Problem(flash.Problem):
    deterministic: bool = True

    def tiling(self, tokens: int, rows: int, heads: int, band: int = 1) -> tuple[int, ...]:
        """The argument `sequences.Schedule`, for tiles of `rows` of the queries or of the keys."""
        packed = self.features.packed
        lanes, tiles = (heads, tokens // rows + self.batch) if packed else (self.batch * heads, ceil_div(tokens, rows))
        return lanes * tiles, lanes, tiles, ceil_div(lanes, max(lanes // max(band, 1), 1)), heads, 1

    def members(self, hardware: Hardware, rows: int) -> int:
        """The query heads that one tile of `rows` keys serves: as many of its group as leave the card enough tiles."""
        tiles, least = self.tiling(self.keys, rows, self.heads)[0], _LEAST_WAVES * hardware.multiprocessors
        shares = (count for count in range(self.group, 1, -1) if self.group % count == 0)
        return next((count for count in shares if tiles // count >= least), 1)


class Operands(NamedTuple):
    """Views as in the forward pass."""

    forward: flash.Operands
    d_result: View
    d_lse: View | None
    dq: View
    dk: View
    dv: View


class Prepared(NamedTuple):
    """Arguments of the kernels that follow `prepare`."""

    d_result: View
    scratch: tuple[Any, ...]
    scoring: tuple[Any, ...]
    sequences: tuple[Any, ...]


def prepare(
    program: Program,
    problem: Problem,
    operands: Operands,
    rows: int,
    *,
    planes: int = PLANES,
    sums: bool = False,
    ordered: bool = False,
) -> Prepared:
    """Record the launch that fills the statistics, for blocks of `rows` queries."""
    features = problem.features
    forward, schedule = operands.forward, problem.tiling(problem.queries, rows, problem.heads)
    result, d_result = (flash.readable(program, x, features.dtype) for x in (forward.result, operands.d_result))
    blocks = schedule[0]
    scratch = (
        program.scratch((blocks, planes, rows), features.accumulator),
        program.scratch((blocks, PARTS * PART_BYTES), dtypes.UINT8) if sums else None,
        program.scratch((blocks, PARTS), dtypes.INT32) if ordered else None,
        program.scratch((1,), dtypes.INT32) if sums else None,
        problem.heads,
        schedule[2],
    )
    rest = scratch, flash.scoring(problem, forward), flash.sequences(program, problem, forward)
    given = *map(as_heads, (result, forward.statistics, d_result, operands.d_lse)), forward.result.shape[-1]
    own = Features(features.dtype, 0, features.width, packed=features.packed)
    program.launch(
        _ATTENTION_BWD_PREPROCESS,
        Variant(own, RowsConfig(rows, planes)),
        (given, *rest, schedule, flash.faults(program, problem)),
        grid=blocks,
        block=ROW_THREADS,
    )
    return Prepared(d_result, *rest)


def gradient(program: Program, target: View, factor: float, shares: int = 1) -> tuple[Any, Callable[[], None]]:
    """The argument `gradients.Gradient`, and what must be recorded once it is written. Each head comes in `shares`."""
    batch, heads, tokens, size = target.shape
    stored = target
    if shares > 1 or not target.vectorizable(VECTOR_BYTES // target.itemsize):
        stored = program.scratch((batch, heads * shares, tokens, size), target.dtype, aligned_rows=True)

    def deliver() -> None:
        if shares > 1:
            parts = stored.reshape(batch, heads, shares, tokens, size)
            if target.contiguous:
                lower_reduction(program, "sum", target, parts, (2,))
            else:  # packed tokens come before heads
                lower_reduction(program, "sum", target.swapaxes(1, 2), parts.moveaxis(3, 1), (3,))
        elif stored is not target:
            copies.copy(program, target, stored)

    with np.errstate(over="ignore"):
        scalar = as_scalar(np.array(factor, dtypes.computed_as(target.dtype)).tobytes())
    return (as_heads(stored), size, scalar), deliver
