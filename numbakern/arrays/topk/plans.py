"""Planning `topk`: rounds of radix select shrink each row to its candidates, and a sort orders those."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from numbakern.arrays.sort.params import Order
from numbakern.arrays.sort.plans import record_sort
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import I32, I64, Address, Arguments
from numbakern.tiles.group_shape import GroupShape

if TYPE_CHECKING:
    import numbakern.arrays.topk.radix_select

ITEMS_PER_THREAD = 32
"""A thread holds as many consecutive keys as a 32-bit mask has bits."""
MAX_THREADS = 512
_USUAL_SPLIT, _LONGEST_SPLIT = 128 * ITEMS_PER_THREAD, MAX_THREADS * ITEMS_PER_THREAD
_WANTED_SHRINKING = 16

_TOPK_SELECT = KernelRef("topk_select", lambda: numbakern.arrays.topk.radix_select.build)


@dataclass(frozen=True)
class SelectConfig:
    dtype: DType
    vec_size: int
    """The elements in one load."""


class SelectProblem(NamedTuple):
    rows: I64
    width: I64
    out_width: I64
    """The candidates that each row is left with."""
    splits: I32
    k: I32
    """The candidates that each split is left with."""


class Candidates(NamedTuple):
    values: Address
    indices: Address


def record_topk(
    program: Program, values: View, indices: View, x: View, k: int, largest: bool, *, nan_last: bool = False
) -> None:
    """`x` is a matrix, and the results are contiguous. With `nan_last`, NaN is not among the largest either."""
    labels, nan_first = None, largest and not nan_last
    while x.shape[1] > k and 2 * k <= _LONGEST_SPLIT:
        x, labels = _select(program, x, labels, k, Order.of(x.dtype, descending=not largest, nan_first=not nan_first))
    wanted = [view.reshape(-1, k) for view in (values, indices)]
    whole = wanted if x.shape[1] == k else [program.scratch(x.shape, view.dtype) for view in wanted]
    order = Order.of(x.dtype, descending=largest, nan_first=nan_first)
    record_sort(program, x, order, values=whole[0], indices=whole[1], labels=labels)
    if whole is not wanted:
        copies.copy_all(program, [(target, source[:, :k]) for target, source in zip(wanted, whole, strict=True)])


def _select(program: Program, x: View, source_indices: View | None, k: int, order: Order) -> tuple[View, View]:
    """The `k` values with the highest keys in each split of each row, in their old order, and their indices."""
    rows, width = x.shape
    length = width if width <= _LONGEST_SPLIT else min(max(_USUAL_SPLIT, _WANTED_SHRINKING * k), _LONGEST_SPLIT)
    groups = GroupShape.of_at_least(ceil_div(length, ITEMS_PER_THREAD))
    length = groups.size * ITEMS_PER_THREAD
    splits, k_per_split = ceil_div(width, length), min(k, length)
    count = (splits - 1) * k_per_split + min(k_per_split, width - (splits - 1) * length)
    values, indices = (program.scratch((rows, count), dtype) for dtype in (x.dtype, dtypes.INT64))
    vec_size = VECTOR_BYTES // x.itemsize
    arguments = Arguments(
        x=x.tensor(),
        source_indices=tensor_of(source_indices, 0).address,
        out=Candidates(values=values.address, indices=indices.address),
        problem=SelectProblem(rows=rows, width=width, out_width=count, splits=splits, k=k_per_split),
        groups=groups.params,
        order=order,
    )
    program.launch(
        _TOPK_SELECT,
        SelectConfig(x.dtype, vec_size if x.vectorizable(vec_size) else 1),
        arguments,
        grid=ceil_div(rows, groups.per_block) * splits,
        block=groups.threads,
        shared=groups.shared_bytes,
    )
    return values, indices
