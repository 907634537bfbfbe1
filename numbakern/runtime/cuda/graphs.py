"""A recording as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from numbakern.runtime.cuda.context import Context
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.releases import Deferred
from numbakern.runtime.device import Launch
from numbakern.runtime.streams import LEGACY


class Graph(Deferred):
    """Calling it does what `replay` does, in one launch."""

    _executable: Any = None

    def __init__(self, context: Context, replay: Launch) -> None:
        self._replay = replay
        with context.current():
            stream = context.new_stream()
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._status = replay((), stream)
            finally:
                status, graph = cu.cuStreamEndCapture(stream)
                cu.cuStreamDestroy(stream)
                if not status:
                    status, self._executable = cu.cuGraphInstantiate(graph, 0)
                    cu.cuGraphDestroy(graph)
            checked((status,))

    def __call__(self, addresses: Sequence[int], stream: int) -> int | None:
        if stream and checked(cu.cuStreamIsCapturing(stream)):  # a graph cannot be launched into a capture
            return self._replay(addresses, stream)
        checked(cu.cuGraphLaunch(self._executable, stream or LEGACY))
        return self._status

    def release(self) -> None:
        if self._executable is not None:
            cu.cuGraphExecDestroy(self._executable)
