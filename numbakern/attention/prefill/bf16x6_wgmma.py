"""float32 attention forward on Hopper: bf16x6 on wgmma, with every operand split inside the kernel.

For one work tile, and for each block j of its split of the keys, with the planes and products of tiles/split.py:

    s = mask(q0 @ k0[j].T + (the small products))   [block_m, block_n]      block_m is 64 for each consumer
    p = exp(s - row_max)                            the online softmax, in float32. p is then split in registers
    acc_o = acc_o * rescale + p @ v[j]              [block_m, head_dim_v]   the sum is rounded, outside the tensor cores

| Warps | Role |
|---|---|
| 2 or 3 consumer warpgroups | Each splits its 64 queries, computes their s, p and acc_o, and stores them |
| The last warpgroup | The producer: it loads K and V into registers, and fills their pipelines with planes |

Tiles are pack-GQA. One consumer multiplies while another takes its softmax, which needs no barriers to order them. They
read K and V by turns, so one stage of each is enough. bf16x6.py has the guards.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.mask import Mask
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import BOX_COLUMNS, Redo, SplitKVArguments
from numbakern.attention.prefill.bf16x6 import ExactSoftmax, GuardedEpilogue, PlaneTile
from numbakern.attention.prefill.plans import Bf16x6WgmmaConfig
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import SplitScheduler, gqa_queries
from numbakern.attention.softmax import ROW_STATS, gqa_row
from numbakern.attention.tiles import KVCache
from numbakern.base.dtypes import BFLOAT16
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import mbarrier, mma, sync, tma, wgmma
from numbakern.ptx.warp import WARPGROUP, uniform, warpgroup
from numbakern.tiles.accumulator import Accumulator, ldmatrix_a, thread_row, warp_row
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import wait_all

_REGISTERS = {2: (104, 200), 3: (56, 152)}
"""For each count of consumers: the registers of a producer thread, and of a consumer thread."""
_ldmatrix = mma.ldmatrix()


def build(kernel: KernelTraits[Bf16x6WgmmaConfig]) -> Any:
    traits, config, split_kv = kernel.traits, kernel.config, kernel.split_kv
    block_n, consumers, q_planes_in_registers = config.block_n, config.consumers, config.q_planes_in_registers
    qk_steps, pv_steps, threads = traits.head_dim // 16, block_n // 16, config.threads

    layout, split = config.layout(traits), Split(config.planes)
    q_tile = SwizzledTile(BFLOAT16, wgmma.ROWS, round_up(traits.head_dim, BOX_COLUMNS))
    k_tile = replace(q_tile, rows=block_n)
    v_tile = replace(k_tile, columns=round_up(traits.head_dim_v, BOX_COLUMNS))
    Q, K, V = (PlaneTile(tile, split, WARPGROUP, traits.paged) for tile in (q_tile, k_tile, v_tile))
    smem = SharedMemory(layout)
    pipeline_k, pipeline_v = (TmaPipeline(config.stages, layout[f"{x}_barriers"], 4 * consumers) for x in "kv")

    S, O = Accumulator(16, block_n, BFLOAT16), Accumulator(16, v_tile.columns, BFLOAT16)  # noqa: E741
    scheduler = SplitScheduler.of(kernel)
    blocks, cache = scheduler.blocks, KVCache(traits.paged)
    mask, softmax = Mask(traits, block_n), ExactSoftmax(S, O)
    epilogue = GuardedEpilogue(traits, split_kv)
    qk_shared, qk_registers = (wgmma.mma_async(BFLOAT16, block_n, a_in_registers=a) for a in (False, True))
    pv = wgmma.mma_async(BFLOAT16, v_tile.columns, a_in_registers=True, b_transposed=True)
    q_words, p_words = 4 * qk_steps * q_planes_in_registers, split.planes * S.operand_words
    fence_s, fence_o = wgmma.fence_operand(S.count), wgmma.fence_operand(O.count)
    fence_p = wgmma.fence_operand(p_words, BFLOAT16)
    setmaxnreg_dec = sync.setmaxnreg_dec(_REGISTERS[consumers][0])
    setmaxnreg_inc = sync.setmaxnreg_inc(_REGISTERS[consumers][1])

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_bf16x6_wgmma(args: SplitKVArguments, redo: Redo) -> None:
        check_lengths(args.seqlens, args.faults, cuda.threadIdx.x, threads)
        if cuda.threadIdx.x == 0:
            pipeline_k.init()
            pipeline_v.init()
        cuda.syncthreads()

        # Specialize the warpgroups, and move the producer's registers to the consumers
        wg = warpgroup()
        if wg == consumers:
            setmaxnreg_dec()
            producer(args)
        else:
            setmaxnreg_inc()
            consumer(args, redo, wg)

    @device
    def publish(wg: int) -> None:
        """Make what a warpgroup has stored in shared memory visible to wgmma."""
        tma.fence_proxy_async()
        sync.barrier_sync(1 + wg, WARPGROUP)

    # The producer warpgroup

    @device
    def producer(args: SplitKVArguments) -> None:
        inputs, (tile, _, start, n_blocks) = args.inputs, scheduler.work(args)
        if tile.first_row >= tile.rows:
            return
        k, v, missing = registers(K.count, f32), registers(V.count, f32), registers(1, i32)
        missing[0] = -1
        for n_block in range(uniform(n_blocks)):
            key = blocks.key_at(start, n_block, n_blocks)
            K.fetch_kv(k, inputs, tile, key, missing, False)
            stage = pipeline_k.producer_wait(n_block)
            K.store(smem.k(stage), k)
            commit(pipeline_k.full_barrier(stage))

            V.fetch_kv(v, inputs, tile, key, missing, True)
            pipeline_v.producer_wait(n_block)
            V.store(smem.v(stage), v)
            commit(pipeline_v.full_barrier(stage))
        cache.report(inputs, args.seqlens, args.faults, tile, missing)

    @device
    def commit(full_barrier: int) -> None:
        publish(consumers)
        if cuda.threadIdx.x == consumers * WARPGROUP:
            mbarrier.arrive(full_barrier)

    # The consumer warpgroups

    @device
    def consumer(args: SplitKVArguments, redo: Redo, wg: int) -> None:
        # Prologue: split the queries
        inputs, out, params, seqlens = args[:4]
        tile, split_index, start, n_blocks = scheduler.work(args)
        if tile.first_row >= tile.rows:
            return
        q = registers(Q.count, f32)
        Q.fetch_q(q, inputs, seqlens, tile, wgmma.ROWS * wg)
        Q.store(smem.q(wg), q)
        publish(wg)

        row = thread_row()
        queries = gqa_queries(seqlens, tile, row)
        acc_o, row_stats, rescale = O.registers(), registers(ROW_STATS, f32), O.row_vector()
        O.zero(acc_o)
        softmax.reset(row_stats)

        # Mainloop
        for n_block in range(uniform(n_blocks)):
            s, p = S.registers(), registers(p_words, u32)
            multiply_qk(s, n_block, wg)
            mask.apply(s, params, tile.batch, queries, blocks.block(start, n_block, n_blocks))
            softmax.update(row_stats, rescale, s)
            split.to_planes(p, s, S.count)
            fence_p(p)
            add_pv(acc_o, rescale, p, n_block)

        # Epilogue
        softmax.finalize(row_stats, acc_o)
        rows = gqa_row(seqlens, tile, row), gqa_row(seqlens, tile, row + 8)
        epilogue.finish(acc_o, row_stats, out, redo, rows, split_index)

    @device
    def multiply_qk(s: Registers, n_block: int, wg: int) -> None:
        """`s = q @ k.T`. The small products are summed apart, so that adding the large ones does not truncate them."""
        q, small, q_smem = registers(q_words, u32), S.registers(), smem.q(wg)
        row, column = ldmatrix_a()
        for i in unrolled(q_planes_in_registers * qk_steps):
            first = q_tile.address(q_smem, (warp_row() & wgmma.ROWS - 1) + row, column)
            address = q_tile.offset_address(first, 0, 16 * (i % qk_steps)) + i // qk_steps * q_tile.nbytes
            _ldmatrix(part(q, 4 * i), address)

        k_smem = uniform(smem.k(pipeline_k.consumer_wait(n_block)))
        wgmma.fence()
        for i in unrolled(split.products * qk_steps):
            k_step, product = i // split.products, i % split.products
            large = product == split.products - 1
            acc, add = s if large else small, k_step > 0 or (product > 0 and not large)
            q_plane = split.a_plane(product)
            b = k_tile.k_major_descriptor(k_smem, 0, k_step) + split.b_plane(product) * (k_tile.nbytes >> 4)
            if q_plane < q_planes_in_registers:
                qk_registers(acc, part(q, 4 * (q_plane * qk_steps + k_step)), b, add)
            else:
                qk_shared(acc, q_tile.k_major_descriptor(q_smem, 0, k_step) + q_plane * (q_tile.nbytes >> 4), b, add)
        wgmma.commit_group()
        wait_all()
        fence_s(s)
        pipeline_k.consumer_release(n_block)
        fence_s(small)
        S.add(s, small)

    @device
    def add_pv(acc_o: Registers, rescale: Registers, p: Registers, n_block: int) -> None:
        """`acc_o = acc_o * rescale + p @ v`, with the smallest products first."""
        partial, v_smem = O.registers(), uniform(smem.v(pipeline_v.consumer_wait(n_block)))
        wgmma.fence()
        for product in unrolled(split.products):
            for k_step in unrolled(pv_steps):
                b = v_tile.mn_major_descriptor(v_smem, 0, k_step) + split.b_plane(product) * (v_tile.nbytes >> 4)
                pv(partial, part(p, 4 * (split.a_plane(product) * pv_steps + k_step)), b, product + k_step > 0)
        wgmma.commit_group()
        wait_all()
        fence_o(partial)
        pipeline_v.consumer_release(n_block)
        for i in unrolled(O.count):
            acc_o[i] = acc_o[i] * rescale[O.row_slot(i)] + partial[i]
        fence_o(acc_o)

    return attention_bf16x6_wgmma
