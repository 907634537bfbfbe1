"""Moving arrays between NumPy and a device with no kernel, in the order that their memory already has."""

from typing import Any

from numpy.typing import NDArray

from numbakern.base.dtypes import DType
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device, Storage, recordings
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


def upload(device: Device, array: NDArray[Any], stream: int, uploaded: dict[Any, Storage] | None = None) -> Array:
    """Copy an array to the device. Views of the same elements, as `x` and `x.T` are, share one copy in `uploaded`."""
    if stream in recordings:
        raise refused_transfer("A NumPy array cannot be copied to the GPU")
    shape, strides, dtype, _ = layout_on_device(array)
    if not array.flags.c_contiguous:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        array = distinct.transpose(memory_order(array))
    source = _quickest(array)
    key = None if uploaded is None else (source.ctypes.data, source.shape, source.strides, source.dtype)
    storage = uploaded.get(key) if uploaded else None
    if storage is None:
        storage = device.allocate(source.nbytes, stream)
        device.upload(storage, source, stream)
        if uploaded is not None:
            uploaded[key] = storage
    return Array(storage, storage.address, shape, strides, dtype)


def download(array: Array, stream: int, into: NDArray[Any] | None = None) -> NDArray[Any]:
    """Copy a C-contiguous array to the host: into `into`, of the same shape and dtype, if that is given."""
    if stream in recordings:
        raise refused_transfer("An array cannot be copied to the host")
    storage, target = array._storage, None if into is None else _quickest(into)
    result = storage.device.download(storage, array._address, array.nbytes, stream, target)
    storage.device.status.check(storage.status)
    return result.view(array.dtype).reshape(array.shape) if into is None else into


def _quickest(array: NDArray[Any]) -> NDArray[Any]:
    """The same memory in the form that NumPy copies quickest, and with the GIL released: as plain integers."""
    if not array.dtype.isnative:
        return array
    if array.flags.c_contiguous:
        return as_bytes(array)
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array
