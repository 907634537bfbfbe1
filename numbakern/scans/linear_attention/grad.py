"""The five ops' gradient rules. Each only names its op's arguments in `recurrence_gradients`, the op behind them."""

from collections.abc import Callable
from typing import Any

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.linear_attention.gated_delta_rule import gated_delta_rule
from numbakern.scans.linear_attention.gla import as_scale, linear_attention, scale_for
from numbakern.scans.linear_attention.mamba2 import mamba2_scan
from numbakern.scans.linear_attention.mamba3 import Mamba3State, mamba3_scan
from numbakern.scans.linear_attention.plans import state_as
from numbakern.scans.linear_attention.plans_bwd import BACKWARD_KERNELS
from numbakern.scans.linear_attention.problem import (
    BackwardOperands,
    BackwardProblem,
    Inputs,
    State,
    UpdateRule,
    traits_for,
)
from numbakern.scans.linear_attention.reference_bwd import (
    inputs_on_four_axes,
    reference_gradients,
    repeats,
    split_operands,
    state_on_four_axes,
)
from numbakern.scans.linear_attention.rwkv7 import rwkv7
from numbakern.scans.sequence_op import sequence_op
from numbakern.scans.varlen import count_sequences

_VECTORS = ("q", "k", "v", "z", "a", "b", "angles")


def recurrence_gradients(
    dy: Any,
    inputs: Inputs,
    initial: State,
    dfinal: State,
    cu_seqlens: Any,
    *,
    rule: UpdateRule,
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


def _lower(program: Program, result: Any, *operands: Any, rule: UpdateRule, scale: float, **settings: bool) -> None:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    given, results, tokens = inputs_on_four_axes(given), inputs_on_four_axes(result[0]), dy.shape[:3]
    traits = traits_for(rule, dy.dtype, given, settings["softplus"])
    initial, dfinal, dinitial = (state_on_four_axes(x, settings["transposed"]) for x in (initial, dfinal, result[1]))

    # The kernels write a gradient for each token and head. That is the result itself, unless the input repeats.
    inputs, gradients = given._asdict(), results._asdict()
    for name, view in inputs.items():
        if view is not None:
            full, vector = (*tokens, view.shape[3]), name in _VECTORS or (name == "log_decay" and traits.per_key_decay)
            inputs[name] = view if name in ("q", "k") else view.broadcast_to(full)
            dtype = view.dtype if vector else traits.accumulator
            if (view.shape, view.dtype) != (full, dtype):
                gradients[name] = program.scratch(full, dtype)

    kind = traits.accumulator
    dstate = State._make(x if x is None or x.dtype == kind else program.scratch(x.shape, kind) for x in dinitial)
    sequences, pairs = count_sequences(tokens[0], cu_seqlens), 0 if given.angles is None else given.angles.shape[3]
    problem = BackwardProblem(traits, sequences, tokens[0] * tokens[1], tokens[2], given.k.shape[3], dy.shape[3], pairs)
    states = state_as(program, initial, kind), state_as(program, dfinal, kind)
    backward = BackwardOperands(dy, Inputs(**inputs), *states, cu_seqlens, scale, Inputs(**gradients), dstate)
    program.dispatch(BACKWARD_KERNELS, problem, backward)

    for target, partial in zip((*results, *dinitial), (*gradients.values(), *dstate), strict=True):
        if target is not None and partial is not None and partial is not target:
            _add_up(program, target, partial)


def _add_up(program: Program, target: View, partial: View) -> None:
    """Sum over the tokens and heads that share an input, and cast."""
    if partial.shape != target.shape and target.size:
        shape, axes = repeats(partial.shape, target.shape)
        dtype: DType = target.dtype if partial.dtype == target.dtype else dtypes.promote(partial.dtype, target.dtype)
        summed = target if dtype == target.dtype else program.scratch(target.shape, dtype)
        lower_reduction(program, "sum", summed, partial.reshape(*shape), axes)
        partial = summed
    if partial is not target and target.size:
        copies.copy(program, target, partial)


_STATES = tuple(f"{state}.{part}" for state in ("initial_state", "dstate") for part in State._fields)
_OPERANDS = ("dy", *(f"{name}?" for name in (*Inputs._fields, *_STATES, "cu_seqlens")))
_GRADIENTS = sequence_op("recurrence_gradients", _OPERANDS, _check, reference_gradients, _lower)


def _as_state(state: Any) -> State:
    if isinstance(state, tuple | list):
        phase, matrix, last_k, last_x = state
        return State(matrix, phase, last_k, last_x)
    return State(state)


def _rule(op: Callable[..., Any], settings: Callable[[Arguments], dict[str, Any]], **names: str) -> Rule:
    """`names` gives the op's parameter for each of the recurrence's inputs."""

    def backward(step: Backward) -> dict[str, Any]:
        arguments = step.arguments
        dy, dfinal = step.cotangents
        inputs = Inputs(**{role: arguments[name] for role, name in names.items()})
        states = _as_state(arguments["initial_state"]), _as_state(dfinal)
        grads, (matrix, phase, *last) = recurrence_gradients(
            dy, inputs, *states, arguments["cu_seqlens"], **settings(arguments)
        )
        dinitial = Mamba3State(phase, matrix, *last) if op is mamba3_scan else matrix
        return {name: getattr(grads, role) for role, name in names.items()} | {"initial_state": dinitial}

    return Rule(op, (*names.values(), "initial_state"), backward, unread=RESULTS)


def _with_scale(rule: str) -> Callable[[Arguments], dict[str, Any]]:
    """The settings of an op that has queries and a `scale`."""

    def settings(arguments: Arguments) -> dict[str, Any]:
        scale = scale_for(as_scale(arguments["scale"]), arguments["k"].shape[3])
        return {"rule": rule, "scale": scale, "transposed": True}

    return settings


_MAMBA = {"v": "x", "dt": "dt", "log_decay": "A", "k": "B", "q": "C", "D": "D", "z": "z"}
_ATTENTION = {"q": "q", "k": "k", "v": "v", "log_decay": "log_decay"}

RULES = (
    _rule(
        mamba2_scan,
        lambda given: {"rule": "additive", "softplus": bool(given["dt_softplus"])},
        **_MAMBA,
        dt_bias="dt_bias",
    ),
    _rule(mamba3_scan, lambda _: {"rule": "additive"}, **_MAMBA, beta="trapezoid", angles="angles"),
    _rule(linear_attention, _with_scale("additive"), **_ATTENTION),
    _rule(gated_delta_rule, _with_scale("delta"), **_ATTENTION, beta="beta"),
    _rule(rwkv7, lambda _: {"rule": "rwkv"}, **_ATTENTION | {"q": "r"}, a="a", b="b"),
)
