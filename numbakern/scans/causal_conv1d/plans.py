"""Planning the causal convolution, forward and backward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, I64, Address, Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.sequence_op import packed_as
from numbakern.scans.slots import Pool, SlotKernel, has_dense_slots
from numbakern.scans.varlen import TokenTensor, Varlen, is_packed, make_varlen, token_tensor, walkable

if TYPE_CHECKING:
    import numbakern.scans.causal_conv1d.backward
    import numbakern.scans.causal_conv1d.direct
    import numbakern.scans.causal_conv1d.sliding

THREADS = 128
VECTOR = 4
"""A thread of a sliding kernel takes this many neighbouring channels, where they are aligned."""

_MOST_TAPS = 8
_MOST_TOKENS_PER_THREAD = 32
_BACKWARD_TOKENS, _BACKWARD_WINDOW = 64, 16
"""A thread of the backward pass takes about so many tokens, with at most so many values of x in its window."""

_SLIDING = KernelRef("conv1d_sliding", lambda: numbakern.scans.causal_conv1d.sliding.build)
_DIRECT = KernelRef("conv1d_direct", lambda: numbakern.scans.causal_conv1d.direct.build)
_BWD_SLIDING = KernelRef("conv1d_bwd_sliding", lambda: numbakern.scans.causal_conv1d.backward.build_sliding)
_BWD_DU = KernelRef("conv1d_bwd_direct_activation", lambda: numbakern.scans.causal_conv1d.backward.build_direct_du)
_BWD_DIRECT = KernelRef("conv1d_bwd_direct", lambda: numbakern.scans.causal_conv1d.backward.build_direct)


@dataclass(frozen=True)
class Filter:
    """The compile-time traits of a convolution."""

    x: DType
    weight: DType
    bias: DType
    activation: Activation | None

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.x)


@stable_ids("causal_conv1d")
@dataclass(frozen=True)
class Problem:
    filter: Filter
    batch: int
    length: int
    channels: int
    taps: int
    aligned: bool


class Operands(NamedTuple):
    """All but `x` are contiguous, as is each slot of a pool."""

    y: View
    x: View
    weight: View
    bias: View | None
    initial: View | None
    final: View | None
    varlen: Varlen
    pool: Pool | None = None


def prepare(
    program: Program, y: View, final: View | None, views: Sequence[Any], activation: Any, backward: bool = False
) -> tuple[Problem, Operands]:
    """Pose the problem from the op's operands. In the `backward` pass, `y` and `final` are cotangents."""
    x, (weight, bias), (initial, cu_seqlens) = (
        walkable(program, views[0]),
        packed_as(program, None, *views[1:3]),
        views[3:],
    )
    kind, (batch, length, channels) = Filter(x.dtype, weight.dtype, (bias or weight).dtype, activation), x.shape
    states = packed_as(program, kind.working, initial, final)
    varlen = make_varlen(program, batch, length, cu_seqlens, None if backward else y)
    problem = Problem(kind, batch, length, channels, weight.shape[1], x.vectorizable(VECTOR))
    return problem, Operands(y, x, weight, bias, states[0], states[1], varlen)


@stable_ids(vector="run")
@dataclass(frozen=True)
class SlidingConfig:
    vector: int
    """The neighbouring channels that a thread takes."""
    chunk: int = 8
    """The tokens that a thread loads at once."""
    chunks: int = 1
    """The chunks that a thread takes, to pay for loading its weights."""


@dataclass(frozen=True)
class DirectConfig:
    """It has nothing to choose."""


