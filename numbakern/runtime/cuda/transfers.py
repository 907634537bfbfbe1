"""Copies between NumPy's memory and the GPU.

The driver copies ordinary memory through one small pinned buffer on one thread, at a tenth of the link's speed. Here
several threads each move chunks through pinned blocks, and a large result lands directly in pinned memory.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable
from concurrent import futures

import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.pinned import Results, Ring
from numbakern.runtime.device import Bytes
from numbakern.runtime.streams import LEGACY, PER_THREAD

_SMALL, _CHUNK = 64 << 10, 4 << 20
_PINNED_RESULT = 1 << 20
_THREADS = min(8, os.cpu_count() or 1)


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._small, self._chunks = Ring(context, _SMALL, 64), Ring(context, _CHUNK, 2 * _THREADS)
        self.results = Results(context)

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        ring = self._small if source.size <= _SMALL else self._chunks

        def send(piece: slice) -> None:
            block, data = ring.take(), source[piece]
            block.memory[: data.size] = data
            checked(cu.cuMemcpyHtoDAsync(address + piece.start, block.address, data.size, stream or LEGACY))
            ring.give(block, Event(self._context, stream))

        self._in_chunks(send, source.size, stream)

    def download(self, address: int, nbytes: int, stream: int, into: Bytes | None) -> Bytes:
        pinned = self.results.take(nbytes) if into is None and nbytes >= _PINNED_RESULT else None
        target = pinned if pinned is not None else into if into is not None else np.empty(nbytes, np.uint8)

        def fetch(destination: int, start: int, size: int) -> None:
            if size:  # even an empty array is waited for, since its kernel may have found an error
                checked(cu.cuMemcpyDtoHAsync(destination, address + start, size, stream or LEGACY))
            Event(self._context, stream).wait()

        def receive(piece: slice) -> None:
            block, data = self._chunks.take(), target[piece]
            fetch(block.address, piece.start, data.size)
            data[:] = block.memory[: data.size]
            self._chunks.give(block, None)

        if pinned is None and nbytes >= _PINNED_RESULT:
            self._in_chunks(receive, nbytes, stream)
        else:
            fetch(target.ctypes.data, 0, nbytes)
        return target

    @functools.cached_property
    def _workers(self) -> futures.Executor:
        return futures.ThreadPoolExecutor(_THREADS, "numbakern-staging")

    def _in_chunks(self, move: Callable[[slice], None], nbytes: int, stream: int) -> None:
        pieces = collections.deque(slice(start, start + _CHUNK) for start in range(0, nbytes, _CHUNK))

        def work() -> None:
            with self._context.current():
                while pieces:
                    try:
                        piece = pieces.popleft()
                    except IndexError:  # another thread took the last one
                        return
                    move(piece)

        helpers = []
        try:
            for _ in range(0 if stream == PER_THREAD else min(_THREADS, len(pieces)) - 1):
                with contextlib.suppress(RuntimeError):  # once the main thread has ended, this one works alone
                    helpers.append(self._workers.submit(work))
            work()
        finally:
            pieces.clear()
            if helpers:
                futures.wait(helpers)
        for helper in helpers:
            helper.result()

    def clear(self) -> None:
        for pool in (self._small, self._chunks, self.results):
            pool.clear()
