"""From the gradient of `rwkv8`'s readers, `w = q / (Σq + eps) / (n + eps)`, to those of q, the decay and n."""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import i32, i64, part, registers, shared_memory, unrolled
from numbakern.compiler.parameters import F64, I32, I64, Address
from numbakern.ptx.arithmetic import divide, divide_wide, mad_wide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.scans.wide.backward.plans.common import BATCH, MOST_THREADS, RowsConfig
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add


def build_totals(config: RowsConfig) -> Any:
    """`1 / (Σq + eps)` and `Σ dw w`, for each token and head."""
    numbers, real, size = Elements(config.working), config.working.type, config.working.itemsize
    sharing, reduction = config.sharing, Reduction(add, config.working, config.sharing)

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def reader_totals(
        totals: Address,
        q: TokenTensor,
        w: Address,
        dw: Address,
        rows: I64,
        length: I32,
        heads: I32,
        keys: I32,
        eps: F64,
    ) -> None:
        row, key = divide_wide(cuda.blockIdx.x * MOST_THREADS + cuda.threadIdx.x, sharing)
        writes, row = key == 0 and row < rows, min(row, rows - 1)
        rest, head = divide_wide(row, heads)
        batch, token = divide_wide(rest, length)
        start, total, pull, values = token_at(q, batch, token, head, 0), real(0), real(0), registers(3 * BATCH, real)
        while key < keys:
            for i in unrolled(BATCH):
                own = min(key + i * sharing, keys - 1)
                place = (row * keys + own) * size
                values[3 * i] = numbers.read(start + own * q.channel_stride)
                values[3 * i + 1], values[3 * i + 2] = numbers.read(w + place), numbers.read(dw + place)
            for i in unrolled(BATCH):
                if key + i * sharing < keys:
                    total, pull = total + values[3 * i], pull + values[3 * i + 1] * values[3 * i + 2]
            key += BATCH * sharing
        total = reduction.in_block(total, shared_memory())
        pull = reduction.in_block(pull, shared_memory() + MOST_THREADS // LANES * size)
        if writes:
            numbers.write(totals + 2 * row * size, real(1) / (total + real(eps)))
            numbers.write(totals + (2 * row + 1) * size, pull)

    return reader_totals


def build_counts(working: DType) -> Any:
    """A lane takes one key, and a warp a piece of time. It walks forward with n, and back with n's cotangent.

    On the way forward it leaves in `dw` what each token adds to that cotangent, so that n is never stored.
    """
    numbers, pairs, shared = Elements(working), Elements(working, 2), Elements(working, 1, "shared")
    powers = Powers(working)
    real, size, batched = working.type, working.itemsize, BATCH * 4 // working.itemsize

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def count_gradients(
        dq: Address,
        dw: Address,
        totals: Address,
        q: TokenTensor,
        decay: Address,
        initial: Address,
        dfinal: Address,
        dinitial: Address,
        varlen: Varlen,
        shares: Address,
        between_heads: I64,
        between_sequences: I64,
        heads: I32,
        keys: I32,
        eps: F64,
    ) -> None:
        row, block = divide(cuda.blockIdx.x, divide(keys + LANES - 1, LANES)[0])
        sequence, head = divide(row, heads)
        active, key = block * LANES + lane() < keys, min(block * LANES + lane(), keys - 1)
        batch, start, length = sequence_bounds(varlen, sequence)
        warps, own = cuda.blockDim.x >> 5, warp()
        piece = divide(length + warps - 1, warps)[0]
        first, end = i32(min(own * piece, length)), i32(min((own + 1) * piece, length))
        d, reading = numbers.read(decay + (head * keys + key) * size), token_at(q, batch, start, head, key)
        first_row, state = (i64(batch) * varlen.length + start) * heads + head, (i64(row) * keys + key) * size
        line, pitch = (first_row * keys + key) * size, i64(heads) * keys * size
        column, between_warps = shared_memory() + 3 * lane() * size, 3 * LANES * size
        qs, dws, dqs = registers(batched, real), registers(batched, real), registers(batched, real)
        rows = registers(2 * batched, real)

        # n, and its derivative by the decay, at the piece's start
        n, tangent, token = real(0), real(0), first
        while token < end and own + 1 < warps:
            for i in unrolled(batched):
                qs[i] = numbers.read(mad_wide(reading, min(token + i, end - 1), q.token_stride))
            for i in unrolled(batched):
                if token + i < end:
                    n, tangent = d * n + qs[i], d * tangent + n
            token = i32(token + batched)
        shared.write(column + own * between_warps, n)
        shared.write(column + own * between_warps + size, tangent)
        cuda.syncthreads()
        n, tangent = numbers.read(initial + state) if initial else real(0), real(0)
        for other in range(own):
            tokens = min(length - other * piece, piece)
            if tokens > 0:
                short = powers.of(d, tokens - 1)
                n, tangent = times(d * n, short), times(d * tangent + real(tokens) * n, short)
            n += shared.read(column + other * between_warps)
            tangent += shared.read(column + other * between_warps + size)

        ddecay, added, power, token = real(0), real(0), real(1), first
        while token < end and active:
            for i in unrolled(batched):
                t = min(token + i, end - 1)
                qs[i] = numbers.read(mad_wide(reading, t, q.token_stride))
                dws[i], dqs[i] = numbers.read(dw + line + t * pitch), numbers.read(dq + line + t * pitch)
                pairs.load(part(rows, 2 * i), totals + (first_row + t * heads) * pairs.nbytes)
            for i in unrolled(batched):
                if token + i < end:
                    inverse, place = real(1) / (n + real(eps)), line + (token + i) * pitch
                    direct = dws[i] * inverse * rows[2 * i]
                    pull = -direct * qs[i] * inverse
                    numbers.write(dq + place, dqs[i] + direct - rows[2 * i] * rows[2 * i + 1])
                    numbers.write(dw + place, pull)
                    ddecay, added, power = ddecay + pull * tangent, added + pull * power if pull else added, power * d
                    n, tangent = d * n + qs[i], d * tangent + n
            token = i32(token + batched)
        dn = numbers.read(dfinal + state) if dfinal else real(0)
        shared.write(column + own * between_warps + 2 * size, added)
        cuda.syncthreads()
        shared.write(column + own * between_warps, ddecay + dn * tangent if own + 1 == warps else ddecay)

        for other in range(warps - 1, own, -1):
            dn = times(dn, powers.of(d, max(min(length - other * piece, piece), 0)))
            dn += shared.read(column + other * between_warps + 2 * size)
        token = i32(end - 1)
        while token >= first and active:
            for i in unrolled(batched):
                place = line + max(token - i, first) * pitch
                dws[i], dqs[i] = numbers.read(dw + place), numbers.read(dq + place)
            for i in unrolled(batched):
                if token - i >= first:
                    numbers.write(dq + line + (token - i) * pitch, dqs[i] + dn)
                    dn = d * dn + dws[i]
            token = i32(token - batched)
        cuda.syncthreads()
        if own == 0 and active:
            ddecay = real(0)
            for other in range(warps):
                ddecay += shared.read(column + other * between_warps)
            if shares:
                numbers.write(shares + head * between_heads + sequence * between_sequences + key * size, ddecay)
            if dinitial:
                numbers.write(dinitial + state, dn)

    return count_gradients
