"""How quantized arrays on the host are cut into blocks: between groups, and between the bytes of their codes."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import DType, computed_as
from numbakern.call.creation import asnumpy
from numbakern.call.split import Axes, Scaled, Split, loops
from numbakern.call.view import View
from numbakern.quantization.formats import TOO_SMALL
from numbakern.quantization.reference import data_rows
from numbakern.quantization.scheme import Parts, Scheme
from numbakern.runtime import strides as arithmetic

_SEARCH_BYTES = 1 << 18


def part_axes(scheme: Scheme, axes: Axes) -> Parts:
    """The `Axes` of each part, given those of the array."""

    def scaled(axis: Any, numerator: int, denominator: int) -> Scaled | None:
        return None if axis is None else Scaled(axis, Fraction(numerator, denominator))

    *matrices, row, column = None, *axes
    (height, width), (_, down, across), format = scheme.group, scheme.groups, scheme.format
    groups = [*matrices, scaled(row, 1, height) if down > 1 else None, scaled(column, 1, width) if across > 1 else None]
    codes, high_codes = ([*axes[:-1], scaled(column, bits, 8)] for bits in (format.low_bits, format.high_bits))
    return Parts(codes, groups, groups, matrices, high_codes, [*axes[:-1], None])


def split_dequantize(*parts: View | None, scheme: Scheme, dtype: DType) -> Split:
    """A row of super-blocks is taken whole."""
    axes = loops(len(scheme.shape), [-1] if scheme.format.block_scales else [])
    return Split(
        scheme.shape, part_axes(scheme, axes), [axes], settings=lambda shape: {"scheme": replace(scheme, shape=shape)}
    )


def split_quantize(x: View, row_counts: View | None, scheme: Scheme, threshold: float, scale: float | None) -> Split:
    """An axis along which one scale is fitted is taken whole, and so are rows that are counted."""
    _, down, across = scheme.groups
    shared = scheme.format.global_scale
    whole = [axis for axis, count in ((-2, down), (-1, across)) if x.ndim >= -axis and (count == 1 or shared)]
    whole = [] if scale is not None else [*range(x.ndim)] if scheme.group_size == "tensor" else whole
    axes, least = loops(x.ndim, [*whole, -2] if row_counts else whole), scheme.format.least_absmax(x.dtype)
    return Split(
        x.shape,
        [axes, axes[:-2]],
        [each for each, spec in zip(part_axes(scheme, axes), scheme.specs, strict=True) if spec],
        settings=lambda shape: {"scheme": replace(scheme, shape=shape), "may_be_tiny": True},
        check=None if scale is not None else lambda x, row_counts: _check_least(x, row_counts, least),
    )


def _check_least(x: NDArray[Any], row_counts: Any, least: float) -> None:
    """Raise if all of `x` is too small, which no block can tell. An ordinary array ends the search at once."""
    is_data = np.broadcast_to(row_counts is None or data_rows(asnumpy(row_counts), x.shape[-2]), x.shape)
    absmax = 0.0
    for _, key in arithmetic.chunks(x.shape, x.itemsize, _SEARCH_BYTES):
        magnitudes = np.abs(x[key].astype(computed_as(x.dtype.newbyteorder("="))))
        absmax = max(absmax, magnitudes.max(initial=0, where=np.isfinite(magnitudes) & is_data[key]))
        if absmax >= least:
            return
    if absmax:
        raise ValueError(TOO_SMALL)
