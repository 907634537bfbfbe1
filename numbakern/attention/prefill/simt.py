"""Attention forward on ordinary cores, for any dtype, any head size and any card. It is the kernel `tiled`.

It is FlashAttention-2's loop, with pack-GQA tiles and split-KV. For each block j of the keys:

    s = mask(q @ k[j].T)                            [block_m, block_n]
    p = exp((s - row_max) * softmax_scale)          the online softmax. p goes through shared memory
    acc_o += p @ v[j]                               [block_m, head_dim_v]

All threads load and multiply, and each 16 share `thread_rows` rows. Q stays in shared memory. K and then V pass through
a double buffer, a chunk of columns at a time, so a large head needs little more room than a small one.
"""

import math
from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.fp8 import scale_of
from numbakern.attention.kv_scales import KVScale
from numbakern.attention.mask import Mask
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import ROW_THREADS, Inputs, Output, Redo, SplitKVArguments
from numbakern.attention.prefill.plans import SimtConfig
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import Row, SplitScheduler, WorkTile, query_of, unpack_gqa
from numbakern.attention.softmax import Epilogue, gqa_row
from numbakern.attention.tiles import COPY_THREADS, CacheRows, KVCache, SimtMma, load_q
from numbakern.base.dtypes import UINT8
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, at, device, i32, part, registers, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.reductions import Reduction, add, larger
from numbakern.tiles.shared import SharedMemory

_wait_for_all = memory.cp_async_wait(0)


def build(kernel: KernelTraits[SimtConfig]) -> Any:
    threads, (scheduler, attend) = kernel.config.threads, _attend(kernel, kernel.traits.masked)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_tiled(args: SplitKVArguments) -> None:
        check_lengths(args.seqlens, args.faults, cuda.threadIdx.x, threads)
        tile, split, start, n_blocks = scheduler.work(args)
        if tile.first_row < tile.rows:
            attend(args, tile, split, start, n_blocks)

    return attention_tiled


