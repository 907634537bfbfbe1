"""Time each kernel's configs on this GPU, and save the best for later calls to use."""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

from numbakern.cli import selecting
from numbakern.cli.selecting import say


def configure(parser: argparse.ArgumentParser) -> None:
    selecting.configure(parser)
    add = parser.add_argument
    add("--all-kernels", action="store_true", help="also try the kernels that dispatch would pass over")
    add("--output", type=Path, help="the table to add to (default: this card's, in the cache folder)")
    add("--verbose", action="store_true", help="print every candidate's time")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--show", action="store_true", help="print the tables that this card uses, and tune nothing")
    instead("--clear", action="store_true", help="delete your table for this card, and tune nothing")


def run(arguments: argparse.Namespace) -> int:
    from numbakern.bench import timing
    from numbakern.dispatch import tables
    from numbakern.runtime import backends
    from numbakern.tuning import tuner

    card = backends.device().hardware
    if card is None or not timing.has_gpu():
        raise ValueError(f"the back end is {backends.backend()}; tuning expects cuda. `numbakern info` says more")
    if arguments.show:
        _show(card)
        return 0
    if arguments.clear:
        path = tables.user_path(card)
        print(f"Deleted {path}" if path.exists() else f"There is no table at {path}")
        path.unlink(missing_ok=True)
        tuner.forget()
        return 0

    path = arguments.output or tables.user_path(card)
    selecting.check_writable(path)
    if arguments.output and path.exists():
        tables.read(path)  # a file that is no table is not ours to replace
    return _tune(card, path, arguments)


def _tune(card: Any, path: Path, arguments: argparse.Namespace) -> int:
    from numbakern.bench import precompile, runner
    from numbakern.dispatch import tables
    from numbakern.tuning import trials, tuner

    deadline = time.monotonic() + arguments.budget
    cases = selecting.selection(arguments).cases()
    contests, faults = trials.contests(cases, card, all_kernels=arguments.all_kernels)
    for name, error in faults.items():
        say(f"{name} failed: {runner.describe(error)}")
    of_checks = precompile.requests_for([contest.case for contest in contests], card)
    requests = itertools.chain(*(contest.requests for contest in contests), of_checks)
    precompile.compile_ahead(requests, card, arguments.jobs or precompile.default_jobs(), say)

    table = tables.usable(path, card) or tables.Table.empty(card)
    failures, tuned = len(faults), 0
    for number, contest in enumerate(contests, 1):
        if time.monotonic() > deadline:
            say("The time ran out.")
            break
        heading = f"[{number}/{len(contests)}] {contest.case.name}"
        try:
            outcome = tuner.hold(contest)
        except Exception as error:
            failures += 1
            say(f"{heading} failed: {runner.describe(error)}")
        else:
            tuned += 1
            table = table.including(outcome.entry)
            tuner.save(path, table)
            _tell(heading, outcome, arguments.verbose)
        if not runner.recover():
            say("A kernel faulted, and CUDA cannot go on. Leave its case out with --exclude.")
            break
    print(f"Tuned {tuned} of {len(contests)} problems" + (f", and saved them in {path}" if tuned else ""))
    return int(failures > 0)


def _tell(heading: str, outcome: Any, verbose: bool) -> None:
    from numbakern.bench.tables import duration

    entry = outcome.entry
    kept = entry.best == entry.heuristic
    say(f"{heading}: " + (f"{entry.best} stays" if kept else f"{entry.best} is {entry.speedup:.2f}× as fast"))
    for pin, seconds in sorted(outcome.seconds.items(), key=lambda pair: pair[1]) if verbose else ():
        say(f"    {duration(seconds):>8}  {pin.pick()}")
    for pin, reason in outcome.rejected.items():
        say(f"    Rejected {pin.pick()}: {reason}")


def _show(card: Any) -> None:
    from numbakern.bench.tables import markdown_table
    from numbakern.dispatch import tables

    in_force = tables.in_force(card)
    for source, path in (("user", tables.user_path(card)), ("shipped", tables.shipped_path(card))):
        entries = in_force[source].entries if source in in_force else ()
        print(f"The {source} table, {path}, has {len(entries)} entries in use.")
        rows = [
            {
                "Family": entry.problem.family,
                "Sizes": ", ".join(f"{name}={size}" for name, size in entry.problem.sizes.items()),
                "Choice": str(entry.best),
                "Speed-up": f"{entry.speedup:.2f}",
            }
            for entry in entries
        ]
        print(markdown_table(rows))
