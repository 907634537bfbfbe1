"""Decoding on Hopper: persistent blocks stream even shares of the keys through a ring that one warp fills by TMA.

The other warps multiply by `mma.sync`. Each has one head of keys, 16 of its group's rows, and a part of each step's
keys. A block writes the result of a lane that it has to itself, and otherwise leaves its sums for the merge.
"""

from typing import Any

from numba import cuda

from numbakern.attention.addressing import Heads, Pages, fetch_page, fetched_page, row_of
from numbakern.attention.flash.checks import Faults, check_lengths, report_page
from numbakern.attention.flash.feed import OpenRing, Source
from numbakern.attention.flash.handover import Handover
from numbakern.attention.flash.results import Output, Results, Row, folded_row
from numbakern.attention.flash.scores import Scores, Scoring
from numbakern.attention.flash.sequences import Sequences, Tile, query_of, unfold, whole_sequence
from numbakern.attention.flash.shares import Piece, Place, Shares
from numbakern.attention.flash.softmax import STATE, Softmax
from numbakern.attention.flash.variants import BOX_COLUMNS, CONTROL_BYTES, StreamConfig, Variant
from numbakern.base import dtypes
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx import mbarrier, memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, warp
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.swizzled import SwizzledTile

_SPAN = Elements(dtypes.INT32, 2)
_TABLE_RUN = 8
"""Entries of a page table in a sector."""


