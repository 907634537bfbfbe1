"""The row kernel. A team reads a row, or a piece of one, into its registers, measures it, and writes the results."""

from typing import Annotated, Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, F64, I64, Address
from numbakern.nn.rows.plans import Cluster, TwoPasses, Variant
from numbakern.nn.rows.statistics import Extent, piece_length, statistic_for
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.sync import cluster_sync
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.order import offset_of
from numbakern.tiles.teams import Teams, place, within_warp


def build(variant: Variant) -> Any:
    features, runs, run = variant.features, variant.runs, variant.features.run
    clustered, twice = variant.technique == Cluster.name, variant.technique == TwoPasses.name
    in_pieces, return_sum, vectorized = clustered or twice, features.return_sum, run > 1
    extras = features.residual, features.weight, features.bias
    has_residual, has_weight, has_bias = (dtype is not None for dtype in extras)
    # Single elements share their sectors with other loads, so only whole vectors bypass the L1 cache.
    hints = memory.READ_ONCE if vectorized else ""
    xs = Elements(features.dtype, run, hints=hints)
    residuals = Elements(features.residual if features.residual is not None else features.dtype, run, hints=hints)
    weights, biases = (Elements(features.dtype if dtype is None else dtype, run) for dtype in extras[1:])
    bounded = features.dtype == residuals.dtype == dtypes.FLOAT16
    statistic = statistic_for(features.formula, features.computed, runs, run, bounded)
    real, axes = statistic.real, ("q",) * features.rank
    Real: Any = F64 if features.dtype == dtypes.FLOAT64 else F32

    class Lines(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        step: I64

    @device
    def run_step(elements: Elements, lines: Lines) -> int:
        return elements.nbytes if vectorized else lines.step

    @device
    def fetch(elements: Elements, words: Registers, start: int, step: int, member: int, size: int, last: int) -> None:
        """Start all of a thread's loads. Past the piece's end, its last run is read again."""
        for i in unrolled(runs):
            if elements.nbytes < 4:
                words[i] = 0
            index = i64(u32(min(i32(member + i * size), last)))
            elements.fetch(part(words, i * elements.words), start + index * step)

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
        teams: Teams,
        floor: Real,
        summaries: Address,
        merged: Address,
    ) -> None:
        # Find this thread's row and piece. A team beyond the last row repeats that row, but writes nothing.
        team, member = place(teams)
        group, piece = divide(cuda.blockIdx.x, extent.pieces) if in_pieces else (i32(cuda.blockIdx.x), i32(0))
        wanted = group * teams.per_block + team
        row, first = min(wanted, extent.rows - 1), piece * extent.length
        length = i32(piece_length(extent, piece)) if in_pieces else extent.length
        count = divide(length, run)[0]
        spare = i32(count - member)

        # Read it, and add the residual.
        words, added = registers(runs * xs.words, u32), registers(runs * residuals.words, u32)
        start = x.address + offset_of(row, shape, x.strides) + first * x.step
        fetch(xs, words, start, run_step(xs, x), member, teams.size, i32(count - 1))
        if has_residual:
            start = residual.address + offset_of(row, shape, residual.strides) + first * residual.step
            fetch(residuals, added, start, run_step(residuals, residual), member, teams.size, i32(count - 1))
        values, addends = registers(runs * run, real), registers(run, residuals.value)
        for i in unrolled(runs):
            xs.unpack(part(values, i * run), part(words, i * xs.words))
            if has_residual:
                residuals.unpack(addends, part(added, i * residuals.words))
                for j in unrolled(run):
                    values[i * run + j] += real(addends[j])
        step = run_step(xs, y)
        target, stride = offset_of(row, shape, y.strides) + first * y.step + member * step, teams.size * step
        writable = spare if wanted < extent.rows and not (twice and merged == 0) else i32(0)
        if return_sum:
            for i in unrolled(runs):
                if i32(i * teams.size) < writable:
                    xs.store(total + target + i * stride, part(values, i * run))
        if i32((runs - 1) * teams.size) >= spare:
            for i in unrolled(runs):
                if i32(i * teams.size) >= spare:
                    fill(part(values, i * run), run, statistic.padding)

        # Measure the piece, and learn about the whole row.
        own = statistic.measure(values, spare, length, teams, floor)
        whole = own
        if in_pieces:
            if summaries != 0 and member == 0 and wanted < extent.rows:
                statistic.write(summaries, row * extent.pieces + piece, own)
            if clustered:
                cluster_sync()
                start = summaries + row * extent.pieces * statistic.summaries.nbytes
                whole = statistic.merge(start, extent, within_warp(teams))
            elif merged == 0:
                return
            else:
                whole = statistic.read(merged, row)

        # Write the results.
        statistic.finish(values, own, whole, extent.width, floor)
        gains, shifts = registers(run, weights.value), registers(run, biases.value)
        for i in unrolled(runs):
            if i32(i * teams.size) < writable:
                column = first + i64(u32((member + i * teams.size) * run))
                if has_weight:
                    weights.load(gains, weight + column * weights.size)
                if has_bias:
                    biases.load(shifts, bias + column * biases.size)
                for j in unrolled(run):
                    if has_weight:
                        values[i * run + j] *= real(gains[j])
                    if has_bias:
                        values[i * run + j] += real(shifts[j])
                xs.store(y.address + target + i * stride, part(values, i * run))

    return normalize_rows
