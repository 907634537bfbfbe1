"""The cost model of the kernels that give each block one tile: `mma` and `simt`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.gemm.dense.params import Problem, fitting_splits

_FEWEST_STEPS = 8
_MOST_SPLITS = 128


def with_splits(problem: Problem, hardware: Hardware, tile: Any, depth: int) -> Iterator[Any]:
    """The config, and if its tiles leave multiprocessors idle, the same with K split to fill them twice over."""
    yield tile
    wanted = min(2 * hardware.multiprocessors // problem.tiles(tile.block_m, tile.block_n), _MOST_SPLITS)
    splits = fitting_splits(problem.k, _FEWEST_STEPS * depth, wanted)
    if splits > 1:
        yield replace(tile, splits=splits)


def estimated_cycles(problem: Problem, hardware: Hardware, config: Any, depth: int, rate: float) -> float:
    """A multiprocessor's time, given its multiply-adds a cycle."""
    blocks = ceil_div(problem.tiles(config.block_m, config.block_n) * config.splits, hardware.multiprocessors)
    steps = ceil_div(ceil_div(problem.k, depth), config.splits)
    area, edges = config.block_m * config.block_n, config.block_m + config.block_n
    # A small tile spends more of its time loading, and a lone block waits out each load's latency.
    step = max(area * depth / rate * (1 + 16 * edges / area), edges * depth * problem.dtype.itemsize / 24)
    reducing = 3000 + config.splits * problem.batch * problem.m * problem.n / 500
    return steps * (blocks * step + 150) + blocks * area / 8 + reducing * (config.splits > 1)
