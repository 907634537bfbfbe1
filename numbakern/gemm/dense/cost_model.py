"""Estimates of the dense kernels' times, in cycles, by which their plans rank configs."""

import math

from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.gemm.dense.params import WGMMA_BLOCK_K_BYTES, MmaConfig, Problem, SimtConfig, WgmmaConfig

_ROW_CYCLES = {16: 3.35, 32: 1.4, 64: 1.2, 128: 0.8}
"""The cycles that L2 takes for a row of a K tile while every multiprocessor loads, by the rows' alignment."""


def tiled_cycles(
    problem: Problem, hardware: Hardware, config: MmaConfig | SimtConfig, block_k: int, rate: float
) -> float:
    """The time of a kernel that gives each block one tile. A multiprocessor does `rate` multiply-adds a cycle."""
    blocks = ceil_div(problem.visited_tiles(config.block_m, config.block_n) * config.splits, hardware.multiprocessors)
    k_tiles = ceil_div(ceil_div(problem.k, block_k), config.splits)
    area, edges = config.block_m * config.block_n, config.block_m + config.block_n
    # A small tile spends more of its time loading, and a lone block waits out each load's latency.
    k_tile = max(area * block_k / rate * (1 + 16 * edges / area), edges * block_k * problem.dtype.itemsize / 24)
    reduction = 3000 + config.splits * problem.batch * problem.m * problem.n / 500
    return k_tiles * (blocks * k_tile + 150) + blocks * area / 8 + reduction * (config.splits > 1)


def simt_cycles(problem: Problem, hardware: Hardware, config: SimtConfig) -> float:
    # Each multiply-add needs its operands from shared memory, and a larger thread tile needs fewer.
    rate = 128 / (1 + 1 / config.thread_m + 1 / config.thread_n) / (1 if config.vectorized else 1.3)
    return tiled_cycles(problem, hardware, config, config.block_k, rate)


def work_tiles(problem: Problem, config: WgmmaConfig) -> int:
    """The number of work tiles, in whole clusters."""
    clusters = problem.visited_tiles(config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    return clusters * config.cluster * config.splits


def wave_size(hardware: Hardware, config: WgmmaConfig) -> int:
    """The blocks that run at once. A cluster lies within one GPC, so of 132 multiprocessors, clusters of 4 use 120."""
    usable = hardware.multiprocessors if config.cluster <= 2 else hardware.multiprocessors * 10 // 11
    return config.blocks_per_sm * config.cluster * max(usable // config.cluster, 1)


def wgmma_cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """The time, less the launch. It was fitted on an H100 and an H200, to none of the benchmark's random shapes."""
    (m, n), k_bytes = (problem.m, problem.n), problem.k * problem.dtype.itemsize
    block_m, block_n, area = config.block_m, config.block_n, config.block_m * config.block_n
    waves = ceil_div(work_tiles(problem, config), wave_size(hardware, config))
    busy = work_tiles(problem, config) / waves / hardware.multiprocessors

    # One K tile waits on the tensor cores, on their reads of shared memory, or on the loads.
    requests = min(block_m / config.cluster_n, m) * _row_cycles(problem, m, problem.a_transposed)
    requests += block_n / config.cluster_m * _row_cycles(problem, n, problem.b_transposed)
    loads = busy * requests + 1.35 * (min(block_m, m) + block_n)
    k_tiles = ceil_div(k_bytes, WGMMA_BLOCK_K_BYTES * config.splits)
    mainloop = k_tiles * _slowest(area / 31, 1.25 * (block_m + area / 64), loads)

    size = problem.epilogue.dtype.itemsize if config.splits == 1 else 4
    terms = 0.062 * (problem.epilogue.activation is not None) + 0.072 * (problem.epilogue.residual is not None)
    stores = 128 // math.gcd(block_n * size, 128)  # for each cache line of the result
    epilogue = area * (size / 26 + 0.033 * (stores - 1) + terms * (config.splits == 1))
    if config.pingpong:  # one warpgroup's epilogue runs beside the other's mainloop
        working = waves * max(mainloop, (mainloop + 2.9 * epilogue) / 2) + 1.4 * epilogue
    else:
        working = waves * (mainloop + epilogue)

    reduction = 2600 + config.splits * (82 + problem.batch * m * n / 285)
    streaming = problem.batch * (m + n) * k_bytes / 2270
    if config.cluster > 1 and waves > 2:  # a late load from memory holds up the whole cluster
        streaming *= 1.13
    return _slowest(working, streaming) + reduction * (config.splits > 1) + 1200 * (config.cluster > 1)


def _row_cycles(problem: Problem, rows: int, transposed: bool) -> float:
    """Rows that are not aligned even to 16 bytes are repacked."""
    alignment = math.gcd((rows if transposed else problem.k) * problem.dtype.itemsize, 128)
    return _ROW_CYCLES.get(alignment, _ROW_CYCLES[128])


def _slowest(*limits: float) -> float:
    """A little more than the largest limit, where others come near it."""
    return float(sum(limit**4 for limit in limits) ** 0.25)
