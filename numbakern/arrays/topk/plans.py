"""Planning `topk`: rounds of selection shrink each row to its candidates, and rounds of merging sort those.

Candidates are integer keys that order as the values do, with their positions in `x`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.lines import TeamShape
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View

if TYPE_CHECKING:
    import numbakern.arrays.topk.merge
    import numbakern.arrays.topk.select

HELD = 32
"""Neighbouring keys in each thread: as many as a 32-bit mask has bits."""
MOST_THREADS, MERGE_THREADS = 512, 128
_USUAL_PIECE, _LONGEST_PIECE = 128 * HELD, MOST_THREADS * HELD
_WANTED_SHRINKING = 16
_COUNTED_AT_ONCE, _FIRST_FAN, _LATER_FAN = 256, 64, 8

_TOPK_SELECT = KernelRef("topk_select", lambda: numbakern.arrays.topk.select.build)
_TOPK_MERGE = KernelRef("topk_merge", lambda: numbakern.arrays.topk.merge.build)


def key_dtype(dtype: DType) -> DType:
    return dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32


@dataclass(frozen=True)
class SelectConfig:
    dtype: DType
    run: int
    """Elements in one load."""


@dataclass(frozen=True)
class MergeConfig:
    bits: DType
    """Of the size of an element of `x`."""


def record_topk(program: Program, values: View, indices: View, x: View, k: int, largest: bool) -> None:
    """`x` is a matrix, and the results are contiguous."""
    bits = 8 * x.itemsize
    keys, positions = _select(program, x, None, k, bits, reverse=not largest)
    while keys.shape[1] > k and 2 * k <= _LONGEST_PIECE:
        keys, positions = _select(program, keys, positions, k, bits, reverse=False)
    _sort(program, values, indices, x, keys, positions, k)


def _select(program: Program, x: View, sources: View | None, k: int, bits: int, *, reverse: bool) -> tuple[View, View]:
    """The best `k` of each piece of each row, in their old order. Only the top `bits` of a key can differ."""
    rows, width = x.shape
    piece = width if width <= _LONGEST_PIECE else min(max(_USUAL_PIECE, _WANTED_SHRINKING * k), _LONGEST_PIECE)
    teams = TeamShape.of_at_least(ceil_div(piece, HELD))
    piece = teams.size * HELD
    pieces, quota = ceil_div(width, piece), min(k, piece)
    count = (pieces - 1) * quota + min(quota, width - (pieces - 1) * piece)
    keys, positions = (program.scratch((rows, count), dtype) for dtype in (key_dtype(x.dtype), dtypes.INT64))
    run = VECTOR_BYTES // x.itemsize
    program.launch(
        _TOPK_SELECT,
        SelectConfig(x.dtype, run if x.vectorizable(run) else 1),
        (x, x.strides, sources, keys, positions, (rows, width, count, pieces, quota), teams.argument, bits, reverse),
        grid=ceil_div(rows, teams.per_block) * pieces,
        block=teams.threads,
        shared=teams.shared_bytes,
    )
    return keys, positions


def _sort(program: Program, values: View, indices: View, x: View, keys: View, positions: View, k: int) -> None:
    rows, count = keys.shape
    source, spare = (keys, positions), None
    run, fan = 1, count if count <= _COUNTED_AT_ONCE else _FIRST_FAN
    while True:
        last = run * fan >= count
        target = (values, indices) if last else spare or tuple(program.scratch(v.shape, v.dtype) for v in source)
        program.launch(
            _TOPK_MERGE,
            MergeConfig(dtypes.bits_of(x.dtype)),
            (source, target, x if last else None, x.strides, rows, count, run, fan, k),
            grid=ceil_div(rows * count, MERGE_THREADS),
            block=MERGE_THREADS,
        )
        if last:
            return
        source, spare = (target[0], target[1]), source
        run, fan = run * fan, _LATER_FAN
