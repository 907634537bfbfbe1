"""The device of a dry run. Like PyTorch's meta device it has no memory: ops are checked and planned, but never run."""

import numpy as np

from numbakern.base.hardware import Hardware
from numbakern.runtime.device import Bytes, Device, Storage, recordings

_ALIGNMENT = 256


class DryRunDevice(Device):
    """It hands out addresses with no memory behind them. `backends.install` makes its `backend` usable."""

    def __init__(self, backend: str, hardware: Hardware, *, lowers: bool = True) -> None:
        self.backend, self.hardware, self.lowers = backend, hardware, lowers
        self._next = _ALIGNMENT

    def allocate(self, nbytes: int, stream: int) -> Storage:
        if stream in recordings:
            return recordings[stream].allocate(self, nbytes)
        address, self._next = self._next, self._next + nbytes + -nbytes % _ALIGNMENT
        return Storage(self, address, nbytes)

    def upload(self, storage: Storage, source: Bytes, stream: int) -> None:
        pass

    def download(self, storage: Storage, address: int, nbytes: int, stream: int, into: Bytes | None = None) -> Bytes:
        return np.zeros(nbytes, np.uint8) if into is None else into
