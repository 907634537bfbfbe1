"""A dry run: running a case with no GPU and no data, to learn which kernels it would launch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import options
from numbakern.base.hardware import Hardware
from numbakern.bench.checks import errors
from numbakern.bench.definition import Case, Target
from numbakern.bench.state import ExecCall, State, run_benchmark
from numbakern.call.program import Program
from numbakern.compiler.cache import Request
from numbakern.runtime import backends
from numbakern.runtime.device import Launch
from numbakern.runtime.dry_run import DryRunDevice


class RecordingDevice(DryRunDevice):
    """This device notes each program in place of running it."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(f"dry-run:{hardware!r}", hardware)
        self.programs: list[Program] = []

    def launches_for(self, program: Any) -> list[Launch]:
        return [lambda addresses, stream: self.programs.append(program)]


class DryRun(NamedTuple):
    timed: list[Program]
    """The programs of our timed call."""
    others: list[Program]
    """The programs of the set-up, and of peers that are our own ops."""
    mode: str

    def requests(self) -> list[Request]:
        return requests_of([*self.timed, *self.others])


def requests_of(programs: Sequence[Program]) -> list[Request]:
    sources = (launch.source for program in programs for launch in program.launches)
    return list(dict.fromkeys(source for source in sources if isinstance(source, Request)))


@functools.cache
def dry_run_device(hardware: Hardware) -> RecordingDevice:
    device = RecordingDevice(hardware)
    backends.install(device)
    return device


def dry_run(case: Case, hardware: Hardware, *, checks: bool = False) -> DryRun:
    """Plan a case's launches, and compile nothing. What the case raises, `Skipped` too, is passed on.

    With `checks`, its checks are called too, as far as they get on zeros, to find the copies that they make.
    """
    device = dry_run_device(hardware)
    found: list[DryRun] = []

    def on_exec(state: State, exec_call: ExecCall) -> None:
        for peer in state._peers:
            if peer.make is not None and not peer.needs:
                peer.make()()
        others, device.programs = device.programs, []
        result = None if exec_call.reports else exec_call.launcher.run()
        timed, device.programs = device.programs, others
        for check in state._checks if checks else ():
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                errors(*check.pair(result))
        found.append(DryRun(timed, list(others), exec_call.mode))

    device.programs = []
    with options.override(backend=device.backend):
        run_benchmark(case, on_exec)
    return found[0]


def target_of(case: Case, hardware: Hardware) -> Target | None:
    """The target of a case with no result, so that no set is judged without it. The case's function may set it."""
    state = State(case, lambda state, exec_call: None)
    if case.benchmark.built_in:
        with contextlib.suppress(Exception), options.override(backend=dry_run_device(hardware).backend):
            state._run()
    return state.target
