"""The samples of one callable, and their summaries."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

MODES = ("cold", "batch", "host", "wall")


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds a call. Rates are None unless the work was given."""

    samples: tuple[float, ...] = field(repr=False)
    """The times, by the GPU's clock in the modes `cold` and `batch`, and by the host's in `host` and `wall`."""
    mode: str = "cold"
    cpu_time: float | None = None
    """The median by the host's clock, from the stream's release to the end of the wait for it."""
    stopped_by: str = "count"
    """`noise`, `entropy`, `count` or `timeout`."""
    throttled: int = 0
    """The number of samples taken at a low clock. They are left out, unless too few others came in time."""
    clock: float | None = None
    """The multiprocessors' median clock during the samples, in Hz."""
    elements: float | None = None
    bytes: float | None = None
    flops: float | None = None
    peak_bandwidth: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    @property
    def quartiles(self) -> tuple[float, float, float]:
        first, second, third = np.quantile(self.samples, (0.25, 0.5, 0.75)).tolist()
        return first, second, third

    @property
    def noise(self) -> float:
        """The standard deviation over the mean. It is infinite for one sample."""
        return float(np.std(self.samples, ddof=1)) / self.mean if len(self.samples) > 1 and self.mean else math.inf

    @property
    def elements_per_second(self) -> float | None:
        return self._rate(self.elements)

    @property
    def bytes_per_second(self) -> float | None:
        return self._rate(self.bytes)

    @property
    def flops_per_second(self) -> float | None:
        return self._rate(self.flops)

    @property
    def bandwidth_share(self) -> float | None:
        """`bytes_per_second` over the card's peak."""
        rate = self.bytes_per_second
        return rate / self.peak_bandwidth if rate is not None and self.peak_bandwidth else None

    def _rate(self, work: float | None) -> float | None:
        return work / self.median if work is not None and self.median else None

    def __repr__(self) -> str:
        summary = f"median={self.median:.4g} s, noise={self.noise:.2%}, samples={len(self.samples)}"
        return f"Measurement({self.mode}, {summary})"
