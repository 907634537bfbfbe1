"""Attention backward on Hopper, after FlashAttention-3: persistent, warp-specialized, with TMA loads and wgmma.

A work tile is 128 keys, whose K, V, dK and dV stay on chip. For each block i of the queries that see them:

    s.T = k @ q[i].T,    dp.T = v @ dO[i].T             [128, block_m]      block_m is 8192 / head_dim
    p = exp(s * scale - lse),    ds = p * (dp - delta)
    dv += p.T @ dO[i],    dk += ds.T @ q[i]             [128, head_dim]
    dq_accum[i] += ds @ k                               [block_m, head_dim], in float32 in global memory

| Warps | Role |
|---|---|
| 2 consumer warpgroups | Each has 64 keys, and computes a 64×64 part of each block's dQ |
| Warps 0 to 2 of the last warpgroup | The dQ writers: one thread of each adds every third part by TMA |
| Warp 3 | The producer: it draws work tiles, and fills the pipelines of K with V, and of Q with dO and the statistics |

s and dp are computed transposed, so p and ds are the A operands of dV and dK just as they lie in registers. dQ needs
the ds of both warpgroups, through shared memory. It is computed an iteration late, so that neither waits for the other:
one multiplies while the other takes exponentials. Queries go from last to first. All the causal tiles of a head then
start at the same block, which they share in L2.

To repeat its bits, a dQ writer waits at a semaphore until the previous tile of keys has added to the same part. Its
round trips to L2 take longer than an iteration, which is why three writers serve two consumers. The first tile to reach
a part stores it, so `dq_accum` then needs no zeros. `preprocess.py` runs before this kernel, and the postprocess kernel
of `epilogue.py` after it. Tiles and lengths here are those of the `transposed` problem.

With a mask, a tile takes only the blocks on its list, and the previous tile is the last one that has the same block.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.backward.epilogue import GradientStore
from numbakern.attention.backward.params import (
    BLOCK_N,
    CONSUMERS,
    DQ_EMPTY,
    DQ_FULL,
    DQ_PART_BYTES,
    DQ_WRITERS,
    DS_FULL,
    RAGGED,
    ROW_MAX,
    Gradient,
    TmaSources,
    Workspace,
)
from numbakern.attention.backward.scheduler import BackwardScheduler, visible
from numbakern.attention.backward.softmax import SoftmaxBackward
from numbakern.attention.backward.wgmma_plans import WgmmaConfig, shared_planes
from numbakern.attention.classify_plans import ENTRY_BYTES
from numbakern.attention.params import BOX_COLUMNS, Schedule, ScoreParams, SeqlenInfo, TmaSource
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import KeyBlocks, TileQueue, WorkTile, transposed
from numbakern.attention.tiles import commit_ragged
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.ptx import bulk, mbarrier, mma, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, lane, syncwarp, uniform, warp, warp_atomic_inc, warpgroup
from numbakern.tiles.accumulator import ldmatrix_a, thread_row, warp_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one
from numbakern.tiles.work_queue import WorkQueue

_VECTOR, _ENTRY = Elements(dtypes.FLOAT32, 4, "shared"), Elements(dtypes.INT32, 2)
_WARPGROUP_BYTES = WARPGROUP * _VECTOR.nbytes
_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(24), sync.setmaxnreg_inc(240)
_wait_all_but_two, _wait_for_store_reads = wgmma.wait_group(2), tma.store_wait(0)
_ldmatrix, _stmatrix, _tma_prefetch = mma.ldmatrix(), mma.stmatrix(), tma.prefetch(4)


class QBlock(NamedTuple):
    """One block of queries, as one tile of keys meets it."""

    edge: int
    """Whether some of the keys are hidden from some of the queries."""
    head: int
    query: int
    slot: int
    """The block's index in the workspace, or -1 after the last block."""
    n_block: int
    """The index of the tile of keys in its sequence, or with a mask, among the tiles that meet the block."""
    follows: int
    """Whether the tile before also meets the block."""
    partial: int
    """Whether a mask must be read."""


