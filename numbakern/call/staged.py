"""NumPy arrays that a kernel may change: their copies on the device, and the way back."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from numbakern.base.dtypes import UINT8
from numbakern.runtime import staging
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device


class Staged:
    """The copy on the device of one NumPy array, or of the bytes under several that overlap.

    Only the elements that the kernel changed are written back, since other threads may be writing the rest.
    """

    def __init__(self, device: Device, arrays: list[NDArray[Any]], stream: int) -> None:
        self._arrays, self.offsets, source = arrays, [0], arrays[0]
        if len(arrays) > 1:
            lows, highs = zip(*map(byte_bounds, arrays), strict=True)
            start = min(lows) & -max(array.dtype.alignment for array in arrays)
            self.offsets = [array.ctypes.data - start for array in arrays]
            source = np.zeros(max(highs) - start, np.uint8)
            for array, offset in zip(arrays, self.offsets, strict=True):
                _like(array, source, offset)[...] = array
        elif source.flags.writeable:
            source = _snapshot(source)
        self._before, self.copy = source, staging.upload(device, source, stream)

    def write_back(self, stream: int) -> None:
        if not any(array.flags.writeable for array in self._arrays):
            return
        before, storage = self._before, self.copy._storage
        packed = Array(storage, storage.address, (storage.nbytes,), (1,), UINT8)
        after = _like(before, staging.download(packed, stream), 0)
        if len(self._arrays) == 1:
            write_changes(self._arrays[0], before, after)
            return
        for array, offset in zip(self._arrays, self.offsets, strict=True):
            if array.flags.writeable:
                write_changes(array, _like(array, before, offset), _like(array, after, offset))


def write_changes(array: NDArray[Any], before: NDArray[Any], after: NDArray[Any]) -> None:
    """Write the elements whose bits differ, and touch no other."""
    bits = f"u{array.itemsize}" if array.itemsize <= 8 else "V16"
    changed = after.view(bits) != before.view(bits)
    count = np.count_nonzero(changed)
    if count:
        np.copyto(array, after, where=changed if count < array.size else True)


def _snapshot(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that `staging` lays out as it would the array."""
    shape, strides, dtype, _ = staging.layout_on_device(array)
    room = np.empty(arithmetic.span(shape, strides, dtype.itemsize)[1] if array.size else 0, np.uint8)
    copy = np.ndarray(shape, dtype, room, 0, strides)
    copy[...] = array
    return copy


def _like(array: NDArray[Any], memory: NDArray[Any], offset: int) -> NDArray[Any]:
    return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
