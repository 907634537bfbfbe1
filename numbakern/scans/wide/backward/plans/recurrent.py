"""Planning the gradients of any wide-key problem, token by token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.sequence_split import segment_length, segments_to_fill
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import Varlen, is_packed, reversed_varlen
from numbakern.scans.wide.backward.plans.common import finish, in_reverse, record_values, shares_for
from numbakern.scans.wide.backward.plans.problem import GradientProblem, Operands

if TYPE_CHECKING:
    import numbakern.scans.wide.backward.recurrent

LANES, WARPS = 32, 8
THREADS, CHUNK = LANES * WARPS, WARPS
_SHORTEST_SEGMENT = 64

_WIDE_BWD_RECURRENT = KernelRef("wide_bwd_recurrent", lambda: numbakern.scans.wide.backward.recurrent.build)


@dataclass(frozen=True)
class RecurrentConfig:
    keys: int
    values: int
    """A thread's share of the state. A block's lanes lie along the keys, and its warps along the values."""
    segments: int = 1

    def blocks(self, problem: GradientProblem) -> int:
        """For one segment."""
        return problem.sequences * problem.heads * ceil_div(problem.keys, self.keys * LANES)


@dataclass(frozen=True)
class RecurrentVariant:
    config: RecurrentConfig
    keys: DType
    values: DType
    normalised: bool
    derives: bool
    reverse: bool = False
    """Whether it carries the state's cotangent. The tokens are given to it last first."""
    summarizes: bool = False
    """Whether it only finds what each segment adds."""


_LARGE, _SMALL = RecurrentConfig(4, 16), RecurrentConfig(1, 8)


class Recurrent(Kernel[GradientProblem, RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: GradientProblem, hardware: Hardware) -> RecurrentConfig:
        large = _cut(_LARGE, problem, hardware)
        fills = 2 * large.blocks(problem) * large.segments >= hardware.multiprocessors
        covered = 2 * problem.keys > large.keys * LANES and 2 * problem.values > large.values * WARPS
        return large if fills and covered and problem.working == dtypes.FLOAT32 else _cut(_SMALL, problem, hardware)

    def candidates(self, problem: GradientProblem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        tiles = (_LARGE, RecurrentConfig(2, 16), _SMALL) if problem.working == dtypes.FLOAT32 else (_SMALL,)
        return (_cut(tile, problem, hardware) for tile in tiles)

    def launch(self, program: Program, problem: GradientProblem, config: RecurrentConfig, operands: Operands) -> None:
        given, found, working = operands.given, operands.found, problem.working
        backward = reversed_varlen(program, given.varlen)
        record_values(program, problem, operands, backward)
        dk = found.q if found.q.dtype == working else program.scratch(given.q.shape, working)
        dw = program.scratch(dk.shape, working) if problem.normalised else dk
        shares, cuts = shares_for(program, problem, config.segments), config.segments
        state = (problem.sequences, problem.heads, problem.keys, problem.values)
        added = program.scratch((cuts - 1, 1 + problem.derives, *state), working) if cuts > 1 else None
        variant = RecurrentVariant(
            replace(config, segments=1), given.q.dtype, problem.dtype, problem.normalised, problem.derives
        )

        def walk(
            variant: RecurrentVariant, tokens: list[View], states: tuple[View | None, ...], varlen: Varlen
        ) -> None:
            place = (None, 0, 0) if shares is None else (shares, *shares.strides[:2])
            shape = (*state[1:], cuts, segment_length(problem.length, cuts, CHUNK))
            for each in [replace(variant, summarizes=True)] * (cuts > 1) + [variant]:
                program.launch(
                    _WIDE_BWD_RECURRENT,
                    each,
                    (*map(token_tensor, tokens), given.decay, *states, added, *place, varlen, *shape),
                    grid=config.blocks(problem) * cuts,
                    block=THREADS,
                    shared=CHUNK * ((2 + WARPS) * config.keys * LANES + 2 * config.values * WARPS) * working.itemsize,
                )

        walk(variant, [dw, given.q, operands.readers, given.v, given.y], (given.initial, operands.drho), given.varlen)
        start = operands.drho and copies.contiguous(program, in_reverse(operands.drho, backward))
        end = found.rho and (program.scratch(state, working) if is_packed(backward) else found.rho)
        tokens = [view[:, ::-1] for view in (dk, operands.readers, given.q, given.y, given.v)]
        walk(replace(variant, derives=False, reverse=True), tokens, (start, end), backward)
        if end is not found.rho:
            copies.copy(program, found.rho, in_reverse(end, backward))
        finish(program, problem, operands, dw, dk, shares)


def _cut(config: RecurrentConfig, problem: GradientProblem, hardware: Hardware) -> RecurrentConfig:
    typical = problem.length if problem.fresh else problem.length // problem.sequences
    return replace(config, segments=segments_to_fill(hardware, config.blocks(problem), typical, _SHORTEST_SEGMENT))
