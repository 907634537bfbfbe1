"""A class for each of the library's benchmarks, with its axes as parameters. With no GPU they are skipped."""

import math
from collections.abc import Callable
from typing import Any

from numbakern.bench import catalogue
from numbakern.bench.definition import Benchmark, Case
from numbakern.bench.runner import RunOptions, run_case
from numbakern.bench.stopping import Settings
from numbakern.runtime import backends

_OPTIONS = RunOptions(Settings(timeout=1.0), batches=False)


def _inverse_throughput(result: Any) -> float:
    """asv takes a rise for a regression, so throughput is tracked by its inverse."""
    ours = result.measurement
    rate = ours.flops_per_second or ours.bytes_per_second or ours.elements_per_second
    return 1e12 / rate if rate else math.nan


_FIGURES: dict[str, tuple[Callable[[Any], float], str]] = {
    "track_time": (lambda result: result.measurement.median, "seconds"),
    "track_inverse_throughput": (_inverse_throughput, "seconds for 10^12 FLOP, bytes or elements"),
    "track_peak_memory": (lambda result: math.nan if result.peak_bytes is None else result.peak_bytes, "bytes"),
}


def _tracker(name: str) -> Callable[..., float]:
    figure, unit = _FIGURES[name]

    def track(self: Any, *values: Any) -> float:
        return figure(self.result)

    track.__name__ = name
    vars(track).update(unit=unit, version="1")  # else an edit to this file would start the history again
    return track


def _suite(benchmark: Benchmark) -> type:
    def setup(self: Any, *values: Any) -> None:
        if reason := backends.why_no_gpu():
            raise NotImplementedError(reason)  # in `setup`, this is asv's way to skip
        self.result = run_case(Case(benchmark, dict(zip(benchmark.axes, values, strict=True))), _OPTIONS)
        if self.result.status != "ok":
            raise (NotImplementedError if self.result.status == "skipped" else RuntimeError)(self.result.reason)

    members = {"__module__": __name__, "setup": setup} | {name: _tracker(name) for name in _FIGURES}
    parameters = {"params": [list(values) for values in benchmark.axes.values()], "param_names": list(benchmark.axes)}
    return type(benchmark.name.replace(".", "_"), (), members | parameters)


globals().update({suite.__name__: suite for suite in map(_suite, catalogue.built_in())})
