"""One GPU."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from numbakern.base.hardware import Hardware
from numbakern.base.launch import Argument, Binary, Geometry
from numbakern.runtime import streams
from numbakern.runtime.cuda import clusters, driver, ordering, releases
from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.graphs import Graph
from numbakern.runtime.cuda.launches import BoundLaunch, Module
from numbakern.runtime.cuda.memory import Allocation, Pool
from numbakern.runtime.cuda.transfers import Transfers
from numbakern.runtime.device import Bytes, Device, Launch, Sharer, Storage, recordings


class CudaDevice(Device):
    backend = "cuda"
    hardware: Hardware

    def __init__(self, index: int) -> None:
        driver.start()
        if not 0 <= index < driver.count():
            raise ValueError(f"device is {index}; expected a GPU's number, from 0 to {driver.count() - 1}")
        self.index, self.hardware = index, driver.describe(index)
        if self.hardware.capability < driver.OLDEST_CAPABILITY:
            raise driver.too_old(self.hardware)
        self.context = Context(index)
        with self.context.current():
            self.pool = Pool(self.context, index)
            self.hardware = dataclasses.replace(self.hardware, max_cluster=clusters.largest(self.hardware))
        self.transfers = Transfers(self.context)
        self._copy_streams = collections.deque[tuple[int, int]]()
        self._modules: weakref.WeakKeyDictionary[Binary, Module] = weakref.WeakKeyDictionary()

    def allocate(self, nbytes: int, stream: int) -> Storage:
        if not nbytes:
            return Storage(self, 0, 0)
        if not stream:
            return self.pool.for_default_stream(self, nbytes)
        if stream in recordings:
            return recordings[stream].allocate(self, nbytes)
        storage = Allocation(self, self.pool.take(nbytes, stream), nbytes)
        storage.usage = ordering.Usage()
        return storage

    def borrow(self, address: int, nbytes: int, owner: object) -> Storage:
        if releases.pending:
            releases.collect()
        return (Allocation if nbytes else Storage)(self, address, nbytes, owner)

    def mapped_page(self, nbytes: int) -> tuple[int, Bytes]:
        with self.context.current():
            host = int(driver.checked(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            address = int(driver.checked(cu.cuMemHostGetDevicePointer(host, 0)))
        return address, np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(host))

    def upload(self, storage: Storage, source: NDArray[Any], stream: int) -> None:
        self.run([lambda _, stream: self.transfers.upload(storage.address, source, stream)], (), stream, (), [storage])

    def download(self, storage: Storage, address: int, nbytes: int, stream: int, into: Bytes | None = None) -> Bytes:
        with self.context.current():
            releases.collect()
            self.pool.fence_borrowed()
            ordering.before(self.context, stream, [storage], ())
            result = self.transfers.download(address, nbytes, stream, into)
            self.pool.return_borrowed()
        return result

    def pinned(self, nbytes: int) -> Bytes | None:
        with self.context.current():
            releases.collect()  # results that have died give their blocks back
            return self.transfers.pinned(nbytes)

    def start_download(self, storage: Storage, address: int, into: Bytes, stream: int) -> None:
        def copy(_: Sequence[int], stream: int) -> None:
            driver.checked(cu.cuMemcpyDtoHAsync(into.ctypes.data, address, into.size, stream or streams.LEGACY))

        self.run([copy], (), stream, [storage], ())

    def fence(self, stream: int) -> Callable[[], None]:
        with self.context.current():
            return Event(self.context, stream).wait

    @contextlib.contextmanager
    def copy_streams(self) -> Iterator[tuple[int, int]]:
        with self.context.current():
            try:
                pair = self._copy_streams.pop()
            except IndexError:
                pair = self.context.new_stream(), self.context.new_stream()
            try:
                yield pair
            finally:
                self._copy_streams.append(pair)

    def free_memory(self, wanted: int) -> float:
        with self.context.current():
            return self.pool.available(wanted)

    def bind(self, binary: Binary, geometry: Geometry, arguments: Sequence[Argument]) -> Launch:
        module = self._modules.get(binary)
        if module is None:
            with self.context.current():
                module = self._modules[binary] = Module(self.context, binary, self.hardware.shared_per_block)
        return BoundLaunch(module, geometry, arguments).launch

    def run(
        self,
        launches: Sequence[Launch],
        addresses: Sequence[int],
        stream: int,
        reads: Sequence[Storage],
        writes: Sequence[Storage],
    ) -> None:
        ordered, status = stream != 0, 0
        if ordered and stream in recordings:
            return recordings[stream].note(self, launches, addresses, reads, writes)
        for storage in reads:
            status |= storage.status
            if storage.usage is not None or (storage.sharer is not None and (ordered or any(storage.sharer.streams()))):
                ordered = True
        for storage in writes:
            if storage.usage is not None or storage.sharer is not None:
                ordered = True
        pushed = self.context.enter()
        try:
            foreign = ordering.before(self.context, stream, reads, writes) if ordered else None
            try:
                for launch in launches:
                    if bits := launch(addresses, stream):
                        status |= bits
            finally:  # after Ctrl-C too, since some of the launches may have been made
                if foreign is not None:
                    ordering.after(self.context, stream, reads, writes, foreign)
        finally:
            if pushed:
                self.context.leave()
        if status:
            for storage in writes:
                storage.status |= status
        return None

    def graph(self, replay: Launch) -> Launch:
        return Graph(self.context, replay)

    def share(self, storage: Storage, stream: int | None) -> None:
        if not storage.nbytes:
            return
        if stream is not None:
            with self.context.current():
                ordering.before(self.context, stream, (), [storage])
        anywhere = functools.partial(streams.of_other_libraries, self.index)
        storage.sharer = Sharer(anywhere) if storage.sharer is None else storage.sharer._replace(streams=anywhere)
        if stream != 0:
            with self.context.current():
                storage.usage = storage.usage or ordering.Usage(Event(self.context, 0))
            storage.usage.unknown_streams = True

    def synchronize(self) -> None:
        with self.context.current():
            self.pool.collect()
            self.pool.fence_borrowed()
            driver.checked(cu.cuCtxSynchronize())
            self.pool.return_borrowed()

    def release_memory(self) -> None:
        with self.context.current():
            releases.collect()  # results that have died give their pinned blocks back
            self.transfers.clear()
            self.pool.trim()
