"""`take`, `take_along_axis`, and indexing with arrays of integers."""

from collections.abc import Sequence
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
from numbakern.runtime.array import Array, register
from numbakern.runtime.importing import Operand, adopt
from numbakern.runtime.strides import Shape

if TYPE_CHECKING:
    import numbakern.arrays.gather_kernels

_BUILDER = KernelRef("gather", lambda: numbakern.arrays.gather_kernels.build)
_OUT_OF_RANGE = "indices holds {value}, which is out of bounds for an axis with size {limit}"


class OutOfRangeError(IndexError, ValueError):
    """An index outside its axis. It is what NumPy raises, and what our other checks do."""


class _Step(NamedTuple):
    """Indices that broadcast to the result, and the axis of the source that they move along."""

    indices: View
    length: int
    stride: int


@declare(lambda x, indices, *, axis: indices if axis is None else with_axis(x, axis, *indices))
def take(
    x: Any, indices: Any, axis: int | None = None, *, fill_value: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`np.take`: `axis` of `x` is replaced by the axes of `indices`. With no axis, `x` is flattened.

    Negative indices count from the end. An index that is out of range gives `fill_value`, or with none an `IndexError`.
    If `indices` is on the GPU, that is raised at the next wait.
    """
    x, indices, axis = adopt("x", x), _as_indices(indices), as_axis_or_none(axis)
    axis = None if axis is None else normalize_axis_index(axis, len(x.shape))
    lengths = (x.size if axis is None else x.shape[axis],)
    if isinstance(indices, np.ndarray) and not indices.ndim and fill_value is None:
        # One index needs no transfer, so a graph can hold it.
        _check_range(None, indices, lengths=lengths)
        index = int(indices) % lengths[0]
        key = np.unravel_index(index, x.shape) if axis is None else (*(slice(None),) * axis, index)
        return CAST(x[(*key, ...)], dtype=dtypes.as_dtype("x", x.dtype), out=out, stream=stream)
    settings = (("axes", None if axis is None else (axis,)), ("place", axis or 0), ("lengths", lengths))
    return _apply(_TAKE, (x, indices), settings, fill_value, out, stream)


@declare(lambda x, indices, *, axis: indices if axis is None else broadcast(with_axis(x, axis, 1), indices))
def take_along_axis(
    x: Any, indices: Any, axis: int | None = -1, *, fill_value: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`np.take_along_axis`: each lane of `x` along `axis` is indexed by its own lane of `indices`.

    The two have the same number of axes, and their other axes broadcast. Indices are treated as in `take`.
    """
    x, indices, axis = adopt("x", x), _as_indices(indices), as_axis_or_none(axis)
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
    x = operands[0]
    if fill_value is not None:
        fill = _packed_fill(fill_value, dtypes.as_dtype("x", x.dtype))
        return op.apply(operands, (*settings, ("fills", True)), out, stream, fill)
    result = op.apply(operands, settings, out, stream)
    if 0 in x.shape and all(indices.size for indices in operands[1:]):  # an empty result launches no kernel
        for indices, length in zip(operands[1:], dict(settings)["lengths"], strict=True):
            if isinstance(indices, Array):
                _CHECK(indices, stream=stream, length=length)
    return result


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


def _as_indices(value: Any) -> Operand:
    if type(value) is Array and value.dtype.kind in "iu":
        return value
    indices = adopt("indices", value)
    if isinstance(value, list | tuple) and not indices.size:
        return np.empty(indices.shape, np.int64)
    dtypes.require_dtype("indices", dtypes.as_dtype("indices", indices.dtype), dtypes.INTEGERS)
    return indices


def _check_range(x: Any, *indices: Operand, lengths: Shape, fills: bool = False, **_: Any) -> None:
    """Check the indices that are on the host. As in NumPy, none is used if one of the arrays is empty."""
    if fills or not all(array.size for array in indices):
        return
    for array, length in zip(indices, lengths, strict=True):
        for index in () if isinstance(array, Array) else (int(array.min()), int(array.max())):
            if not -length <= index < length:
                raise OutOfRangeError(_OUT_OF_RANGE.format(value=index, limit=length))


def _padded_with_fill(x: NDArray[Any], indices: NDArray[Any], axis: int, scalars: Sequence[int]) -> tuple[Any, Any]:
    """`x` with the fill value after the end of `axis`, and indices that lead there wherever they were out of range."""
    length, fill = x.shape[axis], np.full(with_axis(x.shape, axis, 1), unpack_scalar(scalars, x.dtype), x.dtype)
    inside = (indices >= -length) & (indices < length)
    return np.concatenate([x, fill], axis), np.where(inside, indices.astype(np.int64) % max(length, 1), length)


def _step_operands(program: Program, step: _Step, fill: DType | None = None) -> list[View | Constant]:
    """The arguments of `gather_kernels.advance` after the offset."""
    if fill is None:
        # The status word holds an int64, at which a larger uint64 stops.
        beyond = " or more" * (step.indices.dtype == np.uint64)
        message = _OUT_OF_RANGE.replace("{value}", "{value}" + beyond)
        otherwise = Constant(dtypes.INT64, program.fault(OutOfRangeError, message))
    else:
        otherwise = Constant(fill, program.scalar(0), program.scalar(1))
    return [step.indices, Constant(dtypes.INT64, step.length), Constant(dtypes.INT64, step.stride), otherwise]


def _advance(program: Program, offsets: View, previous: View | Constant, step: _Step) -> None:
    operands = [previous, *_step_operands(program, step)]
    record_elementwise(program, _BUILDER, "advance", [offsets], operands, [each.dtype for each in operands])


def _record(program: Program, result: View, base: View, steps: list[_Step], fills: bool) -> None:
    """Each element comes from the same place in `base`, moved along by every step. Only a lone step `fills`."""
    base = base.broadcast_to(result.shape)
    steps = [step._replace(indices=step.indices.broadcast_to(result.shape)) for step in steps]
    whole = VECTOR_BYTES // result.itemsize
    rows = result.ndim and all(not step.indices.strides[-1] and step.stride % VECTOR_BYTES == 0 for step in steps)
    unit = dtypes.bits_of(result.dtype)
    if rows and base.vectorizable(whole):  # whole rows move, 16 bytes at a time, with one kernel for every dtype
        unit = dtypes.COMPLEX128
        steps = [step._replace(indices=step.indices[..., :1]) for step in steps]
    result, base = result.view(unit), base.view(unit)

    offsets: View | Constant = Constant(dtypes.INT64, 0)
    for number, step in enumerate(steps[:-1], 1):
        shape = np.broadcast_shapes(*(each.indices.distinct().shape for each in steps[:number]))
        previous, offsets = offsets, program.scratch(shape, dtypes.INT64)
        _advance(program, offsets, previous, step._replace(indices=step.indices.distinct()))
    operands = [offsets, *_step_operands(program, steps[-1], unit if fills else None)]
    given = [dtypes.INT64, *(each.dtype for each in operands)]
    record_elementwise(program, _BUILDER, "fill" if fills else "read", [result], [Addresses(base), *operands], given)


def _check_take(x: View, *indices: View, axes: Shape | None, place: int, **_: Any) -> Spec:
    """The indices' axes stand at `place` among those of `x` that are not in `axes`."""
    chosen = broadcast_shape({f"index array {number}": view.shape for number, view in enumerate(indices)})
    kept = () if axes is None else tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return Spec((*kept[:place], *chosen, *kept[place:]), x.dtype)


def _take_on_host(
    x: NDArray[Any], *indices: NDArray[Any], axes: Shape | None, place: int, scalars: Sequence[int] = (), **_: Any
) -> Any:
    front = x.reshape(-1) if axes is None else np.moveaxis(x, axes, range(len(axes)))
    if scalars:
        front, chosen = _padded_with_fill(front, indices[0], 0, scalars)
        indices = (chosen,)
    count = max(array.ndim for array in indices)
    key: Any = (*indices, ...)
    return np.moveaxis(front[key], range(count), range(place, place + count))


def _lower_take(
    program: Program,
    result: View,
    x: View,
    *indices: View,
    axes: Shape | None,
    place: int,
    fills: bool = False,
    **_: Any,
) -> None:
    if axes is None:
        x, axes = copies.reshape(program, x, x.size), (0,)
    kept = tuple(stride for axis, stride in enumerate(x.strides) if axis not in axes)
    base = x.restride(result.shape, (*kept[:place], *(0,) * (result.ndim - len(kept)), *kept[place:]))
    padding = (..., *(None,) * (len(kept) - place))
    steps = [_Step(view[padding], x.shape[axis], x.strides[axis]) for view, axis in zip(indices, axes, strict=True)]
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
    if scalars:
        x, indices = _padded_with_fill(x, indices, axis, scalars)
    return np.take_along_axis(x, indices, axis)


def _lower_along(
    program: Program, result: View, x: View, indices: View, axis: int, fills: bool = False, **_: Any
) -> None:
    base = x.restride(with_axis(x.shape, axis, 1), x.strides)
    _record(program, result, base, [_Step(indices, x.shape[axis], x.strides[axis])], fills)


_CHECKED: dict[str, Any] = {"check_values": _check_range, "sees_shapes": True}
_TAKE = Op("take", ("x", "indices"), _check_take, _take_on_host, _lower_take, **_CHECKED)
_TAKE_ALONG = Op("take_along_axis", ("x", "indices"), _check_along, _take_along_on_host, _lower_along, **_CHECKED)
_CHECK = Op(
    "take",
    ("indices",),
    lambda indices, length: Spec(indices.shape, dtypes.INT64),
    lambda indices, length: np.zeros(indices.shape, np.int64),
    lambda program, zeros, indices, length: _advance(
        program, zeros, Constant(zeros.dtype, 0), _Step(indices, length, 0)
    ),
)
"""It only reports indices on the device that are out of range. Its result is their offsets at a stride of 0."""


def _read_item(item: Any) -> Any:
    """An item of an index as a basic one, an array of integers, or a mask on the host."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = adopt("the index", item)
    if array.dtype != dtypes.BOOL:
        array = _as_indices(item if isinstance(item, list | tuple) else array)
        return int(array) if isinstance(array, np.ndarray) and not array.ndim else array
    if isinstance(array, Array) or not array.ndim:
        raise TypeError(
            f"the index is {item!r}; expected integers, or a mask in a NumPy array. "
            "A mask on the GPU would make the result's shape depend on data there: use nk.where."
        )
    return array


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == dtypes.BOOL


def _gather(self: Array, key: Sequence[Any]) -> Array:
    """NumPy's advanced indexing: the basic items make a view, and the arrays then index its axes."""
    if len(key) == 1 and type(key[0]) is Array and key[0].dtype.kind == "i" and self.shape:  # the usual call
        return _apply(_TAKE, (self, key[0]), (("axes", (0,)), ("place", 0), ("lengths", self.shape[:1])))
    items = [_read_item(item) for item in key]
    widths = [item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis) for item in items]
    basic: list[Any] = []
    indices: list[Operand] = []
    axes: list[int] = []
    masks: list[tuple[int, Shape]] = []
    advanced: list[tuple[int, int]] = []  # for each array and integer, its number and its place in the view
    axis = 0
    for number, (item, width) in enumerate(zip(items, widths, strict=True)):
        if isinstance(item, int | np.ndarray | Array):
            advanced.append((number, axis))
        if isinstance(item, np.ndarray | Array):
            masks += [(axis, item.shape)] * _is_mask(item)
            indices += np.nonzero(item) if _is_mask(item) else [item]
            axes += range(axis, axis + width)
            basic += [slice(None)] * width
            axis += width
        else:
            basic.append(item)
            axis += self.ndim - sum(widths) if item is Ellipsis else not isinstance(item, int)
    view = self[tuple(basic)]
    for start, shape in masks:
        if (covered := view.shape[start : start + len(shape)]) != shape:
            raise IndexError(f"a mask has shape {shape}; expected {covered}")
    if not indices:
        return view.copy()
    # Arrays that stand together keep their place. If anything parts them, their axes come first.
    together = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    lengths = tuple(view.shape[axis] for axis in axes)
    settings = (("axes", tuple(axes)), ("place", advanced[0][1] if together else 0), ("lengths", lengths))
    return _apply(_TAKE, (view, *indices), settings)


register(_gather=_gather, take=take)
implements(np.take, take)
implements(np.take_along_axis, take_along_axis)
