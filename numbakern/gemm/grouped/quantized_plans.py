"""The launches of a grouped product on quantized weights.

The kernels are those of `gemm/quantized`, compiled with a `Grouping`. With many rows for each expert, and for the
gradient of x, a few experts at a time are dequantized for the dense kernels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from numbakern.base.activations import Activation
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.grouped import plans as dense
from numbakern.gemm.grouped.params import Grouping
from numbakern.gemm.grouped.routing import WHOLE, ExpertRange, Routing
from numbakern.gemm.quantized import params, plans, wgmma_plans
from numbakern.gemm.quantized.params import BLOCK_TILES, TILE_N, WgmmaConfig
from numbakern.gemm.quantized.plans import NoChoice, Operand, Operands, Problem
from numbakern.quantization.plans import MAX_INDEX

_DENSE_BYTES = 1 << 28
_LEAST_PARTS = 4
"""The experts that are dequantized together take at most so many bytes, and are at most one of so many parts."""
_MOST_RANGE = 4096


class GroupedWgmma(wgmma_plans.DequantWgmma):
    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        """With no Stream-K, the last wave may be nearly empty. Blocks of 192 rows lose less to that than of 256."""
        for block_m in (8,) if problem.is_unsorted else (8, 16, *range(32, 257, 32)):
            for config in wgmma_plans.dequantizing_tiles(problem, block_m):
                yield config
                if block_m <= 16 and config.consumer_tiles == 2:
                    yield replace(config, consumers=3, consumer_tiles=1)

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        mixed = plans.mixed_input(program, problem, operands, wgmma_plans.scales_acc(problem, config.block_m))
        groups, work = operands.groups(program, config.block_m), params.StreamKParams(k_tiles=problem.k_tiles)
        tiles = groups.most_tiles * ceil_div(problem.n, config.block_n)
        blocks = min(tiles, round_up(ceil_div(tiles, BLOCK_TILES), program.hardware.multiprocessors))
        wgmma_plans.launch_dequantizing(program, problem, config, mixed, work, (blocks, 1), groups)


def _cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """An estimate for the busiest multiprocessor, if tokens choose their experts at random."""
    used = problem.m if problem.is_unsorted else -problem.experts * math.expm1(-problem.m / problem.experts)
    tiles_m = max(used, problem.m / config.block_m + used / 2)
    waves = tiles_m * ceil_div(problem.n, config.block_n) / hardware.multiprocessors
    unit = max(260 + 2 * config.block_m, 4.4 * config.block_m) * (1.1 if config.block_n == 2 * TILE_N else 1)
    return max(waves + 0.5, 1) * config.block_n // TILE_N * unit


class GroupedDequantized(plans.Dequantized):
    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "with so few tokens nothing is sorted by expert" if problem.is_unsorted else None

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        assert operands.routing is not None and problem.grouping is not None
        x, output, gathered = operands.x.dense, operands.output, problem.grouping.gathered
        for experts, routing, weight in _ranges(program, operands.routing, operands.weight, problem.dtype):
            part, (values, lost) = output.part((experts,)), plans.dense_copy(program, weight, problem.dtype)
            bias, settings = part.bias and part.bias[:, 0], {"glu": part.glu, "gathered": gathered}
            matrices = values.reshape(*weight.shape)
            dense.multiply(
                program, routing, part.result[0], x, matrices, problem.dtype, bias, part.activation, **settings
            )
            if lost is not None:
                lost.redo(program, x, part, problem.grouping, routing.groups(program, WHOLE))


def _ranges(
    program: Program, routing: Routing, weight: Operand, dtype: DType
) -> Iterator[tuple[slice, Routing, Operand]]:
    """Ranges of experts whose dense weights are small. What is recorded for one takes the scratch of the one before."""
    experts, n, k = weight.shape
    step = max(min(_DENSE_BYTES // (n * k * dtype.itemsize), experts // _LEAST_PARTS, _MOST_RANGE), 1)
    routing.groups(program, WHOLE)  # which checks all the offsets, or sorts
    start = program.scratch_bytes
    for first in range(0, experts, step):
        last = min(first + step, experts)
        with program.reusing_scratch(start):
            yield slice(first, last), ExpertRange(routing, first, last), weight.matrices(first, last)


KERNELS = (GroupedWgmma(), plans.DequantMma(), plans.DequantGemv(), GroupedDequantized())
"""The kernels, in order of preference."""


def multiply(
    program: Program,
    routing: Routing,
    y: View,
    x: View,
    weight: Operand,
    dtype: DType,
    bias: View | None = None,
    activation: Activation | None = None,
    *,
    glu: bool = False,
    gathered: bool = False,
) -> None:
    """`plans.multiply`, for a weight that may be quantized."""
    if weight.scheme is None or not y.size or not math.prod(weight.shape):
        values = weight.dense or program.scratch((1,), dtype).broadcast_to(weight.shape)  # of which nothing is read
        dense.multiply(program, routing, y, x, values, dtype, bias, activation, glu=glu, gathered=gathered)
        return
    if max(math.prod(weight.shape[:2]), math.prod(weight.scheme.groups)) > MAX_INDEX:
        raise ValueError(f"the weight is {weight.scheme}; expected at most {MAX_INDEX} rows and groups")
    (_, n, k), output = weight.shape, dense.grouped_output(y, weight.shape, dtype, bias, activation, glu)
    problem = Problem(routing.rows, n, k, dtype, None, weight.scheme, routing.grouping(gathered=gathered))
    x = x if x.dtype == dtype else copies.contiguous(program, x, dtype)
    program.dispatch(KERNELS, problem, Operands(Operand.of(x), weight, output, "highest", routing))


def multiply_untransposed(program: Program, routing: Routing, y: View, x: View, weight: Operand) -> None:
    """Record `y[row] = x[row] @ dequantize(weight[e])`."""
    if not math.prod(weight.shape):
        copies.fill(program, y)
        return
    for _, part, matrices in _ranges(program, routing, weight, x.dtype):
        values, lost = plans.dense_copy(program, matrices, x.dtype)
        dense.multiply(program, part, y, x, values.reshape(*matrices.shape).mT, x.dtype)
        if lost is not None:
            lost.add(program, y, x, Grouping(), part.groups(program, WHOLE))
