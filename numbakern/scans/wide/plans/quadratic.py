"""Planning the quadratic forms, which never form the state: scores of tokens against earlier ones, times the values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense.lowering import lower_product
from numbakern.scans.tokens import token_tensor, walkable
from numbakern.scans.wide.plans.problem import Operands, Problem
from numbakern.scans.wide.plans.recurrent import record_final_state, record_retry

if TYPE_CHECKING:
    import numbakern.scans.wide.mask
    import numbakern.scans.wide.triangle
    import numbakern.scans.wide.weighted

TILE, SIDE, RUN = 128, 16, 4
"""A block's `SIDE`² threads compute `TILE`² scores, reading `RUN` keys at once."""
POWERS = SIDE + 2
"""Rows of the table of a decay's powers."""
MASK_THREADS, MASK_RUN = 256, 8

_LONGEST_TRIANGLE = 4 * TILE
_RECURRENT_COST = 3
"""Operations for each entry of the state and each token."""
_TENSOR_CORE_GAIN = 8
_PANEL_BYTES, _TALLEST_PANEL = 256 << 20, 1024
_NOT_FRESH = "it takes no initial state and no packed sequences"

_WIDE_TRIANGLE = KernelRef("wide_triangle", lambda: numbakern.scans.wide.triangle.build)
_WIDE_OUTPUT = KernelRef("wide_output", lambda: numbakern.scans.wide.weighted.build)
_WIDE_MASK = KernelRef("wide_mask", lambda: numbakern.scans.wide.mask.build)


@dataclass(frozen=True)
class TriangleConfig:
    depth: int
    """Keys in a stage."""
    stages: int
    blocks_per_multiprocessor: int = 1
    """What the split of the keys aims at."""

    @property
    def pitch(self) -> int:
        """In bytes. The padding spreads neighbouring rows over the banks."""
        return (self.depth + RUN) * 4


@dataclass(frozen=True)
class ScoresVariant:
    config: TriangleConfig
    normalised: bool
    diagonal: bool

    @property
    def tiles(self) -> int:
        """In a stage. On BDH's diagonal the rows and the columns are the same tokens."""
        return 1 if self.diagonal and not self.normalised else 2

    @property
    def stage_bytes(self) -> int:
        return self.tiles * TILE * self.config.pitch

    @property
    def shared_bytes(self) -> int:
        return self.config.stages * self.stage_bytes + 2 * POWERS * self.config.pitch * self.normalised


@dataclass(frozen=True)
class ApplyVariant:
    v: DType
    result: DType
    rows: int
    groups: int
    """Of `TILE` threads, which share out the partial scores and then the earlier tokens."""


