"""Gradients of attention and of `rope`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numbakern.attention.backward.op import DENSE, PACKED
from numbakern.attention.flash.op import scaled_dot_product_attention, varlen_attention
from numbakern.attention.flash.rule import as_flag, as_rule
from numbakern.attention.rope.backward import ROPE_INPUT, ROPE_TABLES
from numbakern.attention.rope.op import rope
from numbakern.autodiff.rule import Arguments, Backward, Rule
from numbakern.call.op import Op

_INPUTS = ("q", "k", "v")


def _attend(op: Callable[..., Any], arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """The lse is saved, unless it is part of the result."""
    returned = as_flag("return_lse", arguments["return_lse"])
    result, lse = op(**{**arguments, "return_lse": True})
    return ((result, lse), ()) if returned else (result, (lse,))


def _attention(op: Op, extras: tuple[str, ...], step: Backward) -> dict[str, Any]:
    given = step.arguments
    rule = as_rule(given["causal"], given["window"], given["scale"], given["softcap"], None, True)
    results, cotangents = (
        ((step.result, *step.saved), (step.cotangent, None)) if step.saved else (step.result, step.cotangent)
    )
    arrays = *(given[name] for name in _INPUTS), *results, *cotangents, *(given[name] for name in extras)
    return dict(zip(_INPUTS, op(*arrays, rule=rule, deterministic=step.deterministic), strict=True))


def _refuses(arguments: Arguments) -> str | None:
    return None if arguments["score_mod"] is None else "score_mod is given; expected None, or an additive mask instead"


def _attention_rule(op: Callable[..., Any], backward: Op, *extras: str) -> Rule:
    return Rule(op, _INPUTS, partial(_attention, backward, extras), partial(_attend, op), _refuses)


def _rope(step: Backward) -> dict[str, Any]:
    x, cos, sin, positions = (step.arguments[name] for name in ("x", "cos", "sin", "positions"))
    found, interleaved = {}, bool(step.arguments["interleaved"])
    if "x" in step.wanted:
        found["x"] = ROPE_INPUT(step.cotangent, cos, sin, positions, interleaved=interleaved)
    if step.wanted - {"x"}:
        found["cos"], found["sin"] = ROPE_TABLES(step.cotangent, x, positions, shape=cos.shape, interleaved=interleaved)
    return found


RULES = (
    Rule(rope, ("x", "cos", "sin"), _rope, unread=lambda _: ("y",)),
    _attention_rule(scaled_dot_product_attention, DENSE, "mask", "q_lengths", "kv_lengths"),
    _attention_rule(varlen_attention, PACKED, "cu_seqlens_q", "cu_seqlens_k"),
)
