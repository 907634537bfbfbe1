"""One sample of one callable, in each mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base.errors import DeviceError
from numbakern.bench.stream_timer import StreamTimer

_BATCH_SECONDS = 2e-3
_MOST_CALLS = 128
"""The calls of one batch must be few enough for the driver's queue, as a full one makes the host wait."""
_HELD_CALLS = 8


class DeadlockError(DeviceError):
    """A callable waited for the GPU while the timer was holding its stream."""


@dataclass(frozen=True)
class Launch:
    """What `state.exec` passes to its callable."""

    stream: int
    """The handle of the stream that is being timed."""


class Timer:
    """A timer marks the part of a callable that is timed. Call `start` and then `stop`, once each."""

    def __init__(self, start: Callable[[], None] = lambda: None, stop: Callable[[], None] = lambda: None) -> None:
        self._start, self._stop = start, stop
        self._calls = 0

    def start(self) -> None:
        if self._calls:
            raise ValueError("timer.start() was called twice; expected one start and one stop in each call")
        self._calls = 1
        self._start()

    def stop(self) -> None:
        if self._calls != 1:
            raise ValueError("timer.stop() was called with no timer running; expected timer.start() first")
        self._calls = 2
        self._stop()


class Launcher(NamedTuple):
    """A callable to time."""

    call: Callable[..., Any]
    manual: bool = False
    """Whether the callable takes a `Timer`."""
    sync: bool = False
    may_sync: bool = False
    """Whether a deadlock only turns `sync` on. A peer's insides are not ours to know."""

    def run(self, timer: Timer | None = None) -> Any:
        timer = timer or Timer()
        if not self.manual:
            timer.start()
            result = self.call()
            timer.stop()
            return result
        result = self.call(timer)
        if timer._calls != 2:
            missing = "stop" if timer._calls else "start"
            raise ValueError(f"fn never called timer.{missing}(); with timer=True it must call start and then stop")
        return result


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    clock: float | None = None


class Sampler:
    def __init__(self, stream_timer: StreamTimer, launcher: Launcher, mode: str, deadlock_timeout: float) -> None:
        self._stream_timer, self._launcher, self._mode = stream_timer, launcher, mode
        self._hold = 0.0 if launcher.sync else deadlock_timeout
        self._began = self._ended = 0.0
        self._calls = 1
        self._has_waited = False
        """One wait is forgiven. A call may happen to unload a dead kernel, which waits for the GPU."""

    def warm_up(self) -> None:
        """The first call compiles and allocates. The second sizes a batch."""
        self._launcher.run()
        if self._mode in ("batch", "host"):
            once = max(self._wall().seconds, _BATCH_SECONDS / _MOST_CALLS)
            self._calls = max(1, round(_BATCH_SECONDS / once))
        self._stream_timer.synchronize()

    def sample(self) -> Sample:
        if self._mode in ("host", "wall"):
            return self._host() if self._mode == "host" else self._wall()
        try:
            self._cold() if self._mode == "cold" else self._batch()
        except BaseException:
            self._stream_timer.release()
            self._stream_timer.synchronize()
            raise
        reading = self._stream_timer.read()
        cpu_seconds = self._stream_timer.now() - self._began
        if not reading.deadlocked:
            return Sample(reading.seconds / self._calls, cpu_seconds / self._calls, reading.clock)
        if self._launcher.may_sync:
            self._hold = 0.0
        elif self._has_waited:
            raise DeadlockError(
                f"The timer held the stream for {self._hold:g} s and the callable did not return. It probably waits "
                "for the GPU, as a copy to the host does, or queues more work than the driver holds. "
                "Pass sync=True to time it with no hold, or raise deadlock_timeout."
            )
        self._has_waited = True
        return self.sample()

    def _start(self) -> None:
        if not self._hold:
            self._stream_timer.synchronize()
        self._stream_timer.start(self._hold)
        self._began = self._stream_timer.now()

    def _release(self) -> None:
        if self._hold:
            self._began = self._stream_timer.now()
        self._stream_timer.release()

    def _cold(self) -> None:
        # The flush comes at the timer's start, so that what a callable sets up before it is cold too.
        def start() -> None:
            self._stream_timer.flush()
            self._start()

        def stop() -> None:
            self._stream_timer.stop()
            self._release()

        self._launcher.run(Timer(start, stop))

    def _batch(self) -> None:
        held = min(self._calls, _HELD_CALLS)
        self._start()
        for index in range(self._calls):
            self._launcher.call()
            if index + 1 == held and held < self._calls:
                self._release()
        self._stream_timer.stop()
        if held == self._calls:
            self._release()

    def _host(self) -> Sample:
        self._stream_timer.synchronize()
        began = self._stream_timer.now()
        for _ in range(self._calls):
            self._launcher.call()
        seconds = (self._stream_timer.now() - began) / self._calls
        self._stream_timer.synchronize()
        return Sample(seconds, seconds)

    def _wall(self) -> Sample:
        def start() -> None:
            self._stream_timer.synchronize()
            self._began = self._stream_timer.now()

        def stop() -> None:
            self._stream_timer.synchronize()
            self._ended = self._stream_timer.now()

        self._launcher.run(Timer(start, stop))
        return Sample(self._ended - self._began, self._ended - self._began)
