"""What a back end provides. Streams are integer handles, and 0 is the default stream."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from numbakern.base.hardware import Hardware
from numbakern.base.launch import Argument, Binary, Geometry
from numbakern.runtime.status import StatusWords

Bytes = NDArray[Any]
"""A flat, contiguous array of uint8."""

Launch = Callable[[Sequence[int], int], int | None]
"""A kernel with its arguments bound. It takes the address of each of the call's buffers, and a stream. If it can report
a fault, it returns the bit of the status word that it was given."""


class Storage:
    """One allocation, which goes back to its device when the last view of it dies."""

    __slots__ = ("address", "device", "nbytes", "owner", "producer", "status", "usage")

    def __init__(self, device: "Device", address: int, nbytes: int, owner: Any = None) -> None:
        self.device, self.address, self.nbytes = device, address, nbytes
        self.owner = owner
        """What keeps the memory alive, if the device did not allocate it."""
        self.producer: Callable[[], int] | None = None
        """If another library shares the memory, this gives the stream that it works on."""
        self.usage: Any = None
        """The device's record of work on other streams. None while only the default stream has been involved."""
        self.status = 0
        """A bit for each status word that a kernel behind its contents could have reported to."""

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # at exit, even a module's names may be gone
            self.device.free(self)


class Device(ABC):
    """One GPU, real or emulated, or the host. The methods about streams do nothing where there are none."""

    backend: str
    index = 0
    hardware: Hardware | None = None
    """None where no kernels run."""
    lowers = True
    """False where ops are only checked, and no kernel is chosen."""
    _pages: tuple[Any, ...] = ()

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> Storage:
        """Uninitialised memory, aligned to 256 bytes, for use on `stream`."""

    @abstractmethod
    def free(self, storage: Storage) -> None:
        """Take memory back once the work that uses it has ended. Any thread may call this at any time."""

    def on_host(self, storage: Storage) -> Bytes:
        """The memory itself, where the host can reach it."""
        raise NotImplementedError

    def upload(self, storage: Storage, source: Bytes, stream: int) -> None:
        """Fill fresh storage. `source` may be changed as soon as this returns."""
        self.on_host(storage)[:] = source

    def download(self, storage: Storage, address: int, nbytes: int, stream: int, into: Bytes | None = None) -> Bytes:
        """Wait for, and return, the bytes at `address`."""
        start = address - storage.address
        source = self.on_host(storage)[start : start + nbytes]
        if into is None:
            return source.copy()
        into[:] = source
        return into

    def bind(self, binary: Binary, geometry: Geometry, arguments: Sequence[Argument]) -> Launch:
        raise NotImplementedError(f"The {self.backend} back end runs no kernels")

    def launches_for(self, program: Any) -> list[Launch]:
        """Compile and bind the steps of a `Program`."""
        return [step.bind(self) for step in program.steps]

    def run(
        self,
        launches: Sequence[Launch],
        addresses: Sequence[int],
        stream: int,
        reads: Sequence[Storage],
        writes: Sequence[Storage],
    ) -> None:
        """Queue launches after all earlier work that conflicts with what they read and write."""
        status = 0
        for storage in reads:
            status |= storage.status
        for launch in launches:
            status |= launch(addresses, stream) or 0
        for storage in writes:
            storage.status |= status

    @functools.cached_property
    def status(self) -> StatusWords:
        return StatusWords(self.mapped_page, self.synchronize)

    def mapped_page(self, nbytes: int) -> tuple[int, Bytes]:
        """Host memory that kernels can write, with its address for them. It lasts as long as the device."""
        storage = self.allocate(nbytes, 0)
        self._pages = (*self._pages, storage)
        return storage.address, self.on_host(storage)

    def share(self, storage: Storage, stream: int | None) -> None:  # noqa: B027
        """Hand storage to another library, which will use it on `stream`."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back whatever is pooled but not in use."""

    def __repr__(self) -> str:
        return f"cuda:{self.index}" if self.backend == "cuda" else self.backend
