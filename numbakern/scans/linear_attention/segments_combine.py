"""From the summaries of a sequence's segments to the state at which each starts, as `plans` describes:

    h[s + 1] = h[s] @ M[s] + L[s]

A block takes up to 8 rows of one head's state through the segments in order, with a thread for each entry. The steps
depend on one another, so each is kept short: its loads start early, and a dense M's product is split-K, with each row
of threads taking some of M's rows for all the rows of h.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, at, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import divide
from numbakern.scans.linear_attention.access import FLAG, Run, flag_at, in_grid, is_skipped, last_sequence, next_cut
from numbakern.scans.linear_attention.layouts import CombineConfig
from numbakern.scans.linear_attention.problem import Retry, Sizes, StateTensors
from numbakern.scans.linear_attention.recurrence import Phases
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared import SharedMemory


class _Chain(NamedTuple):
    """A thread's entry of the state, and the `cuts` through which it takes it, from number `cut` on."""

    head: int
    row: int
    key: int
    exists: bool
    cut: int
    cuts: int


@device
def _find_cuts(varlen: Varlen, sizes: Sizes, item: int) -> tuple[int, int, int]:
    """The item's sequence, the number of its first cut, and their count.

    Packed, an item is a multiple of `longest_uncut` on the time axis. A sequence that is cut covers one or more, and
    belongs to the first.
    """
    token = i32(item * sizes.longest_uncut)
    sequence = last_sequence(varlen, token, 1, 0) if varlen.cu_seqlens else item
    batch, start, seqlen = sequence_bounds(varlen, sequence)
    owned = (seqlen > sizes.longest_uncut) & ((varlen.cu_seqlens == 0) | (token - start < sizes.longest_uncut))
    return sequence, next_cut(sizes, batch, start), i32(divide(seqlen - 1, sizes.segment_length)[0] if owned else 0)


