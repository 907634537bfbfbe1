"""Planning the Hopper kernels that multiply a quantized weight on wgmma: raw, or decoded in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.launch import Pointer
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.params import EpilogueConfig, partial_output, reduce_partials
from numbakern.gemm.quantized.plans.raw import PASS, RawLayout, RawVariant, is_raw, raw_layouts
from numbakern.gemm.quantized.plans.unpacking import (
    ARRANGE_THREADS,
    SHARED_STEPS,
    Unpacking,
    box_bytes,
    declines_tma,
    prepare,
)
from numbakern.gemm.quantized.plans.wgmma_config import TILE_ROWS, DecodingConfig
from numbakern.gemm.quantized.problem import STEP, Operands, Problem, scales_sums

if TYPE_CHECKING:
    import numbakern.gemm.quantized.arrange
    import numbakern.gemm.quantized.warpgroups.arrange_raw
    import numbakern.gemm.quantized.warpgroups.decoding_wgmma
    import numbakern.gemm.quantized.warpgroups.raw_wgmma

_SHAPES, _RAW_SHAPES = ((2, 2, 2), (2, 1, 2)), ((4, 1, 1), (2, 1, 2))
"""Consumers, tiles and sides. Four consumers have too few registers to decode."""
_MOST_ROWS = 512
_HANDOVER_STEPS = 6
"""A helper ends so much earlier than the blocks that it helps, for its sums to reach them."""

_DEQUANT_RAW_WGMMA = KernelRef("dequant_raw_wgmma", lambda: numbakern.gemm.quantized.warpgroups.raw_wgmma.build)
_DEQUANT_WGMMA = KernelRef("dequant_wgmma", lambda: numbakern.gemm.quantized.warpgroups.decoding_wgmma.build)
_DEQUANT_PERMUTE_ROWS = KernelRef("dequant_permute_rows", lambda: numbakern.gemm.quantized.arrange.build_rows)
_DEQUANT_PERMUTE_RAW = KernelRef("dequant_permute_raw", lambda: numbakern.gemm.quantized.warpgroups.arrange_raw.build)


@dataclass(frozen=True)
class DecodingVariant:
    config: DecodingConfig
    unpacking: Unpacking
    stepwise: bool
    """Whether a row's scale changes along K."""
    once: bool
    """Whether one block has all the rows of `x`, so that no other reads the same codes."""
    finish: EpilogueConfig


class Help(NamedTuple):
    """As in `helping.Work`."""

    helpers: int = 0
    blocks_each: int = 1
    steps: int = 0


