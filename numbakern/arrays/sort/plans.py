"""Planning a sort. The length of the rows picks the kernel: enumeration, a block's radix sort, or Onesweep."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from numbakern.arrays.gathers import record_take_along
from numbakern.arrays.sort.params import RADIX, RADIX_BITS, THREADS, Digits, Order, SortConfig, Sorted, key_dtype
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments

if TYPE_CHECKING:
    import numbakern.arrays.sort.block_sort
    import numbakern.arrays.sort.enumeration
    import numbakern.arrays.sort.onesweep

_ENUMERATION = KernelRef("sort_enumeration", lambda: numbakern.arrays.sort.enumeration.build)
_BLOCK_SORT = KernelRef("sort_block", lambda: numbakern.arrays.sort.block_sort.build)
_HISTOGRAM = KernelRef("sort_histogram", lambda: numbakern.arrays.sort.onesweep.build_histogram)
_ONESWEEP = KernelRef("sort_onesweep", lambda: numbakern.arrays.sort.onesweep.build_pass)

_LONGEST_ENUMERATED = 48
_HISTOGRAM_BLOCKS_PER_SM = 4


def record_sort(
    program: Program,
    x: View,
    order: Order,
    *,
    values: View | None = None,
    indices: View | None = None,
    labels: View | None = None,
    bits: int | None = None,
) -> None:
    """Sort real `x` along its last axis, into contiguous results. `labels` stand in for the positions.

    With `bits`, integers are sorted by that many of their low bits.
    """
    x = x if x.contiguous else copies.contiguous(program, x)
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    out = Sorted(values=_address(values), indices=_address(indices), labels=_address(labels))
    config = SortConfig(x.dtype, dtypes.INT32 if width < 2**31 else dtypes.INT64)
    fitting = program.hardware.blocks_per_sm(THREADS, config.layout.nbytes)
    config = replace(config, blocks_per_sm=min(config.blocks_per_sm, fitting))
    key_bytes = key_dtype(x.dtype).itemsize
    varying = x.itemsize if order.keep else 1
    digits = Digits(shift=8 * (key_bytes - varying), passes=ceil_div(bits, RADIX_BITS) if bits else varying)
    # A few rows take less time to enumerate than the radix sort's passes take to follow one another.
    if width <= (THREADS if rows <= program.hardware.multiprocessors else _LONGEST_ENUMERATED):
        per_block = THREADS // width
        arguments = Arguments(x=x.address, out=out, order=order, size=x.size, width=width, rows_per_block=per_block)
        grid, shared = ceil_div(rows, per_block), config.enumeration_layout.nbytes
        program.launch(_ENUMERATION, config, arguments, grid=grid, block=THREADS, shared=shared)
    elif width <= config.tile:
        per_block = min(config.tile // width, ceil_div(rows, program.hardware.multiprocessors))
        arguments = Arguments(
            x=x.address,
            out=out,
            order=order,
            digits=digits,
            size=x.size,
            width=width,
            rows_per_block=per_block,
            inverse=ceil_div(2**32, width),
        )
        grid, shared = ceil_div(rows, per_block), config.layout.nbytes
        program.launch(_BLOCK_SORT, config, arguments, grid=grid, block=THREADS, shared=shared)
    else:
        _record_onesweep(program, config, x.reshape(rows, width), order, digits, out, values, indices is not None)


def _record_onesweep(
    program: Program,
    config: SortConfig,
    x: View,
    order: Order,
    digits: Digits,
    out: Sorted,
    values: View | None,
    indexed: bool,
) -> None:
    (rows, width), tiles = x.shape, ceil_div(x.shape[1], config.tile)
    zeros = program.scratch((rows * (digits.passes + tiles), RADIX), dtypes.INT64)
    histogram, records = zeros[rows * tiles :].reshape(rows, digits.passes, RADIX), zeros[: rows * tiles]
    copies.fill(program, zeros)
    blocks = min(tiles, ceil_div(_HISTOGRAM_BLOCKS_PER_SM * program.hardware.multiprocessors, rows))
    blocks = max(blocks, ceil_div(width, 2**30))  # a block counts in 32 bits
    arguments = Arguments(
        x=x.address, histogram=histogram.tensor(2), order=order, digits=digits, width=width, blocks_per_row=blocks
    )
    shared = config.histogram_layout.nbytes
    program.launch(_HISTOGRAM, config, arguments, grid=rows * blocks, block=THREADS, shared=shared)

    # The passes alternate between two buffers. Of the values', the result is one.
    spare = min(digits.passes - 1, 2)
    keys = [program.scratch(x.shape, x.dtype) for _ in range(spare if values is None else min(spare, 1))] + [values]
    positions = [program.scratch(x.shape, config.index) if indexed else None for _ in range(spare)]
    source, source_positions = x.address, 0
    for step in range(digits.passes):
        last, side = step == digits.passes - 1, (digits.passes - step) % 2
        target = out if last else Sorted(values=_address(keys[side]), indices=0, labels=0)
        target_positions = 0 if last else _address(positions[side])
        arguments = Arguments(
            x=source,
            indices_in=source_positions,
            indices_out=target_positions,
            out=target,
            histogram=histogram[:, step].tensor(1),
            records=records.address,
            order=order,
            shift=digits.shift + step * RADIX_BITS,
            epoch=step + 1,
            width=width,
            tiles_per_row=tiles,
        )
        program.launch(_ONESWEEP, config, arguments, grid=rows * tiles, block=THREADS, shared=config.layout.nbytes)
        source, source_positions = target.values, target_positions


def record_lexsort(program: Program, indices: View, keys: Sequence[View], descending: bool) -> None:
    """The positions that sort by the last of `keys`, and by earlier ones where it ties, along their last axis."""
    parts = [part for key in keys for part in _real_keys(key, descending)]
    spare = [program.scratch(indices.shape, indices.dtype) for _ in parts[1:2]]
    labels = None
    for remaining, (key, order) in zip(range(len(parts) - 1, -1, -1), parts, strict=True):
        if labels is not None:
            key, unordered = program.scratch(key.shape, key.dtype), key
            record_take_along(program, key, unordered, labels, -1)
        target = spare[0] if remaining % 2 else indices
        record_sort(program, key, order, indices=target, labels=labels)
        labels = target


def _real_keys(x: View, descending: bool) -> list[tuple[View, Order]]:
    """From the least significant. NumPy's order of complex numbers is R + Rj, R + NaNj, NaN + Rj, NaN + NaNj."""
    if x.dtype.kind != "c":
        return [(x, Order.of(x.dtype, descending=descending))]
    parts = x[..., None].view(f"f{x.itemsize // 2}")
    orders = Order.of(parts.dtype, descending=descending), Order.of(parts.dtype, only_nan=True)
    return [(parts[..., index], order) for order in orders for index in (1, 0)]


def _address(view: View | None) -> int:
    return tensor_of(view, 0).address
