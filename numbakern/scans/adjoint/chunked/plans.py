"""Planning the chunked backward kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.scans.adjoint.chunked.layout import GROUP_PAIRS, WARP_KEYS, SpanLayout, planes
from numbakern.scans.adjoint.frame import LANE_PAIRS, AdjointKernel, Frame
from numbakern.scans.adjoint.problem import Core, Operands, Problem
from numbakern.scans.chunked import plans as forward
from numbakern.scans.chunked.layout import CHUNK, MATRIX_BYTES, WARP_ROWS, Layout
from numbakern.scans.recurrent.parameters import as_tensors
from numbakern.scans.recurrent.problem import Form, State

if TYPE_CHECKING:
    import numbakern.scans.adjoint.chunked.keys
    import numbakern.scans.adjoint.chunked.rows

_MOST_VALUES, _MOST_CARRIED = 256, 128
"""Those for which a warp's columns of one matrix fit in its registers, and of two."""
_RESERVED_SHARED = 1024
"""For each block, by the driver."""
_VECTOR = 8

_CHUNKED_BWD_VALUES = KernelRef("chunked_bwd_values", lambda: numbakern.scans.adjoint.chunked.rows.build)
_CHUNKED_BWD_KEYS = KernelRef("chunked_bwd_keys", lambda: numbakern.scans.adjoint.chunked.keys.build)


@dataclass(frozen=True)
class ChunkedConfig:
    """Of the pass by keys."""

    span: int
    warps: int
    stages: int
    blocks: int = 1
    """On a multiprocessor."""


def _is_lean(problem: Problem) -> bool:
    """Whether the sweeps by keys are independent, and need no more than 128 registers."""
    form = problem.form
    return problem.values <= 64 and not (form.keyed_decay or form.corrects or form.dtype == dtypes.FLOAT16)


def _span_layout(problem: Problem, form: Form, config: ChunkedConfig) -> SpanLayout:
    values = max(next_power_of_two(problem.values), 32)
    chunks, pairs = config.span // CHUNK, min(round_up(problem.pairs, GROUP_PAIRS), WARP_KEYS // 2 * config.warps)
    shape = config.warps, chunks, config.stages, values <= _MOST_CARRIED, config.blocks
    return SpanLayout(form, values, *shape, crews=2 if config.stages > 1 and _is_lean(problem) else 1, pairs=pairs)


