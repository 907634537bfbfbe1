"""The parameters that attention's kernels share, and their making from views. Nothing here imports Numba.

A `Tensor3` is (batch, heads, tokens), of whole rows.
"""

from typing import Any, NamedTuple

import numpy as np

from numbakern.attention.checks import Faults
from numbakern.attention.kv_scales import KVScale
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import (
    F32,
    I32,
    I64,
    Address,
    Scalar,
    Tensor,
    Tensor1,
    Tensor2,
    Tensor3,
    Tensor4,
    TensorMap,
    as_scalar,
)

LONGEST = 2**29
"""The limit on a sequence's tokens, so that sums of positions and windows fit in 32 bits."""
BOX_COLUMNS = 64
"""The elements of a half type in one 128-byte row of a TMA box."""
ROW_THREADS = 16
"""The threads of a SIMT kernel that share rows."""
PARTIAL_EXTRAS = 4
"""The columns that follow the values in a split's row: its row_max, its row_sum, and padding."""
COMBINE_THREADS = 256
LARGEST_SPLIT_SCORE = 128.0
"""Ahead of a backward pass, a float32 row whose `row_max` has a greater magnitude is computed on ordinary cores.

The backward pass must do the same, since a unit in the last place of a huge score is a large factor in its p. Below
this, the two passes need only agree to within rounding, so each may choose its own kernel.
"""
LARGE_PRODUCT = {dtypes.FLOAT32: 2.0**112, dtypes.FLOAT64: 2.0**1000}
"""For each accumulator, the bound on the terms of a q · k under which their sum cannot overflow."""


class Indices(NamedTuple):
    """A vector or a matrix of lengths, pages or positions. Its address is 0 if it was not given."""

    array: Tensor2
    is_int64: I32


class PagedKV(NamedTuple):
    table: Indices
    page_size: I32
    pages: I32


class BlockLists(NamedTuple):
    """For each work tile, the blocks that a mask does not hide wholly. `classify_plans.py` describes the table."""

    table: Tensor3
    heads_first: I32
    """Whether tiles are scheduled head by head, so that the sequences which share a head's mask find it in L2."""


class SeqlenInfo(NamedTuple):
    batch: I32
    seqlen_q: I32
    seqlen_k: I32
    """These two are the room for each sequence, or for all of them if they are packed."""
    q_lengths: Indices
    kv_lengths: Indices
    """If the sequences are packed, these two are `cu_seqlens`. Keys in pages are never packed."""
    group: I32
    """The query heads for each KV head."""
    window_left: I32
    window_right: I32
    """The keys that a query sees on each side of its own position. A causal mask has 0 on the right."""
    lists: BlockLists = BlockLists(table=tensor_of(None, 3), heads_first=False)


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


class TmaSource(NamedTuple):
    map: TensorMap
    batched: I32
    headed: I32
    """Each of these two is 1, or 0 if one matrix serves the whole axis."""


NO_TMA = TmaSource._make((None, False, False))


class Inputs(NamedTuple):
    """What the kernels read without TMA. In a paged cache, the pages stand where the batch would."""

    q: Tensor3
    k: Tensor3
    v: Tensor3
    paged_kv: PagedKV
    head_dim: I32
    head_dim_v: I32
    k_scale: KVScale
    v_scale: KVScale


class Output(NamedTuple):
    o: Tensor3
    """The result, or with split-KV the unnormalised partials, each row followed by its row_max and its row_sum."""
    lse: Tensor3
    statistics: Tensor3
    """Each row's row_max and log(row_sum). The address of these or of the lse is 0 if they are not wanted."""
    head_dim_v: I32
    splits: I32
    split_stride: I64
    sinks: Tensor1


class SplitKVArguments(NamedTuple):
    """What every kernel with pack-GQA tiles and split-KV takes."""

    inputs: Inputs
    out: Output
    params: ScoreParams
    seqlens: SeqlenInfo
    schedule: Schedule
    faults: Faults
    final: Output
    """The call's own result. Without split-KV, so is `out`."""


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


def mappable(program: Program, view: View, dtype: DType) -> View:
    """`view`, or a copy of it, that TMA can load as `dtype`."""
    fits = view.mappable and view.dtype == dtype and view.distinct().shape[2:] == view.shape[2:]
    return view if fits else copies.repack(program, view, dtype)


def tma_source(view: View, rows: int, heads: int = 1, swizzle: int = 128) -> TmaSource:
    """For boxes of `heads` by `rows`, each of `swizzle` bytes."""
    batched, headed = (extent > 1 for extent in view.distinct().shape[:2])
    box = 1, heads, rows, swizzle // view.itemsize
    return TmaSource(map=view.tensor_map(box, swizzle), batched=batched, headed=headed)


def accumulator_scalar(dtype: DType, value: float) -> Any:
    """A `Scalar` of the type that `dtype` is computed in."""
    with np.errstate(over="ignore"):
        return as_scalar(np.array(value, dtypes.computed_as(dtype)).tobytes())
