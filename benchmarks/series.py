"""Making asv's series of figures that were measured ahead, and learning which of them this run wants."""

import argparse
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

SETUP_TIMEOUT = 7200
"""The seconds that a `setup_cache` may take, with few cores and a cold kernel cache."""


class Figure(NamedTuple):
    read: Callable[[Any], float]
    unit: str
    version: str = "1"
    """asv drops the stored results of any other version. Its default would change with each edit of the code."""


def trackers(figures: dict[str, Figure], look_up: Callable[..., Any]) -> dict[str, Callable[..., float]]:
    """A method for each figure. `look_up` takes what `setup_cache` returned and the parameters. None is a skip."""

    def tracker(figure: Figure) -> Callable[..., float]:
        def track(self: Any, *arguments: Any) -> float:
            found = look_up(*arguments)
            return float("nan") if found is None else figure.read(found)

        vars(track).update(unit=figure.unit, version=figure.version)
        return track

    return {name: tracker(figure) for name, figure in figures.items()}


def is_selected(suite: str, figures: Iterable[str], values: Iterable[Any]) -> bool:
    """Whether `--bench` takes any figure of a case, by asv's own rule."""
    listed = ", ".join(map(repr, values))
    names = [f"{suite}.{figure}({listed})" if listed else f"{suite}.{figure}" for figure in figures]
    return any(re.search(pattern, name) for pattern in _patterns() for name in names)


@functools.cache
def _patterns() -> list[str]:
    """asv does not tell a `setup_cache` what was selected, but asv is its parent, whose command line can be read.

    A wrong answer costs only time: a tracker measures its own case if that was not measured ahead.
    """
    try:
        return patterns_among(os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0"))
    except (OSError, argparse.ArgumentError):
        return [""]


def patterns_among(words: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--bench", "-b", action="append")
    return parser.parse_known_args(words)[0].bench or [""]