class DecodingWgmma(Kernel[Problem, DecodingConfig]):
    name = "decoding_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return f"past {_MOST_ROWS} rows it would decode the weight too often" if problem.m > _MOST_ROWS else None

    def choose(self, problem: Problem, hardware: Hardware) -> DecodingConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[DecodingConfig]:
        rows, bits = min(max(next_power_of_two(problem.m), 8), 64), problem.weight.format.bits
        raw = is_raw(problem, DecodingConfig(rows, *_RAW_SHAPES[0], steps=SHARED_STEPS))
        for shape in _RAW_SHAPES if raw else _SHAPES:
            config = DecodingConfig(rows, *shape, steps=SHARED_STEPS)  # long pieces of each row suit the memory
            if not raw and (not scales_sums(problem.weight) or config.stages(bits) < 2):
                config = replace(config, steps=2)
            yield config
            spare = hardware.multiprocessors // _blocks(problem, config)
            if (splits := min(spare, problem.k // (SHARED_STEPS * STEP))) > 1:
                yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: DecodingConfig, operands: Operands) -> None:
        rows, unpacking, source, output = prepare(program, problem, operands)
        steps, bits, raw = ceil_div(problem.k, STEP), problem.weight.format.bits, is_raw(problem, config)
        codes: Any = source.codes
        box = box_bytes(config.code_bytes(bits))
        codes_map = codes.tensor_map((TILE_ROWS if raw else config.block_n, box), box)
        blocks, helped = _blocks(problem, config), _help(problem, program.hardware, config)
        sums = program.scratch((blocks, config.block_n, config.rows), dtypes.FLOAT32) if helped.helpers else None
        counters = program.scratch((helped.helpers,), dtypes.INT32) if helped.helpers else None
        steps_each = round_up(ceil_div(steps, config.splits), SHARED_STEPS)
        splits = ceil_div(steps, steps_each)
        target = partial_output(program, output, splits) if splits > 1 else output
        shape, stepwise = replace(config, splits=1), problem.weight.groups[2] > 1

        # The product relies on `x` being arranged by the launch just before it.
        variant: RawVariant | DecodingVariant
        kernel: Any
        x: View | Pointer
        if raw:
            variant = RawVariant(shape, *raw_layouts(problem, config.rows), stepwise, target.epilogue.narrowed(1))
            x = _arrange_raw(program, rows, variant.layout, (counters, helped.helpers))
            kernel, shared = _DEQUANT_RAW_WGMMA, variant.shared_bytes
        else:
            variant = DecodingVariant(shape, unpacking, stepwise, problem.m <= config.rows, target.epilogue.narrowed(2))
            head = codes_map, ceil_div(problem.n, config.block_n), config.block_n, helped.steps * STEP * bits // 8
            arranged = _arrange(program, rows, unpacking, config.rows, (head, counters, helped.helpers))
            x, kernel, shared = arranged.tensor_map((config.rows, 64)), _DEQUANT_WGMMA, config.shared_bytes(bits)
        work = blocks, ceil_div(problem.m, config.rows), steps, steps_each, *helped, sums, counters
        program.launch(
            kernel,
            variant,
            (x, codes_map, source, target.params, work),
            grid=(helped.helpers + blocks, splits),
            block=config.threads,
            shared=shared,
        )
        if splits > 1:
            reduce_partials(program, target.result, output)


def _arrange(program: Program, x: View, unpacking: Unpacking, block_rows: int, chores: Any) -> View:
    """`x` in the kernel's order, and in whole blocks of rows. `chores` are the launch's other arguments."""
    (m, k), steps = x.shape, ceil_div(x.shape[1], STEP)
    arranged = program.scratch((round_up(m, block_rows), steps * STEP), unpacking.dtype)
    program.launch(
        _DEQUANT_PERMUTE_ROWS,
        (x.dtype, unpacking.dtype, unpacking.pair_distance),
        (arranged, x[None].tensor(), m, k, steps, chores),
        grid=arranged.size // (8 * ARRANGE_THREADS),
        block=ARRANGE_THREADS,
    )
    return arranged


def _arrange_raw(program: Program, x: View, layout: RawLayout, chores: Any) -> View:
    (m, k), passes = x.shape, ceil_div(x.shape[1], PASS)
    stages = program.scratch((passes, layout.nbytes), dtypes.UINT8)
    program.launch(
        _DEQUANT_PERMUTE_RAW,
        (x.dtype, layout),
        (stages, x[None].tensor(), m, k, chores),
        grid=stages.shape[0] * layout.rows * 32 // ARRANGE_THREADS,
        block=ARRANGE_THREADS,
    )
    return stages


def _blocks(problem: Problem, config: DecodingConfig) -> int:
    return ceil_div(problem.n, config.block_n) * ceil_div(problem.m, config.rows)


def _help(problem: Problem, hardware: Hardware, config: DecodingConfig) -> Help:
    """The most that the spare multiprocessors can take off the blocks, if K is not split and the sums fit a stage."""
    blocks, bits = _blocks(problem, config), problem.weight.format.bits
    spare = min(hardware.multiprocessors - blocks, ARRANGE_THREADS)
    fits = is_raw(problem, config) or 4 * config.block_n * config.rows <= config.stage_bytes(bits)
    if spare < 1 or config.splits > 1 or not fits:
        return Help()
    if config.rows <= 2 * bits and scales_sums(problem.weight) and 4 * blocks > 3 * hardware.multiprocessors:
        return Help()  # so many blocks with so little to compute already saturate the memory
    each = ceil_div(blocks, spare)
    steps = (ceil_div(problem.k, STEP) - _HANDOVER_STEPS) // (each + 1) & -SHARED_STEPS
    return Help(ceil_div(blocks, each), each, steps) if steps > SHARED_STEPS else Help()


def _cycles(problem: Problem, hardware: Hardware, config: DecodingConfig) -> float:
    """An estimate for the busiest multiprocessor, from the time of a step of a tile on an H200."""
    each = ceil_div(_blocks(problem, config) * config.splits, hardware.multiprocessors)
    steps = ceil_div(problem.k, STEP * config.splits) + 4 - _help(problem, hardware, config).steps
    unit: float = max(50 * problem.weight.format.bits, 140) + 3 * config.rows
    if config.consumers == 2:
        unit *= 1.2 if config.tiles == 1 else 1.05
    reducing = 3000 + config.splits * problem.m * problem.n / 200
    return each * steps * config.block_n // TILE_ROWS * unit + reducing * (config.splits > 1)
