"""Planning the chunked kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.scans.chunked.layout import WARP_ROWS, Layout
from numbakern.scans.recurrent.plans import plan_steps
from numbakern.scans.recurrent.problem import Form, Operands, Problem
from numbakern.scans.recurrent.segments import Pass, SegmentedKernel, choose_segments

if TYPE_CHECKING:
    import numbakern.scans.chunked.mma

MOST_KEYS = 256
_VECTOR = VECTOR_BYTES // 2
_OPERANDS = ("q", "k", "v", "z", "a", "b")
_SHORTEST = 4
"""Tokens in a sequence, on average. Below that, the time goes on moving the state."""
_SHORTEST_SEGMENT = 256
_PIPELINES = ((4, 3), (3, 3), (2, 3), (1, 3))
"""Chunks and stages, best first."""

_CHUNKED_FWD = KernelRef("chunked_fwd", lambda: numbakern.scans.chunked.mma.build)


@dataclass(frozen=True)
class ChunkedConfig:
    row_warps: int
    chunks: int = 4
    stages: int = 3
    segments: int = 1


def _layout(problem: Problem, form: Form, config: ChunkedConfig) -> Layout:
    keys = max(next_power_of_two(problem.keys), 32)
    pairs = round_up(max(problem.pairs, 1), 32) if form.rotates else 0
    return Layout(form, keys, pairs, config.row_warps, config.chunks, config.stages)


def _most_row_warps(problem: Problem) -> int:
    """Those whose share of the state fits in the registers."""
    return 8 if problem.keys <= MOST_KEYS // 2 else 4


def _even_share(rows: int, most_warps: int) -> int:
    """The fewest warps in a block that cover `rows` in the fewest blocks."""
    warps = ceil_div(rows, WARP_ROWS)
    return ceil_div(warps, ceil_div(warps, most_warps))


def aligned_operand(program: Program, view: View, dtype: DType) -> View:
    if view.dtype == dtype and view.vectorizable(VECTOR_BYTES // dtype.itemsize):
        return view
    source = view.restride((*view.distinct().shape[:3], view.shape[3]), view.strides)
    padded = copies.repack(program, source, dtype, zero_padding=True)
    return padded.broadcast_to((*view.shape[:3], padded.shape[3]))


class Chunked(SegmentedKernel[ChunkedConfig]):
    name = "chunked"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        form = problem.form
        if form.dtype not in dtypes.HALVES:
            return "it takes bfloat16 and float16"
        if hardware.capability < (8, 0):
            return "it needs compute capability 8.0"
        if not (0 < problem.keys <= MOST_KEYS and problem.values):
            return f"it takes 1 to {MOST_KEYS} keys, and at least one value"
        others = {dtype for name, dtype in form.types if name in _OPERANDS} - {form.dtype}
        if form.dtype == dtypes.FLOAT16 and others:
            return "an operand of another dtype might overflow float16"
        if not any(self._shapes(problem, hardware)):
            return "a chunk does not fit in shared memory"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return "the sequences are too short to fill a chunk" if problem.mean_length < _SHORTEST else None

    def choose(self, problem: Problem, hardware: Hardware) -> ChunkedConfig:
        config = next(self._shapes(problem, hardware))
        blocks = problem.sequences * problem.heads * ceil_div(problem.values, WARP_ROWS * config.row_warps)
        spare = hardware.multiprocessors // blocks
        segments = choose_segments(problem, spare, _SHORTEST_SEGMENT)
        if segments == 1 and spare >= 2 and config.row_warps > 4:
            return replace(config, row_warps=ceil_div(config.row_warps, 2))
        return replace(config, segments=segments)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        best = self.choose(problem, hardware)
        others = (replace(shape, segments=best.segments) for shape in self._shapes(problem, hardware))
        yield from dict.fromkeys((best, replace(best, segments=1), *others))

    def _shapes(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        most = _most_row_warps(problem)
        for warps in dict.fromkeys(_even_share(problem.values, count) for count in (most, most // 2)):
            for chunks, stages in _PIPELINES:
                config = ChunkedConfig(warps, chunks, stages)
                if _layout(problem, problem.form, config).shared_bytes <= hardware.shared_per_block:
                    yield config

    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        form, inputs = problem.form, operands.inputs._asdict()
        for name, view in inputs.items():
            if view is not None and name in _OPERANDS:
                inputs[name] = aligned_operand(program, view, form.dtype)
            elif view is not None and (name == "angles" or (name == "log_decay" and form.keyed_decay)):
                inputs[name] = aligned_operand(program, view, view.dtype)
        y = operands.y
        if not y.vectorizable(_VECTOR):
            y = program.scratch(y.shape, y.dtype, aligned_rows=True)
        return operands._replace(y=y, inputs=operands.inputs._replace(**inputs))

    def plan_retry(self, problem: Problem, config: ChunkedConfig, operands: Operands) -> Pass:
        return plan_steps(problem, 1, operands, problem.form, problem.values)

    def plan_pass(
        self, program: Program, problem: Problem, config: ChunkedConfig, operands: Operands, form: Form, rows: int
    ) -> Pass:
        layout = _layout(problem, form, config)
        if form.summary:
            # With no q there is room for one more warp, which spares the probes a block of their own.
            wider = replace(layout, row_warps=_even_share(rows, _most_row_warps(problem) + (layout.keys < MOST_KEYS)))
            layout = wider if wider.shared_bytes <= program.hardware.shared_per_block else layout
        return Pass(_CHUNKED_FWD, layout, layout.rows, layout.threads, layout.shared_bytes)
