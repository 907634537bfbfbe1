"""What every sequence op shares on the host: its state, packed sequences, and the loop of its definition.

An op's last operand is `cu_seqlens`, and one of its settings is `return_state`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt
from numbakern.runtime.strides import Shape

Values = NDArray[Any]


class Packing(NamedTuple):
    """A kernel's parameter that says where the sequences lie. `spans.span` reads it."""

    boundaries: Address
    """Of `cu_seqlens`, or 0 if each row of the batch is one sequence."""
    stride: I64
    wide: I32
    """Whether the boundaries are int64, and not int32."""
    sequences: I32
    length: I32
    """Of the time axis."""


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


def count_sequences(batch: int, cu_seqlens: View | None) -> int:
    """The rows of the state."""
    if cu_seqlens is None:
        return batch
    dtypes.require_dtype("cu_seqlens", cu_seqlens.dtype, dtypes.INTEGERS)
    if cu_seqlens.ndim != 1 or not cu_seqlens.size:
        raise ValueError(f"cu_seqlens has shape {cu_seqlens.shape}; expected (sequences + 1,)")
    if batch != 1:
        raise ValueError(f"cu_seqlens is given with a batch of {batch}; expected the sequences packed in a batch of 1")
    return cu_seqlens.size - 1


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


def split_result(result: Any, return_state: bool) -> tuple[View, Any]:
    """The reverse of `with_state`. The state is None if it is not wanted."""
    return result if return_state else (result, None)


def check_boundaries(cu_seqlens: Values | None, tokens: int) -> None:
    """The values of a `cu_seqlens` on the host."""
    if cu_seqlens is None:
        return
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != tokens or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError(f"cu_seqlens is {cu_seqlens}; expected it to rise from 0 to the {tokens} tokens")


def checked_boundaries(cu_seqlens: Any, x: Any) -> Any:
    """`cu_seqlens`, with its values checked if it is on the host. `x` is (B, T, ...), and may be anywhere."""
    if cu_seqlens is None or isinstance(cu_seqlens, Array) or hasattr(cu_seqlens, "__cuda_array_interface__"):
        return cu_seqlens
    boundaries = adopt("cu_seqlens", cu_seqlens)
    if isinstance(boundaries, np.ndarray):
        shape = x.shape if hasattr(x, "shape") else np.shape(x)
        if boundaries.ndim == 1 and boundaries.size and boundaries.dtype.kind in "iu" and len(shape) > 1:
            check_boundaries(boundaries, shape[1])
    return boundaries


def packing(program: Program, batch: int, length: int, cu_seqlens: View | None) -> Packing:
    if cu_seqlens is None:
        return Packing(0, 0, 0, batch, length)
    if cu_seqlens.dtype not in (dtypes.INT32, dtypes.INT64):
        cu_seqlens = copies.contiguous(program, cu_seqlens, dtypes.INT64)
    address: Any = cu_seqlens
    return Packing(address, cu_seqlens.strides[0], cu_seqlens.dtype == dtypes.INT64, cu_seqlens.size - 1, length)


def widened(dtype: DType, *arrays: Values | None) -> list[Any]:
    """The arrays in the type that results of `dtype` are computed in. None stays None."""
    return [None if array is None else np.asarray(array).astype(dtypes.computed_as(dtype)) for array in arrays]


def starting_state(initial_state: Values | None, y: Values, row: Shape, cu_seqlens: Values | None) -> Values:
    """A copy of the initial state in the dtype of `y`, or zeros."""
    if initial_state is not None:
        return np.array(initial_state, y.dtype)
    return np.zeros((len(y) if cu_seqlens is None else len(cu_seqlens) - 1, *row), y.dtype)


def spans_of(cu_seqlens: Values | None, length: int) -> list[tuple[slice, int, int]]:
    """The rows of the state that run together, with their first token and the end of their tokens."""
    if cu_seqlens is None:
        return [(slice(None), 0, length)]
    check_boundaries(cu_seqlens, length)
    return [(slice(i, i + 1), start, end) for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))]


def run_steps(
    step: Callable[..., Values],
    y: Values,
    states: Sequence[Values],
    inputs: Sequence[Values | None],
    cu_seqlens: Values | None,
) -> None:
    """Fill `y`, one token at a time, with `step(*states, *inputs at that token)`, which updates the states in place.

    `y` and the inputs are (B, T, ...). `step` sees them without T, and a packed sequence as a batch of one.
    """
    for rows, start, end in spans_of(cu_seqlens, y.shape[1]):
        own = [state[rows] for state in states]
        for t in range(start, end):
            y[:, t] = step(*own, *(None if x is None else x[:, t] for x in inputs))
