"""Running many cases. They run in a child process, which is replaced if a kernel faults or hangs."""

import contextlib
import dataclasses
import datetime
import functools
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.base.hardware import H100, Hardware
from numbakern.base.version import __version__
from numbakern.bench import runner
from numbakern.bench.catalogue import Selection
from numbakern.bench.definition import Case
from numbakern.bench.dry_run import target_of
from numbakern.bench.results import Result, Run
from numbakern.bench.runner import RunOptions
from numbakern.bench.worker import Worker, WorkerLost
from numbakern.runtime import backends

_PACKAGES = (
    "numpy",
    "numba-cuda",
    "torch",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "fla-core",
    "flashinfer-python",
    "nvidia-cudnn-frontend",
    "transformers",
)


def present_card() -> Hardware | None:
    """The GPU that would be used. Asking opens no context on it."""
    if backends.backend() != "cuda":
        return None
    from numbakern.runtime.cuda import driver

    return driver.describe(driver.current_index())


def new_run(run_options: RunOptions) -> Run:
    machine: dict[str, Any] = {"numbakern": __version__, "python": platform.python_version()}
    if card := present_card():
        from numbakern.runtime.cuda import driver

        major, minor = divmod(driver.version() // 10, 100)
        machine = {"card": card.name, "driver": f"CUDA {major}.{minor}"} | machine
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if package.removesuffix("-core") not in run_options.without:
                machine[package] = importlib.metadata.version(package)
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Run(created, machine, dataclasses.asdict(run_options.settings))


def without_result(case: Case, status: str, reason: str) -> Result:
    return Result(case.benchmark.name, case.values, status, reason, target_of(case, present_card() or H100))


class InProcess(NamedTuple):
    """A worker that runs cases in this process, as a debugger or a profiler needs."""

    run_options: RunOptions

    def run(self, case: Case) -> Result:
        result = runner.run_case(case, self.run_options)
        runner.recover()
        return result

    def close(self) -> None:
        pass


class ChildProcess:
    """A worker process that runs cases by name. It starts at once, to import its peers while kernels compile."""

    def __init__(self, selection: Selection, run_options: RunOptions, case_timeout: float) -> None:
        self._worker = Worker(functools.partial(_case_runner, selection, run_options), case_timeout)

    def run(self, case: Case) -> Result:
        try:
            return self._worker.run(case.name)
        except WorkerLost as reason:
            return without_result(case, "failed", str(reason))

    def close(self) -> None:
        self._worker.close()


def _case_runner(selection: Selection, run_options: RunOptions) -> Callable[[str], Result]:
    cases = {case.name: case for case in selection.cases()}
    if run_options.peers and backends.backend() == "cuda" and "torch" not in run_options.without:
        with contextlib.suppress(Exception):  # each peer reports it
            importlib.import_module("torch")
    return lambda name: runner.run_case(cases[name], run_options)
