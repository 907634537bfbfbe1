"""Copies between NumPy's memory and the GPU.

The driver copies ordinary memory through one small pinned buffer on one thread, at a tenth of the link's speed. Here
several threads each move chunks through pinned blocks, and a large result lands directly in pinned memory.
A strided or byte-swapped array is packed by the same copy, so it is never copied whole on the host.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from numbakern.base.integers import ceil_div, round_up
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.pinned import Results, Ring
from numbakern.runtime.device import Bytes, unpacked
from numbakern.runtime.streams import LEGACY, PER_THREAD

_SMALL = 64 << 10
_SMALLEST_CHUNK, _CHUNK = 1 << 20, 4 << 20
"""A copy is shared among all the threads, in chunks between these sizes."""
_PINNED_RESULT = 1 << 20
_THREADS = min(8, os.cpu_count() or 1)


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._small, self._chunks = Ring(context, _SMALL, 64), Ring(context, _CHUNK, 2 * _THREADS)
        self.results = Results(context)

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        ring = self._small if source.nbytes <= _SMALL else self._chunks

        def send(offset: int, data: NDArray[Any]) -> None:
            block = ring.take()
            unpacked(block.memory, data)[...] = data
            checked(cu.cuMemcpyHtoDAsync(address + offset, block.address, data.nbytes, stream or LEGACY))
            ring.give(block, Event(self._context, stream))

        if source.nbytes > _SMALLEST_CHUNK:
            self._in_chunks(send, source, stream)
        elif source.nbytes:
            send(0, source)

    def pinned(self, nbytes: int) -> Bytes | None:
        return self.results.take(nbytes) if nbytes >= _PINNED_RESULT else None

    def download(self, address: int, nbytes: int, stream: int, into: NDArray[Any] | None) -> NDArray[Any]:
        pinned = self.pinned(nbytes) if into is None else None
        target = pinned if pinned is not None else into if into is not None else np.empty(nbytes, np.uint8)

        def fetch(destination: int, offset: int, size: int) -> None:
            if size:  # even an empty array is waited for, since its kernel may have found an error
                checked(cu.cuMemcpyDtoHAsync(destination, address + offset, size, stream or LEGACY))
            Event(self._context, stream).wait()

        def receive(offset: int, data: NDArray[Any]) -> None:
            block = self._chunks.take()
            fetch(block.address, offset, data.nbytes)
            data[...] = unpacked(block.memory, data)
            self._chunks.give(block, None)

        if pinned is None and nbytes >= _PINNED_RESULT:
            self._in_chunks(receive, target, stream)
        elif target.flags.c_contiguous and target.dtype.isnative:
            fetch(target.ctypes.data, 0, nbytes)
        else:
            target[...] = unpacked(self.download(address, nbytes, stream, None), target)
        return target

    @functools.cached_property
    def _workers(self) -> futures.Executor:
        return futures.ThreadPoolExecutor(_THREADS, "numbakern-staging")

    def _in_chunks(self, move: Callable[[int, NDArray[Any]], None], array: NDArray[Any], stream: int) -> None:
        """Call `move` with each chunk's offset on the device, and its part of `array`."""
        share = round_up(ceil_div(array.nbytes, _THREADS), _SMALL)
        size = min(max(share, _SMALLEST_CHUNK), _CHUNK)
        pieces = collections.deque(arithmetic.chunks(array.shape, array.itemsize, size))

        def work() -> None:
            with self._context.current():
                while pieces:
                    try:
                        offset, key = pieces.popleft()
                    except IndexError:  # another thread took the last one
                        return
                    move(offset, array[key])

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
