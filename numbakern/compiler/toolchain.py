"""Finding the CUDA tools, and telling their versions apart without loading them."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from numbakern.base.errors import DeviceError

REMEDY = (
    "Install numbakern with its `cu13` extra, or with `cu12` for a driver older than 580, "
    'as in `pip install ".[cu13]"`.'
)

_DISTRIBUTIONS = ("numba", "llvmlite", "nvidia_nvvm", "nvidia_cuda_nvcc", "nvidia_cuda_nvrtc", "numpy-")
_OLDEST_PTXAS = (12, 9)
_NUMBA_CONFIG = Path(".numba_config.yaml")
_SHAPES_NO_CODE = re.compile(r"NUMBA_(CACHE_DIR|NUM_THREADS|THREADING_LAYER.*|CUDA_LOG_.*|.*_WARNINGS|COLOR_SCHEME)")
"""Every other setting, known or not, is taken to shape code."""


@functools.cache
def ptxas() -> str:
    """The assembler's path. nvJitLink would not do: it compiles relocatable code, and drops `setmaxnreg`."""
    from cuda.pathfinder import find_nvidia_binary_utility

    path = find_nvidia_binary_utility("ptxas")
    if path is None:
        raise DeviceError(f"The CUDA assembler, ptxas, was not found. {REMEDY}")
    return str(path)


def run_ptxas(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run it in a session of its own, where the terminal's Ctrl-C, which the program may handle, does not kill it."""
    try:
        command = [ptxas(), *arguments]
        return subprocess.run(command, check=False, capture_output=True, text=True, start_new_session=True)
    except OSError as error:
        raise DeviceError(f"The CUDA assembler could not be run: {error}. {REMEDY}") from None


@functools.cache
def ptxas_version() -> tuple[int, ...]:
    """Such as (12, 9, 41), or empty if it does not say."""
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run_ptxas("--version").stdout)
    return tuple(map(int, found.groups())) if found else ()


def ptxas_advice() -> str:
    """What an old assembler costs, and the remedy. It is empty for one that is new enough."""
    if not () < ptxas_version() < _OLDEST_PTXAS:
        return ""
    found, oldest = ("{}.{}".format(*version) for version in (ptxas_version(), _OLDEST_PTXAS))
    return (
        f"ptxas {found} is older than {oldest}. It serializes the wgmma instructions of attention on Hopper (C7515), "
        f"which makes it slower. {REMEDY}"
    )


def numba_settings() -> str:
    """The settings that may shape compiled code, read from where Numba reads them."""
    names = sorted(name for name in os.environ if name.startswith("NUMBA_") and not _SHAPES_NO_CODE.fullmatch(name))
    settings: list[object] = [(name, os.environ.get(name)) for name in names]
    with contextlib.suppress(OSError):
        settings.append(_NUMBA_CONFIG.read_bytes())
    return repr(settings)


@functools.cache
def fingerprint() -> str:
    """Text that changes with any tool that shapes a cubin.

    Wheels are read off the names of their metadata folders, which is far quicker than `importlib.metadata`.
    A toolkit of the system's is known by the size and age of its assembler.
    """
    homes = {Path(spec.origin).parents[1] for name in ("numba", "numpy") if (spec := find_spec(name)) and spec.origin}
    homes.update(Path(place).parent for place in getattr(find_spec("nvidia"), "submodule_search_locations", None) or ())
    wheels = sorted(
        name
        for home in homes
        for name in os.listdir(home)
        if name.endswith(".dist-info") and name.startswith(_DISTRIBUTIONS) and not name.startswith("numbakern")
    )
    if not any(name.startswith("nvidia_cuda_nvcc") for name in wheels):
        with contextlib.suppress(DeviceError):  # the `numpy` back end needs no assembler
            status = os.stat(ptxas())
            wheels.append(f"ptxas {status.st_size} {status.st_mtime_ns}")
    return f"Python {sys.version_info[:2]} {wheels}"
