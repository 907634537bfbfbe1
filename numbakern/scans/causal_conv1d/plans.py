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
from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Address, Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.causal_conv1d.reference import Gradients
from numbakern.scans.tokens import TokenTensor, address_of, token_tensor
from numbakern.scans.varlen import Varlen, is_packed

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

_CONV1D_SLIDING = KernelRef("conv1d_sliding", lambda: numbakern.scans.causal_conv1d.sliding.build)
_CONV1D_DIRECT = KernelRef("conv1d_direct", lambda: numbakern.scans.causal_conv1d.direct.build)
_CONV1D_BWD_SLIDING = KernelRef("conv1d_bwd_sliding", lambda: numbakern.scans.causal_conv1d.backward.build_sliding)
_CONV1D_BWD_DIRECT_ACTIVATION = KernelRef(
    "conv1d_bwd_direct_activation", lambda: numbakern.scans.causal_conv1d.backward.build_direct_activation
)
_CONV1D_BWD_DIRECT = KernelRef("conv1d_bwd_direct", lambda: numbakern.scans.causal_conv1d.backward.build_direct)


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
    """All but `x` are contiguous."""

    y: View
    x: View
    weight: View
    bias: View | None
    initial: View | None
    final: View | None
    varlen: Varlen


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
        variant = (problem.filter, replace(config, chunks=1), problem.taps)
        program.launch(_CONV1D_SLIDING, variant, arguments, grid=ceil_div(threads, THREADS), block=THREADS)
        # It took each row of the batch for one sequence with no history. What that got wrong is done again.
        packed = is_packed(operands.varlen)
        wrong = problem.taps - 1 if packed or operands.initial is not None else 0
        if wrong or packed or operands.final is not None:
            _launch_direct(program, problem, operands, wrong, max(problem.taps - 1, packed))


class Direct(Kernel[Problem, DirectConfig]):
    name = "direct"

    def choose(self, problem: Problem, hardware: Hardware) -> DirectConfig:
        return DirectConfig()

    def launch(self, program: Program, problem: Problem, config: DirectConfig, operands: Operands) -> None:
        typical = problem.batch * problem.length // max(operands.varlen.sequences, 1)
        _launch_direct(program, problem, operands, problem.length, max(typical, 1))


def _launch_direct(program: Program, problem: Problem, operands: Operands, tokens: int, slots: int) -> None:
    """The first `tokens` of each sequence, and its final state, by `slots` threads for each channel."""
    threads = operands.varlen.sequences * slots * problem.channels
    arguments = Arguments(
        **_arrays(operands),
        initial=address_of(operands.initial),
        final=address_of(operands.final),
        varlen=operands.varlen,
        channels=problem.channels,
        taps=problem.taps,
        tokens=tokens,
        slots=slots,
        threads=threads,
    )
    program.launch(_CONV1D_DIRECT, problem.filter, arguments, grid=ceil_div(threads, THREADS), block=THREADS)


def _arrays(operands: Operands) -> dict[str, Any]:
    y, x = token_tensor(operands.y), token_tensor(operands.x)
    return {"y": y, "x": x, "weight": operands.weight.address, "bias": address_of(operands.bias)}


KERNELS = (Sliding(), Direct())


# The backward pass


@stable_ids("causal_conv1d_backward")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    sequences: int


class BackwardOperands(NamedTuple):
    given: Operands
    """The forward pass's operands, with cotangents for `y` and `final`."""
    grads: Gradients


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
        stateful = operands.given.initial is not None or operands.given.final is not None
        variant = BackwardTraits(problem.filter, config.vector, problem.taps, stateful)
        _launch_backward(program, problem, config, operands, variant, [_CONV1D_BWD_SLIDING])


class DirectBackward(Kernel[BackwardProblem, BackwardConfig]):
    name = "direct"

    def choose(self, problem: BackwardProblem, hardware: Hardware) -> BackwardConfig:
        return BackwardConfig(1, max(problem.taps, _BACKWARD_TOKENS // 2))

    def launch(
        self, program: Program, problem: BackwardProblem, config: BackwardConfig, operands: BackwardOperands
    ) -> None:
        du = token_tensor(program.scratch(operands.given.x.shape, problem.filter.working))
        kernels = [_CONV1D_BWD_DIRECT_ACTIVATION, _CONV1D_BWD_DIRECT]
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
        bias=address_of(given.bias),
        initial=address_of(given.initial),
        dfinal=address_of(given.final),
    )
    outputs = BackwardOutputs(
        dx=token_tensor(grads.x),
        dweight=dweight.address,
        dbias=address_of(dbias),
        dinitial=address_of(grads.initial_state),
    )
    grid = BackwardGrid(varlen=given.varlen, channels=problem.channels, segments=segments, threads=threads)
    for kernel in kernels:
        arguments = Arguments(inputs=inputs, outputs=outputs, grid=grid, **more)
        program.launch(kernel, traits, arguments, grid=ceil_div(threads, THREADS), block=THREADS)
    for grad, partials in ((grads.weight, dweight), (grads.bias, dbias)):
        if grad is not None:
            lower_reduction(program, "sum", grad, partials, (0,))


BACKWARD_KERNELS = (SlidingBackward(), DirectBackward())
