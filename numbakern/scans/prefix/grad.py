"""The gradients of `cumsum` and `linear_recurrence`, each of which is the same scan from the other end.

With `h = a h_before + b`, the cotangent of h is `G = conj(a_after) G_after + dy`. It is b's gradient, and a's is
`G conj(h_before)`. Conjugates are as in PyTorch: a step against a gradient lowers a real loss.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import Backward, Rule
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.prefix import reference
from numbakern.scans.prefix.op import as_gain, cumsum, linear_recurrence, lower_recurrence
from numbakern.scans.prefix.plans import record_shift
from numbakern.scans.sequence_op import Values, record_no_tokens


class Gradients(NamedTuple):
    """The gradients, not yet summed over the axes along which their arguments were broadcast."""

    a: Any
    b: Any
    initial_state: Any


def _check(
    dy: View, dfinal: View | None, a: View, h: View | None, initial: View | None, axis: int, summed: bool, **_: Any
) -> Gradients:
    working = dtypes.computed_as(dy.dtype)
    each_step = Spec(dy.shape, working if summed else dy.dtype)
    return Gradients(h and each_step, each_step, initial and Spec(dy.shape[:axis] + dy.shape[axis + 1 :], working))


def _reference(
    dy: Values, dfinal: Any, a: Values, h: Any, initial: Any, axis: int, reverse: bool, summed: bool
) -> Gradients:
    working = dtypes.computed_as(dy.dtype)

    def conjugates_after(edge: Any, steps: Values, backward: bool) -> Values:
        """`edge`, and then all the steps, in the order of a scan."""
        ordered = np.moveaxis(np.broadcast_to(steps, dy.shape), axis, 0)[:: -1 if backward else 1].astype(working)
        return np.concatenate([np.broadcast_to(np.asarray(edge, working), (1, *ordered.shape[1:])), ordered]).conj()

    def in_place(ordered: Values, backward: bool) -> Values:
        return np.moveaxis(ordered[:: -1 if backward else 1], 0, axis)

    gains = conjugates_after(1, a, not reverse)
    settings = {"reverse": not reverse, "return_state": True, "weak": False}
    G, first = reference.linear_recurrence(in_place(gains[:-1], not reverse), dy, dfinal, axis, **settings)
    earlier = (
        None if h is None else in_place(conjugates_after(0 if initial is None else initial, h, reverse)[:-1], reverse)
    )
    return Gradients(None if earlier is None else G * earlier, G, first * gains[-1])


def _lower(program: Program, grads: Gradients, dy: View, *views: Any, axis: int, reverse: bool, **_: bool) -> None:
    dfinal, a, h, initial = views
    if not dy.size:
        record_no_tokens(program, grads, grads.initial_state, dfinal)
        return
    working, step = dtypes.computed_as(dy.dtype), -1 if reverse else 1
    lines = dy.shape[:axis] + dy.shape[axis + 1 :]
    first = grads.initial_state and program.scratch(lines, working)
    # Every G goes to `grads.b`, and that of the first step also to `first`, unrounded.
    settings = {"axis": axis, "reverse": not reverse, "return_state": True}
    lower_recurrence(program, (grads.b, first), a, dy, dfinal, "linear_backward", **settings)
    if h is not None:
        edge = initial and copies.contiguous(program, initial.broadcast_to(lines), working)
        record_shift(program, grads.a, h, grads.b, edge, axis, -step)
    if first is not None:
        first_gain = a.broadcast_to(dy.shape).moveaxis(axis, 0)[-1 if reverse else 0]
        record_shift(program, grads.initial_state[None], first_gain[None], first, None, 0, 0)


_BACKWARD = Op(
    "the gradient of linear_recurrence", ("dy", "dstate?", "a", "h?", "initial_state?"), _check, _reference, _lower
)
"""It takes arguments that the forward op has checked, and an `axis` that is not negative.

a's gradient is found only if the result `h` is given. With `summed`, those of a and b are not rounded to a half type.
"""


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
    return dict(_BACKWARD(dy, dstate, as_gain(given["a"], dy)[0], h, given["initial_state"], **settings)._asdict())


RULES = (
    Rule(cumsum, ("x",), _cumsum, refuses=_refuse_cumsum, unread=("x", "y")),
    Rule(linear_recurrence, ("a", "b", "initial_state"), _recurrence, unread=("b", "state")),
)
