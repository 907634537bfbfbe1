"""Planning Mamba-1's kernels, forward and backward: their traits, tiles, shared memory, parameters and launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import I32, Address, Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.sequence_op import grouped, packed_as
from numbakern.scans.slots import Pool, SlotKernel, has_dense_slots
from numbakern.scans.varlen import (
    TokenTensor,
    Varlen,
    make_varlen,
    segment_length,
    segments_to_fill,
    token_tensor,
    walkable,
)

if TYPE_CHECKING:
    import numbakern.scans.selective_scan.fused_bwd
    import numbakern.scans.selective_scan.fused_fwd
    import numbakern.scans.selective_scan.step

STEP_THREADS, STEP_LANES = 128, 4
BWD_LANES, BWD_ENTRIES = 4, 4
"""In the backward pass, `BWD_LANES` lanes share a channel, and each has `BWD_ENTRIES` entries of its state."""
BWD_BLOCK_N = BWD_LANES * BWD_ENTRIES
_MOST_LANES = 8
_SHORTEST_SEGMENT = 64

_STEP = KernelRef("selective_scan_step", lambda: numbakern.scans.selective_scan.step.build)
_FUSED = KernelRef("selective_scan_fused", lambda: numbakern.scans.selective_scan.fused_fwd.build)
_BWD_SUMMARY = KernelRef("selective_scan_bwd_summary", lambda: numbakern.scans.selective_scan.fused_bwd.build_summary)
_BWD_FUSED = KernelRef("selective_scan_bwd_fused", lambda: numbakern.scans.selective_scan.fused_bwd.build)


@dataclass(frozen=True)
class Traits:
    """What is compiled into every kernel. `projections` is the dtype of B and C."""

    x: DType
    dt: DType
    projections: DType
    z: DType | None
    softplus: bool

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.x)


class Tokens(NamedTuple):
    """The arrays that have a time axis. In the backward pass `y` is dy."""

    y: TokenTensor
    x: TokenTensor
    dt: TokenTensor
    z: TokenTensor
    B: TokenTensor
    C: TokenTensor


class Parameters(NamedTuple):
    """All but `A` may be 0. In the backward pass `final` is the final state's gradient."""

    A: Address
    D: Address
    dt_bias: Address
    initial: Address
    final: Address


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
    """`A`, `D`, `dt_bias` and the states are contiguous, in the working dtype. A pool has its own."""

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
    pool: Pool | None = None

    def tokens(self) -> Tokens:
        return Tokens(**{name: token_tensor(getattr(self, name)) for name in Tokens._fields})

    def parameters(self) -> Parameters:
        return Parameters(**{name: tensor_of(getattr(self, name), 0).address for name in Parameters._fields})


def prepare(
    program: Program, y: View, final: View | None, views: Sequence[Any], softplus: bool, backward: bool = False
) -> tuple[Problem, Operands]:
    """Pose the problem from the op's operands. In the `backward` pass, `y` and `final` are cotangents."""
    x, dt, A, B, C, D, z, dt_bias, initial, cu_seqlens = views
    (batch, length, channels), (groups, d_state) = x.shape, grouped(B).shape[2:]
    traits = Traits(x.dtype, dt.dtype, dtypes.promote(B.dtype, C.dtype), z and z.dtype, softplus)
    A, D, dt_bias, initial, final = packed_as(program, traits.working, A, D, dt_bias, initial, final)
    varlen = make_varlen(program, batch, length, cu_seqlens, None if backward else y)
    x, dt, z = (view and walkable(program, view) for view in (x, dt, z))
    B, C = (walkable(program, grouped(view), traits.projections) for view in (B, C))
    if not d_state:  # the kernels read one entry even so
        zero = program.scratch((), traits.projections)
        copies.fill(program, zero)
        B = C = zero.broadcast_to((batch, length, groups, 1))
    problem = Problem(traits, varlen.sequences, length, channels, groups, d_state, cu_seqlens is not None)
    return problem, Operands(y, x, dt, z, A, B, C, D, dt_bias, initial, final, varlen)


@stable_ids(vector="run")
@dataclass(frozen=True)
class StepConfig:
    vector: int
    """The neighbouring entries of the state that a thread moves at once."""


class Step(SlotKernel[Problem, StepConfig]):
    name = "step"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return "it takes one token for each row of the batch" if problem.length != 1 or problem.packed else None

    def choose(self, problem: Problem, hardware: Hardware) -> StepConfig:
        return StepConfig(1 if problem.d_state % 4 else 4)

    def takes_pool(self, problem: Problem, config: StepConfig, pool: View) -> bool:
        return has_dense_slots(pool, config.vector)

    def launch(self, program: Program, problem: Problem, config: StepConfig, operands: Operands) -> None:
        rows = problem.sequences * problem.channels
        arguments = Arguments(
            tokens=operands.tokens(),
            parameters=operands.parameters(),
            rows=rows,
            channels=problem.channels,
            group_channels=problem.channels // problem.groups,
            d_state=problem.d_state,
            pool=operands.pool or Pool(),
        )
        grid = ceil_div(rows * STEP_LANES, STEP_THREADS)
        pool_dtype = operands.final.dtype if operands.pool and operands.final else None
        program.launch(_STEP, (problem.traits, config.vector, pool_dtype), arguments, grid=grid, block=STEP_THREADS)


