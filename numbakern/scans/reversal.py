"""Sequences read from their ends, for backward passes. Reversing packed tokens reverses the order of the sequences."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.scans.sequences import Faults, Packing, Values, is_packed, packing, run_steps

if TYPE_CHECKING:
    import numbakern.scans.mirror

THREADS = 128

_REVERSE_CU_SEQLENS = KernelRef("reverse_cu_seqlens", lambda: numbakern.scans.mirror.build)


def reversed_packing(program: Program, sequences: Packing) -> Packing:
    """Where the sequences lie in `tokens[:, ::-1]`. The padding comes first there, and kernels leave it alone."""
    if not is_packed(sequences):
        return sequences
    boundaries = program.scratch((sequences.sequences + 1,), dtypes.INT32)
    grid = ceil_div(boundaries.size, THREADS)
    program.launch(_REVERSE_CU_SEQLENS, None, (boundaries, sequences), grid=grid, block=THREADS)
    return packing(program, 1, sequences.length, boundaries)._replace(faults=Faults())


def run_steps_backward(
    step: Callable[..., Values], y: Values, states: Sequence[Values], inputs: Sequence[Values], cu_seqlens: Any
) -> None:
    """`run_steps`, from each sequence's last token to its first."""
    if cu_seqlens is not None:
        states, cu_seqlens = [state[::-1] for state in states], y.shape[1] - cu_seqlens[::-1].astype(dtypes.INT64)
    run_steps(step, y[:, ::-1], states, [x[:, ::-1] for x in inputs], cu_seqlens)


def record_no_tokens(
    program: Program, found: Iterable[View | None], dinitial: View | None, dfinal: View | None
) -> None:
    """The gradients when nothing touches the state: zeros, but for the initial state's."""
    for view in filter(None, found):
        copies.fill(program, view)
    if dinitial is not None and dfinal is not None:
        copies.copy(program, dinitial, dfinal)
