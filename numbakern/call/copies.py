"""Planning strided copies, casts and fills, for `Array` and for ops that must repack an operand."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.host_tiles import write_by_tiles
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, Spec, View
from numbakern.compiler.parameters import I64, Arguments, Tensor, as_scalar
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.strides import Shape

if TYPE_CHECKING:
    import numbakern.call.copy_rows
    import numbakern.call.copy_transposed

THREADS = 256
_SHORTEST_TRANSPOSED = 16
_LINE_BYTES = 128
"""Long rows are repacked onto cache lines, so that a tile of them touches no more lines than it must."""
_SMALL_BYTES = 256 << 10
"""A copy of no more than this takes less time than its launch, even with no vectors."""
_MAX_BATCH = 8
_NO_CONSTANT = as_scalar(b"")

_COPY_ROWS = KernelRef("copy_rows", lambda: numbakern.call.copy_rows.build)
_COPY_TRANSPOSED = KernelRef("copy_transposed", lambda: numbakern.call.copy_transposed.build)


@dataclass(frozen=True)
class RowsConfig:
    source: DType
    target: DType
    rank: int
    """The number of axes before the last."""
    vec_size: int
    """The elements that each thread moves."""
    vector_load: bool
    vector_store: bool
    constant: bool = False
    """Whether the source is one value, passed as an argument."""
    batch: int = 1
    """The copies that a launch has arguments for."""


@functools.cache
def copy_params(rank: int) -> Any:
    """The struct that describes one copy to `copy_rows`, for `rank` axes before the last."""
    axes, ndim = ("q",) * rank, rank + 1

    class CopyParams(NamedTuple):
        dst: Annotated[Tensor, ndim]
        src: Annotated[Tensor, ndim]
        shape: Annotated[tuple[int, ...], axes]
        width: I64
        vectors_per_row: I64
        num_vectors: I64

    return CopyParams


class _Rows(NamedTuple):
    """One copy, ready for its launch."""

    config: RowsConfig
    params: Any


@dataclass(frozen=True)
class TransposeConfig:
    source: DType
    target: DType
    rank: int
    """The number of axes before the last two."""

    @property
    def tile(self) -> int:
        return 64 if self.source.itemsize <= 4 else 32

    @property
    def pitch(self) -> int:
        """The bytes in a row of the tile. An odd number of banks, or of elements, avoids bank conflicts."""
        return self.tile * self.source.itemsize + max(self.source.itemsize, 4)


def copy(program: Program, target: View, source: View) -> None:
    """Record `target[...] = source`, for views of one shape that do not overlap."""
    assert target.shape == source.shape
    if not target.size:
        return
    target, source = _simplified(target, source)
    # An axis along which the source is contiguous, though the target is not.
    crossing = [axis for axis in range(source.ndim - 1) if abs(source.strides[axis]) == source.itemsize]
    if crossing and abs(source.strides[-1]) > source.itemsize:
        moved = target.moveaxis(crossing[0], -2), source.moveaxis(crossing[0], -2)
        if min(moved[0].shape[-2:]) >= _SHORTEST_TRANSPOSED:
            _transpose(program, *moved)
            return
    vec_size = VECTOR_BYTES // target.itemsize
    if target.dtype == source.dtype and target.vectorizable(vec_size) and source.vectorizable(vec_size):
        target, source = (view.view(dtypes.COMPLEX128) for view in (target, source))  # one kernel for every dtype
    _launch_rows(program, [_rows(target, source)])


def copy_all(program: Program, pairs: Iterable[tuple[View, View]]) -> None:
    """`copy` for each target and source. Small copies do without vectors, so that they can share a launch."""
    small: dict[RowsConfig, list[_Rows]] = {}
    for target, source in pairs:
        if target.nbytes > _SMALL_BYTES:
            copy(program, target, source)
        elif target.size:
            rows = _rows(*_simplified(target, source), vectors=False)
            small.setdefault(rows.config, []).append(rows)
    for alike in small.values():
        for first in range(0, len(alike), _MAX_BATCH):
            _launch_rows(program, alike[first : first + _MAX_BATCH])


def fill(program: Program, target: View, value: float = 0) -> None:
    """Record `target[...] = value`."""
    fill_with(program, target, as_scalar(np.asarray(value, target.dtype).tobytes()))


def fill_with(program: Program, target: View, scalar: tuple[Any, Any]) -> None:
    """Record a fill with the two int64 of a kernel's `Scalar`."""
    if target.size:
        _launch_rows(program, [_rows(*_simplified(target, target), constant=True)], scalar)


def contiguous(program: Program, view: View, dtype: DType | None = None) -> View:
    """`view` if it is C-contiguous, aligned and of `dtype` already, or else such a copy in scratch memory."""
    dtype = view.dtype if dtype is None else dtype
    if view.contiguous and view.offset % VECTOR_BYTES == 0 and view.dtype == dtype:
        return view
    packed = program.scratch(view.shape, dtype)
    copy(program, packed, view)
    return packed


def reshape(program: Program, view: View, *shape: int) -> View:
    """`view` in another shape, through a copy only if its strides need one."""
    return view.try_reshape(*shape) or contiguous(program, view).reshape(*shape)


