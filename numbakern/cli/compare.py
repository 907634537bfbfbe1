"""Say which cases became faster or slower between two files of `bench --json`."""

import argparse
import collections

from numbakern.base.files import user_path
from numbakern.cli.selecting import positive, say


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=user_path)
    add("new", type=user_path)
    add("--threshold", type=positive, default=5.0, metavar="PERCENT", help="the least change that counts (default: 5)")
    add("--fail-on-regression", action="store_true", help="exit with 1 if a case is slower or broken")


def run(arguments: argparse.Namespace) -> int:
    from numbakern.bench import comparison, results, tables

    old, new = results.load(arguments.old), results.load(arguments.new)
    if old.card != new.card:
        say(f"Warning: {arguments.old} is from {old.card}, and {arguments.new} from {new.card}.")
    changes = comparison.compare(old, new, arguments.threshold / 100)
    rows = [
        {
            "Case": each.name,
            "Old": tables.duration(each.old.median if each.old else None),
            "New": tables.duration(each.new.median if each.new else None),
            "Change": "" if each.change is None else f"{each.change:+.1%}",
            "Verdict": each.verdict,
        }
        for each in changes
    ]
    counts = collections.Counter(each.verdict for each in changes)
    print(tables.markdown_table(rows))
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    regressed = any(counts[verdict] for verdict in comparison.REGRESSIONS)
    if not regressed and not any(each.old and each.new for each in changes):
        raise ValueError(f"no case was timed in both {arguments.old} and {arguments.new}; expected at least one")
    return int(arguments.fail_on_regression and regressed)