class Sliding(Kernel[Problem, SlidingConfig]):
    name = "sliding"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return f"it keeps at most {_MOST_TAPS} taps in registers" if problem.taps > _MOST_TAPS else None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return "there are too few tokens to slide over" if problem.length <= problem.taps else None

    def choose(self, problem: Problem, hardware: Hardware) -> SlidingConfig:
        vector = VECTOR if problem.aligned and problem.filter.working == dtypes.FLOAT32 else 1
        config = SlidingConfig(vector, 16 if vector > 1 and problem.filter.x in dtypes.HALVES else 8)
        threads = problem.batch * ceil_div(problem.length, config.chunk) * problem.channels // config.vector
        waves = threads // (hardware.multiprocessors * hardware.threads_per_multiprocessor)
        return replace(config, chunks=min(max(waves, 1), _MOST_TOKENS_PER_THREAD // config.chunk))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SlidingConfig]:
        chosen = self.choose(problem, hardware)
        return (replace(chosen, chunks=chunks) for chunks in sorted({1, 2, 4, chosen.chunks}))

    def launch(self, program: Program, problem: Problem, config: SlidingConfig, operands: Operands) -> None:
        segment_length, vectors = config.chunk * config.chunks, problem.channels // config.vector
        segments = ceil_div(problem.length, segment_length)
        threads = problem.batch * segments * vectors
        arguments = Arguments(
            **_arrays(operands),
            length=problem.length,
            segment_length=segment_length,
            segments=segments,
            vectors=vectors,
            threads=threads,
        )
        traits = (problem.filter, replace(config, chunks=1), problem.taps)
        program.launch(_SLIDING, traits, arguments, grid=ceil_div(threads, THREADS), block=THREADS)
        # It took each row of the batch for one sequence with no history. What that got wrong is done again.
        packed = is_packed(operands.varlen)
        wrong = problem.taps - 1 if packed or operands.initial is not None else 0
        if wrong or packed or operands.final is not None:
            _launch_direct(program, problem, operands, wrong, max(problem.taps - 1, packed))


class Direct(SlotKernel[Problem, DirectConfig]):
    name = "direct"

    def choose(self, problem: Problem, hardware: Hardware) -> DirectConfig:
        return DirectConfig()

    def takes_pool(self, problem: Problem, config: DirectConfig, pool: View) -> bool:
        """One thread must have a channel to itself, and a long sequence needs more threads than that."""
        return problem.length <= problem.taps and has_dense_slots(pool)

    def launch(self, program: Program, problem: Problem, config: DirectConfig, operands: Operands) -> None:
        typical = problem.batch * problem.length // max(operands.varlen.sequences, 1)
        _launch_direct(program, problem, operands, problem.length, 1 if operands.pool else max(typical, 1))


def _launch_direct(program: Program, problem: Problem, operands: Operands, tokens: int, channel_threads: int) -> None:
    """The first `tokens` of each sequence, and its final state."""
    threads = operands.varlen.sequences * channel_threads * problem.channels
    arguments = Arguments(
        **_arrays(operands),
        initial=operands.initial,
        final=operands.final,
        varlen=operands.varlen,
        channels=problem.channels,
        taps=problem.taps,
        tokens=tokens,
        channel_threads=channel_threads,
        threads=threads,
        pool=operands.pool or Pool(),
    )
    pool_dtype = operands.final.dtype if operands.pool and operands.final else None
    program.launch(_DIRECT, (problem.filter, pool_dtype), arguments, grid=ceil_div(threads, THREADS), block=THREADS)


def _arrays(operands: Operands) -> dict[str, Any]:
    y, x = token_tensor(operands.y), token_tensor(operands.x)
    return {"y": y, "x": x, "weight": operands.weight.address, "bias": operands.bias}


KERNELS = (Sliding(), Direct())


# The backward pass


@stable_ids("causal_conv1d_backward")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    sequences: int


class Gradients(NamedTuple):
    """A gradient is None where there is no such argument."""

    x: Any
    weight: Any
    bias: Any
    initial_state: Any


BackwardOperands = tuple[Operands, Gradients]
"""The forward pass's operands, with cotangents for `y` and `final`, and the gradients to fill."""


@stable_ids(vector="run")
@dataclass(frozen=True)
class BackwardConfig:
    vector: int
    """The neighbouring channels that a thread takes."""
    tokens: int
    """The mean length of a thread's segment."""


@dataclass(frozen=True)
class BackwardTraits:
    filter: Filter
    vector: int
    taps: int
    stateful: bool


class BackwardInputs(NamedTuple):
    dy: TokenTensor
    x: TokenTensor
    weight: Address
    bias: Address
    initial: Address
    dfinal: Address


class BackwardOutputs(NamedTuple):
    """`dweight` and `dbias` are partial sums, with a row for each segment."""

    dx: TokenTensor
    dweight: Address
    dbias: Address
    dinitial: Address


class BackwardGrid(NamedTuple):
    varlen: Varlen
    channels: I32
    segments: I32
    """The segments of each sequence."""
    threads: I64


class SlidingBackward(Kernel[BackwardProblem, BackwardConfig]):
    name = "sliding"

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return Sliding().declines(problem, hardware)

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> BackwardConfig:
        wanted = hardware.multiprocessors * hardware.threads_per_multiprocessor // 2
        *longer, shortest = self.candidates(problem, hardware)
        elements = problem.batch * problem.length * problem.channels
        return next((each for each in longer[1:] if elements >= wanted * each.vector * each.tokens), shortest)

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[BackwardConfig]:
        """A thread walks K - 1 tokens past its segment, and the whole walk is a number of chunks."""
        vectors = problem.aligned and problem.filter.working == dtypes.FLOAT32
        vector = 1 if not vectors else VECTOR if VECTOR * problem.taps <= _BACKWARD_WINDOW else VECTOR // 2
        return (BackwardConfig(vector, (2 * _BACKWARD_TOKENS >> halvings) - problem.taps + 1) for halvings in range(4))

    def launch(
        self, program: Program, problem: BackwardProblem, config: BackwardConfig, operands: BackwardOperands
    ) -> None:
        stateful = operands[0].initial is not None or operands[0].final is not None
        traits = BackwardTraits(problem.filter, config.vector, problem.taps, stateful)
        _launch_backward(program, problem, config, operands, traits, [_BWD_SLIDING])


class DirectBackward(Kernel[BackwardProblem, BackwardConfig]):
    name = "direct"

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> BackwardConfig:
        return BackwardConfig(1, max(problem.taps, _BACKWARD_TOKENS // 2))

    def launch(
        self, program: Program, problem: BackwardProblem, config: BackwardConfig, operands: BackwardOperands
    ) -> None:
        du = token_tensor(program.scratch(operands[0].x.shape, problem.filter.working))
        kernels = [_BWD_DU, _BWD_DIRECT]
        _launch_backward(program, problem, config, operands, problem.filter, kernels, du=du, taps=problem.taps)


def _launch_backward(
    program: Program,
    problem: BackwardProblem,
    config: BackwardConfig,
    operands: BackwardOperands,
    traits: Filter | BackwardTraits,
    kernels: Sequence[KernelRef[Any]],
    **more: Any,
) -> None:
    """Launch `kernels` over every segment, and then add up the segments' partial sums of dweight and dbias."""
    given, grads = operands
    segments = ceil_div(problem.batch * problem.length, problem.sequences * config.tokens)
    threads = problem.sequences * segments * problem.channels // config.vector
    dweight, dbias = (
        grad and program.scratch((problem.sequences * segments, *grad.shape), grad.dtype)
        for grad in (grads.weight, grads.bias)
    )
    inputs = BackwardInputs(
        dy=token_tensor(given.y),
        x=token_tensor(given.x),
        weight=given.weight.address,
        bias=tensor_of(given.bias, 0).address,
        initial=tensor_of(given.initial, 0).address,
        dfinal=tensor_of(given.final, 0).address,
    )
    outputs = BackwardOutputs(
        dx=token_tensor(grads.x),
        dweight=dweight.address,
        dbias=tensor_of(dbias, 0).address,
        dinitial=tensor_of(grads.initial_state, 0).address,
    )
    grid = BackwardGrid(varlen=given.varlen, channels=problem.channels, segments=segments, threads=threads)
    for kernel in kernels:
        arguments = Arguments(inputs=inputs, outputs=outputs, grid=grid, **more)
        program.launch(kernel, traits, arguments, grid=ceil_div(threads, THREADS), block=THREADS)
    for grad, partials in ((grads.weight, dweight), (grads.bias, dbias)):
        if grad is not None:
            lower_reduction(program, "sum", grad, partials, (0,))


BACKWARD_KERNELS = (SlidingBackward(), DirectBackward())