def repack(program: Program, view: View, dtype: DType | None = None, *, zero_padding: bool = False) -> View:
    """A copy whose rows are contiguous and start on 16 bytes. Axes before the last two that repeat stay repeats.

    With `zero_padding`, the last axis is lengthened with zeros to a whole number of 16-byte vectors.
    """
    dtype = view.dtype if dtype is None else dtype
    source = view.restride((*view.distinct().shape[:-2], *view.shape[-2:]), view.strides)
    width = view.shape[-1]
    alignment = _LINE_BYTES if width * dtype.itemsize >= 8 * _LINE_BYTES else VECTOR_BYTES
    packed = program.scratch((*source.shape[:-1], round_up(width, alignment // dtype.itemsize)), dtype)
    packed = packed[..., : round_up(width, VECTOR_BYTES // dtype.itemsize)]
    copy(program, packed[..., :width], source)
    if zero_padding:
        fill(program, packed[..., width:])
    else:
        packed = packed[..., :width]
    return packed.broadcast_to((*view.shape[:-1], packed.shape[-1]))


def _simplified(target: View, source: View) -> tuple[View, View]:
    """The same copy over the fewest axes, at least one, in the order of the target's memory. Bits are only moved."""
    if target.dtype == source.dtype:
        target, source = (view.view(dtypes.bits_of(view.dtype)) for view in (target, source))
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, source = target.transpose(order), source.transpose(order)
    shape, (first, second) = arithmetic.merged(target.shape, target.strides, source.strides)
    if not shape:
        return target.reshape(1), source.reshape(1)
    return target.restride(shape, first), source.restride(shape, second)


def _outer(extents: Shape, filler: int) -> Shape:
    """Leading axes, padded to a rank of 1 or 3 so that few kernels are compiled."""
    return (filler,) * ((1 if len(extents) <= 1 else 3) - len(extents)) + extents


def _tensor(view: View, inner_axes: int) -> Tensor:
    return Tensor(view.address, _outer(view.strides[:-inner_axes], 0) + view.strides[-inner_axes:])


def _rows(target: View, source: View, *, constant: bool = False, vectors: bool = True) -> _Rows:
    vec_size = VECTOR_BYTES // max(target.itemsize, source.itemsize)

    def aligned(view: View) -> bool:
        return vectors and vec_size > 1 and view.unit_stride() and view.row_alignment() >= vec_size * view.itemsize

    shape, vector_store = _outer(target.shape[:-1], 1), aligned(target)
    vector_load = vector_store and aligned(source) and not constant
    config = RowsConfig(source.dtype, target.dtype, len(shape), vec_size, vector_load, vector_store, constant)
    per_row = ceil_div(target.shape[-1], vec_size)
    params = copy_params(len(shape))(
        dst=_tensor(target, 1),
        src=_tensor(source, 1),
        shape=shape,
        width=target.shape[-1],
        vectors_per_row=per_row,
        num_vectors=per_row * math.prod(shape),
    )
    return _Rows(config, params)


def _launch_rows(program: Program, alike: Sequence[_Rows], scalar: tuple[Any, Any] = _NO_CONSTANT) -> None:
    config = replace(alike[0].config, batch=next_power_of_two(len(alike)))
    arguments = Arguments(copies=tuple(alike[i % len(alike)].params for i in range(config.batch)), value=scalar)
    grid = ceil_div(max(rows.params.num_vectors for rows in alike), THREADS), len(alike)
    program.launch(_COPY_ROWS, config, arguments, grid=grid, block=THREADS)


def _transpose(program: Program, target: View, source: View) -> None:
    shape, (rows, columns) = _outer(target.shape[:-2], 1), target.shape[-2:]
    config = TransposeConfig(source.dtype, target.dtype, len(shape))
    grid = math.prod(shape) * ceil_div(rows, config.tile) * ceil_div(columns, config.tile)
    arguments = Arguments(dst=_tensor(target, 2), src=_tensor(source, 2), shape=shape, rows=rows, columns=columns)
    program.launch(_COPY_TRANSPOSED, config, arguments, grid=grid, block=THREADS, shared=config.tile * config.pitch)


def native(view: View) -> View:
    """The view as an op's checks see it, whatever its byte order."""
    if view.dtype.isnative:
        return view
    return View(view.slot, view.shape, view.strides, view.dtype.newbyteorder("="), view.offset)


def usable(program: Program, view: View) -> View:
    """`view` if its elements are aligned and in native byte order, as kernels assume, or else such a copy."""
    strides = (stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1)
    if view.dtype.isnative and math.gcd(view.offset, *strides) % view.itemsize == 0:
        return view
    packed = program.scratch(view.shape, native(view).dtype)
    copy(program, _as_bytes(packed), _as_bytes(view))
    return packed


def restore(program: Program, view: View, packed: View) -> None:
    """Write back the copy that `usable` made."""
    copy(program, _as_bytes(view), _as_bytes(packed))


def _as_bytes(view: View) -> View:
    """With two more axes: the parts of a complex number, and each part's bytes from the least significant."""
    parts = 2 if view.dtype.kind == "c" else 1
    size = view.itemsize // parts
    raw = View(view.slot, (*view.shape, parts, size), (*view.strides, size, 1), dtypes.UINT8, view.offset)
    return raw if view.dtype.isnative else raw[..., ::-1]


def check_cast(x: View, dtype: DType) -> Spec:
    if x.dtype != dtype:
        dtypes.require_dtype("the array", x.dtype, dtypes.NUMBERS)
        dtypes.require_dtype("the result", dtype, dtypes.NUMBERS)
    return Spec(x.shape, dtype)


def check_assignment(destination: View, value: View) -> None:
    check_cast(value.broadcast_to(destination.shape, "value"), destination.dtype)


def assign_on_host(destination: NDArray[Any], value: NDArray[Any]) -> None:
    """`destination[...] = value`. A cast drops an imaginary part, without NumPy's warning."""
    value = value.real if value.dtype.kind == "c" and destination.dtype.kind not in "bc" else value
    write_by_tiles(functools.partial(np.copyto, casting="unsafe"), destination, [value])


def cast_on_host(x: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """NumPy's `astype`, to a C-contiguous array."""
    result = np.empty(x.shape, dtype)
    assign_on_host(result, x)
    return result
