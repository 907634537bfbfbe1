"""The interface of a timer of one stream, and the timer of the back ends with no GPU."""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from numbakern.base.errors import DeviceError
from numbakern.runtime import backends


class Reading(NamedTuple):
    seconds: float
    """The time between `start` and `stop`, by the GPU's clock."""
    clock: float | None = None
    """The multiprocessors' mean clock in that time, in Hz, if it could be read."""
    deadlocked: bool = False
    """Whether the blocking kernel gave up before it was released."""


class StreamTimer(ABC):
    stream = 0
    full_clock: float | None = None
    peak_bandwidth: float | None = None

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work."""

    @abstractmethod
    def flush(self) -> None:
        """Queue work that leaves nothing of use in L2."""

    @abstractmethod
    def start(self, hold: float) -> None:
        """Queue a blocking kernel that holds the stream for at most `hold` seconds, and then the first event."""

    @abstractmethod
    def stop(self) -> None:
        """Queue the second event."""

    @abstractmethod
    def release(self) -> None:
        """Let the blocking kernel end."""

    @abstractmethod
    def read(self) -> Reading:
        """Wait for the second event."""


class CpuTimer(StreamTimer):
    """The back ends with no GPU have only the host's clock."""

    def synchronize(self) -> None:
        backends.synchronize()

    def _refuse(self, *_: float) -> Reading:
        raise DeviceError(
            f"Cold and batch samples need a GPU, and the back end is {backends.backend()}. "
            'Use the cuda back end, or mode="wall".'
        )

    flush = start = stop = read = _refuse  # type: ignore[assignment]

    def release(self) -> None:
        pass
