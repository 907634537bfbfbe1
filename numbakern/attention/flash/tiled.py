"""Attention on ordinary cores, for any dtype, any head size and any card.

Sixteen threads share a few rows. The queries stay in shared memory, and each tile of keys and then of values passes
through it a chunk of columns at a time, so a large head needs little more room than a small one.
"""

import math
from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.addressing import row_of
from numbakern.attention.flash.cache import ROW_LANES, Cache, Inputs, copy_row, load_queries
from numbakern.attention.flash.checks import Faults, check_lengths
from numbakern.attention.flash.results import Output, folded_row, store_statistics
from numbakern.attention.flash.scores import Scores, Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile, Tiling, query_of, share_of, unfold
from numbakern.attention.flash.variants import TEAM, TiledConfig, Variant, chunk_columns
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.reductions import Reduction, add, larger


def build(variant: Variant[TiledConfig]) -> Any:
    features, config, split_keys = variant.features, variant.config, variant.split
    dtype, accumulator, width = features.dtype, features.accumulator, features.width
    own_rows, keys, own_keys, threads = config.own_rows, config.keys, config.keys // TEAM, config.threads
    value, chunk = accumulator.type, chunk_columns(features)
    run, k_chunks, v_chunks = chunk // TEAM, ceil_div(features.depth, chunk), ceil_div(width, chunk)
    own_columns = v_chunks * run

    q_tile, chunk_tile = PaddedTile(dtype, config.rows, k_chunks * chunk), PaddedTile(dtype, keys, chunk)
    weight_tile = PaddedTile(accumulator, config.rows, keys)
    operands, weights = Elements(dtype, run, "shared"), Elements(accumulator, run, "shared")
    outputs, statistics = Elements(accumulator if split_keys else dtype, run), Elements(accumulator)
    tiling, cache = Tiling(config.rows, features.packed), Cache(features.paged)
    scorer = Scores(replace(features, mask_run=1))
    team_maximum, team_sum = Reduction(larger, accumulator, TEAM), Reduction(add, accumulator, TEAM)
    wait_for_all = memory.cp_async_wait(0)

    @device
    def stage_of(turn: int) -> int:
        return i32(shared_memory() + q_tile.nbytes + weight_tile.nbytes + (turn & 1) * chunk_tile.nbytes)

    @device
    def weight_at(row: int, key: int) -> int:
        return weight_tile.address(shared_memory() + q_tile.nbytes, row, key)

    @device
    def load_chunk(inputs: Inputs, tile: Tile, missing: Registers, first: int, steps: int, turn: int) -> None:
        step, number = divide(turn, k_chunks + v_chunks)
        of_keys = number < k_chunks
        column = i32(chunk * (number if of_keys else number - k_chunks))
        row = i32(cuda.threadIdx.x // ROW_LANES)
        while (row < keys) & (step < steps):
            k_row, v_row, valid = cache.find(inputs, tile, i32(first + step * keys + row), missing)
            source, columns = (k_row, inputs.depth) if of_keys else (v_row, inputs.width)
            copy_row(chunk_tile, stage_of(turn), row, source + column * operands.size, columns - column, valid)
            row = i32(row + threads // ROW_LANES)
        memory.cp_async_commit()

    @device
    def next_chunk(inputs: Inputs, tile: Tile, missing: Registers, first: int, steps: int, turn: int) -> int:
        """Wait for this turn's chunk, and start loading the next."""
        wait_for_all()
        cuda.syncthreads()
        load_chunk(inputs, tile, missing, first, steps, turn + 1)
        return stage_of(turn)

    @device
    def multiply_keys(scores: Registers, stage: int, top: int, member: int, column: int) -> None:
        left, right = registers(own_rows * run, value), registers(run, value)
        for piece in range(TEAM):
            for i in unrolled(own_rows):
                operands.load(part(left, i * run), q_tile.address(shared_memory(), top + i, column + piece * run))
            for j in unrolled(own_keys):
                operands.load(right, chunk_tile.address(stage, member + j * TEAM, piece * run))
                for i in unrolled(own_rows * run):
                    scores[i // run * own_keys + j] += left[i] * right[i % run]

    @device
    def multiply_values(sums: Registers, stage: int, top: int, member: int) -> None:
        """Each tile is summed by itself first, which keeps the rounding errors of a long row small."""
        left, right = registers(own_rows * run, value), registers(run, value)
        partial = registers(own_rows * run, value)
        fill(partial, own_rows * run, 0)
        for piece in range(keys // run):
            for i in unrolled(own_rows):
                weights.load(part(left, i * run), weight_at(top + i, piece * run))
            for j in unrolled(run):
                operands.load(right, chunk_tile.address(stage, piece * run + j, member * run))
                for i in unrolled(own_rows * run):
                    partial[i] += left[i // run * run + j] * right[i % run]
        for i in unrolled(own_rows * run):
            sums[i // run * own_columns + i % run] += partial[i]

    @device
    def weigh(
        scores: Registers, sums: Registers, peak: Any, total: Any, unit: Any, row: int, member: int
    ) -> tuple[Any, Any]:
        """One row's step of the online softmax. Returns its new peak, and this thread's part of its total."""
        top = peak
        for j in unrolled(own_keys):
            top = larger(top, scores[j])
        top = team_maximum.in_warp(top)
        base = value(0) if top == value(-math.inf) else top
        rescale = math.exp((peak - base) * unit)
        total *= rescale
        for j in unrolled(own_keys):
            weight = math.exp((scores[j] - base) * unit)
            weights.write(weight_at(row, member + j * TEAM), weight)
            total += weight
        for j in unrolled(own_columns):
            sums[j] *= rescale
        return top, total

    @device
    def store(sums: Registers, peak: Any, total: Any, unit: Any, to: Output, row: Any, member: int, split: int) -> None:
        dead = (total == value(0)) | (not row.live)
        peak, total = value(-math.inf) if dead else peak, value(1) if dead else total
        address = row_of(to.values, row.batch, row.head, row.token) + split * to.split_stride
        for j in unrolled(own_columns):
            sums[j] = value(0) if dead else sums[j] if split_keys else sums[j] / total
        for j in unrolled(v_chunks):
            column = j * chunk + member * run
            if column < (width if split_keys else to.width):
                outputs.store(address + column * outputs.size, part(sums, j * run))
        if member == 0:
            if split_keys:
                statistics.write(address + width * statistics.size, peak)
                statistics.write(address + (width + 1) * statistics.size, total)
            elif to.lse.address | to.statistics.address:
                store_statistics(statistics, to, row, peak, unit, math.log(total))

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_tiled(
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
        missing = registers(1, i32)
        missing[0] = -1
        load_chunk(inputs, tile, missing, first, steps, 0)

        team, member = divide(cuda.threadIdx.x, TEAM)
        top, turn, unit = i32(team * own_rows), i32(0), scorer.unit(scoring)
        scores, sums = registers(own_rows * own_keys, value), registers(own_rows * own_columns, value)
        peaks, totals = registers(own_rows, value), registers(own_rows, value)
        fill(sums, own_rows * own_columns, 0)
        fill(peaks, own_rows, -math.inf)
        fill(totals, own_rows, 0)
        for step in range(steps):
            fill(scores, own_rows * own_keys, 0)
            for number in range(k_chunks):
                stage = next_chunk(inputs, tile, missing, first, steps, turn)
                multiply_keys(scores, stage, top, member, number * chunk)
                turn = i32(turn + 1)
            for i in unrolled(own_rows):
                head, position = unfold(sequences, tile, top + i)
                query, own = query_of(sequences, tile, head, position), part(scores, i * own_keys)
                for j in unrolled(own_keys):
                    key = i32(first + step * keys + member + j * TEAM)
                    scorer.modify(part(own, j), scoring, tile.batch, query, key)
                    own[j] = own[j] if (key >= query.first_key) & (key < query.end_key) else value(-math.inf)
                own_sums = part(sums, i * own_columns)
                peaks[i], totals[i] = weigh(own, own_sums, peaks[i], totals[i], unit, top + i, member)
            for j in unrolled(v_chunks):
                stage = next_chunk(inputs, tile, missing, first, steps, turn)
                multiply_values(part(sums, j * run), stage, top, member)
                turn = i32(turn + 1)

        wait_for_all()
        cache.report(inputs, sequences, faults, tile, missing)
        for i in unrolled(own_rows):
            totals[i] = team_sum.in_warp(totals[i])
        for i in unrolled(own_rows):
            row = folded_row(sequences, tile, top + i)
            if row.exists:
                store(part(sums, i * own_columns), peaks[i], totals[i], unit, to, row, member, split)

    return attention_tiled
