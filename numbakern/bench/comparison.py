"""Whether a case became faster or slower between two runs."""

import math
from typing import NamedTuple

from numbakern.bench.measurement import Measurement
from numbakern.bench.results import Result, Run

REGRESSIONS = ("slower", "broken")

_FEWEST_SAMPLES = 5
_NORMAL_95 = 1.96


class Change(NamedTuple):
    name: str
    verdict: str
    """`faster`, `slower`, `same` or `unclear`; or `broken`, `fixed`, `added`, `removed` or `not run`."""
    old: Measurement | None = None
    new: Measurement | None = None

    @property
    def change(self) -> float | None:
        """The change of the median time, as a share of the old one."""
        return self.new.median / self.old.median - 1 if self.old and self.new and self.old.median else None


def compare(old: Run, new: Run, threshold: float) -> list[Change]:
    before, after = ({result.key: result for result in run.cases} for run in (old, new))
    return [_change(before.get(key), after.get(key), threshold) for key in before | after]


def _change(old: Result | None, new: Result | None, threshold: float) -> Change:
    if new is None:
        assert old is not None
        return Change(old.name, "removed", old.measurement)
    if old is None:
        return Change(new.name, "added", None, new.measurement)
    if new.later_failure and old.measurement and not old.later_failure:
        return Change(new.name, "broken", old.measurement)
    if new.later_failure:
        return Change(new.name, "not run", old.measurement)
    if old.measurement and new.measurement:
        verdict = judge(old.measurement, new.measurement, threshold)
    else:
        verdict = {("ok", "failed"): "broken", ("failed", "ok"): "fixed"}.get((old.status, new.status), "not run")
    return Change(new.name, verdict, old.measurement, new.measurement)


def judge(old: Measurement, new: Measurement, threshold: float) -> str:
    """A change counts if the medians differ by more than `threshold` and their 95% intervals do not meet.

    They are the same if the intervals allow no change beyond `threshold`.
    """
    if old.mode != new.mode or min(len(old.samples), len(new.samples)) < _FEWEST_SAMPLES:
        return "unclear"
    (old_low, old_high), (new_low, new_high) = _interval(old), _interval(new)
    bound = 1 + threshold
    if new.median > old.median * bound and new_low > old_high:
        return "slower"
    if old.median > new.median * bound and old_low > new_high:
        return "faster"
    return "same" if new_high <= old_low * bound and old_high <= new_low * bound else "unclear"


def _interval(measurement: Measurement) -> tuple[float, float]:
    """The median's 95% confidence interval. It comes from the samples' ranks, so it assumes no distribution."""
    ordered = sorted(measurement.samples)
    rank = max(0, math.floor((len(ordered) - _NORMAL_95 * math.sqrt(len(ordered))) / 2))
    return ordered[rank], ordered[-1 - rank]
