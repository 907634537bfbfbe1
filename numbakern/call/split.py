"""`Split`: what an op declares so that a call on host arrays can be streamed in blocks.

A call is a nest of loops, as in `einsum`: a product has its batch axes, M, N and K. Each axis of each array follows
one loop, or is always taken whole. `blocking.py` cuts the loops into blocks, and `streaming.py` runs them.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from numbakern.call.view import View
from numbakern.runtime.strides import Shape


class Scaled(NamedTuple):
    """An axis with `scale` elements for each step of a loop. Blocks then start on multiples of its denominator."""

    loop: int
    scale: Fraction


Axes = Sequence[int | Scaled | None]
"""The loop of each axis of an array, or None for one that is taken whole. They broadcast as shapes do: they are matched
from the last axis, and an axis of length 1 is never cut."""


class Block(NamedTuple):
    """One block of the loops."""

    start: Shape
    shape: Shape
    last: bool
    """Whether it ends the carried loops, so that the next block starts with no carry."""
    scalars: Sequence[int] = ()
    """The call's runtime scalars, for a `step` to pass on."""


class Split(NamedTuple):
    """By default a block is the same op on each array's part."""

    lengths: Shape
    """Of the loops."""
    operands: Sequence[Axes]
    results: Sequence[Axes]
    carried: Sequence[int] = ()
    """The loops along which a block depends on the one before, as in a reduction or a scan. They are innermost."""
    step: Callable[..., tuple[Sequence[Any], Any]] | None = None
    """What runs a block when a carried loop is cut: `step(block, carry, *arrays)` gives `(results, carry)`.

    It calls ops on `Array`s, and reads no values, since it also has a dry run. The first `carry` is None. A result is
    None until it is complete, and is then cast and reshaped to fit.
    """
    reverse: bool = False
    """Whether the carried loops run from their ends."""
    settings: Callable[[Shape], dict[str, Any]] | None = None
    """The settings that change with a block's shape."""
    check: Callable[..., None] | None = None
    """`check(*operands)` raises for what only the whole arrays can show. It is called before the first block."""
    finished_loops: Sequence[int] = ()
    """The loops that are cut only where memory is short, because `finish(*results)` must follow the last block."""
    finish: Callable[..., None] | None = None


def loops(ndim: int, whole: Iterable[int] = ()) -> Axes:
    """A loop for each axis, but for those that are taken `whole`."""
    kept = {axis % ndim for axis in whole}
    return [None if axis in kept else axis for axis in range(ndim)]


def broadcasting(*views: View | None, whole: Iterable[int] = (), results: int = 1) -> Split:
    """The split of an elementwise op, or of a row-wise one whose rows lie along the axes `whole`."""
    shape = np.broadcast_shapes(*(view.shape for view in views if view))
    axes = loops(len(shape), whole)
    return Split(shape, [axes] * len(views), [axes] * results)
