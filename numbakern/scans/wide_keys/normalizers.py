"""`rwkv8`'s two normalisations, forward and backward. They do not depend on v, so they are folded into w:

    w = q / (Σq + eps) / (n + eps),    and then n = d n + q

Each direction has two kernels. The first sums rows of keys, with a warp or a block for each row. The second scans n
along time, as a reduce-then-scan within a block: a lane takes one key, and a warp a segment of time. Its shared memory
is the threads' summaries of their segments.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import F64, I32, I64, Address, Tensor2
from numbakern.ptx.arithmetic import divide, divide_wide, mad_wide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.varlen import TokenTensor, Varlen
from numbakern.scans.varlen_device import Column, sequence_bounds, token_at
from numbakern.scans.wide_keys.plans import BWD_MOST_THREADS, MOST_THREADS, UNROLL, RowSumsTraits, summaries_layout
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory


def build_row_sums(traits: RowSumsTraits) -> Any:
    """`1 / (Σq + eps)` for each token and head, and in the backward pass also `delta = Σ dw w`."""
    qs, scalars, real, size = Elements(traits.q), Elements(traits.working), traits.working.type, traits.working.itemsize
    row_threads, threads, backward = traits.row_threads, traits.threads, traits.backward
    smem, reduction = SharedMemory(traits.layout), Reduction(add, traits.working, row_threads)

    @cuda.jit(launch_bounds=(threads, 1) if backward else threads)
    def row_sums(
        sums: Address,
        q: TokenTensor,
        w: Address,
        dw: Address,
        rows: I64,
        length: I32,
        heads: I32,
        head_dim: I32,
        eps: F64,
    ) -> None:
        row, key = divide_wide(cuda.blockIdx.x * threads + cuda.threadIdx.x, row_threads)
        writes, row = key == 0 and row < rows, min(row, rows - 1)
        rest, head = divide_wide(row, heads)
        batch, token = divide_wide(rest, length)
        q_at, row_sum, delta, values = token_at(q, batch, token, head, 0), real(0), real(0), registers(3 * UNROLL, real)
        while key < head_dim:
            for i in unrolled(UNROLL):
                clamped = min(key + i * row_threads, head_dim - 1)
                values[3 * i], offset = qs.read(q_at + clamped * q.channel_stride), (row * head_dim + clamped) * size
                if backward:
                    values[3 * i + 1], values[3 * i + 2] = scalars.read(w + offset), scalars.read(dw + offset)
            for i in unrolled(UNROLL):
                if key + i * row_threads < head_dim:
                    row_sum += values[3 * i]
                    if backward:
                        delta += values[3 * i + 1] * values[3 * i + 2]
            key += UNROLL * row_threads
        row_sum = reduction.in_block(row_sum, smem.warp_sums(0))
        if backward:
            delta = reduction.in_block(delta, smem.warp_sums(1))
        if writes:
            scalars.write(sums + (1 + backward) * row * size, real(1) / (row_sum + real(eps)))
            if backward:
                scalars.write(sums + (2 * row + 1) * size, delta)

    return row_sums


def build_row_sums_bwd(traits: RowSumsTraits) -> Any:
    """The same, under an id of its own in profiles."""
    return build_row_sums(traits)


class Segment(NamedTuple):
    """A lane's key, and its warp's tokens from `first` to `end`, of a sequence of `length`."""

    sequence: int
    head: int
    key: int
    active: bool
    length: int
    tokens: int
    """The length of each segment but the last."""
    first: int
    end: int
    q_at: int
    first_row: int
    """The index of the sequence's first token, in an array of (B, T, H)."""
    state: int
    """The key's index in a state."""


