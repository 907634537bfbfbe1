"""The gradient of `causal_conv1d`."""

from typing import Any

from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.scans.convolution.backward.op import convolution_gradients
from numbakern.scans.convolution.op import causal_conv1d

_CONVOLUTION = ("x", "weight", "bias", "initial_state")


def _convolution(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*_CONVOLUTION, "cu_seqlens"))
    found = convolution_gradients(*step.cotangents, *operands, activation=step.arguments["activation"])
    return dict(zip(_CONVOLUTION, found, strict=True))


def _refuse_convolution(arguments: Arguments) -> str | None:
    return "activation is a function; expected a name" if callable(arguments["activation"]) else None


RULES = (Rule(causal_conv1d, _CONVOLUTION, _convolution, refuses=_refuse_convolution, unread=RESULTS),)
