"""One sample of one callable, in each mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base.errors import DeviceError
from numbakern.bench.rig import Rig

_BATCH_SECONDS = 2e-3
_MOST_CALLS = 128
"""In one batch: few enough for the driver's queue, which would make the host wait if it were full."""
_HELD_CALLS = 8


class DeadlockError(DeviceError):
    """A callable waited for the GPU while the timer was holding its stream."""


@dataclass(frozen=True)
class Launch:
    """What `state.exec` passes to its callable."""

    stream: int
    """The handle of the stream that is being timed."""


class Timer:
    """Marks the part of a callable that is timed. Call `start` and then `stop`, once each."""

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


class Subject(NamedTuple):
    """A callable to time."""

    call: Callable[..., Any]
    manual: bool = False
    """Whether it takes a `Timer`."""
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
    def __init__(self, rig: Rig, subject: Subject, mode: str, deadlock_timeout: float) -> None:
        self._rig, self._subject, self._mode = rig, subject, mode
        self._hold = 0.0 if subject.sync else deadlock_timeout
        self._began = self._ended = 0.0
        self._calls = 1

    def warm_up(self) -> None:
        """The first call compiles and allocates. The second sizes a batch."""
        self._subject.run()
        if self._mode in ("batch", "host"):
            once = max(self._wall().seconds, _BATCH_SECONDS / _MOST_CALLS)
            self._calls = max(1, round(_BATCH_SECONDS / once))
        self._rig.synchronize()

    def sample(self) -> Sample:
        if self._mode in ("host", "wall"):
            return self._host() if self._mode == "host" else self._wall()
        try:
            self._cold() if self._mode == "cold" else self._batch()
        except BaseException:
            self._rig.release()
            self._rig.synchronize()
            raise
        reading = self._rig.read()
        cpu_seconds = self._rig.now() - self._began
        if not reading.deadlocked:
            return Sample(reading.seconds / self._calls, cpu_seconds / self._calls, reading.clock)
        if not self._subject.may_sync:
            raise DeadlockError(
                f"The timer held the stream for {self._hold:g} s and the callable did not return. It probably waits "
                "for the GPU, as a copy to the host does, or queues more work than the driver holds. "
                "Pass sync=True to time it with no hold, or raise deadlock_timeout."
            )
        self._hold = 0.0
        return self.sample()

    def _start(self) -> None:
        if not self._hold:
            self._rig.synchronize()
        self._rig.start(self._hold)
        self._began = self._rig.now()

    def _release(self) -> None:
        if self._hold:
            self._began = self._rig.now()
        self._rig.release()

    def _cold(self) -> None:
        # The flush comes at the timer's start, so that what a callable sets up before it is cold too.
        def start() -> None:
            self._rig.flush()
            self._start()

        def stop() -> None:
            self._rig.stop()
            self._release()

        self._subject.run(Timer(start, stop))

    def _batch(self) -> None:
        held = min(self._calls, _HELD_CALLS)
        self._start()
        for index in range(self._calls):
            self._subject.call()
            if index + 1 == held and held < self._calls:
                self._release()
        self._rig.stop()
        if held == self._calls:
            self._release()

    def _host(self) -> Sample:
        self._rig.synchronize()
        began = self._rig.now()
        for _ in range(self._calls):
            self._subject.call()
        seconds = (self._rig.now() - began) / self._calls
        self._rig.synchronize()
        return Sample(seconds, seconds)

    def _wall(self) -> Sample:
        def start() -> None:
            self._rig.synchronize()
            self._began = self._rig.now()

        def stop() -> None:
            self._rig.synchronize()
            self._ended = self._rig.now()

        self._subject.run(Timer(start, stop))
        return Sample(self._ended - self._began, self._ended - self._began)
