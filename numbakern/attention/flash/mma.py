"""Attention by `mma.sync`, for prefill on any card with tensor cores and for decoding on all of them.

The rows of a tile run over the heads of a group and then over the queries, so a group reads its keys once. With many
rows, each warp takes 16 of them. With few, the warps share the rows and part the keys, and blocks split them further.
"""

from typing import Any

from numba import cuda

from numbakern.attention.flash.cache import ROW_LANES, Cache, Inputs, copy_row, load_queries
from numbakern.attention.flash.checks import Faults, check_lengths
from numbakern.attention.flash.handover import Handover
from numbakern.attention.flash.results import Output, Results, folded_row
from numbakern.attention.flash.scores import Scores, Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile, Tiling, query_of, share_of, unfold
from numbakern.attention.flash.softmax import STATE, Softmax
from numbakern.attention.flash.variants import MmaConfig, Variant
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, device, f32, i32, i64, part, registers, shared_memory, u32, unrolled
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, warp
from numbakern.tiles.elements import fill
from numbakern.tiles.padded import PaddedTile


def build(variant: Variant[MmaConfig]) -> Any:
    features, config, split_keys = variant.features, variant.config, variant.split
    dtype, depth, width = features.dtype, features.depth, features.width
    rows, keys, stages, row_warps, key_warps = (
        config.rows,
        config.keys,
        config.stages,
        config.row_warps,
        config.key_warps,
    )
    own_keys, rows_at_once = keys // key_warps, config.threads // ROW_LANES
    threads, key_turns = config.threads, ceil_div(keys, rows_at_once)
    resident = depth + width <= 256  # whether the queries' fragments fit in registers beside the sums

    q_tile, k_tile = PaddedTile(dtype, rows, depth), PaddedTile(dtype, keys, depth)
    v_tile = PaddedTile(dtype, keys, width, transposed=True)
    tiling, cache = Tiling(rows, features.packed), Cache(features.paged)
    scorer, softmax, results = Scores(features, own_keys), Softmax(dtype, own_keys, width), Results(dtype, width)
    multiply, handover = mma.mma_sync(dtype), Handover(row_warps, key_warps, width)
    wait_for_oldest, wait_for_all = memory.cp_async_wait(stages - 2), memory.cp_async_wait(0)
    wait_for_queries = memory.cp_async_wait(stages - 1)

    @device
    def stage_of(step: int) -> int:
        return i32(shared_memory() + q_tile.nbytes + divide(step, stages)[1] * (k_tile.nbytes + v_tile.nbytes))

    @device
    def find_keys(
        sources: Registers, valid: Registers, missing: Registers, inputs: Inputs, tile: Tile, first: int
    ) -> None:
        for turn in unrolled(key_turns):
            key = i32(first + turn * rows_at_once + cuda.threadIdx.x // ROW_LANES)
            sources[2 * turn], sources[2 * turn + 1], valid[turn] = cache.find(inputs, tile, key, missing)

    @device
    def load_keys(sources: Registers, valid: Registers, inputs: Inputs, step: int, steps: int) -> None:
        if step < steps:
            for turn in unrolled(key_turns):
                row, readable = turn * rows_at_once + cuda.threadIdx.x // ROW_LANES, valid[turn] != 0
                if keys % rows_at_once == 0 or row < keys:
                    copy_row(k_tile, stage_of(step), row, sources[2 * turn], inputs.depth, readable)
                    copy_row(v_tile, stage_of(step) + k_tile.nbytes, row, sources[2 * turn + 1], inputs.width, readable)
        memory.cp_async_commit()

    @device
    def multiply_keys(scores: Registers, fragments: Registers, first_row: int, stage: int, first_key: int) -> None:
        right = registers(4, u32)
        fill(scores, own_keys // 2, 0)
        for step in unrolled(depth // 16):
            left = part(fragments, 4 * step)
            if not resident:
                q_tile.load_a(left, shared_memory(), first_row, step)
            for i in unrolled(own_keys // 16):
                k_tile.load_b(right, stage, first_key + 16 * i, step)
                multiply(part(scores, 8 * i), left, right)
                multiply(part(scores, 8 * i + 4), left, part(right, 2))

    @device
    def multiply_values(sums: Registers, scores: Registers, stage: int, first_key: int) -> None:
        weights, right = registers(own_keys // 4, u32), registers(4, u32)
        softmax.round(weights, scores)
        for step in unrolled(own_keys // 16):
            for i in unrolled(width // 16):
                v_tile.load_b(right, v_tile.address(stage + k_tile.nbytes, first_key, 0), 16 * i, step)
                multiply(part(sums, 8 * i), part(weights, 4 * step), right)
                multiply(part(sums, 8 * i + 4), part(weights, 4 * step), part(right, 2))

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_mma(
        inputs: Inputs, to: Output, scoring: Scoring, sequences: Sequences, schedule: Schedule, faults: Faults
    ) -> None:
        check_lengths(sequences, faults, cuda.threadIdx.x, threads)
        split, index = divide(cuda.blockIdx.x, schedule.tiles)
        tile = tiling.locate(sequences, schedule, index)
        if tile.first_row >= tile.rows:
            return
        begin, end = tiling.keys_of(sequences, tile, sequences.group)
        first, steps = share_of(begin, end, keys, split, to.splits)
        load_queries(q_tile, inputs, sequences, tile, threads)
        sources, valid, missing = registers(2 * key_turns, i64), registers(key_turns, i32), registers(1, i32)
        missing[0] = -1
        for step in range(stages - 1):
            find_keys(sources, valid, missing, inputs, tile, first + step * keys)
            load_keys(sources, valid, inputs, step, steps)

        key_warp, row_warp = divide(warp(), row_warps)
        row, unit = 16 * row_warp + (lane() >> 2), scorer.unit(scoring)
        upper, lower = unfold(sequences, tile, row), unfold(sequences, tile, row + 8)
        queries = query_of(sequences, tile, upper[0], upper[1]), query_of(sequences, tile, lower[0], lower[1])
        scores, sums, state = registers(own_keys // 2, f32), registers(width // 2, f32), registers(STATE, f32)
        fragments, finished = registers(depth // 4, u32), registers(4, f32)
        fill(sums, width // 2, 0)
        softmax.reset(state)
        wait_for_queries()
        cuda.syncthreads()
        if resident:
            for i in unrolled(depth // 16):
                q_tile.load_a(part(fragments, 4 * i), shared_memory(), 16 * row_warp, i)

        for step in range(steps):
            # Pages are looked up first, while the loads that are in flight hide the delay.
            find_keys(sources, valid, missing, inputs, tile, first + (step + stages - 1) * keys)
            wait_for_oldest()
            cuda.syncthreads()
            load_keys(sources, valid, inputs, step + stages - 1, steps)
            multiply_keys(scores, fragments, 16 * row_warp, stage_of(step), key_warp * own_keys)
            scorer.finish(scores, scoring, tile.batch, queries, i32(first + step * keys + key_warp * own_keys))
            if softmax.weigh(state, scores, unit):
                softmax.rescale(state, sums)
            multiply_values(sums, scores, stage_of(step), key_warp * own_keys)

        cache.report(inputs, sequences, faults, tile, missing)
        softmax.gather(finished, state)
        if key_warps > 1:
            wait_for_all()
            handover.merge(sums, finished, unit, key_warp, row_warp)
        if key_warp == 0:
            own_rows = folded_row(sequences, tile, row), folded_row(sequences, tile, row + 8)
            if split_keys:
                results.store_split(sums, finished, to, own_rows, split)
            else:
                results.normalise(sums, finished, unit, to, own_rows)
                results.store(sums, to, own_rows)

    return attention_mma