def build_redo(kernel: KernelTraits[SimtConfig]) -> Any:
    """The same for only the tiles in which a bf16x6 kernel has flagged a row, in any split of its keys.

    That is too rare to repay the lists of a mask.
    """
    block_m, (scheduler, attend), flag = kernel.config.block_m, _attend(kernel, False), Elements(UINT8)

    @cuda.jit(launch_bounds=(kernel.config.threads, 1))
    def attention_tiled_redo(args: SplitKVArguments, redo: Redo) -> None:
        (tile, split, start, n_blocks), flagged = scheduler.work(args), False
        for i in unrolled((block_m + LANES - 1) // LANES):
            row = gqa_row(args.seqlens, tile, min(i * LANES + lane(), block_m - 1))
            for other in range(args.out.splits if row.exists else 0):
                flagged |= flag.read(at(redo.flags, row.batch, row.head, row.token) + other) != 0
        if vote_any(flagged):
            attend(args, tile, split, start, n_blocks)

    return attention_tiled_redo


def _attend(kernel: KernelTraits[SimtConfig], listed: bool) -> tuple[SplitScheduler, Any]:
    """The scheduler, and the device function that computes one split of a work tile."""
    traits, config, split_kv = kernel.traits, kernel.config, kernel.split_kv
    dtype, accumulator, head_dim_v = traits.dtype, traits.accumulator, traits.head_dim_v
    block_n, threads, value, chunk = config.block_n, config.threads, accumulator.type, traits.chunk_columns
    vector, k_chunks, v_chunks = chunk // ROW_THREADS, ceil_div(traits.head_dim, chunk), ceil_div(head_dim_v, chunk)
    thread_rows, thread_keys, thread_columns = config.thread_rows, block_n // ROW_THREADS, v_chunks * vector

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(2)
    q_tile, kv_tile = PaddedTile(dtype, config.block_m, k_chunks * chunk), PaddedTile(dtype, block_n, chunk)
    p_tile, gemm = PaddedTile(accumulator, config.block_m, block_n), SimtMma(thread_rows, kv_tile)
    kv_rows, fp8 = CacheRows(kv_tile, traits.kv_dtype), traits.fp8 is not None
    outputs = Elements(accumulator if split_kv else dtype, vector)
    scheduler = replace(SplitScheduler.of(kernel), listed=listed)
    blocks, cache, overflow = scheduler.blocks, KVCache(traits.paged), Overflow(traits)
    mask, epilogue = Mask(traits), Epilogue(traits)
    reduce_max, reduce_sum = Reduction(larger, accumulator, ROW_THREADS), Reduction(add, accumulator, ROW_THREADS)

    @device
    def load_chunk(inputs: Inputs, tile: WorkTile, missing: Registers, start: int, n_blocks: int, k_iter: int) -> None:
        """`k_iter` counts the chunks of K and then of V, block after block."""
        n_block, index = divide(k_iter, k_chunks + v_chunks)
        is_k = index < k_chunks
        column = i32(chunk * (index if is_k else index - k_chunks))
        key, row = blocks.key_at(start, n_block, n_blocks), i32(cuda.threadIdx.x // COPY_THREADS)
        while (row < block_n) & (n_block < n_blocks):
            k_row, v_row, valid = cache.find(inputs, tile, i32(key + row), missing)
            source, columns = (k_row, inputs.head_dim) if is_k else (v_row, inputs.head_dim_v)
            kv_rows.copy(smem.kv(k_iter & 1), row, source + column * kv_rows.size, columns - column, valid)
            row = i32(row + threads // COPY_THREADS)
        pipeline.producer_commit()

    @device
    def next_chunk(inputs: Inputs, tile: WorkTile, missing: Registers, start: int, n_blocks: int, k_iter: int) -> int:
        """Wait for this chunk, start loading the next, and return this one's address."""
        if fp8:
            _wait_for_all()
            for row in range(cuda.threadIdx.x // COPY_THREADS, block_n, threads // COPY_THREADS):
                kv_rows.widen(smem.kv(k_iter & 1), row)
        pipeline.consumer_wait()
        load_chunk(inputs, tile, missing, start, n_blocks, k_iter + 1)
        return smem.kv(k_iter & 1)

    @device
    def scale_all(values: Registers, count: int, scale: KVScale, tile: WorkTile) -> None:
        factor = value(scale_of(scale, tile.head))
        for i in unrolled(count):
            values[i] *= factor

    @device
    def online_softmax(
        s: Registers, acc_o: Registers, row_max: Any, row_sum: Any, softmax_scale: Any, row: int, thread: int
    ) -> tuple[Any, Any]:
        """Write one row of p. Returns the new `row_max`, and this thread's part of the new `row_sum`."""
        new_max = row_max
        for j in unrolled(thread_keys):
            new_max = larger(new_max, s[j])
        new_max = reduce_max.in_warp(new_max)
        base = value(0) if new_max == value(-math.inf) else new_max
        rescale = math.exp((row_max - base) * softmax_scale)
        row_sum *= rescale
        for j in unrolled(thread_keys):
            p = math.exp((s[j] - base) * softmax_scale)
            gemm.p_elements.write(p_tile.address(smem.p(), row, thread + j * ROW_THREADS), p)
            row_sum += p
        for j in unrolled(thread_columns):
            acc_o[j] *= rescale
        return new_max, row_sum

    @device
    def store_row(
        acc_o: Registers, row_max: Any, row_sum: Any, softmax_scale: Any, out: Output, row: Row, thread: int, split: int
    ) -> None:
        dead = (row_sum == value(0)) | (not row.live)
        row_max, row_sum = (value(-math.inf), value(1)) if dead else (row_max, row_sum)
        address = at(out.o, row.batch, row.head, row.token) + split * out.split_stride
        share = value(1) if split_kv else epilogue.sinks.share_of_keys(out, row, row_max, softmax_scale, row_sum)
        for j in unrolled(thread_columns):
            acc_o[j] = (value(0) if dead else acc_o[j]) / (value(1) if split_kv else row_sum) * share
        for j in unrolled(v_chunks):
            column = j * chunk + thread * vector
            if column < (head_dim_v if split_kv else out.head_dim_v):
                outputs.store(address + column * outputs.size, part(acc_o, j * vector))
        if thread == 0:
            if split_kv:
                epilogue.store_stats(address, row_max, row_sum)
            elif out.lse.address | out.statistics.address:
                epilogue.sinks.store_lse(out, row, row_max, softmax_scale, math.log(row_sum))

    @device
    def attend(args: SplitKVArguments, tile: WorkTile, split: int, start: int, n_blocks: int) -> None:
        # Prologue: start loading Q and the first chunk of K
        inputs, out, params, seqlens, _, faults, final = args
        load_q(q_tile, smem.q(), inputs, seqlens, tile, threads)
        missing = registers(1, i32)
        missing[0] = -1
        load_chunk(inputs, tile, missing, start, n_blocks, 0)

        row_group, thread = divide(cuda.threadIdx.x, ROW_THREADS)
        row0, k_iter, softmax_scale = i32(row_group * thread_rows), i32(0), mask.softmax_scale(params)
        s, acc_o = registers(thread_rows * thread_keys, value), registers(thread_rows * thread_columns, value)
        row_max, row_sum = registers(thread_rows, value), registers(thread_rows, value)
        fill(acc_o, thread_rows * thread_columns, 0)
        fill(row_max, thread_rows, -math.inf)
        fill(row_sum, thread_rows, 0)
        for n_block in range(n_blocks):
            # s = q @ k.T
            fill(s, thread_rows * thread_keys, 0)
            for k_chunk in range(k_chunks):
                k = next_chunk(inputs, tile, missing, start, n_blocks, k_iter)
                gemm.qk(s, q_tile, smem.q(), k_chunk * chunk, k, row0, thread)
                k_iter = i32(k_iter + 1)
            if fp8:
                scale_all(s, thread_rows * thread_keys, inputs.k_scale, tile)

            # The mask and the online softmax, a row at a time
            block = blocks.block(start, n_block, n_blocks)
            for i in unrolled(thread_rows):
                head, token = unpack_gqa(seqlens, tile, row0 + i)
                query, s_row = query_of(seqlens, tile, head, token), part(s, i * thread_keys)
                for j in unrolled(thread_keys):
                    key = i32(blocks.key(block) + thread + j * ROW_THREADS)
                    s_row[j] = mask.finished(s_row[j], params, tile.batch, query, key, blocks.is_partial(block))
                o_row = part(acc_o, i * thread_columns)
                row_max[i], row_sum[i] = online_softmax(
                    s_row, o_row, row_max[i], row_sum[i], softmax_scale, row0 + i, thread
                )

            # acc_o += p @ v
            for j in unrolled(v_chunks):
                v = next_chunk(inputs, tile, missing, start, n_blocks, k_iter)
                gemm.pv(part(acc_o, j * vector), thread_columns, p_tile, smem.p(), v, row0, thread)
                k_iter = i32(k_iter + 1)

        # Epilogue
        _wait_for_all()
        cache.report(inputs, seqlens, faults, tile, missing)
        if fp8:
            scale_all(acc_o, thread_rows * thread_columns, inputs.v_scale, tile)
        own_sum = value(0)
        for i in unrolled(thread_rows):
            whole = reduce_sum.in_warp(row_sum[i])
            row_sum[i], own_sum = whole, whole if thread == i else own_sum
        for i in unrolled(thread_rows):
            row = gqa_row(seqlens, tile, row0 + i)
            if row.exists:
                o_row = part(acc_o, i * thread_columns)
                store_row(o_row, row_max[i], row_sum[i], softmax_scale, out, row, thread, split)
        own = overflow.marked(gqa_row(seqlens, tile, row0 + thread), own_sum, thread < thread_rows)
        overflow.redo(Call(inputs, final, params, seqlens), tile, own)

    return scheduler, attend
