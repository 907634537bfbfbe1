"""The arguments with which `bench` and `tune` choose their cases."""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from numbakern.base.files import user_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.register("type", Path, user_path)  # for all of the command's paths: no shell expands the ~ of --json=~/a
    parser.add_argument("patterns", nargs="*", metavar="pattern", help="part of a case's name; * and ? are wild")
    add = parser.add_argument
    add("-x", "--exclude", action="append", default=[], metavar="PATTERN", help="leave these cases out")
    add("-f", "--file", action="append", default=[], type=Path, help="your own benchmarks, in place of the library's")
    add("-a", "--axis", action="append", default=[], help="override an axis: n=1,2 or n=1:9:2 or 'n[pow2]=10:20'")
    add("-j", "--jobs", type=positive_integer, help="processes that compile (default: one for each core)")
    add("--budget", type=positive, default=math.inf, metavar="SECONDS", help="start no case after so long")


def selection(arguments: argparse.Namespace) -> Any:
    from numbakern.bench.catalogue import Selection
    from numbakern.bench.definition import Override

    return Selection(arguments.patterns, arguments.file, list(map(Override.parse, arguments.axis)), arguments.exclude)


def positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a number between 0 and a million")
    return float(text)


def positive_integer(text: str) -> int:
    positive(text)
    return int(text)


def say(message: str) -> None:
    """Progress goes to the standard error, so that the tables can be piped."""
    print(message, file=sys.stderr, flush=True)


def check_writable(path: Path) -> None:
    """Raise now, and not after the run."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected a file to write")
    if path.exists() and not path.is_file():  # a pipe or a device
        return
    folder = Path(os.path.realpath(path)).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from None
