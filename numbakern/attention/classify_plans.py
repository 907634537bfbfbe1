"""Planning the classification of a mask's tiles, which gives each work tile a list of the blocks that it must visit.

A *strip* is the part of the mask that one work tile meets: a few rows, which are queries or keys, by all the columns.
Its row of the table holds, as int32:

| From | Holds |
|---|---|
| `SCHEDULED` | The strip that is scheduled in this row's place, and the length of that one's list |
| `COUNT` | The length of its own list |
| `ENTRIES` | Two for each block on the list: its first column plus `PARTIAL`, and how many earlier strips visit it |

The list ends with a block beyond every sequence, which may be loaded like any other.
"""

from typing import TYPE_CHECKING, NamedTuple

from numbakern.attention.params import BlockLists, SeqlenInfo
from numbakern.attention.problem import Operands, Problem
from numbakern.base.dtypes import INT32, UINT8
from numbakern.base.hardware import KIB
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.parameters import I32, Arguments, Tensor4

if TYPE_CHECKING:
    import numbakern.attention.classify

SCHEDULED, COUNT, ENTRIES, ENTRY_BYTES = 0, 8, 16, 8
"""Offsets in a row of the table, in bytes."""
PARTIAL = 1
"""The bit of an entry that says that the mask must be read."""
MOST_WARPS = 32
_CLASSIFYING_WARPS = 8
_FEW_TILES, _FEW_BYTES = 128, 128 * KIB
"""One block classifies so much of a mask in less time than a second launch would take."""

_CLASSIFY = KernelRef("attention_classify_mask", lambda: numbakern.attention.classify.build)


class Tiling(NamedTuple):
    """How a kernel cuts the scores into strips of `block_m` rows, and those into blocks of `block_n` columns."""

    block_m: I32
    block_n: I32
    heads: I32 = 1
    """The query heads that share a strip."""
    pack_gqa: I32 = 1
    """A strip's rows for each token."""
    keys_are_rows: I32 = False
    in_order: I32 = False
    """Whether strips keep their order, and count the earlier ones that visit each block. If not, long ones go first."""


class MaskLayout(NamedTuple):
    """A mask with each broadcast axis cut to one entry."""

    array: Tensor4
    heads: I32
    queries: I32
    keys: I32
    vectors: I32
    """The aligned vectors that can overlap one query's entries in a tile."""


class Kinds(NamedTuple):
    """A byte for each tile: (batch, heads, strips, blocks), with axes of one entry where the mask is broadcast."""

    array: Tensor4
    strips: I32
    blocks: I32


class Job(NamedTuple):
    """What one launch does, for each of a batch of `heads` sets of strips."""

    heads: I32
    classifiers: I32
    """The thread blocks that classify each set's tiles, if any do."""
    strips: I32
    """The strips to list, or 0."""
    blocks: I32


def with_lists(
    program: Program, problem: Problem, operands: Operands, seqlens: SeqlenInfo, tiling: Tiling, counter: int = 0
) -> SeqlenInfo:
    """`seqlens`, with the lists of a call that has a mask. The launch that makes them also clears `counter`, if any."""
    if operands.mask is None:
        return seqlens
    mask, step = operands.mask.distinct(), -1 if tiling.keys_are_rows else 1
    rows, columns = (problem.seqlen_q, problem.seqlen_k)[::step]
    heads, strips = problem.heads // tiling.heads, ceil_div(rows * tiling.pack_gqa, tiling.block_m)
    whole = problem.batch, heads, strips, ceil_div(columns, tiling.block_n)
    varies = [extent > 1 for extent in (*mask.shape[:2], *mask.shape[2:][::step])]
    distinct = [extent if own else 1 for extent, own in zip(whole, varies, strict=True)]
    sets = problem.batch if problem.ragged else distinct[0], distinct[1]
    strip_heads = min(tiling.heads, mask.shape[1])
    set_bytes = strip_heads * mask.shape[2] * mask.shape[3] * mask.itemsize
    at_once = distinct[2] * distinct[3] <= _FEW_TILES and set_bytes <= _FEW_BYTES
    kinds = program.scratch((*(sets if at_once else distinct[:2]), *distinct[2:]), UINT8)
    table = program.scratch((*sets, strips, (ENTRIES + ENTRY_BYTES * (whole[3] + 1)) // INT32.itemsize), INT32)
    lists = BlockLists(
        table=table.broadcast_to((*whole[:2], *table.shape[2:])).tensor(3), heads_first=varies[1] and not varies[0]
    )
    seqlens = seqlens._replace(lists=lists)
    tile_bytes = min((tiling.block_n, tiling.block_m)[tiling.keys_are_rows], mask.shape[3]) * mask.itemsize
    vectors = ceil_div(tile_bytes, VECTOR_BYTES) + (
        mask.row_alignment() < VECTOR_BYTES or tile_bytes % VECTOR_BYTES > 0
    )
    shared = {
        "mask": MaskLayout._make((operands.score_params().mask, *mask.shape[1:], vectors)),
        "kinds": Kinds(array=kinds.broadcast_to(whole).tensor(), strips=distinct[2], blocks=distinct[3]),
        "tiling": tiling,
        "seqlens": seqlens,
        "paged_kv": problem.paged_kv(program, operands),
        "faults": problem.faults(program),
        "counter": counter,
    }

    def launch(batch: int, job: Job, warps: int) -> None:
        grid = batch * job.heads * max(job.classifiers, 1)
        program.launch(
            _CLASSIFY, mask.dtype, Arguments(job=job, **shared), grid=grid, block=32 * min(warps, MOST_WARPS)
        )

    if not at_once:
        classifiers = ceil_div(distinct[2] * distinct[3], _CLASSIFYING_WARPS)
        launch(distinct[0], Job(heads=distinct[1], classifiers=classifiers, strips=0, blocks=0), _CLASSIFYING_WARPS)
    launch(sets[0], Job(heads=sets[1], classifiers=at_once, strips=strips, blocks=whole[3]), strips * whole[3])
    return seqlens