@dataclass(frozen=True)
class FusedConfig:
    lanes: int
    """The threads that share a channel."""
    entries: int
    """The entries of the state that each thread holds."""
    chunk: int
    """The tokens that are loaded at once: a multiple of `lanes`."""
    threads: int = 128
    segments: int = 1
    """The parts of a sequence that run side by side."""

    @property
    def block_e(self) -> int:
        return self.threads // self.lanes

    @property
    def block_n(self) -> int:
        return self.lanes * self.entries

    def layout(self, working: DType) -> SharedLayout:
        tile, scalars = (self.chunk * width * working.itemsize for width in (self.block_n, self.block_e))
        return SharedLayout(
            stage=Repeated(2, B=tile, C=tile),
            deltas=Repeated(self.chunk // self.lanes, 2 * self.threads * working.itemsize),  # pairs of Δ and Δx
            gate=scalars,
            partials=Repeated(self.lanes, scalars + VECTOR_BYTES),  # of h · C, in a row for each lane that sums some
        )


@dataclass(frozen=True)
class FusedTraits:
    op: Traits
    config: FusedConfig
    summarizes: bool = False
    """Whether the kernel only finds what each segment adds to the state, and the sum of its Δ."""
    continues: bool = False
    """Whether it adds the partial y of earlier entries, of a state that is too large for one launch."""
    finishes: bool = True
    """Whether it writes y, and not a partial y."""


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
        summary = FusedTraits(replace(problem.traits, z=None), tile, summarizes=True)
        for first in range(0, problem.d_state, config.block_n):
            last = first + config.block_n >= problem.d_state
            main = FusedTraits(problem.traits, tile, continues=first > 0, finishes=last)
            arguments = Arguments(
                tokens=operands.tokens(),
                parameters=operands.parameters(),
                partial_y=token_tensor(partial_y),
                segment_states=segment_states,
                segment_deltas=segment_deltas,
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


# The backward pass


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    dt_bias: Any
    initial_state: Any


@dataclass(frozen=True)
class BackwardConfig:
    channels: int
    """The channels whose state each thread holds a part of."""
    threads: int
    chunk: int
    """The tokens between checkpoints. A thread has all their states in registers at once."""
    segments: int = 1

    @property
    def block_e(self) -> int:
        return self.threads // BWD_LANES * self.channels

    def layout(self, working: DType) -> SharedLayout:
        scalars, tile = (self.chunk * width * working.itemsize for width in (self.block_e, BWD_BLOCK_N))
        return SharedLayout(
            deltas=2 * scalars,  # Δ and Δx
            g=scalars,  # dy through the gate
            saved=4 * scalars,  # for the epilogue: x, Δ, dΔ/ddt, and dy silu'(z)
            B=tile,
            C=tile,
            y=scalars,  # h · C
            ddeltas=2 * scalars,  # the gradients of Δ and Δx
            dBC=self.threads // 32 * 2 * tile,  # each warp's dB and dC
            dA=self.block_e * BWD_BLOCK_N * working.itemsize,
        )


@dataclass(frozen=True)
class BackwardTraits:
    op: Traits
    config: BackwardConfig
    accumulates: bool = False
    """Whether dx, ddt and dz are added to sums in the working dtype."""


class BackwardShape(NamedTuple):
    channels: I32
    groups: I32
    blocks_per_group: I32
    threads_per_group: I32
    """It counts only the threads that have a channel."""
    d_state: I32
    first_entry: I32
    segments: I32
    segment_length: I32


class BackwardOutputs(NamedTuple):
    """`dA`, `dD`, `dbias` and `dBC` are partial sums, which later launches add up."""

    dx: TokenTensor
    ddt: TokenTensor
    dz: TokenTensor
    dA: Address
    dD: Address
    dbias: Address
    dinitial: Address
    dBC: Address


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
        traits = BackwardTraits(problem.traits, replace(config, segments=1), accumulates=slices > 1)
        results = sums = [grads.x, grads.dt, grads.z]
        if traits.accumulates:
            sums = [view and program.scratch(view.shape, working) for view in results]
            for view in filter(None, sums):
                copies.fill(program, view)
        threads = ceil_div(problem.channels // problem.groups, config.channels) * BWD_LANES
        state = (problem.groups, threads, config.channels * BWD_ENTRIES)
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
            first = index * BWD_BLOCK_N
            shape = BackwardShape(
                channels=problem.channels,
                groups=problem.groups,
                blocks_per_group=blocks,
                threads_per_group=threads,
                d_state=problem.d_state,
                first_entry=first,
                segments=config.segments,
                segment_length=segment_length(problem.length, config.segments, config.chunk),
            )
            outputs = BackwardOutputs(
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
                summary, arguments = replace(traits, accumulates=False), Arguments(**common, summaries=summaries)
                program.launch(_BWD_SUMMARY, summary, arguments, grid=grid, block=block, shared=shared)
            arguments = Arguments(**common, summaries=summaries, checkpoints=checkpoints, out=outputs, batches=batch)
            program.launch(_BWD_FUSED, traits, arguments, grid=grid, block=block, shared=shared)
            with program.reusing_scratch(lasting):
                lower_reduction(program, "sum", dBC, partial_dBC, (0,))
            for column, result in ((0, grads.B), (BWD_BLOCK_N, grads.C)):
                target = grouped(result)[..., first : first + BWD_BLOCK_N]
                copies.copy(program, target, dBC[..., column : column + target.shape[-1]])

        copy_back(program, *zip(results, sums, strict=True))
        for result, partials in ((grads.A, dA[None]), (grads.D, dD[:1]), (grads.dt_bias, dbias)):
            if result is not None and result.size:
                lower_reduction(program, "sum", result, partials, (0, 1))


KERNELS, BACKWARD_KERNELS = (Step(), Fused()), (FusedBackward(),)
