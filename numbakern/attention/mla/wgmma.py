"""Latent attention on Hopper, after FlashMLA: persistent and warp-specialized, with TMA loads and wgmma.

The heads are the tile's 64 rows, and one copy of the keys in shared memory serves as the values too. For each block j:

    s = mask(q @ k[j].T)                            [64, 64]
    p = exp((s - row_max) * softmax_scale)          the online softmax, which may rescale acc_o
    acc_o += p @ k[j][:, :head_dim_v]               [64, head_dim_v / 2] for each consumer

| Warps | Role |
|---|---|
| Warpgroup 0 | Loads Q, computes s and p, and accumulates the left half of the result |
| Warpgroup 1 | Gets p and the rescaling factors through shared memory, and accumulates the right half |
| The first warp of warpgroup 2 | The producer: it looks up pages, and fills the pipeline of K |
| The second | Checks the lengths |

Q and two stages of K fill shared memory. Prefetching more into L2 only slows it. `segments.py` divides the work.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.decode.scheduler import Segment
from numbakern.attention.mask import Mask
from numbakern.attention.mla.plans import MlaArguments, MlaWgmmaConfig
from numbakern.attention.mla.segments import MlaScheduler, SlicedEpilogue
from numbakern.attention.paged_kv import check_lengths, find_page, report_page
from numbakern.attention.params import BOX_COLUMNS, TmaSource
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile, gqa_queries
from numbakern.attention.softmax import RESCALE, ROW_STATS, STATE, OnlineSoftmax
from numbakern.attention.tiles import commit_ragged, load_q
from numbakern.base import dtypes
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, unrolled
from numbakern.ptx import mbarrier, memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, WARPGROUP, lane, syncwarp, vote_any, warp, warpgroup
from numbakern.tiles.accumulator import thread_row
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import AsyncPipeline, TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all

_CONSUMERS = 2
_Q_BARRIER = 1
_VECTOR = Elements(dtypes.FLOAT32, 4, "shared")
_wait_for_q = memory.cp_async_wait(0)
_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(56), sync.setmaxnreg_inc(224)


def build(kernel: KernelTraits[MlaWgmmaConfig]) -> Any:
    traits, config, box_rows = kernel.traits, kernel.config, kernel.page_rows
    dtype, block_n, columns = traits.dtype, config.block_n, traits.head_dim_v // _CONSUMERS
    boxes = block_n // box_rows  # down one block of keys
    iters_per_lookup = LANES // boxes

    layout = config.layout(traits)
    smem, q_tile = SharedMemory(layout), SwizzledTile(dtype, config.block_m, round_up(traits.head_dim, BOX_COLUMNS))
    k_tile = replace(q_tile, rows=block_n)
    v_tile, k_boxes = replace(k_tile, columns=columns), k_tile.columns // BOX_COLUMNS
    pipeline_k = TmaPipeline(config.stages, layout["k_barriers"], 4 * _CONSUMERS)
    pipeline_p = AsyncPipeline(1, layout["p_barriers"], WARPGROUP, WARPGROUP)
    qk, pv = Wgmma(q_tile, k_tile), Wgmma(None, v_tile, b_transposed=True)
    S, O = qk.accumulator, pv.accumulator  # noqa: E741
    scheduler = MlaScheduler(block_n, 1, False, config.block_m)
    mask, epilogue = Mask(traits, block_n), SlicedEpilogue(traits, columns)
    softmax = OnlineSoftmax(S, O, mask.guards_late)
    fence_p, tma_load = wgmma.fence_operand(S.operand_words, dtype), tma.load(4)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_mla_wgmma(args: MlaArguments, k: TmaSource) -> None:
        # Prefetch the TMA descriptor, and initialise the barriers
        if cuda.threadIdx.x == 0:
            tma.prefetch_tensormap(k.map)
            mbarrier.init(smem.ragged_barrier(), 1)
            pipeline_p.init()
            pipeline_k.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        # Specialize the warps, and move the producer's registers to the consumers
        wg = warpgroup()
        if wg == _CONSUMERS:
            _setmaxnreg_dec()
            if warp() == 4 * _CONSUMERS:
                producer(args, k)
            elif warp() == 4 * _CONSUMERS + 1:
                check_lengths(args.seqlens, args.faults, lane(), LANES)
        else:
            _setmaxnreg_inc()
            consumer(args, wg)

    # The producer warp

    @device
    def producer(args: MlaArguments, k: TmaSource) -> None:
        cursor, k_iter, ragged_iter = scheduler.first(args.seqlens, 1), i32(0), i32(0)
        while True:
            segment = scheduler.segment(args.seqlens, 1, cursor)
            if segment.iters <= 0:
                break
            n_blocks = scheduler.work(args.seqlens, segment)[1]
            ragged_iter = load_segment(args, k, segment, n_blocks, k_iter, ragged_iter)
            cursor, k_iter = scheduler.advance(args.seqlens, cursor, segment), i32(k_iter + n_blocks)

    @device
    def load_segment(
        args: MlaArguments, k: TmaSource, segment: Segment, n_blocks: int, k_iter: int, ragged_iter: int
    ) -> int:
        """The lanes look up 32 boxes at once. A block that runs past its sequence lands on `ragged_barrier`, to be
        cleared. Returns the count of those.
        """
        lane_iter, lane_box = divide(lane(), boxes)
        first, end_key = i32(0), min(i32(segment.start + n_blocks * block_n), segment.kv_length)
        while first < n_blocks:
            key = i32(segment.start + first * block_n + lane() * box_rows)
            matrix, row = find_box(args, k, segment.batch, key, end_key)
            for n_block in range(first, min(i32(first + iters_per_lookup), n_blocks)):
                mine, valid = n_block == first + lane_iter, i32(end_key - segment.start - n_block * block_n)
                stage = pipeline_k.producer_wait(k_iter + n_block)
                barrier = smem.ragged_barrier() if valid < block_n else pipeline_k.full_barrier(stage)
                if lane() == 0:
                    mbarrier.arrive_expect_tx(barrier, k_tile.nbytes)
                syncwarp()
                if mine:
                    for i in unrolled(k_boxes):
                        target = smem.k(stage) + i * k_tile.box_bytes + lane_box * box_rows * k_tile.swizzle
                        tma_load(target, k.map, barrier, i * BOX_COLUMNS, row, 0, matrix)
                syncwarp()
                if valid < block_n:
                    mbarrier.wait(barrier, ragged_iter & 1)
                    commit_ragged(k_tile, smem.k(stage), 1, valid, pipeline_k.full_barrier(stage))
                    ragged_iter = i32(ragged_iter + 1)
            first = i32(first + iters_per_lookup)
        return ragged_iter

    @device
    def find_box(args: MlaArguments, k: TmaSource, batch: int, key: int, end_key: int) -> tuple[int, int]:
        """A box that does not exist lies outside the tensor map, and loads as zeros."""
        page, slot, exists = i32(0), i32(0), False
        if key < end_key:
            page, slot, exists = find_page(args.inputs.paged_kv, batch, key)
            if not exists:
                report_page(args.seqlens, args.inputs.paged_kv, args.faults, batch, key)
        return i32(page * k.batched if exists else -1), slot

    # The consumer warpgroups

    @device
    def consumer(args: MlaArguments, wg: int) -> None:
        acc_o, row_stats = O.registers(), registers(ROW_STATS, f32)
        cursor, k_iter, p_iter = scheduler.first(args.seqlens, 1), i32(0), i32(0)
        while True:
            segment = scheduler.segment(args.seqlens, 1, cursor)
            if segment.iters <= 0:
                break
            tile, n_blocks = scheduler.work(args.seqlens, segment)
            scheduler.write_split_range(args.split_ranges, segment.batch, cursor, segment)
            O.zero(acc_o)
            if wg == 0:
                left_half(acc_o, row_stats, args, tile, segment.start, n_blocks, k_iter, p_iter)
            else:
                right_half(acc_o, row_stats, n_blocks, k_iter, p_iter)
            whole, row = segment.iters == segment.tile_iters, i32(thread_row() - wgmma.ROWS * wg)
            epilogue.store(acc_o, row_stats, mask.softmax_scale(args.params), args, tile, whole, row, i32(wg * columns))
            cursor = scheduler.advance(args.seqlens, cursor, segment)
            k_iter, p_iter = i32(k_iter + n_blocks), i32(p_iter + n_blocks + 1)

    @device
    def left_half(
        acc_o: Registers,
        row_stats: Registers,
        args: MlaArguments,
        tile: WorkTile,
        first_key: int,
        n_blocks: int,
        k_iter: int,
        p_iter: int,
    ) -> None:
        # Load Q, once all four warps are done with the last segment's
        sync.bar_sync(_Q_BARRIER, WARPGROUP)
        load_q(q_tile, smem.q(), args.inputs, args.seqlens, tile, WARPGROUP)
        s, p, state = S.registers(), S.operand(), registers(STATE, f32)
        queries, softmax_scale = gqa_queries(args.seqlens, tile, thread_row()), mask.softmax_scale(args.params)
        softmax.reset(state)
        _wait_for_q()
        tma.fence_proxy_async()
        sync.bar_sync(_Q_BARRIER, WARPGROUP)

        for n_block in range(n_blocks):
            # s = q @ k.T
            k_smem = smem.k(pipeline_k.consumer_wait(k_iter + n_block))
            qk.mma_async(s, smem.q(), 0, k_smem, False)
            pipeline_p.producer_acquire(p_iter + n_block)
            wait_all()
            qk.fence_operand(s)

            # The online softmax, whose results go to the other warpgroup too
            unguarded = mask.apply(s, args.params, tile.batch, queries, i32(first_key + n_block * block_n))
            fill(row_stats, ROW_STATS, 1)
            if softmax.update(state, s, softmax_scale, unguarded):
                row_stats[0], row_stats[1] = state[RESCALE], state[RESCALE + 1]
            S.to_operand(p, s)
            for i in unrolled(S.operand_words // 4):
                _VECTOR.put(own_vector(smem.p(), i), part(p, 4 * i))
            send(row_stats, p_iter + n_block)
            accumulate(acc_o, row_stats, p, k_smem, k_iter + n_block)

        softmax.finalize(row_stats, state)
        pipeline_p.producer_acquire(p_iter + n_blocks)
        send(row_stats, p_iter + n_blocks)

    @device
    def right_half(acc_o: Registers, row_stats: Registers, n_blocks: int, k_iter: int, p_iter: int) -> None:
        p = S.operand()
        for n_block in range(n_blocks):
            k_smem = smem.k(pipeline_k.consumer_wait(k_iter + n_block))
            receive(row_stats, p_iter + n_block)
            for i in unrolled(S.operand_words // 4):
                _VECTOR.fetch(part(p, 4 * i), own_vector(smem.p(), i))
            accumulate(acc_o, row_stats, p, k_smem + v_tile.nbytes, k_iter + n_block)
            pipeline_p.consumer_release(p_iter + n_block)
        receive(row_stats, p_iter + n_blocks)
        pipeline_p.consumer_release(p_iter + n_blocks)

    @device
    def accumulate(acc_o: Registers, factors: Registers, p: Registers, v: int, k_iter: int) -> None:
        """`acc_o = factors * acc_o + p @ v`"""
        if vote_any((factors[0] != f32(1)) | (factors[1] != f32(1))):
            O.mul_rows(acc_o, factors)
        pv.mma_async(acc_o, p, 0, v, True)
        wait_all()
        pv.fence_operand(acc_o)
        fence_p(p)
        pipeline_k.consumer_release(k_iter)

    @device
    def send(values: Registers, p_iter: int) -> None:
        """With each p go its rows' rescaling factors, and after the last their `row_stats`."""
        _VECTOR.store(own_vector(smem.row_stats(), 0), values)
        pipeline_p.producer_commit(p_iter)

    @device
    def receive(values: Registers, p_iter: int) -> None:
        pipeline_p.consumer_wait(p_iter)
        _VECTOR.load(values, own_vector(smem.row_stats(), 0))

    @device
    def own_vector(buffer: int, index: int) -> int:
        """Both warpgroups have one layout of rows, so each thread passes its registers to its counterpart."""
        return i32(buffer + (index * WARPGROUP + (cuda.threadIdx.x & WARPGROUP - 1)) * _VECTOR.nbytes)

    return attention_mla_wgmma
