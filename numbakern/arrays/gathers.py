"""`take` and `take_along_axis`, and the checked arithmetic on indices that scatters share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from numbakern.arrays.protocols import implements
from numbakern.base import dtypes
from numbakern.base.axes import as_axis_or_none
from numbakern.base.dtypes import DType
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.declaration import broadcast, declare, with_axis
from numbakern.call.definition import Settings
from numbakern.call.op import CAST, Op
from numbakern.call.program import Program
from numbakern.call.runtime_scalars import pack_scalar, unpack_scalar
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.inline.engine import broadcast_shape
from numbakern.inline.plans import Addresses, Constant, record_elementwise
from numbakern.inline.scalars import is_scalar
from numbakern.runtime.array import Array
from numbakern.runtime.importing import Operand, adopt
from numbakern.runtime.strides import Shape

if TYPE_CHECKING:
    import numbakern.arrays.gather_kernels

_BUILDER = KernelRef("gather", lambda: numbakern.arrays.gather_kernels.build)
OUT_OF_RANGE = "indices holds {value}, which is out of bounds for an axis with size {limit}"
CONTAINERS: dict[type, Callable[..., Any]] = {}
"""The `take` of each class that holds arrays."""


class OutOfRangeError(IndexError, ValueError):
    """An index outside its axis. It is what NumPy raises, and what our other checks do."""


class Step(NamedTuple):
    """Indices that broadcast to the result, and the axis of the source that they move along."""

    indices: View
    length: int
    stride: int
    refusal: tuple[type[Exception], str] | None = None
    """For indices that do not count from the end: the error for one that is out of range."""


@declare(lambda x, indices, *, axis: indices if axis is None else with_axis(x, axis, *indices))
def take(
    x: Any, indices: Any, axis: int | None = None, *, fill_value: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`np.take`: `axis` of `x` is replaced by the axes of `indices`. With no axis, `x` is flattened.

    Negative indices count from the end. An index that is out of range gives `fill_value`, or with none an `IndexError`.
    If `indices` is on the GPU, that is raised at the next wait. Of a `QuantizedArray` it gives rows, as float32.

    >>> nk.take(np.array([10, 20, 30]), [2, -3, 7], fill_value=0)
    array([30, 10,  0])
    """
    if type(x) in CONTAINERS:
        return CONTAINERS[type(x)](x, indices, as_axis_or_none(axis), fill_value, out, stream)
    x, indices, axis = adopt("x", x), as_indices(indices), as_axis_or_none(axis)
    axis = None if axis is None else normalize_axis_index(axis, len(x.shape))
    lengths = (x.size if axis is None else x.shape[axis],)
    if isinstance(indices, np.ndarray) and not indices.ndim and fill_value is None:
        # One index needs no transfer, so a graph can hold it.
        check_range(None, indices, lengths=lengths)
        index = int(indices) % lengths[0]
        key = np.unravel_index(index, x.shape) if axis is None else (*(slice(None),) * axis, index)
        return CAST(x[(*key, ...)], dtype=dtypes.as_dtype("x", x.dtype), out=out, stream=stream)
    return _apply(_TAKE, (x, indices), (("axis", axis), ("lengths", lengths)), fill_value, out, stream)


def gather(x: Array, axis: int, *indices: Operand) -> Array:
    """`x[:, ..., :, *indices]`, with the first of `indices` on `axis`."""
    return _apply(_TAKE, (x, *indices), (("axis", axis), ("lengths", x.shape[axis : axis + len(indices)])))


