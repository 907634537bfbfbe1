"""Private copies: of what a pullback reads, which its caller may change, and of gradients that would share memory."""

import copy
from typing import Any

import numpy as np

from numbakern.autodiff.shaping import map_leaves
from numbakern.base.trees import present
from numbakern.call.creation import empty
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime.array import Array
from numbakern.runtime.device import Storage
from numbakern.runtime.importing import adopt
from numbakern.runtime.staging import memory_order

_ARRAY_PROTOCOLS = ("__dlpack__", "__array__", "__array_interface__", "__cuda_array_interface__")


def storages(*trees: Any) -> set[Storage]:
    """Those of the `Array`s and the quantized arrays in the trees."""
    found = set()
    for leaf in present(trees):
        if isinstance(leaf, QuantizedArray):
            found |= storages(leaf._arrays)
        elif isinstance(leaf, Array):
            found.add(leaf._storage)
    return found


class Snapshots:
    """Takes arrays and settings as they are at this moment. An array that is taken twice is copied once."""

    def __init__(self, private: set[Storage]) -> None:
        """Only `vjp` holds the `private` memory, so that needs no copy."""
        self._private = private
        self._copies: dict[Any, Array] = {}

    def take(self, name: str, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._leaf(name, leaf), tree)

    def _leaf(self, name: str, value: Any) -> Any:
        if isinstance(value, QuantizedArray):
            return value._mapped(lambda part: self._leaf(name, part))
        if isinstance(value, type | np.generic):
            return value
        if not isinstance(value, memoryview) and not any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS):
            return copy.deepcopy(value)
        array = adopt(name, value)
        distinct = (*(slice(None if stride else 1) for stride in array.strides), ...)  # a broadcast stays one
        if not isinstance(array, Array):
            return np.broadcast_to(array[distinct].copy("K"), array.shape)
        if array._storage in self._private:
            return array
        key = array._address, array._signature
        if key not in self._copies:
            self._copies[key] = array.copy() if array._dense else _copy_like(array, array[distinct])
        return self._copies[key]


def _copy_like(array: Array, distinct: Array) -> Array:
    """The axes keep their order in memory, so that the kernels find the same contiguous axis."""
    order = memory_order(distinct)
    packed = distinct.transpose(order).copy().transpose(np.argsort(order).tolist())
    strides = tuple(new if old else 0 for old, new in zip(array.strides, packed.strides, strict=True))
    return packed._derive(0, array.shape, strides, array.dtype)


def stand_in(value: Any) -> Any:
    """The shape, dtype and device of an array whose values are not read, with one element of memory."""
    if not isinstance(value, Array):
        return value
    return empty((), value.dtype, device=value.device)._derive(0, value.shape, (0,) * value.ndim, value.dtype)


def unshared(gradients: dict[str, Any], taken: set[Storage]) -> dict[str, Any]:
    """The gradients, with a copy of each that lies in `taken` memory or in another's. Theirs is added to `taken`."""

    def own(gradient: Array) -> Array:
        if gradient._storage in taken:
            return gradient.copy()
        taken.add(gradient._storage)
        return gradient

    return {name: map_leaves(own, gradient) for name, gradient in gradients.items()}
