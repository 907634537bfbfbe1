"""The gradients of `scaled_dot_product_attention` and `varlen_attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numbakern.attention.backward import op as backward
from numbakern.attention.flash import op as forward
from numbakern.attention.flash.rule import as_rule
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import Backward, Rule
from numbakern.call.op import Op

_INPUTS = ("q", "k", "v")
_SETTINGS = ("causal", "window", "scale", "softcap", "score_mod", "return_lse")


def _attend(op: Op, extras: tuple[str, ...], given: Arguments) -> tuple[Any, tuple[Any, ...]]:
    """Each query's statistics are saved. Its lse would not do, as a huge peak rounds the rest of it away."""
    rule = as_rule(*(given[name] for name in _SETTINGS))._replace(return_statistics=True)
    result, lse, statistics = rule.among(op(*(given[name] for name in (*_INPUTS, *extras)), rule=rule))
    return (result, lse) if rule.return_lse else result, (statistics,)


def _attention(op: Op, extras: tuple[str, ...], step: Backward) -> dict[str, Any]:
    given = step.arguments
    rule = as_rule(*(given[name] for name in _SETTINGS))
    result, cotangents = rule.among(step.result)[0], rule.among(step.cotangent)[:2]
    arrays = *(given[name] for name in _INPUTS), result, *step.saved, *cotangents, *(given[name] for name in extras)
    return dict(zip(_INPUTS, op(*arrays, rule=rule, deterministic=step.deterministic), strict=True))


def _refuses(arguments: Arguments) -> str | None:
    return None if arguments["score_mod"] is None else "score_mod is given; expected None, or an additive mask instead"


def _attention_rule(op: Callable[..., Any], attend: Op, pull_back: Op, *extras: str) -> Rule:
    passes = partial(_attention, pull_back, extras), partial(_attend, attend, extras)
    return Rule(op, _INPUTS, *passes, _refuses, unread=("state",), saved_shape=lambda q: (*q[:-1], 2))


RULES = (
    _attention_rule(
        forward.scaled_dot_product_attention, forward.DENSE, backward.DENSE, "mask", "q_lengths", "kv_lengths"
    ),
    _attention_rule(forward.varlen_attention, forward.PACKED, backward.PACKED, "cu_seqlens_q", "cu_seqlens_k"),
)
