"""Running a case with no GPU and no data, to learn which kernels it would launch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import options
from numbakern.base.hardware import Hardware
from numbakern.bench.checks import errors
from numbakern.bench.definition import Case, Target
from numbakern.bench.state import State, Work, play
from numbakern.call.program import Program
from numbakern.compiler.cache import Request
from numbakern.runtime import backends
from numbakern.runtime.device import Launch
from numbakern.runtime.stage import Stage


class _Stage(Stage):
    """It notes each program in place of running it."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(f"rehearsal:{hardware!r}", hardware)
        self.programs: list[Program] = []

    def launches_for(self, program: Any) -> list[Launch]:
        return [lambda addresses, stream: self.programs.append(program)]


class Rehearsal(NamedTuple):
    timed: list[Program]
    """Those of our timed call."""
    others: list[Program]
    """Those of the set-up, and of peers that are our own ops."""
    mode: str

    def requests(self) -> list[Request]:
        return requests_of([*self.timed, *self.others])


def requests_of(programs: Sequence[Program]) -> list[Request]:
    sources = (step.source for program in programs for step in program.steps)
    return list(dict.fromkeys(source for source in sources if isinstance(source, Request)))


@functools.cache
def _stage(hardware: Hardware) -> _Stage:
    stage = _Stage(hardware)
    backends.install(stage)
    return stage


def rehearse(case: Case, hardware: Hardware, *, checks: bool = False) -> Rehearsal:
    """Nothing is compiled. What the case raises, `Skipped` too, is passed on.

    With `checks`, those are called as well, as far as they get on zeros, to find the copies that they make.
    """
    stage = _stage(hardware)
    found: list[Rehearsal] = []

    def perform(state: State, work: Work) -> None:
        for peer in state._peers:
            if peer.make is not None and not peer.needs:
                peer.make()()
        others, stage.programs = stage.programs, []
        result = None if work.reports else work.subject.run()
        timed, stage.programs = stage.programs, others
        for check in state._checks if checks else ():
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                errors(*check.pair(result))
        found.append(Rehearsal(timed, list(others), work.mode))

    stage.programs = []
    with options.override(backend=stage.backend):
        play(case, perform)
    return found[0]


def target_of(case: Case, hardware: Hardware) -> Target | None:
    """That of a case with no result, so that a set is never judged without it. Its function may set it."""
    state = State(case, lambda state, work: None)
    if case.benchmark.built_in:
        with contextlib.suppress(Exception), options.override(backend=_stage(hardware).backend):
            state._play()
    return state.target
