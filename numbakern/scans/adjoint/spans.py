"""Spans: the runs of tokens between two checkpoints. Each sequence starts a new one.

Each span has a slot in the arrays of checkpoints. A packed sequence's first is `start // span + sequence`, which
leaves a few unused, but needs no table.
"""

from numba import cuda

from numbakern.compiler.language import device, i32
from numbakern.ptx.arithmetic import divide
from numbakern.scans.recurrent.access import Place
from numbakern.scans.recurrent.parameters import Sizes
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import read_cu_seqlens, sequence_bounds


@device
def first_slot(varlen: Varlen, sequence: int, span: int) -> int:
    if varlen.cu_seqlens == 0:
        return i32(sequence * divide(varlen.length + span - 1, span)[0])
    start = read_cu_seqlens(varlen, sequence) if sequence else i32(0)  # so every slot has an owner, even after a fault
    return i32(divide(start, span)[0] + sequence)


@device
def _owner(varlen: Varlen, slot: int, span: int) -> int:
    """The last sequence whose slots start at or before this one."""
    if varlen.cu_seqlens == 0:
        return divide(slot, divide(varlen.length + span - 1, span)[0])[0]
    low, high = i32(0), varlen.sequences
    while high - low > 1:
        middle = i32(low + (high - low >> 1))
        if first_slot(varlen, middle, span) <= slot:
            low = middle
        else:
            high = middle
    return low


@device
def locate_span(varlen: Varlen, sizes: Sizes, span: int) -> tuple[Place, int]:
    """For a grid of slots by heads by slices: the span as a segment, and its slot. An unused one has a length of 0."""
    rest, own_slice = divide(cuda.blockIdx.x, sizes.slices)
    slot, head = divide(rest, sizes.heads)
    sequence = _owner(varlen, slot, span)
    batch, first, total = sequence_bounds(varlen, sequence)
    index = i32(slot - first_slot(varlen, sequence, span))
    skipped = min(index * span, total)
    left, group = i32(total - skipped), divide(head, sizes.heads_in_group)[0]
    start, length = i32(first + skipped), i32(min(span, left))
    return Place(sequence, index, head, group, own_slice, batch, start, length, left, total), slot