@declare(lambda x, indices, *, axis: indices if axis is None else broadcast(with_axis(x, axis, 1), indices))
def take_along_axis(
    x: Any, indices: Any, axis: int | None = -1, *, fill_value: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`np.take_along_axis`: each lane of `x` along `axis` is indexed by its own lane of `indices`.

    The two have the same number of axes, and their other axes broadcast. Indices are treated as in `take`.

    >>> nk.take_along_axis(np.array([[1, 2], [3, 4]]), np.array([[1], [0]])).tolist()
    [[2], [3]]
    """
    x, indices, axis = adopt("x", x), as_indices(indices), as_axis_or_none(axis)
    if len(indices.shape) != (expected := 1 if axis is None else len(x.shape)):
        raise ValueError(f"indices has shape {indices.shape}; expected {expected} axes")
    if axis is None:
        return take(x, indices, fill_value=fill_value, out=out, stream=stream)
    axis = normalize_axis_index(axis, expected)
    return _apply(_TAKE_ALONG, (x, indices), (("axis", axis), ("lengths", (x.shape[axis],))), fill_value, out, stream)


def _apply(
    op: Op, operands: Sequence[Operand], settings: Settings, fill_value: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Call a gather on `x` and its index arrays."""
    if fill_value is not None:
        fill = _packed_fill(fill_value, dtypes.as_dtype("x", operands[0].dtype))
        return op.apply(operands, (*settings, ("fills", True)), out, stream, fill)
    return op.apply(operands, settings, out, stream)


def _packed_fill(value: Any, dtype: DType) -> tuple[int, ...]:
    """`fill_value` repeated through two int64, so that it also fills a whole vector."""
    if not is_scalar(value):
        raise TypeError(f"fill_value is {type(value).__name__}; expected a number or None")
    number = np.asarray(value).item()
    if isinstance(number, complex) and dtype.kind != "c":
        raise TypeError(f"fill_value is {value!r}; expected a real number, as x has dtype {dtype}")
    if dtype.kind in "biu" and (number % 1 != 0 or (dtype.kind == "b" and number not in (0, 1))):
        raise ValueError(f"fill_value is {value!r}; expected a number that fits {dtype}")
    element = unpack_scalar(pack_scalar("fill_value", number, dtype), dtype)
    return tuple(np.full(VECTOR_BYTES // dtype.itemsize, element, dtype).view(np.int64).tolist())


def as_indices(value: Any, name: str = "indices") -> Operand:
    if type(value) is Array and value.dtype.kind in "iu":
        return value
    indices = adopt(name, value)
    if isinstance(value, list | tuple) and not indices.size:
        return np.empty(indices.shape, np.int64)
    dtypes.require_dtype(name, dtypes.as_dtype(name, indices.dtype), dtypes.INTEGERS)
    return indices


def check_range(x: Any, *indices: Operand, lengths: Shape, fills: bool = False, **_: Any) -> None:
    """Check the indices that are on the host. As in NumPy, none is used if one of the arrays is empty."""
    if fills or not all(array.size for array in indices):
        return
    for array, length in zip(indices, lengths, strict=True):
        for index in () if isinstance(array, Array) else (int(array.min()), int(array.max())):
            if not -length <= index < length:
                raise OutOfRangeError(OUT_OF_RANGE.format(value=index, limit=length))


def _filled(x: NDArray[Any], indices: NDArray[Any], axis: int, scalars: Sequence[int], along: bool) -> NDArray[Any]:
    """A gather on the host that gives the fill value wherever an index is out of range."""
    outside = (indices < -x.shape[axis]) | (indices >= x.shape[axis])
    x = x if x.shape[axis] else np.zeros(with_axis(x.shape, axis, 1), x.dtype)
    chosen = np.where(outside, 0, indices)
    result = np.array(np.take_along_axis(x, chosen, axis) if along else _take_on_host(x, chosen, axis=axis), copy=None)
    where = outside if along else outside[(..., *(None,) * (x.ndim - axis - 1))]
    np.copyto(result, unpack_scalar(scalars, x.dtype), where=where)
    return result


def _step_operands(program: Program, step: Step, fill: DType | None = None) -> list[View | Constant]:
    """The arguments of `gather_kernels.advance` after the offset."""
    if fill is None:
        # The status word holds an int64, at which a larger uint64 stops.
        beyond = " or more" * (step.indices.dtype == np.uint64)
        message = OUT_OF_RANGE.replace("{value}", "{value}" + beyond)
        otherwise = Constant(dtypes.INT64, program.fault(*step.refusal or (OutOfRangeError, message)))
    else:
        otherwise = Constant(fill, program.scalar(0), program.scalar(1))
    return [step.indices, Constant(dtypes.INT64, step.length), Constant(dtypes.INT64, step.stride), otherwise]


def _advance(program: Program, offsets: View, previous: View | Constant, step: Step, name: str = "advance") -> None:
    operands = [previous, *_step_operands(program, step)]
    record_elementwise(program, _BUILDER, name, [offsets], operands, [each.dtype for each in operands])


def _offsets(program: Program, steps: Sequence[Step], start: int = 0) -> View | Constant:
    offsets: View | Constant = Constant(dtypes.INT64, start)
    for number, step in enumerate(steps, 1):
        shape = np.broadcast_shapes(*(each.indices.distinct().shape for each in steps[:number]))
        previous, offsets = offsets, program.scratch(shape, dtypes.INT64)
        _advance(program, offsets, previous, step._replace(indices=step.indices.distinct()))
    return offsets


def record_slots(program: Program, slots: View, steps: Sequence[Step], start: int = 0) -> None:
    """`slots = start + sum(index * stride)`, which is not negative, or else -1 where an index is out of range."""
    _advance(program, slots, _offsets(program, steps[:-1], start), steps[-1], "id" if steps[-1].refusal else "slot")


def check_ids(ids: NDArray[Any] | None, count: int, message: str, error: type[Exception] = OutOfRangeError) -> None:
    """Check ids that are on the host. They are indices that do not count from the end."""
    if ids is None or not ids.size:
        return
    if ids.dtype == np.int64 and int(ids.view(np.uint64).max()) < count:  # one pass, as a negative id wraps
        return
    for value in int(ids.min()), int(ids.max()):
        if not 0 <= value < count:
            raise error(message.format(value=value, limit=count))


def record_ids(
    program: Program, slots: View, ids: View, count: int, message: str, error: type[Exception] = OutOfRangeError
) -> None:
    """The same check on the device. `slots` gets the ids, with -1 for those that fail it."""
    record_slots(program, slots, [Step(ids, count, 1, (error, message))])


def refuse(faults: Any, message: str) -> None:
    """Raise a `ValueError` if any of the booleans `faults` is true: for an `Array`, at the next wait."""
    if isinstance(faults, Array):
        _REFUSE(faults.view(np.uint8), message=message)
    elif np.any(faults):
        raise ValueError(message)


def _record(program: Program, result: View, base: View, steps: list[Step], fills: bool) -> None:
    """Each element comes from the same place in `base`, moved along by every step. Only a lone step `fills`."""
    if not result.size:
        if not fills and all(step.indices.size for step in steps):
            _offsets(program, steps)  # only to check the indices
        return
    base = base.broadcast_to(result.shape)
    steps = [step._replace(indices=step.indices.broadcast_to(result.shape)) for step in steps]
    whole = VECTOR_BYTES // result.itemsize
    rows = result.ndim and all(not step.indices.strides[-1] and step.stride % VECTOR_BYTES == 0 for step in steps)
    unit = dtypes.bits_of(result.dtype)
    if rows and base.vectorizable(whole):  # whole rows move, 16 bytes at a time, with one kernel for every dtype
        unit = dtypes.COMPLEX128
        steps = [step._replace(indices=step.indices[..., :1]) for step in steps]
    result, base = result.view(unit), base.view(unit)

    operands = [_offsets(program, steps[:-1]), *_step_operands(program, steps[-1], unit if fills else None)]
    given = [dtypes.INT64, *(each.dtype for each in operands)]
    record_elementwise(program, _BUILDER, "fill" if fills else "read", [result], [Addresses(base), *operands], given)


def _check_take(x: View, *indices: View, axis: int | None, **_: Any) -> Spec:
    """The indices' axes take the place of as many axes of `x`, from `axis` on."""
    chosen = chosen_shape(indices)
    return Spec(chosen if axis is None else (*x.shape[:axis], *chosen, *x.shape[axis + len(indices) :]), x.dtype)


def chosen_shape(indices: Sequence[Any]) -> Shape:
    """The shape that index arrays broadcast to."""
    try:
        return broadcast_shape({f"index array {number}": view.shape for number, view in enumerate(indices)})
    except ValueError as error:
        raise OutOfRangeError(*error.args) from None


def _take_on_host(
    x: NDArray[Any], *indices: NDArray[Any], axis: int | None, scalars: Sequence[int] = (), **_: Any
) -> Any:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    if scalars:
        return _filled(x, indices[0], axis, scalars, along=False)
    if len(indices) == 1 and x.flags.c_contiguous and indices[0].dtype == np.intp:
        return x.take(indices[0], axis)
    key: Any = (*(slice(None),) * axis, *indices, ...)
    return x[key]


def _lower_take(
    program: Program, result: View, x: View, *indices: View, axis: int | None, fills: bool = False, **_: Any
) -> None:
    x, axis = (copies.reshape(program, x, x.size), 0) if axis is None else (x, axis)
    before, after = x.strides[:axis], x.strides[axis + len(indices) :]
    base = x.restride(result.shape, (*before, *(0,) * (result.ndim - axis - len(after)), *after))
    padding = (..., *(None,) * len(after))
    steps = [Step(view[padding], x.shape[each], x.strides[each]) for each, view in enumerate(indices, axis)]
    _record(program, result, base, steps, fills)


def _check_along(x: View, indices: View, axis: int, **_: Any) -> Spec:
    try:
        return Spec(np.broadcast_shapes(with_axis(x.shape, axis, 1), indices.shape), x.dtype)
    except ValueError:
        raise ValueError(
            f"indices has shape {indices.shape}; expected one that broadcasts with {x.shape}, but for axis {axis}"
        ) from None


def _take_along_on_host(
    x: NDArray[Any], indices: NDArray[Any], axis: int, scalars: Sequence[int] = (), **_: Any
) -> Any:
    return _filled(x, indices, axis, scalars, along=True) if scalars else np.take_along_axis(x, indices, axis)


def record_take_along(
    program: Program, result: View, x: View, indices: View, axis: int, fills: bool = False, **_: Any
) -> None:
    base = x.restride(with_axis(x.shape, axis, 1), x.strides)
    _record(program, result, base, [Step(indices, x.shape[axis], x.strides[axis])], fills)


_CHECKED: dict[str, Any] = {"check_values": check_range, "sees_shapes": True, "checks_when_empty": True}
_TAKE = Op("take", ("x", "indices"), _check_take, _take_on_host, _lower_take, **_CHECKED)
_TAKE_ALONG = Op("take_along_axis", ("x", "indices"), _check_along, _take_along_on_host, record_take_along, **_CHECKED)

_REFUSE = Op(
    "",
    ("faults",),
    lambda faults, message: Spec(faults.shape, dtypes.INT32),
    lambda faults, message: faults,
    lambda program, slots, faults, message: record_ids(program, slots, faults, 1, message, ValueError),
    check_values=lambda faults, message: check_ids(faults, 1, message, ValueError),
)

implements(np.take_along_axis, take_along_axis)
