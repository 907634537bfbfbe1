"""An op's results as the flat list that an operator returns, and back. `assemble` is traced by `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.arrays.topk.op import TopK
from numbakern.autodiff.shaping import leaves
from numbakern.call.creation import empty
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime.array import Array
from numbakern.scans.chunked.reference import Mamba3State
from numbakern.scans.wide.reference import Rwkv8State

_STATES: dict[str, Any] = {"mamba3_scan": Mamba3State, "rwkv8": Rwkv8State}
_SECOND_RESULTS = ("return_state", "return_sum", "return_lse")


def assemble(name: str, arguments: dict[str, Any], flat: Sequence[Any]) -> Any:
    """The result of the op `name`, from the start of `flat`."""
    if name == "topk":
        return TopK(flat[0], flat[1])
    if name == "associative_scan" and isinstance(arguments["x"], (tuple, list)):
        return tuple(flat)
    for flag in _SECOND_RESULTS:
        if arguments.get(flag):
            state = _STATES.get(name)
            return flat[0], flat[1] if state is None else state(*flat[1 : 1 + len(state._fields)])
    return flat[0]


def flatten(result: Any) -> list[Any]:
    return list(result._parts) if isinstance(result, QuantizedArray) else leaves(result)


def distinct(arrays: Sequence[Any], given: Sequence[Any], results: int = 0) -> list[Array]:
    """The arrays as an operator may return them: contiguous, and sharing no memory with each other or the `given`.

    None, and an array that is simply one of those, becomes a *marker* that `resolved` reads: an empty array of shape
    (0, 0, 0, place + 1). The first `results` are the user's, so they are copied instead.
    """
    known = [id(array) for array in given]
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


def _is_marker(tensor: Any) -> bool:
    """Only saved arrays and quantized parts can be markers, and none of those is an empty mask."""
    return tensor.dtype is torch.bool and tensor.dim() == 4 and tensor.shape[0] == 0


def resolved(tensors: Sequence[Any], given: Sequence[Any], results: int = 0) -> list[Any]:
    known = list(given)
    for index, tensor in enumerate(tensors):
        if index >= results and _is_marker(tensor):
            tensor = known[tensor.shape[3] - 1] if tensor.shape[3] else None
        known.append(tensor)
    return known[len(given) :]


Work = Callable[[Sequence[Any]], list[Array]]
"""From an operator's tensors as arrays, of which some may be None, to what it returns."""
