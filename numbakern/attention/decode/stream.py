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
"""

from typing import Any

from numba import cuda

from numbakern.attention.checks import Faults
from numbakern.attention.decode.plans import StreamConfig
from numbakern.attention.decode.scheduler import Segment, StreamKScheduler, in_slot, whole_sequence
from numbakern.attention.mask import Mask
from numbakern.attention.paged_kv import PageLookup, check_lengths, fetch_page, fetched_page, report_page
from numbakern.attention.problem import BOX_COLUMNS, KernelTraits, Output, PagedKV, ScoreParams, SeqlenInfo, TmaSource
from numbakern.attention.scheduler import Row, gqa_queries
from numbakern.attention.softmax import ROW_STATS, STATE, Epilogue, OnlineSoftmax, WarpCombine, gqa_row
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.ptx import mbarrier, memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, warp
from numbakern.tiles.accumulator import Accumulator, fragment_row, ldmatrix_a, ldmatrix_b, quad_lane
from numbakern.tiles.elements import fill
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile

_SECTOR_ENTRIES = 8
"""The entries of a page table in one sector."""
_tma_load, _load_word = tma.load(4), memory.load("global", 4)
_ldmatrix, _ldmatrix_trans = mma.ldmatrix(), mma.ldmatrix(transposed=True)


def build(kernel: KernelTraits[StreamConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, head_dim, head_dim_v, paged = traits.dtype, traits.head_dim, traits.head_dim_v, traits.paged
    block_n, heads, warps_m, warps_n = config.block_n, config.heads, config.warps_m, config.warps_n
    consumer_warps, warp_keys, box_rows = config.consumer_warps, block_n // warps_n, kernel.page_rows or block_n
    boxes = block_n // box_rows  # down one block of keys
    iters_per_lookup = LANES // boxes

    layout = config.layout(traits)
    smem, pipeline = SharedMemory(layout), TmaPipeline(config.stages, layout["barriers"], consumer_warps)
    k_tile, v_tile = (SwizzledTile(dtype, heads * block_n, round_up(n, BOX_COLUMNS)) for n in (head_dim, head_dim_v))
    S, O, subtile = (Accumulator(16, n, dtype) for n in (warp_keys, head_dim_v, 16))  # noqa: E741
    scheduler = StreamKScheduler(block_n, heads, traits.windowed)
    mask, softmax, epilogue = Mask(traits, warp_keys), OnlineSoftmax(S, O), Epilogue(traits)
    warp_combine = WarpCombine(O, heads * warps_m, warps_n, smem)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_stream(
        k: TmaSource,
        v: TmaSource,
        paged_kv: PagedKV,
        q: Tensor3,
        q_columns: I32,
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
            tma.prefetch_tensormap(k.map)
            tma.prefetch_tensormap(v.map)
            pipeline.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if warp() < consumer_warps:  # these have nothing to do until the first keys arrive
            if paged:
                prefetch_page_table(paged_kv, seqlens)
            check_lengths(seqlens, faults, cuda.threadIdx.x, LANES * consumer_warps)

        # Work through this block's segments
        cursor, k_iter = scheduler.first(seqlens, head_sets), i32(0)
        while True:
            segment = scheduler.segment(seqlens, head_sets, cursor)
            if segment.iters <= 0:
                break
            if warp() == consumer_warps:
                if k_iter > 0:
                    prefetch_q(q, q_columns, seqlens, segment)
                producer(k, v, PageLookup(paged_kv, seqlens, faults), segment, k_iter)
            else:
                tile_id = i32(cursor.head_set * seqlens.batch + cursor.batch)
                scheduler.write_split_range(split_ranges, tile_id, cursor, segment)
                slot = i32(tile_id + cuda.blockIdx.x)  # one or the other grows from each segment to the next
                consumer(q, q_columns, (k.headed, v.headed), (out, partials), params, seqlens, segment, slot, k_iter)
            cursor, k_iter = scheduler.advance(seqlens, cursor, segment), i32(k_iter + segment.iters)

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
    def prefetch_q(q: Tensor3, q_columns: int, seqlens: SeqlenInfo, segment: Segment) -> None:
        """The producer is several iterations ahead of the warps that will wait for these."""
        row = lane()
        while row < heads * seqlens.group * seqlens.seqlen_q:
            head, token = divide(row, seqlens.seqlen_q)
            address = at(q, segment.batch, segment.head * seqlens.group + head, token)
            for i in unrolled((head_dim + 31) // 32):
                if 32 * i < q_columns:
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
                    target = k_smem + stage_row(0, lane_box * box_rows) * k_tile.swizzle
                    load_boxes(k_tile, target, full_barrier, k, segment.head, box)
                    load_boxes(v_tile, target + k_tile.nbytes, full_barrier, v, segment.head, box)
                syncwarp()
                n_block = i32(n_block + 1)
            first = end

    @device
    def box_key(segment: Segment, n_block: int) -> int:
        """The first key of this lane's box, among those from `n_block` on."""
        return i32(segment.first_key + n_block * block_n + lane() * box_rows)

    @device
    def start_lookup(entry: Registers, paged_kv: PagedKV, segment: Segment, n_block: int) -> None:
        if paged and box_key(segment, n_block) < segment.kv_length:
            fetch_page(entry, paged_kv, segment.batch, box_key(segment, n_block))

    @device
    def load_boxes(shape: SwizzledTile, target: int, barrier: int, source: TmaSource, head: int, box: Any) -> None:
        """A box that does not exist lies outside the tensor map, and loads as zeros."""
        matrix, row, exists = box
        outer = head * source.headed, matrix * source.batched if exists else -1
        for i in unrolled(shape.columns // BOX_COLUMNS):
            _tma_load(target + i * shape.box_bytes, source.map, barrier, i * BOX_COLUMNS, row, *outer)

    # The consumer warps

    @device
    def consumer(
        q: Tensor3,
        q_columns: int,
        headed: tuple[int, int],
        outputs: tuple[Output, Output],
        params: ScoreParams,
        seqlens: SeqlenInfo,
        segment: Segment,
        slot: int,
        k_iter: int,
    ) -> None:
        # Find this warp's rows, and load their queries
        warp_n, head_and_m = divide(warp(), heads * warps_m)
        head, warp_m = divide(head_and_m, warps_m)
        tile = whole_sequence(seqlens, segment.batch, i32(segment.head + head))
        row, softmax_scale, key0 = 16 * warp_m + fragment_row(), mask.softmax_scale(params), i32(warp_n * warp_keys)
        rows = gqa_row(seqlens, tile, row), gqa_row(seqlens, tile, row + 8)
        queries = gqa_queries(seqlens, tile, row)
        s, acc_o, state = S.registers(), O.registers(), registers(STATE, f32)
        q_fragments, row_stats = registers(head_dim // 4, u32), registers(ROW_STATS, f32)
        load_q(q_fragments, q, q_columns, rows)
        O.zero(acc_o)
        softmax.reset(state)

        # The mainloop
        for n_block in range(segment.iters):
            k_smem = i32(smem.k(pipeline.consumer_wait(k_iter + n_block)))
            key = i32(segment.first_key + n_block * block_n + key0)
            gemm_qk(s, q_fragments, k_smem, head * headed[0], key0)
            mask.apply(s, params, tile.batch, queries, key)
            if softmax.update(state, s, softmax_scale):
                softmax.rescale(state, acc_o)
            gemm_pv(acc_o, s, k_smem + k_tile.nbytes, head * headed[1], key0, tile.kv_length - key)
            pipeline.consumer_release_fenced(k_iter + n_block)

        # Epilogue
        out, partials = outputs
        softmax.finalize(row_stats, state)
        if warps_n > 1:
            warp_combine.combine(acc_o, row_stats, softmax_scale, warp_n, head_and_m)
        if warp_n == 0:
            if segment.iters == segment.tile_iters:
                epilogue.normalize(acc_o, row_stats, softmax_scale, out, rows)
                epilogue.store(acc_o, out, rows)
            else:
                first_head = segment.head * seqlens.group
                slot_rows = in_slot(rows[0], slot, first_head), in_slot(rows[1], slot, first_head)
                epilogue.store_partial(acc_o, row_stats, partials, slot_rows, 0)

    @device
    def load_q(fragments: Registers, q: Tensor3, q_columns: int, rows: tuple[Row, Row]) -> None:
        """Load the A operand straight from global memory."""
        fill(fragments, head_dim // 4, 0)
        for slot in unrolled(2):
            row = rows[slot]
            address = at(q, row.batch, row.head, row.token) + 4 * quad_lane()
            for i in unrolled(head_dim // 8):
                if row.live & (i < head_dim // 8 - 1 or 8 * i < q_columns):
                    _load_word(part(fragments, 2 * i + slot), address + 16 * i)

    @device
    def gemm_qk(s: Registers, q: Registers, k: int, head: int, key0: int) -> None:
        b = registers(4, u32)
        S.zero(s)
        for k_step in unrolled(head_dim // 16):
            for i in unrolled(warp_keys // 16):
                row, column = ldmatrix_b()
                _ldmatrix(b, k_tile.address(k, stage_row(head, key0 + 16 * i + row), 16 * k_step + column))
                subtile.mma_fragments(part(s, 8 * i), part(q, 4 * k_step), b)

    @device
    def gemm_pv(acc_o: Registers, s: Registers, v: int, head: int, key0: int, valid: int) -> None:
        """Values after the first `valid` are cleared, since p = 0 would not hide a NaN there."""
        p, b, kept = S.operand(), registers(4, u32), registers(2, u32)
        S.to_operand(p, s)
        for k_step in unrolled(warp_keys // 16):
            row = stage_row(head, key0 + 16 * k_step + ldmatrix_a()[0])
            for half in unrolled(2):
                # Through `fragment_column`, this sum would be 64 bits wide.
                remaining = i32(valid - 16 * k_step - 8 * half - 2 * (lane() & 3))
                kept[half] = 0xFFFFFFFF if remaining > 1 else 0xFFFF if remaining == 1 else 0
            for i in unrolled(head_dim_v // 16):
                _ldmatrix_trans(b, v_tile.address(v, row, 16 * i + ldmatrix_a()[1]))
                for j in unrolled(4):
                    b[j] &= kept[j & 1]
                subtile.mma_fragments(part(acc_o, 8 * i), part(p, 4 * k_step), b)

    return attention_stream
