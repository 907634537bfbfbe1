"""The report, in Markdown. It is meant to be pasted in public, so it names no folder, user or host."""

import collections
import contextlib
import getpass
import os
import platform
import re
from collections.abc import Mapping, Sequence

from numbakern.check.running import Outcome

_FOLDERS = re.compile(r"""(?<![\w.])(?:~|[A-Za-z]:)?(?:[/\\]+[^\s/\\'"]+)+[/\\]+""")


def as_markdown(facts: Mapping[str, str], outcomes: Sequence[Outcome], seconds: float) -> str:
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    summary = f"{counts.pop('passed', 0)} of {len(outcomes)} passed, in {seconds:.0f} s."
    lines = [
        "## numbakern check",
        "",
        f"**{summary}**" + "".join(f" {verdict.capitalize()}: {count}." for verdict, count in counts.items()),
        "",
        *(f"- {label}: {_without_folders(text)}" for label, text in facts.items()),
        "",
        "| Check | Kernels | RMS error | Worst element | Bound | Verdict |",
        "|---|---|---|---|---|---|",
        *map(_row, outcomes),
    ]
    if reasons := [f"{outcome.check.name}: {_anonymous(outcome.reason)}" for outcome in outcomes if outcome.reason]:
        lines += ["", "```text", *reasons, "```"]
    return "\n".join(lines)


def _row(outcome: Outcome) -> str:
    errors = map(_number, outcome.errors) if outcome.errors else ("", "")
    verdict = outcome.verdict if outcome.verdict == "passed" else f"**{outcome.verdict}**"
    cells = outcome.check.name, ", ".join(outcome.kernels), *errors, _number(outcome.check.bound), verdict
    return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _without_folders(text: str) -> str:
    """Of a path, only the last name is kept."""
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")  # it may hold spaces
    return _FOLDERS.sub(".../", text)


def _anonymous(message: str) -> str:
    """Only messages lose these names. Among the versions, one such as `nvidia` would be a coincidence."""
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    message = _without_folders(message)
    for name in filter(None, names):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "...", message)
    return message
