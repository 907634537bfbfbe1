"""A stream with a made-up clock, on which the timer's logic runs with no GPU."""

import contextlib
import itertools

from numbakern.bench import timing
from numbakern.bench.stream_timer import Reading, StreamTimer

LAUNCH_SECONDS = 20e-6
FULL_CLOCK = 2e9


class SimulatedTimer(StreamTimer):
    """A kernel takes twice as long on a cold L2. A launch that no blocking kernel hides leaves the GPU idle."""

    full_clock = FULL_CLOCK
    peak_bandwidth = 1e12

    def __init__(self):
        self.time = self.queued = self.hold = 0.0
        self.cold = self.held = self.deadlocked = self.timing = False
        self.clocks = itertools.repeat(FULL_CLOCK)
        self.clock, self.elapsed, self.streams = FULL_CLOCK, 0.0, []

    def kernel(self, seconds):
        self.time += LAUNCH_SECONDS
        seconds *= (2 if self.cold else 1) * FULL_CLOCK / self.clock
        self.cold = False
        self.queued += seconds
        if self.timing:
            idle = not self.held and self.queued - seconds < LAUNCH_SECONDS
            self.elapsed += seconds + LAUNCH_SECONDS * idle

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def synchronize(self):
        if self.held:
            self.time += self.hold
            self.held, self.deadlocked = False, True
        self.time += self.queued
        self.queued = 0.0

    def flush(self):
        self.cold = True

    def start(self, hold):
        self.hold, self.held, self.deadlocked = hold, hold > 0, False
        self.timing, self.elapsed, self.clock = True, 0.0, next(self.clocks)

    def stop(self):
        self.timing = False

    def release(self):
        self.held = False

    def read(self):
        self.synchronize()
        return Reading(self.elapsed, self.clock, self.deadlocked)


@contextlib.contextmanager
def simulated():
    stream = SimulatedTimer()

    def make(handle):
        stream.streams.append(handle)
        return stream

    token = timing.substitute.set(make)
    try:
        yield stream
    finally:
        timing.substitute.reset(token)
