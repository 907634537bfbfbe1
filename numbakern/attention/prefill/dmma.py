"""float64 attention forward on the float64 tensor cores (DMMA): FlashAttention-2's loop. It is the kernel `dmma`.

For one work tile, and for each block j of its split of the keys:

    s = mask(q @ k[j].T)                            [block_m, block_n]
    p = exp(s - row_max)                            the online softmax, which may rescale acc_o
    acc_o += p @ v[j]                               [block_m, head_dim_v]

Up to 64 columns, each block's p @ v is summed by itself first. A wider `acc_o` leaves no registers for that, so it is
accumulated in place, as by a plain loop.

Tiles are pack-GQA, and each warp takes 16 rows. All warps load, by `cp.async`: a block of V while they multiply by K,
and the next block of K while they multiply by V. So one buffer for each is enough.

A lane's columns of p are keys 2 t and 2 t + 1 of each 8, while an MMA takes entries t and t + 4 of K from it. So V's
rows are permuted on their way to shared memory, and p is an operand as it lies.
"""

import math
from typing import Any

from numba import cuda

from numbakern.attention.mask import Mask
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import Inputs, Output, SplitKVArguments
from numbakern.attention.prefill.plans import DmmaConfig
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import Row, SplitScheduler, WorkTile, gqa_queries
from numbakern.attention.softmax import Epilogue, gqa_row
from numbakern.attention.tiles import COPY_THREADS, KVCache, interleaved_row, load_q
from numbakern.base.dtypes import FLOAT64
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, at, device, f64, i32, part, registers, unrolled
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.warp import vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane, thread_row, warp_row
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.exponential import exp_nonpositive
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory

_MMA_K = 8
_dmma = mma.mma_sync_f64(_MMA_K)
_PAIR, _SHARED = Elements(FLOAT64, 2), Elements(FLOAT64, 1, "shared")
_maximum = device(lambda first, second: second if second > first else first)
_QUAD_MAX, _QUAD_SUM = Reduction(_maximum, FLOAT64, 4), Reduction(add, FLOAT64, 4)


