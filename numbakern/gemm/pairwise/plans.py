"""Choosing and launching the kernels of `cdist` and `kernel_sum`."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base.dtypes import BFLOAT16, FLOAT32, FLOAT64
from numbakern.base.functions import Signature
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.pairwise import params
from numbakern.gemm.pairwise.nearest_plans import PointSet
from numbakern.gemm.pairwise.params import BLOCK, BLOCK_K, CHUNK, Metric, PairsTraits

if TYPE_CHECKING:
    import numbakern.gemm.pairwise.prepare
    import numbakern.gemm.pairwise.simt
    import numbakern.gemm.pairwise.wgmma

_PACK = KernelRef("pairs_pack", lambda: numbakern.gemm.pairwise.prepare.build_pack)
_CENTRE = KernelRef("pairs_centre", lambda: numbakern.gemm.pairwise.prepare.build_centre)
_SPLIT = KernelRef("pairs_split", lambda: numbakern.gemm.pairwise.prepare.build_split)
_LIFT = KernelRef("pairs_lift", lambda: numbakern.gemm.pairwise.prepare.build_lift)
_SIMT = KernelRef("pairs_simt", lambda: numbakern.gemm.pairwise.simt.build)
_WGMMA = KernelRef("pairs_wgmma", lambda: numbakern.gemm.pairwise.wgmma.build)

_WGMMA_WAVES, _SIMT_WAVES = 8, 32
"""N is split until the work tiles fill the card this often, so that the last wave wastes little."""
_SIMT_WARPS_PER_SM = 16
_LEAST_WGMMA_D, _LEAST_WGMMA_M, _LEAST_WGMMA_TERMS = 16, 32, 1 << 26
_LEAST_DMMA_POINTS, _LEAST_DMMA_PAIRS = 1 << 10, 1 << 28


@stable_ids("pairwise")
@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    d: int
    metric: Metric
    e: int | None
    """The columns of weights, 0 if there are none, or None for `cdist`."""


@dataclass(frozen=True)
class Config:
    least_tiles: int
    """The fewest tiles in a split of N."""


class Operands(NamedTuple):
    result: View
    x: View
    y: View
    weights: View | None = None
    """(N, E)."""
    function: Signature | None = None


class _Pairs(Kernel[Problem, Config]):
    """Both kernels pack the points and the weights, and sum the splits' results afterwards."""

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        m, n, e, hardware = problem.m, problem.n, problem.e or 1, program.hardware
        block_e = _block_e(problem.e or 0, hardware)
        traits = self.traits(problem, operands.function and params.Summand(operands.function, block_e), hardware)
        x = _packed(program, operands.x, problem.metric, traits.block_m)
        y = _packed(program, operands.y, problem.metric, traits.block_n)
        weights = operands.weights and _packed_weights(program, operands.weights, traits)

        tiles_m, tiles_n = ceil_div(m, traits.block_m), ceil_div(n, traits.block_n)
        tiles_e = ceil_div(e, block_e or 1)
        wanted = ceil_div(self.work_tiles(hardware, block_e), tiles_m * tiles_e)
        length = max(ceil_div(tiles_n, wanted), config.least_tiles)
        splits = ceil_div(tiles_n, length)
        result = operands.result if traits.summand is None else program.scratch((splits, m, e), FLOAT64)
        common = {
            "points": params.Packed(x=x.tensor(2), y=y.tensor(2), chunks=x.shape[0]),
            "schedule": params.Schedule(
                tiles_m=tiles_m, tiles_n=tiles_n, splits=splits, tiles_per_split=length, tiles_e=tiles_e
            ),
            "out": params.Output(result=result.tensor(2), weights=tensor_of(weights, 2), m=m, n=n, e=e),
            "args": (*map(program.scalar, range(traits.words - 1)), 0),
        }
        self.record(program, problem, traits, x, y, common, tiles_m * splits * tiles_e)
        if traits.summand is not None:
            sums = program.scratch((m, e), FLOAT64)
            lower_reduction(program, "sum", sums, result, (0,))
            copies.copy(program, operands.result, sums.reshape(*operands.result.shape))

    @abstractmethod
    def traits(self, problem: Problem, summand: params.Summand | None, hardware: Hardware) -> PairsTraits: ...

    @abstractmethod
    def work_tiles(self, hardware: Hardware, block_e: int) -> int:
        """How many to aim for. Each takes scratch memory for its sums."""

    @abstractmethod
    def record(
        self,
        program: Program,
        problem: Problem,
        traits: PairsTraits,
        x: View,
        y: View,
        common: dict[str, Any],
        tiles: int,
    ) -> None:
        """Launch the kernel on the packed x and y. `common` has the arguments that both kernels end with."""


