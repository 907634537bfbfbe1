"""A GPU's primary context, which PyTorch, CuPy and JAX use too, and its events."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from numbakern.runtime.cuda import driver
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.device import joins
from numbakern.runtime.streams import LEGACY

_dead_events: collections.deque["Event"] = collections.deque()


class Context:
    def __init__(self, index: int) -> None:
        self.handle = checked(cu.cuDevicePrimaryCtxRetain(index))
        self._number = int(self.handle)
        self.spare_events: list[Any] = []
        """The handles of dead events."""

    def enter(self) -> bool:
        """Make this context current. If that returns True, `leave` must restore the caller's."""
        if driver.forked:
            driver.start()
        current = cu.cuCtxGetCurrent()[1]
        # `==` is the quicker test, but bindings whose handles lack `__eq__` need the second.
        if current == self.handle or int(current or 0) == self._number:
            return False
        checked(cu.cuCtxPushCurrent(self.handle))
        return True

    def leave(self) -> None:
        cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """`enter` and `leave`, for code that can spare a microsecond."""
        pushed = self.enter()
        try:
            yield
        finally:
            if pushed:
                self.leave()

    def new_stream(self) -> int:
        """A stream that does not synchronise with the default one."""
        return int(checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


class Event:
    """The end of the work that a stream holds now. It stays valid after the stream is destroyed."""

    __slots__ = ("_spares", "handle", "stream")
    __del__ = joins(_dead_events)
    _spares: list[Any]
    handle: Any

    def __init__(self, context: Context, stream: int | None) -> None:
        """With no stream, it marks the work of all streams."""
        self._spares, self.stream = context.spare_events, stream
        try:
            while not self._spares:
                if hasattr(dead := _dead_events.pop(), "handle"):
                    dead._spares.append(dead.handle)
            self.handle = self._spares.pop()
        except IndexError:
            self.handle = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        if stream is not None:
            checked(cu.cuEventRecord(self.handle, stream or LEGACY))
        elif driver.version() >= 12050:
            checked(cu.cuCtxRecordEvent(context.handle, self.handle))
        else:
            checked(cu.cuCtxSynchronize())

    def precede(self, stream: int) -> None:
        """Order all later work of `stream` after the event."""
        checked(cu.cuStreamWaitEvent(stream or LEGACY, self.handle, 0))

    def reached(self) -> bool:
        return bool(cu.cuEventQuery(self.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        checked(cu.cuEventSynchronize(self.handle))
