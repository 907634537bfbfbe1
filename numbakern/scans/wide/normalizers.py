"""`rwkv8`'s two normalisations. They do not depend on v, so they are folded into the vector that reads the state."""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import i32, i64, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import F64, I32, I64, Address
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.scans.wide.plans.normalizers import BATCH, MOST_THREADS, TotalsConfig
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build_totals(config: TotalsConfig) -> Any:
    """`1 / (Σq + eps)` for each token and head."""
    qs, results, real = Elements(config.q), Elements(config.working), config.working.type
    sharing, threads, reduction = config.sharing, config.threads, Reduction(add, config.working, config.sharing)

    @cuda.jit(launch_bounds=threads)
    def key_totals(scales: Address, q: TokenTensor, rows: I64, length: I32, heads: I32, keys: I32, eps: F64) -> None:
        row, key = divide_wide(cuda.blockIdx.x * threads + cuda.threadIdx.x, sharing)
        rest, head = divide_wide(min(row, rows - 1), heads)
        batch, token = divide_wide(rest, length)
        start, first = token_at(q, batch, token, head, 0), key == 0
        total, values = real(0), registers(BATCH, real)
        while key < keys:
            for i in unrolled(BATCH):
                values[i] = qs.read(start + min(key + i * sharing, keys - 1) * q.channel_stride)
            for i in unrolled(BATCH):
                total += values[i] if key + i * sharing < keys else real(0)
            key += BATCH * sharing
        total = reduction.in_block(total, shared_memory())
        if first and row < rows:
            results.write(scales + row * results.size, real(1) / (total + real(eps)))

    return key_totals


def build_readers(variant: tuple[DType, DType]) -> Any:
    """A lane takes one key, and a warp a piece of time. It first sums its piece, for the warps after it."""
    qs, working, powers = Column(variant[0], BATCH, 1), variant[1], Powers(variant[1])
    real, numbers, shared = working.type, Elements(working), Elements(working, 1, "shared")

    @cuda.jit(launch_bounds=MOST_THREADS)
    def key_readers(
        readers: Address,
        scales: Address,
        q: TokenTensor,
        decay: Address,
        initial: Address,
        final: Address,
        varlen: Varlen,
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
        first, end = i32(own * piece), i32(min((own + 1) * piece, length))
        d, reading = numbers.read(decay + (head * keys + key) * numbers.size), token_at(q, batch, start, head, key)
        words, factors = registers(qs.words, u32), registers(BATCH, real)
        fill(words, qs.words, 0)

        n, token = real(0), first
        while token < end and end < length:
            qs.fetch(words, reading, q.token_stride, token, i32(end - 1))
            for i in unrolled(BATCH):
                n = d * n + real(qs.value(words, i)) if token + i < end else n
            token = i32(token + BATCH)
        shared.write(shared_memory() + cuda.threadIdx.x * shared.size, n)
        cuda.syncthreads()

        state = (i64(row) * keys + key) * numbers.size
        n, whole_piece = numbers.read(initial + state) if initial else real(0), powers.of(d, piece)
        for earlier in range(own):
            n = times(n, whole_piece) + shared.read(shared_memory() + (earlier * LANES + lane()) * shared.size)
        token, first_row = first, (i64(batch) * varlen.length + start) * heads + head
        while token < end:
            qs.fetch(words, reading, q.token_stride, token, i32(end - 1))
            for i in unrolled(BATCH):
                factors[i] = numbers.read(scales + (first_row + min(token + i, end - 1) * heads) * numbers.size)
            for i in unrolled(BATCH):
                if active and token + i < end:
                    value, place = real(qs.value(words, i)), (first_row + (token + i) * heads) * keys + key
                    numbers.write(readers + place * numbers.size, value * factors[i] / (n + real(eps)))
                    n = d * n + value
            token = i32(token + BATCH)
        if final and active and end == length and (first < length or own == 0):
            numbers.write(final + state, n)

    return key_readers
