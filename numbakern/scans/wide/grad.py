"""The gradients of the ops with wide keys."""

from typing import Any

from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.scans.sequence_op import state_parts
from numbakern.scans.wide.backward.op import wide_gradients
from numbakern.scans.wide.op import dense_causal_attention, recurrent_attention, rwkv8
from numbakern.scans.wide.reference import Rwkv8State


def _bdh(step: Backward) -> dict[str, Any]:
    (dy, drho), given = step.cotangents, step.arguments
    operands = (given["q"], given["v"], given["decay"], given.get("initial_state"), None, given.get("cu_seqlens"))
    settings = {"eps": None, "dense": "initial_state" not in given, "derives": "decay" in step.wanted}
    found = wide_gradients(dy, drho, None, *operands, **settings)
    return found._asdict() | {"initial_state": found.rho}


def _rwkv8(step: Backward) -> dict[str, Any]:
    (dy, dstate), given = step.cotangents, step.arguments
    dstate, state = (state_parts(parts, Rwkv8State._fields) for parts in (dstate, given["initial_state"]))
    operands = (given["q"], given["v"], given["decay"], *state, given["cu_seqlens"])
    found = wide_gradients(dy, *dstate, *operands, eps=float(given["eps"]), dense=False, derives="decay" in step.wanted)
    return found._asdict() | {"initial_state": Rwkv8State(found.rho, found.n)}


RULES = (
    Rule(dense_causal_attention, ("q", "v", "decay"), _bdh, unread=RESULTS),
    Rule(recurrent_attention, ("q", "v", "decay", "initial_state"), _bdh, unread=RESULTS),
    Rule(rwkv8, ("q", "v", "decay", "initial_state"), _rwkv8, unread=RESULTS),
)
