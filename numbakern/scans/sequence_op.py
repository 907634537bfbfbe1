"""What the sequence ops share on the host: the checks of their arguments, and the state that they carry.

An op's last operand is `cu_seqlens`, and one of its settings is `return_state`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.declaration import Lengths, second_result_if
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.runtime.strides import Shape
from numbakern.scans.varlen import check_cu_seqlens, count_sequences


def sequence_op(
    name: str,
    operands: tuple[str, ...],
    check: Callable[..., Any],
    reference: Callable[..., Any],
    lower: Callable[..., None],
) -> Op:
    """An op whose first operand is (B, T, ...). A `cu_seqlens` on the host gets the errors that a kernel would give."""

    def check_values(x: Any, *others: Any, **_: Any) -> None:
        if isinstance(others[-1], np.ndarray):
            check_cu_seqlens(name, others[-1].astype(np.int64), x.shape[1])

    return Op(name, operands, check, reference, lower, check_values=check_values, sees_shapes=True)


def check_axes(name: str, view: View, axes: str) -> Shape:
    """The shape of a float array whose axes are named, as in `"B, T, H"`."""
    dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
    if view.ndim != len(axes.split(",")):
        raise ValueError(f"{name} has shape {view.shape}; expected ({axes})")
    return view.shape


def check_shape(name: str, view: View | None, *shapes: Shape) -> None:
    """An array, unless it is None, must be of floats and have one of `shapes`."""
    if view is not None:
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
        if view.shape not in shapes:
            expected = " or ".join(map(str, dict.fromkeys(shapes)))
            raise ValueError(f"{name} has shape {view.shape}; expected {expected}")


def check_state(
    y: Spec, row: Shape, initial_state: View | None, cu_seqlens: View | None, name: str = "initial_state"
) -> Spec:
    """The state that goes with the result `y`, which is (B, T, ...). `row` is its shape for one sequence."""
    shape = (count_sequences(y.shape[0], cu_seqlens), *row)
    if not shape[0] and y.shape[0] and y.shape[1]:
        raise ValueError(f"cu_seqlens has one entry; expected at least two, for {y.shape[1]} tokens")
    check_shape(name, initial_state, shape)
    return Spec(shape, dtypes.computed_as(y.dtype))


def state_parts(initial_state: Any, fields: tuple[str, ...]) -> tuple[Any, ...]:
    """The arrays of a state that is a named tuple, or a None for each."""
    if initial_state is None:
        return (None,) * len(fields)
    if not isinstance(initial_state, tuple | list) or len(initial_state) != len(fields):
        raise TypeError(f"initial_state is {type(initial_state).__name__}; expected a tuple ({', '.join(fields)})")
    return tuple(initial_state)


def with_state(y: Any, state: Any, return_state: bool) -> Any:
    """An op's result, whether of specs or of arrays."""
    return (y, state) if return_state else y


WITH_STATE = second_result_if("return_state")
"""The same structure, for an op's declaration."""


def result_shapes(y: Lengths, cu_seqlens: Lengths | None, *rows: Lengths) -> list[Lengths]:
    """For a shape rule: the shape of `y`, then that of each part of the state, from its shape for one sequence."""
    count = y[0] if cu_seqlens is None else cu_seqlens[0] - 1
    return [y, *((count, *row) for row in rows)]


def split_result(result: Any, return_state: bool) -> tuple[View, Any]:
    """The reverse of `with_state`. The state is None if it is not wanted."""
    return result if return_state else (result, None)


def record_no_tokens(
    program: Program, found: Iterable[View | None], dinitial: View | None, dfinal: View | None
) -> None:
    """The gradients when nothing touches the state: zeros, but for the initial state's."""
    for view in filter(None, found):
        copies.fill(program, view)
    if dinitial is not None and dfinal is not None:
        copies.copy(program, dinitial, dfinal)


# The arguments that the three Mamba scans share


def check_projections(x: View, B: View, C: View, members: str) -> tuple[int, int]:
    """The groups G and the state size N of B and C, which are (B, T, N) or (B, T, G, N).

    The groups share out the third axis of `x`, whose entries are called `members`.
    """
    check_axes("B", B, "B, T, N" if B.ndim == 3 else "B, T, G, N")
    check_shape("B", B, (*x.shape[:2], *B.shape[2:]))
    check_shape("C", C, B.shape)
    groups = B.shape[2] if B.ndim == 4 else 1
    if x.shape[2] % groups if groups else x.shape[2]:
        raise ValueError(f"B has shape {B.shape}; expected groups that divide the {x.shape[2]} {members} of x")
    return groups, B.shape[-1]


def check_gates(x: View, dt: View, D: View | None, z: View | None, dt_bias: View | None) -> None:
    """`dt` has the first three axes of `x`; `D` and `dt_bias` have its third; `z` has them all."""
    check_shape("dt", dt, x.shape[:3])
    check_shape("D", D, x.shape[2:3])
    check_shape("dt_bias", dt_bias, x.shape[2:3])
    check_shape("z", z, x.shape)


def grouped(projection: View) -> View:
    """B or C as (B, T, G, N)."""
    return projection if projection.ndim == 4 else projection[:, :, None]
