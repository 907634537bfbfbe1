"""One suite for the emulator and the GPU.

A test that takes `backend` runs on the emulator of sm_90, or on those that its `targets` marker names. Where there
is a GPU it runs there too, and `-m gpu` selects those runs.
"""

import functools

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import backends

pytest.register_assert_rewrite("tests.support")


@functools.cache
def why_no_gpu():
    return backends.why_no_gpu()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("targets")
        names = [
            f"emulator:{name}" if name.startswith("sm_") else name for name in (marker.args if marker else ["sm_90"])
        ]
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


@pytest.fixture
def rng():
    return np.random.default_rng(0)
