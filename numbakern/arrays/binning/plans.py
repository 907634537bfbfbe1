"""Planning binary searches and counts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.inline.plans import Addresses, Constant, record_elementwise

if TYPE_CHECKING:
    import numbakern.arrays.binning.count
    import numbakern.arrays.binning.search

THREADS = 1024
_LEAST_PER_BLOCK = 16 * THREADS

_SEARCH = KernelRef("searchsorted", lambda: numbakern.arrays.binning.search.build)
_COUNT = KernelRef("bincount", lambda: numbakern.arrays.binning.count.build)


@dataclass(frozen=True)
class CountConfig:
    dtype: DType
    private: bool
    """Whether each block counts in shared memory."""


def count_layout(bins: int) -> SharedLayout:
    return SharedLayout(counters=Repeated(bins, 4))


def record_search(program: Program, result: View, edges: View, values: View, side: str) -> None:
    """Search the sorted `edges` for each value. `side` is "left" or "right", "in" or "not in", or "bin".

    The last gives the number of a histogram's bin, or -1 outside them all.
    """
    common = dtypes.promote(edges.dtype, values.dtype)
    edges = copies.contiguous(program, edges, common)
    operands: list[View | Constant] = [
        values,
        Constant(dtypes.INT64, edges.address),
        Constant(dtypes.INT64, edges.size),
    ]
    record_elementwise(program, _SEARCH, side, [result], operands, [common, dtypes.INT64, dtypes.INT64])


def record_runs(program: Program, runs: View, ends: View) -> None:
    """The number of the run that each position lies in, given where the runs end. Both are int64 and contiguous."""
    constants = [Constant(dtypes.INT64, value) for value in (ends.address, ends.size, runs.address)]
    record_elementwise(program, _SEARCH, "run", [runs], [Addresses(runs), *constants], [dtypes.INT64] * 4)


def record_count(program: Program, counts: View, ids: View) -> None:
    copies.fill(program, counts)
    ids, hardware = copies.contiguous(program, ids), program.hardware
    private = count_layout(counts.size).nbytes
    shared = private if private <= hardware.shared_per_block else 0
    grid = min(ceil_div(ids.size, _LEAST_PER_BLOCK), hardware.multiprocessors)
    grid = max(grid, ceil_div(ids.size, 2**31))  # a block counts in 32 bits
    arguments = Arguments(ids=ids.address, counts=counts.address, size=ids.size, bins=counts.size)
    program.launch(_COUNT, CountConfig(ids.dtype, shared > 0), arguments, grid=grid, block=THREADS, shared=shared)
