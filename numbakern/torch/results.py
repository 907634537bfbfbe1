"""An op's results as the flat list that an operator returns. `resolved` is traced by `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.call.creation import empty
from numbakern.runtime.array import Array

Work = Callable[..., list[Array]]
"""From an operator's tensors as arrays, of which some may be None, and its other arguments, to what it returns."""


def distinct(arrays: Sequence[Any], given: Sequence[Any], results: int = 0) -> list[Array]:
    """The arrays as an operator may return them: contiguous, and sharing no memory with each other or the `given`.

    None, and an array that is simply one of those, becomes a *marker* that `resolved` reads: an empty array of shape
    (0, 0, 0, place + 1). The first `results` are the user's, so they are copied instead.
    """
    known = list(map(id, given))
    returned: list[Array] = []
    taken = {array._storage for array in given if type(array) is Array}
    for array in arrays:
        place = -1 if array is None else known.index(id(array)) if id(array) in known else None
        known.append(id(array))
        if place is not None and (array is None or len(returned) >= results):
            array = empty((0, 0, 0, place + 1), bool)
        elif array._storage in taken or not array._dense or array.nbytes != array._storage.nbytes:
            array = array.copy()
        taken.add(array._storage)
        returned.append(array)
    return returned


def is_marker(array: Any) -> bool:
    """Only saved arrays and quantized parts can be markers, and none of those is an empty mask."""
    return array.ndim == 4 and array.dtype == (bool if type(array) is Array else torch.bool) and array.shape[0] == 0


def resolved(tensors: Sequence[Any], given: Sequence[Any], results: int = 0) -> list[Any]:
    known = list(given)
    for index, tensor in enumerate(tensors):
        if index >= results and is_marker(tensor):
            tensor = known[tensor.shape[3] - 1] if tensor.shape[3] else None
        known.append(tensor)
    return known[len(given) :]
