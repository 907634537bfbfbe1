"""One suite for the emulator and the GPU.

A test that takes `backend` runs on the emulator of sm_90, or on those that its `targets` marker names. Where there
is a GPU it runs there too, and `-m gpu` selects those runs.
"""

import functools
import gc

import hypothesis
import numpy as np
import pytest

import numbakern as nk
from numbakern.arrays import lending
from numbakern.runtime import backends

pytest.register_assert_rewrite("tests.support", "tests.hardening.catalogue")
hypothesis.settings.register_profile("long", max_examples=1000)  # ten times the examples of every `seeded` test
gc.set_threshold(10_000)  # compiling and emulating make many short-lived objects, and few cycles


@functools.cache
def why_no_gpu():
    return backends.why_no_gpu()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("targets")
        names = [
            f"emulator:{name}" if name.startswith("sm_") else name for name in (marker.args if marker else ["sm_90"])
        ]
        slow = marker.kwargs.get("exhaustive", ()) if marker else ()
        names += [pytest.param(f"emulator:{name}", marks=pytest.mark.exhaustive) for name in slow]
        if not why_no_gpu() and (marker is None or marker.kwargs.get("gpu", True)):
            names.append(pytest.param("cuda", marks=pytest.mark.gpu))
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """The name of the back end that is in force for the test."""
    with nk.options(backend=request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _needs_gpu(request):
    """A test marked `gpu` runs on `cuda`, or is skipped."""
    if request.node.get_closest_marker("gpu") is None:
        yield
    elif reason := why_no_gpu():
        pytest.skip(reason)
    else:
        with nk.options(backend="cuda"):
            yield


@pytest.fixture(autouse=True)
def _lending_warns_anew():
    """The warning is an error in tests, so that a test of one of our functions fails if that function is lent."""
    lending.warned.clear()


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """Numba keeps millions of objects for what it has compiled, which every full collection would otherwise walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