@device
def _find_segment(varlen: Varlen, q: TokenTensor, heads: int, head_dim: int) -> Segment:
    batch_head, tile_k = divide(cuda.blockIdx.x, divide(head_dim + LANES - 1, LANES)[0])
    sequence, head = divide(batch_head, heads)
    active, key = tile_k * LANES + lane() < head_dim, min(tile_k * LANES + lane(), head_dim - 1)
    (batch, start, length), segments = sequence_bounds(varlen, sequence), _warps()
    tokens = divide(length + segments - 1, segments)[0]
    first, end = i32(min(warp() * tokens, length)), i32(min((warp() + 1) * tokens, length))
    q_at, first_row = token_at(q, batch, start, head, key), (i64(batch) * varlen.length + start) * heads + head
    state = i64(batch_head) * head_dim + key
    return Segment(sequence, head, key, active, length, tokens, first, end, q_at, first_row, state)


_warps = device(lambda: divide(cuda.blockDim.x, LANES)[0])


def build(traits: tuple[DType, DType]) -> Any:
    qs, working, powers = Column(traits[0], UNROLL, 1), traits[1], Powers(traits[1])
    real, size, scalars, shared = working.type, working.itemsize, Elements(working), Elements(working, 1, "shared")
    smem = SharedMemory(summaries_layout(working, False))

    @cuda.jit(launch_bounds=MOST_THREADS)
    def normalize(
        w: Address,
        scales: Address,
        q: TokenTensor,
        decay: Address,
        initial: Address,
        final: Address,
        varlen: Varlen,
        heads: I32,
        head_dim: I32,
        eps: F64,
    ) -> None:
        _, head, key, active, length, segment_length, first, end, q_at, first_row, state = _find_segment(
            varlen, q, heads, head_dim
        )
        segment, own, d = warp(), lane() * size, scalars.read(decay + (head * head_dim + key) * size)
        words, factors = registers(qs.words, u32), registers(UNROLL, real)
        fill(words, qs.words, 0)

        # Reduce: what the segment adds to n, for the warps after it
        n, token = real(0), first
        while token < end and end < length:
            qs.fetch(words, q_at, q.token_stride, token, i32(end - 1))
            for i in unrolled(UNROLL):
                n = d * n + real(qs.value(words, i)) if token + i < end else n
            token = i32(token + UNROLL)
        shared.write(smem.n(segment) + own, n)
        cuda.syncthreads()

        # Scan: n at the segment's start, and then each token's w
        n, segment_decay = scalars.read(initial + state * size) if initial else real(0), powers.of(d, segment_length)
        for earlier in range(segment):
            n = times(n, segment_decay) + shared.read(smem.n(earlier) + own)
        token = first
        while token < end:
            qs.fetch(words, q_at, q.token_stride, token, i32(end - 1))
            for i in unrolled(UNROLL):
                factors[i] = scalars.read(scales + (first_row + min(token + i, end - 1) * heads) * size)
            for i in unrolled(UNROLL):
                if active and token + i < end:
                    value, index = real(qs.value(words, i)), (first_row + (token + i) * heads) * head_dim + key
                    scalars.write(w + index * size, value * factors[i] / (n + real(eps)))
                    n = d * n + value
            token = i32(token + UNROLL)
        if final and active and end == length and (first < length or segment == 0):
            scalars.write(final + state * size, n)

    return normalize


