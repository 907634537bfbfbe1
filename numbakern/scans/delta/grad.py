"""The gradients of `gated_delta_rule` and `rwkv7`."""

from numbakern.scans.chunked.grad import ATTENTION, queried, recurrence_rule
from numbakern.scans.delta.op import gated_delta_rule, rwkv7

RULES = (
    recurrence_rule(gated_delta_rule, queried("delta"), **ATTENTION, blend="beta"),
    recurrence_rule(rwkv7, lambda _: {"rule": "rwkv"}, **ATTENTION | {"q": "r"}, a="a", b="b"),
)
