"""From an op with a matrix state to the kernels of `recurrent.problem`'s recurrence."""

from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.scans.chunked.plans import Chunked
from numbakern.scans.recurrent.plans import Recurrent
from numbakern.scans.recurrent.problem import Form, Inputs, Operands, Problem, Rule, State
from numbakern.scans.varlen import count_sequences

KERNELS = (Chunked(), Recurrent())


def for_each_token(view: View | None, y: View) -> View | None:
    """A scalar for each head, (H,), or for each token and head, (B, T, H), as (B, T, H, 1)."""
    return view and view.broadcast_to(y.shape[:3])[..., None]


def transposed_state(matrix: View | None) -> State:
    """Of an op that keeps its state as (B, H, K, V)."""
    return State(matrix and matrix.moveaxis(2, 3))


def lower_recurrence(
    program: Program,
    rule: Rule,
    y: View,
    inputs: Inputs,
    initial: State,
    final: State,
    cu_seqlens: View | None,
    *,
    scale: float = 1.0,
    softplus: bool = False,
) -> None:
    keyed_decay = inputs.log_decay is not None and (inputs.log_decay.shape[3] != 1 or rule == "rwkv")
    form = Form(rule, y.dtype, inputs.types, keyed_decay, softplus)
    initial = State._make(
        view if view is None or view.dtype == form.accumulator else copies.contiguous(program, view, form.accumulator)
        for view in initial
    )
    batch, length, heads, values = y.shape
    pairs = 0 if inputs.angles is None else inputs.angles.shape[3]
    problem = Problem(form, count_sequences(batch, cu_seqlens), batch * length, heads, inputs.k.shape[3], values, pairs)
    program.dispatch(KERNELS, problem, Operands(y, inputs, initial, final, cu_seqlens, scale))
