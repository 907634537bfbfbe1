"""Planning the backward kernel that takes one token at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.scans.adjoint.frame import AdjointKernel, Frame
from numbakern.scans.adjoint.problem import Core, Problem
from numbakern.scans.recurrent.parameters import as_tensors
from numbakern.scans.recurrent.plans import REDUCTION_BYTES, RUN, THREADS, share_keys
from numbakern.scans.recurrent.problem import Form, Inputs

if TYPE_CHECKING:
    import numbakern.scans.adjoint.recurrent.steps

_RECURRENT_BWD_VALUES_REPLAY = KernelRef(
    "recurrent_bwd_values_replay", lambda: numbakern.scans.adjoint.recurrent.steps.build_rows_forward
)
_RECURRENT_BWD_VALUES = KernelRef(
    "recurrent_bwd_values", lambda: numbakern.scans.adjoint.recurrent.steps.build_rows_backward
)
_RECURRENT_BWD_KEYS_REPLAY = KernelRef(
    "recurrent_bwd_keys_replay", lambda: numbakern.scans.adjoint.recurrent.steps.build_keys_forward
)
_RECURRENT_BWD_KEYS = KernelRef(
    "recurrent_bwd_keys", lambda: numbakern.scans.adjoint.recurrent.steps.build_keys_backward
)


@dataclass(frozen=True)
class RecurrentConfig:
    span: int = 64


@dataclass(frozen=True)
class Steps:
    """`lanes` threads share `held` rows of the state, or columns, and each has `runs` runs of each of them."""

    form: Form
    dy: DType
    lanes: int
    runs: int
    held: int
    vectors: bool


def _share_values(problem: Problem) -> tuple[int, int, int]:
    """The lanes, runs and held columns of a pass by keys. A pair that is rotated stays together."""
    lanes, runs, held = share_keys(problem.values)
    return lanes, runs, max(held, 1 + problem.form.rotates)


class Recurrent(AdjointKernel[RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: Problem, hardware: Hardware) -> RecurrentConfig:
        return RecurrentConfig()

    def operand_dtype(self, form: Form) -> DType:
        return form.accumulator

    def count_parts(self, problem: Problem, config: RecurrentConfig) -> int:
        return max(ceil_div(problem.keys, _share_values(problem)[2]), 1)

    def launch_core(self, frame: Frame, config: RecurrentConfig, core: Core) -> None:
        program, problem, form = frame.program, frame.problem, frame.form_of(core.inputs)
        names = ("q", "k", "v", *("a", "b") * form.rwkv, *["log_decay"] * form.keyed_decay)
        targets = {name: getattr(core.gradients, name) for name in names}
        # Later passes read what earlier ones wrote, so it is not rounded until the end.
        found = {
            name: view if view.dtype == form.accumulator else program.scratch(view.shape, form.accumulator)
            for name, view in targets.items()
        }
        written = program.scratch(core.dy.shape, form.accumulator) if form.corrects else None
        dwritten = program.scratch(core.dy.shape, form.accumulator) if form.rwkv else found["v"]
        shape = (frame.slots, problem.heads, problem.values, problem.keys)
        checkpoints = program.scratch(shape, form.accumulator) if core.inputs.log_decay else None
        wide = (core.dy, *found.values(), *(getattr(core.inputs, name) for name in names))
        vectors = all(view.vectorizable(RUN) for view in wide)
        tensors = as_tensors(*core.inputs, core.dy), as_tensors(*Inputs(**found), None)

        def run(
            kernel: KernelRef[Steps], count: int, lanes: int, runs: int, held: int, *, by_keys: bool = False
        ) -> None:
            states = core.initial, core.dfinal, core.dinitial, checkpoints, None
            if by_keys:
                states = tuple(view and view.swapaxes(2, 3) for view in states)  # type: ignore[assignment]
            threads = max(min(round_up(lanes * ceil_div(count, held), 32), THREADS), lanes, 32)
            slices = max(ceil_div(count, threads // lanes * held), 1)
            work = as_tensors(written, dwritten, *states, core.sums, core.twists, None, None)
            frame.launch(
                kernel,
                Steps(form, core.dy.dtype, lanes, runs, held, vectors),
                *(*tensors, work, frame.where, frame.sizes(core.inputs, slices), frame.span, frame.scale),
                grid=problem.sequences * problem.heads * slices,
                block=threads,
                shared=REDUCTION_BYTES if lanes > 32 else 0,
            )

        if form.corrects:
            run(_RECURRENT_BWD_VALUES_REPLAY, problem.values, *share_keys(problem.keys))
        run(_RECURRENT_BWD_VALUES, problem.values, *share_keys(problem.keys))
        run(_RECURRENT_BWD_KEYS_REPLAY, problem.keys, *_share_values(problem), by_keys=True)
        run(_RECURRENT_BWD_KEYS, problem.keys, *_share_values(problem), by_keys=True)
        for name, view in targets.items():
            if found[name] is not view:
                copies.copy(program, view, found[name])