def build(kernel: KernelTraits[WgmmaConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, block_m, head_dim, prescaled = traits.dtype, config.block_m, config.head_dim, traits.prescaled
    capped, listed, blocks = traits.capped, traits.masked, KeyBlocks(block_m, traits.masked)
    dq_by_tma, ordered, v_in_registers = config.dq_by_tma, config.ordered, config.v_in_registers
    first_plane, planes, plane_bytes = shared_planes(traits).start, shared_planes(traits).stop, 4 * block_m

    layout = config.layout(traits)
    smem, statistics_bytes = SharedMemory(layout), layout["statistics"].nbytes
    tile_queue, block_queue = TileQueue(layout["work_tiles"]), WorkQueue(layout["q_blocks"])
    kv_tile, q_tile = (SwizzledTile(dtype, rows, head_dim, rank=4) for rows in (BLOCK_N, block_m))
    ds_tile = SwizzledTile(dtype, BLOCK_N, block_m)
    pipeline_kv = TmaPipeline(config.kv_stages, layout["kv_barriers"], 4 * CONSUMERS)
    pipeline_q = TmaPipeline(config.stages, layout["q_barriers"], 4 * CONSUMERS)

    gemm_s, gemm_dp = Wgmma(kv_tile, q_tile), Wgmma(None if v_in_registers else kv_tile, q_tile)
    gemm_dkv = Wgmma(None, q_tile, b_transposed=True)
    gemm_dq = Wgmma(ds_tile, replace(kv_tile, columns=BOX_COLUMNS), a_transposed=True, b_transposed=True)
    S, DKV, DQ = gemm_s.accumulator, gemm_dkv.accumulator, gemm_dq.accumulator
    scheduler, q_scheduler = BackwardScheduler(BLOCK_N, traits.packed), BackwardScheduler(block_m, traits.packed)
    # 128 queries an iteration leave no registers to preload the lse.
    softmax = SoftmaxBackward(traits, block_m, preloaded=0 if head_dim == 64 else 8)
    dkv_store, fence_a = GradientStore(dtype, head_dim), wgmma.fence_operand(S.operand_words, dtype)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_bwd_wgmma(
        sources: TmaSources,
        dk: Gradient,
        dv: Gradient,
        workspace: Workspace,
        params: ScoreParams,
        seqlens: SeqlenInfo,
        schedule: Schedule,
    ) -> None:
        # Prefetch the TMA descriptors, and initialise the barriers
        if cuda.threadIdx.x == CONSUMERS * WARPGROUP:
            tma.prefetch_tensormap(sources.q.map)
            tma.prefetch_tensormap(sources.do.map)
            mbarrier.init(smem.barrier(DS_FULL), 4 * CONSUMERS)
            mbarrier.init(smem.barrier(RAGGED), 1)
            for i in unrolled(CONSUMERS * DQ_WRITERS):
                mbarrier.init(smem.barrier(DQ_FULL + i), 4)
            for i in unrolled(CONSUMERS):
                mbarrier.init(smem.barrier(DQ_EMPTY + i), 1)
            pipeline_kv.init()
            pipeline_q.init()
        cuda.syncthreads()

        # Specialize the warps, and move the last warpgroup's registers to the consumers
        wg = warpgroup()
        if wg == CONSUMERS:
            _setmaxnreg_dec()
            role = i32(warp() & 3)
            if role == DQ_WRITERS:
                producer(sources, workspace, transposed(seqlens), schedule)
            elif dq_by_tma and lane() == 0:
                dq_writer(workspace, role)
        else:
            _setmaxnreg_inc()
            consumer(dk, dv, workspace, params, transposed(seqlens), wg)

    @device
    def put_block(q_iter: int, block: QBlock) -> None:
        entry = block_queue.entry()
        entry[0], entry[1], entry[2], entry[3], entry[4], entry[5], entry[6] = block
        entry[7] = 0
        block_queue.put(q_iter, entry)

    @device
    def get_block(q_iter: int) -> QBlock:
        entry = block_queue.entry()
        block_queue.get(entry, q_iter)
        return QBlock(entry[0], entry[1], entry[2], entry[3], entry[4], entry[5], entry[6])

    @device
    def plane_address(workspace: Workspace, block: int, plane: int) -> int:
        """The address of one plane of a block's statistics, in global memory."""
        return workspace.statistics + (block * planes + plane) * plane_bytes

    @device
    def statistics_of(q_iter: int) -> int:
        return smem.statistics(pipeline_q.stage(q_iter))

    # The producer warp. A stage that runs past its sequence lands on `RAGGED`, and `ragged_iter` counts those

    @device
    def producer(sources: TmaSources, workspace: Workspace, seqlens: SeqlenInfo, schedule: Schedule) -> None:
        tile_iter, q_iter, ragged_iter = i32(0), i32(0), i32(0)
        # Every tile is drawn, even a block's first, so that none waits for a tile whose block has yet to start.
        index = warp_atomic_inc(workspace.tile_counter)
        while index < schedule.tiles:
            if listed:
                tile, count = scheduler.listed_tile(seqlens, schedule, index)
            else:
                tile, count = scheduler.ascending_tile(seqlens, schedule, index), 0
            if tile.first_row < tile.rows:
                q_iter, ragged_iter = load_tile(
                    sources, workspace, seqlens, tile, count, tile_iter, q_iter, ragged_iter
                )
                tile_iter = i32(tile_iter + 1)
            index = warp_atomic_inc(workspace.tile_counter)

        # End with a tile of -1 iterations, and two blocks of slot -1
        full_barrier = pipeline_kv.full_barrier(pipeline_kv.producer_wait(tile_iter))
        if lane() == 0:
            for i in unrolled(2):
                put_block(q_iter + i, QBlock(0, 0, 0, -1, 0, 0, 0))
            tile_queue.put_tile(tile_iter, (0, 0, 0, 0, 0, 0, 0, 0), -1, 0)
            mbarrier.arrive(full_barrier)

    @device
    def load_tile(
        sources: TmaSources,
        workspace: Workspace,
        seqlens: SeqlenInfo,
        tile: WorkTile,
        count: int,
        tile_iter: int,
        q_iter: int,
        ragged_iter: int,
    ) -> tuple[int, int]:
        """`count` is the length of its list, if it has one. Returns the new `q_iter` and `ragged_iter`."""
        # Publish the work tile, and prefetch its K and V
        begin, end = (i32(0), i32(count * block_m)) if listed else scheduler.key_range(seqlens, tile, 1)
        lowest, highest = i32(begin & -block_m), i32(end - 1 & -block_m)
        iters = i32(divide(highest - lowest + block_m, block_m)[0] * sources.heads_per_tile) if end > begin else i32(0)
        head, cursor = i32(tile.head * sources.heads_per_tile), highest
        if lane() == 0:
            tile_queue.put_tile(tile_iter, tile, iters, 0)
        if iters == 0:
            full_barrier = pipeline_kv.full_barrier(pipeline_kv.producer_wait(tile_iter))
            if lane() == 0:
                mbarrier.arrive(full_barrier)
        elif lane() == 0:
            prefetch_kv(sources.k, tile, divide(head, seqlens.group)[0])
            prefetch_kv(sources.v, tile, divide(head, seqlens.group)[0])
        syncwarp()

        # Stream the queries of each head, from last to first. `cursor` is a query, or `block_m` times a list's index
        last_begin, last_end = visible(seqlens, tile, BLOCK_N - 1)
        inner_end = min(visible(seqlens, tile, 0)[1], last_end)
        previous_end = scheduler.previous_end(seqlens, tile) if ordered and not listed else 0
        for i in range(iters):
            if listed:
                entry = registers(2, i32)
                _ENTRY.load(entry, scheduler.list_of(seqlens, tile) + divide(cursor, block_m)[0] * ENTRY_BYTES)
                query, n_block, follows, partial = (
                    blocks.key(entry[0]),
                    entry[1],
                    entry[1] > 0,
                    blocks.is_partial(entry[0]),
                )
            else:
                query, n_block, follows, partial = (
                    cursor,
                    divide(tile.first_row, BLOCK_N)[0],
                    cursor < previous_end,
                    False,
                )
            edge = (query < last_begin) | (query + block_m > inner_end)
            index = q_scheduler.workspace_block(workspace, tile.batch, head, tile.k_start, query)
            block = QBlock(i32(edge), head, query, index, n_block, i32(follows), i32(partial))
            ragged_iter = load_q_do(sources, workspace, tile, block, seqlens.seqlen_k, q_iter, ragged_iter)
            if i == 0:  # the stage of K and V is the last to come free
                ragged_iter = load_k_v(sources, seqlens, tile_iter, ragged_iter)
            q_iter, cursor = i32(q_iter + 1), i32(cursor - block_m)
            if cursor < lowest:
                head, cursor = i32(head + 1), highest
        return q_iter, ragged_iter

    @device
    def prefetch_kv(source: TmaSource, tile: WorkTile, head: int) -> None:
        for box in unrolled(head_dim // BOX_COLUMNS):
            token = tile.q_start + tile.first_row
            _tma_prefetch(source.map, box * BOX_COLUMNS, token, head * source.headed, tile.batch * source.batched)

    @device
    def load_q_do(
        sources: TmaSources,
        workspace: Workspace,
        tile: WorkTile,
        block: QBlock,
        room: int,
        q_iter: int,
        ragged_iter: int,
    ) -> int:
        stage = pipeline_q.producer_wait(q_iter)
        target, full_barrier = smem.q(stage), pipeline_q.full_barrier(stage)
        valid = i32(tile.kv_length - block.query)
        ragged = (valid < block_m) & (tile.k_start + tile.kv_length < room)
        if lane() == 0:
            barrier, token = smem.barrier(RAGGED) if ragged else full_barrier, i32(tile.k_start + block.query)
            put_block(q_iter, block)
            mbarrier.arrive_expect_tx(barrier, 2 * q_tile.nbytes + statistics_bytes)
            load_pair(q_tile, target, barrier, (sources.q, sources.do), tile.batch, block.head, token)
            statistics = plane_address(workspace, block.slot, first_plane)
            bulk.load(statistics_of(q_iter), statistics, statistics_bytes, barrier)
        return finish_ragged(q_tile, target, full_barrier, valid, ragged, ragged_iter)

    @device
    def load_k_v(sources: TmaSources, seqlens: SeqlenInfo, tile_iter: int, ragged_iter: int) -> int:
        """The tile is read back from the queue, as this warp is short of registers."""
        stage = pipeline_kv.producer_wait(tile_iter)
        target, full_barrier = smem.k(stage), pipeline_kv.full_barrier(stage)
        tile = tile_queue.get_tile(tile_iter)[0]
        valid, head = i32(tile.q_length - tile.first_row), divide(tile.head * sources.heads_per_tile, seqlens.group)[0]
        ragged = (valid < BLOCK_N) & (tile.q_start + tile.q_length < seqlens.seqlen_q)
        if lane() == 0:
            barrier, token = smem.barrier(RAGGED) if ragged else full_barrier, i32(tile.q_start + tile.first_row)
            mbarrier.arrive_expect_tx(barrier, 2 * kv_tile.nbytes)
            load_pair(kv_tile, target, barrier, (sources.k, sources.v), tile.batch, head, token)
        return finish_ragged(kv_tile, target, full_barrier, valid, ragged, ragged_iter)

    @device
    def load_pair(shape: SwizzledTile, target: int, barrier: int, pair: Any, batch: int, head: int, token: int) -> None:
        for i in unrolled(2):
            source = pair[1] if i else pair[0]
            outer = head * source.headed, batch * source.batched
            shape.load(target + i * shape.nbytes, source.map, barrier, token, 0, outer)

    @device
    def finish_ragged(
        shape: SwizzledTile, pair: int, full_barrier: int, valid: int, ragged: bool, ragged_iter: int
    ) -> int:
        syncwarp()
        if ragged:
            mbarrier.wait(smem.barrier(RAGGED), ragged_iter & 1)
            commit_ragged(shape, pair, 2, valid, full_barrier)
        return i32(ragged_iter + ragged)

    # The consumer warpgroups

    @device
    def consumer(
        dk: Gradient, dv: Gradient, workspace: Workspace, params: ScoreParams, seqlens: SeqlenInfo, wg: int
    ) -> None:
        acc_dk, acc_dv, v_fragments = DKV.registers(), DKV.registers(), registers(head_dim // 4, u32)
        resident, tile_iter, q_iter = (acc_dk, acc_dv, v_fragments), i32(0), i32(0)
        while True:
            # Wait for the next work tile, and its K and V
            k = i32(smem.k(pipeline_kv.consumer_wait(tile_iter)))
            iters = uniform(tile_queue.get_tile(tile_iter)[1])
            if iters < 0:
                break
            DKV.zero(acc_dk)
            DKV.zero(acc_dv)

            # The mainloop
            if iters > 0:
                if v_in_registers:
                    for i in unrolled(head_dim // 16):
                        _ldmatrix(part(v_fragments, 4 * i), matrix_address(k + kv_tile.nbytes, i))
                iteration(resident, params, seqlens, workspace, (k, wg, tile_iter, q_iter), False)
                end, q_iter = i32(q_iter + iters), i32(q_iter + 1)
                while q_iter < end:
                    # This zero keeps the descriptors from being worked out before the loop, and held in registers.
                    zero = q_iter >> 31
                    coords = i32(k + zero), i32(wg + zero), i32(tile_iter + zero), q_iter
                    iteration(resident, params, seqlens, workspace, coords, True)
                    q_iter = i32(q_iter + 1)
                last_dq(workspace, k, wg, tile_iter, i32(q_iter - 1))
            else:
                pipeline_kv.consumer_release(tile_iter)

            # Epilogue, through the shared memory where this warp's next ds will go
            tile, row = tile_queue.get_tile(tile_iter)[0], warp_row()
            buffer = ds_tile.address(smem.ds(q_iter & 1), row, 0)
            dkv_store.store(acc_dv, dv, tile, (row, 0), True, buffer)
            dkv_store.store(acc_dk, dk, tile, (row, 0), True, buffer)
            tile_iter = i32(tile_iter + 1)

        # Lead the dQ writers to the entries that follow the last block
        if dq_by_tma and lane() == 0:
            mbarrier.wait(smem.barrier(DQ_EMPTY + wg), q_iter & 1 ^ 1)
            for i in unrolled(2):
                mbarrier.arrive(dq_full((q_iter + i) * CONSUMERS + wg)[0])

    @device
    def iteration(
        resident: Any, params: ScoreParams, seqlens: SeqlenInfo, workspace: Workspace, coords: Any, later: bool
    ) -> None:
        """One block of queries. If it is `later` than its tile's first, it also computes the previous block's dQ."""
        (acc_dk, acc_dv, v_fragments), (k, wg, tile_iter, q_iter) = resident, coords
        s, dp, acc_dq = S.registers(), S.registers(), DQ.registers()
        p, ds = S.operand(), S.operand()

        # s.T = k @ q.T and dp.T = v @ dO.T
        stage = pipeline_q.consumer_wait(q_iter)
        q, do, v = smem.q(stage), smem.do(stage), v_fragments if v_in_registers else k + kv_tile.nbytes
        block, lse = get_block(q_iter), S.column_vector()
        if not capped:  # once the wgmmas have started, a load waits long behind their reads of shared memory
            softmax.preload_lse(lse, statistics_of(q_iter))
        gemm_s.mma_async(s, k, wgmma.ROWS * wg, q, False)
        gemm_dp.mma_async(dp, v, wgmma.ROWS * wg, do, False)

        # p and ds
        softmax_backward((s, dp, lse), params, seqlens, workspace, block, tile_iter, q_iter)
        S.to_operand(p, s)
        S.to_operand(ds, dp)
        fence_a(p)
        fence_a(ds)

        # Write ds to shared memory, and issue the previous dq = ds @ k, dv += p.T @ dO and dk += ds.T @ q
        if later:
            mbarrier.wait(smem.barrier(DS_FULL), q_iter & 1 ^ 1)
        for i in unrolled(block_m // 16):
            _stmatrix(matrix_address(smem.ds(q_iter & 1), i), part(ds, 4 * i))
        if later:
            issue_dq(acc_dq, k, wg, i32(q_iter - 1))
        gemm_dkv.mma_async(acc_dv, p, 0, do, later)
        gemm_dkv.mma_async(acc_dk, ds, 0, q, later)

        # Pass dq on while the other two run
        if later:
            _wait_all_but_two()
            gemm_dq.fence_operand(acc_dq)
            dq_to_shared(acc_dq, wg, i32(q_iter - 1))
        tma.fence_proxy_async()
        syncwarp()
        if lane() == 0:  # this also says that the warp has done with the previous ds, whose buffer the next will take
            mbarrier.arrive(smem.barrier(DS_FULL))
        if later:
            commit_dq(acc_dq, workspace, wg, i32(q_iter - 1))
        wait_all()
        gemm_dkv.fence_operand(acc_dv)
        gemm_dkv.fence_operand(acc_dk)
        fence_a(p)
        fence_a(ds)
        pipeline_q.consumer_release(q_iter)

    @device
    def softmax_backward(
        tiles: Any,
        params: ScoreParams,
        seqlens: SeqlenInfo,
        workspace: Workspace,
        block: QBlock,
        tile_iter: int,
        q_iter: int,
    ) -> None:
        """Wait for s and dp, and replace them by p and ds."""
        (s, dp, lse), statistics = tiles, statistics_of(q_iter)
        if not capped:  # the exponentials overlap the wgmma of dp
            huge = softmax.is_huge(lse, statistics)
            wait_all_but_one()
            gemm_s.fence_operand(s)
            if prescaled:
                softmax.scale_scores(s, params)
            if listed and block.partial:
                softmax.mask_scores(s, params, coordinates(block, tile_iter))
            if huge:
                softmax.subtract_row_max(s, params, plane_address(workspace, get_block(q_iter).slot, ROW_MAX))
            softmax.s_to_p(s, params, lse, statistics)
            if block.edge:
                zero_hidden(s, seqlens, block, tile_iter)
            gemm_s.fence_operand(s)
            wait_all()
            gemm_dp.fence_operand(dp)
            softmax.dp_to_ds(dp, s, statistics)
        else:
            coords = coordinates(block, tile_iter)
            wait_all()
            gemm_s.fence_operand(s)
            gemm_dp.fence_operand(dp)
            if listed and not block.partial:
                softmax.unmasked.of_query_columns(s, dp, params, statistics, coords)
            else:
                softmax.of_query_columns(s, dp, params, statistics, coords)
            if block.edge:
                zero_hidden(s, seqlens, block, tile_iter)
                zero_hidden(dp, seqlens, block, tile_iter)

    @device
    def coordinates(block: QBlock, tile_iter: int) -> tuple[int, ...]:
        """The `coords` of `SoftmaxBackward`."""
        tile = tile_queue.get_tile(tile_iter)[0]
        key, last = i32(tile.first_row + thread_row()), i32(tile.q_length - 1)
        return tile.batch, block.head, block.query, i32(tile.kv_length - 1), min(key, last), min(i32(key + 8), last)

    @device
    def zero_hidden(acc: Registers, seqlens: SeqlenInfo, block: QBlock, tile_iter: int) -> None:
        tile = tile_queue.get_tile(tile_iter)[0]
        upper, lower = visible(seqlens, tile, thread_row()), visible(seqlens, tile, thread_row() + 8)
        softmax.zero_hidden(acc, block.query, upper, lower)

    @device
    def issue_dq(acc_dq: Registers, k: int, wg: int, q_iter: int) -> None:
        """The warpgroups divide a block's dQ by rows if the heads are small, and else by columns."""
        if head_dim == BOX_COLUMNS:
            gemm_dq.mma_async(acc_dq, smem.ds(q_iter & 1), wgmma.ROWS * wg, k, False)
        else:
            gemm_dq.mma_async(acc_dq, smem.ds(q_iter & 1), 0, k + wg * kv_tile.box_bytes, False)

    @device
    def dq_to_shared(acc_dq: Registers, wg: int, q_iter: int) -> None:
        """Each warp must then fence its shared memory for TMA, and `commit_dq`."""
        if dq_by_tma:
            mbarrier.wait(smem.barrier(DQ_EMPTY + wg), q_iter & 1 ^ 1)
            for i in unrolled(DQ.count // 4):
                _VECTOR.store(smem.dq(wg) + thread_offset() + i * _WARPGROUP_BYTES, part(acc_dq, 4 * i))

    @device
    def commit_dq(acc_dq: Registers, workspace: Workspace, wg: int, q_iter: int) -> None:
        if not dq_by_tma:
            target = workspace.dq_accum + (get_block(q_iter).slot * CONSUMERS + wg) * DQ_PART_BYTES + thread_offset()
            for i in unrolled(DQ.count // 4):
                bulk.red_add_v4(target + i * _WARPGROUP_BYTES, part(acc_dq, 4 * i))
        elif lane() == 0:
            mbarrier.arrive(dq_full(q_iter * CONSUMERS + wg)[0])

    @device
    def last_dq(workspace: Workspace, k: int, wg: int, tile_iter: int, q_iter: int) -> None:
        """The dQ of a tile's last block, which has no later iteration to compute it."""
        acc_dq = DQ.registers()
        mbarrier.wait(smem.barrier(DS_FULL), q_iter & 1)
        issue_dq(acc_dq, k, wg, q_iter)
        wait_all()
        gemm_dq.fence_operand(acc_dq)
        pipeline_kv.consumer_release(tile_iter)
        dq_to_shared(acc_dq, wg, q_iter)
        tma.fence_proxy_async()
        syncwarp()
        commit_dq(acc_dq, workspace, wg, q_iter)

    @device
    def thread_offset() -> int:
        return (cuda.threadIdx.x & WARPGROUP - 1) * _VECTOR.nbytes

    @device
    def matrix_address(tile: int, k_step: int) -> int:
        """The address that this lane gives to `ldmatrix` or `stmatrix`, for 16 columns of its warp's keys."""
        row, column = ldmatrix_a()
        first = kv_tile.address(tile, warp_row() + row, column)
        return i32((first ^ 32 * (k_step & 3)) + (k_step >> 2) * kv_tile.box_bytes)

    # The dQ writers

    @device
    def dq_full(number: int) -> tuple[int, int]:
        """The barrier and the parity of a block's part with that number. Each has one consumer and one writer."""
        phase, barrier = divide(number, CONSUMERS * DQ_WRITERS)
        return i32(smem.barrier(DQ_FULL + barrier)), i32(phase & 1)

    @device
    def dq_writer(workspace: Workspace, number: int) -> None:
        while True:
            (barrier, parity), (q_iter, wg) = dq_full(number), divide(number, CONSUMERS)
            mbarrier.wait(barrier, parity)
            block = get_block(q_iter)
            if block.slot < 0:
                break
            index = block.slot * CONSUMERS + wg
            target, semaphore = workspace.dq_accum + index * DQ_PART_BYTES, workspace.dq_semaphores + 4 * index
            if not ordered:
                bulk.reduce_add(target, smem.dq(wg), DQ_PART_BYTES)
            elif block.follows:
                bulk.semaphore_wait(semaphore, block.n_block)
                bulk.reduce_add(target, smem.dq(wg), DQ_PART_BYTES)
            else:
                bulk.store(target, smem.dq(wg), DQ_PART_BYTES)
            tma.store_commit()
            _wait_for_store_reads()
            mbarrier.arrive(smem.barrier(DQ_EMPTY + wg))
            if ordered:
                bulk.semaphore_release(semaphore, block.n_block + 1)
            number = i32(number + DQ_WRITERS)

    return attention_bwd_wgmma