class Triangle(Kernel[Problem, TriangleConfig]):
    name = "triangle"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not problem.fresh:
            return _NOT_FRESH
        if problem.length > _LONGEST_TRIANGLE:
            return f"it takes at most {_LONGEST_TRIANGLE} tokens"
        return None if problem.working == dtypes.FLOAT32 else "it computes in float32"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.dtype in dtypes.HALVES and not problem.normalised:
            return "half types can use tensor cores"
        scores = round_up(problem.length, TILE) ** 2 // 2 * (1 + problem.normalised)
        if not problem.dense and scores > _RECURRENT_COST * problem.length * problem.values:
            return "the recurrence takes fewer operations"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> TriangleConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[TriangleConfig]:
        for config in (TriangleConfig(32, 3), TriangleConfig(16, 2), TriangleConfig(16, 4, 2)):
            if ScoresVariant(config, True, False).shared_bytes <= hardware.shared_per_block:
                yield config

    def launch(self, program: Program, problem: Problem, config: TriangleConfig, operands: Operands) -> None:
        multiprocessors, matrices = program.hardware.multiprocessors, problem.sequences * problem.heads
        tiles, steps = ceil_div(problem.length, TILE), ceil_div(problem.keys, config.depth)
        wanted = max(config.blocks_per_multiprocessor * multiprocessors // (matrices * tiles), 1)
        share = ceil_div(steps, wanted)
        splits, side = ceil_div(steps, share), tiles * TILE
        scores = program.scratch((matrices, splits, problem.length, side), dtypes.FLOAT32)
        q = _in_runs(program, operands.q)
        readers = q if operands.readers is None else _in_runs(program, operands.readers)
        shape = (problem.length, problem.heads, problem.keys, splits, share * config.depth)
        for diagonal, count in ((True, tiles), (False, tiles * (tiles - 1) // 2)):
            variant = ScoresVariant(replace(config, blocks_per_multiprocessor=1), problem.normalised, diagonal)
            program.launch(
                _WIDE_TRIANGLE,
                variant,
                (scores, token_tensor(readers), token_tensor(q), operands.decay, *shape, count),
                grid=matrices * splits * count,
                block=SIDE * SIDE,
                shared=variant.shared_bytes,
            )

        # With few tokens in all, the partial scores are many, and every block is needed to sum them.
        strips, y, v = ceil_div(problem.values, TILE), operands.y, operands.v
        rows, groups = (1, 8) if matrices * problem.length * strips < 4 * multiprocessors else (8, 4)
        gamma = None if problem.normalised else operands.decay
        program.launch(
            _WIDE_OUTPUT,
            ApplyVariant(v.dtype, y.dtype, rows, groups),
            (y, scores, token_tensor(v), gamma, problem.length, problem.heads, problem.values, splits),
            grid=matrices * ceil_div(problem.length, rows) * strips,
            block=TILE * groups,
            shared=4 * TILE * rows * (groups + 1),
        )
        record_retry(program, problem, operands)
        record_final_state(program, problem, operands)


def _in_runs(program: Program, view: View) -> View:
    """As float32 whose rows are whole aligned runs."""
    if view.dtype == dtypes.FLOAT32 and view.vectorizable(RUN):
        return view
    return walkable(program, copies.repack(program, view, dtypes.FLOAT32, zero_padding=True))


@dataclass(frozen=True)
class PanelsConfig:
    rows: int
    """Tokens whose scores are held at once."""


class Panels(Kernel[Problem, PanelsConfig]):
    """Two products and a mask for each panel of rows, so that memory grows with T and not with T²."""

    name = "panels"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.normalised:
            return "it takes one decay for each head"
        return None if problem.fresh else _NOT_FRESH

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        gain = _TENSOR_CORE_GAIN if problem.dtype in dtypes.HALVES else 1
        quadratic = problem.length * (problem.keys + problem.values)
        if not problem.dense and (
            problem.length < SIDE or quadratic > gain * _RECURRENT_COST * problem.keys * problem.values
        ):
            return "the recurrence takes fewer operations"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> PanelsConfig:
        fitting = _PANEL_BYTES // (problem.sequences * problem.heads * problem.length * problem.working.itemsize)
        return PanelsConfig(min(max(fitting // TILE, 1) * TILE, _TALLEST_PANEL))

    def launch(self, program: Program, problem: Problem, config: PanelsConfig, operands: Operands) -> None:
        # Scores may be far beyond float16's range, though the result is not.
        rounded = dtypes.FLOAT32 if problem.dtype == dtypes.FLOAT16 else problem.dtype
        q, v = heads_as_batch(program, operands.q, problem.dtype), heads_as_batch(program, operands.v, rounded)
        by_head, shape = operands.y.moveaxis(2, 1), (q.shape[0], problem.length, problem.values)
        direct = by_head.try_reshape(*shape)
        y = program.scratch(shape, problem.dtype) if direct is None else direct
        rows, pitch = min(config.rows, problem.length), round_up(problem.length, MASK_RUN)
        scores = program.scratch((q.shape[0], rows, pitch), problem.working)
        masked = scores if rounded == problem.working else program.scratch(scores.shape, rounded)
        lasting = most = program.scratch_bytes
        for first in range(0, problem.length, rows):
            program.scratch_bytes = lasting  # launches run in order, so each panel's products reuse the same scratch
            end = min(first + rows, problem.length)
            height, runs = end - first, ceil_div(end, MASK_RUN)
            lower_product(program, scores[:, :height, :end], q[:, first:end], q[:, :end].mT)
            total = q.shape[0] * height * runs
            program.launch(
                _WIDE_MASK,
                (problem.working, rounded),
                (masked, scores, operands.decay, problem.heads, first, height, rows, pitch, runs, total),
                grid=ceil_div(total, MASK_THREADS),
                block=MASK_THREADS,
            )
            lower_product(program, y[:, first:end], masked[:, :height, :end], v[:, :end])
            most = max(most, program.scratch_bytes)
        program.scratch_bytes = most
        if direct is None:
            copies.copy(program, by_head, y.reshape(*by_head.shape))
        record_retry(program, problem, operands)
        record_final_state(program, problem, operands)


def heads_as_batch(program: Program, view: View, dtype: DType) -> View:
    """As (B H, T, width), with rows that the products need not copy again for each panel."""
    by_head = view.moveaxis(2, 1)
    shape = (by_head.shape[0] * by_head.shape[1], *by_head.shape[2:])
    direct = by_head.try_reshape(*shape)
    if direct is not None and view.dtype == dtype and view.unit_stride() and view.row_alignment() == VECTOR_BYTES:
        return direct
    packed = program.scratch(by_head.shape, dtype, aligned_rows=True)
    copies.copy(program, packed, by_head)
    return packed.reshape(*shape)
