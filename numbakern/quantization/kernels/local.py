"""Quantization in one pass: a team of threads holds a group in registers while it finds the scale."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32, Address
from numbakern.ptx.arithmetic import divide
from numbakern.quantization.encoder import Encoder, Runs
from numbakern.quantization.plans import LocalVariant
from numbakern.quantization.rules import Rule
from numbakern.quantization.source import Dense, Divisor, Source
from numbakern.quantization.storage import Groups, divided


def build(variant: LocalVariant) -> Any:
    config, decoding = variant.config, variant.decoding
    count, runs, team, repeats, threads = config.count, config.runs, config.team, config.repeats, config.threads
    teams, tall = threads // team, decoding.tall
    reader, groups = Runs(variant.dtype, count, variant.whole), Groups(tall)
    rule, encoder = Rule(decoding.format, team, reader.elements), Encoder(decoding)
    flat, size = variant.flat, count * runs * team

    @device
    def bounds_of(to: Source, group: int) -> tuple[int, int, int, int]:
        return (group, i32(0), i32(1), i32(size)) if flat else groups.bounds(to, group)

    @device
    def locate(bounds: tuple[int, int, int, int], slot: int, runs_across: Divisor) -> tuple[int, int, int]:
        """The row and the column of a group's run number `slot`, and the group's elements from there to its edge."""
        row, column, height, width = bounds
        if flat:
            return row, i32(slot * count), i32(count)
        down, along = divided(slot, runs_across) if tall else (i32(0), i32(slot))
        return i32(row + down), i32(column + along * count), i32(width - along * count) if down < height else i32(0)

    @cuda.jit(launch_bounds=(threads, config.resident))
    def quantize_local(
        x: Dense, to: Source, total: I32, runs_across: Divisor, threshold: F32, too_large: Address
    ) -> None:
        own_team, member = divide(cuda.threadIdx.x, team)
        first = i32(cuda.blockIdx.x * (teams * repeats) + own_team)
        words, overall = registers(repeats * runs * reader.words, u32), registers(repeats, f32)
        values, summary = registers(count, f32), registers(2, rule.kind)
        dense = Dense(x.address, size * reader.elements.size) if flat else x
        columns = i32(size) if flat else to.columns

        # Teams past the end repeat the last group, and write nothing.
        for repeat in unrolled(repeats):
            bounds = bounds_of(to, min(i32(first + repeat * teams), i32(total - 1)))
            for run in unrolled(runs):
                row, column, left = locate(bounds, member + run * team, runs_across)
                reader.fetch(part(words, (repeat * runs + run) * reader.words), dense, row, column, left)
            overall[repeat] = rule.fetch_global_scale(to, bounds[0])

        for repeat in unrolled(repeats):
            group = i32(first + repeat * teams)
            bounds = bounds_of(to, min(group, i32(total - 1)))
            own = part(words, repeat * runs * reader.words)
            rule.clear(summary)
            rule.include(summary, own, runs)
            rule.share(summary)
            writes = member == 0 and group < total
            step, offset = rule.settle(summary, bounds[2] * bounds[3], overall[repeat], to, group, writes, too_large)
            above, below = rule.reach(summary)
            fits = encoder.fits(above, below, step, offset)
            for run in unrolled(runs):
                reader.elements.unpack(values, part(own, run * reader.words))
                encoder.round(encoder, values, count, step, offset, threshold)
                if not fits:
                    encoder.clamp(values, count)
                row, column, left = locate(bounds, member + run * team, runs_across)
                if left > 0 and group < total:
                    encoder.store(values, to.codes, columns, row, column)

    return quantize_local