def build(variant: Variant[StreamConfig]) -> Any:
    features, config = variant.features, variant.config
    dtype, depth, width, paged = features.dtype, features.depth, features.width, features.paged
    keys, heads, row_warps, key_warps = config.keys, config.heads, config.row_warps, config.key_warps
    warps, own_keys, box_rows = config.warps, keys // key_warps, variant.page_rows or keys
    boxes = keys // box_rows  # down the keys of a step
    steps_at_once = LANES // boxes

    k_tile, v_tile = (SwizzledTile(dtype, heads * keys, round_up(size, BOX_COLUMNS)) for size in (depth, width))
    stage_bytes = k_tile.nbytes + v_tile.nbytes
    ring = OpenRing(config.stages, stage_bytes, 0, config.shared_bytes(features) - CONTROL_BYTES, warps)
    shares, handover = (
        Shares(keys, heads, features.windowed),
        Handover(heads * row_warps, key_warps, width, config.stages * stage_bytes),
    )
    scorer, softmax, results = Scores(features, own_keys), Softmax(dtype, own_keys, width), Results(dtype, width)
    multiply, load_word = mma.mma_sync(dtype), memory.load("global", 4)
    load_box = tma.load(4)
    ldmatrix, load_transposed = mma.ldmatrix(), mma.ldmatrix(transposed=True)

    @device
    def stage_row(head: int, key: int) -> int:
        """A box holds its keys for one head after another."""
        box, inside = divide(key, box_rows)
        return i32((box * heads + head) * box_rows + inside)

    @device
    def box_key(piece: Piece, step: int) -> int:
        """The first key of this thread's box, among those from `step` on."""
        return i32(piece.key + step * keys + lane() * box_rows)

    @device
    def start_lookup(entry: Registers, pages: Pages, piece: Piece, step: int) -> None:
        if paged and box_key(piece, step) < piece.length:
            fetch_page(entry, pages, piece.batch, box_key(piece, step))

    @device
    def load_boxes(shape: SwizzledTile, target: int, landed: int, source: Source, head: int, box: Any) -> None:
        """A box that does not exist lies outside the tensor map, and loads as zeros."""
        matrix, row, exists = box
        outer = head * source.headed, matrix * source.batched if exists else -1
        for i in unrolled(shape.columns // BOX_COLUMNS):
            load_box(target + i * shape.box_bytes, source.map, landed, i * BOX_COLUMNS, row, *outer)

    @device
    def prefetch_queries(q: Heads, columns: int, sequences: Sequences, piece: Piece) -> None:
        """The ring is several steps ahead of the warps that will wait for these."""
        row = lane()
        while row < heads * sequences.group * sequences.queries:
            head, token = divide(row, sequences.queries)
            address = row_of(q, piece.batch, piece.head * sequences.group + head, token)
            for i in unrolled((depth + 31) // 32):
                if 32 * i < columns:
                    memory.prefetch_to_l2(address + 64 * i)
            row = i32(row + LANES)

    @device
    def prefetch_table(pages: Pages, sequences: Sequences) -> None:
        """Between them the blocks fetch the start of the page table, while the lengths are still on their way."""
        entries = divide(sequences.keys, pages.size)[0]
        batch, entry = divide(_TABLE_RUN * (cuda.threadIdx.x * cuda.gridDim.x + cuda.blockIdx.x), entries)
        if batch < sequences.batch:
            table = pages.table
            memory.prefetch_to_l2(table.address + batch * table.row_stride + entry * table.column_stride)

    @device
    def load_piece(
        k: Source, v: Source, pages: Pages, sequences: Sequences, faults: Faults, piece: Piece, turn: int
    ) -> None:
        """The threads take the boxes in turn, and each looks its page up a whole round ahead."""
        own_step, own_box = divide(lane(), boxes)
        entry, first = registers(2, i32), i32(0)
        fill(entry, 2, 0)
        start_lookup(entry, pages, piece, 0)
        while first < piece.steps:
            key = box_key(piece, first)
            matrix, row, exists = fetched_page(entry, pages, key) if paged else (piece.batch, key, True)
            box = matrix, row, exists & (key < piece.length)
            if paged and (key < piece.length) & (not exists):
                report_page(sequences, pages, faults, piece.batch, key)
            start_lookup(entry, pages, piece, first + steps_at_once)
            step, end = first, min(i32(first + steps_at_once), piece.steps)
            while step < end:
                stage, landed = ring.reserve(turn + step)
                if lane() == 0:
                    mbarrier.arrive_expect_tx(landed, stage_bytes)
                syncwarp()
                if step == i32(first + own_step):
                    target = stage + stage_row(0, own_box * box_rows) * k_tile.swizzle
                    load_boxes(k_tile, target, landed, k, piece.head, box)
                    load_boxes(v_tile, target + k_tile.nbytes, landed, v, piece.head, box)
                syncwarp()
                step = i32(step + 1)
            first = end

    @device
    def load_queries(fragments: Registers, q: Heads, columns: int, rows: tuple[Row, Row]) -> None:
        fill(fragments, depth // 4, 0)
        for half in unrolled(2):
            row = rows[half]
            address = row_of(q, row.batch, row.head, row.token) + 4 * (lane() & 3)
            for i in unrolled(depth // 8):
                if row.live & (i < depth // 8 - 1 or 8 * i < columns):
                    load_word(part(fragments, 2 * i + half), address + 16 * i)

    @device
    def multiply_keys(scores: Registers, fragments: Registers, stage: int, head: int, first_key: int) -> None:
        right = registers(4, u32)
        fill(scores, own_keys // 2, 0)
        for step in unrolled(depth // 16):
            for i in unrolled(own_keys // 16):
                row = stage_row(head, first_key + 16 * i + 8 * (lane() >> 4) + (lane() & 7))
                ldmatrix(right, k_tile.address(stage, row, 16 * step + (lane() & 8)))
                multiply(part(scores, 8 * i), part(fragments, 4 * step), right)
                multiply(part(scores, 8 * i + 4), part(fragments, 4 * step), part(right, 2))

    @device
    def multiply_values(sums: Registers, scores: Registers, stage: int, head: int, first_key: int, valid: int) -> None:
        """Values after the first `valid` are cleared, since a weight of zero would not hide a NaN there."""
        weights, right, kept = registers(own_keys // 4, u32), registers(4, u32), registers(2, u32)
        softmax.round(weights, scores)
        for step in unrolled(own_keys // 16):
            row = stage_row(head, first_key + 16 * step + (lane() & 15))
            for half in unrolled(2):
                left = i32(valid - 16 * step - 8 * half - 2 * (lane() & 3))
                kept[half] = 0xFFFFFFFF if left > 1 else 0xFFFF if left == 1 else 0
            for i in unrolled(width // 16):
                load_transposed(right, v_tile.address(stage + k_tile.nbytes, row, 16 * i + 8 * (lane() >> 4)))
                for j in unrolled(4):
                    right[j] &= kept[j & 1]
                multiply(part(sums, 8 * i), part(weights, 4 * step), right)
                multiply(part(sums, 8 * i + 4), part(weights, 4 * step), part(right, 2))

    @device
    def in_slot(row: Row, slot: int, first_head: int) -> Row:
        return Row(slot, i32(row.head - first_head), row.token, row.exists, row.live)

    @device
    def attend(
        q: Heads,
        columns: int,
        headed: tuple[int, int],
        to: Output,
        parts: Output,
        scoring: Scoring,
        sequences: Sequences,
        piece: Piece,
        slot: int,
        turn: int,
    ) -> None:
        key_warp, member = divide(warp(), heads * row_warps)
        head, row_warp = divide(member, row_warps)
        tile: Tile = whole_sequence(sequences, piece.batch, i32(piece.head + head))
        row, unit, first_key = 16 * row_warp + (lane() >> 2), scorer.unit(scoring), i32(key_warp * own_keys)
        rows = folded_row(sequences, tile, row), folded_row(sequences, tile, row + 8)
        upper, lower = unfold(sequences, tile, row), unfold(sequences, tile, row + 8)
        queries = query_of(sequences, tile, upper[0], upper[1]), query_of(sequences, tile, lower[0], lower[1])
        scores, sums, state = registers(own_keys // 2, f32), registers(width // 2, f32), registers(STATE, f32)
        fragments, finished = registers(depth // 4, u32), registers(4, f32)
        load_queries(fragments, q, columns, rows)
        fill(sums, width // 2, 0)
        softmax.reset(state)

        for step in range(piece.steps):
            stage, key = ring.wait_full(turn + step), i32(piece.key + step * keys + first_key)
            multiply_keys(scores, fragments, stage, head * headed[0], first_key)
            scorer.finish(scores, scoring, tile.batch, queries, key)
            if softmax.weigh(state, scores, unit):
                softmax.rescale(state, sums)
            multiply_values(sums, scores, stage, head * headed[1], first_key, tile.kv_length - key)
            ring.release_read(turn + step)

        softmax.gather(finished, state)
        if key_warps > 1:
            handover.merge(sums, finished, unit, key_warp, member)
        if key_warp == 0:
            if piece.steps == piece.lane_steps:
                results.normalise(sums, finished, unit, to, rows)
                results.store(sums, to, rows)
            else:
                first_head = piece.head * sequences.group
                slots = in_slot(rows[0], slot, first_head), in_slot(rows[1], slot, first_head)
                results.store_split(sums, finished, parts, slots, 0)

    @device
    def write_span(spans: int, number: int, place: Place, piece: Piece) -> None:
        """The first block of a lane tells the merge which slots are the lane's."""
        span = registers(2, i32)
        first, count = shares.blocks_of(place, piece)
        span[0], span[1] = number + first, count
        if (spans != 0) & (first == cuda.blockIdx.x) & (cuda.threadIdx.x == 0):
            _SPAN.store(spans + number * _SPAN.nbytes, span)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_stream(
        k: Source,
        v: Source,
        pages: Pages,
        q: Heads,
        columns: I32,
        to: Output,
        parts: Output,
        spans: Address,
        scoring: Scoring,
        sequences: Sequences,
        sets: I32,
        faults: Faults,
    ) -> None:
        if cuda.threadIdx.x == 0:
            tma.prefetch_tensormap(k.map)
            tma.prefetch_tensormap(v.map)
            ring.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if warp() < warps:  # these have nothing to do until the first keys land
            if paged:
                prefetch_table(pages, sequences)
            check_lengths(sequences, faults, cuda.threadIdx.x, LANES * warps)
        place, turn = shares.first_place(sequences, sets), i32(0)
        while True:
            piece = shares.piece_at(sequences, sets, place)
            if piece.steps <= 0:
                break
            if warp() == warps:
                if turn > 0:
                    prefetch_queries(q, columns, sequences, piece)
                load_piece(k, v, pages, sequences, faults, piece, turn)
            else:
                number = i32(place.heads * sequences.batch + place.batch)
                write_span(spans, number, place, piece)
                slot = i32(number + cuda.blockIdx.x)  # along the line, one or the other grows from piece to piece
                attend(q, columns, (k.headed, v.headed), to, parts, scoring, sequences, piece, slot, turn)
            place, turn = shares.next_place(sequences, place, piece), i32(turn + piece.steps)

    return attention_stream
