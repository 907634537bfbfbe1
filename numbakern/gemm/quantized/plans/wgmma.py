"""Planning the Hopper kernel that decodes a weight in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.hardware import H100, Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.outputs import Finish, as_matrices, partial_output, reduce_partials
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS, SHARED_STEPS, Unpacking, declines_tma, prepare
from numbakern.gemm.quantized.problem import STEP, Operands, Problem, scales_sums

TILE_ROWS = 64

_SHAPES = ((4, 1, 1), (2, 2, 2), (2, 1, 2))
"""Consumers, tiles and sides."""
_MOST_ROWS = 512
_MOST_PREFETCHED_BYTES = 8 << 20
"""Of scales, and of zero points. More would leave L2 before it was used."""
_MOST_STAGES = 8
_BARRIER_BYTES = 16 * _MOST_STAGES
_LOADER_REGISTERS = 24
_HANDOVER_STEPS = 6
"""A helper ends so much earlier than the blocks that it helps, for its sums to reach them."""
_NOTE_BYTES = 1024
"""More than a stage's notes on `x` need, which keeps the next stage aligned."""


@dataclass(frozen=True)
class DecodingConfig:
    rows: int
    """Of `x`, for each block: 8, 16, 32 or 64."""
    consumers: int = 2
    tiles: int = 2
    """Of the weight's rows, for each consumer."""
    sides: int = 2
    """Sets of registers. With two, a consumer decodes one tile's step while the last is multiplied."""
    steps: int = 2
    """In a stage."""
    splits: int = 1

    @property
    def block_n(self) -> int:
        return self.consumers * self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that loads, and of one that multiplies."""
        each = 512 // (self.consumers + 1) & -8
        return _LOADER_REGISTERS, min((each * (self.consumers + 1) - _LOADER_REGISTERS) // self.consumers & -8, 240)

    def code_bytes(self, bits: int) -> int:
        """Of one row of the weight in a stage."""
        return self.steps * STEP * bits // 8

    def stage_bytes(self, bits: int, raw: bool) -> int:
        return self.block_n * self.code_bytes(bits) + self.rows * self.steps * STEP * 2 + _NOTE_BYTES * raw

    def stages(self, bits: int, raw: bool) -> int:
        room = H100.shared_per_block - _BARRIER_BYTES
        return min(room // self.stage_bytes(bits, raw), _MOST_STAGES)


@dataclass(frozen=True)
class DecodingVariant:
    config: DecodingConfig
    unpacking: Unpacking
    stepwise: bool
    """Whether a row's scale changes along K."""
    finish: Finish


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
        for config in (DecodingConfig(rows, *shape) for shape in _SHAPES):
            if config.consumers > 2 and not _is_raw(problem, config):
                continue  # so many threads have too few registers to decode
            longer = replace(config, steps=4)  # longer pieces of each row suit the memory, and need fewer barriers
            if scales_sums(problem.weight) and longer.stages(bits, _is_raw(problem, config)) >= 2:
                config = longer
            yield config
            spare = hardware.multiprocessors // _blocks(problem, config)
            if (splits := min(spare, problem.k // (SHARED_STEPS * STEP))) > 1:
                yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: DecodingConfig, operands: Operands) -> None:
        rows, unpacking, source, output = prepare(program, problem, operands)
        steps, bits, raw = ceil_div(problem.k, STEP), problem.weight.format.bits, _is_raw(problem, config)
        unpacking = replace(unpacking, raw=raw)
        codes: Any = source.codes
        box_bytes, down = min(config.code_bytes(bits), 128), ceil_div(problem.n, config.block_n)
        codes_map = codes.tensor_map((config.block_n, box_bytes), box_bytes)
        blocks, helped = _blocks(problem, config), _help(problem, program.hardware, config)
        sums = program.scratch((blocks, config.block_n, config.rows), dtypes.FLOAT32) if helped.helpers else None
        counters = program.scratch((helped.helpers,), dtypes.INT32) if helped.helpers else None
        boxes = codes_map, down, config.block_n, helped.steps * STEP * bits // 8
        head_start = boxes, *map(_prefetched, (source.scales, source.zeros)), counters, helped.helpers
        # The product relies on this being the launch just before it.
        x, notes = _arrange(program, rows, unpacking, config.rows, head_start)

        steps_each = round_up(ceil_div(steps, config.splits), SHARED_STEPS)
        splits = ceil_div(steps, steps_each)
        target = partial_output(program, output, splits) if splits > 1 else output
        x_map = x.tensor_map((config.rows, 64))
        notes_map = notes.tensor_map((config.steps, 2 * config.rows), 0) if notes else x_map
        maps = x_map, notes_map, codes_map
        stepwise = problem.weight.groups[2] > 1
        work = blocks, ceil_div(problem.m, config.rows), steps, steps_each, *helped, sums, counters
        program.launch(
            "numbakern.gemm.quantized.decoding_wgmma",
            DecodingVariant(replace(config, splits=1), unpacking, stepwise, target.finish.in_runs_of(2)),
            (*maps, source, target.argument, work),
            grid=(helped.helpers + blocks, splits),
            block=config.threads,
            shared=config.stages(bits, raw) * config.stage_bytes(bits, raw) + _BARRIER_BYTES,
        )
        if splits > 1:
            reduce_partials(program, target.result, output)


def _arrange(
    program: Program, x: View, unpacking: Unpacking, block_rows: int, head_start: Any
) -> tuple[View, View | None]:
    """`x` in the kernel's order and in whole blocks of rows, and for raw codes the notes on its steps."""
    (m, k), steps = x.shape, ceil_div(x.shape[1], STEP)
    arranged = program.scratch((round_up(m, block_rows), steps * STEP), unpacking.dtype)
    notes = program.scratch((steps, 2 * arranged.shape[0]), dtypes.FLOAT32) if unpacking.raw else None
    program.launch(
        "numbakern.gemm.quantized.arrange:" + ("build_raw" if notes else "build_rows"),
        (x.dtype, unpacking.dtype, unpacking.pair_distance),
        (arranged, as_matrices(x[None]), m, k, steps, (notes, notes.strides[0]) if notes else (), head_start),
        grid=arranged.size // (8 * ARRANGE_THREADS),
        block=ARRANGE_THREADS,
    )
    return arranged, notes


def _prefetched(part: Any) -> tuple[View | None, int]:
    return part, min(part.nbytes, _MOST_PREFETCHED_BYTES) if part else 0


def _is_raw(problem: Problem, config: DecodingConfig) -> bool:
    """Raw codes cost less to decode but more for each sum, so they suit few rows."""
    format = problem.weight.format
    return scales_sums(problem.weight) and format.code == dtypes.UINT8 and config.rows <= 32


def _blocks(problem: Problem, config: DecodingConfig) -> int:
    return ceil_div(problem.n, config.block_n) * ceil_div(problem.m, config.rows)


def _help(problem: Problem, hardware: Hardware, config: DecodingConfig) -> Help:
    """The most that the spare multiprocessors can take off the blocks, if K is not split and the sums fit a stage."""
    blocks, bits = _blocks(problem, config), problem.weight.format.bits
    spare = min(hardware.multiprocessors - blocks, ARRANGE_THREADS)
    if spare < 1 or config.splits > 1 or 4 * config.block_n * config.rows > config.stage_bytes(bits, False):
        return Help()
    if bits >= 4 and scales_sums(problem.weight) and config.rows <= 16 and 4 * blocks > 3 * hardware.multiprocessors:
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
        unit *= 1.2 if config.tiles == 1 else 1.05 if problem.weight.format.bits > 2 else 0.96
    reducing = 3000 + config.splits * problem.m * problem.n / 200
    return each * steps * config.block_n // TILE_ROWS * unit + reducing * (config.splits > 1)
