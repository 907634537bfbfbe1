"""What a back end provides. Streams are integer handles, and 0 is the default stream."""

import collections
import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from numbakern.base.hardware import Hardware
from numbakern.base.launch import Argument, Binary, Geometry
from numbakern.runtime.status import StatusWords

Bytes = NDArray[Any]
"""A flat, contiguous array of uint8."""

Launch = Callable[[Sequence[int], int], int | None]
"""A kernel with its arguments bound. It takes the address of each of the call's buffers, and a stream. If it can report
a fault, it returns the bit of the status word that it was given."""


recordings: dict[int, Any] = {}
"""Each `Recording` that is in progress, under the handle that stands for its stream."""


def unpacked(memory: Bytes, like: NDArray[Any]) -> NDArray[Any]:
    """The start of `memory` as a C-contiguous array with the shape and dtype of `like`, in native byte order."""
    dtype = like.dtype if like.dtype.isnative else like.dtype.newbyteorder("=")
    return memory[: like.nbytes].view(dtype).reshape(like.shape)


def joins(queue: collections.deque[Any]) -> Any:
    """A `__del__` that appends the dead object to `queue`, where it lives on until it is dropped again.

    It runs no Python code. Python delivers Ctrl-C to whatever code is running, and ignores what a `__del__` raises.
    """
    return property(functools.partial(functools.partial, queue.append))


class Sharer(NamedTuple):
    """Another library that uses the same memory."""

    streams: Callable[[], Iterable[int]]
    """Gives the streams that it works on now."""
    wrote: Callable[[], None] = lambda: None
    """Tells it that we have written to the memory."""
    held_bytes: float = math.inf
    """How much of its memory we keep from it, for as long as we hold the storage's owner."""


class Storage:
    """One allocation. A device that must take it back when its last view dies hands out a subclass."""

    __slots__ = ("address", "device", "nbytes", "owner", "sharer", "status", "usage")

    def __init__(self, device: "Device", address: int, nbytes: int, owner: Any = None) -> None:
        self.device, self.address, self.nbytes = device, address, nbytes
        self.owner = owner
        """What keeps the memory alive, if the device did not allocate it."""
        self.sharer: Sharer | None = None
        self.usage: Any = None
        """The device's record of work on other streams. None while only the default stream has been involved."""
        self.status = 0
        """A bit for each status word that a kernel behind its contents could have reported to."""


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

    def borrow(self, address: int, nbytes: int, owner: Any) -> Storage:
        """Memory that `owner` keeps alive."""
        return Storage(self, address, nbytes, owner)

    def on_host(self, storage: Storage) -> Bytes:
        """The memory itself, where the host can reach it."""
        raise NotImplementedError

    def upload(self, storage: Storage, source: NDArray[Any], stream: int) -> None:
        """Fill fresh storage with the elements of `source` in C order. It may be changed as soon as this returns."""
        unpacked(self.on_host(storage), source)[...] = source

    def download(self, storage: Storage, address: int, nbytes: int, stream: int, into: Bytes | None = None) -> Bytes:
        """Wait for, and return, the bytes at `address`. They fill `into`, which may be any array, in C order."""
        start = address - storage.address
        source = self.on_host(storage)[start : start + nbytes]
        if into is None:
            return source.copy()
        into[...] = unpacked(source, into)
        return into

    def pinned(self, nbytes: int) -> Bytes | None:
        """Host memory for a result, if some can be had that `start_download` can write."""
        return None

    def start_download(self, storage: Storage, address: int, into: Bytes, stream: int) -> None:
        """Queue a copy into `pinned` memory. The caller must keep that until a `fence` has been waited for."""
        raise NotImplementedError

    def fence(self, stream: int) -> Callable[[], None]:
        """A function that waits for the work that `stream` holds now."""
        return lambda: None

    @contextlib.contextmanager
    def copy_streams(self) -> Iterator[tuple[int, int]]:
        """A stream for uploads and one for downloads, which no other call uses meanwhile."""
        yield 0, 0

    def free_memory(self, wanted: int) -> float:
        """The bytes that could be allocated now. It may stop counting at `wanted`."""
        return math.inf

    def bind(self, binary: Binary, geometry: Geometry, arguments: Sequence[Argument]) -> Launch:
        raise NotImplementedError(f"The {self.backend} back end runs no kernels")

    def launches_for(self, program: Any) -> list[Launch]:
        """Compile and bind the launches of a `Program`."""
        return [launch.bind(self) for launch in program.launches]

    def run(
        self,
        launches: Sequence[Launch],
        addresses: Sequence[int],
        stream: int,
        reads: Sequence[Storage],
        writes: Sequence[Storage],
    ) -> None:
        """Queue launches after all earlier work that conflicts with what they read and write."""
        if stream in recordings:
            return recordings[stream].note(self, launches, addresses, reads, writes)
        status = 0
        for storage in reads:
            status |= storage.status
        for launch in launches:
            status |= launch(addresses, stream) or 0
        for storage in writes:
            storage.status |= status
        return None

    def graph(self, replay: Launch) -> Launch:
        """The quickest way to repeat what `replay` launches."""
        return replay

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
