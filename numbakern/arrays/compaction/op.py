"""`x[mask]`, `x[mask] = value` and `nonzero`, and the ops behind `np.place` and `np.putmask`."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays import assigned
from numbakern.arrays.compaction import plans
from numbakern.arrays.compaction.notice import Notice
from numbakern.arrays.compaction.params import TILE
from numbakern.arrays.operators import OPERATOR_KERNEL
from numbakern.base import dtypes, options
from numbakern.base.errors import DeviceError
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.integers import ceil_div
from numbakern.call import copies
from numbakern.call.creation import asarray, empty
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.inline.plans import Constant, record_elementwise
from numbakern.runtime import staging, streams
from numbakern.runtime.array import Array
from numbakern.runtime.importing import Operand
from numbakern.runtime.recording import refused
from numbakern.runtime.strides import Shape

_CHUNK = 1 << 15
_LEAST_GUESSED = 1 << 23
_last_room = FifoCache[Shape, int](64)


def compress(x: Array, mask: Operand) -> Array:
    """`x[mask]`, for a mask of the shape of `x`. It waits for the count."""
    mask = mask if type(mask) is Array else asarray(mask, device=x.device)
    result = _compacted(_COMPRESS, (x, mask))
    return empty(0, x.dtype, device=x.device) if result is None else result


def coordinates(mask: Array) -> Array:
    """The int64 positions of the elements that are not zero, with a row for each axis. It waits for the count."""
    result = _compacted(_POSITIONS, (mask,))
    return empty((mask.ndim, 0), np.int64, device=mask.device) if result is None else result


def nonzero(mask: Operand) -> tuple[Any, ...]:
    return tuple(coordinates(mask)) if isinstance(mask, Array) else mask.nonzero()


def assign_masked(x: Operand, axis: int, mask: Operand, value: Any) -> None:
    """`x[:, ..., :, mask] = value`, where the mask has the shape of the axes from `axis` on. It does not wait."""
    if mask.ndim == x.ndim and np.ndim(value) > 1:
        raise TypeError(f"value has shape {np.shape(value)}; expected at most one axis, as the mask covers the array")
    source, scalars = assigned.read(value, x.dtype, x.ndim - mask.ndim + 1)
    _ASSIGN.apply((x, mask, source), (("axis", axis),), None, None, scalars)


def _compacted(select: Op, operands: tuple[Array, ...]) -> Array | None:
    """Count the mask, the last operand, and `select` into a result with room for that many. None if there are none.

    The GPU would idle while the host reads the count and launches. So for a large mask all the launches come first,
    with the room that the last one of its shape needed. If that guess is wrong, nothing is moved.
    """
    mask = operands[-1]
    if options.current.get().capture is not None:
        raise refused(
            "The number of elements that a mask selects, which sets the result's shape, cannot be read",
            "Keep the shape with np.where, or assign with x[mask] = value.",
        )
    if not mask.size:
        return None
    device = mask._storage.device
    guesses = device.hardware is not None and mask.size >= _LEAST_GUESSED
    if guesses and (guess := _last_room.get(mask.shape)):
        with contextlib.suppress(DeviceError):  # the memory may suffice for the true count
            notice = Notice.take(device)
            result = select.apply(operands, (("room", guess),), None, None, (notice.address,))
            count, expected = notice.wait(result), plans.filling(guess)
            if expected.least <= count <= expected.most:
                return result[..., :count]
            del result
    packed = _PACK.apply_to_one(mask, (), None, None)
    count = int(staging.download(packed[1][-1:], streams.for_call(None))[0])
    room = count if device.hardware is None else plans.room_for(count)
    if guesses:
        _last_room.remember(mask.shape, room)
    return select(*operands, *packed, room=room)[..., :count] if count else None


def _check_pack(mask: View) -> tuple[Spec, Spec]:
    dtypes.require_dtype("the array", mask.dtype, dtypes.NUMBERS)
    return plans.packed_specs(mask)


def _pack_on_host(mask: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    packed = np.packbits(mask.astype(bool, copy=False), bitorder="little")
    packed.resize(ceil_div(mask.size, TILE) * TILE // 8, refcheck=False)
    counts = np.bitwise_count(packed.view(np.uint64)).reshape(-1, TILE // 64).sum(1, np.int64)
    return packed.view(np.uint32), np.cumsum(counts)


def _compress_on_host(x: NDArray[Any], mask: NDArray[Any], *_: Any, room: int) -> NDArray[Any]:
    """Unless nearly all are selected, `x[mask]` mispredicts its branches and a gather is several times as quick."""
    if room > 0.95 * x.size or not (x.flags.c_contiguous and mask.flags.c_contiguous):
        return x[mask]
    result, x, mask, done = np.empty(room, x.dtype), x.reshape(-1), mask.reshape(-1), 0
    for first in range(0, x.size, _CHUNK):
        chosen = x[first : first + _CHUNK].compress(mask[first : first + _CHUNK])
        result[done : done + chosen.size], done = chosen, done + chosen.size
    return result


def _positions_on_host(mask: NDArray[Any], *_: Any, room: int) -> NDArray[Any]:
    flat = np.flatnonzero(mask)
    if mask.ndim == 1:
        return flat[None]
    result = np.empty((mask.ndim, room), np.int64)
    for axis in reversed(range(mask.ndim)):
        np.divmod(flat, mask.shape[axis], out=(flat, result[axis]))
    return result


def _selected_shape(x: Any, mask: Any, value: Any, axis: int) -> Shape:
    """The shape of what is assigned to, with as many entries for the mask as `value` has."""
    after = x.shape[axis + mask.ndim :]
    count = value.shape[-1 - len(after)] if value is not None and value.ndim > len(after) else 1
    return (*x.shape[:axis], count, *after)


def _assign_on_host(x: NDArray[Any], mask: NDArray[Any], value: Any, *, axis: int, scalars: Sequence[int] = ()) -> None:
    count = _selected_shape(x, mask, value, axis)[axis]
    if count != 1 and count != (selected := np.count_nonzero(mask)):
        raise ValueError(plans.MISCOUNTED.format(value=count, limit=selected))
    key: Any = (*(slice(None),) * axis, mask)
    x[key] = assigned.on_host(value, x.dtype, scalars)


def _lower_assign(program: Program, _: None, x: View, mask: View, value: View | None, *, axis: int) -> None:
    shape, unit = _selected_shape(x, mask, value, axis), dtypes.bits_of(x.dtype)
    spread = mask[(..., *(None,) * (len(shape) - axis - 1))].broadcast_to(x.shape)
    source: View | Constant = Constant(unit, program.scalar(0), program.scalar(1))
    if value is not None:
        source = assigned.on_device(program, value, shape, x.dtype).view(unit)
        if shape[axis] != 1:
            plans.record_expand(program, x.view(unit), spread, source, math.prod((*shape[:axis], *shape[axis + 1 :])))
            return
        source = source[(*(slice(None),) * axis, *(None,) * (mask.ndim - 1))]
    _record_where(program, x.view(unit), spread, source)  # a value that all the selected share needs no ranks


def _lower_cycling(program: Program, _: None, x: View, mask: View, values: View, *, by_rank: bool) -> None:
    x, values = (view.view(dtypes.bits_of(x.dtype)) for view in (x, values))
    cycled = copies.reshape(program, values.broadcast_to((ceil_div(x.size, values.size), values.size)), -1)[: x.size]
    if by_rank:
        plans.record_expand(program, x, mask, cycled, 0)
    else:
        _record_where(program, x, mask, cycled.reshape(*x.shape))


def _record_where(program: Program, x: View, mask: View, source: View | Constant) -> None:
    """`x = where(mask, source, x)`."""
    unit = x.dtype
    result = x if x.contiguous and x.offset % VECTOR_BYTES == 0 else program.scratch(x.shape, unit)
    record_elementwise(program, OPERATOR_KERNEL, "where", [result], [mask, source, x], [dtypes.BOOL, unit, unit])
    if result is not x:
        copies.copy(program, x, result)


_PACK = Op("nonzero", ("mask",), _check_pack, _pack_on_host, plans.record_pack)
_COMPRESS = Op(
    "compress",
    ("x", "mask", "packed"),
    lambda x, *_, room: Spec((room,), x.dtype),
    _compress_on_host,
    plans.record_compress,
)
_POSITIONS = Op(
    "nonzero",
    ("mask", "packed"),
    lambda mask, *_, room: Spec((mask.ndim, room), dtypes.INT64),
    _positions_on_host,
    plans.record_positions,
)
_ASSIGN = Op(
    "assign",
    ("x", "mask", "value?"),
    lambda x, mask, value, axis: assigned.check(value, _selected_shape(x, mask, value, axis), x.dtype),
    _assign_on_host,
    _lower_assign,
    updates=("x",),
)
PLACE, PUTMASK = (
    Op(
        function.__name__,
        ("a", "mask", "values"),
        lambda *_: None,
        function,
        partial(_lower_cycling, by_rank=function is np.place),
        updates=("a",),
    )
    for function in (np.place, np.putmask)
)
"""The mask has the shape of `a`. The values have its dtype, and one axis that is not empty."""
