"""Planning the Hopper kernel."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numbakern.attention.flash.plans.mma import declines_tensor_cores
from numbakern.attention.flash.problem import Operands, Problem, faults, pages, scoring, sequences, source, with_output
from numbakern.attention.flash.variants import BOX_COLUMNS, Variant, WgmmaConfig
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.flash.wgmma

_SWIZZLED_ROWS = 8
_LEAST_KEYS_TO_SPLIT = 2048
_SAMPLED_TILES = 32

# For the greatest head size that each suits: tiles, and their relative speeds on an H200.
_TILES = {
    64: {
        WgmmaConfig(128, stages=3, queries_in_registers=True): 1.0,
        WgmmaConfig(128, stages=3, queries_in_registers=True, cluster=2): 1.03,
        WgmmaConfig(128, consumers=3, stages=3, query_stages=2): 1.17,
        WgmmaConfig(128, consumers=3, stages=3, query_stages=2, cluster=2): 1.195,
    },
    128: {WgmmaConfig(128, queries_in_registers=True): 1.0},
    192: {WgmmaConfig(96): 1.0},
    256: {WgmmaConfig(64): 1.0},
}
_MODIFIED = {WgmmaConfig(64): 1.0}
"""Masks, caps and `score_mod` need registers of their own."""

_ATTENTION_WGMMA = KernelRef("attention_wgmma", lambda: numbakern.attention.flash.wgmma.build)


def declines_tma(problem: Problem, hardware: Hardware) -> str | None:
    if not hardware.hopper:
        return "it needs compute capability 9.0"
    if problem.page_size % _SWIZZLED_ROWS:
        return f"it needs a page size that is a multiple of {_SWIZZLED_ROWS}"
    return declines_tensor_cores(problem, hardware)


class Wgmma(Kernel[Problem, WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        tiles = problem.batch * problem.heads * ceil_div(problem.typical_queries, 128)
        if 4 * tiles <= hardware.multiprocessors and problem.typical_keys >= _LEAST_KEYS_TO_SPLIT:
            return "it cannot split the keys, and so few queries would leave most of the card idle"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        speeds = self._speeds(problem, hardware)
        return min(speeds, key=lambda config: _scores_computed(problem, hardware, config) / speeds[config])

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[WgmmaConfig]:
        return list(self._speeds(problem, hardware))

    def _speeds(self, problem: Problem, hardware: Hardware) -> dict[WgmmaConfig, float]:
        features, speeds = problem.features, {}
        tiles = next(tiles for size, tiles in _TILES.items() if max(features.depth, features.width) <= size)
        for tile, speed in (_MODIFIED if features.prescaled else tiles).items():
            if tile.consumers > 2 and (features.packed or features.paged):
                continue  # the loading warp would be short of registers
            if tile.cluster > hardware.max_cluster:
                continue
            several_waves = problem.schedule(hardware, tile.rows, 1)[0] > hardware.multiprocessors
            if tile.cluster == 1 or (several_waves and not (problem.uneven or features.windowed)):
                # With one step of keys at most, tiles take too alike a time to repay the launch that clears a counter.
                dynamic = problem.uneven and several_waves and problem.keys > tile.keys
                speeds[replace(tile, dynamic=dynamic)] = speed
        return speeds

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        features = problem.features
        page_rows = math.gcd(problem.page_size, config.keys) if features.paged else 0
        key_rows = page_rows or config.keys // config.cluster
        q = source(program, operands.q, features.dtype, config.rows)
        k, v = (source(program, view, features.dtype, key_rows) for view in (operands.k, operands.v))
        schedule = problem.schedule(program.hardware, config.rows * config.cluster, 1)
        rest = scoring(problem, operands), sequences(program, problem, operands), schedule
        counter = program.scratch((1,), dtypes.INT32) if config.dynamic else None
        if counter:
            copies.fill(program, counter)

        def launch(stored: View, output: Any) -> None:
            target = stored.tensor_map((1, 1, 16, BOX_COLUMNS))
            program.launch(
                _ATTENTION_WGMMA,
                Variant(features, replace(config, dynamic=False), page_rows=page_rows),
                (q, k, v, target, output, *rest, pages(program, problem, operands), counter, faults(program, problem)),
                grid=config.cluster * min(schedule[0], program.hardware.multiprocessors // config.cluster),
                cluster=config.cluster,
                block=config.threads,
                shared=config.shared_bytes(features),
            )

        with_output(program, problem, operands, launch)


def _scores_computed(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """By the busiest multiprocessor, with those that are masked. Storing a tile counts as half a step."""
    queries, keys = problem.typical_queries, problem.typical_keys
    tiles = config.cluster * ceil_div(queries, config.rows * config.cluster)
    waves = problem.batch * problem.heads * tiles / hardware.multiprocessors
    ends = range(config.rows, queries + config.rows, config.rows * ceil_div(tiles, _SAMPLED_TILES))
    seen = [
        min(max(keys - queries + end + problem.right, 1), keys, problem.left + config.rows + problem.right)
        for end in ends
    ]
    steps = statistics.fmean(ceil_div(count, config.keys) for count in seen) + 0.5
    return (waves if config.dynamic else math.ceil(waves)) * config.rows * steps * config.keys
