"""What every sequence op shares on the host: its state, packed sequences, and the loop of its definition.

An op's last operand is `cu_seqlens`, and one of its settings is `return_state`. Tokens after the last border are
padding: they enter no state, and their results and gradients are zeros.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import Lengths, second_result_if
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.runtime.strides import Shape

if TYPE_CHECKING:
    import numbakern.scans.padding

Values = NDArray[Any]


PADDING_BLOCKS, PADDING_THREADS = 512, 128
"""Only a grid's first blocks check `cu_seqlens` and zero the padding."""
MOST_PADDED = 10
"""Arrays in one `record_padding`."""

_VARLEN_PADDING = KernelRef("varlen_padding", lambda: numbakern.scans.padding.build)


class Faults(NamedTuple):
    """What can be wrong with an entry of `cu_seqlens`. If they are 0, a kernel neither checks nor pads."""

    start: Address = 0
    order: Address = 0
    end: Address = 0


_MESSAGES: Any = Faults._make(
    (
        "cu_seqlens starts with {value}; expected 0",
        "cu_seqlens holds {value} after {limit}; expected it never to fall",
        "cu_seqlens holds {value}; expected at most the {limit} tokens",
    )
)


class Rows(NamedTuple):
    """An array as `planes` of a row of `nbytes` for each token."""

    address: Address = 0
    nbytes: I64 = 0
    planes: I32 = 0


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
    faults: Faults = Faults()
    result: Rows = Rows()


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


WITH_STATE = second_result_if("return_state")
"""The same structure, for an op's declaration."""


def result_shapes(y: Lengths, cu_seqlens: Lengths | None, *rows: Lengths) -> list[Lengths]:
    """For a shape rule: the shape of `y`, then that of each part of the state, from its shape for one sequence."""
    count = y[0] if cu_seqlens is None else cu_seqlens[0] - 1
    return [y, *((count, *row) for row in rows)]


def split_result(result: Any, return_state: bool) -> tuple[View, Any]:
    """The reverse of `with_state`. The state is None if it is not wanted."""
    return result if return_state else (result, None)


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
            _check_boundaries(name, others[-1].astype(np.int64), x.shape[1])

    return Op(name, operands, check, reference, lower, check_values=check_values, sees_shapes=True)


def _check_boundaries(op: str, boundaries: Values, tokens: int) -> None:
    if boundaries[0]:
        raise ValueError(f"{op}: {_MESSAGES.start.format(value=boundaries[0])}")
    for index in np.flatnonzero((boundaries[1:] < boundaries[:-1]) | (boundaries[1:] > tokens))[:1]:
        before, value = boundaries[index : index + 2]
        message, limit = (_MESSAGES.order, before) if value < before else (_MESSAGES.end, tokens)
        raise ValueError(f"{op}: {message.format(value=value, limit=limit)}")


def packing(program: Program, batch: int, length: int, cu_seqlens: View | None, y: View | None = None) -> Packing:
    """`y` is the result whose padding `spans.check_and_pad` zeroes."""
    if cu_seqlens is None:
        return Packing(0, 0, 0, batch, length)
    if cu_seqlens.dtype not in (dtypes.INT32, dtypes.INT64):
        cu_seqlens = copies.contiguous(program, cu_seqlens, dtypes.INT64)
    address: Any = cu_seqlens
    faults = Faults._make(program.fault(ValueError, message) for message in _MESSAGES)
    wide = cu_seqlens.dtype == dtypes.INT64
    return Packing(address, cu_seqlens.strides[0], wide, cu_seqlens.size - 1, length, faults, rows_of(y))


def rows_of(view: View | None) -> Rows:
    """Of a (planes, T, ...) array that is contiguous, but for any alignment of its last axis."""
    if view is None or not view.size:
        return Rows()
    address: Any = view
    extent = view.itemsize + sum((n - 1) * step for n, step in zip(view.shape[2:], view.strides[2:], strict=True))
    return Rows(address, view.strides[1] if view.shape[1] > 1 else extent, view.shape[0])


def record_padding(program: Program, sequences: Packing, *views: View | None) -> None:
    """Check any `cu_seqlens`, and zero the padding of `views`, in a launch of its own."""
    if is_packed(sequences):
        arrays = [rows_of(view) for view in views if view is not None]
        most = max([sequences.sequences + 1, *(sequences.length * rows.nbytes // VECTOR_BYTES for rows in arrays)])
        program.launch(
            _VARLEN_PADDING,
            None,
            (sequences, (*arrays, *[Rows()] * (MOST_PADDED - len(arrays)))),
            grid=min(ceil_div(most, PADDING_THREADS), PADDING_BLOCKS),
            block=PADDING_THREADS,
        )


def is_packed(sequences: Packing) -> bool:
    return isinstance(sequences.boundaries, View)


def unpadded(cu_seqlens: Values | None, *arrays: Values | None) -> list[Any]:
    """The (B, T, ...) arrays without the tokens after the last border. None stays None."""
    return [x if x is None or cu_seqlens is None else x[:, : cu_seqlens[-1]] for x in arrays]


def padded(x: Values, length: int) -> Values:
    """The reverse of `unpadded`, with zeros."""
    return x if x.shape[1] == length else np.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])


def zero_padding(y: Values, cu_seqlens: Values | None) -> Values:
    return padded(unpadded(cu_seqlens, y)[0], y.shape[1])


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
    y[...] = 0
    for rows, start, end in spans_of(cu_seqlens, y.shape[1]):
        own = [state[rows] for state in states]
        for t in range(start, end):
            y[:, t] = step(*own, *(None if x is None else x[:, t] for x in inputs))
