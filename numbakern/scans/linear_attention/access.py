"""Which tokens a block works on, how it reads and writes tensors with ragged edges, and the flags for a retry."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, vote_any
from numbakern.scans.linear_attention.problem import ABSENT, Flags, Sizes
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import read_cu_seqlens, sequence_bounds
from numbakern.tiles.elements import Elements, fill

FLAG = Elements(dtypes.INT32)


class Block(NamedTuple):
    """A block's coordinates. It has one tile of the state of one head, over one segment of one sequence."""

    sequence: int
    segment: int
    head: int
    group: int
    """The head of q and k."""
    tile: int
    batch: int
    start: int
    length: int
    remaining: int
    """The tokens from the start of the segment to the end of the sequence."""
    seqlen: int


@device
def in_grid(sizes: Sizes) -> tuple[int, int, int]:
    """The block's item, head and tile, in a grid of items by heads by tiles."""
    rest, tile = divide(cuda.blockIdx.x, sizes.tiles)
    item, head = divide(rest, sizes.heads)
    return item, head, tile


@device
def find_sequence(varlen: Varlen, sizes: Sizes) -> Block:
    """Find the block in a grid whose items are whole sequences."""
    sequence, head, tile = in_grid(sizes)
    (batch, start, seqlen), group = sequence_bounds(varlen, sequence), divide(head, sizes.heads_in_group)[0]
    return Block(sequence, i32(0), head, group, tile, batch, start, seqlen, seqlen, seqlen)


@device
def last_sequence(varlen: Varlen, index: int, interval: int, step: int) -> int:
    """The last packed sequence for which `start // interval + step * sequence` is at most `index`."""
    low, high = i32(0), varlen.sequences
    while high - low > 1:
        middle = i32(low + (high - low >> 1))
        if i32(divide(read_cu_seqlens(varlen, middle), interval)[0] + step * middle) <= index:
            low = middle
        else:
            high = middle
    return low


# A long sequence is cut every `segment_length` tokens from its start. Two cuts in a row of the batch are at least that
# far apart, so a cut's place on the time axis gives it a number of its own, with no table. Some numbers stay unused.


@device
def next_cut(sizes: Sizes, batch: int, start: int) -> int:
    """The number of the cut that ends the segment which begins at token `start`."""
    return i32(batch * (sizes.segments - 1) + divide(start, sizes.segment_length)[0])


@device
def find_segment(varlen: Varlen, sizes: Sizes, summary: bool) -> Block:
    """Find the block in a grid whose items are the segment after each cut, and then the first of each sequence.

    Those of a `summary` are the segment before each cut. For a number that no cut has, the length is -1.
    """
    (item, head, tile), most = in_grid(sizes), sizes.segment_length
    cuts = i32((sizes.segments - 1) * (1 if varlen.cu_seqlens else varlen.sequences))
    sequence, index = i32(item - cuts), i32(0)
    if item < cuts:
        sequence, index = divide(item, sizes.segments - 1)
        if varlen.cu_seqlens:
            sequence = last_sequence(varlen, index, most, 0)
    batch, first, seqlen = sequence_bounds(varlen, sequence)
    segment, is_cut, exists = i32(0), seqlen > sizes.longest_uncut, True
    if item < cuts:
        before = i32(index - divide(first, most)[0])
        segment, exists = i32(before + (not summary)), is_cut & (before >= 0) & (i32((before + 1) * most) < seqlen)
    remaining, group = i32(seqlen - segment * most), divide(head, sizes.heads_in_group)[0]
    length = i32((min(most, remaining) if is_cut else seqlen) if exists else -1)
    return Block(sequence, segment, head, group, tile, batch, i32(first + segment * most), length, remaining, seqlen)


@device
def at_token(tensor: Tensor4, block: Block, token: int, head: int, column: int) -> int:
    """The address of an element, with `token` counted from the start of the segment."""
    return at(tensor, block.batch, block.start, head, column) + token * tensor.strides[1]