class Wgmma(_Pairs):
    name = "wgmma"
    scratch_hungry = True

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.metric.name == "dot":
            return "a float32 sum of products cancels"
        return None if problem.metric.dtype == FLOAT32 else "it has no float64"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.d < _LEAST_WGMMA_D:
            return "in so few dimensions, differences cost less than products"
        if min(problem.m, problem.n) <= _LEAST_WGMMA_M or problem.m * problem.n * problem.d < _LEAST_WGMMA_TERMS:
            return "there are too few pairs to pay for splitting the points"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        tiles = ceil_div(problem.m, BLOCK) * ceil_div(problem.n, BLOCK)
        return Config(least_tiles=min(ceil_div(tiles, hardware.multiprocessors), 8))

    def traits(self, problem: Problem, summand: params.Summand | None, hardware: Hardware) -> PairsTraits:
        return PairsTraits(problem.metric, summand, BLOCK, BLOCK)

    def work_tiles(self, hardware: Hardware, block_e: int) -> int:
        return hardware.multiprocessors * _WGMMA_WAVES

    def record(
        self,
        program: Program,
        problem: Problem,
        traits: PairsTraits,
        x: View,
        y: View,
        common: dict[str, Any],
        tiles: int,
    ) -> None:
        chunks, centre = x.shape[0], _centre(program, y, problem.n)
        (x_map, x_norms), (y_map, y_norms) = (_split(program, each, centre, problem.metric) for each in (x, y))
        norms, k_blocks = params.Norms(x=x_norms, y=y_norms), ceil_div(chunks * CHUNK, BLOCK_K)
        arguments = Arguments(x=x_map, y=y_map, norms=norms, k_blocks=k_blocks, **common)
        shared = params.WGMMA_LAYOUT.nbytes
        program.launch(_WGMMA, traits, arguments, grid=tiles, block=params.WGMMA_THREADS, shared=shared)


