"""Recording launches as a CUDA graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from numbakern.base.integers import round_up
from numbakern.runtime.cuda import driver
from numbakern.runtime.cuda.context import Context
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.memory import Pool
from numbakern.runtime.device import Launch, Storage

_ALIGNMENT, _SLAB = 512, 2 << 20


class Arena:
    """A graph's own memory. The pool cannot serve it: a replay needs the same addresses every time."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context, self._pool = context, pool
        self._slabs: list[int] = []
        self._spare: dict[int, list[int]] = {}
        self._next = self._end = 0

    def take(self, nbytes: int) -> int:
        size = round_up(nbytes, _ALIGNMENT)
        if spare := self._spare.get(size):
            return spare.pop()
        if self._next + size > self._end:
            with self._context.current():
                status, slab = cu.cuMemAlloc(max(size, _SLAB))
                if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                    raise self._pool.exhausted(size)
            self._slabs.append(int(checked((status, slab))))
            self._next, self._end = self._slabs[-1], self._slabs[-1] + max(size, _SLAB)
        self._next += size
        return self._next - size

    def give(self, storage: Storage) -> None:
        """A graph's launches run in order, so a later one may reuse what an earlier one is done with."""
        self._spare.setdefault(round_up(storage.nbytes, _ALIGNMENT), []).append(storage.address)

    @driver.finaliser
    def __del__(self) -> None:
        if self._slabs:
            with self._context.current():
                for slab in self._slabs:
                    cu.cuMemFree(slab)  # it waits for a replay in flight


class Graph:
    """Launches that were recorded on a stream of its own. Calling it is a `Launch` that needs no addresses."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context = context
        self.arena = Arena(context, pool)
        self.reads: dict[Storage, None] = {}
        self.writes: dict[Storage, None] = {}
        """With `reads`, the storage from outside the arena that it uses in place, and keeps alive."""
        self._launches: list[Launch] = []
        self._executable: Any = None
        self.stream = 0

    def note(self, launches: Sequence[Launch], reads: Sequence[Storage], writes: Sequence[Storage]) -> None:
        self._launches += launches
        for seen, used in ((self.reads, reads), (self.writes, writes)):
            seen.update(dict.fromkeys(storage for storage in used if storage.owner is not self.arena))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._context.current():
            self.stream = self._context.new_stream()
            # Relaxed, so that kernels can be loaded and the arena can grow meanwhile, with no trial run.
            checked(cu.cuStreamBeginCapture(self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                yield
            finally:
                status, graph = cu.cuStreamEndCapture(self.stream)
                cu.cuStreamDestroy(self.stream)
                if not status:
                    status, self._executable = cu.cuGraphInstantiate(graph, 0)
                    cu.cuGraphDestroy(graph)
            checked((status,))

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        checked(cu.cuGraphLaunch(self._executable, stream))

    @driver.finaliser
    def __del__(self) -> None:
        if self._executable is not None:
            cu.cuGraphExecDestroy(self._executable)