@dataclass(frozen=True)
class Run(Static):
    """`count` elements, `stride` bytes apart, of which the first `valid` exist. The rest read as 0.

    A `vector` is contiguous and aligned, and exists wholly or not at all. Of the dtype `ABSENT` nothing exists.
    """

    dtype: DType
    count: int = 1
    vector: bool = False

    @property
    def present(self) -> bool:
        return self.dtype != ABSENT

    @property
    def access(self) -> Elements:
        """The elements that one load or store moves."""
        return Elements(self.dtype if self.present else dtypes.FLOAT32, self.count if self.vector else 1)

    @property
    def accesses(self) -> int:
        return 1 if self.vector else self.count

    @property
    def words(self) -> int:
        return self.accesses * self.access.words

    @device
    def fetch(self, words: Registers, address: int, stride: int, valid: int) -> None:
        fill(words, self.words, 0)
        if self.present:
            for i in unrolled(self.accesses):
                if i < valid:
                    self.access.fetch(part(words, i * self.access.words), address + i * stride)

    @device
    def load(self, values: Registers, address: int, stride: int, valid: int) -> None:
        words = registers(self.words, u32)
        self.fetch(words, address, stride, valid)
        for i in unrolled(self.accesses):
            self.access.unpack(part(values, i), part(words, i * self.access.words))

    @device
    def store(self, address: int, stride: int, valid: int, values: Registers) -> None:
        for i in unrolled(self.accesses):
            if i < valid:
                self.access.store(address + i * stride, part(values, i))

    @device
    def value_of(self, words: Registers) -> Any:
        """The single element that `fetch` gave."""
        values = registers(1, self.access.value)
        self.access.unpack(values, words)
        return values[0]

    @device
    def read(self, address: int, valid: bool) -> Any:
        """The value of a single element."""
        words = registers(self.words, u32)
        self.fetch(words, address, 0, i32(valid))
        return self.value_of(words)


# The backward pass has a checkpoint for each interval of tokens, and each sequence starts a new interval.


@device
def first_checkpoint(varlen: Varlen, sequence: int, interval: int) -> int:
    """A packed sequence's is `start // interval + sequence`, which leaves a few unused, but needs no table."""
    if varlen.cu_seqlens == 0:
        return i32(sequence * divide(varlen.length + interval - 1, interval)[0])
    # The first starts at 0 even after a fault, so that every checkpoint has an owner.
    start = read_cu_seqlens(varlen, sequence) if sequence else i32(0)
    return i32(divide(start, interval)[0] + sequence)


@device
def _owner(varlen: Varlen, checkpoint: int, interval: int) -> int:
    """The last sequence whose checkpoints start at or before this one."""
    if varlen.cu_seqlens == 0:
        return divide(checkpoint, divide(varlen.length + interval - 1, interval)[0])[0]
    return last_sequence(varlen, checkpoint, interval, 1)


@device
def find_interval(varlen: Varlen, sizes: Sizes, interval: int) -> tuple[Block, int]:
    """In a grid of checkpoints by heads by tiles: the interval as a segment, and its checkpoint. It may be empty."""
    checkpoint, head, tile = in_grid(sizes)
    sequence = _owner(varlen, checkpoint, interval)
    batch, first, seqlen = sequence_bounds(varlen, sequence)
    index = i32(checkpoint - first_checkpoint(varlen, sequence, interval))
    skipped = min(index * interval, seqlen)
    remaining, group = i32(seqlen - skipped), divide(head, sizes.heads_in_group)[0]
    start, length = i32(first + skipped), i32(min(interval, remaining))
    return Block(sequence, index, head, group, tile, batch, start, length, remaining, seqlen), checkpoint


# A fast pass that leaves an infinity or a NaN sets a flag, which asks for that head to be run again. `plans` says why.


@device
def not_finite(values: Registers, count: int) -> bool:
    """Whether their sum is infinite or NaN, which is quicker to test than each."""
    checksum = values[0]
    for i in unrolled(count - 1):
        checksum += values[i + 1]
    return not math.isfinite(checksum)


@device
def flag_at(flags: Flags, heads: int, sequence: int, head: int, index: int) -> int:
    return flags.address + ((i64(sequence) * heads + head) * flags.per_head + index) * FLAG.size


@device
def _warp_flag(flags: Flags, sizes: Sizes, block: Block) -> int:
    index = block.tile * (cuda.blockDim.x >> 5) + (cuda.threadIdx.x >> 5)
    return flag_at(flags, sizes.heads, block.sequence, block.head, index)


@device
def clear_flag(flags: Flags, sizes: Sizes, block: Block) -> None:
    """Every warp of a forward pass starts with this. Where its sequence is cut, `segments_combine` has done it."""
    if flags.address and block.length == block.seqlen and lane() == 0:
        FLAG.write(_warp_flag(flags, sizes, block), 0)
    syncwarp()


@device
def set_flag(flags: Flags, sizes: Sizes, block: Block) -> None:
    if flags.address:
        FLAG.write(_warp_flag(flags, sizes, block), 1)


@device
def is_skipped(only: Flags, heads: int, sequence: int, head: int) -> bool:
    """Whether a retry leaves this head alone. The whole warp takes part."""
    if only.address == 0:
        return False
    index, found = lane(), i32(0)
    while index < only.per_head:
        index, found = i32(index + LANES), i32(found | FLAG.read(flag_at(only, heads, sequence, head, index)))
    return not vote_any(found != 0)


@device
def flag_head(flags: Flags, heads: int, sequence: int, head: int) -> None:
    """In the backward pass a head has one flag, which all the kernels share."""
    FLAG.write(flag_at(flags, heads, sequence, head, 0), 1)
