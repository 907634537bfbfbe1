"""What both backward kernels launch around their core: the output's gate, Mamba-3's extras, and the scalar gates."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.adjoint.problem import SUMS, Core, Operands, Problem
from numbakern.scans.recurrent.lowering import lower_recurrence
from numbakern.scans.recurrent.parameters import Sizes, as_tensors
from numbakern.scans.recurrent.problem import Form, Inputs, State
from numbakern.scans.varlen import Varlen, is_packed, make_varlen, record_padding

if TYPE_CHECKING:
    import numbakern.scans.adjoint.gates
    import numbakern.scans.adjoint.mamba3.borders
    import numbakern.scans.adjoint.mamba3.rotation

Config = TypeVar("Config")

THREADS = 256
"""In a block of the kernels that have a thread for each token, or for each run of values."""
GATED_RUN = 8
LANE_PAIRS, TEAM = 4, 8
"""Pairs of keys that a lane rotates, and lanes that take one head together."""
_SCALARS = ("dt", "dt_bias", "blend", "D")

_MAMBA3_BWD_ANGLE_SUMS = KernelRef(
    "mamba3_bwd_angle_sums", lambda: numbakern.scans.adjoint.mamba3.rotation.build_totals
)
_MAMBA3_BWD_PHASES = KernelRef("mamba3_bwd_phases", lambda: numbakern.scans.adjoint.mamba3.rotation.build_phases)
_MAMBA3_BWD_ROTATE = KernelRef("mamba3_bwd_rotate", lambda: numbakern.scans.adjoint.mamba3.rotation.build_turn)
_MAMBA3_BWD_CARRY = KernelRef("mamba3_bwd_carry", lambda: numbakern.scans.adjoint.mamba3.borders.build_carry)
_MAMBA3_BWD_UNROTATE = KernelRef("mamba3_bwd_unrotate", lambda: numbakern.scans.adjoint.mamba3.rotation.build_unturn)
_MAMBA3_BWD_STATE = KernelRef("mamba3_bwd_state", lambda: numbakern.scans.adjoint.mamba3.borders.build_gradients)
_OUTPUT_GATE_BWD = KernelRef("output_gate_bwd", lambda: numbakern.scans.adjoint.gates.build_output)
_SCALAR_GATES_BWD = KernelRef("scalar_gates_bwd", lambda: numbakern.scans.adjoint.gates.build_scalars)


@dataclass(frozen=True)
class Variant:
    """What is compiled into one of the kernels around the core."""

    form: Form
    vectors: bool = False
    """Whether its runs are aligned vectors."""


class Frame(NamedTuple):
    """What every launch of one backward pass needs."""

    program: Program
    problem: Problem
    where: Varlen
    span: int
    scale: float

    @property
    def slots(self) -> int:
        return self.count_slots(self.span)

    def count_slots(self, span: int) -> int:
        """Of checkpoints that are `span` tokens apart. `spans` says where each lies."""
        where = self.where
        if is_packed(where):
            return where.length // span + where.sequences
        return where.sequences * ceil_div(where.length, span)

    def sizes(self, inputs: Inputs, slices: int) -> Sizes:
        problem = self.problem
        group = problem.heads // max(inputs.k.shape[2], 1)
        return Sizes(problem.heads, group, problem.keys, problem.values, problem.pairs, problem.values, slices, 1)

    def launch(
        self, kernel: KernelRef[Config], config: Config, *arguments: Any, grid: int, block: int, shared: int = 0
    ) -> None:
        self.program.launch(kernel, config, arguments, grid=grid, block=block, shared=shared)

    def form_of(self, inputs: Inputs, *names: str) -> Form:
        """With `names`, a form of just those inputs, so that calls which differ in the others share a binary."""
        types = tuple((name, dtype) for name, dtype in inputs.types if not names or name in names)
        return replace(self.problem.form, types=types)


class AdjointKernel(Kernel[Problem, Config]):
    """A backward kernel of the recurrence. Its config has a field `span`, the tokens between two checkpoints."""

    @abstractmethod
    def operand_dtype(self, form: Form) -> DType:
        """That in which a gated `dy` and a rotated q and k are handed to the core."""

    @abstractmethod
    def count_parts(self, problem: Problem, config: Config) -> int:
        """Those in which the core leaves each of a token's sums."""

    def rotates_in_core(self, problem: Problem, operands: Operands) -> bool:
        """Whether `launch_core` takes Mamba-3's q and k as they are, and finds the gradients of the angles."""
        return False

    @abstractmethod
    def launch_core(self, frame: Frame, config: Config, core: Core) -> None: ...

    def launch(self, program: Program, problem: Problem, config: Any, operands: Operands) -> None:
        (batch, length, heads, _), form, span = operands.dy.shape, problem.form, config.span
        frame = Frame(program, problem, make_varlen(program, batch, length, operands.cu_seqlens), span, operands.scale)
        sums = program.scratch((batch, length, heads, SUMS * self.count_parts(problem, config)), form.accumulator)

        dy = _undo_gate(frame, operands, self.operand_dtype(form)) if form.gated else operands.dy
        states = operands.initial.matrix, operands.dfinal.matrix, operands.dinitial.matrix
        core = Core(dy, operands.inputs._replace(z=None), *states, operands.gradients, sums)
        if form.rotates:
            parts = ceil_div(problem.pairs, LANE_PAIRS * TEAM)
            core = core._replace(steps=program.scratch((batch, length, heads, parts), form.accumulator))
        if form.rotates and not self.rotates_in_core(problem, operands):
            self._launch_rotated(frame, config, operands, core)
        else:
            self.launch_core(frame, config, core)
            _finish_gates(frame, operands, sums, core.steps)
        record_padding(program, frame.where, *operands.gradients)

    def _launch_rotated(self, frame: Frame, config: Config, operands: Operands, core: Core) -> None:
        program, problem, inputs, tokens = frame.program, frame.problem, operands.inputs, operands.dy.shape[:3]
        accumulator, teams = problem.form.accumulator, max(ceil_div(problem.keys, 2 * LANE_PAIRS * TEAM), 1)
        turning = ceil_div(problem.pairs, LANE_PAIRS * TEAM)
        phases, twists = (program.scratch((frame.slots, problem.heads, 1, problem.pairs), accumulator) for _ in "pt")
        shape, dtype = (*tokens, problem.keys), self.operand_dtype(problem.form)
        q, k = (program.scratch(shape, dtype, aligned_rows=True) for _ in "qk")
        steps, core = core.steps, core._replace(steps=None)
        given, gradients = as_tensors(*inputs, None), as_tensors(*operands.gradients, None)
        states = as_tensors(*operands.initial, *operands.dfinal, *operands.dinitial)
        wide = (inputs.q, inputs.k, operands.gradients.q, operands.gradients.k)
        form = replace(frame.form_of(inputs, "q", "k", "dt", "angles"), dtype=dtype)
        angles = all(view.vectorizable(LANE_PAIRS) for view in (inputs.angles, operands.gradients.angles) if view)
        variant = Variant(form, angles and all(view.vectorizable(2 * LANE_PAIRS) for view in wide))

        def rotation(kernel: KernelRef[Variant], outer: int, slices: int) -> None:
            arguments = given, gradients, states, as_tensors(q, k, phases, twists, steps), frame.where
            sizes, grid = frame.sizes(inputs, slices), outer * ceil_div(problem.heads, 32 // TEAM) * slices
            frame.launch(kernel, variant, *arguments, sizes, frame.span, grid=grid, block=32)

        def border(kernel: KernelRef[Variant], matrix: View | None) -> None:
            variant = Variant(frame.form_of(inputs, "v", "dt", "blend", "angles"))
            arguments = given, gradients, states, as_tensors(matrix), frame.where, frame.sizes(inputs, 1)
            grid, shared = problem.sequences * problem.heads, THREADS // 32 * accumulator.itemsize
            frame.launch(kernel, variant, *arguments, grid=grid, block=THREADS, shared=shared)

        rotation(_MAMBA3_BWD_ANGLE_SUMS, frame.slots, turning)
        rotation(_MAMBA3_BWD_PHASES, problem.sequences, turning)
        rotation(_MAMBA3_BWD_ROTATE, frame.slots, teams)
        if core.initial is not None:
            core = core._replace(initial=program.scratch(core.initial.shape, accumulator))
            border(_MAMBA3_BWD_CARRY, core.initial)
        self.launch_core(frame, config, core._replace(inputs=core.inputs._replace(q=q, k=k), twists=twists))
        rotation(_MAMBA3_BWD_UNROTATE, frame.slots, teams if operands.dfinal.last_k else turning)
        _finish_gates(frame, operands, core.sums, steps)
        if core.initial is not None or operands.dfinal.last_v is not None:
            border(_MAMBA3_BWD_STATE, None)


def _undo_gate(frame: Frame, operands: Operands, dtype: DType) -> View:
    """Write z's gradient, for which the forward pass is run again, and return that of the output before its gate."""
    program, form, dy, z = frame.program, frame.problem.form, operands.dy, operands.inputs.z
    y = program.scratch(dy.shape, dy.dtype)
    ungated = y if dtype == y.dtype else program.scratch(dy.shape, dtype)
    if dy.size and z is not None:
        rest = operands.inputs._replace(z=None), operands.initial, State(), operands.cu_seqlens
        lower_recurrence(program, form.rule, y, *rest, scale=operands.scale, softplus=form.softplus)
        views = dy, z, y, ungated, operands.gradients.z
        vectors = all(view.vectorizable(GATED_RUN) for view in views if view is not None)
        config = dy.dtype, z.dtype, dtype, vectors
        grid = ceil_div(dy.size // dy.shape[3] * ceil_div(dy.shape[3], GATED_RUN), THREADS)
        frame.launch(_OUTPUT_GATE_BWD, config, as_tensors(*views), dy.shape, grid=grid, block=THREADS)
    return ungated


def _finish_gates(frame: Frame, operands: Operands, sums: View, steps: View | None) -> None:
    """From the core's sums to the gradients of the scalars that make up each token's decay and weights."""
    form = frame.form_of(operands.inputs, "angles", *_SCALARS, *["log_decay"] * (not frame.problem.form.keyed_decay))
    if form.types:
        tensors = as_tensors(*operands.inputs, None), as_tensors(*operands.gradients, None), as_tensors(sums, steps)
        shape, turning = (*sums.shape[:3], sums.shape[3] // SUMS), steps.shape[3] if steps else 0
        grid = ceil_div(frame.problem.tokens * frame.problem.heads, THREADS)
        frame.launch(_SCALAR_GATES_BWD, Variant(form), *tensors, shape, turning, grid=grid, block=THREADS)
