"""A config of the Hopper kernel: the room that it takes, and the time."""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import DType
from numbakern.base.hardware import H100, KIB, Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.stable_ids import stable_ids
from numbakern.gemm.dense.params import Problem

DEPTH_BYTES = 128

_MOST_STAGES = 16
_BARRIER_BYTES = 16 * _MOST_STAGES
_ROW_CYCLES = {16: 3.35, 32: 1.4, 64: 1.2, 128: 0.8}
"""That L2 takes for a row of a step while every multiprocessor loads, by the rows' alignment."""


@stable_ids(resident="blocks_per_sm")
@dataclass(frozen=True)
class WgmmaConfig:
    block_m: int
    block_n: int
    consumers: int = 2
    """Warpgroups that multiply. One more loads."""
    pingpong: bool = False
    """Whether two consumers take whole tiles in turn, so that one multiplies while the other stores."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Neighbouring blocks along M or N, which share the loads of the operand that they have in common."""
    splits: int = 1
    resident: int = 1
    """Blocks on a multiprocessor."""

    @property
    def rows(self) -> int:
        """Of one consumer."""
        return self.block_m if self.pingpong else self.block_m // self.consumers

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * DEPTH_BYTES

    @property
    def stages(self) -> int:
        room = H100.shared_per_multiprocessor // self.resident - KIB - self.staging_bytes - _BARRIER_BYTES
        return min(room // self.stage_bytes, _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.staging_bytes + _BARRIER_BYTES

    def store_bytes(self, dtype: DType) -> int:
        """Of each row, in one store of the result."""
        return math.gcd(self.block_n * dtype.itemsize, self._widest_store)

    @property
    def staging_bytes(self) -> int:
        """Each warp's `TmaStore` has two chunks of 16 rows."""
        return 4 * self.consumers * 2 * 16 * self._widest_store

    @property
    def _widest_store(self) -> int:
        """Three consumers make do with less, to keep a fourth stage."""
        return 64 if self.consumers == 3 and self.block_n > 160 else 128


def blocks(problem: Problem, config: WgmmaConfig) -> int:
    """Tiles of work, in whole clusters."""
    clusters = problem.tiles(config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    return clusters * config.cluster * config.splits


def places(hardware: Hardware, config: WgmmaConfig) -> int:
    """Blocks that run at once. A cluster lies within one group of multiprocessors, so of 132, clusters of 4 use 120."""
    usable = hardware.multiprocessors if config.cluster <= 2 else hardware.multiprocessors * 10 // 11
    return config.resident * config.cluster * max(usable // config.cluster, 1)


def cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """An estimate, less the launch. It was fitted on an H100 and an H200, to none of the benchmark's random shapes."""
    (m, n), depth = (problem.m, problem.n), problem.k * problem.dtype.itemsize
    block_m, block_n, area = config.block_m, config.block_n, config.block_m * config.block_n
    waves = ceil_div(blocks(problem, config), places(hardware, config))
    busy = blocks(problem, config) / waves / hardware.multiprocessors

    # One step waits on the tensor cores, on their reads of shared memory, or on the loads.
    asking = min(block_m / config.cluster_n, m) * _row_cycles(problem, m, problem.a_transposed)
    asking += block_n / config.cluster_m * _row_cycles(problem, n, problem.b_transposed)
    loading = busy * asking + 1.35 * (min(block_m, m) + block_n)
    main = ceil_div(depth, DEPTH_BYTES * config.splits) * _slowest(area / 31, 1.25 * (block_m + area / 64), loading)

    size = problem.finish.dtype.itemsize if config.splits == 1 else 4
    terms = 0.062 * (problem.finish.activation is not None) + 0.072 * (problem.finish.residual is not None)
    stores = 128 // math.gcd(block_n * size, 128)  # for each line of the result
    finishing = area * (size / 26 + 0.033 * (stores - 1) + terms * (config.splits == 1))
    if config.pingpong:  # one warpgroup finishes a tile, beside the other's products
        working = waves * max(main, (main + 2.9 * finishing) / 2) + 1.4 * finishing
    else:
        working = waves * (main + finishing)

    reducing = 2600 + config.splits * (82 + problem.batch * m * n / 285)
    streaming = problem.batch * (m + n) * depth / 2270
    if config.cluster > 1 and waves > 2:  # a late load from memory holds up the whole cluster
        streaming *= 1.13
    return _slowest(working, streaming) + reducing * (config.splits > 1) + 1200 * (config.cluster > 1)


def _row_cycles(problem: Problem, rows: int, transposed: bool) -> float:
    """Rows that are not aligned even to 16 bytes are repacked."""
    alignment = math.gcd((rows if transposed else problem.k) * problem.dtype.itemsize, 128)
    return _ROW_CYCLES.get(alignment, _ROW_CYCLES[128])


def _slowest(*limits: float) -> float:
    """A little more than the largest, where others come near it."""
    return float(sum(limit**4 for limit in limits) ** 0.25)