class Simt(_Pairs):
    name = "simt"

    def choose(self, problem: Problem, hardware: Hardware) -> Config:
        return Config(least_tiles=max(32 // max(problem.d, 8), 1))

    def traits(self, problem: Problem, summand: params.Summand | None, hardware: Hardware) -> PairsTraits:
        if problem.metric.name == "dot":
            block_n = 16 if problem.metric.dtype == FLOAT64 else 32
            return PairsTraits(problem.metric, summand, 32, block_n, float64_mma=not hardware.slow_float64)
        dims = max(problem.d, 1) if problem.d <= CHUNK else 0
        block_n = 16 if problem.metric.dtype == FLOAT64 else 64 if dims else 32
        return PairsTraits(problem.metric, summand, 32, block_n, dims)

    def work_tiles(self, hardware: Hardware, block_e: int) -> int:
        return hardware.multiprocessors * _SIMT_WARPS_PER_SM * max(_SIMT_WAVES // (block_e or 1), 4)

    def record(
        self,
        program: Program,
        problem: Problem,
        traits: PairsTraits,
        x: View,
        y: View,
        common: dict[str, Any],
        tiles: int,
    ) -> None:
        grid, shared = ceil_div(tiles, params.SIMT_WARPS), 0 if traits.summand else params.SIMT_LAYOUT.nbytes
        arguments = Arguments(**common, lifted=self.lift(program, problem, x, y))
        program.launch(_SIMT, traits, arguments, grid=grid, block=32 * params.SIMT_WARPS, shared=shared)

    def lift(self, program: Program, problem: Problem, x: View, y: View) -> params.LiftedPoints:
        return params.LiftedPoints()


class Dmma(Simt):
    """The SIMT kernel, with the distances of lifted.py."""

    name = "dmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        takes = problem.d < CHUNK and problem.metric.dtype == FLOAT32 and problem.metric.name.endswith("euclidean")
        return None if takes else f"it takes Euclidean distances in float32, in up to {CHUNK - 1} dimensions"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.e is None or problem.e > params.MOST_FMA_WEIGHTS or problem.d < CHUNK - 1:
            return "differences take little of the time"
        few = min(problem.m, problem.n) < _LEAST_DMMA_POINTS or problem.m * problem.n < _LEAST_DMMA_PAIRS
        return "there are too few pairs to pay for lifting the points" if few else None

    def traits(self, problem: Problem, summand: params.Summand | None, hardware: Hardware) -> PairsTraits:
        return replace(super().traits(problem, summand, hardware), float64_mma=True)

    def lift(self, program: Program, problem: Problem, x: View, y: View) -> params.LiftedPoints:
        centre = _centre(program, y, problem.n)
        return params.LiftedPoints(x=_lifted(program, x, centre), y=_lifted(program, y, centre))


KERNELS = (Wgmma(), Dmma(), Simt())


def _block_e(e: int, hardware: Hardware) -> int:
    most = params.MOST_FMA_WEIGHTS if hardware.slow_float64 else params.MOST_MMA_WEIGHTS
    return e and min(1 << (e - 1).bit_length(), most)


def _launch_by_point(program: Program, kernel: KernelRef[Any], config: Any, arguments: Arguments, count: int) -> None:
    grid, rest = divmod(count * params.PACK_LANES, params.PACK_THREADS)
    assert not rest, "padded points fill whole blocks"
    program.launch(kernel, config, arguments, grid=grid, block=params.PACK_THREADS)


def _packed(program: Program, points: View, metric: Metric, block: int) -> View:
    if not points.size:  # with no coordinates, every metric is that of two zero vectors
        points = program.scratch((1, 1), metric.dtype).broadcast_to((points.shape[0], 1))
        copies.fill(program, points[:1])
    count, d = points.shape
    padded, chunks = round_up(count, block), ceil_div(d, CHUNK)
    packed = program.scratch((chunks, metric.parts, padded, CHUNK), metric.dtype)
    source = PointSet.of(points)
    arguments = Arguments(points=source.params, packed=packed.tensor(2), chunks=chunks)
    _launch_by_point(program, _PACK, params.PackConfig(source.traits, metric), arguments, padded)
    return packed


def _centre(program: Program, packed: View, count: int) -> View:
    centre = program.scratch((packed.shape[0] * CHUNK,), FLOAT32)
    arguments = Arguments(packed=packed.tensor(2), centre=centre.address, count=count)
    program.launch(_CENTRE, None, arguments, grid=packed.shape[0], block=32)
    return centre


def _lifted(program: Program, packed: View, centre: View) -> int:
    count = packed.shape[2]
    lifted = program.scratch((count, CHUNK), FLOAT64)
    arguments = Arguments(packed=packed.address, centre=centre.address, lifted=lifted.address, count=count)
    program.launch(_LIFT, None, arguments, grid=ceil_div(count, params.PACK_THREADS), block=params.PACK_THREADS)
    return lifted.address


def _split(program: Program, packed: View, centre: View, metric: Metric) -> tuple[Any, int]:
    """The tensor map of the centred points' planes, and the address of their norms."""
    chunks, _, count, _ = packed.shape
    planes = program.scratch((params.PLANES, count, round_up(chunks * CHUNK, BLOCK_K)), BFLOAT16)
    norms = program.scratch((count,), FLOAT32)
    arguments = Arguments(
        packed=packed.tensor(2), centre=centre.address, planes=planes.tensor(2), norms=norms.address, chunks=chunks
    )
    _launch_by_point(program, _SPLIT, metric, arguments, count)
    return planes[..., : chunks * CHUNK].tensor_map((1, BLOCK, BLOCK_K), params.SWIZZLE), norms.address


def _packed_weights(program: Program, weights: View, traits: PairsTraits) -> View:
    """The weights, rounded to the distances' dtype and padded with zeros."""
    assert traits.summand is not None
    (n, e), block_e, dtype = weights.shape, traits.summand.block_e, traits.metric.dtype
    padded = program.scratch((round_up(n, traits.block_n), round_up(e, block_e)), dtype)
    if padded.shape != weights.shape:
        copies.fill(program, padded)
    copies.copy(program, padded[:n, :e], weights)
    tiled = padded.reshape(
        padded.shape[0] // params.WEIGHT_ROWS, params.WEIGHT_ROWS, padded.shape[1] // block_e, block_e
    )
    return copies.contiguous(
        program, tiled.transpose((2, 0, 3, 1)), FLOAT64 if block_e > params.MOST_FMA_WEIGHTS else dtype
    )
