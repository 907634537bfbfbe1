"""Gradients of the prefix scans, the causal convolution, Mamba-1 and the wide-key ops."""

import operator
from typing import Any

from numbakern.autodiff.rule import Arguments, Backward, Rule, results_unread
from numbakern.base import dtypes
from numbakern.scans.convolution.backward.op import convolution_gradients
from numbakern.scans.convolution.op import causal_conv1d
from numbakern.scans.prefix.backward.op import recurrence_gradients
from numbakern.scans.prefix.op import as_gain, cumsum, linear_recurrence
from numbakern.scans.selective.backward.op import mamba1_gradients
from numbakern.scans.selective.op import mamba1_scan
from numbakern.scans.sequences import state_parts
from numbakern.scans.wide.backward.op import wide_gradients
from numbakern.scans.wide.op import dense_causal_attention, recurrent_attention, rwkv8
from numbakern.scans.wide.reference import Rwkv8State


def _cotangents(step: Backward) -> tuple[Any, Any]:
    """Of the result and of the final state."""
    return step.cotangent if step.arguments.get("return_state") else (step.cotangent, None)


def _cumsum(step: Backward) -> dict[str, Any]:
    x, axis, reverse, exclusive = (step.arguments[name] for name in ("x", "axis", "reverse", "exclusive"))
    dtype = dtypes.promote(x.dtype, step.cotangent.dtype)
    return {"x": cumsum(step.cotangent, axis, dtype=dtype, reverse=not reverse, exclusive=exclusive).reshape(x.shape)}


def _refuse_cumsum(arguments: Arguments) -> str | None:
    dtype = arguments["dtype"]
    exact = dtype is not None and dtypes.as_dtype("dtype", dtype).kind in "biu"
    return f"dtype is {dtypes.as_dtype('dtype', dtype)}; expected a float or complex dtype" if exact else None


def _recurrence(step: Backward) -> dict[str, Any]:
    (dy, dstate), given = _cotangents(step), step.arguments
    h = (step.result[0] if given["return_state"] else step.result) if "a" in step.wanted else None
    summed = any(given[name].shape != dy.shape for name in step.wanted & {"a", "b"})
    settings = {"axis": operator.index(given["axis"]) % dy.ndim, "reverse": bool(given["reverse"]), "summed": summed}
    return dict(
        recurrence_gradients(dy, dstate, as_gain(given["a"], dy)[0], h, given["initial_state"], **settings)._asdict()
    )


_CONVOLUTION = ("x", "weight", "bias", "initial_state")


def _convolution(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*_CONVOLUTION, "cu_seqlens"))
    found = convolution_gradients(*_cotangents(step), *operands, activation=step.arguments["activation"])
    return dict(zip(_CONVOLUTION, found, strict=True))


def _refuse_convolution(arguments: Arguments) -> str | None:
    return "activation is a function; expected a name" if callable(arguments["activation"]) else None


_MAMBA1 = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")


def _mamba1(step: Backward) -> dict[str, Any]:
    operands = (step.arguments[name] for name in (*_MAMBA1, "cu_seqlens"))
    found = mamba1_gradients(*_cotangents(step), *operands, dt_softplus=bool(step.arguments["dt_softplus"]))
    return dict(zip(_MAMBA1, found, strict=True))


def _bdh(step: Backward) -> dict[str, Any]:
    (dy, drho), given = _cotangents(step), step.arguments
    operands = (given["q"], given["v"], given["decay"], given.get("initial_state"), None, given.get("cu_seqlens"))
    settings = {"eps": None, "dense": "initial_state" not in given, "derives": "decay" in step.wanted}
    found = wide_gradients(dy, drho, None, *operands, **settings)
    return found._asdict() | {"initial_state": found.rho}


def _rwkv8(step: Backward) -> dict[str, Any]:
    (dy, dstate), given = _cotangents(step), step.arguments
    dstate, state = (state_parts(parts, Rwkv8State._fields) for parts in (dstate, given["initial_state"]))
    operands = (given["q"], given["v"], given["decay"], *state, given["cu_seqlens"])
    found = wide_gradients(dy, *dstate, *operands, eps=float(given["eps"]), dense=False, derives="decay" in step.wanted)
    return found._asdict() | {"initial_state": Rwkv8State(found.rho, found.n)}


RULES = (
    Rule(cumsum, ("x",), _cumsum, refuses=_refuse_cumsum, unread=lambda _: ("x", "y")),
    Rule(linear_recurrence, ("a", "b", "initial_state"), _recurrence, unread=lambda _: ("b", "state")),
    Rule(causal_conv1d, _CONVOLUTION, _convolution, refuses=_refuse_convolution, unread=results_unread),
    Rule(mamba1_scan, _MAMBA1, _mamba1, unread=results_unread),
    Rule(dense_causal_attention, ("q", "v", "decay"), _bdh, unread=results_unread),
    Rule(recurrent_attention, ("q", "v", "decay", "initial_state"), _bdh, unread=results_unread),
    Rule(rwkv8, ("q", "v", "decay", "initial_state"), _rwkv8, unread=results_unread),
)
