"""Decoding on Hopper: Stream-K over the KV cache, in persistent, warp-specialized blocks, with TMA and `mma.sync`.

`scheduler.py` gives each block its *segments*: ranges of one sequence's keys, under a set of KV heads. For each block j
of a segment's keys:

    s = mask(q @ k[j].T)                            [16, block_n / warps_n] for each warp
    p = exp((s - row_max) * softmax_scale)          the online softmax, which may rescale acc_o
    acc_o += p @ v[j]                               [16, head_dim_v]

| Warps | Role |
|---|---|
| `heads` × `warps_m` × `warps_n` consumers | Each has one KV head, 16 pack-GQA rows, and a part of each block of keys |
| The last | The producer: it looks up pages, and fills the pipeline of K and V |

Pages that are too small for TMA's boxes are gathered by `cp.async`, by several producers that take the stages in turn.
Codes of fp8 stay so in shared memory, and each consumer widens its own fragments.
"""

from typing import Any

from numba import cuda

from numbakern.attention.checks import Faults
from numbakern.attention.decode.plans import StreamConfig, kv_swizzle
from numbakern.attention.decode.scheduler import Segment, StreamKScheduler, in_slot, whole_sequence
from numbakern.attention.fp8 import Fp8, scale_of
from numbakern.attention.mask import Mask
from numbakern.attention.mixed import DecodeScheduler, packed_sequence
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.paged_kv import PageLookup, check_lengths, fetch_page, fetched_page, report_page
from numbakern.attention.params import BOX_COLUMNS, Inputs, Output, PagedKV, ScoreParams, SeqlenInfo, TmaSource
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import KeyBlocks, Row, WorkTile, gqa_queries, start_and_length
from numbakern.attention.softmax import ROW_STATS, ROW_SUM, STATE, Epilogue, OnlineSoftmax, WarpCombine, gqa_row
from numbakern.attention.tiles import CacheRows, KVCache
from numbakern.base.integers import ceil_div, round_up
from numbakern.compiler.language import Registers, at, device, f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.ptx import mbarrier, memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, uniform, warp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, ldmatrix_a, ldmatrix_b, quad_lane
from numbakern.tiles.elements import fill
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile

_SECTOR_ENTRIES = 8
"""The entries of a page table in one sector."""
_tma_load, _load_word = tma.load(4), memory.load("global", 4)
_wait_for_all = memory.cp_async_wait(0)
_ldmatrix, _ldmatrix_trans = mma.ldmatrix(), mma.ldmatrix(transposed=True)


