"""Attention forward on Hopper, after FlashAttention-3: persistent, warp-specialized, with TMA loads and wgmma.

For a work tile of queries, and for each block j of the keys that they see:

    s = mask(q @ k[j].T)                            [block_m, block_n]      block_m is 64 for each consumer
    p = exp((s - row_max) * softmax_scale)          the online softmax, which may rescale acc_o
    acc_o += p @ v[j]                               [block_m, head_dim_v]
    o = acc_o / row_sum                             after the last block

| Warps | Role |
|---|---|
| 2 or 3 consumer warpgroups | Each computes s, p and acc_o for its 64 queries, and stores them |
| The first warp of the last warpgroup | The producer: it schedules tiles, and fills the pipelines of Q, K and V |
| The second | Checks the lengths |

For a cache of fp8, or of small pages, all four warps of that warpgroup are producers. Each gathers a quarter of the
rows of K and V by `cp.async`, and widens them.

Intra-warpgroup overlap: an iteration issues `q @ k[j].T` together with `p[j - 1] @ v[j - 1]`, and takes the softmax of
the first while the second runs. So V's pipeline is one block behind K's. Its first stage is blank, as are the last
of Q's and K's. Ping-pong: named barriers make the warpgroups issue in rotation, so that one multiplies while the others
take their softmax. The iterations run on from one work tile into the next, so the epilogue is overlapped too.

With a mask, a tile takes only the blocks on its list, and the producer loads the mask's entries for the partial ones.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.checks import Faults
from numbakern.attention.classify_plans import ENTRY_BYTES
from numbakern.attention.fp8 import scale_of
from numbakern.attention.mask import Mask
from numbakern.attention.mixed import PrefillScheduler
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.paged_kv import PageLookup, check_lengths, find_page, report_page
from numbakern.attention.params import BOX_COLUMNS, Inputs, Output, Schedule, ScoreParams, SeqlenInfo, TmaSource
from numbakern.attention.prefill.plans import WgmmaConfig, gathers
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import KeyBlocks, TileQueue, TileScheduler, WorkTile, query_of
from numbakern.attention.softmax import ROW_STATS, ROW_SUM, STATE, Epilogue, OnlineSoftmax, row_of
from numbakern.attention.tiles import CacheRows, KVCache, commit_ragged, commit_without_load
from numbakern.base.dtypes import INT32
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address, TensorMap
from numbakern.ptx import mbarrier, memory, mma, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, WARPGROUP, lane, syncwarp, uniform, vote_any, warp, warp_atomic_inc, warpgroup
from numbakern.tiles.accumulator import Accumulator, ldmatrix_a, thread_row, warp_row
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import TmaStore, Wgmma, wait_all, wait_all_but_one

_REGISTERS = {2: (40, 232), 3: (32, 160)}
"""For each count of consumers: the registers of a producer thread, and of a consumer thread."""
_GATHERING_REGISTERS = 56, 224
_PRODUCERS_BARRIER = 4
_INDEX = Elements(INT32, 1, "shared")
_wait_for_k, _wait_for_v = memory.cp_async_wait(1), memory.cp_async_wait(0)
_tma_load, _ldmatrix = tma.load(4), mma.ldmatrix()


class KVBlock(NamedTuple):
    """`block_n` keys or values, from `key` on, of the sequence at `k_start`."""

    batch: int
    head: int
    key: int
    k_start: int
    kv_length: int


def build(kernel: KernelTraits[WgmmaConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, head_dim, head_dim_v, paged = traits.dtype, traits.head_dim, traits.head_dim_v, traits.paged
    block_m, block_n, consumers, cluster = config.block_m, config.block_n, config.consumers, config.cluster
    q_in_registers, tma_store = config.q_in_registers, not traits.packed
    q_early = q_in_registers or config.q_stages > 1  # whether Q's stage comes free before a tile's last iteration
    key_alignment = kernel.page_rows or 1  # a box must not straddle pages
    listed, staged = traits.masked, config.mask_stages > 0
    gathering, fp8, mixed = gathers(kernel), traits.fp8 is not None, kernel.decode_rows > 0
    producers = 4 if gathering else 1
    warp_rows = block_n // producers

    layout = config.layout(traits)
    smem, queue = SharedMemory(layout), TileQueue(layout["work_tiles"])
    q_tile = SwizzledTile(dtype, block_m, round_up(head_dim, BOX_COLUMNS), rank=4)
    k_tile = replace(q_tile, rows=block_n, multicast=cluster)
    v_tile = replace(k_tile, columns=round_up(head_dim_v, BOX_COLUMNS))
    pipeline_q = TmaPipeline(config.q_stages, layout["q_barriers"], 4 * consumers)
    pipeline_k = TmaPipeline(config.stages, layout["k_barriers"], 4 * consumers, cluster, producers)
    pipeline_v = TmaPipeline(config.stages, layout["v_barriers"], 4 * consumers, cluster, producers)
    cache, k_rows, v_rows = KVCache(paged), CacheRows(k_tile, traits.kv_dtype), CacheRows(v_tile, traits.kv_dtype)
    if traits.mask is not None and staged:  # each consumer has stages of its own, for its 64 rows
        mask_tile = SwizzledTile(traits.mask, wgmma.ROWS, block_n, rank=4, swizzle=config.mask_swizzle(traits))
        pipeline_mask = TmaPipeline(config.mask_stages * consumers, layout["mask_barriers"], 4)
    else:
        mask_tile, pipeline_mask = k_tile, pipeline_k

    qk = Wgmma(None if q_in_registers else q_tile, replace(k_tile, columns=head_dim))
    pv = Wgmma(None, v_tile, b_transposed=True)  # a transposed operand comes in whole boxes
    S, scheduler = qk.accumulator, TileScheduler(block_m * cluster, traits.packed, paged=paged)
    work = PrefillScheduler(block_m, kernel.decode_rows) if mixed else scheduler
    mask = Mask(traits, block_n)
    softmax = OnlineSoftmax(S, Accumulator(16, head_dim_v), mask.guards_late)
    epilogue, o_store, o_subtiles = Epilogue(traits), TmaStore(dtype, rank=4), v_tile.columns // BOX_COLUMNS
    blocks, overflow = KeyBlocks(block_n, listed), Overflow(traits)
    fence_p = wgmma.fence_operand(S.operand_words, dtype)
    producer_registers, consumer_registers = _GATHERING_REGISTERS if gathering else _REGISTERS[consumers]
    setmaxnreg_dec, setmaxnreg_inc = sync.setmaxnreg_dec(producer_registers), sync.setmaxnreg_inc(consumer_registers)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_wgmma(
        q: TmaSource,
        k: TmaSource,
        v: TmaSource,
        mask_source: TmaSource,
        o_map: TensorMap,
        out: Output,
        params: ScoreParams,
        seqlens: SeqlenInfo,
        schedule: Schedule,
        inputs: Inputs,
        tile_counter: Address,
        faults: Faults,
    ) -> None:
        if mixed:  # this launch starts while `stream` runs, and so without the wait that would empty L1
            sync.griddepcontrol_launch_dependents()
            cuda.threadfence()

        # Prefetch the TMA descriptors, and initialise the barriers
        if cuda.threadIdx.x == consumers * WARPGROUP:
            tma.prefetch_tensormap(q.map)
            if not gathering:
                tma.prefetch_tensormap(k.map)
                tma.prefetch_tensormap(v.map)
            mbarrier.init(smem.ragged_barrier(), 1)
            pipeline_q.init()
            pipeline_k.init()
            pipeline_v.init()
            if staged:
                pipeline_mask.init()
        if cluster > 1:
            sync.cluster_sync()
        else:
            cuda.syncthreads()

        # Specialize the warps, and move the producer's registers to the consumers
        wg, call = warpgroup(), Call(inputs, out, params, seqlens)
        if wg == consumers:
            setmaxnreg_dec()
            if gathering or warp() == 4 * consumers:
                producer((q, k, v, mask_source), call, faults, schedule, tile_counter)
            if warp() == 4 * consumers + 1 and not mixed:
                check_lengths(seqlens, faults, lane(), LANES)
            if mixed and cuda.blockIdx.x == cuda.gridDim.x - 1:
                sync.griddepcontrol_wait()  # so that a launch which waits for this one has waited for `stream` too
        else:
            setmaxnreg_inc()
            consumer(o_map, call, wg)
        if cluster > 1:
            sync.cluster_sync()  # a block must outlive the arrivals that its neighbour sends it

    # The producer warp

    @device
    def producer(sources: tuple[TmaSource, ...], call: Call, faults: Faults, schedule: Schedule, counter: int) -> None:
        (q, k, v, mask_source), (inputs, _, params, seqlens) = sources, call
        lookup = PageLookup(inputs.paged_kv, seqlens, faults)
        index, wave, tile_iter, k_iter = i32(cuda.blockIdx.x // cluster), i32(0), i32(0), i32(0)
        zero, ragged_iter, mask_iter = i32(0), i32(0), i32(0)
        previous = KVBlock(zero, zero, zero, zero, zero)
        if mixed:  # blocks start at any time, so none has a tile of its own
            index = next_tile(wave, counter)
        tiles = work.tiles(seqlens, schedule)
        while index < tiles:
            tile, start, n_blocks = find_work(seqlens, schedule, index)
            if tile.first_row < tile.rows:
                kv_head = divide(tile.head, seqlens.group)[0]

                # Load Q, and each block of K with the previous block of V
                if q_early and loads_q():
                    load_q(q, tile_iter, tile, start, n_blocks)
                for n_block in range(n_blocks):
                    entry = blocks.block(start, n_block, n_blocks)
                    block = KVBlock(tile.batch, kv_head, blocks.key(entry), tile.k_start, tile.kv_length)
                    if gathering:
                        gather_kv(inputs, lookup, block, previous, k_iter)
                    else:
                        stage = pipeline_k.producer_wait(k_iter)
                        load_kv(k_tile, smem.k(stage), pipeline_k.full_barrier(stage), k, lookup, block, True)
                        ragged_iter = load_v(v, lookup, previous, k_iter, ragged_iter)
                    previous, k_iter = block, i32(k_iter + 1)
                    if not q_early and n_block == 0 and loads_q():
                        load_q(q, tile_iter, tile, start, n_blocks)
                    if staged and blocks.is_partial(entry) and loads_q():
                        mask_iter = load_mask(mask_source, params, tile, block.key, mask_iter)
                tile_iter = i32(tile_iter + 1)
            wave = i32(wave + 1)
            index = next_tile(wave, counter)

        # Load the last block of V, and end with a tile of no iterations
        if gathering:
            gather_kv(inputs, lookup, KVBlock(zero, zero, zero, zero, zero), previous, k_iter)
        else:
            load_v(v, lookup, previous, k_iter, ragged_iter)
            commit_without_load(pipeline_k.full_barrier(pipeline_k.producer_wait(k_iter)))
        if loads_q():
            full_barrier = pipeline_q.full_barrier(pipeline_q.producer_wait(tile_iter))
            if lane() == 0:
                queue.put_tile(tile_iter, (0, 0, 0, 0, 0, 0, 0, 0), 0, 0)
            commit_without_load(full_barrier)

    @device
    def loads_q() -> bool:
        """Whether this producer warp is the first."""
        return warp() == 4 * consumers if gathering else True

    @device
    def find_work(seqlens: SeqlenInfo, schedule: Schedule, index: int) -> tuple[WorkTile, int, int]:
        """A work tile, and the start and the count of its blocks of keys. One that sees no key takes a block too."""
        if listed:
            tile, count = scheduler.listed_tile(seqlens, schedule, index)
            return tile, scheduler.list_of(seqlens, tile), max(count, i32(1))
        tile = work.work_tile(seqlens, schedule, index)
        begin, end = scheduler.key_range(seqlens, tile, 1)
        first_key = i32(begin & -key_alignment)
        return tile, first_key, max(divide(max(end - first_key, 0) + block_n - 1, block_n)[0], i32(1))

    @device
    def load_mask(source: TmaSource, params: ScoreParams, tile: WorkTile, key: int, mask_iter: int) -> int:
        """A mask that is the same for all queries has boxes of one row. Returns the new `mask_iter`."""
        by_rows = params.mask.strides[2] != 0
        for wg in unrolled(consumers):
            stage = pipeline_mask.producer_wait(mask_iter + wg)
            if lane() == 0:
                full_barrier, row = pipeline_mask.full_barrier(stage), (tile.first_row + wgmma.ROWS * wg) * by_rows
                mbarrier.arrive_expect_tx(full_barrier, mask_tile.nbytes if by_rows else block_n * mask_tile.size)
                outer = tile.head * source.headed, tile.batch * source.batched
                mask_tile.load(smem.mask(stage), source.map, full_barrier, row, key, outer)
            syncwarp()
        return i32(mask_iter + consumers)

    @device
    def next_tile(wave: int, counter: int) -> int:
        """The static schedule runs back and forth across the clusters, which evens out tiles that shrink steadily."""
        cluster_id, clusters = cuda.blockIdx.x // cluster, cuda.gridDim.x // cluster
        if counter:
            return i32((0 if mixed else clusters) + draw(wave, counter))
        return i32(wave * clusters + (clusters - 1 - cluster_id if wave & 1 else cluster_id))

    @device
    def draw(wave: int, counter: int) -> int:
        if gathering:
            if cuda.threadIdx.x == consumers * WARPGROUP:
                _INDEX.write(smem.drawn(wave & 1), memory.atom_add(counter, 1))
            sync.bar_sync(_PRODUCERS_BARRIER, WARPGROUP)
            return _INDEX.read(smem.drawn(wave & 1))
        return warp_atomic_inc(counter)

    @device
    def load_q(q: TmaSource, tile_iter: int, tile: WorkTile, start: int, n_blocks: int) -> None:
        """Q's full barrier also publishes the work tile."""
        stage = pipeline_q.producer_wait(tile_iter)
        target, full_barrier = smem.q(stage), pipeline_q.full_barrier(stage)
        row = i32(tile.first_row + (sync.cluster_rank() * block_m if cluster > 1 else 0))
        if lane() == 0:
            mine = tile.batch, tile.head, row, tile.rows, tile.q_start, tile.q_length, tile.k_start, tile.kv_length
            queue.put_tile(tile_iter, mine, n_blocks, 0 if listed else start)
            mbarrier.arrive_expect_tx(full_barrier, q_tile.nbytes)
            outer = tile.head * q.headed, tile.batch * q.batched
            q_tile.load(target, q.map, full_barrier, tile.q_start + row, 0, outer)
        syncwarp()

    @device
    def load_v(v: TmaSource, lookup: PageLookup, block: KVBlock, k_iter: int, ragged_iter: int) -> int:
        """A block that runs past its sequence lands on `ragged_barrier`, to be cleared. Returns the count of those."""
        stage = pipeline_v.producer_wait(k_iter)
        target, full_barrier = smem.v(stage), pipeline_v.full_barrier(stage)
        valid = i32(block.kv_length - block.key)
        ragged = (valid < block_n) & (block.k_start + block.kv_length < lookup.seqlens.seqlen_k or paged)
        if k_iter == 0:
            commit_without_load(full_barrier)
            return ragged_iter
        load_kv(v_tile, target, smem.ragged_barrier() if ragged else full_barrier, v, lookup, block, False)
        if ragged:
            mbarrier.wait(smem.ragged_barrier(), ragged_iter & 1)
            commit_ragged(v_tile, target, 1, max(valid, 0), full_barrier)
        return i32(ragged_iter + ragged)

    @device
    def load_kv(
        shape: SwizzledTile,
        target: int,
        barrier: int,
        source: TmaSource,
        lookup: PageLookup,
        block: KVBlock,
        reports: bool,
    ) -> None:
        """From a paged cache, each lane loads the boxes of one page."""
        batch, head, key, k_start, kv_length = block
        if lane() == 0:
            mbarrier.arrive_expect_tx(barrier, shape.nbytes)
        if paged:
            syncwarp()
            row = i32(lane() * key_alignment)
            if row < block_n:  # a page that does not exist lies outside the tensor map, and loads as zeros
                page, slot, exists = i32(0), i32(0), False
                if key + row < kv_length:
                    page, slot, exists = find_page(lookup.paged_kv, batch, key + row)
                for box in unrolled(shape.columns // BOX_COLUMNS):
                    address, matrix = target + box * shape.box_bytes + row * shape.swizzle, page * source.batched
                    outer = head * source.headed, matrix if exists else -1
                    _tma_load(address, source.map, barrier, box * BOX_COLUMNS, slot, *outer)
                if reports & (key + row < kv_length) & (not exists):
                    report_page(lookup.seqlens, lookup.paged_kv, lookup.faults, batch, key + row)
        elif lane() == 0:
            head_and_batch = head * source.headed, batch * source.batched
            shape.load(target, source.map, barrier, k_start + key, 0, head_and_batch)
        syncwarp()

    @device
    def gather_kv(inputs: Inputs, lookup: PageLookup, block: KVBlock, previous: KVBlock, k_iter: int) -> None:
        """K of `block` and V of `previous`. K arrives while V's stage is awaited, and V while K is widened."""
        first_row, missing = i32((warp() & 3) * warp_rows), registers(1, i32)
        missing[0] = -1
        source = find_rows(inputs, block, first_row, missing)[0]
        if paged and missing[0] >= 0:
            report_page(lookup.seqlens, lookup.paged_kv, lookup.faults, block.batch, missing[0])
        ahead = i32(block.key + block_n + first_row + lane())
        if paged and ahead < block.kv_length:
            memory.prefetch_to_l1(
                at(inputs.paged_kv.table.array, block.batch, divide(ahead, inputs.paged_kv.page_size)[0])
            )
        stage = pipeline_k.producer_wait(k_iter)
        k_rows.gather(smem.k(stage), first_row, warp_rows, source, inputs.head_dim)
        memory.cp_async_commit()

        source = find_rows(inputs, previous, first_row, missing)[1]
        pipeline_v.producer_wait(k_iter)
        v_rows.gather(smem.v(stage), first_row, warp_rows, source, inputs.head_dim_v)
        memory.cp_async_commit()

        _wait_for_k()
        commit_rows(k_rows, smem.k(stage), first_row, pipeline_k.full_barrier(stage))
        _wait_for_v()
        commit_rows(v_rows, smem.v(stage), first_row, pipeline_v.full_barrier(stage))

    @device
    def find_rows(inputs: Inputs, block: KVBlock, first_row: int, missing: Registers) -> tuple[int, int]:
        """The addresses of this lane's key and value, or 0."""
        tile = WorkTile(block.batch, block.head, 0, 0, 0, 0, block.k_start, block.kv_length)
        key, value, valid = cache.find(inputs, tile, i32(block.key + first_row + lane()), missing)
        return (key, value) if valid else (0, 0)

    @device
    def commit_rows(rows: CacheRows, tile: int, first_row: int, full_barrier: int) -> None:
        if fp8:
            rows.widen_gathered(tile, first_row, warp_rows)
        tma.fence_proxy_async()
        commit_without_load(full_barrier)

    # The consumer warpgroups

    @device
    def consumer(o_map: int, call: Call, wg: int) -> None:
        (inputs, _, params, seqlens), mask_iter = call, wg
        s, p = S.registers(), S.operand()
        acc_o, q_fragments = registers(pv.count, f32), registers(head_dim // 4, u32)
        state, row_stats, softmax_scale = registers(STATE, f32), registers(ROW_STATS, f32), mask.softmax_scale(params)
        fill(p, S.operand_words, 0)
        softmax.reset(state)
        if wg == consumers - 1:
            sync.bar_arrive(1, 2 * WARPGROUP)  # warpgroup 0 starts the ping-pong

        tile_iter, k_iter, accumulate = i32(0), i32(0), False
        while True:
            # Wait for the next work tile and its Q
            q_smem = smem.q(pipeline_q.consumer_wait(tile_iter))
            tile, count, block = queue.get_tile(tile_iter)
            n_blocks = uniform(count)
            if listed:
                entry = scheduler.list_of(seqlens, tile)
                block = blocks.block(entry, 0, 0)
            if q_in_registers:
                for i in unrolled(head_dim // 16):
                    row, column = ldmatrix_a()
                    _ldmatrix(part(q_fragments, 4 * i), q_tile.address(q_smem, warp_row() + row, 16 * i + column))
            q = q_fragments if q_in_registers else q_smem
            index = tile.first_row + thread_row()
            queries = query_of(seqlens, tile, tile.head, index), query_of(seqlens, tile, tile.head, index + 8)
            k_scale = scale_of(inputs.k_scale, divide(tile.head, seqlens.group)[0]) if fp8 else f32(1)

            # The first iteration, whose p @ v completes the previous tile
            issue_gemms(s, q, acc_o, p, accumulate, k_iter, wg)
            if q_in_registers or n_blocks == 1:
                pipeline_q.consumer_release(tile_iter)
            softmax.finalize(row_stats, state)
            softmax.reset(state)
            if n_blocks > 0:
                if fp8:
                    S.scale(s, k_scale)
                mask_iter, unguarded = apply_mask(s, params, tile.batch, queries, block, mask_iter)
                softmax.update(state, s, softmax_scale, unguarded)
            wait_for_pv(s, acc_o, p, k_iter)
            S.to_operand(p, s)

            # The previous tile's epilogue
            if tile_iter > 0:
                store_o(acc_o, row_stats, softmax_scale, tile_iter - 1, o_map, call)
            if n_blocks == 0:
                break

            # The mainloop
            last, k_iter, accumulate = i32(k_iter + n_blocks - 1), i32(k_iter + 1), False
            while k_iter <= last:
                if listed:
                    entry += ENTRY_BYTES
                block = blocks.block(entry, 0, 0) if listed else i32(block + block_n)
                issue_gemms(s, q, acc_o, p, accumulate, k_iter, wg)
                if not q_in_registers and k_iter == last:
                    pipeline_q.consumer_release(tile_iter)
                if fp8:
                    S.scale(s, k_scale)
                mask_iter, unguarded = apply_mask(s, params, tile.batch, queries, block, mask_iter)
                row_max_moved = softmax.update(state, s, softmax_scale, unguarded)
                wait_for_pv(s, acc_o, p, k_iter)
                S.to_operand(p, s)
                if row_max_moved:
                    softmax.rescale(state, acc_o)
                k_iter, accumulate = i32(k_iter + 1), True
            tile_iter = i32(tile_iter + 1)

        if wg == 0:
            sync.bar_sync(1, 2 * WARPGROUP)  # take the last consumer's last arrival
        if tma_store:
            o_store.store_tail()

    @device
    def apply_mask(
        s: Registers, params: ScoreParams, batch: int, queries: Any, block: int, mask_iter: int
    ) -> tuple[int, bool]:
        """Returns the new `mask_iter`, and what `Mask.apply` does."""
        if not staged:
            return mask_iter, mask.apply(s, params, batch, queries, block)
        edge = mask.prepare(s, params, batch, queries, block)
        if blocks.is_partial(block):
            row, step = (thread_row() & wgmma.ROWS - 1, 8) if params.mask.strides[2] else (0, 0)
            mask.apply_shared(s, mask_tile, smem.mask(pipeline_mask.consumer_wait(mask_iter)), row, row + step)
            pipeline_mask.consumer_release_fenced(mask_iter)
            mask_iter = i32(mask_iter + consumers)
        if edge:
            mask.hide_edges(s, queries, block)
        return mask_iter, False

    @device
    def issue_gemms(
        s: Registers, q: Any, acc_o: Registers, p: Registers, accumulate: bool, k_iter: int, wg: int
    ) -> None:
        """At this warpgroup's slot in the ping-pong, issue `s = q @ k.T` and `acc_o += p @ v`. Then wait for s."""
        k_smem = smem.k(pipeline_k.consumer_wait(k_iter))
        sync.bar_sync(1 + wg, 2 * WARPGROUP)
        qk.mma_async(s, q, wgmma.ROWS * wg, k_smem, False)
        pv.mma_async(acc_o, p, 0, smem.v(pipeline_v.consumer_wait(k_iter)), accumulate)
        sync.bar_arrive(1 if wg == consumers - 1 else 2 + wg, 2 * WARPGROUP)
        wait_all_but_one()
        qk.fence_operand(s)
        pipeline_k.consumer_release(k_iter)

    @device
    def wait_for_pv(s: Registers, acc_o: Registers, p: Registers, k_iter: int) -> None:
        qk.fence_operand(s)
        # This passes at once, but as a branch it keeps ptxas from putting the wait before the exponentials.
        pipeline_v.consumer_wait(k_iter)
        wait_all()
        pv.fence_operand(acc_o)
        fence_p(p)
        pipeline_v.consumer_release(k_iter)

    @device
    def store_o(
        acc_o: Registers,
        row_stats: Registers,
        softmax_scale: float,
        tile_iter: int,
        o_map: int,
        call: Call,
    ) -> None:
        tile, (inputs, out, _, seqlens) = queue.get_tile(tile_iter)[0], call
        upper, lower = i32(tile.first_row + thread_row()), i32(tile.first_row + thread_row() + 8)
        rows = (
            row_of(tile, tile.head, upper, upper < tile.rows),
            row_of(tile, tile.head, lower, lower < tile.rows),
        )
        if fp8:
            softmax.O.scale(acc_o, scale_of(inputs.v_scale, divide(tile.head, seqlens.group)[0]))
        epilogue.normalize(acc_o, row_stats, softmax_scale, out, rows)
        if tma_store:
            buffer, row = smem.o(warp()), tile.first_row + 16 * warp()
            for i in unrolled(o_subtiles):
                values, outer = part(acc_o, i * o_store.count), (tile.head, tile.batch)
                o_store.store(buffer, tile_iter * o_subtiles + i, values, o_map, row, i * BOX_COLUMNS, outer)
        else:
            epilogue.store(acc_o, out, rows)
        marked = overflow.quads_row(rows, part(row_stats, ROW_SUM))
        if vote_any(marked.exists):
            if tma_store and lane() == 0:
                tma.store_wait_written()
            overflow.redo(call, tile, marked)
            fill(acc_o, pv.count, 0)  # which frees its registers for that

    return attention_wgmma
