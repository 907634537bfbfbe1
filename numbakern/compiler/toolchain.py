"""Finding the CUDA tools, and telling their versions apart without loading them."""

import functools
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from numbakern.base.errors import DeviceError

REMEDY = (
    "Install numbakern with its `cu13` extra, or with `cu12` for a driver older than 580, "
    'as in `pip install ".[cu13]"`.'
)

_DISTRIBUTIONS = ("numba", "llvmlite", "nvidia_nvvm", "nvidia_cuda_nvcc", "nvidia_cuda_nvrtc", "numpy-")


@functools.cache
def ptxas() -> str:
    """The assembler's path. nvJitLink would not do: it compiles relocatable code, and drops `setmaxnreg`."""
    from cuda.pathfinder import find_nvidia_binary_utility

    path = find_nvidia_binary_utility("ptxas")
    if path is None:
        raise DeviceError(f"The CUDA assembler, ptxas, was not found. {REMEDY}")
    return str(path)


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
        status = os.stat(ptxas())
        wheels.append(f"ptxas {status.st_size} {status.st_mtime_ns}")
    return f"Python {sys.version_info[:2]} {wheels}"
