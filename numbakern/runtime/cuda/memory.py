"""Device memory: the driver's stream-ordered pool, with a few freed blocks kept in front of it."""

import collections
import contextlib
from typing import Any

from cuda.bindings import driver as cu

from numbakern.base.errors import DeviceError
from numbakern.runtime.cuda import driver, ordering, releases
from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.device import Device, Storage, joins
from numbakern.runtime.streams import LEGACY

_SMALLEST_BITS, _LARGEST_BITS = 9, 20
"""Small blocks come in powers of two, between these exponents."""
_BLOCKS_OF_A_SIZE = 16
_MEDIUM_BYTES, _MEDIUM_BLOCKS = 16 << 20, 8
"""Larger blocks keep their exact size. Up to this one a kernel can be quicker than the driver's allocation."""
_BATCH_OWNERS, _BATCH_BYTES = 64, 4 << 20
"""An event costs as much as a launch, so other libraries' arrays wait to share one until they reach either."""
_OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class Allocation(Storage, releases.Deferred):
    """Memory of the pool, or of another library."""

    __slots__ = ()
    device: Any

    def release(self) -> None:
        if hasattr(self, "status"):
            self.device.pool.give(self)


def _small_blocks() -> tuple[Any, collections.deque[Any]]:
    """A class for small allocations of one size, and the spares of that size, which they join when they die."""
    spares: collections.deque[Any] = collections.deque()

    class Block(Allocation):
        __slots__ = ()
        __init__ = object.__init__  # the pool fills in the fields, which is quicker than a call of `Storage.__init__`
        __del__ = joins(spares)

    return Block, spares


