"""What there is to tune in a set of cases. Finding it needs no GPU."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numbakern.base import options
from numbakern.base.hardware import Hardware
from numbakern.bench.definition import Case
from numbakern.bench.dry_run import dry_run
from numbakern.bench.state import Skipped
from numbakern.compiler.cache import Request
from numbakern.dispatch.selection import Choice, Pin


class Contest(NamedTuple):
    """The configs that could solve one problem of a case. The first is the heuristic's."""

    case: Case
    pins: list[Pin]
    requests: list[Request]


def contests(
    cases: Iterable[Case], hardware: Hardware, *, all_kernels: bool = False
) -> tuple[list[Contest], dict[str, Exception]]:
    """One for each distinct problem that has a choice, and the error of each case that could not be planned."""
    found: list[Contest] = []
    faults = {}
    seen: set[Any] = set()
    for case in cases:
        try:
            found += _contests_of(case, hardware, all_kernels, seen) if case.benchmark.tunable else ()
        except Skipped:
            pass
        except Exception as error:
            faults[case.name] = error
    return found, faults


def _contests_of(case: Case, hardware: Hardware, all_kernels: bool, seen: set[Any]) -> Iterator[Contest]:
    with options.override(pins=()):
        planned = dry_run(case, hardware)
    if planned.mode not in ("cold", "batch"):
        return
    for choice in (choice for program in planned.timed for choice in program.choices):
        if choice.problem not in seen:
            seen.add(choice.problem)
            pins, requests = _pins(choice, hardware, all_kernels), planned.requests()
            for pin in pins[1:]:
                with options.override(pins=(pin,)), contextlib.suppress(Exception):  # the contest rejects it
                    requests += dry_run(case, hardware).requests()
            if len(pins) > 1:
                yield Contest(case, pins, requests)


def _pins(choice: Choice, hardware: Hardware, all_kernels: bool) -> list[Pin]:
    problem = choice.problem
    kernels = [each for each in choice.kernels if not each.declines(problem, hardware)]
    pins = [Pin(problem, choice.kernel.name, choice.config)]
    for kernel in kernels if all_kernels else [choice.kernel]:
        pins += [Pin(problem, kernel.name, config) for config in kernel.candidates(problem, hardware)]
    return list(dict.fromkeys(pins))
