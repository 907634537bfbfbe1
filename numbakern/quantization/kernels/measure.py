"""The first stage for groups of any size: each team summarises one stretch of one group."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.quantization.encoder import Runs
from numbakern.quantization.plans import MEASURED_RUNS, SUMMARY_BYTES, THREADS, MeasureVariant
from numbakern.quantization.rules import Rule
from numbakern.quantization.source import Dense, Divisor, Source
from numbakern.quantization.storage import Groups, divided


def build(variant: MeasureVariant) -> Any:
    count, team = variant.count, variant.team
    reader, groups = Runs(variant.dtype, count, variant.whole), Groups(True)
    rule = Rule(variant.format, team, reader.elements)
    put = memory.store("global", SUMMARY_BYTES)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def quantize_measure(
        x: Dense, to: Source, summaries: Address, total: I32, splits: Divisor, steps: I32, runs_across: Divisor
    ) -> None:
        # Blocks go from the end to the start, so that the next pass finds its first rows in the L2 cache.
        own_team, member = divide(cuda.threadIdx.x, team)
        task = i32((cuda.gridDim.x - 1 - cuda.blockIdx.x) * (THREADS // team) + own_team)
        group, split = divided(min(task, i32(total - 1)), splits)
        row, column, height, width = groups.bounds(to, group)
        first_down, first_along = divide_wide(i64(split) * steps * (MEASURED_RUNS * team), runs_across.value)
        words, summary = registers(MEASURED_RUNS * reader.words, u32), registers(2, rule.kind)
        rule.clear(summary)

        for step in range(steps):
            for run in unrolled(MEASURED_RUNS):
                further, along = divided(i32(first_along + (step * MEASURED_RUNS + run) * team + member), runs_across)
                down = i32(first_down + further)
                left = i32(width - along * count) if down < height else i32(0)
                reader.fetch(part(words, run * reader.words), x, i32(row + down), i32(column + along * count), left)
            rule.include(summary, words, MEASURED_RUNS)

        rule.share(summary)
        if member == 0 and task < total:
            put(summaries + i64(task) * SUMMARY_BYTES, summary)

    return quantize_measure
