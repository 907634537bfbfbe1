"""Attention's gradients on Hopper's tensor cores: persistent blocks, each of which keeps a tile of K, V, dK and dV.

Two warpgroups take 64 keys each, and the queries stream past. Scores are computed transposed, so the weights and the
slopes are the left operands of dV and dK just as they lie in registers. dQ needs the slopes of both warpgroups, through
shared memory. It is computed a step late, so that neither waits for the other: one multiplies while the other weighs.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.backward.blocks import Scratch, turned, visible
from numbakern.attention.backward.feed import Feed, Sources
from numbakern.attention.backward.gradients import Gradient, Gradients
from numbakern.attention.backward.layout import SLOPES_WRITTEN, Step
from numbakern.attention.backward.outlet import Outlet
from numbakern.attention.backward.variants import PARTS, PEAK, WgmmaConfig
from numbakern.attention.backward.weights import Weights
from numbakern.attention.flash.scores import Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences
from numbakern.attention.flash.variants import BOX_COLUMNS, Variant
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import mbarrier, mma, sync, tma, wgmma
from numbakern.ptx.warp import WARPGROUP, lane, syncwarp, uniform, warp, warpgroup
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one

_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(24), sync.setmaxnreg_inc(240)
_wait_all_but_two = wgmma.wait_group(2)
_ldmatrix, _stmatrix = mma.ldmatrix(), mma.stmatrix()


def build(variant: Variant[WgmmaConfig]) -> Any:
    features, config, feed, outlet = variant.features, variant.config, Feed(variant), Outlet(variant)
    rows, size, staged, resident = config.rows, config.size, config.staged, config.values_in_registers
    key_tile, query_tile, slope_tile = feed.key_tile, feed.query_tile, feed.slope_tile

    for_scores, for_pulls = Wgmma(key_tile, query_tile), Wgmma(None if resident else key_tile, query_tile)
    for_keys = Wgmma(None, query_tile, b_transposed=True)
    for_queries = Wgmma(slope_tile, replace(key_tile, columns=BOX_COLUMNS), a_transposed=True, b_transposed=True)
    weigher = Weights(features, rows, early=0 if size == 64 else 8)  # 128 queries a step leave no registers for it
    gradients = Gradients(features.dtype, size)
    halves, pin_words = Elements(features.dtype, rows // 2), wgmma.fence_operand(rows // 4, features.dtype)

    @device
    def own_row() -> int:
        return i32(16 * (cuda.threadIdx.x >> 5) + (lane() >> 2))

    @device
    def matrix_place(tile: int, step: int) -> int:
        """The address that this lane gives, to move 16 columns of its warp's keys as matrices."""
        first = key_tile.address(tile, 16 * (cuda.threadIdx.x >> 5) + (lane() & 15), 8 * (lane() >> 4))
        return i32((first ^ 32 * (step & 3)) + (step >> 2) * key_tile.box_bytes)

    @device
    def hide(values: Registers, sequences: Sequences, step: Step, number: int) -> None:
        tile = feed.read_tile(number)[0]
        weigher.hide(values, step.query, visible(sequences, tile, own_row()), visible(sequences, tile, own_row() + 8))

    @device
    def weigh(
        found: Any, scoring: Scoring, sequences: Sequences, scratch: Scratch, step: Step, number: int, turn: int
    ) -> None:
        """Wait for the products and the pulls, and turn them into weights and slopes."""
        (scores, pulls, shifts), statistics = found, feed.statistics(turn)
        if weigher.plain:
            far = weigher.is_far(shifts, statistics)
            wait_all_but_one()
            for_scores.fence_operand(scores)
            if far:
                weigher.subtract_peaks(scores, scoring, feed.plane(scratch, feed.read_step(turn).block, PEAK))
            weigher.exponentiate(scores, scoring, shifts, statistics)
            if step.edge:
                hide(scores, sequences, step, number)
            for_scores.fence_operand(scores)
            wait_all()
            for_pulls.fence_operand(pulls)
            weigher.slope(pulls, scores, statistics)
        else:
            tile = feed.read_tile(number)[0]
            key, last = i32(tile.first_row + own_row()), i32(tile.q_length - 1)
            place = tile.batch, step.head, step.query, i32(tile.kv_length - 1), min(key, last), min(i32(key + 8), last)
            wait_all()
            for_scores.fence_operand(scores)
            for_pulls.fence_operand(pulls)
            weigher.weigh_columns(scores, pulls, scoring, statistics, place)
            if step.edge:
                hide(scores, sequences, step, number)
                hide(pulls, sequences, step, number)

    @device
    def start_dq(dq: Registers, keys: int, group: int, turn: int) -> None:
        """The warpgroups part a step's dQ by rows if the heads are small, and else by columns."""
        if size == BOX_COLUMNS:
            for_queries.mma_async(dq, feed.slopes(turn), wgmma.ROWS * group, keys, False)
        else:
            for_queries.mma_async(dq, feed.slopes(turn), 0, keys + group * key_tile.box_bytes, False)

    @device
    def advance(held: Any, scoring: Scoring, sequences: Sequences, scratch: Scratch, at: Any, later: bool) -> None:
        """One step. If it is `later` than its tile's first, it also completes the one before."""
        (dk, dv, fragments), (keys, group, number, turn) = held, at
        scores, pulls, dq = registers(rows // 2, f32), registers(rows // 2, f32), registers(for_queries.count, f32)
        weights, slopes = registers(rows // 4, u32), registers(rows // 4, u32)
        queries = feed.queries.wait_full(turn)
        cotangents, values = queries + query_tile.nbytes, fragments if resident else keys + key_tile.nbytes
        step, shifts = feed.read_step(turn), registers(rows // 4, f32)
        if weigher.plain:  # once the products have started, a load waits long behind their reads of shared memory
            weigher.load_shifts(shifts, feed.statistics(turn))
        for_scores.mma_async(scores, keys, wgmma.ROWS * group, queries, False)
        for_pulls.mma_async(pulls, values, wgmma.ROWS * group, cotangents, False)
        weigh((scores, pulls, shifts), scoring, sequences, scratch, step, number, turn)
        halves.pack(weights, scores)
        halves.pack(slopes, pulls)
        pin_words(weights)
        pin_words(slopes)

        if later:
            mbarrier.wait(feed.barrier(SLOPES_WRITTEN), turn & 1 ^ 1)
        for i in unrolled(rows // 16):
            _stmatrix(matrix_place(feed.slopes(turn), i), part(slopes, 4 * i))
        if later:
            start_dq(dq, keys, group, i32(turn - 1))
        for_keys.mma_async(dv, weights, 0, cotangents, later)
        for_keys.mma_async(dk, slopes, 0, queries, later)
        if later:
            _wait_all_but_two()
            for_queries.fence_operand(dq)
            outlet.stage(dq, group, i32(turn - 1))
        tma.fence_proxy_async()
        syncwarp()
        if lane() == 0:  # this also says that the warp has done with the slopes before, whose room the next will take
            mbarrier.arrive(feed.barrier(SLOPES_WRITTEN))
        if later:
            outlet.hand_over(dq, scratch, group, i32(turn - 1))
        wait_all()
        for_keys.fence_operand(dv)
        for_keys.fence_operand(dk)
        pin_words(weights)
        pin_words(slopes)
        feed.queries.release(turn)

    @device
    def complete(scratch: Scratch, keys: int, group: int, number: int, turn: int) -> None:
        """The dQ of a tile's last step."""
        dq = registers(for_queries.count, f32)
        mbarrier.wait(feed.barrier(SLOPES_WRITTEN), turn & 1)
        start_dq(dq, keys, group, turn)
        wait_all()
        for_queries.fence_operand(dq)
        feed.keys.release(number)
        outlet.stage(dq, group, turn)
        tma.fence_proxy_async()
        syncwarp()
        outlet.hand_over(dq, scratch, group, turn)

    @device
    def consume(
        to_k: Gradient, to_v: Gradient, scratch: Scratch, scoring: Scoring, sequences: Sequences, group: int
    ) -> None:
        dk, dv, fragments = registers(size // 2, f32), registers(size // 2, f32), registers(size // 4, u32)
        held, number, turn = (dk, dv, fragments), i32(0), i32(0)
        while True:
            keys = feed.keys.wait_full(number)
            steps = uniform(feed.read_tile(number)[1])
            if steps < 0:
                break
            fill(dk, size // 2, 0)
            fill(dv, size // 2, 0)
            if steps > 0:
                if resident:
                    for i in unrolled(size // 16):
                        _ldmatrix(part(fragments, 4 * i), matrix_place(keys + key_tile.nbytes, i))
                advance(held, scoring, sequences, scratch, (keys, group, number, turn), False)
                end, turn = i32(turn + steps), i32(turn + 1)
                while turn < end:
                    # This zero keeps the descriptors from being worked out before the loop, and held in registers.
                    zero = turn >> 31
                    advance(
                        held,
                        scoring,
                        sequences,
                        scratch,
                        (i32(keys + zero), i32(group + zero), i32(number + zero), turn),
                        True,
                    )
                    turn = i32(turn + 1)
                complete(scratch, keys, group, number, i32(turn - 1))
            else:
                feed.keys.release(number)
            tile, top = feed.read_tile(number)[0], 16 * (cuda.threadIdx.x >> 5)
            room = slope_tile.address(feed.slopes(turn), top, 0)  # where this warp's next slopes will go
            gradients.write(dv, to_v, tile, (top, 0), True, room)
            gradients.write(dk, to_k, tile, (top, 0), True, room)
            number = i32(number + 1)
        outlet.close(group, turn)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_backward_wgmma(
        sources: Sources,
        dk: Gradient,
        dv: Gradient,
        scratch: Scratch,
        scoring: Scoring,
        sequences: Sequences,
        schedule: Schedule,
    ) -> None:
        if cuda.threadIdx.x == PARTS * WARPGROUP:
            tma.prefetch_tensormap(sources.q.map)
            tma.prefetch_tensormap(sources.d_result.map)
            feed.init()
        cuda.syncthreads()

        group = warpgroup()
        if group == PARTS:
            _setmaxnreg_dec()
            role = i32(warp() & 3)
            if role == PARTS:
                feed.run(sources, scratch, turned(sequences), schedule)
            elif staged and (role < PARTS) & (lane() == 0):
                outlet.send(scratch, role)
        else:
            _setmaxnreg_inc()
            consume(dk, dv, scratch, scoring, turned(sequences), group)

    return attention_backward_wgmma
