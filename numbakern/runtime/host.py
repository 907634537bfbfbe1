"""The device of the `numpy` back end: ordinary memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.errors import DeviceError
from numbakern.runtime.device import Bytes, Device, Storage, recordings


def as_bytes(array: NDArray[Any]) -> Bytes:
    """A C-contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8)


class HostDevice(Device):
    backend = "numpy"

    def allocate(self, nbytes: int, stream: int) -> Storage:
        if stream in recordings:
            return recordings[stream].allocate(self, nbytes)
        try:
            return self.adopt(np.empty(nbytes, np.uint8))
        except (MemoryError, ValueError):
            raise DeviceError(f"Out of memory: {nbytes} bytes were asked for. Use smaller arrays.") from None

    def adopt(self, memory: Bytes) -> Storage:
        return Storage(self, memory.ctypes.data, memory.size, memory)

    def on_host(self, storage: Storage) -> Bytes:
        return storage.owner
