"""Planning the Hopper kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.dense.params import (
    DenseKernel,
    Operands,
    Problem,
    Variant,
    fitting_splits,
    is_transposed,
    work_for,
)
from numbakern.gemm.dense.plans.wgmma_model import DEPTH_BYTES, WgmmaConfig, blocks, cycles, places

if TYPE_CHECKING:
    import numbakern.gemm.dense.wgmma

_CORNER_ALIGNMENT = 8
"""Elements. A box starts on 16 bytes along its contiguous axis."""
_BEST_CANDIDATES = 8
_MOST_PREFETCHED_BYTES = 3 << 20
"""Of both operands. With more, the first steps wait longer behind the rest than the later ones gain."""

_TILES = (
    WgmmaConfig(128, 256),
    WgmmaConfig(128, 192),
    WgmmaConfig(128, 192, pingpong=True),
    WgmmaConfig(128, 128, pingpong=True),
    WgmmaConfig(128, 128),
    WgmmaConfig(128, 64),
    WgmmaConfig(64, 128, consumers=1),
    WgmmaConfig(64, 64, consumers=1),
)
_FILLING_TILES = (
    *(WgmmaConfig(192, width, consumers=3) for width in (192, 176, 160, 128, 96)),
    WgmmaConfig(128, 160, pingpong=True),
    *(WgmmaConfig(128, width) for width in (240, 224, 160, 96)),
    *(WgmmaConfig(64, width, consumers=1) for width in (192, 160, 96, 32)),
)
"""Further shapes, to fill the last wave. A transposed B, and scales by blocks, come in multiples of 64."""

_GEMM_WGMMA = KernelRef("gemm_wgmma", lambda: numbakern.gemm.dense.wgmma.build)


def _clustered(tiles: tuple[WgmmaConfig, ...], *clusters: tuple[int, int]) -> list[WgmmaConfig]:
    """A block's share of B must be a multiple of 8 rows."""
    every = (replace(tile, cluster_m=down, cluster_n=across) for tile in tiles for down, across in clusters)
    return [each for each in every if each.block_n % (8 * each.cluster_m) == 0]


_USUAL = dict.fromkeys(_clustered(_TILES, (1, 1), (2, 1), (1, 2)), 0)
_RARE = dict.fromkeys(
    _clustered(_FILLING_TILES, (1, 1), (2, 1), (1, 2))
    + _clustered(tuple(tile for tile in _TILES + _FILLING_TILES if not tile.pingpong), (2, 2), (4, 1), (1, 4)),
    200,
)
"""Each with the cycles that it must save to repay one more compile."""


def _suits(problem: Problem, config: WgmmaConfig) -> bool:
    if problem.promotes and (config.rows > 64 or config.block_n > 192 or config.consumers > 2):
        return False  # it keeps two accumulators
    finish = problem.finish
    crowded = (config.pingpong and config.block_n > 160) or (config.consumers == 3 and config.block_n > 176)
    terms = finish.activation, finish.residual, finish.scaling, finish.bias if finish.vector_width == 1 else None
    if crowded and any(term is not None for term in terms):
        return False  # it has registers left for an aligned bias, and no more
    tall = config.block_m * (config.cluster_m - 1) >= problem.m or config.block_m >= problem.m + 128
    return not tall and config.block_n * (config.cluster_n - 1) < problem.n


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
        return self._ranked(problem, hardware)[0]

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """The model's best, and the usual configs whatever it makes of them."""
        for rank, config in enumerate(self._ranked(problem, hardware)):
            if rank < _BEST_CANDIDATES or config in _USUAL:
                yield config

    def valid(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        return (config for config, _ in self._handicapped(problem, hardware))

    def _ranked(self, problem: Problem, hardware: Hardware) -> list[WgmmaConfig]:
        handicaps = dict(self._handicapped(problem, hardware))
        return sorted(handicaps, key=lambda config: cycles(problem, hardware, config) + handicaps[config])

    def _handicapped(self, problem: Problem, hardware: Hardware) -> Iterator[tuple[WgmmaConfig, int]]:
        deep = problem.k * problem.dtype.itemsize >= 4 * DEPTH_BYTES  # else one more kernel would not repay its compile
        fills = deep and not problem.b_transposed and problem.finish.scaling is None
        for config, handicap in (_USUAL | _RARE if fills else _USUAL).items():
            if config.cluster <= hardware.max_cluster and _suits(problem, config):
                yield config, handicap
                spare = places(hardware, config) // blocks(problem, config)
                if spare > 1 and not config.pingpong:
                    splits = fitting_splits(problem.k, 4 * self.depth(problem, config), spare)
                    yield replace(config, splits=splits), handicap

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
        small = a.distinct().nbytes + b.distinct().nbytes <= _MOST_PREFETCHED_BYTES

        def loaded_rows(view: View, extent: int, sharers: int) -> int:
            if is_transposed(view):
                return extent
            return min(extent, round_up(view.shape[1], extent // sharers if sharers > 1 else 1))

        def operand(view: View, extent: int, sharers: int) -> tuple[Any, ...]:
            depth, rounded = self.depth(problem, config), problem.precision == "tf32"
            if is_transposed(view):
                view, rows, box = view.mT, depth, (1, depth // sharers, depth)
            else:
                rows = loaded_rows(view, extent, sharers)
                box = 1, min(rows, extent // sharers), depth
            whole = view.distinct()
            prefetched = whole.nbytes if small and whole.contiguous else 0
            loads = view.tensor_map(box, round_to_tf32=rounded), whole.shape[0] > 1, rows, view, prefetched
            return *loads, view.shape[1], *view.strides[:2]

        sides = (a, config.block_m, config.cluster_n), (b, config.block_n, config.cluster_m)
        scaling = output.epilogue.scaling
        edges = (
            round_up(max(problem.m - config.block_m, 0), _CORNER_ALIGNMENT if is_transposed(a) else 1),
            round_up(
                max(problem.n - config.block_n, 0), max(_CORNER_ALIGNMENT, scaling.granularity_n if scaling else 1)
            ),
            DEPTH_BYTES * sum(loaded_rows(*side) for side in sides),
            problem.k,
        )
        block_m, block_n = config.block_m * config.cluster_m, config.block_n * config.cluster_n
        work = work_for(problem, block_m, block_n, self.depth(problem, config), splits)
        store_bytes = config.store_bytes(stored.dtype)
        arguments = (
            *(operand(*side) for side in sides),
            stored.tensor_map((1, 16, store_bytes // stored.itemsize), store_bytes),
            output.params,
            work,
            edges,
        )
        reads = output.bias is not None or output.residual is not None
        finish = replace(output.epilogue.narrowed(2 if reads else 1), coalesced=output.coalesced)
        program.launch(
            _GEMM_WGMMA,
            replace(variant, finish=finish),
            arguments,
            grid=config.cluster * min(work[0], places(program.hardware, config) // config.cluster),
            block=config.threads,
            shared=config.shared_bytes,
            cluster=config.cluster,
        )
        if stored is not result:
            copies.copy(program, result, stored)
