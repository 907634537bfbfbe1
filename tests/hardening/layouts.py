"""The same values in awkward places in memory, with poison all round them."""

import numpy as np

import numbakern as nk

# For each layout: the shape of the memory that holds an array of a given shape, and the view of it.
LAYOUTS = {
    "contiguous": (lambda shape: shape, lambda x, shape: x),
    "misaligned": (lambda shape: (int(np.prod(shape)) + 2,), lambda x, shape: x[1:-1].reshape(shape)),
    "padded": (lambda shape: (*shape[:-1], shape[-1] // 16 * 16 + 16), lambda x, shape: x[..., : shape[-1]]),
    "stepped": (lambda shape: (*shape[:-1], 2 * shape[-1]), lambda x, shape: x[..., ::2]),
    "reversed": (lambda shape: shape, lambda x, shape: x[(slice(None, None, -1),) * len(shape)]),
    "transposed": (lambda shape: shape[::-1], lambda x, shape: x.T),
}


def poison(dtype):
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.nan


def memory_for(values, layout):
    """On the host. `view` finds the values in it, or in a copy on the device."""
    memory = np.full(LAYOUTS[layout][0](values.shape), poison(values.dtype), values.dtype)
    view(memory, values.shape, layout)[...] = values
    return memory


def view(memory, shape, layout):
    return LAYOUTS[layout][1](memory, shape)


def placed(values, layout):
    """As an `Array`."""
    return view(nk.asarray(memory_for(values, layout)), values.shape, layout)
