"""What the wide-key gradients all record around their own kernels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.arrays.operators import OPERATOR_KERNEL
from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.inline.plans import record_elementwise
from numbakern.scans.tokens import token_tensor
from numbakern.scans.varlen import Varlen, is_packed
from numbakern.scans.wide import op as forward
from numbakern.scans.wide.backward.plans.problem import GradientProblem, Operands
from numbakern.scans.wide.plans.problem import Problem

if TYPE_CHECKING:
    import numbakern.scans.wide.backward.normalizers

LANES, MOST_THREADS, BATCH = 32, 512, 8
_WIDE_ROW = 4096

_WIDE_BWD_ROW_SUMS = KernelRef("wide_bwd_row_sums", lambda: numbakern.scans.wide.backward.normalizers.build_totals)
_WIDE_BWD_NORMALIZERS = KernelRef(
    "wide_bwd_normalizers", lambda: numbakern.scans.wide.backward.normalizers.build_counts
)


@dataclass(frozen=True)
class RowsConfig:
    working: DType
    sharing: int
    """Threads that sum one row."""


def in_reverse(state: View, varlen: Varlen) -> View:
    """A state with its rows in the order that the sequences have when the tokens are reversed."""
    return state[::-1] if is_packed(varlen) else state


def record_values(program: Program, problem: GradientProblem, operands: Operands, backward: Varlen) -> None:
    """dv is the forward op from the end, with the readers and the writers exchanged and with dy for v."""
    given, initial = operands.given, operands.drho and in_reverse(operands.drho, backward)
    if initial is not None and not problem.normalised and given.decay is not None:  # BDH's kernels then carry γ G
        scaled, factors = program.scratch(initial.shape, initial.dtype), (initial, given.decay[:, None, None])
        record_elementwise(program, OPERATOR_KERNEL, "multiply", (scaled,), factors, (scaled.dtype,) * 2)
        initial = scaled
    dv = program.scratch(given.y.shape, values_dtype(problem, operands))
    exchanged = given._replace(
        y=dv,
        q=operands.readers[:, ::-1],
        readers=given.readers and given.q[:, ::-1],
        v=given.y[:, ::-1],
        initial=initial and copies.contiguous(program, initial),
        varlen=backward,
    )
    program.dispatch(forward.KERNELS, Problem.of(exchanged, problem.dense), exchanged)
    deliver(program, operands.found.v, dv[:, ::-1])


def values_dtype(problem: GradientProblem, operands: Operands) -> DType:
    """Of each head's dv. If the heads share v, it is not rounded before it is summed."""
    return problem.dtype if operands.found.v.shape == operands.given.y.shape else problem.working


def deliver(program: Program, result: View, each_head: View) -> None:
    if result.shape == each_head.shape:
        copies.copy(program, result, each_head)
    else:
        total = result if result.dtype == each_head.dtype else program.scratch(result.shape, each_head.dtype)
        lower_reduction(program, "sum", total, each_head, (2,))
        if total is not result:
            copies.copy(program, result, total)


def shares_for(program: Program, problem: GradientProblem, pieces: int) -> View | None:
    """Room for parts of the decay's gradient: (H, sequences, pieces, L), with one more piece for the normalisers."""
    shape = (problem.heads, problem.sequences, pieces + problem.normalised, problem.keys)
    return program.scratch(shape, problem.working) if problem.derives else None


def finish(
    program: Program, problem: GradientProblem, operands: Operands, dw: View, dk: View, shares: View | None
) -> None:
    """From the gradients of the recurrence to those of the op. For BDH, `dk` has had `dw` added to it."""
    found = operands.found
    if problem.normalised:
        _record_normalizers(program, problem, operands, dw, dk, shares)
    if dk is not found.q:
        copies.copy(program, found.q, dk)
    if shares is not None and found.decay.size:
        lower_reduction(program, "sum", found.decay, shares, (1, 2) if problem.normalised else (1, 2, 3))


def _record_normalizers(
    program: Program, problem: GradientProblem, operands: Operands, dw: View, dk: View, shares: View | None
) -> None:
    """Turns `dk` into q's gradient."""
    given, working, hardware = operands.given, problem.working, program.hardware
    batch, length, heads, keys = dw.shape
    rows, config = batch * length * heads, RowsConfig(working, MOST_THREADS if keys >= _WIDE_ROW else LANES)
    totals = program.scratch((rows, 2), working)
    program.launch(
        _WIDE_BWD_ROW_SUMS,
        config,
        (totals, token_tensor(given.q), operands.readers, dw, rows, length, heads, keys, operands.eps),
        grid=ceil_div(rows * config.sharing, MOST_THREADS) if keys else 0,
        block=MOST_THREADS,
        shared=2 * MOST_THREADS // LANES * working.itemsize,
    )
    blocks = problem.sequences * heads * ceil_div(keys, LANES)
    room = hardware.multiprocessors * MOST_THREADS // LANES // max(blocks, 1)
    warps = max(min(room, batch * length // max(problem.sequences, 1) // BATCH, MOST_THREADS // LANES), 1)
    states = (given.decay, operands.n, operands.dn, operands.found.n, given.varlen)
    place = (None, 0, 0) if shares is None else (shares[:, :, -1], *shares.strides[:2])
    program.launch(
        _WIDE_BWD_NORMALIZERS,
        working,
        (dk, dw, totals, token_tensor(given.q), *states, *place, heads, keys, operands.eps),
        grid=blocks,
        block=warps * LANES,
        shared=3 * warps * LANES * working.itemsize,
    )
