"""Planning Mamba-1's gradients.

A launch takes `SLICE` entries of the state. Every gradient is a sum over entries, so the launches of a larger state
add to each other's results, and use the same memory for their checkpoints.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.selective import plans as forward
from numbakern.scans.selective.backward.reference import Gradients
from numbakern.scans.sequence_op import grouped
from numbakern.scans.sequence_split import segment_length, segments_to_fill
from numbakern.scans.tokens import token_tensor

if TYPE_CHECKING:
    import numbakern.scans.selective.backward.fused
    import numbakern.scans.selective.backward.summary

WARP, SHARING, ENTRIES = 32, 4, 4
"""`SHARING` lanes share a channel, with `ENTRIES` each."""
SLICE = SHARING * ENTRIES
_SHORTEST_SEGMENT = 64

_SELECTIVE_SCAN_BWD_SUMMARY = KernelRef(
    "selective_scan_bwd_summary", lambda: numbakern.scans.selective.backward.summary.build
)
_SELECTIVE_SCAN_BWD_FUSED = KernelRef(
    "selective_scan_bwd_fused", lambda: numbakern.scans.selective.backward.fused.build
)


@stable_ids("selective_scan_backward")
@dataclass(frozen=True)
class GradientProblem(forward.Problem):
    pass


class Operands(NamedTuple):
    given: forward.Operands
    """With their cotangents in the places of `y` and `final`."""
    found: Gradients


@dataclass(frozen=True)
class GradientConfig:
    channels: int
    """For each thread."""
    threads: int
    chunk: int
    """Tokens between checkpoints. A thread has all their states in registers at once."""
    segments: int = 1

    @property
    def width(self) -> int:
        """A block's channels."""
        return self.threads // SHARING * self.channels

    @property
    def shared_numbers(self) -> int:
        return self.chunk * (10 * self.width + 2 * SLICE * (1 + self.threads // WARP)) + self.width * SLICE

    def blocks_per_group(self, problem: GradientProblem) -> int:
        return ceil_div(problem.channels // problem.groups, self.width)


@dataclass(frozen=True)
class GradientVariant:
    features: forward.Features
    config: GradientConfig
    accumulates: bool = False
    """Whether dx, ddt and dz are added to sums in the working dtype."""


_SINGLE = (
    GradientConfig(2, 128, 16),
    GradientConfig(1, 128, 16),
    GradientConfig(2, 128, 8),
)
_DOUBLE = (GradientConfig(1, 128, 8),)


class Checkpointed(Kernel[GradientProblem, GradientConfig]):
    name = "fused"

    def choose(self, problem: GradientProblem, hardware: Hardware) -> GradientConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: GradientProblem, hardware: Hardware) -> Iterator[GradientConfig]:
        typical, working = problem.length // (problem.sequences if problem.packed else 1), problem.features.working
        for config in _DOUBLE if working == dtypes.FLOAT64 else _SINGLE:
            if config.shared_numbers * working.itemsize <= hardware.shared_per_block:
                blocks = problem.sequences * problem.groups * config.blocks_per_group(problem)
                yield replace(config, segments=segments_to_fill(hardware, blocks, typical, _SHORTEST_SEGMENT))

    def launch(self, program: Program, problem: GradientProblem, config: GradientConfig, operands: Operands) -> None:
        (given, found), working, blocks = operands, problem.features.working, config.blocks_per_group(problem)
        batch, pieces, slices = (
            given.x.shape[0],
            problem.sequences * config.segments,
            ceil_div(problem.size or 1, SLICE),
        )
        variant = GradientVariant(problem.features, replace(config, segments=1), slices > 1)
        results = sums = [found.x, found.dt, found.z]
        if variant.accumulates:
            sums = [view and program.scratch(view.shape, working) for view in results]
            for view in filter(None, sums):
                copies.fill(program, view)
        threads = ceil_div(problem.channels // problem.groups, config.channels) * SHARING
        state = (problem.groups, threads, config.channels * ENTRIES)
        chunks = batch * ceil_div(problem.length, config.chunk) + problem.sequences * problem.packed
        checkpoints = program.scratch((chunks, *state), working)
        summaries = program.scratch((pieces, 3, *state), working) if config.segments > 1 else None
        dA = program.scratch((pieces, problem.channels, problem.size), working)
        rows = pieces * config.threads // config.width
        constants = program.scratch((2, slices, rows, problem.channels), working)
        projections = program.scratch((blocks, batch, problem.length, problem.groups, 2 * SLICE), working)
        summed = program.scratch(projections.shape[1:], working)

        tokens = tuple(map(token_tensor, (given.y, given.x, given.dt, given.z, given.B, given.C)))
        cuts = (config.segments, segment_length(problem.length, config.segments, config.chunk))
        lasting = program.scratch_bytes
        for index in range(slices):
            program.scratch_bytes, first = lasting, index * SLICE
            shape = (problem.channels, problem.groups, blocks, threads, problem.size, first, *cuts)
            parameters = (given.A, None if index else given.D, given.dt_bias, given.initial, given.final)
            common = (tokens, parameters, given.varlen, shape, summaries)
            written = (
                *map(token_tensor, sums),
                dA,
                constants[0, index],
                constants[1, index],
                found.initial_state,
                projections,
            )
            launches = [(_SELECTIVE_SCAN_BWD_SUMMARY, replace(variant, accumulates=False), common)] * (
                config.segments > 1
            )
            for kernel, each, arguments in (
                *launches,
                (_SELECTIVE_SCAN_BWD_FUSED, variant, (*common, checkpoints, written, batch)),
            ):
                program.launch(
                    kernel,
                    each,
                    arguments,
                    grid=pieces * problem.groups * blocks,
                    block=config.threads,
                    shared=config.shared_numbers * working.itemsize,
                )
            lower_reduction(program, "sum", summed, projections, (0,))
            for place, result in ((0, found.B), (SLICE, found.C)):
                target = grouped(result)[..., first : first + SLICE]
                copies.copy(program, target, summed[..., place : place + target.shape[-1]])

        for result, total in zip(results, sums, strict=True):
            if total is not result:
                copies.copy(program, result, total)
        for result, shares in ((found.A, dA[None]), (found.D, constants[0, :1]), (found.dt_bias, constants[1])):
            if result is not None and result.size:
                lower_reduction(program, "sum", result, shares, (0, 1))


KERNELS = (Checkpointed(),)