def build(config: CombineConfig) -> Any:
    real, dense, rotates, rows = config.dtype.type, config.dense, config.rotates, config.rows
    smem, columns = SharedMemory(config.shared), config.columns
    size, phases, entry = config.dtype.itemsize, Phases(config.dtype), Run(config.dtype)
    depth = (64 if dense else 16 if rotates else 32) // size
    """The loads that are in flight together: of M's rows if it is dense, and otherwise of segments."""
    batch, shared_column = Run(config.dtype, depth // 2 if dense else depth), Elements(config.dtype, rows, "shared")

    @device
    def fetch(factors: Registers, matrix: Tensor4, sizes: Sizes, chain: _Chain, step: int, first: int) -> None:
        """The thread's column of M, from row `first` on."""
        address = at(matrix, i32(chain.cut + step), chain.head, i32(sizes.dim_v + first), chain.key)
        exists = (chain.key < sizes.dim_k) & (step < chain.cuts)
        batch.load(factors, address, matrix.strides[2], i32(sizes.dim_k - first if exists else 0))

    @device
    def transform(h: float, factors: Registers, matrix: Tensor4, sizes: Sizes, chain: _Chain, step: int) -> float:
        """The thread's entry of h @ M. `factors` has its first entries of M, and gets those of the next."""
        acc, others = registers(rows, real), registers(rows, real)
        group = i32(cuda.threadIdx.y)
        shared_column.write(smem.h() + (chain.key * rows + group) * size, h)
        cuda.syncthreads()
        fill(acc, rows, real(0))
        first = i32(group * depth)
        while first < columns:
            more = first + rows * depth < columns
            following = i32(first + rows * depth if more else group * depth)
            for half in unrolled(2):  # each is loaded anew as soon as it is used
                used = part(factors, half * (depth // 2))
                for i in unrolled(depth // 2):
                    shared_column.load(others, smem.h() + (first + half * (depth // 2) + i) * shared_column.nbytes)
                    for r in unrolled(rows):
                        acc[r] += others[r] * used[i]
                fetch(used, matrix, sizes, chain, i32(step + (not more)), i32(following + half * (depth // 2)))
            first = i32(first + rows * depth)
        for r in unrolled(rows):
            shared_column.write(smem.partials(group) + (r * columns + chain.key) * size, acc[r])
        cuda.syncthreads()
        h = real(0)
        for other in unrolled(rows):
            h += shared_column.read(smem.partials(other) + (group * columns + chain.key) * size)
        return h

    @device
    def chain_dense(summaries: Tensor4, starts: Tensor4, sizes: Sizes, chain: _Chain) -> None:
        h, factors = real(0), registers(depth, real)
        for half in unrolled(2):
            first = half * (depth // 2)
            fetch(part(factors, first), summaries, sizes, chain, i32(1), i32(cuda.threadIdx.y * depth + first))
        for step in range(chain.cuts):
            cut = i32(chain.cut + step)
            local = entry.read(at(summaries, cut, chain.head, chain.row, chain.key), chain.exists)
            h = (transform(h, factors, summaries, sizes, chain, i32(step)) if step else real(0)) + local
            h = h if chain.exists else real(0)
            if chain.exists:
                entry.access.write(at(starts, cut, chain.head, chain.row, chain.key), h)

    @device
    def chain_diagonal(summaries: StateTensors, starts: StateTensors, sizes: Sizes, chain: _Chain) -> None:
        local, factors = registers(depth, real), registers(depth, real)
        partners, angles = registers(depth, real), registers(depth, real)
        matrix, head, row, key = summaries.matrix, chain.head, chain.row, chain.key
        h, phase, pair, first = real(0), real(0), i32(key >> 1), i32(0)
        while first < chain.cuts and key < sizes.dim_k:
            cut, left, stride = i32(chain.cut + first), i32(chain.cuts - first), matrix.strides[0]
            steps, rotated = i32(left if chain.exists else 0), pair < sizes.pairs
            batch.load(local, at(matrix, cut, head, row, key), stride, steps)
            batch.load(factors, at(matrix, cut, head, sizes.dim_v, key), stride, steps)
            if rotates:
                batch.load(partners, at(matrix, cut, head, row, i32(key ^ 1)), stride, i32(steps * rotated))
                batch.load(
                    angles, at(summaries.phase, cut, head, 0, pair), summaries.phase.strides[0], i32(left * rotated)
                )
            for i in unrolled(depth):
                # A later summary began from a phase of 0, so its keys are rotated on to where the phase really stood.
                if rotates:  # noqa: SIM102 (the outer test is folded away)
                    if rotated:
                        local[i] = phases.rotate(local[i], partners[i], -phase if key & 1 else phase)[0]
                        phase = phases.wrap(phase + angles[i])
                        if row == 0 and key & 1 == 0 and i < left:
                            entry.access.write(at(starts.phase, i32(cut + i), head, 0, pair), phase)
                h = local[i] = h * factors[i] + local[i] if first + i else local[i]
            batch.store(at(starts.matrix, cut, head, row, key), starts.matrix.strides[0], steps, local)
            first = i32(first + depth)

    @cuda.jit(launch_bounds=(rows * columns, 1))
    def segments_combine(
        summaries: StateTensors, starts: StateTensors, varlen: Varlen, sizes: Sizes, retry: Retry
    ) -> None:
        item, head, tile = in_grid(sizes)
        sequence, cut, count = _find_cuts(varlen, sizes, item)
        if count == 0:
            return
        row, key = i32(tile * rows + cuda.threadIdx.y), i32(cuda.threadIdx.x)
        index = i32(key if row == 0 else retry.failed.per_head)
        while index < retry.failed.per_head:  # clear the flags that the last pass's segments share
            FLAG.write(flag_at(retry.failed, sizes.heads, sequence, head, index), 0)
            index = i32(index + cuda.blockDim.x)
        if is_skipped(retry.only, sizes.heads, sequence, head):
            return

        # The first summary began from the initial state, so it is the second segment's start already.
        chain = _Chain(head, row, key, (row < sizes.dim_v) & (key < sizes.dim_k), cut, count)
        if dense:
            chain_dense(summaries.matrix, starts.matrix, sizes, chain)
        else:
            chain_diagonal(summaries, starts, sizes, chain)

    return segments_combine