def _row_layout(problem: Problem, form: Form, hardware: Hardware) -> Layout | None:
    """The forward kernel's, so that it can prepare the chunks. RWKV-7's second result takes the place of z."""
    types = form.types + (("z", form.dtype),) * form.rwkv
    form, keys = replace(form, types=types), max(next_power_of_two(problem.keys), 32)
    warps = min(max(next_power_of_two(problem.values) // WARP_ROWS, 2), 8 if keys < forward.MOST_KEYS else 4)
    if warps > 4 and 2 * problem.sequences * problem.heads <= hardware.multiprocessors:
        warps = 4
    layouts = (Layout(form, keys, round_up(problem.pairs, GROUP_PAIRS), warps, chunks, 3) for chunks in (4, 3, 2, 1))
    return next((layout for layout in layouts if layout.shared_bytes <= hardware.shared_per_block), None)


def _as_operands(form: Form) -> Form:
    """As the core gets it."""
    halves = ("q", "k", "v", "a", "b")
    types = tuple((name, form.dtype if name in halves else dtype) for name, dtype in form.types if name != "z")
    return replace(form, types=types)


class Chunked(AdjointKernel[ChunkedConfig]):
    name = "chunked"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := forward.Chunked().declines(problem, hardware):
            return reason
        if problem.values > _MOST_VALUES:
            return f"its backward pass takes up to {_MOST_VALUES} values"
        if not (any(self._shapes(problem, hardware)) and _row_layout(problem, _as_operands(problem.form), hardware)):
            return "a chunk does not fit in shared memory"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return forward.Chunked().defers(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> ChunkedConfig:
        return next(self._shapes(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        kinds: dict[tuple[int, int, int], ChunkedConfig] = {}
        for config in self._shapes(problem, hardware):
            kinds.setdefault((config.warps, config.stages, config.blocks), config)
        yield from list(kinds.values())[:3]

    def _shapes(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        """Best first: enough warps, then loads that overlap the work, then long spans, which have fewer checkpoints."""
        form, carries = _as_operands(problem.form), problem.values <= _MOST_CARRIED
        lean = _is_lean(problem)
        # Rotating takes more registers than one crew in two blocks has, and room that is best found in a shorter span.
        tiers = ((96, 64, 48), (32,), (16,)) if lean and form.rotates else ((96, 64), (48,), (32,), (16,))
        wide = [(8, 2, 1), *[(8, 1, 2)] * (lean and not form.rotates)] if problem.keys > 4 * WARP_KEYS else []
        shapes = (*wide, (4, 2, 2), (4, 1, 2), *[(8, 1, 1)] * bool(wide), (4, 2, 1), (4, 1, 1))
        for spans in tiers:
            for warps, stages, blocks in shapes:
                room = min(hardware.shared_per_multiprocessor // blocks - _RESERVED_SHARED, hardware.shared_per_block)
                for span in spans:
                    config = ChunkedConfig(span, warps, stages, blocks)
                    usable = span <= CHUNK * warps and (carries or stages == 1)
                    if usable and _span_layout(problem, form, config).shared_bytes <= room:
                        yield config

    def operand_dtype(self, form: Form) -> DType:
        return form.dtype

    def count_parts(self, problem: Problem, config: ChunkedConfig) -> int:
        return 0 if problem.form.keyed_decay else ceil_div(problem.keys, WARP_KEYS * config.warps)

    def rotates_in_core(self, problem: Problem, operands: Operands) -> bool:
        """With a state at either end, the phases and their gradients depend on the whole sequence."""
        angles = operands.inputs.angles, operands.gradients.angles
        vectors = all(view and view.vectorizable(max(LANE_PAIRS, VECTOR_BYTES // view.itemsize)) for view in angles)
        return vectors and problem.pairs > 0 and not any((*operands.initial, *operands.dfinal))

    def launch_core(self, frame: Frame, config: ChunkedConfig, core: Core) -> None:
        program, problem, dtype = frame.program, frame.problem, frame.problem.form.dtype
        names = ("q", "k", "v", *("a", "b") * problem.form.rwkv)
        given = {name: forward.aligned_operand(program, getattr(core.inputs, name), dtype) for name in names}
        if problem.form.keyed_decay and core.inputs.log_decay:
            given["log_decay"] = forward.aligned_operand(program, core.inputs.log_decay, core.inputs.log_decay.dtype)

        def is_staged(view: View | None) -> bool:
            return view is not None and view.dtype == dtype and view.vectorizable(_VECTOR)

        targets = {name: getattr(core.gradients, name) for name in names}
        found = {
            name: view if is_staged(view) else program.scratch(view.shape, dtype, aligned_rows=True)
            for name, view in targets.items()
        }
        core = core._replace(inputs=core.inputs._replace(**given), gradients=core.gradients._replace(**found))
        layout = _span_layout(problem, frame.form_of(core.inputs), config)
        layout = layout if core.steps else replace(layout, pairs=0)
        staged_decay = problem.form.keyed_decay and is_staged(core.gradients.log_decay)
        _launch_passes(frame, config, core, replace(layout, staged_decay=staged_decay))
        for name, view in targets.items():
            if found[name] is not view:
                copies.copy(program, view, found[name])


def _segment(frame: Frame, layout: SpanLayout, slices: int) -> int:
    """The tokens that a block of the pass by keys takes. Each such segment starts from a checkpoint of the state."""
    problem = frame.problem
    room = frame.program.hardware.multiprocessors * layout.blocks
    count = max(room // max(problem.sequences * problem.heads * slices, 1), 1)
    # A packed sequence may be far longer than the mean, and the others should not have to wait for it.
    spans = ceil_div(problem.mean_length, count * frame.span)
    return frame.span * (max(spans, 1) if layout.carries else 1)


def _launch_passes(frame: Frame, config: ChunkedConfig, core: Core, layout: SpanLayout) -> None:
    program, problem, form = frame.program, frame.problem, layout.form
    slices = ceil_div(problem.keys, layout.keys)
    segment = _segment(frame, layout, slices)

    def checkpoints(tokens: int) -> View:
        row = ceil_div(problem.values, WARP_ROWS) * planes(form.dtype) * MATRIX_BYTES // 2
        shape = (frame.count_slots(tokens), problem.heads, ceil_div(problem.keys, WARP_KEYS), row)
        return program.scratch(shape, dtypes.BFLOAT16)

    written = program.scratch(core.dy.shape, form.dtype, aligned_rows=True) if form.corrects else None
    dwritten = program.scratch(core.dy.shape, form.dtype, aligned_rows=True) if form.rwkv else core.gradients.v
    ends = core.initial, core.dfinal, core.dinitial
    chunks = (frame.count_slots(CHUNK), problem.heads, 1, problem.pairs)
    turning = core.twists, core.steps, program.scratch(chunks, dtypes.FLOAT32) if layout.pairs else None
    work = as_tensors(written, dwritten, *ends, checkpoints(segment), checkpoints(frame.span), core.sums, *turning)
    dy = forward.aligned_operand(program, core.dy, form.dtype)
    tensors = as_tensors(*core.inputs, dy), as_tensors(*core.gradients, None), work, frame.where

    rows = _row_layout(problem, form, program.hardware)
    assert rows is not None
    rows = rows if layout.pairs else replace(rows, pairs=0)
    state_only = replace(frame.form_of(core.inputs._replace(D=None)), summary=True)
    for own, first, last, every in (
        (rows, core.dfinal, core.dinitial, frame.span),  # first, as it finds the phases
        (replace(rows, form=state_only), core.initial, None, segment),
    ):
        sizes = frame.sizes(core.inputs, ceil_div(problem.values, own.rows))
        arguments = *tensors, sizes, as_tensors(*State(first), *State(), *State(last)), every, frame.scale
        grid = problem.sequences * problem.heads * sizes.slices
        frame.launch(_CHUNKED_BWD_VALUES, own, *arguments, grid=grid, block=own.threads, shared=own.shared_bytes)

    by_keys = *tensors, frame.sizes(core.inputs, slices), segment, frame.scale
    grid = frame.count_slots(segment) * problem.heads * slices
    frame.launch(_CHUNKED_BWD_KEYS, layout, *by_keys, grid=grid, block=layout.threads, shared=layout.shared_bytes)
