"""Choosing a back end."""

import threading

import numpy as np
import pytest

import numbakern as nk
from tests.support.processes import run_python

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_importing_starts_neither_cuda_nor_numba():
    code = "import sys, numbakern; print({'numba', 'llvmlite', 'cuda.bindings.driver'} & set(sys.modules))"
    assert run_python(code).stdout.strip() == "set()"


def test_without_a_gpu_it_warns_once_and_says_why():
    done = run_python("import numbakern as nk\nfor _ in range(2): print(nk.matmul([2], [3]), nk.backend())", **NO_GPU)
    assert done.stdout.split() == ["6", "numpy"] * 2
    assert done.stderr.count("running on the CPU") == 1
    assert "driver was not found" in done.stderr or "No GPU is visible" in done.stderr


@pytest.mark.parametrize(("name", "error"), [("cuda", "DeviceError"), ("gpu", "NUMBAKERN_BACKEND is 'gpu'")])
def test_a_back_end_that_was_asked_for_never_falls_back(name, error):
    done = run_python("import numbakern as nk; nk.matmul([2], [3])", check=False, NUMBAKERN_BACKEND=name, **NO_GPU)
    assert error in done.stderr.splitlines()[-1]


def test_options_nest_and_belong_to_their_thread():
    seen = []

    def elsewhere():
        with nk.options(backend="emulator:sm_75"):
            seen.append(nk.backend())

    with nk.options(backend="numpy"), nk.options(kernel="simt"):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        seen.append(nk.backend())
    assert seen == ["emulator:sm_75", "numpy"]
    with pytest.raises(ValueError, match="backend is 'tpu'"):
        nk.options(backend="tpu")


def test_an_array_of_another_back_end_is_an_error():
    with nk.options(backend="emulator:sm_90"):
        x = nk.asarray(np.ones((2, 2), np.float32))
        nk.matmul(x, x)
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="a is an array of the emulator:sm_90 back end"):
        nk.matmul(x, x)


def test_a_forked_child_finds_our_locks_free():
    code = """
import os, threading, numbakern as nk
from numbakern.call.plan import plans
from numbakern.runtime import backends
thread = threading.Thread(target=lambda: (backends._lock.acquire(), plans._lock.acquire()))
thread.start(), thread.join()
if not os.fork():
    print(backends._lock.acquire(timeout=5), plans._lock.acquire(timeout=5), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code).stdout.split() == ["True", "True"]
