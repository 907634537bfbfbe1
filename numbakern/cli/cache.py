"""Show or clear the cache of compiled kernels."""

import argparse

from numbakern.compiler import cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--clear", action="store_true", help="the same as the action `clear`")


def run(arguments: argparse.Namespace) -> int:
    if arguments.clear or arguments.action == "clear":
        print(f"Removed {cache.clear()} kernels from {cache.directory()}")
    else:
        print(summary())
    return 0


def summary() -> str:
    sizes = [path.stat().st_size for path in cache.entries()]
    return f"{len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB, in {cache.directory()}"
