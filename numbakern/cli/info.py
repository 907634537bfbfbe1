"""Report the device, driver, toolchain and cache, and what to do about anything that is missing."""

import argparse
import platform
import warnings
from collections.abc import Callable
from importlib import metadata

from numbakern.base.errors import BackendWarning, DeviceError
from numbakern.base.version import __version__
from numbakern.cli.cache import summary
from numbakern.compiler import guard, toolchain
from numbakern.runtime import backends

_PACKAGES = ("numpy", "numba", "numba-cuda", "cuda-bindings", "cuda-core", "cuda-pathfinder")


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    lines: dict[str, Callable[[], str]] = {
        "numbakern": lambda: f"{__version__}, on Python {platform.python_version()}",
        "packages": lambda: ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES),
        "back end": backends.backend,
        "GPU": _cards,
        "compiler": _compiler,
        "assembler": _assembler,
        "cache": summary,
    }
    warnings.simplefilter("ignore", BackendWarning)
    for label, describe in lines.items():
        try:
            text = describe()
        except (DeviceError, ImportError) as error:
            text = f"missing. {error}"
        print(f"{label:<10} {text}")
    return 0


def _cards() -> str:
    from numbakern.runtime.cuda import driver

    driver.start()
    cards = [
        f"{index}: {card.name}, {card.architecture}, {card.multiprocessors} multiprocessors"
        for index, card in enumerate(map(driver.describe, range(driver.count())))
    ]
    major, minor = divmod(driver.version() // 10, 100)
    advice = ""
    if metadata.version("cuda-bindings").partition(".")[0] > str(major):
        advice = ". That is older than the installed wheels: update it, or install numbakern with its `cu12` extra."
    return "; ".join(cards) + f"\n{'driver':<10} for CUDA {major}.{minor}{advice}"


def _compiler() -> str:
    with guard.compiling():
        from numbakern.compiler.startup import nvvm_version

        return f"NVVM {nvvm_version()}"


def _assembler() -> str:
    version, advice = ".".join(map(str, toolchain.ptxas_version())), toolchain.ptxas_advice()
    text = f"ptxas {f'V{version}' if version else 'of unknown version'}, at {toolchain.ptxas()}"
    return f"{text}. {advice}" if advice else text
