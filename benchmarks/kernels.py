"""Compile time, registers and spills of each kernel, as the first case that uses it builds it. No GPU is needed.

Each series is named by its kernel's stable id. A kernel that no case uses has no figures.
"""

import contextlib
import gc
import importlib
import itertools
import multiprocessing
import re
import resource
from pathlib import Path
from typing import NamedTuple

from numbakern.base import options
from numbakern.base.hardware import A100, H100
from numbakern.bench import catalogue
from numbakern.bench.dry_run import dry_run, requests_of
from numbakern.bench.precompile import default_jobs
from numbakern.bench.runner import describe
from numbakern.bench.state import Skipped
from numbakern.compiler import cache

from .series import SETUP_TIMEOUT, Figure, is_selected, trackers

_SOURCES = (Path(__file__).parents[1] / "numbakern").rglob("*.py")
_IDS = sorted({id for path in _SOURCES for id in re.findall(r'KernelRef\(\s*"(\w+)"', path.read_text("utf-8"))})
"""From this checkout and not the commit being measured: asv names a parameter by its place in the list."""
_requests: dict[str, cache.Request] = {}
"""Forks inherit these. One that holds a user's function could not be pickled."""


class _Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    seconds: float


_FIGURES = {
    "track_registers": Figure(
        lambda found: found.registers, "registers", "a58a6418099c7b362083d3833ae941d7814ee189923860be18d465960d4b951f"
    ),
    "track_spills": Figure(
        lambda found: found.spilled_bytes, "bytes", "441f519964e3187e170f9e639930578d090327181df7042b2b19cfe25ed1b9b9"
    ),
    "track_compile_time": Figure(
        lambda found: found.seconds, "seconds", "5f41b6e948c23a8bc32bea89afdc5dc837c76573e062831dabc272c7bfc34831"
    ),
}

_Outcome = _Compiled | str | None
"""Text is why the kernel did not compile, and None means that no case uses it."""


def setup_cache() -> dict[str, _Outcome]:
    return _measure({id for id in _IDS if is_selected("kernels.Kernels", _FIGURES, [id])})


setup_cache.timeout = SETUP_TIMEOUT


def _measure(ids: set[str]) -> dict[str, _Outcome]:
    """Each kernel is the first that its process compiles, so that its time does not depend on the others."""
    _plan(ids)
    used = sorted(ids & _requests.keys())
    importlib.import_module("numbakern.compiler.frontend")
    gc.freeze()  # or each fork would visit, and so copy, all of Numba's objects
    with multiprocessing.get_context("fork").Pool(default_jobs(), maxtasksperchild=1) as pool:
        return dict.fromkeys(ids) | dict(zip(used, pool.map(_compile, used, chunksize=1), strict=True))


def _plan(ids: set[str]) -> None:
    """For an H100, and then for an A100, which brings in the kernels that Hopper has no use for."""
    for hardware, case in itertools.product((H100, A100), catalogue.select(catalogue.built_in())):
        if ids <= _requests.keys():
            return
        with contextlib.suppress(Skipped), options.override(pins=()):
            for request in requests_of(dry_run(case, hardware).timed):
                _requests.setdefault(request.builder.id, request)


def _compile(kernel: str) -> _Outcome:
    """A kernel that the disk cache lacks is left in it."""
    request = _requests[kernel]
    compile_kernel = cache.compile_afresh if cache.has(request) else cache.load
    began = _cpu_seconds()
    try:
        resources = compile_kernel(request).resources
    except Exception as error:
        return describe(error)
    return _Compiled(resources.registers, resources.spilled_bytes, _cpu_seconds() - began)


def _cpu_seconds() -> float:
    """With ptxas's. Unlike the time on the wall, it leaves out waiting for a core."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _look_up(measured: dict[str, _Outcome], kernel: str) -> _Compiled | None:
    found = (measured if kernel in measured else _measure({kernel}))[kernel]
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


Kernels = type("Kernels", (), trackers(_FIGURES, _look_up) | {"params": [_IDS], "param_names": ["kernel"]})
