"""Moving arrays between NumPy and a device with no kernel, in the order that their memory already has."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import DType
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device, recordings
from numbakern.runtime.host import as_bytes
from numbakern.runtime.recording import refused_transfer
from numbakern.runtime.strided import Strided
from numbakern.runtime.strides import Shape


def memory_order(array: Strided | NDArray[Any]) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def layout_on_device(array: NDArray[Any]) -> tuple[Shape, Shape, DType, int]:
    """The signature of `upload(array)`: packed, with the axes in their order, and with repeats left as repeats."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.flags.c_contiguous:
        return array.shape, arithmetic.dense(array.shape, dtype.itemsize), dtype, 0
    strides, step = [0] * array.ndim, dtype.itemsize
    for axis in reversed(memory_order(array)):
        if array.strides[axis]:
            strides[axis], step = step, step * array.shape[axis]
    return array.shape, tuple(strides), dtype, 0


def upload(device: Device, array: NDArray[Any], stream: int) -> Array:
    if stream in recordings:
        raise refused_transfer("A NumPy array cannot be copied to the GPU")
    shape, strides, dtype, _ = layout_on_device(array)
    if not array.flags.c_contiguous:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        array = distinct.transpose(memory_order(array))
    packed = as_bytes(np.ascontiguousarray(array, dtype))
    storage = device.allocate(packed.size, stream)
    device.upload(storage, packed, stream)
    return Array(storage, storage.address, shape, strides, dtype)


def download(array: Array, stream: int, into: NDArray[Any] | None = None) -> NDArray[Any]:
    """Copy a C-contiguous array to the host: into `into`, of the same shape and dtype, if that is given."""
    if stream in recordings:
        raise refused_transfer("An array cannot be copied to the host")
    storage = array._storage
    direct = into is not None and into.flags.c_contiguous and into.dtype == array.dtype
    target = as_bytes(into) if into is not None and direct else None
    result = storage.device.download(storage, array._address, array.nbytes, stream, target)
    storage.device.status.check(storage.status)
    if into is None:
        return result.view(array.dtype).reshape(array.shape)
    if not direct:
        into[...] = result.view(array.dtype).reshape(array.shape)
    return into
