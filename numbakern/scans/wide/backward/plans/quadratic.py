"""Planning the gradients in quadratic form.

The *overlap* of two tokens is the later one's dy times the earlier one's v. A token's dw sums the earlier tokens' k,
and its dk the later tokens' w, each decayed and weighted by their overlap.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Config, Kernel
from numbakern.gemm.dense.lowering import lower_product
from numbakern.scans.tokens import token_tensor
from numbakern.scans.wide.backward.plans.common import deliver, finish, record_values, shares_for, values_dtype
from numbakern.scans.wide.backward.plans.problem import GradientProblem, Operands
from numbakern.scans.wide.plans import quadratic as forward
from numbakern.scans.wide.plans.quadratic import PanelsConfig, heads_as_batch

if TYPE_CHECKING:
    import numbakern.scans.wide.backward.mask
    import numbakern.scans.wide.backward.overlaps
    import numbakern.scans.wide.backward.triangle

TILE = 16
"""Tokens whose gradients a thread finds."""
OVERLAP_DEPTH, OVERLAP_PITCH = 128, 132
"""Values that are staged at once, and the padded length of their rows."""
MASK_THREADS, MASK_RUN, LANES = 256, 8, 32

_WIDE_BWD_SCORES = KernelRef("wide_bwd_scores", lambda: numbakern.scans.wide.backward.overlaps.build)
_WIDE_BWD_TRIANGLE = KernelRef("wide_bwd_triangle", lambda: numbakern.scans.wide.backward.triangle.build)
_WIDE_BWD_MASK = KernelRef("wide_bwd_mask", lambda: numbakern.scans.wide.backward.mask.build)


class _LikeForward(Kernel[GradientProblem, Config]):
    """It takes the problems that a forward kernel takes."""

    counterpart: forward.Triangle | forward.Panels

    def declines(self, problem: GradientProblem, hardware: Hardware) -> str | None:
        reason = self.counterpart.declines(problem, hardware)
        return reason if problem.fresh or reason is None else f"{reason}, nor a cotangent for the final state"

    def defers(self, problem: GradientProblem, hardware: Hardware) -> str | None:
        return self.counterpart.defers(problem, hardware)


@dataclass(frozen=True)
class TriangleConfig:
    keys: int
    """For each thread."""
    threads: int

    def blocks(self, problem: GradientProblem) -> int:
        tiles = problem.sequences * problem.heads * ceil_div(problem.length, TILE)
        return tiles * ceil_div(problem.keys, self.keys * self.threads)


@dataclass(frozen=True)
class TriangleVariant:
    config: TriangleConfig
    dtype: DType
    """Of the keys and their gradients."""
    normalised: bool
    derives: bool


class Triangle(_LikeForward[TriangleConfig]):
    name, counterpart = "triangle", forward.Triangle()

    def choose(self, problem: GradientProblem, hardware: Hardware) -> TriangleConfig:
        large, small, *_ = self.candidates(problem, hardware)
        fills = large.blocks(problem) >= 2 * hardware.multiprocessors and problem.keys >= large.keys * large.threads
        return large if fills else small

    def candidates(self, problem: GradientProblem, hardware: Hardware) -> Iterator[TriangleConfig]:
        yield from (TriangleConfig(2, 128), TriangleConfig(1, 64), TriangleConfig(1, 128))

    def launch(self, program: Program, problem: GradientProblem, config: TriangleConfig, operands: Operands) -> None:
        given, found, tiles = operands.given, operands.found, ceil_div(problem.length, TILE)
        record_values(program, problem, operands, given.varlen)
        matrices = problem.sequences * problem.heads
        overlaps = program.scratch((matrices, tiles, tiles * TILE, TILE), dtypes.FLOAT32)
        program.launch(
            _WIDE_BWD_SCORES,
            problem.dtype,
            (overlaps, token_tensor(given.y), token_tensor(given.v), problem.length, problem.heads, problem.values),
            grid=matrices * tiles * tiles,
            block=TILE * TILE,
            shared=2 * TILE * OVERLAP_PITCH * 4,
        )
        dk = found.q if found.q.dtype == given.q.dtype else program.scratch(given.q.shape, given.q.dtype)
        dw = program.scratch(dk.shape, dk.dtype) if problem.normalised else dk
        shares = shares_for(program, problem, tiles)
        place = (None, 0, 0) if shares is None else (shares, *shares.strides[:2])
        streams = map(token_tensor, (dw, dk, operands.readers, given.q))
        program.launch(
            _WIDE_BWD_TRIANGLE,
            TriangleVariant(config, dk.dtype, problem.normalised, problem.derives),
            (*streams, overlaps, given.decay, *place, problem.length, problem.heads, problem.keys),
            grid=config.blocks(problem),
            block=config.threads,
            shared=tiles * TILE * TILE * 4,
        )
        finish(program, problem, operands, dw, dk, shares)


class Panels(_LikeForward[PanelsConfig]):
    """BDH's dq is the symmetric matrix of decayed overlaps times q. Each panel of rows is five products and a mask."""

    name, counterpart = "panels", forward.Panels()

    def choose(self, problem: GradientProblem, hardware: Hardware) -> PanelsConfig:
        return PanelsConfig(max(forward.Panels().choose(problem, hardware).rows // 2 & -forward.TILE, forward.TILE))

    def launch(self, program: Program, problem: GradientProblem, config: PanelsConfig, operands: Operands) -> None:
        given, found, working, length = operands.given, operands.found, problem.working, problem.length
        # Products may be far beyond float16's range. tf32 has its digits, and the range of float32.
        rounded, precision = (working, "tf32") if problem.dtype == dtypes.FLOAT16 else (problem.dtype, "highest")
        q, v, dy = (heads_as_batch(program, view, problem.dtype) for view in (given.q, given.v, given.y))
        keys, cotangents = (
            copies.repack(program, view, rounded) if rounded != view.dtype else view for view in (q, dy)
        )
        dq = _room(program, found.q, q.shape, problem.dtype)
        dv = _room(program, found.v, v.shape, values_dtype(problem, operands))
        matrices, rows, pitch = q.shape[0], min(config.rows, length), round_up(length, MASK_RUN)
        earlier, later, scores = (program.scratch((matrices, rows, pitch), working) for _ in range(3))
        overlaps, weights = (
            view if rounded == working else program.scratch(view.shape, rounded) for view in (earlier, scores)
        )
        blocks = ceil_div(rows * pitch // MASK_RUN, MASK_THREADS)
        shape = (problem.heads, problem.sequences, ceil_div(length, rows), blocks * MASK_THREADS // LANES)
        shares = program.scratch(shape, working) if problem.derives else None
        lasting = most = program.scratch_bytes
        for first in range(0, length, rows):
            program.scratch_bytes = lasting  # launches run in order, so each panel's products reuse the same scratch
            end = min(first + rows, length)
            own, height = slice(first, end), end - first
            lower_product(program, earlier[:, :height, :end], dy[:, own], v[:, :end].mT)
            lower_product(program, later[:, :height, first:length], v[:, own], dy[:, first:].mT)
            lower_product(program, scores[:, :height, first:length], q[:, own], q[:, first:].mT)
            place = (None, 0, 0) if shares is None else (shares[:, :, first // rows], *shares.strides[:2])
            panels = (overlaps, weights, earlier, later, scores)
            program.launch(
                _WIDE_BWD_MASK,
                (working, rounded),
                (*panels, given.decay, *place, problem.heads, length, first, rows, pitch, blocks),
                grid=matrices * blocks,
                block=MASK_THREADS,
            )
            lower_product(program, dq[:, own], overlaps[:, :height, :length], keys, precision=precision)
            lower_product(
                program, dv[:, own], weights[:, :height, first:length], cotangents[:, first:], precision=precision
            )
            most = max(most, program.scratch_bytes)
        program.scratch_bytes = most
        for result, room in ((found.q, dq), (found.v, dv)):
            if room.slot != result.slot:
                deliver(program, result, room.reshape(problem.sequences, problem.heads, *room.shape[1:]).moveaxis(1, 2))
        if shares is not None:
            lower_reduction(program, "sum", found.decay, shares, (1, 2, 3))


def _room(program: Program, result: View, shape: tuple[int, ...], dtype: DType) -> View:
    """A result as (B H, T, width), or scratch if its strides do not allow that or its heads are to be summed."""
    direct = result.moveaxis(2, 1).try_reshape(*shape) if result.shape[0] * result.shape[2] == shape[0] else None
    return direct or program.scratch(shape, dtype)
