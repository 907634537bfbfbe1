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
    for label, text in (facts() | {"cache": summary()}).items():
        print(f"{label:<10} {text}")
    return 0


def facts() -> dict[str, str]:
    """The versions, the cards and the tools. For one that is missing, it gives the reason."""
    lines: dict[str, Callable[[], str]] = {
        "numbakern": lambda: f"{__version__}, on Python {platform.python_version()}",
        "system": lambda: " ".join((platform.system(), platform.machine(), *platform.libc_ver())).strip(),
        "packages": lambda: ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES),
        "back end": backends.backend,
        "GPU": _cards,
        "driver": _driver,
        "compiler": _compiler,
        "assembler": _assembler,
    }
    warnings.simplefilter("ignore", BackendWarning)
    found = {}
    for label, describe in lines.items():
        try:
            found[label] = describe()
        except (DeviceError, ImportError) as error:
            found[label] = f"missing. {error}"
    if found["driver"] == found["GPU"]:  # one reason for both
        del found["driver"]
    return found


def _cards() -> str:
    from numbakern.runtime.cuda import driver

    driver.start()
    return "; ".join(
        f"{index}: {card.name}, {card.architecture}, {card.multiprocessors} multiprocessors"
        for index, card in enumerate(map(driver.describe, range(driver.count())))
    )


def _driver() -> str:
    from numbakern.runtime.cuda import driver

    driver.start()
    major, minor = divmod(driver.version() // 10, 100)
    advice = ""
    if metadata.version("cuda-bindings").partition(".")[0] > str(major):
        advice = ". That is older than the installed wheels: update it, or install numbakern with its `cu12` extra."
    return f"for CUDA {major}.{minor}{advice}"


def _compiler() -> str:
    with guard.compiling():
        from numbakern.compiler.startup import nvvm_version

        return f"NVVM {nvvm_version()}"


def _assembler() -> str:
    version, advice = ".".join(map(str, toolchain.ptxas_version())), toolchain.ptxas_advice()
    text = f"ptxas {f'V{version}' if version else 'of unknown version'}, at {toolchain.ptxas()}"
    return f"{text}. {advice}" if advice else text
