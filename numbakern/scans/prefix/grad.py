"""The gradients of `cumsum` and `linear_recurrence`."""

import operator
from typing import Any

from numbakern.base import dtypes
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import Backward, Rule
from numbakern.scans.prefix.backward.op import recurrence_gradients
from numbakern.scans.prefix.op import as_gain, cumsum, linear_recurrence


def _cumsum(step: Backward) -> dict[str, Any]:
    x, axis, reverse, exclusive = (step.arguments[name] for name in ("x", "axis", "reverse", "exclusive"))
    dtype = dtypes.promote(x.dtype, step.cotangent.dtype)
    return {"x": cumsum(step.cotangent, axis, dtype=dtype, reverse=not reverse, exclusive=exclusive).reshape(x.shape)}


def _refuse_cumsum(arguments: Arguments) -> str | None:
    dtype = arguments["dtype"]
    exact = dtype is not None and dtypes.as_dtype("dtype", dtype).kind in "biu"
    return f"dtype is {dtypes.as_dtype('dtype', dtype)}; expected a float or complex dtype" if exact else None


def _recurrence(step: Backward) -> dict[str, Any]:
    (dy, dstate), given = step.cotangents, step.arguments
    h = (step.result[0] if given["return_state"] else step.result) if "a" in step.wanted else None
    summed = any(given[name].shape != dy.shape for name in step.wanted & {"a", "b"})
    settings = {"axis": operator.index(given["axis"]) % dy.ndim, "reverse": bool(given["reverse"]), "summed": summed}
    return dict(
        recurrence_gradients(dy, dstate, as_gain(given["a"], dy)[0], h, given["initial_state"], **settings)._asdict()
    )


RULES = (
    Rule(cumsum, ("x",), _cumsum, refuses=_refuse_cumsum, unread=("x", "y")),
    Rule(linear_recurrence, ("a", "b", "initial_state"), _recurrence, unread=("b", "state")),
)