def build(kernel: KernelTraits[DmmaConfig]) -> Any:
    traits, config, split_kv = kernel.traits, kernel.config, kernel.split_kv
    head_dim, head_dim_v, block_n, threads = traits.head_dim, traits.head_dim_v, config.block_n, config.threads
    rows_per_copy = threads // COPY_THREADS
    copies, sums_by_blocks = ceil_div(block_n, rows_per_copy), head_dim_v <= 64

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(2)
    q_tile, k_tile = PaddedTile(FLOAT64, config.block_m, head_dim), PaddedTile(FLOAT64, block_n, head_dim)
    v_tile = PaddedTile(FLOAT64, block_n, head_dim_v, transposed=True)
    S, O, Square = (Accumulator(16, n, FLOAT64) for n in (block_n, head_dim_v, 16))  # noqa: E741
    scheduler = SplitScheduler.of(kernel)
    blocks, overflow = scheduler.blocks, Overflow(traits)
    cache, mask, epilogue = KVCache(traits.paged), Mask(traits, block_n), Epilogue(traits)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_dmma(args: SplitKVArguments) -> None:
        # Find the work tile, and this split's keys
        inputs, out, params, seqlens, _, faults, final = args
        check_lengths(seqlens, faults, cuda.threadIdx.x, threads)
        tile, split, start, n_blocks = scheduler.work(args)
        if tile.first_row >= tile.rows:
            return

        # Prologue: start loading Q and the first block of K
        missing = registers(1, i32)
        missing[0] = -1
        load_q(q_tile, smem.q(), inputs, seqlens, tile, threads)
        if n_blocks > 0:
            load_block(inputs, tile, blocks.key_at(start, 0, n_blocks), missing, False)
        row = thread_row()
        queries = gqa_queries(seqlens, tile, row)
        s, acc_o = S.registers(), O.registers()
        row_max, row_sum = O.row_vector(), O.row_vector()
        O.zero(acc_o)
        fill(row_max, 2, -math.inf)
        fill(row_sum, 2, 0)

        for n_block in range(n_blocks):
            # s = q @ k.T, and the online softmax
            block = blocks.block(start, n_block, n_blocks)
            pipeline.consumer_wait()
            load_block(inputs, tile, blocks.key(block), missing, True)
            multiply_qk(s)
            mask.apply(s, params, tile.batch, queries, block)
            online_softmax(s, acc_o, row_max, row_sum)

            # acc_o += p @ v
            pipeline.consumer_wait()
            if n_block + 1 < n_blocks:
                load_block(inputs, tile, blocks.key_at(start, n_block + 1, n_blocks), missing, False)
            add_pv(acc_o, s)

        # Epilogue
        pipeline.producer_tail()
        cache.report(inputs, seqlens, faults, tile, missing)
        rows = gqa_row(seqlens, tile, row), gqa_row(seqlens, tile, row + 8)
        for slot in unrolled(2):
            row_sum[slot] = _QUAD_SUM.in_warp(row_sum[slot])
            if rows[slot].exists:
                store_row(part(acc_o, 2 * slot), row_max[slot], row_sum[slot], out, rows[slot], split)
        overflow.redo(Call(inputs, final, params, seqlens), tile, overflow.quads_row(rows, row_sum))

    @device
    def load_block(inputs: Inputs, tile: WorkTile, first_key: int, missing: Registers, is_v: bool) -> None:
        for i in unrolled(copies):
            row = i32(i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS)
            if block_n % rows_per_copy == 0 or row < block_n:
                k_row, v_row, valid = cache.find(inputs, tile, i32(first_key + row), missing)
                if is_v:
                    load_row(v_tile, v_tile.address(smem.v(), interleaved_row(row), 0), v_row, inputs.head_dim_v, valid)
                else:
                    load_row(k_tile, k_tile.address(smem.k(), row, 0), k_row, inputs.head_dim, valid)
        pipeline.producer_commit()

    @device
    def load_row(shape: PaddedTile, target: int, source: int, columns: int, valid: bool) -> None:
        """As `copy_row`, but only the last 16 columns can lie past the head. Checking the rest would cost registers."""
        column = i32(2 * (cuda.threadIdx.x & COPY_THREADS - 1))
        target, source = shape.address(target, 0, column), opaque(source + column * shape.size)
        for i in unrolled(shape.columns // 16):
            inside = 16 * i + 16 < shape.columns or 16 * i + column < columns
            memory.cp_async(target + 16 * i * shape.size, source + 16 * i * shape.size, valid & inside)

    @device
    def multiply_qk(s: Registers) -> None:
        a, b = registers(4, f64), registers(2, f64)
        q = q_tile.address(smem.q(), warp_row() + fragment_row(), quad_lane())
        k = k_tile.address(smem.k(), fragment_row(), quad_lane())
        S.zero(s)
        for step in unrolled(head_dim // _MMA_K):
            for i in unrolled(4):
                a[i] = _SHARED.read(q_tile.address(q, 8 * (i & 1), step * _MMA_K + 4 * (i >> 1)))
            for n in unrolled(block_n // 8):
                for i in unrolled(2):
                    b[i] = _SHARED.read(k_tile.address(k, 8 * n, step * _MMA_K + 4 * i))
                _dmma(part(s, 4 * n), a, b)

    @device
    def online_softmax(s: Registers, acc_o: Registers, row_max: Registers, row_sum: Registers) -> None:
        """Replace s by p. `row_sum` is only this lane's part. A NaN shows in it, and never in `row_max`."""
        passed = False
        for i in unrolled(S.count):
            passed |= s[i] > row_max[S.row_slot(i)]
        if vote_any(passed):
            raise_row_max(s, acc_o, row_max, row_sum)
        for row in unrolled(2):
            base, total = f64(0) if row_max[row] == -math.inf else row_max[row], f64(0)
            for slot in unrolled(S.thread_columns):
                i = S.index(row, slot)
                s[i] = exp_nonpositive(s[i] - base)
                total = total + s[i] if slot else s[i]
            row_sum[row] += total

    @device
    def raise_row_max(s: Registers, acc_o: Registers, row_max: Registers, row_sum: Registers) -> None:
        rescale = O.row_vector()
        for row in unrolled(2):
            top = row_max[row]
            for n in unrolled(block_n // 8):
                top = _maximum(top, _maximum(s[4 * n + 2 * row], s[4 * n + 2 * row + 1]))
            top = _QUAD_MAX.in_warp(top)
            rescale[row] = exp_nonpositive(row_max[row] - (f64(0) if top == -math.inf else top))
            row_max[row], row_sum[row] = top, row_sum[row] * rescale[row]
        O.mul_rows(acc_o, rescale)

    @device
    def add_pv(acc_o: Registers, p: Registers) -> None:
        a, b, partial = registers(S.count, f64), registers(2, f64), Square.registers()
        first = v_tile.address(smem.v(), quad_lane(), fragment_row())
        for i in unrolled(S.count):
            a[i] = p[S.index(i & 1, i >> 1)]
        for n in unrolled(head_dim_v // 16):
            acc = partial if sums_by_blocks else part(acc_o, 8 * n)
            Square.zero(partial)
            for step in unrolled(block_n // _MMA_K):
                for half in unrolled(2):
                    for i in unrolled(2):
                        b[i] = _SHARED.read(first + v_tile.address(0, step * _MMA_K + 4 * i, 16 * n + 8 * half))
                    _dmma(part(acc, 4 * half), part(a, step * 4), b)
            if sums_by_blocks:
                Square.add(part(acc_o, 8 * n), partial)

    @device
    def store_row(acc_o: Registers, row_max: float, row_sum: float, out: Output, row: Row, split: int) -> None:
        """The row's values are the first two of every four in `acc_o`. Without a key or a query, it gets zeros."""
        dead = (row_sum == 0) | (not row.live)
        row_max, row_sum = (-math.inf, 1.0) if dead else (row_max, row_sum)
        address = at(out.o, row.batch, row.head, row.token) + split * out.split_stride
        share = 1.0 if split_kv else epilogue.sinks.share_of_keys(out, row, row_max, 1.0, row_sum)
        for n in unrolled(head_dim_v // 8):
            pair, column = part(acc_o, 4 * n), 8 * n + fragment_column()
            for i in unrolled(2):
                pair[i] = (0.0 if dead else pair[i]) / (1.0 if split_kv else row_sum) * share
            if split_kv or column < out.head_dim_v:
                _PAIR.store(address + column * _PAIR.size, pair)
        if quad_lane() == 0:
            if split_kv:
                epilogue.store_stats(address, row_max, row_sum)
            elif out.lse.address | out.statistics.address:
                epilogue.sinks.store_lse(out, row, row_max, 1.0, math.log(row_sum))

    return attention_dmma
