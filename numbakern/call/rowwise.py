"""Views for row-wise kernels, which give each row of an array (its last axis) to a group of threads."""

import math

from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.runtime import strides as arithmetic

_MAX_OUTER_AXES = 3


def coalesce_outer_axes(program: Program, *views: View) -> list[View]:
    """Views that share their leading axes, with those merged or padded to one or three, so that few kernels compile.

    Where more would be left, the views that are not contiguous are copied. So a view that is written must merge.
    """
    shape, strides = arithmetic.merged(views[0].shape[:-1], *(view.strides[:-1] for view in views))
    if len(shape) > _MAX_OUTER_AXES:
        rows = math.prod(shape)
        return [copies.reshape(program, view, rows, view.shape[-1]) for view in views]
    padding = (1 if len(shape) <= 1 else _MAX_OUTER_AXES) - len(shape)
    return [
        view.restride((1,) * padding + shape + view.shape[-1:], (0,) * padding + outer + view.strides[-1:])
        for view, outer in zip(views, strides, strict=True)
    ]


def interleaved(view: View) -> bool:
    """Whether some neighbouring rows are closer in memory than neighbours within a row, as columns are."""
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    return view.shape[-1] > 1 and any(n > 1 and 0 < abs(stride) < abs(view.strides[-1]) for n, stride in axes)


def as_matrix(program: Program, view: View, vec_size: int) -> View:
    """The view as a matrix whose rows are contiguous, aligned vectors of `vec_size`, through a copy if need be."""
    view = copies.reshape(program, view, math.prod(view.shape[:-1]), view.shape[-1])
    return view if view.unit_stride() and view.vectorizable(vec_size) else copies.contiguous(program, view)
