"""Planning the Hopper kernel."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numbakern.attention.flash.plans.mma import declines_tensor_cores
from numbakern.attention.flash.problem import Operands, Problem, pages, scoring, sequences, with_output
from numbakern.attention.flash.variants import BOX_COLUMNS, Variant, WgmmaConfig
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel

_SWIZZLED_ROWS = 8

# For the greatest head size that each suits, the best first.
_TILES = {
    64: (
        WgmmaConfig(128, queries_in_registers=True, staged=True, stages=3),
        WgmmaConfig(128, consumers=3, query_stages=2, staged=True, stages=3),
    ),
    128: (
        WgmmaConfig(128, queries_in_registers=True, staged=True),
        WgmmaConfig(128, query_stages=2, staged=True),
        WgmmaConfig(176),
    ),
    192: (WgmmaConfig(96, staged=True),),
    256: (WgmmaConfig(80), WgmmaConfig(64, staged=True)),
}
_MODIFIED = WgmmaConfig(64, staged=True)
"""Masks and `score_mod` need registers of their own."""


class Wgmma(Kernel[Problem, WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.page_size % _SWIZZLED_ROWS:
            return f"it needs a page size that is a multiple of {_SWIZZLED_ROWS}"
        return declines_tensor_cores(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        features = problem.features
        tiles = next(tiles for size, tiles in _TILES.items() if max(features.depth, features.width) <= size)
        for tile in (_MODIFIED,) if features.mask is not None or features.score_mod else tiles:
            several_waves = problem.schedule(hardware, tile.rows, 1)[0] > hardware.multiprocessors
            # TMA would store a packed sequence's last tile over the start of the next.
            yield replace(tile, staged=tile.staged and not features.packed, dynamic=problem.uneven and several_waves)

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        features = problem.features
        page_rows = math.gcd(problem.page_size, config.keys) if features.paged else 0

        def source(view: View, rows: int) -> tuple[Any, ...]:
            if not view.mappable or view.dtype != features.dtype or view.distinct().shape[2:] != view.shape[2:]:
                view = copies.repack(program, view, features.dtype)
            return view.tensor_map((1, 1, rows, BOX_COLUMNS)), *(extent > 1 for extent in view.distinct().shape[:2])

        q = source(operands.q, config.rows)
        k, v = (source(view, page_rows or config.keys) for view in (operands.k, operands.v))
        schedule = problem.schedule(program.hardware, config.rows, 1)
        rest = scoring(problem, operands), sequences(program, problem, operands), schedule
        counter = program.scratch((1,), dtypes.INT32) if config.dynamic else None
        if counter:
            copies.fill(program, counter)

        def launch(stored: View, output: Any) -> None:
            target = stored.tensor_map((1, 1, 16, BOX_COLUMNS))
            program.launch(
                "numbakern.attention.flash.wgmma",
                Variant(features, replace(config, dynamic=False), page_rows=page_rows),
                (q, k, v, target, output, *rest, pages(program, problem, operands), counter),
                grid=min(schedule[0], program.hardware.multiprocessors),
                block=config.threads,
                shared=config.shared_bytes(features),
            )

        with_output(program, problem, operands, launch)
