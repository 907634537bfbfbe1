"""One sweep by `mma.sync`. Each warp owns 16 rows, whose weights and slopes never leave its registers."""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.addressing import clamp
from numbakern.attention.backward.blocks import Scratch, visible
from numbakern.attention.backward.gradients import Gradient, Gradients
from numbakern.attention.backward.sweeps import Course, Sides, Sweep
from numbakern.attention.backward.variants import PLANES, STAGING_BYTES, MmaSweep
from numbakern.attention.backward.weights import Weights
from numbakern.attention.flash.scores import Scoring
from numbakern.attention.flash.sequences import Schedule, Sequences
from numbakern.attention.flash.variants import Variant
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, shared_memory, u32, unrolled
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, vote_any, warp
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.padded import PaddedTile

_SINGLE = Elements(dtypes.FLOAT32)
_wait_for_all = memory.cp_async_wait(0)


def build(variant: Variant[MmaSweep]) -> Any:
    features, config = variant.features, variant.config
    dtype, depth, width, columns = features.dtype, features.depth, features.width, config.columns
    of_keys, finds_scored, finds_pulled = config.wanted != "q", config.wanted != "v", "v" in config.wanted
    sweep, weigher = Sweep(features, of_keys, config.rows, columns, config.threads), Weights(features, columns)
    halves, multiply = Elements(dtype, columns // 2), mma.mma_sync(dtype)

    own_scored, own_pulled = (PaddedTile(dtype, config.rows, size) for size in (depth, width))
    other_scored, other_pulled = (PaddedTile(dtype, columns, size) for size in (depth, width))
    down_scored, down_pulled = (replace(tile, transposed=True) for tile in (other_scored, other_pulled))
    out_scored, out_pulled = Gradients(dtype, depth), Gradients(dtype, width)
    statistics_at = other_scored.nbytes + other_pulled.nbytes
    stage_bytes = statistics_at + 4 * PLANES * columns

    @device
    def stage_of(step: int) -> int:
        return i32(shared_memory() + own_scored.nbytes + own_pulled.nbytes + (step & 1) * stage_bytes)

    @device
    def load(sides: Sides, scratch: Scratch, course: Course, step: int) -> None:
        if step < course.steps:
            stage, place = stage_of(step), sweep.place(sides, course, step)
            sweep.load_other(other_scored, stage, sides, course.tile, False, 0, place)
            sweep.load_other(other_pulled, stage + other_scored.nbytes, sides, course.tile, True, 0, place)
            if of_keys and cuda.threadIdx.x < PLANES * columns // 4:
                plane, column = divide(4 * cuda.threadIdx.x, columns)
                source = sweep.statistic(scratch, course.tile, place[0], place[1] + column, plane)
                memory.cp_async(stage + statistics_at + 16 * cuda.threadIdx.x, source, True)
        memory.cp_async_commit()

    @device
    def across(products: Registers, own: PaddedTile, rows: int, other: PaddedTile, stage: int) -> None:
        """The warp's rows by the step's columns."""
        left, right = registers(4, u32), registers(4, u32)
        for step in unrolled(own.columns // 16):
            own.load_a(left, rows, 0, step)
            for i in unrolled(columns // 16):
                other.load_b(right, stage, 16 * i, step)
                multiply(part(products, 8 * i), left, right)
                multiply(part(products, 8 * i + 4), left, part(right, 2))

    @device
    def gather(sums: Registers, factors: Registers, other: PaddedTile, stage: int) -> None:
        """Add up the other side's vectors, each times its column's factor."""
        left, right = registers(columns // 4, u32), registers(4, u32)
        halves.pack(left, factors)
        for step in unrolled(columns // 16):
            for i in unrolled(other.columns // 16):
                other.load_b(right, stage, 16 * i, step)
                multiply(part(sums, 8 * i), part(left, 4 * step), right)
                multiply(part(sums, 8 * i + 4), part(left, 4 * step), part(right, 2))

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_backward_mma(
        sides: Sides,
        to_scored: Gradient,
        to_pulled: Gradient,
        scratch: Scratch,
        scoring: Scoring,
        given: Sequences,
        schedule: Schedule,
    ) -> None:
        sequences = sweep.facing(given)
        course = sweep.course(sides, sequences, schedule, cuda.blockIdx.x)
        tile, top = course.tile, i32(16 * warp())
        if tile.first_row >= tile.rows:
            return
        sweep.load_own(own_scored, shared_memory(), sides, tile, False, 0)
        sweep.load_own(own_pulled, shared_memory() + own_scored.nbytes, sides, tile, True, 0)
        load(sides, scratch, course, 0)

        row = i32(top + (lane() >> 2))
        upper, lower = visible(sequences, tile, row), visible(sequences, tile, row + 8)
        tokens = (
            clamp(tile.first_row + row, 0, tile.q_length - 1),
            clamp(tile.first_row + row + 8, 0, tile.q_length - 1),
        )
        statistics = registers(2 * PLANES, f32)
        if not of_keys:
            for i in unrolled(2 * PLANES):
                query = tokens[0] if i < PLANES else tokens[1]
                statistics[i] = _SINGLE.read(sweep.statistic(scratch, tile, tile.head, query, i % PLANES))
        scores, pulls = registers(columns // 2, f32), registers(columns // 2, f32)
        d_scored, d_pulled = registers(depth // 2, f32), registers(width // 2, f32)
        fill(d_scored, depth // 2, 0)
        fill(d_pulled, width // 2, 0)

        for step in range(course.steps):
            _wait_for_all()
            cuda.syncthreads()
            load(sides, scratch, course, step + 1)
            stage, (head, column) = stage_of(step), sweep.place(sides, course, step)
            fill(scores, columns // 2, 0)
            fill(pulls, columns // 2, 0)
            across(scores, own_scored, own_scored.address(shared_memory(), top, 0), other_scored, stage)
            if finds_scored:
                rows = own_pulled.address(shared_memory() + own_scored.nbytes, top, 0)
                across(pulls, own_pulled, rows, other_pulled, stage + other_scored.nbytes)
            place = tile.batch, head, column, i32(tile.kv_length - 1), tokens[0], tokens[1]
            if of_keys:
                weigher.weigh_columns(scores, pulls, scoring, stage + statistics_at, place)
            else:
                weigher.weigh_rows(scores, pulls, scoring, statistics, place)
            if vote_any((column < max(upper[0], lower[0])) | (column + columns > min(upper[1], lower[1]))):
                weigher.hide(scores, column, upper, lower)
                weigher.hide(pulls, column, upper, lower)
            if finds_pulled:
                gather(d_pulled, scores, down_pulled, stage + other_scored.nbytes)
            if finds_scored:
                gather(d_scored, pulls, down_scored, stage)

        _wait_for_all()
        cuda.syncthreads()
        room = shared_memory() + warp() * STAGING_BYTES
        if finds_scored:
            out_scored.write(d_scored, to_scored, tile, (top, 0), True, room)
        if finds_pulled:
            out_pulled.write(d_pulled, to_pulled, tile, (top, 0), True, room)

    return attention_backward_mma
