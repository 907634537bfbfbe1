"""Planning the Hopper kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import H100, KIB, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.dense.problem import (
    DenseKernel,
    Operands,
    Problem,
    Variant,
    fitting_splits,
    is_transposed,
    work_for,
)

DEPTH_BYTES = 128

_CORNER_ALIGNMENT = 8
"""Elements. A box starts on 16 bytes along its contiguous axis."""
_MOST_STAGES = 16
_BARRIER_BYTES = 16 * _MOST_STAGES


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
        """Each warp's `FragmentStore` has two chunks of 16 rows."""
        return 4 * self.consumers * 2 * 16 * self._widest_store

    @property
    def _widest_store(self) -> int:
        """Three consumers make do with less, to keep a fourth stage."""
        return 64 if self.consumers == 3 and self.block_n > 160 else 128


_TILES = (
    WgmmaConfig(128, 256),
    WgmmaConfig(128, 192),
    WgmmaConfig(128, 128, pingpong=True),
    WgmmaConfig(128, 128),
    WgmmaConfig(128, 64),
    WgmmaConfig(64, 128, consumers=1),
    WgmmaConfig(64, 64, consumers=1),
)
_FILLING_TILES = (
    WgmmaConfig(128, 224),
    WgmmaConfig(128, 160),
    WgmmaConfig(128, 96),
    WgmmaConfig(64, 96, consumers=1),
    WgmmaConfig(64, 32, consumers=1, resident=2),
)
"""Further widths, to fill the last wave. A transposed B, and scales by blocks, come in multiples of 64."""


