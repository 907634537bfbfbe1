"""How a prefix scan of host arrays is cut into blocks. Along its axis, a block starts from the last one's result."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from numbakern.arrays.joining import concatenate
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call.split import Block, Scaled, Split, broadcasting, loops
from numbakern.call.view import View
from numbakern.inline.user_elementwise import elementwise
from numbakern.scans.prefix import reference

Scan = Callable[..., Any]
"""`scan(*arrays)` gives the inclusive scan of each, in its own dtype."""


def _continued(
    scan: Scan, arrays: Sequence[Any], carry: Any, axis: int, reverse: bool, exclusive: bool = False
) -> tuple[list[Any], list[Any]]:
    """Scan a block with the carry as one more element before it. It gives the results and the next carry."""
    count, outer = arrays[0].shape[axis], (slice(None),) * axis
    if carry is not None:
        arrays = [concatenate((x, c) if reverse else (c, x), axis) for x, c in zip(arrays, carry, strict=True)]
    scanned = scan(*arrays)
    own = slice(count) if reverse != exclusive else slice(-count, None)
    last = slice(1) if reverse else slice(-1, None)
    return [y[(*outer, own)] for y in scanned], [y[(*outer, last)].copy() for y in scanned]


@elementwise(dtype=(np.float64, np.int64))
def _frexp(x: float) -> tuple[float, int]:
    return math.frexp(x)


def _scaled_product(earlier: tuple[float, int], later: tuple[float, int]) -> tuple[float, int]:
    mantissa, exponent = math.frexp(earlier[0] * later[0])
    return mantissa, earlier[1] + later[1] + exponent


@elementwise(dtype=np.float64)
def _ldexp(mantissa: float, exponent: int) -> Any:
    return np.ldexp(mantissa, exponent)


def split_cumulative(
    scan: Callable[..., Any],
    associative_scan: Callable[..., Any],
    x: View,
    combine: str,
    axis: int | None,
    dtype: DType | None,
    reverse: bool,
    exclusive: bool,
) -> Split:
    """`scan` is the op itself."""
    result = reference.result_dtype(combine, x.dtype, dtype)
    flat, along = axis is None or not x.ndim, (axis or 0) % max(x.ndim, 1)
    # A running float is carried in float64, so that many blocks lose no more than one tree does.
    floats = dtypes.computed_as(result).kind in "fc" and combine not in ("max", "min")
    wide = dtypes.promote(result, dtypes.FLOAT64) if floats else result
    # As in the kernel, a product's exponent is kept apart, so that only a result can be out of range.
    apart = floats and combine == "product"

    def inclusive(*arrays: Any) -> Any:
        if apart:
            return associative_scan(_scaled_product, arrays, along, reverse=reverse)
        return [scan(arrays[0], along, dtype=wide, reverse=reverse)]

    def step(block: Block, carry: Any, part: Any) -> tuple[list[Any], Any]:
        part = (part.reshape(-1) if flat else part).astype(result, copy=False).astype(wide, copy=False)
        if carry is None:
            first = part[(slice(None),) * along + (slice(1),)].copy()
            first[...] = reference.identity(combine, dtypes.computed_as(wide))[()]
            carry = _frexp(first) if apart else [first]
        ys, carry = _continued(inclusive, _frexp(part) if apart else [part], carry, along, reverse, exclusive)
        return [_ldexp(*ys)] if apart else ys, carry

    if apart and wide.kind == "c":
        return Split((), [()], [()]) if flat else broadcasting(x, whole=[along])
    if not flat:
        return broadcasting(x)._replace(carried=[along], step=step, reverse=reverse)
    # The flattened array is cut only along its first axis that is longer than 1.
    first = next((axis for axis, n in enumerate(x.shape) if n > 1), 0)
    rows, rest = math.prod(x.shape[: first + 1]), x.shape[first + 1 :]
    return Split((rows,), [[0, *[None] * len(rest)]], [[Scaled(0, Fraction(math.prod(rest)))]], [0], step, reverse)


def split_associative(scan: Scan, views: Sequence[View], results: Sequence[DType], axis: int, reverse: bool) -> Split:
    """`results` are the results' dtypes."""
    axis %= views[0].ndim

    def step(block: Block, carry: Any, *parts: Any) -> tuple[list[Any], Any]:
        wide = [x.astype(dtypes.computed_as(dtype), copy=False) for x, dtype in zip(parts, results, strict=True)]
        return _continued(scan, wide, carry, axis, reverse)

    return broadcasting(*views, results=len(views))._replace(carried=[axis], step=step, reverse=reverse)


def split_recurrence(
    op: Callable[..., Any], a: View, b: View, initial_state: View | None, *, return_state: bool, **settings: Any
) -> Split:
    """The op's own state is the carry."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    axis, every = settings["axis"] % len(shape), loops(len(shape))
    state = [loop for loop in every if loop != axis]

    def step(block: Block, carry: Any, a: Any, b: Any, initial: Any) -> tuple[list[Any], Any]:
        y, carry = op(a, b, initial if carry is None else carry, return_state=True, **settings)
        return [y, carry if block.last else None][: 1 + return_state], carry

    return Split(shape, [every, every, state], [every, state][: 1 + return_state], [axis], step, settings["reverse"])
