"""The backward row kernel. A team holds a row and its cotangent in registers, while the next row's are on their way.

It sums what the formula needs in one go. Only if those sums are doubtful does it scale and centre the row, and sum
again. A `streamed` row is too long to hold, so each such pass reads it again, a stretch at a time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, F64, I64, Address
from numbakern.nn.rows.backward.formulas import PRODUCTS, SQUARES, SUMS, VALUES, WEIGHTED, Factors, Formula
from numbakern.nn.rows.backward.plans import MOST_THREADS, TEAM_BYTES, Variant
from numbakern.ptx import memory
from numbakern.ptx.warp import vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import add, larger
from numbakern.tiles.rows import Rows
from numbakern.tiles.teams import TeamReduction, Teams, place


class Share(NamedTuple):
    """A thread's part of a stretch of a row: a run at each `step`-th column from `column`, before `column + left`."""

    row: int
    column: int
    step: int
    left: int


class Held(NamedTuple):
    words: Registers
    """Of x, the residual and dy, as they come from memory."""
    values: Registers
    cotangents: Registers
    turn: Registers
    """The count of reductions so far."""


def build(variant: Variant) -> Any:
    features, runs, run, streamed = variant.features, variant.runs, variant.features.run, variant.streamed
    has_residual, has_weight, has_dsum = features.residual is not None, features.weight is not None, features.dsum
    has_dweight, has_dbias, prefetch = features.dweight, features.dbias, variant.prefetch
    formula, held, vectors = Formula(features.formula, features.computed), runs * run, has_dweight + has_dbias
    real, single = formula.real, features.computed == dtypes.FLOAT32
    Real: Any = F32 if single else F64

    hints = memory.READ_ONCE if run > 1 else ""
    xs, partials = Elements(features.dtype, run, hints=hints), Elements(features.computed, run)
    residuals = Elements(features.dtype if features.residual is None else features.residual, run, hints=hints)
    weights = Elements(features.dtype if features.weight is None else features.weight, run)
    pieces = max(weights.nbytes // 16, 1)
    slots = Elements(weights.dtype, run // pieces, "shared")
    dy_at, residual_at, all_words = runs * xs.words, 2 * runs * xs.words, runs * (2 * xs.words + residuals.words)
    total, peak_of = TeamReduction(add, features.computed), TeamReduction(larger, features.computed)
    paired_total = TeamReduction(add, dtypes.COMPLEX64 if single else dtypes.COMPLEX128)
    bits, tiny = np.int32 if single else np.int64, np.finfo(features.computed).tiny
    exponent_mask, largest_unit = int(real(math.inf).view(bits)), 1 / tiny

    @device
    def share_of(row: int, rows: int, first: int, width: int, teams: Teams) -> Share:
        """Past the last row a thread has nothing."""
        column, step = first + place(teams)[1] * run, i32(teams.size * run)
        return Share(row, column, step, i32(min(width - column, runs * step) if row < rows else 0))

    @device
    def fetch(elements: Elements, words: Registers, matrix: Rows, share: Share) -> None:
        address = matrix.address + share.row * matrix.stride + share.column * elements.size
        for i in unrolled(runs):
            if elements.nbytes < 4:
                words[i] = 0
            if i32(i * share.step) < share.left:
                elements.fetch(part(words, i * elements.words), address + i32(i * share.step * elements.size))

    @device
    def warm(elements: Elements, matrix: Rows, share: Share) -> None:
        address = matrix.address + share.row * matrix.stride + share.column * elements.size
        for i in unrolled(runs):
            if i32(i * share.step) < share.left:
                memory.prefetch_to_l2(address + i32(i * share.step * elements.size))

    @device
    def start_loads(mine: Held, inputs: tuple[Rows, Rows, Rows], share: Share) -> None:
        fetch(xs, mine.words, inputs[0], share)
        if has_residual:
            fetch(residuals, part(mine.words, residual_at), inputs[1], share)
        fetch(xs, part(mine.words, dy_at), inputs[2], share)

    @device
    def unpack(mine: Held) -> None:
        addends = registers(run, residuals.value)
        for i in unrolled(runs):
            xs.unpack(part(mine.values, i * run), part(mine.words, i * xs.words))
            xs.unpack(part(mine.cotangents, i * run), part(mine.words, dy_at + i * xs.words))
            if has_residual:
                residuals.unpack(addends, part(mine.words, residual_at + i * residuals.words))
                for j in unrolled(run):
                    mine.values[i * run + j] += real(addends[j])

    @device
    def stretch(mine: Held, inputs: Any, row: int, extent: tuple[int, int], first: int, teams: Teams) -> Share:
        """Have the thread's part of the row from column `first` in its registers."""
        share = share_of(row, extent[0], first if streamed else 0, extent[1], teams)
        if streamed:
            start_loads(mine, inputs, share)
            unpack(mine)
        return share

    @device
    def slot(index: int) -> int:
        """The thread's own places in shared memory. A load from there never queues behind those of the next row."""
        return i32(shared_memory() + TEAM_BYTES + (index * i32(cuda.blockDim.x) + cuda.threadIdx.x) * slots.nbytes)

    @device
    def keep_weights(weight: int, share: Share) -> None:
        words = registers(weights.words, u32)
        for i in unrolled(runs):
            if i32(i * share.step) < share.left:
                fill(words, weights.words, 0)
                weights.fetch(words, weight + (share.column + i * share.step) * weights.size)
                for k in unrolled(pieces):
                    slots.put(slot(i * pieces + k), part(words, k * slots.words))

    @device
    def weigh(weighted: Registers, cotangents: Registers, weight: int, share: Share, i: int) -> None:
        """For the thread's run number `i`."""
        gains = registers(run, weights.value)
        if has_weight and streamed:
            weights.load(gains, weight + (share.column + i * share.step) * weights.size)
        elif has_weight:
            for k in unrolled(pieces):
                slots.load(part(gains, k * slots.count), slot(i * pieces + k))
        for j in unrolled(run):
            weighted[j] = cotangents[j] * real(gains[j]) if has_weight else cotangents[j]

    @device
    def reduced(reduction: TeamReduction, mine: Held, teams: Teams, value: Any) -> Any:
        mine.turn[0] += 1
        return reduction.over(teams, value, 0, mine.turn[0])

    @device
    def measure(
        sums: Registers, mine: Held, inputs: Any, weight: int, row: int, extent: Any, teams: Teams, frame: Any
    ) -> None:
        """The formula's sums over the row. `frame` is the scale of its values, and then their centre."""
        fill(sums, SUMS, 0)
        weighted, first = registers(run, real), i64(0)
        while True:
            share = stretch(mine, inputs, row, extent, first, teams)
            for i in unrolled(runs):
                if i32(i * share.step) < share.left:
                    weigh(weighted, part(mine.cotangents, i * run), weight, share, i)
                    for j in unrolled(run):
                        formula.add(sums, mine.values[i * run + j] * frame[0] - frame[1], weighted[j])
            first += runs * share.step
            if not streamed or first >= extent[1]:
                break
        if formula.moments:
            pair = reduced(paired_total, mine, teams, complex(sums[SQUARES], sums[PRODUCTS]))
            sums[SQUARES], sums[PRODUCTS] = pair.real, pair.imag
        else:
            sums[PRODUCTS] = reduced(total, mine, teams, sums[PRODUCTS])
        if formula.centred:
            pair = reduced(paired_total, mine, teams, complex(sums[VALUES], sums[WEIGHTED]))
            sums[VALUES], sums[WEIGHTED] = pair.real, pair.imag

    @device
    def scale_of(mine: Held, inputs: Any, row: int, extent: Any, teams: Teams, floor: float) -> float:
        """The power of two that brings the row's largest magnitude near 1."""
        peak, first = max(floor, tiny), i64(0)
        while True:
            share = stretch(mine, inputs, row, extent, first, teams)
            for i in unrolled(held):
                if i32(i // run * share.step) < share.left:
                    peak = max(peak, abs(mine.values[i]))
            first += runs * share.step
            if not streamed or first >= extent[1]:
                break
        peak = min(reduced(peak_of, mine, teams, peak), largest_unit)
        return real(1) / reinterpret(bits(reinterpret(peak, bits) & exponent_mask), real)

    @device
    def move_sums(kept: Registers, address: int, width: int, share: Share, store: bool) -> None:
        """Between registers and the team's own row of sums: those for the weight, then those for the bias."""
        for vector in unrolled(vectors):
            for i in unrolled(runs):
                if i32(i * share.step) < share.left:
                    at = address + (vector * width + share.column + i * share.step) * partials.size
                    if store:
                        partials.store(at, part(kept, vector * held + i * run))
                    else:
                        partials.load(part(kept, vector * held + i * run), at)

    @device
    def write(
        dx: Rows, kept: Registers, mine: Held, added: Registers, weight: int, share: Share, frame: Any, factors: Factors
    ) -> None:
        weighted, gradients, addends = registers(run, real), registers(run, real), registers(run, real)
        address = dx.address + share.row * dx.stride + share.column * xs.size
        for i in unrolled(runs):
            if i32(i * share.step) < share.left:
                weigh(weighted, part(mine.cotangents, i * run), weight, share, i)
                if has_dsum:
                    xs.unpack(addends, part(added, i * xs.words))
                for j in unrolled(run):
                    norm = formula.norm(factors, mine.values[i * run + j] * frame[0] - frame[1])
                    gradient = formula.gradient(factors, norm, weighted[j])
                    gradients[j] = gradient + addends[j] if has_dsum else gradient
                    if has_dweight:
                        kept[i * run + j] += mine.cotangents[i * run + j] * norm
                    if has_dbias:
                        kept[(vectors - 1) * held + i * run + j] += mine.cotangents[i * run + j]
                xs.store(address + i32(i * share.step * xs.size), gradients)

    kept_count = max(vectors, 1) * held

    @cuda.jit(launch_bounds=MOST_THREADS)
    def rows_backward(
        x: Rows,
        residual: Rows,
        dy: Rows,
        dsum: Rows,
        dx: Rows,
        weight: Address,
        partial_sums: Address,
        rows: I64,
        width: I64,
        teams: Teams,
        floor: Real,
    ) -> None:
        inputs, extent, share_of_one = (x, residual, dy), (rows, width), real(1) / real(width)
        mine = Held(registers(all_words, u32), registers(held, real), registers(held, real), registers(1, i32))
        sums, kept, added = registers(SUMS, real), registers(kept_count, real), registers(dy_at, u32)
        fill(mine.words, all_words, 0)
        fill(kept, kept_count, 0)
        mine.turn[0] = 0
        team, stride = place(teams)[0], i64(cuda.gridDim.x * teams.per_block)
        row = i64(cuda.blockIdx.x * teams.per_block + team)
        own_sums = partial_sums + row * width * (vectors * partials.size)
        if not streamed:
            start_loads(mine, inputs, share_of(row, rows, 0, width, teams))
            if has_weight:
                keep_weights(weight, share_of(0, 1, 0, width, teams))

        while row - team < rows:  # the block's teams take their turns together
            # Take over the row that has arrived, and ask for later ones.
            if not streamed:
                unpack(mine)
                if has_dsum:
                    fetch(xs, added, dsum, share_of(row, rows, 0, width, teams))
                start_loads(mine, inputs, share_of(row + stride, rows, 0, width, teams))
            if prefetch:
                later = share_of(row + 2 * stride, rows, 0, width, teams)
                warm(xs, x, later)
                warm(xs, dy, later)
                if has_residual:
                    warm(residuals, residual, later)
                if has_dsum:
                    warm(xs, dsum, share_of(row + stride, rows, 0, width, teams))

            # Sum along it.
            frame = real(1), real(0)
            measure(sums, mine, inputs, weight, row, extent, teams, frame)
            if formula.moments and vote_any(formula.doubtful(sums, share_of_one, floor)):
                frame = scale_of(mine, inputs, row, extent, teams, floor), real(0)
                for again in range(1 + formula.centred):
                    frame = frame[0], sums[VALUES] * share_of_one if again else real(0)
                    measure(sums, mine, inputs, weight, row, extent, teams, frame)
            factors = formula.factors(sums, share_of_one, frame[0], floor)

            # Write its gradient, and add to the sums for the weight and the bias.
            first = i64(0)
            while True:
                share = stretch(mine, inputs, row, extent, first, teams)
                if streamed:
                    move_sums(kept, own_sums, width, share, False)
                    if has_dsum:
                        fetch(xs, added, dsum, share)
                write(dx, kept, mine, added, weight, share, frame, factors)
                if streamed:
                    move_sums(kept, own_sums, width, share, True)
                first += runs * share.step
                if not streamed or first >= width:
                    break
            row += stride
        if not streamed:
            move_sums(kept, own_sums, width, share_of(0, 1, 0, width, teams), True)

    return rows_backward
