"""Attention on Hopper's tensor cores: persistent blocks, in which one warp loads and warpgroups multiply.

At each step a warpgroup starts two products: its queries by this tile of keys, and the last tile's weights by their
values. It takes the softmax of the first while the second runs, and while the other warpgroups have their turns.
The steps run on from one tile of queries into the next, so the tensor cores also work while results are stored.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.addressing import Pages
from numbakern.attention.flash.checks import Faults, check_lengths
from numbakern.attention.flash.feed import Cached, Feed, Source
from numbakern.attention.flash.results import Output, Results, Row
from numbakern.attention.flash.scores import Scores, Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences, query_of
from numbakern.attention.flash.softmax import STATE, Softmax
from numbakern.attention.flash.variants import BOX_COLUMNS, Variant, WgmmaConfig
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import Address, TensorMap
from numbakern.ptx import mma, sync, tma, wgmma
from numbakern.ptx.warp import LANES, WARPGROUP, lane, uniform, warp, warpgroup
from numbakern.tiles.elements import fill
from numbakern.tiles.wgmma import TmaStore, Wgmma, wait_all, wait_all_but_one

_REGISTERS = {2: (40, 232), 3: (32, 160)}
"""For each count of consumers: the registers of a thread that loads, and of one that multiplies."""


def build(variant: Variant[WgmmaConfig]) -> Any:
    features, config, feed = variant.features, variant.config, Feed(variant)
    consumers, keys, depth, width = config.consumers, config.keys, features.depth, features.width
    staged, resident = features.staged, config.queries_in_registers

    by_keys = Wgmma(None if resident else feed.q_tile, replace(feed.k_tile, columns=depth))
    by_values = Wgmma(None, feed.v_tile, b_transposed=True)  # a transposed operand comes in whole boxes
    scorer, softmax = Scores(features, keys), Softmax(features.dtype, keys, width)
    results, outlet = Results(features.dtype, width), TmaStore(features.dtype, rank=4)
    cluster, chunks = config.cluster, feed.v_tile.columns // BOX_COLUMNS
    ldmatrix, pin_weights = mma.ldmatrix(), wgmma.fence_operand(keys // 4, features.dtype)
    setmaxnreg_dec = sync.setmaxnreg_dec(_REGISTERS[consumers][0])
    setmaxnreg_inc = sync.setmaxnreg_inc(_REGISTERS[consumers][1])

    @device
    def own_row() -> int:
        return i32(16 * (cuda.threadIdx.x >> 5) + (lane() >> 2))

    @device
    def multiply(
        scores: Registers, q: Any, sums: Registers, weights: Registers, add: bool, turn: int, group: int
    ) -> None:
        """Start a step's two products, and wait for the scores."""
        k_stage = feed.keys.wait_full(turn)
        sync.bar_sync(1 + group, 2 * WARPGROUP)
        by_keys.mma_async(scores, q, wgmma.ROWS * group, k_stage, False)
        by_values.mma_async(sums, weights, 0, feed.values.wait_full(turn), add)
        sync.bar_arrive(1 if group == consumers - 1 else 2 + group, 2 * WARPGROUP)
        wait_all_but_one()
        by_keys.fence_operand(scores)
        feed.keys.release(turn)

    @device
    def wait_for_sums(scores: Registers, sums: Registers, weights: Registers, turn: int) -> None:
        by_keys.fence_operand(scores)
        # This passes at once, but as a branch it keeps ptxas from putting the wait before the exponentials.
        feed.values.wait_full(turn)
        wait_all()
        by_values.fence_operand(sums)
        pin_weights(weights)
        feed.values.release(turn)

    @device
    def store(sums: Registers, finished: Registers, unit: float, number: int, target: int, to: Output) -> None:
        tile = feed.read_note(number)[0]
        upper = i32(tile.first_row + own_row())
        lower = i32(upper + 8)
        rows = (
            Row(tile.batch, tile.head, i32(tile.q_start + upper), upper < tile.rows, upper < tile.q_length),
            Row(tile.batch, tile.head, i32(tile.q_start + lower), lower < tile.rows, lower < tile.q_length),
        )
        results.normalise(sums, finished, unit, to, rows)
        if staged:
            buffer, top = shared_memory() + feed.staging + warp() * outlet.nbytes, tile.first_row + 16 * warp()
            for chunk in unrolled(chunks):
                values, outer = part(sums, chunk * outlet.count), (tile.head, tile.batch)
                outlet.store(buffer, number * chunks + chunk, values, target, top, chunk * BOX_COLUMNS, outer)
        else:
            results.store(sums, to, rows)

    @device
    def consume(target: int, to: Output, scoring: Scoring, sequences: Sequences, group: int) -> None:
        scores, weights = registers(keys // 2, f32), registers(keys // 4, u32)
        sums, fragments = registers(by_values.count, f32), registers(depth // 4, u32)
        state, finished, unit = registers(STATE, f32), registers(4, f32), scorer.unit(scoring)
        fill(weights, keys // 4, 0)
        softmax.reset(state)
        if group == consumers - 1:
            sync.bar_arrive(1, 2 * WARPGROUP)

        number, turn, add = i32(0), i32(0), False
        while True:
            q_stage = feed.queries.wait_full(number)
            tile, key, count = feed.read_note(number)
            steps = uniform(count)
            if resident:
                for i in unrolled(depth // 16):
                    row, column = 16 * (cuda.threadIdx.x >> 5) + (lane() & 15), 16 * i + 8 * (lane() >> 4)
                    ldmatrix(part(fragments, 4 * i), feed.q_tile.address(q_stage, row, column))
            q = fragments if resident else q_stage
            index = tile.first_row + own_row()
            queries = query_of(sequences, tile, tile.head, index), query_of(sequences, tile, tile.head, index + 8)

            # The first step of this tile also completes the sums of the one before.
            multiply(scores, q, sums, weights, add, turn, group)
            if resident or steps == 1:
                feed.queries.release(number)
            softmax.gather(finished, state)
            softmax.reset(state)
            if steps > 0:
                scorer.finish(scores, scoring, tile.batch, queries, key)
                softmax.weigh(state, scores, unit)
            wait_for_sums(scores, sums, weights, turn)
            softmax.round(weights, scores)
            if number > 0:
                store(sums, finished, unit, number - 1, target, to)
            if steps == 0:
                break

            last, turn, add = i32(turn + steps - 1), i32(turn + 1), False
            while turn <= last:
                key = i32(key + keys)
                multiply(scores, q, sums, weights, add, turn, group)
                if not resident and turn == last:
                    feed.queries.release(number)
                scorer.finish(scores, scoring, tile.batch, queries, key)
                moved = softmax.weigh(state, scores, unit)
                wait_for_sums(scores, sums, weights, turn)
                softmax.round(weights, scores)
                if moved:
                    softmax.rescale(state, sums)
                turn, add = i32(turn + 1), True
            number = i32(number + 1)

        if group == 0:
            sync.bar_sync(1, 2 * WARPGROUP)  # the turn that the last consumer has passed on
        if staged:
            outlet.store_tail()

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_wgmma(
        q: Source,
        k: Source,
        v: Source,
        target: TensorMap,
        to: Output,
        scoring: Scoring,
        sequences: Sequences,
        schedule: Schedule,
        pages: Pages,
        counter: Address,
        faults: Faults,
    ) -> None:
        if cuda.threadIdx.x == consumers * WARPGROUP:
            tma.prefetch_tensormap(q.map)
            tma.prefetch_tensormap(k.map)
            tma.prefetch_tensormap(v.map)
            feed.init()
        if cluster > 1:
            sync.cluster_sync()
        else:
            cuda.syncthreads()

        group = warpgroup()
        if group == consumers:
            setmaxnreg_dec()
            if warp() == 4 * consumers:
                feed.run(q, k, v, Cached(pages, sequences, faults), schedule, counter)
            elif warp() == 4 * consumers + 1:
                check_lengths(sequences, faults, lane(), LANES)
        else:
            setmaxnreg_inc()
            consume(target, to, scoring, sequences, group)
        if cluster > 1:
            sync.cluster_sync()  # a block must outlive the arrivals that its neighbour sends it

    return attention_wgmma
