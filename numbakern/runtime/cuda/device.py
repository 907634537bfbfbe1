"""One GPU."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

from cuda.bindings import driver as cu

from numbakern.base.hardware import Hardware
from numbakern.base.launch import Argument, Binary, Geometry
from numbakern.runtime.cuda import driver, ordering
from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.graphs import Arena, Graph
from numbakern.runtime.cuda.launches import BoundLaunch, Module
from numbakern.runtime.cuda.memory import Pool
from numbakern.runtime.cuda.transfers import Transfers
from numbakern.runtime.device import Bytes, Device, Launch, Storage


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
        self.transfers = Transfers(self.context)
        self._modules: weakref.WeakKeyDictionary[Binary, Module] = weakref.WeakKeyDictionary()
        self._recording: dict[int, Graph] = {}

    def allocate(self, nbytes: int, stream: int) -> Storage:
        if not nbytes:
            return Storage(self, 0, 0)
        if not stream:
            return self.pool.for_default_stream(self, nbytes)
        if graph := self._recording.get(stream):
            return Storage(self, graph.arena.take(nbytes), nbytes, graph.arena)
        storage = Storage(self, self.pool.take(nbytes, stream), nbytes)
        storage.usage = ordering.Usage()
        return storage

    def free(self, storage: Storage) -> None:
        if not storage.nbytes or driver.forked:
            return
        if type(storage.owner) is Arena:
            storage.owner.give(storage)
        else:
            self.pool.give(storage)

    def upload(self, storage: Storage, source: Bytes, stream: int) -> None:
        self._refuse_in_graph(stream, "A NumPy array cannot be copied to the GPU")
        self.run([lambda _, stream: self.transfers.upload(storage.address, source, stream)], (), stream, (), [storage])

    def download(self, storage: Storage, address: int, nbytes: int, stream: int, into: Bytes | None = None) -> Bytes:
        self._refuse_in_graph(stream, "An array cannot be copied to the host")
        with self.context.current():
            ordering.before(self.context, stream, [storage], ())
            result = self.transfers.download(address, nbytes, stream, into)
            self.pool.return_borrowed()
        return result

    def _refuse_in_graph(self, stream: int, transfer: str) -> None:
        if stream in self._recording:
            raise ValueError(
                f"{transfer} inside nk.capture, because a replay could not repeat it. "
                "Pass it as an argument, or move it with nk.asarray or nk.asnumpy outside the function."
            )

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
        ordered = stream != 0
        for storage in reads:
            if storage.usage is not None or storage.producer is not None:
                ordered = True
        for storage in writes:
            if storage.usage is not None or storage.producer is not None:
                ordered = True
        if stream and (graph := self._recording.get(stream)):
            graph.note(launches, reads, writes)
            ordered = False
        pushed = self.context.enter()
        try:
            if ordered:
                ordering.before(self.context, stream, reads, writes)
            for launch in launches:
                launch(addresses, stream)
            if ordered:
                ordering.after(self.context, stream, reads, writes)
        finally:
            if pushed:
                self.context.leave()

    def share(self, storage: Storage, stream: int | None) -> None:
        if stream is not None:
            with self.context.current():
                ordering.before(self.context, stream, (), [storage])
        storage.producer = storage.producer or _default_stream
        if stream != 0:
            with self.context.current():
                storage.usage = storage.usage or ordering.Usage(Event(self.context, 0))
            storage.usage.unknown_streams = True

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Graph]:
        """Record what is sent to the graph's `stream`, in place of running it."""
        graph = Graph(self.context, self.pool)
        with graph.recording():
            self._recording[graph.stream] = graph
            try:
                yield graph
            finally:
                del self._recording[graph.stream]

    def synchronize(self) -> None:
        with self.context.current():
            driver.checked(cu.cuCtxSynchronize())
            self.pool.return_borrowed()

    def release_memory(self) -> None:
        with self.context.current():
            self.pool.trim()
            self.transfers.clear()


def _default_stream() -> int:
    return 0