def build(kernel: KernelTraits[StreamConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, head_dim, head_dim_v, paged = traits.dtype, traits.head_dim, traits.head_dim_v, traits.paged
    block_n, heads, warps_m, warps_n = config.block_n, config.heads, config.warps_m, config.warps_n
    consumer_warps, warp_keys, box_rows = config.consumer_warps, block_n // warps_n, kernel.page_rows or block_n
    gathers, fp8, mixed = paged and not kernel.page_rows, traits.fp8 is not None, traits.packed
    producers, lane_keys = config.producer_warps(kernel), ceil_div(block_n, LANES)
    boxes = block_n // box_rows  # down one block of keys
    iters_per_lookup = LANES // boxes

    layout = config.layout(traits)
    smem, cache, codes = SharedMemory(layout), KVCache(paged), Fp8(traits.kv_dtype, dtype)
    pipeline = TmaPipeline(config.stages, layout["barriers"], consumer_warps, producer_arrivals=LANES if gathers else 1)
    k_tile, v_tile = (
        SwizzledTile(traits.kv_dtype, heads * block_n, round_up(n, BOX_COLUMNS), swizzle=kv_swizzle(traits, n))
        for n in (head_dim, head_dim_v)
    )
    k_rows, v_rows = CacheRows(k_tile, traits.kv_dtype), CacheRows(v_tile, traits.kv_dtype)
    S, O, subtile = (Accumulator(16, n, dtype) for n in (warp_keys, head_dim_v, 16))  # noqa: E741
    scheduler = StreamKScheduler(block_n, heads, traits.windowed, listed=traits.masked)
    if mixed:
        scheduler = DecodeScheduler(block_n, heads, traits.windowed, kernel.decode_rows, config.prefill_cost / 100)
    sequence_tile = packed_sequence if mixed else whole_sequence
    blocks, overflow = KeyBlocks(block_n, traits.masked), Overflow(traits)
    mask, epilogue = Mask(traits, warp_keys), Epilogue(traits)
    softmax = OnlineSoftmax(S, O, mask.guards_late)
    warp_combine = WarpCombine(O, heads * warps_m, warps_n, smem)

    @cuda.jit(launch_bounds=(LANES * (consumer_warps + producers), 1))
    def attention_stream(
        k: TmaSource,
        v: TmaSource,
        inputs: Inputs,
        out: Output,
        partials: Output,
        split_ranges: Address,
        params: ScoreParams,
        seqlens: SeqlenInfo,
        head_sets: I32,
        faults: Faults,
    ) -> None:
        # Prefetch the TMA descriptors, and initialise the barriers
        if cuda.threadIdx.x == 0:
            if not gathers:
                tma.prefetch_tensormap(k.map)
                tma.prefetch_tensormap(v.map)
            pipeline.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if warp() < consumer_warps:  # these have nothing to do until the first keys arrive
            if paged:
                prefetch_page_table(inputs.paged_kv, seqlens)
            check_lengths(seqlens, faults, cuda.threadIdx.x, LANES * consumer_warps)

        # Work through this block's segments
        cursor, k_iter = scheduler.first(seqlens, head_sets), i32(0)
        while True:
            segment = scheduler.segment(seqlens, head_sets, cursor)
            if segment.iters <= 0:
                break
            if warp() >= consumer_warps:
                if k_iter > 0:
                    prefetch_q(inputs, seqlens, segment)
                if gathers:
                    gather(inputs, seqlens, faults, segment, k_iter)
                else:
                    producer(k, v, PageLookup(inputs.paged_kv, seqlens, faults), segment, k_iter)
            else:
                tile_id = i32(cursor.head_set * seqlens.batch + cursor.batch)
                scheduler.write_split_range(split_ranges, tile_id, cursor, segment)
                slot = i32(tile_id + cuda.blockIdx.x)  # one or the other grows from each segment to the next
                headed = (i32(1), i32(1)) if gathers else (k.headed, v.headed)
                consumer(inputs, headed, (out, partials), params, seqlens, segment, slot, k_iter)
            cursor, k_iter = scheduler.advance(seqlens, cursor, segment), i32(k_iter + segment.iters)
        if gathers:
            _wait_for_all()  # a thread must outlive its copies

    @device
    def prefetch_page_table(paged_kv: PagedKV, seqlens: SeqlenInfo) -> None:
        """Between them the blocks fetch the start of the page table, while the lengths are still on their way."""
        entries = divide(seqlens.seqlen_k, paged_kv.page_size)[0]
        batch, entry = divide(_SECTOR_ENTRIES * (cuda.threadIdx.x * cuda.gridDim.x + cuda.blockIdx.x), entries)
        if batch < seqlens.batch:
            memory.prefetch_to_l2(at(paged_kv.table.array, batch, entry))

    @device
    def stage_row(head: int, key: int) -> int:
        """A key's row in a stage. A box holds its keys for one head after another."""
        box, inside = divide(key, box_rows)
        return i32((box * heads + head) * box_rows + inside)

    # The producer warp

    @device
    def prefetch_q(inputs: Inputs, seqlens: SeqlenInfo, segment: Segment) -> None:
        """The producer is several iterations ahead of the warps that will wait for these."""
        row, q_start, queries = lane(), i32(0), seqlens.seqlen_q
        if mixed:
            q_start, queries = start_and_length(seqlens.q_lengths, segment.batch, seqlens.seqlen_q)
        while row < heads * seqlens.group * queries:
            head, token = divide(row, queries)
            address = at(inputs.q, segment.batch, segment.head * seqlens.group + head, q_start + token)
            for i in unrolled((head_dim + 31) // 32):
                if 32 * i < inputs.head_dim:
                    memory.prefetch_to_l2(address + 64 * i)
            row = i32(row + LANES)

    @device
    def producer(k: TmaSource, v: TmaSource, lookup: PageLookup, segment: Segment, k_iter: int) -> None:
        """Each lane takes one of the next 32 boxes, and looks its page up a whole round ahead."""
        (paged_kv, seqlens, faults), (lane_iter, lane_box) = lookup, divide(lane(), boxes)
        entry, first = registers(2, i32), i32(0)
        fill(entry, 2, 0)
        start_lookup(entry, paged_kv, segment, 0)
        while first < segment.iters:
            # Finish this round's lookup, and start the next
            key = box_key(segment, first)
            matrix, row, exists = fetched_page(entry, paged_kv, key) if paged else (segment.batch, key, True)
            box = matrix, row, exists & (key < segment.kv_length)
            if paged and (key < segment.kv_length) & (not exists):
                report_page(seqlens, paged_kv, faults, segment.batch, key)
            start_lookup(entry, paged_kv, segment, first + iters_per_lookup)

            # Fill this round's stages
            n_block, end = first, min(i32(first + iters_per_lookup), segment.iters)
            while n_block < end:
                stage = pipeline.producer_wait(k_iter + n_block)
                k_smem, full_barrier = smem.k(stage), pipeline.full_barrier(stage)
                if lane() == 0:
                    mbarrier.arrive_expect_tx(full_barrier, k_tile.nbytes + v_tile.nbytes)
                syncwarp()
                if n_block == i32(first + lane_iter):
                    row = stage_row(0, lane_box * box_rows)
                    load_boxes(k_tile, k_smem + row * k_tile.swizzle, full_barrier, k, segment.head, box)
                    load_boxes(
                        v_tile, k_smem + k_tile.nbytes + row * v_tile.swizzle, full_barrier, v, segment.head, box
                    )
                syncwarp()
                n_block = i32(n_block + 1)
            first = end

    @device
    def box_key(segment: Segment, n_block: int) -> int:
        """The first key of this lane's box, among those from `n_block` on."""
        lane_iter, lane_box = divide(lane(), boxes)
        return i32(blocks.key_at(segment.start, n_block + lane_iter, segment.iters - 1) + lane_box * box_rows)

    @device
    def start_lookup(entry: Registers, paged_kv: PagedKV, segment: Segment, n_block: int) -> None:
        if paged and box_key(segment, n_block) < segment.kv_length:
            fetch_page(entry, paged_kv, segment.batch, box_key(segment, n_block))

    @device
    def load_boxes(shape: SwizzledTile, target: int, barrier: int, source: TmaSource, head: int, box: Any) -> None:
        """A box that does not exist lies outside the tensor map, and loads as zeros."""
        matrix, row, exists = box
        outer = head * source.headed, matrix * source.batched if exists else -1
        for i in unrolled(shape.columns // shape.box_columns):
            _tma_load(target + i * shape.box_bytes, source.map, barrier, i * shape.box_columns, row, *outer)

    @device
    def gather(inputs: Inputs, seqlens: SeqlenInfo, faults: Faults, segment: Segment, k_iter: int) -> None:
        """A warp looks up the keys of its next stage, a lane each, while the consumers still have that stage."""
        tile = WorkTile(segment.batch, segment.head, 0, 0, 0, 0, 0, segment.kv_length)
        sources, missing, rows = registers(2 * lane_keys, i64), registers(1, i32), min(block_n, LANES)
        missing[0] = -1
        n_block = i32(warp() - consumer_warps - k_iter & producers - 1)
        while n_block < segment.iters:
            for i in unrolled(lane_keys):
                key = i32(blocks.key_at(segment.start, n_block, segment.iters) + i * LANES + lane())
                k_row, v_row, valid = cache.find(inputs, tile, key, missing)
                sources[2 * i], sources[2 * i + 1] = (k_row, v_row) if valid else (0, 0)
            stage = pipeline.producer_wait(k_iter + n_block)
            for i in unrolled(lane_keys):
                for head in unrolled(heads):
                    row, valid = head * block_n + i * LANES, sources[2 * i] != 0
                    k_row, v_row = (
                        sources[2 * i] + head * inputs.k.strides[1],
                        sources[2 * i + 1] + head * inputs.v.strides[1],
                    )
                    k_rows.gather(smem.k(stage), row, rows, k_row if valid else 0, inputs.head_dim)
                    v_rows.gather(smem.v(stage), row, rows, v_row if valid else 0, inputs.head_dim_v)
            mbarrier.arrive_after_cp_async(pipeline.full_barrier(stage))
            n_block = i32(n_block + producers)
        cache.report(inputs, seqlens, faults, tile, missing)

    # The consumer warps

    @device
    def consumer(
        inputs: Inputs,
        headed: tuple[int, int],
        outputs: tuple[Output, Output],
        params: ScoreParams,
        seqlens: SeqlenInfo,
        segment: Segment,
        slot: int,
        k_iter: int,
    ) -> None:
        # Find this warp's rows, and load their queries
        warp_n, head_and_m, head, tile, row, rows = find_rows(seqlens, segment.batch, segment.head)
        softmax_scale, key0 = mask.softmax_scale(params), i32(warp_n * warp_keys)
        queries = gqa_queries(seqlens, tile, row)
        s, acc_o, state = S.registers(), O.registers(), registers(STATE, f32)
        q_fragments, row_stats = registers(head_dim // 4, u32), registers(ROW_STATS, f32)
        load_q(q_fragments, inputs.q, inputs.head_dim, rows)
        k_scale, v_scale = (
            (scale_of(inputs.k_scale, tile.head), scale_of(inputs.v_scale, tile.head)) if fp8 else (f32(1), f32(1))
        )
        O.zero(acc_o)
        softmax.reset(state)

        # The mainloop
        for n_block in range(segment.iters):
            k_smem = i32(smem.k(pipeline.consumer_wait(k_iter + n_block)))
            block = i32(blocks.block(segment.start, n_block, segment.iters) + key0)
            gemm_qk(s, q_fragments, k_smem, head * headed[0], key0)
            if fp8:
                S.scale(s, k_scale)
            unguarded = mask.apply(s, params, tile.batch, queries, block)
            if softmax.update(state, s, softmax_scale, unguarded):
                softmax.rescale(state, acc_o)
            gemm_pv(acc_o, s, k_smem + k_tile.nbytes, head * headed[1], key0, tile.kv_length - blocks.key(block))
            pipeline.consumer_release_fenced(k_iter + n_block)

        # Epilogue. With large heads the rows are found again, as the mainloop has no registers to keep them in
        out, partials = outputs
        if head_dim > 128:
            warp_n, head_and_m, head, tile, row, rows = find_rows(seqlens, uniform(segment.batch), segment.head)
            v_scale = scale_of(inputs.v_scale, tile.head) if fp8 else f32(1)
        softmax.finalize(row_stats, state)
        if warps_n > 1:
            warp_combine.combine(acc_o, row_stats, softmax_scale, warp_n, head_and_m)
        if warp_n == 0:
            if fp8:
                codes.restore_columns(acc_o, head_dim_v)
                O.scale(acc_o, v_scale)
            if segment.iters == segment.tile_iters:
                epilogue.normalize(acc_o, row_stats, softmax_scale, out, rows)
                epilogue.store(acc_o, out, rows)
            else:
                first_head, own_rows = segment.head * seqlens.group, rows
                if mixed:  # a slot's rows are counted from its sequence's start
                    own = WorkTile(tile.batch, tile.head, 0, tile.rows, 0, tile.q_length, 0, tile.kv_length)
                    own_rows = gqa_row(seqlens, own, row), gqa_row(seqlens, own, row + 8)
                slot_rows = in_slot(own_rows[0], slot, first_head), in_slot(own_rows[1], slot, first_head)
                epilogue.store_partial(acc_o, row_stats, partials, slot_rows, 0)
            overflow.redo(Call(inputs, out, params, seqlens), tile, overflow.quads_row(rows, part(row_stats, ROW_SUM)))

    @device
    def find_rows(seqlens: SeqlenInfo, batch: int, first_head: int) -> Any:
        """This warp's place in the block, its work tile, and the thread's two rows of that."""
        warp_n, head_and_m = divide(warp(), heads * warps_m)
        head, warp_m = divide(head_and_m, warps_m)
        tile, row = sequence_tile(seqlens, batch, i32(first_head + head)), 16 * warp_m + fragment_row()
        return warp_n, head_and_m, head, tile, row, (gqa_row(seqlens, tile, row), gqa_row(seqlens, tile, row + 8))

    @device
    def load_q(fragments: Registers, q: Tensor3, q_columns: int, rows: tuple[Row, Row]) -> None:
        """Load the A operand straight from global memory. For fp8, its columns are in the order of K's."""
        fill(fragments, head_dim // 4, 0)
        for slot in unrolled(2):
            row = rows[slot]
            address = at(q, row.batch, row.head, row.token) + (8 if fp8 else 4) * quad_lane()
            for i in unrolled(head_dim // 8):
                column = 16 * (i >> 1) + 4 * quad_lane() if fp8 else 8 * i
                if row.live & (i < head_dim // 8 - (2 if fp8 else 1) or column < q_columns):
                    _load_word(
                        part(fragments, 2 * i + slot), address + (32 * (i >> 1) + 4 * (i & 1) if fp8 else 16 * i)
                    )

    @device
    def gemm_qk(s: Registers, q: Registers, k: int, head: int, key0: int) -> None:
        """For fp8, one `ldmatrix` serves two steps of K."""
        b, words = registers(4, u32), registers(warp_keys // 4, u32)
        S.zero(s)
        for k_step in unrolled(head_dim // 16):
            for i in unrolled(warp_keys // 16):
                row, column = ldmatrix_b()
                row = stage_row(head, key0 + 16 * i + row)
                if fp8:
                    if k_step & 1 == 0:
                        _ldmatrix(part(words, 4 * i), k_tile.address(k, row, 16 * k_step + 2 * column))
                    for j in unrolled(2):
                        codes.widen(part(b, 2 * j), words[4 * i + 2 * j + (k_step & 1)])
                else:
                    _ldmatrix(b, k_tile.address(k, row, 16 * k_step + column))
                subtile.mma_fragments(part(s, 8 * i), part(q, 4 * k_step), b)

    @device
    def gemm_pv(acc_o: Registers, s: Registers, v: int, head: int, key0: int, valid: int) -> None:
        """Values after the first `valid` are cleared, since p = 0 would not hide a NaN there."""
        p, b, words, kept = S.operand(), registers(4, u32), registers(4, u32), registers(2, u32)
        S.to_operand(p, s)
        for k_step in unrolled(warp_keys // 16):
            row = stage_row(head, key0 + 16 * k_step + ldmatrix_a()[0])
            for half in unrolled(2):
                remaining = i32(valid - 16 * k_step - 8 * half - i32(fragment_column()))
                kept[half] = 0xFFFFFFFF if remaining > 1 else 0xFFFF if remaining == 1 else 0
            for i in unrolled(head_dim_v // 16):
                if not fp8 or i & 1 == 0:
                    _ldmatrix_trans(words, v_tile.address(v, row, 16 * i + (2 if fp8 else 1) * ldmatrix_a()[1]))
                    for j in unrolled(4):
                        words[j] &= kept[j & 1]
                if fp8:
                    codes.v_fragments(b, part(words, 2 * (i & 1)))
                subtile.mma_fragments(part(acc_o, 8 * i), part(p, 4 * k_step), b if fp8 else words)

    return attention_stream
