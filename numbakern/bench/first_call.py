"""The first call of an op in a new process, with CUDA's own start left out."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import numbakern
from numbakern.bench.definition import Target
from numbakern.bench.state import State

_TIMEOUT = 120
_SCRIPT = """
import time
import numpy as np
import numbakern as nk
{setup}
nk.synchronize()
began = time.perf_counter()
{call}
nk.synchronize()
print(time.perf_counter() - began)
"""


def time_first_call(state: State, setup: str, call: str) -> None:
    """The body of a case whose axis `cache` is `"cold"` or `"warm"`."""
    warm = state["cache"] == "warm"
    floor, goal = (0.3, 0.05) if warm else (6.0, 2.0)
    state.target = Target(f"First call, {state['cache']} cache", floor=1, goal=floor / goal)
    state.limit(f"{floor:g} s", floor)
    exec(f"{setup}\n{call}", {"np": np, "nk": numbakern})  # fills the cache
    state.report(lambda: first_call(setup, call, warm=warm))


def first_call(setup: str, call: str, *, warm: bool) -> list[float]:
    """One sample of the statement `call` after `setup`, both of which see `np` and `nk`.

    The cache on disk is empty, or if `warm`, the usual one, which a call in this process has filled.
    """
    root = str(Path(numbakern.__file__).parents[1])
    paths = os.pathsep.join(filter(None, (root, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "NUMBAKERN_BACKEND": numbakern.backend()}
    with tempfile.TemporaryDirectory() as empty:
        if not warm:
            environment["NUMBAKERN_CACHE_DIR"] = empty
        command = [sys.executable, "-c", _SCRIPT.format(setup=setup, call=call)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT)
    if child.returncode:
        raise RuntimeError(f"the new process failed: {child.stderr.strip().rpartition(chr(10))[2]}")
    return [float(child.stdout.split()[-1])]
