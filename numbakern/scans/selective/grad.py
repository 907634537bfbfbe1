"""The gradient of `mamba1_scan`."""

from typing import Any

from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.scans.selective.backward.op import mamba1_gradients
from numbakern.scans.selective.op import mamba1_scan

_MAMBA1 = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")


def _mamba1(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*_MAMBA1, "cu_seqlens"))
    found = mamba1_gradients(*step.cotangents, *operands, dt_softplus=bool(step.arguments["dt_softplus"]))
    return dict(zip(_MAMBA1, found, strict=True))


RULES = (Rule(mamba1_scan, _MAMBA1, _mamba1, unread=RESULTS),)
