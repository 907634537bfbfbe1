"""Planning a compaction. A mask is packed and counted first, since the result's size must be known to allocate it."""

import math
from typing import TYPE_CHECKING, Any

from numbakern.arrays.compaction.params import PACKED_TILE, SPAN, THREADS, PackedMask, SelectConfig
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.tiles.group_shape import LANES, GroupShape

if TYPE_CHECKING:
    import numbakern.arrays.compaction.pack
    import numbakern.arrays.compaction.select

_PACK = KernelRef("mask_pack", lambda: numbakern.arrays.compaction.pack.build)
_SELECT = KernelRef("mask_select", lambda: numbakern.arrays.compaction.select.build)

MISCOUNTED = "value has {value} entries where the mask stands; expected 1, or {limit}, as many as the mask selects"


def packed_specs(mask: View) -> tuple[Spec, Spec]:
    """Of the fields of `PackedMask`."""
    spans = ceil_div(mask.size, SPAN)
    return Spec((spans * LANES,), dtypes.UINT32), Spec((spans + 1,), dtypes.INT64)


def record_pack(program: Program, packed: tuple[View, ...], mask: View) -> None:
    """`mask` is not empty. An element of any dtype is selected unless it is zero."""
    mask = copies.contiguous(program, mask, dtypes.BOOL)
    records = program.scratch((ceil_div(mask.size, PACKED_TILE),), dtypes.INT64)
    if records.size > 1:
        copies.fill(program, records)
    arguments = Arguments(mask=mask.address, packed=_struct(packed), records=records.address, size=mask.size)
    shared = GroupShape(THREADS).shared_bytes + records.itemsize
    program.launch(_PACK, None, arguments, grid=records.size, block=THREADS, shared=shared)


def record_compress(program: Program, result: View, x: View, mask: View, *packed: View, count: int) -> None:
    _select(program, "compress", packed, copies.reshape(program, x, -1), result)


def record_positions(program: Program, result: View, mask: View, *packed: View, count: int) -> None:
    shape = mask.shape
    for axis, extent in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        _select(program, "positions", packed, None, result[axis], inner, extent if len(shape) > 1 else 0)


def record_expand(program: Program, x: View, mask: View, values: View, group: int) -> None:
    """`x[mask] = values`, for a mask of the shape of `x`. An error counts the values in groups of `group`.

    With a `group` of 0, any values beyond those that are needed are ignored.
    """
    packed = tuple(program.scratch(*spec) for spec in packed_specs(mask))
    record_pack(program, packed, mask)
    view = x.try_reshape(-1)
    flat = view or copies.reshape(program, x, -1)
    _select(program, "expand", packed, flat, copies.reshape(program, values, values.size), group)
    if view is None:
        copies.copy(program, x, flat.reshape(*x.shape))


def _select(
    program: Program,
    mode: Any,
    packed: tuple[View, ...],
    x: View | None,
    compact: View,
    inner: int = 1,
    extent: int = 0,
) -> None:
    spans = packed[1].size - 1
    arguments = Arguments(
        packed=_struct(packed),
        x=tensor_of(x, 1),
        compact=compact.tensor(),
        spans=spans,
        count=compact.size,
        inner=inner,
        extent=extent,
        fault=program.fault(ValueError, MISCOUNTED) if mode == "expand" and inner else 0,
    )
    config = SelectConfig(mode, dtypes.bits_of(compact.dtype))
    program.launch(_SELECT, config, arguments, grid=ceil_div(spans * LANES, THREADS), block=THREADS)


def _struct(packed: tuple[View, ...]) -> PackedMask:
    return PackedMask(words=packed[0].address, ranks=packed[1].address)
