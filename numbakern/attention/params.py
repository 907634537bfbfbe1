"""The structs that this family's kernels take as parameters. A `Tensor3` is (batch, heads, tokens), of whole rows."""

from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import F32, I32, I64, Address, Scalar, Tensor, Tensor2, Tensor3, Tensor4, TensorMap


class Indices(NamedTuple):
    """A vector or a matrix of lengths, pages or positions. Its address is 0 if it was not given."""

    array: Tensor2
    is_int64: I32


class PagedKV(NamedTuple):
    table: Indices
    page_size: I32
    pages: I32


class SeqlenInfo(NamedTuple):
    batch: I32
    seqlen_q: I32
    seqlen_k: I32
    """These two are the room for each sequence, or for all of them if they are packed."""
    q_lengths: Indices
    kv_lengths: Indices
    """If the sequences are packed, these two are `cu_seqlens`."""
    group: I32
    """The query heads for each KV head."""
    window_left: I32
    window_right: I32
    """The keys that a query sees on each side of its own position. A causal mask has 0 on the right."""


class Schedule(NamedTuple):
    """The work tiles of a launch. A batch-head is one head of one sequence, or of all the packed ones."""

    tiles: I32
    batch_heads: I32
    m_blocks: I32
    """The tiles of each batch-head."""
    l2_group: I32
    """The batch-heads that are worked on together, longest tiles first, so that their operands stay in L2."""
    heads: I32
    pack_gqa: I32
    """A tile's rows for each query: the group, if its heads share the tile, and else 1."""


class ScoreParams(NamedTuple):
    scale: Scalar
    """The scale, divided by the softcap if there is one."""
    softcap: Scalar
    mask: Tensor4


class LengthFaults(NamedTuple):
    out_of_range: Address
    starts_late: Address
    falls: Address
    """The last two are 0 unless the sequences are packed."""


class Faults(NamedTuple):
    q: LengthFaults
    kv: LengthFaults
    page: Address


class TmaSource(NamedTuple):
    map: TensorMap
    batched: I32
    headed: I32
    """Each of these two is 1, or 0 if one matrix serves the whole axis."""


class Inputs(NamedTuple):
    """What the kernels without TMA read. In a paged cache, the pages stand where the batch would."""

    q: Tensor3
    k: Tensor3
    v: Tensor3
    paged_kv: PagedKV
    head_dim: I32
    head_dim_v: I32


class Output(NamedTuple):
    o: Tensor3
    """The result, or with split-KV the unnormalised partials, each row followed by its row_max and its row_sum."""
    lse: Tensor3
    statistics: Tensor3
    """Each row's row_max and log(row_sum). The address of these or of the lse is 0 if they are not wanted."""
    head_dim_v: I32
    splits: I32
    split_stride: I64


class Redo(NamedTuple):
    """How a bf16x6 kernel hands rows to the plain one."""

    flags: Tensor3
    """For each row of the result, a byte for each split of the keys."""
    largest_score: F32
    """A row whose `row_max` is finite and of a greater magnitude is flagged too."""


class Partials(NamedTuple):
    """What the combine kernel reads."""

    o: Tensor3
    splits: I32
    split_stride: I64
    split_ranges: Address
    """0, or for each set of heads and each sequence, the slot of its first split and its count of splits.

    Slots then stand for the batch in `o`. A count of 1 means that the result is already written.
    """
    heads_in_set: I32


def as_heads(view: View | None) -> Tensor:
    """The `Tensor3` of a view whose first axes are the batch, heads and tokens. An axis of length 1 gets stride 0."""
    address, strides = tensor_of(view, 3)
    return Tensor(address, tuple(stride if view and view.shape[axis] > 1 else 0 for axis, stride in enumerate(strides)))


def as_indices(program: Program, view: View | None, *shape: int) -> Indices:
    """`view`, broadcast to one or two axes."""
    if view is None:
        return Indices(array=tensor_of(None, 2), is_int64=False)
    if view.dtype not in (dtypes.INT32, dtypes.INT64):
        view = copies.contiguous(program, view, dtypes.INT64)
    strides = view.broadcast_to(shape).strides
    return Indices(array=Tensor(view.address, (strides[0], strides[-1])), is_int64=view.dtype == dtypes.INT64)


def as_paged_kv(program: Program, table: View | None, page_size: int, pages: int) -> PagedKV:
    return PagedKV(table=as_indices(program, table, *(table.shape if table else ())), page_size=page_size, pages=pages)
