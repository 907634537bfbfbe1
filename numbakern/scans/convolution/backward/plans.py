"""Planning the convolution's gradients. Each piece of a sequence leaves a share of the weights' gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.convolution import plans as forward
from numbakern.scans.convolution.backward.reference import Gradients
from numbakern.scans.convolution.plans import RUN, THREADS
from numbakern.scans.tokens import token_tensor

if TYPE_CHECKING:
    import numbakern.scans.convolution.backward.direct
    import numbakern.scans.convolution.backward.sliding

_LONGEST_WALK, _WIDEST_WINDOW = 64, 16

_CONV1D_BWD_SLIDING = KernelRef("conv1d_bwd_sliding", lambda: numbakern.scans.convolution.backward.sliding.build)
_CONV1D_BWD_DIRECT_ACTIVATION = KernelRef(
    "conv1d_bwd_direct_activation", lambda: numbakern.scans.convolution.backward.direct.build_slopes
)
_CONV1D_BWD_DIRECT = KernelRef("conv1d_bwd_direct", lambda: numbakern.scans.convolution.backward.direct.build_sums)


@stable_ids("causal_conv1d_backward")
@dataclass(frozen=True)
class GradientProblem(forward.Problem):
    sequences: int


class Operands(NamedTuple):
    given: forward.Operands
    """With their cotangents in the places of `y` and `final`."""
    found: Gradients


@dataclass(frozen=True)
class PiecesConfig:
    run: int
    """Neighbouring channels that a thread takes."""
    tokens: int
    """In a piece, on average."""


@dataclass(frozen=True)
class SlidingVariant:
    filter: forward.Filter
    run: int
    taps: int
    stateful: bool


class Sliding(Kernel[GradientProblem, PiecesConfig]):
    name = "sliding"

    def declines(self, problem: GradientProblem, hardware: Hardware) -> str | None:
        return forward.Sliding().declines(problem, hardware)

    def choose(self, problem: GradientProblem, hardware: Hardware) -> PiecesConfig:
        wanted = hardware.multiprocessors * hardware.threads_per_multiprocessor // 2
        *longer, shortest = self.candidates(problem, hardware)
        elements = problem.batch * problem.length * problem.channels
        return next((each for each in longer[1:] if elements >= wanted * each.run * each.tokens), shortest)

    def candidates(self, problem: GradientProblem, hardware: Hardware) -> Iterator[PiecesConfig]:
        """A thread walks K - 1 tokens past its piece, and the whole walk is a number of chunks."""
        vectors = problem.aligned and problem.filter.working == dtypes.FLOAT32
        run = 1 if not vectors else RUN if RUN * problem.taps <= _WIDEST_WINDOW else RUN // 2
        return (PiecesConfig(run, (2 * _LONGEST_WALK >> halvings) - problem.taps + 1) for halvings in range(4))

    def launch(self, program: Program, problem: GradientProblem, config: PiecesConfig, operands: Operands) -> None:
        stateful = operands.given.initial is not None or operands.given.final is not None
        variant = SlidingVariant(problem.filter, config.run, problem.taps, stateful)
        _in_pieces(program, problem, config, operands, [(_CONV1D_BWD_SLIDING, variant)], ())


class Direct(Kernel[GradientProblem, PiecesConfig]):
    name = "direct"

    def choose(self, problem: GradientProblem, hardware: Hardware) -> PiecesConfig:
        return PiecesConfig(1, max(problem.taps, _LONGEST_WALK // 2))

    def launch(self, program: Program, problem: GradientProblem, config: PiecesConfig, operands: Operands) -> None:
        slopes = program.scratch(operands.given.x.shape, problem.filter.working)
        launches = [(_CONV1D_BWD_DIRECT_ACTIVATION, problem.filter), (_CONV1D_BWD_DIRECT, problem.filter)]
        _in_pieces(program, problem, config, operands, launches, (token_tensor(slopes), problem.taps))


def _in_pieces(
    program: Program,
    problem: GradientProblem,
    config: PiecesConfig,
    operands: Operands,
    launches: list[tuple[KernelRef[Any], Any]],
    more: tuple[Any, ...],
) -> None:
    given, found = operands
    pieces = ceil_div(problem.batch * problem.length, problem.sequences * config.tokens)
    dweight, dbias = (
        result and program.scratch((problem.sequences * pieces, *result.shape), result.dtype)
        for result in (found.weight, found.bias)
    )
    inputs = (token_tensor(given.y), token_tensor(given.x), given.weight, given.bias, given.initial, given.final)
    results = (token_tensor(found.x), dweight, dbias, found.initial_state)
    total = problem.sequences * pieces * problem.channels // config.run
    for kernel, variant in launches:
        program.launch(
            kernel,
            variant,
            (inputs, results, (given.varlen, problem.channels, pieces, total), *more),
            grid=ceil_div(total, THREADS),
            block=THREADS,
        )
    for result, shares in ((found.weight, dweight), (found.bias, dbias)):
        if result is not None:
            lower_reduction(program, "sum", result, shares, (0,))


KERNELS = (Sliding(), Direct())