def build_bwd(working: DType) -> Any:
    """From dw to the gradients of q, the decay and n. It walks forward with n and σ = ∂n/∂d, and back with dn.

    On the way forward it leaves in `dw` what each token adds to dn, so that n is never stored. `dq` starts as dk.
    """
    scalars, pairs, shared = Elements(working), Elements(working, 2), Elements(working, 1, "shared")
    real, size, unroll, powers = working.type, working.itemsize, UNROLL * 4 // working.itemsize, Powers(working)
    smem = SharedMemory(summaries_layout(working, True))

    @cuda.jit(launch_bounds=(BWD_MOST_THREADS, 1))
    def normalize_bwd(
        dq: Address,
        dw: Address,
        sums: Address,
        q: TokenTensor,
        decay: Address,
        initial: Address,
        dfinal: Address,
        dinitial: Address,
        varlen: Varlen,
        ddecay: Tensor2,
        heads: I32,
        head_dim: I32,
        eps: F64,
    ) -> None:
        sequence, head, key, active, length, segment_length, first, end, q_at, first_row, state = _find_segment(
            varlen, q, heads, head_dim
        )
        segments, segment, own = _warps(), warp(), lane() * size
        d = scalars.read(decay + (head * head_dim + key) * size)
        base, pitch = (first_row * head_dim + key) * size, i64(heads) * head_dim * size
        qs, dws, dqs = registers(unroll, real), registers(unroll, real), registers(unroll, real)
        rows = registers(2 * unroll, real)

        # n and σ at the segment's start
        n, sigma, token = real(0), real(0), first
        while token < end and segment + 1 < segments:
            for i in unrolled(unroll):
                qs[i] = scalars.read(mad_wide(q_at, min(token + i, end - 1), q.token_stride))
            for i in unrolled(unroll):
                if token + i < end:
                    n, sigma = d * n + qs[i], d * sigma + n
            token = i32(token + unroll)
        shared.write(smem.n(segment) + own, n)
        shared.write(smem.sigma(segment) + own, sigma)
        cuda.syncthreads()
        n, sigma = scalars.read(initial + state * size) if initial else real(0), real(0)
        for other in range(segment):
            tokens = min(length - other * segment_length, segment_length)
            if tokens > 0:
                short = powers.of(d, tokens - 1)
                n, sigma = times(d * n, short), times(d * sigma + real(tokens) * n, short)
            n += shared.read(smem.n(other) + own)
            sigma += shared.read(smem.sigma(other) + own)

        # Forward: dq through the token's own w, and its term of dn
        dd, added, power, token = real(0), real(0), real(1), first
        while token < end and active:
            for i in unrolled(unroll):
                t = min(token + i, end - 1)
                qs[i] = scalars.read(mad_wide(q_at, t, q.token_stride))
                dws[i], dqs[i] = scalars.read(dw + base + t * pitch), scalars.read(dq + base + t * pitch)
                pairs.load(part(rows, 2 * i), sums + (first_row + t * heads) * pairs.nbytes)
            for i in unrolled(unroll):
                if token + i < end:
                    inverse, offset = real(1) / (n + real(eps)), base + (token + i) * pitch
                    direct = dws[i] * inverse * rows[2 * i]
                    dn_t = -direct * qs[i] * inverse
                    scalars.write(dq + offset, dqs[i] + direct - rows[2 * i] * rows[2 * i + 1])
                    scalars.write(dw + offset, dn_t)
                    dd, added, power = dd + dn_t * sigma, added + dn_t * power if dn_t else added, power * d
                    n, sigma = d * n + qs[i], d * sigma + n
            token = i32(token + unroll)
        dn = scalars.read(dfinal + state * size) if dfinal else real(0)
        shared.write(smem.dn(segment) + own, added)
        cuda.syncthreads()
        shared.write(smem.n(segment) + own, dd + dn * sigma if segment + 1 == segments else dd)

        # Back: dn at the segment's end, and then dq through n
        for other in range(segments - 1, segment, -1):
            dn = times(dn, powers.of(d, max(min(length - other * segment_length, segment_length), 0)))
            dn += shared.read(smem.dn(other) + own)
        token = i32(end - 1)
        while token >= first and active:
            for i in unrolled(unroll):
                offset = base + max(token - i, first) * pitch
                dws[i], dqs[i] = scalars.read(dw + offset), scalars.read(dq + offset)
            for i in unrolled(unroll):
                if token - i >= first:
                    scalars.write(dq + base + (token - i) * pitch, dqs[i] + dn)
                    dn = d * dn + dws[i]
            token = i32(token - unroll)

        # The first warp sums the decay's gradient over the segments, and has the initial state's
        cuda.syncthreads()
        if segment == 0 and active:
            dd = real(0)
            for other in range(segments):
                dd += shared.read(smem.n(other) + own)
            if ddecay.address:
                scalars.write(at(ddecay, head, sequence) + key * size, dd)
            if dinitial:
                scalars.write(dinitial + state * size, dn)

    return normalize_bwd
