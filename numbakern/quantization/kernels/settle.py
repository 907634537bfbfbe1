"""The second stage: each team merges one group's summaries, in a fixed order, and writes its scale."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, i64, registers
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.quantization.plans import SUMMARY_BYTES, SettleVariant
from numbakern.quantization.rules import Rule
from numbakern.quantization.source import Source
from numbakern.quantization.storage import Groups


def build(variant: SettleVariant) -> Any:
    team, threads = variant.team, variant.threads
    groups, rule, fetch = Groups(True), Rule(variant.format, team), memory.load("global", SUMMARY_BYTES)

    @cuda.jit(launch_bounds=(threads, 1))
    def quantize_settle(to: Source, summaries: Address, total: I32, splits: I32, too_large: Address) -> None:
        own_team, member = divide(cuda.threadIdx.x, team)
        task = i32(cuda.blockIdx.x * (threads // team) + own_team)
        group = min(task, i32(total - 1))
        summary, other = registers(2, rule.kind), registers(2, rule.kind)
        rule.clear(summary)
        split = member
        while split < splits:
            fetch(other, summaries + (i64(group) * splits + split) * SUMMARY_BYTES)
            rule.merge(summary, other)
            split = i32(split + team)
        rule.share(summary)
        row, _, height, width = groups.bounds(to, group)
        overall = rule.fetch_global_scale(to, row)
        rule.settle(summary, i64(height) * width, overall, to, group, member == 0 and task < total, too_large)

    return quantize_settle
