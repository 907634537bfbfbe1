"""Check every family of ops against its reference on this GPU, and print a report to paste into a bug tracker."""

import argparse
import contextlib
import signal
import time
import warnings

from numbakern.base.errors import BackendWarning, DeviceError
from numbakern.base.hardware import Hardware
from numbakern.cli import info
from numbakern.cli.selecting import positive, positive_integer
from numbakern.runtime import backends


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("patterns", nargs="*", metavar="pattern", help="part of a check's name, such as attention (default: all)")
    add("-j", "--jobs", type=positive_integer, help="processes that compile (default: one for each core)")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help="fail a check that takes longer")


def run(arguments: argparse.Namespace) -> int:
    from numbakern.bench.precompile import default_jobs
    from numbakern.check import cases, report, running

    names = [check.name for check in cases.CHECKS]
    for pattern in arguments.patterns:
        if not any(pattern in name for name in names):
            raise ValueError(f"pattern is {pattern!r}; expected part of one of {', '.join(names)}")
    chosen = [check for check in cases.CHECKS if any(pattern in check.name for pattern in arguments.patterns or [""])]

    began, hardware, facts = time.monotonic(), _card(), info.facts()
    outcomes: list[running.Outcome] = []
    arriving = running.run(chosen, hardware, arguments.jobs or default_jobs(), arguments.timeout)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(arriving):
        outcomes.extend(arriving)
    unfinished = [running.Outcome(check, "not run") for check in chosen[len(outcomes) :]]
    print(report.as_markdown(facts, outcomes + unfinished, time.monotonic() - began))
    return 128 + signal.SIGINT if unfinished else int(any(outcome.verdict != "passed" for outcome in outcomes))


def _card() -> Hardware:
    """The GPU, on which this process opens no context, or the emulator's card."""
    from numbakern.bench.session import present_card

    with warnings.catch_warnings(action="ignore", category=BackendWarning):
        card = present_card() or backends.device().hardware
    if card is None:
        reason = backends.why_no_gpu() or "The back end is numpy, which runs no kernels. Unset NUMBAKERN_BACKEND."
        raise DeviceError(
            f"No GPU can be used, so nothing was checked. {reason} "
            "To check the kernels on an emulated card, set NUMBAKERN_BACKEND=emulator:sm_90."
        )
    return card
