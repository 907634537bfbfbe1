"""Attention forward by `mma.sync`, after FlashAttention-2. It is the kernels `mma` and `decode`, on any tensor cores.

For one work tile, and for each block j of its split of the keys:

    s = mask(q @ k[j].T)                            [block_m, block_n]
    p = exp((s - row_max) * softmax_scale)          the online softmax, which may rescale acc_o
    acc_o += p @ v[j]                               [block_m, head_dim_v]

Tiles are pack-GQA, so a group of query heads reads its keys once. All warps load, through a `cp.async` pipeline, and
all multiply. They form a grid of `warps_m`, with 16 or 32 rows each, by `warps_n`, with a part of each block of keys.
Prefill has one column of warps. Decoding has few rows, so it divides the keys among warps, and among blocks too
(Flash-Decoding's split-KV), whose partial results `decode/combine.py` combines.

With one stage, which leaves room for a second block on an A100, V is loaded during q @ k.T, and the next K after that.

Decoding from a small cache is bound by latency. A tile's splits are then the blocks of a cluster, which need no second
launch to combine, and which ask L2 for a dense cache's keys while the previous kernel is still running.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.decode.combine import ClusterCombine
from numbakern.attention.fp8 import scale_of
from numbakern.attention.mask import Mask
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import Inputs, SeqlenInfo, SplitKVArguments
from numbakern.attention.prefill.plans import MmaConfig
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import SplitScheduler, WorkTile, gqa_queries
from numbakern.attention.softmax import ROW_STATS, ROW_SUM, STATE, Epilogue, OnlineSoftmax, WarpCombine, gqa_row
from numbakern.attention.tiles import COPY_THREADS, CacheRows, KVCache, load_q
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, at, device, f32, i32, i64, part, registers, u32, unrolled
from numbakern.ptx import memory, sync
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import Accumulator, fragment_row
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory


def build(kernel: KernelTraits[MmaConfig]) -> Any:
    traits, config, split_kv = kernel.traits, kernel.config, kernel.split_kv
    dtype, head_dim, head_dim_v = traits.dtype, traits.head_dim, traits.head_dim_v
    block_n, stages, threads, cluster = config.block_n, config.stages, config.threads, config.cluster
    warps_m, warps_n, warp_keys = config.warps_m, config.warps_n, block_n // config.warps_n
    rows_per_copy = threads // COPY_THREADS
    by_rows = traits.paged or traits.fp8 is not None  # otherwise a block of K or V is copied as one tile
    copies = ceil_div(block_n, rows_per_copy) if by_rows else 1
    warp_rows, mmas_m = config.warp_rows, config.warp_rows // 16  # the softmax takes one MMA tile of 16 rows at a time
    q_in_registers = mmas_m * (head_dim + head_dim_v) <= 256
    prefetches = cluster > 1 and not traits.paged
    prefetched_lines = max(min(head_dim, head_dim_v) * traits.kv_dtype.itemsize // 128, 1)

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(max(stages, 2))
    q_tile, k_tile = (PaddedTile(dtype, rows, head_dim, swizzled=True) for rows in (config.block_m, block_n))
    v_tile, warp_v = (PaddedTile(dtype, keys, head_dim_v, True, swizzled=True) for keys in (block_n, warp_keys))
    k_rows, v_rows, fp8 = CacheRows(k_tile, traits.kv_dtype), CacheRows(v_tile, traits.kv_dtype), traits.fp8 is not None
    S, O = Accumulator(warp_rows, warp_keys, dtype), Accumulator(warp_rows, head_dim_v, dtype)  # noqa: E741
    S16, O16 = replace(S, rows=16), replace(O, rows=16)
    scheduler = replace(SplitScheduler.of(kernel), cluster=cluster)
    blocks, cache, overflow = scheduler.blocks, KVCache(traits.paged), Overflow(traits)
    mask, epilogue = Mask(traits, warp_keys), Epilogue(traits)
    softmax = OnlineSoftmax(S16, O16, mask.guards_late)
    warp_combine, cluster_combine = WarpCombine(O16, warps_m, warps_n, smem), ClusterCombine(traits, config, smem)
    wait_for_q, wait_for_kv, wait_for_all = map(memory.cp_async_wait, (stages - 1, max(stages - 2, 0), 0))

    @device
    def find_kv(
        sources: Registers, valid: Registers, missing: Registers, inputs: Inputs, tile: WorkTile, first: int
    ) -> None:
        for i in unrolled(copies):
            key = i32(first + i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS) if by_rows else first
            sources[2 * i], sources[2 * i + 1], exists = cache.find(inputs, tile, key, missing)
            valid[i] = exists if by_rows else tile.kv_length - key  # the rows that may be read

    @device
    def load_k(stage: int, sources: Registers, valid: Registers, inputs: Inputs) -> None:
        k_tile.load(smem.k(stage), sources[0], inputs.k.strides[2], valid[0], inputs.head_dim, threads)

    @device
    def load_v(stage: int, sources: Registers, valid: Registers, inputs: Inputs) -> None:
        v_tile.load(smem.v(stage), sources[1], inputs.v.strides[2], valid[0], inputs.head_dim_v, threads)

    @device
    def load_kv(sources: Registers, valid: Registers, inputs: Inputs, n_block: int, n_blocks: int) -> None:
        if n_block < n_blocks:
            stage = pipeline.stage(n_block)
            if not by_rows:
                load_k(stage, sources, valid, inputs)
                load_v(stage, sources, valid, inputs)
            for i in unrolled(copies * by_rows):
                row, readable = i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS, valid[i] != 0
                if block_n % rows_per_copy == 0 or row < block_n:
                    k_rows.copy(smem.k(stage), row, sources[2 * i], inputs.head_dim, readable)
                    v_rows.copy(smem.v(stage), row, sources[2 * i + 1], inputs.head_dim_v, readable)
        pipeline.producer_commit()

    @device
    def widen_kv(stage: int) -> None:
        wait_for_kv()
        for i in unrolled(copies):
            row = i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS
            if block_n % rows_per_copy == 0 or row < block_n:
                k_rows.widen(smem.k(stage), row)
                v_rows.widen(smem.v(stage), row)

    @device
    def prefetch_kv(inputs: Inputs, seqlens: SeqlenInfo, heads: int) -> None:
        """A cluster takes all its head's room, a key for each thread, since the length may not be written yet."""
        batch_head, rank = divide(cuda.blockIdx.x, cluster)
        (batch, head), key = divide(batch_head, heads), i32(rank * threads + cuda.threadIdx.x)
        while (key < seqlens.seqlen_k) & (batch < seqlens.batch):
            for line in unrolled(prefetched_lines):
                memory.prefetch_to_l2(at(inputs.k, batch, head, key) + 128 * line)
                memory.prefetch_to_l2(at(inputs.v, batch, head, key) + 128 * line)
            key = i32(key + cluster * threads)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_mma(args: SplitKVArguments) -> None:
        # Find the work tile, and this split's keys
        inputs, out, params, seqlens, _, faults, final = args
        if prefetches:
            prefetch_kv(inputs, seqlens, args.schedule.heads)
            sync.griddepcontrol_wait()
        check_lengths(seqlens, faults, cuda.threadIdx.x, threads)
        tile, split, start, n_blocks = scheduler.work(args)
        if tile.first_row >= tile.rows:
            return

        # Prologue: start loading Q and the first blocks of K and V
        load_q(q_tile, smem.q(), inputs, seqlens, tile, threads)
        sources, valid, missing = registers(2 * copies, i64), registers(copies, i32), registers(1, i32)
        missing[0] = -1
        for n_block in range(stages - 1):
            find_kv(sources, valid, missing, inputs, tile, blocks.key_at(start, n_block, n_blocks))
            load_kv(sources, valid, inputs, n_block, n_blocks)
        if stages == 1:
            find_kv(sources, valid, missing, inputs, tile, blocks.key_at(start, 0, n_blocks))
            load_k(0, sources, valid, inputs)
            pipeline.producer_commit()

        warp_n, warp_m = divide(warp(), warps_m) if warps_n > 1 else (i32(0), warp())
        row, softmax_scale = warp_rows * warp_m + fragment_row(), mask.softmax_scale(params)
        queries = gqa_queries(seqlens, tile, row), gqa_queries(seqlens, tile, row + warp_rows - 16)
        s, p, acc_o, state = S.registers(), S.operand(), O.registers(), registers(mmas_m * STATE, f32)
        q, row_stats = registers(mmas_m * head_dim // 4, u32), registers(ROW_STATS, f32)
        k_scale = scale_of(inputs.k_scale, tile.head) if fp8 else f32(1)
        O.zero(acc_o)
        for mma_m in unrolled(mmas_m):
            softmax.reset(part(state, mma_m * STATE))
        wait_for_q()
        cuda.syncthreads()
        if q_in_registers:
            S.load_operand(q, q_tile, smem.q(), warp_rows * warp_m)

        for n_block in range(n_blocks):
            # Load ahead. Pages are looked up first, while the loads that are in flight hide the delay
            find_kv(sources, valid, missing, inputs, tile, blocks.key_at(start, n_block + stages - 1, n_blocks))
            if fp8:
                widen_kv(pipeline.stage(n_block))
            pipeline.consumer_wait()
            if stages == 1:
                load_v(0, sources, valid, inputs)
                pipeline.producer_commit()
            else:
                load_kv(sources, valid, inputs, n_block + stages - 1, n_blocks)

            # s = q @ k.T
            stage = pipeline.stage(n_block) if stages > 1 else 0
            S.zero(s)
            if q_in_registers:
                S.mma(s, q, k_tile, smem.k(stage), warp_n * warp_keys)
            else:
                S.mma_shared(s, q_tile, smem.q(), warp_rows * warp_m, k_tile, smem.k(stage), warp_n * warp_keys)
            if fp8:
                S.scale(s, k_scale)
            if stages == 1:
                pipeline.consumer_wait()
                if n_block + 1 < n_blocks:
                    find_kv(sources, valid, missing, inputs, tile, blocks.key_at(start, n_block + 1, n_blocks))
                    load_k(0, sources, valid, inputs)
                pipeline.producer_commit()

            # The online softmax
            block = i32(blocks.block(start, n_block, n_blocks) + warp_n * warp_keys)
            for mma_m in unrolled(mmas_m):
                scores, mma_state = part(s, mma_m * S16.count), part(state, mma_m * STATE)
                unguarded = mask.apply(scores, params, tile.batch, queries[1] if mma_m else queries[0], block)
                if softmax.update(mma_state, scores, softmax_scale, unguarded):
                    softmax.rescale(mma_state, part(acc_o, mma_m * O16.count))

            # acc_o += p @ v
            S.to_operand(p, s)
            O.mma(acc_o, p, warp_v, v_tile.address(smem.v(stage), warp_n * warp_keys, 0), 0)

        # Epilogue
        cache.report(inputs, seqlens, faults, tile, missing)
        if fp8:
            O.scale(acc_o, scale_of(inputs.v_scale, tile.head))
        for mma_m in unrolled(mmas_m):
            o = part(acc_o, mma_m * O16.count)
            rows = gqa_row(seqlens, tile, row + 16 * mma_m), gqa_row(seqlens, tile, row + 16 * mma_m + 8)
            softmax.finalize(row_stats, part(state, mma_m * STATE))
            if cluster > 1:
                wait_for_all()
                cluster_combine.share(o, row_stats, rows)
                cluster_combine.combine(out, seqlens, tile, softmax_scale)
            else:
                if warps_n > 1:
                    wait_for_all()
                    warp_combine.combine(o, row_stats, softmax_scale, warp_n, warp_m)
                    if warp_n > 0:
                        return
                if split_kv:
                    epilogue.store_partial(o, row_stats, out, rows, split)
                else:
                    epilogue.normalize(o, row_stats, softmax_scale, out, rows)
                    epilogue.store(o, out, rows)
            marked = overflow.quads_row(rows, part(row_stats, ROW_SUM))
            overflow.redo(Call(inputs, final, params, seqlens), tile, marked)

    return attention_mma
