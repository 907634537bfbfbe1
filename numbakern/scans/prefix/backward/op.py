"""The backward pass of `linear_recurrence`, which is the same scan from the other end.

With `h = a h_before + b`, the cotangent of h is `G = conj(a_after) G_after + dy`. It is b's gradient, and a's is
`G conj(h_before)`. Conjugates are as in PyTorch: a step against a gradient lowers a real loss.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.prefix import reference
from numbakern.scans.prefix.op import lower_recurrence
from numbakern.scans.reference import Values
from numbakern.scans.sequence_op import record_no_tokens

if TYPE_CHECKING:
    import numbakern.scans.prefix.backward.shift

THREADS, ROUNDS = 256, 4

_PREFIX_SCAN_BWD_SHIFT = KernelRef("prefix_scan_bwd_shift", lambda: numbakern.scans.prefix.backward.shift.build)


class Gradients(NamedTuple):
    """They are not yet summed over the axes along which their arguments were broadcast."""

    a: Any
    b: Any
    initial_state: Any


@dataclass(frozen=True)
class ShiftConfig:
    source: DType
    factor: DType
    result: DType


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


def _lower(
    program: Program,
    found: Gradients,
    dy: View,
    dfinal: View | None,
    a: View,
    h: View | None,
    initial: View | None,
    axis: int,
    reverse: bool,
    summed: bool,
) -> None:
    if not dy.size:
        record_no_tokens(program, found, found.initial_state, dfinal)
        return
    working, step = dtypes.computed_as(dy.dtype), -1 if reverse else 1
    lines = dy.shape[:axis] + dy.shape[axis + 1 :]
    first = found.initial_state and program.scratch(lines, working)
    # Every G goes to `found.b`, and that of the first step also to `first`, unrounded.
    lower_recurrence(program, (found.b, first), a, dy, dfinal, axis, not reverse, True, False, "adjoint")
    if h is not None:
        edge = initial and copies.contiguous(program, initial.broadcast_to(lines), working)
        _record_shift(program, found.a, h, found.b, edge, axis, -step)
    if first is not None:
        own = a.broadcast_to(dy.shape).moveaxis(axis, 0)[-1 if reverse else 0]
        _record_shift(program, found.initial_state[None], own[None], first, None, 0, 0)


def _record_shift(
    program: Program, result: View, source: View, factor: View, edge: View | None, axis: int, by: int
) -> None:
    """`result[t] = conj(source[t + by]) factor[t]` along `axis`. Past the end the source is `edge`, or else 0."""
    source, inner = copies.contiguous(program, source), math.prod(result.shape[axis + 1 :])
    program.launch(
        _PREFIX_SCAN_BWD_SHIFT,
        ShiftConfig(source.dtype, factor.dtype, result.dtype),
        (result, source, factor, edge, by * inner, inner, inner * result.shape[axis], result.size),
        grid=ceil_div(result.size, THREADS * ROUNDS),
        block=THREADS,
    )


recurrence_gradients = Op(
    "the gradient of linear_recurrence", ("dy", "dstate?", "a", "h?", "initial_state?"), _check, _reference, _lower
)
"""It takes arguments that the forward op has checked, and an `axis` that is not negative.

a's gradient is found only if the result `h` is given. With `summed`, those of a and b are not rounded to a half type.
"""
