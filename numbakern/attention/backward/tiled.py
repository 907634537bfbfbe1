"""One sweep on ordinary cores, for any dtype, any head size and any card.

Sixteen threads share a few rows. Both sides pass through shared memory a chunk of entries at a time, so a large head
needs no more room than a small one. A step's turns are the chunks of its scores, of its pulls, and of each gradient.
"""

from typing import Any

from numba import cuda

from numbakern.attention.addressing import clamp, row_of
from numbakern.attention.backward.blocks import Scratch, visible
from numbakern.attention.backward.gradients import Gradient
from numbakern.attention.backward.sweeps import Course, Sides, Sweep
from numbakern.attention.backward.variants import PLANES, TiledSweep
from numbakern.attention.backward.weights import Weights
from numbakern.attention.flash.scores import Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences, Tile
from numbakern.attention.flash.variants import TEAM, Variant, chunk_columns
from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.padded import PaddedTile

_wait_for_all = memory.cp_async_wait(0)


def build(variant: Variant[TiledSweep]) -> Any:
    features, config = variant.features, variant.config
    dtype, accumulator, side, chunks = features.dtype, features.accumulator, config.rows, config.chunks
    value, chunk, own, of_keys = accumulator.type, chunk_columns(features), side // TEAM, config.wanted != "q"
    run, gradient_turns = chunk // TEAM, chunks * len(config.wanted)
    sweep, weigher = Sweep(features, of_keys, side, side, config.threads), Weights(features)

    chunk_tile, factor_tile = PaddedTile(dtype, side, chunk), PaddedTile(accumulator, side, side)
    operands, factors = Elements(dtype, run, "shared"), Elements(accumulator, run, "shared")
    outputs, single = Elements(dtype, run), Elements(accumulator)

    @device
    def stage_of(turn: int) -> int:
        """The other side's chunk, which the block's own follows."""
        return i32(shared_memory() + (turn & 1) * 2 * chunk_tile.nbytes)

    @device
    def factor_at(pulled: bool, row: int, column: int) -> int:
        """Of a weight, for the pulled array's gradient, or else of a slope."""
        return factor_tile.address(shared_memory() + 4 * chunk_tile.nbytes + pulled * factor_tile.nbytes, row, column)

    @device
    def chunks_in(size: int) -> int:
        return divide(size + chunk - 1, chunk)[0]

    @device
    def load_chunk(sides: Sides, course: Course, slab: int, step: int, number: int, turn: int) -> None:
        """`number` counts the turns of the step."""
        scoring, multiplying = chunks_in(sides.depth), chunks_in(sides.depth) + chunks_in(sides.width)
        if number == multiplying + gradient_turns:
            step, number = step + 1, 0
        if step < course.steps:
            if number < multiplying:
                pulled = number >= scoring
                entry = (number - pulled * scoring) * chunk
                sweep.load_own(chunk_tile, stage_of(turn) + chunk_tile.nbytes, sides, course.tile, pulled, entry)
            else:
                pulled = number >= multiplying + chunks
                entry = (slab * chunks + number - multiplying - pulled * chunks) * chunk
            place = sweep.place(sides, course, step)
            sweep.load_other(chunk_tile, stage_of(turn), sides, course.tile, pulled, entry, place)
        memory.cp_async_commit()

    @device
    def next_chunk(sides: Sides, course: Course, slab: int, step: int, number: int) -> int:
        """Wait for this turn's chunk, and start loading the next."""
        turn = step * (chunks_in(sides.depth) + chunks_in(sides.width) + gradient_turns) + number
        _wait_for_all()
        cuda.syncthreads()
        load_chunk(sides, course, slab, step, number + 1, turn + 1)
        return stage_of(turn)

    @device
    def across(products: Registers, stage: int, top: int, member: int) -> None:
        left, right = registers(own * run, value), registers(run, value)
        for piece in range(TEAM):
            for i in unrolled(own):
                operands.load(part(left, i * run), chunk_tile.address(stage + chunk_tile.nbytes, top + i, piece * run))
            for j in unrolled(own):
                operands.load(right, chunk_tile.address(stage, member + j * TEAM, piece * run))
                for i in unrolled(own * run):
                    products[i // run * own + j] += left[i] * right[i % run]

    @device
    def gather(sums: Registers, pulled: bool, stage: int, top: int, member: int) -> None:
        """Each step is summed by itself first, which keeps the rounding errors of a long sequence small."""
        left, right, partial = registers(own * run, value), registers(run, value), registers(own * run, value)
        fill(partial, own * run, 0)
        for piece in range(side // run):
            for i in unrolled(own):
                factors.load(part(left, i * run), factor_at(pulled, top + i, piece * run))
            for j in unrolled(run):
                operands.load(right, chunk_tile.address(stage, piece * run + j, member * run))
                for i in unrolled(own * run):
                    partial[i] += left[i // run * run + j] * right[i % run]
        for i in unrolled(own * run):
            sums[i] += partial[i]

    @device
    def weigh(pair: tuple[Any, Any], scratch: Scratch, scoring: Scoring, tile: Tile, at: tuple[int, int, int]) -> Any:
        """From a product and a pull to a weight and a slope, `at` a head, a row and a column of the sequence."""
        head, row, column = at[0], clamp(at[1], 0, tile.q_length - 1), clamp(at[2], 0, tile.kv_length - 1)
        query, key = (column, row) if of_keys else (row, column)
        statistics = registers(PLANES, value)
        for plane in unrolled(PLANES):
            statistics[plane] = single.read(sweep.statistic(scratch, tile, head, query, plane))
        entry = weigher.mask_entry(scoring, tile.batch, head, query, key)
        return weigher.weigh(pair[0], pair[1], entry, statistics, scoring)

    @device
    def store(sums: Registers, to: Gradient, tile: Tile, top: int, first: int) -> None:
        for i in unrolled(chunks * own):
            row, entry, values = tile.first_row + top + i % own, first + i // own * chunk, part(sums, i * run)
            for j in unrolled(run):
                values[j] = values[j] * scalar(to.factor, value) if row < tile.q_length else value(0)
            if (row < tile.rows) & (entry < to.width):
                outputs.store(
                    row_of(to.values, tile.batch, tile.head, tile.q_start + row) + entry * outputs.size, values
                )

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_backward_tiled(
        sides: Sides,
        to_scored: Gradient,
        to_pulled: Gradient,
        scratch: Scratch,
        scoring: Scoring,
        given: Sequences,
        schedule: Schedule,
    ) -> None:
        sequences, (slab, index) = sweep.facing(given), divide(cuda.blockIdx.x, schedule.tiles)
        course = sweep.course(sides, sequences, schedule, index)
        tile, (team, member) = course.tile, divide(cuda.threadIdx.x, TEAM)
        if tile.first_row >= tile.rows:
            return
        load_chunk(sides, course, slab, 0, 0, 0)
        top, scoring_turns = i32(team * own), chunks_in(sides.depth)
        multiplying = scoring_turns + chunks_in(sides.width)
        scores, pulls = registers(own * own, value), registers(own * own, value)
        sums = registers(gradient_turns * own * run, value)
        fill(sums, gradient_turns * own * run, 0)

        for step in range(course.steps):
            fill(scores, own * own, 0)
            fill(pulls, own * own, 0)
            for number in range(multiplying):
                stage = next_chunk(sides, course, slab, step, number)
                if number < scoring_turns:
                    across(scores, stage, top, member)
                else:
                    across(pulls, stage, top, member)
            head, first = sweep.place(sides, course, step)
            for i in unrolled(own * own):
                row, column = top + i // own, member + i % own * TEAM
                begin, end = visible(sequences, tile, row)
                at = head, i32(tile.first_row + row), i32(first + column)
                weight, slope = weigh((scores[i], pulls[i]), scratch, scoring, tile, at)
                seen = (first + column >= begin) & (first + column < end)
                factors.write(factor_at(False, row, column), slope if seen else value(0))
                if of_keys:
                    factors.write(factor_at(True, row, column), weight if seen else value(0))
            for i in unrolled(gradient_turns):
                stage = next_chunk(sides, course, slab, step, multiplying + i)
                gather(part(sums, i * own * run), i >= chunks, stage, top, member)

        _wait_for_all()
        store(sums, to_scored, tile, top, slab * chunks * chunk + member * run)
        if of_keys:
            store(part(sums, chunks * own * run), to_pulled, tile, top, slab * chunks * chunk + member * run)

    return attention_backward_tiled
