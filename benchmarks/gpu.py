"""A class for each of the library's benchmarks, with its axes as parameters. With no GPU there are none."""

import contextlib
import math
import multiprocessing
import os
from typing import NamedTuple

from numbakern.bench import catalogue, precompile, session
from numbakern.bench.definition import Benchmark, Case
from numbakern.bench.results import Result
from numbakern.bench.runner import RunOptions
from numbakern.bench.stopping import Settings
from numbakern.runtime import backends

from .series import SETUP_TIMEOUT, Figure, is_selected, trackers

_OPTIONS = RunOptions(Settings(timeout=0.2), batches=False)
_CASE_TIMEOUT = 240


class _Summary(NamedTuple):
    """A result without its samples, which every tracker's process would have to read."""

    status: str
    reason: str
    seconds: float = math.nan
    rate: float = math.nan
    peak_bytes: float = math.nan


_FIGURES = {
    "track_time": Figure(lambda found: found.seconds, "seconds"),
    # asv takes a rise for a regression, so throughput is tracked by its inverse.
    "track_inverse_throughput": Figure(lambda found: 1e12 / found.rate, "seconds for 10^12 FLOP, bytes or elements"),
    "track_peak_memory": Figure(lambda found: found.peak_bytes, "bytes"),
}


def setup_cache() -> dict[str, _Summary]:
    cases = catalogue.select(catalogue.built_in())
    return _measure([c for c in cases if is_selected(f"gpu.{_class_name(c.benchmark)}", _FIGURES, c.values.values())])


setup_cache.timeout = SETUP_TIMEOUT


def _measure(cases: list[Case]) -> dict[str, _Summary]:
    """Compile on all cores, and then run each case once, in a process that is replaced only if a kernel faults."""
    with contextlib.closing(session.ChildProcess(catalogue.Selection(), _OPTIONS, _CASE_TIMEOUT)) as worker:
        if card := session.present_card():
            precompile.compile_ahead(precompile.requests_for(cases, card), card, precompile.default_jobs(), print)
        return {case.name: _summarise(worker.run(case)) for case in cases}


def _summarise(result: Result) -> _Summary:
    if (ours := result.measurement) is None:
        return _Summary(result.status, result.reason)
    rate = ours.flops_per_second or ours.bytes_per_second or ours.elements_per_second or math.nan
    return _Summary(result.status, "", ours.median, rate, math.nan if result.peak_bytes is None else result.peak_bytes)


def _class_name(benchmark: Benchmark) -> str:
    return benchmark.name.replace(".", "_")


def _suite(benchmark: Benchmark) -> type:
    def look_up(measured: dict[str, _Summary], *values: object) -> _Summary:
        case = Case(benchmark, dict(zip(benchmark.axes, values, strict=True)))
        found = measured.get(case.name) or _measure([case])[case.name]
        if found.status == "failed":
            raise RuntimeError(found.reason)
        return found

    parameters = {"params": [list(values) for values in benchmark.axes.values()], "param_names": list(benchmark.axes)}
    return type(_class_name(benchmark), (), {"__module__": __name__} | trackers(_FIGURES, look_up) | parameters)


def _has_gpu() -> bool:
    """A child asks, because asv forks this process, and CUDA does not survive a fork."""
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(bool(backends.why_no_gpu())))
    child.start()
    child.join()
    return child.exitcode == 0


if _has_gpu():
    globals().update({suite.__name__: suite for suite in map(_suite, catalogue.built_in())})
