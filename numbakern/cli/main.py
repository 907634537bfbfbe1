"""The entry point. Each subcommand is a module with a docstring, `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from numbakern.base.errors import DeviceError
from numbakern.base.version import __version__

COMMANDS = ("demo", "info", "check", "bench", "compare", "tune", "cache")


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="numbakern", description="Fast GPU kernels for NumPy users.")
    parser.add_argument("--version", action="version", version=f"numbakern {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    modules = {name: importlib.import_module(f"numbakern.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(commands.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack µ and ×
    try:
        return int(modules[arguments.command].run(arguments))
    except (DeviceError, ImportError, OSError, ValueError) as error:
        print(f"numbakern {arguments.command}: {error}", file=sys.stderr)
        return 2