class Wgmma(DenseKernel[WgmmaConfig]):
    name = "wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.finish.scaling is not None:
            return None
        if problem.dtype not in (*dtypes.HALVES, dtypes.INT8) and problem.precision == "highest":
            return "it takes bfloat16, float16, int8, and float32 at a tf32 precision"
        if problem.dtype == dtypes.INT8 and problem.finish.accumulator != dtypes.INT32:
            return "tensor cores add int8 in 32 bits"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: self._cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        deep = problem.k * problem.dtype.itemsize >= 4 * DEPTH_BYTES  # else one more kernel would not repay its compile
        fills = deep and not problem.b_transposed and problem.finish.scaling is None
        for tile in _TILES + _FILLING_TILES * fills:
            if problem.promotes and (tile.rows > 64 or tile.block_n > 192):
                continue  # it keeps two accumulators
            yield tile
            tiles, places = problem.tiles(tile.block_m, tile.block_n), hardware.multiprocessors * tile.resident
            if tile.block_n >= 96 and tile.block_m >= 128 and 2 * tiles > places:
                if problem.n > tile.block_n:
                    yield replace(tile, cluster_n=2)
                if problem.m > tile.block_m:
                    yield replace(tile, cluster_m=2)
            splits = fitting_splits(problem.k, 4 * self.depth(problem, tile), places // tiles)
            if splits > 1 and not tile.pingpong:
                yield replace(tile, splits=splits)

    def _cycles(self, problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
        """A multiprocessor's time. The constants were fitted to rank the configs of 63 shapes on an H200."""
        tiles = problem.tiles(config.block_m * config.cluster_m, config.block_n * config.cluster_n) * config.cluster
        waves = ceil_div(tiles * config.splits, hardware.multiprocessors)
        steps = ceil_div(ceil_div(problem.k, self.depth(problem, config)), config.splits)
        area = config.block_m * config.block_n
        multiplying = area / 32 * (1 + 43 / config.block_n)
        rows = min(config.block_m, problem.m) / config.cluster_n + min(config.block_n, problem.n) / config.cluster_m
        on_cache_lines = problem.k * problem.dtype.itemsize % DEPTH_BYTES == 0
        loading = 12 + rows * (1.7 if on_cache_lines else 4)
        main = steps * (max(multiplying, loading) + 0.04 * min(multiplying, loading))
        heavy = problem.finish.activation is not None or problem.finish.residual is not None
        finishing = 2600 + area * (problem.finish.dtype.itemsize / 15 + 0.2 * heavy)
        if config.pingpong:
            cycles = waves * max(main, (main + 1.5 * finishing) / 2) + 1.5 * finishing
        else:
            cycles = waves * (main + finishing)
        reducing = 6500 + config.splits * problem.batch * problem.m * problem.n / 540
        return cycles + reducing * (config.splits > 1) + 3600 * (config.cluster > 1)

    def depth(self, problem: Problem, config: WgmmaConfig) -> int:
        return DEPTH_BYTES // problem.dtype.itemsize

    def prepare(self, program: Program, problem: Problem, config: WgmmaConfig, view: View) -> View:
        transposed = is_transposed(view) and problem.dtype in dtypes.HALVES
        stored = view.mT if transposed else view
        if not stored.mappable or stored.dtype != problem.dtype or stored.distinct().shape[1:] != stored.shape[1:]:
            stored = copies.repack(program, stored, problem.dtype)
        return stored.mT if transposed else stored

    def multiply(
        self, program: Program, problem: Problem, variant: Variant[WgmmaConfig], operands: Operands, splits: int
    ) -> None:
        config, (a, b, output) = variant.config, operands
        # TMA stores the result. One that it cannot describe goes through scratch memory.
        result = stored = output.result
        if not result.storable or result.itemsize not in (2, 4):
            dtype = result.dtype if result.itemsize in (2, 4) else output.accumulator
            stored = program.scratch(result.shape, dtype, aligned_rows=True)
        output = output._replace(result=stored)

        def loaded_rows(view: View, extent: int, sharers: int) -> int:
            if is_transposed(view):
                return extent
            return min(extent, round_up(view.shape[1], extent // sharers if sharers > 1 else 1))

        def operand(view: View, extent: int, sharers: int) -> tuple[Any, bool, int]:
            depth, rounded = self.depth(problem, config), problem.precision == "tf32"
            batched = view.distinct().shape[0] > 1
            if is_transposed(view):
                return view.mT.tensor_map((1, depth // sharers, depth)), batched, depth
            rows = loaded_rows(view, extent, sharers)
            return view.tensor_map((1, min(rows, extent // sharers), depth), round_to_tf32=rounded), batched, rows

        sides = (a, config.block_m, config.cluster_n), (b, config.block_n, config.cluster_m)
        scaling = output.finish.scaling
        edges = (
            round_up(max(problem.m - config.block_m, 0), _CORNER_ALIGNMENT if is_transposed(a) else 1),
            round_up(max(problem.n - config.block_n, 0), max(_CORNER_ALIGNMENT, scaling.b_granule if scaling else 1)),
            DEPTH_BYTES * sum(loaded_rows(*side) for side in sides),
        )
        block_m, block_n = config.block_m * config.cluster_m, config.block_n * config.cluster_n
        work = work_for(problem, block_m, block_n, self.depth(problem, config), splits)
        store_bytes = config.store_bytes(stored.dtype)
        arguments = (
            *(operand(*side) for side in sides),
            stored.tensor_map((1, 16, store_bytes // stored.itemsize), store_bytes),
            output.argument,
            work,
            edges,
        )
        reads = output.bias is not None or output.residual is not None
        finish = output.finish.in_runs_of(2 if reads else 1)
        program.launch(
            "numbakern.gemm.dense.wgmma",
            replace(variant, finish=finish),
            arguments,
            grid=config.cluster * min(work[0], _places(program.hardware, config) // config.cluster),
            block=config.threads,
            shared=config.shared_bytes,
            cluster=config.cluster,
        )
        if stored is not result:
            copies.copy(program, result, stored)


def _places(hardware: Hardware, config: WgmmaConfig) -> int:
    """Blocks that run at once. A cluster lies within one group of multiprocessors, so large ones leave some out."""
    usable = hardware.multiprocessors if config.cluster <= 2 else hardware.multiprocessors * 10 // 11
    return config.resident * config.cluster * max(usable // config.cluster, 1)
