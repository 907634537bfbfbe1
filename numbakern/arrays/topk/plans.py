"""Planning `topk`: rounds of radix select shrink each row to its candidates, and a merge sort orders those.

Candidates are integer keys that order as the values do, with their indices in `x`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import I32, I64, Address, Arguments, Tensor
from numbakern.tiles.group_shape import GroupShape

if TYPE_CHECKING:
    import numbakern.arrays.topk.merge_sort
    import numbakern.arrays.topk.radix_select

ITEMS_PER_THREAD = 32
"""A thread holds as many consecutive keys as a 32-bit mask has bits."""
MAX_THREADS, MERGE_THREADS = 512, 128
_USUAL_SPLIT, _LONGEST_SPLIT = 128 * ITEMS_PER_THREAD, MAX_THREADS * ITEMS_PER_THREAD
_WANTED_SHRINKING = 16
_COUNTED_AT_ONCE, _FIRST_FAN_IN, _LATER_FAN_IN = 256, 64, 8

_TOPK_SELECT = KernelRef("topk_select", lambda: numbakern.arrays.topk.radix_select.build)
_TOPK_MERGE = KernelRef("topk_merge", lambda: numbakern.arrays.topk.merge_sort.build)


def key_dtype(dtype: DType) -> DType:
    return dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32


@dataclass(frozen=True)
class SelectConfig:
    dtype: DType
    vec_size: int
    """The elements in one load."""


@dataclass(frozen=True)
class MergeConfig:
    bits: DType
    """An integer type of the size of an element of `x`."""


class SelectProblem(NamedTuple):
    rows: I64
    width: I64
    out_width: I64
    """The candidates that each row is left with."""
    splits: I32
    k: I32
    """The candidates that each split is left with."""


class Candidates(NamedTuple):
    keys: Address
    indices: Address


def record_topk(program: Program, values: View, out_indices: View, x: View, k: int, largest: bool) -> None:
    """`x` is a matrix, and the results are contiguous."""
    bits = 8 * x.itemsize
    keys, indices = _select(program, x, None, k, bits, reverse=not largest)
    while keys.shape[1] > k and 2 * k <= _LONGEST_SPLIT:
        keys, indices = _select(program, keys, indices, k, bits, reverse=False)
    _sort(program, values, out_indices, x, keys, indices, k)


def _select(
    program: Program, x: View, source_indices: View | None, k: int, bits: int, *, reverse: bool
) -> tuple[View, View]:
    """The best `k` of each split of each row, in their old order. Only the top `bits` of a key can differ."""
    rows, width = x.shape
    length = width if width <= _LONGEST_SPLIT else min(max(_USUAL_SPLIT, _WANTED_SHRINKING * k), _LONGEST_SPLIT)
    groups = GroupShape.of_at_least(ceil_div(length, ITEMS_PER_THREAD))
    length = groups.size * ITEMS_PER_THREAD
    splits, k_per_split = ceil_div(width, length), min(k, length)
    count = (splits - 1) * k_per_split + min(k_per_split, width - (splits - 1) * length)
    keys, indices = (program.scratch((rows, count), dtype) for dtype in (key_dtype(x.dtype), dtypes.INT64))
    vec_size = VECTOR_BYTES // x.itemsize
    arguments = Arguments(
        x=x.tensor(),
        source_indices=tensor_of(source_indices, 0).address,
        out=Candidates(keys=keys.address, indices=indices.address),
        problem=SelectProblem(rows=rows, width=width, out_width=count, splits=splits, k=k_per_split),
        groups=groups.params,
        bits=bits,
        reverse=reverse,
    )
    program.launch(
        _TOPK_SELECT,
        SelectConfig(x.dtype, vec_size if x.vectorizable(vec_size) else 1),
        arguments,
        grid=ceil_div(rows, groups.per_block) * splits,
        block=groups.threads,
        shared=groups.shared_bytes,
    )
    return keys, indices


def _sort(program: Program, values: View, out_indices: View, x: View, keys: View, indices: View, k: int) -> None:
    rows, count = keys.shape
    source, spare = (keys, indices), None
    run_length, fan_in = 1, count if count <= _COUNTED_AT_ONCE else _FIRST_FAN_IN
    while True:
        last = run_length * fan_in >= count
        target = (values, out_indices) if last else spare or tuple(program.scratch(v.shape, v.dtype) for v in source)
        arguments = Arguments(
            source=Candidates(keys=source[0].address, indices=source[1].address),
            target=Candidates(keys=target[0].address, indices=target[1].address),
            x=Tensor(x.address if last else 0, x.strides),
            rows=rows,
            count=count,
            run_length=run_length,
            fan_in=fan_in,
            k=k,
        )
        program.launch(
            _TOPK_MERGE,
            MergeConfig(dtypes.bits_of(x.dtype)),
            arguments,
            grid=ceil_div(rows * count, MERGE_THREADS),
            block=MERGE_THREADS,
        )
        if last:
            return
        source, spare = (target[0], target[1]), source
        run_length, fan_in = run_length * fan_in, _LATER_FAN_IN
