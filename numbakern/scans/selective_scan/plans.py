"""Choosing and launching Mamba-1's kernels, forward and backward."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.selective_scan import params
from numbakern.scans.selective_scan.params import BWD_BLOCK_N, BackwardConfig, FusedConfig, Traits
from numbakern.scans.selective_scan.reference import Gradients
from numbakern.scans.sequence_op import grouped
from numbakern.scans.sequence_split import segment_length, segments_to_fill
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import Varlen

if TYPE_CHECKING:
    import numbakern.scans.selective_scan.fused_bwd
    import numbakern.scans.selective_scan.fused_fwd
    import numbakern.scans.selective_scan.step

_MOST_LANES = 8
_SHORTEST_SEGMENT = 64

_STEP = KernelRef("selective_scan_step", lambda: numbakern.scans.selective_scan.step.build)
_FUSED = KernelRef("selective_scan_fused", lambda: numbakern.scans.selective_scan.fused_fwd.build)
_BWD_SUMMARY = KernelRef("selective_scan_bwd_summary", lambda: numbakern.scans.selective_scan.fused_bwd.build_summary)
_BWD_FUSED = KernelRef("selective_scan_bwd_fused", lambda: numbakern.scans.selective_scan.fused_bwd.build)


@stable_ids("selective_scan", traits="features", d_state="size")
@dataclass(frozen=True)
class Problem:
    traits: Traits
    sequences: int
    length: int
    channels: int
    groups: int
    d_state: int
    packed: bool

    def blocks_per_group(self, block_e: int) -> int:
        return ceil_div(self.channels // self.groups, block_e)

    def blocks(self, block_e: int) -> int:
        """The grid for one segment."""
        return self.sequences * self.groups * self.blocks_per_group(block_e)

    def segments(self, block_e: int, hardware: Hardware) -> int:
        typical = self.length // self.sequences if self.packed else self.length
        return segments_to_fill(hardware, self.blocks(block_e), typical, _SHORTEST_SEGMENT)


class Operands(NamedTuple):
    """`A`, `D`, `dt_bias` and the states are contiguous, in the working dtype."""

    y: View
    x: View
    dt: View
    z: View | None
    A: View
    B: View
    C: View
    D: View | None
    dt_bias: View | None
    initial: View | None
    final: View | None
    varlen: Varlen

    def tokens(self) -> params.Tokens:
        return params.Tokens(**{name: token_tensor(getattr(self, name)) for name in params.Tokens._fields})

    def parameters(self) -> params.Parameters:
        return params.Parameters(
            **{name: tensor_of(getattr(self, name), 0).address for name in params.Parameters._fields}
        )


@stable_ids(vector="run")
@dataclass(frozen=True)
class StepConfig:
    vector: int
    """The neighbouring entries of the state that a thread moves at once."""


class Step(Kernel[Problem, StepConfig]):
    name = "step"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "it takes one token for each row of the batch" if problem.length != 1 or problem.packed else None

    def choose(self, problem: Problem, hardware: Hardware) -> StepConfig:
        return StepConfig(1 if problem.d_state % 4 else 4)

    def launch(self, program: Program, problem: Problem, config: StepConfig, operands: Operands) -> None:
        rows = problem.sequences * problem.channels
        arguments = Arguments(
            tokens=operands.tokens(),
            parameters=operands.parameters(),
            rows=rows,
            channels=problem.channels,
            group_channels=problem.channels // problem.groups,
            d_state=problem.d_state,
        )
        grid = ceil_div(rows * params.STEP_LANES, params.STEP_THREADS)
        program.launch(_STEP, (problem.traits, config.vector), arguments, grid=grid, block=params.STEP_THREADS)


class Fused(Kernel[Problem, FusedConfig]):
    name = "fused"

    def choose(self, problem: Problem, hardware: Hardware) -> FusedConfig:
        float64 = problem.traits.working == dtypes.FLOAT64
        padded = max(next_power_of_two(problem.d_state), 4)
        entries = min(padded, 4 if float64 else 8 if padded <= 64 else 16)
        lanes = min(padded // entries, _MOST_LANES)
        config = FusedConfig(lanes, entries, lanes if float64 else max(lanes, 8 if padded > 16 else 16))
        return replace(config, segments=problem.segments(config.block_e, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[FusedConfig]:
        chosen = self.choose(problem, hardware)
        yield chosen
        if problem.traits.working == dtypes.FLOAT32:
            for lanes in (2, 4, 8):
                for chunk in (8, 16) if lanes == chosen.lanes else (16,):
                    config = replace(chosen, lanes=lanes, entries=chosen.block_n // lanes, chunk=chunk)
                    if 4 <= config.entries <= 16 and config != chosen:
                        yield config

    def launch(self, program: Program, problem: Problem, config: FusedConfig, operands: Operands) -> None:
        working, rows = problem.traits.working, (problem.sequences, config.segments, problem.channels)
        segment_states = program.scratch((*rows, problem.d_state), working) if config.segments > 1 else None
        segment_deltas = program.scratch(rows, working) if config.segments > 1 else None
        partial_y = program.scratch(operands.y.shape, working) if problem.d_state > config.block_n else None
        tile, grid = replace(config, segments=1), problem.blocks(config.block_e) * config.segments
        summary = params.FusedTraits(replace(problem.traits, z=None), tile, summarizes=True)
        for first in range(0, problem.d_state, config.block_n):
            last = first + config.block_n >= problem.d_state
            main = params.FusedTraits(problem.traits, tile, continues=first > 0, finishes=last)
            arguments = Arguments(
                tokens=operands.tokens(),
                parameters=operands.parameters(),
                partial_y=token_tensor(partial_y),
                segment_states=segment_states and segment_states.address,
                segment_deltas=segment_deltas and segment_deltas.address,
                varlen=operands.varlen,
                channels=problem.channels,
                groups=problem.groups,
                blocks_per_group=problem.blocks_per_group(config.block_e),
                d_state=problem.d_state,
                first_entry=first,
                segments=config.segments,
                segment_length=segment_length(problem.length, config.segments, config.chunk),
            )
            for traits in (summary, main) if config.segments > 1 else (main,):
                program.launch(
                    _FUSED, traits, arguments, grid=grid, block=config.threads, shared=config.layout(working).nbytes
                )


@stable_ids("selective_scan_backward")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    pass


_FLOAT32_TILES = (BackwardConfig(2, 128, 16), BackwardConfig(1, 128, 16), BackwardConfig(2, 128, 8))
_FLOAT64_TILES = (BackwardConfig(1, 128, 8),)


class FusedBackward(Kernel[BackwardProblem, BackwardConfig]):
    """Its operands are the forward ones, with their gradients for `y` and `final`, and the `Gradients` to fill.

    A launch takes `BWD_BLOCK_N` entries of the state. Every gradient is a sum over entries, so the launches of a
    larger state add to each other's results, and use the same memory for their checkpoints.
    """

    name = "fused"

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> BackwardConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[BackwardConfig]:
        working = problem.traits.working
        for config in _FLOAT64_TILES if working == dtypes.FLOAT64 else _FLOAT32_TILES:
            if config.layout(working).nbytes <= hardware.shared_per_block:
                yield replace(config, segments=problem.segments(config.block_e, hardware))

    def launch(
        self, program: Program, problem: BackwardProblem, config: BackwardConfig, operands: tuple[Operands, Gradients]
    ) -> None:
        (forward, grads), working = operands, problem.traits.working
        batch, blocks = forward.x.shape[0], problem.blocks_per_group(config.block_e)
        segments, slices = problem.sequences * config.segments, ceil_div(problem.d_state or 1, BWD_BLOCK_N)
        traits = params.BackwardTraits(problem.traits, replace(config, segments=1), accumulates=slices > 1)
        results = sums = [grads.x, grads.dt, grads.z]
        if traits.accumulates:
            sums = [view and program.scratch(view.shape, working) for view in results]
            for view in filter(None, sums):
                copies.fill(program, view)
        threads = ceil_div(problem.channels // problem.groups, config.channels) * params.BWD_LANES
        state = (problem.groups, threads, config.channels * params.BWD_ENTRIES)
        chunks = batch * ceil_div(problem.length, config.chunk) + problem.sequences * problem.packed
        checkpoints = program.scratch((chunks, *state), working)
        summaries = program.scratch((segments, 3, *state), working) if config.segments > 1 else None
        dA = program.scratch((segments, problem.channels, problem.d_state), working)
        both = program.scratch((2, slices, segments * config.threads // config.block_e, problem.channels), working)
        dD, dbias = both[0], both[1]
        partial_dBC = program.scratch((blocks, batch, problem.length, problem.groups, 2 * BWD_BLOCK_N), working)
        dBC = program.scratch(partial_dBC.shape[1:], working)

        grid, block, shared = segments * problem.groups * blocks, config.threads, config.layout(working).nbytes
        lasting = program.scratch_bytes
        for index in range(slices):
            program.scratch_bytes, first = lasting, index * BWD_BLOCK_N
            shape = params.BackwardShape(
                channels=problem.channels,
                groups=problem.groups,
                blocks_per_group=blocks,
                threads_per_group=threads,
                d_state=problem.d_state,
                first_entry=first,
                segments=config.segments,
                segment_length=segment_length(problem.length, config.segments, config.chunk),
            )
            outputs = params.BackwardOutputs(
                dx=token_tensor(sums[0]),
                ddt=token_tensor(sums[1]),
                dz=token_tensor(sums[2]),
                dA=dA.address,
                dD=dD[index].address,
                dbias=dbias[index].address,
                dinitial=tensor_of(grads.initial_state, 0).address,
                dBC=partial_dBC.address,
            )
            parameters = forward._replace(D=None if index else forward.D).parameters()  # the skip is added once
            common = {"tokens": forward.tokens(), "parameters": parameters, "varlen": forward.varlen, "shape": shape}
            if summaries is not None:
                summary, arguments = (
                    replace(traits, accumulates=False),
                    Arguments(**common, summaries=summaries.address),
                )
                program.launch(_BWD_SUMMARY, summary, arguments, grid=grid, block=block, shared=shared)
            arguments = Arguments(
                **common,
                summaries=summaries and summaries.address,
                checkpoints=checkpoints.address,
                out=outputs,
                batches=batch,
            )
            program.launch(_BWD_FUSED, traits, arguments, grid=grid, block=block, shared=shared)
            lower_reduction(program, "sum", dBC, partial_dBC, (0,))
            for column, result in ((0, grads.B), (BWD_BLOCK_N, grads.C)):
                target = grouped(result)[..., first : first + BWD_BLOCK_N]
                copies.copy(program, target, dBC[..., column : column + target.shape[-1]])

        for result, summed in zip(results, sums, strict=True):
            if summed is not result:
                copies.copy(program, result, summed)
        for result, partials in ((grads.A, dA[None]), (grads.D, dD[:1]), (grads.dt_bias, dbias)):
            if result is not None and result.size:
                lower_reduction(program, "sum", result, partials, (0, 1))


KERNELS, BACKWARD_KERNELS = (Step(), Fused()), (FusedBackward(),)
