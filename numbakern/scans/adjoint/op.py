"""`recurrence_gradients`, the op behind the backward passes of five scans."""

from typing import Any

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.adjoint import reference
from numbakern.scans.adjoint.chunked.plans import Chunked
from numbakern.scans.adjoint.problem import Operands, Problem
from numbakern.scans.adjoint.recurrent.plans import Recurrent
from numbakern.scans.adjoint.shapes import inputs_on_four_axes, repeats, split_operands, state_on_four_axes
from numbakern.scans.recurrent.problem import Form, Inputs, Rule, State
from numbakern.scans.sequence_op import sequence_op
from numbakern.scans.varlen import count_sequences

KERNELS = (Chunked(), Recurrent())
_VECTORS = ("q", "k", "v", "z", "a", "b", "angles")


def recurrence_gradients(
    dy: Any,
    inputs: Inputs,
    initial: State,
    dfinal: State,
    cu_seqlens: Any,
    *,
    rule: Rule,
    scale: float = 1.0,
    softplus: bool = False,
    transposed: bool = False,
) -> tuple[Inputs, State]:
    """The gradients of the inputs and of the initial state, each in its own shape and dtype, or None if it is absent.

    The arrays are those that a forward op has accepted, in that op's shapes, and `dy` is in its result's dtype.
    `transposed` says that the op keeps its state as keys by values.
    """
    settings = {"rule": rule, "scale": scale, "softplus": softplus, "transposed": transposed}
    return _GRADIENTS(dy, *inputs, *initial, *dfinal, cu_seqlens, **settings)


def _check(*operands: Any, **_: Any) -> Any:
    trees: tuple[Any, ...] = split_operands(operands)[1:3]
    return tuple(tree._make(view and Spec(view.shape, view.dtype) for view in tree) for tree in trees)


def _lower(program: Program, result: Any, *operands: Any, rule: Rule, scale: float, **settings: bool) -> None:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    given, results, tokens = inputs_on_four_axes(given), inputs_on_four_axes(result[0]), dy.shape[:3]
    keyed_decay = given.log_decay is not None and (given.log_decay.shape[3] != 1 or rule == "rwkv")
    form = Form(rule, dy.dtype, given.types, keyed_decay, settings["softplus"])
    initial, dfinal, dinitial = (state_on_four_axes(x, settings["transposed"]) for x in (initial, dfinal, result[1]))

    # The kernels write a gradient for each token and head. That is the result itself, unless the input repeats.
    inputs, gradients = given._asdict(), results._asdict()
    for name, view in inputs.items():
        if view is not None:
            full, vector = (*tokens, view.shape[3]), name in _VECTORS or (name == "log_decay" and keyed_decay)
            inputs[name] = view if name in ("q", "k") else view.broadcast_to(full)
            dtype = view.dtype if vector else form.accumulator
            if (view.shape, view.dtype) != (full, dtype):
                gradients[name] = program.scratch(full, dtype)

    def computed(state: State) -> State:
        kind = form.accumulator
        return State._make(x if x is None or x.dtype == kind else copies.contiguous(program, x, kind) for x in state)

    dstate = State._make(
        x if x is None or x.dtype == form.accumulator else program.scratch(x.shape, form.accumulator) for x in dinitial
    )
    sequences, pairs = count_sequences(tokens[0], cu_seqlens), 0 if given.angles is None else given.angles.shape[3]
    problem = Problem(form, sequences, tokens[0] * tokens[1], tokens[2], given.k.shape[3], dy.shape[3], pairs)
    states = computed(initial), computed(dfinal)
    program.dispatch(
        KERNELS, problem, Operands(dy, Inputs(**inputs), *states, cu_seqlens, scale, Inputs(**gradients), dstate)
    )

    for target, found in zip((*results, *dinitial), (*gradients.values(), *dstate), strict=True):
        if target is not None and found is not None and found is not target:
            _add_up(program, target, found)


def _add_up(program: Program, target: View, found: View) -> None:
    """Sum over the tokens and heads that share an input, and cast."""
    if found.shape != target.shape and target.size:
        shape, axes = repeats(found.shape, target.shape)
        dtype: DType = target.dtype if found.dtype == target.dtype else dtypes.promote(found.dtype, target.dtype)
        total = target if dtype == target.dtype else program.scratch(target.shape, dtype)
        lower_reduction(program, "sum", total, found.reshape(*shape), axes)
        found = total
    if found is not target and target.size:
        copies.copy(program, target, found)


_NAMES = (
    *Inputs._fields,
    *(f"{state}.{part}" for state in ("initial_state", "dstate") for part in State._fields),
    "cu_seqlens",
)
_GRADIENTS = sequence_op(
    "recurrence_gradients", ("dy", *(f"{name}?" for name in _NAMES)), _check, reference.gradients, _lower
)
