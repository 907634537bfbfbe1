"""Planning a compaction. A mask is packed and counted first, since the result's size must be known to allocate it."""

import math
from typing import TYPE_CHECKING, Any

from numbakern.arrays.compaction.params import (
    PACK_LAYOUT,
    PACK_THREADS,
    SCAN_THREADS,
    THREADS,
    TILE,
    Expected,
    PackedMask,
    SelectConfig,
)
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View, tensor_of
from numbakern.compiler.parameters import Arguments
from numbakern.tiles.group_shape import GroupShape

if TYPE_CHECKING:
    import numbakern.arrays.compaction.pack
    import numbakern.arrays.compaction.select

_PACK = KernelRef("mask_pack", lambda: numbakern.arrays.compaction.pack.build_pack)
_SCAN = KernelRef("mask_scan", lambda: numbakern.arrays.compaction.pack.build_scan)
_SELECT = KernelRef("mask_select", lambda: numbakern.arrays.compaction.select.build)

MISCOUNTED = "value has {value} entries where the mask stands; expected 1, or {limit}, as many as the mask selects"


def room_for(count: int) -> int:
    """The length to allocate for a result. It is a little more, so that a new mask seldom needs a new plan."""
    return round_up(count + count // 32, 1 << max(count.bit_length() - 5, 0))


def filling(room: int) -> Expected:
    """The counts that fit in so much room, and waste at most an eighth of it."""
    return Expected(least=room - room // 8, most=room)


def packed_specs(mask: View) -> tuple[Spec, Spec]:
    """Of the fields of `PackedMask`."""
    tiles = ceil_div(mask.size, TILE)
    return Spec((tiles * THREADS,), dtypes.UINT32), Spec((tiles,), dtypes.INT64)


def record_pack(program: Program, packed: tuple[View, ...], mask: View, notice: Any = None) -> None:
    """`mask` is not empty. An element of any dtype is selected unless it is zero."""
    mask, ranks = copies.contiguous(program, mask, dtypes.BOOL), packed[1]
    arguments = Arguments(mask=mask.address, packed=_struct(packed), size=mask.size)
    program.launch(_PACK, None, arguments, grid=ranks.size, block=PACK_THREADS, shared=PACK_LAYOUT.nbytes)
    if ranks.size > 1 or notice is not None:
        arguments = Arguments(ranks=ranks.address, tiles=ranks.size, notice=0 if notice is None else notice)
        shared = GroupShape(SCAN_THREADS).shared_bytes
        program.launch(_SCAN, None, arguments, grid=1, block=SCAN_THREADS, shared=shared)


def record_compress(program: Program, result: View, x: View, mask: View, *packed: View, room: int) -> None:
    """With no `packed` mask it packs one, and the first runtime scalar is where the host wants its count."""
    packed = packed or _packed_in_scratch(program, mask, program.scalar(0))
    _select(program, "compress", packed, _dense(program, x), result, filling(room))


def record_positions(program: Program, result: View, mask: View, *packed: View, room: int) -> None:
    shape, packed = mask.shape, packed or _packed_in_scratch(program, mask, program.scalar(0))
    for axis, extent in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        _select(program, "positions", packed, None, result[axis], filling(room), inner, extent if len(shape) > 1 else 0)


def record_expand(program: Program, x: View, mask: View, values: View, group: int) -> None:
    """`x[mask] = values`, for a mask of the shape of `x`. An error counts the values in groups of `group`.

    With a `group` of 0, any values beyond those that are needed are ignored.
    """
    packed, dense = _packed_in_scratch(program, mask), _dense(program, x)
    expected = Expected(values.size if group else 0, values.size, program.fault(ValueError, MISCOUNTED) if group else 0)
    _select(program, "expand", packed, dense, _dense(program, values), expected, group)
    if dense is not x:
        copies.copy(program, x, dense)


def _packed_in_scratch(program: Program, mask: View, notice: Any = None) -> tuple[View, ...]:
    packed = tuple(program.scratch(*spec) for spec in packed_specs(mask))
    record_pack(program, packed, mask, notice)
    return packed


def _dense(program: Program, view: View) -> View:
    return view if view.contiguous else copies.contiguous(program, view)


def _select(
    program: Program,
    mode: Any,
    packed: tuple[View, ...],
    x: View | None,
    compact: View,
    expected: Expected,
    inner: int = 1,
    extent: int = 0,
) -> None:
    arguments = Arguments(
        packed=_struct(packed),
        x=tensor_of(x, 0).address,
        compact=compact.address,
        expected=expected,
        inner=inner,
        extent=extent,
    )
    config = SelectConfig(mode, dtypes.bits_of(compact.dtype))
    program.launch(
        _SELECT, config, arguments, grid=packed[1].size, block=THREADS, shared=GroupShape(THREADS).shared_bytes
    )


def _struct(packed: tuple[View, ...]) -> PackedMask:
    return PackedMask(words=packed[0].address, ranks=packed[1].address)
