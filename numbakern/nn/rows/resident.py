"""The row kernel. A team reads a row, or a piece of one, into its registers, measures it, and writes the results."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.call.lines import MOST_THREADS
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, device, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import F32, F64, I32, I64, Address
from numbakern.nn.rows.mailbox import Mailbox
from numbakern.nn.rows.plans import MOST_CLUSTERED, Cluster, TwoPasses, Variant
from numbakern.nn.rows.statistics import Extent, piece_length, statistic_for
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import offset_of
from numbakern.tiles.teams import Teams, place, within_warp

_BLOCK_BITS = MOST_THREADS.bit_length() - 1


class Share(NamedTuple):
    """A thread's part of a piece: every `team`-th of its runs, from number `member`, and an element at an edge."""

    member: int
    team: int
    head: int
    """Elements before the first run."""
    runs: int
    edge: int


def build(variant: Variant) -> Any:
    features, runs, run = variant.features, variant.runs, variant.features.run
    clustered, twice = variant.technique == Cluster.name, variant.technique == TwoPasses.name
    in_pieces, return_sum, vectorized = clustered or twice, features.return_sum, run > 1
    alone, prefetches = variant.alone, variant.prefetches
    extras = features.residual, features.weight, features.bias
    has_residual, has_weight, has_bias = (dtype is not None for dtype in extras)
    # Single elements share their sectors with other loads, so only whole vectors bypass the L1 cache.
    hints = memory.READ_ONCE if vectorized else ""
    xs = Elements(features.dtype, run, hints=hints)
    residuals = Elements(features.residual if features.residual is not None else features.dtype, run, hints=hints)
    weights, biases = (Elements(features.dtype if dtype is None else dtype, run) for dtype in extras[1:])
    bounded = features.dtype == residuals.dtype == dtypes.FLOAT16
    ragged, held = features.ragged, runs * run + features.ragged
    statistic = statistic_for(
        features.formula, features.computed, held, run, bounded, "shared" if clustered else "global"
    )
    mailbox = Mailbox(features.computed)
    real, axes = statistic.real, ("q",) * features.rank
    Real: Any = F64 if features.dtype == dtypes.FLOAT64 else F32

    class Lines(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        step: I64

    @device
    def locate(lines: Lines, row: int, shape: tuple[int, ...], first: int) -> int:
        return lines.address + offset_of(row, shape, lines.strides) + first * lines.step

    @device
    def prefetch(lines: Lines, row: int, shape: tuple[int, ...], first: int, nbytes: int) -> None:
        """Ask the L2 cache for the whole vectors of a piece that a later block will read."""
        start = locate(lines, row, shape, first)
        skipped = -start & VECTOR_BYTES - 1
        if nbytes - skipped >= VECTOR_BYTES:
            memory.prefetch_bulk(start + skipped, nbytes - skipped & -VECTOR_BYTES)

    @device
    def fetch(elements: Elements, words: Registers, start: int, step: int, share: Share, live: Registers) -> None:
        """Start all of a thread's loads. Past the piece's end, an earlier run is read again."""
        run_step = elements.nbytes if vectorized else step
        address = start + share.head * elements.size + (share.member if live[0] else 0) * run_step
        for i in unrolled(runs):
            if elements.nbytes < 4:
                words[i] = 0
            if i > 0:
                address = opaque(address + (share.team * run_step if live[i] else 0))
            elements.fetch(part(words, i * elements.words), address)

    @device
    def read(values: Registers, x: int, x_step: int, residual: int, step: int, share: Share, live: Registers) -> None:
        """The thread's part of `x + residual`."""
        words, added = registers(runs * xs.words, u32), registers(runs * residuals.words, u32)
        if not ragged or share.runs > 0:
            fetch(xs, words, x, x_step, share, live)
            if has_residual:
                fetch(residuals, added, residual, step, share, live)
        if ragged:
            edge = share.edge * xs.size if live[runs] else 0
            values[runs * run] = xs.read(x + edge)
            if has_residual:
                values[runs * run] += real(residuals.read(residual + edge))
        addends = registers(run, residuals.value)
        for i in unrolled(runs):
            xs.unpack(part(values, i * run), part(words, i * xs.words))
            if has_residual:
                residuals.unpack(addends, part(added, i * residuals.words))
                for j in unrolled(run):
                    values[i * run + j] += real(addends[j])

    @device
    def apply_affine(values: Registers, count: int, weight: int, bias: int, column: int) -> None:
        """Beside a ragged row `weight` and `bias` are not aligned, so they are read singly."""
        gains, shifts = registers(run, weights.value), registers(run, biases.value)
        gains_at, shifts_at = weight + column * weights.size, bias + column * biases.size
        if has_weight and not ragged:
            weights.load(gains, gains_at)
        if has_bias and not ragged:
            biases.load(shifts, shifts_at)
        for j in unrolled(count):
            if has_weight:
                values[j] *= real(weights.read(gains_at + j * weights.size) if ragged else gains[j])
            if has_bias:
                values[j] += real(biases.read(shifts_at + j * biases.size) if ragged else shifts[j])

    @device
    def write(
        start: int, step: int, values: Registers, share: Share, live: Registers, final: bool, weight: int, bias: int
    ) -> None:
        """Store the thread's part of a result. Only the `final` one takes the weight and bias."""
        column, run_step = share.head + share.member * run, xs.nbytes if vectorized else step
        address = start + share.head * xs.size + share.member * run_step
        for i in unrolled(runs):
            address = opaque(address + (share.team * run_step if i else 0))
            if live[i]:
                if final:
                    apply_affine(part(values, i * run), run, weight, bias, i32(column + i * run * share.team))
                xs.store(address, part(values, i * run))
        if ragged and live[runs]:
            if final:
                apply_affine(part(values, runs * run), 1, weight, bias, share.edge)
            xs.write(start + share.edge * xs.size, values[runs * run])

    @cuda.jit(launch_bounds=features.most_threads(runs))
    def normalize_rows(
        x: Lines,
        y: Lines,
        residual: Lines,
        total: Address,
        weight: Address,
        bias: Address,
        shape: Annotated[tuple[int, ...], axes],
        extent: Extent,
        planned: Teams,
        floor: Real,
        summaries: Address,
        merged: Address,
        mailbox_offset: I32,
        ahead: I32,
    ) -> None:
        # Find this thread's row and piece. A team beyond the last row repeats that row, but writes nothing.
        teams = Teams(planned.size, i32(1), i32(0), i32(_BLOCK_BITS)) if alone else planned
        team, member = (i32(0), i32(cuda.threadIdx.x)) if alone else place(teams)
        group, piece = divide(cuda.blockIdx.x, extent.pieces) if in_pieces else (i32(cuda.blockIdx.x), i32(0))
        wanted = group * teams.per_block + team
        row, first = min(wanted, extent.rows - 1), piece * extent.length
        length = i32(piece_length(extent, piece)) if in_pieces else extent.length
        source, target = locate(x, row, shape, first), locate(y, row, shape, first)
        head = i32(min(divide(-source & xs.nbytes - 1, xs.size)[0], length)) if ragged else i32(0)
        count = divide(length - head, run)[0]
        share = Share(member, teams.size, head, count, i32(member if member < head else member + count * run))
        live = registers(runs + 1, np.uint8)
        for i in unrolled(runs):
            live[i] = i32(i * teams.size) < i32(count - member)
        live[runs] = share.edge < length

        mail = i32(shared_memory() + mailbox_offset)
        if clustered:
            mailbox.open(mail, teams, extent.pieces)

        # Read it, and add the residual.
        if prefetches and member == 0 and wanted + ahead < extent.rows:
            prefetch(x, wanted + ahead, shape, first, length * xs.size)
            if has_residual:
                prefetch(residual, wanted + ahead, shape, first, length * residuals.size)
        values = registers(held, real)
        read(values, source, x.step, locate(residual, row, shape, first), residual.step, share, live)
        if return_sum and wanted < extent.rows and not (twice and merged == 0):
            write(total + (target - y.address), y.step, values, share, live, False, 0, 0)
        if not live[runs - 1]:
            for i in unrolled(runs * run):
                values[i] = values[i] if live[i // run] else real(statistic.padding)
        if ragged and not live[runs]:
            values[runs * run] = statistic.padding

        # Measure the piece, and learn about the whole row.
        own = statistic.measure(values, live, length, teams, floor)
        whole = own
        if clustered:
            start = mailbox.exchange(mail, own, teams, piece, extent.pieces)
            few = Extent(extent.rows, extent.width, min(extent.pieces, i32(MOST_CLUSTERED)), extent.length)
            whole = statistic.merge(start, few, within_warp(teams))  # with the bound, its loops compile to one turn
        elif twice:
            if merged == 0:
                if member == 0 and wanted < extent.rows:
                    statistic.write(summaries, row * extent.pieces + piece, own)
                return
            whole = statistic.read(merged, row)

        # Write the results.
        statistic.finish(values, own, whole, extent.width, floor)
        if wanted < extent.rows:
            write(target, y.step, values, share, live, True, weight + first * weights.size, bias + first * biases.size)

    return normalize_rows
