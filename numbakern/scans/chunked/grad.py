"""The gradients of the scans on a matrix state. Each rule only names its op's arguments in the shared recurrence."""

from collections.abc import Callable
from typing import Any

from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.scans.adjoint.op import recurrence_gradients
from numbakern.scans.chunked.op import linear_attention, mamba2_scan, mamba3_scan
from numbakern.scans.chunked.reference import Mamba3State
from numbakern.scans.recurrent.problem import Inputs, State
from numbakern.scans.recurrent.queries import as_scale, scale_for


def _as_state(state: Any) -> State:
    if isinstance(state, tuple | list):
        phase, matrix, last_k, last_x = state
        return State(matrix, phase, last_k, last_x)
    return State(state)


def recurrence_rule(op: Callable[..., Any], settings: Callable[[Arguments], dict[str, Any]], **names: str) -> Rule:
    """`names` gives the op's parameter for each of the recurrence's inputs."""

    def backward(step: Backward) -> dict[str, Any]:
        arguments = step.arguments
        dy, dfinal = step.cotangents
        inputs = Inputs(**{role: arguments[name] for role, name in names.items()})
        states = _as_state(arguments["initial_state"]), _as_state(dfinal)
        found, (matrix, phase, *last) = recurrence_gradients(
            dy, inputs, *states, arguments["cu_seqlens"], **settings(arguments)
        )
        dinitial = Mamba3State(phase, matrix, *last) if op is mamba3_scan else matrix
        return {name: getattr(found, role) for role, name in names.items()} | {"initial_state": dinitial}

    return Rule(op, (*names.values(), "initial_state"), backward, unread=RESULTS)


def queried(rule: str) -> Callable[[Arguments], dict[str, Any]]:
    """The settings of an op that has queries and a `scale`."""

    def settings(arguments: Arguments) -> dict[str, Any]:
        scale = scale_for(as_scale(arguments["scale"]), arguments["k"].shape[3])
        return {"rule": rule, "scale": scale, "transposed": True}

    return settings


_MAMBA = {"v": "x", "dt": "dt", "log_decay": "A", "k": "B", "q": "C", "D": "D", "z": "z"}
ATTENTION = {"q": "q", "k": "k", "v": "v", "log_decay": "log_decay"}

RULES = (
    recurrence_rule(
        mamba2_scan,
        lambda arguments: {"rule": "additive", "softplus": bool(arguments["dt_softplus"])},
        **_MAMBA,
        dt_bias="dt_bias",
    ),
    recurrence_rule(mamba3_scan, lambda _: {"rule": "additive"}, **_MAMBA, blend="trapezoid", angles="angles"),
    recurrence_rule(linear_attention, queried("additive"), **ATTENTION),
)
