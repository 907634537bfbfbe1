"""Stopping criteria: when there are enough samples."""

import collections
import math
import numbers
import statistics
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

CRITERIA = ("noise", "entropy", "count")
MOST_SAMPLES = 100_000

_SETTLED_WINDOW, _SETTLED_SPREAD = 64, 0.01
_ENTROPY_WINDOW = 299
_ENTROPY_BIN = math.log(1.005)
"""Samples within half a percent of each other count as equal."""


@dataclass(frozen=True)
class Settings:
    """The keywords of `measure` that say how long to sample."""

    stopping: str = "noise"
    min_samples: int = 10
    min_time: float = 0.1
    """The least sum of the samples, under `noise`."""
    max_noise: float = 0.005
    max_angle: float = 0.048
    """The steepest rise of the entropy, in bits a sample, that counts as flat, as an angle in degrees."""
    samples: int = 100
    """The number of samples, under `count`."""
    timeout: float = 5.0
    """The most wall time for each callable."""
    throttle_threshold: float = 0.75
    """The share of the card's full clock under which a sample is dropped."""
    deadlock_timeout: float = 2.0

    def __post_init__(self) -> None:
        if self.stopping not in CRITERIA:
            raise ValueError(f"stopping is {self.stopping!r}; expected one of {', '.join(CRITERIA)}")
        for name in ("min_samples", "samples"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= MOST_SAMPLES:
                raise ValueError(f"{name} is {value!r}; expected an integer from 1 to {MOST_SAMPLES}")
        for name in ("min_time", "max_noise", "max_angle", "timeout", "throttle_threshold", "deadlock_timeout"):
            check_amount(name, getattr(self, name))
        if self.throttle_threshold > 1:
            raise ValueError(f"throttle_threshold is {self.throttle_threshold!r}; expected a share, from 0 to 1")
        if not self.deadlock_timeout:
            raise ValueError("deadlock_timeout is 0; expected a positive number of seconds")

    def changed(self, **changes: Any) -> "Settings":
        """Giving `samples` alone selects `count`."""
        known = [field.name for field in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise TypeError(f"a keyword is {unknown[0]!r}; expected one of {', '.join(known)}")
        if "samples" in changes:
            changes.setdefault("stopping", "count")
        return replace(self, **changes)


def check_amount(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}; expected a finite number that is not negative")


QUICK = Settings(min_samples=15, min_time=0.0, max_noise=0.01, timeout=0.06)


class StoppingCriterion:
    """A criterion takes one callable's samples as they come, at a cost that does not grow with their number."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._count, self._mean, self._squares = 0, 0.0, 0.0
        self._noises = collections.deque[float](maxlen=_SETTLED_WINDOW)
        self._bins = collections.Counter[int]()
        self._weighted_logs = 0.0
        self._entropies = collections.deque[float](maxlen=_ENTROPY_WINDOW)

    def add(self, sample: float) -> None:
        self._count += 1
        change = sample - self._mean
        self._mean += change / self._count
        self._squares += change * (sample - self._mean)
        if self._count > 1 and self._mean:
            self._noises.append(math.sqrt(self._squares / (self._count - 1)) / self._mean)

        place = round(math.log(max(sample, math.ulp(0))) / _ENTROPY_BIN)
        before = self._bins[place]
        self._bins[place] += 1
        self._weighted_logs += (before + 1) * math.log2(before + 1) - before * math.log2(before or 1)
        self._entropies.append(math.log2(self._count) - self._weighted_logs / self._count)

    def met(self) -> bool:
        settings = self._settings
        if settings.stopping == "count":
            return self._count >= settings.samples
        if self._count < max(settings.min_samples, 2):
            return False
        if settings.stopping == "entropy":
            slope = statistics.linear_regression(range(len(self._entropies)), self._entropies).slope
            return math.degrees(math.atan(slope)) <= settings.max_angle
        if self._count * self._mean < settings.min_time or not self._noises:
            return False
        # A noise that has settled above the bound is the callable's own, and more samples will not lower it.
        full = len(self._noises) == _SETTLED_WINDOW
        settled = full and float(np.std(self._noises)) < _SETTLED_SPREAD * self._noises[-1]
        return self._noises[-1] <= settings.max_noise or settled
