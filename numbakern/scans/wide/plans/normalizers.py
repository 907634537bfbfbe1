"""Planning `rwkv8`'s readers, `q / (Σq + eps) / (n + eps)`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.scans.tokens import token_tensor
from numbakern.scans.wide.plans.problem import Operands

if TYPE_CHECKING:
    import numbakern.scans.wide.normalizers

LANES, MOST_THREADS = 32, 1024
BATCH = 8
"""Loads that a thread has in flight."""

_WIDE_ROW, _NARROW_THREADS = 4096, 128

_WIDE_ROW_SUMS = KernelRef("wide_row_sums", lambda: numbakern.scans.wide.normalizers.build_totals)
_WIDE_NORMALIZERS = KernelRef("wide_normalizers", lambda: numbakern.scans.wide.normalizers.build_readers)


@dataclass(frozen=True)
class TotalsConfig:
    q: DType
    working: DType
    sharing: int
    """Threads that sum one row."""

    @property
    def threads(self) -> int:
        return max(self.sharing, _NARROW_THREADS)


def record_readers(program: Program, operands: Operands, initial: View | None, final: View | None, eps: float) -> View:
    """`initial` and `final` are the states of n."""
    q, working, sequences = operands.q, dtypes.computed_as(operands.y.dtype), operands.varlen.sequences
    (batch, length, heads, keys), rows = q.shape, math.prod(q.shape[:3])
    scales, readers = program.scratch((max(rows, 1),), working), program.scratch(q.shape, working)
    config = TotalsConfig(q.dtype, working, MOST_THREADS if keys >= _WIDE_ROW else LANES)
    program.launch(
        _WIDE_ROW_SUMS,
        config,
        (scales, token_tensor(q), rows, length, heads, keys, eps),
        grid=ceil_div(rows * config.sharing, config.threads),
        block=config.threads,
        shared=config.threads // LANES * working.itemsize,
    )
    # Each warp of a block takes a piece of time: as many as it needs to fill the card.
    hardware, blocks = program.hardware, sequences * heads * ceil_div(keys, LANES)
    room = hardware.multiprocessors * hardware.threads_per_multiprocessor // 2 // LANES
    warps = max(min(room // max(blocks, 1), batch * length // max(sequences, 1) // BATCH, MOST_THREADS // LANES), 1)
    states = (initial and copies.contiguous(program, initial, working), final, operands.varlen)
    program.launch(
        _WIDE_NORMALIZERS,
        (q.dtype, working),
        (readers, scales, token_tensor(q), operands.decay, *states, heads, keys, eps),
        grid=blocks,
        block=warps * LANES,
        shared=warps * LANES * working.itemsize,
    )
    return readers
