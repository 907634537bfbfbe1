"""Holding a contest: check every candidate, time them all briefly, then time the leaders against the heuristic."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import options
from numbakern.bench.checks import Check, WrongResult
from numbakern.bench.sampling import Launcher
from numbakern.bench.state import ExecCall, State, run_benchmark
from numbakern.bench.stopping import Settings
from numbakern.bench.timing import time_in_turn, timer_for
from numbakern.call.creation import asnumpy
from numbakern.call.plan import plans
from numbakern.dispatch import tables
from numbakern.dispatch.selection import Pin
from numbakern.dispatch.tables import Entry, Table
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.tuning.trials import Contest

MARGIN = 1.02
"""A candidate must be so much faster than the heuristic's to take its place."""

_HEATS = Settings("count", samples=3, timeout=0.05, throttle_threshold=0)
_FINAL = Settings("count", samples=21, timeout=0.1, throttle_threshold=0)
_FINALISTS = 3
_COMPARED_ELEMENTS = 1 << 16
_TOLERANCES = {8: 1e-10, 4: 1e-4}
_HALF_TOLERANCE = 2e-2


class Outcome(NamedTuple):
    entry: Entry
    seconds: dict[Pin, float]
    """Of each candidate that was right."""
    rejected: dict[Pin, str]


def hold(contest: Contest) -> Outcome:
    """It raises if the heuristic's own result is wrong, or if the GPU faults."""
    outcomes = []
    with options.override(pins=()):
        run_benchmark(contest.case, lambda state, exec_call: outcomes.append(_hold(contest.pins, state, exec_call)))
    return outcomes[0]


def _hold(pins: list[Pin], state: State, exec_call: ExecCall) -> Outcome:
    heuristic, rejected = pins[0], {}
    launchers = {pin: _pinned(exec_call.launcher, pin) for pin in pins}
    agreement = _agreement(launchers[heuristic].run())
    checks = state._checks or ([agreement] if agreement else [])
    if not checks:
        raise ValueError("the case has no check and returns no array, so its candidates cannot be checked")

    def is_right(pin: Pin, shortcut: Check | None = None) -> bool:
        """A result that passes the `shortcut` is spared the case's own checks, which may take seconds."""
        try:
            _check(launchers[pin].run(), checks, shortcut)
        except Exception as error:
            backends.synchronize()  # after a fault this raises, as nothing more can run
            if pin is heuristic:
                raise
            rejected[pin] = str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"
        return pin not in rejected

    def race(entrants: list[Pin], settings: Settings) -> dict[Pin, float]:
        found = time_in_turn(timer_for(0), [launchers[pin] for pin in entrants], exec_call.mode, settings)
        return {pin: measurement.median for pin, measurement in zip(entrants, found, strict=True)}

    heats = race([pin for pin in pins if is_right(pin, None if pin is heuristic else agreement)], _HEATS)
    leaders = sorted(heats, key=heats.__getitem__)[:_FINALISTS]
    final, best = race(list(dict.fromkeys([heuristic, *leaders])), _FINAL), heuristic
    for pin in sorted(final, key=final.__getitem__):
        if final[pin] * MARGIN <= final[heuristic]:
            _spoil(launchers[pin].run())
            if is_right(pin):
                best = pin
                break
    entry = Entry(tables.describe(best.problem), best.pick(), heuristic.pick(), final[heuristic] / final[best])
    return Outcome(entry, {pin: time for pin, time in (heats | final).items() if pin not in rejected}, rejected)


def _pinned(launcher: Launcher, pin: Pin) -> Launcher:
    def call(*arguments: Any) -> Any:
        with options.override(pins=(pin,)):
            return launcher.call(*arguments)

    return launcher._replace(call=call)


def _check(result: Any, checks: list[Check], shortcut: Check | None) -> None:
    try:
        if shortcut:
            with contextlib.suppress(WrongResult):
                shortcut.error(result)
                return
        for check in checks:
            check.error(result)
    finally:
        _spoil(result)


def _spoil(result: Any) -> None:
    """The next candidate may be given the same memory, and must not pass on what this one wrote."""
    for array in _arrays(result):
        if array.size and array._writable:
            array[...] = array.dtype.type(1 if array.dtype.kind in "iub" else np.nan)


def _agreement(expected: Any) -> Check | None:
    """A check against a spread of the elements that the heuristic's config gives, if it returns any array."""

    def spread(result: Any) -> list[Any]:
        return [asnumpy(x.reshape(-1)[:: x.size // _COMPARED_ELEMENTS | 1]) for x in _arrays(result)]

    if not (want := spread(expected)):
        return None
    tolerance = max(_TOLERANCES.get(x.itemsize, _HALF_TOLERANCE) for x in want)
    return Check(lambda result: (spread(result), want), tolerance, "that of the heuristic's config")


def _arrays(result: Any) -> Iterator[Array]:
    if isinstance(result, Array):
        yield result
    elif isinstance(result, tuple | list | dict):
        for member in result.values() if isinstance(result, dict) else result:
            yield from _arrays(member)


def save(path: Path, table: Table) -> None:
    tables.write(path, table)
    forget()


def forget() -> None:
    """Make this process read the tables again, and plan its calls afresh."""
    tables.in_force.cache_clear()
    plans.clear()
