"""Snapshot each case's kernel choices, launches and cubins with no GPU, or compare two snapshots."""

import argparse
import collections
import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from numbakern.compiler import toolchain
from tools.snapshot import comparison, recording


def main(command_line: Sequence[str] | None = None) -> int:
    """Returns 1 if anything failed or differs."""
    parser = argparse.ArgumentParser(prog="python -m tools.snapshot", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    take, compare = commands.add_parser("take", help="write a snapshot"), commands.add_parser("compare")
    add = take.add_argument
    add("after", metavar="output", type=Path, help="the JSON file to write")
    add("cases", nargs="*", help="names of cases, their prefixes up to a dot, or globs (default: all)")
    add("--kernel", action="append", help="only the calls that launch this id or glob, and compile only it")
    add("--card", action="append", choices=list(recording.CARDS))
    add("--jobs", type=int, default=1, help="processes that compile and run")
    add("--plan-only", action="store_true", help="compile nothing")
    add("--emulate", action="store_true", help="also hash the results of the small cases on the emulator")
    add("--gpu", action="store_true", help="also hash the results of all cases on this machine's GPU")
    add("--against", dest="before", type=Path, help="a snapshot to compare the new one with")
    compare.add_argument("before", type=Path)
    compare.add_argument("after", type=Path)
    for each in (take, compare):
        each.add_argument("--verbose", action="store_true", help="also list what is the same")
    arguments = parser.parse_args(command_line)

    before = arguments.before and json.loads(arguments.before.read_text())
    after = _take(arguments) if arguments.command == "take" else json.loads(arguments.after.read_text())
    if not before:
        return _report(comparison.errors(after["records"]), arguments.verbose)
    if not before["records"].keys() & after["records"].keys():
        sys.exit("The snapshots have no call in common.")
    if before["toolchain"] != after["toolchain"]:
        print("The snapshots were made with different installations of the toolchain, so their cubins may differ.")
    return _report(comparison.compare(before, after), arguments.verbose)


def _take(arguments: argparse.Namespace) -> dict[str, Any]:
    began = time.monotonic()
    arguments.after.parent.mkdir(parents=True, exist_ok=True)
    records = recording.take(
        arguments.cases or ["*"],
        arguments.kernel or ["*"],
        arguments.card or list(recording.CARDS),
        compile=not arguments.plan_only,
        emulate=arguments.emulate,
        gpu=arguments.gpu,
        jobs=arguments.jobs,
    )
    if not records:
        sys.exit("No call matches. tools/snapshot/cases.py has the cases' names.")
    whole = not (arguments.cases or arguments.kernel or arguments.card)
    snapshot = {"toolchain": toolchain.fingerprint(), "whole": whole, "records": records}
    arguments.after.write_text(json.dumps(snapshot))
    print(f"Wrote {arguments.after} after {time.monotonic() - began:.0f} s")
    return snapshot


def _report(findings: Iterable[comparison.Finding], verbose: bool) -> int:
    counts: collections.Counter[str] = collections.Counter()
    for place, verdict, detail in findings:
        counts[verdict] += 1
        if verbose or not verdict.startswith(comparison.SAME):
            print(f"{place}: {verdict}" + (f" ({detail})" if detail else ""))
    if counts:
        print(", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))
    return int(any(not verdict.startswith(comparison.SAME) for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