class Pool:
    """Freed memory stays in the pool until `trim`, since taking it from the driver again costs milliseconds."""

    def __init__(self, context: Context, index: int) -> None:
        self._context = context
        self._total = int(checked(cu.cuDeviceTotalMem(index)))
        self._reclaiming = context.new_stream()
        self._sizes = {bits: _small_blocks() for bits in range(_SMALLEST_BITS, _LARGEST_BITS + 1)}
        self._small = self._sizes | dict.fromkeys(range(_SMALLEST_BITS), self._sizes[_SMALLEST_BITS])
        """The class and the spares for `nbytes`, under `(nbytes - 1).bit_length()`."""
        self._medium = collections.deque[tuple[int, int]]()
        """The sizes and addresses of the last that were freed."""
        self._borrowed: collections.deque[tuple[Event, Any]] = collections.deque()
        self._batch = collections.deque[Any]()
        """The owners of borrowed memory that only the default stream has used, and that have no event yet."""
        self._batch_bytes = 0.0
        self._holds_much = False
        """Whether much memory may be waiting for its event, which is then asked for at every chance."""
        self._handle = None
        if driver.attribute(index, "MEMORY_POOLS_SUPPORTED"):
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
            self._handle = checked(cu.cuMemPoolCreate(properties))
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            checked(cu.cuMemPoolSetAttribute(self._handle, threshold, cu.cuuint64_t(2**64 - 1)))

    def for_default_stream(self, device: Device, nbytes: int) -> Storage:
        small = self._small.get((nbytes - 1).bit_length())
        if small is None:
            if releases.pending:
                releases.collect()
            return Allocation(device, self._medium_spare(nbytes) or self.take(nbytes, 0), nbytes)
        kind, spares = small
        address = 0
        try:
            if spares:
                spare = spares.pop()
                if spare.usage is None:
                    address = spare.address
                else:
                    releases.pending.append(spare)
        except (IndexError, AttributeError):  # another thread took the last one, or Ctrl-C left it blank
            pass
        address = address or self.take(nbytes, 0)
        block: Storage = kind()
        block.device, block.address, block.nbytes = device, address, nbytes
        block.owner = block.sharer = block.usage = None
        block.status = 0
        return block

    def collect(self, keep: int = _BLOCKS_OF_A_SIZE) -> None:
        """Release what has died, but for `keep` small blocks of each size."""
        for _, spares in self._sizes.values():
            while len(spares) > keep:
                with contextlib.suppress(IndexError):
                    releases.pending.append(spares.popleft())
        releases.collect()

    def _medium_spare(self, nbytes: int) -> int:
        for spare in reversed(self._medium.copy()):
            if spare[0] == nbytes:
                try:
                    self._medium.remove(spare)
                except ValueError:  # another thread took it
                    continue
                return spare[1]
        return 0

    def take(self, nbytes: int, stream: int) -> int:
        """The address of new memory from the driver's pool."""
        if (bits := (nbytes - 1).bit_length()) <= _LARGEST_BITS:
            nbytes = 1 << max(bits, _SMALLEST_BITS)
        pushed = self._context.enter()
        try:
            self.collect()
            status, address = self._ask(nbytes, stream)
            if status == _OUT_OF_MEMORY:
                self.trim()
                status, address = self._ask(nbytes, stream)
            if status == _OUT_OF_MEMORY:
                raise self.exhausted(nbytes)
            return int(checked((status, address)))
        finally:
            if pushed:
                self._context.leave()

    def exhausted(self, nbytes: int) -> DeviceError:
        free = checked(cu.cuMemGetInfo())[0]
        return DeviceError(
            f"The GPU is out of memory: {nbytes / 2**30:.2f} GiB were asked for, and {free / 2**30:.2f} of "
            f"{self._total / 2**30:.2f} GiB are free. Free some arrays, or work in smaller pieces."
        )

    def _ask(self, nbytes: int, stream: int) -> tuple[Any, Any]:
        if nbytes > self._total:
            return _OUT_OF_MEMORY, None
        if self._handle is None:
            return cu.cuMemAlloc(nbytes)
        return cu.cuMemAllocFromPoolAsync(nbytes, self._handle, stream or LEGACY)

    def give(self, storage: Storage) -> None:
        """Free our own memory, or let go of another library's, after the work that uses it."""
        address = storage.address
        if storage.usage is None and storage.owner is not None:
            self._batch.append(storage.owner)
            self._batch_bytes += storage.sharer.held_bytes if storage.sharer else _BATCH_BYTES
            if self._batch_bytes >= _BATCH_BYTES or len(self._batch) >= _BATCH_OWNERS:
                self.fence_borrowed()
            elif self._holds_much:
                with self._context.current():
                    self.return_borrowed()
            return
        if storage.usage is None and 1 << _LARGEST_BITS < storage.nbytes <= _MEDIUM_BYTES:
            self._medium.append((storage.nbytes, address))
            if len(self._medium) <= _MEDIUM_BLOCKS:
                return
            try:
                address = self._medium.popleft()[1]
            except IndexError:  # other threads took them all
                return
        pushed = self._context.enter()
        try:
            stream = 0 if storage.usage is None else self._gather(storage)
            if storage.owner is None:
                self._free(address, stream)
            else:
                self.return_borrowed()
                self._borrowed.append((Event(self._context, stream), storage.owner))
                self._holds_much = True
        finally:
            if pushed:
                self._context.leave()

    def _gather(self, storage: Storage) -> int:
        """A stream that comes after every use. It is our own, because a user's may be gone by now."""
        events = storage.usage.events()
        ordering.unreleased.discard(storage.usage)
        if storage.usage.unknown_streams:
            events.append(Event(self._context, None))
        elif storage.sharer is not None and storage.owner is None:
            events.append(Event(self._context, 0))
        for event in events:
            event.precede(self._reclaiming)
        return self._reclaiming

    def _free(self, address: int, stream: int) -> None:
        if self._handle is None:
            cu.cuMemFree(address)
        else:
            cu.cuMemFreeAsync(address, stream or LEGACY)

    def fence_borrowed(self) -> None:
        """Record the event that the batch waits for. Its owners are taken first, so the event follows their uses."""
        owners, nbytes, self._batch_bytes = [], self._batch_bytes, 0
        with contextlib.suppress(IndexError):
            while True:
                owners.append(self._batch.popleft())
        if owners:
            with self._context.current():
                self.return_borrowed()
                self._borrowed.append((Event(self._context, 0), owners))
                self._holds_much |= nbytes >= _BATCH_BYTES

    def return_borrowed(self) -> None:
        """Drop the foreign arrays that the GPU has finished with."""
        while self._borrowed:
            try:
                oldest = self._borrowed.popleft()
            except IndexError:
                return
            if not oldest[0].reached():
                self._borrowed.appendleft(oldest)
                return
        self._holds_much = False

    def drop_spares(self) -> None:
        self.collect(keep=0)
        while self._medium:
            self._free(self._medium.pop()[1], 0)

    def trim(self) -> None:
        self.drop_spares()
        self.fence_borrowed()
        for stream in (LEGACY, self._reclaiming):  # all that is freed is freed on these
            checked(cu.cuStreamSynchronize(stream))
        self.return_borrowed()
        if self._handle is not None:
            checked(cu.cuMemPoolTrimTo(self._handle, 0))

    def peak(self, *, reset: bool = False) -> int:
        """The most bytes that were in use at once since the last reset."""
        if self._handle is None:
            return 0
        high = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH
        if reset:
            checked(cu.cuMemPoolSetAttribute(self._handle, high, cu.cuuint64_t(0)))
        return int(checked(cu.cuMemPoolGetAttribute(self._handle, high)))

    def in_use(self) -> int:
        """The bytes that are taken from the driver's pool now."""
        return self._count(cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)

    def available(self, wanted: int) -> int:
        """The bytes that `take` could give. The card is asked only if the pool has less than `wanted` idle."""
        self.collect()
        if (idle := self._idle()) >= wanted:
            return idle
        if (free := int(checked(cu.cuMemGetInfo())[0]) + idle) >= wanted:
            return free
        self.drop_spares()
        return int(checked(cu.cuMemGetInfo())[0]) + self._idle()

    def _idle(self) -> int:
        return max(self._count(cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) - self.in_use(), 0)

    def _count(self, attribute: Any) -> int:
        return 0 if self._handle is None else int(checked(cu.cuMemPoolGetAttribute(self._handle, attribute)))
